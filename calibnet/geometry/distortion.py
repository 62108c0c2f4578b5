"""The polynomial that maps an undistorted image point to its distorted position."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

_MAX_RADIUS = 12.0
"""Largest undistorted radius that is used. For a pinhole it corresponds to 85°."""
_MIN_DETERMINANT = 1e-3
_NEWTON_ITERATIONS = 20


@dataclass(frozen=True)
class Distortion:
    """With s = x² + y²: (x, y)·radial(s)/divisor(s), plus OpenCV's tangential and prism terms.

    Coefficients are floats or 0-dimensional tensors.
    """

    radial: tuple[float, ...]
    """Coefficients of s, s², and so on; the constant term is 1."""
    divisor: tuple[float, ...] = ()
    tangential: tuple[float, ...] = (0.0, 0.0)
    prism: tuple[float, ...] = ()
    """Four coefficients, or none."""

    def distort_points(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        (p1, p2), s = self.tangential, x * x + y * y
        scale = self._compute_ratio(s) + 2 * p2 * x + 2 * p1 * y
        shift_x, shift_y = s * p2, s * p1
        if self.prism:
            s1, s2, s3, s4 = self.prism
            shift_x, shift_y = shift_x + s * (s1 + s2 * s), shift_y + s * (s3 + s4 * s)
        return shift_x.addcmul(x, scale), shift_y.addcmul(y, scale)

    def compute_point_jacobian(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the entries of the 2 × 2 derivative of `distort_points`, in row-major order."""
        (p1, p2), s = self.tangential, x * x + y * y
        ratio, dratio_ds = self._compute_ratio(s), _evaluate_derivative(self.radial, s)
        if self.divisor:
            dratio_ds = dratio_ds - ratio * _evaluate_derivative(self.divisor, s)
            dratio_ds = dratio_ds / _evaluate_polynomial(self.divisor, s)
        scale = ratio + 2 * p2 * x + 2 * p1 * y
        dscale_dx, dscale_dy = 2 * (dratio_ds * x + p2), 2 * (dratio_ds * y + p1)
        shift_rate_x, shift_rate_y = s.new_zeros(()) + 2 * p2, s.new_zeros(()) + 2 * p1
        if self.prism:
            s1, s2, s3, s4 = self.prism
            shift_rate_x = shift_rate_x + 2 * s1 + 4 * s2 * s
            shift_rate_y = shift_rate_y + 2 * s3 + 4 * s4 * s
        return (
            scale.addcmul(x, dscale_dx + shift_rate_x),
            (y * shift_rate_x).addcmul_(x, dscale_dy),
            (x * shift_rate_y).addcmul_(y, dscale_dx),
            scale.addcmul(y, dscale_dy + shift_rate_y),
        )

    def compute_coefficient_jacobians(self, x: Tensor, y: Tensor) -> dict[str, list[Tensor]]:
        """Return, for each field, the (2, ...) derivative with respect to each coefficient."""
        s, zero = x * x + y * y, torch.zeros_like(x)
        scaled_point = torch.stack([x, y]) / _evaluate_polynomial(self.divisor, s)
        powers = list(accumulate([s] * max(len(self.radial), len(self.divisor)), torch.mul))
        prism_entries = [(s, zero), (s * s, zero), (zero, s), (zero, s * s)] if self.prism else []
        return {
            "radial": [scaled_point * power for power in powers[: len(self.radial)]],
            "divisor": [
                -self._compute_ratio(s) * power * scaled_point
                for power in powers[: len(self.divisor)]
            ],
            "tangential": [
                torch.stack([2 * x * y, s.addcmul(y, y, value=2)]),
                torch.stack([s.addcmul(x, x, value=2), 2 * x * y]),
            ],
            "prism": list(map(torch.stack, prism_entries)),
        }

    def _compute_ratio(self, s: Tensor) -> Tensor:
        ratio = _evaluate_polynomial(self.radial, s)
        return ratio / _evaluate_polynomial(self.divisor, s) if self.divisor else ratio

    def undistort_points(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the undistorted point within `max_radius`, or NaN if there is none."""
        ideal_x, ideal_y = torch.zeros_like(x), torch.zeros_like(y)
        for _ in range(_NEWTON_ITERATIONS):
            distorted_x, distorted_y = self.distort_points(ideal_x, ideal_y)
            error_x, error_y = x - distorted_x, y - distorted_y
            # On a GPU the test would cost more than the iterations that it saves.
            if x.is_cpu and not x.requires_grad and _is_converged(error_x.hypot(error_y)):
                break
            a, b, c, d = self.compute_point_jacobian(ideal_x, ideal_y)
            determinant = a * d - b * c
            previous_radius = ideal_x.hypot(ideal_y)
            ideal_x = ideal_x + (d * error_x - b * error_y) / determinant
            ideal_y = ideal_y + (a * error_y - c * error_x) / determinant
            # The Jacobian is singular at `max_radius`, so a step covers at most half the distance.
            radius_limit = (previous_radius + self.max_radius) / 2
            scale = (radius_limit / ideal_x.hypot(ideal_y)).clamp_max(1)
            ideal_x, ideal_y = ideal_x * scale, ideal_y * scale
        has_failed = ~(error_x.hypot(error_y) < 1e-4)
        return ideal_x.masked_fill(has_failed, math.nan), ideal_y.masked_fill(has_failed, math.nan)

    @cached_property
    def max_radius(self) -> float:
        """The undistorted radius up to which the polynomial is injective."""
        groups = self.radial, self.divisor, self.tangential, self.prism
        with torch.no_grad():
            return _find_max_radius(Distortion(*(tuple(map(float, group)) for group in groups)))


def _is_converged(errors: Tensor) -> bool:
    return not (errors > 8 * torch.finfo(errors.dtype).eps).any()


@lru_cache(256)
def _find_max_radius(distortion: Distortion) -> float:
    radii = torch.linspace(0, _MAX_RADIUS, 6001, dtype=torch.float64)
    angle_count = 16 if any(distortion.tangential + distortion.prism) else 1
    angles = torch.arange(angle_count, dtype=torch.float64)[:, None] * math.tau / angle_count
    a, b, c, d = distortion.compute_point_jacobian(radii * angles.cos(), radii * angles.sin())
    is_valid = (a * d - b * c > _MIN_DETERMINANT).all(0)
    is_valid &= _evaluate_polynomial(distortion.divisor, radii**2) > _MIN_DETERMINANT
    valid_count = int(is_valid.cumprod(0).sum())
    return float(radii[max(valid_count - 1, 1)])


def _evaluate_polynomial(coefficients: tuple[float, ...], s: Tensor) -> Tensor:
    total = s.new_zeros(())
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * s
    return total + 1


def _evaluate_derivative(coefficients: tuple[float, ...], s: Tensor) -> Tensor:
    total = s.new_zeros(())
    for power, coefficient in reversed(list(enumerate(coefficients, 1))):
        total = total * s + power * coefficient
    return total
