"""Simulated recordings, and rigs to make them with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings.recording import Frame, Recording, Scan
from calibnet.simulation import layouts
from calibnet.simulation.effects import Effects
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.scene import Scene
from calibnet.simulation.shapes import Shapes

Layout = Literal["street", "room", "ground", "terrain"]
_BUILDERS = {
    "street": layouts.build_street,
    "room": layouts.build_room,
    "ground": layouts.build_ground,
    "terrain": layouts.build_terrain,
}
_ROOM_CLUTTER_SPREAD_M, _OUTDOOR_CLUTTER_SPREAD_M = 4.0, 12.0


@dataclass(frozen=True)
class Accumulation:
    """Makes each frame's scan a local map: scans from a short straight path, with pose errors."""

    scan_count: int = 7
    spacing_m: float = 0.8
    """Distance between two scans, along the vehicle's heading."""
    sway_deg: float = 0.3
    """Sigma of the vehicle's true rotation at each scan, about each axis."""
    error_m: float = 0.01
    error_deg: float = 0.03
    """Sigmas, for each axis, of the error in each scan's registered pose."""


def simulate(
    rig: Rig,
    lidar: Lidar | None = None,
    layout: Layout = "street",
    frames: int = 12,
    seed: int = 0,
    thermal: bool = False,
    effects: Effects | None = None,
    accumulation: Accumulation | None = None,
) -> Recording:
    """Record a random scene from several stations. `rig` is the ground truth.

    The rig is stationary for each frame. Frames are rendered when first read, and then cached.
    `thermal` gives images like those of a thermal camera.
    """
    rng = np.random.default_rng(seed)
    shapes = Shapes(rng)
    stations = torch.from_numpy(_BUILDERS[layout](shapes, frames))
    if effects:
        spread_m = _ROOM_CLUTTER_SPREAD_M if layout == "room" else _OUTDOOR_CLUTTER_SPREAD_M
        layouts.add_clutter(shapes, stations.numpy(), effects.clutter_count, spread_m)
    scene = Scene(shapes, layout != "room", thermal, effects)
    roll_and_pitch = torch.from_numpy(rng.normal(0, 0.015, (frames, 2)))
    angles = torch.column_stack([roll_and_pitch, stations[:, 3]])
    lidar = lidar or Lidar()
    world_from_vehicle = poses.rigid(poses.rotation_zyx(angles), stations[:, :3])
    world_from_lidar = world_from_vehicle @ lidar.compute_vehicle_from_lidar()
    extrinsics = rig.require_poses()

    @cache
    def render_scan(index: int) -> Scan:
        noise_rng = np.random.default_rng([seed, index, 0])
        if accumulation:
            return _render_map(scene, lidar, world_from_vehicle[index], accumulation, noise_rng)
        return scene.render_scan(lidar, world_from_lidar[index], noise_rng)

    @cache
    def render_image(index: int, name: str) -> Tensor:
        noise_rng = np.random.default_rng([seed, index, 1, *name.encode()])
        world_from_camera = world_from_lidar[index] @ poses.inverse(extrinsics[name])
        return scene.render_image(rig.cameras[name].lens, world_from_camera, noise_rng)

    def make_frame(index: int) -> Frame:
        images = {name: partial(render_image, index, name) for name in rig.cameras}
        return Frame(f"{index:06d}", partial(render_scan, index), images)

    return Recording(f"simulated {layout} {seed}", rig, [make_frame(i) for i in range(frames)])


