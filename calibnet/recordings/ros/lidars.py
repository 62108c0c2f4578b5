"""A bag's further LiDARs: the point cloud topics other than the reference."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibnet.errors import RecordingError
from calibnet.formats import tf
from calibnet.formats.checks import MAX_OFFSET_M
from calibnet.formats.lidar_entries import MAX_LIDARS
from calibnet.geometry.rig import Lidar
from calibnet.recordings.nearest_stamps import find_nearest
from calibnet.recordings.ros.bag import Bag
from calibnet.recordings.ros.indexing import TopicIndex
from calibnet.recordings.ros.schemas import get_header
from calibnet.recordings.ros.selection import is_depth_camera_cloud, is_same_topic
from calibnet.recordings.ros.transforms import is_world_frame

_CLOUD_SUFFIX = re.compile(r"(/(point_?cloud2?|points2?|cloud)(_raw|_ex)*)+$|_points$")
_OTHER_SOURCE_WORDS = re.compile(
    "radar|depth|filter|concat|merge|fused|downsampl|voxel|crop|ground|obstacle|regist|deskew"
    r"|(?<![a-z])(?:sub|cost)?map(?![a-z])"
)
"""In the topic of a cloud that another kind of sensor measured, or that a node computed."""
_MAX_COPY_STAMP_GAP_S = 2e-6
"""PCL rounds the stamps of the clouds that it processes to microseconds."""


def list_candidate_topics(bag: Bag, reference_topic: str) -> list[str]:
    """Return the clouds that may be further scanners, by their names and first messages."""
    return [
        topic
        for topic in bag.list_topics("cloud")
        if topic != reference_topic
        and bag.message_counts[topic] > 1
        and not _OTHER_SOURCE_WORDS.search(topic.lower())
        and not is_depth_camera_cloud(bag, topic)
        and not is_world_frame(get_frame_id(bag, topic))
    ]


def find_stated_topics(
    bag: Bag, lidars: Mapping[str, Lidar], reference_topic: str
) -> dict[str, str]:
    """Return the topic of each LiDAR that a rig file lists."""
    cloud_topics, topics = bag.list_topics("cloud"), dict[str, str]()
    for name, lidar in lidars.items():
        matching = [topic for topic in cloud_topics if is_same_topic(topic, lidar.topic or name)]
        if not (matching or lidar.topic):
            matching = [t for t in cloud_topics if f"_{name}_" in f"_{_make_lidar_name(t)}_"]
        if len(matching) != 1:
            raise RecordingError(
                f"{bag.path} has no single point cloud topic for LiDAR {lidar.topic or name}; "
                f"give one of {', '.join(cloud_topics)} as its `topic:`, or remove its entry"
            )
        if matching[0] in (reference_topic, *topics.values()):
            raise RecordingError(
                f"LiDAR {name} has the topic {matching[0]}, and so has the reference or another "
                "LiDAR; correct --lidar or its `topic:`"
            )
        topics[name] = matching[0]
    return topics


def name_scanner_topics(
    candidates: list[TopicIndex], reference: TopicIndex, tree: tf.Tree
) -> dict[str, str]:
    """Return the topics by LiDAR name, without copies and without frames that move in the rig."""
    scanners, reference_frame = [reference], get_frame_id(reference.bag, reference.topic)
    for index in sorted(candidates, key=lambda index: len(index.topic)):
        frame = get_frame_id(index.bag, index.topic)
        root, reference_root = (tf.list_ancestors(tree, f)[-1] for f in (frame, reference_frame))
        is_moving = (
            root == reference_root and tf.lookup_transform(tree, reference_frame, frame) is None
        )
        if len(index.stamps_s) and not (is_moving or any(_is_copy(index, s) for s in scanners)):
            scanners.append(index)
    topics = sorted(index.topic for index in scanners[1:])
    if len(topics) > MAX_LIDARS:
        raise RecordingError(
            f"{reference.bag.path} has over {MAX_LIDARS} further LiDARs; list some in a rig file"
        )
    names = [_make_lidar_name(topic) for topic in topics]
    return {
        name if names.count(name) == 1 else topic.strip("/"): topic
        for name, topic in zip(names, topics, strict=True)
    }


def locate_lidar(lidar: Lidar, frame_id: str, tree: tf.Tree, reference_frame: str) -> Lidar:
    """Add the frame, and a first guess from tf unless the rig file has one.

    A frame that is also the reference's may be a driver's default, and so gives no guess.
    """
    lidar = replace(lidar, frame_id=lidar.frame_id or frame_id or None)
    if lidar.reference_from_lidar is None and frame_id != reference_frame:
        pose = tf.lookup_transform(tree, reference_frame, frame_id)
        if pose is not None and pose[:3, 3].norm() < MAX_OFFSET_M:
            return replace(lidar, reference_from_lidar=pose, verdict="guess")
    return lidar


def get_frame_id(bag: Bag, topic: str) -> str:
    return get_header(bag.read_first_message(topic))[1]


def _make_lidar_name(topic: str) -> str:
    """Return `lidar_front` for `/lidar/front/points`."""
    path = "/" + topic.strip("/")
    return (_CLOUD_SUFFIX.sub("", path) or path).strip("/").replace("/", "_")


def _is_copy(index: TopicIndex, source: TopicIndex) -> bool:
    """A processed cloud keeps the frame and the stamps of its source."""
    if get_frame_id(index.bag, index.topic) != get_frame_id(source.bag, source.topic):
        return False
    gaps_s = source.stamps_s[find_nearest(source.stamps_s, index.stamps_s)] - index.stamps_s
    return bool(np.median(np.abs(gaps_s)) < _MAX_COPY_STAMP_GAP_S)
