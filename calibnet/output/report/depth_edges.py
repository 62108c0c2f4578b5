"""The points on the near side of a step in range, which should lie on edges in the image."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

_CELL_RAD = math.radians(0.15)
_STEP_OFFSET_CELLS, _GAP_OFFSET_CELLS = 2, 4
_MIN_GAP_CELLS = 2.3
"""A direction this far from every point had no return, as in the sky."""
_MAX_GAP_FRACTION = 0.1
"""If more points are beside a gap, the gaps are those of the scan's pattern."""
_MIN_RANGE_RATIO = 1.2
_MIN_ASYMMETRY = 3.0
"""On a plane at a grazing angle, inverse range falls on one side as it rises on the other."""


def find_depth_edges(points: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return the mask of the edges among (N, 3) points, given relative to the scanner."""
    if not len(points):
        return np.zeros(0, bool)
    x, y, z = points.T
    # Azimuths from the mean direction keep the grid small for one camera's points.
    heading = math.atan2(y.mean(), x.mean())
    azimuths = np.remainder(np.arctan2(y, x) - heading + math.pi, math.tau)
    rows, columns = (
        ((angles - angles.min()) / _CELL_RAD).astype(np.intp) + _GAP_OFFSET_CELLS
        for angles in (np.arctan2(z, np.hypot(x, y)), azimuths)
    )
    inverse_ranges = 1 / np.sqrt(x * x + y * y + z * z).clip(1e-3)
    grid = np.zeros([index.max() + _GAP_OFFSET_CELLS + 1 for index in (rows, columns)], np.float32)
    np.maximum.at(grid, (rows, columns), inverse_ranges)

    # Each cell takes the value of the nearest point. Labels count the points in row-major order.
    distances, labels = cv2.distanceTransformWithLabels(
        (grid == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    values, own_values = grid[grid > 0], grid[rows, columns]
    is_edge = np.zeros(len(points), bool)
    for row_step, column_step in ((0, _STEP_OFFSET_CELLS), (_STEP_OFFSET_CELLS, 0)):
        first = values[labels[rows + row_step, columns + column_step] - 1]
        second = values[labels[rows - row_step, columns - column_step] - 1]
        far, near = np.minimum(first, second), np.maximum(first, second)
        is_step = own_values > _MIN_RANGE_RATIO * far
        is_edge |= is_step & (own_values - far > _MIN_ASYMMETRY * (near - own_values))
    gaps = [distances[rows, columns + offset] for offset in (-_GAP_OFFSET_CELLS, _GAP_OFFSET_CELLS)]
    is_beside_gap = np.maximum(*gaps) > _MIN_GAP_CELLS
    if is_beside_gap.mean() < _MAX_GAP_FRACTION:
        is_edge |= is_beside_gap
    return is_edge & (_MIN_RANGE_RATIO * inverse_ranges > own_values)
