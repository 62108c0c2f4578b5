"""Per-frame rotations, on exact matches whose frames are each rotated by a known angle."""

from dataclasses import replace

import pytest
import torch

from calibnet import AdjustmentSettings, Matches, Pinhole
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.frame_rotations import FrameRotations
from calibnet.estimation.refinement import refine_fit
from calibnet.geometry import poses
from calibnet.geometry.ground import Z_UP
from calibnet.validation.evidence import measure_evidence

LENS = Pinhole(800, 400, 600.0, 600.0, 400.0, 200.0)
SETTINGS = AdjustmentSettings(cauchy_scale_px=8.0, gate_px=None, pose_prior=0.0, relative_prior=0.0)
TRUTH = poses.inverse(poses.BODY_FROM_OPTICAL)
FRAME_COUNT, SIGMA_RAD = 12, 0.003


@pytest.fixture(scope="module")
def problem():
    """Each frame has its own range of depths, so that its rotation resembles a translation."""
    torch.manual_seed(0)
    rotations = SIGMA_RAD * torch.randn(FRAME_COUNT, 3, dtype=torch.float64)
    rotations -= rotations.mean(0)
    parts = []
    for index, rotation in enumerate(rotations):
        pixels = torch.rand(300, 2) * torch.tensor([LENS.width, LENS.height])
        camera_points = LENS.unproject(pixels) * (4 + 2 * index) * (1 + torch.rand(300, 1))
        pose = poses.exp(torch.cat([rotation, torch.zeros(3)])) @ TRUTH
        points = poses.transform(poses.inverse(pose), camera_points)
        parts.append(Matches(points, pixels, torch.ones(300), torch.full((300,), 5 * index)))
    fit = CameraFit(LENS, TRUTH, Matches.join(parts))
    information = torch.eye(3, dtype=torch.float64).repeat(FRAME_COUNT, 1, 1) / SIGMA_RAD**2
    start = FrameRotations(5 * torch.arange(FRAME_COUNT), 0 * rotations, information)
    refined = refine_fit(refine_fit(replace(fit, frame_rotations=start), SETTINGS), SETTINGS)
    return rotations, refine_fit(fit, SETTINGS), refined


def test_the_rotations_are_recovered_and_no_longer_bias_the_position(problem):
    rotations, rigid, refined = problem
    torch.testing.assert_close(refined.frame_rotations.values, rotations, atol=1e-4, rtol=0)
    assert poses.measure_distance(rigid.camera_from_lidar, TRUTH)[0] > 0.005
    assert poses.measure_distance(refined.camera_from_lidar, TRUTH)[0] < 0.001


def test_the_sigma_keeps_the_standard_error_of_the_mean_rotation(problem):
    rotations, _, refined = problem
    covariance = measure_evidence(refined, (), Z_UP, SETTINGS).sensitivity.noise_covariance
    expected = rotations.std(0) / FRAME_COUNT**0.5
    torch.testing.assert_close(covariance.diagonal()[:3].sqrt(), expected, atol=0, rtol=0.1)
