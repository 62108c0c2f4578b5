"""What a camera is in a bag, and which lens and frame apply to it."""

import struct
from compression import zstd
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

import calibnet
from benchmarks.bag_writing import open_bag_writer
from calibnet import InputError, Pinhole, open_recording
from calibnet.formats.rig_writing import format_rig
from tests.recordings.small_bags import (
    BAG,
    LENS,
    POINTS,
    RAW_LENS,
    RGB,
    get_position,
    make_mount,
    make_projection,
    write_camera,
    write_images,
    write_one_camera_bag,
    write_scans,
)

GREY, DEPTH = RGB[..., 0], RGB[..., 0].astype("<u2")
ROS_FILE = {
    "image_width": 64,
    "image_height": 48,
    "camera_matrix": {"data": [80, 0, 33, 0, 80, 25, 0, 0, 1]},
    "distortion_model": "plumb_bob",
    "distortion_coefficients": {"data": [-0.3, 0.1, 0, 0, 0]},
    "projection_matrix": {"data": make_projection().ravel().tolist()},
}


def get_topics(**options):
    return {name: c.topic for name, c in open_recording(BAG, **options).rig.cameras.items()}


def write_lens_file(**changes):
    Path("lens.yaml").write_text(yaml.safe_dump(ROS_FILE | changes))
    return "lens.yaml"


def test_all_streams_of_a_zed_are_two_cameras():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        for name, side in (("left", "left"), ("right", "right"), ("rgb", "left")):
            frame = f"zed_{side}_camera_optical_frame"
            write_camera(bag, f"/zed/{name}/image_rect_color", frame)
            write_camera(bag, f"/zed/{name}_raw/image_raw_color", frame, RAW_LENS)
            write_images(bag, f"/zed/{name}/image_rect_gray", frame, GREY, "mono8")
            write_images(bag, f"/zed/{name}_raw/image_raw_gray", frame, GREY, "mono8")
        left_frame = "zed_left_camera_optical_frame"
        write_images(bag, "/zed/stereo/image_rect_color", "zed_link", np.hstack([RGB, RGB]))
        write_images(bag, "/zed/confidence/map", left_frame, GREY.astype("<f4"), "32FC1")
        write_images(bag, "/detector/annotated", left_frame)
        coloured_points = np.rec.fromarrays([*POINTS.T, POINTS[:, 0]], names="x,y,z,rgb")
        bag.write("/zed/cloud", 0, bag.make_cloud(0, np.asarray(coloured_points)[None], left_frame))
    assert get_topics() == {
        "zed_left_raw": "/zed/left_raw/image_raw_color",
        "zed_right_raw": "/zed/right_raw/image_raw_color",
    }
    assert get_topics(cameras=["zed_right"]) == {"zed_right": "/zed/right/image_rect_color"}


def test_raw_and_rectified_namespaces_are_one_camera():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag, "/zed/left/color/rect/image", "left_optical")
        write_camera(bag, "/zed/left/color/raw/image", "left_optical", RAW_LENS)
    [camera] = open_recording(BAG).rig.cameras.values()
    assert (camera.topic, camera.lens) == ("/zed/left/color/raw/image", RAW_LENS)


@pytest.mark.parametrize("frame", ["camera", "camera_optical_frame", ""])
def test_cameras_left_at_a_default_frame_stay_separate(frame):
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        for topic in ("/front/image_raw", "/rear/image_raw", "/cam1/image", "/cam2/image"):
            write_camera(bag, topic, frame)
    assert list(get_topics()) == ["cam1", "cam2", "front", "rear"]


def test_baselines_tell_apart_cameras_that_share_a_frame():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        for name, baseline_m in (("a", 0), ("b", 0.1), ("c", 0.2)):
            projection = make_projection(baseline_m=baseline_m)
            write_camera(bag, f"/{name}/image_rect", "a_optical", projection=projection)
    assert list(get_topics()) == ["a", "b", "c"]


def test_depth_is_told_by_its_encoding_and_not_by_its_name():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag, "/depth_cam/color/image_raw", "color_optical")
        write_images(bag, "/depth_cam/z/image_raw", "z_optical", DEPTH, "16UC1")
        bag.write("/depth_cam/z/camera_info", 0, bag.make_camera_info(LENS, "z_optical"))
        write_images(bag, "/ouster/nearir_image", "os_lidar", np.zeros((16, 512), "<u2"), "mono16")
    assert get_topics() == {"depth_cam_color": "/depth_cam/color/image_raw"}
    assert get_topics(cameras=["/depth_cam/z/image_raw"]) == {
        "depth_cam_z": "/depth_cam/z/image_raw"
    }


