"""The message types that calibnet reads, and their deserialization."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, Literal

from calibnet.errors import RecordingError
from calibnet.recordings.ros.storage import Channel

MessageKind = Literal["cloud", "image", "camera_info", "transforms", "odometry"]

_KINDS: dict[MessageKind, str] = {
    "cloud": r"sensor_msgs/PointCloud2|foxglove/PointCloud|\w*livox\w*/CustomMsg",
    "image": r"sensor_msgs/(Compressed)?Image|\w+/FFMPEGPacket"
    r"|foxglove/(RawImage|CompressedImage|CompressedVideo)",
    "camera_info": r"sensor_msgs/CameraInfo|foxglove/CameraCalibration",
    "transforms": r"tf2_msgs/TFMessage|tf/tfMessage|foxglove/FrameTransforms?",
    "odometry": r"nav_msgs/Odometry|foxglove/Odometry",
}
_LIVOX_DEFINITIONS = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
    "uint8[3] rsvd\nCustomPoint[] points",
}
_EXTRA_DEFINITIONS = {
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header\nint32 width\n"
    "int32 height\nstring encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\n"
    "uint8[] data\nstring format",
} | {
    f"{package}/msg/{name}": definition
    for package in ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
    for name, definition in _LIVOX_DEFINITIONS.items()
}
"""For bags that do not carry their message definitions, beside the standard ones."""


def classify_type(type_name: str) -> MessageKind | None:
    """Return what a ROS or Foxglove type holds, or None if calibnet has no use for it."""
    name = re.sub(r"/msg/|\.", "/", type_name).replace("foxglove_msgs/", "foxglove/")
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)


def get_header(message: Any) -> tuple[float, str]:
    """Return the stamp in seconds and the frame of a ROS or Foxglove message."""
    if hasattr(message, "header"):
        stamp, frame_id = message.header.stamp, message.header.frame_id
    else:
        stamp, frame_id = message.timestamp, message.frame_id
    is_protobuf = hasattr(stamp, "nanos")
    stamp_s = stamp.seconds + stamp.nanos / 1e9 if is_protobuf else stamp.sec + stamp.nanosec / 1e9
    return stamp_s, normalize_frame_id(frame_id)


def normalize_frame_id(frame_id: str) -> str:
    """tf2 drops the leading slash that ROS 1 allowed."""
    return frame_id.lstrip("/")


@lru_cache(maxsize=256)
def make_deserializer(channel: Channel) -> Callable[[bytes], Any]:
    """Use the channel's own schema, or the standard one if that is missing or in a foreign form."""
    if channel.message_encoding == "protobuf":
        return _make_protobuf_deserializer(channel)
    if channel.message_encoding not in ("cdr", "ros1"):
        raise ValueError(f"its encoding {channel.message_encoding} is not ros1, cdr or protobuf")
    is_ros1 = channel.message_encoding == "ros1"
    type_name = re.sub(r"/(msg/)?", "/msg/", channel.type_name, count=1)
    store = _parse_schema(type_name, channel.schema_encoding, channel.schema)
    standard_store = _load_standard_types(is_ros1)
    if store is None or _lacks_standard_fields(store, standard_store):
        store = standard_store
    if type_name not in store.types:
        raise ValueError(f"the bag has no definition of {channel.type_name}")
    return partial(store.deserialize_ros1 if is_ros1 else store.deserialize_cdr, typename=type_name)


def _make_protobuf_deserializer(channel: Channel) -> Callable[[bytes], Any]:
    from mcap.records import Schema

    try:
        from mcap_protobuf.decoder import DecoderFactory
    except ImportError as error:
        raise RecordingError(
            f"{channel.topic} holds protobuf messages; install the extra for them with "
            "pip install 'calibnet[protobuf]'"
        ) from error
    schema = Schema(
        id=1, name=channel.type_name, encoding=channel.schema_encoding, data=channel.schema
    )
    if (deserializer := DecoderFactory().decoder_for("protobuf", schema)) is None:
        raise ValueError(f"the bag has no protobuf schema of {channel.type_name}")
    return deserializer


@lru_cache(maxsize=256)
def _parse_schema(type_name: str, encoding: str, schema: bytes) -> Any:
    """Return a type store, or None unless the schema defines the type and all its parts."""
    from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

    with suppress(Exception):  # rosbags' parsers have no common exception
        text, types = schema.decode(), dict[str, Any]()
        if encoding == "ros2idl":
            for section in re.split(r"^=+\nIDL: .*\n", text, flags=re.MULTILINE):
                types |= get_types_from_idl(section) if section.strip() else {}
        elif encoding in ("ros1msg", "ros2msg") and text.strip():
            types = get_types_from_msg(text, type_name)
        store = get_typestore(Stores.EMPTY)
        store.register(types)
        store.get_msgdef(type_name)
        return store
    return None


def _lacks_standard_fields(store: Any, standard_store: Any) -> bool:
    def get_field_names(types: Any, type_name: str) -> set[str]:
        # Converters may drop ROS 1's sequence number from the header, and nothing reads it.
        return {name.lower() for name, _ in types.fielddefs[type_name][1]} - {"seq"}

    type_names = (
        store.fielddefs.keys() & standard_store.fielddefs.keys() - _EXTRA_DEFINITIONS.keys()
    )
    return any(
        get_field_names(standard_store, name) - get_field_names(store, name) for name in type_names
    )


@cache
def _load_standard_types(is_ros1: bool) -> Any:
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, definition in _EXTRA_DEFINITIONS.items():
        if name not in store.types:
            store.register(get_types_from_msg(definition, name))
    return store
