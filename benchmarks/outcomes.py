"""A calibration against the truth, in plain values, and summaries over many."""

import math
import os
import statistics
from pathlib import Path

import calibnet
from calibnet.evaluation.perturbations import sample_starts
from calibnet.geometry import poses
from calibnet.output.tables import Table, format_error_cell

SEEDS, STARTS = range(10), range(3)
"""For a simulated case, and for a real one."""
TIE_TOLERANCE = (0.005, 0.02)
FAILED_ERROR = (math.inf, math.inf)


def open_real_recording(name):
    return calibnet.open_recording(Path(os.environ["CALIBNET_DATA"], name))


def perturb_guesses(recording, seed, metres=1.5, degrees=20):
    """With each camera's truth replaced by its own wrong start."""
    starts = {
        name: sample_starts(pose, 1, metres, degrees, (1, seed, index))[0]
        for index, (name, pose) in enumerate(recording.rig.require_poses().items())
    }
    return recording.with_rig(recording.rig.with_poses(starts))


def measure_error(first, second):
    return FAILED_ERROR if first is None else tuple(map(float, poses.distance(first, second)))


def summarize_result(result, truth):
    """The errors of each camera, and those between each two."""
    estimates = {
        n: p for n, p in result.rig.get_poses().items() if result.rig.cameras[n].calibrated
    }
    cameras = {}
    for name, camera in result.cameras.items():
        covered = []
        if name in estimates and camera.sigma_m:
            twist = poses.log(estimates[name] @ poses.inverse(truth[name]))
            errors = [*twist[:3].rad2deg().tolist(), *twist[3:].tolist()]
            covered = [
                abs(e) <= 2 * s
                for e, s in zip(errors, camera.sigma_deg + camera.sigma_m, strict=True)
            ]
        cameras[name] = {
            "verdict": camera.verdict,
            "reasons": camera.reasons,
            "error": measure_error(estimates.get(name), truth[name]),
            "unpaired": measure_error(result.unpaired.get(name), truth[name]),
            "covered": covered,
            "offset_s": camera.time_offset_s,
        }

    def measure_relative_errors(estimates):
        return {
            f"{a} {b}": measure_error(
                estimates[b] @ poses.inverse(estimates[a]), truth[b] @ poses.inverse(truth[a])
            )
            if a in estimates and b in estimates
            else FAILED_ERROR
            for index, a in enumerate(truth)
            for b in list(truth)[index + 1 :]
        }

    return {
        "cameras": cameras,
        "between": measure_relative_errors(estimates),
        "between_unpaired": measure_relative_errors(result.unpaired),
    }


def run_calibration(start, truth, **settings):
    return summarize_result(
        calibnet.calibrate(start, settings=calibnet.Settings(**settings)), truth
    )


def list_cameras(outcomes):
    return [camera for run in outcomes for camera in run["cameras"].values()]


def compute_median_error(errors):
    return tuple(map(statistics.median, zip(*errors, strict=True)))


def is_within(error, limit=(0.1, 0.5)):
    return error[0] <= limit[0] and error[1] <= limit[1]


def compute_fraction(flags):
    return statistics.mean(map(float, flags))


def count_false_good(cameras):
    return sum(camera["verdict"] == "good" and not is_within(camera["error"]) for camera in cameras)


def format_error(error):
    return format_error_cell(*error) if math.isfinite(error[0]) else "failed"


def print_table(title, header, rows):
    print(
        Table(title, header, [[str(cell) for cell in row] for row in rows]).to_markdown(),
        flush=True,
    )
