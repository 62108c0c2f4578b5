"""Assembling a `Calibration` from the rig's solution and the verdicts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from calibnet.calibration.factor_builder import DEFAULT_TIME_OFFSET_SIGMA_S
from calibnet.calibration.rig_solution import RigSolution, is_pose_observed
from calibnet.calibration.summaries import summarize_motion
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pose_graph import RIG_CLOCK
from calibnet.geometry.rig import Camera, Rig
from calibnet.motion.ego_motion import EgoMotion
from calibnet.results import (
    Calibration,
    CameraResult,
    PairResult,
    Residuals,
    Triple,
    format_pose_error,
)
from calibnet.settings import Settings
from calibnet.validation.assumptions import list_assumptions
from calibnet.validation.diagnostics import diagnose_large_move
from calibnet.validation.evidence import Evidence
from calibnet.validation.model_uncertainty import compute_principal_point_sigmas
from calibnet.validation.parameter_reports import summarize_parameters
from calibnet.validation.verdicts import Assessment

_RESIDUAL_GRID_COLUMNS = 18
_MIN_CELL_MATCH_COUNT = 8


def build_result(
    guess: Rig,
    solution: RigSolution,
    assessments: Mapping[str, Assessment],
    ego_motion: EgoMotion | None,
    settings: Settings,
) -> Calibration:
    cameras, results = {}, {}
    for name, assessment in assessments.items():
        cameras[name], results[name] = _build_camera_result(name, guess, solution, assessment)
    return Calibration(
        rig=replace(guess, cameras=cameras).with_lidar_guesses(),
        guess=guess,
        cameras=results,
        settings=settings,
        pairs=list(_build_pair_results(solution, results)),
        unpaired=solution.poses_without_stereo,
        motion=summarize_motion(ego_motion, solution),
        residuals=dict(_build_residual_grids(solution, settings)),
    )


def add_remarks(calibration: Calibration, remarks: Mapping[str, str]) -> Calibration:
    """Append a sentence to the reasons of each camera that `remarks` names."""
    results = dict(calibration.cameras)
    for name in results.keys() & remarks:
        results[name] = replace(results[name], reasons=(*results[name].reasons, remarks[name]))
    return replace(calibration, cameras=results)


def _build_camera_result(
    name: str, guess: Rig, solution: RigSolution, assessment: Assessment
) -> tuple[Camera, CameraResult]:
    camera, inputs = guess.cameras[name], solution.verdict_inputs[name]
    matches, sigmas = inputs.evidence.fit.matches, solution.sigmas.get(name)
    principal_point_sigmas = compute_principal_point_sigmas(inputs.evidence)
    result = CameraResult(
        assessment.verdict,
        assessment.reasons,
        *_split_sigmas(None if sigmas is None else sigmas[:6].hypot(principal_point_sigmas)),
        frames=len(matches.frame.unique()),
        matches=len(matches),
        agreement=inputs.evidence.inlier_ratio,
    )
    if assessment.verdict == "failed" or solution.graph is None:
        return camera.with_verdict("failed"), result
    result = replace(
        result,
        assumptions=tuple(list_assumptions(inputs)),
        parameters=summarize_parameters(inputs.evidence, camera),
        projection_sigma_deg=inputs.projection_sigma_deg,
    )
    camera = _update_sensor_model(camera, inputs.evidence)
    camera = camera.with_pose(solution.poses[name]).with_verdict(assessment.verdict)
    if remark := diagnose_large_move(name, solution.poses, guess.get_poses()):
        result = replace(result, reasons=(*result.reasons, remark))
    if inputs.is_motion_known and sigmas is not None:
        offset_s = (camera.time_offset_s or 0.0) + solution.graph.get_time_offset_s(name)
        sigma_s = float(sigmas[6])
        result = replace(result, time_offset_s=offset_s, time_offset_sigma_s=sigma_s)
        camera = _update_time_offset(camera, offset_s, sigma_s)
    return camera, result


def _update_sensor_model(camera: Camera, evidence: Evidence) -> Camera:
    if Parameter.READOUT_TIME in evidence.estimated_parameters:
        camera = replace(camera, readout_time_s=round(evidence.fit.readout_time_s, 6))
    if evidence.fit.lens == camera.lens:
        return camera
    replaced_lens = (camera.replaced_lens or camera.lens) if camera.has_intrinsics else None
    return replace(
        camera,
        lens=evidence.fit.lens,
        has_intrinsics=True,
        replaced_lens=replaced_lens,
        alternative=None,
    )


def _update_time_offset(camera: Camera, offset_s: float, sigma_s: float) -> Camera:
    """Keep the stated offset unless the data narrowed or contradicted it."""
    stated_sigma_s = camera.time_offset_sigma_s
    if stated_sigma_s is None:
        stated_sigma_s = DEFAULT_TIME_OFFSET_SIGMA_S
    change_s = offset_s - (camera.time_offset_s or 0.0)
    if sigma_s > 0.9 * stated_sigma_s and abs(change_s) < stated_sigma_s:
        return camera
    return replace(camera, time_offset_s=round(offset_s, 6), time_offset_sigma_s=round(sigma_s, 6))


def _build_pair_results(
    solution: RigSolution, results: Mapping[str, CameraResult]
) -> Iterator[PairResult]:
    if (graph := solution.graph) is None:
        return
    camera_order = list(results)
    pairs = {
        tuple(sorted(factor.cameras, key=camera_order.index))
        for factor in [*graph.accepted, *graph.rejected]
        if len(factor.cameras) == 2 and RIG_CLOCK not in factor.cameras
    }
    for pair in sorted(pairs):
        reasons = [f"{n} is {results[n].verdict}" for n in pair if results[n].verdict != "good"]
        if rejected := [factor for factor in graph.rejected if set(factor.cameras) == set(pair)]:
            source = "the stereo constraint" if rejected[0].kind == "stereo" else "the stated pose"
            distance = format_pose_error(graph.measure_residual(rejected[0]))
            reasons.append(f"{source} is {distance} away, and was rejected")
        constraints = [c for c in solution.stereo_constraints if {c.first, c.second} == set(pair)]
        sigmas = graph.compute_sigmas(*pair)
        sigma_m, sigma_deg = _split_sigmas(sigmas if is_pose_observed(sigmas) else None)
        yield PairResult(
            first=pair[0],
            second=pair[1],
            verdict="weak" if reasons else "good",
            reasons=tuple(reasons),
            second_from_first=graph.get_pose(*pair),
            sigma_m=sigma_m,
            sigma_deg=sigma_deg,
            matches=sum(len(constraint.evidence.fit.matches) for constraint in constraints),
        )


def _build_residual_grids(
    solution: RigSolution, settings: Settings
) -> Iterator[tuple[str, Residuals]]:
    for name in solution.poses_without_stereo:
        assert solution.graph
        fit = solution.verdict_inputs[name].evidence.fit
        change_s = solution.graph.get_time_offset_s(name) - fit.time_offset_s
        fit = fit.apply_changes(solution.poses[name], {Parameter.TIME_OFFSET: change_s})
        yield name, _average_residuals(fit, fit.get_inlier_threshold_px(settings.adjustment))


def _average_residuals(fit: CameraFit, inlier_threshold_px: float) -> Residuals:
    column_count = _RESIDUAL_GRID_COLUMNS
    row_count = max(round(column_count * fit.lens.height / fit.lens.width), 1)
    residuals = (fit.matches.pixels - fit.projections).float()
    is_inlier = (residuals.norm(dim=1, keepdim=True) <= inlier_threshold_px).float()
    terms = torch.cat(
        [residuals.nan_to_num() * is_inlier, is_inlier, torch.ones_like(is_inlier)], 1
    )
    cells = fit.compute_grid_cells(column_count, row_count)
    sums = terms.new_zeros(row_count * column_count, 4).index_add(0, cells, terms).cpu()
    sums = sums.masked_fill(sums[:, 3:] < _MIN_CELL_MATCH_COUNT, math.nan)
    residual_sums, inlier_counts, match_counts = sums.view(row_count, -1, 4).split([2, 1, 1], -1)
    return Residuals(residual_sums / inlier_counts, (inlier_counts / match_counts)[..., 0])


def _split_sigmas(sigmas: Tensor | None) -> tuple[Triple | None, Triple | None]:
    """Return the translation's sigmas in metres, and the rotation's in degrees."""
    if sigmas is None:
        return None, None
    about_x, about_y, about_z = sigmas[:3].rad2deg().tolist()
    x, y, z = sigmas[3:6].tolist()
    return (x, y, z), (about_x, about_y, about_z)
