"""KITTI odometry sequences, rectified ("sync") KITTI raw drives, and KITTI-360 drives."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import torch
from torch import Tensor

from calibnet.errors import RecordingError
from calibnet.formats.checks import build_lens, build_pose
from calibnet.geometry import poses
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.camera_names import assign_only_lens
from calibnet.recordings.files import (
    MAX_TIMESTAMP_BYTES,
    list_frames,
    measure_image_size,
    prefix_errors,
    read_rig,
    read_text,
)
from calibnet.recordings.recording import Frame, Recording

_TRIGGER_SIGMA_S = 0.002


def is_odometry_sequence(path: Path) -> bool:
    return (path / "velodyne").is_dir()


def is_raw_drive(path: Path) -> bool:
    has_scans = (path / "velodyne_points" / "data").is_dir()
    return has_scans and path.resolve().parent.name != "data_3d_raw"


def is_360_drive(path: Path) -> bool:
    """A drive is named by the directory of its images; that of its scans works too."""
    parent = path.resolve().parent
    return parent.name in ("data_2d_raw", "data_3d_raw") and all(
        (parent.with_name(part) / path.resolve().name).is_dir()
        for part in ("data_2d_raw", "data_3d_raw")
    )


def read_odometry_sequence(path: Path, rig: Rig | None) -> Recording:
    image_directories = {directory.name: directory for directory in path.glob("image_[0-3]")}
    frames = list_frames(path / "velodyne", image_directories, rig)
    if (path / "times.txt").exists():
        stamps = _read_stamps(path / "times.txt", float, frames)
        frames = [
            _add_stamps(frame, stamps, dict.fromkeys(frame.images, stamps)) for frame in frames
        ]
    if rig is not None:
        return Recording(str(path), assign_only_lens(rig, frames), frames, compensated=True)
    calibration = _CalibrationFile(path / "calib.txt")
    rectified_from_lidar = calibration.build_pose(calibration.read_matrix("Tr", 3, 4))
    cameras, cmrnext_poses = {}, {}
    for name in _list_camera_names(frames):
        key = f"P{name[-1]}"
        camera = calibration.read_camera(
            key, measure_image_size(frames, name), rectified_from_lidar
        )
        cameras[name] = _add_trigger_offset(camera, name, frames)
        shifted_along_x = rectified_from_lidar.clone()
        shifted_along_x[0, 3] += calibration.read_matrix(key, 3, 4)[0, 3] / cameras[name].lens.fx
        cmrnext_poses[name] = shifted_along_x
    return Recording(
        str(path), Rig(cameras), frames, Rig(cameras).with_poses(cmrnext_poses), compensated=True
    )


def read_raw_drive(path: Path, rig: Rig | None) -> Recording:
    frames = _list_raw_frames(path / "velodyne_points", path.glob("image_0[0-3]/data"), rig)
    if rig is None:
        date_directory = path.resolve().parent
        intrinsics_file, extrinsics_file = (
            _CalibrationFile(date_directory / "calib_cam_to_cam.txt"),
            _CalibrationFile(date_directory / "calib_velo_to_cam.txt"),
        )
        first_from_lidar = torch.cat(
            [extrinsics_file.read_matrix("R", 3, 3), extrinsics_file.read_matrix("T", 3, 1)], 1
        )
        rectified_from_lidar = extrinsics_file.build_pose(
            intrinsics_file.read_matrix("R_rect_00", 3, 3) @ first_from_lidar
        )
        cameras = {}
        for name in _list_camera_names(frames):
            cameras[name] = _add_trigger_offset(
                intrinsics_file.read_rectified_camera(name, rectified_from_lidar), name, frames
            )
        rig = Rig(cameras)
    return Recording(str(path), assign_only_lens(rig, frames), frames)


def read_360_drive(path: Path, rig: Rig | None) -> Recording:
    root, drive = path.resolve().parents[1], path.resolve().name
    image_root, calibration_directory = root / "data_2d_raw" / drive, root / "calibration"
    directories = [
        *image_root.glob("image_0[01]/data_rect"),
        *image_root.glob("image_0[23]/data_rgb"),
    ]
    frames = _list_raw_frames(root / "data_3d_raw" / drive / "velodyne_points", directories, rig)
    if rig is None:
        extrinsics_file, cameras = (
            _CalibrationFile(calibration_directory / "calib_cam_to_velo.txt"),
            {},
        )
        first_from_lidar = poses.inverse(
            extrinsics_file.build_pose(extrinsics_file.read_matrix("", 3, 4))
        )
        for name in _list_camera_names(frames):
            if name in ("image_00", "image_01"):
                intrinsics_file = _CalibrationFile(calibration_directory / "perspective.txt")
                pose = intrinsics_file.build_pose(
                    intrinsics_file.read_matrix("R_rect_00", 3, 3) @ first_from_lidar[:3]
                )
                cameras[name] = _add_trigger_offset(
                    intrinsics_file.read_rectified_camera(name, pose), name, frames
                )
            else:
                body_poses = _CalibrationFile(calibration_directory / "calib_cam_to_pose.txt")
                body_from_camera = body_poses.build_pose(body_poses.read_matrix(name, 3, 4))
                body_from_first = body_poses.build_pose(body_poses.read_matrix("image_00", 3, 4))
                [camera] = read_rig(calibration_directory / f"{name}.yaml").cameras.values()
                camera_from_first = poses.inverse(body_from_camera) @ body_from_first
                cameras[name] = Camera(camera.lens, camera_from_first @ first_from_lidar)
        rig = Rig(cameras)
    return Recording(str(image_root), assign_only_lens(rig, frames), frames)


def _list_raw_frames(
    lidar_directory: Path, image_directories: Iterable[Path], rig: Rig | None
) -> list[Frame]:
    directories = {directory.parent.name: directory for directory in image_directories}
    frames = list_frames(lidar_directory / "data", directories, rig)
    lidar = _read_stamps(lidar_directory / "timestamps.txt", _parse_datetime_s, frames)
    stamps = {
        name: _read_stamps(directories[name].with_name("timestamps.txt"), _parse_datetime_s, frames)
        for name in _list_camera_names(frames)
    }
    return [_add_stamps(frame, lidar, stamps) for frame in frames]


def _add_stamps(
    frame: Frame, lidar_stamps: dict[str, float], camera_stamps: dict[str, dict[str, float]]
) -> Frame:
    stamps_s = {name: camera_stamps[name][frame.name] for name in frame.images}
    return replace(frame, lidar_stamp_s=lidar_stamps.get(frame.name), camera_stamps_s=stamps_s)


def _add_trigger_offset(camera: Camera, name: str, frames: list[Frame]) -> Camera:
    """The scanner triggers these cameras, so their stamps' lag is only latency."""
    lags_s = [
        f.lidar_stamp_s - f.camera_stamps_s[name]
        for f in frames
        if f.lidar_stamp_s is not None and name in f.camera_stamps_s
    ]
    offset_s = round(statistics.median(lags_s or [0.0]), 4)
    return replace(camera, time_offset_s=offset_s, time_offset_sigma_s=_TRIGGER_SIGMA_S)


