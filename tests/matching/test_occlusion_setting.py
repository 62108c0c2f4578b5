import pytest
import torch

from calibnet import FeatureCache, Pinhole, Scan, Settings, View
from calibnet.matching.cmrnext.matcher import CmrNextMatcher
from calibnet.matching.cmrnext.network import CmrNext, CmrNextSettings, Flow
from calibnet.matching.registry import build_matchers


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 4), ({"occlusion_radius_px": 0}, 5), ({"occlusion_radius_px": 8}, 5)],
)
def test_cmrnext_drops_a_point_that_nearer_ones_surround(options, expected_count, monkeypatch):
    """Four points at 2 m lie 9 px from one at 50 m, along both axes."""
    lens = Pinhole(64, 64, 700.0, 700.0, 32.0, 32.0)
    pixels = 32.5 + 9 * torch.tensor([[0, 0], [1, 1], [1, -1], [-1, 1], [-1, -1]])
    points = lens.unproject(pixels) * torch.tensor([50, 2, 2, 2, 2])[:, None]
    view = View(0, torch.zeros(3, 64, 64, dtype=torch.uint8), Scan(points), lens)
    monkeypatch.setattr(CmrNextMatcher, "predict_flow", lambda *_: Flow(torch.zeros(1, 2, 64, 64)))
    [matcher] = build_matchers([CmrNext(CmrNextSettings())], Settings(device="cpu", **options))
    [matches] = matcher.match_batch([view], [torch.eye(4).double()], FeatureCache(0))
    assert len(matches) == expected_count
    assert options or matcher.occlusion == (9, 3.9999)
