"""`calibnet check`."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import calibnet
from benchmarks.bag_writing import open_bag_writer
from calibnet import Rig, Settings
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.geometry.rig import KnownPair, Lidar
from calibnet.results import LidarResult
from calibnet.validation.verification import verify_calibration
from tests.helpers import MinimalMatcher, assert_near, select_camera
from tests.recordings.small_bags import make_mount


def test_a_moved_camera_is_wrong_and_the_new_rig_keeps_all_statements(
    cli, street, street_directory
):
    front, left = street.rig.require_calibrated_poses().values()
    moved_left = poses.displaced(left, torch.zeros(3), torch.tensor([0, 0, 0.2]))
    cameras = {
        "front": replace(street.rig.cameras["front"], fixed=True),
        "left": replace(
            street.rig.cameras["left"],
            camera_from_lidar=moved_left,
            position_m=(0.1, 0.3, -0.2),
            position_sigma_m=0.01,
        ),
    }
    pair = KnownPair("front", "left", left @ poses.inverse(front), 0.01, 0.1)
    Path("moved.yaml").write_text(format_rig(Rig(cameras, (pair,))))
    status, text = cli("check", street_directory, "--rig", "moved.yaml", "--out", "out")
    assert (status, "front is right" in text, "left is wrong" in text) == (1, True, True)
    assert '"passed": false' in Path("out/check.json").read_text()
    rig = calibnet.read_rig("out/rig.yaml")
    assert rig.cameras["front"].fixed
    assert rig.cameras["left"].position_m == pytest.approx((0.1, 0.3, -0.2))
    torch.testing.assert_close(rig.pairs[0].second_from_first, pair.second_from_first)
    torch.testing.assert_close(rig.require_calibrated_poses()["front"], front)
    assert_near(rig.require_calibrated_poses(), street.rig.require_calibrated_poses(), 0.03, 0.1)


def test_a_fixed_camera_is_checked_too(street):
    truth = street.rig.require_calibrated_poses()["left"]
    rotated = poses.displaced(truth, torch.tensor([0, 0, 1.0]), torch.zeros(3))
    rig = Rig({"left": replace(street.rig.cameras["left"], camera_from_lidar=rotated, fixed=True)})
    result = calibnet.check(street, rig, matchers=[MinimalMatcher(truth)])
    assert result.cameras["left"].status == "wrong"
    assert_near(
        result.calibration.rig.require_calibrated_poses(),
        street.rig.require_calibrated_poses(),
        0.001,
        0.01,
    )


def test_too_few_frames_are_inconclusive(street):
    result = calibnet.check(select_camera(street, "front"), settings=Settings(frames=2))
    assert (result.passed, result.cameras["front"].status) == (False, "unknown")


def test_a_series_names_each_recording_and_outlasts_an_unreadable_one(cli, street, monkeypatch):
    recording = select_camera(street, "left")
    truth = recording.rig.require_poses()["left"]
    stated = poses.displaced(truth, torch.zeros(3), torch.tensor([0, 0, 0.2]))
    Path("bags").mkdir()
    for name, pose, start_s in [("a", stated, 86400), ("c", truth, 0)]:
        with open_bag_writer(Path(f"bags/{name}.bag")) as bag:
            bag.write_rig(recording.rig.with_poses({"left": pose}))
            bag.write_frames(recording, range(len(recording.frames)), start_s)
    Path("bags/b.bag").write_bytes(b"#ROSBAG V2.0\n")
    monkeypatch.setattr(
        calibnet, "check", partial(calibnet.check, matchers=[MinimalMatcher(truth)])
    )
    status, text = cli("check", "bags", "--out", "out", "--motion", "off")
    assert status == 1
    assert re.search(r"c.bag +2023-11-14 22:13 +left +right +0.00 / 0.000", text)
    assert re.search(r"a.bag +2023-11-15 22:13 +left +wrong +20.00 / 0.000", text)
    document = json.loads(Path("out/check.json").read_text())
    first, second, unreadable = document["recordings"]
    assert (document["passed"], first["passed"], first["name"]) == (False, True, "bags/c.bag")
    assert (unreadable["passed"], "damaged" in unreadable["error"]) == (False, True)
    assert second["date"] == "2023-11-15T22:13:20+00:00"
    assert second["cameras"]["left"]["drift_xyz_m"] == pytest.approx([-0.2, 0, 0], abs=1e-3)
    own_document = json.loads(Path("out", second["directory"], "check.json").read_text())
    assert own_document["cameras"] == second["cameras"]
    assert cli("check", "bags/b.bag", "absent")[0] == 2


def test_an_interrupted_series_has_not_passed(street):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibnet.check([street], out="out", progress=interrupt, matchers=[MinimalMatcher(None)])
    assert json.loads(Path("out/check.json").read_text())["passed"] is False


def test_further_lidars_are_checked():
    existing = Rig({}, lidars={name: Lidar(make_mount(1)) for name in ("a", "b", "c")})
    good = LidarResult("good", ("evidence",), (0.01,) * 3, (0.02,) * 3)
    calibration = calibnet.Calibration(
        existing.with_lidar_poses({"a": make_mount(1.01), "b": make_mount(1, 0.3)}),
        existing,
        {},
        Settings(),
        lidars={"a": good, "b": good, "c": LidarResult("failed", ("no overlap",))},
    )
    result = verify_calibration(existing, calibration)
    assert [lidar.status for lidar in result.lidars.values()] == ["right", "wrong", "unknown"]
    assert (result.passed, result.lidars["b"].drift_xyz_m) == (False, [0, 0.3, 0])
