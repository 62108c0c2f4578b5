"""Initial poses for registration, from the correlation of two clouds' walls seen from above."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses

_MAX_SPEED_M_S, _MAX_YAW_RATE_RAD_S = 45.0, 0.8
_GRID_SIZE = 256
_YAW_STEP_RAD = math.radians(2.5)
_PEAK_RADIUS_CELLS = 4.5
"""A peak of the correlation suppresses the shifts that are nearer to it."""


@dataclass(frozen=True)
class Walls:
    """The horizontal cells in which a cloud's points have a vertical extent."""

    points: Tensor
    """All points of those cells."""
    cell_points: Tensor
    """One point for each cell."""
    ground_rotation: Tensor
    cell_size_m: float


def find_walls(points: Tensor, ground_rotation: Tensor, cell_size_m: float) -> Walls:
    level_points = points.double() @ ground_rotation.T
    keys = (level_points[:, :2] / cell_size_m).floor().long() @ torch.tensor([2**20, 1])
    _, first_rows, cells = map(torch.from_numpy, np.unique(keys.numpy(), True, True))
    heights = level_points[:, 2]
    top = heights[first_rows].scatter_reduce(0, cells, heights, "amax")
    bottom = heights[first_rows].scatter_reduce(0, cells, heights, "amin")
    is_wall = top - bottom > 0.6 * cell_size_m
    return Walls(points[is_wall[cells]], points[first_rows[is_wall]], ground_rotation, cell_size_m)


def correlate_top_views(
    target: Walls, source: Walls, interval_s: float
) -> Iterator[tuple[float, Tensor]]:
    """Yield the correlation's peaks, the highest first.

    Each is a score relative to the highest, and a `target_from_source` within ICP's range. The
    search covers the yaws and horizontal shifts that a vehicle can reach in `interval_s`.
    """
    ground_rotation, cell_size_m = target.ground_rotation, target.cell_size_m
    step_count = math.ceil(_MAX_YAW_RATE_RAD_S * interval_s / _YAW_STEP_RAD)
    yaws = _YAW_STEP_RAD * torch.arange(-step_count, step_count + 1, dtype=torch.float64)
    rotations = poses.rotation_from_vector(yaws[:, None] * yaws.new_tensor([0, 0, 1]))
    target_spectrum = _compute_spectra(target, ground_rotation[None])
    source_spectra = _compute_spectra(source, rotations @ ground_rotation)
    scores = torch.fft.irfft2(target_spectrum * source_spectra.conj())

    axis_m = cell_size_m * torch.fft.fftfreq(_GRID_SIZE, 1 / _GRID_SIZE, dtype=torch.float64)
    distances_m = axis_m[:, None].hypot(axis_m)
    x, y = (distances_m <= _MAX_SPEED_M_S * interval_s).nonzero().T
    shifts_m = torch.column_stack([axis_m[x], axis_m[y]])
    # A small penalty breaks ties, as along a bare wall, in favour of no motion.
    scores, yaw_indices = (scores[:, x, y] - 0.01 * (distances_m[x, y] + yaws.abs()[:, None])).max(
        0
    )
    max_score = float(scores.max())
    while (score := float(scores.max())) > 0.5:
        index = scores.argmax()
        rotation = ground_rotation.T @ rotations[yaw_indices[index]] @ ground_rotation
        yield score / max_score, poses.rigid(rotation, shifts_m[index] @ ground_rotation[:2])
        scores[(shifts_m - shifts_m[index]).norm(dim=1) < _PEAK_RADIUS_CELLS * cell_size_m] = 0


def _compute_spectra(walls: Walls, grid_from_cloud: Tensor) -> Tensor:
    """Return the spectrum of the occupancy grid, which wraps, for each of (B, 3, 3) rotations."""
    points = walls.cell_points.double() @ grid_from_cloud[:, :2].mT
    x, y = ((points / walls.cell_size_m).round().long() % _GRID_SIZE).unbind(-1)
    grids = torch.zeros(len(points), _GRID_SIZE**2).scatter_(1, x * _GRID_SIZE + y, 1.0)
    spectra: Tensor = torch.fft.rfft2(grids.view(-1, _GRID_SIZE, _GRID_SIZE))
    return spectra
