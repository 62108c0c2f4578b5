"""Small simulated rigs, and an exact matcher for them."""

import zlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

import calibnet
from calibnet import Matches, Pinhole, Rig, Settings
from calibnet.geometry import poses, rig
from calibnet.simulation.drives import Route
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import mounted
from calibnet.simulation.roads import Road
from calibnet.simulation.vehicles import perturb_rig

LENS = Pinhole(160, 96, 110.0, 110.0, 80.0, 45.0)
FRONT, REAR = mounted(LENS, (0.4, 0, -0.2)), mounted(LENS, (-1.2, 0, -0.2), 180)
SPINNING = Lidar(32, columns=450)


def make_sector_scanner(field_of_view_deg):
    columns = round(1.5 * field_of_view_deg)
    return Lidar(32, columns=columns, pattern="solid_state", field_of_view_deg=field_of_view_deg)


def mount_lidar(position_m, rpy_deg, time_offset_s=None):
    angles = torch.tensor(rpy_deg, dtype=torch.float64).deg2rad()
    pose = poses.rigid(poses.rotation_zyx(angles), angles.new_tensor(position_m))
    return rig.Lidar(pose, time_offset_s)


@dataclass(frozen=True)
class BareRoute(Route):
    """Over flat ground, between two walls if `has_walls`."""

    has_walls: bool = False

    def build_street(self, shapes, duration_s):
        material = shapes.sample_material(lightness=(0.5, 0.7))
        shapes.add_prism((0, 0, -1), (900, 900, 1), material)
        for side in (-1, 1) * self.has_walls:
            shapes.add_prism((0, 5 * side, 0), (900, 1, 5), material)
        return Road(lambda distances_m: distances_m, 0, 1)


@dataclass
class ExactMatcher:
    """For rigs that stand for each frame. Its images are noise, which identifies the true pose."""

    truths: dict
    """By the image's checksum: the camera's true pose against each LiDAR."""
    wide: bool = False
    label_sigma: tuple = (0.0, 0.0)

    def add_recording(self, recording):
        """Return the recording with images that this matcher knows."""
        identity = torch.eye(4, dtype=torch.float64)
        lidar_poses = [identity, *recording.rig.get_lidar_poses().values()]
        frames = []
        for frame in recording.frames:
            images = {}
            for name, pose in recording.rig.get_poses().items():
                generator = torch.Generator().manual_seed(len(self.truths))
                size = 3, LENS.height, LENS.width
                image = torch.randint(256, size, generator=generator, dtype=torch.uint8)
                self.truths[zlib.crc32(image.numpy())] = [pose @ other for other in lidar_poses]
                images[name] = image.clone
            frames.append(replace(frame, images=images))
        return replace(recording, frames=frames)

    def match(self, view, camera_from_lidar):
        candidates = self.truths[zlib.crc32(view.image.contiguous().numpy())]
        truth = min(candidates, key=lambda pose: poses.measure_distance(pose, camera_from_lidar)[1])
        pixels, is_visible = view.lens.observe(poses.transform(truth, view.scan.points))
        pixels += 0.1 * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
        ones = torch.ones(len(pixels))
        return Matches(view.scan.points, pixels, ones, ones.long())[is_visible][::8]


def blank_images(recording):
    """Cameras then fail at once, which leaves the LiDARs to their registration."""
    load_image = partial(torch.zeros, 3, LENS.height, LENS.width, dtype=torch.uint8)
    frames = [replace(f, images=dict.fromkeys(f.images, load_image)) for f in recording.frames]
    return replace(recording, frames=frames)


def make_guess(truth: Rig, seed=0):
    return perturb_rig(truth, 0.3, 10, np.random.default_rng(seed))


def calibrate(recordings, guess, matcher=None, **settings):
    settings = Settings(**{"pairs": False, "frames": 8, "device": "cpu"} | settings)
    return calibnet.calibrate(
        recordings, guess, None, settings, matchers=[matcher or ExactMatcher({})]
    )


def assert_lidar_near(result, truth, name, metres=0.02, degrees=0.1):
    estimate, expected = (poses.inverse(r.get_lidar_poses()[name]) for r in (result.rig, truth))
    error_m, error_deg = poses.measure_distance(estimate, expected)
    assert error_m < metres
    assert error_deg < degrees
