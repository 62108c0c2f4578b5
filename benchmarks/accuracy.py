"""The bundled weights with default settings, on real recordings.

    CALIBNET_DATA=... python -m benchmarks.accuracy [starts] [others] [no-guess] [check]
        [halves] [focal]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

from dataclasses import replace
from functools import partial

import torch
from scipy.spatial.transform import Rotation

import calibnet
from benchmarks.outcomes import (
    STARTS,
    compute_fraction,
    compute_median_error,
    count_false_good,
    format_error,
    is_within,
    list_cameras,
    measure_error,
    open_real_recording,
    perturb_guesses,
    print_table,
    run_calibration,
)
from benchmarks.resuming import run_cases, run_parts
from calibnet.geometry import poses

BARS = {"eval/kitti-00": (0.03, 0.15), "eval/kitti360": (0.05, 0.2), "eval/kitti-0009": (0.08, 0.2)}
"""The largest median error, in metres and degrees, for every camera."""
OTHERS = {"eval/ddad-2": 3, "eval/nuscenes": 2, "hard/aimotive-night": 1, "hard/astyx": 1}
"""With their number of starts. They have too few frames, or too rough a reference, for a bar."""
FOCAL_PERCENT = (-1.1, -0.85, -0.7, -0.55, -0.4, -0.25, 0.25, 0.5, 0.85)


def run_from_start(name, seed):
    recording = open_real_recording(name)
    return run_calibration(
        perturb_guesses(recording, seed), recording.rig.require_calibrated_poses()
    )


def print_accuracy_table(title, runs):
    rows = []
    for name, runs_of_case in runs.items():
        for camera in runs_of_case[0]["cameras"]:
            results = [run["cameras"][camera] for run in runs_of_case]
            covered = [flag for run in results for flag in run["covered"]]
            flag_lists = (
                [is_within(run["error"]) for run in results],
                [run["verdict"] == "good" for run in results],
            )
            error = format_error(compute_median_error(run["error"] for run in results))
            rows.append(
                [
                    name,
                    camera,
                    error,
                    *(f"{compute_fraction(flags or [0]):.0%}" for flags in (*flag_lists, covered)),
                ]
            )
    print_table(
        title, ["set", "camera", "median (cm / °)", "in 10 cm / 0.5°", "good", "axes in 2σ"], rows
    )


def is_good_or_doubts_timing(camera):
    """From a far start at a steady velocity, a wrong time offset cannot be ruled out."""
    return camera["verdict"] == "good" or "direction of travel" in camera["reasons"][0]


def benchmark_starts():
    runs = {name: run_cases(run_from_start, [(name, seed) for seed in STARTS]) for name in BARS}
    print_accuracy_table("Three starts from ±1.5 m / ±20°", runs)
    all_cameras = list_cameras(run for runs_of_case in runs.values() for run in runs_of_case)
    is_met = (
        not count_false_good(all_cameras)
        and compute_fraction(map(is_good_or_doubts_timing, all_cameras)) >= 0.8
    )
    for name, runs_of_case in runs.items():
        is_met &= (
            compute_fraction(is_within(camera["error"]) for camera in list_cameras(runs_of_case))
            >= 0.9
        )
        for camera in runs_of_case[0]["cameras"]:
            is_met &= is_within(
                compute_median_error(run["cameras"][camera]["error"] for run in runs_of_case),
                BARS[name],
            )
    return is_met


def benchmark_other_sets():
    runs = {
        name: run_cases(run_from_start, [(name, s) for s in range(n)]) for name, n in OTHERS.items()
    }
    print_accuracy_table("Other sets, from ±1.5 m / ±20°", runs)
    return not any(count_false_good(list_cameras(runs_of_case)) for runs_of_case in runs.values())


def remove_guesses(recording, seed=None):
    """Also gives the truth. With a seed, the clouds are rotated by a random rotation."""
    rotation = torch.eye(4, dtype=torch.float64)
    if seed is not None:
        rotation[:3, :3] = torch.tensor(Rotation.random(rng=seed).as_matrix())

    def read_rotated_scan(read):
        return replace(scan := read(), points=poses.transform(rotation, scan.points))

    frames = [
        replace(frame, scan=partial(read_rotated_scan, frame.scan)) for frame in recording.frames
    ]
    rig = recording.rig.with_poses(dict.fromkeys(recording.rig.cameras))
    truth = {
        name: pose @ rotation.T for name, pose in recording.rig.require_calibrated_poses().items()
    }
    return replace(recording, rig=rig, frames=frames), truth


def run_without_guess(name, seed):
    return run_calibration(*remove_guesses(open_real_recording(name), seed))


def benchmark_no_guess():
    is_met = True
    for title, seeds in (("No guess", [None]), ("No guess, and clouds rotated at random", [0])):
        runs = {
            name: run_cases(run_without_guess, [(name, seed) for seed in seeds]) for name in BARS
        }
        print_accuracy_table(title, runs)
        is_met &= all(
            is_within(camera["error"])
            for runs_of_case in runs.values()
            for camera in list_cameras(runs_of_case)
        )
    return is_met


def run_check(name, metres, degrees):
    recording, moved = open_real_recording(name), {}
    for index, (camera, pose) in enumerate(recording.rig.require_calibrated_poses().items()):
        direction = torch.tensor(Rotation.random(rng=index).apply([1, 0, 0]))
        moved[camera] = poses.displaced(pose, degrees * direction, metres * direction)
    result = calibnet.check(recording, recording.rig.with_poses(moved))
    return [camera.status for camera in result.cameras.values()]


def benchmark_check():
    cases = [(name, *move) for name in BARS for move in ((0, 0), (0.2, 0), (0, 1))]
    results = list(zip(cases, run_cases(run_check, cases), strict=True))
    rows = [[name, format_error(move), ", ".join(statuses)] for (name, *move), statuses in results]
    print_table("Checking", ["set", "reference moved by (cm / °)", "cameras"], rows)
    return all(
        {*runs_of_case} == {"wrong" if any(move) else "right"}
        for (_, *move), runs_of_case in results
    )


def scale_focal_length(recording, scale):
    cameras = {
        name: replace(c, lens=replace(c.lens, fx=scale * c.lens.fx, fy=scale * c.lens.fy))
        for name, c in recording.rig.cameras.items()
    }
    return recording.with_rig(replace(recording.rig, cameras=cameras))


def run_with_wrong_focal(name, percent):
    recording = open_real_recording(name)
    start = perturb_guesses(scale_focal_length(recording, 1 + percent / 100), 0, 0.3, 10)
    return run_calibration(start, recording.rig.require_calibrated_poses())


def benchmark_wrong_focal():
    rows, is_met = [], True
    for name in BARS:
        runs = run_cases(run_with_wrong_focal, [(name, percent) for percent in FOCAL_PERCENT])
        good = [
            (percent, camera["error"])
            for percent, run in zip(FOCAL_PERCENT, runs, strict=True)
            for camera in run["cameras"].values()
            if camera["verdict"] == "good"
        ]
        worst = format_error(max(error for _, error in good)) if good else ""
        rows.append([name, sorted({percent for percent, _ in good}), worst])
        is_met &= not count_false_good(list_cameras(runs))
    print_table("With a wrong focal length", ["set", "good at (%)", "worst good (cm / °)"], rows)
    return is_met


def run_half(name, number):
    recording = perturb_guesses(open_real_recording(name), number, 0.3, 10)
    middle = len(recording.frames) // 2
    frames = recording.frames[middle:] if number else recording.frames[:middle]
    result = calibnet.calibrate(replace(recording, frames=frames))
    [pose], [camera] = result.rig.get_poses().values(), result.cameras.values()
    return pose.tolist(), camera.verdict


def benchmark_halves():
    results, verdicts = zip(
        *run_cases(run_half, [("hard/astyx", 0), ("hard/astyx", 1)]), strict=True
    )
    error = measure_error(*torch.tensor(results, dtype=torch.float64))
    print_table(
        "Two halves of hard/astyx",
        ["apart (cm / °)", "verdicts"],
        [[format_error(error), ", ".join(verdicts)]],
    )
    return is_within(error, (0.2, 1)) or "weak" in verdicts or "failed" in verdicts


if __name__ == "__main__":
    run_parts(
        {
            "starts": benchmark_starts,
            "others": benchmark_other_sets,
            "no-guess": benchmark_no_guess,
            "check": benchmark_check,
            "halves": benchmark_halves,
            "focal": benchmark_wrong_focal,
        }
    )
