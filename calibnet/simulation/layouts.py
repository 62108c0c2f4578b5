"""Random scene layouts, each with stations: positions and headings from which a rig records."""

import numpy as np
from scipy.spatial.transform import Rotation

from calibnet.simulation.shapes import Array, Shapes, rotate_z
from calibnet.simulation.textures import Pattern

_WALLS = (Pattern.WINDOWS, Pattern.WINDOWS, Pattern.PANELS, Pattern.CLOUDS, Pattern.BRICKS)
FLOORS = (Pattern.GRAIN, Pattern.CLOUDS, Pattern.BLOTCHES, Pattern.BRICKS, Pattern.PANELS)
STREET_END_M = 110


def build_street(shapes: Shapes, station_count: int) -> Array:
    """Build a street along x. Returns (station_count, 4): the LiDAR's x, y, z and heading."""
    rng = shapes.rng
    half_width = rng.uniform(4.5, 8)
    asphalt = shapes.sample_material(FLOORS[:3], (5, 20), (0.06, 0.25), 0.35, tint=(1, 1, 1))
    shapes.add_prism((0, 0, -1), (600, 600, 1), asphalt)
    _add_road_markings(shapes, half_width)
    for side in (-1, 1):
        pavement = shapes.sample_material(FLOORS, (2, 8), (0.1, 0.4), 0.4)
        size = (2 * STREET_END_M, 30, rng.uniform(0.05, 0.18))
        shapes.add_prism((0, side * (half_width + 15), 0), size, pavement)
        for x in _sample_positions(rng, 8, 22):
            if rng.random() < 0.75:
                add_house(shapes, x, side, half_width + rng.uniform(3, 14))
        for x in _sample_positions(rng, 5, rng.uniform(8, 30)):
            add_car(shapes, np.array([x, side * (half_width - rng.uniform(0.6, 1.2)), 0]))
        for x in _sample_positions(rng, 1, rng.uniform(4, 9)):
            add_street_furniture(
                shapes, np.array([x, side * (half_width + rng.uniform(0.4, 6)), 0])
            )
        add_house(shapes, side * STREET_END_M, 1, -5)
    x = np.linspace(-60, 60, station_count) + rng.uniform(-3, 3, station_count)
    y = rng.uniform(-1, 1, station_count) * (half_width - 4.2)
    heading = rng.normal(0, 0.25, station_count) + np.pi * rng.integers(2, size=station_count)
    return np.column_stack([x, y, np.full(station_count, rng.uniform(1.3, 2.4)), heading])


def build_room(shapes: Shapes, station_count: int) -> Array:
    """Build a furnished hall. Returns stations, like `build_street`."""
    rng = shapes.rng
    half, height = rng.uniform(4, 11, 2), rng.uniform(2.8, 5)
    for z in (-0.2, height):
        shapes.add_prism(
            (0, 0, z), (*2 * half, 0.2), shapes.sample_material(FLOORS, (2, 8), (0.15, 0.7))
        )
    for quarter in range(4):
        yaw, distance, span = quarter * np.pi / 2, half[quarter % 2], half[1 - quarter % 2]
        wall = shapes.sample_material(_WALLS[1:], (3, 9), (0.25, 0.8))
        shapes.add_prism(rotate_z((distance, 0, 0), yaw), (0.2, 2 * span, height), wall, yaw)
        for _ in range(int(span)):  # doors, pictures and cupboards
            base = (
                distance - 0.1,
                rng.uniform(-span, span),
                rng.choice([0, rng.uniform(0.6, 1.5)]),
            )
            size = (rng.choice([0.05, 0.8]), *rng.uniform(0.5, 2, 2))
            shapes.add_prism(
                rotate_z(base, yaw), size, shapes.sample_material(list(Pattern), (1, 4)), yaw
            )
    stations = rng.uniform(-0.55, 0.55, (station_count, 2)) * half
    for position in rng.uniform(-1, 1, (int(1.3 * half.prod()), 2)) * half:
        if np.linalg.norm(stations - position, axis=1).min() > 2:
            _add_furniture(shapes, np.append(position, 0), height)
    heights = np.full(station_count, rng.uniform(0.8, 1.7))
    return np.column_stack([stations, heights, rng.uniform(-np.pi, np.pi, station_count)])


def build_ground(shapes: Shapes, station_count: int) -> Array:
    """Build a bare plane, which constrains nothing. Returns stations, like `build_street`."""
    rng = shapes.rng
    shapes.add_prism(
        (0, 0, -1), (600, 600, 1), shapes.sample_material(FLOORS[:3], (5, 20), (0.06, 0.25))
    )
    stations, headings = (
        rng.uniform(-50, 50, (station_count, 2)),
        rng.uniform(-np.pi, np.pi, station_count),
    )
    return np.column_stack([stations, np.full(station_count, 1.7), headings])


