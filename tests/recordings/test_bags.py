from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation

import calibnet
from benchmarks.bag_writing import EPOCH_S, BagWriter, open_bag_writer, write_bag
from calibnet import InputError, open_recording
from calibnet.geometry import poses
from calibnet.recordings.ros import indexing
from calibnet.recordings.ros.cloud_messages import decode_scan
from calibnet.recordings.ros.image_messages import decode_image
from tests.helpers import LENSES, perturb_rig, select_camera
from tests.recordings.small_bags import (
    LENS,
    POINTS,
    RGB,
    SCAN,
    write_images,
    write_one_camera_bag,
    write_scans,
)


def write_sensors(
    bag, lidars=("/points",), encoding="rgb8", lag_s=0.0, with_info=True, interval_s=0.1
):
    if with_info:
        bag.write("/cam/camera_info", 0, bag.make_camera_info(LENS))
    for topic in lidars:
        write_scans(bag, topic, interval_s)
    pixels = RGB if encoding == "rgb8" else RGB[..., 0].astype("<f4")
    write_images(bag, "/cam/image_raw", pixels=pixels, encoding=encoding, lag_s=lag_s)


def build_and_decode(build_message, decode=decode_image):
    return decode(build_message(BagWriter(None, is_ros1=True)), "/topic")


@pytest.mark.parametrize(
    ("name", "compression", "file_pattern"),
    [
        ("a.bag", None, None),
        ("a.bag", "LZ4", None),
        ("sqlite", None, "*.db3"),
        ("sqlite", "FILE", None),
        ("sqlite", "MESSAGE", None),
        ("mcap", "STORAGE", "*.mcap"),
        ("mcap", None, None),
    ],
)
def test_a_bag_gives_back_what_was_written(street, name, compression, file_pattern):
    path = write_bag(replace(street, frames=street.frames[:3]), Path(name), compression)
    recording = open_recording(next(path.glob(file_pattern)) if file_pattern else path)
    assert torch.equal(recording.frames[2].scan().points, street.frames[2].scan().points)
    assert torch.equal(recording.load_image(1, "left"), street.load_image(1, "left"))
    assert recording.frames[2].lidar_stamp_s == EPOCH_S + 2
    assert recording.rig.cameras["left"].lens == street.rig.cameras["left"].lens
    torch.testing.assert_close(
        recording.rig.require_calibrated_poses(), street.rig.require_calibrated_poses()
    )


def test_a_real_recording_gives_the_folders_result(data):
    """`benchmarks/bags.py` does this for each storage, on a full_recording drive."""
    full_recording = select_camera(open_recording(data / "eval/kitti-0009"), "image_02")
    perturbed_recording = perturb_rig(
        replace(full_recording, frames=full_recording.frames[:4]), 0.2, 5
    )
    path = write_bag(perturbed_recording, Path("mcap"))
    expected, actual = (
        calibnet.calibrate(source, perturbed_recording.rig).rig.require_calibrated_poses()
        for source in (perturbed_recording, path)
    )
    metres, degrees = poses.distance(expected["image_02"], actual["image_02"])
    assert metres < 0.001
    assert degrees < 0.005


def test_a_split_ros1_bag(street):
    Path("drive").mkdir()
    for part in range(2):
        with open_bag_writer(Path(f"drive/run_2024-05-01-10-0{part}-00_{part}.bag")) as bag:
            if not part:
                bag.write_rig(street.rig)
            bag.write_frames(street, [2 * part, 2 * part + 1], start_s=2 * part)
    assert torch.equal(
        open_recording("drive").load_image(3, "front"), street.load_image(3, "front")
    )
    Path("drive/other.bag").touch()
    with pytest.raises(InputError, match="several bags"):
        open_recording("drive")


