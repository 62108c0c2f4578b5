"""Camera pairs, and what the rig file states."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import calibnet
from benchmarks.pairs import calibrate_without_lidar_matches
from benchmarks.problems import make_problem
from calibnet import Camera, Pinhole, Rig, Settings
from calibnet.calibration.pipeline import refine_matches
from calibnet.estimation import stereo_constraints
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.geometry.rig import KnownPair
from calibnet.simulation.recordings import mounted, simulate
from tests.helpers import LENSES, assert_near, perturb_rig


@pytest.fixture(scope="module")
def stereo():
    rig = Rig(
        {
            "a": mounted(Pinhole(512, 224, 400.0, 400.0, 250.0, 105.0), (0.3, 0.2, -0.2)),
            "b": mounted(LENSES["plumb_bob"].crop(60, 90, 512, 224), (0.3, -0.3, -0.2), -12),
        }
    )
    return simulate(rig, frames=8, seed=5)


def get_relative_pose(estimates):
    return {"": estimates["b"] @ poses.inverse(estimates["a"])}


@pytest.mark.slow
def test_overlapping_cameras_agree_in_any_order(stereo):
    start = perturb_rig(stereo, 0.3, 10)
    result, reverse = (
        calibnet.calibrate(start, start.rig.select_cameras(order)) for order in ("ab", "ba")
    )
    [pair] = result.pairs
    assert (result.trusted, pair.verdict, pair.matches > 1000) == (True, "good", True)
    assert_near(
        get_relative_pose(result.rig.require_calibrated_poses()),
        get_relative_pose(stereo.rig.require_calibrated_poses()),
        0.006,
        0.025,
    )
    assert_near(
        reverse.rig.require_calibrated_poses(), result.rig.require_calibrated_poses(), 0.001, 0.005
    )


def test_a_camera_without_lidar_matches_is_located_through_its_neighbour(stereo):
    result = calibrate_without_lidar_matches(perturb_rig(stereo, 1, 20), "b")
    assert result.cameras["b"].verdict == "good"
    assert "shared with a" in result.cameras["b"].reasons[0]
    assert_near(
        get_relative_pose(result.rig.require_calibrated_poses()),
        get_relative_pose(stereo.rig.require_calibrated_poses()),
        0.01,
        0.05,
    )


@pytest.mark.parametrize("scale", [1.01, 1.03, pytest.param(1.2, marks=pytest.mark.slow)])
def test_a_neighbour_does_not_validate_a_wrong_focal_length(stereo, scale):
    b = stereo.rig.cameras["b"]
    wrong = replace(b, lens=replace(b.lens, fx=scale * b.lens.fx, fy=scale * b.lens.fy))
    result = calibrate_without_lidar_matches(
        stereo.with_rig(Rig({**stereo.rig.cameras, "b": wrong})), "b"
    )
    assert result.cameras["b"].verdict != "good"
    assert_near(
        {"a": result.rig.get_poses()["a"]}, stereo.rig.require_calibrated_poses(), 0.03, 0.1
    )


def test_a_tracker_that_only_reproduces_its_start_validates_nothing(stereo, monkeypatch):
    def echo_patches(first, second, first_from_scan, second_from_scan, cache):
        points = first.scan.points[::20]
        pixels, is_visible = second.lens.observe(poses.transform(second_from_scan, points))
        ones = torch.ones(len(points))
        matches = calibnet.Matches(points, pixels, ones, ones.long() * first.frame)[is_visible]
        return matches, len(matches)

    monkeypatch.setattr(stereo_constraints, "match_patches", echo_patches)
    result = calibrate_without_lidar_matches(stereo, "b")
    assert [camera.verdict for camera in result.cameras.values()] == ["good", "weak"]
    assert result.cameras["b"].reasons[0].startswith("half of the frames, solved alone")


@pytest.fixture
def problem():
    """Camera b sees only distant points, which constrain its position poorly."""
    a, b = make_problem([1500, 600])
    centre = np.linalg.inv(b.truth)[:3, 3]
    b.points = centre + 60 * (b.points - centre)
    truth = {"a": torch.tensor(a.truth), "b": torch.tensor(b.truth)}
    rig = Rig(
        {"a": Camera(a.lens, torch.tensor(a.start)), "b": Camera(b.lens, torch.tensor(b.start))}
    )

    def refine_rig(pairs=(), **changes):
        cameras = {
            name: replace(camera, **changes.get(name, {})) for name, camera in rig.cameras.items()
        }
        stated = parse_rig(format_rig(Rig(cameras, tuple(pairs))))
        return refine_matches({"a": a.build_matches(), "b": b.build_matches()}, stated, Settings())

    return refine_rig, truth


def test_a_stated_position_or_pair_constrains_what_the_data_do_not(problem):
    refine_rig, truth = problem
    unconstrained = refine_rig()
    assert poses.distance(unconstrained.rig.require_calibrated_poses()["b"], truth["b"])[0] > 0.05
    position = {
        "position_m": tuple(truth["b"].inverse()[:3, 3].tolist()),
        "position_sigma_m": 0.003,
    }
    for result in (
        refine_rig(b=position),
        refine_rig([KnownPair("a", "b", get_relative_pose(truth)[""], 0.002, 0.01)]),
    ):
        assert_near(result.rig.require_calibrated_poses(), truth, 0.01, 0.03)
        assert max(result.cameras["b"].sigma_m) < 0.01 < min(unconstrained.cameras["b"].sigma_m)


def test_a_fixed_camera_stays_exactly(problem):
    refine_rig, truth = problem
    result = refine_rig(a={"camera_from_lidar": truth["a"], "fixed": True})
    assert result.cameras["a"].verdict == "good"
    assert_near({"a": result.rig.require_calibrated_poses()["a"]}, truth, 1e-9, 1e-6)


def test_a_contradicted_statement_is_named_and_ignored(problem):
    refine_rig, truth = problem
    wrong_pose = poses.displaced(truth["a"], torch.tensor([0, 1.0, 0]), torch.tensor([0.2, 0, 0]))
    position = {
        "position_m": tuple(wrong_pose.inverse()[:3, 3].tolist()),
        "position_sigma_m": 0.003,
    }
    pair = KnownPair("a", "b", truth["b"] @ wrong_pose.inverse(), 0.002, 0.01)
    for result, name, message in (
        (refine_rig(a=position), "a", "position_m by 20"),
        (refine_rig([pair]), "b", "the rig file's pairs"),
    ):
        assert result.cameras[name].verdict == "weak"
        assert message in result.cameras[name].reasons[0]
        assert_near({"a": result.rig.require_calibrated_poses()["a"]}, truth, 0.01, 0.03)
    fixed_result = refine_rig(a={"camera_from_lidar": wrong_pose, "fixed": True})
    assert (fixed_result.cameras["a"].verdict, fixed_result.moved("a")[0] < 1e-9) == ("weak", True)
    assert "held fixed" in fixed_result.cameras["a"].reasons[0]


def test_a_pair_comes_from_the_guess_only_if_the_file_says_so(stereo):
    text = format_rig(stereo.rig)
    assert parse_rig(text).pairs == ()
    [pair] = parse_rig(
        text
        + "pairs: [{first: a, second: b, second_from_first: guess, sigma_m: 0.01, sigma_deg: 0.1}]"
    ).pairs
    torch.testing.assert_close(
        pair.second_from_first, get_relative_pose(stereo.rig.require_calibrated_poses())[""]
    )
    with pytest.raises(calibnet.InputError, match="sigma_m"):
        parse_rig(text + "pairs: [{first: a, second: b, second_from_first: guess}]")
