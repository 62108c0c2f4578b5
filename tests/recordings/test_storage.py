"""A bag opens if the topics that calibnet needs are readable."""

import pickle
import sqlite3
import struct
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from foxglove_schemas_protobuf.CameraCalibration_pb2 import CameraCalibration
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.FrameTransform_pb2 import FrameTransform
from foxglove_schemas_protobuf.FrameTransforms_pb2 import FrameTransforms
from foxglove_schemas_protobuf.PointCloud_pb2 import PointCloud
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from mcap.writer import CompressionType, IndexType
from mcap_protobuf.writer import Writer as ProtobufWriter

from benchmarks.bag_writing import EPOCH_S, open_bag_writer, open_mcap_writer, to_epoch_ns
from calibnet import InputError, open_recording
from calibnet.recordings.images import write_image
from calibnet.recordings.ros.schemas import make_deserializer
from calibnet.recordings.ros.storage import Channel
from tests.recordings.small_bags import (
    LENS,
    POINTS,
    RGB,
    SCAN,
    get_position,
    make_projection,
    write_camera,
    write_scans,
)

MCAP = Path("a.mcap")
NO_SUMMARY = {
    "index_types": IndexType.NONE,
    "repeat_channels": False,
    "repeat_schemas": False,
    "use_statistics": False,
    "use_summary_offsets": False,
}


def write_numbered_frames(bag, numbers):
    """Each image has its number added to its pixels."""
    bag.write("/cam/camera_info", 0, bag.make_camera_info(LENS))
    for number in numbers:
        bag.write("/points", number / 10, bag.make_scan(number / 10, SCAN))
        bag.write("/cam/image_raw", number / 10, bag.make_image(number / 10, RGB + number, "rgb8"))


def assert_numbered_frames(path, count):
    recording = pickle.loads(pickle.dumps(original := open_recording(path)))
    assert original.rig.cameras["cam"].lens == LENS
    numbers = [int(recording.load_image(i, "cam")[2, 0, 0]) - 200 for i in reversed(range(count))]
    assert (len(recording.frames), numbers[::-1]) == (count, list(range(count)))
    np.testing.assert_array_equal(recording.frames[-1].scan().points, POINTS)


@pytest.mark.parametrize(
    "options",
    [
        {"profile": "ros1"},
        {"profile": ""},
        {"with_schemas": False},
        {"profile": "ros1", "with_schemas": False},
        {"use_chunking": False, **NO_SUMMARY},
        {"use_chunking": False},
        {"chunk_size": 20_000, **NO_SUMMARY},
        {"chunk_size": 20_000, "index_types": IndexType.CHUNK, "compression": CompressionType.LZ4},
        {"chunk_size": 20_000, "repeat_schemas": False},
    ],
)
def test_any_mcap_profile_or_preset_in_any_order(options):
    with open_mcap_writer(MCAP, **options) as bag:
        write_numbered_frames(bag, [3, 0, 5, 1, 2, 7, 6, 4])
    assert_numbered_frames(MCAP, 8)


def test_a_ros1_schema_whose_header_has_no_sequence_number():
    separator = "\n" + "=" * 80 + "\nMSG: std_msgs/Header\n"
    schema = (
        f"std_msgs/Header header\nstring format\nuint8[] data{separator}time stamp\nstring frame_id"
    )
    channel = Channel(
        "/image", "sensor_msgs/msg/CompressedImage", "ros1", "ros1msg", schema.encode()
    )
    message = make_deserializer(channel)(struct.pack("<III3sI3sI", 7, 5, 3, b"cam", 3, b"png", 0))
    assert (message.header.stamp.sec, message.header.frame_id, message.format) == (7, "cam", "png")


def test_unneeded_topics_may_be_in_any_format():
    with open_mcap_writer(MCAP) as bag:
        write_numbered_frames(bag, range(8))
        mcap = bag.writer.mcap
        for topic, encoding, schema_id in [
            ("/log", "protobuf", mcap.register_schema("foxglove.Log", "protobuf", b"?")),
            ("/state", "json", 0),
            ("/custom", "cdr", mcap.register_schema("my/msg/Image", "ros2msg", b"not a type")),
            ("/preview", "json", mcap.register_schema("foxglove.RawImage", "jsonschema", b"{}")),
        ]:
            mcap.add_message(mcap.register_channel(topic, encoding, schema_id), 1, b"{}", 1)
    assert_numbered_frames(MCAP, 8)


def test_a_needed_topic_in_a_foreign_encoding_is_not_called_damage():
    with open_mcap_writer(MCAP) as bag:
        write_scans(bag)
        mcap = bag.writer.mcap
        schema_id = mcap.register_schema("foxglove.RawImage", "flatbuffer", b"?")
        mcap.add_message(mcap.register_channel("/cam", "flatbuffer", schema_id), 1, b"?", 1)
    with pytest.raises(InputError, match="/cam cannot be read: its encoding flatbuffer") as error:
        open_recording(MCAP)
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize("condition", ["topic_type LIKE '%Odometry'", "TRUE"])
def test_sqlite_with_empty_definitions(condition):
    with open_bag_writer(Path("drive")) as bag:
        write_numbered_frames(bag, range(8))
        bag.write("/odom", 0, bag.make_odometry(0, "base", np.eye(4)))
    with closing(sqlite3.connect("drive/drive.db3")) as database, database:
        changes = "encoding = '', encoded_message_definition = ''"
        database.execute(f"UPDATE message_definitions SET {changes} WHERE {condition}")
    assert_numbered_frames(Path("drive").rename("drive #1?"), 8)


