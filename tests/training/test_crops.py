import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from calibnet import DistortedPinhole
from calibnet.errors import DamagedFrameError
from calibnet.matching.compact.network import to_pixels
from calibnet.training.data.augmentation import augment_images
from calibnet.training.data.crops import CropSettings, extract_crops
from calibnet.training.data.examples import load_example
from calibnet.training.data.flow_crops import FlowCropSettings
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.resampling import resample_windows
from calibnet.training.data.samples import RigSamples
from calibnet.training.data.simulated import SimulatedRigs
from calibnet.training.losses.matching import compute_cross_entropy

FLOW = FlowCropSettings(160, 96, translation_m=0.2, rotation_deg=2, colour=0)


@pytest.fixture(scope="module")
def example(street):
    return load_example(LabelledRecording(street), "front", 3, 800, 0.15)


def encode_coordinates(example):
    """Return the example with an image whose red is u / 2 and whose green is v."""
    u, v = example.lens.make_pixel_grid().unbind(-1)
    return replace(example, image=torch.stack([u / 2, v, v]).byte())


def assert_targets_match_image(crop, lens):
    projected = lens.project(crop.points[0])[0]
    uncropped = crop.targets[0] @ crop.uncrop[0, :, :2].T + crop.uncrop[0, :, 2]
    torch.testing.assert_close(uncropped, projected, atol=0.01, rtol=0)
    grid = (2 * crop.targets[None] + 1) / torch.tensor([160, 96]) - 1
    decoded = F.grid_sample(crop.image, grid, align_corners=False)[0, :2, 0].T
    assert (decoded * torch.tensor([510, 255]) - projected).abs().median() < 1


@pytest.mark.parametrize("distorted", [False, True])
def test_targets_of_a_batch_with_different_lenses_match_each_image(example, distorted, monkeypatch):
    monkeypatch.setattr("calibnet.training.data.crops.augment_images", lambda images, _: images)
    second_lens = example.lens.crop(30, 10, 400, 200)
    if distorted:
        second_lens = DistortedPinhole(400, 200, 380.0, 380.0, 220.0, 95.0, (-0.2, 0.05, 0, 0, 0))
    second = replace(example, lens=second_lens, cloud=example.cloud[::2])
    examples = [encode_coordinates(example), encode_coordinates(second)] * 5
    crops = CropSettings().sample_crops(examples, np.random.default_rng(0))
    assert len(crops.sources.unique(dim=0)) == 10
    for index, source in enumerate(examples):
        assert_targets_match_image(crops[index : index + 1], source.lens)


@pytest.mark.parametrize("halved_from_px", [0, 1920])
def test_flow_crops_match_their_images(street, halved_from_px):
    crop_sampler = replace(FLOW, halved_from_px=halved_from_px)
    example = load_example(LabelledRecording(street), "front", 3, *crop_sampler.example_limits)
    example = encode_coordinates(example)
    crops = crop_sampler.sample_crops([example] * 10, np.random.default_rng(0))
    assert len(crops.sources.unique(dim=0)) > 6
    for index in range(10):
        crop = crops[index : index + 1]
        assert_targets_match_image(crop, example.lens)
        if halved_from_px:
            u, v = crop.sources[0].long().T
            assert (crop.lidar[0, 0, v, u] > 0).all()
            expected = (crop.targets - crop.sources)[0]
            expected[expected.abs() < 0.5] = 0
            assert (crop.flow[0, :2, v, u].T - expected).abs().quantile(0.99) < 1e-3


def test_windows_equal_torchs_antialiased_resize(example):
    scales = np.array([0.375, 0.75, 1.25])
    origins = torch.tensor(0.5 / scales - 0.5).float()[:, None].expand(-1, 2)
    windows = resample_windows([example] * 3, origins, scales, (128, 64))
    for window, scale in zip(windows, scales, strict=True):
        image = example.image[None] / 255
        expected = F.interpolate(image, scale_factor=scale, mode="bilinear", antialias=True)
        # torch renormalises its filter at the image's border, where these replicate the pixels.
        assert (window - expected[0, :, :64, :128])[:, 2:, 2:].abs().max() < 1e-4


