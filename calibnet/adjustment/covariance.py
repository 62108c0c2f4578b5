"""The uncertainty of one camera's pose, from noise and from nuisance parameters.

Matches within an image are correlated, so the inverse Hessian underestimates the covariance. A
cluster-robust sandwich estimator is used instead. The curvature comes from finite differences of
the gradient, since the solver's Hessian is only an upper bound.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF
from calibnet.adjustment.cluster_model import POSE_COLUMNS, ClusterModel
from calibnet.adjustment.sensor_model import CameraObservations, compute_pixel_jacobians
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches, clamp_eigenvalues

_SIGNIFICANCE_CHI2 = 12.0


@dataclass(frozen=True)
class NuisanceEstimate:
    """The first entry of a block that the model holds fixed, as the matches estimate it."""

    value: float
    sigma: float
    """Infinite if the matches do not constrain it."""
    pose_derivative: Tensor
    """(6,) the change of the optimal pose per unit of the parameter."""


@dataclass(frozen=True)
class Sensitivity:
    """Poses are twists: radians about, then metres along, the camera's axes."""

    noise_covariance: Tensor
    """(6, 6)."""
    unit_bias_covariance: Tensor
    """(6, 6) if all matches shared an error of 1 px RMS along each of the pose's directions."""
    nuisance_estimates: Mapping[str, NuisanceEstimate]
    """By block."""
    significant_shifts: Mapping[str, Tensor]
    """For each block that differs significantly from zero: the pose's change if it were free."""
    model: ClusterModel


def pool_estimates(estimates: Iterable[NuisanceEstimate]) -> tuple[float, float]:
    """Return the inverse-variance mean and its sigma, for a parameter that cameras share."""
    weighted_values = [(max(item.sigma, 1e-9) ** -2, item.value) for item in estimates]
    total_weight = sum(weight for weight, _ in weighted_values)
    if not total_weight:
        return 0.0, math.inf
    mean = sum(weight * value for weight, value in weighted_values) / total_weight
    return mean, total_weight**-0.5


def estimate_sensitivity(
    camera: CameraObservations,
    camera_from_lidar: Tensor,
    clusters: Tensor,
    free_blocks: Collection[str],
    cauchy_scale_px: float,
    window_cells: float,
    step_px: float,
    rotation_priors: tuple[Tensor, Tensor] | None = None,
) -> Sensitivity | None:
    """Return None if the pose is not a strict minimum.

    Args:
        camera: The matches, with the Jacobians of the blocks to test.
        camera_from_lidar: The solution, at which all those blocks are zero.
        clusters: (N,) the statistically independent group of each match, numbered from 0.
        free_blocks: The vector blocks that were solved for.
        cauchy_scale_px: Of the robust loss.
        window_cells: See `Matches.fit_gaussians`.
        step_px: The step of the finite differences. It is also the smallest RMS change of the
            projections that is attributed to a nuisance parameter and not to the matcher.
        rotation_priors: If given, the arguments of `ClusterModel.eliminate_rotations`.
    """
    cluster_count = int(clusters.max()) + 1
    if cluster_count < 2:
        return None
    camera_points = poses.transform(camera_from_lidar, camera.matches.points)
    jacobians, block_columns = compute_jacobians(camera, camera_from_lidar, camera_points)
    projections = camera.lens.project(camera_points)[0]

    def compute_gradients(pixels: Tensor) -> Tensor:
        gaussians = camera.matches.fit_gaussians(pixels, window_cells)
        return _compute_loss_gradients(gaussians, pixels, cauchy_scale_px)

    differences = [
        compute_gradients(projections + step) - compute_gradients(projections - step)
        for step in step_px * torch.eye(2).to(projections)
    ]
    curvatures = torch.stack(differences, 2) / (2 * step_px)
    curvatures = (curvatures + curvatures.mT) / 2
    gradients, convex_curvatures = compute_gradients(projections), clamp_eigenvalues(curvatures)
    sums = []
    for rows in clusters.argsort(stable=True).split(clusters.bincount().tolist()):
        part = jacobians[rows]
        factors = gradients[rows, :, None], curvatures[rows] @ part, convex_curvatures[rows] @ part
        sums.append(part.flatten(0, 1).T @ torch.cat([*factors, part], 2).flatten(0, 1))
    size = jacobians.shape[2]
    scores, hessians, convex_hessians, metrics = torch.stack(sums).cpu().split([1, *[size] * 3], 2)
    model = ClusterModel(
        block_columns=block_columns,
        gradients=scores[..., 0],
        hessians=hessians,
        convex_hessian=convex_hessians.sum(0),
        pixel_metric=metrics.sum(0) / len(jacobians),
    )
    if rotation_priors is not None:
        model = model.eliminate_rotations(*rotation_priors)

    unit_bias_covariance, is_singular = torch.linalg.inv_ex(model.pixel_metric[:6, :6])
    pose_solution = _solve_columns(model, POSE_COLUMNS, model.hessian)
    if is_singular or pose_solution is None:
        return None
    estimates, shifts = {}, {}
    for name, columns in block_columns.items():
        base_columns = POSE_COLUMNS + model.get_columns(
            other for other in free_blocks if other != name and other in block_columns
        )
        estimates[name], shift = _test_block(model, base_columns, columns, step_px)
        if shift is not None:
            shifts[name] = shift
    return Sensitivity(pose_solution.covariance, unit_bias_covariance, estimates, shifts, model)


