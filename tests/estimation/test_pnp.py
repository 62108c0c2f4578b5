import pytest
import torch

from calibnet import Fisheye, Matches, Pinhole
from calibnet.estimation.pnp import solve_pnp
from calibnet.geometry import poses

LENSES = [
    Pinhole(800, 400, 600.0, 600.0, 400.0, 200.0),
    Fisheye(800, 400, 350.0, 350.0, 400.0, 200.0, (0.02, 0.0, 0.0, 0.0)),
]
IDENTITY = torch.eye(4, dtype=torch.float64)
TRUTH = poses.exp(torch.tensor([0.3, -0.2, 0.1, 0.5, -0.4, 1.0], dtype=torch.float64))


def make_matches(lens, inlier_ratio, count=1000):
    generator = torch.Generator().manual_seed(0)
    random_values = torch.rand(count, 6, generator=generator)
    pixels, outliers = random_values[:, :4].view(-1, 2, 2).unbind(1)
    size = torch.tensor([lens.width, lens.height])
    camera_points = lens.unproject(pixels * size) * (4 + 30 * random_values[:, 4:5])
    observed = torch.where(random_values[:, 5:] < inlier_ratio, pixels, outliers) * size
    points = poses.transform(poses.inverse(TRUTH), camera_points)
    return Matches(points, observed, torch.ones(count), torch.zeros(count, dtype=torch.long))


@pytest.mark.parametrize("lens", LENSES)
def test_the_pose_is_found_among_outliers_and_is_repeatable(lens):
    matches = make_matches(lens, 0.25)
    pose = solve_pnp(matches, lens, IDENTITY, seed=3)
    metres, degrees = poses.measure_distance(pose, TRUTH)
    assert metres < 0.002 and degrees < 0.01
    assert torch.equal(pose, solve_pnp(matches, lens, IDENTITY, seed=3))


def test_random_and_degenerate_matches_give_no_pose():
    lens = LENSES[0]
    assert solve_pnp(make_matches(lens, 0.0, count=200), lens, IDENTITY, seed=0) is None
    repeated = make_matches(lens, 1.0)[torch.zeros(50, dtype=torch.long)]
    assert solve_pnp(repeated, lens, IDENTITY, seed=0) is None
