"""Triangles with materials, and the solids that scenes are built from. World z is up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calibnet.simulation.textures import Pattern

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Material:
    pattern: Pattern
    tile_m: float
    """The pattern's period."""
    albedos: Array
    """(2, 4): red, green, blue and LiDAR reflectivity where the pattern is 0 and 1."""
    grain: float
    """Strength of the fine noise that modulates it."""


class Shapes:
    """A growing list of triangles."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.triangles: list[Array] = []
        self.materials: list[Material] = []
        """One for each array in `triangles`."""

    def sample_material(
        self,
        patterns: Sequence[Pattern] = (Pattern.GRAIN, Pattern.CLOUDS),
        tile_m: tuple[float, float] = (1, 6),
        lightness: tuple[float, float] = (0.04, 0.8),
        contrast: float = 0.6,
        tint: ArrayLike | None = None,
    ) -> Material:
        rng = self.rng
        hue = (
            np.exp(rng.normal(0, rng.choice([0.08, 0.45]), 3)) if tint is None else np.asarray(tint)
        )
        grey = rng.uniform(*np.sqrt(lightness)) ** 2 * np.exp([0, rng.normal(-0.3, 1) * contrast])
        colours = grey[:, None] * hue * np.exp(rng.normal(0, 0.15 * contrast, (2, 3)))
        # Near-infrared reflectivity follows the visible one only loosely.
        reflectivity = grey**0.7 * np.exp(rng.normal(0, 0.4) + rng.normal(0, 0.35 * contrast, 2))
        albedos = np.column_stack([colours, reflectivity]).clip(0.005, 1)
        pattern = patterns[int(rng.integers(len(patterns)))]
        return Material(pattern, rng.uniform(*tile_m), albedos, rng.uniform(0.1, 0.9))

    def add_triangles(self, triangles: Array, material: Material) -> None:
        self.triangles.append(triangles)
        self.materials.append(material)

    def add_prism(
        self,
        base: ArrayLike,
        size: ArrayLike,
        material: Material,
        yaw: float = 0,
        sides: int = 4,
        taper: ArrayLike = 1,
        lean: float = 0,
    ) -> None:
        """Add a box, or with more `sides` a cylinder, on `base`; `taper` scales its top."""
        angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
        ring = np.column_stack([np.cos(angles), np.sin(angles)]) / np.cos(np.pi / sides) / 2
        low = np.column_stack([ring, np.zeros(sides)]) * size
        high = np.column_stack([ring * np.asarray(taper), np.ones(sides)]) * size
        high[:, 0] += lean * high[:, 2]
        low_next, high_next = np.roll(low, 1, 0), np.roll(high, 1, 0)
        faces = [(low, low_next, high), (high, low_next, high_next)]
        for rim, rim_next in ((low, low_next), (high, high_next)):
            faces.append((np.tile(rim.mean(0), (sides, 1)), rim, rim_next))
        local = np.concatenate([np.stack(face, 1) for face in faces])
        self.add_triangles(rotate_z(local, yaw) + np.asarray(base), material)

    def add_foliage(self, centre: ArrayLike, radii: ArrayLike, material: Material) -> None:
        """Add clusters of leaves that rays can pass between."""
        rng, count = self.rng, 1200
        clusters = rng.uniform(-0.6, 0.6, (8, 3))[rng.integers(8, size=count)]
        directions = rng.normal(size=(count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        centres = (clusters + directions * rng.uniform(0.25, 0.5, (count, 1))) * np.asarray(radii)
        centres += np.asarray(centre)
        leaf_m = rng.uniform(0.04, 0.09) * np.mean(np.asarray(radii))
        self.add_triangles(centres[:, None] + rng.normal(0, leaf_m, (count, 3, 3)), material)


def rotate_z(points: ArrayLike, yaw: float) -> Array:
    cos, sin = np.cos(yaw), np.sin(yaw)
    return np.asarray(points) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
