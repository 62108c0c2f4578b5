"""LiDAR points drawn on an image."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.results import Calibration, Preview

_MAX_WIDTH = 1400
_NEAR_M, _FAR_M = DEPTH_RANGE_M = 2.0, 60.0
"""The depths at the ends of the colour scale."""


def draw_before_and_after(calibration: Calibration, camera: str) -> dict[str, NDArray[np.uint8]]:
    """Return overlays by title. A failed camera has no "After"; one without a guess no "Before"."""
    if camera not in calibration.previews:
        return {}
    rigs = {"Before": calibration.guess} if camera in calibration.guess.get_poses() else {}
    if calibration.cameras[camera].verdict != "failed":
        rigs["After"] = calibration.rig
    overlays, result_lens = {}, calibration.rig.cameras[camera].lens
    for title, rig in rigs.items():
        lens = rig.cameras[camera].lens if rig.cameras[camera].has_intrinsics else result_lens
        overlays[title] = draw_overlay(calibration.previews[camera], lens, rig.get_poses()[camera])
    return overlays


def draw_background(preview: Preview) -> NDArray[np.uint8]:
    """Return a small, low-contrast copy of the image."""
    green = preview.image[1].numpy()
    scale = min(_MAX_WIDTH / 2 / green.shape[1], 1)
    resized = cv2.resize(green, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return np.dstack([128 + resized // 2] * 3).astype(np.uint8)


def draw_overlay(preview: Preview, lens: Lens, camera_from_lidar: Tensor) -> NDArray[np.uint8]:
    """Return (H, W, 3) RGB, with points from red (near) to blue (far)."""
    scale = min(_MAX_WIDTH / lens.width, 1)
    lens = lens.resize(round(scale * lens.width), max(round(scale * lens.height), 1))
    image = preview.image.permute(1, 2, 0).contiguous().numpy()
    canvas = cv2.resize(image, (lens.width, lens.height), interpolation=cv2.INTER_AREA)

    points = poses.transform(camera_from_lidar, preview.points)
    pixels, is_visible = lens.observe(points)
    u, v = pixels[is_visible].round().long().T
    depth_fractions = (lens.compute_depth(points[is_visible]) / _NEAR_M).log() / np.log(
        _FAR_M / _NEAR_M
    )
    pixel_indices = v.clamp_max(lens.height - 1) * lens.width + u.clamp_max(lens.width - 1)
    colour_levels = torch.zeros(lens.height * lens.width)
    colour_levels.scatter_reduce_(0, pixel_indices, 240 - 220 * depth_fractions.clamp(0, 1), "amax")
    dots = cv2.dilate(colour_levels.view(lens.height, -1).byte().numpy(), np.ones((2, 2), np.uint8))
    colours = cv2.applyColorMap(dots, cv2.COLORMAP_TURBO)[..., ::-1]
    canvas[dots > 0] = (0.25 * canvas + 0.75 * colours)[dots > 0]
    return canvas.astype(np.uint8)
