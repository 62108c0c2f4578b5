"""The rig's motion: along a whole recording, and around one scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from calibnet.geometry import poses

LEVER_ARM_M = 10.0
"""A rotation is compared with a translation by how far it moves a point at this distance."""
_MAX_POSE_GAP_S = 0.6
_VIBRATION_FREQUENCIES_HZ = (0.3, 1.0, 1.5, 2.0)
_VEHICLE_VIBRATION = (0.0015, 0.0015, 0.0015, 0.008, 0.008, 0.008)


@dataclass(frozen=True)
class MotionUncertainty:
    """The errors of a `Motion` that interpolates measured poses."""

    sample_times_s: tuple[float, ...]
    """The times of those poses, from the scan's stamp, without 0."""
    sample_sigmas: Tensor
    """(6,) standard deviation of each of them, in radians and metres."""
    vibration: Tensor = field(default_factory=lambda: torch.tensor(_VEHICLE_VIBRATION).double())
    """(6,) root mean square of the oscillation about a smooth path, in radians and metres."""
    origin_s: float = 0.0
    """The time from the scan's stamp that the motion has been advanced to."""

    def compute_pose_sigmas(self, time_s: float) -> Tensor:
        sample_times_s = torch.tensor(self.sample_times_s, dtype=torch.float64)
        ends_s = sample_times_s.new_tensor([self.origin_s, self.origin_s + time_s])
        powers = torch.arange(1, len(sample_times_s) + 1)
        sample_weights = torch.linalg.solve(
            (sample_times_s[:, None] ** powers).T, (ends_s[:, None] ** powers).diff(dim=0)[0]
        )
        # The part of a sinusoid of unit amplitude that the polynomial does not reproduce.
        rates = 1j * math.tau * sample_times_s.new_tensor(_VIBRATION_FREQUENCIES_HZ)[:, None]
        interpolated = ((rates * sample_times_s).expm1() * sample_weights).sum(1)
        errors = (rates * ends_s).exp().diff()[:, 0] - interpolated
        interpolation_sigmas = self.vibration * errors.abs().square().mean().sqrt()
        return interpolation_sigmas.hypot(self.sample_sigmas * sample_weights.norm())


@dataclass(frozen=True)
class Motion:
    """The LiDAR's pose at time t after its scan's stamp is exp(velocity·t + acceleration·t²/2)."""

    velocity: Tensor = field(default_factory=lambda: torch.zeros(6, dtype=torch.float64))
    """(6,) twist [ω, v] per second, in the LiDAR frame."""
    acceleration: Tensor = field(default_factory=lambda: torch.zeros(6, dtype=torch.float64))
    uncertainty: MotionUncertainty | None = None
    """None if the motion is exact."""

    @classmethod
    def from_poses(cls, times_s: Sequence[float], scan_from_others: Tensor) -> Motion:
        """Interpolate one other pose, or two, which also determine the acceleration."""
        times = torch.tensor(times_s, dtype=torch.float64)
        twists = poses.log(scan_from_others)
        if len(times) == 1:
            return cls(twists[0] / times[0])
        velocity, acceleration = torch.linalg.solve(torch.stack([times, times**2 / 2], 1), twists)
        return cls(velocity, acceleration)

    @property
    def speed_m_s(self) -> float:
        return float(self.velocity[3:].norm())

    def compute_pose(self, time_s: float) -> Tensor:
        """Return `scan_from_lidar` at `time_s` after the scan's stamp."""
        return poses.exp(time_s * (self.velocity + self.acceleration * time_s / 2))

    def compute_pose_sigmas(self, time_s: float) -> Tensor:
        """Return the (6,) standard deviations of `compute_pose`: [rad, m] in the LiDAR frame."""
        if self.uncertainty is None:
            return torch.zeros(6, dtype=torch.float64)
        return self.uncertainty.compute_pose_sigmas(time_s)

    def advance(self, time_s: float) -> Motion:
        """Return the motion around `time_s` after the scan's stamp."""
        uncertainty = self.uncertainty
        if uncertainty is not None:
            uncertainty = replace(uncertainty, origin_s=uncertainty.origin_s + time_s)
        return Motion(self.velocity + time_s * self.acceleration, self.acceleration, uncertainty)

    def compensate_points(self, points: Tensor, times_s: Tensor) -> Tensor:
        """Transform (N, 3) points, each measured at its own time, into the frame at time 0."""
        times = times_s[:, None]
        twists = times * (self.velocity.to(points) + self.acceleration.to(points) * times / 2)
        rotations = twists[:, :3].contiguous()
        # The series of the exponential, to the third order.
        first_order = torch.linalg.cross(rotations, points) + twists[:, 3:]
        remainder = first_order / 2 + torch.linalg.cross(rotations, first_order) / 6
        return points + first_order + torch.linalg.cross(rotations, remainder)

    def compute_point_velocities(self, points: Tensor, time_s: float) -> Tensor:
        """Return the (N, 3) velocities of static points relative to the LiDAR, in m/s."""
        twist = (self.velocity + self.acceleration * time_s).to(points)
        return torch.linalg.cross(points, twist[None, :3]) - twist[3:]


@dataclass(frozen=True)
class Trajectory:
    """Odometry that a recording provides."""

    stamps_s: Tensor
    """(K,) float64, increasing, on the LiDAR's clock."""
    world_from_lidar: Tensor
    """(K, 4, 4) float64."""

    def interpolate_pose(self, stamp_s: float) -> Tensor | None:
        """Return None unless two poses at most 0.6 s apart enclose `stamp_s`."""
        next_index = int(torch.searchsorted(self.stamps_s, stamp_s, right=True))
        if next_index == len(self.stamps_s) and stamp_s == float(self.stamps_s[-1]):
            next_index -= 1
        if not 0 < next_index < len(self.stamps_s):
            return None
        start_s, end_s = self.stamps_s[next_index - 1 : next_index + 1].tolist()
        if not 0 < end_s - start_s <= _MAX_POSE_GAP_S:
            return None
        start, end = self.world_from_lidar[next_index - 1 : next_index + 1]
        twist = poses.log(poses.inverse(start) @ end)
        return start @ poses.exp(twist * (stamp_s - start_s) / (end_s - start_s))

    def estimate_motion(self, stamp_s: float, interval_s: float = 0.1) -> Motion | None:
        world_from_scan = self.interpolate_pose(stamp_s)
        world_from_others = {
            time_s: pose
            for time_s in (-interval_s, interval_s)
            if (pose := self.interpolate_pose(stamp_s + time_s)) is not None
        }
        if world_from_scan is None or not world_from_others:
            return None
        others = poses.inverse(world_from_scan) @ torch.stack(list(world_from_others.values()))
        return Motion.from_poses(list(world_from_others), others)


def scale_twists_to_metres(twists: Tensor) -> Tensor:
    """Return (..., 6) twists with their rotations multiplied by `LEVER_ARM_M`."""
    return twists * twists.new_tensor([LEVER_ARM_M] * 3 + [1] * 3)


def make_uniform_twist(metres: float, degrees: float) -> Tensor:
    """Return a (6,) twist with these magnitudes on every axis."""
    return torch.tensor([math.radians(degrees)] * 3 + [metres] * 3, dtype=torch.float64)


def measure_twist(twist: Tensor) -> tuple[float, float]:
    """Return the magnitudes of a twist's translation and rotation, in metres and degrees."""
    return float(twist[3:6].norm()), math.degrees(twist[:3].norm())
