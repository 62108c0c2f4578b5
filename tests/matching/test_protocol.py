"""Users' matchers, and the feature cache."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import calibnet
from calibnet import EvaluationSettings, FeatureCache, MatcherCapabilities, Settings
from calibnet.geometry import poses
from tests.helpers import MinimalMatcher, assert_near, perturb_rig, select_camera


@dataclass
class CachingMatcher:
    minimal: MinimalMatcher
    capabilities: MatcherCapabilities
    batch_sizes: list = field(default_factory=list)
    encoded_frames: list = field(default_factory=list)

    def match_batch(self, views, camera_from_lidar, cache):
        self.batch_sizes.append(len(views))
        for view in views:
            cache.get_or_compute(view.image, "features", lambda v=view: self.encode_image(v))
        return list(map(self.minimal.match, views, camera_from_lidar, strict=True))

    def encode_image(self, view):
        self.encoded_frames.append(view.frame)
        return torch.zeros(1000, dtype=torch.uint8)


@pytest.fixture
def front(street):
    return select_camera(street, "front")


def test_a_minimal_matcher_calibrates_checks_and_is_evaluated(front):
    matchers = [MinimalMatcher(front.rig.require_calibrated_poses()["front"])]
    result = calibnet.calibrate(perturb_rig(front, 0.05, 0.3), out="out", matchers=matchers)
    assert (result.trusted, result.cameras["front"].frames) == (True, 10)
    assert_near(
        result.rig.require_calibrated_poses(), front.rig.require_calibrated_poses(), 1e-4, 1e-3
    )
    assert json.loads(Path("out/result.json").read_text())["settings"]["weights"] == [
        "MinimalMatcher"
    ]
    assert calibnet.check(front, matchers=matchers).passed

    def evaluate(matcher):
        protocol = EvaluationSettings(trials=1, default_procedure=False)
        rows = calibnet.evaluate(
            front, None, None, Settings(frames=2), protocol, matchers=[matcher]
        ).rows
        return rows["per_camera"]["all terms"].cameras["front"].et_m

    shifted = poses.displaced(matchers[0].truth, torch.zeros(3), torch.tensor([0.2, 0, 0]))
    assert [evaluate(matchers[0]), evaluate(MinimalMatcher(shifted))] == pytest.approx(
        [0, 0.2], abs=1e-3
    )


@pytest.mark.parametrize(("cache_bytes", "encoding_count"), [(10_000, 10), (4000, 16), (0, 20)])
def test_declared_batches_and_the_cache_bound(front, cache_bytes, encoding_count):
    capabilities = MatcherCapabilities(
        max_batch_pixels=4 * 512 * 224, feature_cache_bytes=cache_bytes
    )
    matcher = CachingMatcher(
        MinimalMatcher(front.rig.require_calibrated_poses()["front"]), capabilities
    )
    calibnet.calibrate(front, settings=Settings(), matchers=[matcher])
    assert matcher.batch_sizes[:3] == [4, 4, 2]
    # The first round matches ten frames, and the first rounds of the two halves five each.
    assert len(matcher.encoded_frames) >= encoding_count
    assert (len(matcher.encoded_frames) == 10) == (cache_bytes == 10_000)


def test_cache_entries_are_released_with_their_source():
    cache, sources = FeatureCache(100), [torch.zeros(1) for _ in range(3)]
    values = [cache.get_or_compute(source, "key", lambda: torch.zeros(10)) for source in sources]
    assert cache.byte_count == 80
    assert cache.get_or_compute(sources[1], "key", lambda: 1 / 0) is values[1]
    del sources[0]
    assert cache.byte_count == 40
    assert cache.get_or_compute_batch(sources, "key", lambda rows: rows)[1] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matchers": []}, "matchers is empty"),
        ({"matchers": [object()]}, "object has no wide"),
        ({"matchers": [object()], "settings": Settings(weights=("a.tar",))}, "not both"),
    ],
)
def test_bad_matchers(front, options, message):
    with pytest.raises(calibnet.InputError, match=message):
        calibnet.calibrate(front, **options)
