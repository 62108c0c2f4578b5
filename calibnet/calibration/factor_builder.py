"""The pose graph's factors: from LiDAR matches, from stereo constraints, and from the rig file."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pose_graph import FACTOR_DOF, RIG_CLOCK, Factor, FactorKind
from calibnet.geometry import poses
from calibnet.geometry.motion import make_uniform_twist
from calibnet.geometry.rig import Rig
from calibnet.validation.cross_validation import StereoConstraint
from calibnet.validation.diagnostics import STATED_PRIORITY
from calibnet.validation.error_models import STEREO_ERRORS
from calibnet.validation.evidence import Evidence
from calibnet.validation.model_uncertainty import compute_model_covariance
from calibnet.validation.nuisance import Nuisance
from calibnet.validation.patch_models import compute_stereo_lens_covariance
from calibnet.validation.timing import estimate_time_offset_sigma_s, estimate_unit_offset_bias_s

DEFAULT_TIME_OFFSET_SIGMA_S = 0.05
"""For an offset whose sigma the rig does not state."""
_OWN_TIME_OFFSET_SIGMA_S = 0.0015
"""Between cameras that share a clock."""
_STEREO_TIME_OFFSET_SIGMA_S = 0.00025
_MIN_STATED_SIGMA = 1e-5
_STEREO_PRECISION_PX, _STEREO_SYSTEMATIC_ERROR_PX = 2.0, 0.2
_DEPTH_SIGMAS = {Nuisance.DEPTH_OFFSET: 0.05, Nuisance.DEPTH_SCALE: 0.015}
"""Of a real scanner's ranges as a camera sees them. They scale a stereo baseline."""
_MAX_HALF_ERROR = 10.0
_PRIORITIES = {
    "shared_time_offset": -1,
    "invalid": 0,
    "unconfirmed lidar": 1,
    "unconfirmed stereo": 2,
    "stated": STATED_PRIORITY,
    "confirmed stereo": 4,
    "confirmed lidar": 5,
    "time_offset_prior": 9,
}


def make_lidar_factor(
    name: str, evidence: Evidence, bias: Tensor, margins: Tensor, velocity_variation_m_s: float
) -> Factor:
    """`bias` is the matcher's (6, 6) covariance; `margins` are (6,) sigmas of other errors."""
    offset_sigma_s = estimate_time_offset_sigma_s(evidence, velocity_variation_m_s)
    information = _compute_information(evidence, bias, margins, offset_sigma_s)
    pose, time_offset_s = evidence.fit.camera_from_lidar, evidence.fit.time_offset_s
    priority = _get_priority("lidar", evidence)
    return Factor("lidar", (name,), pose, time_offset_s, *information, priority)


def make_stereo_factors(
    constraints: Sequence[StereoConstraint], camera_evidence: Mapping[str, Evidence]
) -> Iterator[Factor]:
    camera_pairs = [(constraint.first, constraint.second) for constraint in constraints]
    margins = make_uniform_twist(*STEREO_ERRORS.safety_margin)
    for constraint, cameras in zip(constraints, camera_pairs, strict=True):
        evidence = constraint.evidence
        bias = STEREO_ERRORS.compute_bias_covariance(evidence, _STEREO_PRECISION_PX)
        first, second = (camera_evidence[name] for name in cameras)
        if first.posterior and second.posterior:
            posteriors = first.posterior, second.posterior
            bias = bias + compute_stereo_lens_covariance(evidence.fit, first.fit, posteriors)
        offset_sigma_s = math.inf
        if offset := evidence.get_nuisance_estimate(Parameter.TIME_OFFSET):
            bias_s = _STEREO_SYSTEMATIC_ERROR_PX * estimate_unit_offset_bias_s(evidence)
            offset_sigma_s = math.hypot(offset.sigma, bias_s, _STEREO_TIME_OFFSET_SIGMA_S)
        nominal, conservative = _compute_information(evidence, bias, margins, offset_sigma_s)
        # The two directions use the same pixels, so together they count once.
        weight = 0.5 if cameras[::-1] in camera_pairs else 1.0
        yield Factor(
            kind="stereo",
            cameras=cameras,
            pose=evidence.fit.camera_from_lidar,
            time_offset_s=constraint.time_offset_s,
            information=weight * nominal,
            conservative_information=weight * conservative,
            priority=_get_priority("stereo", evidence),
        )


