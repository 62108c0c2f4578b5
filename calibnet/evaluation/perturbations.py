"""Seeded wrong starts, drawn as CMRNext draws them."""

import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses

_PUBLISHED_SEEDS = (142, 143)
"""CMRNext's published runs drew the even frames with one of these, and the odd with the other."""
_MAX_DOWN_M = 1.0
"""A camera is never moved further down than this, which would put it under the road."""


def sample_starts(
    camera_from_lidar: Tensor,
    count: int,
    translation_m: float,
    rotation_deg: float,
    stream: tuple[int, ...] = (),
) -> Tensor:
    """Return (count, 4, 4). A `stream` of zeros gives those of CMRNext's published runs."""
    draws = np.empty((count, 7))
    for parity, seed in enumerate(_PUBLISHED_SEEDS):
        generator = np.random.RandomState([seed, *stream] if any(stream) else seed)
        draws[parity::2] = generator.random_sample(draws[parity::2].shape)
    # The first number of each row decides on mirroring, which only training does.
    _, about_y, about_x, about_z, z, x, y = torch.from_numpy(draws).T
    angles = rotation_deg * (2 * torch.stack([about_x, about_y, about_z], 1) - 1)
    spans = translation_m + angles.new_tensor(
        [translation_m, min(translation_m, _MAX_DOWN_M), translation_m]
    )
    return poses.displaced(
        camera_from_lidar, angles, spans * torch.stack([x, y, z], 1) - translation_m
    )
