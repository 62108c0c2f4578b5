"""The motion from scans alone, its uncertainty, and the start of the sweep.

    CALIBNET_DATA=... python -m benchmarks.odometry [simulated] [real] [unrelated] [sweeps]

The status is 1 if a bar is missed.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from benchmarks.drives import ELEVATIONS_DEG, sample_setup
from benchmarks.outcomes import open_real_recording, print_table
from benchmarks.resuming import run_parts
from calibnet import Rig
from calibnet.geometry import poses
from calibnet.geometry.ground import Z_UP, estimate_ground_frame
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import estimate_ego_motion
from calibnet.motion.odometry import register_neighbours
from calibnet.motion.sweep_start import measure_sweep_start
from calibnet.recordings.recording import sample_evenly
from calibnet.simulation.drives import Route, WindingRoute, drive
from calibnet.simulation.lidar import Lidar

LAG_S = 0.05
"""Simulated motions are scored by their pose this long before and after the stamp."""
MIN_FOUND_RATIO, MIN_COVERAGE = 0.9, 0.8
HEADER = ["", "Found", "Median cm / °", "Largest cm / °", "Within 2σ"]


def estimate_motions(recording, indices, scan_direction=None):
    scans = {index: recording.frames[index].scan() for index in indices}
    ground = estimate_ground_frame([scan.points for scan in scans.values()])
    return estimate_ego_motion(recording, scans, ground, "scans", scan_direction=scan_direction)


def measure_error(motion, time_s, scan_from_lidar):
    """Return the (6,) error of the motion's pose, and its stated sigmas."""
    error = poses.log(poses.inverse(motion.compute_pose(time_s)) @ scan_from_lidar)
    return error, motion.compute_pose_sigmas(time_s)


def measure_simulated_errors(route, beams, interval_s, seed, keyframe_count, point_times=False):
    """Return the number of motions that were found, and their errors against the route."""
    lidar = Lidar(beams, ELEVATIONS_DEG[beams], 1024, point_times=point_times)
    frame_count = round(11 / interval_s)
    recording = drive(
        Rig({}), lidar, route, frame_count, seed, scan_interval_s=interval_s, traffic_gap_m=30
    )
    ego_motion = estimate_motions(
        recording, sample_evenly(range(1, frame_count - 1), keyframe_count)
    )
    motions, errors = ego_motion.motions if ego_motion else {}, []
    for index, motion in motions.items():
        for time_s in (-LAG_S, LAG_S):
            start, end = route.compute_world_from_vehicle(
                index * interval_s + torch.tensor([0, time_s]).double()
            )
            errors.append(measure_error(motion, time_s, poses.inverse(start) @ end))
    return len(motions), errors


def summarize_errors(errors):
    """Return the median and the largest (metres, degrees), and the fraction within two sigmas."""
    twists, sigmas = map(torch.stack, zip(*errors, strict=True))
    sizes = torch.column_stack([twists[:, 3:].norm(dim=1), twists[:, :3].norm(dim=1).rad2deg()])
    coverage = float((twists.abs() < 2 * sigmas).double().mean())
    return sizes.median(0).values.tolist(), sizes.amax(0).tolist(), coverage


def report_errors(title, results, max_error):
    """`results` has the number found, the number tried and the errors for each row's name."""
    rows, is_met = [], True
    for name, (found_count, count, errors) in results.items():
        median, largest, coverage = summarize_errors(errors)
        cells = [f"{100 * metres:.1f} / {degrees:.3f}" for metres, degrees in (median, largest)]
        rows.append([name, f"{found_count} of {count}", *cells, f"{coverage:.0%}"])
        is_met &= found_count >= MIN_FOUND_RATIO * count and coverage >= MIN_COVERAGE
        is_met &= all(np.less(largest, max_error))
    print_table(title, HEADER, rows)
    return is_met


def benchmark_simulated():
    results = {}
    routes = {"15 m/s, straight": Route((15, 15), 0.5), "5 to 15 m/s, turns": WindingRoute((5, 15))}
    for name, route in routes.items():
        for interval_s in (0.1, 0.5, 1.0):
            runs = [
                measure_simulated_errors(route, beams, interval_s, seed, 7, point_times=seed == 1)
                for seed, beams in enumerate((16, 32, 64))
            ]
            errors = [error for _, run_errors in runs for error in run_errors]
            results[f"{name}, {interval_s} s"] = sum(count for count, _ in runs), 21, errors
    return report_errors("Simulation: the pose 50 ms from the stamp", results, (0.1, 0.4))


