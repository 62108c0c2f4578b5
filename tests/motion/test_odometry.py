from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.odometry import estimate_motions, measure_simulated_errors, summarize_errors
from calibnet import Rig
from calibnet.geometry import poses
from calibnet.geometry.ground import Z_UP
from calibnet.geometry.motion import Motion
from calibnet.geometry.motion_uncertainty import MotionUncertainty
from calibnet.motion.deskewing import SweepModel, make_straight_motion
from calibnet.motion.odometry import register_neighbours, reject_inconsistent_motions
from calibnet.simulation.drives import Route, WindingRoute, drive
from calibnet.simulation.scene import Lidar, Scene
from calibnet.simulation.shapes import Material, Shapes
from calibnet.simulation.textures import Pattern

LIDAR = Lidar(16, (-15, 15), columns=900)


@pytest.fixture(scope="module")
def fast_drive():
    return drive(Rig({}), LIDAR, Route((15, 15), 0), frames=110, seed=2)


@pytest.mark.parametrize(
    ("route", "interval_s", "max_error"),
    [(Route((15, 15), 0.5), 0.5, (0.01, 0.06)), (WindingRoute((5, 15)), 1.0, (0.08, 0.3))],
)
def test_motion_from_distant_scans(route, interval_s, max_error):
    found_count, errors = measure_simulated_errors(route, 16, interval_s, 0, keyframe_count=3)
    _, largest_error, coverage = summarize_errors(errors)
    assert found_count == 3
    np.testing.assert_array_less(largest_error, max_error)
    assert coverage > 0.75


@pytest.mark.parametrize("interval_s", [0.1, 1.0])
def test_scans_beyond_the_search_range_are_rejected(fast_drive, interval_s):
    scan, distant_scan = (fast_drive.frames[index].scan() for index in (20, 70))
    assert register_neighbours(scan, {interval_s: distant_scan}, Z_UP) is None


def test_a_periodic_colonnade_is_ambiguous():
    shapes = Shapes(np.random.default_rng(0))
    material = Material(Pattern.GRAIN, 1, np.full((2, 4), 0.5), 0)
    shapes.add_prism((0, 0, -2.8), (400, 400, 1), material)
    for x_m in range(-150, 150, 6):
        for y_m in (-7, 7):
            shapes.add_prism((x_m, y_m, -2), (2, 2, 8), material)
    scene, rng = Scene(shapes, outdoors=False), np.random.default_rng(0)
    first, second = (
        scene.render_scan(LIDAR, make_straight_motion(15).compute_pose(time_s), rng)
        for time_s in (0, 0.5)
    )
    assert register_neighbours(first, {0.5: second}, Z_UP) is None


def test_neighbours_that_imply_an_impossible_acceleration_are_rejected(fast_drive):
    """A wrong stamp puts the later scan 15 m away after 0.5 s, and the earlier one 7.5 m."""
    before, scan, after = (fast_drive.frames[index].scan() for index in (15, 20, 30))
    assert register_neighbours(scan, {-0.5: before, 1.0: after}, Z_UP).refine_motion(SweepModel())
    registration = register_neighbours(scan, {-0.5: before, 0.5: after}, Z_UP)
    assert registration.refine_motion(SweepModel()) is None


def test_an_unrelated_scan_beyond_a_gap_is_ignored(fast_drive):
    frames = [*fast_drive.frames[19:21], replace(fast_drive.frames[70], lidar_stamp_s=2.9)]
    [motion] = estimate_motions(replace(fast_drive, frames=frames), [1]).motions.values()
    assert motion.speed_m_s == pytest.approx(15, abs=0.1)


def test_a_speed_that_adjacent_keyframes_contradict_is_rejected():
    motions = dict(enumerate(map(make_straight_motion, [14, 15, 0, 15, 13])))
    stamps_s = {index: index / 2 for index in motions}
    assert list(reject_inconsistent_motions(motions, stamps_s)) == [0, 1, 3, 4]


def test_sigmas_grow_with_the_interval_and_with_the_time_from_a_scan():
    def compute_sigmas(interval_s, time_s):
        uncertainty = MotionUncertainty(
            (-interval_s, interval_s), torch.full((2, 6), 1e-5).double()
        )
        return Motion(uncertainty=uncertainty).compute_pose_sigmas(time_s)

    assert not Motion().compute_pose_sigmas(0.1).any()
    assert not compute_sigmas(0.5, 0).any()
    np.testing.assert_allclose(compute_sigmas(0.5, -0.5), 1e-5)
    assert (compute_sigmas(0.1, 0.05) < compute_sigmas(0.5, 0.05)).all()
    assert (compute_sigmas(0.5, 0.05) < compute_sigmas(0.5, 0.2)).all()


def test_point_times_that_end_at_the_stamp():
    route = WindingRoute(first_turn_m=5, sway_deg=0)
    recording = drive(Rig({}), replace(LIDAR, stamp="last_point"), route, frames=12, seed=1)
    [motion] = estimate_motions(recording, [5]).motions.values()
    start, end = route.compute_world_from_vehicle(torch.tensor([0.5, 0.4], dtype=torch.float64))
    error = poses.measure_distance(motion.compute_pose(-0.1), poses.inverse(start) @ end)
    np.testing.assert_array_less(error, (0.01, 0.06))
