"""A sensor's pose as `xyz_m` and `rpy_deg`, beside or in place of its matrix.

Both describe the sensor's body frame (x forward, y left, z up) in the reference LiDAR's frame.
The rotation is Rz(yaw)·Ry(pitch)·Rx(roll), as in URDF.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats.checks import build_pose
from calibnet.formats.entries import Degrees, Entry, Metres, compute_checksum
from calibnet.geometry import poses

_TOLERANCE_M, _TOLERANCE_DEG = 5e-4, 0.01
_MIN_PITCH_COSINE = 1e-9


class PoseEntry(Entry):
    xyz_m: tuple[Metres, Metres, Metres] | None = None
    rpy_deg: tuple[Degrees, Degrees, Degrees] | None = None
    xyz_rpy_checksum: str | None = None


def compute_rpy_rad(parent_from_child: Tensor) -> list[float]:
    """Return roll, pitch and yaw. At a pitch of ±90°, where only their sum counts, roll is 0."""
    rows = parent_from_child.tolist()
    pitch_cosine = math.hypot(rows[2][1], rows[2][2])
    roll = math.atan2(rows[2][1], rows[2][2]) if pitch_cosine > _MIN_PITCH_COSINE else 0.0
    # The second column of R·Rx(-roll) gives a yaw that is accurate at any pitch.
    x, y = (row[1] * math.cos(roll) - row[2] * math.sin(roll) for row in rows[:2])
    return [roll, math.atan2(-rows[2][0], pitch_cosine), math.atan2(-x, y)]


def build_pose_from_rpy(xyz_m: Sequence[float], rpy_rad: Sequence[float]) -> Tensor:
    translation, angles_rad = torch.tensor([xyz_m, rpy_rad], dtype=torch.float64)
    return build_pose(poses.rigid(poses.rotation_zyx(angles_rad), translation))


def convert_to_body_pose(camera_from_lidar: Tensor) -> Tensor:
    """Return `lidar_from_body` of a camera."""
    return poses.inverse(poses.BODY_FROM_OPTICAL @ camera_from_lidar.double())


def convert_to_extrinsic(lidar_from_body: Tensor) -> Tensor:
    """Return `camera_from_lidar` of a camera."""
    return poses.inverse(lidar_from_body @ poses.BODY_FROM_OPTICAL)


def serialize_xyz_rpy(parent_from_body: Tensor | None) -> dict[str, Any]:
    if parent_from_body is None:
        return {"xyz_m": None, "rpy_deg": None}
    rpy_deg = map(math.degrees, compute_rpy_rad(parent_from_body))
    return {
        "xyz_m": [round(value, 6) + 0.0 for value in parent_from_body[:3, 3].tolist()],
        "rpy_deg": [round(value, 6) + 0.0 for value in rpy_deg],
    }


def serialize_pose_entry(parent_from_body: Tensor) -> dict[str, Any]:
    """Return the fields that go beside a matrix in a rig file."""
    fields = serialize_xyz_rpy(parent_from_body)
    return fields | {"xyz_rpy_checksum": compute_checksum(fields.values())}


def read_pose_entry(entry: PoseEntry, matrix_pose: Tensor | None, matrix_key: str) -> Tensor | None:
    """Return the body pose of `xyz_m` and `rpy_deg`, or None if the matrix applies.

    `matrix_pose` is the body pose by the entry's matrix. If only the matrix of a result was
    edited, it applies; any other disagreement is an error.
    """
    if entry.xyz_m is None and entry.rpy_deg is None:
        return None
    if entry.xyz_m is None or entry.rpy_deg is None:
        raise RigError("give xyz_m together with rpy_deg; [0, 0, 0] will do for a rough guess")
    pose = build_pose_from_rpy(entry.xyz_m, list(map(math.radians, entry.rpy_deg)))
    if matrix_pose is None:
        return pose
    if entry.xyz_rpy_checksum == compute_checksum([entry.xyz_m, entry.rpy_deg]):
        return None
    gap_m, gap_deg = poses.measure_distance(poses.inverse(pose), poses.inverse(matrix_pose))
    if gap_m > _TOLERANCE_M or gap_deg > _TOLERANCE_DEG:
        raise RigError(
            f"xyz_m and rpy_deg are {100 * gap_m:.1f} cm and {gap_deg:.2f}° from {matrix_key}; "
            f"remove {matrix_key} to use them, or remove them to use the matrix"
        )
    return None
