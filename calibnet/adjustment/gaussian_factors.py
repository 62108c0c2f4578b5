"""Gaussian factors on blocks: priors, and measurements of one sensor relative to another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF, BlockLayout, ParameterBlock, Prior, State
from calibnet.adjustment.objective import Contribution, HessianMode
from calibnet.geometry import poses

BlockNames = Sequence[str]
"""The blocks of one sensor that a factor measures: at most one pose, and then vector blocks."""


@dataclass(frozen=True)
class GaussianFactors:
    """K factors of one shape, each on the blocks `second` relative to the blocks `first`.

    A residual is log(T₂·T₁⁻¹·second_from_first⁻¹), followed by v₂ - v₁ - difference.
    """

    first: Sequence[BlockNames | None]
    """None stands for the reference LiDAR: the identity pose, and zero vectors."""
    second: Sequence[BlockNames]
    information: Tensor
    """(K, D, D) over the residual. It may be singular."""
    second_from_first: Tensor | None = None
    """(K, 4, 4), if the factors involve a pose."""
    differences: Tensor | None = None
    """(K, V), if they involve vector blocks."""


class GaussianTerm:
    def __init__(self, layout: BlockLayout, factors: GaussianFactors) -> None:
        ends = list(zip(factors.first, factors.second, strict=True))
        self.information = factors.information.to(layout.device, torch.float64)
        self.columns = layout.make_indices(
            [layout.get_columns([*(first or second), *second]) for first, second in ends]
        )
        """(K, 2·D). Without a first sensor, the second's columns get a zero Jacobian instead."""
        has_first = [[[first is not None]] for first in factors.first]
        self._first_sign = -self.information.new_tensor(has_first)
        self._expected_first_from_second: Tensor | None = None
        self._differences: Tensor | None = None
        if factors.second_from_first is not None:
            expected = factors.second_from_first.to(self.information)
            self._expected_first_from_second = poses.inverse(expected)
            self._pose_indices = layout.make_indices(
                [[layout.get_pose_index(end[0]) if end else -1 for end in pair] for pair in ends]
            ).T
            self._identity = torch.eye(4).to(self.information)[None]
        if factors.differences is not None:
            self._differences = factors.differences.to(self.information)
            vector_columns = self.columns.unflatten(1, (2, -1))[..., -self._differences.shape[1] :]
            self._vector_indices = vector_columns.transpose(0, 1) - layout.pose_dof

    def linearize(self, state: State, mode: HessianMode) -> Contribution:
        residuals, jacobians = self.compute_residuals(state)
        weighted_jacobians = jacobians.mT @ self.information
        return Contribution(
            cost=(residuals.mT @ self.information @ residuals).sum() / 2,
            columns=self.columns,
            gradient=(weighted_jacobians @ residuals)[..., 0],
            hessian=weighted_jacobians @ jacobians,
        )

    def compute_residuals(self, state: State) -> tuple[Tensor, Tensor]:
        """Return (K, D, 1) residuals, and their (K, D, 2·D) Jacobians over `columns`."""
        residuals = by_first = by_second = None
        if self._expected_first_from_second is not None:
            first, second = torch.cat([state.poses, self._identity])[self._pose_indices]
            second_from_first = second @ poses.inverse(first)
            residuals = poses.log(second_from_first @ self._expected_first_from_second)
            by_second = poses.log_jacobian(-residuals)
            by_first = by_second @ poses.adjoint(second_from_first)
        if self._differences is not None:
            first, second = state.vector[self._vector_indices]
            differences = second + self._first_sign[:, 0] * first - self._differences
            residuals = differences if residuals is None else torch.cat([residuals, differences], 1)
            by_first = _append_identity(by_first, differences)
            by_second = _append_identity(by_second, differences)
        assert residuals is not None and by_first is not None and by_second is not None
        return residuals[..., None], torch.cat([self._first_sign * by_first, by_second], -1)


def _append_identity(pose_jacobians: Tensor | None, differences: Tensor) -> Tensor:
    """Return the block-diagonal Jacobians over a pose, if there is one, and the vector entries."""
    identity = torch.diag_embed(torch.ones_like(differences))
    if pose_jacobians is None:
        return identity
    size = differences.shape[1]
    return F.pad(pose_jacobians, (0, size, 0, size)) + F.pad(identity, (POSE_DOF, 0, POSE_DOF, 0))


def make_block_priors(blocks: Iterable[ParameterBlock]) -> Iterator[GaussianFactors]:
    """Yield the priors of those blocks that have one, in one batch for each shape."""
    priors_by_shape: dict[torch.Size, dict[str, Prior]] = {}
    for block in blocks:
        if block.prior:
            priors_by_shape.setdefault(block.value.shape, {})[block.name] = block.prior
    for shape, priors in priors_by_shape.items():
        means, information = (
            torch.stack([tensor.to("cpu", torch.float64) for tensor in tensors])
            for tensors in zip(*((p.mean, p.information) for p in priors.values()), strict=True)
        )
        is_pose = len(shape) == 2
        yield GaussianFactors(
            first=[None] * len(priors),
            second=[[name] for name in priors],
            information=information,
            second_from_first=means if is_pose else None,
            differences=None if is_pose else means,
        )


def make_paper_priors(
    names: Sequence[str], camera_from_lidar: Tensor, pose_weight: float, relative_weight: float
) -> GaussianFactors:
    """Return the paper's priors around the (C, 4, 4) first estimates of these pose blocks.

    They are weight·‖log(T̂₂₁⁻¹·T₂₁)‖² for each camera against the LiDAR, and for each pair. That
    twist is the residual of `GaussianFactors` multiplied by the adjoint of T̂₂₁⁻¹.
    """
    ends: list[BlockNames | None] = [None, *([name] for name in names)]
    first, second = zip(*combinations(range(len(ends)), 2), strict=True)
    sensor_from_lidar = torch.cat([torch.eye(4).to(camera_from_lidar)[None], camera_from_lidar])
    first_from_second = sensor_from_lidar[[*first]] @ poses.inverse(sensor_from_lidar[[*second]])
    weights = [[[relative_weight if index else pose_weight]] for index in first]
    adjoints = poses.adjoint(first_from_second)
    return GaussianFactors(
        first=[ends[index] for index in first],
        second=[[names[index - 1]] for index in second],
        information=adjoints.new_tensor(weights) * (adjoints.mT @ adjoints),
        second_from_first=poses.inverse(first_from_second),
    )
