from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.problems import make_problem
from calibnet import AdjustmentSettings, BundleAdjustment
from calibnet.adjustment import problem
from calibnet.geometry import poses

pytestmark = pytest.mark.filterwarnings("ignore::calibnet.ZeroGradientWarning")
STRONG = AdjustmentSettings(gate_px=8, pose_prior=1e4, relative_prior=3e4, tolerance_m=1e-11)


def make_rig(counts, seed=0, **options):
    """Lenses, matches whose pixels and confidences require gradients, and first estimates."""
    cameras = make_problem(counts, seed, **{"noise_px": 3, "weighted": True} | options)
    matches = [camera.build_matches() for camera in cameras]
    for part in matches:
        part.pixels.requires_grad_(), part.confidence.requires_grad_()
    return [c.lens for c in cameras], matches, torch.tensor(np.stack([c.start for c in cameras]))


@pytest.mark.parametrize(
    "name",
    [
        "pixels",
        "confidence",
        "points",
        pytest.param("information", marks=pytest.mark.slow),
        "first",
    ],
)
def test_every_partial_derivative_against_central_differences(name):
    lenses, matches, first = make_rig([20, 14], outliers=0.2)
    layer, generator = BundleAdjustment(STRONG), torch.Generator().manual_seed(0)
    roots = torch.eye(2) + 0.2 * torch.randn(20, 2, 2, generator=generator).double()
    matches[0] = replace(matches[0], information=roots.mT @ roots)
    probe = torch.randn(2, 4, 4, generator=generator).double()
    solution = layer(lenses, matches, first)
    assert 6 < solution.inliers[0].sum() < 20, "the gate must drop some"
    without_priors = BundleAdjustment(replace(STRONG, pose_prior=0, relative_prior=0))
    prior_shift = poses.distance(
        solution.camera_from_lidar, without_priors(lenses, matches, first).camera_from_lidar
    )
    assert prior_shift[0].min() > 0.01, "the priors must matter"

    def compute_loss(change, inliers):
        if name == "first":
            result = layer(lenses, matches, poses.exp(change) @ first, inliers=inliers)
        else:
            moved = replace(matches[0], **{name: getattr(matches[0], name) + change})
            result = layer(lenses, [moved, matches[1]], first, inliers=inliers)
        return (result.camera_from_lidar * probe).sum()

    shape = (2, 6) if name == "first" else getattr(matches[0], name).shape
    change = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    [gradient] = torch.autograd.grad(compute_loss(change, None), change)
    size = {"pixels": 1e-2, "points": 1e-4, "first": 1e-4}.get(name, 1e-3)
    with torch.no_grad():
        steps = size * torch.eye(change.numel(), dtype=torch.float64).view(-1, *shape)
        ends = torch.tensor(
            [[compute_loss(s, solution.inliers), compute_loss(-s, solution.inliers)] for s in steps]
        )
    expected = (ends[:, 0] - ends[:, 1]) / (2 * size)
    assert (gradient.flatten() - expected).norm() < 1e-4 * expected.norm()


def compute_gradients(result, matches):
    columns = [column for part in matches for column in (part.pixels, part.confidence)]
    return torch.autograd.grad(result.camera_from_lidar.square().sum(), columns)


def test_a_batch_gives_each_rig_what_it_gets_alone_and_counts_the_skipped():
    rigs = [make_rig([200, 40]), make_rig([90], 1), make_rig([100, 3, 50], 2), make_rig([0], 3)]
    with torch.no_grad():  # every match of one camera is the same
        degenerate = rigs[2][1][2]
        degenerate.points[:], degenerate.pixels[:] = (
            degenerate.points[5].clone(),
            degenerate.pixels[5].clone(),
        )
        rigs[0][1][0].pixels[7] = torch.nan
    layer = BundleAdjustment(AdjustmentSettings(gate_px=None))
    batch = layer.batch(*zip(*rigs, strict=True))
    assert batch.skipped == {"degenerate": 3}
    assert batch.rigs[2].skipped == (None, "degenerate", "degenerate")
    for result, inputs in zip(batch.rigs, rigs, strict=True):
        solution = compute_gradients(result, inputs[1])
        torch.testing.assert_close(solution, compute_gradients(layer(*inputs), inputs[1]))
        assert [bool(g.any()) for g in solution[::2]] == [fault is None for fault in result.skipped]
        assert all(g.isfinite().all() for g in solution)


def test_an_unconverged_solve_has_zero_gradients():
    inputs = make_rig([300], start_m=1, start_deg=5)
    result = BundleAdjustment(AdjustmentSettings(max_iterations=1, gate_px=None))(*inputs)
    assert result.skipped == ("unconverged",)
    assert not any(g.any() for g in compute_gradients(result, inputs[1]))


def test_a_saddle_has_zero_gradients():
    """Each point is matched twice, far to either side, so the truth is a saddle point."""
    [camera] = make_problem([100], noise_px=0, outliers=0)
    exact, offset_px = camera.build_matches(), torch.tensor([12.0, 0])
    matches = exact.join([replace(exact, pixels=exact.pixels + s * offset_px) for s in (1, -1)])
    matches.pixels.requires_grad_(), matches.confidence.requires_grad_()
    layer = BundleAdjustment(AdjustmentSettings(gate_px=None))
    result = layer([camera.lens], [matches], torch.tensor(camera.truth)[None])
    assert result.skipped == ("indefinite",)
    assert not any(g.any() for g in compute_gradients(result, [matches]))


def test_the_gauss_newton_hessian_gives_wrong_gradients(monkeypatch):
    inputs = make_rig([300])
    layer = BundleAdjustment(AdjustmentSettings(gate_px=None))
    [exact, _] = compute_gradients(layer(*inputs), inputs[1])
    monkeypatch.setattr(
        problem, "compute_exact_hessian", lambda *a: problem.linearize_terms(*a).hessian.detach()
    )
    [gauss_newton, _] = compute_gradients(layer(*inputs), inputs[1])
    assert (gauss_newton - exact).norm() > 0.1 * exact.norm()
