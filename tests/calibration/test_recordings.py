"""One result from several recordings."""

import json
from dataclasses import replace

import pytest
import torch

import calibnet
from calibnet import Rig, Settings
from calibnet.errors import RecordingError
from calibnet.geometry import poses
from calibnet.motion.odometry import load_neighbours
from calibnet.preprocessing.joint_views import prepare_joint_views
from calibnet.progress import ignore_progress
from calibnet.recordings.joining import join_recordings, list_frame_ranges
from calibnet.recordings.rig_folder import write_rig_folder
from calibnet.simulation.drives import drive
from tests.calibration.vehicles import (
    FRONT,
    LENS,
    SPINNING,
    ExactMatcher,
    assert_lidar_near,
    blank_images,
    calibrate,
    make_guess,
    mount_lidar,
)
from tests.helpers import assert_near

TRUTH = Rig({"front": FRONT})
ONE_DEGREE = poses.exp(torch.tensor([0, 0.0175, 0, 0, 0, 0], dtype=torch.float64))
MOVED = TRUTH.with_poses({"front": ONE_DEGREE @ FRONT.camera_from_lidar})


def record_days(rigs, frames=4):
    matcher = ExactMatcher({})
    recordings = [
        drive(rig, SPINNING, None, frames, seed, standing=True, scan_interval_s=1.0)
        for seed, rig in enumerate(rigs)
    ]
    named = [replace(item, name=f"bags/day{index}") for index, item in enumerate(recordings)]
    return [matcher.add_recording(item) for item in named], matcher


def test_recordings_that_are_too_short_alone_are_good_together():
    recordings, matcher = record_days([TRUTH] * 2)
    assert not calibrate(recordings[0], make_guess(TRUTH), matcher).trusted
    result = calibrate(recordings, make_guess(TRUTH), matcher)

    assert result.trusted
    assert result.cameras["front"].frames == 8
    assert [item.name for item in result.recordings] == ["bags/day0", "bags/day1"]
    assert_near(result.rig.get_poses(), TRUTH.get_poses(), 0.005, 0.02)


def test_a_recording_with_a_moved_camera_is_named_and_left_out():
    recordings, matcher = record_days([TRUTH, MOVED, TRUTH])
    result = calibrate(recordings, make_guess(TRUTH), matcher)

    assert [item.is_consistent for item in result.recordings] == [True, False, True]
    assert "camera front" in result.recordings[1].reasons[0]
    assert result.recordings[1].camera_gaps["front"][1] == pytest.approx(1, abs=0.05)
    assert result.cameras["front"].verdict == "good"
    assert not result.trusted
    assert_near(result.rig.get_poses(), TRUTH.get_poses(), 0.005, 0.02)


@pytest.mark.parametrize("procedure", ["rounds", pytest.param("paper", marks=pytest.mark.slow)])
def test_two_recordings_that_disagree_have_no_majority(procedure):
    recordings, matcher = record_days([TRUTH, MOVED], frames=6)
    result = calibrate(recordings, make_guess(TRUTH), matcher, procedure=procedure, frames=12)

    assert sum(item.is_consistent for item in result.recordings) == 1
    assert result.rig.cameras["front"].verdict == "weak"
    assert "no majority" in result.cameras["front"].reasons[0]


@pytest.mark.slow
def test_a_recording_with_a_moved_lidar_is_named():
    truth, moved = (
        TRUTH.with_lidars({"corner": mount_lidar((0.8, 0.6, -0.3), (2, 6, yaw_deg))})
        for yaw_deg in (40, 41)
    )
    recordings, matcher = record_days([truth, truth, moved])
    result = calibrate(recordings, make_guess(truth), matcher)

    assert [item.is_consistent for item in result.recordings] == [True, True, False]
    assert "LiDAR corner" in result.recordings[2].reasons[0]
    assert result.lidars["corner"].verdict == "good"
    assert_lidar_near(result, truth, "corner")


def test_a_copy_adds_no_frames():
    [recording], matcher = record_days([TRUTH])
    result = calibrate([recording, replace(recording)], make_guess(TRUTH), matcher)

    assert result.cameras["front"].frames == 4
    assert result.recordings[1].name == "bags/day0 (2)"
    assert "repeats frames of bags/day0" in result.recordings[1].reasons[0]


def test_nothing_crosses_between_recordings_with_adjacent_equal_or_no_stamps():
    rig = TRUTH.with_lidars({"corner": mount_lidar((1, 0, 0), (0, 0, 0))})
    full_recording = blank_images(drive(rig, SPINNING, frames=6))
    parts = [
        replace(full_recording, name="monday", frames=full_recording.frames[:3]),
        replace(full_recording, name="tuesday", frames=full_recording.frames[3:]),
        replace(blank_images(drive(rig, SPINNING, frames=3, seed=1)), name="wednesday"),
        replace(blank_images(drive(rig, SPINNING, frames=2, seed=2, standing=True)), name="garage"),
    ]
    joined = join_recordings(parts)
    for recording in (joined.recording, joined.recording.select_lidar("corner")):
        for part, indices in zip(parts, list_frame_ranges(recording), strict=True):
            assert all(recording.frames[i].name.startswith(f"{part.name}/") for i in indices)
            assert not load_neighbours(recording, indices[0], range(-8, 0), 2.0)
            assert not load_neighbours(recording, indices[-1], range(1, 9), 2.0)

    joint = prepare_joint_views(joined, Settings(frames=2), ignore_progress)
    views = joint.prepared.views["front"]
    assert len({view.name for view in views}) == len({view.frame for view in views}) == 8
    assert [view.motion.speed_m_s for view in views] == pytest.approx([15] * 6 + [0] * 2, abs=0.5)
    assert list(joint.remarks) == [3]


@pytest.mark.parametrize(
    ("cameras", "message"),
    [
        ({"other": FRONT}, "another rig"),
        ({"front": replace(FRONT, lens=replace(LENS, width=162))}, "162 × 96 in bags/day1"),
        ({"front": replace(FRONT, lens=replace(LENS, fx=120.0))}, "other intrinsics.*--rig"),
    ],
)
def test_recordings_of_different_rigs_are_refused(cameras, message):
    recordings, matcher = record_days([TRUTH, Rig(cameras)], frames=1)
    with pytest.raises(RecordingError, match=message):
        calibrate(recordings, None, matcher)


def test_too_many_recordings_are_refused_before_any_is_opened(tmp_path):
    with pytest.raises(RecordingError, match="101 recordings; give at most 100"):
        calibnet.calibrate([tmp_path / f"{index}.bag" for index in range(101)])


@pytest.mark.slow
def test_the_command_takes_a_directory_and_names_an_unreadable_recording(cli, tmp_path):
    for recording in record_days([TRUTH] * 2, frames=1)[0]:
        write_rig_folder(blank_images(recording), tmp_path / recording.name)
    status, output = cli("calibrate", tmp_path / "bags", "--out", tmp_path / "out")
    recordings = json.loads((tmp_path / "out/result.json").read_bytes())["recordings"]
    assert status == 1
    assert "images are blank" in output
    assert [item["name"] for item in recordings] == [str(tmp_path / f"bags/day{i}") for i in (0, 1)]

    (tmp_path / "broken.bag").write_bytes(b"no bag")
    status, output = cli("calibrate", tmp_path / "bags", tmp_path / "broken.bag")
    assert status == 2
    assert "broken.bag" in output
