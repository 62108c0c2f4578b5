"""How far a further LiDAR's registration can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.estimation.lidar_registration import LidarFit, measure_change
from calibnet.geometry import poses
from calibnet.geometry.motion import LEVER_ARM_M, make_uniform_twist
from calibnet.motion.surfel_alignment import (
    FINE_KERNEL,
    LOCAL_KERNELS,
    Alignment,
    Correspondences,
    ScanPair,
    align_pairs,
    find_correspondences,
    measure_support,
)
from calibnet.recordings.recording import sample_evenly
from calibnet.results import compute_error_ratio
from calibnet.thresholds import VERDICT_THRESHOLDS

MIN_MATCH_COUNT = 100
MIN_INLIER_RATIO = 0.33
"""Unrelated surfaces give about 0.1, and ICP can raise that to 0.25."""
_MIN_SIGMA = (0.003, 0.01)
_DRIFT_PER_M = (0.0004, 0.003)
"""Metres and degrees per axis: of any registration, and for each metre of travel within a map."""
_MIN_TIME_OFFSET_SIGMA_S, _UNOBSERVED_TIME_OFFSET_SIGMA_S = 0.0005, 100.0
_TIME_OFFSET_ERROR_M = 0.005
"""An error that is correlated with the velocity biases the offset by this over its variation."""
_ODOMETRY_BIAS_S = 0.002
"""At a variation of 1 m/s. Velocity errors bias the offset by their share of the variance."""
_SECTOR_COUNT = 24
_RESTART_M, _RESTART_DEG, _MAX_RESTART_PAIR_COUNT = 0.1, 0.5, 8
_METRES_PER_UNIT = torch.tensor([LEVER_ARM_M] * 3 + [1] * 3 + [10], dtype=torch.float64)


@dataclass(frozen=True)
class RegistrationEvidence:
    alignment: Alignment
    information: Tensor
    """(7, 7) over a twist in the LiDAR's axes and the time offset. It may be singular."""
    pose_by_time_offset: Tensor
    """(6,) the change of the best pose for each second of the time offset."""
    is_time_offset_free: bool
    inlier_ratio: float
    """See `Support.inlier_ratio`."""
    inlier_count: float
    match_count: int
    frame_count: int
    viewpoint_count: int
    travel_m: float
    """The mean travel of the rig between the two LiDARs' observations of a surface."""
    half_errors: tuple[tuple[float, float], ...] = ()

    @property
    def is_valid(self) -> bool:
        """Whether the scans agree. A direction may still be unconstrained."""
        return self.match_count >= MIN_MATCH_COUNT and self.inlier_ratio >= MIN_INLIER_RATIO

    @property
    def is_confirmed(self) -> bool:
        worst_ratio = max(map(compute_error_ratio, self.half_errors), default=math.inf)
        return self.is_valid and worst_ratio <= VERDICT_THRESHOLDS.max_half_error_ratio

    @property
    def has_enough_viewpoints(self) -> bool:
        return self.viewpoint_count >= VERDICT_THRESHOLDS.min_viewpoint_count

    def compute_pose_covariance(self) -> Tensor:
        """Return the (6, 6) covariance for a known time offset; large where it is unconstrained."""
        return (self.information[:6, :6] + 1e-4 * torch.eye(6)).inverse()


def measure_registration(fit: LidarFit) -> RegistrationEvidence:
    """Return the evidence, without split-half validation."""
    correspondences = [find_correspondences(p, fit.alignment, FINE_KERNEL) for p in fit.pairs]
    support = measure_support(correspondences)
    viewpoints = [sample.viewpoint for sample in fit.samples]
    hessian, score_covariance = _sum_normal_equations(correspondences, viewpoints)
    derivative = -torch.linalg.solve(hessian[:6, :6] + 1e-3 * torch.eye(6), hessian[:6, 6])

    weights = torch.cat([matches.inlier_weights for matches in correspondences])
    travels_m = torch.cat([matches.travel_m for matches in correspondences])
    travel_m = float(weights @ travels_m / weights.sum().clamp_min(1))
    sigmas = make_uniform_twist(*_MIN_SIGMA).hypot(travel_m * make_uniform_twist(*_DRIFT_PER_M))
    offset_sigma_s = _UNOBSERVED_TIME_OFFSET_SIGMA_S
    if fit.is_time_offset_free:
        variation_m_s = fit.velocity_variation_m_s
        error_m = math.hypot(_TIME_OFFSET_ERROR_M, _DRIFT_PER_M[0] * travel_m)
        offset_sigma_s = math.hypot(
            _MIN_TIME_OFFSET_SIGMA_S, error_m / variation_m_s, _ODOMETRY_BIAS_S / variation_m_s**2
        )
    errors = [offset_sigma_s * F.pad(derivative, (0, 1), value=1.0), *fit.direction_errors]
    bias = sum((error.outer(error) for error in errors), F.pad(sigmas, (0, 1)).square().diag())
    information = hessian @ torch.linalg.solve(score_covariance, hessian)
    return RegistrationEvidence(
        alignment=fit.alignment,
        information=add_covariance(information, bias),
        pose_by_time_offset=derivative,
        is_time_offset_free=fit.is_time_offset_free,
        inlier_ratio=support.inlier_ratio,
        inlier_count=support.inlier_count,
        match_count=round(float(weights.sum())),
        frame_count=len(fit.pairs),
        viewpoint_count=len(set(viewpoints)),
        travel_m=travel_m,
    )


