"""The error of a polynomial through measured poses.

The true path is modelled as sinusoids in two bands: manoeuvres, which change the speed and the
heading, and the suspension's vibration. The error is the part that the polynomial misses.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

_FREQUENCIES_HZ = torch.tensor([[0.1, 0.15, 0.2, 0.25], [0.4, 0.8, 1.2, 1.7]], dtype=torch.float64)
"""Of manoeuvres and of vibration."""
_MIN_AMPLITUDES = torch.tensor([[0.005] * 3 + [0.05] * 3, [0.0007] * 3 + [0.003] * 3]).double()
"""Root mean squares in radians and metres, for a path whose measured accelerations are zero."""
_LATERAL_LEVER_S = 0.5


@dataclass(frozen=True)
class MotionUncertainty:
    sample_times_s: tuple[float, ...]
    """The times of the measured poses, from that of the identity pose."""
    sample_sigmas: Tensor
    """(K, 6) standard deviations of each of them, in radians and metres."""
    amplitudes: Tensor = field(default_factory=_MIN_AMPLITUDES.clone)
    """(2, 6) root mean squares of the manoeuvres and of the vibration."""
    origin_s: float = 0.0
    """The time that the motion has been advanced to."""

    def with_accelerations(
        self, accelerations: Tensor, velocity: Tensor, up_axis: Tensor
    ) -> MotionUncertainty:
        """Set the amplitudes from the (6,) root mean square of such polynomials' accelerations."""
        interval_s = sum(map(abs, self.sample_times_s)) / len(self.sample_times_s)
        second_differences = 2 - 2 * (math.tau * _FREQUENCIES_HZ * interval_s).cos()
        gains = second_differences.square().mean(1, keepdim=True).sqrt() / interval_s**2
        # Yaw and horizontal translation are manoeuvres; roll, pitch and height are vibration.
        manoeuvre_ratios = torch.cat([up_axis**2, 1 - up_axis**2]).clamp(0, 1)
        ratios = torch.stack([manoeuvre_ratios, 1 - manoeuvre_ratios]).sqrt()
        amplitudes = (ratios * accelerations / gains).hypot(_MIN_AMPLITUDES)
        # An oscillation of the heading also displaces the rig across its direction of travel.
        yaw_rad = (amplitudes[0, :3] * up_axis).norm()
        lateral_m = _LATERAL_LEVER_S * yaw_rad * torch.linalg.cross(up_axis, velocity[3:])
        amplitudes[0, 3:] = amplitudes[0, 3:].hypot(lateral_m)
        return replace(self, amplitudes=amplitudes)

    def compute_pose_sigmas(self, time_s: float) -> Tensor:
        """Return (6,) standard deviations of the motion over `time_s` from `origin_s`."""
        sample_times_s = torch.tensor(self.sample_times_s, dtype=torch.float64)
        ends_s = sample_times_s.new_tensor([self.origin_s, self.origin_s + time_s])
        powers = torch.arange(1, len(sample_times_s) + 1)
        sample_weights = torch.linalg.solve(
            (sample_times_s[:, None] ** powers).T, (ends_s[:, None] ** powers).diff(dim=0)[0]
        )
        rates = 1j * math.tau * _FREQUENCIES_HZ[..., None]
        interpolated = ((rates * sample_times_s).expm1() * sample_weights).sum(-1)
        errors = (rates * ends_s).exp().diff()[..., 0] - interpolated
        variances = errors.abs().square().mean(1) @ self.amplitudes.square()
        variances += sample_weights.square() @ self.sample_sigmas.square()
        sigmas: Tensor = variances.sqrt()
        return sigmas
