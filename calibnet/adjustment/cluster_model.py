"""The objective near a solution as one quadratic per independent cluster of matches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF

POSE_COLUMNS = list(range(POSE_DOF))


@dataclass(frozen=True)
class ClusterModel:
    """Over D columns: the pose's twist, unless it was eliminated, and the vector blocks."""

    block_columns: Mapping[str, list[int]]
    gradients: Tensor
    """(K, D)."""
    hessians: Tensor
    """(K, D, D)."""
    convex_hessian: Tensor
    """(D, D) of all clusters, with each match's negative curvature removed."""
    pixel_metric: Tensor
    """(D, D) such that stepᵀ·M·step is the mean squared change of the projections."""

    @cached_property
    def gradient(self) -> Tensor:
        return self.gradients.sum(0)

    @cached_property
    def hessian(self) -> Tensor:
        return self.hessians.sum(0)

    @cached_property
    def gradient_covariance(self) -> Tensor:
        return len(self.gradients) * self.gradients.T.cov()

    def get_columns(self, block_names: Iterable[str]) -> list[int]:
        return [column for name in block_names for column in self.block_columns[name]]

    def compute_derivative(self, free_blocks: Sequence[str], blocks: Sequence[str]) -> Tensor:
        """Return how the optimal pose and `free_blocks` change with the entries of `blocks`."""
        free_columns = POSE_COLUMNS + self.get_columns(free_blocks)
        return _regress_columns(self.hessian, free_columns, self.get_columns(blocks))

    def eliminate(self, free_blocks: Sequence[str], blocks: Sequence[str]) -> ClusterModel:
        """Return the model over `blocks` alone, with the pose and `free_blocks` optimal."""
        free_columns = POSE_COLUMNS + self.get_columns(free_blocks)
        columns = self.get_columns(blocks)

        def make_basis(matrix: Tensor) -> Tensor:
            basis = torch.eye(len(matrix), dtype=matrix.dtype)[:, columns]
            basis[free_columns] = _regress_columns(matrix, free_columns, columns)
            return basis

        def reduce_matrix(matrix: Tensor) -> Tensor:
            return (basis := make_basis(matrix)).T @ matrix @ basis

        basis = make_basis(self.hessian)
        return ClusterModel(
            block_columns={b: [columns.index(c) for c in self.block_columns[b]] for b in blocks},
            gradients=self.gradients @ basis,
            hessians=basis.T @ self.hessians @ basis,
            convex_hessian=reduce_matrix(self.convex_hessian),
            pixel_metric=reduce_matrix(self.pixel_metric),
        )

    def eliminate_rotations(self, information: Tensor, prior_gradients: Tensor) -> ClusterModel:
        """Give each cluster its own rotation, with a (K, 3, 3) prior and its (K, 3) gradient."""
        coupling = self.hessians[:, :, :3]
        eigenvalues, axes = torch.linalg.eigh(coupling[:, :3])
        convex = axes @ eigenvalues.abs().diag_embed() @ axes.mT
        gains = coupling @ torch.linalg.inv(convex + information)
        rotation_gradients = self.gradients[:, :3] + prior_gradients
        return replace(
            self,
            gradients=self.gradients - (gains @ rotation_gradients[..., None])[..., 0],
            hessians=self.hessians - gains @ coupling.mT,
        )

    def compute_held_out_costs(self, free_blocks: Sequence[str], step: Tensor) -> Tensor:
        """Return each cluster's (K,) cost at the optimum of all the others.

        The pose and `free_blocks` are solved for, and the other columns take the (D,) `step`.
        """
        columns = POSE_COLUMNS + self.get_columns(free_blocks)
        gradients = (self.gradients + self.hessians @ step)[:, columns]
        hessians = self.hessians[:, columns][:, :, columns]
        inverses = (hessians.sum(0) - hessians).pinverse()
        steps = step.repeat(len(gradients), 1)
        steps[:, columns] -= (inverses @ (gradients.sum(0) - gradients)[..., None])[..., 0]
        return (steps * (self.gradients + (self.hessians @ steps[..., None])[..., 0] / 2)).sum(1)


def _regress_columns(matrix: Tensor, free_columns: list[int], columns: list[int]) -> Tensor:
    rows = matrix[free_columns]
    return -rows[:, free_columns].pinverse() @ rows[:, columns]
