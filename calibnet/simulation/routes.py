"""Routes of a simulated vehicle, each with the street that it follows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.integrate import cumulative_simpson
from scipy.interpolate import CubicSpline
from torch import Tensor

from calibnet.geometry import poses
from calibnet.simulation import layouts
from calibnet.simulation.roads import Road, build_curved_street
from calibnet.simulation.shapes import Array, Shapes

_HALF_LENGTH_M, _BRAKING_M, _HEIGHT_M = 95.0, 15.0, 1.8
_SPEED_PERIOD_S, _WEAVE_M = 9.0, 55.0
_TURN_SHARPNESS = 3.0
_STREET_MARGIN_M = 60.0
"""The street extends this far beyond both ends of a drive."""
_SWAY_FREQUENCIES_HZ = ((0.9, 1.7), (1.15, 1.9), (1.3, 1.55))
"""Two sinusoids each for roll, pitch and height."""
_BOUNCE_M_PER_DEG = 0.04


@dataclass(frozen=True)
class Route:
    """Back and forth along a straight street."""

    speed_m_s: tuple[float, float] = (5.0, 15.0)
    """The speed oscillates between these limits."""
    weave_m: float = 1.4
    """Amplitude of the lateral oscillation."""

    def compute_world_from_vehicle(self, times_s: Tensor) -> Tensor:
        """At the street's end the vehicle slows and reverses, so a drive has no length limit."""
        (min_speed, max_speed), rate = self.speed_m_s, math.tau / _SPEED_PERIOD_S
        distance_m = (
            _BRAKING_M
            + (min_speed + max_speed) / 2 * times_s
            + (max_speed - min_speed) / 2 / rate * (rate * times_s).sin()
        )
        lap = (distance_m + _BRAKING_M) % (4 * _HALF_LENGTH_M) - _BRAKING_M
        # A triangle wave, whose corners are rounded by parabolas.
        x = _HALF_LENGTH_M - _smooth_abs(lap - 2 * _HALF_LENGTH_M) + _smooth_abs(lap) - lap
        phase, amplitude_m = math.tau * x / _WEAVE_M, self.weave_m
        heading = (amplitude_m * math.tau / _WEAVE_M * phase.cos()).atan()
        sway = 0.006 * amplitude_m * torch.stack([phase.sin(), (0.7 * phase).cos()], -1)
        position = torch.stack([x, amplitude_m * phase.sin(), torch.full_like(x, _HEIGHT_M)], -1)
        return poses.rigid(poses.rotation_zyx(torch.cat([sway, heading[..., None]], -1)), position)

    def build_street(self, shapes: Shapes, duration_s: float) -> Road:
        layouts.build_street(shapes, 1)
        return Road(
            lambda distances_m: distances_m[..., None] * np.array([1.0, 0, 0]),
            start_m=-layouts.STREET_END_M,
            end_m=layouts.STREET_END_M,
        )


@dataclass(frozen=True)
class WindingRoute:
    """Along a street that turns left and right in alternation, with suspension motion."""

    speed_m_s: tuple[float, float] = (4.0, 13.0)
    """In the turns, and halfway between them. Both are positive."""
    turn_deg: float = 80.0
    """The change of heading in each turn, at most 100°. The first is to the left if positive."""
    turn_spacing_m: float = 80.0
    first_turn_m: float = 40.0
    """Distance from the start to the first turn."""
    sway_deg: float = 0.2
    """Peak roll and pitch of the body, which oscillates at 1 to 2 Hz."""

    def compute_world_from_vehicle(self, times_s: Tensor) -> Tensor:
        times = times_s.double().numpy()
        x, y, heading = np.moveaxis(self._locate(self._compute_distances_m(times)), -1, 0)
        phases = math.tau * times[..., None, None] * np.array(_SWAY_FREQUENCIES_HZ)
        roll_deg, pitch_deg, bounce = np.moveaxis(self.sway_deg * np.sin(phases).mean(-1), -1, 0)
        angles = np.stack([np.radians(roll_deg), np.radians(pitch_deg), heading], -1)
        position = np.stack([x, y, _HEIGHT_M + _BOUNCE_M_PER_DEG * bounce], -1)
        return poses.rigid(poses.rotation_zyx(torch.from_numpy(angles)), torch.from_numpy(position))

    def build_street(self, shapes: Shapes, duration_s: float) -> Road:
        length_m = float(self._compute_distances_m(np.array(duration_s)))
        road = Road(self._locate, -_STREET_MARGIN_M, length_m + _STREET_MARGIN_M)
        build_curved_street(shapes, road)
        return road

    def _locate(self, distances_m: Array) -> Array:
        return _evaluate_periodic(self._splines[0], distances_m)

    def _compute_distances_m(self, times_s: Array) -> Array:
        return _evaluate_periodic(self._splines[1], times_s)

    @cached_property
    def _splines(self) -> tuple[CubicSpline, CubicSpline]:
        """Over two turns: x, y and heading by distance, and distance by time."""
        distances_m = np.linspace(0, 2 * self.turn_spacing_m, 1025)
        wave = np.sin(math.pi * (distances_m - self.first_turn_m) / self.turn_spacing_m)
        heading = math.radians(self.turn_deg) / 2 * np.tanh(_TURN_SHARPNESS * wave)
        min_speed, max_speed = self.speed_m_s
        speeds_m_s = min_speed + (max_speed - min_speed) * wave**2
        rates = np.stack([np.cos(heading), np.sin(heading), 1 / speeds_m_s])
        x, y, times_s = cumulative_simpson(rates, x=distances_m, initial=0)
        centreline = CubicSpline(distances_m, np.column_stack([x, y, heading]))
        return centreline, CubicSpline(times_s, distances_m)


def _evaluate_periodic(spline: CubicSpline, arguments: Array) -> Array:
    """Continue a spline that starts at 0 periodically, adding its increment for each period."""
    period_counts, remainders = np.divmod(arguments, spline.x[-1])
    increment = np.diff(spline(spline.x[[0, -1]]), axis=0)[0]
    return np.asarray(spline(remainders) + np.multiply.outer(period_counts, increment))


def _smooth_abs(metres: Tensor) -> Tensor:
    """Return the absolute value, with a parabola in place of its corner."""
    parabola = (metres.square() / _BRAKING_M + _BRAKING_M) / 2
    return torch.where(metres.abs() < _BRAKING_M, parabola, metres.abs())
