"""A bag's image streams, each with its CameraInfo, and their grouping by sensor."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from calibnet.errors import DamagedFrameError
from calibnet.formats.camera_info import CameraInfo
from calibnet.geometry.sensor_window import SensorWindow
from calibnet.recordings.ros.bag import Bag
from calibnet.recordings.ros.bitstream import identify_codec
from calibnet.recordings.ros.image_messages import decode_image, get_image_format, is_raw_image
from calibnet.recordings.ros.schemas import get_header

_TRANSPORTS = "compressed|compressedDepth|zstd|ffmpeg|foxglove|h264|h265|hevc"
_VARIANTS = "raw|rect|color|mono|rgb|gray|compressed"
_STREAM_SUFFIX = re.compile(rf"(/(image(_({_VARIANTS}))*|raw|{_TRANSPORTS}))+$")
_PROCESSING_WORDS = frozenset(
    f"{_TRANSPORTS}|{_VARIANTS}|image|rectified|undistorted|colour|grey|video".lower().split("|")
)
"""These say what was done to a sensor's images, and not which sensor took them."""
_POSITION_WORDS = frozenset({"left", "right", "front", "rear", "back", "top", "bottom", "center"})
_MAX_BASELINE_DIFFERENCE_M = 0.005
_MIN_PANORAMA_ASPECT = 4


@dataclass(frozen=True)
class Stream:
    topic: str
    frame_id: str
    image_format: str
    size: tuple[int, int] | None
    """Width and height; None for video, and for images that do not decode."""
    is_raw_message: bool
    message_count: int
    info_topic: str | None
    info: CameraInfo | None

    @property
    def is_16_bit_mono(self) -> bool:
        return self.image_format.startswith(("16UC1", "mono16"))


def is_named_rectified(topic: str) -> bool:
    """ROS marks rectified images only by their topic's name."""
    return bool({"rect", "rectified", "undistorted"} & set(_split_words(topic)))


def make_camera_name(topic: str) -> str:
    """Return `front` for `/front/image_raw`."""
    return _get_namespace(topic).strip("/").replace("/", "_") or "camera"


def read_camera_infos(bag: Bag) -> dict[str, CameraInfo]:
    topics = bag.list_topics("camera_info")
    return {topic: _convert_camera_info(bag.read_first_message(topic)) for topic in topics}


def list_streams(bag: Bag, infos: Mapping[str, CameraInfo]) -> list[Stream]:
    frames = {t: get_header(bag.read_first_message(t))[1] for t in bag.list_topics("image")}
    streams = []
    for topic, frame_id in frames.items():
        message = bag.read_first_message(topic)
        info_topic = _find_info_topic(topic, frames, infos)
        streams.append(
            Stream(
                topic=topic,
                frame_id=frame_id or (infos[info_topic].frame_id if info_topic else ""),
                image_format=get_image_format(message),
                size=_measure_size(message, topic),
                is_raw_message=is_raw_image(message),
                message_count=bag.message_counts[topic],
                info_topic=info_topic,
                info=infos[info_topic] if info_topic else None,
            )
        )
    return streams


def group_by_sensor(streams: Sequence[Stream]) -> dict[str, list[Stream]]:
    """Return each camera's streams by its name, with the one to calibrate from first."""
    candidates = [stream for stream in streams if not _is_derived(stream, streams)]
    # 16-bit grey images may be depth or a LiDAR's own; they count only if nothing else does.
    cameras = [
        stream
        for stream in candidates
        if not stream.is_16_bit_mono or (stream.info and "mono16" in stream.image_format)
    ]
    cameras = cameras or [s for s in candidates if "depth" not in s.topic + s.frame_id]
    groups: list[list[Stream]] = []
    for stream in sorted(cameras, key=lambda stream: -len(_get_sensor_words(stream.topic))):
        for group in groups:
            if any(_is_same_sensor(member, stream) for member in group):
                group.append(stream)
                break
        else:
            groups.append([stream])
    sensors: dict[str, list[Stream]] = {}
    for group in sorted(map(_sort_by_preference, groups), key=lambda group: group[0].topic):
        name = make_camera_name(group[0].topic)
        if name in sensors:
            name = group[0].topic.strip("/").replace("/", "_")
        sensors[name] = group
    return dict(sorted(sensors.items()))


def _is_derived(stream: Stream, streams: Sequence[Stream]) -> bool:
    """Return whether a stream is depth, a LiDAR's panorama, or a side-by-side stereo pair."""
    if re.match(r"32[FS]C1|64FC1|.*compressedDepth", stream.image_format):
        return True
    if stream.size is None:
        # A transport that does not decode is derived if its source is.
        source_topic = stream.topic.rpartition("/")[0]
        sources = [other for other in streams if other.topic == source_topic]
        return any(_is_derived(other, streams) or other.is_16_bit_mono for other in sources)
    width, height = stream.size
    if stream.is_16_bit_mono and width >= _MIN_PANORAMA_ASPECT * height:
        return True
    half_sized = [other for other in streams if other.info and other.size == (width / 2, height)]
    return stream.info is None and len(half_sized) >= 2


