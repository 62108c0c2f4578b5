import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from calibnet import InputError, Rig, open_recording, read_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.recordings.clouds import read_scan
from calibnet.recordings.rig_folder import write_rig_folder

STAMPS = "frame,lidar,front,left\n" + "".join(f"{i:06d},{i}.5,{i}.51,{i}.52\n" for i in range(10))


@pytest.fixture
def directory(street_directory, tmp_path):
    return shutil.copytree(street_directory, tmp_path / "copy [1]")


def test_rig_folder_gives_back_what_was_written(street, directory):
    recording = open_recording(directory)
    assert [frame.name for frame in recording.frames] == [frame.name for frame in street.frames]
    assert torch.equal(recording.frames[3].scan().points, street.frames[3].scan().points)
    assert (recording.load_image(3, "left").float() - street.load_image(3, "left")).abs().mean() < 3
    assert recording.sample_frames(2) == {"front": [2, 7], "left": [2, 7]}


def test_frames_load_lazily_and_damage_is_named(directory):
    (directory / "lidar/000001.bin").write_bytes(b"short")
    (directory / "cameras/left/000001.jpg").write_bytes(b"")
    recording = open_recording(directory)
    with pytest.raises(InputError, match=r"000001\.bin"):
        recording.frames[1].scan()
    with pytest.raises(InputError, match=r"000001\.jpg"):
        recording.load_image(1, "left")


def test_files_pair_by_name(directory):
    (directory / "cameras/left/000002.jpg").unlink()
    (directory / "lidar/000004.bin").unlink()
    (directory / "lidar/._000001.bin").write_bytes(b"left by macOS")
    (directory / "cameras/front/000000.jpg").rename(directory / "cameras/front/000000.JPG")
    assert {
        name: len(indices) for name, indices in open_recording(directory).sample_frames(99).items()
    } == {
        "front": 9,
        "left": 8,
    }
    shutil.rmtree(directory / "cameras/left")
    with pytest.raises(InputError, match="no image of camera left"):
        open_recording(directory)


def test_scans_without_images_stay_frames(directory):
    for path in directory.glob("cameras/*/00000[89].jpg"):
        path.unlink()
    (directory / "timestamps.csv").write_text(STAMPS[: STAMPS.index("000008")] + "000008,8.5,,\n")
    frames = open_recording(directory).frames
    assert [len(frame.images) for frame in frames] == [2] * 8 + [0, 0]
    assert [frame.lidar_stamp_s for frame in frames[7:]] == [7.5, 8.5, None]


@pytest.mark.parametrize("title", ["lidar", "cameras/lidar"])
def test_a_camera_named_lidar_has_its_own_stamps(directory, title):
    (directory / "cameras/left").rename(directory / "cameras/lidar")
    (directory / "rig.yaml").write_text(
        (directory / "rig.yaml").read_text().replace("left:", "lidar:")
    )
    (directory / "Timestamps.CSV").write_text(STAMPS.replace("left", title))
    recording = open_recording(directory)
    write_rig_folder(replace(recording, frames=recording.frames[2:3]), directory.with_name("saved"))
    [frame] = open_recording(directory.with_name("saved")).frames
    assert (frame.lidar_stamp_s, frame.camera_stamps_s) == (2.5, {"front": 2.51, "lidar": 2.52})


def test_intrinsics_for_another_size_are_refused(directory):
    cv2.imwrite(str(directory / "cameras/left/000000.jpg"), np.zeros((112, 256), np.uint8))
    with pytest.raises(InputError, match="is 256 × 112, but the rig says 512 × 224"):
        open_recording(directory).load_image(0, "left")


@pytest.mark.parametrize(
    "text",
    [
        STAMPS,
        "\ufeff" + STAMPS.replace("\n", "\r\n\r\n").replace(",", ";"),
        STAMPS.replace("00000", "").replace(",", ", ").title(),
        "sep=;\nDrive 1\n" + STAMPS.replace(",", ";").replace(".", ","),
        "# " + STAMPS.replace(",", "  ").replace("\n", "\r"),
        '"' + STAMPS.replace(",", '"|"').replace("\n", '"\n"').replace("2.5", "2.5e0", 1)[:-1],
    ],
)
def test_timestamps_as_people_save_them(directory, text):
    (directory / "timestamps.csv").write_bytes(text.encode())
    frame = open_recording(directory).frames[2]
    assert (frame.lidar_stamp_s, frame.camera_stamps_s) == (2.5, {"front": 2.51, "left": 2.52})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STAMPS.replace("3.51", "soon"), "line 5"),
        (STAMPS.replace(".", ","), "7 cells"),
        (STAMPS.replace("3.51", "1700000000510000000"), "write seconds"),
        (STAMPS.replace("left", "right"), "column named left"),
        (STAMPS.replace("000003", "000002"), "repeats"),
        ("", "column named frame"),
    ],
)
def test_bad_timestamps_are_named(directory, text, message):
    (directory / "timestamps.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_recording(directory)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        (
            "scan.pcd",
            "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
            "WIDTH 4\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 4\nDATA ascii\n",
        ),
        (
            "scan.ply",
            "ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty float y\n"
            "property float z\nproperty float intensity\nend_header\n",
        ),
    ],
)
def test_clouds_lose_only_their_missing_returns(name, header, tmp_path):
    (tmp_path / name).write_text(header + "1 2 3 7\nnan nan nan 0\n0 0 0 0\n4 5 6 9\n")
    scan = read_scan(tmp_path / name)
    assert scan.points.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert scan.intensity.tolist() == [7, 9]


