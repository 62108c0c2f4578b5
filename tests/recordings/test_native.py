"""Other tools' files and layouts."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation

from calibnet import DistortedPinhole, Fisheye, InputError, Mei, open_recording, read_rig
from calibnet.geometry import poses
from calibnet.recordings.clouds import read_scan
from tests.helpers import LENSES

ROS = """image_width: 640
image_height: 400
camera_matrix: {rows: 3, cols: 3, data: [430, 0, 322, 0, 436, 195, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients:
  data: [-0.28, 0.07, 0.002, -0.001, -0.006]
"""


def read_lens(file, extra=""):
    Path("rig.yaml").write_text(f"cameras:\n  a: {{intrinsics_file: '{file}', {extra}}}\n")
    return read_rig("rig.yaml").cameras["a"].lens


def test_every_real_cloud_reads(data):
    scans = {p.name: read_scan(p) for p in (data / "native/clouds").rglob("*.*")}
    assert len(scans) == 14
    assert all(len(scan.points) and scan.points.isfinite().all() for scan in scans.values())
    padded = np.frombuffer(
        (data / "native/clouds/000965.pcd")
        .read_bytes()
        .partition(b"DATA binary\n")[2][: 66781 * 48],
        "<f4",
    )
    rows = padded.reshape(-1, 12)
    rows = rows[np.isfinite(rows[:, 0]) & rows[:, :3].any(1)]
    np.testing.assert_array_equal(scans["000965.pcd"].points, rows[:, :3])
    np.testing.assert_array_equal(scans["000965.pcd"].intensity, rows[:, 4])
    [nuscenes] = [scan for name, scan in scans.items() if name.endswith(".pcd.bin")]
    assert (len(nuscenes.points), nuscenes.intensity.max()) == (34688, 255)
    assert scans["vlp16_1673400472138016708.pcd"].times_s is None  # they restart in each packet
    for name in ("binary.pcd", "binary_compressed.pcd", "ascii_with_underscore.pcd"):
        torch.testing.assert_close(scans[name].points, scans["ascii.pcd"].points, atol=1e-4, rtol=0)


@pytest.mark.parametrize("columns", [4, 5])
def test_a_bin_whose_size_fits_both_layouts(columns):
    rows = np.c_[np.random.default_rng(0).uniform(1, 9, (40, 4)), np.arange(40) % 32].astype("<f4")
    rows[:, :columns].tofile("000.bin")
    np.testing.assert_array_equal(read_scan(Path("000.bin")).points, rows[:, :3])


def test_real_intrinsics_files(data):
    directory = data / "native/calibration"
    for name in ("left", "right"):
        storage = cv2.FileStorage(
            str(directory / f"opencv-mlcc/{name}.yaml"), cv2.FILE_STORAGE_READ
        )
        lens, matrix = (
            read_lens(directory / f"opencv-mlcc/{name}.yaml"),
            storage.getNode("CameraMat").mat(),
        )
        assert [lens.fx, lens.fy, lens.cx, lens.cy] == matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()
        assert list(lens.distortion) == storage.getNode("DistCoeffs").mat().ravel().tolist()
    with pytest.raises(InputError, match="four distortion coefficients and no model"):
        read_lens(directory / "opencv-mlcc/camera.yaml")
    assert isinstance(read_lens(directory / "opencv-mlcc/camera.yaml", "model: fisheye"), Fisheye)
    assert read_lens(directory / "ros/test_calibration.yaml").distortion[:2] == (-1.04482, 1.59252)

    [chain] = (directory / "kalibr-hilti").iterdir()
    camera, entry = read_rig(chain).cameras["cam1"], yaml.safe_load(chain.read_text())["cam1"]
    assert camera.lens == Fisheye(720, 540, *entry["intrinsics"], tuple(entry["distortion_coeffs"]))
    assert (camera.topic, camera.camera_from_lidar) == (entry["rostopic"], None)
    with pytest.raises(InputError, match="choose one of cam0, cam1"):
        read_lens(chain)

    [argoverse] = (directory / "argoverse1").iterdir()
    with pytest.raises(InputError, match="lacks width and height"):
        read_rig(argoverse)
    extra = "intrinsics_camera: image_raw_ring_side_left, width: 1920, height: 1200"
    assert read_lens(argoverse, extra).cx == pytest.approx(967.739)


@pytest.mark.parametrize(
    "text",
    [
        ROS,
        "\ufeff" + ROS.replace("\n", "\r\n\r\n").replace("430", '"430"').replace("0.002", "2e-3"),
        json.dumps(yaml.safe_load(ROS)),
    ],
)
def test_an_intrinsics_file_as_people_save_it(text):
    Path("lens.yaml").write_bytes(text.encode())
    assert read_lens("lens.yaml") == LENSES["plumb_bob"]


@pytest.mark.parametrize(("flag", "lens_type"), [("false", DistortedPinhole), ("true", Fisheye)])
def test_a_file_of_opencv_5(flag, lens_type):
    Path("lens.yaml").write_text(
        f"%YAML 1.2\n---\nimage_width: 64\nimage_height: 48\nfisheye_model: {flag}\n"
        "camera_matrix: !!opencv-matrix\n  data: [60., 0., 32., 0., 60., 24., 0., 0., 1.]\n"
        "distortion_coefficients: !!opencv-nd-matrix\n  sizes: [4]\n  data: [-0.1, 0.01, 0., 0.]\n"
    )
    assert read_lens("lens.yaml") == lens_type(64, 48, 60, 60, 32, 24, (-0.1, 0.01, 0, 0))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("model", "key", "lens_type"),
    [("Pinhole", "cam_d0", DistortedPinhole), ("EquidistantCamera", "k1", Fisheye)],
)
def test_a_file_of_fast_livo2(model, key, lens_type, is_nested):
    document = {"cam_model": model, "cam_width": 1280, "cam_height": 1024, "scale": 0.5, key: -0.09}
    document |= {"cam_fx": 870.5, "cam_fy": 869, "cam_cx": 630, "cam_cy": 520}
    if is_nested:
        document = {"/**": {"ros__parameters": {"camera": document}}}
    Path("lens.yaml").write_text(yaml.safe_dump(document))
    assert read_lens("lens.yaml") == lens_type(1280, 1024, 870.5, 869, 630, 520, (-0.09, 0, 0, 0))


def test_a_real_bag_takes_its_only_lens(data):
    directory = data / "native/bags/ilcc"
    recording = open_recording(directory, directory / "pointgrey.yaml")
    camera = recording.rig.cameras["pointgrey"]
    assert (camera.topic, round(camera.lens.fx)) == ("/camera/image_raw", 1061)
    assert recording.load_image(0, "pointgrey").shape == (3, 1200, 1920)


@pytest.mark.parametrize("suffix", ["xml", "yml", "json"])
def test_files_that_opencv_wrote(suffix):
    storage = cv2.FileStorage(f"lens.{suffix}", cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 400)
    storage.write("camera_matrix", np.array([[430, 0, 322], [0, 436, 195], [0, 0, 1.0]]))
    storage.write("distortion_coefficients", np.array([LENSES["rational"].distortion + (0,) * 6]))
    storage.release()
    assert read_lens(f"lens.{suffix}").distortion[:8] == LENSES["rational"].distortion


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("430, 0, 322, 0, 436, 195, 0, 0, 1", "430, 0, 0, 0, 436, 0, 322, 195, 1", "transposed"),
        ("plumb_bob", "double_sphere", "not supported"),
        ("distortion_coefficients", "coefficients", "no distortion_coefficients"),
        ("-0.28", "-0,28", "must be k1"),
        ("640", "1280", "differ|only once"),
    ],
)
def test_mistakes_in_an_intrinsics_file(old, new, message):
    Path("lens.yaml").write_text(ROS.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_lens("lens.yaml", "width: 640")


def test_nuscenes(data):
    tables = Path(shutil.copytree(data / "native/nuscenes-tables/v1.0-mini", "v1.0-mini"))
    tables.chmod(0o755)
    with pytest.raises(InputError, match=r"lacks sample\.json, sample_data\.json, ego_pose\.json"):
        open_recording(".")
    channels = {
        row["token"]: row["channel"] for row in json.loads((tables / "sensor.json").read_text())
    }
    calibrations = {
        channels[r["sensor_token"]]: r
        for r in json.loads((tables / "calibrated_sensor.json").read_text())
    }
    scene, rows, ego_poses = json.loads((tables / "scene.json").read_text())[0], [], []
    Path("samples").mkdir()
    shutil.copy(next((data / "native/clouds").glob("*.pcd.bin")), "samples/a.pcd.bin")
    cv2.imwrite("samples/a.jpg", np.zeros((900, 1600), np.uint8))
    for step in range(-3, 4):  # at 10 m/s, with the image 35 ms before the scan
        for channel, lag_us, file in (
            ("LIDAR_TOP", 0, "a.pcd.bin"),
            ("CAM_FRONT", -35_000, "a.jpg"),
        ):
            token, stamp = f"{channel}{step}", 10**15 + 50_000 * step + lag_us
            ego_poses.append(
                {
                    "token": token,
                    "timestamp": stamp,
                    "rotation": [1, 0, 0, 0],
                    "translation": [(stamp - 10**15) / 1e5, 7, 0],
                }
            )
            rows.append(
                {"token": token, "sample_token": "s", "ego_pose_token": token, "timestamp": stamp}
                | {
                    "calibrated_sensor_token": calibrations[channel]["token"],
                    "is_key_frame": step == 0,
                }
                | {"filename": f"samples/{file}", "width": 1600, "height": 900}
            )
    samples = [{"token": "s", "scene_token": scene["token"]}]
    for name, table in (("sample", samples), ("sample_data", rows), ("ego_pose", ego_poses)):
        (tables / f"{name}.json").write_text(json.dumps(table))
    with pytest.raises(InputError, match=r"name one, as in v1\.0-mini/scene-0061"):
        open_recording("v1.0-mini")

    recording = open_recording("v1.0-mini/scene-0061")
    [frame], camera = recording.frames, recording.rig.cameras["CAM_FRONT"]
    moved = recording.trajectory.estimate_motion(frame.lidar_stamp_s).compute_pose(
        recording.get_lag_s(0, "CAM_FRONT")
    )
    points = frame.scan().points.double()
    pixels, is_visible = camera.lens.observe(
        poses.transform(camera.camera_from_lidar @ moved.inverse(), points)
    )
    # The chain of nuScenes' own tools: LiDAR, vehicle, world, vehicle at the image's time, camera.
    lidar, front = calibrations["LIDAR_TOP"], calibrations["CAM_FRONT"]
    vehicle_from_lidar, vehicle_from_camera = (
        Rotation.from_quat(m["rotation"], scalar_first=True) for m in (lidar, front)
    )
    vehicle = (
        vehicle_from_lidar.apply(points[is_visible].numpy()) + lidar["translation"] + [0.35, 0, 0]
    )
    expected = vehicle_from_camera.inv().apply(vehicle - front["translation"]) @ np.transpose(
        front["camera_intrinsic"]
    )
    assert is_visible.sum() > 2000
    np.testing.assert_allclose(pixels[is_visible], expected[:, :2] / expected[:, 2:], atol=0.01)


def test_kitti_360():
    rng, drive = np.random.default_rng(0), "2013_05_28_drive_0000_sync"
    to_velo, first, third, rectifying = poses.exp(torch.tensor(rng.normal(0, 0.4, (4, 6)))).numpy()
    projection = np.array([[552.0, 0, 682, -328], [0, 552, 238, 0], [0, 0, 1, 0]])

    def format_line(key, matrix):
        return key + " ".join(map(str, np.ravel(matrix))) + "\n"

    files = {
        "calibration/calib_cam_to_velo.txt": format_line("", to_velo[:3]),
        "calibration/calib_cam_to_pose.txt": format_line("image_00: ", first[:3])
        + format_line("image_02: ", third[:3]),
        "calibration/perspective.txt": "calib_time: 09-Jan-2012 13:57:47\n"
        + format_line("R_rect_00: ", rectifying[:3, :3])
        + format_line("P_rect_01: ", projection)
        + format_line("S_rect_01: ", [1408.0, 376.0]),
        "calibration/image_02.yaml": "%YAML:1.0\n---\nmodel_type: MEI\n"
        "image_width: 1400\nimage_height: 1400\n"
        "mirror_parameters: {xi: 2.2}\n"
        "distortion_parameters: {k1: 0.02, k2: 1.6, p1: 0.001, p2: 0}\n"
        "projection_parameters: {gamma1: 1336, gamma2: 1335, u0: 716, v0: 705}\n",
    }
    for sensor, file in (
        ("2d_raw/{}/image_01", "data_rect/0000000000.png"),
        ("2d_raw/{}/image_02", "data_rgb/0000000000.png"),
        ("3d_raw/{}/velodyne_points", "data/0000000000.bin"),
    ):
        directory = f"data_{sensor.format(drive)}"
        files |= {
            f"{directory}/{file}": "",
            f"{directory}/timestamps.txt": "2013-05-28 08:46:02.802247461\n",
        }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    cameras = open_recording(".").rig.cameras
    lens, pose = cameras["image_01"].lens, cameras["image_01"].camera_from_lidar.numpy()
    rectifying[:3, 3] = 0
    matrix = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])
    np.testing.assert_allclose(
        matrix @ pose[:3], projection @ rectifying @ np.linalg.inv(to_velo), atol=1e-8
    )
    assert cameras["image_02"].lens == Mei(
        1400, 1400, 1336, 1335, 716, 705, (2.2, 0.02, 1.6, 0.001, 0)
    )
    expected = np.linalg.inv(to_velo @ np.linalg.inv(first) @ third)
    np.testing.assert_allclose(cameras["image_02"].camera_from_lidar, expected, atol=1e-9)
