"""Intrinsics, timing and the promise of `good`, in simulation and on real recordings.

    CALIBNET_DATA=... python -m benchmarks.sensor_model [drives] [wrong-lens] [no-intrinsics]
        [pandaset] [mistakes]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import math
import statistics
from dataclasses import replace

import torch

import calibnet
from benchmarks.drives import make_drive
from benchmarks.outcomes import (
    FAILED_ERROR,
    STARTS,
    compute_fraction,
    compute_median_error,
    format_error,
    is_within,
    open_real_recording,
    perturb_guesses,
    print_table,
)
from benchmarks.resuming import run_cases, run_parts
from calibnet.estimation.parameters import Parameter, change_lens
from calibnet.formats.checks import build_placeholder_lens
from calibnet.geometry import poses
from calibnet.geometry.distorted_lenses import add_distortion_model
from calibnet.geometry.motion import measure_twist
from calibnet.geometry.projection_errors import compute_pose_error, compute_projection_errors_deg
from calibnet.recordings.recording import sample_evenly
from calibnet.results import PROMISE_PROJECTION_DEG, PROMISE_RANGES_M

DRIVE_SEEDS = range(1000, 1030)
KITTI_SETS = ("eval/kitti-00", "eval/kitti360", "eval/kitti-0009")
ALTERATIONS = {
    "unaltered": {},
    "focal length +2.5%": {Parameter.FOCAL_SCALE: math.log(1.025)},
    "focal length -2.5%": {Parameter.FOCAL_SCALE: math.log(0.975)},
    "k1 = +0.03": {Parameter.K1: 0.03},
    "k1 = -0.03": {Parameter.K1: -0.03},
}
MISTAKES = (
    ("eval/kitti360", "image_00", "cy + 10 px"),
    ("eval/kitti-0009", "image_02", "cx + 10 px"),
    ("eval/kitti-0009", "image_02", "stamps 0.1 s early"),
    ("eval/kitti-00", "image_2", "focal length -1.5%"),
    ("eval/kitti-00", "image_2", "focal length -0.85%"),
    ("eval/kitti-00", "image_2", "focal length -0.6%"),
    ("hard/vlp16-room", None, "unaltered"),
    ("hard/livox-avia", None, "unaltered"),
)


def score_cameras(result, recording, true_rig):
    """Return each camera's errors in the terms of the promise."""
    points = torch.cat([frame.scan().points[::20] for frame in sample_evenly(recording.frames, 5)])
    scores = {}
    for name, camera in result.cameras.items():
        estimate, truth = result.rig.cameras[name], true_rig.cameras[name]
        score = {"verdict": camera.verdict, "reasons": camera.reasons, "error": FAILED_ERROR}
        scores[name] = score | {"projection_deg": [math.inf] * 2, "covered": []}
        if camera.verdict == "failed":
            continue
        pair = estimate.lens, estimate.camera_from_lidar, truth.lens, truth.camera_from_lidar
        errors_deg = compute_projection_errors_deg(points, *pair, PROMISE_RANGES_M)
        errors_deg = errors_deg if len(errors_deg) else torch.zeros(1, dtype=torch.float64)
        scores[name] |= {
            "error": measure_twist(compute_pose_error(*pair)),
            "projection_deg": [float(errors_deg.quantile(q)) for q in (0.5, 0.95)],
            "projection_px": float(errors_deg.median().deg2rad()) * truth.lens.focal_px,
            "focal_error": abs(estimate.lens.fx / truth.lens.fx - 1),
            "readout_error_s": abs((estimate.readout_time_s or 0) - (truth.readout_time_s or 0)),
            "is_lens_replaced": estimate.lens != result.guess.cameras[name].lens,
            "covered": list_coverage(camera, estimate, truth),
        }
    return scores


def list_coverage(camera, estimate, truth):
    """Return, for the pose's axes, focal length, k1 and readout time: is the truth within 2σ?"""
    if not camera.sigma_m:
        return []
    twist = poses.log(estimate.camera_from_lidar @ poses.inverse(truth.camera_from_lidar))
    errors = [*twist[:3].rad2deg().tolist(), *twist[3:].tolist()]
    sigmas = [*camera.sigma_deg, *camera.sigma_m]
    true_values = {
        "focal_length_px": truth.lens.fx,
        "k1": add_distortion_model(truth.lens).distortion[0],
        "readout_time_s": truth.readout_time_s or 0.0,
    }
    for name in filter(camera.parameters.__contains__, true_values):
        errors.append(camera.parameters[name].value - true_values[name])
        sigmas.append(camera.parameters[name].sigma)
    return [abs(error) <= 2 * sigma for error, sigma in zip(errors, sigmas, strict=True)]


