"""Solving a graph of Gaussian factors, with its covariance and a consistency test per factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from calibnet.adjustment.blocks import BlockLayout, ParameterBlock, State
from calibnet.adjustment.gaussian_factors import GaussianFactors, GaussianTerm, make_block_priors
from calibnet.adjustment.layer import minimize_problem
from calibnet.adjustment.objective import linearize_terms
from calibnet.adjustment.problem import Problem

_MAX_ITERATIONS = 30
_TOLERANCE_M = 1e-7
_DIFFUSE_INFORMATION = 1e-6
"""Added to every column, so that an unobserved parameter gets a large, finite variance."""


@dataclass(frozen=True)
class FactorGraph:
    """Blocks and factors, evaluated at `state`."""

    layout: BlockLayout
    factors: GaussianFactors
    state: State

    def get_value(self, name: str) -> Tensor:
        return self.layout.get_value(self.state, name)

    @cached_property
    def problem(self) -> Problem:
        blocks = self.layout.blocks.values()
        priors = make_block_priors(blocks)
        terms = [GaussianTerm(self.layout, factors) for factors in (self.factors, *priors)]
        free_columns = self.layout.get_columns(block.name for block in blocks if not block.is_fixed)
        return Problem(self.layout, terms, self.layout.make_indices(free_columns))

    @cached_property
    def covariance(self) -> Tensor:
        """Over all columns of the layout; zero for fixed blocks."""
        free_columns = self.problem.free_columns
        free_entries = free_columns[:, None], free_columns
        hessian = linearize_terms(self.problem.terms, self.state, self.layout.dof).hessian
        regularizer = _DIFFUSE_INFORMATION * torch.eye(len(free_columns))
        inverse = torch.linalg.inv(hessian[free_entries] + regularizer)
        return torch.zeros_like(hessian).index_put(free_entries, inverse)

    def propagate_covariance(self, factors: GaussianFactors) -> Tensor:
        """Return the (K, D, D) covariance of the quantities that these factors measure."""
        term = GaussianTerm(self.layout, factors)
        _, jacobians = term.compute_residuals(self.state)
        covariances = self.covariance[term.columns[:, :, None], term.columns[:, None]]
        return jacobians @ covariances @ jacobians.mT

    def compute_leave_one_out_chi2(self) -> Tensor:
        """Return, at a minimum, each factor's χ² against the solution of all the others."""
        eigenvalues, eigenvectors = torch.linalg.eigh(self.factors.information)
        whitening = eigenvalues.clamp_min(0).sqrt()[..., None] * eigenvectors.mT
        residuals, _ = GaussianTerm(self.layout, self.factors).compute_residuals(self.state)
        whitened = whitening @ residuals
        leverage = whitening @ self.propagate_covariance(self.factors) @ whitening.mT
        identity = torch.eye(leverage.shape[-1], dtype=torch.float64)
        # The excess over 1 covers a factor that is the only measurement of something.
        residual_covariance = (1 + 1e-7) * identity - leverage
        return (whitened * torch.linalg.solve(residual_covariance, whitened)).sum((1, 2))


@torch.no_grad()
def solve_factor_graph(blocks: Sequence[ParameterBlock], factors: GaussianFactors) -> FactorGraph:
    """Return the graph at its minimum. A block that no factor measures keeps its value."""
    layout = BlockLayout(blocks, torch.device("cpu"))
    start = FactorGraph(layout, factors, layout.make_initial_state())
    minimum = minimize_problem(start.problem, start.state, _MAX_ITERATIONS, _TOLERANCE_M)
    return FactorGraph(layout, factors, minimum.state.retract(minimum.step.nan_to_num()))
