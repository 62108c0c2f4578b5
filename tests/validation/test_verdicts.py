"""A wrong or unproven calibration is never `good`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import calibnet
from benchmarks.accuracy import scale_focal_length
from benchmarks.problems import make_problem
from calibnet import Camera, Matches, Pinhole, Rig, Settings
from calibnet.calibration.pipeline import calibrate_recording, refine_matches
from calibnet.geometry import poses
from calibnet.motion.deskewing import SweepModel, make_straight_motion
from calibnet.simulation.recordings import mounted, simulate
from tests.helpers import perturb_rig, replace_frames, select_camera


@pytest.fixture
def front(street):
    return perturb_rig(select_camera(street, "front"), 0.2, 5)


def calibrate_front(recording):
    return calibnet.calibrate(recording).cameras["front"]


def add_motion_distortion(recording, speed_m_s):
    def load_scan(index):
        scan, motion = recording.frames[index].scan(), make_straight_motion(-speed_m_s)
        return replace(scan, points=SweepModel().deskew_scan(scan, motion).points)

    return replace_frames(recording, lambda index: {"scan": lambda: load_scan(index)})


def test_the_unmodified_recording_is_good(front):
    result = calibnet.calibrate(front)
    assert result.trusted
    assert result.rig.cameras["front"].lens == front.rig.cameras["front"].lens
    assert any("stationary" in text for text in result.cameras["front"].assumptions)


@pytest.mark.slow
def test_shuffled_images_fail_and_keep_the_guess(front):
    result = calibnet.calibrate(
        replace_frames(front, lambda i: {"images": front.frames[i - 3].images})
    )
    assert result.cameras["front"].verdict == "failed"
    assert torch.equal(result.rig.require_poses()["front"], front.rig.require_poses()["front"])
    with pytest.raises(calibnet.InputError, match="not calibrated"):
        result.rig.require_calibrated_poses()


def test_a_blind_camera_fails_alone(street):
    black = {"left": lambda: torch.zeros(3, 224, 512, dtype=torch.uint8)}
    result = calibnet.calibrate(
        replace_frames(street, lambda i: {"images": street.frames[i].images | black})
    )
    assert [camera.verdict for camera in result.cameras.values()] == ["good", "failed"]
    assert "its images are blank" in result.cameras["left"].reasons[0]


@pytest.mark.slow
def test_a_bare_ground_plane(front):
    assert calibrate_front(simulate(front.rig, layout="ground", frames=7)).verdict != "good"


def test_a_parked_rig_has_one_view(front):
    result = calibrate_front(replace(front, frames=[front.frames[4]] * 100))
    assert (result.verdict, result.frames) == ("weak", 1)
    assert "only 1 different view" in result.reasons[0]


def test_a_wrong_focal_length_in_the_papers_procedure(front):
    settings = Settings(procedure="paper")
    [result] = calibnet.calibrate(
        scale_focal_length(front, 0.98), settings=settings
    ).cameras.values()
    assert result.verdict != "good"
    assert any("another focal length" in reason for reason in result.reasons)


@pytest.mark.parametrize("speed_m_s", [12])
def test_scans_with_motion_distortion(front, speed_m_s):
    result = calibrate_front(add_motion_distortion(front, speed_m_s))
    assert result.verdict == "weak"
    assert "motion" in " ".join(result.reasons)
    assert not result.parameters["cx_px"].is_estimated


def test_images_taken_long_after_their_scans(front):
    result = calibrate_front(
        replace_frames(
            front, lambda i: {"lidar_stamp_s": i, "camera_stamps_s": {"front": i + 0.03}}
        )
    )
    assert result.verdict == "weak"
    assert "30 ms" in result.reasons[0]


@pytest.mark.parametrize("procedure", ["rounds", "paper"])
def test_a_matcher_that_only_agrees_with_the_pose_it_is_shown(front, procedure):
    class EchoMatcher:
        wide, label_sigma = False, (0, 0)

        def match(self, view, pose):
            pixels, is_visible = view.lens.observe(poses.transform(pose, view.scan.points))
            ones = torch.ones(len(pixels))
            return Matches(view.scan.points, pixels, ones, ones.long() * view.frame)[is_visible]

    result = calibrate_recording(front, [EchoMatcher()], Settings(procedure=procedure))
    assert result.cameras["front"].agreement == 1
    assert result.cameras["front"].verdict != "good"


def refine_camera(camera):
    rig = Rig({"a": Camera(camera.lens, torch.tensor(camera.start))})
    return refine_matches({"a": camera.build_matches()}, rig, Settings())


def test_sigmas_match_the_scatter_even_when_each_frame_has_its_own_bias():
    errors, sigmas = [], []
    for seed in range(30):
        [camera] = make_problem([1500], seed)
        camera.pixels += np.random.default_rng(seed).normal(0, 0.7, (10, 2))[camera.frame]
        result = refine_camera(camera)
        twist = poses.log(
            result.rig.require_calibrated_poses()["a"] @ poses.inverse(torch.tensor(camera.truth))
        )
        errors.append([*twist[:3].rad2deg(), *twist[3:]])
        sigmas.append([*result.cameras["a"].sigma_deg, *result.cameras["a"].sigma_m])
    ratios = np.sqrt(np.mean(np.square(errors), 0) / np.mean(np.square(sigmas), 0))
    assert ratios.min() > 0.6
    assert ratios.max() < 1.6


def test_distant_points_do_not_constrain_the_position():
    [camera] = make_problem([600], start_m=0.5)
    centre = np.linalg.inv(camera.truth)[:3, 3]
    camera.points = centre + 60 * (camera.points - centre)
    result = refine_camera(camera).cameras["a"]
    assert result.verdict != "good"
    assert min(result.sigma_m) > 0.03


def test_a_camera_that_moves_halfway_through():
    [camera] = make_problem([3000])
    camera.pixels[camera.frame >= 5, 0] += 15
    assert refine_camera(camera).cameras["a"].verdict != "good"


@pytest.mark.parametrize(("yaw_deg", "speed_m_s"), [(130, 3.5)])
def test_a_lone_side_camera_on_a_slow_drive(yaw_deg, speed_m_s):
    camera = mounted(Pinhole(768, 352, 560.0, 560.0, 380.0, 170.0), (0.1, 0.2, -0.3), yaw_deg)
    stationary = simulate(Rig({"side": camera}), frames=12, seed=3)
    result = calibnet.calibrate(add_motion_distortion(stationary, speed_m_s))
    assert result.cameras["side"].verdict == "weak"
    assert "motion" in " ".join(result.cameras["side"].reasons)
