"""A PandaSet sequence: the spinning scanner's points and the cameras, in the vehicle's frame.

Points are stored in the world frame, and each camera has a world pose at each of its own stamps.
The format states no extrinsics, so they follow from those poses and the vehicle's.
"""

import gzip
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError
from torch import Tensor

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.formats.checks import build_lens, build_pose
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.files import measure_image_size, prefix_errors, read_text
from calibnet.recordings.images import read_image
from calibnet.recordings.pickled_tables import parse_dataframe
from calibnet.recordings.points import build_scan
from calibnet.recordings.pose_tables import build_quaternion_poses
from calibnet.recordings.recording import Frame, Recording, Scan, sample_evenly

MAX_SCAN_BYTES = 128_000_000
"""After decompression. A published scan has 8 MB."""
_MAX_JSON_BYTES = 16_000_000
_SCANNER_POSITION_M = (0.0, 0.81, 1.85)
"""Of the Pandar64 in the vehicle's frame, which has x right, y forward and z up."""
_SPINNING_SCANNER_ID = 0
_STAMP_SIGMA_S = 0.002
_MAX_EXTRINSIC_SAMPLE_COUNT = 100


class _Position(BaseModel):
    x: FiniteFloat
    y: FiniteFloat
    z: FiniteFloat


class _Heading(_Position):
    w: FiniteFloat


class _Pose(BaseModel):
    position: _Position
    heading: _Heading


class _Intrinsics(BaseModel):
    fx: FiniteFloat
    fy: FiniteFloat
    cx: FiniteFloat
    cy: FiniteFloat


def is_sequence(path: Path) -> bool:
    return (path / "lidar" / "poses.json").is_file() and (path / "camera").is_dir()


def read_sequence(path: Path, rig: Rig | None) -> Recording:
    vehicle = _read_trajectory(path / "lidar")
    camera_trajectories = {
        directory.name: _read_trajectory(directory)
        for directory in sorted((path / "camera").glob("*/"))
        if any(directory.glob("*.jpg"))
    }
    frames = _list_frames(path, vehicle, camera_trajectories)
    cameras, stamps_s, world_poses = {}, [vehicle.stamps_s], [vehicle.world_from_lidar]
    for name in sorted({name for frame in frames for name in frame.images}):
        directory, trajectory = path / "camera" / name, camera_trajectories[name]
        with prefix_errors(directory):
            camera_from_vehicle = _estimate_extrinsic(vehicle, trajectory)
        lens = _read_lens(directory / "intrinsics.json", measure_image_size(frames, name))
        cameras[name] = Camera(lens, camera_from_vehicle, 0.0, _STAMP_SIGMA_S)
        # These give the vehicle's pose at each exposure, also before the first scan.
        stamps_s.append(trajectory.stamps_s)
        world_poses.append(trajectory.world_from_lidar @ camera_from_vehicle)
    if not cameras:
        raise RecordingError(
            f"{path} has no scan lidar/NN.pkl.gz with an image camera/NAME/NN.jpg; "
            "unpack the sequence whole"
        )
    unique_stamps_s, rows = np.unique(torch.cat(stamps_s).numpy(), return_index=True)
    trajectory = Trajectory(
        torch.from_numpy(unique_stamps_s), torch.cat(world_poses)[rows.tolist()]
    )
    return Recording(str(path), rig or Rig(cameras), frames, None, trajectory, compensated=True)


def _list_frames(path: Path, vehicle: Trajectory, cameras: Mapping[str, Trajectory]) -> list[Frame]:
    frames = []
    for index, stamp_s in enumerate(vehicle.stamps_s.tolist()):
        stem = f"{index:02d}"
        scan_paths = [path / "lidar" / f"{stem}{suffix}" for suffix in (".pkl.gz", ".pkl")]
        if (scan_path := next(filter(Path.is_file, scan_paths), None)) is None:
            continue
        image_paths = {
            name: image_path
            for name, trajectory in cameras.items()
            if index < len(trajectory.stamps_s)
            and (image_path := path / "camera" / name / f"{stem}.jpg").is_file()
        }
        scan = partial(_read_scan, scan_path, poses.inverse(vehicle.world_from_lidar[index]))
        images = {name: partial(read_image, item) for name, item in image_paths.items()}
        camera_stamps_s = {name: float(cameras[name].stamps_s[index]) for name in images}
        frames.append(Frame(stem, scan, images, stamp_s, camera_stamps_s))
    return frames


def _read_scan(path: Path, vehicle_from_world: Tensor) -> Scan:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(MAX_SCAN_BYTES + 1)
        if len(content) > MAX_SCAN_BYTES:
            raise ValueError(f"it has over {MAX_SCAN_BYTES:,} bytes")
        columns = parse_dataframe(content)
        if not columns.keys() >= set("xyzid") or len(set(map(len, columns.values()))) > 1:
            raise ValueError("it lacks the columns x, y, z, i and d")
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise DamagedFrameError(
            f"{path} is not a PandaSet scan ({error!s:.100}); give the file as published"
        ) from error
    rows = columns["d"] == _SPINNING_SCANNER_ID
    world_points = np.stack([columns[axis][rows] for axis in "xyz"], 1, dtype=np.float64)
    points = poses.transform(vehicle_from_world, torch.from_numpy(world_points)).numpy()
    fields = dict(zip("xyz", points.T, strict=True)) | {"intensity": columns["i"][rows]}
    return replace(build_scan(fields, str(path)), origin=torch.tensor(_SCANNER_POSITION_M))


def _estimate_extrinsic(vehicle: Trajectory, camera: Trajectory) -> Tensor:
    """Return the median over the exposures that lie between two of the vehicle's poses."""
    indices = sample_evenly(range(len(camera.stamps_s)), _MAX_EXTRINSIC_SAMPLE_COUNT)
    samples = [
        poses.inverse(camera.world_from_lidar[index]) @ world_from_vehicle
        for index in indices
        if (world_from_vehicle := vehicle.interpolate_pose(float(camera.stamps_s[index])))
        is not None
    ]
    if not samples:
        raise RecordingError("no stamp lies between two of the LiDAR's; give the whole JSON files")
    return build_pose(poses.median(torch.stack(samples)))


def _read_trajectory(directory: Path) -> Trajectory:
    """Return the world poses of the sensor in this directory."""
    entries = _read_json(directory / "poses.json", list[_Pose])
    stamps_s = _read_json(directory / "timestamps.json", list[FiniteFloat])
    if not entries or len(entries) != len(stamps_s) or stamps_s != sorted(set(stamps_s)):
        raise RecordingError(
            f"{directory} has {len(entries)} poses and {len(stamps_s)} stamps; "
            "give one increasing stamp for each pose"
        )
    rows = [
        (h.w, h.x, h.y, h.z, p.x, p.y, p.z) for h, p in ((e.heading, e.position) for e in entries)
    ]
    with prefix_errors(directory / "poses.json"):
        world_poses = build_quaternion_poses(np.array(rows))
    return Trajectory(torch.tensor(stamps_s, dtype=torch.float64), world_poses)


def _read_lens(path: Path, size: tuple[int, int]) -> Lens:
    entry = _read_json(path, _Intrinsics)
    with prefix_errors(path):
        return build_lens(*size, [entry.fx, entry.fy, entry.cx, entry.cy])


def _read_json[Value](path: Path, schema: type[Value]) -> Value:
    try:
        return TypeAdapter(schema).validate_json(read_text(path, _MAX_JSON_BYTES))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        location = ".".join(map(str, problem["loc"])) or "the file"
        raise RecordingError(
            f"{path}: {location}: {problem['msg']}; give the file as published"
        ) from error
