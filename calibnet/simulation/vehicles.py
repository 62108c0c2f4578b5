"""A simulated lorry with three LiDARs and four cameras."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from calibnet.geometry import poses, rig
from calibnet.geometry.lenses import Pinhole
from calibnet.recordings.recording import Recording
from calibnet.simulation.drives import drive
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import mounted
from calibnet.simulation.routes import WindingRoute

_CAMERA_MOUNTS = {
    "front": ((0.6, 0.0, -0.3), 0.0),
    "left": ((0.2, 0.6, -0.3), 60.0),
    "right": ((0.2, -0.6, -0.3), -60.0),
    "rear": ((-2.6, 0.0, -0.4), 180.0),
}
"""Position in metres, and yaw in degrees."""
_LIDAR_MOUNTS = {
    "corner": ((1.0, 0.7, -0.4), (0.0, 8.0, 45.0)),
    "rear": ((-2.5, 0.0, -0.1), (0.0, 0.0, 180.0)),
}
"""Position in metres, and roll, pitch and yaw in degrees."""
_POSITION_SPREAD_M, _ANGLE_SPREAD_DEG = 0.15, 4.0
_MAX_TIME_OFFSET_S, _MAX_SCAN_PHASE_S = 0.03, 0.04


@dataclass(frozen=True)
class SimulatedVehicle:
    recording: Recording
    """Its rig has the true lenses, wrong poses, and no time offsets."""
    truth: rig.Rig


def simulate_vehicle(
    seed: int,
    frame_count: int = 120,
    error_m: float = 0.3,
    error_deg: float = 10.0,
    reference_field_of_view_deg: float = 220.0,
) -> SimulatedVehicle:
    """Drive a random rig through turns and traffic. Each guess is off by up to the errors per axis.

    The load hides the rear from the reference. So the LiDAR `rear` overlaps it only through motion,
    and the camera `rear` has none of its points in view. The LiDAR `corner` spins.
    """
    rng = np.random.default_rng([seed, 19])
    truth = _sample_rig(rng)
    reference = Lidar(
        columns=round(4 * reference_field_of_view_deg),
        pattern="solid_state",
        field_of_view_deg=reference_field_of_view_deg,
    )
    scanners = {
        "corner": Lidar(40, (-16, 10), 900, stamp="first_point", start_deg=rng.uniform(-180, 180)),
        "rear": Lidar(columns=440, pattern="solid_state", field_of_view_deg=110),
    }
    route = WindingRoute(
        speed_m_s=(rng.uniform(3, 5), rng.uniform(10, 14)),
        turn_deg=rng.choice([-1, 1]) * rng.uniform(45, 90),
        first_turn_m=rng.uniform(25, 55),
    )
    recording = drive(
        truth,
        reference,
        route,
        frame_count,
        seed,
        offsets_s={name: camera.time_offset_s or 0.0 for name, camera in truth.cameras.items()},
        traffic_gap_m=rng.uniform(50, 90),
        scanners=scanners,
        scan_phases_s={name: _MAX_SCAN_PHASE_S * rng.uniform(-1, 1) for name in scanners},
    )
    return SimulatedVehicle(recording.with_rig(perturb_rig(truth, error_m, error_deg, rng)), truth)


def perturb_rig(
    truth: rig.Rig, error_m: float, error_deg: float, rng: np.random.Generator
) -> rig.Rig:
    """Return guesses without time offsets, each displaced uniformly along and about its axes."""

    def displace_sensor(sensor_from_reference: torch.Tensor) -> torch.Tensor:
        angles, offsets = torch.from_numpy(rng.uniform(-1, 1, (2, 3)))
        return poses.displaced(sensor_from_reference, error_deg * angles, error_m * offsets)

    cameras = {
        name: rig.Camera(truth.cameras[name].lens, displace_sensor(pose))
        for name, pose in truth.require_poses().items()
    }
    lidars = {
        name: rig.Lidar(poses.inverse(displace_sensor(poses.inverse(pose))))
        for name, pose in truth.get_lidar_poses().items()
    }
    return rig.Rig(cameras, lidars=lidars)


def _sample_rig(rng: np.random.Generator) -> rig.Rig:
    cameras, lidars = {}, {}
    camera_offset_s = _MAX_TIME_OFFSET_S * rng.uniform(-1, 1)
    for name, (position_m, yaw_deg) in _CAMERA_MOUNTS.items():
        focal_px = 320 / math.tan(math.radians(rng.uniform(70, 85)) / 2)
        lens = Pinhole(640, 320, focal_px, focal_px, rng.normal(320, 5), rng.normal(150, 5))
        x, y, z = position_m + _POSITION_SPREAD_M * rng.uniform(-1, 1, 3)
        yaw_change_deg, pitch_deg, roll_deg = _ANGLE_SPREAD_DEG * rng.uniform(-1, 1, 3)
        camera = mounted(lens, (x, y, z), yaw_deg + yaw_change_deg, pitch_deg, roll_deg)
        cameras[name] = replace(camera, time_offset_s=camera_offset_s)
    for name, (position_m, rpy_deg) in _LIDAR_MOUNTS.items():
        angles = torch.from_numpy(np.radians(rpy_deg + _ANGLE_SPREAD_DEG * rng.uniform(-1, 1, 3)))
        position = torch.from_numpy(position_m + _POSITION_SPREAD_M * rng.uniform(-1, 1, 3))
        offset_s = _MAX_TIME_OFFSET_S * rng.uniform(-1, 1)
        lidars[name] = rig.Lidar(poses.rigid(poses.rotation_zyx(angles), position), offset_s)
    return rig.Rig(cameras, lidars=lidars)
