"""From a window of logits around each point to its likelihood, in calibration and in training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calibnet.matching.compact.network import STRIDE, to_pixels
from calibnet.matching.likelihood import Likelihoods


def get_window_cells(centres: Tensor, radius: int, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return (N, S, S) flat indices around (N, 2) cells of an (h, w) grid, and which are inside."""
    height, width = shape
    u, v = centres.T[..., None] + torch.arange(-radius, radius + 1, device=centres.device)
    is_inside = ((v >= 0) & (v < height))[:, :, None] & ((u >= 0) & (u < width))[:, None, :]
    indices = v.clamp(0, height - 1)[:, :, None] * width + u.clamp(0, width - 1)[:, None, :]
    return indices, is_inside


def build_likelihoods(
    points: Tensor,
    logits: Tensor,
    is_inside: Tensor,
    centres: Tensor,
    scale: Tensor,
    offset: Tensor,
) -> Likelihoods:
    """Return likelihoods of frame 0, in camera pixels: network pixels · `scale` + `offset`."""
    probabilities = logits.masked_fill(~is_inside, -1e4).flatten(1).softmax(1).view_as(logits)
    peaks, peak_mass = _find_peaks(probabilities.detach())
    return Likelihoods(
        points=points,
        pixels=to_pixels(centres + peaks) * scale + offset,
        confidence=peak_mass,
        frame=centres.new_zeros(len(points)),
        ratios=torch.where(is_inside, probabilities * is_inside.sum((1, 2), keepdim=True), 1),
        centres=to_pixels(centres) * scale + offset,
        cell_px=(STRIDE * scale).expand(len(points), 2),
    )


def _find_peaks(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centroid, from the window's centre, and the mass of the best 3 × 3 cells."""
    side = probabilities.shape[-1]
    best_cell = probabilities.flatten(1).argmax(1)[:, None]
    cells = torch.arange(side, device=probabilities.device)
    is_near_column = (cells - best_cell % side).abs() <= 1
    is_near_row = (cells - best_cell // side).abs() <= 1
    peak = probabilities * is_near_row[:, :, None] * is_near_column[:, None, :]
    mass = peak.sum((1, 2))
    marginals = torch.stack([peak.sum(1), peak.sum(2)], 1)
    return (marginals * (cells - side // 2)).sum(2) / mass[:, None], mass
