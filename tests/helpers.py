"""Test doubles and reference implementations that several test modules use."""

import csv
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from calibnet import BundleAdjustment, DistortedPinhole, Fisheye, Matches, Mei, Pinhole, Settings
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.cmrnext import inputs
from calibnet.matching.cmrnext.matcher import CmrNextMatcher
from calibnet.matching.cmrnext.network import CmrNextSettings, Flow
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.warps import make_rectified_lens
from calibnet.matching.weights import load_matchers
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.view_builder import ViewBuilder

ROOT = Path(__file__).parents[1]
VECTORS = ROOT / "tests" / "matching" / "cmrnext_vectors"
_FRAME = (640, 400, 430.0, 436.0, 322.0, 195.0)
_RATIONAL = (0.4, -0.05, 0.001, -0.002, 0.003, 0.7, 0.02, -0.004)
LENSES = {
    "pinhole": Pinhole(*_FRAME),
    "plumb_bob": DistortedPinhole(*_FRAME, (-0.28, 0.07, 0.002, -0.001, -0.006)),
    "rational": DistortedPinhole(*_FRAME, _RATIONAL),
    "prism": DistortedPinhole(*_FRAME, (*_RATIONAL, 0.002, -0.001, 0.003, 0.0005)),
    "fisheye": Fisheye(900, 560, 290.0, 291.0, 452.0, 278.0, (-0.03, 0.004, -0.001, 0.0001)),
    "mei": Mei(900, 560, 620.0, 622.0, 452.0, 278.0, (1.3, 0.03, -0.05, 0.001, -0.002)),
}
"""The fisheye sees 190° across."""
_GAINS = {
    "encoder.convc1": 2,
    "encoder.convc2": 2,
    "encoder.conv": 2,
    "flow_head.conv2": 0.25,
    "mask.2": 16,
}


