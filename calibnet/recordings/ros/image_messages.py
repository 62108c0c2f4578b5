"""Decoding raw and compressed image messages."""

import struct
from compression import zstd
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.recordings.images import convert_to_tensor, decode_image_bytes
from calibnet.recordings.ros.schemas import get_header

_ZSTD_HEADER = struct.Struct("<IIBII")
"""zstd_image_transport's height, width, is_bigendian, step and length of the encoding."""
_MAX_IMAGE_BYTES = 2**31 - 1
_RGB_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
"""BT.601 with limited range, as in OpenCV's conversions of the other YUV encodings."""


def get_image_format(message: Any) -> str:
    """Return the pixel encoding of a raw image, or the format of a compressed one."""
    return str(message.format if hasattr(message, "format") else message.encoding)


def is_raw_image(message: Any) -> bool:
    return hasattr(message, "step")


def decode_image(message: Any, topic: str) -> Tensor:
    """Return (3, H, W) uint8 RGB."""
    from rosbags.image import ImageError

    try:
        pixels = _decode_raw(message) if is_raw_image(message) else _decode_compressed(message)
        return convert_to_tensor(pixels)
    except (ImageError, ValueError, TypeError, struct.error, zstd.ZstdError, cv2.error) as error:
        raise DamagedFrameError(
            f"the {get_image_format(message)[:40]} image on {topic} at "
            f"{get_header(message)[0]:.3f} s does not decode; "
            "record raw, JPEG, PNG, H.264 or H.265 images"
        ) from error


def _decode_compressed(message: Any) -> NDArray[Any]:
    image_format = get_image_format(message)
    if image_format == "zstd":
        return _decode_raw(_unpack_zstd(bytes(message.data)))
    pixels = decode_image_bytes(np.frombuffer(message.data, np.uint8))
    # The format reads `original; jpeg compressed stored`. A mosaic is stored as a grey image.
    original_encoding = image_format.partition(";")[0].strip()
    if original_encoding.startswith("bayer"):
        return _convert_to_rgb(pixels[..., 0].copy(), original_encoding)
    return pixels


def _unpack_zstd(data: bytes) -> SimpleNamespace:
    height, width, is_bigendian, step, encoding_length = _ZSTD_HEADER.unpack_from(data)
    payload_start = _ZSTD_HEADER.size + encoding_length
    max_length = min(3 * height * step, _MAX_IMAGE_BYTES)
    return SimpleNamespace(
        height=height,
        width=width,
        step=step,
        is_bigendian=is_bigendian,
        encoding=data[_ZSTD_HEADER.size : payload_start].decode(),
        data=zstd.ZstdDecompressor().decompress(data[payload_start:], max_length),
    )


def _decode_raw(message: Any) -> NDArray[Any]:
    """rosbags-image's own decoder ignores padded rows and the second plane of NV12."""
    from rosbags.image.image import to_cvtype

    encoding, height, width = message.encoding, message.height, message.width
    if encoding == "nv24":
        return _decode_nv24(message)
    _, _, type_name, channel_count = to_cvtype(encoding)
    is_bigendian = getattr(message, "is_bigendian", False)
    dtype = np.dtype(type_name).newbyteorder(">" if is_bigendian else "<")
    row_count = height * 3 // 2 if encoding.startswith("nv") else height
    pixel_bytes = channel_count * dtype.itemsize
    strides = max(message.step, width * pixel_bytes), pixel_bytes, dtype.itemsize
    stored = np.ndarray((row_count, width, channel_count), dtype, message.data, 0, strides)
    pixels = stored.astype(type_name)
    if encoding[0].isdigit():  # such as 8UC3, which is BGR by OpenCV's convention
        return pixels[..., [2, 1, 0] if channel_count > 2 else [0, 0, 0]]
    return _convert_to_rgb(pixels, encoding)


def _decode_nv24(message: Any) -> NDArray[np.uint8]:
    """Decode a plane of Y, followed by one of interleaved U and V with twice the row stride."""
    shape = message.height, message.width
    stride = len(message.data) // max(3 * message.height, 1)
    if stride < message.width:
        raise ValueError("the data is too short")
    luma = np.ndarray(shape, np.uint8, message.data, 0, (stride, 1))
    chroma = np.ndarray((*shape, 2), np.uint8, message.data, stride * shape[0], (2 * stride, 2, 1))
    offset = -_RGB_FROM_YUV @ [16, 128, 128]
    rgb = cv2.transform(np.dstack([luma, chroma]), np.column_stack([_RGB_FROM_YUV, offset]))
    return np.asarray(rgb, np.uint8)


def _convert_to_rgb(pixels: NDArray[Any], encoding: str) -> NDArray[Any]:
    from rosbags.image.image import convert_color

    return convert_color(pixels, encoding, "rgb16" if encoding.endswith("16") else "rgb8")
