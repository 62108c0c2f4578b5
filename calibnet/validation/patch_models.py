"""Linear models of tracked patches, a measurement that does not depend on the learnt matcher.

A patch's pixel in the first image and the scan's surface define a point, which must project onto
the patch's pixel in the second image. With the surface's local warp W and each image's
reprojection error e, the residual is e₂ − W·e₁, and its Jacobian is J₂ − W·J₁.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF
from calibnet.adjustment.cluster_model import ClusterModel
from calibnet.adjustment.covariance import compute_jacobians
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.image_tracks import ImageTracks
from calibnet.estimation.parameters import Parameter
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches
from calibnet.geometry.motion import make_uniform_twist
from calibnet.matching.cascade import move_to_exposure
from calibnet.matching.protocol import View
from calibnet.matching.stereo.patches import TrackedPatches
from calibnet.validation.parameter_posterior import ParameterPosterior

_SIGMA_FACTOR = 2.0
"""On a patch's own sigma, for the errors of its depth and those that its neighbours share."""
_CAUCHY_SCALES = (8.0, 4.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0)
"""In sigmas, for each IRLS iteration."""
_PAIR_ROTATION_SIGMA_DEG = 0.3
"""Of the rotation between two exposures. The suspension moves faster than scans are taken."""
_MIN_PAIR_TRANSLATION_SIGMA_M = 0.003
_DAMPING_SIGMA = 0.1
_MAX_MEDIAN_RESIDUAL = 1.5
"""In sigmas. Beyond it the patches do not belong to one static scene."""


@dataclass(frozen=True)
class _PairModel:
    """Whitened (N, 2) residuals with their Jacobians."""

    residuals: Tensor
    jacobians: Tensor
    motion_jacobians: Tensor
    """(N, 2, 6) by the error of the motion between the two images, in units of its sigmas."""


def build_track_model(tracks: Sequence[ImageTracks], fit: CameraFit) -> ClusterModel | None:
    """Return the model around `fit`, with a cluster for each pair and its motion eliminated."""
    if not tracks:
        return None
    pairs, block_columns = zip(*(_linearize_tracks(item, fit) for item in tracks), strict=True)
    size = pairs[0].jacobians.shape[2]
    damping = torch.eye(size, dtype=torch.float64) / _DAMPING_SIGMA**2
    errors = [pair.residuals for pair in pairs]
    for scale in _CAUCHY_SCALES:
        results = [_eliminate_motion(p, e, scale) for p, e in zip(pairs, errors, strict=True)]
        systems = torch.stack([system for system, _ in results])
        hessians, gradients = systems[:, :size, :size], systems[:, :size, size]
        step = -torch.linalg.solve(hessians.sum(0) + damping, gradients.sum(0))
        errors = [
            pair.residuals
            + pair.jacobians @ step
            - pair.motion_jacobians @ (gain[:, :size] @ step + gain[:, size])
            for pair, (_, gain) in zip(pairs, results, strict=True)
        ]
    if not torch.cat(errors).norm(dim=1).median() < _MAX_MEDIAN_RESIDUAL:
        return None
    # The same sum of gradients, with their scatter taken at the optimum.
    scatter = gradients + hessians @ step
    gradients = scatter - scatter.mean(0) + gradients.mean(0)
    hessian = hessians.sum(0)
    return ClusterModel(block_columns[0], gradients, hessians, hessian, hessian)


def compute_stereo_lens_covariance(
    fit: CameraFit, first_fit: CameraFit, posteriors: Sequence[ParameterPosterior]
) -> Tensor:
    """Return the (6, 6) second moment that two cameras' models add to their relative pose's error.

    `fit` is the stereo constraint's. Images that overlap widely correct the `posteriors` of the
    first and the second camera, and a narrow overlap does not.
    """
    patches = fit.matches.to("cpu")
    assert isinstance(patches, TrackedPatches)
    fit = replace(fit, matches=patches)
    identity = torch.eye(4, dtype=torch.float64)
    first, columns = _compute_jacobians(CameraFit(first_fit.lens, identity, patches))
    second, _ = _compute_jacobians(fit)
    whitening = _compute_whitening(patches)
    residuals = (whitening @ (fit.projections - patches.pixels).double()[..., None])[..., 0]
    parts = [second[..., :POSE_DOF]]
    for part, posterior in zip(
        (-patches.warp_jacobians.double() @ first, second), posteriors, strict=True
    ):
        rows = [columns[parameter][0] for parameter in posterior.parameters]
        parts.append(part[..., rows] @ torch.linalg.cholesky(posterior.error_covariance))
    weights = _compute_weights(residuals, 1.0)
    jacobian = (weights * (whitening @ torch.cat(parts, 2))).flatten(0, 1)
    hessian, gradient = jacobian.T @ jacobian, jacobian.T @ (weights[..., 0] * residuals).flatten()

    pose, models = slice(POSE_DOF), slice(POSE_DOF, None)
    derivative = -hessian[pose, pose].pinverse() @ hessian[pose, models]
    information = hessian[models, models] + hessian[models, pose] @ derivative
    covariance = torch.linalg.inv(information + torch.eye(len(information)))
    mean = -covariance @ (gradient[models] + derivative.T @ gradient[pose])
    return derivative @ (covariance + mean.outer(mean)) @ derivative.T


