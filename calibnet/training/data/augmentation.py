"""Augmentation of a batch of crops, on the device that holds it."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from kornia.augmentation import ColorJitter
from numpy.typing import NDArray
from torch import Tensor

from calibnet.matching.compact.inputs import blur
from calibnet.training.data.random_values import make_generator, upload
from calibnet.training.data.samples import Crops

_COLOR_JITTER = 0.35


def flip_crops(crops: Crops, axis: int, probability: float, rng: np.random.Generator) -> Crops:
    """Mirror a random subset of the crops: along u for `axis` 0, along v for 1."""
    is_flipped = upload(rng.random(len(crops)) < probability, crops.image.device)
    dimension = 3 - axis
    last_pixel = crops.image.shape[dimension] - 1
    image, lidar = (
        torch.where(is_flipped[:, None, None, None], maps.flip(dimension), maps)
        for maps in (crops.image, crops.lidar)
    )
    sources, targets, uncrop = crops.sources.clone(), crops.targets.clone(), crops.uncrop.clone()
    for pixels in (sources[..., axis], targets[..., axis]):
        pixels.copy_(torch.where(is_flipped[:, None], last_pixel - pixels, pixels))
    uncrop[:, axis, 2] += is_flipped * last_pixel * uncrop[:, axis, axis]
    uncrop[:, axis, axis] *= 1 - 2 * is_flipped
    return replace(crops, image=image, lidar=lidar, sources=sources, targets=targets, uncrop=uncrop)


def jitter_colors(images: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Scale brightness, contrast and saturation of (B, 3, H, W) images by 1 ± `strength`."""
    # kornia draws its factors from torch's global CPU generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        # An order without the hue step saves the conversion to HSV and back.
        order = rng.permutation(3).tolist()
        return ColorJitter(strength, strength, strength, order=order)(images)


def augment_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Vary the colour, focus, shading, gamma, exposure and noise of RGB images in [0, 1]."""
    count, device = len(images), images.device

    def broadcast(values: NDArray[np.generic]) -> Tensor:
        return upload(values, device).view(count, -1, 1, 1)

    def sample_mask(probability: float) -> NDArray[np.bool_]:
        return rng.random(count) < probability

    white_balance = broadcast(rng.lognormal(0, 0.1, (count, 3)))
    images = jitter_colors((images * white_balance).clamp_max(1), _COLOR_JITTER, rng)
    images = torch.where(broadcast(sample_mask(0.2)), images.mean(1, keepdim=True), images)
    # A negative weight sharpens.
    blur_weight = broadcast(rng.uniform(-1.5, 1, count) * sample_mask(0.6))
    images = images.lerp(blur(blur(images)), blur_weight)
    shading = upload(rng.lognormal(0, 0.15, (count, 1, 3, 4)), device)
    images = images * F.interpolate(shading, images.shape[2:], mode="bilinear")
    images = images.clamp_min(0) ** broadcast(rng.lognormal(0, 0.3, count))
    images = images * broadcast(1 - rng.uniform(0.4, 0.85, count) * sample_mask(0.1))
    noise = torch.empty_like(images[:, :1]).normal_(generator=make_generator(rng, device))
    return (images + broadcast(0.004 * rng.lognormal(0, 0.7, count)) * noise).clamp(0, 1)
