"""The further LiDARs' part of a result, from the solved pose graph."""

from collections.abc import Mapping
from dataclasses import replace

from calibnet.calibration.result_builder import split_sigmas, update_time_offset
from calibnet.calibration.rig_solution import RigMeasurements, RigSolution, is_pose_observed
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pose_graph import make_lidar_node
from calibnet.geometry import poses
from calibnet.geometry.rig import Lidar
from calibnet.results import Calibration, LidarResult
from calibnet.validation.diagnostics import describe_lidar_conflicts, diagnose_lidar_move
from calibnet.validation.lidar_verdicts import (
    LidarVerdictInputs,
    assess_lidar,
    list_lidar_assumptions,
)
from calibnet.validation.verdicts import Assessment


def collect_lidar_inputs(
    lidars: Mapping[str, Lidar], measurements: RigMeasurements, solution: RigSolution
) -> dict[str, LidarVerdictInputs]:
    graph, collected = solution.graph, {}
    is_distorted = any(item.distortion.is_detected for item in solution.verdict_inputs.values())
    for name, item in measurements.lidars.items():
        node, inputs = make_lidar_node(name), LidarVerdictInputs(lidars[name], item)
        factors = [f for f in graph.accepted if node in f.cameras] if graph else []
        has_registration = any(f.kind == "registration" and f.cameras[-1] == node for f in factors)
        cameras = [factor.cameras[-1] for factor in factors if factor.kind == "further_lidar"]
        if graph and (has_registration or cameras):
            offsets = [
                m.evidence.get_nuisance_estimate(Parameter.TIME_OFFSET)
                for m in item.cameras.values()
            ]
            derivatives = [item.registration.pose_by_time_offset] if item.registration else []
            derivatives += [offset.pose_derivative for offset in offsets if offset]
            inputs = replace(
                inputs,
                sigmas=graph.compute_sigmas(node),
                has_registration=has_registration,
                cameras=cameras,
                conflicts=list(describe_lidar_conflicts(name, graph)),
                is_motion_known=measurements.ego_motion is not None,
                is_distorted=is_distorted,
                pose_by_time_offset=next(iter(derivatives), None),
            )
        collected[name] = inputs
    return collected


def assess_lidars(
    inputs: Mapping[str, LidarVerdictInputs],
    camera_assessments: Mapping[str, Assessment],
    camera_lidars: Mapping[str, str],
) -> tuple[dict[str, Assessment], dict[str, Assessment]]:
    """Return the LiDARs' assessments, and the cameras', each no better than its own LiDAR's."""
    good_cameras = [
        name
        for name, assessment in camera_assessments.items()
        if assessment.verdict == "good" and name not in camera_lidars
    ]
    lidars: dict[str, Assessment] = {}
    for _ in inputs:  # each round reaches one more LiDAR in a chain of registrations
        good_lidars = [name for name in lidars if lidars[name].verdict == "good"]
        lidars = {n: assess_lidar(item, good_cameras, good_lidars) for n, item in inputs.items()}
    cameras = dict(camera_assessments)
    for name, lidar in camera_lidars.items():
        verdict, reasons = cameras[name].verdict, cameras[name].reasons
        remark = f"it is calibrated through LiDAR {lidar}, since the reference does not locate it"
        if lidars[lidar].verdict == "good" or verdict == "failed":
            cameras[name] = Assessment(verdict, (*reasons, remark))
        else:
            reason = f"{remark}, and that LiDAR is {lidars[lidar].verdict}"
            cameras[name] = Assessment(
                lidars[lidar].verdict, (reason, *reasons[verdict == "good" :])
            )
    return lidars, cameras


def add_lidar_results(
    calibration: Calibration,
    inputs: Mapping[str, LidarVerdictInputs],
    assessments: Mapping[str, Assessment],
    solution: RigSolution,
) -> Calibration:
    lidars, results = {}, {}
    for name, assessment in assessments.items():
        lidars[name], results[name] = _build_lidar_result(name, inputs[name], assessment, solution)
    return replace(calibration, rig=calibration.rig.with_lidars(lidars), lidars=results)


def _build_lidar_result(
    name: str, inputs: LidarVerdictInputs, assessment: Assessment, solution: RigSolution
) -> tuple[Lidar, LidarResult]:
    if inputs.sigmas is None or solution.graph is None:
        return inputs.lidar.with_verdict("failed"), LidarResult("failed", assessment.reasons)
    node, sigmas = make_lidar_node(name), inputs.sigmas
    pose = poses.inverse(solution.graph.get_pose(node))
    lidar = inputs.lidar.with_pose(pose).with_verdict(assessment.verdict)
    remark = diagnose_lidar_move(pose, inputs.lidar.reference_from_lidar)
    own_cameras = [
        camera for camera, lidar_name in solution.camera_lidars.items() if lidar_name == name
    ]
    result = LidarResult(
        assessment.verdict,
        (*assessment.reasons, *filter(None, [remark])),
        *split_sigmas(sigmas if is_pose_observed(sigmas) else None),
        cameras=(*inputs.cameras, *own_cameras),
        assumptions=tuple(list_lidar_assumptions(inputs)),
    )
    if registration := inputs.measurements.registration:
        result = replace(
            result,
            frames=registration.frame_count,
            matches=registration.match_count,
            agreement=registration.inlier_ratio,
        )
    else:
        evidence = inputs.measurements.cameras[inputs.cameras[0]].evidence
        matches, frame_count = evidence.fit.matches, len(evidence.fit.matches.frame.unique())
        result = replace(
            result, frames=frame_count, matches=len(matches), agreement=evidence.inlier_ratio
        )
    if inputs.is_motion_known:
        offset_s = (lidar.time_offset_s or 0.0) + solution.graph.get_time_offset_s(node)
        result = replace(result, time_offset_s=offset_s, time_offset_sigma_s=float(sigmas[6]))
        lidar = update_time_offset(lidar, offset_s, float(sigmas[6]))
    return lidar, result
