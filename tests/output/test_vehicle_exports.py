"""Further LiDARs in every export, and the exports for Autoware and FAST-LIVO2."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml

import calibnet
from calibnet import Camera, DistortedPinhole, InputError, Rig, read_rig
from calibnet.formats import tf
from calibnet.formats.rig_writing import format_rig
from calibnet.formats.urdf import parse_urdf
from calibnet.geometry.rig import Lidar, Link
from calibnet.output.exports import EXPORTS
from tests.helpers import LENSES
from tests.output.test_exports import apply_export, make_random_pose
from tests.recordings.small_bags import make_mount

MOUNTS = {
    "sensor_kit_base_link": [
        "velodyne_top_base_link",
        "velodyne_left_base_link",
        "camera0/camera_link",
    ],
    "base_link": ["sensor_kit_base_link", "velodyne_rear_base_link"],
}
KIT_FILES = {
    "sensor_kit_base_link": "sensor_kit_calibration.yaml",
    "base_link": "sensors_calibration.yaml",
}
POSE_KEYS = ("x", "y", "z", "roll", "pitch", "yaw")
DEVICE_LINKS = {
    f"velodyne_{side}": Link(f"velodyne_{side}_base_link", make_mount(z=0.066))
    for side in ("top", "left", "rear")
} | {"camera0/camera_optical_link": Link("camera0/camera_link", make_mount(optical=True))}


def make_vehicle_rig(**changes):
    camera = Camera(LENSES["pinhole"], make_random_pose(0), frame_id="camera0/camera_optical_link")
    lidars = {
        side: Lidar(make_random_pose(seed), 0.01, frame_id=f"velodyne_{side}")
        for seed, side in enumerate(("left", "rear"), 1)
    }
    mounts = {c: Link(parent, make_mount(0.1, z=1)) for parent in MOUNTS for c in MOUNTS[parent]}
    rig = Rig(
        {"camera0": camera}, lidar_frame_id="velodyne_top", tf=mounts | DEVICE_LINKS, lidars=lidars
    )
    return replace(rig, **changes)


def expand_sensor_kit(mounts):
    """Return the tree of a description that looks up its poses as Autoware's sensor kits do."""
    xacro = pytest.importorskip("xacro")
    elements = []
    for parent, children in mounts.items():
        path = Path(KIT_FILES[parent]).absolute()
        for child in children:
            values = [
                f"${{xacro.load_yaml('{path}')['{parent}']['{child}']['{k}']}}" for k in POSE_KEYS
            ]
            elements.append(
                f'<joint name="{child}" type="fixed">'
                f'<parent link="{parent}"/><child link="{child}"/>'
                f'<origin xyz="{" ".join(values[:3])}" rpy="{" ".join(values[3:])}"/></joint>'
            )
    Path("kit.xacro").write_text(f'<robot name="kit">{"".join(elements)}</robot>')
    return parse_urdf(xacro.process_file("kit.xacro").toxml().encode())


def assert_tree_gives_rig(tree, rig, frames):
    reference_frame, camera_frame, *lidar_frames = frames
    actual = tf.lookup_transform(tree, camera_frame, reference_frame)
    np.testing.assert_allclose(actual, rig.get_poses()["camera0"], atol=1e-7)
    for frame, expected in zip(lidar_frames, rig.get_lidar_poses().values(), strict=True):
        np.testing.assert_allclose(
            tf.lookup_transform(tree, reference_frame, frame), expected, atol=1e-7
        )


@pytest.mark.parametrize("reference_frame", ["velodyne_top", "base_link"])
def test_autoware_files_merge_into_a_sensor_kit(reference_frame):
    rig = make_vehicle_rig(lidar_frame_id=reference_frame)
    files = calibnet.export(rig, "autoware")
    for parent, file_name in KIT_FILES.items():
        entries = {
            c: dict(zip(POSE_KEYS, [0.1, 0, 1, 0, 0, 0], strict=True)) for c in MOUNTS[parent]
        }
        entries |= yaml.safe_load(files[file_name])[parent]
        assert list(entries) == MOUNTS[parent]
        Path(file_name).write_text(yaml.safe_dump({parent: entries}))
    frames = reference_frame, "camera0/camera_optical_link", "velodyne_left", "velodyne_rear"
    assert_tree_gives_rig(expand_sensor_kit(MOUNTS) | DEVICE_LINKS, rig, frames)
    assert "camera0.camera_info.yaml" in files


def test_without_a_kit_the_reference_lidar_stands_in_for_it(cli):
    rig = make_vehicle_rig(tf={})
    Path("rig.yaml").write_text(format_rig(rig))
    status, text = cli("export", "rig.yaml", "--format", "autoware", "--out", ".")
    assert (status, "has no sensor_kit_base_link" in text) == (0, True)
    children = ["camera0/camera_link", "velodyne_left", "velodyne_rear"]
    tree = DEVICE_LINKS | expand_sensor_kit({"sensor_kit_base_link": children})
    assert_tree_gives_rig(
        tree, rig, ["sensor_kit_base_link", "camera0/camera_optical_link", *children[1:]]
    )


def test_autoware_refuses_two_sensors_on_one_mount():
    rig = make_vehicle_rig()
    rig = replace(rig, tf={**rig.tf, "camera0/camera_link": Link("velodyne_top", make_mount())})
    with pytest.raises(InputError, match="shares its mount with velodyne_top"):
        calibnet.export(rig, "autoware")


