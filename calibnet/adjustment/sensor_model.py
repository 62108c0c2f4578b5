"""How a camera's projections depend on parameter blocks.

    pixel = lens(parameters + Σ L_b·v_b).project(pose · (point + Σ P_b·v_b))

Each vector block v_b is a correction that is zero for the model as given. A new parameter is
defined by its Jacobian alone: P_b if it moves the points, or L_b if it changes the lens. The
solver, the covariance and the nuisance tests all differentiate this one model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from calibnet.adjustment.blocks import ParameterBlock
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.geometry.precision import multiply_matrices

_TYPICAL_SPEED_M_S = 10.0


@dataclass(frozen=True)
class CameraObservations:
    """One camera's matches, and the names of the blocks that predict them."""

    lens: Lens
    matches: Matches
    pose_block: str
    point_jacobians: Mapping[str, Tensor] = field(default_factory=dict)
    """By block: the (N, 3, D) derivative of the points, in the LiDAR frame."""
    lens_jacobians: Mapping[str, Tensor] = field(default_factory=dict)
    """By block: the (P, D) derivative of `lens.parameters`."""

    @property
    def block_names(self) -> list[str]:
        return [self.pose_block, *self.point_jacobians, *self.lens_jacobians]

    def subsample(self, stride: int) -> CameraObservations:
        jacobians = {name: jacobian[::stride] for name, jacobian in self.point_jacobians.items()}
        return replace(self, matches=self.matches[::stride], point_jacobians=jacobians)


def make_time_offset_block(name: str, offset_s: float = 0.0) -> ParameterBlock:
    value = torch.tensor([offset_s], dtype=torch.float64)
    return ParameterBlock(name, value, metres_per_unit=_TYPICAL_SPEED_M_S)


def compute_focal_scale_jacobian(lens: Lens) -> Tensor:
    """Return the (P, 1) lens Jacobian of a relative change of both focal lengths."""
    parameters = lens.parameters
    return torch.where(torch.arange(len(parameters)) < 2, parameters, 0)[:, None]


def compute_pixel_jacobians(
    lens: Lens,
    camera_points: Tensor,
    rotations: Tensor,
    point_jacobians: Tensor | None,
    lens_jacobians: Tensor | None,
    apply_weights: Callable[[Tensor], Tensor] = lambda vectors: vectors,
) -> list[Tensor]:
    """Return one (2, R, B) derivative per column: of the pose, the point and the lens blocks.

    Args:
        lens: At the current values of the blocks.
        camera_points: (R, 3, B) in the camera frame, as R rows of B points.
        rotations: (R, 3, 3) of each row's `camera_from_lidar`.
        point_jacobians: (D, R, 3, B) in the LiDAR frame.
        lens_jacobians: (R, P, D).
        apply_weights: A linear map of (2, n, R, B) pixel vectors.
    """
    by_point = lens.compute_point_jacobian(camera_points.mT).permute(2, 3, 0, 1)
    by_x, by_y, by_z = apply_weights(by_point).unbind(1)
    x, y, z = camera_points.unbind(1)
    columns = [
        (y * by_z).addcmul_(z, by_y, value=-1),
        (z * by_x).addcmul_(x, by_z, value=-1),
        (x * by_y).addcmul_(y, by_x, value=-1),
        by_x,
        by_y,
        by_z,
    ]
    for point_jacobian in () if point_jacobians is None else point_jacobians:
        dx, dy, dz = multiply_matrices(rotations, point_jacobian).unbind(1)
        columns.append((by_x * dx).addcmul_(by_y, dy).addcmul_(by_z, dz))
    if lens_jacobians is not None:
        by_parameter = lens.compute_parameter_jacobian(camera_points.mT).permute(2, 0, 3, 1)
        by_block = torch.stack([multiply_matrices(lens_jacobians.mT, row) for row in by_parameter])
        columns += apply_weights(by_block.transpose(1, 2)).unbind(1)
    return columns
