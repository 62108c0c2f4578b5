"""Tests for motion distortion in the scans, pooled over the cameras, which share the scans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from calibnet.adjustment.covariance import pool_estimates
from calibnet.geometry.motion import measure_twist
from calibnet.motion.ego_motion import EgoMotion
from calibnet.results import PROMISE_M, compute_error_ratio
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence
from calibnet.validation.nuisance import Nuisance

_MAX_TRAVEL_M_PER_RAD = 1.0


@dataclass(frozen=True)
class MotionDistortion:
    """The distortion that may remain after deskewing."""

    is_detected: bool
    """Whether any camera finds it significant."""
    travel_m_per_rad: float = 0.0
    """If the motion is unknown: the travel per radian of the sweep that cannot be ruled out."""
    scan_direction_error: float = 0.0
    """If it is known: the error of `SweepModel.direction` that cannot be ruled out."""

    def estimate_bias_m(self, evidence: Evidence) -> float:
        """Return how far it could move a camera. It affects those most that face sideways."""
        if (estimate := evidence.get_nuisance_estimate(Nuisance.SCAN_DIRECTION)) is not None:
            error_ratio = compute_error_ratio(measure_twist(estimate.pose_derivative))
            return self.scan_direction_error * PROMISE_M * error_ratio
        return min(self.travel_m_per_rad, _MAX_TRAVEL_M_PER_RAD) * evidence.sweep_angle_rad


def assess_motion_distortion(
    evidence: Sequence[Evidence], ego_motion: EgoMotion | None
) -> MotionDistortion:
    is_detected = any(e.get_significant_shift(Nuisance.SWEEP_TRAVEL) is not None for e in evidence)
    if ego_motion is None:
        travel_m_per_rad, sigma = _pool_nuisance(evidence, Nuisance.SWEEP_TRAVEL)
        return MotionDistortion(is_detected, travel_m_per_rad=abs(travel_m_per_rad) + sigma)
    # If compensated scans are distorted after all, the test of the scan direction shows it.
    is_detected &= bool(ego_motion.sweep.direction)
    residual, sigma = _pool_nuisance(evidence, Nuisance.SCAN_DIRECTION)
    tolerance = VERDICT_THRESHOLDS.scan_direction_exclusion_sigmas * sigma
    changes = [direction - ego_motion.sweep.direction for direction in ego_motion.scan_directions]
    errors = [abs(change) for change in changes if abs(change - residual) < tolerance]
    max_residual = max(tolerance, VERDICT_THRESHOLDS.max_scan_direction_residual)
    if len(changes) > 1 and abs(residual) > max_residual:
        errors.append(abs(residual))
    return MotionDistortion(is_detected, scan_direction_error=max(errors, default=0.0))


def propose_scan_direction(evidence: Iterable[Evidence], ego_motion: EgoMotion) -> float | None:
    """Return another scan direction, if the matches clearly prefer it to the current one."""
    change, sigma = _pool_nuisance(evidence, Nuisance.SCAN_DIRECTION)
    current = ego_motion.sweep.direction
    best = min(ego_motion.scan_directions, key=lambda direction: abs(direction - current - change))
    is_significant = abs(change) > VERDICT_THRESHOLDS.scan_direction_change_sigmas * sigma
    return best if is_significant and best != current else None


def _pool_nuisance(evidence: Iterable[Evidence], nuisance: Nuisance) -> tuple[float, float]:
    return pool_estimates(filter(None, (item.get_nuisance_estimate(nuisance) for item in evidence)))
