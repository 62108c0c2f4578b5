"""Simulated drives with every effect of the sensor model, and exact truth."""

from dataclasses import dataclass, replace

import numpy as np

from calibnet.geometry.distorted_lenses import DistortedPinhole
from calibnet.geometry.lenses import Pinhole
from calibnet.geometry.rig import Camera, Rig
from calibnet.simulation.drives import WindingRoute, drive
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import build_rig, sample_camera

FRAME_COUNT = 200
MAX_K1, MAX_FOCAL_ERROR = 0.1, 0.05
MAX_OFFSET_S, MAX_OWN_OFFSET_S, MAX_READOUT_S = 0.06, 0.01, 0.04
ELEVATIONS_DEG = {16: (-15, 15), 32: (-25, 12), 64: (-22, 12), 128: (-22, 15)}


@dataclass(frozen=True)
class DriveSetup:
    lidar: Lidar
    route: WindingRoute
    traffic_gap_m: float
    true_rig: Rig
    """Its time offsets refer to the scans' stamps, so to `lidar.stamp`."""
    stated_rig: Rig


def make_drive(seed):
    """Return the recording with the stated rig, and the true rig."""
    setup = sample_setup(seed)
    cameras = setup.true_rig.cameras
    recording = drive(
        setup.true_rig,
        setup.lidar,
        setup.route,
        FRAME_COUNT,
        seed,
        offsets_s={name: camera.time_offset_s for name, camera in cameras.items()},
        readouts_s={name: camera.readout_time_s for name, camera in cameras.items()},
        traffic_gap_m=setup.traffic_gap_m,
    )
    return recording.with_rig(setup.stated_rig), setup.true_rig


def sample_setup(seed):
    """Any 16 consecutive seeds combine each beam count, camera direction and kind of times."""
    rng = np.random.default_rng([seed, 17])
    beams = list(ELEVATIONS_DEG)[seed // 2 % 4]
    lidar = Lidar(
        beams,
        ELEVATIONS_DEG[beams],
        columns=1024 if beams == 128 else 1800,
        point_times=(seed + seed // 2 + seed // 8) % 2 == 0,
        start_deg=rng.uniform(-180, 180),
        stamp=str(rng.choice(["first_point", "last_point"])),
        point_order=str(rng.choice(["firing", "firing", "ring", "shuffled"])),
    )
    route = WindingRoute(
        speed_m_s=(rng.uniform(3, 5), rng.uniform(9, 15)),
        turn_deg=rng.choice([-1, 1]) * rng.uniform(45, 90),
        turn_spacing_m=rng.uniform(70, 100),
        first_turn_m=rng.uniform(15, 55),
        sway_deg=rng.uniform(0.1, 0.3),
    )
    max_yaws_deg = [180.0 if seed % 2 else None] + [180.0] * (seed % 5 == 0)
    rig = build_rig([sample_camera(max_yaw_deg, 1.0, rng) for max_yaw_deg in max_yaws_deg], lidar)
    max_own_offset_s = MAX_OWN_OFFSET_S if len(rig.cameras) > 1 else 0.0
    shared_offset_s = rng.uniform(-1, 1) * (MAX_OFFSET_S - max_own_offset_s)
    true_cameras, stated_cameras = {}, {}
    for name, camera in rig.cameras.items():
        true_cameras[name] = replace(
            camera,
            lens=sample_distorted_lens(camera.lens, rng),
            time_offset_s=shared_offset_s + rng.uniform(-1, 1) * max_own_offset_s,
            readout_time_s=0.0 if rng.random() < 0.25 else rng.uniform(0, MAX_READOUT_S),
        )
        focal_px = camera.lens.fx * (1 + rng.uniform(-1, 1) * MAX_FOCAL_ERROR)
        stated_lens = replace(camera.lens, fx=focal_px, fy=focal_px)
        stated_cameras[name] = Camera(stated_lens, camera.camera_from_lidar)
    true_rig = Rig(true_cameras, lidar_stamp=lidar.stamp, lidar_start_deg=lidar.start_deg)
    return DriveSetup(lidar, route, rng.uniform(25, 70), true_rig, Rig(stated_cameras))


def sample_distorted_lens(lens: Pinhole, rng):
    """Return `lens` with a k1 for which the polynomial is injective well beyond the corners."""
    corner_radius = np.hypot(
        max(lens.cx, lens.width - lens.cx) / lens.fx, max(lens.cy, lens.height - lens.cy) / lens.fy
    )
    # r·(1 + k1·r²) peaks at a distorted radius of sqrt(-4 / (27·k1)).
    min_k1 = max(-MAX_K1, -4 / 27 / (1.15 * corner_radius) ** 2)
    distortion = (rng.uniform(min_k1, MAX_K1), 0.0, 0.0, 0.0, 0.0)
    return DistortedPinhole(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, distortion)
