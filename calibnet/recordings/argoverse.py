"""A log of the Argoverse 2 sensor data set, in the vehicle's frame.

A sweep merges both scanners, and is compensated for motion to its stamp. The images are
undistorted, so the table's k1 to k3 do not apply to them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError, InputError, RecordingError
from calibnet.formats.checks import build_lens, build_pose
from calibnet.geometry import poses
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.files import prefix_errors
from calibnet.recordings.images import read_image
from calibnet.recordings.points import build_scan
from calibnet.recordings.pose_tables import build_quaternion_poses
from calibnet.recordings.recording import Frame, Recording, Scan

MAX_TABLE_BYTES = 128_000_000
_EXTRINSICS = "calibration/egovehicle_SE3_sensor.feather"
_POSE_COLUMNS = ("qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m")
_LENS_COLUMNS = ("width_px", "height_px", "fx_px", "fy_px", "cx_px", "cy_px")
_SCANNER = "up_lidar"
_MAX_LAG_NS = 50_000_000
"""From a sweep to its nearest image. The cameras run at 20 Hz."""
_STAMP_SIGMA_S = 0.002


def is_log(path: Path) -> bool:
    return (path / _EXTRINSICS).is_file()


def read_log(path: Path, rig: Rig | None) -> Recording:
    stated_rig, origin = read_calibration(path)
    scan_paths = _index_by_stamp(path / "sensors" / "lidar", ".feather")
    image_paths = {
        directory.name: _index_by_stamp(directory, ".jpg")
        for directory in sorted((path / "sensors" / "cameras").glob("*/"))
    }
    frames = [
        _build_frame(stamp_ns, partial(_read_scan, scan_path, origin), image_paths)
        for stamp_ns, scan_path in scan_paths.items()
    ]
    names = [name for name in stated_rig.cameras if any(name in f.images for f in frames)]
    if not names:
        raise RecordingError(
            f"{path} has no sweep in sensors/lidar with an image in sensors/cameras; "
            "give a whole log of the sensor data set, since the lidar data set has no images"
        )
    trajectory = _read_trajectory(path / "city_SE3_egovehicle.feather")
    rig = rig or stated_rig.select_cameras(names)
    return Recording(str(path), rig, frames, None, trajectory, compensated=True)


def read_calibration(path: Path) -> tuple[Rig, Tensor]:
    """Return a log's cameras, and the position of its upper scanner."""
    extrinsics_path, intrinsics_path = path / _EXTRINSICS, path / "calibration/intrinsics.feather"
    extrinsics = _read_table(extrinsics_path, _POSE_COLUMNS, "sensor_name")
    intrinsics = _read_table(intrinsics_path, _LENS_COLUMNS, "sensor_name")
    with prefix_errors(extrinsics_path):
        sensor_poses = map(build_pose, _stack_poses(extrinsics))
        vehicle_from_sensor = dict(zip(extrinsics["sensor_name"], sensor_poses, strict=True))
        if missing_names := {_SCANNER, *intrinsics["sensor_name"]} - vehicle_from_sensor.keys():
            raise RecordingError(f"{min(missing_names)} has no row; give the file as published")
    cameras = {}
    with prefix_errors(intrinsics_path):
        rows = np.column_stack([intrinsics[key] for key in _LENS_COLUMNS])
        for name, row in zip(intrinsics["sensor_name"], np.nan_to_num(rows).tolist(), strict=True):
            lens = build_lens(int(row[0]), int(row[1]), row[2:])
            pose = poses.inverse(vehicle_from_sensor[name])
            cameras[str(name)] = Camera(lens, pose, 0.0, _STAMP_SIGMA_S)
    return Rig(cameras), vehicle_from_sensor[_SCANNER][:3, 3].float()


def _build_frame(
    stamp_ns: int, load_scan: partial[Scan], image_paths: Mapping[str, Mapping[int, Path]]
) -> Frame:
    images, stamps_s = {}, {}
    for name, paths in image_paths.items():
        nearest_ns = min(paths, key=lambda image_ns: abs(image_ns - stamp_ns), default=None)
        if nearest_ns is not None and abs(nearest_ns - stamp_ns) <= _MAX_LAG_NS:
            images[name], stamps_s[name] = partial(read_image, paths[nearest_ns]), nearest_ns / 1e9
    return Frame(str(stamp_ns), load_scan, images, stamp_ns / 1e9, stamps_s)


def _index_by_stamp(directory: Path, suffix: str) -> dict[int, Path]:
    paths = (path for path in directory.glob(f"*{suffix}") if path.stem.isdecimal())
    return dict(sorted((int(path.stem), path) for path in paths))


def _read_scan(path: Path, origin: Tensor) -> Scan:
    try:
        columns = _read_table(path, ("x", "y", "z", "intensity"))
    except RecordingError as error:
        raise DamagedFrameError(str(error)) from error
    return replace(build_scan(columns, str(path)), origin=origin)


def _read_trajectory(path: Path) -> Trajectory | None:
    if not path.is_file():
        return None
    table = _read_table(path, ("timestamp_ns", *_POSE_COLUMNS))
    stamps_s, rows = np.unique(table["timestamp_ns"] / 1e9, return_index=True)
    with prefix_errors(path):
        return Trajectory(torch.from_numpy(stamps_s), _stack_poses(table)[rows.tolist()])


def _stack_poses(table: Mapping[str, NDArray[Any]]) -> Tensor:
    return build_quaternion_poses(np.column_stack([table[key] for key in _POSE_COLUMNS]))


def _read_table(
    path: Path, numeric_columns: Sequence[str], text_column: str | None = None
) -> dict[str, NDArray[Any]]:
    """Return these columns of a Feather file, the numeric ones as float64."""
    try:
        import pyarrow
    except ModuleNotFoundError as error:
        raise InputError("Argoverse 2 needs pyarrow; install it: pip install pyarrow") from error
    with prefix_errors(path):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise RecordingError(f"over the limit of {MAX_TABLE_BYTES:,} bytes")
        content = path.read_bytes()
        try:
            table = pyarrow.ipc.open_file(content).read_all()
            table.validate(full=True)
            columns = {key: np.asarray(table[key], np.float64) for key in numeric_columns}
            if text_column:
                columns[text_column] = np.array(list(map(str, table[text_column].to_pylist())))
        except (pyarrow.ArrowException, OSError, KeyError, ValueError, TypeError) as error:
            raise RecordingError(
                f"not a Feather table with the columns {', '.join(numeric_columns)} "
                f"({error!s:.100}); download it again"
            ) from error
    return columns
