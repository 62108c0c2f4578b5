"""The one pass over a bag: where each image and scan is, the tf tree, and the odometry."""

from array import array
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.recordings.recording import Frame, Scan
from calibnet.recordings.ros.bag import Bag, Location
from calibnet.recordings.ros.bitstream import identify_codec
from calibnet.recordings.ros.cloud_messages import decode_scan
from calibnet.recordings.ros.image_messages import decode_image, get_image_format
from calibnet.recordings.ros.schemas import get_header
from calibnet.recordings.ros.storage import RawMessage
from calibnet.recordings.ros.transforms import TransformCollector
from calibnet.recordings.ros.video import VideoTrack


@dataclass(frozen=True)
class TopicIndex:
    """A topic's messages in the order of their header stamps."""

    bag: Bag
    topic: str
    stamps_s: NDArray[np.float64]
    log_times_s: NDArray[np.float64]
    locations: NDArray[np.int64]
    file_order: NDArray[np.intp]
    """Each message's index in the order of the file."""
    video: VideoTrack | None

    def read_message(self, index: int) -> object:
        part_index, first, second = self.locations[index].tolist()
        return self.bag.read_message(self.topic, (part_index, first, second))

    def read_scan(self, index: int) -> Scan:
        return decode_scan(self.read_message(index), self.topic)

    def list_scan_frames(self) -> list[Frame]:
        """Return a frame without images for each message of a cloud topic."""
        return [
            Frame(f"{index:06d}", partial(self.read_scan, index), {}, stamp_s)
            for index, stamp_s in enumerate(self.stamps_s.tolist())
        ]

    def read_image(self, index: int) -> Tensor:
        if self.video:
            return self.video.read_picture(int(self.file_order[index]))
        return decode_image(self.read_message(index), self.topic)


class _IndexBuilder:
    def __init__(self, bag: Bag, topic: str, is_image: bool) -> None:
        self._bag, self._topic = bag, topic
        self._stamps_s, self._log_times_s, self._locations = array("d"), array("d"), array("q")
        codec = is_image and identify_codec(get_image_format(bag.read_first_message(topic)))
        self._video = VideoTrack(bag, topic, codec) if codec else None

    def add_message(self, location: Location, raw: RawMessage) -> None:
        if self._video:
            message = self._bag.deserialize(raw)
            stamp_s, _ = get_header(message)
            if not self._video.add_packet(location, bytes(message.data)):
                return
        else:
            stamp_s = self._bag.read_stamp_s(raw)
        self._stamps_s.append(stamp_s)
        self._log_times_s.append(raw.log_time_ns / 1e9)
        self._locations.extend(location)

    def build_index(self) -> TopicIndex:
        order = np.argsort(self._stamps_s, kind="stable")
        if self._video:
            self._video.set_display_indices(np.argsort(order).tolist())
        return TopicIndex(
            bag=self._bag,
            topic=self._topic,
            stamps_s=np.array(self._stamps_s)[order],
            log_times_s=np.array(self._log_times_s)[order],
            locations=np.array(self._locations).reshape(-1, 3)[order],
            file_order=order,
            video=self._video,
        )


def index_bag(
    bag: Bag, cloud_topics: Collection[str], image_topics: Collection[str]
) -> tuple[Mapping[str, TopicIndex], TransformCollector]:
    """Index these topics without decoding them. A message that does not deserialize is skipped."""
    builders = {
        topic: _IndexBuilder(bag, topic, is_image=topic in image_topics)
        for topic in [*cloud_topics, *image_topics]
    }
    transform_topics, odometry_topics = bag.list_topics("transforms"), bag.list_topics("odometry")
    collector = TransformCollector()
    for location, raw in bag.iter_messages({*builders, *transform_topics, *odometry_topics}):
        topic = raw.channel.topic
        with suppress(DamagedFrameError):
            if topic in builders:
                builders[topic].add_message(location, raw)
            elif topic in transform_topics:
                collector.add_transforms(topic, raw.log_time_ns, bag.deserialize(raw))
            else:
                collector.add_odometry(topic, bag.deserialize(raw))
    return {topic: builder.build_index() for topic, builder in builders.items()}, collector
