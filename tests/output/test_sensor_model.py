"""The intrinsics, timing and assumptions of a result reach every output, as text."""

import json
import math
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

import calibnet
from calibnet import Calibration, Settings
from calibnet.output import tracking
from calibnet.output.files import render_calibration_files
from calibnet.output.overlay import draw_before_and_after
from calibnet.results import CameraResult, MotionResult, ParameterResult, Preview

ASSUMPTION = "the principal point <b>[bold]"
EXPECTED_TEXTS = [
    "focal length +10.0 px (+2.70%)",
    "25.0 ms",
    "share a time offset of 15.0 ± 2.0 ms",
    f"not tested: {ASSUMPTION}",
    "points 5 to 50 m away project within 0.25°",
]


@pytest.fixture
def calibration(street):
    """The stated focal length was 370 px, and the true one is 380 px."""
    truth = street.rig.select_cameras(["front"])
    camera = truth.cameras["front"]
    stated = replace(camera, lens=replace(camera.lens, fx=370.0, fy=370.0))
    camera = replace(camera, replaced_lens=stated.lens, readout_time_s=0.025, verdict="good")
    parameters = {
        "focal_length_px": ParameterResult(370.0, 380.0, 0.5, is_estimated=True),
        "k1": ParameterResult(0.0, 0.0, math.inf, is_estimated=False),
        "readout_time_s": ParameterResult(None, 0.025, 0.002, is_estimated=True),
    }
    result = CameraResult("good", ("evidence",), assumptions=(ASSUMPTION,), parameters=parameters)
    return Calibration(
        replace(truth, cameras={"front": camera}),
        replace(truth, cameras={"front": stated}),
        {"front": result},
        Settings(),
        {"front": Preview("0", street.load_image(0, "front"), street.frames[0].scan().points)},
        motion=MotionResult("scans", 10.0, (8.0, 13.0), 1.0, 0.015, 0.002),
    )


def test_the_terminal_shows_the_sensor_model(cli, calibration, monkeypatch):
    calls = []
    monkeypatch.setattr(calibnet, "calibrate", lambda *args: calls.append(args) or calibration)
    status, text = cli("calibrate", "drive", "--intrinsics", "fixed")
    assert (status, calls[0][3].intrinsics) == (0, "fixed")
    assert [expected for expected in EXPECTED_TEXTS if expected not in text] == []
    assert "k1" not in text


def test_the_files_hold_the_sensor_model(calibration):
    files = render_calibration_files(calibration)
    assert ASSUMPTION not in files["report.html"]
    assert [text for text in EXPECTED_TEXTS if text not in unescape(files["report.html"])] == []
    document = json.loads(files["result.json"])
    camera = document["cameras"]["front"]
    focal_length = camera["parameters"]["focal_length_px"]
    assert (focal_length["change"], round(focal_length["change_percent"], 2)) == (10, 2.7)
    assert (camera["lens"]["intrinsics"][0], camera["replaced_lens"]["intrinsics"][0]) == (380, 370)
    assert (camera["readout_time_s"], camera["assumptions"]) == (0.025, [ASSUMPTION])
    assert camera["parameters"]["k1"]["sigma"] is None
    assert (document["motion"]["time_offset_s"], document["promise"]["projection_deg"]) == (
        0.015,
        0.25,
    )


def test_wandb_gets_the_sensor_model(calibration, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(tracking, "log_run", lambda *args: calls.append(args))
    tracking.log_calibration("project", tmp_path, calibration, [])
    metrics, tables = calls[0][4:6]
    assert metrics["front/focal_length_px/change_percent"] == pytest.approx(100 * 10 / 370)
    assert (metrics["front/readout_time_s"], metrics["shared_time_offset_s"]) == (0.025, 0.015)
    assert tables["assumptions"].rows == [["front", ASSUMPTION]]


def test_each_overlay_uses_the_lens_of_its_pose(calibration):
    overlays = draw_before_and_after(calibration, "front")
    expected = draw_before_and_after(replace(calibration, guess=calibration.rig), "front")["Before"]
    np.testing.assert_array_equal(overlays["After"], expected)
    assert (overlays["Before"] != expected).any()
