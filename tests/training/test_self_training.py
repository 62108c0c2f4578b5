import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import calibnet
from calibnet import Matches, Settings, bundled
from calibnet.errors import DamagedFrameError
from calibnet.estimation.camera_fit import CameraFit
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.warps import rotate_pose
from calibnet.matching.weights import load_networks, save_networks
from calibnet.progress import ignore_progress
from calibnet.recordings import rig_folder
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.finetuning import acceptance, pseudo_labels, self_training
from tests.helpers import (
    assert_near,
    load_cascade,
    load_views,
    perturb_rig,
    replace_frames,
    select_camera,
)


class EchoMatcher:
    """Agrees perfectly with any pose, and so with any labels."""

    wide, label_sigma = False, (0, 0)

    def match(self, view, camera_from_lidar):
        pixels, is_visible = view.lens.observe(poses.transform(camera_from_lidar, view.scan.points))
        ones = torch.ones(len(pixels))
        return Matches(view.scan.points, pixels, ones, ones.long() * view.frame)[is_visible][::20]


def test_agreeing_with_the_labels_is_not_better(street):
    views, truth = load_views(street, {"front": range(6)}), street.rig.require_calibrated_poses()
    network_scatter, echo_scatter = (
        acceptance.measure_scatter_m(views, truth, cascade, Settings(), ignore_progress)
        for cascade in (load_cascade(), make_cascade([EchoMatcher()]))
    )
    assert not acceptance.compare_scatter(network_scatter, echo_scatter).better
    assert acceptance.compare_scatter(echo_scatter, network_scatter).better


def test_chance_is_rarely_better():
    draws = np.random.default_rng(0).lognormal(-3, 0.7, (400, 2, 12))
    assert 0.01 < np.mean([acceptance.compare_scatter(*pair).better for pair in draws]) < 0.1


@pytest.mark.slow
def test_finetune_keeps_the_old_weights_if_the_new_are_no_better(cli, street):
    rig_folder.write_rig_folder(perturb_rig(select_camera(street, "front"), 0.2, 3), Path("drive"))
    recipe = bundled.find_config("self-train").read_text()
    Path("wild.yaml").write_text(recipe.replace("learning_rate: ", "learning_rate: 0.3 #"))
    status, text = cli("finetune", "drive", "--steps=2", "--recipe=wild.yaml", "--out=out")
    assert "Wrote the old weights" in text
    assert json.loads(Path("out/finetune.json").read_text())["better"] is False
    kept_networks, old = (
        load_networks([path]) for path in ("out/weights.safetensors", bundled.WEIGHTS)
    )
    torch.testing.assert_close(
        [n.state_dict() for n in kept_networks], [n.state_dict() for n in old]
    )
    estimate = calibnet.read_rig("out/rig.yaml").require_calibrated_poses()["front"]
    assert status == 0
    assert poses.distance(estimate, street.rig.require_calibrated_poses()["front"])[0] < 0.05


@pytest.mark.slow
def test_better_weights_are_accepted_but_never_good_after_weak_labels(street, capsys, monkeypatch):
    """The old weights have noise in their last layer, which is removed after the training step."""
    networks, generator = load_networks([bundled.WEIGHTS]), torch.Generator().manual_seed(0)
    weight = networks[-1].image_encoder.head.weight.detach()
    clean_weight, train_module = weight.clone(), self_training._train_module
    weight += 1.2 * weight.std() * torch.randn(weight.shape, generator=generator)
    save_networks(networks, Path("damaged.safetensors"))
    recipe = bundled.find_config("self-train").read_text()
    Path("half.yaml").write_text(recipe.replace("held_out: ", "held_out: 0.6 #"))
    settings = Settings(weights=("damaged.safetensors",))

    def train_and_restore(module, *arguments):
        train_module(module, *arguments)
        module.network.image_encoder.head.weight.detach().copy_(clean_weight)

    monkeypatch.setattr(self_training, "_train_module", train_and_restore)
    result = calibnet.finetune(
        select_camera(street, "front"), None, "out", 1, settings, "half.yaml"
    )
    assert capsys.readouterr() == ("", "")
    assert result.judgement.better, result.judgement.reason
    # Four training views are too few for a good label.
    assert load_networks(["out/weights.safetensors"])[-1].settings.label_sigma[0] > 0.03
    for camera in result.calibrations[0].cameras.values():
        assert camera.verdict == "weak"
        assert any("self-trained" in reason for reason in camera.reasons)


def test_damaged_frames_are_left_out_of_the_held_out_views(street):
    def raise_damaged():
        raise DamagedFrameError("truncated")

    changes = {7: {"images": {"front": raise_damaged}}, 8: {"scan": raise_damaged}}
    recording = replace_frames(select_camera(street, "front"), lambda index: changes.get(index, {}))
    views = LabelledRecording(recording).split(0.4)[1].load_views(["front"], 16)
    assert [view.name for view in views["front"]] == ["000006", "000009"]


