import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from benchmarks.problems import make_problem, measure_max_error
from calibnet import AdjustmentSettings, Camera, Rig, load_settings, read_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.output.tables import Table
from tests.helpers import perturb_rig, select_camera, write_checkpoint

NAMES = ["left", "<b>[red]right"]


@pytest.fixture
def matches():
    """The arrays of a matches file. Writes its `first.yaml`, and also gives the truth."""
    cameras = make_problem([2000, 1500], weighted=True)
    rig = Rig(
        {n: Camera(c.lens, torch.tensor(c.start)) for n, c in zip(NAMES, cameras, strict=True)}
    )
    Path("first.yaml").write_text(format_rig(rig))
    arrays = {
        key: np.concatenate([getattr(camera, key) for camera in cameras])
        for key in ("frame", "points", "pixels", "confidence")
    }
    return arrays | {"camera": np.repeat(NAMES, [2000, 1500])}, np.stack([c.truth for c in cameras])


def refine(cli, arrays, *options):
    np.savez("matches.npz", **{key: array for key, array in arrays.items() if array is not None})
    return cli("refine", "matches.npz", "--rig", "first.yaml", "--out", "out", *options)


def test_calibrate_writes_the_rig_the_result_and_the_report(cli, street, street_directory):
    Path("guess.yaml").write_text(
        format_rig(perturb_rig(select_camera(street, "left"), 0.3, 10).rig)
    )
    status, text = cli("calibrate", street_directory, "--rig", "guess.yaml", "--out", "a/b")
    assert status == 0
    assert re.search(r"left +good", text)
    assert (
        poses.distance(
            read_rig("a/b/rig.yaml").require_calibrated_poses()["left"],
            street.rig.require_calibrated_poses()["left"],
        )[0]
        < 0.03
    )
    camera = json.loads(Path("a/b/result.json").read_text())["cameras"]["left"]
    assert (camera["verdict"], len(camera["sigma_m"]), len(camera["sigma_deg"])) == ("good", 3, 3)
    report = Path("a/b/report.html").read_text()
    image_data = re.findall('<img src="data:image/jpeg;base64,([^"]+)', report)[0]
    image = cv2.imdecode(np.frombuffer(base64.b64decode(image_data), np.uint8), cv2.IMREAD_COLOR)
    assert image.shape == (224, 512, 3)
    assert not re.search("https?://", report)


def test_damaged_frames_are_skipped_and_counted(cli, street_directory):
    directory = Path(shutil.copytree(street_directory, "drive"))
    (directory / "lidar/000002.bin").write_bytes(b"")
    image = directory / "cameras/front/000005.jpg"
    image.write_bytes(image.read_bytes()[:9000])
    status, text = cli("calibrate", directory, "--cameras", "front")
    result = json.loads(Path("calibration/result.json").read_text())
    assert (status, result["skipped"], result["cameras"]["front"]["frames"]) == (0, 2, 8)
    assert "scan 000002 is empty" in text
    assert "000005.jpg is not a readable" in text
    for image in directory.glob("cameras/front/*"):
        image.write_bytes(b"?")
    status, text = cli("calibrate", directory)
    assert (status, "camera front has no usable frame" in text) == (2, True)


def test_inputs_are_never_overwritten(cli, street_directory):
    for command in ("calibrate", "check", "monitor", "inspect", "finetune"):
        status, text = cli(command, street_directory, "--out", street_directory / "lidar/..")
        assert (status, "would replace the input" in text) == (2, True)


def test_an_interrupted_run_leaves_the_earlier_result_whole(cli, matches, monkeypatch):
    refine(cli, matches[0])
    before, real, calls = (
        {p.name: p.read_bytes() for p in Path("out").iterdir()},
        Path.write_bytes,
        [],
    )

    def write_and_interrupt(path, content):
        calls.append(real(path, content[:9]))
        if len(calls) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", write_and_interrupt)
    assert refine(cli, matches[0], "--seed", 1)[0] == 130
    assert {p.name: p.read_bytes() for p in Path("out").rglob("*") if p.is_file()} == before


def test_inspect_drafts_a_rig_for_a_bare_folder(cli, street_directory):
    status, text = cli("inspect", street_directory)
    assert (status, "512 × 224 pinhole" in text) == (0, True)
    directory = shutil.copytree(
        street_directory, "drive", ignore=shutil.ignore_patterns("rig.yaml")
    )
    assert cli("inspect", directory, "--out", directory)[0] == 1
    assert "intrinsics" not in Path("drive/rig.yaml").read_text()
    status, text = cli("inspect", directory)
    assert (status, "no intrinsics for front, left, so they will be estimated" in text) == (0, True)


@pytest.mark.parametrize(
    "config", [pytest.param([], marks=pytest.mark.slow), ["--config", "kitti"]]
)
def test_cmrnext_checkpoints_run_and_random_weights_are_not_trusted(cli, street_directory, config):
    files = [write_checkpoint(Path(f"cmrnext-calib-LEnc-iter{n}.tar")) for n in (1, 5, 6)]
    options = ["--frames", 1, "--half_resolution", "true", "--weights", *files, *config]
    status, _ = cli("calibrate", street_directory, *options)
    result = json.loads(Path("calibration/result.json").read_text())
    assert (status, result["trusted"], result["settings"]["frames"]) == (1, False, 1)


