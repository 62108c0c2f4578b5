"""A ROS tf tree: for each frame, the link to its one parent."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.geometry import poses
from calibnet.geometry.rig import Link

Tree = Mapping[str, Link]


def list_ancestors(tree: Tree, frame: str) -> list[str]:
    """Return the frame, its parent, and so on up to its root."""
    frames = [frame]
    while frames[-1] in tree:
        frames.append(tree[frames[-1]].parent)
        if len(frames) > len(tree) + 1:
            raise RigError(f"the tf tree has a loop above {frame}; give each frame one parent")
    return frames


def select_static_links(tree: Tree) -> dict[str, Link]:
    return {child: link for child, link in tree.items() if link.parent_from_child is not None}


def lookup_transform(tree: Tree, target: str, source: str) -> Tensor | None:
    """Return `target_from_source`, or None if no path of static links joins the frames."""
    target_root, root_from_target = _compose_to_static_root(tree, target)
    source_root, root_from_source = _compose_to_static_root(tree, source)
    if target_root != source_root:
        return None
    return poses.inverse(root_from_target) @ root_from_source


def _compose_to_static_root(tree: Tree, frame: str) -> tuple[str, Tensor]:
    ancestor_from_frame = torch.eye(4, dtype=torch.float64)
    for ancestor in list_ancestors(tree, frame):
        if ancestor not in tree or (pose := tree[ancestor].parent_from_child) is None:
            break
        ancestor_from_frame = pose @ ancestor_from_frame
    return ancestor, ancestor_from_frame


def prune_tree(tree: Tree, frames: Iterable[str]) -> dict[str, Link]:
    """Return the links above these frames, up to their lowest common ancestor if they have one."""
    chains = [list_ancestors(tree, frame) for frame in frames]
    common_ancestors = set.intersection(*map(set, chains))
    children = (frame for chain in chains for frame in chain[:-1])
    return {child: tree[child] for child in children if child not in common_ancestors}


def make_optical_frame_name(camera_name: str) -> str:
    """Return the frame that an export gives to a camera without one of its own."""
    return re.sub(r"\W", "_", camera_name) + "_optical_frame"


def make_lidar_frame_name(lidar_name: str) -> str:
    """Return the frame that an export gives to a further LiDAR without one of its own."""
    return re.sub(r"\W", "_", lidar_name) + "_lidar_frame"
