"""Whole runs of `calibnet train`."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback

from calibnet import bundled
from calibnet.matching.weights import load_networks
from tests.helpers import ROOT, write_checkpoint


@pytest.fixture
def options(street_directory):
    return [
        "fit", "--config=finetune", f"--data.real=[{{path: {street_directory}}}]",
        "--data.frames=4",
        "--data.crops.width=96", "--data.crops.height=64", "--data.crops.points=96",
        "--data.crops.shift_px=10", "--data.crops.focal_px=[330, 400]", "--data.held_out=0.3",
        "--data.validation_samples=2", "--trainer.accelerator=cpu", "--trainer.max_steps=6",
        "--trainer.val_check_interval=2", "--trainer.num_sanity_val_steps=0",
        "--trainer.log_every_n_steps=1", "--trainer.enable_progress_bar=false",
        "--report.camera_count=0",
    ]  # fmt: skip


def start_training(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, ROOT / "train.py", *arguments], env=environment)


def load_state(directory, stage=-1):
    return load_networks([Path(directory, "weights.safetensors")])[stage].state_dict()


def read_metrics(directory):
    [path] = Path(directory).rglob("metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return {(int(row["step"]), k): float(v) for row in rows for k, v in row.items() if v}


class KillProcess(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


class SaveGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, _):
        if trainer.is_global_zero and trainer.global_step == 0:
            flat = torch.cat([p.grad.flatten() for p in module.parameters()])
            torch.save(flat, Path(trainer.default_root_dir, "gradients.pt"))


class SaveInitialWeights(Callback):
    def on_train_start(self, trainer, module):
        torch.save(module.network.state_dict(), Path(trainer.default_root_dir, "initial.pt"))


class InjectNanGradient(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 1:
            module.network.lidar_encoder.head.bias.grad[0] = torch.nan


def format_callback(callback_class):
    return f"--trainer.callbacks+=tests.training.test_runs.{callback_class.__name__}"


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(options):
    initial_weights = Path(shutil.copy(bundled.WEIGHTS, "initial.safetensors"))
    options += ["--model.freeze_statistics=false", f"--model.weights={initial_weights}"]
    uninterrupted = start_training(*options, "--trainer.default_root_dir=uninterrupted")
    killed = start_training(
        *options, "--trainer.default_root_dir=killed", format_callback(KillProcess)
    )
    assert (uninterrupted.wait(), killed.wait()) == (0, -signal.SIGKILL)
    [last] = Path("killed").rglob("last.ckpt")
    assert torch.load(last, weights_only=True)["global_step"] == 4
    # From the saved config, without the initial weights, and with another number of workers.
    initial_weights.unlink()
    resume_options = [
        "fit",
        f"--config={last.parents[1] / 'config.yaml'}",
        "--trainer.callbacks=[]",
        "--plugin=tests.training.test_runs",
    ]
    assert start_training(*resume_options, f"--ckpt_path={last}", "--data.workers=1").wait() == 0
    torch.testing.assert_close(load_state("killed"), load_state("uninterrupted"), rtol=0, atol=0)
    names = {path.name for path in Path("uninterrupted").rglob("checkpoints/*")}
    assert names == {f"{a}.{b}" for a in ("best", "last") for b in ("ckpt", "safetensors")}


@pytest.mark.slow
def test_two_processes_give_the_gradients_and_metrics_of_one(options):
    options += [
        "--trainer.max_steps=2",
        "--model.learning_rate=1e-5",
        format_callback(SaveGradients),
    ]
    one = start_training(*options, "--trainer.default_root_dir=one", "--data.batch_size=2")
    two = start_training(
        *options, "--trainer.default_root_dir=two", "--trainer.devices=2", "--trainer.strategy=ddp"
    )
    assert (one.wait(), two.wait()) == (0, 0)
    single, distributed = (torch.load(f"{run}/gradients.pt") for run in ("one", "two"))
    assert (single - distributed).norm() < 1e-3 * single.norm()
    assert (1, "validation/et_m") in read_metrics("one")
    assert read_metrics("two") == pytest.approx(read_metrics("one"), rel=2e-3)


def test_stages_freezing_bad_gradients_and_wandb(cli, options):
    stage_options = [
        "--model.stage=0",
        "--model.freeze=[image_encoder]",
        "--model.freeze_statistics=false",
    ]
    assert (
        cli(
            "train",
            *options,
            *stage_options,
            "--trainer.max_steps=3",
            format_callback(InjectNanGradient),
            "--wandb=trial",
        )[0]
        == 0
    )
    import wandb

    assert wandb.run is None
    old = [network.state_dict() for network in load_networks([bundled.WEIGHTS])]
    torch.testing.assert_close(load_state("runs/finetune", 1), old[1], rtol=0, atol=0)
    new = load_state("runs/finetune", 0)
    changed = {key.split(".")[0] for key in old[0] if not torch.equal(new[key], old[0][key])}
    assert changed - {"confidence_head"} == {"lidar_encoder"}
    [last] = Path("runs/finetune").rglob("last.ckpt")
    checkpoint = torch.load(last, weights_only=True)
    assert (checkpoint["global_step"], checkpoint["skipped"]["not_finite"]) == (3, 1)
    [log] = Path("runs/finetune").rglob("*.wandb")
    for word in ("train/pose_loss", "validation/overlays", "weights.safetensors", "skipped/"):
        assert word.encode() in log.read_bytes()


def test_a_new_network_learns_from_the_store(cli, street_directory):
    options = [
        "--data.simulated_rigs=1", "--data.validation_rigs=1", "--data.batch_size=4",
        "--data.crops.width=64", "--data.crops.height=48", "--data.crops.shift_px=12",
        "--data.store.initial_rigs=1", "--data.crops.focal_px=[330, 400]",
        "--model.network.widths=[8, 16]", "--model.learning_rate=0.01", "--config", "fine",
        "--trainer.val_check_interval=250", "--trainer.accelerator=cpu", "--trainer.max_steps=250",
        "--data.validation_samples=4", "--trainer.log_every_n_steps=1",
        "--data.simulated_share=0.2", "--report.camera_count=0",
        f"--data.real=[{{path: {street_directory}, cameras: [front]}}]", "--data.crops.points=64",
    ]  # fmt: skip
    assert cli("train", "fit", *options)[0] == 0
    losses = [value for (_, key), value in read_metrics("runs/fine").items() if key == "train/loss"]
    assert sum(losses[-40:]) / 40 < sum(losses[:40]) / 40 - 0.15
    [network] = load_networks(["runs/fine/weights.safetensors"])
    assert (network.settings.widths, len(network.settings.passes)) == ((8, 16), 2)


@pytest.mark.parametrize("recipe", ["cmrnext", "cmrnext-finetune"])
def test_cmrnexts_recipes(cli, street_directory, recipe):
    start = ["--config=finetune", f"--model.weights={write_checkpoint(Path('a.tar'))}"]
    status, _ = cli(
        "train", "fit", *(start if "finetune" in recipe else []), f"--config={recipe}",
        f"--data.real=[{{path: {street_directory}, cameras: [left]}}]", "--data.batch_size=1",
        "--data.flow_crops.width=64", "--data.flow_crops.height=64", "--trainer.max_steps=2",
        "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run",
        format_callback(SaveInitialWeights),
    )  # fmt: skip
    [network] = load_networks(["run/weights.safetensors"])
    assert (status, network.settings.confidence) == (0, "finetune" in recipe)
    initial, final = torch.load("run/initial.pt"), network.state_dict()
    for name in ("fnet_img.conv1", "fnet_lidar.conv1", "update_block.flow_head.conv2"):
        # Weight decay alone would move every weight towards zero.
        assert (final[f"{name}.weight"].abs() > initial[f"{name}.weight"].abs()).any()


def test_a_checkpoint_cannot_run_code(cli, options):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    torch.save({"state_dict": Payload()}, "bad.ckpt")
    status, text = cli("train", *options, "--ckpt_path=bad.ckpt")
    assert (status, Path("ran").exists()) == (2, False)
    assert "not a checkpoint" in text


def test_a_config_names_only_lightnings_classes_and_a_plugins(cli, options, monkeypatch):
    source = "import pathlib, pytorch_lightning as pl\npathlib.Path('ran').touch()\n"
    Path("my_callbacks.py").write_text(f"{source}class Mine(pl.Callback): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.yaml").write_text("trainer: {callbacks: [LearningRateMonitor, my_callbacks.Mine]}")
    options += ["--config=mine.yaml", "--print_config"]
    status, text = cli("train", *options)
    assert (status, Path("ran").exists(), "add --plugin" in text) == (2, False, True)
    status, text = cli("train", *options, "--plugin=my_callbacks.py")
    assert (status, "my_callbacks.Mine" in text) == (0, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.real=[]", "name the recordings"),
        ("--data.real=[{path: nowhere}]", "does not exist"),
        ("--model.weights=nothing.safetensors", "no weights file"),
        ("--data.frames=1", "data.frames"),
        ("--data.store.initial_rigs=1", "data.store supports only"),
        ("--data.replay={crops: 8, kept: 100}", "data.store supports only"),
    ],
)
def test_bad_input(cli, options, option, message):
    status, text = cli("train", *options, option)
    assert status == 2
    assert message in " ".join(text.split())
