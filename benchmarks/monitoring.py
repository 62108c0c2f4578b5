"""The monitor's detection delay for an extrinsic change, and its false alarms.

    CALIBNET_DATA=... python -m benchmarks.monitoring [knocks] [real] [quiet]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import calibnet
from benchmarks.motion import RIG
from benchmarks.outcomes import format_error, measure_error, open_real_recording, print_table
from benchmarks.pairs import rotate_camera_images
from benchmarks.resuming import run_cases, run_parts
from calibnet.geometry import poses
from calibnet.simulation.drives import drive

CHANGE_FRAME, MAX_DELAY_FRAMES = 24, 30


def measure_alarms(recording, name, truth):
    """Frames from the change to its report, the error once settled, and the other alarms."""
    result = calibnet.monitor(recording)
    camera_events = [
        e
        for e in result.alarms
        if e.camera == name and e.frame >= CHANGE_FRAME and e.kind != "blind"
    ]
    delay = camera_events[0].frame - CHANGE_FRAME if camera_events else None
    return (
        delay,
        measure_error(result.rig.get_poses()[name], truth),
        len(result.alarms) - len(camera_events[:2]),
    )


def run_simulated_change(seed, metres, degrees):
    """The first three seeds move it along, or turn it about, x, y and z; the rest at random."""
    name, random = list(RIG.cameras)[seed % 2], Rotation.random(rng=seed).apply([1, 0, 0])
    direction = torch.tensor(np.eye(3)[seed] if seed < 3 else random)
    pose = poses.displaced(
        RIG.require_calibrated_poses()[name], degrees * direction, metres * direction
    )
    after = RIG.with_poses({name: pose})
    recording = drive(
        RIG,
        frames=CHANGE_FRAME + 46,
        seed=seed,
        mounting=lambda i: after if i >= CHANGE_FRAME else RIG,
    )
    return measure_alarms(recording, name, pose)


def report_changes(title, names, runs):
    rows = [
        [name, "missed" if delay is None else delay, format_error(error), others]
        for name, (delay, error, others) in zip(names, runs, strict=True)
    ]
    print_table(
        title,
        ["change", "frames to the report", "error once settled (cm / °)", "other alarms"],
        rows,
    )
    return all(
        delay is not None and delay <= MAX_DELAY_FRAMES and not others for delay, _, others in runs
    )


def benchmark_simulated_changes():
    cases = [(seed, *size) for size in ((0.1, 0), (0, 0.5)) for seed in range(4)] + [(4, 0.2, 4)]
    names = [
        f"{format_error(size)}, {['x', 'y', 'z', 'at random'][min(seed, 3)]}"
        for seed, *size in cases
    ]
    return report_changes("Simulated changes", names, run_cases(run_simulated_change, cases))


def run_real_change(axis):
    recording = open_real_recording("train/kitti-0005")
    name, rotation = (
        list(recording.rig.cameras)[axis % 2],
        Rotation.from_euler("xyz"[axis], 0.5, degrees=True),
    )
    after = rotate_camera_images(recording, name, rotation.as_matrix(), CHANGE_FRAME)
    return measure_alarms(
        replace(after, rig=recording.rig), name, after.rig.require_calibrated_poses()[name]
    )


def benchmark_real_changes():
    names = [f"0.5° about {axis}" for axis in "xyz"]
    return report_changes(
        "Changes on train/kitti-0005", names, run_cases(run_real_change, range(3))
    )


def get_resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def run_without_change(frames):
    recording, monitor = drive(RIG, frames=frames, seed=11), calibnet.Monitor(RIG)
    count, seconds, memory = 0, 0.0, []
    for frame in recording.frames:
        sensor_data = frame.scan(), {name: read() for name, read in frame.images.items()}
        start_s = time.process_time()
        events = monitor.update(*sensor_data, frame.lidar_stamp_s, frame.camera_stamps_s)
        seconds += time.process_time() - start_s
        count += sum(event.kind != "steady" for event in events)
        memory.append(get_resident_mb())
    return count, frames / seconds, max(memory[: frames // 4]), max(memory)


def benchmark_false_alarms():
    [(count, rate, early, peak)] = run_cases(run_without_change, [2000])
    header = ["alarms", "frames a CPU second", "peak MB by frame 500", "by frame 2000"]
    print_table(
        "2,000 undisturbed frames", header, [[count, f"{rate:.1f}", f"{early:.0f}", f"{peak:.0f}"]]
    )
    return not count and peak < 1.1 * early


if __name__ == "__main__":
    run_parts(
        {
            "knocks": benchmark_simulated_changes,
            "real": benchmark_real_changes,
            "quiet": benchmark_false_alarms,
        }
    )
