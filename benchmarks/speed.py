"""Compare calibnet with a plain CMRNext, and measure its scaling. Run it on an idle machine.

    python -m benchmarks.speed [cmrnext-pass] [default] [growth]

It uses a GPU if available. The targets are for two CPU cores; a missed one gives exit status 1.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing import get_context

import numpy as np
import torch

import calibnet
from benchmarks.outcomes import format_error, perturb_guesses, print_table, summarize_result
from benchmarks.plain_cmrnext import PlainCmrNext
from benchmarks.processes import get_peak_mb
from benchmarks.resuming import cache_recording, run_parts
from calibnet import Pinhole, Rig, Settings
from calibnet.calibration.pipeline import calibrate_recording
from calibnet.matching.cmrnext import inputs
from calibnet.matching.cmrnext.network import CmrNext, CmrNextSettings
from calibnet.matching.protocol import use_reduced_precision
from calibnet.matching.registry import build_matchers, find_device, has_bfloat16
from calibnet.matching.weights import load_matchers
from calibnet.simulation.drives import drive
from calibnet.simulation.recordings import mounted, simulate
from tests.helpers import ExactFlow, make_synthetic_state

KITTI = Pinhole(1242, 375, 721.5, 721.5, 609.6, 172.9)
PAPER_PASSES, TIMED_PASSES = 600, 10


def open_drive():
    """A hundred frames of a simulated drive, with two cameras of KITTI's size."""
    rig = Rig({n: mounted(KITTI, (0.3, y, -0.1)) for n, y in (("left", 0.06), ("right", -0.48))})
    return calibnet.open_recording(cache_recording("road", lambda: drive(rig, frames=100, seed=21)))


def build_network():
    network = CmrNext(CmrNextSettings()).eval()
    network.load_state_dict(make_synthetic_state())
    return network


@cache
@torch.no_grad()
def measure_passes():
    """Return the median seconds and the maximum flow difference from the plain network, for the
    plain network, calibnet's, and calibnet's in bfloat16."""
    recording, device = open_drive(), find_device("auto")
    optimized = build_network().to(device)
    plain, rows = PlainCmrNext(optimized.state_dict()), []
    for index in range(TIMED_PASSES):
        points, pose = (
            recording.frames[index].scan().points,
            recording.rig.require_calibrated_poses()["left"],
        )
        depth = inputs.pad_maps(inputs.render_depth_image(points, KITTI, pose) / 160)
        image = inputs.pad_maps(inputs.normalise_image(recording.load_image(index, "left") / 255))
        image, lidar = (
            item[None].contiguous().to(device)
            for item in (image, inputs.encode_fourier_features(depth, 12))
        )
        timestamps = [time.perf_counter()]
        with device:
            flows = [plain(image, lidar).cpu()]
        timestamps.append(time.perf_counter())
        for reduced in (False, True)[: 1 + has_bfloat16(device)]:
            with use_reduced_precision(device, reduced):
                flows.append(optimized(image, lidar)[-1].flow[0].cpu())
            timestamps.append(time.perf_counter())
        rows.append([np.diff(timestamps), [float((flow - flows[0]).abs().max()) for flow in flows]])
    return np.median(rows, 0)[0], np.max(rows, 0)[1]


def benchmark_cmrnext_pass():
    seconds, differences_px = measure_passes()
    titles = "plain", "calibnet", "calibnet, reduced precision"
    rows = [
        [title, f"{pass_s:.3f}", f"{seconds[0] / pass_s:.2f}×", f"{difference_px:.4f}"]
        for title, pass_s, difference_px in zip(titles, seconds, differences_px, strict=False)
    ]
    print_table(
        "One CMRNext pass at 384 × 1280", ["", "seconds", "ratio", "largest gap (px)"], rows
    )
    return seconds[0] / seconds[1] >= 1.5


