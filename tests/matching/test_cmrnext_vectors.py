"""CMRNext against vectors from the authors' implementation, within their stated tolerances."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.plain_cmrnext import PlainCmrNext
from calibnet import Pinhole
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.cmrnext import inputs
from calibnet.matching.cmrnext.matcher import CmrNextMatcher
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View
from calibnet.matching.weights import load_networks
from calibnet.recordings.recording import Scan
from calibnet.training.adapters import predict
from calibnet.training.data.samples import Crops
from calibnet.training.losses.matching import compute_flow_loss
from tests.helpers import VECTORS, make_synthetic_state, write_checkpoint

NETWORK, VARIANTS, GEOMETRY = (
    {
        key: torch.from_numpy(array)
        for key, array in np.load(VECTORS / f"vectors_{name}.npz").items()
    }
    for name in ("network", "variants", "geometry")
)
LENS = Pinhole(250, 120, *GEOMETRY["intrinsics"].tolist())
IMAGE, DEPTH = NETWORK["image"].permute(2, 0, 1), NETWORK["depth"]
FLOW_PX, INTERMEDIATE, METRES = 0.002, 1e-3, 1e-4


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Each variant, by way of a file in the authors' layout."""
    directory = tmp_path_factory.mktemp("checkpoints")
    return cache(
        lambda variant="": load_networks([write_checkpoint(directory / "a.tar", variant)])[0]
    )


def assert_matches_vector(actual, vectors, key, tolerance):
    step = int(key.rpartition("_s")[2]) if key[-3:-1] == "_s" else 1
    np.testing.assert_allclose(
        actual.detach()[..., ::step, ::step], vectors[key], atol=tolerance, rtol=0, err_msg=key
    )


def make_network_inputs():
    lidar = inputs.encode_fourier_features(inputs.pad_maps(DEPTH / 160), 12)
    return inputs.pad_maps(inputs.normalise_image(IMAGE / 255))[None], lidar[None]


def test_weights_and_inputs(network):
    sums = [float(network().state_dict()[key].double().sum()) for key in make_synthetic_state()]
    np.testing.assert_allclose(sums, NETWORK["weight_sums"], atol=1e-6)
    assert sum(p.numel() for p in network().parameters()) == 6_462_368
    image, lidar = make_network_inputs()
    assert_matches_vector(image[0], NETWORK, "net_image_s4", INTERMEDIATE)
    assert_matches_vector(lidar[0], NETWORK, "net_lidar_s4", INTERMEDIATE)


def test_every_intermediate_and_the_flow(network):
    model, calls, hooks = network(), {}, []
    for name, module in model.named_modules():
        if name.count(".") <= 1:
            hooks.append(
                module.register_forward_hook(
                    lambda _, i, o, n=name: calls.setdefault(n, []).append((i, o))
                )
            )
    with torch.no_grad():
        flows = model(*make_network_inputs(), every_iteration=True)
    for hook in hooks:
        hook.remove()
    for encoder in ("fnet_img", "fnet_lidar", "cnet"):
        for part, step in (("conv1", 8), ("layer1", 8), ("layer2", 4), ("layer3", 2)):
            assert_matches_vector(
                calls[f"{encoder}.{part}"][0][1][0],
                NETWORK,
                f"{encoder}_{part}_s{step}",
                INTERMEDIATE,
            )
        assert_matches_vector(calls[encoder][0][1][0], NETWORK, f"{encoder}_out_s2", INTERMEDIATE)
    for iteration in (1, 2, 12):
        (lookup, _), motion = calls["update_block.encoder"][iteration - 1]
        hidden = calls["update_block.gru"][iteration - 1][1]
        for name, actual in (("lookup", lookup), ("motion", motion), ("hidden", hidden)):
            assert_matches_vector(actual[0], NETWORK, f"it{iteration}_{name}_s3", INTERMEDIATE)
    assert_matches_vector(
        calls["update_block.mask"][-1][1][0] / 4, NETWORK, "it12_mask_s3", INTERMEDIATE
    )
    steps = torch.cat([output for _, output in calls["update_block.flow_head"]])
    assert_matches_vector(steps.cumsum(0), NETWORK, "coarse_flow", INTERMEDIATE)
    assert_matches_vector(flows[0].flow[0], NETWORK, "it1_flow_s4", FLOW_PX)
    assert_matches_vector(flows[-1].flow[0], NETWORK, "flow", FLOW_PX)


