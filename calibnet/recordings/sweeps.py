"""Point times for scans that have none, and whose sweep does not face forward at its stamp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from calibnet.geometry.rig import SweepStamp
from calibnet.recordings.recording import Frame, Recording, Scan, measure_interval_s

MAX_SWEEP_PERIOD_S = 0.1
"""A longer interval between scans is taken for scans that were left out."""
_MAX_BEAM_OFFSET = 15 / 360
"""The beams of one firing differ in azimuth by less than this fraction of a turn."""
_MIN_ORDERED_FRACTION = 0.98
_MIN_LATENCY_S = 1e-4
"""A converted bag has the stamps as its log times, which then say nothing."""


def estimate_period_s(stamps_s: Sequence[float | None]) -> float:
    return min(measure_interval_s(stamps_s) or MAX_SWEEP_PERIOD_S, MAX_SWEEP_PERIOD_S)


def detect_stamp(
    points: Tensor, latency_s: float = 0.0, period_s: float = MAX_SWEEP_PERIOD_S
) -> SweepStamp | None:
    """Recognize points in firing order that make one clockwise turn from straight ahead.

    RoboSense's and Ouster's drivers stamp such a sweep at its first point. That is impossible
    if it reached the recorder less than a period after its stamp: then the stamp is the last's.
    """
    points = points[points.isfinite().all(1) & points[:, :2].any(1)]
    if not _is_one_turn(compute_phases(points, start_rad=0.0)):
        return None
    return "last_point" if _MIN_LATENCY_S < latency_s < 0.9 * period_s else "first_point"


def add_point_times(recording: Recording) -> Recording:
    """Apply each LiDAR's `stamp` setting to the scans that have no times of their own."""
    rig, lidars = recording.rig, dict(recording.lidars)
    for name in lidars.keys() & rig.lidars:
        frames = _add_times(lidars[name].frames, rig.lidars[name].stamp, rig.lidars[name].start_deg)
        lidars[name] = replace(lidars[name], frames=frames)
    frames = _add_times(recording.frames, rig.lidar_stamp, rig.lidar_start_deg)
    if frames is recording.frames and not lidars:
        return recording
    return replace(recording, frames=frames, lidars=lidars)


def _add_times(
    frames: Sequence[Frame], stamp: SweepStamp | None, start_deg: float | None
) -> Sequence[Frame]:
    if stamp in (None, "forward"):
        return frames
    period_s = estimate_period_s([frame.lidar_stamp_s for frame in frames])
    sweep = start_deg or 0.0, -period_s if stamp == "last_point" else 0.0, period_s
    return [replace(frame, scan=partial(_load_timed_scan, frame.scan, *sweep)) for frame in frames]


def _load_timed_scan(
    load_scan: Callable[[], Scan], start_deg: float, start_s: float, period_s: float
) -> Scan:
    scan = load_scan()
    if scan.times_s is not None:
        return scan
    phases = compute_phases(scan.points - scan.origin, math.radians(start_deg))
    return replace(scan, times_s=start_s + period_s * unwrap_phases(phases))


def compute_phases(points: Tensor, start_rad: float) -> Tensor:
    """Return each point's fraction of a turn from the azimuth `start_rad`, clockwise about z."""
    return ((start_rad - torch.atan2(points[:, 1], points[:, 0])) / math.tau).remainder(1)


def unwrap_phases(phases: Tensor) -> Tensor:
    """If the points make one turn in firing order, let that order decide at the turn's ends."""
    return _unwrap_ends(phases).clamp(0, 1) if _is_one_turn(phases) else phases


def measure_ordered_turn(phases: Tensor) -> float | None:
    """Return the last point's phase, or None unless the phases increase as in firing order."""
    if len(phases) < 2:
        return None
    phases = _unwrap_ends(phases)
    is_in_order = phases.cummax(0).values - phases < 2 * _MAX_BEAM_OFFSET
    return float(phases[-1]) if is_in_order.float().mean() > _MIN_ORDERED_FRACTION else None


def _unwrap_ends(phases: Tensor) -> Tensor:
    """Beams with an azimuth offset cross the start of the turn in the first and last firings."""
    is_early = torch.arange(len(phases)) < len(phases) // 2
    is_before_start = is_early & (phases > 1 - _MAX_BEAM_OFFSET)
    is_after_end = ~is_early & (phases < _MAX_BEAM_OFFSET)
    return phases - is_before_start.float() + is_after_end.float()


def _is_one_turn(phases: Tensor) -> bool:
    last_phase = measure_ordered_turn(phases)
    if last_phase is None or last_phase < 1 - _MAX_BEAM_OFFSET:
        return False
    return not _MAX_BEAM_OFFSET < phases[0] <= 1 - _MAX_BEAM_OFFSET
