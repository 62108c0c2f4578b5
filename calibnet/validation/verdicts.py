"""From evidence to `good`, `weak` or `failed`, with reasons that name the remedy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from calibnet.adjustment.solver import MIN_MATCH_COUNT
from calibnet.estimation.parameters import Parameter
from calibnet.geometry.motion import make_uniform_twist, measure_twist
from calibnet.geometry.rig import Camera
from calibnet.results import (
    PROMISE_DEG,
    PROMISE_M,
    PROMISE_PROJECTION_DEG,
    Verdict,
    compute_error_ratio,
    format_pose_error,
)
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.cross_validation import StereoConstraint
from calibnet.validation.evidence import Evidence
from calibnet.validation.motion_distortion import MotionDistortion
from calibnet.validation.nuisance import Nuisance
from calibnet.validation.parameter_reports import (
    describe_held_contradiction,
    find_dominant_parameter,
)
from calibnet.validation.timing import describe_timing_doubts, estimate_time_offset_sigma_s

_COMMON_REMEDY = "check the intrinsics, and that images and scans are paired correctly"
_AXIS_NAMES = ("x (right)", "y (down)", "z (forward)")


@dataclass(frozen=True)
class VerdictInputs:
    """Everything that one camera's verdict depends on."""

    camera: Camera
    """As the rig states it."""
    evidence: Evidence
    distortion: MotionDistortion
    sigmas: Tensor | None = None
    """(6,) in the pose graph, with the safety margin. None if the pose is unconstrained."""
    is_motion_known: bool = False
    lag_s: float = 0.0
    """The median time between an image and its scan."""
    velocity_variation_m_s: float = 0.0
    shares_clock: bool = False
    """Whether its time offset is tied to that of another camera."""
    projection_sigma_deg: float | None = None
    """See `estimate_projection_sigma_deg`."""
    model_sigma_m: float = 0.0
    """The part of the position's sigma that is due to the lens and the readout time."""
    timing_sigma_m: float = 0.0
    """The part of the position's sigma that is due to the time offset's."""
    beam_gap_sigma_deg: float = 0.0
    """The part of the orientation's sigma that is due to the gaps between the beams."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    has_other_factors: bool = False
    """Whether a stereo constraint or a fixed pose locates it without LiDAR matches."""
    conflicts: Sequence[str] = ()
    """Messages about rejected factors."""
    input_fault: str | None = None
    """A fault of its images or scans, which precedes every other reason."""

    @property
    def data_offset_sigma_s(self) -> float:
        return estimate_time_offset_sigma_s(self.evidence, self.velocity_variation_m_s)


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    reasons: tuple[str, ...]


def assess_cameras(
    inputs: Mapping[str, VerdictInputs], constraints: Sequence[StereoConstraint]
) -> dict[str, Assessment]:
    """Assess each camera alone, and then the others through constraints from `good` cameras."""
    independent = {name: assess_camera(camera) for name, camera in inputs.items()}
    assessments = dict(independent)
    for constraint in sorted(constraints, key=lambda constraint: constraint.first):
        name = constraint.second
        if independent[constraint.first].verdict == "good" and assessments[name].verdict != "good":
            assessment = assess_camera(inputs[name], constraint)
            if assessment.verdict == "good" or inputs[name].evidence.has_failed:
                assessments[name] = assessment
    return assessments


def assess_camera(inputs: VerdictInputs, reference: StereoConstraint | None = None) -> Assessment:
    """The evidence of `reference`, a constraint from a `good` camera, replaces the LiDAR's."""
    if inputs.evidence.has_failed and not inputs.has_other_factors:
        return Assessment("failed", (inputs.input_fault or _describe_failure(inputs.evidence),))
    evidence = reference.evidence if reference else inputs.evidence
    reasons = list(inputs.conflicts)
    if inputs.input_fault and not (reference and inputs.evidence.has_failed):
        reasons.insert(0, inputs.input_fault)
    if evidence.has_failed:
        reasons.append(_describe_failure(evidence))
    else:
        reasons += _check_data_sufficiency(evidence)
    reasons += describe_held_contradiction(inputs.evidence, inputs.camera)
    reasons += _check_timing(inputs)
    reasons += _check_accuracy(inputs, evidence)
    if reasons:
        return Assessment("weak", tuple(reasons))
    source = f" shared with {reference.first}" if reference else ""
    summary = (
        f"each half of {evidence.viewpoint_count} views{source}, solved alone, ends within "
        f"{_format_worst_half(evidence)} of this"
    )
    return Assessment("good", (summary,))


