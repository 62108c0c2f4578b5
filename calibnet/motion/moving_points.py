"""Finding the points of moving objects, which are elsewhere by the time of the exposure."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.motion import Motion
from calibnet.geometry.precision import multiply_matrices
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.range_image import build_range_image, measure_beam_gap_rad
from calibnet.motion.registration import build_kd_tree
from calibnet.recordings.recording import Scan

_SAMPLE_SIZE = 60_000
_VOXEL_SIZE_M, _VOXEL_RANGE_M = 0.6, 20.0
"""Voxels double in size at this range, and at each doubling of it."""
_MIN_VACATED_COUNT, _MIN_VACATED_RATIO = 3, 0.6
"""Of a voxel's points. Foliage and edges also let a few rays pass."""
_MIN_VACATED_HEIGHT_M = 0.15
"""The ground between two distant beams also appears vacated, but it is flat."""
_MIN_RAISED_HEIGHT_M, _GROUND_CELL_M, _GROUND_RADIUS_CELLS = 0.5, 5.0, 40
"""A single beam across a vehicle is flat too, but it is above the ground."""
_OBJECT_RADIUS_M, _OBJECT_HEIGHT_TOLERANCE_M = 4.0, 0.25
"""A vehicle vacates only its ends, so points this near to a vacated one count as part of it."""


def find_moving_points(
    scan: Scan, neighbours: Mapping[float, Scan], motion: Motion, sweep: SweepModel
) -> Tensor:
    """Return a sample of the points, and their surroundings, that a neighbour's rays pass through.

    `scan` is deskewed, and `neighbours` are raw scans by their time from its stamp.
    """
    rotation = sweep.vehicle_from_lidar
    points = scan.points[:: len(scan.points) // _SAMPLE_SIZE + 1]
    beam_gap_rad = measure_beam_gap_rad(scan, rotation)
    is_vacated = torch.zeros(len(points), dtype=torch.bool)
    for time_s, neighbour in neighbours.items():
        deskewed = sweep.deskew_scan(neighbour, motion.advance(time_s))
        neighbour_points = poses.transform(poses.inverse(motion.compute_pose(time_s)), points)
        image = build_range_image(deskewed, rotation, beam_gap_rad)
        is_vacated |= image.classify_points(neighbour_points)[0]

    level_points = multiply_matrices(points, rotation.T.to(points))
    levels = (points.norm(dim=1) * 2 / _VOXEL_RANGE_M).log2().floor().clamp(0, 7)
    x, y, z = (level_points / (_VOXEL_SIZE_M * levels.exp2()[:, None])).floor().long().T
    keys = (levels.long() << 48) + (x << 32) + (y << 16) + z
    _, voxels, counts = keys.unique(return_inverse=True, return_counts=True)
    vacated_counts = voxels[is_vacated].bincount(minlength=len(counts))
    is_object = vacated_counts >= (_MIN_VACATED_RATIO * counts).clamp_min(_MIN_VACATED_COUNT)
    heights_m, vacated_voxels = level_points[is_vacated, 2], voxels[is_vacated]
    top_m, bottom_m = (
        heights_m.new_zeros(len(counts)).scatter_reduce(
            0, vacated_voxels, heights_m, name, include_self=False
        )
        for name in ("amax", "amin")
    )
    is_upright = (top_m - bottom_m > _MIN_VACATED_HEIGHT_M)[voxels]
    is_vacated &= is_object[voxels] & (is_upright | _find_raised_points(level_points))
    if not is_vacated.any():
        return points[:0]
    level_points[:, 2] *= _OBJECT_RADIUS_M / _OBJECT_HEIGHT_TOLERANCE_M
    tree = build_kd_tree(level_points[is_vacated])
    distances_m, _ = tree.query(level_points.numpy(), distance_upper_bound=_OBJECT_RADIUS_M)
    return points[torch.from_numpy(distances_m).isfinite()]


def _find_raised_points(level_points: Tensor) -> Tensor:
    """Return the mask of the points well above the lowest of their surroundings."""
    side = 2 * _GROUND_RADIUS_CELLS + 1
    cells = (level_points[:, :2] / _GROUND_CELL_M).round().long()
    x, y = (cells.clamp(-_GROUND_RADIUS_CELLS, _GROUND_RADIUS_CELLS) + _GROUND_RADIUS_CELLS).T
    depths_m = level_points.new_full((side * side,), -torch.inf)
    depths_m.scatter_reduce_(0, x * side + y, -level_points[:, 2], "amax")
    depths_m = F.max_pool2d(depths_m.view(1, side, side), 3, stride=1, padding=1)[0]
    return level_points[:, 2] + depths_m[x, y] > _MIN_RAISED_HEIGHT_M