def test_messages_pair_by_header_stamp_and_only_chosen_images_are_decoded(monkeypatch):
    with open_bag_writer(Path("a.bag")) as bag:
        bag.write("/cam/camera_info", 0, bag.make_camera_info(LENS))
        for index in range(10):
            bag.write("/points", index / 10, bag.make_scan(index / 10, SCAN))
        for index in range(30):  # three times as fast, and logged half a second late
            bag.write(
                "/cam/image_raw",
                index / 30 + 0.5,
                bag.make_image(index / 30 + 0.01, RGB + index, "rgb8"),
            )
    calls = []
    monkeypatch.setattr(indexing, "decode_image", lambda *a: calls.append(1) or decode_image(*a))
    recording = open_recording("a.bag")
    assert recording.load_image(4, "cam")[2, 0, 0] == 200 + 12
    assert recording.get_lag_s(4, "cam") == pytest.approx(0.01, abs=1e-5)
    assert len(calls) == 1


def make_mosaic(order):
    cells = np.array(["rgb".index(colour) for colour in order]).reshape(2, 2)
    return np.take_along_axis(RGB, np.tile(cells, (24, 32))[..., None], 2)[..., 0]


def make_nv12():
    planar = cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_I420)
    return np.vstack([planar[:48], planar[48:].reshape(2, -1).T.reshape(24, 64)])


def make_nv24():
    """Each pixel's Y, U and V are those that OpenCV gives a 2 × 2 block of its colour."""
    planes = cv2.cvtColor(RGB.repeat(2, 0).repeat(2, 1), cv2.COLOR_RGB2YUV_I420)
    return np.vstack([planes[:96:2, ::2], planes[96:].reshape(2, -1).T.reshape(96, 64)])


@pytest.mark.parametrize(
    "build",
    [
        lambda bag: bag.make_image(0, make_nv24(), "nv24", height=48),
        lambda bag: bag.make_image(0, RGB, "rgb8", padding=5),
        lambda bag: bag.make_image(0, RGB[..., ::-1], "bgr8"),
        lambda bag: bag.make_image(0, RGB[..., ::-1], "8UC3"),
        lambda bag: bag.make_image(0, RGB[..., [2, 1, 0, 0]], "bgra8"),
        *(
            lambda bag, o=o: bag.make_image(0, make_mosaic(o), f"bayer_{o}8")
            for o in ("rggb", "bggr", "gbrg", "grbg")
        ),
        lambda bag: bag.make_image(0, cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_UYVY), "yuv422"),
        lambda bag: bag.make_image(0, cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_YUY2), "yuv422_yuy2"),
        lambda bag: bag.make_image(0, make_nv12(), "nv12", height=48),
        lambda bag: bag.make_compressed_image(0, RGB[..., ::-1], "rgb8; jpeg compressed bgr8"),
        lambda bag: bag.make_compressed_image(
            0, make_mosaic("grbg"), "bayer_grbg8; png compressed bayer_grbg8"
        ),
    ],
)
def test_colour_encodings(build):
    assert np.abs(build_and_decode(build).permute(1, 2, 0).numpy() - RGB.astype(int)).mean() < 3


