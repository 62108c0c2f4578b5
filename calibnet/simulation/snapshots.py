"""Isolated frames from a moving rig in traffic, whose errors do not average out."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.rig import Rig
from calibnet.recordings.recording import Frame, Recording, Scan
from calibnet.simulation.effects import Effects
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.roads import sample_traffic
from calibnet.simulation.routes import Route
from calibnet.simulation.scene import Scene
from calibnet.simulation.shapes import Shapes


@dataclass(frozen=True)
class Dynamics:
    """What moves while a frame is recorded."""

    speed_m_s: tuple[float, float] = (5.0, 15.0)
    """The rig's speed oscillates between these limits."""
    readout_s: float = 0.03
    """Of the rolling shutters: from the exposure of the first row to that of the last."""
    traffic_gap_m: float = 12.0
    """The mean distance between the moving cars of a lane, and between pedestrians."""
    frame_interval_s: float = 1.5


def record_snapshots(
    rig: Rig,
    lidar: Lidar | None = None,
    dynamics: Dynamics | None = None,
    frames: int = 8,
    seed: int = 0,
    effects: Effects | None = None,
) -> Recording:
    """Record frames without stamps, as in a detection data set. `rig` is the ground truth.

    Each scan is compensated exactly for the rig's motion, to the exposure of the images' middle
    row. The other rows, and the traffic during the sweep, remain displaced. Without neighbouring
    scans no estimator can measure those motions. Frames are rendered when first read.
    """
    lidar, dynamics = lidar or Lidar(), dynamics or Dynamics()
    shapes, route = Shapes(np.random.default_rng(seed)), Route(dynamics.speed_m_s)
    road = route.build_street(shapes, frames * dynamics.frame_interval_s)
    traffic = sample_traffic(road, dynamics.traffic_gap_m, np.random.default_rng([seed, 3]))
    scene = Scene(shapes, True, effects=effects, moving_objects=traffic)

    def compute_world_from_lidar(index: int, delays_s: Tensor) -> Tensor:
        times_s = index * dynamics.frame_interval_s + delays_s
        return route.compute_world_from_vehicle(times_s) @ lidar.compute_vehicle_from_lidar()

    @cache
    def render_scan(index: int) -> Scan:
        scan = scene.render_scan(
            lidar,
            lambda delays_s: compute_world_from_lidar(index, torch.zeros_like(delays_s)),
            np.random.default_rng([seed, index, 0]),
            stamp_s=index * dynamics.frame_interval_s,
        )
        return Scan(scan.points, scan.intensity)

    @cache
    def render_image(index: int, name: str) -> Tensor:
        lidar_from_camera = poses.inverse(rig.require_poses()[name])
        return scene.render_image(
            rig.cameras[name].lens,
            lambda delays_s: compute_world_from_lidar(index, delays_s) @ lidar_from_camera,
            np.random.default_rng([seed, index, 1, *name.encode()]),
            stamp_s=index * dynamics.frame_interval_s,
            readout_s=dynamics.readout_s,
        )

    def make_frame(index: int) -> Frame:
        images = {name: partial(render_image, index, name) for name in rig.cameras}
        return Frame(f"{index:06d}", partial(render_scan, index), images)

    return Recording(f"simulated snapshots {seed}", rig, list(map(make_frame, range(frames))))
