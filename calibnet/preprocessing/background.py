"""Whether two scans share their static background, and so were taken from the same position.

The ground, and walls along the direction of travel, look the same from many positions, while
moving objects differ even from one. So the scans are compared for each direction of displacement,
on those points alone that such a displacement would reveal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.geometry.ground import estimate_ground_frame
from calibnet.geometry.viewpoints import COMPARED_VIEWPOINT_COUNT
from calibnet.motion.odometry import choose_voxel_size_m
from calibnet.motion.range_image import RangeImage, build_range_image, measure_beam_gap_rad
from calibnet.motion.registration import downsample_scan
from calibnet.parallel import map_in_threads
from calibnet.recordings.recording import Scan

_MAX_POINT_COUNT = 4000
_DISPLACEMENT_M = 0.8
_HEADING_COUNT = 8
_RANGE_TOLERANCE_M, _RELATIVE_RANGE_TOLERANCE = 0.04, 0.003
_MIN_STATIC_RATIO = 0.14
"""Scans from different positions share less of their background, usually under 0.05."""
_OVERALL_RATIO_FACTOR = 0.7
"""The overall ratio rests on more points, so it limits the result, against chance agreement."""
_WEIGHT_PRIOR_M = 10.0


@dataclass(frozen=True)
class _Background:
    points: Tensor
    """(N, 3), evenly over the surfaces, so that objects near the scanner do not dominate."""
    weights: Tensor
    """(directions, N): the point's range if a displacement moves it off the surfaces, or 0."""

    @classmethod
    def from_scan(cls, scan: Scan, range_image: RangeImage) -> _Background:
        points = downsample_scan(scan, choose_voxel_size_m(scan) / 3).points
        points = points[:: len(points) // _MAX_POINT_COUNT + 1]
        points = points[_find_repeated_points(points, range_image, tolerance_scale=0.5)]
        headings = torch.arange(_HEADING_COUNT) * math.pi / _HEADING_COUNT
        level_directions = torch.column_stack([headings.cos(), headings.sin()])
        directions = level_directions @ range_image.vehicle_from_lidar[:2].float()
        moved_points = points + _DISPLACEMENT_M * torch.cat([directions, -directions])[:, None]
        is_in_free_space, is_near_surface = (
            mask.view(2, _HEADING_COUNT, -1).any(0)
            for mask in range_image.classify_points(moved_points.flatten(0, 1))
        )
        return cls(
            points, (is_in_free_space & ~is_near_surface) * (points - scan.origin).norm(dim=1)
        )

    def measure_static_ratio(self, range_image: RangeImage) -> float:
        """Return the fraction of the weight that another scan repeats, in the worst direction."""
        repeated_weights = self.weights @ _find_repeated_points(self.points, range_image).float()
        total_weights = self.weights.sum(1)
        overall_ratio = repeated_weights.sum() / (total_weights.sum() + _WEIGHT_PRIOR_M)
        # A direction in which nothing would reveal a displacement takes the overall ratio.
        ratios = (repeated_weights + _WEIGHT_PRIOR_M * overall_ratio) / (
            total_weights + _WEIGHT_PRIOR_M
        )
        return float(ratios.min().minimum(_OVERALL_RATIO_FACTOR * overall_ratio))


def match_backgrounds(scans: Sequence[Scan]) -> list[set[int]]:
    """Return for each scan the indices of those with the same background, including its own."""
    if not scans:
        return []
    rotation = estimate_ground_frame([s.points - s.origin for s in scans]).compute_rotation()

    def build_image(scan: Scan) -> RangeImage:
        return build_range_image(scan, rotation, measure_beam_gap_rad(scan, rotation))

    # Range images are too large to keep, so each is built twice.
    backgrounds = map_in_threads(lambda scan: _Background.from_scan(scan, build_image(scan)), scans)

    def find_matches(index: int) -> list[int]:
        image, start = build_image(scans[index]), max(index - COMPARED_VIEWPOINT_COUNT // 2, 0)
        others = {0, *range(len(scans))[start : start + COMPARED_VIEWPOINT_COUNT]} - {index}
        return [i for i in others if backgrounds[i].measure_static_ratio(image) > _MIN_STATIC_RATIO]

    matches = [{index} for index in range(len(scans))]
    for index, others in enumerate(map_in_threads(find_matches, range(len(scans)))):
        for other in others:
            matches[index].add(other)
            matches[other].add(index)
    return matches


def _find_repeated_points(
    points: Tensor, range_image: RangeImage, tolerance_scale: float = 1.0
) -> Tensor:
    return range_image.compare_with_nearest_surface(
        points, tolerance_scale * _RANGE_TOLERANCE_M, tolerance_scale * _RELATIVE_RANGE_TOLERANCE
    )[1]
