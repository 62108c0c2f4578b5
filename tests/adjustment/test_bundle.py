from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import RigidTransform

from benchmarks.problems import make_problem, measure_max_error
from calibnet import AdjustmentSettings, BundleAdjustment
from calibnet.adjustment.theseus_import import th
from tests.helpers import solve_problem

PAPER = AdjustmentSettings()
STRONG = AdjustmentSettings(pose_prior=3e4, relative_prior=1e5)


def solve_with_scipy(cameras, settings, roots=None):
    """The paper's fit, gate and refit, written from its formula with SciPy alone."""
    firsts = [RigidTransform.from_matrix(camera.start) for camera in cameras]
    roots = roots or [np.tile(np.eye(2), (len(camera.points), 1, 1)) for camera in cameras]

    def compute_errors(index, pose):
        camera, lens = cameras[index], cameras[index].lens
        moved = pose.apply(camera.points)
        error = (
            camera.pixels - moved[:, :2] / moved[:, 2:] * [lens.fx, lens.fy] - [lens.cx, lens.cy]
        )
        return np.einsum("nij,nj->ni", roots[index], error)

    def make_poses(x):
        return [RigidTransform.from_exp_coords(twist) for twist in x.reshape(-1, 6)]

    def compute_residuals(x, keep):
        current, parts = make_poses(x), []
        for i, camera in enumerate(cameras):
            weighted = (np.sqrt(camera.confidence)[:, None] * compute_errors(i, current[i]))[
                keep[i]
            ]
            relative = (weighted**2).sum(1, keepdims=True) / settings.cauchy_scale_px**2
            parts.append((weighted * np.sqrt(np.log1p(relative) / relative)).ravel())
            parts.append(settings.pose_prior**0.5 * (firsts[i].inv() * current[i]).as_exp_coords())
        for i, j in combinations(range(len(cameras)), 2):
            change = (firsts[j] * firsts[i].inv()).inv() * current[j] * current[i].inv()
            parts.append(settings.relative_prior**0.5 * change.as_exp_coords())
        return np.concatenate(parts)

    x = np.concatenate([first.as_exp_coords() for first in firsts])
    keep = [slice(None)] * len(cameras)
    for _ in range(2):
        used = keep
        x = least_squares(compute_residuals, x, args=(keep,), ftol=1e-14, xtol=1e-10, gtol=None).x
        keep = [
            np.linalg.norm(compute_errors(i, pose), axis=1) <= settings.gate_px
            for i, pose in enumerate(make_poses(x))
        ]
        cost = (compute_residuals(x, used) ** 2).sum()
    return np.stack([pose.as_matrix() for pose in make_poses(x)]), used, cost


@pytest.mark.parametrize("settings", [PAPER, STRONG], ids=["paper", "strong priors"])
@pytest.mark.parametrize("counts", [[300], [1500, 200], [150, 300, 80, 200, 250, 120]])
def test_the_optimum_is_scipys(counts, settings):
    cameras = make_problem(counts, seed=len(counts), noise_px=1.5, weighted=True)
    result = solve_problem(cameras, settings)
    expected, inliers, cost = solve_with_scipy(cameras, settings)
    metres, degrees = measure_max_error(result.camera_from_lidar, expected)
    assert metres < 1e-5
    assert degrees < 1e-4
    assert result.converged.all()
    assert result.cost == pytest.approx(cost, rel=1e-7)
    assert all(np.array_equal(a, b) for a, b in zip(result.inliers, inliers, strict=True))
    if settings is STRONG:
        assert (
            measure_max_error(
                result.camera_from_lidar, solve_problem(cameras, PAPER).camera_from_lidar
            )[0]
            > 0.01
        )


def test_information_weighs_each_direction():
    cameras = make_problem([400, 300], weighted=True)
    roots = [
        np.random.default_rng(i).normal(size=(len(c.points), 2, 2)) for i, c in enumerate(cameras)
    ]
    roots[0][::2, 1] = 0  # edges
    matches = [
        replace(camera.build_matches(), information=torch.tensor(root.swapaxes(1, 2) @ root))
        for camera, root in zip(cameras, roots, strict=True)
    ]
    starts = torch.tensor(np.stack([camera.start for camera in cameras]))
    result = BundleAdjustment()([camera.lens for camera in cameras], matches, starts)
    assert (
        measure_max_error(result.camera_from_lidar, solve_with_scipy(cameras, PAPER, roots)[0])[0]
        < 1e-5
    )


@pytest.mark.parametrize("counts", [[500, 50], [60_000, 300]], ids=["small", "sampled first"])
def test_float32_agrees_with_float64(counts):
    cameras, settings = make_problem(counts, noise_px=3), replace(PAPER, gate_px=None)
    single, double = (
        solve_problem(cameras, settings, dtype) for dtype in (torch.float32, torch.float64)
    )
    assert single.converged.all()
    assert measure_max_error(single.camera_from_lidar, double.camera_from_lidar)[0] < 2e-4


@pytest.mark.parametrize("seed", range(10))
def test_a_far_start_with_many_outliers(seed):
    cameras = make_problem([2000, 500], seed, outliers=0.5, start_m=1.0, start_deg=8)
    result = solve_problem(cameras, PAPER, torch.float32)
    assert result.converged.all()
    assert (
        measure_max_error(result.camera_from_lidar, np.stack([camera.truth for camera in cameras]))[
            0
        ]
        < 0.02
    )


def test_it_is_a_theseus_layer_that_solves(monkeypatch):
    monkeypatch.setattr(th.TheseusLayer, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        solve_problem(make_problem([50]), PAPER)


def test_nan_rows_and_points_behind_change_nothing():
    [camera] = make_problem([300])
    clean = solve_problem(
        [
            replace(
                camera,
                **{k: getattr(camera, k)[3:] for k in ("points", "pixels", "confidence", "frame")},
            )
        ],
        PAPER,
    )
    camera.pixels[0], camera.points[1], camera.points[2] = np.nan, np.inf, -camera.points[2]
    corrupted = solve_problem([camera], PAPER)
    assert not corrupted.inliers[0][:3].any()
    assert measure_max_error(corrupted.camera_from_lidar, clean.camera_from_lidar)[0] < 1e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_empty_degenerate_and_fixed_cameras_do_not_affect_the_others(dtype):
    cameras = make_problem([300, 0, 3, 300, 300])
    cameras[3].points[:], cameras[3].pixels[:] = cameras[3].points[0], cameras[3].pixels[0]
    settings = AdjustmentSettings(pose_prior=0, relative_prior=0)
    result = solve_problem(cameras, settings, dtype, fixed=[False] * 4 + [True])
    assert result.converged[[0, 1, 2, 4]].tolist() == [True, False, False, True]
    assert (
        measure_max_error(
            result.camera_from_lidar[0], solve_problem(cameras[:1], settings).camera_from_lidar
        )[0]
        < 1e-4
    )
    for index in (1, 2, 4):
        np.testing.assert_allclose(
            result.camera_from_lidar[index], cameras[index].start, atol=1e-12
        )


def test_running_out_of_iterations_is_not_convergence():
    cameras = make_problem([300], start_m=1, start_deg=5)
    assert not solve_problem(
        cameras, AdjustmentSettings(max_iterations=1, gate_px=None)
    ).converged.any()