@dataclass(frozen=True)
class _Solution:
    step: Tensor
    covariance: Tensor


def _solve_columns(model: ClusterModel, columns: list[int], hessian: Tensor) -> _Solution | None:
    factor, is_indefinite = torch.linalg.cholesky_ex(hessian[columns][:, columns])
    if is_indefinite:
        return None
    inverse = torch.cholesky_inverse(factor)
    covariance = inverse @ model.gradient_covariance[columns][:, columns] @ inverse
    return _Solution(-inverse @ model.gradient[columns], covariance)


def _test_block(
    model: ClusterModel, base_columns: list[int], block_columns: list[int], min_change_px: float
) -> tuple[NuisanceEstimate, Tensor | None]:
    """Free one more block. Return its estimate, and the pose's change if it is significant."""
    base = _solve_columns(model, base_columns, model.hessian)
    if base is None:
        return _test_block(model, POSE_COLUMNS, block_columns, min_change_px)
    base_rows = model.hessian[base_columns]
    derivative = -torch.linalg.solve(base_rows[:, base_columns], base_rows[:, block_columns[0]])
    value, sigma = 0.0, math.inf
    if single := _solve_columns(model, base_columns + block_columns[:1], model.hessian):
        value, sigma = float(single.step[-1]), float(single.covariance[-1, -1].abs().sqrt())
    estimate = NuisanceEstimate(value, sigma, derivative[:POSE_DOF])

    # A large model error leaves many matches in the concave region of the robust loss.
    columns = base_columns + block_columns
    joint = _solve_columns(model, columns, model.hessian)
    if (joint := joint or _solve_columns(model, columns, model.convex_hessian)) is None:
        return estimate, None
    change = joint.step - F.pad(base.step, (0, len(block_columns)))
    block = slice(len(base_columns), None)
    chi2 = change[block] @ joint.covariance[block, block].pinverse() @ change[block]
    mean_square_px = change @ model.pixel_metric[columns][:, columns] @ change
    is_significant = chi2 > _SIGNIFICANCE_CHI2 and mean_square_px > min_change_px**2
    return estimate, change[:POSE_DOF] if is_significant else None


def compute_jacobians(
    camera: CameraObservations, camera_from_lidar: Tensor, camera_points: Tensor
) -> tuple[Tensor, dict[str, list[int]]]:
    """Return the (N, 2, 6 + D) float64 Jacobians of the projections, and each block's columns."""
    points = camera_points.double()
    point_jacobians = lens_jacobians = None
    if camera.point_jacobians:
        joined = torch.cat([part.double() for part in camera.point_jacobians.values()], 2)
        point_jacobians = joined.permute(2, 1, 0)[:, None]
    if camera.lens_jacobians:
        lens_jacobians = torch.cat(list(camera.lens_jacobians.values()), 1).to(points)[None]
    rotations = camera_from_lidar[None, :3, :3].to(points)
    columns = compute_pixel_jacobians(
        camera.lens, points.T[None], rotations, point_jacobians, lens_jacobians
    )
    blocks = {**camera.point_jacobians, **camera.lens_jacobians}
    starts = list(accumulate((part.shape[-1] for part in blocks.values()), initial=POSE_DOF))
    block_columns = {name: list(range(starts[i], starts[i + 1])) for i, name in enumerate(blocks)}
    return torch.stack([column[:, 0].T for column in columns], 2), block_columns


def _compute_loss_gradients(matches: Matches, projections: Tensor, scale_px: float) -> Tensor:
    """Return the (N, 2) gradient of each match's robust cost with respect to its projection."""
    errors = weighted_errors = (projections - matches.pixels).double()
    if matches.information is not None:
        weighted_errors = (matches.information.double() * errors[:, None]).sum(2)
    weighted_errors = weighted_errors * matches.confidence[:, None]
    return weighted_errors / (1 + (weighted_errors * errors).sum(1, keepdim=True) / scale_px**2)
