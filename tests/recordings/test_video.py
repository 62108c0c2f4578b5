"""H.264 and H.265 topics. `python -m tests.recordings.test_video` encodes their clips again."""

import base64
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from benchmarks.bag_writing import encode_video, open_mcap_writer
from calibnet import InputError, open_recording
from calibnet.recordings.ros.bitstream import BitstreamParser
from tests.recordings.small_bags import LENS, RGB, SCAN

CLIPS_PATH = Path(__file__).with_name("video_clips.json")
MCAP = Path("video.mcap")
IMAGE_COUNT, KEYFRAME_INTERVAL = 24, 8


def make_image(index):
    """A moving gradient, whose blue level identifies the image."""
    pixels = np.roll(RGB, index, axis=1)
    pixels[..., 2] = 10 * index
    return pixels


def load_clip(name):
    packets = json.loads(CLIPS_PATH.read_text())[name]
    return [(index, base64.b64decode(data)) for index, data in packets]


def make_packet_message(bag, type_name, stamp_s, codec, packet):
    data = np.frombuffer(packet, np.uint8)
    if type_name == "foxglove_msgs/CompressedVideo":
        fields = "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
        values = bag.make_time(stamp_s), "camera", data, codec
    elif type_name == "ffmpeg_image_transport_msgs/FFMPEGPacket":
        fields = "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\n"
        fields += "uint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data"
        values = bag.make_header(stamp_s, "camera"), 64, 48, codec, 0, 0, False, data
    else:
        return bag.make_compressed_image(stamp_s, packet, codec)
    if not bag.connections.get("/cam/image_raw/ffmpeg"):
        bag.define_type(type_name, fields)
    return bag.make_message(type_name, *values)


def open_video(packets, codec, type_name="sensor_msgs/CompressedImage", **options):
    with open_mcap_writer(MCAP, **options) as bag:
        bag.write("/cam/camera_info", 0, bag.make_camera_info(LENS))
        for index in range(IMAGE_COUNT):
            bag.write("/points", index / 10, bag.make_scan(index / 10, SCAN))
        for number, (index, packet) in enumerate(packets):
            message = make_packet_message(bag, type_name, index / 10, codec, packet)
            bag.write("/cam/image_raw/ffmpeg", number / 10, message)
    return open_recording(MCAP)


def assert_images(recording, indices):
    for index in indices:
        pixels = recording.load_image(index, "cam").permute(1, 2, 0).numpy().astype(int)
        errors = [np.abs(pixels - make_image(other)).mean() for other in range(IMAGE_COUNT)]
        assert (np.argmin(errors), errors[index] < 5) == (index, True)


@pytest.mark.parametrize(
    ("clip", "codec", "type_name"),
    [
        ("h264", "h264", "sensor_msgs/CompressedImage"),
        ("h264", "h264", "foxglove_msgs/CompressedVideo"),
        ("h264_b_frames", "libx264", "ffmpeg_image_transport_msgs/FFMPEGPacket"),
        ("h265_open_gop", "h265", "foxglove_msgs/CompressedVideo"),
        ("h265_open_gop", "hevc;yuv420p;bgr8;bgr8", "ffmpeg_image_transport_msgs/FFMPEGPacket"),
    ],
)
def test_each_stamp_gets_its_own_picture_in_any_order(clip, codec, type_name):
    recording = open_video(load_clip(clip), codec, type_name, with_schemas=clip == "h264")
    assert_images(recording, range(IMAGE_COUNT))
    shuffled_indices = random.Random(0).sample(range(IMAGE_COUNT), IMAGE_COUNT)
    assert_images(pickle.loads(pickle.dumps(recording)), shuffled_indices)


@pytest.mark.parametrize(("lost", "undecodable"), [([0, 1], range(8)), ([11], range(11, 16))])
def test_pictures_that_depend_on_lost_packets_are_left_out(lost, undecodable):
    recording = open_video([entry for entry in load_clip("h264") if entry[0] not in lost], "h264")
    indices = recording.sample_frames(IMAGE_COUNT)["cam"]
    assert indices == [index for index in range(IMAGE_COUNT) if index not in undecodable]
    assert_images(recording, indices)


def test_video_without_a_keyframe_is_named():
    with pytest.raises(InputError, match="no keyframe"):
        open_video(load_clip("h264")[1:KEYFRAME_INTERVAL], "h264")


@pytest.mark.parametrize("clip", ["h264_b_frames", "h265_open_gop"])
def test_the_parser_accepts_any_bytes(clip):
    rng, parser, picture_types = random.Random(0), BitstreamParser(clip[:4]), set()
    for _, packet in 30 * load_clip(clip):
        corrupted = bytearray(packet[: rng.randrange(5, 200)])
        corrupted[rng.randrange(len(corrupted))] = rng.randrange(256)
        picture_types.add(parser.parse_packet(bytes(corrupted)))
    assert {"key", "delta", None} <= picture_types <= {"key", "delta", "leading", "broken", None}


def write_clips():
    gop = f"keyint={KEYFRAME_INTERVAL}:min-keyint={KEYFRAME_INTERVAL}:scenecut=0:b-adapt=0"
    encoders = {
        "h264": ("libx264", {"x264-params": f"{gop}:bframes=0"}),
        "h264_b_frames": ("libx264", {"x264-params": f"{gop}:bframes=3:cqm=jvt"}),
        "h265_open_gop": ("libx265", {"x265-params": f"{gop}:bframes=2:info=0:crf=22"}),
    }
    clips = {}
    for name, (encoder, options) in encoders.items():
        packets = encode_video(map(make_image, range(IMAGE_COUNT)), encoder, **options)
        clips[name] = [[index, base64.b64encode(data).decode()] for index, data in packets]
    CLIPS_PATH.write_text(json.dumps(clips) + "\n")


if __name__ == "__main__":
    write_clips()
