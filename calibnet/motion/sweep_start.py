"""The azimuth at which sweeps start, for scans whose points have no times."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from calibnet.motion.deskewing import SweepModel
from calibnet.motion.odometry import load_neighbours
from calibnet.motion.sweep_seam import find_seam
from calibnet.recordings.recording import Recording, Scan, sample_evenly
from calibnet.recordings.sweeps import compute_phases, measure_ordered_turn

_MIN_SCAN_COUNT, _MAX_SCAN_COUNT = 4, 24
"""Only firing order is trusted in fewer scans."""
_SAMPLED_POINT_COUNT = 2000
_MIN_ORDERED_SCAN_RATIO = 0.8
_MIN_ORDERED_TURN, _MIN_WHOLE_TURN = 0.25, 0.92
_MAX_START_SPREAD_RAD = math.radians(2)
_MIN_RING_COUNT, _MIN_RING_STEP_RATIO = 4, 0.95
_SECTOR_COUNT = 36


def measure_sweep_start(
    sweep: SweepModel, recording: Recording, scans: Mapping[int, Scan]
) -> SweepModel:
    """Return `sweep` with the start that the raw `scans` show, or unchanged if none is clear.

    The evidence is tried in order of reliability: firing order, the seam, and the order of rings.
    """
    if any(scan.times_s is not None for scan in scans.values()):
        return sweep
    sampled_scans = dict(sample_evenly(list(scans.items()), _MAX_SCAN_COUNT))
    for direction in (1.0, -1.0):
        if ordered_sweep := _measure_firing_order(sweep, list(sampled_scans.values()), direction):
            return ordered_sweep
    if len(sampled_scans) < _MIN_SCAN_COUNT:
        return sweep
    if seam := find_seam(_load_consecutive_rays(sweep, recording, sampled_scans)):
        measured_sweep = sweep.with_start(seam.azimuth_rad)
        return replace(measured_sweep, measured_direction=seam.direction)
    start_rad = _measure_ring_start(sweep, list(sampled_scans.values()))
    return sweep if start_rad is None else sweep.with_start(start_rad)


def _measure_firing_order(
    sweep: SweepModel, scans: Sequence[Scan], direction: float
) -> SweepModel | None:
    """Return None unless the points are listed in the order of one turn in this direction."""
    starts_rad, turns = [], []
    for scan in scans:
        rays = sweep.compute_rays(scan[:: len(scan.points) // _SAMPLED_POINT_COUNT + 1], direction)
        first_rad = float(rays[0, 1].atan2(rays[0, 0]))
        turn = measure_ordered_turn(compute_phases(rays, first_rad))
        if turn is not None and turn > _MIN_ORDERED_TURN:
            # The start is taken to be in the middle of any sector without points.
            starts_rad.append(direction * (first_rad + math.pi * max(1 - turn, 0)))
            turns.append(turn)
    if len(turns) < _MIN_ORDERED_SCAN_RATIO * len(scans):
        return None
    (start_rad, spread_rad), turn = _average_angles(starts_rad), float(np.median(turns))
    is_whole_turn = turn > _MIN_WHOLE_TURN
    change_rad = abs(math.remainder(start_rad - sweep.start_rad, math.tau))
    if not is_whole_turn and change_rad < math.pi * (1 - turn):
        return sweep  # Its start is in that sector too.
    return replace(
        sweep.with_start(start_rad),
        measured_direction=direction,
        is_in_firing_order=True,
        has_drifting_start=is_whole_turn and spread_rad > _MAX_START_SPREAD_RAD,
    )


def _load_consecutive_rays(
    sweep: SweepModel, recording: Recording, scans: Mapping[int, Scan]
) -> Iterator[tuple[Tensor, Tensor]]:
    # Every third scan comes first, so that an early result still rests on the whole recording.
    indices = list(scans)
    for index in indices[::3] + indices[1::3] + indices[2::3]:
        for later in load_neighbours(recording, index, [1], 1.5 * sweep.period_s).values():
            yield sweep.compute_rays(scans[index]), sweep.compute_rays(later)


def _measure_ring_start(sweep: SweepModel, scans: Sequence[Scan]) -> float | None:
    """Return the start of scans that list one whole clockwise turn for each beam.

    Anticlockwise rings are no evidence: KITTI's files list a clockwise scanner's points so.
    """
    if sweep.vehicle_from_lidar[2, 2] < 1 / 2:
        return None
    ends_rad = []
    for scan in scans:
        phases = compute_phases(sweep.compute_rays(scan), 0.0)
        steps = (phases.diff() + 0.5).remainder(1) - 0.5
        sector_count = int((phases * _SECTOR_COUNT).long().bincount().count_nonzero())
        if (
            (steps > 0).float().mean() < _MIN_RING_STEP_RATIO
            or steps.sum() < _MIN_RING_COUNT
            or sector_count < _MIN_WHOLE_TURN * _SECTOR_COUNT
        ):
            return None
        ends_rad.append((-math.tau * phases[[0, -1]]).tolist())
    # The highest beam misses the sky, so only one end of the list need be at the start.
    averages = [_average_angles(angles_rad) for angles_rad in zip(*ends_rad, strict=True)]
    start_rad, spread_rad = min(averages, key=lambda average: average[1])
    return start_rad if spread_rad < _MAX_START_SPREAD_RAD else None


def _average_angles(angles_rad: Sequence[float]) -> tuple[float, float]:
    """Return the angle that is nearest to the others, and their median distance from it."""
    phasors = np.exp(1j * np.array(angles_rad))
    distances_rad = np.abs(np.angle(phasors[:, None] / phasors))
    index = distances_rad.sum(1).argmin()
    return float(np.angle(phasors[index])), float(np.median(distances_rad[index]))
