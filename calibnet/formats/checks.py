"""Building lenses and poses from the numbers in a file, with the usual mistakes named."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.geometry import poses
from calibnet.geometry.distorted_lenses import MODELS
from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.geometry.sensor_window import MIN_IMAGE_SIDE_PX

MAX_IMAGE_SIDE_PX = 16384
MAX_OFFSET_M = 100.0
MAX_READOUT_TIME_S = 0.3
_MAX_ROTATION_ERROR = 0.05
_PLACEHOLDER_FIELDS_OF_VIEW_DEG = {"pinhole": 70.0, "fisheye": 160.0, "mei": 160.0}
"""Across the image's longer side."""
_COEFFICIENT_ORDERS = {
    "pinhole": "k1, k2, p1, p2, and optionally k3, k4 to k6, and s1 to s4",
    "fisheye": "k1, k2, k3, k4",
    "mei": "xi, k1, k2, p1, p2",
}


def build_lens(
    width: int,
    height: int,
    intrinsics: Sequence[float],
    model: str = "pinhole",
    distortion: Sequence[float] = (),
    cropped: bool = False,
) -> Lens:
    """Validate the parameters and return their lens.

    With `cropped`, the image is a region of a larger one, so its size says nothing about them.
    """
    fx, fy, cx, cy = intrinsics
    _validate_size(width, height)
    # These limits admit fields of view from 1° to 169°, and any fisheye's.
    max_focal_px = 57 * (MAX_IMAGE_SIDE_PX if cropped else max(width, height))
    if not (width / 20 < fx < max_focal_px and height / 20 < fy < max_focal_px):
        raise RigError(
            f"focal lengths {fx:g} and {fy:g} do not fit a {width} × {height} image; "
            "give intrinsics in pixels, as fx, fy, cx, cy"
        )
    if cropped:
        is_centre_valid = abs(cx) < MAX_IMAGE_SIDE_PX and abs(cy) < MAX_IMAGE_SIDE_PX
    else:
        is_centre_valid = 0 < cx < width and 0 < cy < height
    if not (is_centre_valid and 1 / 3 < fx / fy < 3):
        raise RigError(_describe_size_mismatch(width, height, intrinsics))
    if model == "pinhole" and not any(distortion):
        return Pinhole(width, height, fx, fy, cx, cy)

    lens = MODELS[model](width, height, fx, fy, cx, cy, _validate_distortion(model, distortion))
    if lens.unproject(torch.tensor([cx + min(width, height) / 4, cy])).isnan().any():
        raise RigError(
            "the distortion folds the image over near its centre; "
            f"give {_COEFFICIENT_ORDERS[model]} in this order, and check the model"
        )
    return lens


def build_placeholder_lens(width: int, height: int, model: str = "pinhole") -> Lens:
    """Return a centred lens without distortion, for a camera whose intrinsics are unknown."""
    _validate_size(width, height)
    half_angle = math.radians(_PLACEHOLDER_FIELDS_OF_VIEW_DEG[model]) / 2
    radii = {
        "pinhole": math.tan(half_angle),
        "fisheye": half_angle,
        "mei": math.tan(half_angle / 2),
    }
    focal_px = max(width, height) / 2 / radii[model]
    intrinsics = focal_px, focal_px, (width - 1) / 2, (height - 1) / 2
    return build_lens(width, height, intrinsics, model, (1, 0, 0, 0, 0) if model == "mei" else ())


def validate_readout_time(readout_time_s: float) -> None:
    if abs(readout_time_s) > MAX_READOUT_TIME_S:
        raise RigError(
            f"readout_time_s must be within ±{MAX_READOUT_TIME_S} s, not {readout_time_s:g}; "
            f"for {readout_time_s:g} ms, write {readout_time_s / 1000:g}"
        )


def _validate_size(width: int, height: int) -> None:
    if not all(MIN_IMAGE_SIDE_PX <= side <= MAX_IMAGE_SIDE_PX for side in (width, height)):
        raise RigError(
            f"an image's sides must be from {MIN_IMAGE_SIDE_PX} to {MAX_IMAGE_SIDE_PX} px, "
            f"not {width} × {height}"
        )


def _validate_distortion(model: str, distortion: Sequence[float]) -> tuple[float, ...]:
    coefficients = tuple(map(float, distortion))
    if model == "pinhole" and not any(coefficients[12:]):  # OpenCV pads its tilt terms with zeros
        coefficients = coefficients[:12]
    if model == "fisheye" and not coefficients:
        coefficients = (0.0,) * 4
    if (
        len(coefficients) not in MODELS[model].counts
        or not math.isfinite(sum(coefficients))
        or (model == "mei" and coefficients[0] < 0)
    ):
        raise RigError(
            f"a {model} lens's distortion must be {_COEFFICIENT_ORDERS[model]}, "
            f"not {list(coefficients)}"
        )
    return coefficients


def validate_scale(lens: Lens) -> None:
    """Refuse the intrinsics of a resized image: cx and cy are off centre by the same factor."""
    scale_x, scale_y = 2 * lens.cx / lens.width, 2 * lens.cy / lens.height
    if abs(scale_x - scale_y) < 0.12 * scale_x and not 0.7 < scale_x < 1.4:
        intrinsics = lens.fx, lens.fy, lens.cx, lens.cy
        raise RigError(_describe_size_mismatch(lens.width, lens.height, intrinsics))


def _describe_size_mismatch(width: int, height: int, intrinsics: Sequence[float]) -> str:
    return (
        f"intrinsics {list(intrinsics)} do not fit a {width} × {height} image, but rather one of "
        f"about {2 * intrinsics[2]:.0f} × {2 * intrinsics[3]:.0f}; give fx, fy, cx, cy in this "
        "order and for this size (for a region of the sensor, add `cropped: true`)"
    )


def build_pose(matrix: Tensor) -> Tensor:
    """Return the rigid float64 transform nearest to a (3 or 4, 4) matrix with rounded entries."""
    matrix = matrix.double()
    rotation, translation = matrix[:3, :3], matrix[:3, 3]
    if len(matrix) == 4 and not torch.allclose(matrix[3], matrix.new_tensor([0, 0, 0, 1])):
        raise RigError("the extrinsic's last row must be 0, 0, 0, 1; is the matrix transposed?")
    if not matrix.isfinite().all() or math.hypot(*translation.tolist()) > MAX_OFFSET_M:
        raise RigError(f"the extrinsic's translation must be under {MAX_OFFSET_M:g}, in metres")
    nearest = poses.nearest_rotation(rotation)
    if (nearest - rotation).abs().max() > _MAX_ROTATION_ERROR:
        raise RigError(
            "the extrinsic's upper left 3 × 3 is not a rotation; look for a wrong sign or a typo"
        )
    return poses.rigid(nearest, translation)
