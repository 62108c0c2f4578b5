"""Compensating a scan for the rig's motion during its sweep."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from calibnet.geometry.motion import Motion
from calibnet.geometry.precision import multiply_matrices
from calibnet.recordings.recording import Scan
from calibnet.recordings.sweeps import MAX_SWEEP_PERIOD_S, compute_phases, unwrap_phases

FORWARD_START_RAD = math.radians(20)
"""A sweep that starts nearer to forward faces forward at both of its ends."""
_MIN_AXIS_COSINE = math.cos(math.radians(1))


@dataclass(frozen=True)
class SweepModel:
    """When a scan's points were measured.

    If points have no times, the scanner rotates clockwise from `start_rad`, and the scan's stamp
    is the middle of that sweep. By default it then faces forward.
    """

    direction: float = 1.0
    """Multiplies those times: 1 for raw scans, 0 for compensated ones, -1 for anticlockwise."""
    period_s: float = MAX_SWEEP_PERIOD_S
    vehicle_from_lidar: Tensor = field(default_factory=lambda: torch.eye(3))
    """(3, 3) whose rows are forward, left and up."""
    start_rad: float = math.pi
    """The azimuth at which a sweep starts and ends, anticlockwise from forward."""
    is_start_measured: bool = False
    measured_direction: float | None = None
    """The direction of rotation, 1 or -1, if the scans show it."""
    is_in_firing_order: bool = False
    has_drifting_start: bool = False
    """Whether each scan starts at its own first point, rather than at `start_rad`."""

    def with_start(self, start_rad: float) -> SweepModel:
        return replace(self, start_rad=start_rad, is_start_measured=True)

    @property
    def forward_time_s(self) -> float:
        """From the middle of a sweep to when it faces forward, which a stated offset refers to."""
        if self.has_drifting_start:
            return 0.0
        sign = self.measured_direction or 1.0
        # A sweep that starts just past forward is taken to face forward before it, not at its end.
        phase = (sign * self.start_rad + FORWARD_START_RAD) % math.tau / math.tau
        phase -= FORWARD_START_RAD / math.tau
        return self.direction * (phase - 0.5) * sign * self.period_s

    def compute_point_times(self, scan: Scan) -> Tensor:
        """Return (N,) seconds from the scan's stamp, for a direction of 1."""
        if scan.times_s is not None:
            return scan.times_s
        sign = self.measured_direction or 1.0
        rays = self.compute_rays(scan, sign)
        start_rad = (
            float(rays[0, 1].atan2(rays[0, 0]))
            if self.has_drifting_start
            else sign * self.start_rad
        )
        phases = compute_phases(rays, start_rad)
        if self.is_in_firing_order:
            phases = unwrap_phases(phases)
        return (phases - 0.5) * (sign * self.period_s)

    def compute_rays(self, scan: Scan, sign: float = 1.0) -> Tensor:
        """Return (N, 3) from the scanner, in the vehicle's axes; a `sign` of -1 mirrors left."""
        axes = self.vehicle_from_lidar.float() * torch.tensor([[1], [sign], [1]])
        return multiply_matrices(axes, (scan.points - scan.origin).T).T

    def compute_middle_time_s(self, scan: Scan) -> float:
        """Return the time from the scan's stamp to the middle of its sweep."""
        if scan.times_s is None:
            return 0.0
        return self.direction * float(scan.times_s.min() + scan.times_s.max()) / 2

    def deskew_points(self, scan: Scan, motion: Motion, time_s: float = 0.0) -> Tensor:
        """Return the points as at `time_s` after the stamp, given the motion around that time."""
        if not self.direction:
            return scan.points
        times_s = self.direction * self.compute_point_times(scan) - time_s
        return motion.compensate_points(scan.points, times_s)

    def deskew_scan(self, scan: Scan, motion: Motion) -> Scan:
        """Return the scan as at its stamp, with the times of `compute_point_times`."""
        scan = replace(scan, times_s=self.compute_point_times(scan))
        return replace(scan, points=self.deskew_points(scan, motion))


@dataclass(frozen=True)
class RigSweep:
    """A measured sweep in the terms of the rig file."""

    lidar_stamp: Literal["first_point", "last_point"]
    lidar_start_deg: float
    time_offset_change_s: float
    """Add this to each camera's time offset, to keep the geometry of the `SweepModel`."""


def convert_to_rig_sweep(
    sweep: SweepModel, lidar_stamp: Literal["first_point", "last_point"]
) -> RigSweep | None:
    """Return None unless the start was measured and a rig file can state the sweep.

    It can state only raw scans that turn clockwise about the LiDAR's z from a constant azimuth.
    """
    forward, left, up = sweep.vehicle_from_lidar
    is_clockwise_about_z = sweep.direction * float(up[2]) > _MIN_AXIS_COSINE
    if not sweep.is_start_measured or sweep.has_drifting_start or not is_clockwise_about_z:
        return None
    x, y, _ = (math.cos(sweep.start_rad) * forward + math.sin(sweep.start_rad) * left).tolist()
    middle_s = sweep.period_s / 2 if lidar_stamp == "first_point" else -sweep.period_s / 2
    return RigSweep(lidar_stamp, math.degrees(math.atan2(y, x)), middle_s)


def list_scan_directions(
    scans: Iterable[Scan], is_compensated: bool, measured_direction: float | None = None
) -> tuple[float, ...]:
    """Return the possible values of `SweepModel.direction`, the most likely first."""
    if is_compensated:
        return (0.0,)
    if measured_direction:
        return (measured_direction, 0.0)
    has_times = all(scan.times_s is not None for scan in scans)
    return (1.0, 0.0) if has_times else (1.0, 0.0, -1.0)


def make_straight_motion(speed_m_s: float) -> Motion:
    """Return constant travel along the LiDAR's x axis."""
    return Motion(torch.tensor([0, 0, 0, speed_m_s, 0, 0], dtype=torch.float64))
