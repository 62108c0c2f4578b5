"""The bundled weights with default settings, on unseen simulated rigs with exact truth.

    python -m benchmarks.simulated [rigs] [no-guess] [lenses]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import numpy as np

import calibnet
from benchmarks.accuracy import remove_guesses
from benchmarks.outcomes import (
    SEEDS,
    compute_fraction,
    compute_median_error,
    count_false_good,
    format_error,
    is_within,
    list_cameras,
    perturb_guesses,
    print_table,
    run_calibration,
)
from benchmarks.resuming import cache_recording, run_cases, run_parts
from calibnet import DistortedPinhole, Fisheye, Rig
from calibnet.simulation.recordings import mounted, simulate, simulate_random_recording

FISHEYE = Fisheye(1100, 640, 340.0, 340.0, 552.0, 318.0, (-0.012, 0.002, -0.0005, 0.0))
"""190° across."""
DISTORTED = DistortedPinhole(
    832, 384, 560.0, 562.0, 420.0, 185.0, (-0.28, 0.08, 0.001, -0.001, 0.0)
)


def open_random_rig(seed):
    """Twelve frames of a forward camera and of one that faces anywhere."""
    return calibnet.open_recording(
        cache_recording(f"rig-{seed}", lambda: simulate_random_recording(seed, 12, 2))
    )


def run_from_start(seed):
    recording = open_random_rig(seed)
    return run_calibration(
        perturb_guesses(recording, seed), recording.rig.require_calibrated_poses()
    )


def print_summary(title, groups):
    rows = []
    for name, cameras in groups.items():
        flags = [is_within(c["error"]) for c in cameras], [c["verdict"] == "good" for c in cameras]
        covered = [flag for camera in cameras for flag in camera["covered"]]
        error, wrong = (
            format_error(compute_median_error(camera["error"] for camera in cameras)),
            count_false_good(cameras),
        )
        rows.append(
            [
                name,
                len(cameras),
                error,
                *(f"{compute_fraction(f):.1%}" for f in (*flags, covered)),
                wrong,
            ]
        )
    header = [
        "cameras",
        "count",
        "median (cm / °)",
        "in 10 cm / 0.5°",
        "good",
        "axes in 2σ",
        "good but wrong",
    ]
    print_table(title, header, rows)


def benchmark_rigs():
    runs = run_cases(run_from_start, range(100))
    cameras = list_cameras(runs)
    print_summary(
        "100 rigs, one start each from ±1.5 m / ±20°",
        {"forward": cameras[::2], "facing anywhere": cameras[1::2], "all": cameras},
    )
    good_rig_fraction = compute_fraction(
        all(c["verdict"] == "good" for c in run["cameras"].values()) for run in runs
    )
    print(f"Rigs with both cameras good: {good_rig_fraction:.0%}\n")
    covered = compute_fraction(flag for camera in cameras for flag in camera["covered"])
    good = compute_fraction(camera["verdict"] == "good" for camera in cameras)
    return good >= 0.85 and 0.9 <= covered <= 0.99 and not count_false_good(cameras)


def run_without_guess(seed):
    recording = open_random_rig(seed)
    return run_calibration(
        *remove_guesses(recording.with_rig(recording.rig.select_cameras(["camera_1"])))
    )


def benchmark_no_guess():
    cameras = list_cameras(run_cases(run_without_guess, range(20)))
    print_summary("No guess", {"facing anywhere": cameras})
    return compute_fraction(
        is_within(camera["error"]) for camera in cameras
    ) >= 0.9 and not count_false_good(cameras)


def run_with_distorted_lenses(seed):
    side = np.random.default_rng(seed).choice([-1, 1])
    rig = Rig(
        {
            "fisheye": mounted(FISHEYE, (0.1, 0.4 * side, -0.3), 90 * side, 8),
            "distorted": mounted(DISTORTED, (0.4, 0, -0.2)),
        }
    )
    return run_calibration(
        perturb_guesses(simulate(rig, frames=10, seed=seed), seed, 0.3, 10),
        rig.require_calibrated_poses(),
    )


def benchmark_lenses():
    cameras = list_cameras(run_cases(run_with_distorted_lenses, SEEDS))
    groups = {"190° fisheye": cameras[::2], "distorted pinhole": cameras[1::2]}
    print_summary("Ten streets, from ±0.3 m / ±10°", groups)
    return all(
        is_within(compute_median_error(c["error"] for c in cameras), (0.03, 0.15))
        for cameras in groups.values()
    )


if __name__ == "__main__":
    run_parts({"rigs": benchmark_rigs, "no-guess": benchmark_no_guess, "lenses": benchmark_lenses})
