"""Time and peak memory of each feature, as a command and as a function in a warm process.

CALIBNET_DATA=... python -m benchmarks.commands
"""

import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import calibnet
from benchmarks.bag_writing import write_bag
from benchmarks.outcomes import print_table
from benchmarks.problems import make_problem
from benchmarks.processes import measure_process
from calibnet.formats.rig_writing import format_rig
from calibnet.recordings import rig_folder
from calibnet.training.cli import run_lightning


def write_matches(directory, cameras, count):
    problem = {f"camera_{i}": camera for i, camera in enumerate(make_problem([count] * cameras, 7))}
    arrays = {
        key: np.concatenate([getattr(camera, key) for camera in problem.values()])
        for key in ("frame", "points", "pixels", "confidence")
    }
    matches, rig = directory / f"{count}.npz", directory / f"{count}.yaml"
    np.savez(matches, camera=np.repeat(list(problem), count), **arrays)
    initial_cameras = {
        name: calibnet.Camera(c.lens, torch.tensor(c.start)) for name, c in problem.items()
    }
    rig.write_text(format_rig(calibnet.Rig(initial_cameras)))
    return matches, rig


def generate_cases(directory):
    """Yield a title, the command's arguments, and the equivalent Python call."""
    data, out = Path(os.environ["CALIBNET_DATA"]), directory / "out"
    small, large, drive = (
        data / "native/kitti-raw",
        data / "eval/kitti-00",
        data / "train/kitti-0005",
    )

    def make_case(title, command, path):
        call = partial(getattr(calibnet, command), path, out=out)
        return f"{command}, {title}", [command, path, "--out", out], call

    yield "--help", ["--help"], None
    yield "demo", ["demo", "--out", out], partial(calibnet.demo, out)
    yield make_case("KITTI raw, 2 × 2", "calibrate", small)
    yield make_case("KITTI odometry, 2 × 2", "calibrate", data / "native/kitti-odometry")
    yield make_case("CMRNext folder", "calibrate", data / "native/cmrnext-custom")
    yield make_case("rig folder, 25 × 1", "calibrate", large)
    for title, name in (("ROS 1", "drive.bag"), ("MCAP", "mcap")):
        bag = write_bag(calibnet.open_recording(large), directory / name)
        yield make_case(f"{title}, 25 × 1", "calibrate", bag)
    yield make_case("MCAP, 25 × 1", "inspect", bag)
    yield make_case("2 × 2", "check", small)
    yield make_case("25 × 1", "check", large)
    recording = calibnet.open_recording(drive)
    rig_folder.write_rig_folder(
        replace(recording, frames=recording.frames[:16]), directory / "short"
    )
    yield make_case("16 × 2", "monitor", directory / "short")
    yield make_case("77 × 2", "monitor", drive)
    for cameras, count in ((2, 1000), (6, 300_000)):
        matches, rig = write_matches(directory, cameras, count)
        title, arguments = (
            f"refine, {cameras} × {count:,} matches",
            ["refine", matches, "--rig", rig],
        )
        yield title, [*arguments, "--out", out], partial(calibnet.refine, matches, rig, out)
    for title, path in (("2 × 2", small), ("25 × 1", large)):
        options = {"trials": 1, "default_procedure": False, "cache": str(directory / "first")}
        arguments = [f"--evaluation.{key}={value}" for key, value in options.items()]
        evaluation = calibnet.EvaluationSettings(**options | {"cache": str(directory / "second")})
        call = partial(calibnet.evaluate, path, out=out, evaluation=evaluation)
        yield f"evaluate, one trial, {title}", ["evaluate", path, "--out", out, *arguments], call
    for steps in (2, 22):
        arguments = [
            "fit", f"--config={calibnet.bundled.find_config('finetune')}",
            f"--data.real=[{{path: {drive}}}]", f"--trainer.default_root_dir={out}",
            f"--trainer.max_steps={steps}", "--trainer.limit_val_batches=0",
            "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false",
        ]  # fmt: skip
        yield (
            f"train, {steps} steps of finetune.yaml",
            ["train", *arguments],
            partial(run_lightning, arguments),
        )


def measure_case(title, arguments, call):
    seconds, peak, status = measure_process("-m", "calibnet", *arguments)
    assert status in (0, 1), title
    start_s = time.perf_counter()
    warm = call and (call(), f"{time.perf_counter() - start_s:.1f}")[1]
    return [title, f"{seconds:.1f}", warm or "", round(peak)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [measure_case(*case) for case in generate_cases(Path(temporary_directory))]
    print_table("Sizes are frames × cameras", ["", "command (s)", "Python (s)", "peak MB"], rows)
