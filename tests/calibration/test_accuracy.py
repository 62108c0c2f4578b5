"""The bundled weights with default settings. `benchmarks/accuracy.py` runs all ten starts."""

import pytest
import torch

import calibnet
from benchmarks.accuracy import scale_focal_length
from calibnet.geometry import poses
from tests.helpers import perturb_rig, select_camera


@pytest.mark.parametrize(
    ("name", "camera", "metres", "degrees"),
    [
        ("kitti-00", "image_2", 0.03, 0.15),
        ("kitti360", "image_01", 0.05, 0.2),
        pytest.param("kitti-0009", "image_01", 0.08, 0.2, marks=pytest.mark.slow),
    ],
)
def test_real_recordings(data, name, camera, metres, degrees):
    recording = select_camera(calibnet.open_recording(data / "eval" / name), camera)
    result = calibnet.calibrate(perturb_rig(recording, 1, 20))
    assert result.rig.cameras[camera].lens == recording.rig.cameras[camera].lens
    if name == "kitti-0009":  # at its steady speed, a time offset would explain the move
        assert result.trusted or "direction of travel" in result.cameras[camera].reasons[0]
    else:
        assert result.trusted
    error_m, error_deg = poses.distance(
        result.rig.require_calibrated_poses()[camera],
        recording.rig.require_calibrated_poses()[camera],
    )
    assert error_m <= metres
    assert error_deg <= degrees


@pytest.mark.slow
def test_a_focal_length_that_would_just_break_the_promise_is_replaced(data):
    recording = calibnet.open_recording(data / "eval/kitti-00")
    result = calibnet.calibrate(scale_focal_length(recording, 0.9915))
    assert result.rig.cameras["image_2"].replaced_lens is not None
    assert result.moved("image_2")[0] < 0.08


@pytest.mark.slow
def test_check_passes_the_reference(data):
    assert calibnet.check(data / "eval/kitti-00").passed


def test_one_real_frame_is_too_little(data):
    result = calibnet.calibrate(data / "eval/nuscenes")
    assert "good" not in {camera.verdict for camera in result.cameras.values()}


def test_the_demo():
    result = calibnet.demo()
    assert result.calibration.trusted
    assert len(result.after) == 3
    assert all(metres > 0.2 and degrees > 5 for metres, degrees in result.before.values())
    assert all(metres < 0.03 and degrees < 0.1 for metres, degrees in result.after.values())


def test_the_same_seed_gives_the_same_result(street):
    recording, settings = perturb_rig(street, 0.3, 10), calibnet.Settings(frames=3, device="cpu")
    first, second = (calibnet.calibrate(recording, settings=settings) for _ in range(2))
    assert first.cameras == second.cameras
    assert torch.equal(
        first.rig.require_calibrated_poses()["left"], second.rig.require_calibrated_poses()["left"]
    )