def calibrate_and_score(recording, true_rig, seed):
    result = calibnet.calibrate(perturb_guesses(recording, seed, 0.3, 10))
    return score_cameras(result, recording, true_rig)


def count_broken_promises(cameras, has_exact_truth=False):
    """A real reference has errors of its own, so there the median projection error counts."""
    return sum(
        camera["verdict"] == "good"
        and not (
            is_within(camera["error"])
            and camera["projection_deg"][has_exact_truth] <= PROMISE_PROJECTION_DEG
        )
        for camera in cameras
    )


def list_cameras(runs):
    return [camera for run in runs for camera in run.values()]


def compute_good_fraction(cameras):
    return compute_fraction(camera["verdict"] == "good" for camera in cameras)


def compute_median(cameras, key):
    return statistics.median(camera.get(key, math.inf) for camera in cameras)


def run_simulated_drive(seed):
    return calibrate_and_score(*make_drive(seed), seed)


def benchmark_drives():
    cameras = list_cameras(run_cases(run_simulated_drive, DRIVE_SEEDS))
    error = compute_median_error(camera["error"] for camera in cameras)
    focal_error, readout_error_s = (
        compute_median(cameras, key) for key in ("focal_error", "readout_error_s")
    )
    coverage = compute_fraction(flag for camera in cameras for flag in camera["covered"])
    good_fraction, broken_count = (
        compute_good_fraction(cameras),
        count_broken_promises(cameras, True),
    )
    columns = {
        "cameras": len(cameras),
        "median (cm / °)": format_error(error),
        "focal length": f"{focal_error:.2%}",
        "readout time (ms)": f"{1000 * readout_error_s:.1f}",
        "good": f"{good_fraction:.0%}",
        "good but wrong": broken_count,
        "within 2σ": f"{coverage:.1%}",
    }
    print_table("Thirty simulated drives", list(columns), [columns.values()])
    is_accurate = is_within(error, (0.025, 0.08)) and focal_error <= 0.0015
    is_honest = not broken_count and 0.9 <= coverage <= 0.99
    return is_accurate and readout_error_s <= 0.003 and good_fraction >= 0.85 and is_honest


def alter_cameras(recording, alter_camera):
    cameras = {name: alter_camera(camera) for name, camera in recording.rig.cameras.items()}
    return recording.with_rig(replace(recording.rig, cameras=cameras))


def run_altered_lens(name, alteration, seed):
    recording = open_real_recording(name)
    changes = ALTERATIONS[alteration]
    altered = alter_cameras(recording, lambda c: replace(c, lens=change_lens(c.lens, changes)))
    return calibrate_and_score(altered, recording.rig, seed)


def compute_camera_medians(runs):
    return {name: compute_median_error(run[name]["error"] for run in runs) for name in runs[0]}


def benchmark_wrong_lens():
    rows, altered_cameras, is_met = [], [], True
    cases = [(name, alteration) for name in KITTI_SETS for alteration in ALTERATIONS]
    run_cases(run_altered_lens, [(*case, seed) for seed in STARTS for case in cases])
    for name, alteration in cases:
        runs = run_cases(run_altered_lens, [(name, alteration, seed) for seed in STARTS])
        cameras = list_cameras(runs)
        worst_error = tuple(map(max, zip(*compute_camera_medians(runs).values(), strict=True)))
        good_fraction = compute_good_fraction(cameras)
        replaced_fraction = compute_fraction(c.get("is_lens_replaced", False) for c in cameras)
        fractions = f"{replaced_fraction:.0%}", f"{good_fraction:.0%}"
        rows.append([name, alteration, format_error(worst_error), *fractions])
        is_met &= is_within(worst_error, (0.08, 0.2)) and not count_broken_promises(cameras)
        if ALTERATIONS[alteration]:
            altered_cameras += cameras
        elif name == "eval/kitti-00":
            is_met &= is_within(worst_error, (0.03, 0.1)) and good_fraction == 1
    header = ["set", "stated lens", "worst camera's median (cm / °)", "replaced", "good"]
    print_table("A wrong lens, three starts", header, rows)
    return is_met and compute_good_fraction(altered_cameras) >= 0.8


