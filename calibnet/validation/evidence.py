"""Statistics of a fit that do not depend on the solver's having converged."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.adjustment.covariance import NuisanceEstimate, Sensitivity, estimate_sensitivity
from calibnet.adjustment.solver import MIN_MATCH_COUNT
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.refinement import FINAL_WINDOW_CELLS
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.viewpoints import (
    COMPARED_VIEWPOINT_COUNT,
    compute_depth_map,
    find_same_viewpoint,
)
from calibnet.matching.protocol import View
from calibnet.motion.range_image import measure_beam_gap_rad
from calibnet.recordings.recording import sample_evenly
from calibnet.results import compute_error_ratio
from calibnet.settings import AdjustmentSettings
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.nuisance import Nuisance, add_nuisance_blocks, compute_sweep_angle_rad
from calibnet.validation.parameter_posterior import ParameterPosterior

_BEAM_GAP_FRAME_COUNT = 3
_DEPTH_GRID_COLUMNS, _DEPTH_GRID_ROWS = 40, 25
_DEPTH_TOLERANCE = 0.08
"""Relative difference up to which two frames' matches have the same depth in a cell."""


@dataclass(frozen=True)
class Evidence:
    fit: CameraFit
    viewpoint_count: int = 0
    """Frames that differ from one another; a parked rig has one."""
    inlier_ratio: float = 0.0
    sensitivity: Sensitivity | None = None
    sweep_angle_rad: float = 0.0
    """See `compute_sweep_angle_rad`."""
    beam_gap_rad: float = 0.0
    """The angle between the beams of the scans or local maps; 0 if it was not measured."""
    half_frames: tuple[set[int], ...] = ()
    """The frame indices of each half of the viewpoints, if split-half validation applies."""
    half_errors: tuple[tuple[float, float], ...] = ()
    """Metres and degrees between the fit and the independent fit of each half."""
    posterior: ParameterPosterior | None = None
    """Of the lens and the readout time, in the default procedure."""
    estimated_parameters: frozenset[Parameter] = frozenset()
    """Those that the fit holds at an estimate, in place of the stated value."""

    @property
    def has_failed(self) -> bool:
        min_ratio, consensus_ratio = self.fit.inlier_limits
        # Without a consensus, one half that happens to stay near the fit is no evidence.
        choose_half = min if self.inlier_ratio >= consensus_ratio else max
        half_ratio = choose_half(map(compute_error_ratio, self.half_errors), default=0.0)
        return (
            not self.fit.is_converged
            or self.inlier_ratio < min_ratio
            or half_ratio > VERDICT_THRESHOLDS.failed_half_error_ratio
        )

    @property
    def is_valid(self) -> bool:
        """Whether the pose is near enough to the truth for the residuals to be meaningful."""
        has_inliers = self.inlier_ratio >= self.fit.inlier_limits[1]
        return has_inliers and not self.has_failed and self.sensitivity is not None

    @property
    def is_confirmed(self) -> bool:
        """Whether it is valid, and both halves reproduce it."""
        if not (self.is_valid and self.half_errors):
            return False
        worst_half_ratio = max(map(compute_error_ratio, self.half_errors))
        return worst_half_ratio <= VERDICT_THRESHOLDS.max_half_error_ratio

    @property
    def has_enough_viewpoints(self) -> bool:
        return self.viewpoint_count >= VERDICT_THRESHOLDS.min_viewpoint_count

    @property
    def noise_covariance(self) -> Tensor:
        """The pose's, corrected for the small sample of viewpoints that it is estimated from."""
        assert self.sensitivity
        return self.sensitivity.noise_covariance * (1 + 3 / max(self.viewpoint_count, 3))

    def get_nuisance_estimate(self, nuisance: Nuisance | Parameter) -> NuisanceEstimate | None:
        if not (self.sensitivity and self.is_valid):
            return None
        return self.sensitivity.nuisance_estimates.get(nuisance)

    def get_significant_shift(self, nuisance: Nuisance | Parameter) -> Tensor | None:
        """Return the pose's change if that parameter were free, provided it is significant."""
        if not (self.sensitivity and self.is_valid and self.has_enough_viewpoints):
            return None
        return self.sensitivity.significant_shifts.get(nuisance)


