"""A result whose lens was replaced: its exports, read back with OpenCV, and its reuse."""

import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml

import calibnet
from benchmarks.bag_writing import open_bag_writer
from calibnet import Camera, DistortedPinhole, Rig, open_recording
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from tests.helpers import LENSES
from tests.output.ros_files import parse_ros_links
from tests.recordings.small_bags import (
    BAG,
    LENS,
    RAW_LENS,
    RGB,
    make_mount,
    make_projection,
    write_camera,
    write_one_camera_bag,
    write_scans,
)

POINTS = torch.tensor(np.random.default_rng(0).uniform([4, -1, -1], [9, 1, 1], (20, 3)))
POSE = poses.exp(torch.tensor([0.01, 0.02, 0.03, 0.1, 0, 0]).double()) @ poses.inverse(
    poses.BODY_FROM_OPTICAL
)


def write_result(rig, k1=0.05):
    """Store the rig as a calibration would, with a 3% longer focal length and with `k1`."""
    cameras = {}
    for name, camera in rig.cameras.items():
        old = camera.lens
        intrinsics = 1.03 * old.fx, 1.03 * old.fy, old.cx + 1, old.cy
        lens = DistortedPinhole(old.width, old.height, *intrinsics, (k1, 0.0, 0.0, 0.0, 0.0))
        pose = POSE if camera.camera_from_lidar is None else camera.camera_from_lidar
        cameras[name] = replace(
            camera, lens=lens, replaced_lens=old, camera_from_lidar=pose, verdict="good"
        )
    Path("rig.yaml").write_text(format_rig(replace(rig, cameras=cameras)))
    return calibnet.read_rig("rig.yaml")


def read_matrix(document, key):
    entry = document[key]
    return np.reshape(entry["data"], (entry["rows"], entry["cols"]))


def project_as_ros(rig, name, export_format="ros2"):
    """Return the whole sensor's pixels, from only the exported links and CameraInfo file."""
    text = calibnet.export(rig, export_format)[f"{name}.camera_info.yaml"]
    document, frame = yaml.safe_load(text), re.search(r'the frame "(.*)"', text)[1]
    tree = {child: (link.parent, link.parent_from_child.numpy()) for child, link in rig.tf.items()}
    tree |= {child: (parent, pose) for parent, child, pose in parse_ros_links(rig, export_format)}
    lidar_from_frame = np.eye(4)
    while frame != "lidar":
        frame, pose = tree[frame]
        lidar_from_frame = pose @ lidar_from_frame
    points = (POINTS.numpy() - lidar_from_frame[:3, 3]) @ lidar_from_frame[:3, :3]
    matrix, distortion = (
        read_matrix(document, key) for key in ("camera_matrix", "distortion_coefficients")
    )
    counts = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}
    assert distortion.shape == (1, counts[document["distortion_model"]])
    np.testing.assert_array_equal(read_matrix(document, "rectification_matrix"), np.eye(3))
    np.testing.assert_array_equal(
        read_matrix(document, "projection_matrix"), np.c_[matrix, [0] * 3]
    )
    is_fisheye = document["distortion_model"] == "equidistant"
    project = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    return project(points[:, None], np.zeros(3), np.zeros(3), matrix, distortion)[0][:, 0]


def project_as_result(camera):
    return camera.lens.project(poses.transform(camera.camera_from_lidar, POINTS))[0]


@pytest.mark.parametrize("export_format", ["ros2", "urdf"])
def test_camera_info_files_give_the_results_pixels(export_format):
    rig = Rig({name: Camera(lens, POSE) for name, lens in LENSES.items()})
    files = calibnet.export(rig, export_format, "out")
    for name, camera in rig.cameras.items():
        if name in ("prism", "mei"):
            assert (
                files[f"{name}.opencv.yaml"]
                == calibnet.export(rig, "opencv")[f"{name}.opencv.yaml"]
            )
            continue
        actual = project_as_ros(rig, name, export_format)
        np.testing.assert_allclose(actual, project_as_result(camera), atol=1e-5)
        [reloaded] = calibnet.read_rig(f"out/{name}.camera_info.yaml").cameras.values()
        assert reloaded.lens == camera.lens


