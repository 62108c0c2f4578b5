"""Collecting a bag's tf tree and odometry, one message at a time."""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calibnet.formats import tf
from calibnet.formats.checks import MAX_OFFSET_M
from calibnet.geometry import poses
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Link
from calibnet.recordings.ros.schemas import get_header, normalize_frame_id

PoseRow = tuple[float, ...]
"""x, y, z, and a quaternion as w, x, y, z."""

_WORLD_FRAMES = frozenset({"earth", "map", "odom", "world"})
"""A link from one of these on `/tf` is a localization, even if the robot never moves."""
_MAX_STATIC_CHANGE = 1e-4
"""In metres, and in quaternion components."""


def is_world_frame(frame: str, world_frames: Collection[str] = _WORLD_FRAMES) -> bool:
    return frame in world_frames or frame.rpartition("/")[2] in world_frames


def flatten_pose(position: Any, rotation: Any) -> PoseRow:
    return position.x, position.y, position.z, rotation.w, rotation.x, rotation.y, rotation.z


def build_poses(rows: Tensor) -> Tensor:
    """Return (..., 4, 4) transforms from (..., 7) pose rows."""
    return poses.rigid(poses.rotation_from_quaternion(rows[..., 3:]), rows[..., :3])


@dataclass
class _LinkState:
    parent: str
    row: PoseRow
    log_time_ns: int
    has_changed: bool = False


class TransformCollector:
    """Keeps one state for each frame, and the odometry's poses."""

    def __init__(self) -> None:
        self._static_links: dict[str, _LinkState] = {}
        self._dynamic_links: dict[str, _LinkState] = {}
        self._world_frames = set(_WORLD_FRAMES)
        self._odometry_rows: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        """By topic and body frame: stamps and pose rows."""

    def add_transforms(self, topic: str, log_time_ns: int, message: Any) -> None:
        is_static = "static" in topic.rpartition("/")[2]
        for parent, child, row in _iter_transforms(message):
            if is_static:
                previous = self._static_links.get(child)
                if previous is None or log_time_ns >= previous.log_time_ns:
                    self._static_links[child] = _LinkState(parent, row, log_time_ns)
            elif (first := self._dynamic_links.get(child)) is None:
                self._dynamic_links[child] = _LinkState(parent, row, log_time_ns)
            elif not first.has_changed:
                first.has_changed = parent != first.parent or not _is_same_pose(row, first.row)

    def add_odometry(self, topic: str, message: Any) -> None:
        stamp_s, world_frame = get_header(message)
        if hasattr(message, "body_frame_id"):
            body_frame, pose = message.body_frame_id, message.pose
        else:
            body_frame, pose = message.child_frame_id, message.pose.pose
        self._world_frames.add(world_frame)
        rows = self._odometry_rows[topic, normalize_frame_id(body_frame)]
        rows.extend([stamp_s, *flatten_pose(pose.position, pose.orientation)])

    def build_tree(self) -> dict[str, Link]:
        """Return each frame's link. The last static value wins, as in tf2.

        A link on `/tf` counts as static if it never changes, as old static publishers send them.
        """
        newest_first = sorted(self._static_links.items(), key=lambda item: -item[1].log_time_ns)
        changed = [item for item in self._dynamic_links.items() if item[1].has_changed]
        tree: dict[str, Link] = {}
        for child, state in [*changed, *newest_first, *self._dynamic_links.items()]:
            if child in tree or child in tf.list_ancestors(tree, state.parent):
                continue
            is_localization = is_world_frame(state.parent, self._world_frames)
            is_moving = state.has_changed or (
                is_localization and state is not self._static_links.get(child)
            )
            # A distant parent is the origin of a map, and not part of the rig.
            if is_moving or math.hypot(*state.row[:3]) >= MAX_OFFSET_M:
                tree[child] = Link(state.parent, None)
            else:
                pose = build_poses(torch.tensor(state.row, dtype=torch.float64))
                tree[child] = Link(state.parent, pose)
        return tree

    def build_trajectory(self, tree: tf.Tree, lidar_frame: str) -> Trajectory | None:
        """Return the first odometry whose body frame is rigidly joined to the LiDAR's."""
        for (_, body_frame), values in sorted(self._odometry_rows.items()):
            body_from_lidar = tf.lookup_transform(tree, body_frame, lidar_frame)
            rows = torch.frombuffer(values, dtype=torch.float64).view(-1, 8)
            rows = rows[rows.isfinite().all(1) & rows[:, 4:].any(1)]
            if body_from_lidar is not None and len(rows):
                rows = rows[rows[:, 0].argsort(stable=True)]
                world_from_lidar = build_poses(rows[:, 1:]) @ body_from_lidar
                return Trajectory(rows[:, 0].contiguous(), world_from_lidar)
        return None


def _iter_transforms(message: Any) -> Iterator[tuple[str, str, PoseRow]]:
    """Yield parent, child and pose. Like tf2, skip invalid transforms."""
    for entry in getattr(message, "transforms", [message]):
        if hasattr(entry, "header"):
            parent, transform = entry.header.frame_id, entry.transform
        else:
            parent, transform = entry.parent_frame_id, entry
        parent, child = normalize_frame_id(parent), normalize_frame_id(entry.child_frame_id)
        row = flatten_pose(transform.translation, transform.rotation)
        if parent and child and parent != child and math.isfinite(sum(row)) and any(row[3:]):
            yield parent, child, row


def _is_same_pose(first: PoseRow, second: PoseRow) -> bool:
    if first == second:
        return True
    negated = [-value for value in second[3:]]  # the same rotation
    rotation_change = min(math.dist(first[3:], second[3:]), math.dist(first[3:], negated))
    return max(math.dist(first[:3], second[:3]), rotation_change) < _MAX_STATIC_CHANGE
