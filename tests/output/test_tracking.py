"""W&B runs, read back from their offline files."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from wandb.proto.wandb_internal_pb2 import Record

import calibnet


def read_records(run):
    """A `.wandb` file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    [path] = run.glob("*.wandb")
    content, offset, pending = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if -offset % 32768 in range(1, 7):
            offset += -offset % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        pending += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def read_run(directory):
    [run] = Path(directory).glob("wandb/offline-run-*")
    config, history, artifacts = {}, {}, {}
    for record in read_records(run):
        config |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
        for item in record.history.item:
            history[".".join(item.nested_key) or item.key] = json.loads(item.value_json)
        artifacts[record.artifact.type] = [
            entry.path for entry in record.artifact.manifest.contents
        ]
    return run / "files", config, history, artifacts


def test_an_evaluation_logs_metrics_tables_overlays_and_the_calibration(street):
    protocol = calibnet.EvaluationSettings(1, 0.2, 4, ("per_camera",), default_procedure=False)
    result = calibnet.evaluate(
        street, None, "out", calibnet.Settings(frames=2), protocol, wandb="test"
    )
    files, config, history, artifacts = read_run("out")
    assert (config["frames"], config["adjustment"]["gate_px"]) == (2, 3)
    et_m = result.rows["per_camera"]["all terms"].cameras["left"].et_m
    assert history["per_camera/all terms/left/et_m"] == pytest.approx(et_m)
    assert history["score"] == pytest.approx(result.score)
    table = json.loads((files / history["tables/per_camera.path"]).read_text())
    assert table["data"] == result.tables()["per_camera"].rows
    assert "left/all terms" in history["overlays.captions"]
    assert [cv2.imread(str(files / name)).shape for name in history["overlays.filenames"]] == [
        (224, 512, 3)
    ] * 6
    assert sorted(artifacts["evaluation"]) == [
        "estimate.yaml",
        "tables.json",
        "tables.md",
        "trials.csv",
    ]


def test_without_a_login_it_goes_offline_and_never_prompts(street_directory, tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "NETRC"))}
    # Should it go online all the same, it reaches nothing beyond this machine.
    environment |= {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    command = [
        sys.executable,
        "-m",
        "calibnet",
        "calibrate",
        street_directory,
        "--frames=1",
        "--wandb=test",
    ]
    process = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=200
    )
    assert process.returncode == 1, process.stderr
    _, _, history, artifacts = read_run("calibration")
    assert history["trusted"] == 0
    assert sorted(artifacts["calibration"]) == ["report.html", "result.json", "rig.yaml"]


def test_wandb_is_not_even_imported_unless_asked_for(street_directory):
    script = (
        "import sys, calibnet as c\n"
        "quick = c.Settings(frames=1), c.EvaluationSettings(1, 0.1, 1)\n"
        "c.evaluate(sys.argv[1], None, 'out', *quick)\n"
        "assert 'wandb' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, street_directory]).returncode == 0
