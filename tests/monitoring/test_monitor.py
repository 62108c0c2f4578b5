import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import calibnet
from calibnet import MonitorThresholds, Pinhole, Rig, Settings
from calibnet.geometry import poses
from calibnet.recordings import rig_folder
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Lidar
from tests.helpers import MinimalMatcher, assert_near, replace_frames, select_camera

LENS = Pinhole(448, 192, 360.0, 360.0, 222.0, 92.0)
RIG = Rig({"front": mounted(LENS, (0.3, 0, -0.2)), "left": mounted(LENS, (0, 0.3, -0.2), 70)})
LIDAR = Lidar(48, columns=1024)


def test_an_extrinsic_change_is_reported_for_its_camera_and_settles(cli):
    pose = poses.displaced(
        RIG.require_calibrated_poses()["left"], torch.tensor([0.3, 0.4, 0]), torch.zeros(3)
    )
    changed_rig = RIG.with_poses({"left": pose})
    recording = drive(
        RIG, LIDAR, frames=56, seed=2, mounting=lambda i: changed_rig if i >= 18 else RIG
    )
    rig_folder.write_rig_folder(recording, Path("drive"))
    status, text = cli("monitor", "drive", "--wandb", "project")
    events = map(json.loads, Path("monitoring/monitor.jsonl").read_text().splitlines())
    moved, settled = (event for event in events if event["kind"] != "steady")
    assert (status, moved["camera"]) == (1, "left")
    assert (moved["kind"], settled["kind"]) == ("moved", "settled")
    assert 18 < moved["frame"] <= 48
    assert settled["moved_deg"] == pytest.approx(0.5, abs=0.15)
    assert "left moved by about" in text
    assert_near(
        calibnet.read_rig("monitoring/rig.yaml").require_calibrated_poses(),
        changed_rig.require_calibrated_poses(),
        0.05,
        0.15,
    )
    assert list(Path("monitoring/wandb").glob("offline-run-*/*.wandb"))


def test_a_camera_whose_images_stop_is_named(cli, street):
    front = select_camera(street, "front")
    frames = [replace(frame, name=f"{index:02}") for index, frame in enumerate(front.frames * 3)]
    rig_folder.write_rig_folder(replace(front, frames=frames), Path("drive"))
    for index in range(19, 30):
        Path(f"drive/cameras/front/{index}.jpg").unlink()
    status, text = cli("monitor", "drive")
    kinds = [
        json.loads(line)["kind"]
        for line in Path("monitoring/monitor.jsonl").read_text().splitlines()
    ]
    assert (status, kinds) == (1, ["steady", "steady", "blind"])
    assert "front cannot be monitored: its images have stopped" in text
    assert "No camera moved" not in text