def make_synthetic_state(variant=""):
    """The seeded weights that the CMRNext vectors were made with."""
    state = {}
    with (VECTORS / f"state_dict{'_' * bool(variant)}{variant}.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            key = row["key"].replace(".downsample.1.", ".norm3.")
            if key.endswith("num_batches_tracked"):
                state[row["key"]] = torch.tensor(0)
                continue
            shape = [int(side) for side in row["shape"].split("x")]
            draws = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
            if len(shape) == 4:
                gain = _GAINS.get(key.partition(".")[2].removesuffix(".weight"), 1)
                values = gain * draws * np.sqrt(3 / np.prod(shape[1:]))
            else:
                values = 1 + 0.5 * draws if key.endswith(("weight", "running_var")) else 0.1 * draws
            state[row["key"]] = torch.tensor(values, dtype=torch.float32)
    return state


def write_checkpoint(path, variant="", state=None, **config):
    """A file in the layout of CMRNext's authors."""
    config = {"use_reflectance": False, "normalize_images": True, "max_depth": 160.0} | config
    optimiser = {
        "state": {0: {"step": torch.tensor(1.0)}},
        "param_groups": [{"betas": (0.9, 0.99)}],
    }
    state = state or make_synthetic_state(variant)
    torch.save({"config": config, "state_dict": state, "epoch": 149, "optimizer": optimiser}, path)
    return path


class _FixedFlow(torch.nn.Module):
    def __init__(self, flow):
        super().__init__()
        self.flow, self.settings = torch.nn.Parameter(flow), CmrNextSettings()
        self.fnet_img = lambda image: image

    def forward(self, image, lidar, image_features):
        assert image.shape[2:] == lidar.shape[2:] == self.flow.shape[1:]
        return [Flow(self.flow[None])]


@dataclass
class ExactFlow:
    """The real CMRNext matcher, with the network's output replaced by its training target."""

    truth: dict
    """One pose; or poses by the image's checksum, since a view does not name its camera."""
    half_resolution: bool = False
    wide: bool = True
    label_sigma: tuple = (0.0, 0.0)

    @classmethod
    def make_matchers(cls, recording, half_resolution=False):
        truth = {
            _compute_checksum(
                recording.load_image(index, name)
            ): recording.rig.require_calibrated_poses()[name]
            for name, indices in recording.sample_frames(len(recording.frames)).items()
            for index in indices
        }
        return [cls(truth, half_resolution, wide) for wide in (True, False, False)]

    def match(self, view, camera_from_lidar):
        lens = view.lens if isinstance(view.lens, Pinhole) else make_rectified_lens(view.lens)
        truth = (
            self.truth[_compute_checksum(view.image)]
            if isinstance(self.truth, dict)
            else self.truth
        )
        depth = inputs.render_depth_image(view.scan.points, lens, camera_from_lidar)
        flow, _ = inputs.compute_target_flow(depth, lens, truth @ poses.inverse(camera_from_lidar))
        if self.half_resolution:
            flow = inputs.halve_resolution(flow) / 2
            flow = _fill_neighbouring_cells(flow)
        network = _FixedFlow(inputs.pad_maps(flow))
        matcher = CmrNextMatcher(network, self.half_resolution)
        return matcher.match_batch([view], [camera_from_lidar], FeatureCache(0))[0]


def _fill_neighbouring_cells(flow):
    """A network's flow is dense, and enlarging it reads the cells next to each LiDAR pixel."""
    has_flow = (flow != 0).any(0, keepdim=True).float()
    sums = torch.nn.functional.avg_pool2d(torch.cat([flow, has_flow]), 3, 1, 1)
    return torch.where(has_flow > 0, flow, sums[:2] / sums[2:].clamp_min(1e-9))


def _compute_checksum(image):
    return zlib.crc32(image[:, ::4, ::4].contiguous().numpy())


def perturb_rig(recording, translation_m, rotation_deg, seed=0):
    rng = np.random.default_rng(seed)
    guesses = {
        name: poses.displaced(
            pose,
            torch.tensor(rng.uniform(-rotation_deg, rotation_deg, 3)),
            torch.tensor(rng.uniform(-translation_m, translation_m, 3)),
        )
        for name, pose in recording.rig.require_calibrated_poses().items()
    }
    return recording.with_rig(recording.rig.with_poses(guesses))


@dataclass
class MinimalMatcher:
    """Returns the true pixels, and has only the three members of `calibnet.Matcher`."""

    truth: torch.Tensor
    wide: bool = False
    label_sigma: tuple = (0.0, 0.0)

    def match(self, view, camera_from_lidar):
        pixels, is_visible = view.lens.observe(poses.transform(self.truth, view.scan.points))
        ones = torch.ones(len(pixels))
        return Matches(view.scan.points, pixels, ones, ones.long())[is_visible][::10]


def load_cascade(**settings):
    return make_cascade(load_matchers(Settings(**{"device": "cpu"} | settings)))


def load_views(recording, indices_by_camera):
    return ViewBuilder(FrameLoader(recording)).load_views(indices_by_camera)


def replace_frames(recording, get_changes):
    """Return the recording with the fields `get_changes(index)` replaced in each frame."""
    frames = [replace(frame, **get_changes(index)) for index, frame in enumerate(recording.frames)]
    return replace(recording, frames=frames)


def select_camera(recording, camera):
    return recording.with_rig(recording.rig.select_cameras([camera]))


def solve_problem(cameras, settings, dtype=torch.float64, device="cpu", **options):
    """`BundleAdjustment` on a problem from `benchmarks.problems`."""
    matches = [camera.build_matches(dtype).to(device) for camera in cameras]
    starts = torch.tensor(np.stack([camera.start for camera in cameras]))
    return BundleAdjustment(settings)([c.lens for c in cameras], matches, starts, **options)


def assert_near(estimates, truth, metres, degrees):
    for name, pose in estimates.items():
        error_m, error_deg = poses.distance(pose, truth[name])
        assert error_m < metres, name
        assert error_deg < degrees, name
