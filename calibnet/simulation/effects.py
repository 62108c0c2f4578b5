"""Optional effects that make a simulated scene and its images more varied."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Photo = NDArray[np.uint8]
"""An (H, W, 3) RGB image."""


@dataclass(frozen=True)
class Effects:
    """Every effect is off by default."""

    night: bool = False
    """Replace daylight by a few lamps near the camera."""
    clouds: bool = False
    """Give the sky a texture."""
    photos: Sequence[Photo] = field(default=(), repr=False)
    """Images whose crops texture some of the materials."""
    clutter_count: int = 0
    """Boxes, cylinders and wires, at any orientation, that are added near each frame's position."""
    absorbing_fraction: float = 0.0
    """Fraction of the materials that, like black paint, give almost no LiDAR return."""
    glass_fraction: float = 0.0
    """Fraction of the materials whose upright faces the camera sees and the beams pass through."""
    motion_blur_px: float = 0.0
    """Mean of the additional blur sigma, which is drawn for each image and axis."""
    noise_sigma: float = 1.5
    """Image noise, in grey levels."""
    jpeg_quality: int | None = None
    """From 1 to 100: compress each image at this quality."""