def refine_label(recording, pose):
    """Resume from a checkpoint's state, and return the label after the next epoch's update."""
    labels, networks = (
        pseudo_labels.PseudoLabels(Settings(frames=3)),
        load_networks([bundled.WEIGHTS]),
    )
    timings = [(None, {"front": None})]
    labels.load_state_dict(
        {"poses": [{"front": pose}], "timings": timings, "sigma": (0.01, 0.1), "epoch": 0}
    )
    labels.update([LabelledRecording(recording)], 0.2, networks, "cpu", 1)
    assert networks[-1].settings.label_sigma == (0, 0), "loading data must not modify the network"
    return labels.poses[0]["front"]


def test_labels_go_with_the_calibrated_lens_also_after_resuming(street, monkeypatch):
    front, camera = select_camera(street, "front"), street.rig.cameras["front"]
    unknown = calibnet.Camera(replace(camera.lens, fx=300.0, fy=300.0), has_intrinsics=False)
    recordings = [LabelledRecording(front.with_rig(calibnet.Rig({"front": unknown})))]
    result = calibnet.results.CameraResult("good", (), (0.01,) * 3, (0.1,) * 3)
    calibration = calibnet.Calibration(front.rig, front.rig, {"front": result}, Settings())
    monkeypatch.setattr(pseudo_labels, "calibrate_recording", lambda *_: calibration)
    labels, resumed = pseudo_labels.PseudoLabels(), pseudo_labels.PseudoLabels()
    labels.update(recordings, 0.2, [], "cpu", 0)
    resumed.load_state_dict(labels.state_dict())
    resumed.update(recordings, 0.2, [], "cpu", 0)
    for [labelled] in (labels.get_recordings(), resumed.get_recordings()):
        assert labelled.load_view("front", 0).lens == camera.lens
        assert labelled.recording.rig.require_calibrated_poses().keys() == {"front"}


def test_training_points_are_as_at_the_exposure_of_their_row(street):
    front, speed_m_s, readout_time_s = select_camera(street, "front"), 10.0, 0.04
    camera = replace(front.rig.cameras["front"], readout_time_s=readout_time_s)
    rolling = front.with_rig(calibnet.Rig({"front": camera}))
    global_points, rolling_points = (
        LabelledRecording(item, speed_m_s=speed_m_s).load_view("front", 0).scan.points
        for item in (front, rolling)
    )
    pixels, is_visible = camera.lens.observe(
        poses.transform(camera.camera_from_lidar, rolling_points)
    )
    expected_m = -speed_m_s * readout_time_s * (pixels[is_visible, 1] / 223 - 0.5)
    actual_m = (rolling_points - global_points)[is_visible, 0]
    np.testing.assert_allclose(actual_m, expected_m, atol=2e-3)


def test_labels_of_a_rolled_camera_are_refined_upright(street):
    upright, camera = select_camera(street, "front"), street.rig.cameras["front"]
    rolled_pose = rotate_pose(camera.camera_from_lidar, 2)
    rolled = replace_frames(
        upright, lambda i: {"images": {"front": lambda: street.load_image(i, "front").flip(1, 2)}}
    )
    rolled_rig = calibnet.Rig(
        {"front": calibnet.Camera(camera.lens.rotate_90().rotate_90(), rolled_pose)}
    )
    expected = rotate_pose(refine_label(upright, camera.camera_from_lidar), 2)
    assert not torch.equal(expected, rolled_pose)
    assert_near(
        {"front": refine_label(rolled.with_rig(rolled_rig), rolled_pose)},
        {"front": expected},
        0.001,
        0.005,
    )


@pytest.mark.parametrize(("shift_m", "error_px"), [(0.3, 0), (0.02, 50)])
def test_a_distant_or_unsupported_fit_does_not_replace_a_label(
    street, shift_m, error_px, monkeypatch
):
    def align_wrongly(views, starts, *_):
        pose = poses.displaced(starts["front"], torch.zeros(3), torch.tensor([shift_m, 0, 0]))
        matches = EchoMatcher().match(views["front"][0], pose)
        matches = replace(matches, pixels=matches.pixels + error_px)
        return {"front": CameraFit(views["front"][0].lens, pose, matches, is_converged=True)}

    monkeypatch.setattr(pseudo_labels, "align_cameras", align_wrongly)
    label = street.rig.require_calibrated_poses()["front"]
    assert torch.equal(refine_label(select_camera(street, "front"), label), label)


def test_contradicting_a_good_calibration_is_not_better(street):
    good = {name: calibnet.results.CameraResult("good", ()) for name in street.rig.cameras}
    old = calibnet.Calibration(street.rig, street.rig, good, Settings())
    assert (
        acceptance.find_contradiction(old, replace(old, rig=perturb_rig(street, 0.02, 0.1).rig))
        is None
    )
    assert "front" in acceptance.find_contradiction(
        old, replace(old, rig=perturb_rig(street, 0, 2).rig)
    )


def test_too_few_frames(street):
    with pytest.raises(calibnet.InputError, match="record at least 10"):
        calibnet.finetune(replace(street, frames=street.frames[:5]))
