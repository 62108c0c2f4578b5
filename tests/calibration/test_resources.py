"""Work and memory that a calibration avoids."""

from dataclasses import replace

import pytest
import torch

import calibnet
from benchmarks.resources import transform_images
from calibnet import Pinhole, Rig, Settings
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.geometry.ground import Z_UP
from calibnet.matching.compact.inputs import resize_image
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import estimate_ego_motion
from calibnet.preprocessing.prepared_views import prepare_views
from calibnet.progress import ignore_progress
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Lidar
from tests.helpers import assert_near, load_cascade, load_views, select_camera
from tests.motion.test_motion import compute_true_motion


@pytest.fixture(scope="module")
def moving():
    rig = Rig({"front": mounted(Pinhole(64, 48, 50.0, 50.0, 32.0, 24.0), (0.3, 0, -0.2))})
    return drive(rig, Lidar(32, columns=900), Route((12, 12)), frames=22, seed=1)


def test_blank_images_need_neither_the_motion_nor_a_matcher(moving):
    tasks, recording = set(), transform_images(moving, torch.zeros_like, ["front"])
    result = calibnet.calibrate(recording, progress=lambda task, *_: tasks.add(task))
    assert result.cameras["front"].verdict == "failed"
    assert "blank" in result.cameras["front"].reasons[0]
    assert not any(task.startswith(("Estimating the motion", "Matching, pass")) for task in tasks)


def test_an_alignment_ends_after_a_hopeless_coarse_pass(street):
    generator, tasks = torch.Generator().manual_seed(0), set()

    def make_noise(image):
        return torch.randint(100, 110, image.shape, generator=generator, dtype=torch.uint8)

    views = load_views(transform_images(street, make_noise, ["front"]), {"front": range(8)})
    starts = {"front": street.rig.get_poses()["front"]}
    fits = align_cameras(views, starts, load_cascade(), Settings(), lambda t, *_: tasks.add(t))
    assert not fits["front"].has_consensus(Settings().adjustment)
    assert "Matching, pass 3 of 3" not in tasks


@pytest.mark.parametrize("direction", [0, 1])
def test_the_scans_show_whether_they_are_compensated(moving, direction):
    def make_scan_loader(index):
        motion = compute_true_motion(Route((12, 12)), index)
        return lambda: SweepModel(1 - direction).deskew_scan(moving.frames[index].scan(), motion)

    frames = [replace(f, scan=make_scan_loader(i)) for i, f in enumerate(moving.frames)]
    scans = {index: frames[index].scan() for index in range(2, 20, 3)}
    ego_motion = estimate_ego_motion(replace(moving, frames=frames), scans, Z_UP, "scans")
    assert ego_motion.sweep.direction == direction


def test_large_images_are_kept_small_but_previewed_in_full(street):
    recording = replace(select_camera(street, "front"), frames=street.frames[:3])
    camera = recording.rig.cameras["front"]
    recording = transform_images(recording, lambda image: resize_image(image, 1536, 672), ["front"])
    large_camera = replace(camera, lens=camera.lens.resize(1536, 672))
    recording = recording.with_rig(Rig({"front": large_camera}))
    prepared = prepare_views(recording, Settings(), ignore_progress, max_focal_px=720)
    assert prepared.views["front"][0].image.shape == (3, 424, 970)
    result = calibnet.calibrate(recording)
    assert result.previews["front"].image.shape == (3, 672, 1536)
    assert_near(result.rig.get_poses(), street.rig.get_poses(), 0.08, 0.3)