def validate_registration(fit: LidarFit) -> RegistrationEvidence:
    """Also align each half of the data on its own, from a start outside the promise."""
    evidence = measure_registration(fit)
    if not evidence.is_valid:
        return evidence
    pose, half_errors, changes = fit.alignment.source_from_reference, [], []
    for half_index in range(2):
        signs = torch.full((3,), (-1.0) ** half_index, dtype=torch.float64)
        start = poses.displaced(pose, _RESTART_DEG * signs, _RESTART_M * signs)
        pairs = _select_half(fit.pairs, half_index, evidence.has_enough_viewpoints)
        half = align_pairs(
            pairs, replace(fit.alignment, source_from_reference=start), LOCAL_KERNELS
        )
        half_errors.append(poses.measure_distance(half.source_from_reference, pose))
        changes.append(measure_change(fit.alignment, half))
    evidence = replace(evidence, half_errors=tuple(half_errors))
    if evidence.is_confirmed:
        return evidence
    scatter = torch.stack(changes).T @ torch.stack(changes)
    return replace(evidence, information=add_covariance(evidence.information, scatter))


def add_covariance(information: Tensor, covariance: Tensor) -> Tensor:
    """Return the information after an independent error is added. Both may be singular."""
    identity = torch.eye(len(information), dtype=torch.float64)
    result: Tensor = torch.linalg.solve(identity + information @ covariance, information)
    return (result + result.T) / 2


def _sum_normal_equations(
    correspondences: Sequence[Correspondences], viewpoints: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the (7, 7) Hessian, and the cluster-robust covariance of the gradient.

    Noisy normals seem to constrain even a slide along a plane, so their part is subtracted. A
    cluster is a viewpoint; if there are few, it is a sector of one.
    """
    has_enough = len(set(viewpoints)) >= VERDICT_THRESHOLDS.min_viewpoint_count
    raw_hessian, noise_hessian = torch.zeros(2, 7, 7, dtype=torch.float64)
    scores = {v: torch.zeros(_SECTOR_COUNT, 7, dtype=torch.float64) for v in viewpoints}
    for matches, viewpoint in zip(correspondences, viewpoints, strict=True):
        jacobians = matches.compute_jacobians(matches.normals)
        error_jacobians = matches.compute_jacobians(matches.normal_errors)
        raw_hessian += (jacobians.T * matches.weights) @ jacobians
        noise_hessian += (error_jacobians.T * matches.weights) @ error_jacobians
        noise_hessian += matches.compute_noise_hessian()
        sectors = _find_sectors(matches.points) * (not has_enough)
        gradients = jacobians * (matches.weights * matches.residuals_m)[:, None]
        scores[viewpoint].index_add_(0, sectors, gradients)
    scales = _METRES_PER_UNIT.outer(_METRES_PER_UNIT)
    values, vectors = torch.linalg.eigh((raw_hessian - noise_hessian) / scales)
    hessian = (vectors * values.clamp_min(0)) @ vectors.T * scales
    cluster_scores = torch.cat(list(scores.values()))
    # The robust loss is flatter than its weights say, which about doubles the errors.
    score_covariance = 4 * (cluster_scores.T @ cluster_scores + raw_hessian)
    return hessian, score_covariance + _METRES_PER_UNIT.square().diag()


def _find_sectors(points: Tensor) -> Tensor:
    return (
        points[:, 1].atan2(points[:, 0]) / math.tau * _SECTOR_COUNT
    ).floor().long() % _SECTOR_COUNT


def _select_half(pairs: Sequence[ScanPair], half_index: int, by_frame: bool) -> list[ScanPair]:
    """Return the earlier or the later frames, or else alternate sectors of all."""
    if by_frame:
        half = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :])[half_index]
        return sample_evenly(half, _MAX_RESTART_PAIR_COUNT)
    return [
        replace(pair, source=pair.source[_find_sectors(pair.source.centres) % 2 == half_index])
        for pair in sample_evenly(pairs, _MAX_RESTART_PAIR_COUNT)
    ]
