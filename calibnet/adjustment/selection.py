"""The paper's selection of matches before the solve."""

import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.settings import SelectionSettings


def select_matches(
    matches: Matches,
    lens: Lens,
    camera_from_lidar: Tensor,
    settings: SelectionSettings,
    seed: int = 0,
) -> Matches:
    """Keep confident matches that project, distributed over each image. Ties are broken by seed."""
    is_usable = lens.can_project(poses.transform(camera_from_lidar, matches.points))
    is_usable &= lens.contains(matches.pixels) & (matches.confidence >= settings.min_confidence)
    rows = is_usable.nonzero()[:, 0]
    permutation = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    rows = rows[permutation.to(rows.device)]
    rows = rows[matches.confidence[rows].argsort(descending=True, stable=True)]
    frames = matches.frame.unique(return_inverse=True)[1]
    if settings.grid:
        grid_width, grid_height = settings.grid
        u, v = (matches.pixels[rows] + 0.5).unbind(-1)
        cell_x = (u * grid_width / lens.width).long().clamp_max(grid_width - 1)
        cell_y = (v * grid_height / lens.height).long().clamp_max(grid_height - 1)
        cells = (frames[rows] * grid_height + cell_y) * grid_width + cell_x
        rows = rows[_rank_within_groups(cells) == 0]
    if settings.max_per_frame:
        rows = rows[_rank_within_groups(frames[rows]) < settings.max_per_frame]
    return matches[rows.sort().values]


def _rank_within_groups(groups: Tensor) -> Tensor:
    """Return, for each item, the number of earlier items in the same group."""
    sorted_groups, order = groups.sort(stable=True)
    group_starts = torch.searchsorted(sorted_groups, sorted_groups)
    ranks = torch.arange(len(groups), device=groups.device) - group_starts
    return torch.empty_like(ranks).scatter(0, order, ranks)
