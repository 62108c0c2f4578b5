"""Textures cut from photographs."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from calibnet.simulation.effects import Photo
from calibnet.simulation.textures import Floats, select_mip_level

_TILE_PX, _TILE_COUNT, _MIP_COUNT = 192, 16, 6


class PhotoTextures:
    """Assigns a crop of a photo to a random subset of a scene's materials."""

    def __init__(
        self, photos: Sequence[Photo], material_count: int, rng: np.random.Generator
    ) -> None:
        photo_indices = rng.integers(len(photos), size=_TILE_COUNT).tolist()
        tiles = [_cut_tile(photos[index], rng) for index in photo_indices]
        self._atlas = np.vstack([level for tile in tiles for level in _build_mip_levels(tile)])
        is_textured = rng.random(material_count) < rng.uniform(0.1, 0.8)
        self._strength = (is_textured * rng.uniform(0.3, 1, material_count)).astype(np.float32)
        self._tile_index = rng.integers(_TILE_COUNT, size=material_count).astype(np.float32)
        self._tile_m = np.exp(rng.uniform(0, 2.5, material_count)).astype(np.float32)
        # Near-infrared reflectivity follows the visible texture weakly, or not at all.
        self._reflectivity_exponent = rng.uniform(-0.15, 0.8, material_count).astype(np.float32)

    def sample_gains(
        self, material: NDArray[np.int64], u_m: Floats, v_m: Floats, footprint_m: Floats
    ) -> Floats:
        """Return (H, W, 4) factors for red, green, blue and reflectivity, from (H, W) arrays."""
        tile_m = self._tile_m.take(material)
        level = select_mip_level(footprint_m / tile_m * _TILE_PX, _MIP_COUNT)
        column, row = _mirror(u_m / tile_m), _mirror(v_m / tile_m)
        row += (self._tile_index.take(material) * _MIP_COUNT + level) * _TILE_PX
        texture = cv2.remap(self._atlas, column, row, cv2.INTER_LINEAR)
        gains = 1 + self._strength.take(material)[..., None] * (texture - 1)
        reflectivity_gain = gains[..., 1] ** self._reflectivity_exponent.take(material)
        return np.dstack([gains, reflectivity_gain])


def _mirror(position_tiles: Floats) -> Floats:
    """Return the pixel coordinate in a tile that repeats with alternating direction."""
    half = position_tiles / 2
    return np.abs(2 * (half - np.floor(half)) - 1) * np.float32(_TILE_PX - 1)


def _cut_tile(photo: Photo, rng: np.random.Generator) -> Floats:
    """Return a random square crop in linear intensity, with a mean of 1."""
    side = max(int(rng.uniform(0.15, 0.7) * min(photo.shape[:2])), 1)
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    crop = cv2.resize(photo[top : top + side, left : left + side], (_TILE_PX, _TILE_PX))
    linear = (crop.astype(np.float32) / 255 + 0.04) ** 2
    return np.ascontiguousarray(np.rot90(linear / linear.mean(), int(rng.integers(4))))


def _build_mip_levels(tile: Floats) -> list[Floats]:
    levels = [tile]
    for level in range(1, _MIP_COUNT):
        size = (_TILE_PX >> level,) * 2
        reduced = cv2.resize(tile, size, interpolation=cv2.INTER_AREA)
        levels.append(np.asarray(cv2.resize(reduced, (_TILE_PX, _TILE_PX)), np.float32))
    return levels
