"""The report's contents, without a browser."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from html import unescape

import cv2
import numpy as np
import pytest
import torch

import calibnet
from calibnet import Calibration, Camera, Pinhole, Rig, Settings
from calibnet.calibration.previews import FRAME_COUNT, add_loaded_previews, add_previews
from calibnet.formats.rig_file import parse_rig
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Lidar
from calibnet.output.files import render_calibration_files
from calibnet.output.report import render_report
from calibnet.output.report.depth_edges import find_depth_edges
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.results import CameraResult, LidarResult, Preview, RecordingResult
from tests.helpers import load_views
from tests.recordings.small_bags import LENS, make_mount
from tests.recordings.test_lidars import make_recording

GOOD = CameraResult("good", ("evidence",))
FORWARD = make_mount(optical=True).inverse()


def test_six_large_noisy_cameras_stay_under_15_megabytes():
    rng, lens = np.random.default_rng(0), Pinhole(1920, 1200, 1000.0, 1000.0, 960.0, 600.0)
    noise = cv2.resize(rng.integers(256, size=(600, 960, 3), dtype=np.uint8), (1920, 1200))
    points = torch.from_numpy(rng.uniform([5, -8, -2], [30, 8, 2], (60_000, 3))).float()
    preview = Preview("0", torch.from_numpy(noise).permute(2, 0, 1), points, points[:, 0])
    rig = Rig(dict.fromkeys("abcdef", Camera(lens, FORWARD)))
    calibration = Calibration(
        rig,
        rig,
        dict.fromkeys(rig.cameras, GOOD),
        Settings(),
        preview_frames=dict.fromkeys(rig.cameras, [preview] * FRAME_COUNT),
    )
    assert 8e6 < len(render_report(calibration).encode()) < 15e6


@pytest.mark.parametrize("beam_gap_deg", [0.2, 0.4, 2.0])
def test_depth_edges_are_the_outline_of_a_board_and_not_the_ground(beam_gap_deg):
    azimuths, elevations = np.radians(
        np.meshgrid(np.arange(-30, 30, 0.2), np.arange(-20, 8, beam_gap_deg))
    ).reshape(2, -1)
    rays = np.column_stack(
        [np.ones_like(azimuths), np.tan(azimuths), np.tan(elevations) / np.cos(azimuths)]
    )
    depths = np.minimum(25, 1.8 / np.maximum(-rays[:, 2], 1e-9))  # a wall behind the ground
    _, y, z = 8 * rays.T
    inset_m = np.minimum(1 - np.abs(y), 0.7 - np.abs(z))
    points = (np.where(inset_m > 0, 8, depths)[:, None] * rays).astype(np.float32)
    is_edge = find_depth_edges(points)
    is_outermost = (inset_m > 0) & (np.abs(y) > 1 - 8 * np.radians(0.2))
    assert is_edge[is_outermost].mean() > 0.9
    is_far_from_outline = (inset_m < 0) | (inset_m > 0.1)
    assert not is_edge[is_far_from_outline & (np.abs(azimuths) < np.radians(29))].any()


def test_previews_share_frames_and_follow_the_estimated_time_offsets():
    recording = make_recording()
    camera = recording.rig.cameras["front"]
    rig = replace(recording.rig, cameras={"front": camera, "side": camera})
    calibration = Calibration(
        rig,
        rig,
        {"front": replace(GOOD, time_offset_s=0.03), "side": GOOD},
        Settings(),
        lidars={"front": LidarResult("good", (), time_offset_s=0.01)},
    )
    motion = Motion.from_poses([0.1], make_mount(1)[None])
    views = [replace(v, motion=motion) for v in load_views(recording, {"front": range(8)})["front"]]
    result = add_previews(
        calibration, {"front": views, "side": views[4:]}, {"front": {"front": views}}
    )
    *front, further = result.preview_frames["front"]
    assert [p.frame for p in front] == [p.frame for p in result.preview_frames["side"]]
    assert (len(front), further.lidar, result.previews["front"].lidar) == (
        FRAME_COUNT,
        "front",
        None,
    )
    for preview, expected_m in [(front[0], -0.3), (further, -0.2)]:
        shifts_m = preview.points - views[0].scan.points
        np.testing.assert_allclose(shifts_m, [[expected_m, 0, 0]] * len(shifts_m), atol=1e-4)
    loaded = add_loaded_previews(calibration, ViewBuilder(FrameLoader(recording)))
    assert [int(preview.frame) for preview in loaded.preview_frames["front"]] == [1, 3, 5, 7]


def test_lidars_and_recordings_reach_every_output(cli, monkeypatch):
    guess = Rig({"a": Camera(LENS, FORWARD)}, lidars={"a": Lidar(make_mount(1)), "<b>": Lidar()})
    lidars = {
        "a": Lidar(make_mount(1, 0.05), 0.012, verdict="good"),
        "<b>": Lidar(verdict="failed"),
    }
    date = datetime(2026, 11, 2, 10, 30, tzinfo=UTC)
    calibration = Calibration(
        guess.with_lidars(lidars),
        guess,
        {"a": GOOD},
        Settings(),
        lidars={
            "a": LidarResult("good", ("evidence",), (0.01,) * 3, (0.02,) * 3, time_offset_s=0.012),
            "<b>": LidarResult("failed", ("it overlaps nothing",)),
        },
        recordings=[
            RecordingResult("monday.bag", date),
            RecordingResult("<i>.bag", None, False, ("its camera a moved",), {"a": (0.2, 1.0)}),
        ],
    )
    files = render_calibration_files(calibration)
    document = json.loads(files["result.json"])
    lidar = document["lidars"]["a"]
    assert (lidar["xyz_m"], lidar["moved_m"]) == ([1, 0.05, 0], pytest.approx(0.05))
    assert document["lidars"]["<b>"]["sigma_m"] == [None] * 3
    assert document["cameras"]["a"]["rpy_deg"] == [0, 0, 0]
    assert document["recordings"][0]["date"] == "2026-11-02T10:30:00+00:00"
    assert document["recordings"][1]["cameras"] == {"a": {"gap_m": 0.2, "gap_deg": 1.0}}
    assert [item.verdict for item in parse_rig(files["rig.yaml"]).lidars.values()] == [
        "good",
        "failed",
    ]

    monkeypatch.setattr(calibnet, "calibrate", lambda *_: calibration)
    status, text = cli("calibrate", "drive")
    assert (status, "<i>" in files["report.html"]) == (1, False)
    for expected in (
        "LiDAR <b>",
        "overlaps nothing",
        "2026-11-02 10:30",
        "20.00 / 1.000",
        "a moved",
    ):
        assert expected in text
        assert expected in unescape(files["report.html"])
    assert not replace(calibration, lidars={}).trusted
    assert not replace(calibration, recordings=()).trusted
    assert replace(calibration, lidars={}, recordings=calibration.recordings[:1]).trusted