def build_terrain(shapes: Shapes, station_count: int) -> Array:
    """Build uneven ground with plants and objects. Returns stations, like `build_street`."""
    rng = shapes.rng
    wave_vectors, phases = rng.normal(0, 0.18, (8, 2)), rng.uniform(0, 2 * np.pi, 8)
    amplitude_m = rng.uniform(0.02, 0.35)

    def compute_height(xy: Array) -> Array:
        return amplitude_m * np.sin(xy @ wave_vectors.T + phases).sum(-1)

    axis = np.linspace(-90, 90, 91)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    vertices = np.dstack([grid, compute_height(grid)])
    lower = np.stack([vertices[:-1, :-1], vertices[1:, :-1], vertices[:-1, 1:]], 2)
    upper = np.stack([vertices[1:, :-1], vertices[1:, 1:], vertices[:-1, 1:]], 2)
    soil = shapes.sample_material(FLOORS[:3], (3, 15), (0.05, 0.4))
    shapes.add_triangles(np.concatenate([lower, upper]).reshape(-1, 3, 3), soil)

    stations = rng.uniform(-20, 20, (station_count, 2))
    for xy in rng.uniform(-50, 50, (int(rng.uniform(80, 260)), 2)):
        if np.linalg.norm(stations - xy, axis=1).min() > 4:
            add_object = add_street_furniture if rng.random() < 0.9 else add_car
            add_object(shapes, np.append(xy, compute_height(xy) - 0.05))
    heights = compute_height(stations) + rng.uniform(0.7, 2.2)
    return np.column_stack([stations, heights, rng.uniform(-np.pi, np.pi, station_count)])


def add_clutter(shapes: Shapes, stations: Array, count: int, spread_m: float) -> None:
    """Add up to `count` boxes, cylinders and wires for each station, at any orientation."""
    rng = shapes.rng
    for station in np.repeat(stations[:, :3], count, 0):
        centre = station + rng.normal(0, (spread_m, spread_m, 1))
        if np.linalg.norm(stations[:, :3] - centre, axis=1).min() < 0.4 * spread_m:
            continue
        is_wire = rng.random() < 0.3
        size = (0.06, 0.06, rng.uniform(2, 9)) if is_wire else np.exp(rng.normal(-0.8, 0.7, 3))
        material = shapes.sample_material(list(Pattern))
        sides, taper = int(rng.choice([3, 4, 4, 12])), rng.uniform(0.3, 1.2)
        shapes.add_prism((0, 0, 0), size, material, sides=sides, taper=taper)
        rotation = Rotation.random(rng=rng).as_matrix()
        shapes.triangles[-1] = shapes.triangles[-1] @ rotation.T + centre


def _sample_positions(rng: np.random.Generator, min_gap_m: float, max_gap_m: float) -> Array:
    x = np.cumsum(rng.uniform(min_gap_m, max_gap_m, 250)) - STREET_END_M
    return x[x < STREET_END_M]


def _add_road_markings(shapes: Shapes, half_width: float) -> None:
    rng = shapes.rng
    paint = shapes.sample_material(lightness=(0.5, 0.9), contrast=0.2, tint=(1, 1, 0.9))
    for y in (rng.uniform(-1, 1), half_width - 2.2, 2.2 - half_width):
        if rng.random() < 0.6:
            length, width = rng.uniform(1.5, 6), rng.uniform(0.1, 0.25)
            for x in _sample_positions(rng, 6, 9):
                shapes.add_prism((x, y, 0), (length, width, 0.004), paint)
    for x in _sample_positions(rng, 3, 20):  # arrows, drain covers and repairs
        material = paint if rng.random() < 0.4 else shapes.sample_material(lightness=(0.03, 0.3))
        base = (x, rng.uniform(-half_width, half_width), 0)
        size = (rng.uniform(0.5, 3), rng.uniform(0.3, 1.2), rng.uniform(0.005, 0.008))
        shapes.add_prism(base, size, material, rng.normal(0, 0.3), int(rng.choice([3, 4, 10])))


def add_house(shapes: Shapes, x: float, side: int, setback_m: float) -> None:
    rng = shapes.rng
    size = np.array([rng.uniform(6, 18), 10, rng.uniform(2.5, 14)])
    base, yaw = np.array([x, side * (setback_m + 5), 0]), rng.normal(0, 0.1)
    shapes.add_prism(base, size, shapes.sample_material(_WALLS, (6, 14), (0.15, 0.8), 1.1), yaw)
    if rng.random() < 0.6:
        roof = (size[0] + 0.8, 10.8, rng.uniform(1, 4))
        top = base + size * (0, 0, 1)
        shapes.add_prism(
            top, roof, shapes.sample_material(FLOORS), yaw, taper=(rng.uniform(0.4, 1), 0.02)
        )
    for _ in range(rng.integers(5)):  # porches, balconies and signs
        position = (rng.uniform(-0.5, 0.5) * size[0], -5 * side, rng.choice([0, size[2] / 2]))
        extent = rng.uniform((0.6, 0.1, 0.6), (3, 2, 2.5))
        shapes.add_prism(
            base + rotate_z(position, yaw), extent, shapes.sample_material(list(Pattern)), yaw
        )


