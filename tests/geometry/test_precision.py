"""Geometry under a caller's reduced matmul precision. `test_cuda.py` uses real TF32."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.problems import make_problem, measure_max_error
from calibnet import AdjustmentSettings
from calibnet.geometry import poses
from tests.helpers import solve_problem


class EmulatedTf32(TorchDispatchMode):
    """Truncates the float32 operands of matrix products to TF32's 10 mantissa bits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0] in ("mm", "bmm", "addmm", "baddbmm", "matmul"):
            args = [
                (x.view(torch.int32) & -8192).view(x.dtype) if x.dtype == torch.float32 else x
                for x in args
            ]
        return function(*args, **(kwargs or {}))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield EmulatedTf32()
    torch.set_float32_matmul_precision("highest")


def test_transformed_points_keep_their_precision(tf32):
    pose = poses.exp(torch.tensor([0.3, -0.2, 1, 0.5, 0, 0], dtype=torch.float64))
    points = 50 * torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    expected = poses.transform(pose, points.double())
    with tf32:
        rounded = points @ pose[:3, :3].T.float() + pose[:3, 3]
        transformed = poses.transform(pose, points)
    assert (rounded - expected).abs().max() > 0.01
    assert (transformed - expected).abs().max() < 1e-4


def test_autocast_does_not_round_transformed_points():
    points = torch.tensor([[50.01, 0.0, 0.0]])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(poses.transform(torch.eye(4), points), points)


def test_the_adjustment_keeps_its_precision(tf32):
    cameras = make_problem([500], noise_px=0, outliers=0)
    with tf32:
        result = solve_problem(cameras, AdjustmentSettings(), torch.float32)
    metres, degrees = measure_max_error(result.camera_from_lidar, [cameras[0].truth])
    assert metres < 2e-5
    assert degrees < 1e-4
