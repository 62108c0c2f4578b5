"""The storage formats of bags. Each reads its messages in file order or by position."""

import os
import sqlite3
import weakref
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

Position = tuple[int, int]
"""Identifies a message of a known topic within one file."""


@dataclass(frozen=True)
class Channel:
    topic: str
    type_name: str
    message_encoding: str
    schema_encoding: str = ""
    schema: bytes = b""


class RawMessage(NamedTuple):
    channel: Channel
    log_time_ns: int
    position: Position
    data: bytes


class Storage(Protocol):
    message_counts: Counter[Channel]

    def iter_messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        """Yield the messages of these topics in file order, which need not be that of time."""

    def read_message(self, topic: str, position: Position) -> RawMessage: ...

    def measure_span_ns(self) -> tuple[int, int]:
        """Return the first and the last log time."""


class Ros1Storage:
    """A ROS 1 `.bag` file. A position is a log time, and an ordinal among equal log times."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._readers: dict[int, Any] = {}
        self._channels: dict[int, Channel] = {}
        self.message_counts = Counter[Channel]()
        for connection in self._get_reader().connections:
            schema = connection.msgdef.data.encode()
            channel = Channel(connection.topic, connection.msgtype, "ros1", "ros1msg", schema)
            self._channels[connection.id] = channel
            self.message_counts[channel] += connection.msgcount

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def iter_messages(self, topics: Collection[str], *span_ns: int) -> Iterator[RawMessage]:
        reader = self._get_reader()
        connections = [
            connection for connection in reader.connections if connection.topic in topics
        ]
        if not connections:  # rosbags takes an empty list for all topics
            return
        last_positions: dict[str, Position] = {}
        for connection, log_time_ns, data in reader.messages(connections, *span_ns):
            last_time_ns, last_ordinal = last_positions.get(connection.topic, (-1, 0))
            position = log_time_ns, last_ordinal + 1 if log_time_ns == last_time_ns else 0
            last_positions[connection.topic] = position
            yield RawMessage(self._channels[connection.id], log_time_ns, position, data)

    def read_message(self, topic: str, position: Position) -> RawMessage:
        messages = self.iter_messages([topic], position[0], position[0] + 1)
        return next(message for message in messages if message.position == position)

    def measure_span_ns(self) -> tuple[int, int]:
        return self._get_reader().start_time, self._get_reader().end_time

    def _get_reader(self) -> Any:
        """Return this process's reader. A forked process would share the file offset."""
        from rosbags.rosbag1 import Reader

        if (pid := os.getpid()) not in self._readers:
            reader = Reader(self._path)
            reader.open()
            weakref.finalize(self, reader.close)
            self._readers[pid] = reader
        return self._readers[pid]


class SqliteStorage:
    """A ROS 2 `.db3` file. A position is a row id."""

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with self._connect() as database:
            schemas = {}
            if database.execute("PRAGMA table_info(message_definitions)").fetchall():
                rows = database.execute(
                    "SELECT topic_type, encoding, CAST(encoded_message_definition AS BLOB) "
                    "FROM message_definitions"
                )
                schemas = {name: (encoding, text or b"") for name, encoding, text in rows}
            rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self._channels = {
                topic_id: Channel(topic, type_name, encoding, *schemas.get(type_name, ("", b"")))
                for topic_id, topic, type_name, encoding in rows
            }
            self.message_counts = Counter[Channel]()
            rows = database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id")
            for topic_id, count in rows:
                self.message_counts[self._channels[topic_id]] += count

    def iter_messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        ids = [topic_id for topic_id, channel in self._channels.items() if channel.topic in topics]
        return self._select(f"topic_id IN ({','.join('?' * len(ids))})", ids)

    def read_message(self, topic: str, position: Position) -> RawMessage:
        [message] = self._select("id = ?", [position[0]])
        return message

    def measure_span_ns(self) -> tuple[int, int]:
        with self._connect() as database:
            query = "SELECT min(timestamp), max(timestamp) FROM messages"
            first_ns, last_ns = database.execute(query).fetchone()
        return int(first_ns), int(last_ns)

    def _select(self, condition: str, parameters: list[int]) -> Iterator[RawMessage]:
        query = f"SELECT id, topic_id, timestamp, data FROM messages WHERE {condition} ORDER BY id"
        with self._connect() as database:
            for row_id, topic_id, log_time_ns, data in database.execute(query, parameters):
                yield RawMessage(self._channels[topic_id], log_time_ns, (row_id, 0), data)

    def _connect(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._uri, uri=True, check_same_thread=False))


