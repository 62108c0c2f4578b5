"""The command lines and Python examples of 0.2.0's README and docs, which must keep working.

They run as written, on a tiny recording. `extra` adds only options that shorten a run.
"""

import os
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import calibnet
from benchmarks.bag_writing import write_bag
from benchmarks.problems import make_problem, measure_max_error
from calibnet import Pinhole, Rig, bundled
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.recordings import rig_folder
from calibnet.simulation.recordings import mounted, simulate
from tests.helpers import ROOT, MinimalMatcher, write_checkpoint

CMRNEXT = " ".join(f"checkpoints/cmrnext-calib-LEnc-iter{n}.tar" for n in (1, 5, 6))
ONE_TRIAL = (
    "--evaluation.trials 1 --evaluation.protocols [per_frame] --evaluation.default_procedure false"
)
SHORT_TRAINING = (
    "--trainer.max_steps 1 --trainer.limit_val_batches 0 --data.frames 2 --data.crops.width 64 "
    "--data.crops.height 48"
)


@pytest.fixture(scope="module")
def recording():
    camera = mounted(Pinhole(256, 128, 200.0, 200.0, 127.0, 60.0), (0.3, 0, -0.2))
    simulated = simulate(Rig({"left": camera}), frames=10, seed=5)
    frames = [replace(f, scan=lambda f=f: f.scan()[::4]) for f in simulated.frames]
    return replace(simulated, frames=frames)


@pytest.fixture(scope="module")
def inputs(recording, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    rig_folder.write_rig_folder(
        replace(recording, frames=recording.frames[:2]), directory / "drive"
    )
    rig_folder.write_rig_folder(recording, directory / "my-recording")
    write_bag(replace(recording, frames=recording.frames[:2]), directory / "drive.mcap")
    (directory / "guess.yaml").write_text(format_rig(recording.rig))
    (directory / "calibration").mkdir()
    (directory / "calibration/rig.yaml").write_text(format_rig(recording.rig))
    (directory / "checkpoints").mkdir()
    first, *others = (directory / name for name in CMRNEXT.split())
    write_checkpoint(first)
    for path in others:
        os.link(first, path)
    view = calibnet.View(0, None, recording.frames[0].scan(), recording.rig.cameras["left"].lens)
    columns = (
        MinimalMatcher(recording.rig.require_calibrated_poses()["left"])
        .match(view, None)
        .get_columns()
    )
    np.savez(directory / "MATCHES.npz", camera=np.full(len(columns["frame"]), "left"), **columns)
    return directory


@pytest.fixture
def run(inputs, cli, capsys, monkeypatch):
    """Runs a documented line in a directory with the inputs; returns its status and output."""
    for path in [*inputs.iterdir(), ROOT / "configs"]:
        if path.name == "calibration":
            path.copy_into(".")
        else:
            Path(path.name).symlink_to(path)

    def run_line(line):
        program, *arguments = shlex.split(line)
        if program == "calibnet":
            return cli(*arguments)
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_line


@pytest.mark.parametrize(
    ("line", "extra", "expected"),
    [
        ("calibnet inspect drive.mcap", "", "256 × 128"),
        ("calibnet calibrate drive.mcap", "", "calibration/report.html"),
        ("calibnet export calibration --format ros2", "", "export/static_transforms.launch.py"),
        (
            "calibnet export calibration --format ros2 --out other",
            "",
            "other/static_transforms.launch.py",
        ),
        ("calibnet inspect drive --out DIR", "", "DIR/rig.yaml"),
        (
            f"calibnet calibrate drive --rig guess.yaml --out DIR --weights {bundled.WEIGHTS} "
            "--config walkley --frames 1 --device cpu",
            "",
            "DIR/result.json",
        ),
        (
            "calibnet calibrate drive --cameras left --motion off --pairs false --seed 1 "
            "--reduced_precision true",
            "",
            "calibration/result.json",
        ),
        ("calibnet check drive --rig guess.yaml --out DIR", "", "DIR/check.json"),
        (
            "calibnet refine MATCHES.npz --rig guess.yaml --out DIR --config kitti",
            "",
            "DIR/result.json",
        ),
        (
            "calibnet calibrate drive --config kitti --frames 20 --adjustment.gate_px 5",
            "",
            "calibration/result.json",
        ),
        ("calibnet calibrate --help", "", "--adjustment.gate_px"),
        ("calibnet calibrate drive --print_config", "", "gate_px: 3"),
        (
            "calibnet monitor drive --rig calibration/rig.yaml --out monitoring",
            "",
            "monitoring/monitor.jsonl",
        ),
        (
            f"calibnet calibrate drive --config kitti --weights {CMRNEXT}",
            "--frames 1",
            "calibration/result.json",
        ),
        (
            f"python evaluate.py --config configs/kitti.yaml drive --weights {CMRNEXT}",
            f"--frames 1 {ONE_TRIAL}",
            "runs/evaluation/tables.md",
        ),
        (
            "calibnet search drive --config kitti --samples 50",
            f"--samples 2 {ONE_TRIAL}",
            "runs/search/best.yaml",
        ),
        (
            "python train.py fit --config configs/finetune.yaml "
            "--data.real '[{path: my-recording}]'",
            SHORT_TRAINING,
            "runs/finetune/weights.safetensors",
        ),
        ("calibnet train fit --help", "", "--model.chunk"),
    ],
)
def test_command_lines(run, line, extra, expected):
    """`expected` is a file that the command writes, or else text that it prints."""
    status, output = run(f"{line} {extra}")
    assert status in (0, 1), output
    assert Path(expected).is_file() if "/" in expected else expected in output


def test_finetune_and_calibrate_with_its_weights(run):
    line = "calibnet finetune my-recording --rig guess.yaml --out finetuned --steps 1"
    assert run(f"{line} --weights {bundled.WEIGHTS} --frames 3")[0] in (0, 1)
    assert run("calibnet calibrate drive --weights finetuned/weights.safetensors")[0] in (0, 1)
    assert '"weights.safetensors"' in Path("calibration/result.json").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "accuracy starts others halves check focal no-guess",
        "simulated rigs lenses no-guess",
        *[
            "bags",
            "pairs",
            "reference",
            "motion",
            "monitoring",
            "finetuning",
            "speed",
            "commands",
            "priors",
        ],
    ],
)
def test_benchmark_commands_have_their_parts(line):
    """A whole run takes minutes to hours, so this only loads each module."""
    module, *parts = line.split()
    source = Path(runpy.run_module(f"benchmarks.{module}")["__file__"]).read_text()
    assert all(word in source for word in ["__main__", *(f'"{part}":' for part in parts)])


