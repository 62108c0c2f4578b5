"""Scaled windows of a batch of images of different sizes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.training.data.examples import Example
from calibnet.training.data.random_values import upload


def resample_windows(
    examples: Sequence[Example], origins: Tensor, scales: NDArray[np.float64], size: tuple[int, int]
) -> Tensor:
    """Return (B, 3, height, width) RGB in [0, 1], for a `size` of (width, height).

    Output pixel p shows the image at `origins + p / scales`. The filter is the antialiased
    bilinear one that calibration uses.
    """
    device = origins.device
    image_sizes = np.array([(example.lens.width, example.lens.height) for example in examples])
    pixel_counts = image_sizes.prod(1)
    first_pixels = upload(pixel_counts.cumsum() - pixel_counts, device)
    widths, heights = upload(image_sizes, device).T
    columns, column_weights = _compute_filter(origins[:, 0], scales, size[0], widths)
    rows, row_weights = _compute_filter(origins[:, 1], scales, size[1], heights)

    all_pixels = torch.cat([example.flat_image for example in examples])
    row_starts = first_pixels[:, None] + rows * widths[:, None]
    indices = row_starts[:, :, None] + columns[:, None, :]
    windows = all_pixels.index_select(0, indices.flatten()).view(*indices.shape, 3).float()
    resampled_rows = (row_weights @ windows.flatten(2)).unflatten(2, (-1, 3))
    channels_first = resampled_rows.permute(0, 3, 1, 2).flatten(1, 2)
    return (channels_first @ column_weights.mT).unflatten(1, (3, -1)) / 255


def _compute_filter(
    origins: Tensor, scales: NDArray[np.float64], output_length: int, input_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (B, K) input indices along one axis, and their (B, `output_length`, K) weights."""
    device, max_step = origins.device, 1 / float(scales.min())
    max_radius = math.ceil(max(max_step, 1))
    tap_count = math.ceil(output_length * max_step) + 2 * max_radius
    taps = origins.floor()[:, None] + torch.arange(tap_count, device=device) + 1 - max_radius
    steps = upload(1 / scales, device)[:, None]
    centres = origins[:, None] + torch.arange(output_length, device=device) * steps
    distances = (taps[:, None, :] - centres[:, :, None]).abs() / steps.clamp_min(1)[..., None]
    weights = (1 - distances).clamp_min(0)
    indices = taps.long().clamp_min(0).minimum(input_lengths[:, None] - 1)
    return indices, weights / weights.sum(2, keepdim=True)
