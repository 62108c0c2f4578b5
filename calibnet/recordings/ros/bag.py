"""A bag's topics and messages, whatever its storage and however many parts it has."""

import errno
import struct
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from calibnet.errors import DamagedFrameError, InputError, RecordingError
from calibnet.recordings.ros import bag_files
from calibnet.recordings.ros.schemas import (
    MessageKind,
    classify_type,
    get_header,
    make_deserializer,
)
from calibnet.recordings.ros.storage import STORAGES, RawMessage, Storage

Location = tuple[int, int, int]
"""The index of a part, and a message's position in it."""

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_PROBE_COUNT = 3
_MAX_LISTED_TOPIC_COUNT = 12


class Bag:
    """Nothing is deserialized until it is needed, so other topics may be in any format."""

    def __init__(self, path: Path, parts: Sequence[Path] = ()) -> None:
        """`parts` are the files to read, in place of those that `path` holds."""
        self.path = path
        listed_names, listed_types = bag_files.read_metadata(path)
        self._storages: list[Storage] = []
        for file in parts or bag_files.list_parts(path, listed_names):
            with self._translate_errors():
                storage_type = STORAGES[bag_files.get_storage_suffix(file)]
                self._storages.append(storage_type(bag_files.decompress_part(file, self)))
        channel_counts = sum((storage.message_counts for storage in self._storages), Counter())
        self.types: dict[str, str] = {}
        """By topic. Topics without messages are omitted."""
        self.message_counts = Counter[str]()
        for channel, count in sorted(channel_counts.items(), key=lambda item: item[0].topic):
            type_name = channel.type_name or listed_types.get(channel.topic, "no schema")
            self.types.setdefault(channel.topic, type_name)
            self.message_counts[channel.topic] += count
        self.unreadable_topics: dict[str, str] = {}
        """The cause, for each topic of a needed type that does not deserialize."""
        self._first_messages: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first_messages": {}}

    def list_topics(self, kind: MessageKind) -> list[str]:
        """Return the readable topics of this kind, in alphabetical order."""
        topics = [topic for topic, name in self.types.items() if classify_type(name) == kind]
        return [topic for topic in topics if self.read_first_message(topic) is not None]

    def describe_topics(self) -> str:
        """Return a sentence for error messages, which starts with any unreadable topic."""
        for topic, cause in self.unreadable_topics.items():
            return f"{topic} cannot be read: {cause}"
        entries = [f"{topic} ({name.rpartition('/')[2]})" for topic, name in self.types.items()]
        text = ", ".join(entries[:_MAX_LISTED_TOPIC_COUNT]) or "no messages"
        return f"It has {text}{' and more' if len(entries) > _MAX_LISTED_TOPIC_COUNT else ''}"

    def read_first_message(self, topic: str) -> Any:
        """Return the first message that deserializes, or None if the first few do not."""
        if topic not in self._first_messages:
            self._first_messages[topic] = None
            cause = "the bag lists it, but holds none of its messages"
            for _, raw in islice(self.iter_messages([topic]), _MAX_PROBE_COUNT):
                try:
                    self._first_messages[topic] = self.deserialize(raw)
                    break
                except DamagedFrameError as error:
                    cause = textwrap.shorten(str(error.__cause__), 120)
            else:
                self.unreadable_topics[topic] = cause
        return self._first_messages[topic]

    def iter_messages(self, topics: Collection[str]) -> Iterator[tuple[Location, RawMessage]]:
        with self._translate_errors():
            for part_index, storage in enumerate(self._storages):
                for raw in storage.iter_messages(topics):
                    yield (part_index, *raw.position), raw

    def read_message(self, topic: str, location: Location) -> Any:
        try:
            raw = self._storages[location[0]].read_message(topic, location[1:])
        except Exception as error:  # each storage and compression has its own exceptions
            raise DamagedFrameError(f"a message on {topic} is damaged; repair the bag") from error
        return self.deserialize(raw)

    def deserialize(self, raw: RawMessage) -> Any:
        channel = raw.channel
        if not channel.type_name:
            channel = replace(channel, type_name=self.types[channel.topic])
        try:
            return make_deserializer(channel)(_decompress(raw))
        except InputError:
            raise
        except Exception as error:  # each serialization has its own exceptions
            raise DamagedFrameError(
                f"the message on {channel.topic} logged at {raw.log_time_ns / 1e9:.3f} s is "
                "damaged; repair the bag"
            ) from error

    def read_stamp_s(self, raw: RawMessage) -> float:
        """Return the stamp of an image or a cloud, without deserializing a ROS message."""
        data, encoding = raw.data, raw.channel.message_encoding
        has_header = hasattr(self._first_messages.get(raw.channel.topic), "header")
        if not has_header or len(data) < 12 or data.startswith(_ZSTD_MAGIC):
            return get_header(self.deserialize(raw))[0]
        # The stamp follows a sequence number in ROS 1, and the encapsulation header in CDR.
        byte_order = ">" if encoding == "cdr" and not data[1] & 1 else "<"
        seconds, nanoseconds = struct.unpack_from(f"{byte_order}iI", data, 4)
        return seconds + nanoseconds / 1e9

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each storage and compression has its own exceptions
            cause = textwrap.shorten(str(error) or type(error).__name__, 120)
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise RecordingError(f"cannot read {self.path}: {error.strerror}") from error
            if "not supported" in cause:
                raise RecordingError(f"cannot read {self.path} ({cause}); convert it") from error
            raise RecordingError(
                f"{self.path} is damaged or cut short ({cause}); "
                "copy it again, or repair it with `rosbag reindex` or `mcap recover`"
            ) from error


def _decompress(raw: RawMessage) -> bytes:
    """Undo rosbag2's per-message compression. No CDR message starts like a Zstandard frame."""
    is_compressed = raw.channel.message_encoding == "cdr" and raw.data.startswith(_ZSTD_MAGIC)
    return zstd.decompress(raw.data) if is_compressed else raw.data
