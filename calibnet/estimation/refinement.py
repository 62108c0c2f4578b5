"""Stage 2 on a matcher's output: match selection, and the bundle adjustment of named cameras."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calibnet.adjustment.blocks import ParameterBlock, Prior
from calibnet.adjustment.bundle import BundleAdjustment
from calibnet.adjustment.selection import select_matches
from calibnet.adjustment.sensor_model import make_time_offset_block
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.settings import AdjustmentSettings, Settings

WINDOW_SCHEDULE_CELLS = (2.0, 1.2, 0.7)
"""Sigmas of the window around each projection, from a wide basin to the cells' resolution."""
FINAL_WINDOW_CELLS = WINDOW_SCHEDULE_CELLS[-1]
_MAX_IRLS_ITERATIONS = 12
_IRLS_TOLERANCE = 0.02
"""The iteration ends when it moves the projections by less than this fraction of the window."""
_MAX_TIME_OFFSET_S = 0.3
_DAMPING_SIGMA = 0.1
_FOCAL_RATIO_LIMITS = (0.05, 50.0)
"""Of the focal length over the image's longer side."""


def make_initial_fit(
    lens: Lens, camera_from_lidar: Tensor, matches: Matches, settings: Settings
) -> CameraFit:
    """Apply the paper's selection, except to likelihoods, which carry their own weight."""
    if not matches.has_likelihoods:
        matches = select_matches(
            matches, lens, camera_from_lidar, settings.selection, settings.seed
        )
    return CameraFit(lens, camera_from_lidar, matches)


def refine_fits(
    fits: Mapping[str, CameraFit],
    settings: AdjustmentSettings,
    window_schedule_cells: Sequence[float] = WINDOW_SCHEDULE_CELLS,
) -> dict[str, CameraFit]:
    """Run one bundle adjustment, or for likelihoods one per IRLS iteration and window size."""
    if not any(fit.matches.has_likelihoods for fit in fits.values()):
        return _adjust_fits(fits, settings, FINAL_WINDOW_CELLS)
    # Each iteration's Gaussians are within one sigma of the projections, so they need no gate.
    fits, solver_settings = dict(fits), replace(settings, gate_px=None)
    for window_cells in window_schedule_cells:
        active_fits = dict(fits)
        for _ in range(_MAX_IRLS_ITERATIONS):
            adjusted_fits = _adjust_fits(active_fits, solver_settings, window_cells)
            active_fits = {}
            for name, fit in adjusted_fits.items():
                window_px = window_cells * fit.get_inlier_threshold_px(settings)
                if fit.measure_shift_px(fits[name]) > _IRLS_TOLERANCE * window_px:
                    active_fits[name] = fit
            fits |= adjusted_fits
    return fits


def refine_fit(
    fit: CameraFit,
    settings: AdjustmentSettings,
    window_schedule_cells: Sequence[float] = WINDOW_SCHEDULE_CELLS,
) -> CameraFit:
    return refine_fits({"camera": fit}, settings, window_schedule_cells)["camera"]


def make_solver_matches(fit: CameraFit, window_cells: float = FINAL_WINDOW_CELLS) -> Matches:
    """Return Gaussian matches around the fit's projections, for one bundle adjustment."""
    matches = fit.matches.fit_gaussians(fit.projections, window_cells)
    return matches if fit.is_time_offset_free else replace(matches, velocities=None)


def _adjust_fits(
    fits: Mapping[str, CameraFit], settings: AdjustmentSettings, window_cells: float
) -> dict[str, CameraFit]:
    if not fits:
        return {}
    prefixes = {name: f"{index}/" for index, name in enumerate(fits)}
    blocks, cameras = [], []
    parameter_blocks: dict[str, list[str]] = {}
    rotation_blocks: dict[str, list[str]] = {name: [] for name in fits}
    last_rows = {}
    for name, fit in fits.items():
        matches = fit.matches.fit_gaussians(fit.projections, window_cells)
        camera = fit.make_observations(matches, fit.free_parameters, prefixes[name])
        parameter_blocks[name] = camera.block_names
        blocks.append(ParameterBlock(camera.pose_block, fit.camera_from_lidar))
        blocks += map(_make_parameter_block, camera.block_names[1:])
        if fit.frame_rotations is None:
            cameras.append(camera)
        else:
            for part, block in fit.frame_rotations.split_observations(
                camera, fit.camera_from_lidar, prefixes[name]
            ):
                cameras.append(part)
                blocks.append(block)
                rotation_blocks[name].append(block.name)
        last_rows[name] = len(cameras) - 1
    solution = BundleAdjustment(settings).solve_blocks(blocks, cameras)

    adjusted_fits, converged = {}, solution.converged.tolist()
    for name, fit in fits.items():
        pose_block, *block_names = parameter_blocks[name]
        changes = {
            Parameter(block_name.removeprefix(prefixes[name])): float(solution.values[block_name])
            for block_name in block_names
        }
        if rotation_blocks[name]:
            rotations = torch.stack([solution.values[block] for block in rotation_blocks[name]])
            fit = fit.rotate_frames(rotations.cpu())
        fit = fit.apply_changes(solution.values[pose_block].cpu(), changes)
        is_converged = converged[last_rows[name]]
        if _is_plausible(fit):
            adjusted_fits[name] = replace(fit, is_converged=is_converged)
        else:
            adjusted_fits[name] = replace(fits[name], is_converged=False)
    return adjusted_fits


def _make_parameter_block(name: str) -> ParameterBlock:
    """Return a change from the fit's value, with a prior that damps a weakly observed one."""
    block = make_time_offset_block(name)  # a unit of any parameter moves a point by about as much
    if name.endswith(Parameter.TIME_OFFSET):
        return block
    information = block.value.new_tensor([[_DAMPING_SIGMA**-2]])
    return replace(block, prior=Prior(block.value, information))


def _is_plausible(fit: CameraFit) -> bool:
    if not abs(fit.time_offset_s) < _MAX_TIME_OFFSET_S:
        return False
    if fit.free_parameters <= {Parameter.TIME_OFFSET}:
        return True
    focal_ratio = fit.lens.focal_px / max(fit.lens.width, fit.lens.height)
    is_focal_plausible = _FOCAL_RATIO_LIMITS[0] < focal_ratio < _FOCAL_RATIO_LIMITS[1]
    return is_focal_plausible and abs(fit.readout_time_s) < _MAX_TIME_OFFSET_S
