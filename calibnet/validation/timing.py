"""What the matches say of a camera's time offset, where the pose graph does not rely on them."""

import math
from collections.abc import Iterator

from torch import Tensor

from calibnet.estimation.parameters import Parameter
from calibnet.geometry import poses
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence

_ODOMETRY_SIGMA_M_S, _TYPICAL_LAG_S = 0.2, 0.06
"""Velocity errors bias a time offset in proportion to their share of the velocity's variance."""
_MIN_TIME_OFFSET_SIGMA_S = 0.0005


def estimate_time_offset_sigma_s(evidence: Evidence, velocity_variation_m_s: float) -> float:
    """Return the sigma from this camera's matches alone, with the systematic errors."""
    estimate = evidence.get_nuisance_estimate(Parameter.TIME_OFFSET)
    if estimate is None or not velocity_variation_m_s:
        return math.inf
    odometry_bias_s = _TYPICAL_LAG_S * (_ODOMETRY_SIGMA_M_S / velocity_variation_m_s) ** 2
    error_px = evidence.posterior.systematic_error_px if evidence.posterior else 0.0
    matcher_bias_s = error_px * estimate_unit_offset_bias_s(evidence)
    return math.hypot(estimate.sigma, odometry_bias_s, matcher_bias_s, _MIN_TIME_OFFSET_SIGMA_S)


def estimate_unit_offset_bias_s(evidence: Evidence) -> float:
    """Return the change of the time offset that moves the pixels by 1 px, at the optimal pose."""
    assert evidence.sensitivity
    model = evidence.sensitivity.model.eliminate([], [Parameter.TIME_OFFSET])
    return float(model.pixel_metric.clamp_min(1e-12).rsqrt())


def describe_timing_doubts(
    evidence: Evidence, guess: Tensor | None, velocity_variation_m_s: float
) -> Iterator[str]:
    """For an offset that is held at its stated value, yield the reasons to distrust that value."""
    estimate, thresholds = evidence.get_nuisance_estimate(Parameter.TIME_OFFSET), VERDICT_THRESHOLDS
    if estimate is None or evidence.fit.is_time_offset_free:
        return
    velocity = estimate.pose_derivative[3:]
    speed_m_s = float(velocity.norm())
    is_significant = (
        abs(estimate.value) > thresholds.time_offset_contradiction_sigmas * estimate.sigma
    )
    if is_significant and abs(estimate.value) * speed_m_s > thresholds.min_time_offset_effect_m:
        yield (
            f"the images fit a time offset that differs by {1000 * estimate.value:+.0f} ms from "
            f"the stated one, which is {100 * abs(estimate.value) * speed_m_s:.0f} cm along the "
            "direction of travel; check time_offset_s, and that no stamp is a whole frame off"
        )
    elif guess is not None and speed_m_s:
        pose = evidence.fit.camera_from_lidar
        guessed_position = poses.transform(pose, poses.inverse(guess)[None, :3, 3])[0]
        move_m = float(guessed_position @ velocity) / speed_m_s
        change_s = -move_m / speed_m_s
        sigma_s = estimate_time_offset_sigma_s(evidence, velocity_variation_m_s)
        is_excluded = (
            abs(change_s - estimate.value) > thresholds.time_offset_contradiction_sigmas * sigma_s
        )
        if abs(move_m) > thresholds.max_untested_move_m and not is_excluded:
            yield (
                f"it moved {100 * abs(move_m):.0f} cm along the direction of travel, which an "
                f"error of {1000 * change_s:+.0f} ms in the time offset would also explain; check "
                "the stamps, give a closer first guess, or vary the speed while recording"
            )
