"""The matching losses, with one value for each crop or image."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry.matches import Matches
from calibnet.matching.cmrnext.network import Flow
from calibnet.matching.compact.network import to_cells, to_pixels
from calibnet.matching.likelihood import Likelihoods

_ITERATION_DECAY = 0.8
_PARALLAX_PX = 3.0
_MIN_RATIO, _MIN_DETERMINANT = 0.01, 1e-12


def add_shift_prior(logits: Tensor, sources: Tensor, shift_px: Tensor) -> Tensor:
    """Add to (B, N, h, w) logits the log probability that the crops' offset reaches each cell.

    Without it a network learns that prior from the crops' borders, and then biases matches away
    from the border of every image.
    """
    height, width = logits.shape[2:]
    cell_centres = to_pixels(torch.arange(max(height, width), device=logits.device))
    margin_px = shift_px[:, None, None, None] - (cell_centres - sources[..., None]).abs()
    column_prior, row_prior = F.logsigmoid(margin_px / _PARALLAX_PX).unbind(2)
    return logits + row_prior[..., :height, None] + column_prior[..., None, :width]


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss of (B, N, h, w) logits against (B, N, 2) true pixels.

    Each label is distributed bilinearly over four cells, so that the mean of the learnt
    distribution lies on the true pixel and not on a cell's centre.
    """
    return _compute_cell_losses(logits, to_cells(targets)).mean(-1)


def compute_match_nll(matches: Matches, targets: Tensor, is_valid: Tensor) -> Tensor:
    """Return the mean negative log likelihood of the (N, 2) true pixels that `is_valid` marks.

    Weights and information mean what they do in the adjustment, so this loss trains them too.
    A likelihood is raised to its relative weight; a point match has a Cauchy distribution.
    """
    if isinstance(matches, Likelihoods):
        radius = matches.ratios.shape[-1] // 2
        offsets = (targets - matches.centres) / matches.cell_px
        is_valid = is_valid & (offsets.abs() <= radius).all(1)
        logits = (matches.ratios + _MIN_RATIO).log()
        if matches.weight is not None:
            logits = logits * (matches.weight / matches.weight.mean())[:, None, None]
        losses = _compute_cell_losses(logits, offsets + radius)[is_valid]
    else:
        matches = matches[is_valid]
        residuals = matches.pixels - targets[is_valid]
        information = matches.information
        if information is None:
            information = torch.eye(2).to(residuals)
        precision = matches.confidence[:, None, None] * information
        squares = (residuals[:, :, None] * precision * residuals[:, None, :]).sum((1, 2))
        uu, uv, vu, vv = precision.flatten(1).T
        losses = 1.5 * squares.log1p() - (uu * vv - uv * vu).clamp_min(_MIN_DETERMINANT).log() / 2
    return losses.sum() / max(len(losses), 1)


def _compute_cell_losses(logits: Tensor, cells: Tensor) -> Tensor:
    """Return the cross entropy of each of (..., h, w) logits against its (..., 2) true cell."""
    height, width = logits.shape[-2:]
    last_cell = cells.new_tensor([width - 1, height - 1])
    cells = cells.clamp_min(0).minimum(last_cell)
    corner = cells.floor().minimum(last_cell - 1)
    right, down = (cells - corner).unbind(-1)
    u, v = corner.long().unbind(-1)
    indices = (v * width + u)[..., None] + u.new_tensor([0, 1, width, width + 1])
    weights = torch.stack(
        [(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down], -1
    )
    log_probabilities = logits.flatten(-2).log_softmax(-1).gather(-1, indices)
    return -(log_probabilities * weights).sum(-1)


def compute_flow_loss(
    iterations: Sequence[Flow], target: Tensor, is_valid: Tensor, gaussian: bool
) -> Tensor:
    """Return CMRNext's loss, for a (B, 2, H, W) target and a (B, 1, H, W) mask.

    Later iterations have more weight. The L1 error is averaged over all pixels, valid or not. A
    Gaussian head has its negative log likelihood instead, averaged over the valid ones.
    """
    total = target.new_zeros(len(target))
    for output in iterations:
        error = (output.flow - target).abs()
        if gaussian and (sigma := output.uncertainty) is not None:
            nll = (error / sigma).square() / 2 + sigma.log() + math.log(math.tau) / 2
            term = (is_valid * nll).sum((1, 2, 3)) / is_valid.sum((1, 2, 3)).clamp_min(1)
        else:
            term = (is_valid * error).mean((1, 2, 3))
        total = _ITERATION_DECAY * total + term
    return total
