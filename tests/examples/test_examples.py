"""The programs in `examples/`, run as docs/extending.md runs them."""

import csv
import hashlib
import json
import runpy
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.output.test_tracking import read_run

EXAMPLES = ROOT / "examples"
PLUGIN = ["--plugin", EXAMPLES / "edge_matcher.py"]


def test_the_matcher_halves_its_pose_error_through_the_adjustment_alone(cli):
    assert len((EXAMPLES / "edge_matcher.py").read_text().splitlines()) < 100
    runpy.run_path(EXAMPLES / "make_recordings.py")["write_recordings"](Path("runs/example"))
    status, text = cli(
        "train", "fit", *PLUGIN, "--config", EXAMPLES / "edge_matcher.yaml",
        "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false",
        "--data.validation_samples=1",
    )  # fmt: skip
    weights_path = Path("runs/edge-matcher/weights.safetensors")
    assert status == 0
    assert f"Wrote the weights to {weights_path}" in text
    report = json.loads(weights_path.with_name("held_out.json").read_text())
    assert (report["camera_count"], report["steps"]) == (6, [0, 60])
    for change in (report["translation_m"], report["rotation_deg"]):
        assert change["candidate"] < change["baseline"] / 2
    assert f"{100 * report['translation_m']['candidate']:.2f} /" in text

    status, text = cli(
        "evaluate", "runs/example/splits.yaml:test", *PLUGIN, "--weights", weights_path,
        "--config", EXAMPLES / "evaluation.yaml", "--out=out",
        "--evaluation.default_procedure=false", "--wandb=test",
    )  # fmt: skip
    name, sha256 = (
        "EdgeMatcher in edge-matcher/weights.safetensors",
        hashlib.sha256(weights_path.read_bytes()).hexdigest(),
    )
    assert status == 0
    assert f"{name} ({sha256[:12]}) on 6 recordings" in text
    files, config, history, artifacts = read_run("out")
    assert config["measured_matcher"] == {"name": name, "sha256": sha256}
    assert "trials.csv" in artifacts["evaluation"]
    table = json.loads((files / history["tables/trials.path"]).read_text())
    logged = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    with Path("out/trials.csv").open() as file:
        written = [row for row in csv.DictReader(file) if not row["frame"]]
    assert [row["et_m"] for row in logged] == pytest.approx([float(r["et_m"]) for r in written])
    assert {(row["matcher"], row["sha256"]) for row in logged} == {(name, sha256)}
    start_deg, adjusted_deg = (
        history[f"per_camera/{method}/overall/er_deg"] for method in ("no matcher", "all terms")
    )
    assert adjusted_deg < 0.8 * start_deg, "the paper's rows match once, and do not iterate"


def test_the_layer_learns_weights_and_the_focal_length():
    before_m, after_m, focal_px = runpy.run_path(EXAMPLES / "adjustment_layer.py")["train_model"]()
    # With the true focal length and equal weights, the moving third would leave 1.5 cm.
    assert after_m < 0.005 < 0.1 < before_m
    assert focal_px == pytest.approx(500, abs=0.3)
