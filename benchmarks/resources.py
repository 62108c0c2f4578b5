"""The `calibrate` command's time and memory. Run it on an idle machine with two cores.

    CALIBNET_DATA=... BASELINE_PYTHON=... python -m benchmarks.resources [releases] [black] [8k]
        [monitor]

BASELINE_PYTHON is the interpreter of an environment that has calibnet 0.2.0. The status is 1 if a
bar is missed.
"""

import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import calibnet
from benchmarks.outcomes import open_real_recording, print_table
from benchmarks.processes import measure_process
from benchmarks.resuming import cache_recording, run_parts
from calibnet import Pinhole, Rig
from calibnet.matching.compact.inputs import resize_image
from calibnet.simulation.drives import drive
from calibnet.simulation.recordings import mounted

MIN_SPEED_RATIOS = {"eval/kitti360": 1.25, "hard/pandaset": 2.0}
MAX_PEAK_MB, MAX_8K_PEAK_MB = 1500, 2500
MAX_BLACK_TIME_RATIO = 0.15


def measure_calibration(path, python=sys.executable):
    """Return the seconds, the peak MB and the exit status."""
    with TemporaryDirectory() as directory:
        arguments = ["-m", "calibnet", "calibrate", Path(path).resolve(), "--out", directory]
        return measure_process(*arguments, python=python, working_directory=directory)


def benchmark_releases():
    rows, is_met = [], True
    for name, min_ratio in MIN_SPEED_RATIOS.items():
        path = Path(os.environ["CALIBNET_DATA"], name)
        baseline_s, baseline_mb, baseline_status = measure_calibration(
            path, os.environ["BASELINE_PYTHON"]
        )
        seconds, peak_mb, status = measure_calibration(path)
        assert {status, baseline_status} <= {0, 1}, name
        ratio = baseline_s / seconds
        times = f"{baseline_s:.0f}", f"{seconds:.0f}", f"{ratio:.2f}×"
        rows.append([name, *times, round(baseline_mb), round(peak_mb)])
        is_met &= ratio >= min_ratio and peak_mb < MAX_PEAK_MB
    header = ["set", "0.2.0 (s)", "now (s)", "ratio", "0.2.0 (MB)", "now (MB)"]
    print_table("The whole command", header, rows)
    return is_met


def transform_images(recording, transform, names):
    def load_image(load):
        return transform(load())

    frames = [
        replace(f, images={**f.images, **{n: partial(load_image, f.images[n]) for n in names}})
        for f in recording.frames
    ]
    return replace(recording, frames=frames)


def benchmark_black_images():
    recording, seconds = open_real_recording("eval/kitti360"), {}
    names = list(recording.rig.cameras)
    calibnet.calibrate(replace(recording, frames=recording.frames[:1]))  # the imports
    for black_count in range(len(names) + 1):
        start_s = time.perf_counter()
        result = calibnet.calibrate(
            transform_images(recording, lambda image: 0 * image, names[:black_count])
        )
        seconds[black_count] = time.perf_counter() - start_s
        assert [camera.verdict for camera in result.cameras.values()].count("failed") == black_count
    rows = [[count, f"{s:.1f}", f"{s / seconds[0]:.0%}"] for count, s in seconds.items()]
    print_table("eval/kitti360 in Python", ["black cameras", "seconds", "of a normal run"], rows)
    return seconds[len(names)] <= MAX_BLACK_TIME_RATIO * seconds[0]


def make_8k_drive():
    """The lenses cover 116°, since wide ones keep most of their pixels in memory."""
    lens = Pinhole(960, 540, 300.0, 300.0, 480.0, 270.0)
    rig = Rig({name: mounted(lens, (0.3, y, -0.1)) for name, y in (("left", 0.3), ("right", -0.3))})
    enlarge = partial(resize_image, width=7680, height=4320)
    recording = transform_images(drive(rig, frames=30, seed=23), enlarge, rig.cameras)
    cameras = {n: replace(c, lens=lens.resize(7680, 4320)) for n, c in rig.cameras.items()}
    return recording.with_rig(replace(recording.rig, cameras=cameras))


def benchmark_8k_images():
    seconds, peak_mb, status = measure_calibration(cache_recording("8k", make_8k_drive))
    row = [f"{seconds:.0f}", round(peak_mb), status]
    print_table("Two 8K cameras with 30 frames", ["seconds", "peak MB", "exit status"], [row])
    return status in (0, 1) and peak_mb < MAX_8K_PEAK_MB


def benchmark_monitor():
    recording = open_real_recording("train/kitti-0005")
    inputs = [
        (f.scan(), {n: load() for n, load in f.images.items()}, f.lidar_stamp_s, f.camera_stamps_s)
        for f in recording.frames
    ]
    monitor, start_s = calibnet.Monitor(recording.rig), time.perf_counter()
    for arguments in inputs:
        monitor.update(*arguments)
    rate = len(inputs) / (time.perf_counter() - start_s)
    print_table("Monitoring two KITTI cameras", ["frames a second"], [[f"{rate:.1f}"]])
    return True


if __name__ == "__main__":
    run_parts(
        {
            "releases": benchmark_releases,
            "black": benchmark_black_images,
            "8k": benchmark_8k_images,
            "monitor": benchmark_monitor,
        }
    )
