import math

import pytest
import torch

from calibnet import Pinhole
from calibnet.matching.compact.inputs import compute_gap_input, splat_points


def compute_two_beam_gap(upper_m, lower_m, gap_px):
    """Return the middle column of the gap input for beams at rows 9.5 and 9.5 + `gap_px`."""
    u = torch.arange(32.0).repeat(2)
    v, depth_m = torch.tensor([[9.5, 9.5 + gap_px], [upper_m, lower_m]]).repeat_interleave(32, 1)
    splat = splat_points(torch.stack([u, v], 1), depth_m, 0 * u, Pinhole(32, 96, 1, 1, 0, 0))
    return compute_gap_input(splat[None])[0, :, :, 8]


def test_the_gap_input_holds_the_depth_ratio_and_not_the_depth():
    near, far = compute_two_beam_gap(4, 2, 28), compute_two_beam_gap(40, 20, 28)
    torch.testing.assert_close(near, far)
    assert near[0, 6:18].tolist() == pytest.approx([-math.log1p(50 * math.log(2)) / 2] * 12)
    assert near[2, 6] == -near[2, 17] < 0
    assert not near[:, :6].any()
    assert not near[:, 18:].any()


def test_distant_beams_are_not_neighbours():
    assert not compute_two_beam_gap(4, 2, 72).any()
