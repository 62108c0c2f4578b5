"""Minimizing a `Problem` in a `TheseusLayer`.

Theseus has a high overhead per cost function and per Jacobian row, so it gets one variable, the
whole state, and one cost function with a row per unknown. With H = LLᵀ, the Jacobian Lᵀ and the
residual L⁻¹g give the right normal equations. One more row makes the squared norm equal the cost.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.blocks import State
from calibnet.adjustment.objective import HessianMode
from calibnet.adjustment.problem import Linearization, Problem
from calibnet.adjustment.theseus_import import th

CONVERGED_STEP_M = 1e-3
"""A block has converged if its next step is shorter than this."""
_INITIAL_DAMPINGS = (1e-7, 1e-2, 10.0)
"""Theseus stops after three rejected steps, so a solve is retried with more damping."""
_AVERAGED_BELOW_DECREASE = 0.5
"""`HessianMode.AVERAGED` is tried once a step is predicted to remove less than this fraction."""
_REUSED_HESSIAN_BELOW_M = 0.03
"""After a shorter step the Hessian changes by less than that mode's own error."""


@dataclass
class _ToleranceReached(Exception):
    """Ends Theseus' loop, whose own convergence test would need another pass over the matches."""

    minimum: Linearization


def minimize_problem(
    problem: Problem,
    start: State,
    max_iterations: int,
    tolerance_m: float,
    initial_mode: HessianMode = HessianMode.REWEIGHTED,
) -> Linearization:
    """Run Levenberg-Marquardt until the next step is shorter than `tolerance_m`.

    Theseus also reports convergence after repeated rejected steps, so its status is not used.
    """
    if not len(problem.free_columns):
        return problem.linearize(start, initial_mode)
    history = _IterationHistory(problem, initial_mode)
    current = history.linearize(start)
    if not current.step_m >= tolerance_m:  # it is NaN if no step can be computed
        return current
    variable = _StateVariable(problem, start.values.detach()[None], "state")

    def compute_cost(state: State) -> float:
        trial = history.linearize(state)
        if trial.cost < current.cost and not trial.step_m >= tolerance_m:
            raise _ToleranceReached(trial)
        return trial.cost

    def linearize(state: State) -> Linearization:
        nonlocal current
        current = history.linearize(state)
        return current

    model = _CostModel(compute_cost, linearize)
    for damping in _INITIAL_DAMPINGS:
        options = {"adaptive_damping": True, "ellipsoidal_damping": True, "damping": damping}
        try:
            report = _run_layer(variable, model, max_iterations, options)
        except _ToleranceReached as end:
            return end.minimum
        is_exhausted = report.status[0] == th.NonlinearOptimizerStatus.MAX_ITERATIONS
        if linearize(variable.state).step_m < CONVERGED_STEP_M or is_exhausted:
            break
    return current


def attach_gradients(problem: Problem, minimum: State) -> State | None:
    """Return the same minimum, differentiable by the terms' inputs and by its own fixed entries.

    Theseus' implicit mode differentiates one last Newton step, which is exact only with the true
    Hessian. If that is indefinite there is no derivative, and the result is None.
    """
    linearization = problem.linearize_exactly(minimum)
    if math.isnan(linearization.predicted_decrease):
        return None
    variable = _StateVariable(problem, minimum.values.detach()[None], "state")
    # The layer takes a single undamped step from `minimum`, so it needs this linearization only.
    model = _CostModel(lambda _: linearization.cost, lambda _: linearization)
    _run_layer(variable, model, 1, {"backward_mode": "implicit"})
    gradient_carrier = (variable.tensor - variable.tensor.detach())[0]
    return State(minimum.values + gradient_carrier, minimum.pose_count)


class _IterationHistory:
    """The state of one minimization: its Hessian mode and its last two linearizations.

    The mode becomes AVERAGED when the cost levels off. After a step that achieves under a quarter
    of its predicted decrease, it is REWEIGHTED for the remaining iterations.
    """

    def __init__(self, problem: Problem, mode: HessianMode) -> None:
        self._problem, self._mode = problem, mode
        self._has_overshot = False
        self._recent: list[tuple[Linearization, HessianMode]] = []

    def linearize(self, state: State) -> Linearization:
        """Theseus evaluates each state twice, so recent results are reused."""
        for linearization, mode in self._recent:
            is_outdated = self._has_overshot and mode is HessianMode.AVERAGED
            if not is_outdated and torch.equal(linearization.state.values, state.values):
                return linearization
        previous, previous_mode = self._recent[0] if self._recent else (None, None)
        if self._has_overshot:
            self._mode = HessianMode.REWEIGHTED
        elif previous and previous.predicted_decrease < _AVERAGED_BELOW_DECREASE * previous.cost:
            self._mode = HessianMode.AVERAGED
        is_averaged = previous_mode is self._mode is HessianMode.AVERAGED
        if previous and is_averaged and previous.step_m < _REUSED_HESSIAN_BELOW_M:
            current = self._problem.update_gradient(previous, state)
        else:
            current = self._problem.linearize(state, self._mode)
        if previous and previous_mode is HessianMode.AVERAGED:
            self._has_overshot |= not previous.cost - current.cost > previous.predicted_decrease / 4
        self._recent = [(current, self._mode), *self._recent[:1]]
        return current


