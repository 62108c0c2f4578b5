"""Procedural, tiling patterns, and their filtered look-up."""

from enum import IntEnum

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
_SIZE = 256
_LEVELS = 7


class Pattern(IntEnum):
    GRAIN = 0
    CLOUDS = 1
    BLOTCHES = 2
    WINDOWS = 3
    BRICKS = 4
    STRIPES = 5
    PANELS = 6


class Textures:
    """One random instance of each pattern, with values from 0 to 1, at several blurs."""

    def __init__(self, rng: np.random.Generator, alternative: bool = False) -> None:
        """`alternative` replaces every pattern except the grain by spots, checks or waves."""
        frequency = np.hypot(np.fft.fftfreq(_SIZE)[:, None], np.fft.rfftfreq(_SIZE))
        tiles = []
        for pattern in Pattern:
            is_replaced = alternative and pattern != Pattern.GRAIN
            tile = (
                _draw_alternative(pattern, rng)
                if is_replaced
                else _draw_pattern(pattern, frequency, rng)
            )
            spectrum = np.fft.rfft2(tile)
            for level in range(_LEVELS):
                blur = np.exp(-2 * (np.pi * 0.4 * 2**level * frequency) ** 2)
                tiles.append(np.pad(np.fft.irfft2(spectrum * blur), (0, 1), mode="wrap"))
        self._atlas = np.vstack(tiles).astype(np.float32)

    def sample(
        self, pattern: NDArray[np.int64] | int, u: Floats, v: Floats, blur: Floats
    ) -> Floats:
        """Values at 2D arrays of positions, averaged over `blur`; all three are in tiles."""
        level = select_mip_level(blur * _SIZE, _LEVELS)
        row = (v - np.floor(v)) * _SIZE + (pattern * _LEVELS + level) * (_SIZE + 1)
        column = (u - np.floor(u)) * _SIZE
        values = cv2.remap(self._atlas, column, row.astype(np.float32), cv2.INTER_LINEAR)
        return np.asarray(values, np.float32)


def select_mip_level(footprint_px: Floats, level_count: int) -> Floats:
    """Return the level whose blur, which doubles with each level, is nearest to the footprint."""
    return np.log2(np.maximum(footprint_px, 1)).round().clip(max=level_count - 1)


def _draw_alternative(pattern: Pattern, rng: np.random.Generator) -> Floats:
    y, x = 2 * np.pi * np.mgrid[:_SIZE, :_SIZE] / _SIZE
    a, b = rng.integers(3, 9, 2)
    one, other = np.sin(a * x + b * y), np.sin(b * x - a * y)
    values = (one + other > 1, one * other > 0, np.sin(a * x + 2 * np.sin(b * y)) > 0)[pattern % 3]
    return np.asarray(values, np.float32)


def _draw_pattern(
    pattern: Pattern, frequency: NDArray[np.floating], rng: np.random.Generator
) -> Floats:
    def sample_noise(slope: float) -> NDArray[np.floating]:
        white = np.fft.rfft2(rng.normal(size=(_SIZE, _SIZE)))
        field = np.fft.irfft2(white / (frequency + 0.01) ** slope)
        return np.asarray((field - field.mean()) / field.std())

    y, x = np.mgrid[:_SIZE, :_SIZE] / _SIZE
    match pattern:
        case Pattern.GRAIN:
            values = 0.5 + 0.2 * sample_noise(1.0)
        case Pattern.CLOUDS:
            values = 0.5 + 0.25 * sample_noise(1.8)
        case Pattern.BLOTCHES:
            values = 4 * (sample_noise(2.5) - 0.6)
        case Pattern.WINDOWS:
            glass = (4 * x % 1 < rng.uniform(0.3, 0.7)) & (4 * y % 1 < rng.uniform(0.3, 0.6))
            values = glass * np.kron(rng.choice([0, 0.6, 1, 1], (4, 4)), np.ones((64, 64)))
        case Pattern.BRICKS:
            values = 1.0 * ((16 * y % 1 < 0.15) | ((8 * x + 16 * y // 1 / 2) % 1 < 0.08))
        case Pattern.STRIPES:
            values = rng.random(33)[np.searchsorted(np.sort(rng.random(32)), x)]
        case Pattern.PANELS:
            values = np.zeros_like(x)
            for left, top, width, height, shade in rng.random((24, 5)):
                values[((x - left) % 1 < width / 4) & ((y - top) % 1 < height / 4)] = shade
    return np.asarray(values.clip(0, 1), np.float32)
