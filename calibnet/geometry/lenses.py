"""The interface of a camera model, and the ideal pinhole.

Camera axes are x right, y down, z forward. Pixel centres have integer coordinates.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

MIN_DEPTH_M = 1e-6
LINEAR_PARAMETER_COUNT = 4
"""fx, fy, cx and cy, which precede the distortion coefficients in `Lens.parameters`."""


@dataclass(frozen=True)
class Lens(ABC):
    """A camera model. Each intrinsic parameter may also be a tensor, which receives gradients."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float

    @abstractmethod
    def can_project(self, points: Tensor) -> Tensor:
        """Return the mask of the (..., 3) camera-frame points within the model's field of view."""

    @abstractmethod
    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return (..., 2) pixels, which are always finite, and the mask of `can_project`."""

    @abstractmethod
    def compute_point_jacobian(self, points: Tensor) -> Tensor:
        """Return the (..., 2, 3) derivative of `project` with respect to the point."""

    @abstractmethod
    def unproject(self, pixels: Tensor) -> Tensor:
        """Return the (..., 3) point at depth 1 for each pixel, or NaN outside the field of view."""

    @abstractmethod
    def compute_depth(self, points: Tensor) -> Tensor:
        """Return (...,) depths, positive for points that project and increasing along each ray."""

    def compute_parameter_jacobian(self, points: Tensor) -> Tensor:
        """Return the (..., 2, P) derivative of `project` with respect to `parameters`."""
        x, y = self._normalize_pixels(self.project(points)[0])
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        return (
            torch.stack([x, zero, one, zero, zero, y, zero, one])
            .movedim(0, -1)
            .unflatten(-1, (2, 4))
        )

    @property
    def parameters(self) -> Tensor:
        """(P,) float64 on the CPU: fx, fy, cx, cy, and then the distortion coefficients."""
        values = self._list_parameters()
        if not self.has_tensor_parameters:
            return torch.tensor(values, dtype=torch.float64, device="cpu")
        return torch.stack([torch.as_tensor(v, dtype=torch.float64, device="cpu") for v in values])

    @property
    def has_tensor_parameters(self) -> bool:
        return not {*map(type, self._list_parameters())} <= {float, int}

    def with_parameters(self, parameters: Tensor) -> Self:
        """Return this model with (..., P) tensor parameters, which broadcast over the points."""
        return self.with_values(parameters.unbind(-1))

    def with_values(self, values: Sequence[Any]) -> Self:
        """Return this model with other values, in the order of `parameters`."""
        return replace(self, fx=values[0], fy=values[1], cx=values[2], cy=values[3])

    @property
    def focal_px(self) -> float:
        """Pixels per radian at the principal point."""
        return self.fx

    def contains(self, pixels: Tensor) -> Tensor:
        u, v = pixels.unbind(-1)
        return (u >= -0.5) & (u < self.width - 0.5) & (v >= -0.5) & (v < self.height - 0.5)

    def observe(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Like `project`, but the mask is true only inside the image."""
        pixels, is_valid = self.project(points)
        return pixels, is_valid & self.contains(pixels)

    def compute_row_fractions(self, pixels: Tensor) -> Tensor:
        """Return when each pixel is read out: -0.5 for the first row, and 0.5 for the last."""
        return (pixels[..., 1] / (self.height - 1) - 0.5).clamp(-0.5, 0.5)

    def make_pixel_grid(self) -> Tensor:
        """Return the (H, W, 2) coordinates of every pixel."""
        axes = torch.arange(self.width), torch.arange(self.height)
        return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).float()

    def resize(self, width: int, height: int) -> Self:
        """Return the lens of the image after it is resampled to this size."""
        scale_x, scale_y = width / self.width, height / self.height
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        fx, fy = self.fx * scale_x, self.fy * scale_y
        return replace(self, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def crop(self, left: float, top: float, width: int, height: int) -> Self:
        """Return the lens of a window, which may extend beyond the image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def rotate_90(self) -> Self:
        """Return the lens of the image rotated 90° anticlockwise: x ← y and y ← -x."""
        cx, cy = self.cy, self.width - 1 - self.cx
        size: dict[str, Any] = {"width": self.height, "height": self.width}
        return replace(self, fx=self.fy, fy=self.fx, cx=cx, cy=cy, **size)

    def _list_parameters(self) -> tuple[float, ...]:
        return self.fx, self.fy, self.cx, self.cy

    def _normalize_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return (pixels[..., 0] - self.cx) / self.fx, (pixels[..., 1] - self.cy) / self.fy


@dataclass(frozen=True)
class Pinhole(Lens):
    """An ideal pinhole camera. Its depth is z."""

    def can_project(self, points: Tensor) -> Tensor:
        return points[..., 2] > MIN_DEPTH_M

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        z = z.clamp_min(MIN_DEPTH_M)
        u = (x / z).mul_(self.fx).add_(self.cx)
        v = (y / z).mul_(self.fy).add_(self.cy)
        # Stacking along the first dimension keeps each component contiguous for the solver.
        return torch.stack([u, v]).movedim(0, -1), self.can_project(points)

    def compute_point_jacobian(self, points: Tensor) -> Tensor:
        x, y, z = points.unbind(-1)
        inverse_z = z.clamp_min(MIN_DEPTH_M).reciprocal()
        du_dx, dv_dy = inverse_z * self.fx, inverse_z * self.fy
        negative_inverse_z, zero = -inverse_z, torch.zeros_like(z)
        du_dz = (du_dx * x).mul_(negative_inverse_z)
        dv_dz = (dv_dy * y).mul_(negative_inverse_z)
        entries = torch.stack([du_dx, zero, du_dz, zero, dv_dy, dv_dz])
        return entries.movedim(0, -1).unflatten(-1, (2, 3))

    def unproject(self, pixels: Tensor) -> Tensor:
        x, y = self._normalize_pixels(pixels)
        return torch.stack([x, y, torch.ones_like(x)], -1)

    def compute_depth(self, points: Tensor) -> Tensor:
        return points[..., 2]
