"""Rendering a batch of scans, and the network's features of their most distinctive points.

All views of a batch share every operation that makes the host wait for a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.matching.compact import inputs
from calibnet.matching.compact.network import CompactNetwork, Pass
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.moving_mask import find_static_pixels
from calibnet.matching.protocol import View, use_reduced_precision

_CANVAS_MARGIN_PX = 16
"""The LiDAR image extends this far beyond the camera's, so that their borders cannot match."""
_BORDER_PX = 20
"""Points this close to the image's border are not matched, since it truncates their windows."""
_MIN_SPACING_PX = 6
"""At most one point is matched in each square of this side."""
_SQUARES_PER_MATCH = 8.6
"""A large image gets larger squares, or its matches would all lie near the horizon, where beams
are dense. That needs a known motion, since near points are distorted most."""
_ROW_BIN_PX, _DENSITY_BIN_COUNT = 8, 9
"""The density of points is averaged over more rows than any gap between beams."""
_MIN_DENSITY_RATIO = 0.3
"""Outer rows are not matched if their density is below this fraction of that at a typical point."""
_CONTEXT_PX = 24
"""The LiDAR image extends this far beyond the matched rows."""
_MAX_REUSE_SHIFT = 0.015
"""Point features are reused until a tenth of the points move by this fraction of their range."""


@dataclass(frozen=True)
class PointFeatures:
    """Of a scan's most distinctive visible points, as one pose and lens see them."""

    scan_size: int
    rows: Tensor
    """(N,) into the scan, on the CPU."""
    camera_points: Tensor
    """(N, 3) on the CPU."""
    pixels: Tensor
    """(N, 2) on the CPU."""
    queries: Tensor
    """(N, D) on the network's device."""

    def is_valid_for(self, view: View, lens: Lens, camera_from_scan: Tensor) -> bool:
        """The network is convolutional, so a small shift of the points leaves their features."""
        if len(view.scan.points) != self.scan_size or not len(self.rows):
            return False
        points = poses.transform(camera_from_scan, view.scan.points[self.rows])
        moves = (points - self.camera_points).norm(dim=1) / self.camera_points.norm(dim=1)
        shifts = (lens.project(points)[0] - self.pixels).norm(dim=1) / lens.focal_px
        # A wide lens magnifies a move near its border.
        return bool(moves.maximum(shifts / 2).quantile(0.9) < _MAX_REUSE_SHIFT)


