"""Locating the cameras under the scan direction that their images favour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from calibnet.calibration.sensor_models import SensorModelEstimator
from calibnet.estimation.initialization import locate_cameras
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence
from calibnet.validation.motion_distortion import propose_scan_direction

_COMPENSATED = 0.0
_MIN_INLIER_GAIN = 0.02
"""A direction that the matches do not propose must raise the summed inlier ratios by this much."""


@dataclass(frozen=True)
class LocatedRig:
    estimator: SensorModelEstimator
    """With the views under one scan direction."""
    evidence: Mapping[str, Evidence]
    inlier_ratios: Sequence[float]
    """Of each camera, before a free lens could absorb the distortion."""


def locate_rig(estimator: SensorModelEstimator, guesses: Mapping[str, Tensor]) -> LocatedRig:
    """Locate the cameras, and repeat that for each other scan direction that may fit better."""
    best = _locate_cameras(estimator, guesses)
    tried_directions = set[float]()
    while ego_motion := best.estimator.prepared.ego_motion:
        tried_directions.add(ego_motion.sweep.direction)
        direction = propose_scan_direction(best.evidence.values(), ego_motion)
        min_gain = -_MIN_INLIER_GAIN
        if direction is None and _has_unexplained_outliers(best):
            # The estimate of the direction is linear, and fails if the distortion is large.
            direction, min_gain = _COMPENSATED, _MIN_INLIER_GAIN
        if direction in tried_directions or direction not in ego_motion.scan_directions:
            break
        tried_directions.add(direction)
        prepared = best.estimator.prepared.with_ego_motion(
            ego_motion.with_scan_direction(direction)
        )
        found_poses = {
            name: item.fit.camera_from_lidar
            for name, item in best.evidence.items()
            if item.is_valid
        }
        other = _locate_cameras(replace(estimator, prepared=prepared), {**guesses, **found_poses})
        # Not a mean, since the distortion may show in only one of many cameras.
        if sum(other.inlier_ratios) > sum(best.inlier_ratios) + min_gain:
            best = other
    return best


def _locate_cameras(estimator: SensorModelEstimator, starts: Mapping[str, Tensor]) -> LocatedRig:
    fits = locate_cameras(
        estimator.prepared, starts, estimator.cascade, estimator.settings, estimator.progress
    )
    evidence = estimator.free_wrong_parameters(fits)
    ratios = [fit.compute_inlier_ratio(estimator.settings.adjustment) for fit in fits.values()]
    return LocatedRig(estimator, evidence, ratios)


def _has_unexplained_outliers(rig: LocatedRig) -> bool:
    """One camera is enough: the distortion shows most in the one that sees the sweep's start."""
    ratios = [
        item.inlier_ratio
        for item in rig.evidence.values()
        if item.is_valid and item.fit.matches.has_likelihoods
    ]
    return min(ratios, default=1.0) < VERDICT_THRESHOLDS.doubtful_inlier_ratio