def _linearize_tracks(
    tracks: ImageTracks, fit: CameraFit
) -> tuple[_PairModel, dict[str, list[int]]]:
    patches, motion = tracks.patches, tracks.first.motion
    assert motion is not None
    first = _observe_points(patches.points, patches.first_pixels, tracks.first, fit)
    second = _observe_points(patches.points, patches.pixels, tracks.second, fit)
    first_errors, second_errors = (
        (item.projections - item.matches.pixels).double()[..., None] for item in (first, second)
    )
    first_jacobians, block_columns = _compute_jacobians(first)
    second_jacobians, _ = _compute_jacobians(second)
    warps, whitening = patches.warp_jacobians.double(), _compute_whitening(patches)
    sigmas = motion.advance(tracks.first.lag_s + fit.time_offset_s).compute_pose_sigmas(
        tracks.second.lag_s - tracks.first.lag_s
    )
    sigma_m = math.hypot(sigmas[3:].square().mean().sqrt(), _MIN_PAIR_TRANSLATION_SIGMA_M)
    motion_sigmas = make_uniform_twist(sigma_m, _PAIR_ROTATION_SIGMA_DEG)
    model = _PairModel(
        residuals=(whitening @ (second_errors - warps @ first_errors))[..., 0],
        jacobians=whitening @ (second_jacobians - warps @ first_jacobians),
        motion_jacobians=whitening @ second_jacobians[..., :POSE_DOF] * motion_sigmas,
    )
    return model, block_columns


def _observe_points(points: Tensor, pixels: Tensor, view: View, fit: CameraFit) -> CameraFit:
    """Return `fit` with the scan's points as they are when their `pixels` are exposed."""
    ones = torch.ones(len(points))
    matches = move_to_exposure(Matches(points, pixels, ones, ones.long()), view, fit.time_offset_s)
    assert matches.velocities is not None
    delays_s = fit.readout_time_s * fit.lens.compute_row_fractions(pixels)
    points = matches.points + delays_s[:, None] * matches.velocities
    return replace(fit, matches=replace(matches, points=points))


def _compute_jacobians(fit: CameraFit) -> tuple[Tensor, dict[str, list[int]]]:
    camera = fit.make_observations(fit.matches, list(Parameter))
    camera_points = poses.transform(fit.camera_from_lidar, fit.matches.points)
    return compute_jacobians(camera, fit.camera_from_lidar, camera_points)


def _compute_whitening(patches: TrackedPatches) -> Tensor:
    assert patches.information is not None
    return torch.linalg.cholesky_ex(patches.information.double())[0].mT / _SIGMA_FACTOR


def _compute_weights(errors: Tensor, cauchy_scale: float) -> Tensor:
    """Return the (N, 1, 1) factors on the residuals."""
    return (1 + (errors / cauchy_scale).square().sum(1)).rsqrt()[:, None, None]


def _eliminate_motion(pair: _PairModel, errors: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the reduced normal equations of [Jacobian, residual], and the motion's regression."""
    weights = _compute_weights(errors, scale)
    rows = (weights * torch.cat([pair.jacobians, pair.residuals[..., None]], 2)).flatten(0, 1)
    by_motion = (weights * pair.motion_jacobians).flatten(0, 1)
    coupling = by_motion.T @ rows
    gain = torch.linalg.solve(by_motion.T @ by_motion + torch.eye(POSE_DOF), coupling)
    return rows.T @ rows - coupling.T @ gain, gain
