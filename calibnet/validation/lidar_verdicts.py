"""The measurements of a further LiDAR, and its verdict."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from calibnet.geometry.motion import make_uniform_twist, measure_twist
from calibnet.geometry.rig import Lidar
from calibnet.matching.protocol import View
from calibnet.motion.ego_motion import EgoMotion
from calibnet.motion.surfel_alignment import Alignment
from calibnet.results import PROMISE_DEG, PROMISE_M, compute_error_ratio, format_pose_error
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence
from calibnet.validation.recording_consistency import Consistency
from calibnet.validation.registration_evidence import RegistrationEvidence
from calibnet.validation.verdicts import Assessment

SAFETY_MARGIN = (0.007, 0.03)
"""Metres and degrees per axis, for real scanners' errors. See `ErrorModel.safety_margin`."""
_MAX_SIGMA_RATIO = 20.0
"""Relative to its limit. An axis with a larger sigma is called unconstrained."""


@dataclass(frozen=True)
class CameraMatches:
    """Of a camera that is calibrated against another LiDAR."""

    evidence: Evidence
    """With that calibration's posterior, since it has the same lens."""
    ego_motion: EgoMotion | None
    preview: View


@dataclass(frozen=True)
class LidarMeasurements:
    alignment: Alignment | None = None
    """The estimate with which its views are built; the guess until it is located."""
    scan_directions: tuple[float, ...] = (0.0,)
    registration: RegistrationEvidence | None = None
    """None unless it is valid."""
    is_registered: bool = False
    """Whether the registration determines the pose on its own, and is confirmed."""
    target: tuple[str, Alignment] | None = None
    """The further LiDAR to which it was registered, and its estimate; None for the reference."""
    doubt: str | None = None
    """That the registration is at the right minimum. A camera can remove it."""
    cameras: Mapping[str, CameraMatches] = field(default_factory=dict)
    consistency: Consistency | None = None
    lag_s: float = 0.0
    """The median time between its scans and the reference's."""
    input_fault: str | None = None

    @property
    def is_located(self) -> bool:
        return self.is_registered or bool(self.cameras)


@dataclass(frozen=True)
class LidarVerdictInputs:
    lidar: Lidar
    """As the rig states it."""
    measurements: LidarMeasurements
    sigmas: Tensor | None = None
    """(7,) of its pose and time offset in the graph; None if it is not in the graph."""
    has_registration: bool = False
    cameras: Sequence[str] = ()
    """Whether the graph accepted its registration, and the cameras whose matches it accepted."""
    conflicts: Sequence[str] = ()
    is_motion_known: bool = False
    is_distorted: bool = False
    """Whether the cameras detect motion distortion in the scans."""
    pose_by_time_offset: Tensor | None = None
    """(6,) for each second."""

    @property
    def timing_sigma_m(self) -> float:
        if self.sigmas is None or self.pose_by_time_offset is None:
            return 0.0
        return measure_twist(self.sigmas[6] * self.pose_by_time_offset)[0]


def assess_lidar(
    inputs: LidarVerdictInputs, good_cameras: Collection[str], good_lidars: Collection[str]
) -> Assessment:
    """Only the sensors of `good_cameras` and `good_lidars` can confirm it."""
    measurements = inputs.measurements
    if inputs.sigmas is None:
        return Assessment("failed", (measurements.input_fault or _describe_failure(inputs),))
    summary, reasons = (
        _describe_confirmation(inputs, good_cameras, good_lidars),
        [*inputs.conflicts],
    )
    if measurements.doubt and not any(name in good_cameras for name in inputs.cameras):
        reasons.append(measurements.doubt)
    reasons += _check_accuracy(inputs, inputs.sigmas)
    reasons += _check_motion(inputs)
    if summary is None and not reasons:
        reasons.append(_describe_missing_confirmation(inputs))
    if reasons or summary is None:
        return Assessment("weak", tuple(reasons))
    return Assessment("good", (summary,))


def list_lidar_assumptions(inputs: LidarVerdictInputs) -> Iterator[str]:
    registration = inputs.measurements.registration
    is_tested = bool(registration and registration.is_time_offset_free) or any(
        matches.evidence.fit.is_time_offset_free for matches in inputs.measurements.cameras.values()
    )
    if not inputs.is_motion_known:
        yield "the rig was stationary for each frame, or its scans are compensated for motion"
    elif not is_tested:
        yield f"the LiDAR's time offset is {1000 * (inputs.lidar.time_offset_s or 0.0):.1f} ms"


