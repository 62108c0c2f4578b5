"""The interface between the terms of an objective and the solver."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from calibnet.adjustment.blocks import State


class HessianMode(Enum):
    """How a robust term weights its residuals in the approximate Hessian."""

    REWEIGHTED = auto()
    """By ρ′, as in IRLS. This bounds the cost from above, so a step never overshoots."""
    AVERAGED = auto()
    """By ρ′², the mean true curvature if errors are isotropic. It is valid near a minimum only."""
    OMITTED = auto()
    """Only the cost and the gradient are needed, since an earlier Hessian is reused."""


@dataclass(frozen=True)
class Contribution:
    """A term's part of the normal equations, as K pieces that each involve D columns."""

    cost: Tensor
    """Half the term's value."""
    columns: Tensor
    """(K, D)."""
    gradient: Tensor
    """(K, D)."""
    hessian: Tensor
    """(K, D, D), positive semi-definite. It is not read under `HessianMode.OMITTED`."""


class Term(Protocol):
    """A summand of the objective. It resolves the names of its blocks through a `BlockLayout`."""

    def linearize(self, state: State, mode: HessianMode) -> Contribution: ...


@dataclass(frozen=True)
class Quadratic:
    """Half the objective near a state: cost + gᵀ·step + ½·stepᵀ·H·step."""

    cost: Tensor
    gradient: Tensor
    hessian: Tensor


def linearize_terms(
    terms: Sequence[Term], state: State, dof: int, mode: HessianMode = HessianMode.REWEIGHTED
) -> Quadratic:
    parts = [term.linearize(state, mode) for term in terms]
    gradient, hessian = state.values.new_zeros(dof), state.values.new_zeros(dof, dof)
    for part in parts:
        gradient.index_put_((part.columns,), part.gradient, accumulate=True)
        if mode is not HessianMode.OMITTED:
            entries = part.columns.unsqueeze(2), part.columns.unsqueeze(1)
            hessian.index_put_(entries, part.hessian, accumulate=True)
    cost = reduce(torch.add, (part.cost for part in parts))
    return Quadratic(cost, gradient, hessian)


def compute_exact_hessian(terms: Sequence[Term], state: State, dof: int) -> Tensor:
    """Return the derivative of the gradient, which at a minimum is the true Hessian."""
    hessian: Tensor = torch.autograd.functional.jacobian(
        lambda step: linearize_terms(terms, state.retract(step), dof, HessianMode.OMITTED).gradient,
        state.values.new_zeros(dof),
    )
    return (hessian + hessian.T) / 2
