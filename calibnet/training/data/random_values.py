"""Random values that are drawn on the host, where they follow a seed, and used on a device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Return the values on the device, floats as float32, without waiting for queued kernels."""
    tensor = torch.as_tensor(np.asarray(values))
    return (tensor.float() if tensor.is_floating_point() else tensor).to(device, non_blocking=True)


def make_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """Return a generator, seeded from `rng`, for arrays that are too large to upload."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**62)))
