"""Solving the whole rig from all measurements, and assessing each camera in that solution."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.calibration.factor_builder import (
    make_lidar_factor,
    make_stated_factors,
    make_stereo_factors,
    separate_clocks,
)
from calibnet.calibration.lidar_factors import (
    collect_lidar_estimates,
    make_own_factors,
    refer_to_lidar,
)
from calibnet.calibration.stated_offsets import describe_offset_doubts
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pose_graph import Factor, PoseGraph, make_lidar_node, solve_pose_graph
from calibnet.geometry import poses
from calibnet.geometry.motion import make_uniform_twist, measure_twist
from calibnet.geometry.rig import Camera, Rig
from calibnet.motion.ego_motion import EgoMotion
from calibnet.motion.surfel_alignment import Alignment
from calibnet.settings import AdjustmentSettings
from calibnet.validation.cross_validation import StereoConstraint
from calibnet.validation.diagnostics import describe_conflicts
from calibnet.validation.error_models import ErrorModel, estimate_beam_gap_error
from calibnet.validation.evidence import Evidence
from calibnet.validation.lidar_verdicts import LidarMeasurements
from calibnet.validation.model_uncertainty import (
    compute_model_covariance,
    estimate_projection_sigma_deg,
)
from calibnet.validation.motion_distortion import MotionDistortion, assess_motion_distortion
from calibnet.validation.verdicts import VerdictInputs

_UNOBSERVED_SIGMA = 100.0
"""A larger sigma means that no factor measures the parameter."""
_UNCONFIRMED_SIGMA_FACTOR = 3.0
"""For matches to a further LiDAR from one pass on a few frames, which show little of their bias."""
_SEPARATE_CLOCK_PROBABILITY = 0.1
"""That a camera has a time offset of its own, although its matches do not show it."""


@dataclass(frozen=True)
class RigMeasurements:
    evidence: Mapping[str, Evidence]
    error_model: ErrorModel = field(default_factory=ErrorModel)
    label_sigma: tuple[float, float] = (0.0, 0.0)
    lags_s: Mapping[str, float] = field(default_factory=dict)
    """By camera: the median time between an image and its scan."""
    stereo_constraints: Sequence[StereoConstraint] = ()
    ego_motion: EgoMotion | None = None
    input_faults: Mapping[str, str] = field(default_factory=dict)
    """By camera: see `VerdictInputs.input_fault`."""
    lidars: Mapping[str, LidarMeasurements] = field(default_factory=dict)
    camera_lidars: Mapping[str, str] = field(default_factory=dict)
    """For each camera whose `evidence` is against a further LiDAR: that LiDAR."""
    lidar_motions: Mapping[str, EgoMotion | None] = field(default_factory=dict)
    """Of those LiDARs."""

    def get_alignment(self, camera: str) -> Alignment | None:
        """Return the estimate of the further LiDAR in whose frame the camera's fit is, if any."""
        lidar = self.camera_lidars.get(camera)
        return None if lidar is None else self.lidars[lidar].alignment


@dataclass(frozen=True)
class RigSolution:
    verdict_inputs: Mapping[str, VerdictInputs]
    """For every camera."""
    graph: PoseGraph | None = None
    """None if no camera was located."""
    poses: Mapping[str, Tensor] = field(default_factory=dict)
    """Of the cameras that were."""
    sigmas: Mapping[str, Tensor | None] = field(default_factory=dict)
    """(7,) of those cameras' poses and time offsets; None if a pose is unconstrained."""
    poses_without_stereo: Mapping[str, Tensor] = field(default_factory=dict)
    """Of the cameras that have a LiDAR factor."""
    stereo_constraints: Sequence[StereoConstraint] = ()
    """Those that the graph accepted."""
    fits: Mapping[str, CameraFit] = field(default_factory=dict)
    """Of the cameras that have a LiDAR factor, under the solved pose and time offset."""
    camera_lidars: Mapping[str, str] = field(default_factory=dict)


