"""Warping a view into the form that a matcher was trained on: upright, or undistorted."""

import math
from dataclasses import replace

import cv2
import torch
from torch import Tensor

from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.geometry.matches import Matches
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View

_ROTATED_FROM_CAMERA = torch.tensor(
    [[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=torch.float64
)
"""A rotation of the image by 90° anticlockwise."""
_MIN_PROJECTED_UP_LENGTH = 0.5
"""Below this the camera looks steeply up or down, and no side of its image is the top."""
_MAX_RECTIFIED_ANGLE_RAD = math.radians(55)


def count_upright_rotations(view: View, camera_from_lidar: Tensor) -> int:
    """Return the number of anticlockwise 90° rotations that make the image upright."""
    if view.up is None:
        return 0
    x, y, _ = (camera_from_lidar[:3, :3] @ camera_from_lidar.new_tensor(view.up)).tolist()
    if math.hypot(x, y) < _MIN_PROJECTED_UP_LENGTH:
        return 0
    return round(math.atan2(x, -y) / (math.pi / 2)) % 4


def rotate_view(view: View, rotation_count: int, cache: FeatureCache) -> View:
    if not rotation_count:
        return view
    lens, stated_lens = view.lens, view.stated_lens
    for _ in range(rotation_count):
        lens, stated_lens = lens.rotate_90(), stated_lens and stated_lens.rotate_90()
    image = cache.get_or_compute(
        view.image, ("rotated", rotation_count), lambda: view.image.rot90(rotation_count, (1, 2))
    )
    return replace(view, image=image, lens=lens, stated_lens=stated_lens)


def rotate_pose(camera_from_lidar: Tensor, rotation_count: int) -> Tensor:
    return torch.linalg.matrix_power(_ROTATED_FROM_CAMERA, rotation_count) @ camera_from_lidar


def rotate_matches(matches: Matches, lens: Lens, rotation_count: int) -> Matches:
    for index in range(rotation_count):
        matches = matches.rotate_90(lens.height if index % 2 else lens.width)
    return matches


def make_rectified_lens(lens: Lens) -> Pinhole:
    """Return a pinhole of the same size that covers the horizontal field, up to 110°."""
    edge_rays = lens.unproject(torch.tensor([[0, lens.cy], [lens.width - 1, lens.cy]]))
    angles = edge_rays[:, :2].norm(dim=1).atan2(edge_rays[:, 2])
    half_angle = float(angles.nan_to_num(_MAX_RECTIFIED_ANGLE_RAD).min())
    focal_px = lens.width / 2 / math.tan(min(half_angle, _MAX_RECTIFIED_ANGLE_RAD))
    return Pinhole(lens.width, lens.height, focal_px, focal_px, lens.cx, lens.cy)


def rectify_image(image: Tensor, lens: Lens, pinhole: Pinhole) -> Tensor:
    """Resample a (3, H, W) uint8 image of `lens` into the image of `pinhole`."""
    pixels, is_valid = lens.project(pinhole.unproject(pinhole.make_pixel_grid()))
    source_pixels = pixels.masked_fill(~is_valid[..., None], -9).contiguous().numpy()
    source = image.permute(1, 2, 0).contiguous().numpy()
    warped = cv2.remap(source, source_pixels[..., 0], source_pixels[..., 1], cv2.INTER_LINEAR)
    return torch.from_numpy(warped).permute(2, 0, 1)
