"""The compact network's inputs. Neither contains absolute depth or position.

A network that knows those learns where the training cameras were mounted, and then biases every
other camera towards that pose.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry.lenses import Lens
from calibnet.recordings.recording import Scan

IMAGE_CHANNELS = 4
LIDAR_CHANNELS = 9
GAP_CHANNELS = 3
_SPLAT_STRIDE = 2
_MAX_GAP_CELLS = 14
"""Beams that are this many cells of 4 px apart, or more, are not neighbours."""
_OCCLUDING_DEPTH_RATIO = 0.8
"""A point is occluded by a surface that is nearer than this fraction of its depth."""
_GAP_RAD = 0.012
"""Gaps narrower than this between near points count as part of their surface."""


def resample_image(image: Tensor, lens: Lens, focal_px: float) -> tuple[Tensor, Lens]:
    """Return a (3, H, W) uint8 image at about this focal length, and its exact lens."""
    width, height = compute_resampled_size(lens, focal_px)
    return resize_image(image, width, height), lens.resize(width, height)


def compute_resampled_size(lens: Lens, focal_px: float) -> tuple[int, int]:
    """Return the width and height that give square pixels at about this focal length."""
    width = max(round(lens.width * focal_px / lens.focal_px), 16)
    return width, max(round(lens.height * focal_px / lens.focal_px * lens.fx / lens.fy), 16)


def resize_image(image: Tensor, width: int, height: int) -> Tensor:
    """Resample on the CPU, the only device with a uint8 kernel."""
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def compute_intensity_ranks(scan: Scan) -> Tensor:
    """Return intensities as ranks from -0.5 to 0.5, whatever their scale; 0 without any."""
    if scan.intensity is None or not len(scan.intensity):
        return scan.points.new_zeros(len(scan.points))
    sample = scan.intensity[:: len(scan.intensity) // 2048 + 1].sort().values
    below, up_to = (torch.searchsorted(sample, scan.intensity, right=r) for r in (False, True))
    return (below + up_to) / (2 * len(sample)) - 0.5


def find_visible_points(
    points: Tensor, lens: Lens, image_index: Tensor | None = None, image_count: int = 1
) -> Tensor:
    """Return the mask of the camera-frame points in the image that no nearer surface occludes."""
    scale, radius = get_occlusion_grid(lens.focal_px)
    grid = lens.resize(max(round(lens.width * scale), 1), max(round(lens.height * scale), 1))
    pixels, is_visible = grid.observe(points)
    rows = is_visible.nonzero()[:, 0]
    depth_m, shape = lens.compute_depth(points[rows]), (image_count, grid.height, grid.width)
    indices = 0 if image_index is None else image_index[rows]
    is_visible[rows] = find_unoccluded_points(pixels[rows], depth_m, indices, shape, radius)
    return is_visible


def get_occlusion_grid(focal_px: float) -> tuple[float, int]:
    """Return the scale of the occlusion test's grid, and the radius in cells that it closes."""
    scale = min(4 / _GAP_RAD / focal_px, 1)
    return scale, max(round(_GAP_RAD * scale * focal_px / 2), 1)


def find_unoccluded_points(
    pixels: Tensor,
    depth_m: Tensor,
    image_index: Tensor | int,
    shape: tuple[int, int, int],
    radius: int,
) -> Tensor:
    """Return the mask of the points not behind the morphological closing of a (B, H, W) grid."""
    image_count, height, width = shape
    u, v = (pixels + 0.5).long().unbind(-1)
    cell = (image_index * height + v.clamp_max(height - 1)) * width + u.clamp_max(width - 1)
    inverse_depth = 1 / depth_m
    nearest = depth_m.new_zeros(image_count * height * width)
    nearest.scatter_reduce_(0, cell, inverse_depth, "amax")
    closed = -_dilate(-_dilate(nearest.view(shape), radius), radius)
    return inverse_depth > _OCCLUDING_DEPTH_RATIO * closed.flatten()[cell]


def splat_points(pixels: Tensor, depth_m: Tensor, ranks: Tensor, lens: Lens) -> Tensor:
    """Return the (3, H/2, W/2) splat of one image; see `splat_batch`."""
    return splat_batch(pixels, depth_m, ranks, 0, (1, lens.height, lens.width))[0]


def splat_batch(
    pixels: Tensor,
    depth_m: Tensor,
    ranks: Tensor,
    image_index: Tensor | int,
    shape: tuple[int, int, int],
) -> Tensor:
    """Return (B, 3, H/2, W/2) sums of 1, log depth and rank, for images of `shape` (B, H, W).

    Each point is distributed bilinearly over four cells, which keeps its sub-pixel position.
    """
    image_count, height, width = shape[0], shape[1] // _SPLAT_STRIDE, shape[2] // _SPLAT_STRIDE
    padded_height, padded_width = height + 2, width + 2
    position = (pixels + 0.5) / _SPLAT_STRIDE + 0.5
    corner = position.floor()
    right, down = (position - corner).unbind(-1)
    u, v = corner.long().unbind(-1)
    cell = (image_index * padded_height + v.clamp(0, height)) * padded_width + u.clamp(0, width)
    cells = torch.cat([cell, cell + 1, cell + padded_width, cell + padded_width + 1])
    weights = torch.stack([1 - down, down])[:, None] * torch.stack([1 - right, right])
    values = torch.stack([torch.ones_like(depth_m), depth_m.log(), ranks])
    sums = pixels.new_zeros(3, image_count * padded_height * padded_width)
    sums.scatter_add_(1, cells.expand(3, -1), (values[:, None, None] * weights).flatten(1))
    return sums.view(3, image_count, padded_height, padded_width).transpose(0, 1)[..., 1:-1, 1:-1]