@pytest.mark.parametrize(
    "build",
    [
        lambda bag: bag.make_image(0, RGB[..., 0], "mono8"),
        lambda bag: bag.make_image(0, (RGB[..., 0].astype(int) * 4).astype(">u2"), "mono16"),
        lambda bag: bag.make_image(0, RGB[..., 0].astype("<u2") + 7000, "16UC1"),
        lambda bag: bag.make_compressed_image(0, RGB[..., 0], "jpeg"),
        lambda bag: bag.make_compressed_image(
            0, RGB[..., 0].astype("u2") * 16, "mono16; png compressed"
        ),
    ],
)
def test_grey_and_deep_encodings_keep_their_contrast(build):
    image = build_and_decode(build).float()
    assert image.std() > 50
    assert np.corrcoef(image[1].flatten(), RGB[..., 0].ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("name", "dtype", "scale", "origin", "start_s"),
    [
        ("time", "<f4", 1, -0.1, -0.1),
        ("t", "<u4", 1e9, 0, 0),
        ("offset_time", ">u4", 1e9, 0, 0),
        ("time_stamp", "<u4", 1e6, 0, 0),
        ("timestamp", "<f8", 1, EPOCH_S + 4.9, -0.1),
        ("timestamp", "<f8", 1e9, EPOCH_S + 5, 0),
        ("timestamp", "<f8", 1, 3600, 0),
        ("timestamp", "<f4", 1, EPOCH_S, None),
    ],
)
def test_cloud_layouts_and_each_vendors_times(name, dtype, scale, origin, start_s):
    names, order = ["reflectivity", "z", "x", "y", name, "is_ground"], dtype[0]
    formats = ["u1", f"{order}f4", f"{order}f8", f"{order}f4", dtype, "?"]
    rows = np.zeros(
        (4, 15),
        {"names": names, "formats": formats, "offsets": [0, 3, 8, 16, 24, 33], "itemsize": 40},
    )
    elapsed_s = np.linspace(0, 0.1, 60)
    for key, column in zip(
        [*"xyz", name, names[0]], [*POINTS.T, (origin + elapsed_s) * scale, range(60)], strict=True
    ):
        rows[key] = np.reshape(column, (4, 15))
    rows["x"][1, 0] = np.nan
    scan, is_valid = (
        build_and_decode(lambda bag: bag.make_cloud(5, rows, padding=7), decode_scan),
        np.arange(60) != 15,
    )
    np.testing.assert_array_equal(scan.points, POINTS[is_valid])
    np.testing.assert_array_equal(scan.intensity, np.arange(60)[is_valid])
    if start_s is None:
        assert scan.times_s is None
    else:
        np.testing.assert_allclose(scan.times_s, start_s + elapsed_s[is_valid], atol=2e-6)


def test_livox_messages():
    with open_bag_writer(Path("mcap")) as bag:
        fields = "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity"
        bag.define_type("livox_ros_driver2/CustomPoint", fields)
        bag.define_type(
            "livox_ros_driver2/CustomMsg",
            "std_msgs/Header header\nuint64 timebase\nCustomPoint[] points",
        )
        points = [
            bag.make_message("livox_ros_driver2/CustomPoint", i * 10**6, *p, i)
            for i, p in enumerate(POINTS)
        ]
        write_sensors(bag, lidars=())
        bag.write(
            "/livox/lidar",
            1,
            bag.make_message(
                "livox_ros_driver2/CustomMsg", bag.make_header(0.7, "livox"), 0, points
            ),
        )
    recording = open_recording("mcap")
    scan = recording.frames[0].scan()
    assert recording.non_repetitive
    np.testing.assert_array_equal(scan.points, POINTS)
    assert (scan.intensity[-1], scan.times_s[-1]) == pytest.approx((59, 0.059))


@pytest.mark.parametrize("name", ["plumb_bob", "rational", "fisheye"])
def test_raw_images_take_k_and_d(name):
    write_one_camera_bag(lens=LENSES[name], projection=np.ones((3, 4)))
    assert open_recording("a.bag").rig.cameras["cam"].lens == LENSES[name]


def test_rectified_images_take_r_and_p_and_then_the_region_and_the_binning():
    rotation = Rotation.from_rotvec([0.01, 0.03, 0]).as_matrix()
    projection = np.array([[400.0, 0, 310, -48], [0, 400, 205, 0], [0, 0, 1, 0]])
    with open_bag_writer(Path("a.bag")) as bag:
        bag.write("/tf_static", 0, bag.make_tf([("/lidar", "/camera", np.eye(4))]))
        info = bag.make_camera_info(
            LENSES["plumb_bob"], "camera", rotation, projection, 2, (100, 40, 300, 400)
        )
        bag.write("/cam/camera_info", 0, info)
        write_scans(bag)
        write_images(bag, "/cam/image_rect_color", pixels=np.zeros((150, 200, 3), np.uint8))
    camera = open_recording("a.bag").rig.cameras["cam"]
    full = (projection @ np.c_[POINTS @ rotation.T, np.ones(60)].T).T
    expected = (full[:, :2] / full[:, 2:] - [100, 40] + 0.5) / 2 - 0.5
    pixels = camera.lens.project(poses.transform(camera.camera_from_lidar, SCAN.points.double()))[0]
    np.testing.assert_allclose(pixels, expected, atol=1e-6)
    assert (camera.lens.width, camera.lens.height) == (200, 150)


