"""What a GPU needs of the compact matcher, and the rows that it skips on a CPU."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from calibnet import FeatureCache, Settings
from calibnet.geometry import poses
from calibnet.geometry.matches import transfer_matches
from calibnet.matching.weights import load_matchers
from tests.helpers import load_views

SYNCHRONIZING_OPERATIONS = {torch.ops.aten.nonzero, torch.ops.aten._local_scalar_dense}


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operations whose result a host must wait for."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += operation.overloadpacket in SYNCHRONIZING_OPERATIONS
        return operation(*arguments, **keywords or {})


@pytest.fixture(scope="module")
def views(street):
    return load_views(street, {"front": [0, 3, 5, 8]})["front"]


@pytest.fixture(scope="module")
def pose(street):
    return street.rig.cameras["front"].camera_from_lidar


def measure_pixel_changes(first, second):
    """Return the fraction of `first`'s points that `second` has, and their pixels' distances."""
    distances_m, rows = torch.cdist(first.points.double(), second.points.double()).min(1)
    is_shared = distances_m < 1e-4
    return is_shared.float().mean(), (first.pixels - second.pixels[rows]).norm(dim=1)[is_shared]


@pytest.mark.parametrize("pass_index", range(3))
def test_a_batch_gives_the_matches_of_single_views(views, pose, pass_index):
    matcher = load_matchers(Settings(device="cpu"))[pass_index]
    behind = replace(views[0].scan, points=-views[0].scan.points.abs())
    batch = [*views[:2], replace(views[2], scan=behind)]
    *results, empty = matcher.match_batch(batch, [pose] * 3, FeatureCache(0))
    assert len(empty) == 0
    for view, matches in zip(batch, results, strict=False):
        [expected] = matcher.match_batch([view], [pose], FeatureCache(0))
        shared_fraction, changes_px = measure_pixel_changes(expected, matches)
        assert (len(matches), shared_fraction > 0.8) == (len(expected), True)
        assert changes_px.median() < 0.15 * expected.cell_size_px


def test_a_larger_batch_needs_no_more_synchronizations(views, pose):
    matcher, counts = load_matchers(Settings(device="cpu"))[0], []
    for batch in (views[:1], views):
        with SynchronizationCounter() as counter:
            matcher.match_batch(batch, [pose] * len(batch), FeatureCache(0))
        counts.append(counter.count)
    assert 0 < counts[0] == counts[1]


def test_a_transfer_keeps_each_part(views, pose):
    matcher = load_matchers(Settings(device="cpu"))[0]
    first, second = matcher.match_batch(views[:2], [pose] * 2, FeatureCache(0))
    parts = transfer_matches([first, second[:7]], "meta")
    assert [part.ratios.shape for part in parts] == [first.ratios.shape, second[:7].ratios.shape]
    assert {column.device.type for column in parts[1].get_columns().values()} == {"meta"}


def test_rows_with_few_points_are_skipped_without_moving_the_matches(views, pose):
    matcher, view, heights = load_matchers(Settings(device="cpu"))[-1], views[1], []
    v = view.lens.project(poses.transform(pose, view.scan.points))[0][:, 1]
    is_kept = ((v > 110) & (v < 160)) | (torch.arange(len(v)) % 200 == 0)
    view, cache = replace(view, scan=view.scan[is_kept]), FeatureCache(0)
    for encoder in (matcher.network.lidar_encoder, matcher.network.image_encoder):
        encoder.register_forward_hook(lambda _, inputs, output: heights.append(output.shape[2]))
    [full_matches] = matcher.match_batch([view], [pose], cache)
    with cache.allow_approximations():
        [cropped] = matcher.match_batch([view], [pose], cache)
    assert heights[2] < 0.7 * heights[0] and heights[3] < 0.7 * heights[1]
    shared_fraction, changes_px = measure_pixel_changes(cropped, full_matches)
    assert shared_fraction > 0.9
    assert changes_px.median() < 0.1
