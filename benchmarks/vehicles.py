"""Several LiDARs, and several recordings.

    CALIBNET_DATA=... python -m benchmarks.vehicles [simulated] [pandaset] [split] [scaling]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import json
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

import calibnet
from benchmarks.bag_writing import make_camera_matrix
from benchmarks.outcomes import (
    FAILED_ERROR,
    SEEDS,
    STARTS,
    TIE_TOLERANCE,
    compute_median_error,
    count_false_good,
    format_error,
    is_within,
    measure_error,
    open_real_recording,
    print_table,
)
from benchmarks.processes import get_peak_mb
from benchmarks.resuming import run_cases, run_parts
from calibnet.geometry import poses
from calibnet.geometry.rig import Lidar
from calibnet.recordings.recording import LidarScans
from calibnet.simulation.vehicles import perturb_rig, simulate_vehicle

SIMULATED_BAR, PANDASET_BAR = (0.02, 0.1), (0.05, 0.15)
KEYFRAME_COUNT = 16
TURN_DEG = 0.5
SCALING_COUNTS = (2, 4, 8)
SCALING_TOLERANCE = 1.15
"""For the noise of the measurement."""


def summarize_sensors(result, truth):
    sensors = {
        f"camera {name}": (item, result.rig.get_poses()[name], truth.get_poses()[name])
        for name, item in result.cameras.items()
    }
    for name, item in result.lidars.items():
        estimate, true_pose = (rig.get_lidar_poses()[name] for rig in (result.rig, truth))
        sensors[f"LiDAR {name}"] = item, poses.inverse(estimate), poses.inverse(true_pose)
    return {
        label: {
            "verdict": item.verdict,
            "reasons": item.reasons,
            "sigma_m": item.sigma_m,
            "error": FAILED_ERROR if item.verdict == "failed" else measure_error(pose, true_pose),
        }
        for label, (item, pose, true_pose) in sensors.items()
    }


def print_sensors(title, runs, bar):
    rows = []
    for label in runs[0]:
        sensors = [run[label] for run in runs]
        errors = [sensor["error"] for sensor in sensors]
        rows.append(
            [
                label,
                format_error(compute_median_error(errors)),
                format_error(tuple(map(max, zip(*errors, strict=True)))),
                sum(is_within(error, bar) for error in errors),
                sum(sensor["verdict"] == "good" for sensor in sensors),
                count_false_good(sensors),
            ]
        )
    header = ["sensor", "median", "largest", "within the bar", "good", "good but wrong"]
    print_table(f"{title} (cm / °)", header, rows)


def calibrate_simulated(seed):
    vehicle = simulate_vehicle(seed)
    result = calibnet.calibrate(
        vehicle.recording, settings=calibnet.Settings(frames=KEYFRAME_COUNT)
    )
    return summarize_sensors(result, vehicle.truth)


def run_simulated():
    """Each sensor of each vehicle must be within the bar, or tie with it."""
    runs = run_cases(calibrate_simulated, SEEDS)
    print_sensors("Ten simulated vehicles", runs, SIMULATED_BAR)
    limit = np.add(SIMULATED_BAR, TIE_TOLERANCE)
    return all(is_within(sensor["error"], limit) for run in runs for sensor in run.values())


def open_pandaset():
    """Both sets state the pose of the camera `front`, which gives that between their LiDARs."""
    spinning, solid_state = map(open_real_recording, ["hard/pandaset", "hard/pandaset-solid-state"])
    first, second = (item.rig.get_poses()["front"] for item in (spinning, solid_state))
    rig = spinning.rig.select_cameras(["front"])
    rig = rig.with_lidars({"solid_state": Lidar(poses.inverse(first) @ second)})
    return replace(spinning, rig=rig, lidars={"solid_state": LidarScans(solid_state.frames)})


def perturb_recording(recording, seed):
    return recording.with_rig(perturb_rig(recording.rig, 0.3, 10, np.random.default_rng(seed)))


def calibrate_pandaset(seed):
    recording = open_pandaset()
    return summarize_sensors(calibnet.calibrate(perturb_recording(recording, seed)), recording.rig)


def run_pandaset():
    runs = run_cases(calibrate_pandaset, STARTS)
    print_sensors("PandaSet's two LiDARs and its front camera", runs, PANDASET_BAR)
    errors = [run["LiDAR solid_state"]["error"] for run in runs]
    return is_within(compute_median_error(errors), PANDASET_BAR)


def split_recording(recording, count):
    bounds = [len(recording.frames) * index // count for index in range(count + 1)]
    return [
        replace(recording, name=f"part {index}", frames=recording.frames[start : bounds[index + 1]])
        for index, start in enumerate(bounds[:-1])
    ]


def compare_split(seed):
    recording = perturb_recording(open_real_recording("eval/kitti-00"), seed)
    unsplit, joint = map(calibnet.calibrate, [recording, split_recording(recording, 3)])
    [name] = recording.rig.cameras
    gaps = [item.camera_gaps[name] for item in joint.recordings]
    return {
        "gap": measure_error(joint.rig.get_poses()[name], unsplit.rig.get_poses()[name]),
        "largest_own_gap": tuple(map(max, zip(*gaps, strict=True))),
        "consistent_count": sum(item.is_consistent for item in joint.recordings),
    }


def rotate_images(recording, degrees):
    """Return the recording as if its pinhole camera had been turned about the vertical."""
    [(name, camera)] = recording.rig.cameras.items()
    matrix, size = make_camera_matrix(camera.lens), (camera.lens.width, camera.lens.height)
    homography = (
        matrix @ Rotation.from_euler("y", degrees, True).as_matrix() @ np.linalg.inv(matrix)
    )

    def load_image(frame):
        pixels = frame.images[name]().permute(1, 2, 0).numpy()
        return torch.from_numpy(cv2.warpPerspective(pixels, homography, size)).permute(2, 0, 1)

    frames = [replace(f, images={name: partial(load_image, f)}) for f in recording.frames]
    return replace(recording, frames=frames)


def calibrate_with_turned_camera(degrees):
    recording = open_real_recording("eval/kitti-00")
    first, second, third = split_recording(perturb_recording(recording, 0), 3)
    result = calibnet.calibrate([first, rotate_images(second, degrees), third])
    [sensor] = summarize_sensors(result, recording.rig).values()
    return sensor | {"named": [item.name for item in result.recordings if not item.is_consistent]}


def run_split():
    runs = run_cases(compare_split, STARTS)
    rows = [
        [
            seed,
            format_error(run["gap"]),
            format_error(run["largest_own_gap"]),
            run["consistent_count"],
        ]
        for seed, run in enumerate(runs)
    ]
    header = ["start", "from the whole", "furthest recording alone", "consistent recordings"]
    print_table("kitti-00 as three recordings (cm / °)", header, rows)
    [rotated_result] = run_cases(calibrate_with_turned_camera, [TURN_DEG])
    print_table(
        f"With the camera of part 1 turned by {TURN_DEG}° (cm / °)",
        ["named", "error", "verdict"],
        [
            [
                ", ".join(rotated_result["named"]),
                format_error(rotated_result["error"]),
                rotated_result["verdict"],
            ]
        ],
    )
    is_named = rotated_result["named"] == ["part 1"]
    return is_named and all(is_within(run["gap"], TIE_TOLERANCE) for run in runs)


def make_scaling_input(kind, count):
    """Recordings have three frames each. Further LiDARs repeat six of the reference's scans."""
    recording = perturb_recording(open_real_recording("eval/kitti-00"), 0)
    if kind == "recordings":
        return split_recording(replace(recording, frames=recording.frames[: 3 * count]), count)
    recording = replace(recording, frames=recording.frames[:6])
    guess = Lidar(poses.exp(recording.rig.get_poses()["image_2"].new_full((6,), 0.05)))
    names = [f"copy_{index}" for index in range(count)]
    return replace(
        recording,
        rig=recording.rig.with_lidars(dict.fromkeys(names, guess)),
        lidars=dict.fromkeys(names, LidarScans(recording.frames)),
    )