def test_calibrating_in_python(run, capsys):
    result = calibnet.calibrate("drive", rig="guess.yaml", settings=calibnet.Settings(frames=20))
    for name, camera in result.cameras.items():
        print(name, camera.verdict, camera.sigma_m, result.rig.cameras[name].camera_from_lidar)
    assert capsys.readouterr().out.startswith("left weak (0.")
    assert calibnet.load_settings("kitti").procedure == "paper"


def test_the_solver_in_python():
    [camera] = make_problem([300])
    points, pixels, confidence, frame = camera.build_matches().get_columns().values()
    pixels = (pixels - torch.tensor([610, 175])) / torch.tensor([700, 703]) * 721.5
    pixels = pixels + torch.tensor([609.6, 172.9])
    first_camera_from_lidar = torch.tensor(camera.start)[None]

    matches = [calibnet.Matches(points, pixels, confidence, frame)]
    lenses = [calibnet.Pinhole(1242, 375, 721.5, 721.5, 609.6, 172.9)]
    adjustment = calibnet.BundleAdjustment()(lenses, matches, first_camera_from_lidar)

    assert measure_max_error(adjustment.camera_from_lidar, [camera.truth])[0] < 0.01
    assert (adjustment.converged.tolist(), adjustment.skipped) == ([True], ())
    layer, inliers = calibnet.BundleAdjustment(), adjustment.inliers
    held = layer(lenses, matches, first_camera_from_lidar, fixed=[True], inliers=inliers)
    torch.testing.assert_close(held.camera_from_lidar, first_camera_from_lidar)
    assert len(layer.batch([lenses], [matches], [first_camera_from_lidar]).rigs) == 1


def test_the_monitor_in_python(run, recording, capsys):
    points = recording.frames[4].scan().points
    black_image = torch.zeros(3, 128, 256, dtype=torch.uint8)
    frames = [(points, {"left": black_image} if i < 3 else {}, float(i)) for i in range(13)]

    monitor = calibnet.Monitor(calibnet.read_rig("calibration/rig.yaml"))
    for points, images, stamp_s in frames:
        for event in monitor.update(calibnet.Scan(points), images, stamp_s):
            if event.kind != "steady":
                print(event.text())

    assert "left cannot be monitored" in capsys.readouterr().out
    assert list(monitor.rig.cameras) == ["left"]


def test_the_simulator_in_python():
    from calibnet.simulation.drives import drive
    from calibnet.simulation.scene import Lidar

    lens = Pinhole(768, 352, 560.0, 560.0, 384.0, 176.0)
    rig = Rig({"rear": mounted(lens, position_m=(-0.3, 0, -0.2), yaw_deg=180)})
    recording = simulate(rig, Lidar(beams=32), layout="room", frames=12, seed=1)

    assert (len(recording.frames), recording.load_image(0, "rear").shape) == (12, (3, 352, 768))
    assert drive(rig).frames[1].lidar_stamp_s == 0.1


def test_documented_import_paths(recording):
    from calibnet.calibration.pipeline import calibrate_recording
    from calibnet.evaluation.metrics import InterCameraError, PoseError

    truth = recording.rig.require_calibrated_poses()["left"]
    assert calibrate_recording(recording, [MinimalMatcher(truth)], calibnet.Settings()).trusted
    for metric in (PoseError(), InterCameraError()):
        metric.update(truth.expand(2, 4, 4), truth.expand(2, 4, 4))
        assert metric.compute()["success_rate"] == 1


def test_the_documented_rig_file():
    rig = parse_rig("""
version: 1
cameras:
  left: &left
    model: pinhole
    width: 1242
    height: 375
    intrinsics: [721.5, 721.5, 609.6, 172.9]    # fx, fy, cx, cy
    distortion: [-0.28, 0.07, 0.002, -0.001, 0] # optional
    camera_from_lidar: [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]    # optional
    fixed: true
    time_offset_s: 0.0
    time_offset_sigma_s: 0.002
  right:
    <<: *left
    position_m: [0.27, -0.48, -0.08]
    position_sigma_m: 0.005
pairs:
  - first: left
    second: right
    second_from_first: [[1, 0, 0, -0.54], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    sigma_m: 0.001
    sigma_deg: 0.02
""")
    assert (rig.cameras["left"].fixed, rig.cameras["right"].position_sigma_m) == (True, 0.005)
    assert float(rig.pairs[0].second_from_first[0, 3]) == -0.54
