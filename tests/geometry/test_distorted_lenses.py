from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from calibnet import AdjustmentSettings, BundleAdjustment, Matches
from calibnet.geometry import poses
from calibnet.matching.warps import rotate_pose
from tests.helpers import LENSES

ZERO = np.zeros(3)
for_all_lenses = pytest.mark.parametrize("lens", LENSES.values(), ids=LENSES)


def sample_points(count, widest_deg, seed=0):
    rng = np.random.default_rng(seed)
    angle, around = np.radians(rng.uniform(0, widest_deg, count)), rng.uniform(0, 7, count)
    rays = np.c_[np.sin(angle) * np.cos(around), np.sin(angle) * np.sin(around), np.cos(angle)]
    return torch.tensor(rays * rng.uniform(2, 30, (count, 1)))


def make_camera_matrix(lens):
    return np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1.0]])


@pytest.mark.parametrize("name", ["plumb_bob", "rational", "prism", "fisheye"])
def test_projections_and_jacobians_match_opencv(name):
    lens, points = LENSES[name], sample_points(300, 85 if name == "fisheye" else 40)
    module, shifts = (cv2.fisheye, slice(11, 14)) if name == "fisheye" else (cv2, slice(3, 6))
    expected, jacobian = module.projectPoints(
        points.numpy()[:, None], ZERO, ZERO, make_camera_matrix(lens), np.array(lens.distortion)
    )
    pixels, valid = lens.project(points)
    assert valid.all()
    np.testing.assert_allclose(pixels, expected[:, 0], atol=1e-8)
    start = 0 if name == "fisheye" else 6
    np.testing.assert_allclose(
        lens.compute_parameter_jacobian(points).flatten(0, 1),
        jacobian[:, start : start + len(lens.parameters)],
        atol=1e-6,
    )
    np.testing.assert_allclose(
        lens.compute_point_jacobian(points).flatten(0, 1), jacobian[:, shifts], atol=1e-6
    )


def test_mei_is_opencvs_pinhole_behind_a_unit_sphere():
    lens, points = LENSES["mei"], sample_points(300, 100)
    behind = points.numpy() / points.norm(dim=1, keepdim=True).numpy() + [0, 0, lens.distortion[0]]
    expected = cv2.projectPoints(
        behind, ZERO, ZERO, make_camera_matrix(lens), np.array(lens.distortion[1:])
    )[0]
    pixels, valid = lens.project(points)
    assert valid.all()
    np.testing.assert_allclose(pixels, expected[:, 0], atol=1e-8)


@for_all_lenses
def test_jacobians_match_differences_all_over_the_image(lens):
    points = torch.cat([sample_points(2000, 180), torch.tensor([[0, 0, 5.0]])])
    points = points[lens.observe(points)[1]]
    steps = 1e-6 * torch.eye(3).double()
    derivatives = [
        (lens.project(points + s)[0] - lens.project(points - s)[0]) / 2e-6 for s in steps
    ]
    torch.testing.assert_close(
        lens.compute_point_jacobian(points), torch.stack(derivatives, 2), rtol=1e-4, atol=1e-4
    )


@for_all_lenses
def test_tensor_parameters_give_the_same_pixels_and_the_analytic_jacobian(lens):
    points = sample_points(400, 180)
    points = points[lens.observe(points)[1]]

    def project(parameters):
        return lens.with_parameters(parameters).project(points)[0]

    torch.testing.assert_close(project(lens.parameters), lens.project(points)[0])
    steps = 1e-6 * torch.eye(len(lens.parameters)).double()
    differences = [project(lens.parameters + s) - project(lens.parameters - s) for s in steps]
    expected = torch.stack(differences, 2) / 2e-6
    automatic = torch.autograd.functional.jacobian(project, lens.parameters)
    for jacobian in (lens.compute_parameter_jacobian(points), automatic):
        torch.testing.assert_close(jacobian, expected, rtol=1e-5, atol=1e-5)


@for_all_lenses
def test_no_point_folds_back_into_the_image(lens):
    """Each point that is seen lies on its pixel's own ray."""
    points = torch.cat([sample_points(20_000, 180), torch.zeros(1, 3)])
    pixels, seen = lens.observe(points)
    assert pixels.isfinite().all()
    assert seen.sum() > 1000
    result = lens.unproject(pixels[seen]) * lens.compute_depth(points[seen])[:, None]
    assert result.isfinite().all(1).float().mean() > 0.99
    assert (result - points[seen]).nan_to_num().abs().max() < 1e-3


def test_opencv_itself_would_fold_such_a_point():
    lens, point = replace(LENSES["plumb_bob"], distortion=(-0.3, 0, 0, 0)), np.array([[1.8, 0, 1]])
    folded = cv2.projectPoints(
        point, ZERO, ZERO, make_camera_matrix(lens), np.array(lens.distortion)
    )[0]
    assert lens.contains(torch.tensor(folded)).all()
    assert not lens.observe(torch.tensor(point))[1].any()


@for_all_lenses
def test_a_rotated_lens_sees_the_rotated_image(lens):
    points = sample_points(100, 35)
    u, v = lens.project(points)[0].T
    rotated = lens.rotate_90().project(
        poses.transform(rotate_pose(torch.eye(4).double(), 1), points)
    )[0]
    torch.testing.assert_close(rotated, torch.stack([v, lens.width - 1 - u], 1))


@pytest.mark.parametrize("has_velocities", [False, True])
def test_the_adjustment_and_its_gradients_on_a_rig_of_every_model(has_velocities):
    rng, lenses = np.random.default_rng(1), list(LENSES.values())
    points = [
        (p := sample_points(1500, 120, i))[lens.observe(p)[1]][:80] for i, lens in enumerate(lenses)
    ]
    velocities = [
        torch.tensor(rng.normal(0, 5, p.shape)) if has_velocities else None for p in points
    ]
    seen = [p + 0.004 * v if has_velocities else p for p, v in zip(points, velocities, strict=True)]
    exact = torch.cat([lens.project(p)[0] for lens, p in zip(lenses, seen, strict=True)])
    starts = poses.exp(torch.tensor(rng.normal(0, 0.002, (len(lenses), 6))))
    solver = BundleAdjustment(AdjustmentSettings(4, None, 0, 0, tolerance_m=1e-11))

    def solve_rig(pixels):
        columns = zip(points, pixels.split(80), velocities, strict=True)
        ones = torch.ones(80).double()
        result = solver(
            lenses, [Matches(p, u, ones, ones.long(), None, v) for p, u, v in columns], starts
        )
        offsets = [result.time_offsets_s[:, None] - 0.004] if has_velocities else []
        return torch.cat([poses.log(result.camera_from_lidar), *offsets], 1)

    assert solve_rig(exact).abs().max() < 1e-8
    pixels = (exact + torch.tensor(rng.normal(0, 2, exact.shape))).requires_grad_()
    weights = torch.tensor(rng.normal(size=(len(lenses), 6 + has_velocities)))
    [gradient] = torch.autograd.grad((solve_rig(pixels) * weights).sum(), pixels)
    step = torch.tensor(rng.normal(0, 1e-3, exact.shape))
    with torch.no_grad():
        expected = ((solve_rig(pixels + step) - solve_rig(pixels - step)) * weights).sum(1) / 2
    torch.testing.assert_close(
        (gradient * step).view(len(lenses), -1).sum(1), expected, rtol=1e-4, atol=1e-10
    )
