"""The default weights beside those from simulation alone, on every real recording.

    CALIBNET_DATA=... python -m benchmarks.weights [kitti] [others]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

from collections import Counter

from benchmarks.accuracy import run_from_start
from benchmarks.outcomes import (
    STARTS,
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

WEIGHTS = {"default": (), "simulation": ("simulation",)}
KITTI_SETS = ("eval/kitti-00", "eval/kitti360", "eval/kitti-0009")
SIMULATION_LIMIT = (0.08, 0.25)
OTHER_SETS = (
    "eval/ddad-2", "eval/nuscenes", "hard/aimotive-night", "hard/astyx", "hard/livox-avia",
    "hard/nuscenes-side", "hard/pandaset", "hard/pandaset-solid-state", "hard/vlp16-room",
)  # fmt: skip


def run_with_weights(name, weights, seed):
    recording = open_real_recording(name)
    start = perturb_guesses(recording, seed, *((1.5, 20) if name in KITTI_SETS else (0.3, 10)))
    truth = recording.rig.require_calibrated_poses()
    return run_calibration(start, truth, weights=WEIGHTS[weights])


def summarize_cameras(cameras):
    counts = Counter(camera["verdict"] for camera in cameras)
    error = compute_median_error(camera["error"] for camera in cameras)
    return [format_error(error), ", ".join(f"{count} {name}" for name, count in counts.items())]


def benchmark_kitti():
    rows, is_met = [], True
    for name in KITTI_SETS:
        runs = {
            "default": run_cases(run_from_start, [(name, seed) for seed in STARTS]),
            "simulation": run_cases(run_with_weights, [(name, "simulation", s) for s in STARTS]),
        }
        for camera in runs["default"][0]["cameras"]:
            default, simulation = ([run["cameras"][camera] for run in runs[w]] for w in WEIGHTS)
            rows.append([name, camera, *summarize_cameras(default), *summarize_cameras(simulation)])
            error = compute_median_error(item["error"] for item in simulation)
            is_met &= is_within(error, SIMULATION_LIMIT) and not count_false_good(
                default + simulation
            )
    header = ["set", "camera", "default (cm / °)", "verdicts", "simulation (cm / °)", "verdicts"]
    print_table("Three starts from ±1.5 m / ±20°", header, rows)
    return is_met


def benchmark_other_sets():
    rows, is_met = [], True
    for name in OTHER_SETS:
        runs = run_cases(run_with_weights, [(name, weights, 0) for weights in WEIGHTS])
        rows.append(
            [name, *(cell for run in runs for cell in summarize_cameras(list_cameras([run])))]
        )
        is_met &= not count_false_good(list_cameras(runs))
    header = ["set", "default (cm / °)", "verdicts", "simulation (cm / °)", "verdicts"]
    print_table("One start from ±0.3 m / ±10°: the median over the cameras", header, rows)
    return is_met


if __name__ == "__main__":
    run_parts({"kitti": benchmark_kitti, "others": benchmark_other_sets})
