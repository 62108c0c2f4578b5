"""The simulated camera's sensor: from radiance to pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray

from calibnet.simulation.effects import Effects
from calibnet.simulation.textures import Floats

_NIGHT_EXPOSURE = 0.4


def expose_image(
    radiance: Floats,
    lens_mask: NDArray[np.bool_],
    effects: Effects,
    thermal: bool,
    rng: np.random.Generator,
) -> NDArray[np.uint8]:
    """Return (H, W, 3) RGB with automatic exposure, blur and noise; black outside `lens_mask`."""
    exposure = rng.uniform(0.12, 0.35) / float(radiance[::8, ::8].mean())
    if effects.night:
        exposure *= _NIGHT_EXPOSURE
    blurred = cv2.GaussianBlur(radiance * np.float32(exposure), (5, 5), rng.uniform(0.55, 0.9))
    if effects.motion_blur_px:
        sigma_x, sigma_y = 0.01 + rng.exponential(effects.motion_blur_px, 2)
        blurred = cv2.GaussianBlur(blurred, (0, 0), sigma_x, sigmaY=sigma_y)
    noise = effects.noise_sigma * rng.standard_normal(blurred.shape, np.float32)
    pixels = 255 * np.sqrt(blurred) + noise
    if thermal:  # an uncooled sensor: low contrast, with pixel noise and column noise
        height, width = pixels.shape[:2]
        pixel_noise = rng.normal(0, 9, (height, width, 1))
        column_noise = rng.normal(0, 9, (1, width, 1))
        pixels = 0.6 * cv2.GaussianBlur(pixels, (7, 7), 1.0) + 40 + pixel_noise + column_noise
    image = (pixels * lens_mask).clip(0, 255).astype(np.uint8)
    return image if effects.jpeg_quality is None else _compress(image, effects.jpeg_quality)


def _compress(image: NDArray[np.uint8], quality: int) -> NDArray[np.uint8]:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), np.uint8)