@dataclass
class CountingMatcher:
    """Counts the passes. With `exact`, the network runs but the exact flow replaces its output."""

    matcher: object
    exact: ExactFlow | None
    frames: list = field(default_factory=list)

    @property
    def capabilities(self):
        capabilities = self.matcher.capabilities
        if self.exact:
            return replace(capabilities, search_range="wide" if self.exact.wide else "local")
        return capabilities

    def match_batch(self, views, camera_from_lidar, cache):
        self.frames += [view.frame for view in views]
        results = self.matcher.match_batch(views, camera_from_lidar, cache)
        if self.exact:
            return list(map(self.exact.match, views, camera_from_lidar, strict=True))
        return results


def run_default_procedure(kind, frames):
    recording, settings = open_drive(), Settings(frames=frames)
    exact = ExactFlow.make_matchers(recording) if kind == "CMRNext" else [None] * 3
    start_s = time.perf_counter()
    matchers = (
        build_matchers([build_network()] * 3, settings) if exact[0] else load_matchers(settings)
    )
    cascade = list(map(CountingMatcher, matchers, exact, strict=True))
    result = calibrate_recording(perturb_guesses(recording, 0), cascade, settings)
    seconds, matched_frames = (
        time.perf_counter() - start_s,
        [i for item in cascade for i in item.frames],
    )
    cameras = summarize_result(result, recording.rig.require_calibrated_poses())["cameras"].values()
    return (
        seconds,
        get_peak_mb(),
        len(matched_frames),
        len({*matched_frames}),
        np.max([c["error"] for c in cameras], 0),
    )


def benchmark_default_procedure():
    baseline_s, rows, is_met = PAPER_PASSES * measure_passes()[0][0], [], True
    default_frames = Settings().frames
    for kind, frames, min_speedup in (
        ("CMRNext", default_frames, 5),
        ("bundled", default_frames, 50),
        ("bundled", 100, 50),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak, count, frame_count, error = pool.submit(
                run_default_procedure, kind, frames
            ).result()
        ratio = baseline_s / seconds
        rows.append(
            [
                kind,
                frame_count,
                count,
                f"{seconds:.0f}",
                f"{ratio:.1f}×",
                round(peak),
                format_error(error),
            ]
        )
        is_met &= frames != default_frames or (
            ratio >= min_speedup and peak < 2000
        )  # the targets apply to the default frame count
    header = ["weights", "frames", "passes", "seconds", "ratio", "peak MB", "worst (cm / °)"]
    print_table(
        f"100 frames and two cameras, beside {baseline_s:.0f} s for 600 plain passes", header, rows
    )
    return is_met


def measure_calibration_s(recording, **settings):
    start_s = time.perf_counter()
    calibnet.calibrate(perturb_guesses(recording, 0, 0.3, 10), settings=Settings(**settings))
    return time.perf_counter() - start_s


def benchmark_scaling():
    lens, angles = Pinhole(512, 256, 400.0, 400.0, 255.0, 120.0), range(0, 360, 36)
    rig = Rig({f"camera_{a}": mounted(lens, (0, 0, -0.3), a) for a in angles})
    ring = calibnet.open_recording(
        cache_recording("ring", lambda: simulate(rig, frames=10, seed=22))
    )
    left = open_drive().with_rig(open_drive().rig.select_cameras(["left"]))
    measure_calibration_s(replace(left, frames=left.frames[:2]))  # warm-up
    titles, runs = ("10 to 100 frames", "1 to 10 overlapping cameras"), []
    for _ in range(3):  # interleaved, since a shared machine's speed drifts
        single_camera_times = [
            measure_calibration_s(ring.with_rig(rig.select_cameras([name]))) for name in rig.cameras
        ]
        cameras = [np.mean(single_camera_times), measure_calibration_s(ring)]
        runs.append([[measure_calibration_s(left, frames=count) for count in (10, 100)], cameras])
    times = dict(zip(titles, np.median(runs, 0), strict=True))
    rows = [[title, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}×"] for title, (a, b) in times.items()]
    print_table("Seconds of calibnet.calibrate", ["", "small", "large", "ratio"], rows)
    return all(large <= 11 * small for small, large in times.values())


if __name__ == "__main__":
    run_parts(
        {
            "cmrnext-pass": benchmark_cmrnext_pass,
            "default": benchmark_default_procedure,
            "growth": benchmark_scaling,
        }
    )
