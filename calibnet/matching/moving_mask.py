"""Which of a scan's points project clear of its moving objects."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.matching.protocol import View

_CELL_RAD = 0.02
"""The mask extends two cells beyond the objects' points."""


def find_static_points(points: Tensor, view: View, camera_from_scan: Tensor) -> Tensor:
    """Return an (N,) mask. It also excludes the background at each object's outline."""
    pixels, _ = view.lens.project(poses.transform(camera_from_scan, points))
    return find_static_pixels(pixels, 0, view.lens, [view], [camera_from_scan])


def find_static_pixels(
    pixels: Tensor,
    view_index: Tensor | int,
    lens: Lens,
    views: Sequence[View],
    camera_from_scan: Sequence[Tensor],
) -> Tensor:
    """Like `find_static_points`, for (N, 2) pixels of `lens` in a batch of views."""
    cell_px = _CELL_RAD * lens.focal_px
    height, width = int(lens.height / cell_px) + 1, int(lens.width / cell_px) + 1
    masks = torch.zeros(len(views), height, width)
    for mask, view, pose in zip(masks, views, camera_from_scan, strict=True):
        if view.moving_points is not None:
            moving_pixels, is_visible = lens.observe(poses.transform(pose, view.moving_points))
            columns, rows = (moving_pixels[is_visible] / cell_px).long().T
            mask[rows, columns] = 1
    masks = F.max_pool2d(masks, 5, stride=1, padding=2).to(pixels.device)
    columns, rows = (pixels / cell_px).nan_to_num().long().T
    return masks[view_index, rows.clamp(0, height - 1), columns.clamp(0, width - 1)] == 0
