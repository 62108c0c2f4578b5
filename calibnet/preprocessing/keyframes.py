"""Selecting keyframes: frames from distinct viewpoints, shared by as many cameras as possible."""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from calibnet.geometry.ground import estimate_ground_frame
from calibnet.geometry.viewpoints import (
    COMPARED_VIEWPOINT_COUNT,
    compute_depth_map,
    find_same_viewpoint,
)
from calibnet.motion.range_image import build_range_image, measure_beam_gap_rad
from calibnet.preprocessing.background import Background
from calibnet.recordings.recording import Recording, Scan, sample_evenly

_ELEVATION_CELL_COUNT, _AZIMUTH_CELL_COUNT = 48, 96
_RANGE_SAMPLE_SIZE = 40_000
_RANGE_TOLERANCE = 0.02
"""Relative difference up to which two scans have the same range in a direction."""
_MAX_LOADS_PER_KEYFRAME = 5
_MIN_STATIC_RATIO = 0.14
"""Scans from different positions share less of their background, usually under 0.05."""

ScanLoader = Callable[[int], Scan | None]
"""From a frame's index to its scan, or to None if that is damaged."""


@dataclass(frozen=True)
class Keyframes:
    scans: Mapping[int, Scan]
    """By frame index, in increasing order."""
    indices_by_camera: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class _PositionReference:
    background: Background
    label: int
    is_first: bool
    """Whether it is the first scan with this label."""


def select_rig_keyframes(recording: Recording, max_count: int, load_scan: ScanLoader) -> Keyframes:
    """Select up to `max_count` frames per camera. Stereo constraints need frames in common."""
    candidates = _find_most_complete_frames(recording, max_count)
    scans = select_keyframes(candidates, max_count, load_scan)
    indices_by_camera = {}
    for name, frame_indices in recording.sample_frames(len(recording.frames)).items():
        shared_indices = sample_evenly(sorted(scans.keys() & frame_indices), max_count)
        indices_by_camera[name] = shared_indices
        if len(shared_indices) < min(max(len(scans), 1), max_count, len(frame_indices)):
            camera_scans = select_keyframes(
                frame_indices, max_count, lambda i: scans.get(i) or load_scan(i), shared_indices
            )
            indices_by_camera[name] = list(camera_scans)
            scans.update(camera_scans)
    return Keyframes(dict(sorted(scans.items())), indices_by_camera)


def select_keyframes(
    frame_indices: Sequence[int],
    max_count: int,
    load_scan: ScanLoader,
    preferred_indices: Sequence[int] = (),
) -> dict[int, Scan]:
    """Return the scans of up to `max_count` frames from distinct viewpoints, by frame index.

    After `preferred_indices`, frames are sampled evenly. Those that repeat a viewpoint, as when
    the rig is parked, are replaced by bisecting the intervals over which the viewpoint changes.
    """
    viewpoints: dict[int, int] = {}
    """By position in `frame_indices`: the position of the keyframe with the same viewpoint."""
    depth_maps: dict[int, Tensor] = {}
    scans: dict[int, Scan] = {}

    def try_frame(position: int) -> None:
        if position in viewpoints or len(scans) >= max_count:
            return
        viewpoints[position] = position
        if (scan := load_scan(frame_indices[position])) is None:
            return
        depth_map = _compute_range_map(scan)
        nearest = heapq.nsmallest(COMPARED_VIEWPOINT_COUNT, scans, lambda p: abs(p - position))
        same = find_same_viewpoint(depth_map, [depth_maps[p] for p in nearest], _RANGE_TOLERANCE)
        if same is None:
            depth_maps[position], scans[position] = depth_map, scan
        else:
            viewpoints[position] = nearest[same]

    positions = [bisect_left(frame_indices, index) for index in preferred_indices]
    positions += sample_evenly(range(len(frame_indices)), max_count - len(positions))
    for position in [*positions, 0, len(frame_indices) - 1]:
        try_frame(position)
    while len(scans) < max_count and len(viewpoints) < _MAX_LOADS_PER_KEYFRAME * max_count + 2:
        intervals = [
            (viewpoints[start] != viewpoints[end], end - start, start)
            for start, end in pairwise(sorted(viewpoints))
            if end - start > 1
        ]
        if not intervals:
            break
        _, length, start = max(intervals)
        try_frame(start + length // 2)
    return {frame_indices[position]: scans[position] for position in sorted(scans)}


def has_same_viewpoint(first: Scan, second: Scan) -> bool:
    depth_maps = _compute_range_map(first), _compute_range_map(second)
    return find_same_viewpoint(depth_maps[0], [depth_maps[1]], _RANGE_TOLERANCE) is not None


def label_rig_positions(scans: Sequence[Scan]) -> list[int]:
    """Return a label for each raw scan, from 0: the same where the rig had the same pose.

    Unlike `has_same_viewpoint`, it judges by the static background, whatever moves before it.
    """
    if not scans:
        return []
    rotation = estimate_ground_frame([s.points - s.origin for s in scans]).compute_rotation()
    references: deque[_PositionReference] = deque(maxlen=COMPARED_VIEWPOINT_COUNT)
    labels: list[int] = []
    for scan in scans:
        image = build_range_image(scan, rotation, measure_beam_gap_rad(scan, rotation))
        matches = [
            (ratio, reference)
            for reference in references
            if (ratio := reference.background.measure_static_ratio(image)) > _MIN_STATIC_RATIO
        ]
        if matches:
            label = max(matches, key=lambda match: match[0])[1].label
        else:
            label = max(labels, default=-1) + 1
        labels.append(label)
        # Further references see behind the first one's objects. They must match it themselves,
        # or a rig that creeps would keep its label forever.
        if not matches or any(item.is_first and item.label == label for _, item in matches):
            references.append(
                _PositionReference(Background.from_scan(scan, image), label, not matches)
            )
    return labels


def _find_most_complete_frames(recording: Recording, max_count: int) -> list[int]:
    """Return the frames that have at least as many cameras as any other of their interval.

    The frames with images are split into `max_count` intervals.
    """
    camera_counts = {
        index: count
        for index, frame in enumerate(recording.frames)
        if (count := len(frame.images.keys() & recording.rig.cameras))
    }
    intervals: dict[int, list[int]] = defaultdict(list)
    for position, index in enumerate(camera_counts):
        intervals[position * max_count // len(camera_counts)].append(index)
    candidates = []
    for indices in intervals.values():
        max_camera_count = max(camera_counts[index] for index in indices)
        candidates += [index for index in indices if camera_counts[index] == max_camera_count]
    return candidates


def _compute_range_map(scan: Scan) -> Tensor:
    """Return the mean log range in each direction."""
    rays = (scan.points - scan.origin)[:: len(scan.points) // _RANGE_SAMPLE_SIZE + 1]
    ranges = rays.norm(dim=1).clamp_min(1e-3)
    azimuths = (rays[:, 1].atan2(rays[:, 0]) / math.tau + 0.5) * _AZIMUTH_CELL_COUNT
    elevations = (rays[:, 2] / ranges + 1) / 2 * _ELEVATION_CELL_COUNT
    rows = elevations.long().clamp(0, _ELEVATION_CELL_COUNT - 1)
    cells = rows * _AZIMUTH_CELL_COUNT + azimuths.long() % _AZIMUTH_CELL_COUNT
    return compute_depth_map(cells, ranges, _ELEVATION_CELL_COUNT * _AZIMUTH_CELL_COUNT, "mean")