@torch.no_grad()
def test_the_matcher_prepares_the_same_inputs(network):
    assert_matches_vector(
        CmrNextMatcher(network()).predict_flow([IMAGE], [DEPTH], FeatureCache(0)).flow[0],
        NETWORK,
        "flow",
        FLOW_PX,
    )


@pytest.mark.parametrize("variant", ["nll", "nll_frozen", "der", "rgb_nofourier"])
@torch.no_grad()
def test_variants(network, variant):
    output = CmrNextMatcher(network(variant)).predict_flow([IMAGE], [DEPTH], FeatureCache(0))
    assert_matches_vector(output.flow[0], VARIANTS, f"{variant}_flow_s3", FLOW_PX)
    if variant != "rgb_nofourier":
        assert_matches_vector(
            output.uncertainty[0], VARIANTS, f"{variant}_uncertainty_s3", INTERMEDIATE
        )


@torch.no_grad()
def test_odd_pyramid_sizes(network):
    [output] = network()(*(F.pad(tensor, (0, 8, 0, 8)) for tensor in make_network_inputs()))
    assert_matches_vector(output.flow[0], VARIANTS, "pad136x264_flow_s3", FLOW_PX)


@torch.no_grad()
def test_half_resolution(network):
    depth = VARIANTS["half_depth"]
    assert_matches_vector(
        inputs.pad_maps(inputs.halve_resolution(depth[None] / 160))[0],
        VARIANTS,
        "half_net_depth",
        1e-7,
    )
    output = CmrNextMatcher(network(), True).predict_flow(
        [VARIANTS["half_image"].permute(2, 0, 1)], [depth], FeatureCache(0)
    )
    assert_matches_vector(output.flow[0], VARIANTS, "half_flow_s3", FLOW_PX)


def test_projection_and_back_projection():
    depth = inputs.render_depth_image(GEOMETRY["points"], LENS, GEOMETRY["extrinsic_initial"])
    assert_matches_vector(depth, GEOMETRY, "depth", METRES)
    pixels, points = inputs.back_project_depth(depth, LENS)
    # The vectors are in scan order, and list the one tie twice.
    rows = {tuple(pixel): row for row, pixel in enumerate(pixels.tolist())}
    order = [rows[tuple(pixel)] for pixel in GEOMETRY["pixels"].long().tolist()]
    assert len(set(order)) == len(pixels) == 8350
    assert_matches_vector(points[order], GEOMETRY, "points_backprojected", METRES)


@pytest.mark.parametrize("case", "abc")
def test_occlusion_filter(case):
    threshold, radius = GEOMETRY[f"occlusion_{case}_params"].tolist()
    keep = inputs.remove_occluded_points(DEPTH, LENS, int(radius), threshold) > 0
    is_unambiguous = ~GEOMETRY[f"occlusion_{case}_borderline"].bool()
    assert torch.equal(
        keep[is_unambiguous], GEOMETRY[f"occlusion_{case}_keep"].bool()[is_unambiguous]
    )


