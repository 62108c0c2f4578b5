"""The sensor model's Jacobians, and the errors between two calibrations."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from calibnet import Matches
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import (
    LENS_PARAMETERS,
    Parameter,
    change_lens,
    measure_lens_changes,
)
from calibnet.estimation.refinement import refine_fit
from calibnet.geometry import poses
from calibnet.geometry.motion import measure_twist
from calibnet.geometry.projection_errors import compute_pose_error, compute_projection_errors_deg
from calibnet.settings import AdjustmentSettings
from tests.helpers import LENSES

IDENTITY = torch.eye(4, dtype=torch.float64)
CHANGES = dict(zip(LENS_PARAMETERS, (0.03, 0.02, -0.004, 0.005, -0.008), strict=True))


def sample_points(lens, count=1500):
    generator = torch.Generator().manual_seed(0)
    fractions = 0.1 + 0.8 * torch.rand(count, 2, generator=generator, dtype=torch.float64)
    rays = lens.unproject(fractions * torch.tensor([lens.width, lens.height]))
    return rays * (3 + 20 * torch.rand(count, 1, generator=generator))


@pytest.mark.parametrize("name", LENSES)
def test_lens_changes_are_measured_as_they_were_applied(name):
    lens = LENSES[name]
    assert measure_lens_changes(lens, change_lens(lens, CHANGES)) == pytest.approx(CHANGES)


def test_a_changed_pinhole_projects_as_in_opencv():
    lens = LENSES["pinhole"]
    points, scale = sample_points(lens, 50), math.exp(0.03)
    matrix = np.diag([scale * lens.fx, scale * lens.fy, 1])
    matrix[:2, 2] = lens.cx + 0.005 * lens.width, lens.cy - 0.008 * lens.width
    coefficients = np.array([0.02, -0.004, 0, 0])
    expected, _ = cv2.projectPoints(points.numpy(), np.zeros(3), np.zeros(3), matrix, coefficients)
    pixels, _ = change_lens(lens, CHANGES).project(points)
    np.testing.assert_allclose(pixels, expected[:, 0], atol=1e-8)


@pytest.mark.parametrize("name", ["pinhole", "plumb_bob", "fisheye", "mei"])
def test_exact_matches_give_the_lens_and_the_timing(name):
    stated_lens, offset_s, readout_s = LENSES[name], 0.02, 0.03
    true_lens = change_lens(stated_lens, CHANGES)
    exposed_points = sample_points(true_lens)
    pixels, _ = true_lens.project(exposed_points)
    frames = torch.arange(len(pixels)) % 10
    velocities = -(4.0 + frames[:, None]) * exposed_points.new_tensor([0.6, 0, 0.8])
    delays_s = offset_s + readout_s * (pixels[:, 1:] / (true_lens.height - 1) - 0.5)
    points = exposed_points - delays_s * velocities
    matches = Matches(points, pixels, torch.ones_like(pixels[:, 0]), frames, None, velocities)
    fit = CameraFit(stated_lens, IDENTITY, matches, free_parameters=frozenset(Parameter))
    for _ in range(4):
        # As when the images are matched again, the rows are those of the current estimate.
        unshifted_fit = replace(fit, matches=matches, time_offset_s=0.0, readout_time_s=0.0)
        offset_fit = unshifted_fit.with_model(replace(fit, readout_time_s=0.0))
        fit = refine_fit(offset_fit.with_model(fit), AdjustmentSettings(gate_px=None))
    assert fit.time_offset_s == pytest.approx(offset_s, abs=3e-4)
    assert fit.readout_time_s == pytest.approx(readout_s, abs=1e-3)
    assert measure_lens_changes(stated_lens, fit.lens) == pytest.approx(CHANGES, abs=2e-3)
    assert measure_twist(poses.log(fit.camera_from_lidar))[0] < 0.01


def test_a_rotation_that_cancels_a_shift_of_the_principal_point_is_no_error():
    lens = LENSES["pinhole"]
    shifted_lens, angle = replace(lens, cy=lens.cy + 8), math.atan(8 / lens.fy)
    pose = poses.exp(IDENTITY.new_tensor([angle, 0, 0, 0, 0, 0]))
    assert compute_pose_error(shifted_lens, pose, lens, IDENTITY).abs().max() < 1e-9
    points = sample_points(lens)
    cancelled, uncancelled = (
        compute_projection_errors_deg(points, shifted_lens, p, lens, IDENTITY, (5, 50)).median()
        for p in (pose, IDENTITY)
    )
    assert cancelled < 0.1
    assert uncancelled == pytest.approx(math.degrees(angle), rel=0.15)
