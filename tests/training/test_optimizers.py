import pytest
import torch

from calibnet.training.optimizers import OrthogonalAdamW, build_adam, build_muon


def record_schedule(scheduler, step_count):
    """Return the learning rate and the first beta of each step."""
    group, values = scheduler.optimizer.param_groups[0], []
    for _ in range(step_count):
        values.append((group["lr"], group["betas"][0]))
        scheduler.optimizer.step()
        scheduler.step()
    return values


def test_cmrnexts_schedule():
    values = record_schedule(build_adam(torch.nn.Linear(1, 1), 3e-4, 5e-6, 100), 100)
    for step, expected in ((0, (3e-5, 0.95)), (39, (3e-4, 0.85)), (99, (3e-10, 0.95))):
        assert values[step] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("time_fraction", "expected"), [(0, 0.5), (0.8, 0.25), (1.1, 0)])
def test_muons_decay_follows_the_nearer_limit(time_fraction, expected):
    scheduler = build_muon(torch.nn.Linear(1, 1), 1, 0, 100, lambda: time_fraction)
    assert record_schedule(scheduler, 61)[60][0] == pytest.approx(expected)


def test_kernels_take_the_steps_of_torchs_muon():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, side, bias=False) for side in (3, 3, 2)))
    kernels = list(model.parameters())
    initial = [kernel.detach().flatten(1).clone() for kernel in kernels]
    matrices = [matrix.clone().requires_grad_() for matrix in initial]
    optimizer = OrthogonalAdamW(model, 0.01, 0.1)
    reference = torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            matrix.grad = torch.randn_like(matrix)
            kernel.grad = matrix.grad.view_as(kernel).clone()
        optimizer.step()
        reference.step()
    for kernel, matrix, start in zip(kernels, matrices, initial, strict=True):
        # torch's iteration is in bfloat16.
        assert (kernel.flatten(1) - matrix).norm() < 0.04 * (matrix - start).norm()
