"""What the layer says about wrong input, and its gradients for the intrinsics."""

import warnings
from dataclasses import replace

import pytest
import torch

from calibnet import (
    AdjustmentSettings,
    BundleAdjustment,
    CameraObservations,
    InputError,
    ParameterBlock,
    ZeroGradientWarning,
)
from calibnet.geometry import poses
from tests.adjustment.test_gradients import make_rig
from tests.helpers import LENSES


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("confidence", lambda x: x[:, None], r"camera 1: confidence .* \(30,\), not \(30, 1\)"),
        ("confidence", lambda x: 1.0, "not a float"),
        ("pixels", lambda x: x.T, r"pixels .* \(30, 2\), not \(2, 30\)"),
        ("pixels", lambda x: x[:1], r"not \(1, 2\)"),
        ("points", lambda x: x[None], r"points .* \(N, 3\), not \(1, 30, 3\)"),
        ("points", lambda x: x.numpy(), "not a ndarray"),
        ("information", lambda x: torch.eye(2), r"\(30, 2, 2\), not \(2, 2\)"),
    ],
)
def test_a_wrong_column_is_named(name, change, message):
    lenses, matches, first = make_rig([20, 30])
    matches[1] = replace(matches[1], **{name: change(getattr(matches[1], name))})
    with pytest.raises(InputError, match=message):
        BundleAdjustment()(lenses, matches, first)


def test_wrong_lenses_poses_and_jacobians_are_named():
    [lens], [matches], first = make_rig([20])
    layer, blocks = BundleAdjustment(), [ParameterBlock("a", first[0])]
    with pytest.raises(InputError, match=r"poses of shape \(4, 4\)"):
        layer([lens], [matches], first[0])
    with pytest.raises(InputError, match="as lists"):
        layer(lens, matches, first)
    with pytest.raises(InputError, match=r"lens.fx .* \(\), not \(1,\)"):
        layer([replace(lens, fx=torch.tensor([700.0]))], [matches], first)
    blocks.append(ParameterBlock("time", torch.zeros(1)))
    camera = CameraObservations(lens, matches, "a", {"time": matches.points})
    with pytest.raises(InputError, match=r"\(20, 3, 1\), not \(20, 3\)"):
        layer.solve_blocks(blocks, [camera])


def test_a_zero_gradient_warns_once():
    noisy, clean = make_rig([100], noise_px=30), make_rig([100], noise_px=0.5)
    layer = BundleAdjustment()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            layer(*noisy)
        assert layer(*clean).skipped == (None,)
        assert not caught
        assert [layer(*noisy).skipped for _ in range(2)] == [("degenerate",)] * 2
    assert [(item.category, item.filename) for item in caught] == [(ZeroGradientWarning, __file__)]
    assert "gate_px" in str(caught[0].message)


@pytest.mark.parametrize("name", ["pinhole", "plumb_bob", "fisheye", "mei"])
def test_gradients_of_the_intrinsics_against_central_differences(name):
    lens, generator = LENSES[name], torch.Generator().manual_seed(0)
    draws = torch.rand(60, 5, generator=generator, dtype=torch.float64)
    points = (draws[:, :3] - torch.tensor([0.5, 0.5, -0.6])) * 10
    [matches] = make_rig([60])[1]
    pixels = lens.project(points)[0] + 3 * (draws[:, 3:] - 0.5)
    matches = replace(matches, points=points, pixels=pixels, confidence=torch.ones(60).double())
    layer = BundleAdjustment(AdjustmentSettings(gate_px=None, tolerance_m=1e-12))

    def compute_loss(parameters):
        result = layer([lens.with_parameters(parameters)], [matches], torch.eye(4)[None])
        return poses.log(result.camera_from_lidar).sum()

    parameters = lens.parameters.requires_grad_()
    [gradient] = torch.autograd.grad(compute_loss(parameters), parameters)
    with torch.no_grad():
        sizes = torch.where(torch.arange(len(parameters)) < 4, 1e-2, 1e-4).double()
        ends = [compute_loss(parameters + s) - compute_loss(parameters - s) for s in sizes.diag()]
    torch.testing.assert_close(gradient, torch.stack(ends) / (2 * sizes), rtol=2e-3, atol=1e-7)
