"""The inlier ratio and the sigmas for sparse scanners. `benchmarks/sparse.py` has the long runs."""

import pytest
import torch

import calibnet
from benchmarks.sparse import make_recording, run_nuscenes
from calibnet import Likelihoods, Settings
from tests.helpers import assert_near, perturb_rig


def draw_matches(sigmas_cells, inlier_ratio, count=4000):
    """Return Gaussian likelihoods, and projections of which that fraction is drawn from them."""
    generator, sigmas = torch.Generator().manual_seed(0), torch.tensor(sigmas_cells)
    along_u, along_v = (-0.5 * (torch.arange(-8.0, 9) / sigmas[:, None]) ** 2).exp()
    ratios, zeros = along_v[:, None] * along_u, torch.zeros(count, 2)
    likelihoods = Likelihoods(
        torch.zeros(count, 3),
        zeros,
        torch.ones(count),
        torch.zeros(count).long(),
        ratios=(ratios / ratios.mean()).expand(count, -1, -1),
        centres=zeros,
        cell_px=zeros + 4,
    )
    inliers = sigmas * torch.randn(count, 2, generator=generator)
    outliers = 17 * torch.rand(count, 2, generator=generator) - 8.5
    is_inlier = torch.arange(count)[:, None] < inlier_ratio * count
    return likelihoods, 4 * torch.where(is_inlier, inliers, outliers)


@pytest.mark.parametrize("inlier_ratio", [0, 0.3, 1])
@pytest.mark.parametrize("sigmas_cells", [(1.0, 1.0), (1.0, 3.0), (3.0, 3.0)])
def test_the_inlier_ratio_does_not_depend_on_the_distributions_width(sigmas_cells, inlier_ratio):
    likelihoods, projections = draw_matches(sigmas_cells, inlier_ratio)
    assert likelihoods.estimate_inlier_ratio(projections, 4) == pytest.approx(
        inlier_ratio, abs=0.06
    )


def test_flat_distributions_have_no_inliers():
    likelihoods, projections = draw_matches((50.0, 50.0), 1)
    assert likelihoods.estimate_inlier_ratio(0 * projections, 4) < 0.05


@pytest.mark.slow
def test_a_local_map_is_accurate_and_narrows_the_pitch_sigma():
    results = {}
    for variant in ("standing", "driving"):
        recording = make_recording(variant, 301)
        result = calibnet.calibrate(perturb_rig(recording, 0.3, 10), settings=Settings(frames=8))
        assert_near(result.rig.get_poses(), recording.rig.get_poses(), 0.04, 0.2)
        results[variant] = result.cameras["camera"]
        assert results[variant].agreement > 0.8
    # The principal point adds the same variance to both.
    standing_variance, driving_variance = (result.sigma_deg[0] ** 2 for result in results.values())
    gap_variance = 2**2 * (0.03**2 + 1 / (12 * 8**2))  # beams 2° apart, and eight views
    assert standing_variance - driving_variance > 0.8 * gap_variance


def test_a_real_32_beam_scanner_needs_no_search(data, monkeypatch):
    monkeypatch.setenv("CALIBNET_DATA", str(data))
    run = run_nuscenes(0)
    [camera] = run["cameras"].values()
    assert not run["has_searched"]
    assert not any("inlier" in reason for reason in camera["reasons"])
    assert camera["error"][0] < 0.07
    assert camera["error"][1] < 0.25
