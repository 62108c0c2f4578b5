"""Nuisance parameters: errors of the sensor model, each defined by its Jacobian."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum, auto

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.sensor_model import CameraObservations
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.matching.protocol import View
from calibnet.motion.registration import build_kd_tree

_TIME_SAMPLE_SIZE = 8000


class Nuisance(StrEnum):
    """The names of the blocks that are tested, but never solved for."""

    SWEEP_TRAVEL = auto()
    """Uncompensated travel, forward and left, in metres per radian of the scanner's rotation."""
    SCAN_DIRECTION = auto()
    """A change of `SweepModel.direction`."""
    ELEVATION_OFFSET = auto()
    """Radians added to every point's elevation, as seen from the scanner."""
    ANISOTROPY = auto()
    """A change of the image's aspect ratio, and a shear of it."""
    DEPTH_SCALE = auto()
    """For a stereo constraint: a relative change of every range."""
    DEPTH_OFFSET = auto()
    """For a stereo constraint: metres added to every range."""


UNMODELLED_DEFORMATIONS = (Nuisance.SWEEP_TRAVEL, Nuisance.ELEVATION_OFFSET, Nuisance.ANISOTROPY)
"""Their estimates sample the systematic errors of the sensors and the matcher."""


def add_nuisance_blocks(
    fit: CameraFit, views: Sequence[View], ground: GroundFrame | None
) -> CameraObservations:
    """Return the fit's matches with the Jacobians of every applicable nuisance parameter.

    `ground` is None for a stereo constraint, whose points are in the first camera's frame.
    Without `views`, the only `Parameter`s are the time offset and the focal length, and the scan
    direction, the elevation offset and the anisotropy are left out.
    """
    points = fit.matches.points.double()
    jacobians: dict[str, Tensor] = {}
    if ground:
        horizontal_axes = ground.compute_rotation()[:2].to(points)
        x, y = horizontal_axes @ points.T
        heading_x, heading_y = horizontal_axes @ fit.camera_from_lidar[2, :3].to(points)
        azimuths = torch.atan2(heading_x * y - heading_y * x, heading_x * x + heading_y * y)
        jacobians[Nuisance.SWEEP_TRAVEL] = azimuths[:, None, None] * horizontal_axes.T
        if views:
            rays = points - views[0].scan.origin.to(points)
            tangents = torch.linalg.cross(rays, ground.up_axis.to(points)[None])
            upwards = torch.linalg.cross(F.normalize(tangents), rays)
            jacobians[Nuisance.ELEVATION_OFFSET] = upwards[..., None]
            jacobians[Nuisance.ANISOTROPY] = _compute_anisotropy_jacobians(fit, points)
    else:
        jacobians[Nuisance.DEPTH_SCALE] = points[..., None]
        jacobians[Nuisance.DEPTH_OFFSET] = F.normalize(points)[..., None]
    if fit.matches.velocities is not None:
        velocities = fit.matches.velocities.double()[..., None]
        if views:
            times_s = _look_up_point_times(fit, views)
            jacobians[Nuisance.SCAN_DIRECTION] = -times_s[:, None, None] * velocities
    parameters = list(Parameter) if views else [Parameter.TIME_OFFSET, Parameter.FOCAL_SCALE]
    camera = fit.make_observations(fit.matches, parameters)
    return replace(camera, point_jacobians={**camera.point_jacobians, **jacobians})


def compute_sweep_angle_rad(fit: CameraFit, ground: GroundFrame) -> float:
    """Return the scanner's mean rotation from forward while it sweeps this camera's view."""
    horizontal_axes = ground.compute_rotation()[:2]
    x, y = horizontal_axes @ fit.matches.points.cpu().double().T
    heading_x, heading_y = (horizontal_axes @ fit.camera_from_lidar[2, :3]).tolist()
    heading_rad = math.atan2(heading_y, heading_x)
    # If the view spans the start of the sweep, the points beyond it are one revolution away.
    revolutions = ((torch.atan2(y, x) - heading_rad) / math.tau).round()
    return abs(heading_rad + math.tau * float(revolutions.mean()))


def _compute_anisotropy_jacobians(fit: CameraFit, points: Tensor) -> Tensor:
    x, y, _ = poses.transform(fit.camera_from_lidar, points).T[..., None]
    right, down, _ = fit.camera_from_lidar[:3, :3].to(points)
    return torch.stack([x * right - y * down, y * right + x * down], 2)


def _look_up_point_times(fit: CameraFit, views: Sequence[View]) -> Tensor:
    """A matcher's points need not be returns, so each gets the time of the nearest return."""
    points, frames = fit.matches.points.cpu(), fit.matches.frame.cpu()
    times_s = torch.zeros(len(points))
    for view in views:
        scan = view.scan[:: len(view.scan.points) // _TIME_SAMPLE_SIZE + 1]
        if scan.times_s is None:
            continue
        returns = poses.transform(view.compute_exposure_from_scan(fit.time_offset_s), scan.points)
        is_in_frame = frames == view.frame
        _, nearest_rows = build_kd_tree(returns).query(points[is_in_frame].numpy())
        times_s[is_in_frame] = scan.times_s[torch.from_numpy(nearest_rows)]
    return times_s.to(fit.matches.points.device)
