"""Registering neighbouring scans without an initial pose, and rejecting wrong results."""

from dataclasses import dataclass
from itertools import islice, takewhile

from torch import Tensor

from calibnet.geometry import poses
from calibnet.motion import registration
from calibnet.motion.range_image import RangeImage, build_range_image, measure_beam_gap_rad
from calibnet.motion.top_views import Walls, correlate_top_views, find_walls
from calibnet.recordings.recording import Scan

_KERNEL_WIDTHS = (0.6, 0.45, 0.3, 0.2, 0.15, 0.1)
_MAX_SURFEL_COUNT, _MAX_TESTED_POINT_COUNT = 1200, 3000
_MAX_CANDIDATE_COUNT, _MIN_CANDIDATE_SCORE = 4, 0.8
"""Correlation peaks with this fraction of the highest are all refined and compared."""
_RANGE_TOLERANCE_VOXELS = 0.4
"""It allows for the scans' motion distortion."""
_MAX_CONFLICT_RATIO = 0.33
"""Moving objects and foliage usually cause under 0.15, and a wrong pose 0.3 to 0.6."""
_MIN_CONFLICT_FACTOR, _CONFLICT_COUNT_PRIOR = 1.5, 5
"""A pose is ambiguous unless every other has this many times its ratio of conflicts."""


@dataclass(frozen=True)
class _Candidate:
    target_from_source: Tensor
    conflict_ratio: float
    """Of the source's wall points that the target observes: those that its rays pass through."""


@dataclass(frozen=True)
class RegistrationTarget:
    surfels: registration.Surfels
    walls: Walls
    range_image: RangeImage
    voxel_size_m: float

    @classmethod
    def from_scan(
        cls, scan: Scan, sampled_points: Tensor, ground_rotation: Tensor, voxel_size_m: float
    ) -> RegistrationTarget:
        """`sampled_points` are those of `scan`, downsampled like the sources."""
        beam_gap_rad = measure_beam_gap_rad(scan, ground_rotation)
        return cls(
            registration.extract_surfels(sampled_points, voxel_size_m, _MAX_SURFEL_COUNT),
            find_walls(sampled_points, ground_rotation, voxel_size_m / 2),
            build_range_image(scan, ground_rotation, beam_gap_rad),
            voxel_size_m,
        )

    def register_points(self, points: Tensor, interval_s: float) -> Tensor | None:
        """Return `target_from_source`, or None if it is ambiguous or the scans contradict it."""
        walls = find_walls(points, self.walls.ground_rotation, self.walls.cell_size_m)
        peaks = islice(correlate_top_views(self.walls, walls, interval_s), _MAX_CANDIDATE_COUNT)
        candidates = [
            self._refine_candidate(points, walls, start)
            for _, start in takewhile(lambda peak: peak[0] >= _MIN_CANDIDATE_SCORE, peaks)
        ]
        best = min(candidates, key=lambda candidate: candidate.conflict_ratio, default=None)
        if best is None or best.conflict_ratio > _MAX_CONFLICT_RATIO:
            return None
        is_ambiguous = any(
            other.conflict_ratio < _MIN_CONFLICT_FACTOR * best.conflict_ratio
            and (other.target_from_source - best.target_from_source)[:3, 3].norm()
            > self.voxel_size_m
            for other in candidates
        )
        return None if is_ambiguous else best.target_from_source

    def _refine_candidate(self, points: Tensor, walls: Walls, start: Tensor) -> _Candidate:
        pose, _ = registration.register_point_to_plane(
            self.surfels, points.double(), start, self.voxel_size_m, _KERNEL_WIDTHS
        )
        wall_points = walls.points[:: len(walls.points) // _MAX_TESTED_POINT_COUNT + 1]
        is_in_free_space, is_on_surface = self.range_image.compare_with_nearest_surface(
            poses.transform(pose, wall_points), _RANGE_TOLERANCE_VOXELS * self.voxel_size_m
        )
        conflict_count = int(is_in_free_space.sum()) + _CONFLICT_COUNT_PRIOR
        return _Candidate(pose, conflict_count / (conflict_count + int(is_on_surface.sum())))