@pytest.mark.parametrize(
    ("get_changes", "reason"),
    [
        (lambda i: {}, None),
        (lambda i: {"images": {}} if i % 5 else {}, None),
        (lambda i: {"images": {}} if 20 <= i < 32 else {}, "recovers"),
        (lambda i: {"lidar_stamp_s": i / 10} if i >= 40 else {}, "motion is unknown"),
        (lambda i: {"scan": lambda: calibnet.Scan(torch.zeros(0, 3))} if i >= 40 else {}, "scans"),
    ],
    ids=["undisturbed", "slow camera", "interruption", "odometry fails", "scans stop"],
)
def test_a_steady_result_expires(street, get_changes, reason):
    front = select_camera(street, "front")
    frames = [replace(frame, scan=lambda f=frame: f.scan()[::5]) for frame in front.frames]
    frames = [frames[3 * index % 10] for index in range(53)]
    if reason is None:  # every fifth frame would repeat two viewpoints
        frames = [frames[index + index // 5 % 4] for index in range(48)]
    recording = replace_frames(replace(front, frames=frames), get_changes)
    result = calibnet.monitor(
        recording, matchers=[MinimalMatcher(front.rig.require_calibrated_poses()["front"])]
    )
    assert result.undisturbed == (reason in (None, "recovers"))
    assert [event.kind for event in result.alarms] == ["blind"] * (reason is not None)
    if not result.undisturbed:
        assert result.unmonitored == ["front"]
        assert reason in result.alarms[0].reason


def test_a_stated_readout_time_is_applied():
    camera = replace(RIG.cameras["left"], readout_time_s=0.04)
    recording = drive(Rig({"left": camera}), LIDAR, frames=18, seed=2, readouts_s={"left": 0.04})
    monitor, events = calibnet.Monitor(recording.rig), []
    for frame in recording.frames:
        events += monitor.update(
            frame.scan(), {"left": frame.images["left"]()}, frame.lidar_stamp_s
        )
    assert [(event.kind, event.moved_m < 0.02) for event in events] == [("steady", True)]


def test_missing_odometry_is_not_zero_velocity():
    recording = drive(RIG.select_cameras(["front"]), Lidar(16, columns=512), frames=11, seed=2)
    settings, truth = Settings(motion="odometry"), RIG.require_calibrated_poses()["front"]
    with pytest.raises(calibnet.InputError, match="no odometry"):
        calibnet.monitor(recording, settings=settings)
    thresholds = MonitorThresholds(window_size=2)
    monitor = calibnet.Monitor(
        recording.rig, settings, matchers=[MinimalMatcher(truth)], thresholds=thresholds
    )
    image, events = torch.zeros(3, 192, 448, dtype=torch.uint8), []
    for frame in recording.frames:
        events += monitor.update(frame.scan(), {"front": image}, frame.lidar_stamp_s)
    assert [(event.kind, "motion is unknown" in event.reason) for event in events] == [
        ("blind", True)
    ]


def test_a_lidar_yawed_by_90_degrees_gives_the_pose_of_calibrate():
    lidar = replace(LIDAR, point_times=False)
    recording = drive(RIG.select_cameras(["front"]), lidar, Route((9, 11)), frames=24, seed=2)
    yaw = poses.exp(torch.tensor([0, 0, math.pi / 2, 0, 0, 0], dtype=torch.float64))

    def load_rotated_scan(index):
        scan = recording.frames[index].scan()
        return replace(scan, points=poses.transform(yaw, scan.points))

    camera = replace(
        RIG.cameras["front"],
        camera_from_lidar=RIG.require_calibrated_poses()["front"] @ yaw.T,
        time_offset_s=0.0,
        time_offset_sigma_s=0.0005,
    )
    rotated = replace_frames(recording, lambda i: {"scan": lambda: load_rotated_scan(i)})
    rotated = rotated.with_rig(Rig({"front": camera}))
    result = calibnet.monitor(rotated, out="out")
    last_event = json.loads(Path("out/monitor.jsonl").read_text().splitlines()[-1])
    monitored = {"front": torch.tensor(last_event["camera_from_lidar"], dtype=torch.float64)}
    assert result.undisturbed
    assert_near(
        monitored,
        calibnet.calibrate(rotated, settings=Settings(frames=8)).rig.require_calibrated_poses(),
        0.03,
        0.1,
    )


@pytest.mark.slow
def test_a_covered_camera_is_blind_and_not_moved(street):
    black = {"front": lambda: torch.zeros(3, 224, 512, dtype=torch.uint8)}
    frames = [replace(frame, images=black) for frame in street.frames * 3]
    result = calibnet.monitor(
        replace(street, rig=street.rig.select_cameras(["front"]), frames=frames)
    )
    assert [(event.kind, "do not match" in event.reason) for event in result.alarms] == [
        ("blind", True)
    ]
    assert not result.undisturbed


def test_an_image_of_the_wrong_shape(street):
    with pytest.raises(calibnet.InputError, match=r"\(3, height, width\)"):
        calibnet.Monitor(street.rig).update(
            street.frames[0].scan(), {"front": torch.zeros(224, 512, 3)}
        )
