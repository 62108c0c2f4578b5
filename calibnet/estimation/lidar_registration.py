"""A further LiDAR's pose and time offset from its scans: from a guess, or by a global search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import measure_velocity_variation_m_s
from calibnet.motion.registration import Surfels
from calibnet.motion.surfel_alignment import (
    COARSE_KERNELS,
    FINE_KERNEL,
    LOCAL_KERNELS,
    MEDIUM_KERNELS,
    Alignment,
    RigState,
    ScanPair,
    align_pairs,
    extract_oriented_surfels,
    score_alignment,
)
from calibnet.preprocessing.further_lidar import transform_motion
from calibnet.recordings.recording import Scan, sample_evenly
from calibnet.results import compute_error_ratio

_MIN_VELOCITY_VARIATION_M_S = 0.5
"""With less, errors of the odometry would be mistaken for a time offset."""
_COARSE_SAMPLE_COUNT, _COARSE_SURFEL_COUNT = 8, 400
_SEARCH_SAMPLE_COUNT, _SEARCH_YAW_COUNT = 4, 12
_SURFEL_COUNT = 5000
_MIN_COARSE_INLIER_COUNT = 0.01
"""With less, the scans do not overlap at all, and the finer steps are skipped."""
_TIED_DIRECTION_RATIO = 0.9
"""A scan direction with this fraction of the best one's inliers is not ruled out."""
_MIN_RIVAL_ERROR_RATIO = 5.0
"""Results of the search that are nearer to each other, relative to the promise, are the same."""
_MIN_PLANE_COSINE, _MIN_UP_COSINE = math.cos(math.radians(10)), math.cos(math.radians(45))
_GROUND_RADIUS_M, _PLANE_SAMPLE_SIZE = 25.0, 1500


@dataclass(frozen=True)
class ScanSample:
    """A scan of the further LiDAR, and the rig's state near its time."""

    frame_index: int
    """Of the reference."""
    viewpoint: int
    """Equal for the samples at which the rig had the same pose."""
    state: RigState
    scan: Scan
    lag_s: float

    def make_pair(self, alignment: Alignment, scan_direction: float, max_count: int) -> ScanPair:
        """Deskew the scan to the middle of its sweep, with the motion that `alignment` implies."""
        sweep = SweepModel(scan_direction)
        middle_s = sweep.compute_middle_time_s(self.scan)
        motion = self.state.motion.advance(self.lag_s + middle_s + alignment.time_offset_s)
        motion = transform_motion(motion, alignment.source_from_reference)
        scan = replace(self.scan, points=sweep.deskew_points(self.scan, motion, middle_s))
        surfels = extract_oriented_surfels(scan, self.state.target.voxel_size_m, max_count)
        return ScanPair(self.state, surfels, self.lag_s + middle_s)


@dataclass(frozen=True)
class LidarFit:
    samples: Sequence[ScanSample]
    pairs: Sequence[ScanPair]
    """One for each sample."""
    alignment: Alignment
    scan_directions: tuple[float, ...]
    """Those that the scans do not rule out, the one in use first."""
    direction_errors: Sequence[Tensor] = ()
    """For each of the others: the (7,) change of the pose and the time offset under it."""

    @property
    def velocity_variation_m_s(self) -> float:
        return measure_velocity_variation_m_s(sample.state.motion for sample in self.samples)

    @property
    def is_time_offset_free(self) -> bool:
        return self.velocity_variation_m_s > _MIN_VELOCITY_VARIATION_M_S


