"""Rigid transforms as (..., 4, 4) tensors, and their twists [ω, t] in radians and metres.

A transform named `a_from_b` takes coordinates in frame b to frame a. Everything here is
batched, and differentiable at the identity too.
"""

import torch
from torch import Tensor

from calibnet.geometry.precision import multiply_matrices

BODY_FROM_OPTICAL = torch.tensor(
    [[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], dtype=torch.float64
)
"""From a camera's axes to x forward, y left and z up."""
_SERIES_BELOW_RAD2 = 1e-4
"""Squared angle under which a series replaces a quotient that would lose its digits."""


def rigid(rotation: Tensor, translation: Tensor) -> Tensor:
    """Join (..., 3, 3) and (..., 3) into (..., 4, 4)."""
    top = torch.cat([rotation, translation[..., None]], -1)
    bottom = top.new_tensor([0, 0, 0, 1]).expand(*top.shape[:-2], 1, 4)
    return torch.cat([top, bottom], -2)


def inverse(a_from_b: Tensor) -> Tensor:
    rotation = a_from_b[..., :3, :3].mT
    return rigid(rotation, -(rotation @ a_from_b[..., :3, 3:])[..., 0])


def transform(a_from_b: Tensor, points: Tensor) -> Tensor:
    """Move (..., N, 3) points into frame a, keeping their dtype and device."""
    a_from_b = a_from_b.to(points)
    # With each coordinate contiguous in memory, this and a projection are several times faster.
    return (multiply_matrices(a_from_b[..., :3, :3], points.mT) + a_from_b[..., :3, 3:]).mT


def hat(vector: Tensor) -> Tensor:
    """The (..., 3, 3) matrix of the cross product with `vector`."""
    x, y, z = vector.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


_UNIT_TWISTS = torch.eye(6, dtype=torch.float64)
_GENERATORS = torch.nn.functional.pad(
    torch.cat([hat(_UNIT_TWISTS[:, :3]), _UNIT_TWISTS[:, 3:, None]], -1), (0, 0, 0, 1)
).flatten(1)
_FLAT_IDENTITY = torch.eye(4, dtype=torch.float64).flatten()


def twist_matrix(twist: Tensor) -> Tensor:
    """The (..., 4, 4) element of the Lie algebra."""
    generators = _GENERATORS.to(twist)
    return multiply_matrices(twist, generators).unflatten(-1, (4, 4))


def exp(twist: Tensor) -> Tensor:
    return torch.linalg.matrix_exp(twist_matrix(twist))


def apply_twists(twists: Tensor, a_from_b: Tensor) -> Tensor:
    """Return exp(twists)·a_from_b to the second order, for (N, 6) twists in float64.

    It uses the Cayley transform, which is rigid too, at a fraction of the cost.
    """
    constants = _FLAT_IDENTITY.to(twists.device), _GENERATORS.to(twists.device)
    divisors = torch.addmm(constants[0], twists, constants[1], alpha=-0.5).view(-1, 4, 4)
    midpoints: Tensor = torch.linalg.solve_ex(divisors, a_from_b)[0]
    return a_from_b.lerp(midpoints, 2)


def quaternion(rotation: Tensor) -> Tensor:
    """The unit quaternion (w, x, y, z) with w ≥ 0."""
    trace = rotation.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    skew = (rotation - rotation.mT)[..., [2, 0, 1], [1, 2, 0]]
    eye = torch.eye(3, dtype=rotation.dtype, device=rotation.device)
    symmetric = rotation + rotation.mT + (1 - trace[..., None]) * eye
    # This is 4·q·qᵀ. Every row is a multiple of q, and the largest has the most digits.
    outer = torch.cat(
        [
            torch.cat([1 + trace, skew], -1)[..., None, :],
            torch.cat([skew[..., None], symmetric], -1),
        ],
        -2,
    )
    best = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)
    row = outer.take_along_dim(best[..., None, None], -2)[..., 0, :]
    row = row / row.norm(dim=-1, keepdim=True)
    return torch.where(row[..., :1] < 0, -row, row)


def rotation_from_quaternion(wxyz: Tensor) -> Tensor:
    w, vector = (wxyz / wxyz.norm(dim=-1, keepdim=True)).split([1, 3], -1)
    cross = hat(vector)
    return torch.eye(3).to(wxyz) + 2 * (w[..., None] * cross + cross @ cross)


