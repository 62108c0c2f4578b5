"""The JSON that the report's script reads."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from calibnet.formats.rig_writing import dump_yaml, format_header, serialize_lens, serialize_rig
from calibnet.formats.xyz_rpy import convert_to_body_pose
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Rig
from calibnet.output.overlay import DEPTH_RANGE_M
from calibnet.output.report.frames import EncodedFrame
from calibnet.output.tables import label_lidar
from calibnet.results import Calibration

_POSE_KEYS = ("camera_from_lidar", "xyz_m", "rpy_deg", "xyz_rpy_checksum")
_CLAIM_KEYS = ("verdict", "verdict_checksum", "calibrated", "fixed")
_ANGLE_STEP_COUNT = 18_000


def build_page_data(
    calibration: Calibration, frames: Mapping[str, Sequence[EncodedFrame]]
) -> dict[str, Any]:
    """Sensors are in lists, since a name may be anything. Poses are of their body frames."""
    rig, image_indices, cameras = calibration.rig, count(), []
    document = serialize_rig(rig)
    entries = document.pop("cameras")
    for name, result in calibration.cameras.items():
        camera, guess = rig.cameras[name], calibration.guess.cameras[name]
        cameras.append(
            {
                "name": name,
                "verdict": result.verdict,
                "lens": _serialize_lens(camera.lens),
                "pose": _serialize_body_pose(camera.camera_from_lidar),
                "guessLens": _serialize_lens((guess if guess.has_intrinsics else camera).lens),
                "guessPose": _serialize_body_pose(guess.camera_from_lidar),
                "entry": _format_entry(name, entries[name]),
                "entryWithoutPose": _format_entry_without_pose(name, entries[name]),
                "frames": [
                    _serialize_frame(frame, rig, next(image_indices)) for frame in frames[name]
                ],
            }
        )
    colours = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return {
        "cameras": cameras,
        "lidars": _list_lidars(rig),
        "rigHead": _format_head(rig, document),
        "colours": colours.ravel().tolist(),
        "depthRangeM": DEPTH_RANGE_M,
    }


def _list_lidars(rig: Rig) -> list[dict[str, Any]]:
    return [
        {"name": label_lidar(name), "verdict": rig.lidars[name].verdict, "pose": pose.tolist()}
        for name, pose in rig.get_lidar_poses().items()
    ]


def _serialize_frame(frame: EncodedFrame, rig: Rig, image_index: int) -> dict[str, Any]:
    name = frame.name
    if frame.lidar is not None:
        name += f" ({label_lidar(frame.lidar)}, {rig.lidars[frame.lidar].verdict or 'guess'})"
    return {
        "name": name,
        "imageIndex": image_index,
        "encodedPoints": frame.points,
        "hasIntensity": frame.has_intensity,
    }


def _serialize_body_pose(camera_from_lidar: Tensor | None) -> list[list[float]] | None:
    return None if camera_from_lidar is None else convert_to_body_pose(camera_from_lidar).tolist()


def _serialize_lens(lens: Lens) -> dict[str, Any]:
    """Add the angle from the axis beyond which the model folds back, or cannot project."""
    angles = torch.linspace(0, math.pi, _ANGLE_STEP_COUNT, dtype=torch.float64)
    rays = torch.stack([angles.sin(), torch.zeros_like(angles), angles.cos()], -1)
    valid_count = int(lens.can_project(rays).cumprod(0).sum())
    return serialize_lens(lens) | {"maxAngleRad": float(angles[max(valid_count - 1, 0)])}


def _format_head(rig: Rig, document: Mapping[str, Any]) -> str:
    """Return the rig file up to its cameras, which come last."""
    text = dump_yaml({**document, "cameras": [0]})  # the list keeps the file in block style
    return format_header(rig) + text.removesuffix(" [0]\n") + "\n"


def _format_entry(name: str, fields: Mapping[str, Any]) -> str:
    return textwrap.indent(dump_yaml({name: fields}), "  ")


def _format_entry_without_pose(name: str, fields: Mapping[str, Any]) -> str:
    """Return a guess's entry, to which the script appends `xyz_m` and `rpy_deg`."""
    kept_fields = {k: v for k, v in fields.items() if k not in (*_POSE_KEYS, *_CLAIM_KEYS)}
    # The list keeps the entry in block style.
    text = _format_entry(name, kept_fields | {"verdict": "guess", "xyz_m": [0]})
    return text.removesuffix("    xyz_m: [0]\n")
