"""Reading just enough of an H.264 or H.265 stream to know which packets can be decoded."""

import re
from collections.abc import Iterator
from typing import Literal

Codec = Literal["h264", "h265"]

_START_CODE = b"\x00\x00\x01"
_MAX_HEADER_BYTES = 512
_H264_IDR, _H264_SPS, _H264_PPS = 5, 7, 8
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_H265_RASL, _H265_IRAP, _H265_PARAMETER_SETS = (8, 9), range(16, 22), (32, 33, 34)


def identify_codec(image_format: str) -> Codec | None:
    """Recognize a codec or an encoder's name, such as `h264`, `libx265` or `hevc_nvenc`."""
    if re.search(r"[hx]\.?264|avc", image_format, re.IGNORECASE):
        return "h264"
    return "h265" if re.search(r"[hx]\.?265|hevc", image_format, re.IGNORECASE) else None


class BitstreamParser:
    """Follows a stream of Annex B packets, each with at most one picture, in decoding order."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._parameter_sets: dict[int, bytes] = {}
        self._frame_num_bits: int | None = None
        self._last_reference_frame_num: int | None = None

    @property
    def parameter_sets(self) -> bytes:
        """The latest ones, which a decoder needs before it starts at a keyframe."""
        return b"".join(unit for _, unit in sorted(self._parameter_sets.items()))

    def parse_packet(self, data: bytes) -> Literal["key", "delta", "leading", "broken"] | None:
        """Return the type of the packet's picture, or None if it has none.

        A `leading` picture follows a keyframe, but refers to pictures before it.
        A `broken` one refers to a picture that is missing from the stream.
        """
        is_h264 = self._codec == "h264"
        new_sets: dict[int, bytes] = {}
        for start in _find_units(data):
            unit_type = data[start] & 0x1F if is_h264 else data[start] >> 1 & 0x3F
            if unit_type in ((_H264_SPS, _H264_PPS) if is_h264 else _H265_PARAMETER_SETS):
                end = data.find(_START_CODE, start)
                unit = data[start:end] if end > 0 else data[start:]
                new_sets[unit_type] = new_sets.get(unit_type, b"") + _START_CODE + unit
                self._parameter_sets |= new_sets
                if is_h264 and unit_type == _H264_SPS:
                    self._frame_num_bits = _parse_frame_num_bits(unit)
            elif is_h264 and 1 <= unit_type <= _H264_IDR:
                return self._classify_h264_slice(data[start : start + _MAX_HEADER_BYTES])
            elif not is_h264 and unit_type < _H265_PARAMETER_SETS[0]:
                if unit_type in _H265_IRAP:
                    return "key" if len(self._parameter_sets) == 3 else "broken"
                return "leading" if unit_type in _H265_RASL else "delta"
        return None

    def _classify_h264_slice(self, unit: bytes) -> Literal["key", "delta", "broken"]:
        """An H.264 decoder conceals a lost picture with a stale one, so the gap is found here."""
        if not self._frame_num_bits or _H264_PPS not in self._parameter_sets:
            return "broken"
        is_keyframe = unit[0] & 0x1F == _H264_IDR
        bits = _BitReader(unit)
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            bits.read_exp_golomb()
        frame_num, previous = bits.read(self._frame_num_bits), self._last_reference_frame_num
        is_continuous = (
            previous is not None and (frame_num - previous) % 2**self._frame_num_bits < 2
        )
        if unit[0] & 0x60:  # nal_ref_idc
            self._last_reference_frame_num = frame_num
        if is_keyframe:
            return "key"
        return "delta" if is_continuous else "broken"


def _find_units(data: bytes) -> Iterator[int]:
    """Yield the offset of each NAL unit's header."""
    offset = data.find(_START_CODE)
    while 0 <= offset < len(data) - len(_START_CODE):
        yield offset + len(_START_CODE)
        offset = data.find(_START_CODE, offset + len(_START_CODE))


def _parse_frame_num_bits(sequence_parameter_set: bytes) -> int | None:
    """Return log2_max_frame_num, or None if the SPS is invalid."""
    bits = _BitReader(sequence_parameter_set[:_MAX_HEADER_BYTES])
    profile = bits.read(24) >> 16
    bits.read_exp_golomb()  # seq_parameter_set_id
    if profile in _H264_HIGH_PROFILES:
        is_444 = bits.read_exp_golomb() == 3
        bits.read(is_444)  # separate_colour_plane_flag
        bits.read_exp_golomb()  # bit_depth_luma_minus8
        bits.read_exp_golomb()  # bit_depth_chroma_minus8
        has_scaling_matrix = bits.read(2) & 1
        for index in range((12 if is_444 else 8) * has_scaling_matrix):
            if bits.read(1):
                _skip_scaling_list(bits, 16 if index < 6 else 64)
    bit_count = bits.read_exp_golomb() + 4
    return bit_count if bit_count <= 16 else None


def _skip_scaling_list(bits: _BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.read_exp_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if not scale:
            break


class _BitReader:
    """Reads the payload of an H.264 NAL unit. Past its end, all bits are 0."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\x00\x00\x03", b"\x00\x00")
        self._value, self._remaining_count = int.from_bytes(payload), 8 * len(payload)

    def read(self, bit_count: int) -> int:
        self._remaining_count -= bit_count
        if self._remaining_count < 0:
            return 0
        return self._value >> self._remaining_count & (1 << bit_count) - 1

    def read_exp_golomb(self) -> int:
        zero_count = 0
        while zero_count < 32 and not self.read(1):
            zero_count += 1
        return (1 << zero_count) - 1 + self.read(zero_count)