def test_odometry_is_carried_to_the_lidar():
    body_from_lidar = poses.exp(torch.tensor([0, 0, np.pi / 2, 0, 0, 0]).double())
    with open_bag_writer(Path("a.bag")) as bag:
        bag.write("/tf", 0, bag.make_tf([("base_link", "lidar", body_from_lidar)]))
        write_sensors(bag)
        for time_s in np.arange(0, 1, 0.03):
            forward = poses.exp(torch.tensor([0, 0, 0, 4 * time_s, 0, 0]))
            bag.write("/odom", time_s, bag.make_odometry(time_s, "base_link", forward))
    motion = open_recording("a.bag").trajectory.estimate_motion(EPOCH_S + 0.4)
    np.testing.assert_allclose(motion.velocity, [0, 0, 0, 0, -4, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lidars": ("/top", "/front")}, "--lidar /front or --lidar /top"),
        ({"lidars": ()}, "no point cloud"),
        ({"lag_s": 37.0}, r"\+37.000 s .* clocks are unrelated"),
        ({"interval_s": 0}, "fill in header.stamp"),
        ({"encoding": "32FC1"}, "no camera"),
    ],
)
def test_what_is_wrong_with_a_bag_is_named(cli, options, message):
    with open_bag_writer(Path("a.bag")) as bag:
        write_sensors(bag, **options)
    with pytest.raises(InputError, match=message):
        open_recording("a.bag")
    status, text = cli("inspect", "a.bag")
    assert status == 1
    assert message.split(" .*")[0].replace("\\", "") in text


def test_the_remedies_work(cli):
    with open_bag_writer(Path("a.bag")) as bag:
        write_sensors(bag, lidars=("/top", "/front"), with_info=False, lag_s=37)
    cli("inspect", "a.bag", "--lidar", "/top", "--out", "starter")
    draft = yaml.safe_load(Path("starter/rig.yaml").read_text())
    draft["cameras"]["cam"] |= {"intrinsics": [60, 60, 32, 24], "time_offset_s": -37}
    Path("rig.yaml").write_text(yaml.safe_dump(draft))
    recording = open_recording("a.bag", "rig.yaml")
    assert (recording.rig.lidar_topic, recording.get_lag_s(3, "cam")) == (
        "/top",
        pytest.approx(0, abs=1e-5),
    )


@pytest.mark.parametrize(
    ("name", "file"), [("a.bag", "a.bag"), ("mcap", "mcap/mcap.mcap"), ("sq", "sq/sq.db3")]
)
def test_a_truncated_bag(cli, street, name, file):
    write_bag(replace(street, frames=street.frames[:2]), Path(name))
    Path(file).write_bytes(Path(file).read_bytes()[:1_500_000])
    status, text = cli("calibrate", name)
    assert (status, text.count("\n")) == (2, 1)
    assert "damaged or cut short" in text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("embag", "no camera"),
        ("fiducials", "no point cloud"),
        ("nebula/vlp16", "raw LiDAR packets"),
    ],
)
def test_real_bags_that_lack_something(cli, data, name, message):
    assert message in cli("calibrate", data / "native/bags" / name)[1]
    status, text = cli("inspect", data / "native/bags" / name)
    assert (status, message in text) == (1, True)
