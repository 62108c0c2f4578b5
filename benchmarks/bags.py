"""A real recording as each kind of bag: the same result as its folder, in bounded memory.

    CALIBNET_DATA=... python -m benchmarks.bags [same] [memory]

It resumes where it stopped. The status is 1 if a limit is exceeded. The video bags are included
if PyAV is installed, whose encoders write them.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import calibnet
from benchmarks.bag_writing import write_bag
from benchmarks.outcomes import (
    format_error,
    is_within,
    measure_error,
    open_real_recording,
    perturb_guesses,
    print_table,
)
from benchmarks.processes import measure_process
from benchmarks.resuming import run_cases, run_parts

BAGS = {
    "ROS 1": ("drive.bag", None),
    "ROS 2 sqlite3": ("sqlite", None),
    "MCAP": ("mcap", None),
}
"""The file name and the video encoder."""
if find_spec("av"):
    BAGS |= {"MCAP, H.264": ("mcap", "libx264"), "MCAP, H.265": ("mcap", "libx265")}
LOSSLESS_LIMIT, VIDEO_LIMIT = (0.001, 0.005), (0.01, 0.05)
"""In metres and degrees."""
REPEAT_COUNTS = (1, 10)
MAX_MEMORY_GROWTH = 1.2


def open_one_camera(name, camera):
    recording = perturb_guesses(open_real_recording(name), 0, 0.3, 10)
    return recording.with_rig(recording.rig.select_cameras([camera]))


def write_named_bag(recording, bag_name, directory, repeat_count=1):
    file_name, encoder = BAGS[bag_name]
    return write_bag(recording, Path(directory, file_name), None, repeat_count, encoder)


def calibrate_bag(bag_name):
    """Return the pose from this kind of bag, or from the rig folder for None.

    The folder's rig gives the time offset, which a bag cannot; the rest comes from the bag.
    """
    recording = open_one_camera("eval/kitti-0009", "image_02")
    with TemporaryDirectory() as directory:
        if bag_name:
            stated = recording.rig.cameras["image_02"]
            recording = calibnet.open_recording(write_named_bag(recording, bag_name, directory))
            camera = replace(
                recording.rig.cameras["image_02"],
                time_offset_s=stated.time_offset_s,
                time_offset_sigma_s=stated.time_offset_sigma_s,
            )
            recording = recording.with_rig(replace(recording.rig, cameras={"image_02": camera}))
        return calibnet.calibrate(recording).rig.require_calibrated_poses()["image_02"].tolist()


def compare_results():
    expected, *bag_poses = torch.tensor(
        run_cases(calibrate_bag, [None, *BAGS]), dtype=torch.float64
    )
    errors = {
        name: measure_error(pose, expected) for name, pose in zip(BAGS, bag_poses, strict=True)
    }
    rows = [[name, format_error(error)] for name, error in errors.items()]
    print_table("eval/kitti-0009, from the rig folder's result", ["bag", "cm / °"], rows)
    limits = {
        name: VIDEO_LIMIT if encoder else LOSSLESS_LIMIT for name, (_, encoder) in BAGS.items()
    }
    return all(is_within(errors[name], limits[name]) for name in BAGS)


def measure_calibration(bag_name, repeat_count):
    """Return the bag's MB, and the command's peak MB and seconds."""
    with TemporaryDirectory() as directory:
        recording = open_one_camera("eval/kitti-00", "image_2")
        bag = write_named_bag(recording, bag_name, directory, repeat_count)
        out = Path(directory, "out")
        seconds, peak_mb, status = measure_process("-m", "calibnet", "calibrate", bag, "--out", out)
        assert (out / "result.json").exists(), status
        return sum(file.stat().st_size for file in bag.iterdir()) / 1e6, peak_mb, seconds


def compare_memory():
    rows, is_bounded = [], True
    for name in sorted(BAGS.keys() & {"MCAP", "MCAP, H.264"}):
        short, long = run_cases(measure_calibration, [(name, count) for count in REPEAT_COUNTS])
        rows += [[name, *map(round, run)] for run in (short, long)]
        is_bounded &= long[1] <= MAX_MEMORY_GROWTH * short[1]
    print_table("calibnet calibrate", ["bag", "size (MB)", "peak memory (MB)", "seconds"], rows)
    return is_bounded


if __name__ == "__main__":
    run_parts({"same": compare_results, "memory": compare_memory})
