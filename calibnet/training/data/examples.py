"""One labelled image with the LiDAR points in and around it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.matching.compact import inputs
from calibnet.training.data.recordings import LabelledRecording

_ANCHOR_COUNT = 512
_ELEVATION_BIN_DEG = 0.5


@dataclass(frozen=True)
class Example:
    image: Tensor
    """(3, H, W) uint8 RGB, with the channels last in memory."""
    lens: Lens
    cloud: Tensor
    """(N, 5): the point in the camera frame, its intensity rank, and its elevation in degrees."""
    anchors: NDArray[np.float32]
    """(K, 3) visible points that crops are placed around."""
    is_dense: bool
    """Whether the scan has enough beams to be thinned."""

    @property
    def points(self) -> Tensor:
        return self.cloud[:, :3]

    @cached_property
    def flat_image(self) -> Tensor:
        """(H·W, 3) a view of the image."""
        return self.image.permute(1, 2, 0).reshape(-1, 3)

    def copy_to(self, device: torch.device) -> Example:
        """Return a copy, which no longer holds a loader process's shared memory."""
        image, cloud = self.image.to(device, copy=True), self.cloud.to(device, copy=True)
        return replace(self, image=image, cloud=cloud)


def load_example(
    labelled: LabelledRecording,
    camera_name: str,
    frame_index: int,
    max_focal_px: float,
    border: float,
) -> Example | None:
    """Return the image at up to `max_focal_px`, with the points within `border` focal lengths.

    The result is None if the frame is damaged, or if no point is visible in the image.
    """
    try:
        view = labelled.load_view(camera_name, frame_index)
    except DamagedFrameError:
        return None
    scan, image, lens = view.scan, view.image, view.lens
    if lens.focal_px > max_focal_px:
        image, lens = inputs.resample_image(image, lens, max_focal_px)
    points = poses.transform(
        labelled.recording.rig.require_calibrated_poses()[camera_name], scan.points
    )
    margin = round(border * lens.fx)
    canvas = lens.crop(-margin, -margin, lens.width + 2 * margin, lens.height + 2 * margin)
    rows = canvas.observe(points)[1].nonzero()[:, 0]
    points, ranks = points[rows], inputs.compute_intensity_ranks(scan)[rows]
    is_visible = inputs.find_visible_points(points, lens)
    if not is_visible.any():
        return None
    rays = scan.points[rows] - scan.origin
    elevation_deg = rays[:, 2].atan2(rays[:, :2].norm(dim=1)).rad2deg()
    return Example(
        image=image.permute(1, 2, 0).contiguous().permute(2, 0, 1),
        lens=lens,
        cloud=torch.column_stack([points, ranks, elevation_deg]),
        anchors=_select_anchors(points[is_visible], ranks[is_visible], lens),
        is_dense=_has_dense_beams(elevation_deg),
    )


def compute_saliency(splats: Tensor, pixels: Tensor, image_index: Tensor | int) -> Tensor:
    """Return a sampling weight for each pixel: largest at steps in depth or intensity."""
    lidar_input = inputs.compute_lidar_input(splats)
    depth_step, intensity_step = lidar_input[:, 3].abs(), lidar_input[:, 8]
    saliency = 0.12 + depth_step.clamp_max(1) + 0.4 * intensity_step.square().clamp_max(2)
    u, v = (pixels / 2).long().unbind(-1)
    height, width = saliency.shape[1:]
    return saliency[image_index, v.clamp_max(height - 1), u.clamp_max(width - 1)]


def _select_anchors(points: Tensor, ranks: Tensor, lens: Lens) -> NDArray[np.float32]:
    """Sample visible points systematically, in proportion to their saliency."""
    half_lens = lens.resize(max(lens.width // 4, 2) * 2, max(lens.height // 4, 2) * 2)
    pixels = half_lens.project(points)[0]
    splat = inputs.splat_points(pixels, lens.compute_depth(points), ranks, half_lens)
    totals = compute_saliency(splat[None], pixels, 0).double().cumsum(0)
    quantiles = (torch.arange(_ANCHOR_COUNT) + 0.5) / _ANCHOR_COUNT
    return points[torch.searchsorted(totals, quantiles * totals[-1])].numpy()


def _has_dense_beams(elevation_deg: Tensor) -> bool:
    """Return whether most elevation bins between the lowest and the highest point are occupied."""
    bins = (elevation_deg / _ELEVATION_BIN_DEG).floor().unique()
    return len(bins) > 0.8 * float(bins[-1] - bins[0] + 1)
