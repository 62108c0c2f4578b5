"""Domain randomization: recordings with every scan pattern and effect, for training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibnet.recordings.recording import Recording
from calibnet.simulation.effects import Effects, Photo
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import Accumulation, Layout, build_rig, sample_camera, simulate

_LAYOUTS: dict[Layout, float] = {"street": 0.64, "room": 0.22, "terrain": 0.14}
_SCANNERS = {
    "16_beams": 0.28,
    "32_beams": 0.2,
    "dense": 0.28,
    "local_map": 0.14,
    "solid_state": 0.04,
    "non_repetitive": 0.06,
}


def sample_recording(
    seed: int, frame_count: int, camera_count: int, photos: Sequence[Photo] = ()
) -> Recording:
    """Return a recording of a random scene, with a random scanner, rig and effects."""
    rng = np.random.default_rng([seed, 2])
    layout, scanner = _sample_key(_LAYOUTS, rng), _sample_key(_SCANNERS, rng)
    lidar = _sample_lidar(scanner, rng)
    max_offset_m = 0.3 if layout == "room" else rng.uniform(0.2, 1.2)
    max_yaw_deg = 180.0 if lidar.pattern == "spinning" else 20.0
    yaw_ranges_deg = [None] + [max_yaw_deg] * (camera_count - 1)
    cameras = [sample_camera(limit, max_offset_m, rng) for limit in yaw_ranges_deg]
    accumulation = _sample_accumulation(layout, rng) if scanner == "local_map" else None
    effects = _sample_effects(photos, rng)
    thermal = not effects.night and rng.random() < 0.03
    rig = build_rig(cameras, lidar)
    return simulate(rig, lidar, layout, frame_count, seed, thermal, effects, accumulation)


def _sample_key[Key](probabilities: dict[Key, float], rng: np.random.Generator) -> Key:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


def _sample_lidar(scanner: str, rng: np.random.Generator) -> Lidar:
    divergence_rad = rng.uniform(0, 0.0014) * (rng.random() < 0.6)
    is_tilted = rng.random() < 0.3
    return replace(
        _sample_scan_pattern(scanner, rng),
        range_noise_m=rng.uniform(0.004, 0.03),
        max_range_m=rng.uniform(60, 160),
        tilt_deg=(rng.normal(0, 6), rng.normal(3, 7)) if is_tilted else (0.0, 0.0),
        divergence_rad=(divergence_rad, divergence_rad * rng.uniform(0.3, 0.8)),
        dropout=min(rng.exponential(0.03), 0.3),
        beam_range_bias_m=rng.uniform(0, 0.015),
        intensity_noise=(rng.uniform(0, 0.2), rng.uniform(0.03, 0.25)),
        incidence_exponent=rng.uniform(0, 0.7),
        range_exponent=float(rng.choice([0, 0, 0, 0.5, 1.5])),
    )


def _sample_scan_pattern(scanner: str, rng: np.random.Generator) -> Lidar:
    if scanner == "local_map":
        scanner = "16_beams" if rng.random() < 0.55 else "32_beams"
    columns = int(rng.choice([900, 1080, 1800, 1800, 2048]))
    concentration = rng.uniform(0.4, 0.8) * (rng.random() < 0.35)
    match scanner:
        case "16_beams":
            centre, half_range = rng.uniform(-6, 1), rng.uniform(12, 18.5)
            return Lidar(16, (centre - half_range, centre + half_range), columns)
        case "32_beams":
            columns = 1080 if rng.random() < 0.5 else columns
            elevation_deg = (rng.uniform(-32, -20), rng.uniform(9, 18))
            return Lidar(32, elevation_deg, columns, horizon_concentration=concentration)
        case "dense":
            beams = int(rng.choice([40, 64, 64, 64, 128]))
            elevation_deg = (rng.uniform(-26, -14), rng.uniform(2, 20))
            return Lidar(beams, elevation_deg, columns, horizon_concentration=concentration)
        case "solid_state":
            beams, columns = int(rng.integers(60, 130)), int(rng.integers(300, 700))
            elevation_deg = (rng.uniform(-15, -10), rng.uniform(6, 13))
            field_deg = rng.uniform(60, 120)
            return Lidar(
                beams, elevation_deg, columns, pattern="solid_state", field_of_view_deg=field_deg
            )
        case _:
            beams, field_deg = (
                round(np.exp(rng.uniform(np.log(8), np.log(80)))),
                rng.uniform(60, 90),
            )
            elevation_deg = (-field_deg / 2, field_deg / 2)
            return Lidar(
                beams, elevation_deg, 2048, pattern="non_repetitive", field_of_view_deg=field_deg
            )


def _sample_accumulation(layout: Layout, rng: np.random.Generator) -> Accumulation:
    max_spacing_m = 1.3 if layout == "street" else 0.3
    return Accumulation(
        scan_count=int(rng.integers(4, 11)),
        spacing_m=max_spacing_m * rng.uniform(0.2, 1),
        sway_deg=rng.uniform(0.05, 0.5),
        error_m=rng.uniform(0.002, 0.02),
        error_deg=rng.uniform(0.005, 0.06),
    )


def _sample_effects(photos: Sequence[Photo], rng: np.random.Generator) -> Effects:
    night = rng.random() < 0.1
    return Effects(
        night=night,
        clouds=rng.random() < 0.5,
        photos=photos if rng.random() < 0.75 else (),
        clutter_count=int(rng.integers(20) * (rng.random() < 0.7)),
        absorbing_fraction=rng.uniform(0, 0.08) * (rng.random() < 0.6),
        motion_blur_px=0.8 if night else rng.uniform(0, 0.4),
        noise_sigma=rng.uniform(2, 7) if night else rng.uniform(0.5, 2.5),
        jpeg_quality=int(rng.integers(55, 96)) if rng.random() < 0.6 else None,
    )