def compute_lidar_input(splats: Tensor) -> Tensor:
    """Return coverage, and contrasts of depth and intensity, from (B, 3, h, w) splats."""
    fine, middle, broad = blur(splats), _smooth(splats, 2), _smooth(splats, 6)
    # Each scale falls back on the next where it has no points, which fills between the beams.
    broad_mean = broad[:, 1:] / (broad[:, :1] + 1e-6)
    middle_mean = (middle[:, 1:] + 0.005 * broad_mean) / (middle[:, :1] + 0.005)
    fine_mean = (fine[:, 1:] + 0.02 * middle_mean) / (fine[:, :1] + 0.02)
    fine_coverage = fine[:, :1] / (fine[:, :1] + 0.1)
    middle_coverage = middle[:, :1] / (middle[:, :1] + 0.03)
    broad_coverage = broad[:, :1] / (broad[:, :1] + 0.005)
    depth, rank = fine_mean.unbind(1)
    down, right = torch.gradient(depth, dim=(1, 2))
    steps = torch.stack([depth - middle_mean[:, 0], depth - broad_mean[:, 0], right, down], 1)
    depth_contrasts = _compress_depth_steps(steps) * middle_coverage
    intensities = torch.stack([2 * rank, 5 * (rank - broad_mean[:, 1])], 1) * broad_coverage
    coverages = fine_coverage, middle_coverage, broad_coverage
    return torch.cat([*coverages, depth_contrasts, intensities], 1)


def compute_gap_input(splats: Tensor) -> Tensor:
    """Describe the vertical gaps between beams, which are too wide for `compute_lidar_input`.

    For each empty cell of (B, 3, h, w) splats that has points above and below it, the channels
    are the steps in depth and in intensity across the gap, and the cell's position in the gap.
    """
    pooled = F.pad(F.avg_pool2d(splats, 2), (1, 1))
    pooled = pooled[..., :-2] + 2 * pooled[..., 1:-1] + pooled[..., 2:]
    means = pooled[:, 1:] / pooled[:, :1].clamp_min(1e-6)
    is_covered, height = pooled[:, :1] > 0.03, pooled.shape[2]
    rows = torch.arange(height, device=splats.device)[:, None]
    above = torch.where(is_covered, rows, -_MAX_GAP_CELLS).cummax(2).values
    below = torch.where(is_covered, rows, height + _MAX_GAP_CELLS).flip(2).cummin(2).values.flip(2)
    upper = means.gather(2, above.clamp_min(0).expand_as(means))
    lower = means.gather(2, below.clamp_max(height - 1).expand_as(means))
    depth_step, rank_step = (lower - upper).split(1, 1)
    gap_cells = below - above
    position = (2 * rows - above - below) / gap_cells.clamp_min(1)
    channels = torch.cat([_compress_depth_steps(depth_step), 2 * rank_step, position], 1)
    return F.interpolate(channels * (gap_cells < _MAX_GAP_CELLS), scale_factor=2.0)


def compute_image_input(images: Tensor) -> Tensor:
    """Return local contrast, which is robust to exposure, and colour; from RGB in [0, 1]."""
    log_luminance = (images.mean(1, keepdim=True) + 0.03).log()
    return torch.cat([3 * (log_luminance - _smooth(log_luminance, 8)), 2 * images - 1], 1)


def blur(maps: Tensor) -> Tensor:
    """Convolve with the kernel [1, 2, 1] / 4 along both axes."""
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _compress_depth_steps(log_depth_steps: Tensor) -> Tensor:
    """The logarithm lets a kerb (1% of the depth) and a silhouette (100%) share one channel."""
    return log_depth_steps.sign() * (50 * log_depth_steps.abs()).log1p() / 2


def _dilate(grids: Tensor, radius: int) -> Tensor:
    """Dilate (B, H, W) grids. Shifted views are many times faster than `max_pool2d` on a CPU."""
    grids = F.pad(grids, (radius,) * 4, mode="replicate")
    for axis in (1, 2):
        grids = reduce(torch.maximum, grids.unfold(axis, 2 * radius + 1, 1).unbind(-1))
    return grids


def _smooth(maps: Tensor, sigma_cells: int) -> Tensor:
    """Approximate a Gaussian blur by downsampling and upsampling."""
    height, width = maps.shape[-2:]
    reduced_size = max(height // sigma_cells, 1), max(width // sigma_cells, 1)
    reduced = F.adaptive_avg_pool2d(maps, reduced_size)
    # torch's kernel for one channel is the faster one.
    planes = F.interpolate(blur(reduced).flatten(0, 1)[:, None], (height, width), mode="bilinear")
    return planes.view(maps.shape)
