"""What the cameras gain from each other. Each starts from its own wrong pose.

    CALIBNET_DATA=... python -m benchmarks.pairs [stereo] [withheld] [ring] [surround]

It resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks import accuracy
from benchmarks.outcomes import (
    SEEDS,
    STARTS,
    TIE_TOLERANCE,
    compute_fraction,
    compute_median_error,
    format_error,
    is_within,
    list_cameras,
    open_real_recording,
    perturb_guesses,
    print_table,
    run_calibration,
    summarize_result,
)
from benchmarks.resuming import run_cases, run_parts
from calibnet import Pinhole, Rig, Settings
from calibnet.calibration.pipeline import calibrate_recording
from calibnet.geometry import poses
from calibnet.matching.weights import load_matchers
from calibnet.progress import ignore_progress
from calibnet.simulation.recordings import mounted, simulate

STEREO = {"eval/kitti360": ("image_00", "image_01"), "eval/kitti-0009": ("image_02", "image_03")}


def rotate_camera_images(recording, name, rotation, first=0):
    """As if the camera had been rotated, from that frame on. The rig has the rotated camera."""
    lens = recording.rig.cameras[name].lens
    matrix = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])

    def read_warped_image(read):
        pixels, warp = read().permute(1, 2, 0).numpy(), matrix @ rotation @ np.linalg.inv(matrix)
        warped = cv2.warpPerspective(pixels, warp, (lens.width, lens.height), flags=cv2.INTER_CUBIC)
        return torch.from_numpy(warped).permute(2, 0, 1)

    frames = [
        replace(
            frame, images={**frame.images, name: partial(read_warped_image, frame.images[name])}
        )
        if index >= first
        else frame
        for index, frame in enumerate(recording.frames)
    ]
    pose = (
        poses.rigid(torch.tensor(rotation), torch.zeros(3).double())
        @ recording.rig.require_calibrated_poses()[name]
    )
    return replace(recording, frames=frames, rig=recording.rig.with_poses({name: pose}))


def run_with_rotated_camera(name, seed):
    recording, rng = open_real_recording(name), np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(
        Rotation.random(rng=rng).apply([rng.uniform(0, 3), 0, 0]), degrees=True
    )
    recording = rotate_camera_images(
        recording.with_rig(recording.rig.select_cameras(STEREO[name])),
        STEREO[name][1],
        rotation.as_matrix(),
    )
    return run_calibration(
        perturb_guesses(recording, seed), recording.rig.require_calibrated_poses()
    )


def benchmark_stereo():
    rows, is_met = [], True
    for name, cameras in STEREO.items():
        for title, run in (
            ("as recorded", accuracy.run_from_start),
            ("one camera rotated", run_with_rotated_camera),
        ):
            runs, key = run_cases(run, [(name, seed) for seed in STARTS]), " ".join(cameras)
            errors = [
                compute_median_error(result[kind][key] for result in runs)
                for kind in ("between_unpaired", "between")
            ]
            is_met &= is_within(errors[1], (0.015, 0.05))
            for camera in cameras:
                errors += [
                    compute_median_error(result["cameras"][camera][kind] for result in runs)
                    for kind in ("unpaired", "error")
                ]
                is_met &= is_within(np.subtract(errors[-1], errors[-2]), TIE_TOLERANCE)
            rows.append(
                [
                    name,
                    title,
                    *(
                        f"{format_error(a)} → {format_error(b)}"
                        for a, b in zip(errors[::2], errors[1::2], strict=True)
                    ),
                ]
            )
    print_table(
        "Without → with camera pairs (median cm / °)",
        ["set", "images", "between", "first", "second"],
        rows,
    )
    return is_met


@dataclass(frozen=True)
class BlindMatcher:
    """A matcher that finds nothing for one lens, and so does not search for it either."""

    matcher: object
    lens: Pinhole

    @property
    def capabilities(self):
        return replace(self.matcher.capabilities, supports_global_search=False)

    def match_batch(self, views, camera_from_lidar, cache):
        results = self.matcher.match_batch(views, camera_from_lidar, cache)
        return [matches[:0] for matches in results] if views[0].lens == self.lens else results


def calibrate_without_lidar_matches(recording, name):
    cascade = [
        BlindMatcher(matcher, recording.rig.cameras[name].lens)
        for matcher in load_matchers(Settings())
    ]
    return calibrate_recording(recording, cascade, Settings(), ignore_progress)


def run_without_lidar_matches(seed):
    yaw = np.random.default_rng(seed).uniform(-35, 35)
    first, second = (
        Pinhole(768, 352, 560.0, 560.0, 380.0, 170.0),
        Pinhole(704, 352, 500.0, 500.0, 350.0, 180.0),
    )
    rig = Rig(
        {
            "good": mounted(first, (0.4, 0.2, -0.2)),
            "withheld": mounted(second, (0.3, -0.3, -0.3), yaw, 2, 3),
        }
    )
    return summarize_result(
        calibrate_without_lidar_matches(
            perturb_guesses(simulate(rig, frames=10, seed=seed), seed), "withheld"
        ),
        rig.require_calibrated_poses(),
    )


def benchmark_withheld():
    cameras = list_cameras(run_cases(run_without_lidar_matches, SEEDS))
    good, other = (
        compute_median_error(camera["error"] for camera in cameras[start::2]) for start in (0, 1)
    )
    verdicts = f"{compute_fraction(camera['verdict'] == 'good' for camera in cameras[1::2]):.0%}"
    print_table(
        "A camera without LiDAR matches (median cm / °)",
        ["its neighbour", "itself", "good"],
        [[format_error(good), format_error(other), verdicts]],
    )
    return is_within(np.subtract(other, good), (0.01, 0.05))


def run_ring(order, shuffled_name):
    lens, angles = Pinhole(512, 256, 400.0, 400.0, 255.0, 120.0), np.arange(12) * np.pi / 6
    cameras = {
        f"camera_{i}": mounted(lens, (0.4 * np.cos(a), 0.4 * np.sin(a), -0.3), np.degrees(a))
        for i, a in enumerate(angles)
    }
    recording = perturb_guesses(simulate(Rig(cameras), frames=10, seed=1), 0)
    frames = recording.frames
    if shuffled_name:  # its images belong to other frames
        frames = [
            replace(f, images={**f.images, shuffled_name: frames[i - 3].images[shuffled_name]})
            for i, f in enumerate(frames)
        ]
    start = replace(
        recording, frames=frames, rig=recording.rig.select_cameras(list(cameras)[::order])
    )
    return run_calibration(start, Rig(cameras).require_calibrated_poses())


def benchmark_ring():
    runs = run_cases(run_ring, [(1, None), (-1, None), (1, "camera_4")])
    rows, neighbours = [], [f"camera_{i} camera_{i + 1}" for i in range(11)]
    for title, result in zip(
        ("in order", "in reverse order", "one with shuffled images"), runs, strict=True
    ):
        located = [c for c in result["cameras"].values() if c["verdict"] != "failed"]
        between = (
            format_error(compute_median_error(result[kind][key] for key in neighbours))
            for kind in ("between_unpaired", "between")
        )
        good = sum(camera["verdict"] == "good" for camera in located)
        rows.append(
            [
                title,
                good,
                format_error(compute_median_error(c["error"] for c in located)),
                format_error(np.max([c["error"] for c in located], 0)),
                " → ".join(between),
            ]
        )
    print_table(
        "A ring of twelve cameras (cm / °)",
        ["cameras", "good", "median", "worst", "between neighbours"],
        rows,
    )

    def measure_changes(other, names):
        errors = [
            [result["cameras"][name]["error"] for name in names] for result in (runs[0], other)
        ]
        return np.abs(np.subtract(*errors)).max(0)

    names = list(runs[0]["cameras"])
    print("Largest change by the order:", format_error(by_order := measure_changes(runs[1], names)))
    print(
        "By the failed camera:",
        format_error(by_failure := measure_changes(runs[2], {*names} - {"camera_4"})),
        "\n",
    )
    return (
        rows[0][1] == 12
        and is_within(by_order, (0.001, 0.005))
        and is_within(by_failure, (0.01, 0.05))
    )


def benchmark_surround():
    runs = run_cases(accuracy.run_from_start, [("eval/ddad-2", s) for s in STARTS])
    errors = [
        compute_median_error(e for result in runs for e in result[kind].values())
        for kind in ("between_unpaired", "between")
    ]
    print_table(
        "Between the cameras of eval/ddad-2 (median cm / °)",
        ["without pairs", "with"],
        [map(format_error, errors)],
    )
    return is_within(np.subtract(errors[1], errors[0]), TIE_TOLERANCE)


if __name__ == "__main__":
    run_parts(
        {
            "stereo": benchmark_stereo,
            "withheld": benchmark_withheld,
            "ring": benchmark_ring,
            "surround": benchmark_surround,
        }
    )
