"""A scan in spherical coordinates: its beam gap, and which points are consistent with it."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from calibnet.geometry.precision import multiply_matrices
from calibnet.recordings.recording import Scan

_SLICE_WIDTH_RAD = math.radians(1.0)
_SAME_BEAM_RAD = math.radians(0.1)
_SLICE_STRIDE = 12
_AZIMUTH_CELL_COUNT, _ELEVATION_CELL_COUNT = 720, 720
_ELEVATION_CELL_RAD = math.pi / _ELEVATION_CELL_COUNT
_RANGE_TOLERANCE_M, _RELATIVE_RANGE_TOLERANCE = 0.15, 0.01


def measure_beam_gap_rad(scan: Scan, vehicle_from_lidar: Tensor) -> float:
    """Return the median angle from a point to the next one above it, as seen from the scanner."""
    azimuths, elevations, _ = _convert_to_spherical(scan.points - scan.origin, vehicle_from_lidar)
    # Sorted by azimuth slice, and within a slice by elevation.
    slices = (azimuths / _SLICE_WIDTH_RAD).floor()
    is_sampled = (slices - slices[0]) % _SLICE_STRIDE == 0
    keys = (slices[is_sampled].double() * math.tau + elevations[is_sampled]).sort().values
    next_rows = torch.searchsorted(keys, keys + _SAME_BEAM_RAD).clamp_max(len(keys) - 1)
    gaps = keys[next_rows] - keys
    gaps = gaps[(gaps >= _SAME_BEAM_RAD) & (gaps < math.pi)]
    return float(gaps.median()) if len(gaps) else 0.0


def keep_nearest_points(
    scan: Scan, vehicle_from_lidar: Tensor, azimuth_step_rad: float, elevation_step_rad: float
) -> Scan:
    """Keep the nearest point in each cell of a spherical grid, as one scanner would see it."""
    azimuths, elevations, ranges_m = _convert_to_spherical(
        scan.points - scan.origin, vehicle_from_lidar
    )
    row_count = math.ceil(math.pi / elevation_step_rad) + 1
    rows = ((elevations + math.pi / 2) / elevation_step_rad).long()
    cells = ((azimuths + math.pi) / azimuth_step_rad).long() * row_count + rows
    min_ranges_m = ranges_m.new_full((int(cells.max()) + 1,), math.inf)
    return scan[ranges_m == min_ranges_m.scatter_reduce_(0, cells, ranges_m, "amin")[cells]]


@dataclass(frozen=True)
class RangeImage:
    """For each direction, the smallest and the largest range of the beams above and below it."""

    origin: Tensor
    vehicle_from_lidar: Tensor
    min_ranges_m: Tensor
    max_ranges_m: Tensor
    """Per cell; both are NaN where those beams have no return."""

    def classify_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return which points the scan's rays pass through, and which lie near its surfaces."""
        cells, ranges_m = _find_cells(points - self.origin, self.vehicle_from_lidar)
        tolerances_m = _RANGE_TOLERANCE_M + _RELATIVE_RANGE_TOLERANCE * ranges_m
        is_in_free_space = ranges_m < self.min_ranges_m[cells] - tolerances_m
        is_visible = ranges_m < self.max_ranges_m[cells] + tolerances_m
        return is_in_free_space, is_visible & ~is_in_free_space

    def compare_with_nearest_surface(
        self,
        points: Tensor,
        tolerance_m: float,
        relative_tolerance: float = _RELATIVE_RANGE_TOLERANCE,
    ) -> tuple[Tensor, Tensor]:
        """Return which points lie before the nearest surface on their ray, and which on it."""
        cells, ranges_m = _find_cells(points - self.origin, self.vehicle_from_lidar)
        tolerances_m = tolerance_m + relative_tolerance * ranges_m
        clearances_m = self.min_ranges_m[cells] - ranges_m
        return clearances_m > tolerances_m, clearances_m.abs() <= tolerances_m


def build_range_image(scan: Scan, vehicle_from_lidar: Tensor, beam_gap_rad: float) -> RangeImage:
    cells, ranges_m = _find_cells(scan.points - scan.origin, vehicle_from_lidar)
    half_height = math.ceil(beam_gap_rad / _ELEVATION_CELL_RAD)
    kernel = np.ones((2 * half_height + 1, 3), np.uint8)

    def filter_maximum(values: Tensor) -> Tensor:
        grid = values.new_zeros(_ELEVATION_CELL_COUNT * _AZIMUTH_CELL_COUNT)
        grid = grid.scatter_reduce_(0, cells, values, "amax").view(_ELEVATION_CELL_COUNT, -1)
        maxima = torch.from_numpy(cv2.dilate(grid.numpy(), kernel)).flatten()
        return maxima.masked_fill_(maxima == 0, math.nan)

    min_ranges_m = filter_maximum(1 / ranges_m).reciprocal_()
    return RangeImage(scan.origin, vehicle_from_lidar, min_ranges_m, filter_maximum(ranges_m))


def _convert_to_spherical(
    rays: Tensor, vehicle_from_lidar: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    x, y, z = multiply_matrices(vehicle_from_lidar.to(rays), rays.T)
    horizontal_ranges = x.hypot(y)
    return y.atan2(x), z.atan2(horizontal_ranges), z.hypot(horizontal_ranges).clamp_min(1e-3)


def _find_cells(rays: Tensor, vehicle_from_lidar: Tensor) -> tuple[Tensor, Tensor]:
    azimuths, elevations, ranges_m = _convert_to_spherical(rays, vehicle_from_lidar)
    columns = ((azimuths / math.tau + 0.5) * _AZIMUTH_CELL_COUNT).long() % _AZIMUTH_CELL_COUNT
    rows = ((elevations + math.pi / 2) / _ELEVATION_CELL_RAD).long()
    return rows.clamp(0, _ELEVATION_CELL_COUNT - 1) * _AZIMUTH_CELL_COUNT + columns, ranges_m