def _estimate_focal_shift(evidence: Evidence) -> Tensor | None:
    """Return the pose's change under the best-fitting focal length, if that change is large."""
    min_ratio = VERDICT_THRESHOLDS.significant_focal_error_ratio
    shift = evidence.get_significant_shift(Parameter.FOCAL_SCALE)
    if shift is not None and _compute_twist_ratio(shift) > min_ratio:
        return shift
    estimate = evidence.get_nuisance_estimate(Parameter.FOCAL_SCALE)
    if estimate is None or not evidence.has_enough_viewpoints:
        return None
    shift = estimate.value * estimate.pose_derivative
    sigma_ratio = estimate.sigma * _compute_twist_ratio(estimate.pose_derivative)
    noise_ratio = VERDICT_THRESHOLDS.sigma_multiplier * sigma_ratio
    limit = min(max(noise_ratio, min_ratio), VERDICT_THRESHOLDS.max_focal_error_ratio)
    return shift if _compute_twist_ratio(shift) > limit else None


def _describe_failure(evidence: Evidence) -> str:
    match_count, min_ratio = len(evidence.fit.matches), evidence.fit.inlier_limits[0]
    if match_count < MIN_MATCH_COUNT:
        cause = f"only {match_count} points were matched; ensure that the LiDAR covers this view"
        return f"{cause}, {_COMMON_REMEDY}"
    if not evidence.fit.is_converged:
        return f"the adjustment did not converge; {_COMMON_REMEDY}"
    if evidence.inlier_ratio < min_ratio:
        return _describe_inlier_ratio(evidence, min_ratio)
    return f"the halves of the frames do not reproduce the result; {_COMMON_REMEDY}"


def _describe_inlier_ratio(evidence: Evidence, min_ratio: float) -> str:
    return (
        f"the inlier ratio is {evidence.inlier_ratio:.0%}, below {min_ratio:.0%}; {_COMMON_REMEDY}"
    )


def _check_data_sufficiency(evidence: Evidence) -> Iterator[str]:
    thresholds, count = VERDICT_THRESHOLDS, evidence.viewpoint_count
    if not evidence.has_enough_viewpoints:
        yield (
            f"the frames hold only {count} different view{'s' * (count != 1)}, so the rig moved "
            "too little; record at least "
            f"{thresholds.min_viewpoint_count}, and preferably 20, from different positions"
        )
    elif max(map(compute_error_ratio, evidence.half_errors)) > thresholds.max_half_error_ratio:
        yield (
            f"half of the frames, solved alone, ends {_format_worst_half(evidence)} away; "
            "record more frames, with objects both near and far"
        )
    if evidence.inlier_ratio < (min_ratio := evidence.fit.inlier_limits[1]):
        yield _describe_inlier_ratio(evidence, min_ratio)


def _check_timing(inputs: VerdictInputs) -> Iterator[str]:
    guess = inputs.camera.camera_from_lidar
    yield from describe_timing_doubts(inputs.evidence, guess, inputs.velocity_variation_m_s)
    if not inputs.is_motion_known and inputs.lag_s > VERDICT_THRESHOLDS.max_uncompensated_lag_s:
        yield (
            f"images are {1000 * inputs.lag_s:.0f} ms from their scans, which is "
            f"{1000 * inputs.lag_s:.0f} cm at 10 m/s, and the motion is unknown; give consecutive "
            "scans, or set time_offset_s if that is only latency"
        )


def _check_accuracy(inputs: VerdictInputs, evidence: Evidence) -> Iterator[str]:
    multiplier = VERDICT_THRESHOLDS.sigma_multiplier
    if inputs.sigmas is None or evidence.sensitivity is None:
        yield "the pose is unconstrained in some direction; record scenes with more structure"
        return
    if _compute_twist_ratio(multiplier * make_uniform_twist(*inputs.label_sigma)) > 1:
        yield (
            "these weights were self-trained on a calibration that was not good, and may have "
            "learnt its error; fine-tune on a recording in which at least one camera is good"
        )
        return
    projection_sigma_deg = inputs.projection_sigma_deg or 0.0
    if _compute_twist_ratio(multiplier * inputs.sigmas) > 1:
        yield f"{_describe_weak_axes(inputs.sigmas)}; {_suggest_remedy(inputs, inputs.sigmas)}"
    elif multiplier * projection_sigma_deg > PROMISE_PROJECTION_DEG:
        yield (
            f"the projection of points is poorly constrained: sigma {projection_sigma_deg:.2f}°, "
            f"limit {PROMISE_PROJECTION_DEG / multiplier:.2f}°; "
            f"{_suggest_remedy(inputs, inputs.sigmas)}"
        )
    if inputs.evidence.posterior is None:
        yield from _check_focal_length([inputs.evidence, evidence])
    yield from _check_motion_distortion(inputs, evidence, multiplier * inputs.sigmas)


