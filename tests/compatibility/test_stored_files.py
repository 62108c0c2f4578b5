"""The files in `version_1/` were written by calibnet 0.2.0, from simulated data."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import calibnet
from calibnet import EvaluationSettings, Settings
from calibnet.formats.rig_writing import format_rig
from calibnet.matching.weights import load_networks
from calibnet.training.finetuning.acceptance import Judgement
from tests.helpers import MinimalMatcher, select_camera

STORED = Path(__file__).parent / "version_1"


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def assert_has_all_keys(current, stored):
    for key, value in stored.items():
        assert key in current
        if isinstance(value, dict):
            assert_has_all_keys(current[key], value)


def test_a_rig_file_keeps_every_value():
    stored = yaml.safe_load((STORED / "rig.yaml").read_text())
    current = yaml.safe_load(format_rig(calibnet.read_rig(STORED / "rig.yaml")))
    entries = [(current["cameras"][name], camera) for name, camera in stored["cameras"].items()]
    for current_entry, stored_entry in [*entries, (current["pairs"][0], stored["pairs"][0])]:
        for key, value in stored_entry.items():
            if isinstance(value, list):
                torch.testing.assert_close(torch.tensor(current_entry[key]), torch.tensor(value))
            else:
                assert current_entry[key] == value


def test_a_result_directory_is_exported_with_its_verdicts(cli):
    verdicts = {
        camera["verdict"] for camera in read_json(STORED / "result.json")["cameras"].values()
    }
    status, _ = cli("export", STORED, "--format", "opencv")
    assert status == (verdicts != {"good"})
    assert {path.name for path in Path("export").iterdir()} == {
        "front.opencv.yaml",
        "left.opencv.yaml",
    }


def test_json_files_keep_their_keys(street):
    front = select_camera(street, "front")
    matchers, settings = (
        [MinimalMatcher(street.rig.require_calibrated_poses()["front"])],
        Settings(frames=2),
    )
    calibnet.check(front, out="out", settings=settings, matchers=matchers)
    protocol = EvaluationSettings(trials=1, protocols=("per_camera",))
    calibnet.evaluate(front, None, "out", settings, protocol, matchers=matchers)
    for name in ("result.json", "check.json", "tables.json"):
        stored = read_json(STORED / name)
        stored.get("cameras", {}).pop("left", None)
        rows = stored.get("measured", {}).get("per_camera", {})
        rows.pop("default, without camera pairs", None)
        for row in rows.values():
            del row["between"], row["cameras"]["left"]
        assert_has_all_keys(read_json(f"out/{name}"), stored)
    stored = read_json(STORED / "finetune.json")
    assert (stored.pop("version"), vars(Judgement(**stored))) == (1, stored)


def test_a_weights_file_loads_whole():
    [network] = load_networks([STORED / "weights.safetensors"])
    tensors = {f"0.{key}": tensor for key, tensor in network.state_dict().items()}
    torch.testing.assert_close(tensors, load_file(STORED / "weights.safetensors"), rtol=0, atol=0)
    assert (network.settings.widths, network.settings.features) == ((4, 8), 8)


def test_a_training_run_resumes_from_its_checkpoint_and_config(cli):
    shutil.copytree(STORED, "old")
    options = ["--config=old/config.yaml", "--ckpt_path=old/last.ckpt", "--trainer.max_steps=4"]
    assert cli("train", "fit", *options, "--report.camera_count=1")[0] == 0
    stored = torch.load("old/last.ckpt", weights_only=True)
    [path] = Path("run").rglob("last.ckpt")
    resumed = torch.load(path, weights_only=True)
    assert (stored["global_step"], resumed["global_step"]) == (2, 4)
    key = "network.image_encoder.head.weight"
    change = (resumed["state_dict"][key] - stored["state_dict"][key]).norm()
    assert float(change / stored["state_dict"][key].norm()) == pytest.approx(0.05, abs=0.0499)
