"""The rig's motion around one scan, from the scans before and after it.

Only keyframes need a motion, so no pose is integrated along the recording and nothing drifts.
"""

import heapq
import math
import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.motion import Motion
from calibnet.geometry.motion_uncertainty import MotionUncertainty
from calibnet.motion import registration
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.global_registration import RegistrationTarget
from calibnet.recordings.recording import Recording, Scan

MAX_SCAN_INTERVAL_S = 1.05
"""Scans that are further apart do not determine the motion between them."""
SHORT_SCAN_INTERVAL_S = 0.35
"""Up to this interval, scans overlap almost fully and each predicts the pose of the next."""
_MIN_SCAN_INTERVAL_S = 0.005
_MAX_ACCELERATION_M_S2, _MAX_REGISTRATION_ERROR_M = 8.0, 0.12
"""The two neighbours must agree with a vehicle's acceleration, up to that error."""
_MAX_WALL_NORMAL_COSINE = 0.7
_MIN_WALL_INLIER_COUNT, _MIN_WALL_INLIER_RATIO = 10, 0.35
_KERNEL_WIDTHS = (0.15, 0.075, 0.04, 0.04, 0.04)
_LONG_INTERVAL_KERNEL_WIDTHS = (0.4, 0.25, 0.15, *_KERNEL_WIDTHS)
_RESIDUAL_SIGMA_VOXELS, _RESIDUAL_SIGMA_PER_TRAVEL = 0.02, 0.008
"""The effective sigma of a surfel's residual, which includes the errors that surfels share."""


@dataclass(frozen=True)
class ScanRegistration:
    """A downsampled scan and its neighbours, registered as if they had no motion distortion."""

    scan: Scan
    neighbours: Mapping[float, Scan]
    """By their time from the scan's stamp."""
    voxel_size_m: float
    up_axis: Tensor
    initial_motion: Motion
    """Around the middle of the sweep."""

    def refine_motion(self, sweep: SweepModel) -> Motion | None:
        """Register the deskewed scans. Return None if they do not align."""
        if not (results := self._refine_poses(sweep)):
            return None
        times_s = tuple(self.neighbours)
        motion = Motion.from_poses(times_s, torch.stack([r.scan_from_points for r in results]))
        tolerance_m_s2 = _MAX_REGISTRATION_ERROR_M / abs(times_s[0] * times_s[-1])
        if motion.acceleration[3:].norm() > _MAX_ACCELERATION_M_S2 + tolerance_m_s2:
            return None
        uncertainty = MotionUncertainty(times_s, torch.stack([r.sigmas for r in results]))
        middle_s = sweep.compute_middle_time_s(self.scan)
        return replace(motion, uncertainty=uncertainty).advance(-middle_s)

    def measure_inlier_ratio(self, sweep: SweepModel) -> float:
        """Return how well the scans align when they are deskewed by this model, or else NaN."""
        return statistics.fmean([r.inlier_ratio for r in self._refine_poses(sweep)] or [math.nan])

    def _refine_poses(self, sweep: SweepModel) -> list[RefinedPose]:
        """Return one for each neighbour, or none."""
        middle_s, motion = sweep.compute_middle_time_s(self.scan), self.initial_motion
        deskewed_points = sweep.deskew_points(self.scan, motion, middle_s)
        surfels = registration.extract_surfels(deskewed_points, self.voxel_size_m)
        results = []
        for time_s, neighbour in self.neighbours.items():
            points = sweep.deskew_points(neighbour, motion.advance(time_s), middle_s)
            start = motion.compute_pose(time_s)
            result = refine_pose(
                surfels, points, start, self.voxel_size_m, self.up_axis, abs(time_s)
            )
            if result is None:
                return []
            results.append(result)
        return results


@dataclass(frozen=True)
class RefinedPose:
    scan_from_points: Tensor
    sigmas: Tensor
    """(6,) in radians and metres."""
    inlier_ratio: float
    """The surfels' mean robust weight."""


