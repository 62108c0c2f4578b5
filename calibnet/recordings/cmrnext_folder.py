"""CMRNext's custom folder: `calibration.yaml`, `camera/` and `lidar/`."""

from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field

from calibnet.formats.checks import build_lens, build_pose
from calibnet.formats.yaml_text import load_yaml, validate_document
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.camera_names import assign_only_lens
from calibnet.recordings.files import list_frames, measure_image_size, prefix_errors, read_text
from calibnet.recordings.recording import Recording

_CAMERA = "camera"


class _Calibration(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    fx: float
    fy: float
    cx: float
    cy: float
    initial_extrinsic: Annotated[list[float], Field(min_length=16, max_length=16)]


def is_cmrnext_folder(path: Path) -> bool:
    return (path / _CAMERA).is_dir() and (path / "lidar").is_dir()


def read_cmrnext_folder(path: Path, rig: Rig | None) -> Recording:
    frames = list_frames(path / "lidar", {_CAMERA: path / _CAMERA}, rig)
    if rig is not None:
        return Recording(str(path), assign_only_lens(rig, frames), frames)
    calibration_path = path / "calibration.yaml"
    text, size = read_text(calibration_path), measure_image_size(frames, _CAMERA)
    with prefix_errors(calibration_path):
        entry = validate_document(load_yaml(text), _Calibration)
        lens = build_lens(*size, [entry.fx, entry.fy, entry.cx, entry.cy])
        pose = build_pose(torch.tensor(entry.initial_extrinsic, dtype=torch.float64).view(4, 4))
    return Recording(str(path), Rig({_CAMERA: Camera(lens, pose, verdict="guess")}), frames)
