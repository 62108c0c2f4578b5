"""The vertical direction and the ground height of point clouds in an arbitrary frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLES_PER_CLOUD = 1500
_MIN_AXIS_COSINE = math.cos(math.radians(35))
_MIN_SKEWNESS = 0.6
_GROUND_RADIUS_M = 20.0
_MIN_HORIZONTAL_LENGTH = 0.3


@dataclass(frozen=True)
class GroundFrame:
    up_axis: Tensor
    """(3,) float64: the scanner's axis, pointing up as far as the data show."""
    is_oriented: bool = False
    """Whether a ground surface determines the sign of `up_axis`."""
    ground_height_m: float = -1.5
    """The ground's coordinate along `up_axis`."""

    @property
    def up(self) -> tuple[float, ...] | None:
        return tuple(self.up_axis.tolist()) if self.is_oriented else None

    def compute_rotation(self, forward: Tensor | None = None) -> Tensor:
        """Return the (3, 3) rotation whose rows are forward, left and up.

        Forward is the first of `forward`, x, y and z that has a clear horizontal component.
        """
        candidates = [*torch.eye(3, dtype=torch.float64)]
        if forward is not None:
            candidates.insert(0, forward)
        normals = (torch.linalg.cross(self.up_axis, direction) for direction in candidates)
        left = next(normal for normal in normals if normal.norm() > _MIN_HORIZONTAL_LENGTH)
        left = left / left.norm()
        return torch.stack([torch.linalg.cross(left, self.up_axis), left, self.up_axis])


Z_UP = GroundFrame(torch.tensor([0, 0, 1], dtype=torch.float64))


def estimate_ground_frame(clouds: Sequence[Tensor]) -> GroundFrame:
    """`clouds` are (N, 3) points relative to the scanner's origin."""
    points = torch.cat([cloud[:: len(cloud) // _SAMPLES_PER_CLOUD + 1] for cloud in clouds])
    points = points.double()
    axis = _estimate_scanner_axis(points)
    ranges = points.norm(dim=1)
    near_points = points[ranges <= max(_GROUND_RADIUS_M, ranges.median())]
    normal = _estimate_ground_normal(near_points, axis)
    heights = near_points @ normal
    # Most points lie on the ground and the rest above it, so the heights are positively skewed.
    skewness = float(((heights - heights.mean()) / (heights.std() + 1e-9)).pow(3).mean())
    is_oriented = abs(skewness) > _MIN_SKEWNESS
    sign = math.copysign(1, skewness if is_oriented else float(axis[2]))
    ground_height_m = float((sign * heights).quantile(0.1))
    return GroundFrame(sign * (axis if axis[2] == 1 else normal), is_oriented, ground_height_m)


def _estimate_scanner_axis(points: Tensor) -> Tensor:
    """Return the direction with the fewest returns, or z if that is near or ambiguous."""
    rays = torch.nn.functional.normalize(points)
    moments = rays.T @ rays / len(rays)
    eigenvalues, eigenvectors = torch.linalg.eigh(moments)
    axis = eigenvectors[:, 0]
    if axis[2].abs() > _MIN_AXIS_COSINE or moments[2, 2] < 1.5 * eigenvalues[0]:
        return Z_UP.up_axis
    return axis


def _estimate_ground_normal(points: Tensor, axis: Tensor) -> Tensor:
    """Return the direction of least variance if it is near `axis`, and otherwise `axis`."""
    normal = torch.linalg.eigh(points.T.cov().nan_to_num()).eigenvectors[:, 0]
    cosine = normal @ axis
    return normal * cosine.sign() if cosine.abs() > _MIN_AXIS_COSINE else axis
