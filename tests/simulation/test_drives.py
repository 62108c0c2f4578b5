from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.drives import sample_setup
from calibnet import Pinhole
from calibnet.geometry import poses
from calibnet.simulation.drives import WindingRoute
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.moving_objects import MovingObject
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Scene
from calibnet.simulation.shapes import Material, Shapes
from calibnet.simulation.textures import Pattern

CAMERA = mounted(Pinhole(160, 121, 200.0, 200.0, 80.0, 60.0), (0, 0, 0))


def make_box(base, size, albedo):
    shapes = Shapes(np.random.default_rng(0))
    shapes.add_prism(base, size, Material(Pattern.GRAIN, 1, np.full((2, 4), albedo), 0))
    return shapes


def move_left(times_s, speed_m_s):
    return poses.exp(times_s[:, None] * times_s.new_tensor([0, 0, 0, 0, speed_m_s, 0]))


@pytest.mark.parametrize("is_camera_moving", [True, False])
def test_rolling_shutter_shears_a_vertical_bar(is_camera_moving):
    """A bar at 10 m moves right at 20 m/s: 400 px/s, and 16 px over a readout of 40 ms."""
    world_from_camera = poses.inverse(CAMERA.camera_from_lidar)
    bar_speed_m_s = 0 if is_camera_moving else -20
    bar = MovingObject(
        make_box((0, 0, -10), (0.001, 1, 20), 1),
        lambda times_s: np.outer(times_s - 3, [0, bar_speed_m_s, 0]) + np.array([10, 0, 0]),
    )
    scene = Scene(make_box((20, 0, -50), (1, 100, 100), 0), False, moving_objects=[bar])
    image = scene.render_image(
        CAMERA.lens,
        lambda times_s: move_left(times_s, 20 + bar_speed_m_s) @ world_from_camera,
        np.random.default_rng(0),
        stamp_s=3.0,
        readout_s=0.04,
    )
    centres_px = [np.flatnonzero(image[1, row] > 128).mean() for row in (0, 60, 120)]
    assert centres_px == pytest.approx([72, 80, 88], abs=0.6)


@pytest.mark.parametrize(
    ("stamp", "clockwise", "start_s"),
    [("first_point", True, 0), ("last_point", False, -0.1), ("forward", True, -0.1 / 6)],
)
def test_sweep_follows_its_start_direction_and_stamp(stamp, clockwise, start_s):
    lidar = Lidar(4, (-2, 2), 360, 0, start_deg=60, clockwise=clockwise, stamp=stamp)
    room = Scene(make_box((0, 0, -5), (20, 20, 10), 1), False)
    scans = {
        order: room.render_scan(
            replace(lidar, point_order=order), lambda t: move_left(t, 10), np.random.default_rng(0)
        )
        for order in ("firing", "ring", "shuffled")
    }
    backward_step_counts = [int((scan.times_s.diff() < 0).sum()) for scan in scans.values()]
    assert backward_step_counts[:2] == [0, 3]
    assert backward_step_counts[2] > 500
    x, y, _ = scans["shuffled"].points.T
    times_s = scans["shuffled"].times_s
    turned_deg = ((60 - y.atan2(x).rad2deg()) * (1 if clockwise else -1)) % 360
    np.testing.assert_allclose(times_s, start_s + turned_deg / 3600, atol=1.5e-4)
    np.testing.assert_allclose(x.abs().maximum((y + 10 * times_s).abs()), 10, atol=1e-3)


def test_winding_route_turns_and_changes_speed_without_slipping():
    route = WindingRoute((4, 12), turn_deg=70, sway_deg=0)
    world_from_vehicle = route.compute_world_from_vehicle(
        torch.arange(-5, 40, 0.01, dtype=torch.float64)
    )
    twists = poses.log(poses.inverse(world_from_vehicle[:-1]) @ world_from_vehicle[1:]) / 0.01
    assert [float(limit) for limit in twists[:, 3].aminmax()] == pytest.approx([4, 12], abs=0.01)
    assert twists[:, 4:].abs().max() < 0.01
    assert np.ptp(np.degrees(twists[:, 2].cumsum(0).numpy() / 100)) == pytest.approx(70, abs=1)


@pytest.mark.parametrize("seed", range(6))
def test_benchmark_drive_states_no_truth_except_the_poses(seed):
    setup = sample_setup(seed)
    assert len(setup.true_rig.cameras) == (1 if seed % 5 else 2)
    assert setup.stated_rig.lidar_stamp is None
    for name, camera in setup.true_rig.cameras.items():
        stated = setup.stated_rig.cameras[name]
        assert (type(stated.lens), stated.time_offset_s, stated.readout_time_s) == (
            Pinhole,
            None,
            None,
        )
        assert 0 < abs(stated.lens.fx / camera.lens.fx - 1) <= 0.05
        assert camera.lens.unproject(torch.tensor([[0.0, 0], [831, 383]])).isfinite().all()