class McapStorage:
    """An `.mcap` file of any profile, with or without chunks, indexes and a summary.

    A position is the offset of a top-level record, and the message's index in it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[int, array[int]] = defaultdict(_make_offset_array)
        """By channel id, the top-level records that hold its messages."""
        self._cache: tuple[int, list[Any]] = -1, []
        with path.open("rb") as file:
            schemas, channels, counts = self._read_summary(file) or self._scan_records(file)
        self._channels = {}
        self.message_counts = Counter[Channel]()
        for channel_id, record in channels.items():
            schema = schemas.get(record.schema_id)
            name, *definition = (schema.name, schema.encoding, schema.data) if schema else ("",)
            channel = Channel(record.topic, name, record.message_encoding, *definition)
            self._channels[channel_id] = channel
            self.message_counts[channel] += counts.get(channel_id, 0)

    def iter_messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        ids = {key for key, channel in self._channels.items() if channel.topic in topics}
        for offset in sorted({offset for key in ids for offset in self._offsets[key]}):
            for index, record in enumerate(self._read_messages_at(offset)):
                if record.channel_id in ids:
                    yield self._convert(record, (offset, index))

    def read_message(self, topic: str, position: Position) -> RawMessage:
        return self._convert(self._read_messages_at(position[0])[position[1]], position)

    def measure_span_ns(self) -> tuple[int, int]:
        offsets = [
            offset for channel_offsets in self._offsets.values() for offset in channel_offsets
        ]
        records = self._read_messages_at(min(offsets)) + self._read_messages_at(max(offsets))
        log_times_ns = [record.log_time for record in records]
        return min(log_times_ns), max(log_times_ns)

    def _convert(self, record: Any, position: Position) -> RawMessage:
        return RawMessage(self._channels[record.channel_id], record.log_time, position, record.data)

    def _read_summary(self, file: IO[bytes]) -> tuple[Any, Any, Any] | None:
        """Return schemas, channels and counts, or None unless the summary indexes everything."""
        from mcap.reader import SeekingReader

        summary = SeekingReader(file).get_summary()
        if not (summary and summary.statistics and summary.chunk_indexes):
            return None
        counts = summary.statistics.channel_message_counts
        indexed_ids = {
            key for chunk in summary.chunk_indexes for key in chunk.message_index_offsets
        }
        if not indexed_ids or not indexed_ids <= counts.keys() & summary.channels.keys():
            return None
        schema_ids = {channel.schema_id for channel in summary.channels.values()}
        if not schema_ids <= {0, *summary.schemas}:
            return None
        for chunk in summary.chunk_indexes:
            for channel_id in chunk.message_index_offsets or indexed_ids:
                self._offsets[channel_id].append(chunk.chunk_start_offset)
        return summary.schemas, summary.channels, counts

    def _scan_records(self, file: IO[bytes]) -> tuple[Any, Any, Any]:
        from mcap import records
        from mcap.stream_reader import StreamReader

        schemas, channels, counts = {}, {}, Counter[int]()
        offset = file.seek(0)
        for top_level_record in StreamReader(file, emit_chunks=True).records:
            for record in _unpack_chunk(top_level_record):
                if isinstance(record, records.Schema):
                    schemas[record.id] = record
                elif isinstance(record, records.Channel):
                    channels[record.id] = record
                elif isinstance(record, records.Message):
                    counts[record.channel_id] += 1
                    offsets = self._offsets[record.channel_id]
                    if not offsets or offsets[-1] != offset:
                        offsets.append(offset)
            offset = file.tell()
        return schemas, channels, counts

    def _read_messages_at(self, offset: int) -> list[Any]:
        from mcap.records import Message
        from mcap.stream_reader import StreamReader

        cached_offset, messages = self._cache
        if cached_offset != offset:
            with self._path.open("rb") as file:
                file.seek(offset)
                record = next(StreamReader(file, skip_magic=True, emit_chunks=True).records)
            messages = [item for item in _unpack_chunk(record) if isinstance(item, Message)]
            self._cache = offset, messages
        return messages


def _make_offset_array() -> array[int]:
    return array("q")


def _unpack_chunk(record: Any) -> list[Any]:
    from mcap.records import Chunk
    from mcap.stream_reader import breakup_chunk

    if not isinstance(record, Chunk):
        return [record]
    if record.compression not in ("", "zstd", "lz4"):
        raise ValueError(f"the compression {record.compression} is not supported")
    return breakup_chunk(record, validate_crc=True)


STORAGES: dict[str, type[Ros1Storage | SqliteStorage | McapStorage]] = {
    ".bag": Ros1Storage,
    ".db3": SqliteStorage,
    ".mcap": McapStorage,
}
