"""Accumulating neighbouring scans into a local map, which fills the gaps of a sparse scanner."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.motion import Motion
from calibnet.motion import registration
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.odometry import (
    SHORT_SCAN_INTERVAL_S,
    choose_voxel_size_m,
    load_neighbours,
    refine_pose,
    register_neighbours,
)
from calibnet.motion.range_image import build_range_image, keep_nearest_points, measure_beam_gap_rad
from calibnet.recordings.recording import Recording, Scan
from calibnet.recordings.sweeps import compute_phases

_MIN_SPARSE_GAP_RAD = math.radians(0.7)
"""Scans with a smaller beam gap gain nothing from a map."""
_COLUMN_WIDTH_RAD, _MAX_ROW_HEIGHT_RAD, _ROW_HEIGHT_GAPS = math.radians(0.2), math.radians(0.6), 0.4
"""The map's resolution. Clustered beams and hidden background would bias the pitch."""
_MIN_SPEED_M_S = 0.3
"""A slower rig repeats the same beams."""
_SCANS_PER_SIDE = 4
_TIME_SAMPLE_SIZE = 4000
_MAX_STEP_S = 0.4
"""Scans of the map are one voxel of travel apart, but at most this time."""
_MAX_CHAINED_STEP_VOXELS = 2.0
"""After a longer step, the next scan overlaps the keyframe too little to register accurately."""
_FREE_SPACE_VOTE_COUNT = 2
"""A point is on a moving object if the rays of this many other scans pass through it."""
_MAX_STATIONARY_M, _MAX_STATIONARY_DEG = 0.01, 0.05
_STATIONARY_SCAN_COUNTS = (5, 2)
"""Scans on each side. The first count over which the rig was stationary is used."""


@dataclass(frozen=True)
class _RegisteredScan:
    raw_scan: Scan
    keyframe_from_scan: Tensor


def build_local_map(
    recording: Recording,
    frame_index: int,
    raw_scan: Scan,
    motion: Motion,
    sweep: SweepModel,
    ground: GroundFrame,
) -> Scan:
    """Return the deskewed scan; if it is sparse and the rig moves, with its neighbours' points.

    Only points that lie between the keyframe's own beams, on static surfaces, are added.
    """
    scan, vehicle_from_lidar = sweep.deskew_scan(raw_scan, motion), ground.compute_rotation()
    if motion.speed_m_s < _MIN_SPEED_M_S:
        return scan
    beam_gap_rad = measure_beam_gap_rad(raw_scan, vehicle_from_lidar)
    if beam_gap_rad < _MIN_SPARSE_GAP_RAD:
        return scan
    registered = _register_neighbours(recording, frame_index, scan, motion, sweep, ground)
    keyframe_from_scans = {time_s: item.keyframe_from_scan for time_s, item in registered.items()}
    keyframe_from_scans[0.0] = torch.eye(4, dtype=torch.float64)
    neighbours = {
        time_s: sweep.deskew_scan(item.raw_scan, _fit_motion(keyframe_from_scans, time_s))
        for time_s, item in registered.items()
    }

    keyframe_image = build_range_image(scan, vehicle_from_lidar, beam_gap_rad)
    parts = [scan]
    for time_s, neighbour in neighbours.items():
        points = poses.transform(keyframe_from_scans[time_s], neighbour.points)
        parts.append(replace(neighbour, points=points)[keyframe_image.classify_points(points)[1]])
    local_map = Scan.join([scan, *(_copy_times(scan, part, sweep) for part in parts[1:])])

    # The scans that are furthest away in time have the best chance to see a vacated position.
    votes = torch.zeros(len(local_map.points), dtype=torch.long)
    for time_s in sorted(neighbours, key=abs)[-2 * _FREE_SPACE_VOTE_COUNT :]:
        image = build_range_image(neighbours[time_s], vehicle_from_lidar, beam_gap_rad)
        points = poses.transform(poses.inverse(keyframe_from_scans[time_s]), local_map.points)
        votes += image.classify_points(points)[0]
    local_map = local_map[votes < _FREE_SPACE_VOTE_COUNT]
    row_height_rad = min(_MAX_ROW_HEIGHT_RAD, _ROW_HEIGHT_GAPS * beam_gap_rad)
    return keep_nearest_points(local_map, vehicle_from_lidar, _COLUMN_WIDTH_RAD, row_height_rad)


