"""CMRNext's input preprocessing, which must match training exactly, including pixel truncation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Pinhole

_MAX_DEPTH_M = 1000.0
_SIDE_MULTIPLE_PX = 64
_MIN_SIDE_PX = 128


def render_depth_image(points: Tensor, lens: Pinhole, camera_from_lidar: Tensor) -> Tensor:
    """Return the (H, W) minimum camera z per pixel, with 0 for pixels without a point."""
    points = poses.transform(camera_from_lidar, points)
    pixels, valid = lens.project(points)
    u, v = pixels.unbind(-1)
    is_inside = valid & (u >= 0.1) & (u < lens.width) & (v >= 0.1) & (v < lens.height)
    cells = v[is_inside].long() * lens.width + u[is_inside].long()
    depth = points.new_full((lens.height * lens.width,), _MAX_DEPTH_M)
    depth.scatter_reduce_(0, cells, points[is_inside, 2], "amin")
    return depth.masked_fill(depth >= _MAX_DEPTH_M, 0).view(lens.height, lens.width)


def back_project_depth(depth: Tensor, lens: Pinhole) -> tuple[Tensor, Tensor]:
    """Return the integer (u, v) and the camera-frame point of each non-zero pixel of `depth`."""
    pixels = depth.nonzero().flip(1)
    return pixels, lens.unproject(pixels.to(depth.dtype)) * depth[pixels[:, 1], pixels[:, 0], None]


def remove_occluded_points(
    depth: Tensor, lens: Pinhole, radius_px: int, threshold: float
) -> Tensor:
    """Zero the pixels whose occlusion score, summed over four quadrants, reaches `threshold`."""
    pixels, points = back_project_depth(depth, lens)
    u, v = pixels.T
    indices = torch.full_like(depth, -1, dtype=torch.long)
    indices[v, u] = torch.arange(len(points), device=depth.device)
    side = 2 * radius_px + 1
    windows = F.pad(indices, (radius_px,) * 4, value=-1).unfold(0, side, 1).unfold(1, side, 1)
    directions, occluded_chunks = F.normalize(points, dim=-1), []
    for rows in torch.arange(len(points), device=depth.device).split(4096):
        neighbours = windows[v[rows], u[rows]]
        neighbours[:, radius_px, radius_px] = -1
        # Most of a window is empty, so only the filled pixels are computed.
        is_filled = (neighbours >= 0).nonzero(as_tuple=True)
        centres = rows[is_filled[0]]
        offsets = F.normalize(points[neighbours[is_filled]] - points[centres], dim=-1)
        cosines = depth.new_full(neighbours.shape, -1)
        cosines[is_filled] = -(offsets * directions[centres]).sum(-1)
        scores = cosines.unfold(1, radius_px + 1, radius_px).amax(-1)
        scores = scores.unfold(2, radius_px + 1, radius_px).amax(-1)
        scores[u[rows] < radius_px, :, 0] = -1  # the authors' filter skips the left border
        occluded_chunks.append(rows[scores.sum((1, 2)) >= threshold])
    occluded_indices = torch.cat(occluded_chunks)
    return depth.index_put((v[occluded_indices], u[occluded_indices]), depth.new_zeros(()))


def halve_resolution(maps: Tensor) -> Tensor:
    """Downsample (C, H, W) `maps` to the mean of the non-zero vectors per 2 × 2 block, or 0."""
    # 0.5625 cancels, but reproduces the authors' rounding, which the Fourier encoding amplifies.
    weights = 0.5625 * (maps != 0).any(0, keepdim=True)
    sums = F.avg_pool2d(torch.cat([maps * weights, weights]), 2, divisor_override=1)
    return sums[:-1] / sums[-1:].clamp_min(1e-6)


def pad_maps(maps: Tensor) -> Tensor:
    height, width = maps.shape[-2:]
    bottom, right = (
        max(-side % _SIDE_MULTIPLE_PX, _MIN_SIDE_PX - side) for side in (height, width)
    )
    return F.pad(maps, (0, right, 0, bottom))


def normalise_image(image: Tensor) -> Tensor:
    """Normalise a (3, H, W) RGB `image` in [0, 1] by ImageNet's mean and standard deviation."""
    mean, deviation = image.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return (image - mean[:, None, None]) / deviation[:, None, None]


def encode_fourier_features(depth: Tensor, levels: int) -> Tensor:
    """Encode (H, W) scaled `depth` as (2·levels + 1, H, W): interleaved sin and cos, then depth."""
    filled = depth != 0
    angles = (depth[filled] * math.pi)[:, None] * 2 ** torch.arange(levels, device=depth.device)
    sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    encoded = depth.new_zeros(*depth.shape, 2 * levels + 1)
    encoded[filled] = torch.cat([sinusoids, depth[filled][:, None]], 1)
    return encoded.permute(2, 0, 1)


def compute_target_flow(
    depth: Tensor, lens: Pinhole, true_from_guess: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the true (2, H, W) flow of `depth`, and the mask of targets inside the image."""
    pixels, points = back_project_depth(depth, lens)
    targets, valid = lens.project(poses.transform(true_from_guess, points))
    valid &= lens.contains(targets - 0.5)
    u, v = pixels.T
    flow, mask = depth.new_zeros(2, *depth.shape), torch.zeros_like(depth, dtype=torch.bool)
    flow[:, v, u], mask[v, u] = ((targets - pixels) * valid[:, None]).T, valid
    return flow, mask