@pytest.mark.parametrize("cameras", [("a", "b"), ("b",)])
def test_a_rectified_stereo_pair_gets_frames_for_its_new_lenses(cli, cameras):
    rotation = cv2.Rodrigues(np.array([0.01, -0.02, 0.005]))[0]
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        bag.write("/tf_static", 0, bag.make_tf([("lidar", "a_optical", make_mount(optical=True))]))
        for name, baseline_m in (("a", 0), ("b", 0.12)):
            options = {"projection": make_projection(LENS, baseline_m), "rotation": rotation}
            write_camera(bag, f"/{name}/image_rect", "a_optical", RAW_LENS, **options)
    stated = open_recording(BAG, cameras=cameras).rig
    assert f"{cameras[0]}.camera_info.yaml" not in calibnet.export(stated, "ros2")
    result = write_result(stated)
    for name, camera in result.cameras.items():
        assert camera.camera_from_frame is not None
        actual = project_as_ros(result, name)
        np.testing.assert_allclose(actual, project_as_result(camera), atol=1e-5)
    status, text = cli("export", "rig.yaml", "--format", "ros2")
    assert status == 0
    for note in ("do not load it into the driver", "not P", "new frame b_optical_frame"):
        assert note in text


@pytest.mark.parametrize(
    ("roi", "binning"), [((8, 4, 40, 50), 1), ((0, 0, 0, 0), 2), ((8, 4, 41, 50), 2)]
)
def test_camera_info_is_for_the_whole_unbinned_sensor(roi, binning):
    left, top, height, width = roi
    pixels = RGB[: (height or 48) // binning, : (width or 64) // binning]
    write_one_camera_bag(pixels=pixels, roi=roi, binning=binning)
    result = write_result(open_recording(BAG).rig)
    document = yaml.safe_load(calibnet.export(result, "ros2")["cam.camera_info.yaml"])
    assert (document["image_width"], document["image_height"]) == (64, 48)
    delivered = (project_as_ros(result, "cam") - [left, top] + 0.5) / binning - 0.5
    np.testing.assert_allclose(delivered, project_as_result(result.cameras["cam"]), atol=1e-5)
    assert format_rig(open_recording(BAG, "rig.yaml").rig) == format_rig(result)


@pytest.mark.parametrize("topic", ["/cam/image_raw", "/cam/image_rect"])
@pytest.mark.parametrize("k1", [0.0, 0.05])
def test_a_result_overrules_the_bags_lenses(topic, k1):
    write_one_camera_bag(topic, lens=RAW_LENS, projection=make_projection())
    result = write_result(open_recording(BAG).rig, k1)
    recording = open_recording(BAG, "rig.yaml")
    assert (recording.rig.cameras["cam"].alternative, recording.lens_notes) == (None, {})
    assert format_rig(recording.rig) == format_rig(result)


def test_every_format_holds_the_new_lens_or_refuses(cli):
    stated = Rig({"cam": Camera(LENSES["pinhole"])})
    lens = write_result(stated).cameras["cam"].lens
    for export_format in ("ros2", "urdf", "kalibr", "opencv"):
        status, text = cli("export", "rig.yaml", "--format", export_format, "--out", export_format)
        assert (status, "cam: its intrinsics changed" in text) == (0, True)
        assert all("NEW INTRINSICS" in path.read_text() for path in Path(export_format).iterdir())
    for path in ("ros2/cam.camera_info.yaml", "opencv/cam.opencv.yaml", "kalibr/camchain.yaml"):
        [camera] = calibnet.read_rig(path).cameras.values()
        assert camera.lens.parameters[:8].tolist() == lens.parameters[:8].tolist()
    status, text = cli("export", "rig.yaml", "--format", "kitti")
    assert (status, "--intrinsics fixed" in text) == (2, True)
    [text] = calibnet.export(write_result(stated, k1=0.0), "kitti").values()
    assert text.startswith("P0: 442.9 0 323 0 ")