def add_car(shapes: Shapes, position: Array) -> None:
    rng = shapes.rng
    yaw, length, width = rng.normal(0, 0.1), rng.uniform(3.6, 5), rng.uniform(1.6, 1.9)
    paint = shapes.sample_material((Pattern.CLOUDS, Pattern.PANELS), (2, 5), (0.02, 0.8), 0.5)
    dark = shapes.sample_material(lightness=(0.01, 0.06), tint=(1, 1, 1))
    body, cabin = rng.uniform(0.55, 0.8), rng.uniform(0.45, 1.1)
    up = np.array([0, 0, 1])
    shapes.add_prism(position + 0.25 * up, (length, width, body), paint, yaw, taper=0.94)
    size = (length * rng.uniform(0.55, 0.85), 0.92 * width, cabin)
    glass = dark if rng.random() < 0.7 else paint
    shapes.add_prism(position + (0.25 + body) * up, size, glass, yaw, taper=(0.65, 0.8))
    for corner in ((1, 1, 0), (1, -1, 0), (-1, 1, 0), (-1, -1, 0)):
        offset = rotate_z(np.multiply(corner, (0.31 * length, 0.45 * width, 0)), yaw)
        shapes.add_prism(position + offset, (0.45, 0.22, 0.5), dark, yaw, taper=(1.4, 1))


def add_street_furniture(shapes: Shapes, position: Array) -> None:
    rng, material = shapes.rng, shapes.sample_material()
    green = shapes.sample_material(lightness=(0.04, 0.25), tint=(rng.uniform(0.5, 1.2), 1, 0.4))
    up, kind = np.array([0, 0, 1]), rng.random()
    if kind < 0.3:  # a pole, perhaps with a sign
        height, thickness = rng.uniform(1, 6), rng.uniform(0.06, 0.25)
        shapes.add_prism(position, (thickness, thickness, height), material, sides=8)
        if rng.random() < 0.6:
            sign = shapes.sample_material((Pattern.PANELS,), (1, 3), (0.3, 0.9), 1)
            size = (0.3, *rng.uniform(0.4, 1, 2))
            shapes.add_prism(position + min(height, 2.5) * up, size, sign, rng.normal(0, 0.4))
    elif kind < 0.55:  # a tree
        height, thickness = rng.uniform(2, 5), rng.uniform(0.15, 0.6)
        bark = shapes.sample_material(lightness=(0.02, 0.2))
        size = (thickness, thickness, height + 1)
        shapes.add_prism(position, size, bark, rng.uniform(0, 6), 8, 0.7, rng.normal(0, 0.08))
        shapes.add_foliage(position + (height + 1) * up, rng.uniform(1.2, 3, 3), green)
    elif kind < 0.72:  # a bush or a hedge
        shapes.add_foliage(position + 0.6 * up, rng.uniform((0.6, 0.5, 0.6), (2.5, 1, 1.5)), green)
    elif kind < 0.8:  # a fence
        height, gap = rng.uniform(0.8, 1.8), rng.uniform(0.2, 0.9)
        for post in range(-4, 5):
            shapes.add_prism(
                position + np.array([post * gap, 0, 0]), (0.08, 0.08, height), material
            )
        shapes.add_prism(position + 0.8 * height * up, (8 * gap, 0.05, 0.1), material)
    else:  # a bin, a low wall or a passer-by
        size_m = rng.uniform((0.4, 0.3, 0.5), (2.5, 0.8, 1.9))
        clutter = shapes.sample_material(list(Pattern))
        sides = int(rng.choice([4, 4, 9]))
        shapes.add_prism(
            position, size_m, clutter, rng.normal(0, 0.4), sides, rng.uniform(0.6, 1.1)
        )


def _add_furniture(shapes: Shapes, position: Array, ceiling_m: float) -> None:
    rng, material = shapes.rng, shapes.sample_material(list(Pattern), (1, 4))
    up, yaw, kind = np.array([0, 0, 1]), rng.uniform(0, np.pi), rng.random()
    size = rng.uniform((0.4, 0.3, 0.4), (1.6, 0.9, 1.9))
    if kind < 0.35:  # a table or a rack
        for level in range(1, 2 if size[2] < 1.1 else 4):
            shapes.add_prism(position + size[2] / level * up, (*size[:2], 0.05), material, yaw)
        for corner in ((1, 1, 0), (1, -1, 0), (-1, 1, 0), (-1, -1, 0)):
            leg = position + rotate_z(0.45 * size * corner, yaw)
            shapes.add_prism(leg, (0.06, 0.06, size[2]), material, yaw)
    elif kind < 0.45:  # a column
        shapes.add_prism(position, (size[1] / 2, size[1] / 2, ceiling_m), material, yaw, 10)
    elif kind < 0.55:  # a lamp
        shapes.add_prism(position + (ceiling_m - 0.4) * up, (*size[:2], 0.4), material, yaw)
    elif kind < 0.65:  # a plant
        shapes.add_foliage(
            position + 0.8 * up, (0.5, 0.5, 0.9), shapes.sample_material(tint=(0.5, 1, 0.4))
        )
    else:
        shapes.add_prism(
            position, size, material, yaw, int(rng.choice([4, 4, 10])), rng.uniform(0.7, 1)
        )
