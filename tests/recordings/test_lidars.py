"""Further LiDARs in rig folders and bags, and directories of recordings."""

import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch

import calibnet
from benchmarks.bag_writing import EPOCH_S, open_bag_writer, open_mcap_writer, write_bag
from calibnet import Camera, InputError, Rig, Scan, open_recording
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Lidar
from calibnet.recordings.recording import Frame, LidarScans, Recording
from calibnet.recordings.rig_folder import write_rig_folder
from calibnet.recordings.sources import list_recordings
from tests.recordings.small_bags import (
    FRAME_COUNT,
    LENS,
    SCAN,
    make_mount,
    write_camera,
    write_scans,
)

REFERENCE_FROM_LIDAR = poses.exp(torch.tensor([0.1, -0.2, 1.0, 0.5, 0.2, -0.3]).double())
CAMERA_FROM_REFERENCE = make_mount(0.3, optical=True).inverse()


def make_recording(lag_s=0.13):
    """Each image's value is 20 times its index, and each further scan is shifted by its own."""

    def make_frame(index):
        image = torch.full((3, LENS.height, LENS.width), 20 * index, dtype=torch.uint8)
        stamp_s = index / 10
        return Frame(
            f"{index:06d}", lambda: SCAN, {"front": lambda: image}, stamp_s, {"front": stamp_s}
        )

    scans = [
        Frame(f"{index:06d}", lambda i=index: Scan(SCAN.points + i), {}, index / 10 + lag_s)
        for index in range(FRAME_COUNT)
    ]
    rig = Rig(
        {"front": Camera(LENS, CAMERA_FROM_REFERENCE)},
        lidars={"front": Lidar(REFERENCE_FROM_LIDAR)},
    )
    frames = list(map(make_frame, range(FRAME_COUNT)))
    return Recording("drive", rig, frames, lidars={"front": LidarScans(scans)})


def get_image_index(recording, frame_index):
    return round(float(recording.load_image(frame_index, "front").float().mean()) / 20)


@pytest.mark.parametrize("storage", ["memory", "folder", "a.bag", "mcap"])
def test_a_further_lidar_is_an_ordinary_recording(storage):
    recording = make_recording()
    if storage == "folder":
        write_rig_folder(recording, Path(storage))
    elif storage != "memory":
        write_bag(recording, Path(storage))
    if storage != "memory":
        recording = open_recording(storage, lidar="/points")
    selected = recording.select_lidar("front")
    assert torch.allclose(selected.frames[2].scan().points, SCAN.points + 2)
    assert get_image_index(selected, 2) == 3
    assert selected.get_lag_s(2, "front") == pytest.approx(-0.03, abs=1e-5)
    assert not selected.frames[-1].images
    expected = CAMERA_FROM_REFERENCE @ REFERENCE_FROM_LIDAR
    assert torch.allclose(selected.rig.get_poses()["front"], expected, atol=1e-9)
    assert not selected.rig.lidars


def test_the_time_offset_and_the_pose_apply_to_the_selected_lidar():
    recording = make_recording(lag_s=37)
    with pytest.raises(InputError, match=r"clocks are unrelated.*about -37.000"):
        recording.select_lidar("front")
    world_from_reference = torch.stack([make_mount(0), make_mount(5)])
    recording = replace(
        recording,
        rig=recording.rig.with_lidars({"front": Lidar(REFERENCE_FROM_LIDAR, time_offset_s=-37)}),
        trajectory=Trajectory(torch.tensor([0, 0.5]).double(), world_from_reference),
    )
    selected = recording.select_lidar("front")
    assert (selected.frames[2].lidar_stamp_s, get_image_index(selected, 2)) == (
        pytest.approx(0.2),
        2,
    )
    expected = make_mount(2) @ REFERENCE_FROM_LIDAR
    assert torch.allclose(selected.trajectory.interpolate_pose(0.2), expected)
    unknown = recording.with_rig(recording.rig.with_lidar_poses({"front": None}))
    selected = unknown.select_lidar("front")
    assert (selected.trajectory, selected.rig.get_poses()) == (None, {})


@pytest.mark.parametrize(
    ("source", "expected_lag_s"),
    [("column", -0.01), ("titled table", -0.02), ("shared names", 0), ("no stamps", 0)],
)
def test_sources_of_stamps_in_a_rig_folder(source, expected_lag_s):
    write_rig_folder(make_recording(), Path("drive"))
    table, own_table = Path("drive/timestamps.csv"), Path("drive/lidars/front/timestamps.csv")
    own_table.unlink()
    if source == "column":
        rows = [f"{i},{i / 10},{i / 10},{i / 10 + 0.01}" for i in range(FRAME_COUNT)]
        table.write_text("\n".join(["frame,lidar,front,lidars/front", *rows]))
    elif source == "titled table":
        rows = [f"{i};{i / 10 + 0.02}".replace(".", ",") for i in range(FRAME_COUNT)]
        own_table.write_text("\r\n".join(["\ufeffsep=;", "Frame;Lidar", *rows]))
    elif source == "no stamps":
        table.unlink()
    selected = open_recording("drive").select_lidar("front")
    assert get_image_index(selected, 2) == 2
    assert selected.get_lag_s(2, "front") == pytest.approx(expected_lag_s)


