"""Maps of the reference LiDAR along stretches of its trajectory.

A scanner that shares no view with the reference sees the same surfaces some seconds apart.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.geometry import poses
from calibnet.geometry.motion import Motion
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.odometry import MAX_SCAN_INTERVAL_S, choose_voxel_size_m
from calibnet.motion.registration import Surfels, downsample_scan, select_voxel_rows
from calibnet.motion.surfel_alignment import (
    FINE_KERNEL,
    LOCAL_KERNELS,
    POINT_SPACING_VOXELS,
    Alignment,
    Kernel,
    RigState,
    ScanPair,
    SurfelMap,
    align_pairs,
    extract_oriented_surfels,
    score_alignment,
)
from calibnet.recordings.recording import Recording, Scan

_SCANS_PER_STRETCH, _MIN_SCAN_COUNT = 40, 5
_STEP_VOXELS, _MAX_STEP_S = 1.2, 0.25
"""The next scan is the first after that much travel, or after that time."""
_TRACKING_LAGS, _REFINEMENT_LAGS = (1, 3), (1, 2, 4, 8, 16)
"""A scan is registered to those that are this many steps earlier. Long lags limit the drift."""
_SURFEL_COUNT, _TRACKING_SURFEL_COUNT = 2500, 1000
_MIN_INLIER_RATIO = 0.15


@dataclass(frozen=True)
class _Node:
    """One scan, at the middle of its sweep."""

    frame_index: int
    scan: Scan
    middle_s: float
    """From its stamp."""
    time_s: float
    motion: Motion
    world_from_scan: Tensor
    surfel_map: SurfelMap


def build_trajectory_maps(
    recording: Recording, start_motions: Mapping[int, Motion], sweep: SweepModel
) -> dict[int, RigState]:
    """Follow the rig from each of these frames. Return its state at the stamps, by frame index."""
    states: dict[int, RigState] = {}
    for index in sorted(start_motions):
        if index > max(states, default=-1):
            nodes = _track_scans(recording, index, start_motions, sweep)
            if len(nodes) >= _MIN_SCAN_COUNT:
                states |= _build_states(_refine_nodes(nodes, sweep))
    return states


def _track_scans(
    recording: Recording, first_index: int, start_motions: Mapping[int, Motion], sweep: SweepModel
) -> list[_Node]:
    """Register each scan from a prediction. A stretch that reaches the next start continues."""
    nodes: list[_Node] = []
    motion, remaining_count = start_motions[first_index], 0
    for index in range(first_index, len(recording.frames)):
        remaining_count += _SCANS_PER_STRETCH * (index in start_motions)
        if (stamp_s := recording.frames[index].lidar_stamp_s) is None or not remaining_count:
            break
        if nodes:
            interval_s = stamp_s + nodes[-1].middle_s - nodes[-1].time_s
            step_m = _STEP_VOXELS * nodes[0].surfel_map.voxel_size_m
            if interval_s > MAX_SCAN_INTERVAL_S:
                break
            if interval_s < _MAX_STEP_S and interval_s * motion.speed_m_s < step_m:
                continue
        try:
            raw_scan = recording.frames[index].load_valid_scan()
        except DamagedFrameError:
            continue
        voxel_size_m = nodes[0].surfel_map.voxel_size_m if nodes else choose_voxel_size_m(raw_scan)
        middle_s = sweep.compute_middle_time_s(raw_scan)
        scan = replace(raw_scan, times_s=sweep.compute_point_times(raw_scan), intensity=None)
        scan, time_s = (
            downsample_scan(scan, POINT_SPACING_VOXELS * voxel_size_m),
            stamp_s + middle_s,
        )
        surfels = _extract_deskewed_surfels(
            scan, middle_s, motion, sweep, voxel_size_m, _TRACKING_SURFEL_COUNT
        )
        pose = torch.eye(4, dtype=torch.float64)
        if nodes:
            previous, interval_s = nodes[-1], time_s - nodes[-1].time_s
            prediction = previous.world_from_scan @ motion.compute_pose(interval_s)
            pairs = _pair_with_earlier(surfels, nodes, _TRACKING_LAGS)
            pose = _register_scan(pairs, prediction, LOCAL_KERNELS)
            support = score_alignment(pairs[:1], Alignment(poses.inverse(pose)))
            if support.inlier_ratio < _MIN_INLIER_RATIO:
                break
            scan_from_previous = poses.inverse(pose) @ previous.world_from_scan
            motion = Motion.from_poses([-interval_s], scan_from_previous[None])
        surfel_map = SurfelMap(surfels, voxel_size_m)
        nodes.append(_Node(index, scan, middle_s, time_s, motion, pose, surfel_map))
        remaining_count -= 1
    return nodes


def _refine_nodes(nodes: Sequence[_Node], sweep: SweepModel) -> list[_Node]:
    """Deskew each scan by the poses on both sides of it, and register it again."""
    refined: list[_Node] = []
    correction = torch.eye(4, dtype=torch.float64)
    for node in _interpolate_motions(nodes):
        voxel_size_m = node.surfel_map.voxel_size_m
        surfels = _extract_deskewed_surfels(
            node.scan, node.middle_s, node.motion, sweep, voxel_size_m, _SURFEL_COUNT
        )
        pose = correction @ node.world_from_scan
        if refined:
            pairs = _pair_with_earlier(surfels, refined, _REFINEMENT_LAGS)
            pose = _register_scan(pairs, pose, [FINE_KERNEL])
        correction = pose @ poses.inverse(node.world_from_scan)
        surfel_map = SurfelMap(surfels, voxel_size_m)
        refined.append(replace(node, world_from_scan=pose, surfel_map=surfel_map))
    return list(_interpolate_motions(refined))


def _interpolate_motions(nodes: Sequence[_Node]) -> Iterator[_Node]:
    for index, node in enumerate(nodes):
        first = min(max(index - 1, 0), len(nodes) - 3)
        others = [other for other in nodes[first : first + 3] if other is not node]
        world_from_others = torch.stack([other.world_from_scan for other in others])
        motion = Motion.from_poses(
            [other.time_s - node.time_s for other in others],
            poses.inverse(node.world_from_scan) @ world_from_others,
        )
        yield replace(node, motion=motion)


def _build_states(nodes: Sequence[_Node]) -> dict[int, RigState]:
    positions = torch.stack([node.world_from_scan[:3, 3] for node in nodes])
    path_m = positions.diff(dim=0, prepend=positions[:1]).norm(dim=1).cumsum(0)
    target = _merge_surfels(nodes, path_m)
    return {
        node.frame_index: RigState(
            target,
            node.world_from_scan @ node.motion.compute_pose(-node.middle_s),
            node.motion.advance(-node.middle_s),
            float(distance_m),
        )
        for node, distance_m in zip(nodes[1:-1], path_m[1:-1], strict=True)
    }


def _merge_surfels(nodes: Sequence[_Node], path_m: Tensor) -> SurfelMap:
    """Keep, in each voxel, the surfel that was seen from nearest."""
    parts = [node.surfel_map.surfels.transform(node.world_from_scan) for node in nodes]
    surfels = Surfels.join(parts)
    ranges_m = torch.cat(
        [(n.surfel_map.surfels.centres - n.scan.origin).norm(dim=1) for n in nodes]
    )
    order, voxel_size_m = ranges_m.argsort(), nodes[0].surfel_map.voxel_size_m
    rows = order[select_voxel_rows(surfels.centres[order], voxel_size_m / 4)]
    surfel_path_m = path_m.repeat_interleave(torch.tensor([len(part) for part in parts]))
    return SurfelMap(surfels[rows], voxel_size_m, surfel_path_m[rows])


def _extract_deskewed_surfels(
    scan: Scan, middle_s: float, motion: Motion, sweep: SweepModel, voxel_size_m: float, count: int
) -> Surfels:
    deskewed_scan = replace(scan, points=sweep.deskew_points(scan, motion, middle_s))
    return extract_oriented_surfels(deskewed_scan, voxel_size_m, count)


def _pair_with_earlier(
    surfels: Surfels, nodes: Sequence[_Node], lags: Sequence[int]
) -> list[ScanPair]:
    """The world takes the place of the reference, so the alignment is `scan_from_world`."""
    return [
        ScanPair(RigState(node.surfel_map, poses.inverse(node.world_from_scan)), surfels)
        for node in (nodes[-lag] for lag in lags if lag <= len(nodes))
    ]


def _register_scan(pairs: Sequence[ScanPair], start: Tensor, kernels: Sequence[Kernel]) -> Tensor:
    alignment = align_pairs(pairs, Alignment(poses.inverse(start)), kernels, max_iteration_count=3)
    return poses.inverse(alignment.source_from_reference)
