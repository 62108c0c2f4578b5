"""Sparse scanners: simulated 16-beam rigs with exact truth, and real 16- and 32-beam recordings.

    CALIBNET_DATA=... python -m benchmarks.sparse [standing] [driving] [nuscenes] [thinned]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import math
import statistics
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import calibnet
from benchmarks.outcomes import (
    STARTS,
    compute_median_error,
    count_false_good,
    format_error,
    is_within,
    list_cameras,
    measure_error,
    open_real_recording,
    perturb_guesses,
    print_table,
    summarize_result,
)
from benchmarks.resuming import run_cases, run_parts
from calibnet import Pinhole, Rig
from calibnet.geometry import poses
from calibnet.simulation.drives import drive
from calibnet.simulation.recordings import mounted, simulate
from calibnet.simulation.scene import Lidar

SEEDS = range(200, 220)
LIDAR = Lidar(beams=16, elevation_deg=(-15, 15))
LIMITS = {"standing": (0.02, 0.1), "driving": (0.015, 0.06)}
MAX_MEAN_PITCH_DEG = 0.03
THINNED_GAP_DEG, FIRING_STEP_DEG = 1.5, 0.2


def make_recording(variant, seed):
    """One camera, which faces forward for even seeds and anywhere for odd ones."""
    rng = np.random.default_rng([seed, 16])
    focal_px = rng.uniform(450, 760)
    lens = Pinhole(832, 384, focal_px, focal_px, rng.normal(416, 10), rng.normal(185, 10))
    yaw_deg = rng.uniform(-180, 180) if seed % 2 else rng.normal(0, 10)
    position_m = tuple(rng.uniform((-0.4, -0.4, -0.4), (0.4, 0.4, 0.1)))
    rig = Rig({"camera": mounted(lens, position_m, yaw_deg, rng.normal(1, 3), rng.normal(0, 3))})
    if variant == "driving":
        return drive(rig, LIDAR, seed=seed)
    return simulate(rig, LIDAR, "room" if seed % 5 == 0 else "street", frames=12, seed=seed)


def run_simulated_rig(variant, seed):
    recording = make_recording(variant, seed)
    result = calibnet.calibrate(perturb_guesses(recording, seed, 0.3, 10))
    [truth], [estimate] = (
        recording.rig.require_calibrated_poses().values(),
        result.rig.get_poses().values(),
    )
    pitch_deg = math.degrees(poses.log(estimate @ poses.inverse(truth))[0])
    return summarize_result(result, recording.rig.require_calibrated_poses()) | {
        "pitch_deg": pitch_deg
    }


def benchmark_simulated_rigs(variant):
    runs = run_cases(run_simulated_rig, [(variant, seed) for seed in SEEDS])
    cameras = list_cameras(runs)
    error = compute_median_error(camera["error"] for camera in cameras)
    pitch_deg = statistics.mean(run["pitch_deg"] for run in runs)
    good_count = sum(camera["verdict"] == "good" for camera in cameras)
    coverage = statistics.mean(flag for camera in cameras for flag in camera["covered"])
    print_table(
        f"Twenty 16-beam rigs, {variant}",
        ["median (cm / °)", "mean pitch error (°)", "good", "axes in 2σ"],
        [[format_error(error), f"{pitch_deg:+.3f}", good_count, f"{coverage:.0%}"]],
    )
    is_accurate = is_within(error, LIMITS[variant]) and abs(pitch_deg) < MAX_MEAN_PITCH_DEG
    return is_accurate and not count_false_good(cameras)


def run_nuscenes(seed):
    recording, tasks = open_real_recording("hard/nuscenes-side"), set()
    start = perturb_guesses(recording, seed, 0.3, 10)
    result = calibnet.calibrate(start, progress=lambda task, *_: tasks.add(task))
    [camera] = result.cameras.values()
    details = {"has_searched": "Searching" in tasks, "inlier_ratio": camera.agreement}
    return summarize_result(result, recording.rig.require_calibrated_poses()) | details


def benchmark_nuscenes():
    runs = run_cases(run_nuscenes, STARTS)
    cameras = list_cameras(runs)
    error = compute_median_error(camera["error"] for camera in cameras)
    inlier_ratio = statistics.median(run["inlier_ratio"] for run in runs)
    search_count = sum(run["has_searched"] for run in runs)
    verdicts = ", ".join(camera["verdict"] for camera in cameras)
    print_table(
        "hard/nuscenes-side, three starts",
        ["median (cm / °)", "inlier ratio", "searches", "verdicts"],
        [[format_error(error), f"{inlier_ratio:.0%}", search_count, verdicts]],
    )
    has_complaint = any("inlier" in reason for camera in cameras for reason in camera["reasons"])
    return is_within(error, (0.07, 0.25)) and not search_count and not has_complaint


def thin_scan(load_scan):
    """In each firing direction, keep the one beam that is nearest to the middle of every 1.5°."""
    scan = load_scan()
    x, y, z = (scan.points - scan.origin).numpy().T
    bands = np.degrees(np.arctan2(z, np.hypot(x, y))) / THINNED_GAP_DEG
    cells = np.floor(bands) * 1e4 + np.floor(np.degrees(np.arctan2(y, x)) / FIRING_STEP_DEG)
    order = np.argsort(abs(bands % 1 - 0.5))
    rows = order[np.unique(cells[order], return_index=True)[1]]
    return scan[torch.from_numpy(np.sort(rows))]


def run_pandaset(is_thinned, seed):
    """The time offsets are held at zero, since the data set's stamps are the exposure times."""
    recording = open_real_recording("hard/pandaset")
    cameras = {
        name: replace(camera, time_offset_s=0.0, time_offset_sigma_s=0.0)
        for name, camera in recording.rig.cameras.items()
    }
    recording = recording.with_rig(Rig(cameras))
    if is_thinned:
        frames = [replace(f, scan=partial(thin_scan, f.scan)) for f in recording.frames]
        recording = replace(recording, frames=frames)
    result = calibnet.calibrate(perturb_guesses(recording, seed, 0.3, 10))
    return {name: pose.tolist() for name, pose in result.rig.get_poses().items()}


def benchmark_thinned():
    dense_runs, thinned_runs = (
        run_cases(run_pandaset, [(is_thinned, seed) for seed in STARTS])
        for is_thinned in (False, True)
    )
    errors = {
        name: compute_median_error(
            measure_error(*torch.tensor([dense[name], thinned[name]], dtype=torch.float64))
            for dense, thinned in zip(dense_runs, thinned_runs, strict=True)
        )
        for name in dense_runs[0]
    }
    errors["median"] = compute_median_error(errors.values())
    print_table(
        "hard/pandaset with one beam in every 1.5°, against all beams (cm / °)",
        list(errors),
        [map(format_error, errors.values())],
    )
    return is_within(errors["median"], (0.03, 0.08))


if __name__ == "__main__":
    simulated_parts = {variant: partial(benchmark_simulated_rigs, variant) for variant in LIMITS}
    run_parts(simulated_parts | {"nuscenes": benchmark_nuscenes, "thinned": benchmark_thinned})
