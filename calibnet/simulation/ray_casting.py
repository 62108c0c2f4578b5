"""Casting rays at triangles, with Embree."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calibnet.errors import InputError
from calibnet.simulation.shapes import Array
from calibnet.simulation.textures import Floats


@dataclass(frozen=True)
class Rays:
    """An (H, W) grid of rays in the world frame. Each row, or each column, has its own time."""

    origins: Floats
    directions: Floats
    times_s: Array
    """(H, 1), (1, W) or (1, 1), on the clock of the moving objects."""

    @cached_property
    def interval_s(self) -> Array:
        return np.array([self.times_s.min(), self.times_s.max()])

    @cached_property
    def time_fractions(self) -> Array:
        """(H·W,) each ray's time, from 0 to 1 over `interval_s`."""
        fractions = (self.times_s - self.interval_s[0]) / (np.ptp(self.interval_s) or 1)
        return np.broadcast_to(fractions, self.origins.shape[:2]).ravel()

    @cached_property
    def origin_bounds(self) -> tuple[Floats, float]:
        """The centre and radius of a sphere that contains the origins."""
        origins = np.concatenate([self.origins[0], self.origins[:, 0]])
        low, high = origins.min(0), origins.max(0)
        return (low + high) / 2, float(np.linalg.norm(high - low)) / 2


class Mesh:
    def __init__(self, triangles: NDArray[np.floating]) -> None:
        try:
            from embreex.mesh_construction import TriangleMesh
            from embreex.rtcore_scene import EmbreeScene
        except ImportError as error:
            raise InputError(
                "the simulator needs embreex, which has no wheel for Linux on ARM; install "
                "calibnet[simulation], or run this command on another computer"
            ) from error
        self._embree = EmbreeScene()
        TriangleMesh(self._embree, triangles.astype(np.float32))

    def intersect(self, origins: Floats, directions: Floats) -> tuple[NDArray[np.int32], Floats]:
        """Return for (N, 3) rays the triangle index, which is -1 for a miss, and the range."""
        result = self._embree.run(origins, directions, output=1)
        return result["primID"], result["tfar"]

    def is_unobstructed(self, origins: Floats, directions: Floats) -> NDArray[np.bool_]:
        return np.asarray(self._embree.run(origins, directions, query="OCCLUDED") == -1)