def accumulate_stationary_scans(
    recording: Recording, frame_index: int, scan: Scan, ground: GroundFrame
) -> Scan:
    """Return a non-repetitive scan joined with its neighbours, if the rig was stationary."""
    for scan_count in _STATIONARY_SCAN_COUNTS:
        max_interval_s = scan_count * SHORT_SCAN_INTERVAL_S
        end_scans = load_neighbours(
            recording, frame_index, [-scan_count, scan_count], max_interval_s
        )
        if not end_scans:
            continue
        registered = register_neighbours(scan, end_scans, ground)
        if registered is None or (motion := registered.refine_motion(SweepModel(0))) is None:
            continue
        end_poses = torch.stack([motion.compute_pose(time_s) for time_s in end_scans])
        metres, degrees = poses.distance(end_poses, torch.eye(4, dtype=torch.float64))
        if metres.max() < _MAX_STATIONARY_M and degrees.max() < _MAX_STATIONARY_DEG:
            signs = [1 if time_s > 0 else -1 for time_s in registered.neighbours]
            offsets = [sign * step for sign in signs for step in range(1, scan_count + 1)]
            neighbours = load_neighbours(recording, frame_index, offsets, max_interval_s)
            return Scan.join([scan, *neighbours.values()])
    return scan


def _copy_times(keyframe: Scan, scan: Scan, sweep: SweepModel) -> Scan:
    """Give each point the keyframe's time at its azimuth.

    A matcher sees all scans together, so their distortion acts as that of the central one.
    """
    assert keyframe.times_s is not None
    stride = len(keyframe.points) // _TIME_SAMPLE_SIZE + 1
    phases, order = compute_phases(sweep.compute_rays(keyframe[::stride]), sweep.start_rad).sort()
    queries = compute_phases(sweep.compute_rays(scan), sweep.start_rad)
    rows = torch.searchsorted(phases, queries).clamp_max(len(phases) - 1)
    return replace(scan, times_s=keyframe.times_s[::stride][order][rows])


def _register_neighbours(
    recording: Recording,
    frame_index: int,
    scan: Scan,
    motion: Motion,
    sweep: SweepModel,
    ground: GroundFrame,
) -> dict[float, _RegisteredScan]:
    """Return them by their time from the keyframe. Each is predicted from the one before it."""
    voxel_size_m = choose_voxel_size_m(scan)
    surfels = registration.extract_surfels(scan.points, voxel_size_m)
    step_s = min(voxel_size_m / motion.speed_m_s, _MAX_STEP_S)
    registered = {}
    for sign in (-1, 1):
        known_poses = {0.0: torch.eye(4, dtype=torch.float64)}
        last_time_s, last_motion = 0.0, motion
        for time_s, raw_scan in _load_spaced_scans(recording, frame_index, sign, step_s):
            interval_s = time_s - last_time_s
            predicted_pose = known_poses[last_time_s] @ last_motion.compute_pose(interval_s)
            predicted_motion = last_motion.advance(interval_s)
            sampled_scan = registration.downsample_scan(raw_scan, voxel_size_m / 6)
            points = sweep.deskew_scan(sampled_scan, predicted_motion).points
            result = refine_pose(surfels, points, predicted_pose, voxel_size_m, ground.up_axis)
            if result is None:
                break
            pose = result.scan_from_points
            known_poses[time_s], registered[time_s] = pose, _RegisteredScan(raw_scan, pose)
            has_acceleration = len(known_poses) > 2
            last_motion = _fit_motion(known_poses, time_s) if has_acceleration else predicted_motion
            last_time_s = time_s
            if abs(interval_s) * motion.speed_m_s > _MAX_CHAINED_STEP_VOXELS * voxel_size_m:
                break
    return registered


def _load_spaced_scans(
    recording: Recording, frame_index: int, sign: int, step_s: float
) -> Iterator[tuple[float, Scan]]:
    """Yield earlier (-1) or later (1) scans about `step_s` apart, with their relative times."""
    keyframe_stamp_s = recording.frames[frame_index].lidar_stamp_s
    last_time_s, scan_count = 0.0, 0
    for index in count(frame_index + sign, sign):
        if scan_count == _SCANS_PER_SIDE or not 0 <= index < len(recording.frames):
            return
        frame = recording.frames[index]
        if frame.lidar_stamp_s is None or keyframe_stamp_s is None:
            return
        time_s = frame.lidar_stamp_s - keyframe_stamp_s
        interval_s = sign * (time_s - last_time_s)
        if not 0 <= interval_s <= step_s + SHORT_SCAN_INTERVAL_S:
            return
        if interval_s >= 0.75 * step_s:
            with suppress(DamagedFrameError):
                yield time_s, frame.load_valid_scan()
                last_time_s, scan_count = time_s, scan_count + 1


def _fit_motion(poses_by_time: Mapping[float, Tensor], time_s: float) -> Motion:
    """Return the motion at one of the times, from the poses at the two nearest others."""
    other_times_s = sorted(poses_by_time, key=lambda other_s: abs(other_s - time_s))[1:3]
    others = torch.stack([poses_by_time[other_s] for other_s in other_times_s])
    relative_times_s = [other_s - time_s for other_s in other_times_s]
    return Motion.from_poses(relative_times_s, poses.inverse(poses_by_time[time_s]) @ others)