def benchmark_real():
    """Leave scans out, and compare with the motion from all scans at the nearest omitted one."""
    results = {}
    cases = [
        ("train/kitti-0005", 1, (3, 5)),
        ("eval/kitti-0009", 1, (3,)),
        ("hard/pandaset", 0, (3,)),
    ]
    for name, direction, strides in cases:
        recording = open_real_recording(name)
        frames = [replace(frame, scan=cache(frame.scan)) for frame in recording.frames]
        recording = replace(recording, frames=frames)
        indices = sorted({i for stride in strides for i in range(0, len(frames), stride)})
        references = estimate_motions(recording, indices, direction).motions
        for stride in strides:
            thinned = replace(recording, frames=frames[::stride])
            motions = estimate_motions(thinned, range(len(thinned.frames)), direction).motions
            errors = [
                measure_error(motion, time_s, reference.compute_pose(time_s))
                for index, motion in motions.items()
                if (reference := references.get(index * stride))
                for time_s in reference.uncertainty.sample_times_s
            ]
            interval_s = frames[stride].lidar_stamp_s - frames[0].lidar_stamp_s
            results[f"{name}, {interval_s:.1f} s"] = len(motions), len(thinned.frames), errors
    return report_errors("Real drives: the pose at the nearest omitted scan", results, (0.2, 2))


def benchmark_unrelated():
    """Pairs of scans that no motion within the search range relates must be rejected."""
    rows = []
    for name, distance in (
        ("eval/kitti-00", 5),
        ("train/kitti-0013", 24),
        ("train/nuscenes-front", 12),
    ):
        scans = [frame.scan() for frame in open_real_recording(name).frames]
        pairs = sample_evenly(list(zip(scans, scans[distance:], strict=False)), 12)
        counts = []
        for interval_s in (0.1, 0.5, 1.0):
            items = [register_neighbours(scan, {interval_s: other}, Z_UP) for scan, other in pairs]
            counts.append(sum(bool(item and item.refine_motion(SweepModel())) for item in items))
        rows.append([name, len(pairs), *counts])
    print_table("Unrelated scans that were accepted", ["", "Pairs", "0.1 s", "0.5 s", "1 s"], rows)
    return not any(sum(row[2:]) for row in rows)


def measure_start_error_deg(sweep, lidar):
    forward, left, _ = sweep.vehicle_from_lidar
    x, y, _ = math.cos(sweep.start_rad) * forward + math.sin(sweep.start_rad) * left
    return abs(math.remainder(math.degrees(math.atan2(y, x)) - lidar.start_deg, 360))


def benchmark_sweeps():
    """Shuffled points leave only the seam as evidence. Real drives must keep the default."""

    def measure_sweep(recording):
        indices = sample_evenly(range(len(recording.frames) - 1), 24)
        scans = {index: recording.frames[index].scan() for index in indices}
        return measure_sweep_start(SweepModel(), recording, scans)

    errors_deg, seeds = [], range(100, 116)
    for seed in seeds:
        setup = sample_setup(seed)
        lidar = replace(
            setup.lidar, point_times=False, point_order="shuffled", clockwise=seed % 3 > 0
        )
        sweep = measure_sweep(
            drive(Rig({}), lidar, setup.route, 200, seed, traffic_gap_m=setup.traffic_gap_m)
        )
        if sweep.is_start_measured:
            is_direction_correct = (sweep.measured_direction == 1) == lidar.clockwise
            errors_deg.append(
                measure_start_error_deg(sweep, lidar) if is_direction_correct else math.inf
            )
    print(f"Seam found in {len(errors_deg)} of {len(seeds)}, at most {max(errors_deg):.2f}° off")
    names = "train/kitti-0001", "train/kitti-0005", "train/kitti-0013", "eval/kitti-0009"
    changed = [name for name in names if measure_sweep(open_real_recording(name)).is_start_measured]
    print(f"KITTI drives whose default start was replaced: {changed or 'none'}")
    return len(errors_deg) >= MIN_FOUND_RATIO * len(seeds) and max(errors_deg) < 2 and not changed


if __name__ == "__main__":
    run_parts(
        {
            "simulated": benchmark_simulated,
            "real": benchmark_real,
            "unrelated": benchmark_unrelated,
            "sweeps": benchmark_sweeps,
        }
    )