def refine_pose(
    surfels: registration.Surfels,
    points: Tensor,
    scan_from_points: Tensor,
    voxel_size_m: float,
    up_axis: Tensor,
    interval_s: float = 0.0,
) -> RefinedPose | None:
    """Refine an accurate initial pose by ICP. Return None if the clouds do not align.

    Over a long `interval_s` between them, the pose may be less accurate and the overlap smaller.
    """
    is_short = interval_s <= SHORT_SCAN_INTERVAL_S
    kernel_widths = _KERNEL_WIDTHS if is_short else _LONG_INTERVAL_KERNEL_WIDTHS
    pose, weights = registration.register_point_to_plane(
        surfels, points.double(), scan_from_points, voxel_size_m, kernel_widths
    )
    # The ground aligns under any horizontal motion, so only walls validate the result.
    wall_weights = weights[(surfels.normals @ up_axis).abs() < _MAX_WALL_NORMAL_COSINE]
    overlap = 1.0 if is_short else (SHORT_SCAN_INTERVAL_S / interval_s) ** 2
    min_weight = max(_MIN_WALL_INLIER_COUNT, _MIN_WALL_INLIER_RATIO * overlap * len(wall_weights))
    if wall_weights.sum() < min_weight:
        return None
    travel_m = float(pose[:3, 3].norm())
    sigma_m = _RESIDUAL_SIGMA_VOXELS * voxel_size_m + _RESIDUAL_SIGMA_PER_TRAVEL * travel_m
    sigmas = sigma_m * registration.compute_unit_sigmas(surfels, weights)
    return RefinedPose(pose, sigmas, float(weights.mean()))


def choose_voxel_size_m(scan: Scan) -> float:
    """Return about a metre for a street, and less for a room."""
    return float((scan.points[::16].norm(dim=1).quantile(0.9) / 25).clamp(0.2, 1.2))


def register_neighbours(
    scan: Scan, neighbours: Mapping[float, Scan], ground: GroundFrame
) -> ScanRegistration | None:
    """Register one or two `neighbours`, given by their time from `scan`.

    Return None if one is rejected, unless it lies beyond a gap in the recording.
    """
    voxel_size_m = choose_voxel_size_m(scan)
    sampled_scan = registration.downsample_scan(replace(scan, intensity=None), voxel_size_m / 6)
    target = RegistrationTarget.from_scan(
        scan, sampled_scan.points, ground.compute_rotation(), voxel_size_m
    )
    min_interval_s = min(map(abs, neighbours))
    sampled_neighbours, scan_from_neighbours = {}, []
    for time_s, neighbour in neighbours.items():
        sampled_neighbour = registration.downsample_scan(
            replace(neighbour, intensity=None), voxel_size_m / 6
        )
        if (pose := target.register_points(sampled_neighbour.points, abs(time_s))) is not None:
            sampled_neighbours[time_s] = sampled_neighbour
            scan_from_neighbours.append(pose)
        elif not min_interval_s <= SHORT_SCAN_INTERVAL_S < abs(time_s):
            return None
    motion = Motion.from_poses(list(sampled_neighbours), torch.stack(scan_from_neighbours))
    return ScanRegistration(sampled_scan, sampled_neighbours, voxel_size_m, ground.up_axis, motion)


def reject_inconsistent_motions(
    motions: Mapping[int, Motion], stamps_s: Mapping[int, float]
) -> dict[int, Motion]:
    """Drop each motion whose speed no vehicle can reach from either of the two nearest frames."""

    def is_reachable(first: int, second: int) -> bool:
        max_change_m_s = _MAX_ACCELERATION_M_S2 * abs(stamps_s[first] - stamps_s[second])
        return abs(motions[first].speed_m_s - motions[second].speed_m_s) <= max_change_m_s

    def is_consistent(index: int) -> bool:
        nearest = heapq.nsmallest(3, motions, lambda other: abs(other - index))[1:]
        return not nearest or any(is_reachable(index, other) for other in nearest)

    return {index: motion for index, motion in motions.items() if is_consistent(index)}


def load_neighbours(
    recording: Recording,
    frame_index: int,
    index_offsets: Iterable[int] = (-1, 1),
    max_interval_s: float = MAX_SCAN_INTERVAL_S,
) -> dict[float, Scan]:
    """Return the readable scans at these offsets, by their time from the frame's stamp."""
    stamp_s, neighbours = recording.frames[frame_index].lidar_stamp_s, {}
    for index in (frame_index + offset for offset in index_offsets):
        if stamp_s is None or not 0 <= index < len(recording.frames):
            continue
        frame = recording.frames[index]
        time_s = 0.0 if frame.lidar_stamp_s is None else frame.lidar_stamp_s - stamp_s
        if _MIN_SCAN_INTERVAL_S < abs(time_s) <= max_interval_s:
            with suppress(DamagedFrameError):
                neighbours[time_s] = frame.load_valid_scan()
    return neighbours
