"""Rigid objects that move on the ground, and their intersections with timed rays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calibnet.simulation.ray_casting import Mesh, Rays
from calibnet.simulation.shapes import Array, Shapes
from calibnet.simulation.textures import Floats

_MAX_DISTANCE_M = 90.0
"""Objects that are further from the sensor are not rendered."""
_MAX_TRAVEL_M = 10.0
"""An object that moves further within one image or scan is re-entering the road."""


@dataclass(frozen=True)
class ObjectHits:
    """The rays that hit one object."""

    ray_indices: NDArray[np.intp]
    triangles: NDArray[np.int32]
    ranges_m: Floats
    planar_poses: Array
    """(N, 3) the object's x, y and heading at each ray's time."""


@dataclass(frozen=True)
class MovingObject:
    shapes: Shapes
    """In the object's own frame, around the origin."""
    locate: Callable[[Array], Array]
    """From times in seconds to (..., 3): x, y and heading."""

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.concatenate(self.shapes.triangles))

    @cached_property
    def _radius_m(self) -> float:
        return float(np.linalg.norm(np.concatenate(self.shapes.triangles), axis=-1).max())

    def intersect(self, rays: Rays) -> ObjectHits | None:
        """Return None if no ray can hit. The motion is linear within `rays.interval_s`."""
        origins, directions = rays.origins.reshape(-1, 3), rays.directions.reshape(-1, 3)
        start, end = self.locate(rays.interval_s)
        sensor_position, sensor_radius_m = rays.origin_bounds
        offset = (start + end) * (0.5, 0.5, 0) - sensor_position
        distance_m, travel_m = math.hypot(*offset), math.dist(start[:2], end[:2])
        if distance_m > _MAX_DISTANCE_M or travel_m > _MAX_TRAVEL_M:
            return None
        # Only rays through the bounding sphere, enlarged by both motions, are cast.
        radius_m = self._radius_m + travel_m / 2 + sensor_radius_m
        min_projection_m = (
            math.sqrt(distance_m**2 - radius_m**2) if distance_m > radius_m else -math.inf
        )
        indices = np.flatnonzero(directions @ offset.astype(np.float32) > min_projection_m)
        if not len(indices):
            return None
        planar_poses = start + rays.time_fractions[indices, None] * (end - start)
        triangles, ranges_m = self._mesh.intersect(
            rotate_vectors(origins[indices] - planar_poses * (1, 1, 0), -planar_poses[:, 2]),
            rotate_vectors(directions[indices], -planar_poses[:, 2]),
        )
        is_hit = triangles >= 0
        return ObjectHits(
            indices[is_hit], triangles[is_hit], ranges_m[is_hit], planar_poses[is_hit]
        )


def rotate_vectors(vectors: NDArray[np.floating], yaws_rad: Array) -> Floats:
    """Rotate (..., 3) vectors about z, each by its own angle."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    cos, sin = np.cos(yaws_rad.astype(np.float32)), np.sin(yaws_rad.astype(np.float32))
    return np.stack([cos * x - sin * y, sin * x + cos * y, z], -1, dtype=np.float32)
