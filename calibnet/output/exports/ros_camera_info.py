"""A lens as the YAML file that ROS's `camera_calibration_parsers` reads.

The file describes the recorded images in the camera's own optical frame, so R is the identity and
P is K. A rectifying rotation or a stereo baseline is in the exported tf links instead.
"""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from calibnet.formats.rig_writing import dump_yaml
from calibnet.geometry.distorted_lenses import DistortedLens, Fisheye, Mei
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Camera

_PLUMB_BOB_COUNT, _RATIONAL_COUNT = 5, 8
_COMMENT_WIDTH = 98


def fits_camera_info(lens: Lens) -> bool:
    """Return whether ROS has a model for it; there is none for Mei's or for thin prism terms."""
    has_prism = isinstance(lens, DistortedLens) and any(lens.distortion[_RATIONAL_COUNT:])
    return not (isinstance(lens, Mei) or has_prism)


def format_camera_info(camera: Camera, camera_name: str, frame: str) -> str:
    """`frame` is the tf frame in which the lens applies. `camera_name` must be an identifier."""
    lens = camera.sensor_window.invert(camera.lens) if camera.sensor_window else camera.lens
    model, coefficients = _convert_distortion(lens)
    rows: list[list[float]] = [[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]]
    document = {
        "image_width": lens.width,
        "image_height": lens.height,
        "camera_name": camera_name,
        "camera_matrix": _serialize_matrix(rows),
        "distortion_model": model,
        "distortion_coefficients": _serialize_matrix([coefficients]),
        "rectification_matrix": _serialize_matrix([[1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        "projection_matrix": _serialize_matrix([[*row, 0] for row in rows]),
    }
    sentences = [
        f"It applies at the frame {json.dumps(frame)}, with x right, y down and z forward.",
        "R is the identity and P has no baseline, so a stereo pair must be rectified anew.",
        *(f"Note that {note}." for note in list_camera_info_notes(camera)),
    ]
    lines = [line for text in sentences for line in textwrap.wrap(text, _COMMENT_WIDTH)]
    return "".join(f"# {line}\n" for line in lines) + dump_yaml(document)


def list_camera_info_notes(camera: Camera) -> list[str]:
    """Return what the user must know to get the right projections from the file."""
    notes = []
    if camera.rectified:
        notes.append(
            "its CameraInfo describes the rectified images as they were recorded; publish it "
            "beside those, and do not load it into the driver that rectifies them"
        )
        if any(_convert_distortion(camera.lens)[1]):
            notes.append("those images have residual distortion, so project with K and D, not P")
    if camera.sensor_window:
        notes.append(
            "its CameraInfo is for the whole sensor, so the driver must still state its "
            + camera.sensor_window.describe()
        )
    elif camera.cropped:
        notes.append("its CameraInfo is for the cropped images, so publish it without a roi")
    return notes


def _convert_distortion(lens: Lens) -> tuple[str, list[float]]:
    coefficients = list(lens.distortion) if isinstance(lens, DistortedLens) else []
    if isinstance(lens, Fisheye):
        return "equidistant", coefficients
    if any(coefficients[_PLUMB_BOB_COUNT:]):
        return "rational_polynomial", coefficients[:_RATIONAL_COUNT]
    return "plumb_bob", (coefficients + [0.0] * _PLUMB_BOB_COUNT)[:_PLUMB_BOB_COUNT]


def _serialize_matrix(rows: Sequence[Sequence[float]]) -> dict[str, Any]:
    data = [float(value) for row in rows for value in row]
    return {"rows": len(rows), "cols": len(rows[0]), "data": data}
