"""Finding the seam of a moving rig's sweeps from the ranges of consecutive scans.

A sweep's first and last points are neighbours in azimuth but a period apart in time, so surfaces
have a step there. The last points do continue smoothly into the first points of the next sweep.
An edge in the scene, or on the vehicle, does not have both properties.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import convolve1d
from torch import Tensor

from calibnet.geometry.viewpoints import compute_depth_map

_COLUMN_COUNT, _ROW_COUNT = 900, 400
_ROW_HEIGHT_RAD = math.radians(0.2)
_MIN_STEP_RATIO = 0.006
"""Relative change of the range from which two adjacent returns count as a step."""
_MIN_STEP_M = 0.06
_WINDOW_COLUMN_COUNTS = (3, 21)
"""For scanners whose beams start at one azimuth, and for those whose beams are degrees apart."""
_RIVAL_FACTOR, _SCORE_MARGIN = 2.0, 3.0
"""A seam scores this many times as much as any other azimuth, plus the margin."""
_BATCH_SIZE = 8
"""Pairs of scans are read in batches, until the evidence is clear."""


@dataclass(frozen=True)
class Seam:
    azimuth_rad: float
    direction: float
    """1 if the scanner turns clockwise, and otherwise -1."""


def find_seam(ray_pairs: Iterable[tuple[Tensor, Tensor]]) -> Seam | None:
    """Return None without clear evidence. Each pair has the (N, 3) rays of consecutive sweeps."""
    votes = []
    for batch in batched(ray_pairs, _BATCH_SIZE, strict=False):
        votes += [_count_votes(*map(_compute_log_ranges, pair)) for pair in batch]
        if seam := _find_peak(torch.stack(votes).double().numpy()):
            return seam
    return None


def _find_peak(votes: NDArray[np.float64]) -> Seam | None:
    """`votes` has the shape (pairs, 2, columns)."""
    for width in _WINDOW_COLUMN_COUNTS:
        # A vertical edge gives many votes in one pair, so the root limits each pair's weight.
        scores = np.sqrt(convolve1d(votes, np.ones(width), mode="wrap")).sum(0)
        direction_index, peak = np.unravel_index(scores.argmax(), scores.shape)
        offsets = np.roll(np.fft.fftfreq(_COLUMN_COUNT, 1 / _COLUMN_COUNT), peak)
        rival_score = scores[:, np.abs(offsets) > _WINDOW_COLUMN_COUNTS[-1]].max()
        if scores.max() > _RIVAL_FACTOR * rival_score + _SCORE_MARGIN:
            weights = votes[:, direction_index].sum(0) * (np.abs(offsets) <= width // 2)
            turn = (peak + np.average(offsets, weights=weights)) / _COLUMN_COUNT
            return Seam(math.remainder(turn * math.tau, math.tau), -1.0 if direction_index else 1.0)
    return None


def _compute_log_ranges(rays: Tensor) -> Tensor:
    """Return a (rows, columns) image, whose columns go anticlockwise from x; NaN where empty."""
    x, y, z = rays.T
    horizontal_ranges_m = x.hypot(y)
    rows = (z.atan2(horizontal_ranges_m) / _ROW_HEIGHT_RAD).round().long() + _ROW_COUNT // 2
    columns = (y.atan2(x) * (_COLUMN_COUNT / math.tau)).round().long() % _COLUMN_COUNT
    cells = rows.clamp(0, _ROW_COUNT - 1) * _COLUMN_COUNT + columns
    image = compute_depth_map(
        cells, z.hypot(horizontal_ranges_m), _ROW_COUNT * _COLUMN_COUNT, "mean"
    )
    return image.view(_ROW_COUNT, _COLUMN_COUNT)


def _count_votes(earlier: Tensor, later: Tensor) -> Tensor:
    """Return (2, columns): the beams that show a clockwise, and an anticlockwise, seam."""
    has_beam = earlier.isfinite().any(1)
    earlier, later = earlier[has_beam], later[has_beam]
    min_steps = (_MIN_STEP_M * (-earlier.fmin(later)).exp()).clamp_min(_MIN_STEP_RATIO)

    def measure_steps(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step across each column, and the change of slope, in units of `min_steps`."""
        near_left, near_right = left.roll(-1, 1), right.roll(1, 1)
        left_slope, right_slope = left.roll(-3, 1) - near_left, near_right - right.roll(3, 1)
        steps = near_left - near_right - (left_slope + right_slope) / 2
        return steps.abs() / min_steps, (left_slope - right_slope).abs() / min_steps

    own_steps, own_slope_changes = zip(
        measure_steps(earlier, earlier), measure_steps(later, later), strict=True
    )
    own_step = torch.minimum(*own_steps)
    has_step = own_step > 1 + torch.maximum(*own_slope_changes)
    votes = []
    # A clockwise sweep ends on the left of its seam, and the next one starts on the right.
    for left, right in ((earlier, later), (later, earlier)):
        steps, slope_changes = measure_steps(left, right)
        is_smooth = (steps < 1) & (slope_changes < 2)
        votes.append((has_step & is_smooth & (own_step > 1 + 2 * steps)).sum(0))
    return torch.stack(votes)
