"""The report's images and points, encoded within a size budget."""

import base64
import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.output.report.depth_edges import find_depth_edges
from calibnet.results import MAX_PREVIEW_SIDE_PX, Calibration, Preview

_TOTAL_BYTES = 9_600_000
"""Of all frames, before Base64 adds a third."""
_MAX_FRAME_BYTES, _MAX_FRAME_COUNT = 900_000, 64
_IMAGE_FRACTION = 0.5
_TYPICAL_JPEG_BYTES_PER_PIXEL = 0.17
_MAX_SCANNER_DISTANCE_M = 1.2
_MARGIN_FRACTION = 0.15
"""Of the image's size: points this far outside it are kept as densely as those within."""
_OUTSIDE_FRACTION = 0.15
"""Of the points: all other directions, for large nudges and for the 3D view."""
_POINT_RECORD = np.dtype([("xyz", "<i2", 3), ("flags", "u1"), ("intensity", "u1")])
"""Metres are `xyz` × 2^(e - 15), with e in the low four bits of `flags`. Bit 4 marks an edge."""


@dataclass(frozen=True)
class EncodedFrame:
    name: str
    lidar: str | None
    image_url: str
    points: str
    """`_POINT_RECORD`s in Base64, in the reference LiDAR's frame."""
    has_intensity: bool


def encode_frames(calibration: Calibration) -> dict[str, list[EncodedFrame]]:
    """Return each camera's frames. With many cameras, each gets fewer and smaller ones."""
    count_limit = max(_MAX_FRAME_COUNT // max(len(calibration.cameras), 1), 1)
    previews = {name: calibration.list_previews(name)[:count_limit] for name in calibration.cameras}
    frame_bytes = min(_TOTAL_BYTES // max(sum(map(len, previews.values())), 1), _MAX_FRAME_BYTES)
    return {
        name: [_encode_frame(calibration, name, preview, frame_bytes) for preview in previews[name]]
        for name in previews
    }


def encode_image(rgb: NDArray[np.uint8], max_bytes: float) -> str:
    """Return a JPEG data URL, of a smaller image if this one exceeds `max_bytes`."""
    height, width = rgb.shape[:2]
    bytes_per_pixel = max_bytes / (width * height)
    scale = min(MAX_PREVIEW_SIDE_PX / max(width, height), 1)
    scale = min(scale, math.sqrt(bytes_per_pixel / _TYPICAL_JPEG_BYTES_PER_PIXEL))
    quality = 85 if bytes_per_pixel > 2 * _TYPICAL_JPEG_BYTES_PER_PIXEL else 70
    while True:
        size = max(round(scale * width), 1), max(round(scale * height), 1)
        # Area averaging is slow, and a bilinear filter is enough down to half the size.
        resized = cv2.resize(
            rgb, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
        )
        bgr = cv2.cvtColor(resized, cv2.COLOR_RGB2BGR)
        jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        if len(jpeg) <= max_bytes or size == (1, 1):
            break
        scale *= 0.9 * math.sqrt(max_bytes / len(jpeg))
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()


def _encode_frame(
    calibration: Calibration, name: str, preview: Preview, max_bytes: int
) -> EncodedFrame:
    rgb = cv2.merge([channel.numpy() for channel in preview.image])
    image_url = encode_image(np.asarray(rgb, np.uint8), _IMAGE_FRACTION * max_bytes)
    max_count = int((1 - _IMAGE_FRACTION) * max_bytes) // _POINT_RECORD.itemsize

    reference_from_lidar = torch.eye(4, dtype=torch.float64)
    if preview.lidar is not None:
        reference_from_lidar = calibration.rig.get_lidar_poses()[preview.lidar]
    camera, is_near = calibration.rig.cameras[name], np.ones(len(preview.points), bool)
    camera_from_scan = None
    if camera.camera_from_lidar is not None and calibration.cameras[name].verdict != "failed":
        camera_from_scan = camera.camera_from_lidar @ reference_from_lidar
        camera_points = poses.transform(camera_from_scan, preview.points)
        is_near = _widen_lens(camera.lens).observe(camera_points)[1].numpy()
    near_indices = np.flatnonzero(is_near)
    origin = _find_viewpoint(preview, camera_from_scan).numpy()
    is_edge = np.zeros(len(is_near), bool)
    is_edge[near_indices] = find_depth_edges(preview.points.numpy()[near_indices] - origin)

    rng = np.random.default_rng(0)  # a regular stride would alias with the scan's pattern
    indices = _sample(rng, np.flatnonzero(~is_near), int(_OUTSIDE_FRACTION * max_count))
    indices = np.append(indices, _sample(rng, np.flatnonzero(is_edge), max_count // 3))
    indices = np.append(
        indices, _sample(rng, np.flatnonzero(is_near & ~is_edge), max_count - len(indices))
    )
    indices.sort()

    points = poses.transform(
        reference_from_lidar, preview.points[torch.from_numpy(indices)]
    ).numpy()
    records = _pack_points(points, is_edge[indices])
    if preview.intensity is not None and len(indices):
        records["intensity"] = _equalize(preview.intensity.numpy()[indices])
    return EncodedFrame(
        name=preview.frame,
        lidar=preview.lidar,
        image_url=image_url,
        points=base64.b64encode(records.tobytes()).decode(),
        has_intensity=len(records) > 0 and bool(np.ptp(records["intensity"])),
    )


def _find_viewpoint(preview: Preview, camera_from_scan: Tensor | None) -> Tensor:
    """Return the position from which to find edges: the scanner's, or else the camera's.

    An origin that is far from the camera may be that of a vehicle frame, on the ground.
    """
    if preview.origin is not None and preview.origin.any():
        return preview.origin
    position = (
        torch.zeros(3) if camera_from_scan is None else poses.inverse(camera_from_scan)[:3, 3]
    )
    return position.float() if position.norm() > _MAX_SCANNER_DISTANCE_M else torch.zeros(3)


def _widen_lens(lens: Lens) -> Lens:
    margin_px = round(_MARGIN_FRACTION * max(lens.width, lens.height))
    return lens.crop(
        -margin_px, -margin_px, lens.width + 2 * margin_px, lens.height + 2 * margin_px
    )


def _sample(rng: np.random.Generator, indices: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    return indices if len(indices) <= count else rng.choice(indices, count, False, shuffle=False)


def _pack_points(points: NDArray[np.float32], is_edge: NDArray[np.bool_]) -> NDArray[np.void]:
    """An exponent for each point keeps its direction within 0.004°, from 0.5 m to 32 km."""
    records = np.zeros(len(points), _POINT_RECORD)
    exponents = np.frexp(np.maximum.reduce(np.abs(points).T.copy()))[1].clip(0, 15)
    records["xyz"] = np.ldexp(points, 15 - exponents[:, None]).round().clip(-32767, 32767)
    records["flags"] = exponents + 16 * is_edge
    return records


def _equalize(intensity: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return ranks from 0 to 255, since scanners differ in scale and reflectors are outliers."""
    levels = np.sort(intensity)[np.arange(1, 256) * len(intensity) // 256]
    return np.searchsorted(levels, intensity)
