"""Propagating the uncertainty of a camera's lens and readout time to its pose and its pixels."""

import math

import torch
from torch import Tensor

from calibnet.adjustment.covariance import compute_jacobians
from calibnet.estimation.parameters import LENS_PARAMETERS, Parameter, compute_lens_jacobian
from calibnet.geometry import poses
from calibnet.results import PROMISE_RANGES_M
from calibnet.validation.evidence import Evidence

_SAMPLE_SIZE = 2000


def compute_model_covariance(evidence: Evidence) -> Tensor:
    """Return what it adds to the (7, 7) covariance of the pose and the time offset.

    The pose is the one for a given offset, with its rotation about the written principal point.
    """
    if (posterior := evidence.posterior) is None:
        return torch.zeros(7, 7, dtype=torch.float64)
    by_pose = posterior.conditional_derivative - _compute_principal_point_rotations(evidence)
    derivative = torch.cat([by_pose, posterior.time_offset_derivative[None]])
    return derivative @ posterior.error_covariance @ derivative.T


def compute_principal_point_sigmas(evidence: Evidence) -> Tensor:
    """Return the (6,) sigmas of the rotation that the principal point's uncertainty stands for."""
    if (posterior := evidence.posterior) is None:
        return torch.zeros(6, dtype=torch.float64)
    rotations = _compute_principal_point_rotations(evidence)
    return (rotations @ posterior.error_covariance @ rotations.T).diagonal().sqrt()


def estimate_projection_sigma_deg(evidence: Evidence, pose_covariance: Tensor) -> float | None:
    """Return the RMS angular sigma of the matched points that are within the promise's ranges.

    `pose_covariance` is for an exact lens and readout time.
    """
    fit, posterior = evidence.fit, evidence.posterior
    if posterior is None:
        return None
    matches = fit.matches[:: len(fit.matches) // _SAMPLE_SIZE + 1]
    points = poses.transform(fit.camera_from_lidar, matches.points)
    ranges_m = points.norm(dim=1)
    is_selected = (ranges_m >= PROMISE_RANGES_M[0]) & (ranges_m <= PROMISE_RANGES_M[1])
    # In a small room, the farthest points stand in for those at the promise's ranges.
    points = points * (PROMISE_RANGES_M[0] / ranges_m[:, None]).clamp_min(1)
    if is_selected.any():
        matches, points = matches[is_selected], points[is_selected]
    camera = fit.make_observations(matches, LENS_PARAMETERS)
    jacobians, columns = compute_jacobians(camera, fit.camera_from_lidar, points)
    jacobians = jacobians.cpu()
    # The rotations about the camera's axes give the local scale, in pixels per radian.
    to_angles = torch.linalg.inv(torch.linalg.cholesky(jacobians[..., :3] @ jacobians[..., :3].mT))
    jacobians = to_angles @ jacobians
    by_pose = jacobians[..., :6]
    by_parameter = by_pose @ posterior.conditional_derivative
    for index, parameter in enumerate(posterior.parameters):
        if parameter in columns:
            by_parameter[..., index] += jacobians[..., columns[parameter][0]]
    variances = (by_pose @ pose_covariance * by_pose).sum((1, 2))
    variances += (by_parameter @ posterior.error_covariance * by_parameter).sum((1, 2))
    return math.degrees(variances.mean().sqrt())


def _compute_principal_point_rotations(evidence: Evidence) -> Tensor:
    """Return, per parameter, the (6, P) twist that keeps the principal ray on its pixel."""
    lens, posterior = evidence.fit.lens, evidence.posterior
    assert posterior is not None
    rotations = torch.zeros_like(posterior.derivative)
    for parameter, axis, sign in ((Parameter.CX, 1, -1), (Parameter.CY, 0, 1)):
        shift_px = compute_lens_jacobian(lens, parameter).sum()
        rotations[axis, posterior.parameters.index(parameter)] = sign * shift_px / lens.focal_px
    return rotations
