from pathlib import Path

import cv2
import numpy as np
import pytest
from pyarrow import ipc
from scipy.spatial.transform import RigidTransform, Rotation

import calibnet
from calibnet.errors import DamagedFrameError
from calibnet.recordings import argoverse

STAMP_NS = 315966265259836000


@pytest.fixture
def sample(data):
    [path] = (data / "native/argoverse2").iterdir()
    return path


@pytest.fixture
def log(sample):
    """The sample has no images, so this links its tables beside blank ones of two cameras."""
    for path in sample.rglob("*.feather"):
        link = Path("log") / path.relative_to(sample)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    offsets_ms = {"ring_front_center": (-32, 18, 68), "ring_side_left": (90,)}
    for name, offsets in offsets_ms.items():
        Path("log/sensors/cameras", name).mkdir(parents=True)
        for offset_ms in offsets:
            image_path = f"log/sensors/cameras/{name}/{STAMP_NS + offset_ms * 10**6}.jpg"
            cv2.imwrite(image_path, np.zeros((2048, 1550), np.uint8))
    return Path("log")


def read_rows(path, key):
    return {row[key]: row for row in ipc.open_file(path).read_all().to_pylist()}


def convert_pose(row):
    rotation = Rotation.from_quat([row[key] for key in ("qx", "qy", "qz", "qw")])
    return RigidTransform.from_components([row["tx_m"], row["ty_m"], row["tz_m"]], rotation)


def test_the_rig_agrees_with_its_tables(sample):
    rig, origin = argoverse.read_calibration(sample)
    extrinsics = read_rows(sample / "calibration/egovehicle_SE3_sensor.feather", "sensor_name")
    intrinsics = read_rows(sample / "calibration/intrinsics.feather", "sensor_name")
    assert len(rig.cameras) == len(intrinsics) == 9
    for name, row in intrinsics.items():
        keys = "width_px", "height_px", "fx_px", "fy_px", "cx_px", "cy_px"
        assert rig.cameras[name].lens == calibnet.Pinhole(*(row[key] for key in keys))
        expected = convert_pose(extrinsics[name]).inv().as_matrix()
        np.testing.assert_allclose(rig.cameras[name].camera_from_lidar, expected, atol=1e-12)
    np.testing.assert_allclose(origin, convert_pose(extrinsics["up_lidar"]).translation, atol=1e-6)


def test_a_sweep_takes_its_nearest_image_and_the_vehicles_pose(log):
    recording = calibnet.open_recording(log)
    [frame], name = recording.frames, "ring_front_center"
    assert (list(recording.rig.cameras), recording.compensated) == ([name], True)
    assert recording.get_lag_s(0, name) == pytest.approx(0.018, abs=1e-6)
    assert recording.load_image(0, name).shape == (3, 2048, 1550)
    table = ipc.open_file(log / f"sensors/lidar/{STAMP_NS}.feather").read_all()
    scan = frame.scan()
    np.testing.assert_array_equal(scan.points, np.column_stack([table[axis] for axis in "xyz"]))
    np.testing.assert_array_equal(scan.intensity, table["intensity"])
    assert scan.times_s is None
    expected = convert_pose(
        read_rows(log / "city_SE3_egovehicle.feather", "timestamp_ns")[STAMP_NS]
    )
    actual = recording.trajectory.interpolate_pose(frame.lidar_stamp_s)
    np.testing.assert_allclose(actual, expected.as_matrix(), atol=1e-5)


def test_a_log_without_images_and_damaged_tables(sample, log):
    with pytest.raises(calibnet.InputError, match="lidar data set has no images"):
        calibnet.open_recording(sample.parent)
    scan_path, lens_path = (
        log / f"sensors/lidar/{STAMP_NS}.feather",
        log / "calibration/intrinsics.feather",
    )
    content = scan_path.read_bytes()
    scan_path.unlink()
    scan_path.write_bytes(content[:5000])
    with pytest.raises(DamagedFrameError, match="not a Feather table"):
        calibnet.open_recording(log).frames[0].scan()
    lens_path.unlink()
    lens_path.write_bytes(content)
    with pytest.raises(calibnet.InputError, match="columns width_px"):
        calibnet.open_recording(log)
