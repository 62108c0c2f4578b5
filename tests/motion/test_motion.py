from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import expm

import calibnet
from calibnet import Pinhole, Rig, Settings
from calibnet.geometry import poses
from calibnet.geometry.ground import estimate_ground_frame
from calibnet.geometry.motion import Motion, scale_twists_to_metres
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import estimate_ego_motion
from calibnet.motion.local_map import accumulate_stationary_scans
from calibnet.progress import ignore_progress
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Lidar
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.finetuning.pseudo_labels import PseudoLabels
from calibnet.training.lightning_module import MatcherTraining
from tests.helpers import assert_near, perturb_rig

RIG = Rig({"side": mounted(Pinhole(512, 224, 380.0, 380.0, 250.0, 105.0), (0.1, 0.3, -0.2), 60)})
LIDAR = Lidar(beams=48, columns=1024)
TEN_FRAMES = Settings(frames=10)


def compute_true_motion(route, index):
    before, current, after = route.compute_world_from_vehicle(
        index / 10 + torch.tensor([-0.1, 0, 0.1]).double()
    )
    return Motion.from_poses([-0.1, 0.1], poses.inverse(current) @ torch.stack([before, after]))


def estimate_motions(recording, indices):
    scans = {index: recording.frames[index].scan() for index in indices}
    return estimate_ego_motion(
        recording,
        scans,
        estimate_ground_frame([s.points for s in scans.values()]),
        "auto",
        ignore_progress,
    )


def test_compensation_agrees_with_the_matrix_exponential():
    rng = np.random.default_rng(0)
    motion = Motion(*torch.tensor(rng.normal(0, [1, 1, 1, 9, 9, 9], (2, 6))))
    points, times = (
        torch.tensor(rng.normal(0, 15, (30, 3))),
        torch.tensor(rng.uniform(-0.1, 0.1, 30)),
    )
    twists = times[:, None] * motion.velocity + times[:, None] ** 2 / 2 * motion.acceleration
    expected = [
        expm(m.numpy())[:3] @ [*p, 1]
        for m, p in zip(poses.twist_matrix(twists), points, strict=True)
    ]
    np.testing.assert_allclose(motion.compensate_points(points, times), expected, atol=2e-3)
    displacement = poses.transform(poses.inverse(motion.compute_pose(1e-6)), points) - points
    torch.testing.assert_close(
        motion.compute_point_velocities(points, 0), displacement / 1e-6, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("beams", [16, 64])
def test_odometry_finds_the_velocity_with_no_start(beams):
    ego_motion = estimate_motions(
        drive(RIG, Lidar(beams, point_times=beams > 16), seed=2), range(5, 130, 25)
    )
    errors = [
        scale_twists_to_metres(m.velocity - compute_true_motion(Route(), i).velocity).norm()
        for i, m in ego_motion.motions.items()
    ]
    assert len(errors) == 5
    assert max(errors) < 0.3


def test_unrelated_scans_give_no_motion(street):
    frames = [replace(frame, lidar_stamp_s=index / 10) for index, frame in enumerate(street.frames)]
    assert estimate_motions(replace(street, frames=frames), range(10)) is None


def test_offset_and_pose_from_a_drive():
    recording = drive(RIG, LIDAR, seed=1, offsets_s={"side": 0.04})
    result = calibnet.calibrate(perturb_rig(recording, 0.3, 10), out="out", settings=TEN_FRAMES)
    assert (result.trusted, result.motion.sweep) == (True, 1)
    assert result.rig.cameras["side"].time_offset_s == pytest.approx(0.04, abs=0.003)
    assert_near(result.rig.require_calibrated_poses(), RIG.require_calibrated_poses(), 0.04, 0.12)


@pytest.mark.slow
def test_self_training_labels_allow_for_the_motion(monkeypatch):
    monkeypatch.setattr("calibnet.training.data.recordings.MAX_MOTION_FRAME_COUNT", 6)
    recording, labels = (
        drive(RIG, LIDAR, seed=1, offsets_s={"side": 0.04}),
        PseudoLabels(TEN_FRAMES),
    )
    labels.update(
        [LabelledRecording(recording)], 0.1, MatcherTraining("bundled").get_networks(), "cpu", 0
    )
    [labelled], truth = labels.get_recordings(), RIG.require_calibrated_poses()["side"]
    index = labelled.frames["side"][2]
    raw, label = (
        recording.frames[index].scan(),
        labelled.recording.rig.require_calibrated_poses()["side"],
    )
    times_s = index / 10 + torch.cat([raw.times_s.double(), torch.tensor([0.04])])
    world_from_vehicle = Route().compute_world_from_vehicle(times_s)
    camera_from_points = truth @ poses.inverse(world_from_vehicle[-1]) @ world_from_vehicle[:-1]
    expected = poses.transform(camera_from_points, raw.points.double()[:, None])[:, 0]

    def measure_error_m(points):
        return (poses.transform(label, points) - expected).norm(dim=1).median()

    assert (
        measure_error_m(labelled.load_view("side", index).scan.points)
        < 0.05
        < 0.2
        < measure_error_m(raw.points)
    )


@pytest.mark.slow
@pytest.mark.parametrize("direction", [0, -1])
def test_scans_that_are_compensated_or_rotate_anticlockwise(direction):
    recording = drive(RIG, replace(LIDAR, point_times=False), seed=1)

    def make_scan_loader(index, read):
        return lambda: replace(
            SweepModel(1 - direction).deskew_scan(read(), compute_true_motion(Route(), index)),
            times_s=None,
        )

    frames = [replace(f, scan=make_scan_loader(i, f.scan)) for i, f in enumerate(recording.frames)]
    result = calibnet.calibrate(replace(recording, frames=frames), settings=TEN_FRAMES)
    assert result.motion.sweep == direction
    assert result.cameras["side"].time_offset_s == pytest.approx(0, abs=0.004)
    assert_near(result.rig.require_calibrated_poses(), RIG.require_calibrated_poses(), 0.05, 0.15)


@pytest.mark.slow
def test_at_a_constant_velocity_only_a_stated_offset_helps():
    recording = drive(RIG, LIDAR, Route((10, 10), 0), seed=1, offsets_s={"side": 0.03})
    [unknown] = calibnet.calibrate(recording, settings=TEN_FRAMES).cameras.values()
    assert unknown.verdict == "weak"
    assert "translation along camera x" in unknown.reasons[0]
    assert "speed up, slow down" in unknown.reasons[0]
    stated = Rig(
        {"side": replace(RIG.cameras["side"], time_offset_s=0.03, time_offset_sigma_s=0.001)}
    )
    result = calibnet.calibrate(recording, stated, settings=TEN_FRAMES)
    assert result.trusted
    assert_near(result.rig.require_calibrated_poses(), RIG.require_calibrated_poses(), 0.04, 0.12)


@pytest.mark.parametrize(("speed_m_s", "scans"), [(0, 11), (0.3, 1)])
def test_sparse_scans_are_accumulated_only_while_stationary(speed_m_s, scans):
    recording = drive(RIG, Lidar(32, columns=700), Route((speed_m_s, speed_m_s), 0), 11, seed=3)
    scan = recording.frames[5].scan()
    accumulated = accumulate_stationary_scans(
        recording, 5, scan, estimate_ground_frame([scan.points])
    )
    assert round(len(accumulated.points) / len(scan.points)) == scans
