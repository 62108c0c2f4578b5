"""Optimizers, each with its learning rate schedule."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

_WARM_UP_STEPS = 100
_DECAY_FRACTION = 0.8
_MOMENTUM = 0.95


def build_muon(
    model: nn.Module,
    learning_rate: float,
    weight_decay: float,
    step_count: int,
    get_time_fraction: Callable[[], float],
) -> LRScheduler:
    """Return Muon with a warm-up, a plateau and a linear decay to zero.

    The decay ends at `step_count`, or when `get_time_fraction` reaches 1 if that is sooner.
    """
    warm_up_steps = min(_WARM_UP_STEPS, step_count / 10)

    def compute_factor(step: int) -> float:
        progress = min(max(step / step_count, get_time_fraction()), 1)
        return min((step + 1) / warm_up_steps, (1 - progress) / _DECAY_FRACTION, 1)

    return LambdaLR(OrthogonalAdamW(model, learning_rate, weight_decay), compute_factor)


def build_adam(
    model: nn.Module, learning_rate: float, weight_decay: float, step_count: int
) -> LRScheduler:
    """Return CMRNext's: Adam with one cosine cycle, from a tenth of the peak to a millionth."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, learning_rate, weight_decay=weight_decay)
    return OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.4, div_factor=10, final_div_factor=1e5
    )


class OrthogonalAdamW(torch.optim.AdamW):
    """AdamW, except that convolution kernels step along their orthogonalised momentum (Muon).

    `torch.optim.Muon` takes only matrices, and works in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim != 4], "weight_decay": 0.0},
            {"params": [p for p in trained if p.ndim == 4], "weight_decay": weight_decay},
        ]
        super().__init__(groups, lr, foreach=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        kernels_by_shape = defaultdict(list)
        for kernel in self.param_groups[1]["params"]:
            if kernel.grad is not None:
                kernels_by_shape[kernel.shape].append(kernel)
        for kernels in kernels_by_shape.values():
            self._step_kernels(kernels)
        super().step()
        return loss

    @torch.no_grad()
    def _step_kernels(self, kernels: list[Any]) -> None:
        """Update kernels of one shape together, which saves most of a GPU's kernel launches."""
        group, gradients = self.param_groups[1], [kernel.grad for kernel in kernels]
        for kernel in kernels:
            if "momentum" not in self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
            kernel.grad = None  # so that AdamW skips it
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
        directions = _orthogonalize(nesterov.flatten(2))
        # This scale gives the step the same root mean square as AdamW's.
        step_size = 0.2 * max(directions.shape[1:]) ** 0.5 * group["lr"]
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(kernels, directions.view(nesterov.shape).unbind(), alpha=step_size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Adam's version expects a step count in every parameter's state.
        torch.optim.Optimizer.__setstate__(self, state)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring all singular values of (B, M, N) matrices near 1, by Newton-Schulz iterations."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
