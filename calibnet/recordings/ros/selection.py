"""Choosing a bag's LiDAR topic, and an image stream for each camera."""

import re
from collections.abc import Mapping, Sequence

from calibnet.errors import RecordingError
from calibnet.geometry.rig import Rig
from calibnet.recordings.camera_names import find_unassigned_lens, select_camera_names
from calibnet.recordings.ros.bag import Bag
from calibnet.recordings.ros.cloud_messages import get_field_names
from calibnet.recordings.ros.streams import (
    Stream,
    group_by_sensor,
    is_named_rectified,
    make_camera_name,
)

_PACKET_TYPES = re.compile(r"(?<!FFMPEG)Packet|(Velodyne|Pandar|Robosense|rslidar)Scan|UdpFrame")


def select_lidar_topic(bag: Bag, requested_topic: str | None) -> str:
    """Return the requested topic, or else the only cloud that is not a depth camera's."""
    topics = bag.list_topics("cloud")
    if requested_topic is not None:
        matching = [topic for topic in topics if is_same_topic(topic, requested_topic)]
    else:
        matching = [topic for topic in topics if not is_depth_camera_cloud(bag, topic)] or topics
    if len(matching) == 1:
        return matching[0]
    if topics:
        options = " or ".join(f"--lidar {topic}" for topic in topics)
        problem = f"{len(topics)} point cloud topics"
        if requested_topic is not None:
            problem = f"no point cloud topic {requested_topic}"
        raise RecordingError(f"{bag.path} has {problem}; choose one with {options}")
    for topic, type_name in bag.types.items():
        if _PACKET_TYPES.search(type_name) and "theora" not in type_name:
            raise RecordingError(
                f"{bag.path} has only raw LiDAR packets, on {topic}; "
                "play it through the LiDAR's driver, and record the PointCloud2 topic"
            )
    raise RecordingError(
        f"{bag.path} has no point cloud; record a PointCloud2 topic. {bag.describe_topics()}"
    )


def select_streams(
    bag: Bag, streams: Sequence[Stream], rig: Rig | None, requested_cameras: Sequence[str]
) -> dict[str, Stream]:
    """Return a stream by camera name: for the rig's cameras, or else for the bag's."""
    sensors = group_by_sensor(streams)
    if not sensors and not (streams and (rig or requested_cameras)):
        raise RecordingError(
            f"{bag.path} has no camera; record an Image or CompressedImage topic, or name a "
            f"16-bit grey one with --cameras. {bag.describe_topics()}"
        )

    def find_stream(name: str, topic: str | None = None) -> Stream:
        matching = _match_streams(streams, sensors, name, topic)
        if len(matching) != 1:
            raise RecordingError(
                f"{bag.path} has no single image topic for camera {topic or name}; name one of "
                f"{', '.join(stream.topic for stream in streams)}, in a rig file as its `topic:`"
            )
        return matching[0]

    if rig is None:
        chosen = [find_stream(name) for name in requested_cameras]
        names = {group[0].topic: name for name, group in sensors.items()}
        return {
            names.get(stream.topic, make_camera_name(stream.topic)): stream
            for stream in chosen or [group[0] for group in sensors.values()]
        }
    if name := find_unassigned_lens(rig):
        if len(requested_cameras) == 1 and requested_cameras[0] != name:
            return {name: find_stream(requested_cameras[0])}
        if len(sensors) == 1 and not _match_streams(streams, sensors, name, None):
            return {name: next(iter(sensors.values()))[0]}
    names_in_rig = select_camera_names(rig, requested_cameras)
    return {name: find_stream(name, rig.cameras[name].topic) for name in names_in_rig}


def _match_streams(
    streams: Sequence[Stream], sensors: Mapping[str, list[Stream]], name: str, topic: str | None
) -> list[Stream]:
    """Match a topic, a camera's name, or part of one, with at most one stream for each sensor."""
    if exact := [stream for stream in streams if is_same_topic(stream.topic, topic or name)]:
        return exact
    if topic is None and name in sensors:
        return sensors[name][:1]
    key = make_camera_name(topic or name)
    whole_matches, partial_matches = [], []
    for group in sensors.values():
        # Another transport of a stated topic will do, but not images with another geometry.
        if topic is not None:
            is_rectified = is_named_rectified(topic)
            group = [
                candidate
                for candidate in group
                if is_named_rectified(candidate.topic) == is_rectified
            ]
        whole_matches += [
            candidate for candidate in group if make_camera_name(candidate.topic) == key
        ][:1]
        partial_matches += [s for s in group if f"_{key}_" in f"_{make_camera_name(s.topic)}_"][:1]
    return whole_matches or partial_matches


def is_depth_camera_cloud(bag: Bag, topic: str) -> bool:
    fields = get_field_names(bag.read_first_message(topic))
    return bool(fields & {"rgb", "rgba"}) and fields <= {"x", "y", "z", "rgb", "rgba"}


def is_same_topic(first: str, second: str) -> bool:
    return first.strip("/") == second.strip("/")
