"""Simulated domains that are new to the bundled weights. Each seed has its own street and rig."""

import numpy as np

from calibnet import Pinhole, Rig
from calibnet.simulation.effects import Effects
from calibnet.simulation.recordings import mounted, simulate
from calibnet.simulation.scene import Lidar
from calibnet.simulation.snapshots import Dynamics, record_snapshots

LIDAR = Lidar(beams=32, elevation_deg=(-18, 12), columns=1200, divergence_rad=(0.006, 0.006))
DYNAMICS = Dynamics(speed_m_s=(5, 15), readout_s=0.03, traffic_gap_m=12)
EFFECTS = Effects(glass_fraction=0.15)
THERMAL_LIDAR = Lidar(beams=16, elevation_deg=(-15, 15), intensity=False)


def record_traffic(seed, frame_count):
    """A domain whose errors do not average out: dense traffic, rolling shutters, wide beams, glass.

    One camera faces within 30° of forward, and the other in any direction.
    """
    rng, cameras = np.random.default_rng([seed, 7]), {}
    for name, max_yaw_deg in (("front", 30), ("other", 180)):
        focal_px = rng.uniform(340, 400)
        lens = Pinhole(512, 208, focal_px, focal_px, rng.normal(256, 6), rng.normal(104, 6))
        position_m = tuple(rng.uniform((-0.4, -0.4, -0.4), (0.4, 0.4, 0.2)))
        angles_deg = rng.uniform(-max_yaw_deg, max_yaw_deg), rng.normal(2, 3), rng.normal(0, 3)
        cameras[name] = mounted(lens, position_m, *angles_deg)
    return record_snapshots(Rig(cameras), LIDAR, DYNAMICS, frame_count, seed, EFFECTS)


def record_thermal_street(seed, frame_count, camera_count):
    """Grey thermal-like images in scenes with other textures, and 16 beams without intensity."""
    rng = np.random.default_rng([seed, 7])
    rig = {}
    for index in range(camera_count):
        focal = rng.uniform(420, 520)
        lens = Pinhole(640, 288, focal, focal, rng.normal(320, 8), rng.normal(144, 8))
        position = tuple(rng.uniform((-0.4, -0.4, -0.4), (0.4, 0.4, 0.2)))
        angles = rng.uniform(-180, 180), rng.normal(0, 3), rng.normal(0, 3)
        rig[f"camera_{index}"] = mounted(lens, position, *angles)
    return simulate(Rig(rig), THERMAL_LIDAR, "street", frame_count, seed, thermal=True)