@pytest.mark.parametrize("pattern", ["{0}_drive_2026_11_02-10_{0:02d}_00.mcap", "drive_{}.mcap"])
def test_parts_without_metadata(pattern):
    Path("drive").mkdir()
    for part in range(11):
        with open_mcap_writer(Path("drive", pattern.format(part))) as bag:
            write_numbered_frames(bag, [part])
    assert_numbered_frames("drive", 11)
    Path("drive/0_drive_2026_11_03-09_00_00.mcap").touch()
    with pytest.raises(InputError, match="several bags"):
        open_recording("drive")


def test_one_damaged_message_costs_one_frame():
    with open_mcap_writer(MCAP) as bag:
        write_scans(bag)
        write_camera(bag)
        bag.writer.write(bag.connections["/points"], to_epoch_ns(0.85), b"\0\1")
    assert len(open_recording(MCAP).frames) == 8


def write_foxglove_file(image_type):
    write_image(Path("image.png"), torch.tensor(RGB).permute(2, 0, 1))
    rows = np.rec.fromarrays([*POINTS.T, np.arange(140, 200, dtype="u1")])
    fields = [{"name": axis, "offset": 4 * i, "type": "FLOAT32"} for i, axis in enumerate("xyz")]
    fields.append({"name": "intensity", "offset": 12, "type": "UINT8"})
    link = FrameTransform(
        parent_frame_id="base",
        child_frame_id="cam_optical",
        translation={"x": 2.0},
        rotation={"w": 1.0},
    )
    calibration = CameraCalibration(
        frame_id="cam_optical",
        width=64,
        height=48,
        distortion_model="kannala_brandt",
        D=[0.01, 0, 0, 0],
        K=make_projection()[:, :3].ravel(),
    )
    with MCAP.open("wb") as file, ProtobufWriter(file) as writer:
        writer.write_message("/cam/calibration", calibration, to_epoch_ns(0))
        for index in range(8):
            seconds, nanos = divmod(time_ns := to_epoch_ns(index / 10), 10**9)
            stamp = {"seconds": seconds, "nanos": nanos}
            image = image_type(timestamp=stamp, frame_id="cam_optical")
            if image_type is RawImage:
                image.MergeFrom(RawImage(width=64, height=48, encoding="rgb8", step=192))
                image.data = RGB.tobytes()
            else:
                image.format, image.data = "png", Path("image.png").read_bytes()
            cloud = PointCloud(timestamp=stamp, frame_id="base", fields=fields, point_stride=13)
            cloud.data, cloud.pose.position.z = rows.tobytes(), 1.5
            writer.write_message("/cam/image", image, time_ns)
            writer.write_message("/points", cloud, time_ns)
            transforms = link if image_type is RawImage else FrameTransforms(transforms=[link])
            writer.write_message("/tf", transforms, time_ns)


@pytest.mark.parametrize("image_type", [RawImage, CompressedImage])
def test_foxglove_protobuf_messages(image_type):
    write_foxglove_file(image_type)
    recording = open_recording(MCAP)
    camera, scan = recording.rig.cameras["cam"], recording.frames[3].scan()
    assert (camera.lens.model, camera.lens.fx, get_position(camera)) == ("fisheye", 60, [2, 0, 0])
    assert recording.frames[3].lidar_stamp_s == pytest.approx(EPOCH_S + 0.3, abs=1e-6)
    np.testing.assert_array_equal(recording.load_image(3, "cam").permute(1, 2, 0), RGB)
    np.testing.assert_allclose(scan.points, POINTS + np.array([0, 0, 1.5]), atol=1e-6)
    assert (scan.origin.tolist(), scan.intensity[-1]) == ([0, 0, 1.5], 199)


def test_protobuf_without_its_extra_names_the_extra(monkeypatch):
    write_foxglove_file(RawImage)
    make_deserializer.cache_clear()
    monkeypatch.setitem(sys.modules, "mcap_protobuf.decoder", None)
    with pytest.raises(InputError, match=r"calibnet\[protobuf\]"):
        open_recording(MCAP)


def test_corrupted_files_are_read_or_refused_but_never_crash():
    with open_mcap_writer(MCAP, use_chunking=False, **NO_SUMMARY) as bag:
        write_scans(bag)
        write_camera(bag, pixels=RGB[:16, :16, 0], lens=LENS.resize(16, 16))
    content, rng, refused_count = MCAP.read_bytes(), np.random.default_rng(0), 0
    for _ in range(100):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(content), size=20)] = rng.integers(256, size=20)
        MCAP.write_bytes(corrupted)
        try:
            recording = open_recording(MCAP)
            assert recording.frames[4].scan().points.isfinite().all()
        except InputError:
            refused_count += 1
    assert 0 < refused_count < 100
