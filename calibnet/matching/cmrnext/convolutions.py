"""Convolutions that need fewer multiplications on a CPU, and their memory format."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calibnet.matching.cmrnext import winograd

_MIN_WINOGRAD_CHANNELS = 32
"""With fewer channels, Winograd's transforms cost more than they save."""


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()


def to_channels_last(maps: Tensor) -> Tensor:
    """Return (B, C, H, W) `maps` in the memory format that convolutions read without a copy."""
    return maps.contiguous(memory_format=torch.channels_last)


def convolve_maps(
    maps: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1
) -> Tensor:
    """Convolve with half-kernel padding, using Winograd's algorithm where that is faster."""
    out_channels, in_channels, rows, columns = weight.shape
    is_supported = (
        stride == 1
        and max(rows, columns) in (3, 5)
        and min(in_channels, out_channels) >= _MIN_WINOGRAD_CHANNELS
    )
    if is_supported and _is_cpu_inference(maps) and not torch.is_autocast_enabled("cpu"):
        return winograd.convolve_maps(maps, weight, bias)
    return F.conv2d(maps, weight, bias, stride, (rows // 2, columns // 2))


class Convolution(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve_maps(input, self.weight, self.bias, self.stride[0])


class SparseConvolution(Convolution):
    """A 7 × 7 convolution at stride 2 that multiplies only the LiDAR image's non-zero pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 64, 7, 2)

    def forward(self, input: Tensor) -> Tensor:
        if not _is_cpu_inference(input) or self.bias is None:
            return super().forward(to_channels_last(input))
        batch, v, u = input[:, -1].nonzero().T  # the depth; where it is zero, all channels are
        height, width = (side // 2 + 4 for side in input.shape[2:])  # two cells of padding
        sums = self.bias.repeat(len(input) * height * width, 1)
        for row, column in product(range(2), repeat=2):
            has_parity = (v % 2 != row) & (u % 2 != column)
            values = input[batch[has_parity], :, v[has_parity], u[has_parity]]
            cells = (
                (batch[has_parity] * height + v[has_parity] // 2 + 2) * width
                + u[has_parity] // 2
                + 2
            )
            for i, j in product(range(row, 7, 2), range(column, 7, 2)):
                shift = (4 - i - row) // 2 * width + (4 - j - column) // 2
                sums.index_add_(0, cells + shift, (values @ self.weight[:, :, i, j].T).float())
        inner = sums.view(len(input), height, width, -1)[:, 2:-2, 2:-2]
        return to_channels_last(inner.permute(0, 3, 1, 2))
