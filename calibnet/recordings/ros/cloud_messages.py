"""Decoding PointCloud2, Livox's CustomMsg and Foxglove's PointCloud."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from calibnet.errors import DamagedFrameError
from calibnet.geometry import poses
from calibnet.recordings.points import Columns, build_scan
from calibnet.recordings.recording import Scan
from calibnet.recordings.ros.schemas import get_header
from calibnet.recordings.ros.transforms import build_poses, flatten_pose

_ROS_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
_FOXGLOVE_TYPES = dict(enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"), 1))
_LIVOX_FIELDS = ("x", "y", "z", "reflectivity", "offset_time")


def decode_scan(message: Any, topic: str) -> Scan:
    stamp_s, _ = get_header(message)
    name = f"the cloud on {topic} at {stamp_s:.3f} s"
    try:
        columns = _read_columns(message)
    except (ValueError, TypeError, AttributeError) as error:
        raise DamagedFrameError(
            f"{name} does not hold the points that it lists; repair the bag"
        ) from error
    scan = build_scan(columns, name, stamp_s)
    if not hasattr(message, "pose"):
        return scan
    # Foxglove's points are relative to the cloud's pose in the frame. An unset rotation is zero.
    row = torch.tensor(flatten_pose(message.pose.position, message.pose.orientation)).double()
    row[3] = row[3] if row[3:].any() else 1.0
    frame_from_scanner = build_poses(row)
    points = poses.transform(frame_from_scanner, scan.points)
    return replace(scan, points=points, origin=frame_from_scanner[:3, 3].float())


def get_field_names(message: Any) -> set[str]:
    if hasattr(message, "fields"):
        return {field.name for field in message.fields}
    return {*_LIVOX_FIELDS, "tag", "line"}


def is_livox(message: Any) -> bool:
    return {"tag", "line"} <= get_field_names(message)


def read_points_in_firing_order(message: Any) -> torch.Tensor:
    """Return (N, 3) points, with missing returns. A cloud with a row per beam is transposed."""
    columns = _read_columns(message)
    points = np.stack([columns[axis] for axis in "xyz"], 1, dtype=np.float32)
    if 1 < getattr(message, "height", 1) < getattr(message, "width", 1):
        points = points.reshape(message.height, message.width, 3).swapaxes(0, 1).reshape(-1, 3)
    return torch.from_numpy(points)


def _read_columns(message: Any) -> Columns:
    """Return the fields by name. Those of other types, such as booleans, are omitted."""
    if not hasattr(message, "fields"):
        points = message.points
        return {key: np.array([getattr(point, key) for point in points]) for key in _LIVOX_FIELDS}
    if hasattr(message, "point_stride"):
        shape = 1, len(message.data) // max(message.point_stride, 1)
        strides = len(message.data), message.point_stride
        byte_order, type_codes = "<", [_FOXGLOVE_TYPES.get(field.type) for field in message.fields]
    else:
        shape = message.height, message.width
        strides = max(message.row_step, message.width * message.point_step), message.point_step
        byte_order = ">" if message.is_bigendian else "<"
        type_codes = [_ROS_TYPES.get(field.datatype) for field in message.fields]
    if not shape[0] * shape[1]:
        return dict.fromkeys("xyz", np.zeros(0))
    if shape[0] * shape[1] > len(message.data):
        raise ValueError("the data is too short")
    columns = {}
    for field, type_code in zip(message.fields, type_codes, strict=True):
        if type_code:
            stored = np.ndarray(shape, byte_order + type_code, message.data, field.offset, strides)
            columns[field.name] = stored.astype(type_code).ravel()
    return columns
