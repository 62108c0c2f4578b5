"""The optional scan patterns, layouts and image effects."""

import cv2
import numpy as np
import pytest
import torch

from calibnet import Pinhole, Rig
from calibnet.geometry import poses
from calibnet.simulation.effects import Effects
from calibnet.simulation.recordings import Accumulation, mounted, simulate
from calibnet.simulation.scene import Lidar, Scene
from calibnet.simulation.shapes import Material, Shapes
from calibnet.simulation.textures import Pattern

CAMERA = mounted(Pinhole(160, 120, 150.0, 150.0, 79.5, 59.5), (0, 0, 0))
RIG = Rig({"front": CAMERA})


def build_boards(effects=None):
    """Return a scene of 4 × 4 uniform boards of 1 m, at x = 10 m, centred on the x axis."""
    shapes = Shapes(np.random.default_rng(0))
    for y, z in np.ndindex(4, 4):
        material = Material(Pattern.GRAIN, 1, np.full((2, 4), 0.5), 0)
        shapes.add_prism((10.0005, y - 1.5, z - 2), (0.001, 1, 1), material)
    return Scene(shapes, outdoors=False, effects=effects)


def render_scan(lidar, effects=None):
    return build_boards(effects).render_scan(lidar, torch.eye(4), np.random.default_rng(0))


def render_image(**options):
    world_from_camera = poses.inverse(CAMERA.camera_from_lidar)
    scene = build_boards(Effects(**{"noise_sigma": 0} | options))
    image = scene.render_image(CAMERA.lens, world_from_camera, np.random.default_rng(1))
    return image.permute(1, 2, 0).numpy().astype(float)


def compute_angles_deg(points):
    x, y, z = points.T
    return z.atan2(x.hypot(y)).rad2deg(), y.atan2(x).rad2deg()


def test_divergence_widens_an_object_only_along_its_own_axis():
    options = {"beams": 200, "elevation_deg": (-14, 14), "range_noise_m": 0}
    points = render_scan(Lidar(**options, divergence_rad=(0.005, 0))).points
    assert 2.05 < points[:, 1].abs().max() < 2.25
    assert points[:, 2].abs().max() < 2.01


def test_beams_concentrate_at_the_horizon():
    points = render_scan(Lidar(5, (-8, 8), horizon_concentration=2 / 3)).points
    assert compute_angles_deg(points)[0].round().unique().tolist() == [-8, -2, 0, 2, 8]


@pytest.mark.parametrize(("pattern", "repeats"), [("solid_state", True), ("non_repetitive", False)])
def test_forward_patterns_fill_their_field_of_view(pattern, repeats):
    lidar = Lidar(20, (-4, 6), 1000, pattern=pattern, field_of_view_deg=16)
    elevation, azimuth = compute_angles_deg(render_scan(lidar).points)
    limits = [float(f(angles)) for angles in (elevation, azimuth) for f in (torch.min, torch.max)]
    assert limits == pytest.approx([-4, 6, -8, 8], abs=0.1)
    assert (len((10 * elevation).round().unique()) == 20) == repeats


def test_absorbing_materials_give_no_returns():
    lidar = Lidar(32, (-10, 10))
    assert len(render_scan(lidar).points) > 3000
    assert not len(render_scan(lidar, Effects(absorbing_fraction=1)).points)


def test_photos_texture_the_surfaces_and_clouds_the_sky():
    photo = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    boards, sky = np.s_[35:85, 55:105, 1], np.s_[:25, :, 1]
    plain, textured, cloudy = (
        render_image(),
        render_image(photos=[photo]),
        render_image(clouds=True),
    )
    assert max(plain[boards].std(), plain[sky].std(), textured[sky].std(), cloudy[boards].std()) < 1
    assert min(textured[boards].std(), cloudy[sky].std()) > 3


def test_the_sky_is_dark_at_night():
    day, night = render_image(), render_image(night=True)
    assert day[0, 0, 1] > day[60, 80, 1]
    assert night[0, 0, 1] < 0.5 * night[60, 80, 1]


def test_blur_and_compression():
    plain = render_image()
    blurred = render_image(motion_blur_px=3)
    assert (
        np.square(np.gradient(blurred[..., 1])).sum()
        < 0.8 * np.square(np.gradient(plain[..., 1])).sum()
    )
    encoded = cv2.imencode(
        ".jpg", plain[..., ::-1].astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 20]
    )
    expected = cv2.imdecode(encoded[1], cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(render_image(jpeg_quality=20), expected)


def measure_plane_distances(recording):
    """Return the distance of each point of the first scan from their least-squares plane."""
    points = recording.frames[0].scan().points.double()
    centred = points - points.mean(0)
    return (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[2]).abs()


def test_accumulated_scans_are_registered_to_one_frame():
    lidar = Lidar(16, columns=200, range_noise_m=0, tilt_deg=(5, 8))
    accumulation = Accumulation(5, sway_deg=2, error_m=0, error_deg=0)
    single = measure_plane_distances(simulate(RIG, lidar, "ground", 1))
    joined = measure_plane_distances(simulate(RIG, lidar, "ground", 1, accumulation=accumulation))
    assert len(joined) == pytest.approx(5 * len(single), rel=0.1)
    assert joined.max() < 1e-3


def test_terrain_and_clutter_are_not_flat():
    lidar = Lidar(16, (-30, -2), 400, range_noise_m=0)
    assert measure_plane_distances(simulate(RIG, lidar, "terrain", 1)).median() > 0.05
    cluttered = simulate(RIG, lidar, "ground", 1, effects=Effects(clutter_count=50))
    assert measure_plane_distances(cluttered).max() > 0.3