def test_which_directories_of_a_rig_folder_are_used(cli):
    recording = make_recording()
    write_rig_folder(recording, Path("drive"))
    shutil.copytree("drive/lidars/front", "drive/lidars/rear")
    Path("drive/lidars/empty").mkdir()
    opened = open_recording("drive")
    assert list(opened.rig.lidars) == ["front", "empty", "rear"]
    assert list(open_recording("drive", recording.rig).rig.lidars) == ["front"]
    status, text = cli("inspect", "drive")
    assert (status, "lidars/rear" in text, "no scan of LiDAR empty" in text) == (1, True, True)
    with pytest.raises(InputError, match="has no directory lidars/"):
        open_recording("drive", recording.rig.with_lidars({"../lidar": Lidar()}))
    Path("drive/lidars/rear/timestamps.csv").write_text("frame,lidar\nother,0.1\n")
    with pytest.raises(InputError, match="rear has a stamp; add a row"):
        open_recording("drive")


def test_only_scanners_among_a_bags_clouds_are_further_lidars():
    frames = {
        "/top/points": "top",
        "/rear/velodyne_points": "rear",
        "/rear/velodyne_points_ex": "rear",
        "/top/points_copy": "top",
        "/radar/points": "radar",
        "/slam/cloud": "map",
        "/arm/points": "arm",
    }
    with open_bag_writer(Path("a.bag")) as bag:
        write_camera(bag)
        links = [("base", "top", make_mount(z=2)), ("base", "rear", make_mount(-1, z=0.5))]
        bag.write("/tf_static", 0, bag.make_tf(links))
        for index in range(FRAME_COUNT):
            bag.write("/tf", index / 10, bag.make_tf([("base", "arm", make_mount(index))]))
            bag.write("/side/points", index / 10, bag.make_scan(index / 10 + 0.01, SCAN, "top"))
            for topic, frame in frames.items():
                bag.write(topic, index / 10, bag.make_scan(index / 10, SCAN, frame))
    rig = open_recording("a.bag", lidar="/top/points").rig
    assert {name: lidar.topic for name, lidar in rig.lidars.items()} == {
        "rear_velodyne": "/rear/velodyne_points",
        "side": "/side/points",
    }
    assert list(rig.get_lidar_poses()) == ["rear_velodyne"]
    assert torch.allclose(rig.get_lidar_poses()["rear_velodyne"], make_mount(-1, z=-1.5))
    draft = parse_rig(
        calibnet.inspect("a.bag", settings=calibnet.Settings(lidar="/top/points")).starter
    )
    assert format_rig(open_recording("a.bag", draft).rig) == format_rig(rig)

    stated = replace(draft, lidars={"radar": Lidar()})
    assert open_recording("a.bag", stated).rig.lidars["radar"].topic == "/radar/points"
    with pytest.raises(InputError, match="no single point cloud topic for LiDAR roof"):
        open_recording("a.bag", replace(draft, lidars={"roof": Lidar()}))
    with pytest.raises(InputError, match="so has the reference"):
        open_recording("a.bag", draft, lidar="/side/points")


def write_part(path, start_s):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    open_writer = open_mcap_writer if path.endswith(".mcap") else open_bag_writer
    with open_writer(Path(path)) as bag:
        bag.write("/cam/camera_info", start_s, bag.make_camera_info(LENS))
        for time_s in (start_s, start_s + 1):
            bag.write("/points", time_s, bag.make_scan(time_s, SCAN))
            pixels = np.zeros((LENS.height, LENS.width), np.uint8)
            bag.write("/cam/image_raw", time_s, bag.make_image(time_s, pixels, "mono8"))


def test_a_directory_expands_into_its_recordings():
    starts_s = {
        "drive_2026-11-02-10-00-00_0.bag": 0,
        "drive_2026-11-02-10-00-02_1.bag": 2,
        "drive_2026-11-03-10-00-00_0.bag": 86400,
        "drive_2026-11-03-10-00-02_1.bag": 86402,
        "run_1.mcap": 100,
        "run_2.mcap": 200,
        "run_3.mcap": 202,
        "week/ros2": 300,
    }
    for name, start_s in starts_s.items():
        write_part(f"bags/{name}", start_s)
    write_rig_folder(make_recording(), Path("bags/week/folder"))
    Path("bags/week/notes").mkdir()
    sources = list_recordings(["bags", "bags/run_1.mcap"])
    frame_counts = {source.path.name: len(source.open().frames) for source in sources}
    assert frame_counts == {
        "drive_2026-11-02-10-00-00_0.bag": 4,
        "drive_2026-11-03-10-00-00_0.bag": 4,
        "run_1.mcap": 2,
        "run_2.mcap": 4,
        "folder": FRAME_COUNT,
        "ros2": 2,
    }
    assert len(sources) == len(frame_counts)
    assert sources[1].open().date == datetime.fromtimestamp(EPOCH_S + 86400, UTC)
    assert sources[4].open().date is None


def test_a_damaged_or_missing_recording_is_listed_and_fails_when_opened():
    Path("bags").mkdir()
    with open_bag_writer(Path("bags/run_0.bag")) as bag:
        write_scans(bag)
        write_camera(bag)
    Path("bags/run_1.bag").write_bytes(b"#ROSBAG V2.0\n")
    intact, damaged, missing = list_recordings(["bags", "absent"])
    assert len(intact.open().frames) == FRAME_COUNT
    for source, message in [(damaged, "damaged"), (missing, "does not exist")]:
        with pytest.raises(InputError, match=message):
            source.open()
