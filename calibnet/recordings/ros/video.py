"""Random access to the pictures of an H.264 or H.265 topic, through OpenCV's FFmpeg."""

import io
import os
from array import array
from collections.abc import Iterator
from typing import Any

import cv2
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.recordings.images import convert_to_tensor
from calibnet.recordings.ros.bag import Bag, Location
from calibnet.recordings.ros.bitstream import BitstreamParser, Codec

_MATROSKA_CODECS = {"h264": b"V_MPEG4/ISO/AVC", "h265": b"V_MPEGH/ISO/HEVC"}
_TICKS_PER_PICTURE = 100
_MAX_REORDER_COUNT = 32
"""A picture is never output this many pictures after a later one."""


class VideoTrack:
    """The decodable packets of one topic. Only one decoder's state is in memory.

    OpenCV reads containers only, so the packets are streamed to it as Matroska. Each carries its
    display index as its time, which identifies the pictures even if some are reordered or lost.
    """

    def __init__(self, bag: Bag, topic: str, codec: Codec) -> None:
        self._bag, self._topic, self._codec = bag, topic, codec
        self._parser = BitstreamParser(codec)
        self._locations = array("q")
        self._start_packets = array("q")
        """For each packet, the keyframe from which it can be decoded."""
        self._parameter_sets: dict[int, bytes] = {}
        """By keyframe."""
        self._keyframes: list[int] = []
        """The last two of the current unbroken sequence."""
        self._display_indices: list[int] = []
        self._decoders: dict[int, _Decoder] = {}
        """By process id."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoders": {}}

    def add_packet(self, location: Location, data: bytes) -> bool:
        """Take the next packet in decoding order, and return whether it has a decodable picture."""
        picture_type = self._parser.parse_packet(data)
        packet_index = len(self._start_packets)
        if picture_type == "key":
            self._keyframes = [*self._keyframes[-1:], packet_index]
            self._parameter_sets[packet_index] = self._parser.parameter_sets
        elif picture_type == "broken":
            self._keyframes = []
        required_count = 2 if picture_type == "leading" else 1
        if picture_type is None or len(self._keyframes) < required_count:
            return False
        self._start_packets.append(self._keyframes[-required_count])
        self._locations.extend(location)
        return True

    def set_display_indices(self, display_indices: list[int]) -> None:
        """Give each packet's rank by stamp, once all have been added."""
        self._display_indices = display_indices

    def read_picture(self, packet_index: int) -> Tensor:
        """Return (3, H, W) uint8 RGB. Reading in order decodes each packet once."""
        target = self._display_indices[packet_index]
        start_packet = self._start_packets[packet_index]
        decoder = self._decoders.get(os.getpid())
        keyframe_index = self._display_indices[start_packet]
        can_continue = decoder and keyframe_index - 1 <= decoder.last_index < target
        picture = decoder.seek(target) if decoder and can_continue else None
        if picture is None:
            decoder = self._decoders[os.getpid()] = _Decoder(self._iter_matroska(start_packet))
            picture = decoder.seek(target)
        if picture is None:
            raise DamagedFrameError(
                f"picture {target} of the {self._codec} video on {self._topic} does not decode; "
                "record the topic without losing messages"
            )
        return picture

    def _iter_matroska(self, start_packet: int) -> Iterator[bytes]:
        """Yield a header, and then a cluster for each packet."""
        yield _make_matroska_header(self._codec)
        for packet_index in range(start_packet, len(self._start_packets)):
            part_index, first, second = self._locations[3 * packet_index : 3 * packet_index + 3]
            try:
                message = self._bag.read_message(self._topic, (part_index, first, second))
            except DamagedFrameError:
                return
            parameter_sets = self._parameter_sets.get(packet_index, b"")
            # Track 1, no time offset, and the keyframe flag.
            block = b"\x81\0\0" + (b"\x80" if parameter_sets else b"\0")
            block += parameter_sets + bytes(message.data)
            time = _TICKS_PER_PICTURE * self._display_indices[packet_index]
            yield _make_element("1F43B675", _make_element("E7", time), _make_element("A3", block))


class _Decoder:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        stream: Any = _ChunkStream(chunks)
        self._capture = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        self.last_index = -1

    def seek(self, display_index: int) -> Tensor | None:
        """Decode forward to a picture, and return it; None if it is not output."""
        while self.last_index < display_index + _MAX_REORDER_COUNT and self._capture.grab():
            self.last_index = round(self._capture.get(cv2.CAP_PROP_PTS))
            if self.last_index == display_index:
                is_valid, bgr = self._capture.retrieve()
                return convert_to_tensor(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)) if is_valid else None
        return None


class _ChunkStream(io.BufferedIOBase):
    """An unseekable file that pulls its contents from an iterator."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int | None = -1) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        return -1


def _make_element(element_id: str, *contents: bytes | int) -> bytes:
    """Return an EBML element with an eight-byte size."""
    body = b"".join(part.to_bytes(8) if isinstance(part, int) else part for part in contents)
    return bytes.fromhex(element_id) + (1 << 56 | len(body)).to_bytes(8) + body


def _make_matroska_header(codec: Codec) -> bytes:
    tick_ns = 1_000_000
    document_type = _make_element("1A45DFA3", _make_element("4282", b"matroska"))
    unbounded_segment = bytes.fromhex("18538067FF")
    segment_info = _make_element("1549A966", _make_element("2AD7B1", tick_ns))
    track_number, video_type = _make_element("D7", 1), _make_element("83", 1)
    codec_id = _make_element("86", _MATROSKA_CODECS[codec])
    picture_duration = _make_element("23E383", _TICKS_PER_PICTURE * tick_ns)
    track = _make_element("AE", track_number, video_type, codec_id, picture_duration)
    return document_type + unbounded_segment + segment_info + _make_element("1654AE6B", track)