def parse_calibration(path):
    rows = (
        line.split(":", 1) for line in path.read_text().splitlines() if "calib_time" not in line
    )
    return {key: np.array(numbers.split(), float) for key, numbers in rows}


def assert_projects_as(recording, name, matrix):
    """The reader's pose and lens against KITTI's own 3 × 4 formula."""
    points = recording.frames[0].scan().points.double()
    camera = recording.rig.cameras[name]
    pixels, is_visible = camera.lens.observe(poses.transform(camera.camera_from_lidar, points))
    expected = points[is_visible].numpy() @ matrix[:, :3].T + matrix[:, 3]
    assert is_visible.sum() > 10_000
    np.testing.assert_allclose(pixels[is_visible], expected[:, :2] / expected[:, 2:], atol=1e-3)


def test_kitti_odometry(data):
    recording = open_recording(data / "native/kitti-odometry")
    calib = parse_calibration(data / "native/kitti-odometry/sequences/04/calib.txt")
    first_from_lidar = np.r_[calib["Tr"], 0, 0, 0, 1].reshape(4, 4)
    assert len(recording.frames) == 2
    for name, key in (("image_2", "P2"), ("image_3", "P3")):
        assert_projects_as(recording, name, calib[key].reshape(3, 4) @ first_from_lidar)
        shift = recording.cmrnext_rig.require_calibrated_poses()[name].numpy() - first_from_lidar
        np.testing.assert_allclose(shift[:3, 3], [calib[key][3] / calib[key][0], 0, 0], atol=1e-12)


def test_kitti_raw(data):
    day = data / "native/kitti-raw/2011_09_26"
    recording = open_recording(day / "2011_09_26_drive_0002_sync")
    lenses, mount = (
        parse_calibration(day / "calib_cam_to_cam.txt"),
        parse_calibration(day / "calib_velo_to_cam.txt"),
    )
    chain = lenses["R_rect_00"].reshape(3, 3) @ np.c_[mount["R"].reshape(3, 3), mount["T"]]
    assert list(recording.rig.cameras) == ["image_02", "image_03"]
    assert_projects_as(
        recording, "image_03", lenses["P_rect_03"].reshape(3, 4) @ np.r_[chain, [[0, 0, 0, 1]]]
    )
    frame = recording.frames[0]
    assert frame.camera_stamps_s["image_02"] - frame.lidar_stamp_s == pytest.approx(
        0.01055, abs=1e-5
    )
    assert recording.rig.cameras["image_02"].time_offset_s == pytest.approx(-0.0105, abs=2e-4)


def test_cmrnext_folder(data):
    recording = open_recording(data / "native/cmrnext-custom")
    camera, scan = recording.rig.cameras["camera"], recording.frames[0].scan()
    assert (camera.lens.width, camera.lens.height, round(camera.lens.fy)) == (1920, 1200, 1014)
    assert camera.camera_from_lidar[2].tolist() == pytest.approx([1, 0, 0, 0])
    assert scan.intensity is None
    assert 200_000 < len(scan.points) <= 219_658


def test_a_folder_of_several_recordings_asks_for_one(data):
    with pytest.raises(InputError, match="holds 5 recordings"):
        open_recording(data / "eval")


def test_intrinsics_of_a_resized_image_open_but_do_not_calibrate(street, tmp_path):
    front = street.rig.cameras["front"]
    halved = replace(front.lens.resize(256, 112), width=512, height=224)
    (path := tmp_path / "rig.yaml").write_text(
        format_rig(Rig({"front": replace(front, lens=halved)}))
    )
    assert read_rig(path).cameras["front"].lens == halved
    with pytest.raises(InputError, match="rather one of about 250 × 104"):
        open_recording(street, path)
