"""Further LiDARs, against exact simulated truth."""

import json
from dataclasses import replace

import pytest

import calibnet
from benchmarks.bag_writing import write_bag
from calibnet import Rig, Settings, read_rig
from calibnet.geometry import rig
from calibnet.output.files import render_calibration_files
from calibnet.recordings.recording import LidarScans
from calibnet.simulation.drives import Route, WindingRoute, drive
from calibnet.simulation.recordings import mounted
from tests.calibration.vehicles import (
    FRONT,
    LENS,
    REAR,
    SPINNING,
    BareRoute,
    ExactMatcher,
    assert_lidar_near,
    blank_images,
    calibrate,
    make_guess,
    make_sector_scanner,
    mount_lidar,
)
from tests.helpers import assert_near

CORNER = mount_lidar((0.8, 0.6, -0.3), (2, 6, 40))
BACKWARD = mount_lidar((-1.0, 0.1, -0.1), (1, 3, 178))


def record_standing(truth, reference, scanners, frames=6, route=None):
    matcher = ExactMatcher({})
    recording = drive(
        truth, reference, route, frames, 3, standing=True, scan_interval_s=1.0, scanners=scanners
    )
    return matcher.add_recording(recording), matcher


def test_a_camera_that_only_a_further_lidar_covers_is_calibrated_through_it(tmp_path):
    truth = Rig({"front": FRONT, "rear": REAR}, lidars={"rear": CORNER})
    recording, matcher = record_standing(truth, make_sector_scanner(120), {"rear": SPINNING})
    result = calibrate(recording, make_guess(truth), matcher)

    assert result.trusted
    assert_lidar_near(result, truth, "rear")
    assert_near(result.rig.get_poses(), truth.get_poses(), 0.02, 0.1)
    assert result.lidars["rear"].cameras == ("front", "rear")
    assert "through LiDAR rear" in result.cameras["rear"].reasons[1]
    assert [preview.lidar for preview in result.list_previews("front")] == [None] * 4 + ["rear"]
    files = render_calibration_files(result)
    assert json.loads(files["result.json"])["lidars"]["rear"]["verdict"] == "good"
    (tmp_path / "rig.yaml").write_text(files["rig.yaml"], "utf-8")
    assert read_rig(tmp_path / "rig.yaml").lidars["rear"].verdict == "good"


def test_lidars_that_fail_leave_the_cameras_unchanged():
    truth = Rig({"front": FRONT}, lidars={"apart": BACKWARD})
    scanner = make_sector_scanner(90)
    recording, matcher = record_standing(truth, scanner, {"apart": scanner})
    guess = make_guess(truth).with_lidars({"absent": rig.Lidar()})
    result = calibrate(recording, guess, matcher)
    alone = calibrate(recording, guess.select_lidars([]), matcher)

    assert [item.verdict for item in result.lidars.values()] == ["failed", "failed"]
    assert "no scan of LiDAR absent" in result.lidars["absent"].reasons[0]
    assert result.rig.get_lidar_poses()["apart"].equal(guess.get_lidar_poses()["apart"])
    assert not result.rig.lidars["apart"].calibrated
    assert alone.trusted
    assert not result.trusted
    assert result.cameras == alone.cameras
    assert result.rig.get_poses()["front"].equal(alone.rig.get_poses()["front"])


@pytest.mark.slow
def test_a_camera_locates_a_lidar_that_shares_no_view_with_the_reference():
    lidars = {"side": mount_lidar((0, 0.3, 0), (0, 0, 75))}
    truth = Rig({"between": mounted(LENS, (0.1, 0.1, -0.2), 38)}, lidars=lidars)
    scanner = make_sector_scanner(60)
    recording, matcher = record_standing(truth, scanner, {"side": scanner})
    result = calibrate(recording, make_guess(truth), matcher)

    assert_lidar_near(result, truth, "side")
    assert result.lidars["side"].cameras == ("between",)


@pytest.mark.slow
def test_a_lidar_is_registered_through_another():
    truth = Rig({"front": FRONT}, lidars={"rear": BACKWARD, "corner": CORNER})
    scanner = make_sector_scanner(110)
    recording, matcher = record_standing(truth, scanner, {"rear": scanner, "corner": SPINNING})
    result = calibrate(recording, make_guess(truth), matcher)

    assert result.trusted
    assert "to LiDAR corner" in result.lidars["rear"].reasons[0]
    assert_lidar_near(result, truth, "rear")