def test_refine(cli, matches):
    arrays, truth = matches
    arrays["pixels"][5] = np.nan
    status, text = refine(cli, arrays | {"information": np.tile(np.eye(2), (3500, 1, 1))})
    assert status == 0
    assert (
        measure_max_error(
            torch.stack(list(read_rig("out/rig.yaml").require_calibrated_poses().values())), truth
        )[0]
        < 0.005
    )
    assert NAMES[1] in text
    report = Path("out/report.html").read_text()
    assert "&lt;b&gt;[red]right" in report
    assert "<img" not in report


@pytest.mark.parametrize("spoilt", ["shuffled", "absent"])
def test_a_camera_that_does_not_converge_fails_and_keeps_its_pose(cli, matches, spoilt):
    arrays, _ = matches
    np.random.default_rng(0).shuffle(arrays["pixels"][:2000])
    status, text = refine(cli, {k: v[2000 * (spoilt == "absent") :] for k, v in arrays.items()})
    cameras = json.loads(Path("out/result.json").read_text())["cameras"]
    assert (status, [camera["verdict"] for camera in cameras.values()]) == (1, ["failed", "good"])
    assert "left is failed" in text
    written_camera = read_rig("out/rig.yaml").cameras["left"]
    assert not written_camera.calibrated
    torch.testing.assert_close(
        written_camera.camera_from_lidar, read_rig("first.yaml").require_calibrated_poses()["left"]
    )


def test_earlier_files_are_never_lost(cli, matches):
    Path("out").mkdir()
    Path("out/rig.yaml").write_text("measured by hand")
    for _ in range(2):
        refine(cli, matches[0])
    assert Path("out/previous-1/rig.yaml").read_text() == "measured by hand"
    assert not Path("out/previous-2").exists()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("points", lambda a: None, "lacks the array points"),
        ("pixels", lambda a: a.T, r"pixels must be numbers of shape \(3500, 2\)"),
        ("confidence", lambda a: 100 * a, "from 0 to 1"),
        ("frame", lambda a: a / 3, "whole numbers"),
        ("camera", lambda a: np.strings.upper(a), "is not in the rig"),
        ("camera", lambda a: a.astype(object), "dtype=str"),
    ],
)
def test_bad_matches(cli, matches, key, change, message):
    status, text = refine(cli, matches[0] | {key: change(matches[0][key])})
    assert status == 2
    assert re.search(message, text)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--frames", "0"], "frames must be from 1"),
        (["--frames", "many"], "frames"),
        (["--adjustment.gate_px", ".nan"], "gate_px must be"),
        (["--device", "gpu"], "choose --device from cpu"),
        (["--weights", "absent.tar"], "no weights file absent.tar"),
        (["--rig", "absent.yaml"], "no rig file absent.yaml"),
        (["--config", "kiti"], "kitti"),
        (["--config", "typo.yaml"], "cauchy_scale"),
        (["--config", "blank.yaml"], "frames is empty"),
        (["--out", "typo.yaml/out"], "writable folder"),
        (["--nonsense"], "nonsense"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, street_directory, options, message):
    Path("typo.yaml").write_text("adjustment: {cauchy_scale: 2}")
    Path("blank.yaml").write_text("frames:")
    status, text = cli("calibrate", street_directory, *options)
    assert (status, text.count("\n")) == (2, 1)
    assert message in text


def test_the_papers_configs():
    assert load_settings("kitti").adjustment == AdjustmentSettings(4, 3, 1, 5)
    assert load_settings("configs/walkley.yaml").adjustment == AdjustmentSettings(8, 16, 2, 10)
    assert {load_settings(name).procedure for name in ("kitti", "walkley")} == {"paper"}


def test_a_config_as_people_save_it():
    text = (
        "\ufeffweights: [a.tar, b.tar]\r\nadjustment:\r\n  pose_prior: 1e-3\r\n  gate_px: null\r\n"
    )
    Path("mine.yaml").write_bytes(text.encode())
    settings = load_settings("mine.yaml")
    assert settings.weights == ("a.tar", "b.tar")
    assert settings.adjustment == replace(AdjustmentSettings(), pose_prior=0.001, gate_px=None)


def test_names_stay_text_in_markdown():
    table = Table("t", ["image_2", "a|b"], [["![x](y)", "_c_"]]).to_markdown()
    assert "| image_2 | a\\|b |" in table
    assert "| \\!\\[x\\](y) | \\_c\\_ |" in table


@pytest.mark.parametrize("command", [[], ["calibrate"], ["evaluate"]])
def test_help_does_not_import_torch(command):
    line = [sys.executable, "-X", "importtime", "-m", "calibnet", *command, "--help"]
    process = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "usage: calibnet" in process.stdout
    assert "torch" not in process.stderr
