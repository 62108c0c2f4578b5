"""A user's matcher and the match head, trained on whole frames."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from scipy import stats

import calibnet
from calibnet import AdjustmentSettings, InputError, MatcherTraining, Matches, Settings
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.head.features import FEATURE_COUNT
from calibnet.matching.head.network import HeadSettings, MatchHead
from calibnet.matching.registry import build_matchers
from calibnet.matching.weights import load_matchers
from calibnet.training import frozen_matcher
from calibnet.training.data.frames import FrameSamples, FrameSettings
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.losses.matching import compute_match_nll
from calibnet.training.losses.pose import compute_consistency_loss
from tests.helpers import MinimalMatcher, load_cascade, load_views, select_camera


class BiasedMatcher(torch.nn.Module):
    """Exact, except near the right border, where points are up to 2 px off by the same vector."""

    wide, label_sigma = False, (0.0, 0.0)

    def __init__(self, truth, varies_by_frame=False):
        super().__init__()
        self.truth, self.varies_by_frame = truth, varies_by_frame
        self.bias_px = torch.nn.Parameter(torch.tensor([2.0, 0.0]))

    def match(self, view, camera_from_lidar):
        points = view.scan.points[::40]
        camera_points = poses.transform(self.truth, points)
        pixels, is_visible = view.lens.observe(camera_points)
        factor = np.cos(2.5 * view.frame) if self.varies_by_frame else 1.0
        pixels = pixels + float(factor) * self.bias_px * (pixels[:, :1] > 400)
        ones = torch.ones(len(points))
        return Matches(points, pixels, ones, ones.long())[is_visible]


class EchoMatcher(BiasedMatcher):
    def match(self, view, camera_from_lidar):
        return BiasedMatcher(camera_from_lidar).match(view, None)


@pytest.fixture
def front(street):
    return select_camera(street, "front")


@pytest.fixture
def truth(front):
    return front.rig.require_calibrated_poses()["front"]


def make_batch(recording, frame_count=4, index=0):
    options = 1, frame_count, (0,), 20, FrameSettings(), True
    return [FrameSamples([LabelledRecording(recording)], *options)[index]]


def fit_module(module, street_directory, step_count, frame_count=2):
    source = calibnet.Source(str(street_directory), cameras=("front",))
    data = calibnet.TrainingData(
        real=[source], held_out=0.6, simulated_rigs=0, batch_size=1, frames=frame_count
    )
    Trainer(
        accelerator="cpu", max_steps=step_count, limit_val_batches=0, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    ).fit(module, data)  # fmt: skip


@pytest.mark.parametrize("loss", ["matching_weight", "pose_weight"])
def test_a_matcher_object_is_trained_in_place(street_directory, truth, loss):
    matcher = BiasedMatcher(truth)
    options = {"matching_weight": 0, "learning_rate": 0.4, "chunk": 1} | {loss: 1}
    fit_module(MatcherTraining.from_matcher(matcher, **options), street_directory, 8)
    assert matcher.bias_px.norm() < 0.8


@pytest.mark.parametrize(
    ("loss", "frame_count"),
    [("pose_weight", 1), pytest.param("consistency_weight", 2, marks=pytest.mark.slow)],
)
def test_a_head_reduces_a_shared_bias(street_directory, front, truth, loss, frame_count):
    """On its four training frames. The consistency loss sees only a bias that differs by frame."""
    torch.manual_seed(0)
    matcher = BiasedMatcher(truth, varies_by_frame=loss == "consistency_weight")
    options = {"matching_weight": 0, "learning_rate": 0.02, "head": HeadSettings(32), loss: 1}
    module = MatcherTraining.from_matcher(matcher, **options)
    views = load_views(front, {"front": range(4)})["front"]

    def measure_error_m():
        [last_pass] = make_cascade(build_matchers(module.get_networks(), Settings(device="cpu")))
        matches = list(last_pass.match_views(views, [truth] * 4))
        layer = calibnet.BundleAdjustment(AdjustmentSettings(relative_prior=0))
        result = layer([views[0].lens] * 4, matches, truth.expand(4, 4, 4))
        return float(poses.distance(result.camera_from_lidar, truth)[0].mean())

    initial_error_m = measure_error_m()
    fit_module(module, street_directory, 14, frame_count)
    assert measure_error_m() < initial_error_m / 2
    assert torch.equal(matcher.bias_px, torch.tensor([2.0, 0.0]))


def test_the_consistency_loss_ignores_the_label_and_penalizes_an_echo(front, truth):
    def compute_loss(recording, matcher, confidence=1.0):
        batch = make_batch(recording)
        module = MatcherTraining.from_matcher(matcher, consistency_weight=1)
        [[matches]] = module.compute_losses(batch, False)[1].matches
        matches = matches.scale_weights(confidence)
        return compute_consistency_loss(batch, [[matches]], AdjustmentSettings(gate_px=None)).loss

    wrong_pose = poses.displaced(truth, torch.tensor([0.3, 0, 0]), torch.tensor([0.1, 0, 0]))
    mislabelled = front.with_rig(front.rig.with_labels({"front": wrong_pose}))
    varying, constant = BiasedMatcher(truth, True), BiasedMatcher(truth)
    constant.bias_px.data.zero_()
    expected = compute_loss(front, varying).item()
    assert compute_loss(mislabelled, varying).item() == pytest.approx(expected, rel=0.02)
    assert compute_loss(mislabelled, constant) < expected / 20
    assert compute_loss(front, EchoMatcher(truth)) > 1
    assert compute_loss(front, constant, confidence=1e-9) > 1


def test_the_point_loss_is_a_cauchy_distributions_up_to_a_constant():
    rng = np.random.default_rng(0)
    for _ in range(5):
        root, error, confidence = rng.normal(size=(2, 2)), rng.normal(0, 3, 2), rng.random()
        columns = np.zeros(3), error, confidence, 0, root @ root.T
        matches = Matches(*(torch.tensor(np.array([column])) for column in columns))
        loss = compute_match_nll(matches, torch.zeros(1, 2), torch.tensor([True]))
        shape = np.linalg.inv(confidence * root @ root.T)
        expected = -stats.multivariate_t(shape=shape, df=1).logpdf(error) - np.log(2 * np.pi)
        assert float(loss) == pytest.approx(expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_head_removes_a_likelihoods_information_along_one_axis(front, truth, axis):
    [view] = load_views(front, {"front": [0]})["front"]
    matches, head = load_cascade()[-1].match_view(view, truth), MatchHead(HeadSettings(4))
    head.layers[-1].bias.data = torch.tensor([0.0, 30, 30]).index_fill(
        0, torch.tensor(1 + axis), -30
    )
    weighted = head(matches, torch.zeros(len(matches), FEATURE_COUNT))
    before, after = (
        item.fit_gaussians(matches.centres, 0.7).information.diagonal(dim1=1, dim2=2).mean(0)
        for item in (matches, weighted)
    )
    assert after[axis] < 0.01 * before[axis]
    assert after[1 - axis] > 0.3 * before[1 - axis]


def test_a_head_on_the_bundled_matcher_is_cached_saved_and_resumed(
    cli, street_directory, monkeypatch
):
    options = [
        "train", "fit", "--config=head", "--data.frames=2", "--data.cameras=1",
        f"--data.real=[{{path: {street_directory}, cameras: [left], frames: [0, 3]}}]",
        "--trainer.accelerator=cpu", "--trainer.val_check_interval=2", "--report.camera_count=0",
        "--data.validation_samples=1", "--trainer.enable_progress_bar=false",
    ]  # fmt: skip
    assert cli(*options, "--trainer.max_steps=4")[0] == 0
    [checkpoint_path] = Path("runs/head").rglob("last.ckpt")
    monkeypatch.delattr(frozen_matcher, "compute_match_features")
    assert cli(*options, "--trainer.max_steps=5", f"--ckpt_path={checkpoint_path}")[0] == 0

    recording = calibnet.open_recording(street_directory)
    [view], pose = load_views(recording, {"left": [5]})["left"], recording.rig.get_poses()["left"]
    cascades = [
        load_matchers(Settings(weights=(name,), device="cpu"))
        for name in ("bundled", "runs/head/weights.safetensors")
    ]
    old, new = (c[-1].match_batch([view], [pose], FeatureCache(0))[0] for c in cascades)
    assert len(cascades[0]) == len(cascades[1])
    assert torch.equal(new.pixels, old.pixels)
    assert new.weight.std() > 1e-3


def test_matchers_that_cannot_be_trained(street_directory, front, truth):
    with pytest.raises(InputError, match="no parameters"):
        MatcherTraining.from_matcher(MinimalMatcher(truth))
    matcher = BiasedMatcher(truth)
    match = matcher.match
    matcher.match = torch.no_grad(match)
    with pytest.raises(InputError, match="no gradient"):
        fit_module(MatcherTraining.from_matcher(matcher), street_directory, 1)
    matcher.match = lambda *arguments: replace(match(*arguments), confidence=torch.ones(1))
    with pytest.raises(InputError, match="BiasedMatcher: confidence must be"):
        MatcherTraining.from_matcher(matcher).compute_losses(make_batch(front), True)
    with pytest.raises(InputError, match="weights another matcher"):
        build_matchers([MatchHead(HeadSettings())], Settings())