def _is_same_sensor(first: Stream, second: Stream) -> bool:
    """A sensor's streams share a frame, a stereo baseline and a raw lens.

    The frame alone does not decide, since several cameras are often left at a driver's default.
    """
    words, other_words = _get_sensor_words(first.topic), _get_sensor_words(second.topic)
    if first.frame_id != second.frame_id:
        return words == other_words and not (first.frame_id and second.frame_id)
    if words == other_words:
        return True
    if _has_position_word({*words} - {*other_words}) and _has_position_word(
        {*other_words} - {*words}
    ):
        return False
    has_optical_frame = "optical" in first.frame_id
    if not (first.info and second.info):
        return has_optical_frame and bool(first.info or second.info)
    baselines = first.info.compute_baseline(), second.info.compute_baseline()
    if (baselines[0] - baselines[1]).norm() > _MAX_BASELINE_DIFFERENCE_M:
        return False
    has_same_matrix = first.info.camera_matrix == second.info.camera_matrix
    are_both_raw = any(first.info.distortion) and any(second.info.distortion)
    are_names_nested = set(words) >= set(other_words) or set(words) <= set(other_words)
    if are_both_raw and not has_same_matrix:
        return False
    if has_optical_frame:
        return has_same_matrix or are_names_nested
    return are_names_nested and has_same_matrix and bool(first.frame_id)


def _has_position_word(words: set[str]) -> bool:
    return any(word.isdigit() or word in _POSITION_WORDS for word in words)


def _sort_by_preference(streams: list[Stream]) -> list[Stream]:
    """Prefer a usable, complete, colour, unrectified and uncompressed stream, in that order."""
    max_count = max(stream.message_count for stream in streams)

    def rank_stream(stream: Stream) -> tuple[Any, ...]:
        return (
            stream.size is None and not identify_codec(stream.image_format),
            stream.info is None,
            stream.is_16_bit_mono,
            stream.message_count < max_count / 2,
            stream.image_format.startswith(("mono", "8UC1")),
            is_named_rectified(stream.topic),
            not stream.is_raw_message,
            stream.size is None,
            -len(_get_sensor_words(stream.topic)),
            len(stream.topic),
            stream.topic,
        )

    return sorted(streams, key=rank_stream)


def _find_info_topic(
    topic: str, image_frames: Mapping[str, str], infos: Mapping[str, CameraInfo]
) -> str | None:
    """Return the CameraInfo in the images' namespace, or else an unused one of their frame."""
    info_topics = {"/" + info_topic.strip("/"): info_topic for info_topic in infos}

    def list_adjacent(image_topic: str) -> list[str]:
        namespace, full_name = _get_namespace(image_topic), "/" + image_topic.strip("/")
        base_name = re.sub(rf"/({_TRANSPORTS})$", "", full_name)
        names = [f"{base_name}/camera_info", f"{namespace}/camera_info", f"{namespace}_info"]
        if _get_sensor_words(base_name) == _get_sensor_words(
            parent := base_name.rpartition("/")[0]
        ):
            names.insert(1, f"{parent}/camera_info")
        return [info_topics[name] for name in names if name in info_topics]

    if adjacent := list_adjacent(topic):
        return adjacent[0]
    used = {name for other in image_frames for name in list_adjacent(other)[:1]}
    unused = [info_topic for info_topic in infos if info_topic not in used]
    frame_id = image_frames[topic]
    matching = [name for name in unused if frame_id and infos[name].frame_id == frame_id]
    if len(matching) > 1:
        words = set(_get_sensor_words(topic))
        matching = [name for name in matching if words <= set(_get_sensor_words(name))]
    if len(matching) == 1:
        return matching[0]
    # image_transport puts it beside the images, but that is ambiguous if several cameras are there.
    parent = _get_namespace(topic).rpartition("/")[0]
    siblings = {_get_sensor_words(other) for other in image_frames if other.startswith(parent)}
    beside = info_topics.get(f"{parent}/camera_info")
    return beside if len(siblings) == 1 and beside in unused else None


def _get_namespace(topic: str) -> str:
    return _STREAM_SUFFIX.sub("", "/" + topic.strip("/"))


def _split_words(topic: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", topic.lower())


def _get_sensor_words(topic: str) -> tuple[str, ...]:
    words = _split_words(re.sub(rf"/({_TRANSPORTS})$", "", topic))
    return tuple(word for word in words if word not in _PROCESSING_WORDS)


def _measure_size(message: Any, topic: str) -> tuple[int, int] | None:
    if is_raw_image(message):
        return message.width, message.height
    if not identify_codec(get_image_format(message)):
        with suppress(DamagedFrameError):
            _, height, width = decode_image(message, topic).shape
            return width, height
    return None


def _convert_camera_info(message: Any) -> CameraInfo:
    distortion, camera_matrix, rectification, projection = (
        tuple(map(float, getattr(message, key if hasattr(message, key) else key.upper())))
        for key in "dkrp"
    )
    window = None
    if hasattr(message, "roi"):  # Foxglove's has neither a region nor binning
        roi = message.roi
        region = roi.x_offset, roi.y_offset, roi.width, roi.height
        is_cropped = roi.width and roi.height and region != (0, 0, message.width, message.height)
        binning = max(message.binning_x, 1), max(message.binning_y, 1)
        if is_cropped or binning != (1, 1):
            sensor_size = message.width, message.height
            window = SensorWindow(sensor_size, region if is_cropped else None, binning)
    return CameraInfo(
        width=message.width,
        height=message.height,
        distortion_model=message.distortion_model,
        distortion=distortion,
        camera_matrix=camera_matrix,
        rectification=rectification,
        projection=projection,
        window=window,
        frame_id=get_header(message)[1],
    )
