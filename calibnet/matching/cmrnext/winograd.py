"""Convolution by Winograd's minimal filtering along one axis, for inference on a CPU.

Eight products give six outputs of a 3-tap kernel in place of 18, or four of a 5-tap one in place
of 20.
"""

from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""The evaluation points, besides infinity. Small magnitudes limit the rounding error."""
_TILE = len(_POINTS) + 1
_BAND_VALUES = 4_000_000
"""Rows are processed in bands of this many elements, which fit in the CPU cache."""


def convolve_maps(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with `padding="same"`, for odd kernels of up to five taps. It has no gradient."""
    if weight.shape[2] < weight.shape[3]:
        return convolve_maps(maps.mT, weight.mT, bias).mT
    (batch, channels, height, width), taps = maps.shape, weight.shape[2]
    input_transform, kernel_transform, output_transform = _build_transforms(taps)
    step = len(output_transform)
    tile_count, tiles_per_band = (
        -(-height // step),
        max(_BAND_VALUES // (_TILE * width * channels), 1),
    )
    kernels = torch.tensordot(kernel_transform, weight.permute(2, 0, 3, 1), 1)[:, :, None].movedim(
        4, 2
    )
    images = maps.permute(0, 2, 3, 1).contiguous().flatten(2)
    output = maps.new_empty(batch, tile_count, step, width * len(weight))
    for image, start in product(range(batch), range(0, tile_count, tiles_per_band)):
        band = output[image, start : start + tiles_per_band]
        transformed = maps.new_empty(_TILE, len(band), width * channels)
        for tile in range(len(band)):
            top = (start + tile) * step - taps // 2
            first, last = max(top, 0), min(top + _TILE, height)
            part = input_transform[:, first - top : last - top]
            torch.mm(part, images[image, first:last], out=transformed[:, tile])
        lines = transformed.view(_TILE, 1, len(band), width, channels).movedim(4, 2)
        # Every output takes the product at the point 1 exactly once, so the bias is added there.
        products = [
            F.conv2d(line, kernel, bias if point == 1 else None, padding="same")[0].movedim(0, 2)
            for line, kernel, point in zip(lines, kernels, (*_POINTS, None), strict=True)
        ]
        torch.bmm(
            output_transform.expand(len(band), -1, -1),
            torch.stack(products, 1).flatten(2),
            out=band,
        )
    return output.view(batch, tile_count * step, width, -1)[:, :height].movedim(3, 1)


@cache
def _build_transforms(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Filtering is the transpose of multiplying polynomials by evaluation and interpolation."""

    def build_evaluation_matrix(term_count: int) -> Tensor:
        points = torch.tensor(_POINTS, dtype=torch.float64)
        return torch.cat([torch.linalg.vander(points, N=term_count), torch.eye(term_count)[-1:]])

    matrices = (
        build_evaluation_matrix(_TILE).inverse().T,
        build_evaluation_matrix(taps),
        build_evaluation_matrix(_TILE - taps + 1).T,
    )
    input_transform, kernel_transform, output_transform = (
        matrix.float().contiguous() for matrix in matrices
    )
    return input_transform, kernel_transform, output_transform