def _describe_failure(inputs: LidarVerdictInputs) -> str:
    remedy = "record while driving through turns, with every scan and its stamp"
    if inputs.lidar.reference_from_lidar is None:
        return (
            "the search found no unique pose at which its scans fit; "
            f"give a rough first guess, or {remedy}"
        )
    return (
        "its scans fit neither those of another LiDAR nor the images of a calibrated camera; "
        f"check the first guess and the stamps, or {remedy}"
    )


def _describe_confirmation(
    inputs: LidarVerdictInputs, good_cameras: Collection[str], good_lidars: Collection[str]
) -> str | None:
    """Return the evidence that independent halves of the data reproduce the pose, if they do."""
    measurements, registration = inputs.measurements, inputs.measurements.registration
    target = measurements.target[0] if measurements.target else None
    is_registered = measurements.is_registered and inputs.has_registration
    if registration and is_registered and (target is None or target in good_lidars):
        source = "the reference" if target is None else f"LiDAR {target}"
        return (
            f"each half of its scans, registered alone to {source}, ends within "
            f"{_format_worst_half(registration.half_errors)} of this"
        )
    for name in inputs.cameras:
        if name in good_cameras and (evidence := measurements.cameras[name].evidence).is_confirmed:
            return (
                f"each half of {evidence.viewpoint_count} views of camera {name}, solved alone, "
                f"ends within {_format_worst_half(evidence.half_errors)} of this"
            )
    return None


def _describe_missing_confirmation(inputs: LidarVerdictInputs) -> str:
    measurements, registration = inputs.measurements, inputs.measurements.registration
    if registration and not registration.is_confirmed:
        distance = _format_worst_half(registration.half_errors)
        return (
            f"half of its scans, registered alone, ends {distance} away; "
            "record more frames, with walls and objects that face in several directions"
        )
    if measurements.target:
        return f"it is registered to LiDAR {measurements.target[0]}, which is not good"
    return "no registration confirms it, and no good camera does; record from more positions"


def _check_accuracy(inputs: LidarVerdictInputs, graph_sigmas: Tensor) -> Iterator[str]:
    multiplier = VERDICT_THRESHOLDS.sigma_multiplier
    sigmas = graph_sigmas[:6].hypot(make_uniform_twist(*SAFETY_MARGIN))
    if compute_error_ratio(measure_twist(multiplier * sigmas)) <= 1:
        return
    remedy = "record walls and objects that face in several directions, in view of both LiDARs"
    if inputs.timing_sigma_m > measure_twist(sigmas)[0] / 2:
        remedy = (
            "at a constant velocity a time offset equals a translation, so speed up, slow down and "
            "turn while recording, or state its time_offset_s with time_offset_sigma_s"
        )
    limits = make_uniform_twist(PROMISE_M, PROMISE_DEG) / multiplier
    ratios, descriptions = sigmas / limits, []
    is_named = ratios > ratios.view(2, 3).amax(1).repeat_interleave(3) / 1.5
    is_named &= ratios > min(float(ratios.max()) / 1.5, _MAX_SIGMA_RATIO)
    for index in is_named.nonzero()[:, 0].tolist():
        quantity = (
            f"{'rotation about' if index < 3 else 'translation along'} its {'xyz'[index % 3]}"
        )
        sigma, limit = float(sigmas[index]), float(limits[index])
        values = f"sigma {100 * sigma:.1f} cm, limit {100 * limit:.0f} cm"
        if index < 3:
            values = f"sigma {math.degrees(sigma):.2f}°, limit {math.degrees(limit):.2f}°"
        state = f"poorly constrained: {values}{' over all three axes' * (sigma < limit)}"
        descriptions.append(
            f"{quantity} is {'unconstrained' if ratios[index] > _MAX_SIGMA_RATIO else state}"
        )
    yield f"{'; '.join(descriptions)}; {remedy}"


def _check_motion(inputs: LidarVerdictInputs) -> Iterator[str]:
    lag_s, remedy = inputs.measurements.lag_s, "give consecutive scans with their stamps"
    if inputs.is_motion_known:
        return
    if lag_s > VERDICT_THRESHOLDS.max_uncompensated_lag_s:
        yield (
            f"its scans are {1000 * lag_s:.0f} ms from the reference's, which is "
            f"{1000 * lag_s:.0f} cm at 10 m/s, and the motion is unknown; {remedy}"
        )
    elif inputs.is_distorted:
        yield f"the scans' motion distortion biases the result; {remedy}, or record standing still"


def _format_worst_half(half_errors: Sequence[tuple[float, float]]) -> str:
    metres, degrees = map(max, zip(*half_errors, strict=True))
    return format_pose_error((metres, degrees))