def rotation_vector(rotation: Tensor) -> Tensor:
    """The logarithm of a rotation: its axis times its angle in [0, π]."""
    w, vector = quaternion(rotation).split([1, 3], -1)
    sine2 = vector.square().sum(-1, keepdim=True)
    small = sine2 < _SERIES_BELOW_RAD2
    sine = torch.where(small, 1, sine2).sqrt()
    series = 1 + sine2 / 6 + 3 * sine2**2 / 40
    return 2 * vector * torch.where(small, series, torch.atan2(sine, w) / sine)


def log(a_from_b: Tensor) -> Tensor:
    omega = rotation_vector(a_from_b[..., :3, :3])
    angle2 = omega.square().sum(-1, keepdim=True)
    small = angle2 < _SERIES_BELOW_RAD2
    half = torch.where(small, 1, angle2).sqrt() / 2
    factor = torch.where(small, 1 / 12 + angle2 / 720, (1 - half / half.tan()) / (4 * half**2))
    translation = a_from_b[..., :3, 3]
    once = torch.linalg.cross(omega, translation)
    twice = torch.linalg.cross(omega, once)
    return torch.cat([omega, translation - once / 2 + factor * twice], -1)


def adjoint(a_from_b: Tensor) -> Tensor:
    """The (..., 6, 6) matrix that takes twists in frame b to frame a."""
    rotation = a_from_b[..., :3, :3]
    return _lower_triangular(rotation, hat(a_from_b[..., :3, 3]) @ rotation)


def log_jacobian(twist: Tensor) -> Tensor:
    """The derivative of log(exp(twist)·exp(step)) by the step, good to 1e-6 up to 1 rad."""
    bracket = _lower_triangular(hat(twist[..., :3]), hat(twist[..., 3:]))
    square, eye = bracket @ bracket, torch.eye(6, dtype=twist.dtype, device=twist.device)
    series = -square / 1209600
    for bernoulli in (1 / 30240, -1 / 720, 1 / 12):
        series = square @ (series + bernoulli * eye)
    return eye + bracket / 2 + series


def _lower_triangular(diagonal: Tensor, below: Tensor) -> Tensor:
    return torch.cat(
        [torch.nn.functional.pad(diagonal, (0, 3)), torch.cat([below, diagonal], -1)], -2
    )


def rotation_from_vector(omega: Tensor) -> Tensor:
    return torch.linalg.matrix_exp(hat(omega))


def rotation_zyx(angles_rad: Tensor) -> Tensor:
    """Rz·Ry·Rx for (..., 3) angles about x, y and z."""
    about_x, about_y, about_z = rotation_from_vector(torch.diag_embed(angles_rad)).unbind(-3)
    return about_z @ about_y @ about_x


def nearest_rotation(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix)
    flip = torch.linalg.det(left @ right)[..., None, None]
    return torch.cat([left[..., :2], left[..., 2:] * flip], -1) @ right


def median(a_from_b: Tensor) -> Tensor:
    """The median of (N, 4, 4): per component for translation, geodesic L1 for rotation."""
    rotations = a_from_b[:, :3, :3]
    rotation = nearest_rotation(rotations.mean(0))
    for _ in range(1000):  # Weiszfeld's iteration
        offsets = rotation_vector(rotation.mT @ rotations)
        weights = 1 / offsets.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        step = (weights * offsets).sum(0) / weights.sum()
        rotation = rotation @ rotation_from_vector(step)
        if step.norm() < 1e-9:
            break
    # torch's median reads stray memory along an expanded dimension, hence the copy.
    return rigid(rotation, a_from_b[:, :3, 3].contiguous().median(0).values)


def distance(a_from_lidar: Tensor, b_from_lidar: Tensor) -> tuple[Tensor, Tensor]:
    """Metres between two camera centres, and degrees between their orientations (Et, ER)."""
    a_from_b = a_from_lidar @ inverse(b_from_lidar)
    angle = rotation_vector(a_from_b[..., :3, :3]).norm(dim=-1)
    return a_from_b[..., :3, 3].norm(dim=-1), angle.rad2deg()


def measure_distance(a_from_lidar: Tensor, b_from_lidar: Tensor) -> tuple[float, float]:
    """Return `distance` for two single poses, as floats."""
    metres, degrees = distance(a_from_lidar, b_from_lidar)
    return float(metres), float(degrees)


def displaced(camera_from_lidar: Tensor, angles_deg: Tensor, offset_m: Tensor) -> Tensor:
    """The extrinsic of the camera after it is turned about and moved along its own axes."""
    camera_from_moved = rigid(rotation_zyx(angles_deg.deg2rad()), offset_m)
    return inverse(camera_from_moved.to(camera_from_lidar)) @ camera_from_lidar
