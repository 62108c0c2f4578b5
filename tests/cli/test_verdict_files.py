"""No command leaves a guess that passes for a calibration."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import calibnet
from calibnet.formats.rig_writing import format_rig
from calibnet.output.exports import EXPORTS
from calibnet.output.files import write_outputs
from tests.helpers import perturb_rig, select_camera


def write_rig(path, rig, **verdicts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(format_rig(rig.with_verdicts(verdicts)))
    return path


def read_verdicts(path):
    cameras = yaml.safe_load(Path(path).read_text())["cameras"]
    return {name: camera.get("verdict") for name, camera in cameras.items()}


def test_a_weak_result_stays_weak_wherever_it_is_copied(cli, street):
    guess = select_camera(street, "front").rig.with_verdicts({"front": "good"})
    calibnet.calibrate(street, guess, "result", calibnet.Settings(frames=2))
    assert read_verdicts(shutil.copy("result/rig.yaml", "robot.yaml")) == {"front": "weak"}
    for export_format in EXPORTS:
        status, text = cli(
            "export", "robot.yaml", "--format", export_format, "--out", export_format
        )
        assert (status, "front (weak)" in text) == (1, True)
        for path in Path(export_format).iterdir():
            assert ("NOT CONFIRMED" in path.read_text()) == (export_format != "kitti")


def test_export_can_leave_out_a_failed_camera(cli, street):
    write_rig("rig.yaml", street.rig, front="good", left="failed")
    assert cli("export", "rig.yaml", "--format", "urdf")[0] == 2
    assert cli("export", "rig.yaml", "--format", "urdf", "--cameras", "front")[0] == 0


def test_a_verdict_does_not_survive_another_pose(cli, street):
    rig = street.rig.with_verdicts({"front": "good", "left": "good"})
    moved = perturb_rig(street.with_rig(rig), 0.1, 1).rig
    assert {camera.verdict for camera in moved.cameras.values()} == {"guess"}
    document = yaml.safe_load(format_rig(rig))
    document["cameras"]["left"]["camera_from_lidar"][0][3] += 0.05
    Path("edited.yaml").write_text(yaml.safe_dump(document))
    status, text = cli("export", "edited.yaml", "--format", "urdf")
    assert (status, text.endswith(": left (guess)\n")) == (1, True)


@pytest.mark.parametrize("command", ["inspect", "monitor"])
def test_a_result_is_never_replaced_by_a_guess(cli, street, street_directory, command):
    text = Path(write_rig("result/rig.yaml", street.rig, front="good")).read_text()
    Path("result/result.json").write_text("{}")
    status, output = cli(command, street_directory, "--out", "result")
    assert (status, "holds a calibration" in output) == (2, True)
    assert Path("result/rig.yaml").read_text() == text


def test_a_draft_is_a_guess(cli, street_directory):
    assert cli("inspect", street_directory, "--out", "draft")[0] == 0
    status, text = cli("export", "draft", "--format", "ros2")
    assert (status, "front (guess), left (guess)" in text) == (1, True)


def test_a_rig_without_verdicts_takes_them_only_from_its_own_result(cli, street):
    poses = street.rig.require_poses()
    entry = {"verdict": "good", "camera_from_lidar": poses["front"].tolist()}
    write_rig("result/rig.yaml", street.rig)
    Path("result/result.json").write_text(json.dumps({"cameras": dict.fromkeys(poses, entry)}))
    status, text = cli("export", "result", "--format", "urdf")
    assert (status, text.endswith(": left (guess)\n")) == (1, True)


def test_monitor_does_not_vouch_for_a_camera_that_it_did_not_confirm(street):
    rig = street.rig.with_verdicts({"front": "good", "left": "guess"})
    calibnet.monitor(replace(street, frames=street.frames[:2]), rig, "out")
    assert read_verdicts("out/rig.yaml") == {"front": "weak", "left": "guess"}


def test_a_check_does_not_outlive_its_rig():
    write_outputs({"rig.yaml": "old", "check.json": "passed"}, Path("out"))
    write_outputs({"rig.yaml": "new"}, Path("out"))
    assert [str(path) for path in Path("out").rglob("check.json")] == ["out/previous-1/check.json"]


def test_a_wandb_project_is_validated_before_the_work(cli, street_directory):
    status, text = cli("calibrate", street_directory, "--wandb", "team/project")
    assert (status, text.count("\n"), "WANDB_ENTITY" in text) == (2, 1, True)
    assert not Path("calibration").exists()
