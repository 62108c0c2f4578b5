"""The match head's input: each match's distribution, its surroundings and its position.

No feature holds the match's offset from its projection. A head that saw it could favour the
matches that confirm the current pose.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.matching.compact import inputs
from calibnet.matching.likelihood import Likelihoods
from calibnet.matching.protocol import View

_FOCAL_PX = 180.0
"""Of the resampled image. A cell of the feature maps is two of its pixels."""
_OFFSETS_PX = ((0, 0), (-4, 0), (4, 0), (0, -4), (0, 4))
_CONTEXT_OFFSETS_PX = ((-14, 0), (14, 0), (0, -14), (0, 14))
_MAP_CHANNELS, _GEOMETRY_CHANNELS, _DISTRIBUTION_CHANNELS = inputs.LIDAR_CHANNELS + 3, 6, 5
_COVERAGE_CHANNELS = 3
_GROUND_QUANTILE = 0.1
FEATURE_COUNT = (
    _MAP_CHANNELS * len(_OFFSETS_PX)
    + 2 * len(_CONTEXT_OFFSETS_PX)
    + _GEOMETRY_CHANNELS
    + _DISTRIBUTION_CHANNELS
)


@torch.no_grad()
def compute_match_features(view: View, camera_from_lidar: Tensor, matches: Matches) -> Tensor:
    """Return (N, `FEATURE_COUNT`) values of order 1, on the matches' device."""
    device, scale = matches.points.device, _FOCAL_PX / view.lens.focal_px
    if not len(matches):
        return torch.zeros(0, FEATURE_COUNT, device=device)
    width, height = (2 * max(round(scale * s / 2), 8) for s in (view.lens.width, view.lens.height))
    lens = view.lens.resize(width, height)
    splat = _splat_scan(view, lens, camera_from_lidar, device)
    image = inputs.resize_image(view.image, width, height).to(device)
    maps = torch.cat([inputs.compute_lidar_input(splat), _compute_image_maps(image)], 1)
    maps[:, :_COVERAGE_CHANNELS] -= 1  # they are near 1 at any match

    points = poses.transform(camera_from_lidar, matches.points.float())
    pixels, log_depth = lens.project(points)[0], lens.compute_depth(points).clamp_min(0.1).log()
    context = _sample_maps(F.avg_pool2d(splat, 5, 1, 2), pixels, _CONTEXT_OFFSETS_PX, lens)
    coverage = context[:, 0] / (context[:, 0] + 0.02)
    depth_steps = context[:, 1] / context[:, 0].clamp_min(1e-6) - log_depth[:, None]
    geometry = [
        log_depth - 2.5,
        2 * pixels[:, 0] / width - 1,
        2 * pixels[:, 1] / height - 1,
        (points[:, 0] / 8).tanh(),
        *_encode_heights(view, matches.points.float()),
    ]
    columns = [
        _sample_maps(maps, pixels, _OFFSETS_PX, lens).flatten(1),
        coverage - 1,
        coverage * (2 * depth_steps).tanh(),
        torch.stack(geometry, 1),
        _describe_distributions(matches),
    ]
    return torch.cat(columns, 1).float().nan_to_num(0, 0, 0)


def _splat_scan(view: View, lens: Lens, camera_from_lidar: Tensor, device: torch.device) -> Tensor:
    points = poses.transform(camera_from_lidar, view.scan.points.to(device))
    rows = inputs.find_visible_points(points, lens).nonzero()[:, 0]
    points, ranks = points[rows], inputs.compute_intensity_ranks(view.scan).to(device)[rows]
    pixels = lens.project(points)[0]
    return inputs.splat_points(pixels, lens.compute_depth(points), ranks, lens)[None]


def _compute_image_maps(image: Tensor) -> Tensor:
    """Return (1, 3, H/2, W/2): the log luminance, and its gradient's magnitude along v and u."""
    luminance = (image.float().mean(0) / 255 + 0.03).log()
    gradients = (4 * torch.stack(torch.gradient(luminance))).abs().log1p()
    return F.avg_pool2d(torch.cat([(luminance - luminance.mean())[None], gradients])[None], 2)


def _sample_maps(
    maps: Tensor, pixels: Tensor, offsets_px: tuple[tuple[int, int], ...], lens: Lens
) -> Tensor:
    """Return (N, C, K) values of (1, C, h, w) maps, at K offsets from (N, 2) pixels of `lens`."""
    positions = pixels[:, None] + pixels.new_tensor(offsets_px)
    grid = (2 * positions + 1) / pixels.new_tensor([lens.width, lens.height]) - 1
    sampled = F.grid_sample(maps, grid[None], padding_mode="border", align_corners=False)
    return sampled[0].transpose(0, 1)


def _encode_heights(view: View, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the heights above the scan's low points, at the scales of a kerb and of a house."""
    up = torch.tensor(view.up or (0.0, 0.0, 1.0))
    sample = view.scan.points[:: len(view.scan.points) // 2048 + 1]
    ground_m = float((sample * up).sum(1).quantile(_GROUND_QUANTILE))
    heights_m = (points * up.to(points)).sum(1) - ground_m
    return 2 * (heights_m / 0.7).tanh() - 1, 2 * (heights_m / 4).tanh() - 1


def _describe_distributions(matches: Matches) -> Tensor:
    """Return the confidence, the log sigmas of u and v, their correlation, and the log peak."""
    confidence = 2 * matches.confidence[:, None].float() - 1
    if not isinstance(matches, Likelihoods):
        return F.pad(confidence, (0, _DISTRIBUTION_CHANNELS - 1))
    side = matches.ratios.shape[-1]
    cells = torch.arange(side, device=confidence.device) - side // 2
    probabilities = matches.ratios / matches.ratios.sum((1, 2), keepdim=True)
    marginals = torch.stack([probabilities.sum(1), probabilities.sum(2)], 1)
    means = (marginals * cells).sum(2)
    sigmas = ((marginals * cells**2).sum(2) - means.square()).clamp_min(0.01).sqrt()
    covariance = (probabilities * (cells[:, None] * cells)).sum((1, 2)) - means.prod(1)
    log_peak = matches.ratios.amax((1, 2)).log() - 2
    return torch.column_stack([confidence, sigmas.log(), covariance / sigmas.prod(1), log_peak])
