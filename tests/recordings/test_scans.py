"""Scan layouts, scanner origins, and sweeps without point times."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.bag_writing import open_bag_writer
from calibnet import InputError, open_recording
from calibnet.recordings.clouds import read_scan
from tests.recordings.small_bags import BAG, POINTS, write_camera

BIN = Path("000.bin")


def make_rows(rng, point_count):
    """Return x, y, z, intensity, ring and time of one turn, with beams that alternate."""
    rings = np.arange(point_count) % rng.choice([1, 2, 16])
    azimuths = np.linspace(0, -2 * np.pi, point_count)
    ranges = 12 + 4 * np.sin(3 * azimuths) + rng.normal(0, rng.choice([0.01, 2]), point_count)
    heights = ranges * np.where(rings % 2, 0.01, -0.01) * rings - 1
    intensity = rng.random(point_count) * rng.choice([0, 1, 255])
    columns = ranges * np.cos(azimuths), ranges * np.sin(azimuths), heights, intensity, rings
    rows = np.column_stack([*columns, np.linspace(0, 0.1, point_count)])
    return rng.permutation(rows) if rng.random() < 0.3 else rows


@pytest.mark.parametrize(
    ("columns", "dtype", "must_read"),
    [
        ([0, 1, 2, 3], "<f4", True),
        ([0, 1, 2, 3, 4], "<f4", True),
        ([0, 1, 2], "<f4", False),
        ([0, 1, 2, 3, 5], "<f4", False),
        ([0, 1, 2, 3, 4, 5], "<f4", False),
        ([0, 1, 2, 3, 4, 5, 4, 5], "<f4", False),
        ([3, 0, 1, 2, 4, 5, 5], "<f4", False),
        ([0, 1, 2, 3], "<f8", False),
        ([0, 1, 2], "<f8", False),
    ],
)
def test_a_headerless_scan_is_read_correctly_or_refused(columns, dtype, must_read):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows = make_rows(rng, 60 * rng.integers(2, 40))
        rows[:, columns].astype(dtype).tofile(BIN)
        try:
            points = read_scan(BIN).points
        except InputError as error:
            assert (must_read, "lidar_columns" in str(error)) == (False, True)
        else:
            np.testing.assert_allclose(points, rows[:, :3], atol=1e-5)


def test_the_rig_file_states_any_layout(street_directory):
    directory = Path(shutil.copytree(street_directory, "drive"))
    rows = make_rows(np.random.default_rng(0), 90)
    np.rec.fromarrays(rows.T[[5, 0, 1, 2, 4, 3]], formats="<f8,<f4,<f4,<f4,<u2,<f4").tofile(
        directory / "lidar/000000.bin"
    )
    with (directory / "rig.yaml").open("a") as file:
        file.write('lidar_columns: ["time:float64", x, y, z, "_:uint16", intensity]\n')
    for rig in (None, street_directory / "rig.yaml"):
        scan = open_recording(directory, rig).frames[0].scan()
        np.testing.assert_allclose(scan.points, rows[:, :3], atol=1e-5)
        np.testing.assert_allclose(scan.times_s, rows[:, 5], atol=1e-7)


def test_a_pcds_viewpoint_is_the_scanners_origin():
    header = "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 60\nHEIGHT 1\n"
    header += "VIEWPOINT 1.5 0 2 1 0 0 0\nPOINTS 60\nDATA binary\n"
    Path("scan.pcd").write_bytes(header.encode() + POINTS.tobytes())
    scan = read_scan(Path("scan.pcd"))
    assert (scan.origin.tolist(), scan.points.tolist()) == ([1.5, 0, 2], POINTS.tolist())


@pytest.mark.parametrize("encoding", ["binary_little_endian", "ascii"])
def test_a_ply_as_pcl_writes_it(encoding):
    lines = ["ply", f"format {encoding} 1.0", "element vertex 60"]
    lines += [f"property float {axis}" for axis in "xyz"] + ["element face 0", "element camera 1"]
    lines += [f"property float view_p{axis}" for axis in "xyz"] + ["end_header", ""]
    rows = np.vstack([POINTS, [1.5, 0, 2]], dtype="<f4")
    text_rows = "".join("{} {} {}\n".format(*row) for row in rows)
    body = text_rows.encode() if encoding == "ascii" else rows.tobytes()
    Path("scan.ply").write_bytes("\n".join(lines).encode() + body)
    scan = read_scan(Path("scan.ply"))
    assert (scan.origin.tolist(), scan.points.tolist()) == ([1.5, 0, 2], POINTS.tolist())


def write_sweeps(start_deg=0.0, latency_s=0.105, period_s=0.1, row_per_beam=False):
    """Write clouds as rslidar_sdk does, and return each point's time since the first firing."""
    phases, beams = np.meshgrid(np.arange(360) / 360, np.arange(8), indexing="ij")
    azimuths = np.radians(start_deg + np.where(beams % 2, 4, -4)) - 2 * np.pi * phases
    columns = 10 * np.cos(azimuths), 10 * np.sin(azimuths), 0.1 * beams, beams
    rows = np.asarray(np.rec.fromarrays(columns, names="x,y,z,intensity", formats=["<f4"] * 4))
    if row_per_beam:
        rows, phases = rows.T.copy(), phases.T
    with open_bag_writer(BAG) as bag:
        write_camera(bag)
        for stamp_s in period_s * np.arange(8):
            bag.write("/points", stamp_s + latency_s, bag.make_cloud(stamp_s, rows, "rslidar"))
    return period_s * phases.ravel()


@pytest.mark.parametrize(
    ("options", "first_point_s"),
    [
        ({}, 0),
        ({"latency_s": 0}, 0),
        ({"period_s": 0.05, "latency_s": 0.06}, 0),
        ({"latency_s": 0.004}, -0.1),
    ],
)
def test_a_sweep_that_starts_straight_ahead_gets_its_times(options, first_point_s):
    expected_s = first_point_s + write_sweeps(**options)
    # A beam that is 4° from its firing's azimuth is 1.1 ms off.
    np.testing.assert_allclose(
        open_recording(BAG).frames[2].scan().times_s, expected_s, atol=0.0012
    )


@pytest.mark.parametrize("options", [{"row_per_beam": True}, {"start_deg": 180}])
def test_other_sweeps(options):
    expected_s = write_sweeps(**options)
    rig = None
    if "start_deg" in options:
        assert open_recording(BAG).frames[2].scan().times_s is None
        lens = "{width: 64, height: 48, intrinsics: [60, 60, 32, 24]}"
        rig = Path("rig.yaml")
        rig.write_text(f"cameras: {{cam: {lens}}}\nlidar_stamp: first_point\nlidar_start_deg: 180")
    errors_s = open_recording(BAG, rig).frames[2].scan().times_s.numpy() - expected_s
    assert np.mean(np.abs(errors_s) < 0.0012) > 0.98
