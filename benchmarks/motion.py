"""Calibrating from a moving vehicle.

    CALIBNET_DATA=... python -m benchmarks.motion [offsets] [steady] [real]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import statistics
from dataclasses import replace

import numpy as np

from benchmarks import accuracy
from benchmarks.outcomes import (
    SEEDS,
    STARTS,
    TIE_TOLERANCE,
    compute_median_error,
    count_false_good,
    format_error,
    is_within,
    list_cameras,
    open_real_recording,
    perturb_guesses,
    print_table,
    run_calibration,
)
from benchmarks.resuming import run_cases, run_parts
from calibnet import Pinhole, Rig
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Lidar

LENS = Pinhole(640, 288, 470.0, 470.0, 318.0, 140.0)
RIG = Rig({"front": mounted(LENS, (0.4, 0, -0.2)), "side": mounted(LENS, (0, 0.4, -0.3), 100)})
FRAMES = 16


def draw_offsets(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(0.01, 0.06) * rng.choice([-1, 1]) for name in RIG.cameras}


def run_drive(seed, variant):
    """Every second drive's scans have no times of their own."""
    route = Route((10, 10), 0) if variant == "steady" else Route()
    recording = drive(
        RIG,
        Lidar(point_times=seed % 2 == 0),
        route,
        140,
        seed,
        draw_offsets(seed),
        variant == "standing",
    )
    return run_calibration(
        perturb_guesses(recording, seed, 0.3, 10), RIG.require_calibrated_poses(), frames=FRAMES
    )


def benchmark_offsets():
    moving, standing = (
        run_cases(run_drive, [(s, variant) for s in SEEDS]) for variant in ("weaving", "standing")
    )
    rows, is_met = [], not count_false_good(list_cameras(moving))
    for name in RIG.cameras:
        runs_of_case, stationary_runs = (
            [run["cameras"][name] for run in runs] for runs in (moving, standing)
        )
        offset_errors_ms = [
            1e3 * abs((c["offset_s"] or 0) - draw_offsets(s)[name])
            for s, c in enumerate(runs_of_case)
        ]
        errors = [
            compute_median_error(camera["error"] for camera in cameras)
            for cameras in (runs_of_case, stationary_runs)
        ]
        good = sum(camera["verdict"] == "good" for camera in runs_of_case)
        rows.append(
            [
                name,
                f"{statistics.median(offset_errors_ms):.1f}",
                f"{max(offset_errors_ms):.1f}",
                *map(format_error, errors),
                good,
            ]
        )
        is_met &= statistics.median(offset_errors_ms) <= 3 and is_within(
            np.subtract(*errors), (0.01, 0.03)
        )
    header = [
        "camera",
        "offset (median ms)",
        "(worst ms)",
        "moving (cm / °)",
        "standing (cm / °)",
        "good",
    ]
    print_table("Errors on ten drives at 5 to 15 m/s, with cameras 10 to 60 ms off", header, rows)
    return is_met


def benchmark_constant_velocity():
    cameras = list_cameras(run_cases(run_drive, [(seed, "steady") for seed in range(4)]))
    good = sum(camera["verdict"] == "good" for camera in cameras)
    row = [
        len(cameras),
        format_error(compute_median_error(camera["error"] for camera in cameras)),
        good,
    ]
    print_table("Straight on at 10 m/s", ["cameras", "median (cm / °)", "good"], [row])
    return not count_false_good(cameras)


def run_real_drive(variant, seed):
    recording = open_real_recording("eval/kitti-0009")
    recording = recording.with_rig(recording.rig.select_cameras(["image_02", "image_03"]))
    if variant == "late":
        pairs = zip(recording.frames, recording.frames[1:], strict=False)
        frames = [replace(a, images=b.images, camera_stamps_s=b.camera_stamps_s) for a, b in pairs]
        recording = replace(recording, frames=frames)
    motion = "off" if variant == "off" else "auto"
    return run_calibration(
        perturb_guesses(recording, seed), recording.rig.require_calibrated_poses(), motion=motion
    )


def benchmark_real_drive():
    runs = {
        "default": run_cases(
            accuracy.run_from_start, [("eval/kitti-0009", seed) for seed in STARTS]
        )
    }
    for title, variant in (
        ("motion off", "off"),
        ("each image with the scan before its own", "late"),
    ):
        runs[title] = run_cases(run_real_drive, [(variant, seed) for seed in STARTS])
    errors = {
        title: [
            compute_median_error(run["cameras"][name]["error"] for run in runs_of_case)
            for name in ("image_02", "image_03")
        ]
        for title, runs_of_case in runs.items()
    }
    print_table(
        "eval/kitti-0009 (median cm / °)",
        ["", "image_02", "image_03"],
        [[t, *map(format_error, e)] for t, e in errors.items()],
    )
    default, off, late = errors.values()
    return all(is_within(d, TIE_TOLERANCE) for d in np.subtract(default, off)) and all(
        is_within(e, (0.12, 0.3)) for e in late
    )


if __name__ == "__main__":
    run_parts(
        {
            "offsets": benchmark_offsets,
            "steady": benchmark_constant_velocity,
            "real": benchmark_real_drive,
        }
    )