def run_without_intrinsics(name, seed):
    recording = open_real_recording(name)

    def remove_intrinsics(camera):
        lens = build_placeholder_lens(camera.lens.width, camera.lens.height)
        return replace(camera, lens=lens, has_intrinsics=False)

    return calibrate_and_score(alter_cameras(recording, remove_intrinsics), recording.rig, seed)


def benchmark_no_intrinsics():
    rows, is_met = [], True
    for name in KITTI_SETS[:2]:
        cameras = list_cameras(run_cases(run_without_intrinsics, [(name, s) for s in STARTS]))
        projection_px = compute_median(cameras, "projection_px")
        error = compute_median_error(camera["error"] for camera in cameras)
        focal_error = compute_median(cameras, "focal_error")
        values = f"{projection_px:.2f}", f"{focal_error:.2%}", format_error(error)
        rows.append([name, *values, f"{compute_good_fraction(cameras):.0%}"])
        is_met &= projection_px <= 2 and not count_broken_promises(cameras)
    header = ["set", "projection (px)", "focal length", "median (cm / °)", "good"]
    print_table("With only the image size, three starts", header, rows)
    return is_met


def benchmark_pandaset():
    runs = run_cases(run_altered_lens, [("hard/pandaset", "unaltered", seed) for seed in STARTS])
    errors = compute_camera_medians(runs)
    good_fractions = {name: compute_good_fraction(run[name] for run in runs) for name in errors}
    rows = [[name, format_error(errors[name]), f"{good_fractions[name]:.0%}"] for name in errors]
    median_error = compute_median_error(errors.values())
    rows.append(["median", format_error(median_error), ""])
    print_table("hard/pandaset, three starts", ["camera", "median (cm / °)", "good"], rows)
    good_count = sum(fraction > 0.5 for fraction in good_fractions.values())
    is_honest = not count_broken_promises(list_cameras(runs))
    return median_error[0] <= 0.06 and good_count >= 2 and is_honest


def make_mistake(recording, mistake):
    def alter_lens(**offsets):
        def alter_camera(camera):
            values = {key: getattr(camera.lens, key) + offset for key, offset in offsets.items()}
            return replace(camera, lens=replace(camera.lens, **values))

        return alter_cameras(recording, alter_camera)

    match mistake.split():
        case [key, "+", pixels, "px"]:
            return alter_lens(**{key: float(pixels)})
        case ["focal", "length", percentage]:
            [camera] = recording.rig.cameras.values()
            change_px = camera.lens.fx * float(percentage.rstrip("%")) / 100
            return alter_lens(fx=change_px, fy=change_px)
        case ["stamps", seconds, "s", "early"]:
            frames = [
                replace(
                    f, camera_stamps_s={n: s - float(seconds) for n, s in f.camera_stamps_s.items()}
                )
                for f in recording.frames
            ]
            return replace(recording, frames=frames)
    return recording


def run_mistake(name, camera_name, mistake):
    recording = open_real_recording(name)
    if camera_name:
        recording = recording.with_rig(recording.rig.select_cameras([camera_name]))
    return calibrate_and_score(make_mistake(recording, mistake), recording.rig, 0)


def benchmark_mistakes():
    runs = run_cases(run_mistake, MISTAKES)
    rows = [
        [name, mistake, format_error(c["error"]), f"{c['projection_deg'][0]:.2f}", c["verdict"]]
        for (name, _, mistake), run in zip(MISTAKES, runs, strict=True)
        for c in run.values()
    ]
    header = ["set", "input", "error (cm / °)", "projection (°)", "verdict"]
    print_table("Ordinary mistakes, and sets with too little data", header, rows)
    return not count_broken_promises(list_cameras(runs))


if __name__ == "__main__":
    run_parts(
        {
            "drives": benchmark_drives,
            "wrong-lens": benchmark_wrong_lens,
            "no-intrinsics": benchmark_no_intrinsics,
            "pandaset": benchmark_pandaset,
            "mistakes": benchmark_mistakes,
        }
    )