def _suggest_remedy(inputs: VerdictInputs, sigmas: Tensor) -> str:
    """Address the largest part of the sigmas."""
    sigma_m, sigma_deg = measure_twist(sigmas)
    if inputs.timing_sigma_m > max(sigma_m / 2, inputs.model_sigma_m):
        return (
            "at a constant velocity a time offset equals a translation, so speed up, slow "
            "down and turn while recording, or state time_offset_s with time_offset_sigma_s"
        )
    if (
        inputs.beam_gap_sigma_deg > sigma_deg / 2
        and sigma_deg / PROMISE_DEG > sigma_m / PROMISE_M / 2
    ):
        return (
            f"the beams are {math.degrees(inputs.evidence.beam_gap_rad):.1f}° apart, so "
            "record from more positions, or every scan with its stamp while moving"
        )
    if inputs.model_sigma_m > sigma_m / 2:
        if find_dominant_parameter(inputs.evidence) is Parameter.READOUT_TIME:
            return "a rolling shutter cannot be ruled out; state readout_time_s, 0 for a global one"
        return (
            "the images do not determine the focal length and the distortion well enough; record "
            "more frames, with objects both near and far across the image"
        )
    return "record more frames, with near objects"


def _check_focal_length(candidates: Sequence[Evidence]) -> Iterator[str]:
    for evidence in candidates:
        if (shift := _estimate_focal_shift(evidence)) is not None:
            yield (
                "another focal length fits the matches better, and would move the camera by "
                f"{format_pose_error(measure_twist(shift))}; check the intrinsics"
            )
            return


def _check_motion_distortion(
    inputs: VerdictInputs, evidence: Evidence, error_bound: Tensor
) -> Iterator[str]:
    # On a moving rig, any unknown delay is indistinguishable from a translation.
    is_timing_unknown = not (inputs.is_motion_known or inputs.camera.time_offset_s is not None)
    shift = inputs.evidence.get_significant_shift(Nuisance.SWEEP_TRAVEL)
    exceeds_promise = shift is not None and _compute_twist_ratio(error_bound + shift.abs()) > 1
    if inputs.distortion.is_detected and (is_timing_unknown or exceeds_promise):
        remedy = "give consecutive scans with their stamps"
        if inputs.is_motion_known:
            remedy = "give each point its time"
        yield f"the scans' motion distortion biases the result; {remedy}, or record standing still"
    elif evidence is inputs.evidence and evidence.is_confirmed:
        bound_m, bias_m = measure_twist(error_bound)[0], inputs.distortion.estimate_bias_m(evidence)
        if not bound_m < PROMISE_M < bound_m + bias_m:
            return
        effect = f"which could move this camera by {100 * bias_m:.0f} cm"
        if inputs.is_motion_known:
            yield (
                f"the images do not show whether the scans are compensated for motion, {effect}; "
                "record more frames, with near objects"
            )
        else:
            yield (
                f"slow motion during the scans cannot be ruled out, {effect}; give consecutive "
                "scans with their stamps, or record more frames"
            )


def _describe_weak_axes(sigmas: Tensor) -> str:
    """Name the axes whose sigma, relative to its limit, is near the largest."""
    limits = make_uniform_twist(PROMISE_M, PROMISE_DEG) / VERDICT_THRESHOLDS.sigma_multiplier
    ratios = sigmas / limits
    descriptions = []
    for index in (ratios > ratios.max() / 1.5).nonzero()[:, 0].tolist():
        sigma, limit, axis = float(sigmas[index]), float(limits[index]), _AXIS_NAMES[index % 3]
        if index < 3:
            quantity = f"rotation about camera {axis}"
            values = f"sigma {math.degrees(sigma):.2f}°, limit {math.degrees(limit):.2f}°"
        else:
            quantity = f"translation along camera {axis}"
            values = f"sigma {100 * sigma:.1f} cm, limit {100 * limit:.0f} cm"
        scope = " over all three axes" if sigma < limit else ""
        descriptions.append(f"{quantity} is poorly constrained: {values}{scope}")
    return "; ".join(descriptions)


def _compute_twist_ratio(twist: Tensor) -> float:
    return compute_error_ratio(measure_twist(twist))


def _format_worst_half(evidence: Evidence) -> str:
    metres, degrees = map(max, zip(*evidence.half_errors, strict=True))
    return format_pose_error((metres, degrees)) if math.isfinite(metres) else "far"
