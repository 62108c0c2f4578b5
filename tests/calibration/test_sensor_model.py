"""Intrinsics and timing through `calibrate`. `benchmarks/sensor_model.py` has the long runs."""

from dataclasses import replace

import pytest

import calibnet
from benchmarks.sensor_model import alter_cameras, count_broken_promises, score_cameras
from calibnet import Pinhole, Rig, Settings
from calibnet.estimation.parameters import Parameter, change_lens
from calibnet.formats.checks import build_placeholder_lens
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import mounted
from tests.helpers import perturb_rig, replace_frames, select_camera

LENS = Pinhole(512, 224, 380.0, 380.0, 250.0, 105.0)
LIDAR = Lidar(beams=48, columns=1024)
TEN_FRAMES = Settings(frames=10)


@pytest.fixture
def front(street):
    return select_camera(street, "front")


def state_lens(recording, changes):
    return alter_cameras(recording, lambda c: replace(c, lens=change_lens(c.lens, changes)))


def assert_good_and_right(result, recording, true_rig):
    scores = score_cameras(result, recording, true_rig).values()
    assert [score["reasons"] for score in scores if score["verdict"] != "good"] == []
    assert not count_broken_promises(scores, has_exact_truth=True)


def test_a_wrong_focal_length_and_distortion_are_replaced(front):
    stated = state_lens(front, {Parameter.FOCAL_SCALE: -0.04, Parameter.K1: -0.08})
    result = calibnet.calibrate(perturb_rig(stated, 0.2, 5))
    camera, focal = (
        result.rig.cameras["front"],
        result.cameras["front"].parameters["focal_length_px"],
    )
    assert_good_and_right(result, front, front.rig)
    assert camera.replaced_lens == stated.rig.cameras["front"].lens
    assert (focal.stated, focal.value) == (camera.replaced_lens.fx, camera.lens.fx)
    assert camera.lens.fx == pytest.approx(LENS.fx, rel=0.005)
    assert camera.lens.distortion[0] == pytest.approx(0, abs=0.015)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({Parameter.FOCAL_SCALE: 0.03}, "a focal length of 3"), ({Parameter.K1: 0.08}, "with k1 = ")],
)
def test_fixed_intrinsics_are_kept_and_the_wrong_one_is_named(front, changes, message):
    stated = state_lens(front, changes)
    result = calibnet.calibrate(stated, settings=Settings(intrinsics="fixed"))
    assert result.rig.cameras["front"].lens == stated.rig.cameras["front"].lens
    assert result.cameras["front"].verdict == "weak"
    assert message in result.cameras["front"].reasons[0]


def test_check_refuses_wrong_intrinsics(front):
    [camera] = calibnet.check(state_lens(front, {Parameter.FOCAL_SCALE: 0.03})).cameras.values()
    assert camera.status == "wrong"
    assert "intrinsics" in camera.reason


def test_intrinsics_from_the_image_size_alone(front):
    lens = build_placeholder_lens(LENS.width, LENS.height)
    stated = alter_cameras(front, lambda c: replace(c, lens=lens, has_intrinsics=False))
    start = stated.with_rig(stated.rig.with_poses(perturb_rig(front, 0.2, 5).rig.get_poses()))
    result = calibnet.calibrate(start)
    [score] = score_cameras(result, front, front.rig).values()
    assert result.rig.cameras["front"].has_intrinsics
    assert result.cameras["front"].parameters["focal_length_px"].stated is None
    assert score["focal_error"] < 0.01
    assert score["projection_px"] < 1


def test_a_rolling_shutter_and_a_sweep_that_starts_anywhere():
    camera = mounted(LENS, (0.1, 0.3, -0.2), 60)
    true_rig = Rig({"side": replace(camera, time_offset_s=0.01, readout_time_s=0.03)})
    lidar = replace(
        LIDAR, point_times=False, start_deg=70, stamp="last_point", point_order="firing"
    )
    timing = {"offsets_s": {"side": 0.01}, "readouts_s": {"side": 0.03}}
    recording = drive(Rig({"side": camera}), lidar, seed=1, **timing)
    result = calibnet.calibrate(perturb_rig(recording, 0.2, 5), settings=Settings(frames=12))
    estimate = result.rig.cameras["side"]
    assert_good_and_right(result, recording, true_rig)
    assert estimate.lens == LENS
    assert estimate.readout_time_s == pytest.approx(0.03, abs=0.005)
    assert estimate.time_offset_s == pytest.approx(0.01, abs=0.003)
    assert result.rig.lidar_stamp == "last_point"
    assert result.rig.lidar_start_deg == pytest.approx(70, abs=2)


def test_stamps_that_are_a_frame_off_at_a_constant_velocity():
    camera = replace(mounted(LENS, (0.3, 0, -0.2)), time_offset_s=0.0, time_offset_sigma_s=0.001)
    recording = drive(Rig({"front": camera}), LIDAR, Route((10, 10), 0), offsets_s={"front": 0.1})
    result = calibnet.calibrate(recording, settings=TEN_FRAMES)
    assert result.moved("front")[0] > 0.9
    assert result.cameras["front"].verdict == "weak"
    assert "time offset" in result.cameras["front"].reasons[0]
    assert "the camera's time offset is 0.0 ms" in result.cameras["front"].assumptions


def test_pairing_that_is_a_frame_off_without_stamps():
    rig = Rig({"front": mounted(LENS, (0.3, 0, -0.2))})
    recording = drive(rig, LIDAR, Route((10, 10), 0), frames=100, standing=True)
    late_frames = [*recording.frames[1:], recording.frames[-1]]
    mispaired = replace_frames(recording, lambda index: {"images": late_frames[index].images})
    [result] = calibnet.calibrate(mispaired, settings=Settings(frames=8)).cameras.values()
    assert result.verdict == "weak"
    assert "pair image i with scan i + 1" in result.reasons[0]


def test_a_rig_that_did_not_move_has_one_viewpoint(data):
    [result] = calibnet.calibrate(data / "hard/vlp16-room").cameras.values()
    assert result.verdict == "weak"
    assert "only 1 different view, so the rig moved too little" in result.reasons[0]