def test_targets_and_their_halving():
    initial, true = (GEOMETRY[f"extrinsic_{name}"].double() for name in ("initial", "true"))
    flow, mask = inputs.compute_target_flow(DEPTH.double(), LENS, true @ poses.inverse(initial))
    flow = torch.where(flow.abs() < 0.5, 0, flow)
    assert torch.equal(mask, GEOMETRY["target_mask"].bool())
    assert_matches_vector(flow, GEOMETRY, "target_flow", METRES)
    assert_matches_vector(inputs.halve_resolution(DEPTH[None])[0], GEOMETRY, "half_depth", METRES)
    assert_matches_vector(inputs.halve_resolution(flow) / 2, GEOMETRY, "half_target_flow", METRES)
    assert torch.equal(
        inputs.halve_resolution(mask[None].float())[0] > 0, GEOMETRY["half_target_mask"].bool()
    )


def test_losses_and_gradients(network, tmp_path):
    target, mask = (
        inputs.pad_maps(GEOMETRY["target_flow"]),
        inputs.pad_maps(GEOMETRY["target_mask"]).bool(),
    )

    def compute_loss(outputs):
        return compute_flow_loss(outputs, target[None], mask[None, None], gaussian=True)[0]

    with torch.no_grad():
        outputs = network()(*make_network_inputs(), every_iteration=True)
        actual = {
            "loss": compute_loss(outputs),
            "epe": (outputs[-1].flow[0] - target).norm(dim=0)[mask].mean(),
            "loss_nll": compute_loss(network("nll")(*make_network_inputs(), every_iteration=True)),
        }
    # By the path that training takes, which normalises the padding too.
    model = load_networks([write_checkpoint(tmp_path / "a.tar")])[0].train()
    grey = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    image, zero_pixels = inputs.pad_maps(IMAGE / 255 - grey) + grey, torch.zeros(1, 2)
    columns = (
        image,
        inputs.pad_maps(DEPTH[None]),
        zero_pixels,
        zero_pixels,
        torch.ones(1, 3),
        torch.eye(2, 3),
    )
    crops = Crops(*(c[None] for c in columns), flow=torch.cat([target, mask[None]])[None])
    actual["train_loss"] = predict(model, crops, 1, False).loss[0]
    actual["train_loss"].backward()
    parts = (model.fnet_img, model.fnet_lidar, model.cnet, model.update_block)
    norms = [torch.nn.utils.get_total_norm([p.grad for p in part.parameters()]) for part in parts]
    for key, value in (actual | {"train_grad_norms": torch.stack(norms)}).items():
        np.testing.assert_allclose(value.detach(), GEOMETRY[key], rtol=1e-3, err_msg=key)


def test_the_benchmarks_baseline_is_the_same_function():
    image, lidar = make_network_inputs()
    assert_matches_vector(
        PlainCmrNext(make_synthetic_state())(image, lidar), NETWORK, "flow", FLOW_PX
    )


def test_image_features_are_computed_once_per_image(network):
    view = View(0, IMAGE, Scan(GEOMETRY["points"]), LENS)
    [matching_pass], calls = make_cascade([CmrNextMatcher(network())]), []
    with network().fnet_img.register_forward_hook(lambda *_: calls.append(1)):
        first, second = (
            matching_pass.match_view(replace(view), GEOMETRY["extrinsic_initial"].double())
            for _ in range(2)
        )
    assert len(calls) == 1
    assert torch.equal(first.pixels, second.pixels)


def test_a_batch_gives_each_views_own_matches(network, street):
    matcher, camera = CmrNextMatcher(network("nll"), True), street.rig.cameras["front"]
    views = [
        View(i, street.load_image(i, "front"), street.frames[i].scan(), camera.lens) for i in (1, 6)
    ]
    guesses = [camera.camera_from_lidar, street.rig.require_calibrated_poses()["left"]]
    for view, guess, actual in zip(
        views, guesses, matcher.match_batch(views, guesses, FeatureCache(0)), strict=True
    ):
        [alone] = matcher.match_batch([view], [guess], FeatureCache(0))
        assert len(alone) > 500
        torch.testing.assert_close(actual.get_columns(), alone.get_columns(), atol=FLOW_PX, rtol=0)