def _render_map(
    scene: Scene,
    lidar: Lidar,
    world_from_vehicle: Tensor,
    accumulation: Accumulation,
    rng: np.random.Generator,
) -> Scan:
    """Return scans from before and after `world_from_vehicle`, in the LiDAR frame at that pose."""
    vehicle_from_lidar = lidar.compute_vehicle_from_lidar()
    world_from_lidar = world_from_vehicle @ vehicle_from_lidar
    error_sigmas = [math.radians(accumulation.error_deg)] * 3 + [accumulation.error_m] * 3
    scans = []
    for index in range(accumulation.scan_count):
        distance_m = (index - accumulation.scan_count // 2) * accumulation.spacing_m
        sway = torch.from_numpy(rng.normal(0, math.radians(accumulation.sway_deg), 3))
        motion = poses.rigid(poses.rotation_zyx(sway), sway.new_tensor([distance_m, 0, 0]))
        world_from_scan = world_from_vehicle @ motion @ vehicle_from_lidar
        scan = scene.render_scan(lidar, world_from_scan, rng)
        error = poses.exp(torch.from_numpy(rng.normal(0, error_sigmas)))
        lidar_from_scan = poses.inverse(world_from_lidar) @ world_from_scan @ error
        scans.append(replace(scan, points=poses.transform(lidar_from_scan, scan.points)))
    return Scan.join(scans)


def mounted(
    lens: Lens,
    position_m: tuple[float, float, float],
    yaw_deg: float = 0,
    pitch_deg: float = 0,
    roll_deg: float = 0,
) -> Camera:
    """Return a camera posed in the LiDAR frame; yaw turns it left and pitch turns it down."""
    angles = torch.tensor([roll_deg, pitch_deg, yaw_deg], dtype=torch.float64).deg2rad()
    lidar_from_body = poses.rigid(poses.rotation_zyx(angles), angles.new_tensor(position_m))
    return Camera(lens, poses.inverse(lidar_from_body @ poses.BODY_FROM_OPTICAL))


def simulate_random_recording(seed: int, frames: int, cameras: int = 3) -> Recording:
    """Record a random scene with a random rig: 16 to 128 beams, and cameras at any yaw."""
    rng = np.random.default_rng([seed, 1])
    layout: Layout = "street" if rng.random() < 0.8 else "room"
    beams = int(rng.choice([16, 32, 32, 64, 64, 64, 64, 128]))
    elevation = (rng.uniform(-25, -14), rng.uniform(2, 20))
    lidar = Lidar(beams, elevation, int(rng.choice([1024, 1800, 2048])), rng.uniform(0.005, 0.025))
    max_offset_m = 1.0 if layout == "street" else 0.3
    yaw_ranges_deg = [None] + [180.0] * (cameras - 1)
    level_cameras = [sample_camera(limit, max_offset_m, rng) for limit in yaw_ranges_deg]
    if rng.random() < 0.35:
        lidar = replace(lidar, tilt_deg=(rng.normal(0, 6), rng.normal(4, 8)))
    return simulate(build_rig(level_cameras, lidar), lidar, layout, frames, seed)


def sample_camera(
    max_yaw_deg: float | None, max_offset_m: float, rng: np.random.Generator
) -> Camera:
    """Return a random pinhole camera on a level LiDAR; about forward if `max_yaw_deg` is None."""
    yaw_deg = rng.normal(0, 10) if max_yaw_deg is None else rng.uniform(-max_yaw_deg, max_yaw_deg)
    focal_px = rng.uniform(380, 760)
    lens = Pinhole(832, 384, focal_px, focal_px, rng.normal(416, 10), rng.normal(180, 15))
    forward, left, up = max_offset_m * rng.uniform((0, -0.5, -0.6), (0.9, 0.5, 0.25))
    cos, sin = math.cos(math.radians(yaw_deg)), math.sin(math.radians(yaw_deg))
    position_m = (forward * cos - left * sin, forward * sin + left * cos, up)
    return mounted(lens, position_m, yaw_deg, rng.normal(2, 4), rng.normal(0, 4))


def build_rig(level_cameras: Sequence[Camera], lidar: Lidar) -> Rig:
    """Return the rig of cameras that are posed in the vehicle frame, given the LiDAR's tilt."""
    level_rig = Rig({f"camera_{index}": camera for index, camera in enumerate(level_cameras)})
    extrinsics = level_rig.require_calibrated_poses()
    vehicle_from_lidar = lidar.compute_vehicle_from_lidar()
    return level_rig.with_poses(
        {name: pose @ vehicle_from_lidar for name, pose in extrinsics.items()}
    )
