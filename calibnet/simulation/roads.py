"""A road's centreline, the street along a curved one, and traffic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from calibnet.simulation import layouts
from calibnet.simulation.moving_objects import MovingObject
from calibnet.simulation.shapes import Array, Shapes, rotate_z
from calibnet.simulation.textures import Pattern

_LANE_WIDTH_M = 2.8
_PAVEMENT_TILE_M = 4.0


@dataclass(frozen=True)
class Road:
    locate_centre: Callable[[Array], Array]
    """From distances along the centreline to (..., 3): x, y and heading."""
    start_m: float
    end_m: float

    def locate(self, distances_m: Array, left_m: float = 0.0) -> Array:
        """Return (..., 3) x, y and heading, at `left_m` to the left of the centreline."""
        x, y, heading = np.moveaxis(self.locate_centre(distances_m), -1, 0)
        return np.stack([x - left_m * np.sin(heading), y + left_m * np.cos(heading), heading], -1)

    def sample_distances(
        self, rng: np.random.Generator, min_gap_m: float, max_gap_m: float
    ) -> Array:
        gaps_m = rng.uniform(min_gap_m, max_gap_m, int((self.end_m - self.start_m) / min_gap_m))
        distances_m = self.start_m + np.cumsum(gaps_m)
        return distances_m[distances_m < self.end_m]


def build_curved_street(shapes: Shapes, road: Road) -> None:
    """Build the objects of `layouts.build_street` along `road`."""
    rng = shapes.rng
    half_width_m = rng.uniform(6, 8)
    centreline = road.locate(np.arange(road.start_m, road.end_m))[:, :2]
    centreline_tree = KDTree(centreline)

    @contextmanager
    def move_to(distance_m: float, clearance_m: float) -> Iterator[None]:
        """Move the shapes added at x = 0 along the road; drop them if they obstruct it."""
        start = len(shapes.triangles)
        yield
        x, y, heading = road.locate(np.array(distance_m))
        moved = [
            rotate_z(shape, heading) + np.array([x, y, 0]) for shape in shapes.triangles[start:]
        ]
        shapes.triangles[start:] = moved
        if centreline_tree.query(moved[0][..., :2])[0].min() < clearance_m:
            del shapes.triangles[start:], shapes.materials[start:]

    asphalt = shapes.sample_material(layouts.FLOORS[:3], (5, 20), (0.06, 0.25), 0.35, (1, 1, 1))
    shapes.add_prism((*centreline.mean(0), -1), (*np.ptp(centreline, 0) + 400, 1), asphalt)
    paint = shapes.sample_material(lightness=(0.5, 0.9), contrast=0.2, tint=(1, 1, 0.9))
    for side in (-1, 1):
        dash_size = (rng.uniform(1.5, 4), rng.uniform(0.1, 0.25), 0.004)
        for distance_m in road.sample_distances(rng, 6, 9):
            with move_to(distance_m, 0):
                shapes.add_prism((0, side * _LANE_WIDTH_M / 2, 0), dash_size, paint)
        pavement = shapes.sample_material(layouts.FLOORS, (2, 8), (0.1, 0.4), 0.4)
        tile_size = (1.5 * _PAVEMENT_TILE_M, 6, rng.uniform(0.05, 0.18))
        for distance_m in np.arange(road.start_m, road.end_m, _PAVEMENT_TILE_M):
            with move_to(distance_m, 0):
                shapes.add_prism((0, side * (half_width_m + 3), 0), tile_size, pavement)
        for distance_m in road.sample_distances(rng, 9, 26):
            with move_to(distance_m, half_width_m + 1):
                layouts.add_house(shapes, 0, side, half_width_m + rng.uniform(3, 14))
        for distance_m in road.sample_distances(rng, 5, rng.uniform(8, 30)):
            with move_to(distance_m, _LANE_WIDTH_M):
                left_m = side * (half_width_m - rng.uniform(0.6, 1.2))
                layouts.add_car(shapes, np.array([0, left_m, 0]))
        for distance_m in road.sample_distances(rng, 1, rng.uniform(4, 9)):
            with move_to(distance_m, _LANE_WIDTH_M):
                left_m = side * (half_width_m + rng.uniform(0.4, 6))
                layouts.add_street_furniture(shapes, np.array([0, left_m, 0]))


def sample_traffic(road: Road, gap_m: float, rng: np.random.Generator) -> list[MovingObject]:
    """Return cars in the two adjacent lanes and pedestrians beside them, `gap_m` apart in each."""
    objects = []
    for side in (-1, 1):
        car_speed_m_s = -side * rng.uniform(4, 13)
        for distance_m in road.sample_distances(rng, 6 + gap_m / 4, 6 + 1.5 * gap_m):
            layouts.add_car(shapes := Shapes(rng), np.zeros(3))
            lane = distance_m, car_speed_m_s, side * _LANE_WIDTH_M
            objects.append(MovingObject(shapes, partial(_follow_road, road, *lane)))
        for distance_m in road.sample_distances(rng, gap_m / 4, 1.75 * gap_m):
            _add_pedestrian(shapes := Shapes(rng))
            speed_m_s = rng.choice([-1, 1]) * rng.uniform(0.8, 2)
            lane = distance_m, speed_m_s, side * rng.uniform(4, 9)
            objects.append(MovingObject(shapes, partial(_follow_road, road, *lane)))
    return objects


def _follow_road(
    road: Road, start_m: float, speed_m_s: float, left_m: float, times_s: Array
) -> Array:
    """An object that leaves the road at one end enters it again at the other."""
    travelled_m = (start_m - road.start_m + speed_m_s * times_s) % (road.end_m - road.start_m)
    return road.locate(road.start_m + travelled_m, left_m)


def _add_pedestrian(shapes: Shapes) -> None:
    height_m = shapes.rng.uniform(1.5, 1.9)
    trousers, coat, skin = (shapes.sample_material(list(Pattern), (1, 3)) for _ in range(3))
    for side in (-1, 1):
        shapes.add_prism((0.1 * side, 0.1 * side, 0), (0.16, 0.16, height_m / 2), trousers, sides=6)
    shapes.add_prism((0, 0, height_m / 2), (0.3, 0.5, 0.36 * height_m), coat, sides=8)
    shapes.add_prism((0, 0, 0.86 * height_m), (0.2, 0.17, 0.14 * height_m), skin, sides=8)