def test_the_splat_shows_each_point_at_its_source(example):
    cloud = example.cloud.clone()
    cloud[:, 3] = cloud[:, 0] / cloud[:, 2]
    examples = [replace(example, cloud=cloud)] * 8
    crops = CropSettings(without_intensity=0).sample_crops(examples, np.random.default_rng(0))
    for splat, sources, points in zip(crops.lidar, crops.sources, crops.points, strict=True):
        u, v = (sources / 2).long().clamp_min(0).T
        ranks = (splat[2] / splat[0])[v.clamp_max(47), u.clamp_max(79)]
        assert np.corrcoef(ranks, points[:, 0] / points[:, 2])[0, 1] > 0.99


def test_positions_do_not_depend_on_the_precision_of_matrix_products(example):
    expected = extract_crops([example] * 2, CropSettings(), np.random.default_rng(0))
    with torch.autocast("cpu", torch.bfloat16):
        actual = extract_crops([example] * 2, CropSettings(), np.random.default_rng(0))
    assert torch.equal(actual.sources, expected.sources)
    assert torch.equal(actual.targets, expected.targets)


def test_a_crop_with_too_few_points_is_replaced(example):
    sparse, rng = replace(example, cloud=example.cloud[:5]), np.random.default_rng(0)
    crops = extract_crops([sparse, example], CropSettings(), rng)
    assert torch.equal(crops.image[0], crops.image[1])
    assert crops.lidar[0, 0].sum() > 100
    assert extract_crops([sparse, sparse], CropSettings(), rng) is None


def test_damaged_frames_are_skipped(street):
    def fail():
        raise DamagedFrameError("truncated")

    damaged = replace(street.frames[0], images=dict.fromkeys(street.rig.cameras, fail))
    labelled = LabelledRecording(replace(street, frames=[damaged, street.frames[3]]))
    [camera] = RigSamples([labelled], CropSettings(), 1, 3, (0,), 2)[0]
    assert len(camera.crops) == 3


def test_only_dense_scans_are_thinned(example):
    def count_points(source, probability):
        crops = extract_crops(
            [source] * 6, CropSettings(thinned=probability), np.random.default_rng(0)
        )
        return float(crops.lidar[:, 0].sum())

    assert example.is_dense
    assert count_points(example, 1) < 0.6 * count_points(example, 0)
    assert count_points(replace(example, is_dense=False), 1) == count_points(example, 0)


def test_augmentation_follows_its_seed_and_leaves_torchs_alone():
    images, state = torch.linspace(0, 1, 16).expand(4, 3, 16, 16), torch.get_rng_state()
    first, second, third = (augment_images(images, np.random.default_rng(s)) for s in (0, 0, 1))
    assert torch.equal(first, second)
    assert (first - third).abs().mean() > 0.03
    assert torch.equal(torch.get_rng_state(), state)


def test_the_loss_is_least_when_the_mean_lies_on_the_target():
    logits, target = torch.zeros(1, 1, 4, 5, requires_grad=True), torch.tensor([[[6.7, 8.2]]])
    optimizer = torch.optim.Adam([logits], 0.3)
    for _ in range(300):
        optimizer.zero_grad()
        compute_cross_entropy(logits, target).backward()
        optimizer.step()
    density = logits.detach().flatten().softmax(0).view(4, 5)
    mean = torch.stack([density.sum(0) @ torch.arange(5.0), density.sum(1) @ torch.arange(4.0)])
    assert to_pixels(mean).tolist() == pytest.approx([6.7, 8.2], abs=0.02)


def test_an_unrendered_rig_can_be_sent_to_a_loader_process():
    recording = SimulatedRigs().open(3).recording
    received = pickle.loads(pickle.dumps(recording))
    assert torch.equal(received.frames[1].scan().points, recording.frames[1].scan().points)