def solve_rig(rig: Rig, measurements: RigMeasurements, settings: AdjustmentSettings) -> RigSolution:
    evidence, ego_motion = measurements.evidence, measurements.ego_motion
    distortions = _assess_distortions(measurements)
    variation_m_s = ego_motion.velocity_variation_m_s if ego_motion else 0.0
    verdict_inputs = {
        name: VerdictInputs(
            _refer_guess(rig.cameras[name], measurements.get_alignment(name)),
            item,
            distortions[name],
            is_motion_known=ego_motion is not None,
            lag_s=measurements.lags_s.get(name, 0.0),
            velocity_variation_m_s=variation_m_s,
            model_sigma_m=measure_twist(compute_model_covariance(item).diag().sqrt())[0],
            beam_gap_sigma_deg=measure_twist(estimate_beam_gap_error(item))[1],
            label_sigma=measurements.label_sigma,
            input_fault=measurements.input_faults.get(name),
        )
        for name, item in evidence.items()
    }
    initial_estimates = _collect_initial_estimates(rig, measurements)
    node_estimates = initial_estimates | collect_lidar_estimates(measurements.lidars)
    if not node_estimates:
        return RigSolution(verdict_inputs)

    margins = make_uniform_twist(*measurements.error_model.safety_margin)
    matcher_biases, biases, factors = {}, {}, []
    for name, item in evidence.items():
        if item.sensitivity and not item.has_failed:
            matcher_biases[name] = _compute_matcher_bias(item, measurements, settings)
            biases[name] = matcher_biases[name] + compute_model_covariance(item)[:6, :6]
            bias_m = distortions[name].estimate_bias_m(item)
            camera_margins = margins.hypot(make_uniform_twist(bias_m, 0))
            factor = make_lidar_factor(
                name, item, matcher_biases[name], camera_margins, variation_m_s
            )
            if (lidar := measurements.camera_lidars.get(name)) is not None:
                factor = refer_to_lidar(factor, lidar, measurements.lidars[lidar])
            factors.append(factor)
    initial_poses = {name: pose for name, (pose, _) in initial_estimates.items()}
    factors += make_stated_factors(rig, initial_poses, is_motion_known=ego_motion is not None)
    for name, lidar_measurements in measurements.lidars.items():
        factors += make_own_factors(name, rig.lidars[name], lidar_measurements)
    graph = graph_without_stereo = solve_pose_graph(node_estimates, factors)
    # These reuse the cameras' images and lenses, so they do not reduce the cameras' biases.
    further_factors = [
        *make_stereo_factors(measurements.stereo_constraints, evidence),
        *_make_further_lidar_factors(measurements, settings, variation_m_s),
    ]
    if further_factors:
        graph = solve_pose_graph(node_estimates, factors + further_factors)
    shared_names = [f.cameras[1] for f in graph.accepted if f.kind == "shared_time_offset"]
    separate_graph = graph
    if len(shared_names) > 1:
        separate_graph = solve_pose_graph(node_estimates, separate_clocks(graph.accepted))

    stereo_pairs = {factor.cameras for factor in graph.accepted if factor.kind == "stereo"}
    sigmas = {
        name: _compute_camera_sigmas(
            name, graph, graph_without_stereo, separate_graph, biases.get(name)
        )
        for name in initial_estimates
    }
    offset_doubts = describe_offset_doubts(node_estimates, graph, initial_estimates)
    for name, inputs in verdict_inputs.items():
        inputs = replace(
            inputs,
            shares_clock=name in shared_names and len(shared_names) > 1,
            has_other_factors=inputs.camera.fixed or any(name in pair for pair in stereo_pairs),
            conflicts=[*describe_conflicts(name, graph), *filter(None, [offset_doubts.get(name)])],
        )
        if (camera_sigmas := sigmas.get(name)) is not None:
            inputs = _add_sigmas(inputs, camera_sigmas, margins, matcher_biases.get(name))
        verdict_inputs[name] = inputs
    return RigSolution(
        verdict_inputs=verdict_inputs,
        graph=graph,
        poses={
            name: rig.get_poses()[name] if rig.cameras[name].fixed else graph.get_pose(name)
            for name in initial_estimates
        },
        sigmas=sigmas,
        poses_without_stereo={name: graph_without_stereo.get_pose(name) for name in biases},
        stereo_constraints=[
            c for c in measurements.stereo_constraints if (c.first, c.second) in stereo_pairs
        ],
        fits={name: _apply_solution(name, rig, measurements, graph) for name in biases},
        camera_lidars=measurements.camera_lidars,
    )


def is_pose_observed(sigmas: Tensor) -> bool:
    return bool(sigmas[:6].max() < _UNOBSERVED_SIGMA)


def _collect_initial_estimates(
    rig: Rig, measurements: RigMeasurements
) -> dict[str, tuple[Tensor, float]]:
    """Return a pose and a time offset for each camera that anything locates, sorted by name."""
    estimates = {}
    for name, item in measurements.evidence.items():
        if not item.has_failed:
            pose = item.fit.camera_from_lidar
            if alignment := measurements.get_alignment(name):
                pose = pose @ alignment.source_from_reference
            estimates[name] = pose, item.fit.time_offset_s
        elif rig.cameras[name].fixed:
            estimates[name] = rig.get_poses()[name], 0.0
    for constraint in measurements.stereo_constraints:
        if not measurements.evidence[constraint.second].is_valid:
            first_pose, first_offset_s = estimates[constraint.first]
            pose = constraint.evidence.fit.camera_from_lidar @ first_pose
            estimates[constraint.second] = pose, first_offset_s + constraint.time_offset_s
    return dict(sorted(estimates.items()))


def _assess_distortions(measurements: RigMeasurements) -> dict[str, MotionDistortion]:
    """By camera. Those that are calibrated against the same LiDAR share its scans."""
    evidence, distortions = measurements.evidence, dict[str, MotionDistortion]()
    for lidar, ego_motion in [(None, measurements.ego_motion), *measurements.lidar_motions.items()]:
        names = [name for name in evidence if measurements.camera_lidars.get(name) == lidar]
        distortion = assess_motion_distortion([evidence[name] for name in names], ego_motion)
        distortions |= dict.fromkeys(names, distortion)
    return distortions


