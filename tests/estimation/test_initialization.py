"""A missing or unusable first guess."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import calibnet
from benchmarks.accuracy import remove_guesses
from calibnet import Settings
from calibnet.geometry import poses
from calibnet.geometry.ground import estimate_ground_frame
from calibnet.matching.protocol import View
from calibnet.matching.warps import rotate_pose
from calibnet.validation.diagnostics import diagnose_large_move
from tests.helpers import assert_near, load_cascade, select_camera, write_checkpoint

ROTATED_FROM_CAMERA = rotate_pose(torch.eye(4).double(), 1)
SIX_FRAMES = Settings(frames=6)


def test_no_guess_and_clouds_in_any_frame(street):
    recording, truth = remove_guesses(select_camera(street, "left"), seed=0)
    result = calibnet.calibrate(recording, out="out", settings=SIX_FRAMES)
    assert_near(result.rig.require_calibrated_poses(), truth, 0.05, 0.2)
    assert result.moved("left") is None


@pytest.mark.slow
def test_an_inverted_guess_is_recovered_and_named(street):
    recording = select_camera(street, "front")
    inverted = recording.rig.with_poses(
        {"front": poses.inverse(street.rig.require_calibrated_poses()["front"])}
    )
    result = calibnet.calibrate(recording, inverted, settings=SIX_FRAMES)
    assert_near(
        result.rig.require_calibrated_poses(), street.rig.require_calibrated_poses(), 0.05, 0.2
    )
    assert "its inverse" in result.cameras["front"].reasons[-1]


def test_cmrnext_needs_a_guess(street):
    settings = Settings(weights=(str(write_checkpoint(Path("a.tar"))),), frames=1)
    with pytest.raises(calibnet.InputError, match="cannot search"):
        calibnet.calibrate(remove_guesses(street)[0], settings=settings)


def test_the_diagnosis_of_a_large_move(street):
    truth = street.rig.require_calibrated_poses()
    front, left = truth.values()
    displaced = poses.displaced(front, torch.zeros(3), torch.tensor([0, 0, 0.8]))
    assert diagnose_large_move("front", truth, truth) is None
    assert "to the guess of left" in diagnose_large_move(
        "front", truth, {"front": left, "left": front}
    )
    assert "axes look swapped" in diagnose_large_move(
        "front", truth, {"front": torch.eye(4).double()}
    )
    assert "80 cm" in diagnose_large_move("front", truth, {"front": displaced})


@pytest.mark.parametrize("rotation_count", [1, 2, 3])
def test_a_camera_on_its_side_is_matched_upright(street, rotation_count):
    camera, matcher = street.rig.cameras["front"], load_cascade()[-1]
    view = View(0, street.load_image(4, "front"), street.frames[4].scan(), camera.lens, (0, 0, 1))
    pose, expected = camera.camera_from_lidar, matcher.match_view(view, camera.camera_from_lidar)
    rays = view.lens.unproject(expected.fit_gaussians(expected.pixels + 0.7, 1).pixels)
    for _ in range(rotation_count):
        view = replace(view, image=view.image.rot90(1, (1, 2)), lens=view.lens.rotate_90())
        pose, rays = ROTATED_FROM_CAMERA @ pose, poses.transform(ROTATED_FROM_CAMERA, rays)
    total_rotation = torch.linalg.matrix_power(ROTATED_FROM_CAMERA, rotation_count)
    start = view.lens.project(
        poses.transform(total_rotation, camera.lens.unproject(expected.pixels + 0.7))
    )[0]
    matches = matcher.match_view(view, pose).fit_gaussians(start, 1)
    assert (matches.pixels - view.lens.project(rays)[0]).norm(dim=1).quantile(0.95) < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_up_is_found_in_any_frame(street, seed):
    rotation = poses.exp(torch.tensor([*np.random.default_rng(seed).normal(0, 2, 3), 0, 0, 0]))
    ground = estimate_ground_frame(
        [poses.transform(rotation, frame.scan().points) for frame in street.frames[::3]]
    )
    assert ground.is_oriented
    assert ground.up_axis @ rotation[:3, 2] > 0.8