@pytest.mark.parametrize(
    "lens",
    [
        LENSES["pinhole"],
        LENSES["fisheye"],
        replace(LENSES["fisheye"], distortion=(0.0,) * 4),
        DistortedPinhole(640, 400, 430.0, 436.0, 322.0, 195.0, (0.0, 0.07, 0.002, -0.001, 0.0)),
    ],
)
def test_fast_livo2_projects_the_same_pixels(lens):
    pose = make_random_pose(3)
    calibnet.export(Rig({"a": Camera(lens, pose, time_offset_s=-0.02)}), "fast-livo2", ".")
    config, camera = (
        yaml.safe_load(Path(f"a.{n}.yaml").read_text()) for n in ("extrinsics", "camera")
    )
    assert sum(config["time_offset"].values()) == -0.02
    assert all(
        type(value) is float for values in config["extrin_calib"].values() for value in values
    )
    camera_points = torch.from_numpy(
        np.random.default_rng(0).uniform([-2, -1, 4], [2, 1, 9], (50, 3))
    )
    points = ((camera_points - pose[:3, 3]) @ pose[:3, :3]).numpy()
    rvec = cv2.Rodrigues(np.reshape(config["extrin_calib"]["Rcl"], (3, 3)))[0]
    fx, fy, cx, cy = (camera["scale"] * camera[f"cam_{key}"] for key in ("fx", "fy", "cx", "cy"))
    is_pinhole = {"Pinhole": True, "EquidistantCamera": False}[camera["cam_model"]]
    distortion = np.array([camera[f"cam_d{i}" if is_pinhole else f"k{i + 1}"] for i in range(4)])
    if abs(distortion[0]) <= 1e-7:  # vikit then ignores the model and all coefficients
        is_pinhole, distortion = True, np.zeros(4)
    project = cv2.projectPoints if is_pinhole else cv2.fisheye.projectPoints
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    pixels, _ = project(
        points[:, None], rvec, np.array(config["extrin_calib"]["Pcl"]), matrix, distortion
    )
    np.testing.assert_allclose(pixels[:, 0], lens.project(camera_points)[0], atol=1e-3)
    assert read_rig("a.camera.yaml").cameras["a.camera"].lens.fx == lens.fx


@pytest.mark.parametrize("name", ["plumb_bob", "mei"])
def test_fast_livo2_refuses_a_lens_that_it_cannot_hold(name):
    with pytest.raises(InputError, match="FAST-LIVO2 has no"):
        calibnet.export(Rig({"a": Camera(LENSES[name], make_mount())}), "fast-livo2")


@pytest.mark.parametrize("export_format", ["ros2", "urdf"])
@pytest.mark.parametrize("rear_frame", ["velodyne_rear", "velodyne_top", None])
def test_ros_exports_correct_each_lidars_mount(export_format, rear_frame):
    rig = make_vehicle_rig()
    rig = rig.with_lidars({"rear": replace(rig.lidars["rear"], frame_id=rear_frame)})
    actual = apply_export(rig, export_format)
    frames = ["velodyne_left", rear_frame if rear_frame == "velodyne_rear" else "rear_lidar_frame"]
    for frame, expected in zip(frames, rig.get_lidar_poses().values(), strict=True):
        np.testing.assert_allclose(np.linalg.inv(actual[frame]), expected, atol=1e-8)
    base_from_scanner = actual["velodyne_left_base_link"] @ np.linalg.inv(actual["velodyne_left"])
    np.testing.assert_allclose(base_from_scanner, make_mount(z=0.066), atol=1e-8)


def test_formats_without_a_tree_hold_the_lidars_beside_the_cameras():
    rig = make_vehicle_rig()
    expected = rig.get_lidar_poses()["rear"].numpy()
    for export_format in ("kalibr", "fast-livo2"):
        entry = yaml.safe_load(calibnet.export(rig, export_format)["lidars.yaml"])["rear"]
        np.testing.assert_allclose(entry["T_reference_lidar"], expected, atol=1e-9)
        assert entry["timeshift_lidar_reference"] == 0.01
    lines = calibnet.export(rig, "kitti")["rear.calib_velo_to_velo.txt"].splitlines()
    rotation, translation = (np.array(line.split()[1:], float).reshape(3, -1) for line in lines)
    np.testing.assert_allclose(np.hstack([rotation, translation]), expected[:3], atol=1e-9)
    calibnet.export(rig, "opencv", ".")
    storage = cv2.FileStorage("rear.lidar.opencv.yaml", cv2.FILE_STORAGE_READ)
    actual = np.hstack([storage.getNode(key).mat() for key in ("R", "tvec")])
    np.testing.assert_allclose(actual, expected[:3], atol=1e-9)


@pytest.mark.parametrize("export_format", EXPORTS)
def test_the_sensors_that_succeeded_are_exported(cli, export_format):
    rig = make_vehicle_rig().with_lidars({"rear": Lidar(make_mount(7.654321), verdict="failed")})
    failed = Camera(LENSES["pinhole"], make_mount(7.654321)).with_verdict("failed")
    Path("rig.yaml").write_text(format_rig(replace(rig, cameras={**rig.cameras, "side": failed})))
    status, text = cli("export", "rig.yaml", "--format", export_format)
    assert (status, "add --skip_failed" in text) == (2, True)
    status, text = cli("export", "rig.yaml", "--format", export_format, "--skip_failed")
    assert (status, "left out: side, LiDAR rear" in text) == (1, True)
    files = {path.name: path.read_text() for path in Path("export").iterdir()}
    assert files == calibnet.export("rig.yaml", export_format, skip_failed=True)
    assert files.keys() == calibnet.export(rig, export_format).keys()
    assert not any("7.654" in text for text in files.values())
