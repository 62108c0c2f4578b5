"""Camera models with distortion: an ideal projection, then a polynomial. Depth is the range."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry.distortion import Distortion
from calibnet.geometry.lenses import LINEAR_PARAMETER_COUNT, MIN_DEPTH_M, Lens

_MAX_FISHEYE_ANGLE_RAD = math.radians(150)

_Gradient = tuple[Tensor, Tensor, Tensor]
"""By a point's x, y and z."""


@dataclass(frozen=True)
class DistortedLens(Lens):
    distortion: tuple[float, ...]
    model: ClassVar[str]
    """The model's name in `rig.yaml`."""
    counts: ClassVar[tuple[int, ...]]
    """The valid lengths of `distortion`."""
    k1_index: ClassVar[int] = LINEAR_PARAMETER_COUNT
    """The index of k1 in `parameters`. k2 follows it."""

    @property
    @abstractmethod
    def _polynomial(self) -> Distortion: ...

    @abstractmethod
    def _project_ideal(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the undistorted x and y, and the mask of the model's field of view."""

    @abstractmethod
    def _compute_ideal_jacobian(self, points: Tensor) -> tuple[_Gradient, _Gradient]:
        """Return the derivatives of the undistorted x and y."""

    @abstractmethod
    def _unproject_ideal(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the unit ray of an undistorted point."""

    @abstractmethod
    def _compute_distortion_jacobians(self, points: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        """Return the (2, ...) derivative of the distorted point for each entry of `distortion`."""

    def can_project(self, points: Tensor) -> Tensor:
        return self._project_valid_points(points)[2]

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        x, y, is_valid = self._project_valid_points(points)
        x, y = self._polynomial.distort_points(x, y)
        # Stacking along the first dimension keeps each component contiguous for the solver.
        return torch.stack([x * self.fx + self.cx, y * self.fy + self.cy]).movedim(0, -1), is_valid

    def compute_point_jacobian(self, points: Tensor) -> Tensor:
        x, y, is_valid = self._project_valid_points(points)
        a, b, c, d = self._polynomial.compute_point_jacobian(x, y)
        dx, dy = self._compute_ideal_jacobian(_replace_invalid_points(points, is_valid))
        entries = [
            (by_x * dx[axis]).addcmul_(by_y, dy[axis])
            for by_x, by_y in ((a * self.fx, b * self.fx), (c * self.fy, d * self.fy))
            for axis in range(3)
        ]
        return torch.stack(entries).movedim(0, -1).unflatten(-1, (2, 3))

    def compute_parameter_jacobian(self, points: Tensor) -> Tensor:
        x, y, is_valid = self._project_valid_points(points)
        columns = self._compute_distortion_jacobians(
            _replace_invalid_points(points, is_valid), x, y
        )
        x, y = self._polynomial.distort_points(x, y)
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        entries = [x, zero, one, zero, *(column[0] * self.fx for column in columns)]
        entries += [zero, y, zero, one, *(column[1] * self.fy for column in columns)]
        return torch.stack(entries).movedim(0, -1).unflatten(-1, (2, -1))

    def with_values(self, values: Sequence[Any]) -> Self:
        coefficients = tuple(values[LINEAR_PARAMETER_COUNT:])
        return replace(super().with_values(values), distortion=coefficients)

    def unproject(self, pixels: Tensor) -> Tensor:
        x, y = self._polynomial.undistort_points(*self._normalize_pixels(pixels))
        rays = self._unproject_ideal(x, y)
        return torch.where(self.can_project(rays)[..., None], rays, math.nan)

    def compute_depth(self, points: Tensor) -> Tensor:
        return points.norm(dim=-1)

    def _list_parameters(self) -> tuple[float, ...]:
        return (*super()._list_parameters(), *self.distortion)

    def _project_valid_points(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Like `_project_ideal`, within the polynomial's range too, and zero for other points."""
        x, y, is_valid = self._project_ideal(points)
        is_valid = is_valid & (x * x + y * y < self._polynomial.max_radius**2)
        return torch.where(is_valid, x, 0), torch.where(is_valid, y, 0), is_valid


def _replace_invalid_points(points: Tensor, is_valid: Tensor) -> Tensor:
    """Move points outside the field of view onto the axis, so that no derivative is NaN."""
    if points.is_cpu and is_valid.all():
        return points
    return torch.where(is_valid[..., None], points, points.new_tensor([0, 0, 1]))


@dataclass(frozen=True)
class Fisheye(DistortedLens):
    """Kannala-Brandt, which ROS and Kalibr call equidistant: k1 to k4. It may exceed 180°."""

    model = "fisheye"
    counts = (4,)

    @property
    def _polynomial(self) -> Distortion:
        return Distortion(tuple(self.distortion))

    def _project_ideal(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        radius = (x * x + y * y + MIN_DEPTH_M**2).sqrt()
        angle = radius.atan2(z)
        is_valid = (angle < _MAX_FISHEYE_ANGLE_RAD) & (radius + z.abs() > 2 * MIN_DEPTH_M)
        return angle / radius * x, angle / radius * y, is_valid

    def _compute_ideal_jacobian(self, points: Tensor) -> tuple[_Gradient, _Gradient]:
        x, y, z = points.unbind(-1)
        squared_radius = x * x + y * y + MIN_DEPTH_M**2
        squared_range = squared_radius + z * z
        scale = squared_radius.sqrt().atan2(z) / squared_radius.sqrt()
        scale_rate = (z / squared_range - scale) / squared_radius
        return (
            (scale + x * x * scale_rate, x * y * scale_rate, -x / squared_range),
            (x * y * scale_rate, scale + y * y * scale_rate, -y / squared_range),
        )

    def _unproject_ideal(self, x: Tensor, y: Tensor) -> Tensor:
        angle = x.hypot(y)
        scale = (angle / math.pi).sinc()
        return torch.stack([scale * x, scale * y, angle.cos()], -1)

    def _compute_distortion_jacobians(self, points: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return self._polynomial.compute_coefficient_jacobians(x, y)["radial"]


@dataclass(frozen=True)
class DistortedPinhole(DistortedLens):
    """OpenCV's: k1, k2, p1, p2, and optionally k3, then k4 to k6 (rational), then s1 to s4."""

    model = "pinhole"
    counts = (4, 5, 8, 12)

    def _project_ideal(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        depth = z.clamp_min(MIN_DEPTH_M)
        return x / depth, y / depth, z > MIN_DEPTH_M

    def _compute_ideal_jacobian(self, points: Tensor) -> tuple[_Gradient, _Gradient]:
        x, y, z = points.unbind(-1)
        inverse_z, zero = z.reciprocal(), torch.zeros_like(z)
        rate = -inverse_z.square()
        return (inverse_z, zero, x * rate), (zero, inverse_z, y * rate)

    def _unproject_ideal(self, x: Tensor, y: Tensor) -> Tensor:
        return F.normalize(torch.stack([x, y, torch.ones_like(x)], -1), dim=-1)

    @property
    def _polynomial(self) -> Distortion:
        k1, k2, p1, p2, *optional = self.distortion
        prism = tuple(optional[4:])
        return Distortion((k1, k2, *optional[:1]), tuple(optional[1:4]), (p1, p2), prism)

    def _compute_distortion_jacobians(self, points: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        groups = self._polynomial.compute_coefficient_jacobians(x, y)
        radial = groups["radial"]
        columns = radial[:2] + groups["tangential"] + radial[2:] + groups["divisor"]
        return (columns + groups["prism"])[: len(self.distortion)]

    def rotate_90(self) -> Self:
        k1, k2, p1, p2, *optional = self.distortion
        prism = (*optional[6:], *(-value for value in optional[4:6]))
        return replace(super().rotate_90(), distortion=(k1, k2, -p2, p1, *optional[:4], *prism))


@dataclass(frozen=True)
class Mei(DistortedLens):
    """Mei's omnidirectional model: xi, k1, k2, p1, p2.

    It projects onto a unit sphere, then through a pinhole at distance xi behind its centre.
    """

    model = "mei"
    counts = (5,)
    k1_index = LINEAR_PARAMETER_COUNT + 1

    @property
    def _xi(self) -> float:
        return self.distortion[0]

    @property
    def focal_px(self) -> float:
        return self.fx / (1 + self._xi)

    def _project_ideal(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        xi, ranges = self._xi, points.norm(dim=-1)
        denominator = (z + xi * ranges).clamp_min(MIN_DEPTH_M)
        is_valid = z + (xi if xi <= 1 else 1 / xi) * ranges > MIN_DEPTH_M
        return x / denominator, y / denominator, is_valid

    def _compute_ideal_jacobian(self, points: Tensor) -> tuple[_Gradient, _Gradient]:
        (x, y, z), ranges = points.unbind(-1), points.norm(dim=-1)
        scale, range_rate = (z + self._xi * ranges).reciprocal(), self._xi / ranges
        by_x, by_y, by_z = (-scale.square() * (range_rate * axis) for axis in (x, y, z))
        by_z = by_z - scale.square()
        return (scale + x * by_x, x * by_y, x * by_z), (y * by_x, scale + y * by_y, y * by_z)

    def _unproject_ideal(self, x: Tensor, y: Tensor) -> Tensor:
        xi, s = self._xi, x * x + y * y
        scale = (xi + (1 + (1 - xi**2) * s).sqrt()) / (1 + s)
        return torch.stack([scale * x, scale * y, scale - xi], -1)

    @property
    def _polynomial(self) -> Distortion:
        return Distortion(tuple(self.distortion[1:3]), (), tuple(self.distortion[3:]))

    def _compute_distortion_jacobians(self, points: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        ranges = points.norm(dim=-1)
        relative_rate = -ranges / (points[..., 2] + self._xi * ranges)
        a, b, c, d = self._polynomial.compute_point_jacobian(x, y)
        xi_column = torch.stack([a * x + b * y, c * x + d * y]) * relative_rate
        groups = self._polynomial.compute_coefficient_jacobians(x, y)
        return [xi_column, *groups["radial"], *groups["tangential"]]

    def rotate_90(self) -> Self:
        xi, k1, k2, p1, p2 = self.distortion
        return replace(super().rotate_90(), distortion=(xi, k1, k2, -p2, p1))


def add_distortion_model(lens: Lens) -> DistortedLens:
    """Return an ideal pinhole as a distorted one with zero coefficients, and any other as it is."""
    if isinstance(lens, DistortedLens):
        return lens
    return DistortedPinhole(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, (0.0,) * 5)


MODELS: dict[str, type[DistortedLens]] = {
    lens_type.model: lens_type for lens_type in (DistortedPinhole, Fisheye, Mei)
}