def test_other_transports_are_not_cameras_but_can_be_read():
    payload = struct.pack("<IIBII", 48, 64, 0, 192, 4) + b"rgb8" + zstd.compress(RGB.tobytes())
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag)
        for transport, content, image_format in [
            ("zstd", payload, "zstd"),
            ("compressed", RGB, "rgb8; jpeg compressed bgr8"),
            ("compressedDepth", b"?", "rgb8; compressedDepth"),
        ]:
            message = bag.make_compressed_image(0, content, image_format)
            bag.write(f"/cam/image_raw/{transport}", 0, message)
    assert get_topics() == {"cam": "/cam/image_raw"}
    recording = open_recording(BAG, cameras=["/cam/image_raw/zstd"])
    np.testing.assert_array_equal(recording.load_image(0, "cam").permute(1, 2, 0), RGB)


@pytest.mark.parametrize("source", ["bag", "lens file", "rig file"])
@pytest.mark.parametrize(
    ("topic", "expected", "alternative"),
    [("/cam/image_rect", LENS, RAW_LENS), ("/cam/image_raw", RAW_LENS, LENS)],
)
def test_one_rule_chooses_the_lens_whatever_its_source(source, topic, expected, alternative):
    write_one_camera_bag(topic, lens=RAW_LENS, projection=make_projection())
    rigs = {"bag": None, "lens file": write_lens_file()}
    rigs["rig file"] = calibnet.Rig({"cam": calibnet.Camera(RAW_LENS)})
    [camera] = open_recording(BAG, rigs[source]).rig.cameras.values()
    assert (camera.lens, camera.alternative.lens) == (expected, alternative)


def test_the_rig_file_can_overrule_the_topics_name():
    write_one_camera_bag("/cam/image_rect", lens=RAW_LENS, projection=make_projection())
    entry = f"{{intrinsics_file: {write_lens_file()}, rectified: false}}"
    Path("rig.yaml").write_text(f"cameras: {{cam: {entry}}}")
    rig = open_recording(BAG, "rig.yaml").rig
    Path("saved.yaml").write_text(format_rig(rig))
    assert open_recording(BAG, "saved.yaml").rig.cameras["cam"].lens == RAW_LENS


def test_an_empty_k_leaves_p():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_images(bag, "/cam/image_raw")
        bag.write("/cam/camera_info", 0, replace(bag.make_camera_info(LENS), K=np.zeros(9)))
    recording = open_recording(BAG)
    assert recording.rig.cameras["cam"].lens == LENS
    assert "rectified lens (P)" in recording.lens_notes["cam"]


@pytest.mark.parametrize("has_info", [False, True])
def test_an_uncalibrated_camera_opens_without_intrinsics(cli, has_info):
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_images(bag, "/cam/image_raw")
        bag.write("/tf_static", 0, bag.make_tf([("lidar", "camera", make_mount(0.5))]))
        if has_info:
            info = replace(bag.make_camera_info(LENS), K=np.zeros(9), P=np.zeros(12), width=0)
            bag.write("/cam/camera_info", 0, info)
    status, text = cli("inspect", BAG, "--out", "draft")
    assert (status, "no intrinsics for cam, so they will be estimated" in text) == (0, True)
    for rig in (None, "draft/rig.yaml"):
        camera = open_recording(BAG, rig).rig.cameras["cam"]
        assert (camera.has_intrinsics, camera.lens.width, camera.lens.height) == (False, 64, 48)
        assert get_position(camera) == pytest.approx([0.5, 0, 0])


def test_the_only_camera_takes_the_only_lens():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_images(bag, "/camera/image_raw")
    [camera] = open_recording(BAG, write_lens_file()).rig.cameras.values()
    assert (camera.topic, camera.lens) == ("/camera/image_raw", RAW_LENS)


def test_one_lens_for_several_cameras_needs_a_choice():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_images(bag, "/front/image_raw", "front")
        write_images(bag, "/rear/image_raw", "rear")
    with pytest.raises(InputError, match="no single image topic"):
        open_recording(BAG, write_lens_file())
    assert get_topics(rig="lens.yaml", cameras=["rear"]) == {"lens": "/rear/image_raw"}


@pytest.mark.parametrize("use_lens_file", [False, True])
@pytest.mark.parametrize(
    ("roi", "binning", "expected"),
    [
        ((0, 0, 30, 40), 0, Pinhole(40, 30, 60, 60, 32, 24)),
        ((40, 28, 20, 24), 1, Pinhole(24, 20, 60, 60, -8, -4)),
        ((0, 0, 0, 0), 2, Pinhole(32, 24, 30, 30, 15.75, 11.75)),
    ],
)
def test_a_region_or_binning_applies_and_survives_the_draft(roi, binning, expected, use_lens_file):
    pixels = RGB[: expected.height, : expected.width]
    write_one_camera_bag(pixels=pixels, roi=roi, binning=binning)
    matrix, distortion = make_projection()[:, :3].tolist(), [0] * 5
    lens_file = write_lens_file(camera_matrix=matrix, distortion_coefficients=distortion)
    inspection = calibnet.inspect(BAG, lens_file if use_lens_file else None, "draft")
    [camera] = open_recording(BAG, "draft/rig.yaml").rig.cameras.values()
    assert (inspection.problems, camera.lens) == ([], expected)