def test_a_lidar_that_overlaps_only_through_motion_gets_its_pose_and_time_offset():
    truth = Rig({"front": FRONT}, lidars={"rear": replace(BACKWARD, time_offset_s=0.02)})
    recording = drive(
        truth,
        make_sector_scanner(200),
        WindingRoute(first_turn_m=25),
        frames=42,
        scanners={"rear": make_sector_scanner(120)},
        scan_phases_s={"rear": 0.03},
    )
    result = calibrate(blank_images(recording), make_guess(truth))

    assert result.lidars["rear"].verdict == "good"
    assert_lidar_near(result, truth, "rear")
    assert result.rig.lidars["rear"].time_offset_s == pytest.approx(0.02, abs=0.002)


@pytest.mark.parametrize(
    "has_walls",
    [pytest.param(False, marks=pytest.mark.slow, id="ground"), pytest.param(True, id="corridor")],
)
def test_a_scene_that_leaves_a_direction_free_is_never_good(has_walls):
    truth = Rig({"front": FRONT}, lidars={"corner": CORNER})
    recording, _ = record_standing(
        truth, SPINNING, {}, route=BareRoute(weave_m=0, has_walls=has_walls)
    )
    result = calibrate(blank_images(recording), make_guess(truth)).lidars["corner"]

    assert result.verdict == "weak"
    assert "translation along its x is unconstrained" in result.reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("is_stated", [False, True])
def test_a_constant_velocity_needs_a_stated_time_offset(is_stated):
    truth = Rig({"front": FRONT}, lidars={"corner": replace(CORNER, time_offset_s=0.03)})
    recording = drive(truth, SPINNING, Route((10, 10), weave_m=0), frames=24)
    guess = make_guess(truth)
    if is_stated:
        lidar = replace(guess.lidars["corner"], time_offset_s=0.03, time_offset_sigma_s=0.001)
        guess = guess.with_lidars({"corner": lidar})
    result = calibrate(blank_images(recording), guess)

    assert result.lidars["corner"].verdict == ("good" if is_stated else "weak")
    if is_stated:
        assert_lidar_near(result, truth, "corner")
        assert "time offset is 30.0 ms" in result.lidars["corner"].assumptions[0]
    else:
        assert "constant velocity" in result.lidars["corner"].reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("guess_lidar", [rig.Lidar(), BACKWARD], ids=["no guess", "wrong guess"])
def test_a_lidar_without_a_usable_guess_is_searched_for(guess_lidar):
    truth = Rig({"front": FRONT}, lidars={"corner": CORNER})
    recording, _ = record_standing(truth, SPINNING, {})
    result = calibrate(blank_images(recording), truth.with_lidars({"corner": guess_lidar}))

    assert result.lidars["corner"].verdict == "good"
    assert_lidar_near(result, truth, "corner")


@pytest.mark.slow
def test_scans_of_another_place_fail():
    truth = Rig({"front": FRONT}, lidars={"corner": CORNER})
    recording, _ = record_standing(truth, SPINNING, {})
    other = drive(truth, SPINNING, frames=6, seed=4, standing=True, scan_interval_s=1.0)
    recording = replace(recording, lidars={"corner": LidarScans(other.lidars["corner"].frames)})

    assert calibrate(blank_images(recording), truth).lidars["corner"].verdict == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("point_order", ["firing", "azimuth"])
def test_scans_without_point_times_are_deskewed(point_order):
    truth = Rig({"front": FRONT}, lidars={"corner": replace(CORNER, time_offset_s=-0.02)})
    scanner = replace(SPINNING, point_times=False, point_order=point_order, start_deg=100)
    recording = drive(truth, SPINNING, WindingRoute(), 50, scanners={"corner": scanner})
    result = calibrate(blank_images(recording), make_guess(truth), frames=10)

    assert_lidar_near(result, truth, "corner")
    assert result.lidars["corner"].time_offset_s == pytest.approx(-0.02, abs=0.002)


@pytest.mark.slow
def test_a_parked_rig_in_a_bag_calibrates_its_second_lidar_and_fails_a_planar_one(tmp_path):
    truth = Rig({"front": FRONT}, lidars={"corner": CORNER, "planar": BACKWARD})
    scanners = {"planar": replace(SPINNING, beams=1, elevation_deg=(0, 0))}
    recording = drive(truth, SPINNING, Route((0, 0)), frames=4, scanners=scanners)
    write_bag(blank_images(recording).with_rig(make_guess(truth)), tmp_path / "parked.bag")
    settings = Settings(lidar="/points")
    result = calibnet.calibrate(
        tmp_path / "parked.bag", None, tmp_path / "out", settings, matchers=[ExactMatcher({})]
    )

    stored_rig = read_rig(tmp_path / "out/rig.yaml")
    assert {n: lidar.verdict for n, lidar in stored_rig.lidars.items()} == {
        "corner": "good",
        "planar": "failed",
    }
    assert_lidar_near(result, truth, "corner")
