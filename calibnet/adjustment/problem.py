"""An objective restricted to its free blocks, and its factorized normal equations at a state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.adjustment.blocks import BlockLayout, State
from calibnet.adjustment.objective import (
    HessianMode,
    Quadratic,
    Term,
    compute_exact_hessian,
    linearize_terms,
)

_REGULARIZERS = (1e-12, 1e-4)
"""Tried in order on the diagonal, so that one singular block does not fail the factorization."""


@dataclass(frozen=True)
class Linearization:
    """The quadratic model at a state, over the free columns, with H = L·Lᵀ."""

    state: State
    cost: float
    cholesky_factor: Tensor
    """L."""
    residual: Tensor
    """L⁻¹·g."""
    predicted_decrease: float
    """Of the cost, by `step`. Both are NaN if H is not positive definite."""
    step: Tensor
    """The Newton step, over all columns."""
    step_m: float
    """How far it moves a typical point, through the block that changes most."""


@dataclass(frozen=True)
class Problem:
    layout: BlockLayout
    terms: Sequence[Term]
    free_columns: Tensor
    """Increasing indices of the columns that are solved for."""

    def linearize(self, state: State, mode: HessianMode) -> Linearization:
        quadratic = linearize_terms(self.terms, state, self.layout.dof, mode)
        hessian = self._select_free_entries(quadratic.hessian)
        for regularizer in _REGULARIZERS:
            hessian.diagonal().mul_(1 + regularizer).add_(regularizer)
            linearization = self._factorize(state, quadratic, hessian)
            if not math.isnan(linearization.predicted_decrease):
                break
        return linearization

    def update_gradient(self, previous: Linearization, state: State) -> Linearization:
        """Linearize at a nearby state, with the Hessian of `previous`."""
        quadratic = linearize_terms(self.terms, state, self.layout.dof, HessianMode.OMITTED)
        return self._solve_step(state, quadratic, previous.cholesky_factor)

    def linearize_exactly(self, state: State) -> Linearization:
        """Use the true Hessian. The residual is differentiable by the inputs of the terms."""
        quadratic = linearize_terms(self.terms, state, self.layout.dof)
        constant_state = State(state.values.detach(), state.pose_count)
        hessian = compute_exact_hessian(self.terms, constant_state, self.layout.dof)
        return self._factorize(state, quadratic, self._select_free_entries(hessian))

    def expand_step(self, free_step: Tensor) -> Tensor:
        """Return a step over the free columns as one over all columns."""
        if len(free_step) == self.layout.dof:
            return free_step
        return free_step.new_zeros(self.layout.dof).index_put((self.free_columns,), free_step)

    def expand_hessian(self, free_hessian: Tensor) -> Tensor:
        """Return a matrix over the free columns as one over all columns."""
        if len(free_hessian) == self.layout.dof:
            return free_hessian
        entries = self.free_columns[:, None], self.free_columns
        return free_hessian.new_zeros((self.layout.dof,) * 2).index_put(entries, free_hessian)

    def _select_free_entries(self, hessian: Tensor) -> Tensor:
        if len(self.free_columns) == self.layout.dof:
            return hessian
        return hessian[self.free_columns][:, self.free_columns]

    def _factorize(self, state: State, quadratic: Quadratic, hessian: Tensor) -> Linearization:
        factor, has_failed = torch.linalg.cholesky_ex(hessian)
        return self._solve_step(state, quadratic, factor, bool(has_failed))

    def _solve_step(
        self, state: State, quadratic: Quadratic, factor: Tensor, has_failed: bool = False
    ) -> Linearization:
        gradient = quadratic.gradient[self.free_columns, None]
        residual = torch.linalg.solve_triangular(factor, gradient, upper=False)
        right_side = residual.detach() * (math.nan if has_failed else -1.0)
        step = torch.linalg.solve_triangular(factor.T, right_side, upper=True)[:, 0]
        step = self.expand_step(step)
        return Linearization(
            state=state,
            cost=float(quadratic.cost.detach()),
            cholesky_factor=factor,
            residual=residual[:, 0],
            predicted_decrease=float(right_side.T @ right_side) / 2,
            step=step,
            step_m=float(self.layout.measure_step(step).max()),
        )
