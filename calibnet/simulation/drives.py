"""A simulated drive along a street, with a spinning scan and cameras with time offsets."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.rig import Rig
from calibnet.recordings.recording import Frame, LidarScans, Recording, Scan
from calibnet.simulation.lidar import SCAN_PERIOD_S, Lidar
from calibnet.simulation.roads import sample_traffic
from calibnet.simulation.routes import Route, WindingRoute
from calibnet.simulation.scene import Scene
from calibnet.simulation.shapes import Shapes

__all__ = ["Route", "WindingRoute", "drive"]

_CACHE_SIZE = 128


def drive(
    rig: Rig,
    lidar: Lidar | None = None,
    route: Route | WindingRoute | None = None,
    frames: int = 140,
    seed: int = 0,
    offsets_s: Mapping[str, float] | None = None,
    standing: bool = False,
    mounting: Callable[[int], Rig] | None = None,
    *,
    readouts_s: Mapping[str, float] | None = None,
    scan_interval_s: float = SCAN_PERIOD_S,
    traffic_gap_m: float | None = None,
    scanners: Mapping[str, Lidar] | None = None,
    scan_phases_s: Mapping[str, float] | None = None,
) -> Recording:
    """Record a drive, with the same stamps for all sensors. Frames are rendered when read.

    Args:
        rig: The ground truth of the lenses and poses.
        lidar: The scanner, with its sweep and stamp convention.
        route: The vehicle's path, and the shape of the street.
        frames: The number of frames.
        seed: Of the street, the traffic and the noise.
        offsets_s: By camera, the time from its stamp to the exposure of its middle row.
        standing: Whether the rig stops for each frame at the same pose, and has no stamps.
        mounting: Gives the true rig of a frame index, if it changes.
        readouts_s: By camera, the time from the exposure of its first row to that of its last.
        scan_interval_s: The time between frames. A sweep takes 0.1 s regardless.
        traffic_gap_m: The mean distance between the moving cars of a lane, and between
            pedestrians. None for a static scene.
        scanners: The scanner of each of `rig.lidars`, which gives its true pose and time offset.
            The default is the reference's model.
        scan_phases_s: By further LiDAR, the time from the reference's stamps to its own.
    """
    shapes, scanner, path = Shapes(np.random.default_rng(seed)), lidar or Lidar(), route or Route()
    road = path.build_street(shapes, frames * scan_interval_s)
    traffic_rng = np.random.default_rng([seed, 3])
    traffic = sample_traffic(road, traffic_gap_m, traffic_rng) if traffic_gap_m else []
    scene = Scene(shapes, True, moving_objects=traffic)

    def world_from_lidar(index: int, after_s: Tensor | float) -> Tensor:
        times_s = index * scan_interval_s + torch.as_tensor(after_s, dtype=torch.float64)
        return path.compute_world_from_vehicle(times_s) @ scanner.compute_vehicle_from_lidar()

    @lru_cache(_CACHE_SIZE)
    def render_scan(index: int) -> Scan:
        lidar_pose = world_from_lidar(index, 0) if standing else partial(world_from_lidar, index)
        noise_rng = np.random.default_rng([seed, index, 0])
        return scene.render_scan(scanner, lidar_pose, noise_rng, index * scan_interval_s)

    @lru_cache(_CACHE_SIZE)
    def render_image(index: int, name: str) -> Tensor:
        offset_s = 0 if standing else (offsets_s or {}).get(name, 0)
        readout_s = 0 if standing else (readouts_s or {}).get(name, 0)
        pose = (mounting(index) if mounting else rig).require_poses()[name]
        return scene.render_image(
            rig.cameras[name].lens,
            lambda times_s: world_from_lidar(index, offset_s + times_s) @ poses.inverse(pose),
            np.random.default_rng([seed, index, 1, *name.encode()]),
            stamp_s=index * scan_interval_s + offset_s,
            readout_s=readout_s,
        )

    @lru_cache(_CACHE_SIZE)
    def render_further_scan(index: int, name: str) -> Scan:
        true_rig = mounting(index) if mounting else rig
        delay_s = (scan_phases_s or {}).get(name, 0) + (rig.lidars[name].time_offset_s or 0)

        def locate_scanner(after_s: Tensor | float) -> Tensor:
            return world_from_lidar(index, after_s) @ true_rig.get_lidar_poses()[name]

        return scene.render_scan(
            (scanners or {}).get(name, scanner),
            locate_scanner(0) if standing else lambda times_s: locate_scanner(delay_s + times_s),
            np.random.default_rng([seed, index, 2, *name.encode()]),
            index * scan_interval_s + (0 if standing else delay_s),
        )

    def make_further_frame(index: int, name: str) -> Frame:
        stamp_s = index * scan_interval_s + (scan_phases_s or {}).get(name, 0)
        load_scan = partial(render_further_scan, index, name)
        return Frame(f"{index:06d}", load_scan, {}, None if standing else stamp_s)

    def make_frame(index: int) -> Frame:
        images = {name: partial(render_image, index, name) for name in rig.cameras}
        stamp_s = None if standing else index * scan_interval_s
        stamps_s = {} if stamp_s is None else dict.fromkeys(rig.cameras, stamp_s)
        return Frame(f"{index:06d}", partial(render_scan, index), images, stamp_s, stamps_s)

    lidars = {
        name: LidarScans([make_further_frame(index, name) for index in range(frames)])
        for name in rig.lidars
    }
    reference_frames = [make_frame(index) for index in range(frames)]
    return Recording(f"simulated drive {seed}", rig, reference_frames, lidars=lidars)