def _list_camera_names(frames: list[Frame]) -> list[str]:
    return sorted({name for frame in frames for name in frame.images})


def _parse_datetime_s(line: str) -> float:
    return datetime.fromisoformat(line).replace(tzinfo=UTC).timestamp()


def _read_stamps(
    path: Path, parse: Callable[[str], float], frames: list[Frame]
) -> dict[str, float]:
    """Return the stamps by frame name. A frame without images need not have one."""
    lines = read_text(path, MAX_TIMESTAMP_BYTES).splitlines()
    stamps = {}
    for frame in frames:
        try:
            stamps[frame.name] = parse(lines[int(frame.name)].strip())
        except (ValueError, IndexError) as error:
            if frame.images:
                raise RecordingError(
                    f"{path} needs a time for each frame, on the line of its number ({error})"
                ) from error
    return stamps


class _CalibrationFile:
    """A calibration file of `key: numbers` lines. A line of numbers alone has the empty key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        pairs = (line.rpartition(":") for line in read_text(path).splitlines() if line.strip())
        self.rows = {key.strip(): numbers.split() for key, _, numbers in pairs}

    def read_matrix(self, key: str, rows: int, columns: int) -> Tensor:
        try:
            numbers = [float(number) for number in self.rows[key]]
            return torch.tensor(numbers, dtype=torch.float64).view(rows, columns)
        except (KeyError, ValueError, RuntimeError) as error:
            raise RecordingError(
                f"{self.path} needs a line {key}: with {rows * columns} numbers; "
                "use the file from KITTI's calibration download"
            ) from error

    def build_pose(self, matrix: Tensor) -> Tensor:
        with prefix_errors(self.path):
            return build_pose(matrix)

    def read_rectified_camera(self, name: str, rectified_from_lidar: Tensor) -> Camera:
        width, height = self.read_matrix(f"S_rect_{name[-2:]}", 1, 2)[0].int().tolist()
        return self.read_camera(f"P_rect_{name[-2:]}", (width, height), rectified_from_lidar)

    def read_camera(self, key: str, size: tuple[int, int], rectified_from_lidar: Tensor) -> Camera:
        """Split P = K·[I | t], using all three entries of its last column."""
        projection = self.read_matrix(key, 3, 4)
        with prefix_errors(self.path):
            lens = build_lens(*size, projection[[0, 1, 0, 1], [0, 1, 2, 2]].tolist())
        shift = torch.linalg.solve(projection[:, :3], projection[:, 3])
        camera_from_rectified = poses.rigid(torch.eye(3, dtype=torch.float64), shift)
        return Camera(lens, camera_from_rectified @ rectified_from_lidar)
