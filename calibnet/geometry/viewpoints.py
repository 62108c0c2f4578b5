"""Detecting frames that were taken from the same viewpoint, by comparing coarse depth maps."""

import math

import torch
from torch import Tensor

COMPARED_VIEWPOINT_COUNT = 64
"""A frame is compared with this many other viewpoints, which keeps the cost linear."""
_MIN_EQUAL_CELL_RATIO = 0.85
_CELL_COUNT_PRIOR = 2
"""Added to the number of shared cells, so that a few chance agreements do not count."""


def compute_depth_map(cells: Tensor, depths_m: Tensor, cell_count: int, reduction: str) -> Tensor:
    """Return (cell_count,) log depths, reduced per cell by "mean" or "amin"; NaN if empty."""
    log_depths = depths_m.clamp_min(1e-3).log()
    depth_map = log_depths.new_full((cell_count,), math.nan)
    return depth_map.scatter_reduce_(0, cells, log_depths, reduction, include_self=False)


def find_same_viewpoint(depth_map: Tensor, others: list[Tensor], tolerance: float) -> int | None:
    """Return the index of the most similar map if its depths agree within `tolerance`."""
    if not others:
        return None
    differences = (torch.stack(others) - depth_map).abs()
    shared_counts = differences.isfinite().sum(1) + _CELL_COUNT_PRIOR
    ratios = (differences < tolerance).sum(1) / shared_counts
    return int(ratios.argmax()) if ratios.max() > _MIN_EQUAL_CELL_RATIO else None