def _refer_guess(camera: Camera, alignment: Alignment | None) -> Camera:
    """Return the camera with its guess in the frame of its fit."""
    if alignment is None or camera.camera_from_lidar is None:
        return camera
    return camera.with_pose(
        camera.camera_from_lidar @ poses.inverse(alignment.source_from_reference)
    )


def _make_further_lidar_factors(
    measurements: RigMeasurements, settings: AdjustmentSettings, variation_m_s: float
) -> Iterator[Factor]:
    margins = make_uniform_twist(*measurements.error_model.safety_margin)
    for lidar, item in measurements.lidars.items():
        all_evidence = [matches.evidence for matches in item.cameras.values()]
        for name, matches in item.cameras.items():
            evidence = matches.evidence
            distortion = assess_motion_distortion(all_evidence, matches.ego_motion)
            bias = _compute_matcher_bias(evidence, measurements, settings)
            bias = (
                bias + make_uniform_twist(distortion.estimate_bias_m(evidence), 0).square().diag()
            )
            factor = make_lidar_factor(
                name, evidence, bias, margins, variation_m_s, "further_lidar"
            )
            if not evidence.is_confirmed:
                factor = factor.scale_sigmas(_UNCONFIRMED_SIGMA_FACTOR)
            yield refer_to_lidar(factor, lidar, item)


def _apply_solution(
    name: str, rig: Rig, measurements: RigMeasurements, graph: PoseGraph
) -> CameraFit:
    fit, offset_s = measurements.evidence[name].fit, graph.get_time_offset_s(name)
    pose = rig.get_poses()[name] if rig.cameras[name].fixed else graph.get_pose(name)
    if alignment := measurements.get_alignment(name):
        node = make_lidar_node(measurements.camera_lidars[name])
        pose = pose @ poses.inverse(graph.get_pose(node))
        offset_s -= graph.get_time_offset_s(node) - alignment.time_offset_s
    return fit.apply_changes(pose, {Parameter.TIME_OFFSET: offset_s - fit.time_offset_s})


def _compute_matcher_bias(
    evidence: Evidence, measurements: RigMeasurements, settings: AdjustmentSettings
) -> Tensor:
    """Return the (6, 6) covariance of the errors that more frames do not reduce."""
    precision_px = evidence.fit.estimate_precision_px(settings)
    bias = measurements.error_model.compute_bias_covariance(evidence, precision_px)
    label_covariance = make_uniform_twist(*measurements.label_sigma).square().diag()
    beam_gap_error = estimate_beam_gap_error(evidence)
    return bias + label_covariance + beam_gap_error.outer(beam_gap_error)


def _compute_camera_sigmas(
    name: str,
    graph: PoseGraph,
    graph_without_stereo: PoseGraph,
    separate_graph: PoseGraph,
    bias: Tensor | None,
) -> Tensor | None:
    """`separate_graph` is the solution if every camera has a clock of its own."""
    sigmas = graph.compute_sigmas(name)
    if bias is not None:
        # Overlapping cameras share the matcher's bias, so stereo constraints cannot reduce that.
        lower_bound = graph_without_stereo.compute_sigmas(name)[:6].minimum(bias.diagonal().sqrt())
        sigmas[:6] = sigmas[:6].maximum(lower_bound)
    if separate_graph is not graph:
        twist = poses.log(separate_graph.get_pose(name) @ poses.inverse(graph.get_pose(name)))
        change_s = separate_graph.get_time_offset_s(name) - graph.get_time_offset_s(name)
        errors = separate_graph.compute_sigmas(name).hypot(F.pad(twist, (0, 1), value=change_s))
        excess = (errors.square() - sigmas.square()).clamp_min(0)
        sigmas = (sigmas.square() + _SEPARATE_CLOCK_PROBABILITY * excess).sqrt()
    return sigmas if is_pose_observed(sigmas) else None


def _add_sigmas(
    inputs: VerdictInputs, sigmas: Tensor, margins: Tensor, matcher_bias: Tensor | None
) -> VerdictInputs:
    """`sigmas` are the (7,) of the camera's pose and time offset in the graph."""
    evidence, projection_sigma_deg = inputs.evidence, None
    offset = evidence.get_nuisance_estimate(Parameter.TIME_OFFSET)
    timing_error = sigmas[6] * offset.pose_derivative if offset else torch.zeros_like(margins)
    if matcher_bias is not None and not inputs.camera.fixed:
        covariance = evidence.noise_covariance + matcher_bias + timing_error.outer(timing_error)
        projection_sigma_deg = estimate_projection_sigma_deg(evidence, covariance)
    return replace(
        inputs,
        sigmas=sigmas[:6].hypot(margins),
        timing_sigma_m=measure_twist(timing_error)[0],
        projection_sigma_deg=projection_sigma_deg,
    )