def make_stated_factors(
    rig: Rig, initial_poses: Mapping[str, Tensor], is_motion_known: bool
) -> Iterator[Factor]:
    """Yield what the rig file states about the cameras of `initial_poses`."""
    for name, pose in initial_poses.items():
        camera = rig.cameras[name]
        if camera.fixed:
            yield _make_stated_factor("fixed_pose", (name,), rig.get_poses()[name], 0.0, 0.0)
        if camera.position_m and camera.position_sigma_m is not None:
            rotation = pose[:3, :3]
            stated_pose = poses.rigid(rotation, -rotation @ pose.new_tensor(camera.position_m))
            yield _make_stated_factor("position", (name,), stated_pose, camera.position_sigma_m)
        if is_motion_known and camera.time_offset_sigma_s is not None:
            yield _make_stated_factor(
                "time_offset", (name,), pose, sigma_s=camera.time_offset_sigma_s
            )
        elif is_motion_known:
            yield _make_stated_factor(
                "shared_time_offset", (RIG_CLOCK, name), pose, sigma_s=_OWN_TIME_OFFSET_SIGMA_S
            )
    if is_motion_known:
        identity, sigma_s = torch.eye(4, dtype=torch.float64), DEFAULT_TIME_OFFSET_SIGMA_S
        yield _make_stated_factor("time_offset_prior", (RIG_CLOCK,), identity, sigma_s=sigma_s)
    for pair in rig.select_cameras(initial_poses).pairs:
        cameras, pose = (pair.first, pair.second), pair.second_from_first
        yield _make_stated_factor("relative_pose", cameras, pose, pair.sigma_m, pair.sigma_deg)


def separate_clocks(factors: Sequence[Factor]) -> list[Factor]:
    """Replace each camera's tie to the rig's clock by a prior on its own time offset."""
    sigma_s = DEFAULT_TIME_OFFSET_SIGMA_S
    return [
        _make_stated_factor("time_offset_prior", factor.cameras[1:], factor.pose, sigma_s=sigma_s)
        if factor.kind == "shared_time_offset"
        else factor
        for factor in factors
    ]


def _make_stated_factor(
    kind: FactorKind,
    cameras: tuple[str, ...],
    pose: Tensor,
    sigma_m: float = math.inf,
    sigma_deg: float = math.inf,
    sigma_s: float = math.inf,
) -> Factor:
    sigmas = torch.cat([make_uniform_twist(sigma_m, sigma_deg), pose.new_tensor([sigma_s])])
    information = sigmas.clamp_min(_MIN_STATED_SIGMA).pow(-2).diag()
    priority = _PRIORITIES.get(kind, _PRIORITIES["stated"])
    return Factor(kind, cameras, pose, 0.0, information, information, priority)


def _get_priority(kind: FactorKind, evidence: Evidence) -> int:
    if not evidence.is_valid:
        return _PRIORITIES["invalid"]
    return _PRIORITIES[f"{'confirmed' if evidence.is_confirmed else 'unconfirmed'} {kind}"]


def _compute_information(
    evidence: Evidence, bias: Tensor, margins: Tensor, offset_sigma_s: float
) -> tuple[Tensor, Tensor]:
    """Return the nominal and the conservative (7, 7) information over the pose and the offset."""
    assert evidence.sensitivity
    estimates = evidence.sensitivity.nuisance_estimates
    covariance = evidence.noise_covariance + bias

    unmodelled = margins.square().diag()
    shift = evidence.get_significant_shift(Parameter.FOCAL_SCALE)
    if shift is not None and evidence.posterior is None:
        unmodelled = unmodelled + shift.outer(shift)
    for nuisance, sigma in _DEPTH_SIGMAS.items():
        if nuisance in estimates:
            shift = sigma * estimates[nuisance].pose_derivative
            unmodelled = unmodelled + shift.outer(shift)
    if evidence.half_errors and not evidence.is_confirmed:
        metres, degrees = map(max, zip(*evidence.half_errors, strict=True))
        sigmas = make_uniform_twist(min(metres, _MAX_HALF_ERROR), min(degrees, _MAX_HALF_ERROR))
        unmodelled = unmodelled + sigmas.square().diag()

    # The pose's covariance is conditional on the time offset, on which the pose depends linearly.
    to_conditional = torch.eye(FACTOR_DOF, dtype=torch.float64)
    if offset := estimates.get(Parameter.TIME_OFFSET):
        to_conditional[:POSE_DOF, -1] = -offset.pose_derivative
    is_offset_measured = evidence.fit.is_time_offset_free and math.isfinite(offset_sigma_s)
    model_covariance = compute_model_covariance(evidence)
    measured = slice(FACTOR_DOF if is_offset_measured else POSE_DOF)

    def invert(pose_covariance: Tensor) -> Tensor:
        offset_variance = bias.new_tensor(offset_sigma_s**2)
        joint = torch.block_diag(pose_covariance + 1e-14 * torch.eye(POSE_DOF), offset_variance)
        information = torch.linalg.inv((joint + model_covariance)[measured, measured])
        return to_conditional[measured].T @ information @ to_conditional[measured]

    return invert(covariance), invert(covariance + unmodelled)
