import math
from dataclasses import replace

import pytest
import torch
from scipy.spatial import KDTree

from calibnet import Pinhole, Rig, Scan, Settings
from calibnet.geometry import poses
from calibnet.geometry.ground import estimate_ground_frame
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import estimate_ego_motion
from calibnet.motion.moving_points import find_moving_points
from calibnet.motion.odometry import load_neighbours
from calibnet.motion.range_image import measure_beam_gap_rad
from calibnet.preprocessing.prepared_views import prepare_views
from calibnet.progress import ignore_progress
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.recordings import mounted, simulate
from calibnet.simulation.scene import Lidar
from tests.helpers import replace_frames

RIG = Rig({"front": mounted(Pinhole(64, 48, 50.0, 50.0, 32.0, 24.0), (0.3, 0, -0.2))})
SPARSE = Lidar(16, (-15, 15), columns=900)


def build_middle_scan(recording):
    """Return the scan of frame 6 of 13, as calibration gets it."""
    [view] = prepare_views(recording, Settings(frames=1), ignore_progress).views["front"]
    assert view.frame == 6
    return view.scan


@pytest.mark.parametrize(("beams", "expected_deg"), [(16, 2.0), (31, 1.0), (121, 0.25)])
def test_the_beam_gap_of_a_rotated_scan(beams, expected_deg):
    scan = simulate(RIG, Lidar(beams, (-15, 15), columns=900), frames=1).frames[0].scan()
    rotation = poses.exp(torch.tensor([0.7, -1.1, 0.3, 0, 0, 0], dtype=torch.float64))
    rotated = Scan(poses.transform(rotation, scan.points) + 2, origin=torch.full((3,), 2.0))
    gap_deg = math.degrees(measure_beam_gap_rad(rotated, rotation[:3, :3].T))
    assert gap_deg == pytest.approx(expected_deg, abs=0.01)


def test_a_map_fills_the_gaps_with_points_on_the_true_surfaces():
    local_map = build_middle_scan(drive(RIG, SPARSE, frames=13, seed=2))
    dense_lidar = Lidar(200, (-17, 17), columns=2400, range_noise_m=0)
    surfaces = drive(RIG, dense_lidar, frames=13, seed=2, standing=True).frames[6].scan().points
    single_scan = drive(RIG, SPARSE, frames=13, seed=2, standing=True).frames[6].scan()

    def measure_distance_m(scan):
        near_points = scan.points[scan.points.norm(dim=1) < 12]
        return torch.tensor(KDTree(surfaces).query(near_points)[0]).quantile(0.9)

    # The single scan has only range noise. The map's scans are up to 5 m from the keyframe.
    assert measure_distance_m(local_map) < measure_distance_m(single_scan) + 0.02
    assert math.degrees(measure_beam_gap_rad(local_map, torch.eye(3))) < 0.75


def test_a_moving_object_leaves_no_trail():
    """A board drives 10 m ahead at the rig's own speed, and hides what is behind it."""
    recording = drive(RIG, SPARSE, Route((10, 10), 0), frames=13, seed=2)

    def load_scan(index):
        scan = recording.frames[index].scan()
        hits = scan.points * (10 / scan.points[:, :1])
        is_hit = (scan.points[:, 0] > 10) & (hits[:, 1].abs() < 1) & (hits[:, 2] < 0.5)
        return replace(scan, points=torch.where(is_hit[:, None], hits, scan.points))

    def count_points_in_lane(points):
        x, y, z = points.T
        return int(((x > 4) & (x < 16) & (y.abs() < 1.2) & (z > -1.4) & (z < 0.6)).sum())

    with_board = replace_frames(recording, lambda index: {"scan": lambda: load_scan(index)})
    board_point_count = count_points_in_lane(load_scan(6).points)
    assert board_point_count > 50
    assert count_points_in_lane(build_middle_scan(with_board).points) < board_point_count / 10


@pytest.mark.parametrize(
    ("lidar", "route"), [(Lidar(64, columns=600), Route()), (SPARSE, Route((0, 0), 0))]
)
def test_dense_or_stationary_scans_are_used_alone(lidar, route):
    recording = drive(RIG, lidar, route, frames=13, seed=2)
    assert len(build_middle_scan(recording).points) == len(recording.frames[6].scan().points)


def test_moving_points_are_those_that_differ_from_the_street_without_traffic():
    rig = Rig({"front": mounted(Pinhole(64, 48, 50.0, 50.0, 32.0, 24.0), (0.3, 0, -0.2))})
    lidar, index = Lidar(columns=1024, dropout=0), 40
    recording, empty = (drive(rig, lidar, seed=2, traffic_gap_m=gap) for gap in (25.0, None))
    raw_scan, sweep = recording.frames[index].scan(), SweepModel()
    ground = estimate_ground_frame([raw_scan.points])
    motion = estimate_ego_motion(recording, {index: raw_scan}, ground, "scans").motions[index]
    scan, static_scan = (
        sweep.deskew_scan(r.frames[index].scan(), motion) for r in (recording, empty)
    )
    is_traffic = KDTree(static_scan.points).query(scan.points)[0] > 0.5

    detected = find_moving_points(scan, load_neighbours(recording, index), motion, sweep)
    is_detected = KDTree(detected).query(scan.points)[0] < 0.3
    assert is_traffic.sum() > 200
    assert is_detected[is_traffic].mean() > 0.8
    assert is_detected[~is_traffic].mean() < 0.1
    assert len(find_moving_points(static_scan, load_neighbours(empty, index), motion, sweep)) < 500
