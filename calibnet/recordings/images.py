"""Image files."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


def read_image(path: Path) -> Tensor:
    """Return (3, H, W) uint8 RGB, in the sensor's own orientation, which the intrinsics are for."""
    try:
        return convert_to_tensor(decode_image_bytes(np.fromfile(path, np.uint8)))
    except (OSError, ValueError, cv2.error) as error:
        raise DamagedFrameError(
            f"{path} is not a readable JPEG or PNG image; replace or remove it"
        ) from error


def decode_image_bytes(data: NDArray[np.uint8]) -> NDArray[Any]:
    """Return (H, W, 3) RGB at the file's own bit depth."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    if (pixels := cv2.imdecode(data, flags)) is None:
        raise ValueError("it does not decode")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def convert_to_tensor(pixels: NDArray[Any]) -> Tensor:
    """Return (3, H, W) uint8 from (H, W, 3). Deeper images are stretched to their own range."""
    if pixels.dtype != np.uint8:
        low, high = np.nanquantile(pixels[::4, ::4], [0.001, 0.999])
        stretched = (pixels.astype(np.float32) - low) * (255 / max(high - low, 1e-9))
        pixels = np.nan_to_num(stretched).clip(0, 255).round().astype(np.uint8)
    writable_pixels = np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return torch.from_numpy(writable_pixels).permute(2, 0, 1)


def write_image(path: Path, image: Tensor) -> None:
    bgr = image.flip(0).permute(1, 2, 0).contiguous().numpy()
    path.write_bytes(cv2.imencode(path.suffix, bgr)[1].tobytes())
