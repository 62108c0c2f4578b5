from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from calibnet import Pinhole, Settings
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.compact import inputs
from calibnet.matching.likelihood import Likelihoods
from calibnet.matching.protocol import View
from calibnet.matching.weights import load_matchers
from calibnet.progress import ignore_progress
from calibnet.recordings.recording import Scan
from tests.helpers import assert_near, load_cascade, load_views

LENS = Pinhole(64, 48, 300.0, 300.0, 32.0, 24.0)


def make_gaussian_likelihood(mean, sigmas):
    """One point, whose likelihood is a Gaussian in cells of 4 px round pixel (100, 50)."""
    cells = torch.arange(-8, 9, dtype=torch.float64)
    along_u, along_v = (
        torch.exp(-0.5 * ((cells - m) / s) ** 2) for m, s in zip(mean, sigmas, strict=True)
    )
    ratios, row = along_v[:, None] * along_u, cells.new_tensor
    return Likelihoods(
        row([[0, 0, 1]]), row([[0, 0]]), row([1]), torch.tensor([0]),
        ratios=(ratios / ratios.mean())[None], centres=row([[100, 50]]), cell_px=row([[4, 4]]),
    )  # fmt: skip


def test_a_fitted_match_has_the_gradient_of_the_log_likelihood():
    likelihood, projections = (
        make_gaussian_likelihood((1.3, -0.6), (1, 2)),
        torch.tensor([[102.0, 51.0]], dtype=torch.float64),
    )
    match = likelihood.fit_gaussians(projections, 1.0)
    expected = [
        (
            likelihood.compute_log_likelihood(projections + step, 1.0)[0]
            - likelihood.compute_log_likelihood(projections - step, 1.0)[0]
        )
        / 2e-5
        for step in 1e-5 * torch.eye(2, dtype=torch.float64)
    ]
    np.testing.assert_allclose(
        match.information[0] @ (match.pixels - projections)[0], torch.cat(expected), rtol=1e-6
    )


def test_repeated_fits_converge_to_the_mean_between_cells():
    likelihood, projections = (
        make_gaussian_likelihood((1.3, -0.6), (1, 2)),
        torch.tensor([[100.0, 50.0]], dtype=torch.float64),
    )
    for _ in range(30):
        projections = likelihood.fit_gaussians(projections, 1.0).pixels
    assert projections[0].tolist() == pytest.approx([105.2, 47.6], abs=0.01)


def test_an_edge_constrains_only_across_itself():
    match = make_gaussian_likelihood((0.5, 0), (1, 1e6)).fit_gaussians(
        torch.tensor([[101.0, 53.0]], dtype=torch.float64), 1.0
    )
    assert match.information[0, 1, 1] < 1e-3 * match.information[0, 0, 0]


def test_a_splat_keeps_the_sub_pixel_position():
    sums = inputs.splat_points(
        torch.tensor([[20.3, 11.9]]), torch.tensor([5.0]), torch.tensor([0.2]), LENS
    )
    rows, columns = np.mgrid[:24, :32] * 2 + 0.5
    assert [(sums[0].numpy() * grid).sum() for grid in (columns, rows)] == pytest.approx(
        [20.3, 11.9]
    )
    assert sums.sum((1, 2)).tolist() == pytest.approx([1, np.log(5), 0.2])


def test_points_seen_between_those_of_a_near_wall_are_hidden():
    grid = torch.cartesian_prod(torch.arange(0.0, 64, 3), torch.arange(0.0, 48, 3))
    wall, background = 5 * LENS.unproject(grid[grid[:, 0] < 31]), 20 * LENS.unproject(grid + 1)
    is_visible = inputs.find_visible_points(torch.cat([wall, background]), LENS)
    assert is_visible[: len(wall)].all()
    assert not is_visible[len(wall) :][(grid[:, 0] < 27) & (grid[:, 1] < 42)].any()
    assert is_visible[len(wall) :][(grid[:, 0] > 33) & (grid[:, 0] < 62)].all()


def test_intensity_may_be_on_any_scale():
    points, intensity = (
        torch.ones(500, 3),
        torch.rand(500, generator=torch.Generator().manual_seed(0)),
    )
    ranks = inputs.compute_intensity_ranks(Scan(points, intensity))
    assert torch.equal(
        ranks, inputs.compute_intensity_ranks(Scan(points, 4096 * intensity.square()))
    )
    assert not inputs.compute_intensity_ranks(Scan(points, torch.full((500,), 7.0))).any()


def test_every_pass_finds_the_true_pixels_from_a_wrong_pose(street):
    lens, truth = street.rig.cameras["front"].lens, street.rig.require_calibrated_poses()["front"]
    view = View(0, street.load_image(4, "front"), street.frames[4].scan(), lens)
    guess = poses.displaced(truth, truth.new_tensor([1, -1.5, 0]), truth.new_zeros(3))  # 12 px
    for matcher in load_cascade():
        matches = matcher.match_view(view, guess)
        errors = (matches.pixels - lens.project(poses.transform(truth, matches.points))[0]).norm(
            dim=1
        )
        assert errors[matches.confidence > matches.confidence.median()].median() < 4


@pytest.mark.parametrize("points", [[], [[-10.0, 0, 0]], [[10.0, 0, 0]]])
def test_a_scan_with_almost_no_points_in_view(street, points):
    scan = Scan(torch.tensor(points).view(-1, 3))
    view = View(0, street.load_image(0, "front"), scan, street.rig.cameras["front"].lens)
    for matcher in load_cascade():
        assert len(matcher.match_view(view, street.rig.require_calibrated_poses()["front"])) == sum(
            x > 0 for x, _, _ in points
        )


def test_reduced_precision_leaves_the_pose_where_it_was(street):
    views, settings = load_views(street, {"front": [2, 6]}), Settings()
    last, start = (
        load_matchers(settings)[-1],
        {"front": street.rig.require_calibrated_poses()["front"]},
    )
    full, reduced = (
        align_cameras(views, start, make_cascade([matcher]), settings, ignore_progress)[
            "front"
        ].camera_from_lidar
        for matcher in (last, replace(last, network=deepcopy(last.network), reduced_precision=True))
    )
    assert not torch.equal(full, reduced)
    assert_near({"": reduced}, {"": full}, 0.005, 0.02)
