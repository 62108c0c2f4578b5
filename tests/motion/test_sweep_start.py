import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.odometry import estimate_motions
from calibnet import Rig, Scan
from calibnet.motion.deskewing import SweepModel, convert_to_rig_sweep
from calibnet.motion.sweep_start import measure_sweep_start
from calibnet.recordings.recording import Frame, Recording
from calibnet.recordings.sweeps import add_point_times
from calibnet.simulation.drives import Route, WindingRoute, drive
from calibnet.simulation.lidar import Lidar
from tests.helpers import replace_frames

LIDAR = Lidar(16, (-15, 15), columns=900, start_deg=-50, stamp="first_point")


def remove_times(recording):
    def load_scan(index):
        return replace(recording.frames[index].scan(), times_s=None)

    return replace_frames(recording, lambda index: {"scan": lambda: load_scan(index)})


def measure_sweep(recording):
    scans = {index: frame.scan() for index, frame in list(enumerate(recording.frames))[::5]}
    return measure_sweep_start(SweepModel(), recording, scans)


def make_turn(start_deg, turn_deg):
    """Return a clockwise scan in firing order, whose four beams are up to 4° from its azimuth."""
    azimuths = torch.linspace(start_deg, start_deg - turn_deg, 500)[:, None]
    azimuths = (azimuths + torch.tensor([0, 4, -4, 2])).flatten().deg2rad()
    return Scan(10 * torch.column_stack([azimuths.cos(), azimuths.sin(), 0 * azimuths]))


def measure_scans(scans):
    recording = Recording("turns", Rig({}), [Frame("", lambda s=scan: s, {}) for scan in scans])
    return measure_sweep_start(SweepModel(), recording, dict(enumerate(scans)))


@pytest.mark.parametrize(
    ("point_order", "clockwise", "interval_s"),
    [
        ("firing", True, 0.5),
        ("firing", False, 0.5),
        ("ring", True, 0.5),
        ("shuffled", True, 0.1),
        ("azimuth", False, 0.1),
    ],
)
def test_measured_point_times_are_the_true_ones(point_order, clockwise, interval_s):
    lidar = replace(LIDAR, columns=1800, point_order=point_order, clockwise=clockwise)
    frame_count = 80 if interval_s == 0.1 else 20
    recording = drive(Rig({}), lidar, WindingRoute(), frame_count, scan_interval_s=interval_s)
    sweep, scan = measure_sweep(remove_times(recording)), recording.frames[5].scan()
    times_s = (sweep.measured_direction or 1) * sweep.compute_point_times(
        replace(scan, times_s=None)
    )
    assert sweep.is_start_measured
    assert (times_s + 0.05 - scan.times_s).abs().quantile(0.995) < 3e-4


def test_a_stationary_rig_with_kitti_point_order_keeps_the_default():
    recording = drive(
        Rig({}), replace(LIDAR, point_times=False), Route((0, 0)), 25, traffic_gap_m=20
    )
    sweep = measure_sweep(recording)
    assert (sweep.start_rad, sweep.is_start_measured) == (math.pi, False)


def test_each_scan_of_a_drifting_sweep_has_its_own_start():
    scans = [make_turn(start_deg, 362) for start_deg in (0, 70, 200, 310)]
    sweep = measure_scans(scans)
    assert convert_to_rig_sweep(sweep, "first_point") is None
    for scan in scans:
        expected_s = torch.linspace(-0.05, 0.05, len(scan.points))
        np.testing.assert_allclose(sweep.compute_point_times(scan), expected_s, atol=2e-3)


@pytest.mark.parametrize(("first_deg", "expected_deg"), [(100, 180), (-80, 0)])
def test_a_sector_keeps_the_default_unless_it_contains_it(first_deg, expected_deg):
    sweep = measure_scans([make_turn(first_deg, 200)])
    assert sweep.is_start_measured == (expected_deg != 180)
    assert math.degrees(sweep.start_rad) == pytest.approx(expected_deg, abs=3)


@pytest.mark.parametrize("stamp", ["first_point", "last_point"])
def test_the_rig_file_states_the_same_geometry(stamp):
    lidar = replace(LIDAR, stamp=stamp, point_order="firing")
    recording = drive(Rig({}), lidar, frames=12)
    untimed = remove_times(recording)
    sweep = estimate_motions(untimed, [10]).sweep
    rig_sweep = convert_to_rig_sweep(sweep, stamp)
    rig = Rig({}, lidar_stamp=rig_sweep.lidar_stamp, lidar_start_deg=rig_sweep.lidar_start_deg)
    stated_times_s = add_point_times(untimed.with_rig(rig)).frames[10].scan().times_s
    np.testing.assert_allclose(stated_times_s, recording.frames[10].scan().times_s, atol=2e-4)
    model_times_s = sweep.compute_point_times(untimed.frames[10].scan())
    np.testing.assert_allclose(
        model_times_s + rig_sweep.time_offset_change_s, stated_times_s, atol=1e-6
    )
    for direction in (0, -1):
        assert convert_to_rig_sweep(replace(sweep, direction=direction), stamp) is None
    stated_forward = untimed.with_rig(Rig({}, lidar_stamp="forward"))
    assert not estimate_motions(stated_forward, [10]).sweep.is_start_measured