def register_lidar(
    samples: Sequence[ScanSample], source_from_reference: Tensor, scan_directions: Sequence[float]
) -> LidarFit:
    """Align a few scans from a rough pose, under each scan direction, and then all scans.

    Of the `scan_directions` that fit about equally well, the first is used.
    """
    start = Alignment(source_from_reference)
    is_free = LidarFit(samples, (), start, ()).is_time_offset_free
    few_samples = sample_evenly(samples, _COARSE_SAMPLE_COUNT)
    pairs = _make_pairs(few_samples, start, scan_directions[0], 2 * _COARSE_SURFEL_COUNT)
    start = align_pairs(pairs, start, [*COARSE_KERNELS, MEDIUM_KERNELS[0]])

    if score_alignment(pairs, start).inlier_count < _MIN_COARSE_INLIER_COUNT:
        return LidarFit(few_samples, pairs, start, tuple(scan_directions))

    alignments, scores = {}, {}
    for direction in scan_directions:
        pairs = _make_pairs(few_samples, start, direction, _SURFEL_COUNT // 2)
        alignments[direction] = align_pairs(pairs, start, LOCAL_KERNELS, is_free)
        scores[direction] = score_alignment(pairs, alignments[direction]).inlier_count
    min_score = _TIED_DIRECTION_RATIO * max(scores.values())
    best_direction, *rivals = (d for d in scan_directions if scores[d] >= min_score)
    best = alignments[best_direction]

    pairs = _make_pairs(samples, best, best_direction, _SURFEL_COUNT)
    return LidarFit(
        samples=samples,
        pairs=pairs,
        alignment=align_pairs(pairs, best, LOCAL_KERNELS[-2:], is_free),
        scan_directions=(best_direction, *rivals),
        direction_errors=[measure_change(best, alignments[direction]) for direction in rivals],
    )


def measure_change(first: Alignment, second: Alignment) -> Tensor:
    """Return the (7,) twist, in the LiDAR's axes, and the change of the time offset."""
    twist = poses.log(second.source_from_reference @ poses.inverse(first.source_from_reference))
    return F.pad(twist, (0, 1), value=second.time_offset_s - first.time_offset_s)


def is_same_minimum(first: Tensor, second: Tensor) -> bool:
    return compute_error_ratio(poses.measure_distance(first, second)) < _MIN_RIVAL_ERROR_RATIO


def search_poses(
    samples: Sequence[ScanSample],
    ground: GroundFrame,
    scan_direction: float,
    starts: Sequence[Tensor] = (),
) -> list[tuple[float, Tensor]]:
    """Return distinct values of `source_from_reference` with their inlier counts, the best first.

    It tries `starts`, and the scans' main plane on the ground at each of several headings.
    """
    samples = sample_evenly(samples, _SEARCH_SAMPLE_COUNT)
    identity = Alignment(torch.eye(4, dtype=torch.float64))
    raw_pairs = _make_pairs(samples, identity, 0.0, 2 * _COARSE_SURFEL_COUNT)
    candidates: list[tuple[float, Tensor]] = []
    for start in [*starts, *_generate_level_starts(raw_pairs, ground)]:
        kernels = [*COARSE_KERNELS, MEDIUM_KERNELS[0]]
        alignment = align_pairs(raw_pairs, Alignment(start), kernels, max_iteration_count=4)
        pose = alignment.source_from_reference
        if not any(is_same_minimum(pose, other) for _, other in candidates):
            pairs = _make_pairs(samples, alignment, scan_direction, 2 * _COARSE_SURFEL_COUNT)
            alignment = align_pairs(pairs, alignment, [MEDIUM_KERNELS[1], FINE_KERNEL])
            score = score_alignment(pairs, alignment).inlier_count
            candidates.append((score, alignment.source_from_reference))
    distinct: list[tuple[float, Tensor]] = []
    for score, pose in sorted(candidates, key=lambda candidate: -candidate[0]):
        if not any(is_same_minimum(pose, other) for _, other in distinct):
            distinct.append((score, pose))
    return distinct


def _make_pairs(
    samples: Sequence[ScanSample], alignment: Alignment, scan_direction: float, max_count: int
) -> list[ScanPair]:
    return [sample.make_pair(alignment, scan_direction, max_count) for sample in samples]


def _generate_level_starts(pairs: Sequence[ScanPair], ground: GroundFrame) -> Iterator[Tensor]:
    reference = Surfels.join(
        [
            pair.state.target.surfels.transform(poses.inverse(pair.state.target_from_reference))
            for pair in pairs
        ]
    )
    reference = reference[reference.normals @ ground.up_axis > _MIN_UP_COSINE]
    if (level_from_reference := _level_main_plane(reference)) is None:
        return
    source = Surfels.join([pair.source for pair in pairs])
    # If few surfaces face along its z axis, the scanner may be tilted or upside down.
    is_facing_up = source.normals[:, 2] > _MIN_UP_COSINE
    parts = [source[is_facing_up]]
    if len(parts[0]) < len(source) / 3:
        parts.append(source[~is_facing_up])
    for surfels in parts:
        if (level_from_source := _level_main_plane(surfels)) is not None:
            for yaw_rad in torch.arange(_SEARCH_YAW_COUNT) * math.tau / _SEARCH_YAW_COUNT:
                yaw = poses.exp(F.pad(yaw_rad[None].double(), (2, 3)))
                yield poses.inverse(level_from_source) @ yaw @ level_from_reference


def _level_main_plane(surfels: Surfels) -> Tensor | None:
    """Return `level_from_cloud`, in which the most common plane near the origin is z = 0."""
    surfels = surfels[surfels.centres.norm(dim=1) < _GROUND_RADIUS_M]
    surfels = surfels[:: len(surfels) // _PLANE_SAMPLE_SIZE + 1]
    if not len(surfels):
        return None
    is_parallel = surfels.normals @ surfels.normals.T > _MIN_PLANE_COSINE
    plane = surfels[is_parallel[is_parallel.sum(1).argmax()]]
    normal = F.normalize(plane.normals.mean(0), dim=0)
    height_m = -(plane.centres @ normal).median()
    return poses.rigid(GroundFrame(normal).compute_rotation(), F.pad(height_m[None], (2, 0)))
