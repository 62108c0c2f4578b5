"""A rotation of the camera in each frame, for the error of the motion at that exposure.

The suspension moves faster than scans are taken, so between them the rig's attitude is uncertain.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.adjustment.blocks import ParameterBlock, Prior
from calibnet.adjustment.sensor_model import CameraObservations
from calibnet.geometry import poses
from calibnet.geometry.motion import LEVER_ARM_M
from calibnet.matching.protocol import View

_MATCH_REDUNDANCY = 20.0
"""Neighbouring matches share their errors, so a prior counts this many times as much."""
_MIN_SIGMA_RAD = math.radians(0.01)
_MIN_SIGNIFICANT_SIGMA_RAD = math.radians(0.04)
"""A smaller error is hidden by the matcher's own in one frame."""


@dataclass(frozen=True)
class FrameRotations:
    """They are about the camera's axes, and already applied to the points of its matches."""

    frames: Tensor
    """(K,) frame indices, increasing."""
    values: Tensor
    """(K, 3) in radians."""
    information: Tensor
    """(K, 3, 3) of their priors, whose means are zero."""

    def split_observations(
        self, camera: CameraObservations, camera_from_lidar: Tensor, block_prefix: str
    ) -> Iterator[tuple[CameraObservations, ParameterBlock]]:
        """Yield each frame's observations, with the block of the change of its rotation."""
        points = camera.matches.points
        lidar_from_camera = camera_from_lidar[:3, :3].T.to(points)
        jacobians = -lidar_from_camera @ poses.hat(poses.transform(camera_from_lidar, points))
        for frame, value, information in zip(
            self.frames.tolist(), self.values, self.information, strict=True
        ):
            name = f"{block_prefix}rotation/{frame}"
            rows = (camera.matches.frame == frame).nonzero()[:, 0]
            parts = {**camera.point_jacobians, name: jacobians}
            parts = {block_name: part[rows] for block_name, part in parts.items()}
            yield (
                replace(camera, matches=camera.matches[rows], point_jacobians=parts),
                ParameterBlock(
                    name,
                    torch.zeros_like(value),
                    prior=Prior(-value, information),
                    metres_per_unit=LEVER_ARM_M,
                ),
            )

    def rotate_points(
        self, changes: Tensor, points: Tensor, frames: Tensor, camera_from_lidar: Tensor
    ) -> Tensor:
        """Apply small (K, 3) changes to (N, 3) points of these frames, in the LiDAR frame."""
        rotations = changes.to(points)[torch.searchsorted(self.frames.to(frames), frames)]
        camera_points = poses.transform(camera_from_lidar, points)
        camera_points = camera_points + torch.linalg.cross(rotations, camera_points)
        return poses.transform(poses.inverse(camera_from_lidar), camera_points)


def make_frame_rotations(
    views: Sequence[View], frames: Tensor, camera_from_lidar: Tensor, time_offset_s: float
) -> FrameRotations | None:
    """Return zeros for each of `frames`, or None if the motion is accurate enough without them."""
    frames = frames.unique().cpu()
    sigmas_by_frame = {
        view.frame: view.motion.compute_pose_sigmas(view.lag_s + time_offset_s)[:3]
        for view in views
        if view.motion
    }
    if not sigmas_by_frame:
        return None
    sigmas = torch.stack([sigmas_by_frame[frame] for frame in frames.tolist()])
    if sigmas.amax(1).median() < _MIN_SIGNIFICANT_SIGMA_RAD:
        return None
    rotation = camera_from_lidar[:3, :3]
    weights = _MATCH_REDUNDANCY / (sigmas.square() + _MIN_SIGMA_RAD**2)
    information = rotation @ weights.diag_embed() @ rotation.T
    return FrameRotations(frames, torch.zeros_like(sigmas), information)