@dataclass(frozen=True)
class _CostModel:
    compute_cost: Callable[[State], float]
    linearize: Callable[[State], Linearization]


def _run_layer(
    variable: _StateVariable, model: _CostModel, max_iterations: int, options: dict[str, Any]
) -> Any:
    """Leave the result in `variable`, and return Theseus' report."""
    objective = _Objective(cost := _ReducedCost(variable, model))
    optimizer = _LevenbergMarquardt(objective, max_iterations=max_iterations)
    try:
        return th.TheseusLayer(optimizer, vectorize=False)({}, options)[1]
    finally:
        del cost.model  # Theseus' objects form a cycle, which would keep the matches in memory


class _Objective(th.Objective):  # type: ignore[misc]
    def __init__(self, cost: _ReducedCost) -> None:
        super().__init__(dtype=torch.float64)
        self.to(cost.variable.device)
        self.add(cost)
        self._cost = cost

    def error_metric(self, input_tensors: dict[str, Tensor] | None = None, **_: object) -> Tensor:
        """Evaluate a trial without assigning it to the variable and undoing that."""
        variable = self._cost.variable
        values = input_tensors[variable.name] if input_tensors else variable.tensor
        return self._cost.compute_cost(values)

    def retract_vars_sequence(
        self, delta: Tensor, variables: Sequence[_StateVariable], **_: object
    ) -> None:
        """Apply a step without Theseus' intermediate variable and its masks over a batch."""
        [variable] = variables
        variable.tensor = variable.apply_step(delta)


class _LevenbergMarquardt(th.LevenbergMarquardt):  # type: ignore[misc]
    def _update_info(self, *_: object) -> None:
        """Skip Theseus' iteration history, which is not read and which NumPy 2 warns about."""

    def _check_convergence(self, cost: Tensor, last_cost: Tensor) -> Tensor:
        """End the loop only if the cost has stalled; the step's length decides otherwise."""
        return cost.new_full((1,), math.isclose(cost, last_cost, rel_tol=1e-15), dtype=torch.bool)


class _StateVariable(th.Manifold):  # type: ignore[misc]
    def __init__(self, problem: Problem, tensor: Tensor, name: str | None = None) -> None:
        self.problem = replace(problem, terms=())
        super().__init__(tensor, dtype=tensor.dtype, name=name)

    @property
    def state(self) -> State:
        return State(self.tensor[0], self.problem.layout.pose_count)

    @staticmethod
    def _init_tensor(tensor: Tensor) -> Tensor:
        return tensor

    def dof(self) -> int:
        return len(self.problem.free_columns)

    def apply_step(self, delta: Tensor) -> Tensor:
        return self.state.retract(self.problem.expand_step(delta[0])).values[None]

    def _copy_impl(self, new_name: str | None = None) -> _StateVariable:
        return _StateVariable(self.problem, self.tensor.clone(), new_name)

    def _raise_not_implemented(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("abstract in Theseus, but its optimizers never call it")

    _retract_impl = _local_impl = _raise_not_implemented
    _project_impl = normalize = _check_tensor_impl = _raise_not_implemented


class _ReducedCost(th.CostFunction):  # type: ignore[misc]
    def __init__(self, variable: _StateVariable, model: _CostModel, name: str | None = None):
        super().__init__(th.ScaleCostWeight(variable.tensor.new_ones(1, 1)), name=name)
        self.variable, self.model = variable, model
        self.register_optim_var("variable")

    def dim(self) -> int:
        return self.variable.dof() + 1

    def compute_cost(self, values: Tensor) -> Tensor:
        """Return half the squared error. Theseus would accept a step for which that is NaN."""
        cost = self.model.compute_cost(State(values[0], self.variable.problem.layout.pose_count))
        return values.new_full((1,), math.inf if math.isnan(cost) else cost)

    def error(self) -> Tensor:
        return self.jacobians()[1]

    def jacobians(self) -> tuple[list[Tensor], Tensor]:
        linearization = self.model.linearize(self.variable.state)
        remainder = math.sqrt(2 * max(0.0, linearization.cost - linearization.predicted_decrease))
        jacobian = F.pad(linearization.cholesky_factor.T, (0, 0, 0, 1))
        return [jacobian[None]], F.pad(linearization.residual, (0, 1), value=remainder)[None]

    # The weight is 1, so applying it would only cost time.
    weighted_error, weighted_jacobians_error = error, jacobians

    def _copy_impl(self, new_name: str | None = None) -> _ReducedCost:
        return _ReducedCost(self.variable.copy(), self.model, new_name)