@dataclass(frozen=True)
class PointEncoder:
    network: CompactNetwork
    settings: Pass
    reduced_precision: bool
    lens: Lens
    """Of the resampled images."""
    cache: FeatureCache

    def encode_scans(
        self, views: Sequence[View], camera_from_scan: Sequence[Tensor]
    ) -> list[PointFeatures]:
        lens, margin, device = self.lens, _CANVAS_MARGIN_PX, self.network.device
        sizes = [len(view.scan.points) for view in views]
        clouds = torch.cat([view.scan.points for view in views]).to(device).split(sizes)
        pose_batch = torch.stack(list(camera_from_scan)).to(device)
        points = torch.cat(list(map(poses.transform, pose_batch, clouds, strict=True)))
        view_index = torch.arange(len(views)).repeat_interleave(torch.tensor(sizes)).to(device)
        canvas = lens.crop(-margin, -margin, lens.width + 2 * margin, lens.height + 2 * margin)
        rows = inputs.find_visible_points(points, canvas, view_index, len(views)).nonzero()[:, 0]
        points, view_index = points[rows], view_index[rows]
        pixels = lens.project(points)[0]

        candidates = self._subsample_pixels(pixels, view_index, views)
        if not self.settings.wide:  # moving objects are distinctive, and would displace the rest
            is_static = find_static_pixels(
                pixels[candidates], view_index[candidates], lens, views, camera_from_scan
            )
            candidates = candidates[is_static]
        top, bottom = -margin, lens.height + margin
        if len(candidates) and self._is_economical:
            first_row, last_row = _find_dense_rows(pixels[candidates, 1].cpu())
            top, bottom = max(first_row - _CONTEXT_PX, top), min(last_row + _CONTEXT_PX, bottom)
            candidate_v = pixels[candidates, 1]
            candidates = candidates[(candidate_v >= first_row) & (candidate_v < last_row)]
        counts = view_index[candidates].cpu().bincount(minlength=len(views))
        padded_candidates = pad_sequence(list(candidates.split(counts.tolist())), batch_first=True)
        queries = points.new_zeros(len(views), 0, self.network.settings.features)
        if len(candidates):
            ranks = torch.cat([self._get_intensity_ranks(view) for view in views]).to(device)[rows]
            splats, offset = self._render_points(
                pixels, lens.compute_depth(points), ranks, view_index, len(views), top, bottom
            )
            with use_reduced_precision(device, self.reduced_precision):
                queries = self.network.queries(splats, pixels[padded_candidates] + offset).float()

        is_padding = torch.arange(queries.shape[1]) >= counts[:, None]
        norms = queries.norm(dim=2).masked_fill(is_padding.to(device), -1)
        best = norms.topk(min(self.settings.points, queries.shape[1])).indices
        queries, best = (
            queries.take_along_dim(best[..., None], 1),
            padded_candidates.gather(1, best),
        )
        rows, points, pixels = (column[best].cpu() for column in (rows, points, pixels))
        return [
            PointFeatures(
                scan_size=sizes[index],
                rows=rows[index, :count] - sum(sizes[:index]),
                camera_points=points[index, :count],
                pixels=pixels[index, :count],
                queries=queries[index, :count],
            )
            for index, count in enumerate(counts.tolist())
        ]

    @property
    def _is_economical(self) -> bool:
        return self.cache.allows_approximations and not self.settings.wide

    def _get_intensity_ranks(self, view: View) -> Tensor:
        scan = view.scan
        return self.cache.get_or_compute(
            scan.points if scan.intensity is None else scan.intensity,
            "intensity_ranks",
            lambda: inputs.compute_intensity_ranks(scan),
        )

    def _subsample_pixels(
        self, pixels: Tensor, view_index: Tensor, views: Sequence[View]
    ) -> Tensor:
        """Return, in the views' order, the point nearest to the centre of each square of a grid."""
        lens, spacing_px = self.lens, float(_MIN_SPACING_PX)
        if self._is_economical and views[0].motion:
            square_count = _SQUARES_PER_MATCH * self.settings.points
            spacing_px = max(math.sqrt(lens.width * lens.height / square_count), spacing_px)
        interior = lens.crop(0, 0, lens.width - 2 * _BORDER_PX, lens.height - 2 * _BORDER_PX)
        rows = interior.contains(pixels - _BORDER_PX).nonzero()[:, 0]
        positions = pixels[rows] / spacing_px
        cell_x, cell_y = positions.long().unbind(-1)
        width, height = int(lens.width / spacing_px) + 1, int(lens.height / spacing_px) + 1
        cells = (view_index[rows] * height + cell_y) * width + cell_x
        # The squared distance is in the high bits of a sort key, and the index in the low bits.
        distances = ((positions.frac() - 0.5).square().sum(1) * 4096).long()
        empty_key = torch.iinfo(torch.int64).max
        min_keys = rows.new_full((len(views) * height * width,), empty_key)
        min_keys.scatter_reduce_(0, cells, distances << 32 | rows, "amin")
        return min_keys[min_keys != empty_key] & 0xFFFFFFFF

    def _render_points(
        self,
        pixels: Tensor,
        depth_m: Tensor,
        ranks: Tensor,
        view_index: Tensor,
        view_count: int,
        top: int,
        bottom: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the splats of the rows that have points, and the offset from image to splat."""
        margin, v = _CANVAS_MARGIN_PX, pixels[:, 1]
        top, bottom = max(int(v.min()) - margin, top), min(int(v.max()) + margin, bottom)
        width, height = (
            side + -side % self.network.multiple_px
            for side in (self.lens.width + 2 * margin, bottom - top + 1)
        )
        rows = ((v >= top - 0.5) & (v < top + height - 0.5)).nonzero()[:, 0]
        offset, shape = pixels.new_tensor([margin, -top]), (view_count, height, width)
        columns = pixels[rows] + offset, depth_m[rows], ranks[rows], view_index[rows]
        return inputs.splat_batch(*columns, shape), offset


def _find_dense_rows(pixel_rows: Tensor) -> tuple[int, int]:
    """Return the half-open interval that maximizes its points less a cost for each row."""
    counts = (pixel_rows / _ROW_BIN_PX).long().bincount()
    densities = F.avg_pool1d(counts[None].float(), _DENSITY_BIN_COUNT, 1, _DENSITY_BIN_COUNT // 2)
    bin_cost = _MIN_DENSITY_RATIO * (densities * counts).sum() / len(pixel_rows)
    gains = torch.cat([torch.zeros(1), (counts - bin_cost).cumsum(0)])
    minima, first_bins = gains.cummin(0)
    last_bin = int((gains - minima).argmax())
    return int(first_bins[last_bin]) * _ROW_BIN_PX, last_bin * _ROW_BIN_PX