@pytest.mark.parametrize("size", [(128, 96), (64, 48)])
def test_binning_that_is_counted_twice_is_named(cli, size):
    write_one_camera_bag(lens=replace(LENS, width=size[0], height=size[1]), binning=2)
    status, text = cli("inspect", BAG)
    assert (status, "binning 2 × 2" in text) == (1, True)
    with pytest.raises(InputError, match="binning"):
        open_recording(BAG)


@pytest.mark.parametrize("topic", ["image_rect", "image_raw"])
@pytest.mark.parametrize("cameras", [("a", "b"), ("b",)])
@pytest.mark.parametrize(
    ("image_frame", "info_frame", "frames_in_tree"),
    [
        ("b_optical", "b_optical", "ab"),  # ZED, kitti2bag
        ("b_optical", "a_optical", "ab"),  # RealSense on ROS 2
        ("a_optical", "a_optical", "ab"),  # RealSense on ROS 1
        ("a_optical", "a_optical", "a"),  # image_pipeline
    ],
)
def test_a_baseline_is_counted_once(image_frame, info_frame, frames_in_tree, cameras, topic):
    links = [("lidar", "head", make_mount(x=0.5))]
    for name, y in zip(frames_in_tree, (0.06, -0.06), strict=False):
        links.append(("head", f"{name}_optical", make_mount(y=y, optical=True)))
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        bag.write("/tf_static", 0, bag.make_tf(links))
        write_camera(bag, f"/a/{topic}", "a_optical")
        write_images(bag, f"/b/{topic}", image_frame)
        info = bag.make_camera_info(LENS, info_frame, projection=make_projection(baseline_m=0.12))
        bag.write("/b/camera_info", 0, info)
    rig = open_recording(BAG, cameras=cameras).rig
    assert get_position(rig.cameras["b"]) == pytest.approx([0.5, -0.06, 0])
    # The guess is the recorded tree, so exporting it must leave each frame where it is.
    positions = {child: pose[:3, 3].tolist() for _, child, pose in links} | {
        "b_optical_frame": [0.5, -0.06, 0]
    }
    launch_file = calibnet.export(rig, "ros2")["static_transforms.launch.py"]
    for link in yaml.safe_load(launch_file.partition("LINKS = ")[2].partition("\n\n")[0]):
        expected = positions[link["child-frame-id"]]
        assert [float(link[axis]) for axis in "xyz"] == pytest.approx(expected, abs=1e-9)


def test_the_last_static_value_wins():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag)
        for time_s, parent, x in (
            (0.0, "old_parent", 0.1),
            (0.1, "lidar", 0.2),
            (0.6, "lidar", 0.5),
        ):
            bag.write("/tf_static", time_s, bag.make_tf([(parent, "camera", make_mount(x))]))
    assert get_position(open_recording(BAG).rig.cameras["cam"]) == pytest.approx([0.5, 0, 0])


def test_a_joint_that_moves_late_is_no_guess_and_is_never_exported():
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag)
        for time_s, x in ((0, 0.2), (4, 0.2), (60, 0.3)):
            bag.write("/tf", time_s, bag.make_tf([("lidar", "camera", make_mount(x))]))
    rig = open_recording(BAG).rig
    assert rig.cameras["cam"].camera_from_lidar is None
    with pytest.raises(InputError, match="from lidar to camera moves"):
        calibnet.export(rig.with_poses({"cam": make_mount(0.2)}), "ros2")


@pytest.mark.parametrize("speed_m_s", [2.0, 0.0])
@pytest.mark.parametrize("export_format", ["ros2", "urdf"])
def test_a_tracking_cameras_world_frames_are_never_exported(export_format, speed_m_s):
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag)
        bag.write("/tf_static", 0, bag.make_tf([("camera_link", "camera", make_mount())]))
        for time_s in (0.0, 0.3, 0.6):
            links = [("map", "odom", make_mount())]
            links.append(("odom", "camera_link", make_mount(speed_m_s * time_s)))
            bag.write("/tf", time_s, bag.make_tf(links))
    Path("rig.yaml").write_text(
        format_rig(open_recording(BAG).rig.with_poses({"cam": make_mount(1)}))
    )
    text, *_ = calibnet.export("rig.yaml", export_format).values()
    assert ['"lidar"' in text, '"map"' in text, '"odom"' in text] == [True, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_width": 80}, "give the intrinsics of this size"),
        ({"camera_matrix": [40, 0, 16, 0, 40, 12, 0, 0, 1]}, "rather one of about 32 × 24"),
    ],
)
def test_inspect_finds_what_calibrate_refuses(cli, change, message):
    write_one_camera_bag()
    lens_file = write_lens_file(**change)
    status, text = cli("inspect", BAG, "--rig", lens_file)
    assert (status, message in text) == (1, True)
    assert cli("calibrate", BAG, "--rig", lens_file)[0] == 2