def measure_evidence(
    fit: CameraFit,
    views: Sequence[View],
    ground: GroundFrame | None,
    settings: AdjustmentSettings,
    estimated_parameters: frozenset[Parameter] = frozenset(),
    position_labels: Mapping[int, int] | None = None,
) -> Evidence:
    """Return the inlier ratio and the sensitivity, without split-half validation.

    See `add_nuisance_blocks` for `views` and `ground`. Frames whose `position_labels`, by frame
    index, are equal count as one viewpoint.
    """
    if len(fit.matches) < MIN_MATCH_COUNT:
        return Evidence(replace(fit, is_converged=False))
    viewpoints = _label_viewpoints(fit, position_labels or {})
    evidence = Evidence(fit, int(viewpoints.max()) + 1, fit.compute_inlier_ratio(settings))
    clusters = viewpoints
    if not evidence.has_enough_viewpoints:  # eighths of each image still give a rough sigma
        clusters = viewpoints * 8 + fit.compute_grid_cells(4, 2)
    clusters = clusters.unique(return_inverse=True)[1]
    sensitivity = estimate_sensitivity(
        add_nuisance_blocks(fit, views, ground),
        fit.camera_from_lidar,
        clusters=clusters,
        free_blocks=sorted(fit.free_parameters | estimated_parameters),
        cauchy_scale_px=settings.cauchy_scale_px,
        window_cells=FINAL_WINDOW_CELLS,
        step_px=fit.get_inlier_threshold_px(settings) / 8,
        rotation_priors=_sum_rotation_priors(fit, clusters),
    )
    half_frames: tuple[set[int], ...] = ()
    if evidence.has_enough_viewpoints and not evidence.has_failed:
        is_first_half = viewpoints < evidence.viewpoint_count // 2
        halves = fit.matches.frame[is_first_half], fit.matches.frame[~is_first_half]
        half_frames = tuple(set(frames.unique().tolist()) for frames in halves)
    return replace(
        evidence,
        sensitivity=sensitivity,
        sweep_angle_rad=compute_sweep_angle_rad(fit, ground) if ground else 0.0,
        beam_gap_rad=measure_median_beam_gap_rad(views, ground) if views and ground else 0.0,
        half_frames=half_frames,
        estimated_parameters=estimated_parameters,
    )


def measure_median_beam_gap_rad(views: Sequence[View], ground: GroundFrame) -> float:
    scans = [view.scan for view in sample_evenly(views, _BEAM_GAP_FRAME_COUNT)]
    return statistics.median(
        measure_beam_gap_rad(scan, ground.compute_rotation()) for scan in scans
    )


def _sum_rotation_priors(fit: CameraFit, clusters: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the information and the gradient of the priors of each cluster's frames."""
    if (rotations := fit.frame_rotations) is None:
        return None
    clusters, frames = clusters.cpu(), fit.matches.frame.cpu()
    # A frame that is split into several clusters gives its prior to each.
    keys = (
        clusters * len(rotations.frames) + torch.searchsorted(rotations.frames, frames)
    ).unique()
    cluster_rows, frame_rows = keys // len(rotations.frames), keys % len(rotations.frames)
    information = rotations.information[frame_rows]
    terms = torch.cat([information, information @ rotations.values[frame_rows, :, None]], 2)
    sums = terms.new_zeros(int(clusters.max()) + 1, 3, 4).index_add(0, cluster_rows, terms)
    return sums[..., :3], sums[..., 3]


def _label_viewpoints(fit: CameraFit, position_labels: Mapping[int, int]) -> Tensor:
    """Return each match's viewpoint, numbered from 0 in the order of the frames."""
    frame_indices, frames = fit.matches.frame.unique(return_inverse=True)
    depths_m = fit.lens.compute_depth(poses.transform(fit.camera_from_lidar, fit.matches.points))
    cell_count = _DEPTH_GRID_COLUMNS * _DEPTH_GRID_ROWS
    cells = frames * cell_count + fit.compute_grid_cells(_DEPTH_GRID_COLUMNS, _DEPTH_GRID_ROWS)
    depth_maps = compute_depth_map(cells, depths_m, (int(frames.max()) + 1) * cell_count, "amin")
    distinct_maps: list[Tensor] = []
    positions = [position_labels.get(index, index) for index in frame_indices.tolist()]
    labels: dict[int, int] = {}
    for position, depth_map in zip(positions, depth_maps.view(-1, cell_count).cpu(), strict=True):
        if position in labels:
            continue
        first_label = max(len(distinct_maps) - COMPARED_VIEWPOINT_COUNT, 0)
        index = find_same_viewpoint(depth_map, distinct_maps[first_label:], _DEPTH_TOLERANCE)
        if index is None:
            labels[position] = len(distinct_maps)
            distinct_maps.append(depth_map)
        else:
            labels[position] = first_label + index
    return frames.new_tensor([labels[position] for position in positions])[frames]
