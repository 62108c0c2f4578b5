"""nuScenes in its own layout: the key frames of one drive, with the vehicle's poses."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calibnet.errors import RecordingError
from calibnet.formats.camera_info import parse_camera_matrix
from calibnet.formats.checks import build_lens
from calibnet.geometry import poses
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.clouds import read_scan
from calibnet.recordings.files import prefix_errors, read_text
from calibnet.recordings.images import read_image
from calibnet.recordings.recording import Frame, Recording

MAX_TABLE_BYTES = 2_000_000_000
_TABLES = ("sensor", "calibrated_sensor", "scene", "sample", "sample_data", "ego_pose")
_LIDAR, _STAMP_SIGMA_S = "LIDAR_TOP", 0.002

Row = Mapping[str, Any]


def is_scene(path: Path) -> bool:
    """Recognize the directory of the tables, or `scene-0061` as if it were in there."""
    return ((path if path.exists() else path.parent) / "calibrated_sensor.json").is_file()


def read_scene(path: Path, rig: Rig | None) -> Recording:
    directory = path if path.exists() else path.parent
    if missing := [
        f"{name}.json" for name in _TABLES if not (directory / f"{name}.json").is_file()
    ]:
        raise RecordingError(
            f"{directory} lacks {', '.join(missing)}; unpack nuScenes' metadata whole"
        )
    texts = (read_text(directory / f"{name}.json", MAX_TABLE_BYTES) for name in _TABLES)
    try:
        tables = {
            name: {row["token"]: row for row in json.loads(text)}
            for name, text in zip(_TABLES, texts, strict=True)
        }
        with prefix_errors(directory):
            return _build_recording(path, directory.resolve().parent, tables, rig)
    except (KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise RecordingError(
            f"the tables in {directory} are damaged or do not belong together ({error!r:.80}); "
            "unpack nuScenes' metadata again"
        ) from error


def _build_recording(
    path: Path, root: Path, tables: Mapping[str, Mapping[str, Row]], rig: Rig | None
) -> Recording:
    scenes = {row["name"]: token for token, row in tables["scene"].items()}
    if path.name not in scenes and (len(scenes) != 1 or not path.exists()):
        example = Path(path if path.exists() else path.parent, min(scenes, default="scene-0001"))
        raise RecordingError(f"each scene has its own calibration; name one, as in {example}")
    scene = scenes.get(path.name) or next(iter(scenes.values()))
    rows = [
        r
        for r in tables["sample_data"].values()
        if tables["sample"][r["sample_token"]]["scene_token"] == scene
    ]

    def get_calibration(row: Row) -> Row:
        return tables["calibrated_sensor"][row["calibrated_sensor_token"]]

    samples: dict[str, dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: row["timestamp"]):
        sensor = tables["sensor"][get_calibration(row)["sensor_token"]]
        is_used = sensor["modality"] == "camera" or sensor["channel"] == _LIDAR
        if is_used and row["is_key_frame"] and (root / row["filename"]).is_file():
            samples.setdefault(row["sample_token"], {})[sensor["channel"]] = row
    bin_columns = rig.lidar_columns if rig else None
    frames, cameras = [], dict[str, Camera]()
    for sample in (sample for sample in samples.values() if _LIDAR in sample):
        lidar = sample.pop(_LIDAR)
        vehicle_from_lidar = _parse_pose(get_calibration(lidar))
        images = {name: partial(read_image, root / row["filename"]) for name, row in sample.items()}
        stamps_s = {name: row["timestamp"] / 1e6 for name, row in sample.items()}
        scan = partial(read_scan, root / lidar["filename"], bin_columns=bin_columns)
        frames.append(
            Frame(str(lidar["timestamp"]), scan, images, lidar["timestamp"] / 1e6, stamps_s)
        )
        for name in sorted(sample.keys() - cameras.keys()):
            row = sample[name]
            matrix = [cell for line in get_calibration(row)["camera_intrinsic"] for cell in line]
            lens = build_lens(row["width"], row["height"], parse_camera_matrix(matrix))
            pose = poses.inverse(_parse_pose(get_calibration(row))) @ vehicle_from_lidar
            cameras[name] = Camera(lens, pose, 0.0, _STAMP_SIGMA_S)
    if not cameras:
        raise RecordingError(
            f"the scene's images and scans are not in {root / 'samples'}; unpack them there"
        )
    ego_poses = {
        pose["timestamp"]: pose for pose in (tables["ego_pose"][r["ego_pose_token"]] for r in rows)
    }
    stamps = sorted(ego_poses)
    world_from_lidar = (
        torch.stack([_parse_pose(ego_poses[stamp]) for stamp in stamps]) @ vehicle_from_lidar
    )
    trajectory = Trajectory(torch.tensor(stamps, dtype=torch.float64) / 1e6, world_from_lidar)
    return Recording(str(path), rig or Rig(cameras), frames, None, trajectory, compensated=True)


def _parse_pose(row: Row) -> Tensor:
    wxyz, translation = (
        torch.tensor(row[k], dtype=torch.float64) for k in ("rotation", "translation")
    )
    return poses.rigid(poses.rotation_from_quaternion(wxyz), translation)