def print_cost(kind, count):
    recordings, start_s = make_scaling_input(kind, count), time.process_time()
    calibnet.calibrate(recordings)
    print(json.dumps([time.process_time() - start_s, get_peak_mb()]))


def measure_cost(kind, count):
    """CPU seconds and peak MB, in a process of its own."""
    code = f"from benchmarks.vehicles import print_cost; print_cost({kind!r}, {count})"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def run_scaling():
    """The largest count may cost as much as the line through the other two predicts."""
    rows, is_linear = [], True
    for kind in ("LiDARs", "recordings"):
        costs = np.array(run_cases(measure_cost, [(kind, count) for count in SCALING_COUNTS]))
        rows.append([kind, *(f"{seconds:.1f} s, {mb:.0f} MB" for seconds, mb in costs)])
        slopes = (costs[1] - costs[0]).clip(0) / (SCALING_COUNTS[1] - SCALING_COUNTS[0])
        predicted = costs[1] + slopes * (SCALING_COUNTS[2] - SCALING_COUNTS[1])
        is_linear &= bool((costs[2] <= SCALING_TOLERANCE * predicted).all())
    print_table("CPU time and peak memory", ["count of", *map(str, SCALING_COUNTS)], rows)
    return is_linear


if __name__ == "__main__":
    run_parts(
        {
            "simulated": run_simulated,
            "pandaset": run_pandaset,
            "split": run_split,
            "scaling": run_scaling,
        }
    )
