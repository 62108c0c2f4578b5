"""Each export is read back without calibnet, and must give the same pixels."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml

import calibnet
from calibnet import Camera, Rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.geometry.rig import Link
from tests.helpers import LENSES
from tests.output.ros_files import parse_ros_links

CAMERA_POINTS = torch.tensor(np.random.default_rng(0).uniform([-2, -2, 5], [2, 2, 30], (20, 3)))
OPTICAL = poses.BODY_FROM_OPTICAL


def make_random_pose(seed, size=1.0):
    return poses.exp(torch.tensor(np.random.default_rng(seed).normal(0, size, 6)))


def make_rig(*names):
    return Rig({name: Camera(LENSES[name], make_random_pose(i)) for i, name in enumerate(names)})


def assert_same_pixels(camera, rotation, translation, matrix, distortion, fisheye=False, xi=0.0):
    in_lidar = poses.transform(camera.camera_from_lidar.inverse(), CAMERA_POINTS).numpy()
    points = in_lidar @ np.transpose(rotation) + np.ravel(translation)
    points[:, 2] += xi * np.linalg.norm(points, axis=1)
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    pixels = project(
        points[:, None], np.zeros(3), np.zeros(3), np.array(matrix), np.array(distortion, float)
    )[0]
    np.testing.assert_allclose(pixels[:, 0], camera.lens.project(CAMERA_POINTS)[0], atol=1e-5)


def test_opencv():
    rig = make_rig(*LENSES)
    calibnet.export(rig, "opencv", "out")
    for name, camera in rig.cameras.items():
        storage = cv2.FileStorage(f"out/{name}.opencv.yaml", cv2.FILE_STORAGE_READ)
        rvec, *rest = (
            storage.getNode(k).mat()
            for k in ("rvec", "tvec", "camera_matrix", "distortion_coefficients")
        )
        xi = storage.getNode("xi").real() if name == "mei" else 0
        fisheye = name != "mei" and storage.getNode("fisheye_model").real()
        assert_same_pixels(camera, cv2.Rodrigues(rvec)[0], *rest, fisheye, xi)
        [reloaded] = calibnet.read_rig(f"out/{name}.opencv.yaml").cameras.values()
        assert reloaded.lens == camera.lens


def test_kalibr():
    rig, pose = make_rig("pinhole", "fisheye", "mei"), None
    chain = yaml.safe_load(calibnet.export(rig, "kalibr")["camchain.yaml"])
    for index, camera in enumerate(rig.cameras.values()):
        entry = chain[f"cam{index}"]
        pose = np.array(entry["T_cn_cnm1"]) @ pose if index else np.array(entry["T_cam_lidar"])
        *xi, fx, fy, cx, cy = entry["intrinsics"]
        lens = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], entry["distortion_coeffs"]
        assert_same_pixels(
            camera,
            pose[:3, :3],
            pose[:3, 3],
            *lens,
            entry["distortion_model"] == "equidistant",
            *xi,
        )
    assert all("cam_overlaps" in entry for entry in chain.values())
    with pytest.raises(calibnet.InputError, match="no k3"):
        calibnet.export(make_rig("plumb_bob"), "kalibr")


def test_kalibr_lists_overlapping_cameras():
    yaws = [poses.exp(torch.tensor([0, yaw, 0, 0, 0, 0]).double()) for yaw in (0, np.pi, 0.5)]
    rig = Rig({str(index): Camera(LENSES["pinhole"], pose) for index, pose in enumerate(yaws)})
    chain = yaml.safe_load(calibnet.export(rig, "kalibr")["camchain.yaml"])
    assert [entry["cam_overlaps"] for entry in chain.values()] == [[2], [], [0]]


def test_kitti():
    camera = make_rig("pinhole").cameras["pinhole"]
    [(name, text)] = calibnet.export(Rig({"../a": camera}), "kitti").items()
    table = {
        key: np.array(row.split(), float).reshape(3, -1)
        for key, row in (line.split(":") for line in text.splitlines())
    }
    pose = table["R0_rect"] @ table["Tr_velo_to_cam"]
    assert "/" not in name
    assert not table["P2"][:, 3].any()
    assert_same_pixels(camera, pose[:, :3], pose[:, 3], table["P2"][:, :3], [0] * 4)
    with pytest.raises(calibnet.InputError, match="no distortion"):
        calibnet.export(make_rig("fisheye"), "kitti")


def apply_export(rig, export_format):
    """The bag's tree with the export's links in it, as `frame_from_lidar` by frame."""
    tree = {child: (link.parent, link.parent_from_child.numpy()) for child, link in rig.tf.items()}
    links = parse_ros_links(rig, export_format)
    assert len({child for _, child, *_ in links}) == len(links)
    for parent, child, pose in links:
        assert tree.get(child, (parent,))[0] == parent, "a second parent"
        tree[child] = parent, pose

    def compute_frame_from_root(frame):
        return (
            np.linalg.inv(tree[frame][1]) @ compute_frame_from_root(tree[frame][0])
            if frame in tree
            else np.eye(4)
        )

    frames = {*tree, *(parent for parent, _ in tree.values())}
    return {
        f: compute_frame_from_root(f)
        @ np.linalg.inv(compute_frame_from_root(rig.lidar_frame_id or "lidar"))
        for f in frames
    }


TREES = {
    "on a base": [
        ("base", "laser"),
        ("base", "a_link"),
        ("a_link", "a_optical"),
        ("base", "b_optical"),
    ],
    "a stereo head": [
        ("laser", "head"),
        ("head", "a_link"),
        ("a_link", "a_optical"),
        ("head", "b_optical"),
    ],
    "one from the other": [("laser", "a_optical"), ("a_optical", "b_optical")],
    "the LiDAR from a camera": [
        ("a_optical", "mast"),
        ("mast", "laser"),
        ("a_optical", "b_optical"),
    ],
    "apart from the LiDAR": [("base", "laser"), ("head", "a_optical"), ("head", "b_optical")],
    "none": [],
}


@pytest.mark.parametrize("export_format", ["ros2", "urdf"])
@pytest.mark.parametrize("edges", TREES.values(), ids=TREES)
def test_ros_exports_keep_to_the_tree(edges, export_format):
    tree = {
        c: Link(p, OPTICAL if p == "a_link" else make_random_pose(i + 9))
        for i, (p, c) in enumerate(edges)
    }
    cameras = {
        n: Camera(LENSES["pinhole"], make_random_pose(ord(n)), frame_id=f"{n}_optical")
        for n in "ba"
    }
    cameras["b"] = replace(cameras["b"], camera_from_frame=make_random_pose(5, 0.02))
    Path("rig.yaml").write_text(format_rig(Rig(cameras, lidar_frame_id="laser", tf=tree)))
    rig = calibnet.read_rig("rig.yaml")
    actual = apply_export(rig, export_format)
    np.testing.assert_allclose(actual["a_optical"], cameras["a"].camera_from_lidar, atol=1e-8)
    np.testing.assert_allclose(
        make_random_pose(5, 0.02).numpy() @ actual["b_optical"],
        cameras["b"].camera_from_lidar,
        atol=1e-8,
    )
    if "a_link" in tree:  # the driver's own link stays
        np.testing.assert_allclose(
            actual["a_link"], OPTICAL.numpy() @ actual["a_optical"], atol=1e-8
        )


@pytest.mark.parametrize("export_format", ["ros2", "urdf"])
def test_a_frame_with_x_forward_stays_so_and_names_stay_text(export_format):
    pose, odd_name = OPTICAL.inverse() @ make_random_pose(1, 0.03), 'a"<$(b)\\ {c}'
    cameras = {
        "a": Camera(LENSES["pinhole"], pose, frame_id=odd_name),
        "b c": Camera(LENSES["pinhole"], OPTICAL.inverse()),
    }
    actual = apply_export(
        Rig(cameras, tf={odd_name: Link("lidar", torch.eye(4).double())}), export_format
    )
    np.testing.assert_allclose(actual[odd_name], OPTICAL @ pose, atol=1e-8)
    np.testing.assert_allclose(actual["b_c_optical_frame"], OPTICAL.inverse(), atol=1e-8)


def test_failed_cameras_are_refused_and_weak_ones_named(cli):
    Path("result").mkdir()
    Path("result/rig.yaml").write_text(rig_text := format_rig(make_rig("pinhole")))
    Path("result/result.json").write_text('{"cameras": {"pinhole": {"verdict": "weak"}}}')
    status, text = cli("export", "result", "--format", "urdf")
    assert (status, "Not confirmed" in text, Path("export/calibration.urdf").exists()) == (
        1,
        True,
        True,
    )
    Path("result/rig.yaml").write_text(rig_text + "    calibrated: false\n")
    for export_format in ("ros2", "urdf", "kitti", "kalibr", "opencv"):
        status, text = cli("export", "result", "--format", export_format)
        assert (status, "not calibrated" in text) == (2, True)
