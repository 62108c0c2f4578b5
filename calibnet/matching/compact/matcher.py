"""A compact network as a matcher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.matches import Matches
from calibnet.matching.compact import windows
from calibnet.matching.compact.image_features import ImageEncoder, ImageFeatures, choose_image_size
from calibnet.matching.compact.network import STRIDE, CompactNetwork, Pass, to_cells
from calibnet.matching.compact.point_features import PointEncoder
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.likelihood import Likelihoods
from calibnet.matching.protocol import MatcherCapabilities, View

_GPU_BATCH_PIXEL_COUNT = 8_000_000
_GATHER_ROW_COUNT, _SEARCH_ROW_COUNT = 256, 32


@dataclass(frozen=True)
class CompactMatcher:
    network: CompactNetwork
    settings: Pass
    reduced_precision: bool = False

    @property
    def capabilities(self) -> MatcherCapabilities:
        is_on_cpu = self.network.device.type == "cpu"
        return MatcherCapabilities(
            search_range="wide" if self.settings.wide else "local",
            output="likelihoods",
            max_batch_pixels=0 if is_on_cpu else _GPU_BATCH_PIXEL_COUNT,
            supports_global_search=self.settings.wide,
            label_sigma=self.network.settings.label_sigma,
            max_focal_px=self.settings.focal_px,
            is_thread_safe=is_on_cpu,
        )

    @torch.no_grad()
    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        native_lens, images = views[0].lens, [view.image for view in views]
        size = choose_image_size(
            views[0].stated_lens or native_lens, self.settings.focal_px, cache.allows_approximations
        )
        lens, device = native_lens.resize(*size), self.network.device
        arguments = self.network, self.settings, self.reduced_precision
        point_encoder = PointEncoder(*arguments, lens, cache)
        point_features = cache.get_or_update_batch(
            images,
            (self.network, self.settings),
            lambda indices: point_encoder.encode_scans(
                [views[index] for index in indices], [camera_from_lidar[index] for index in indices]
            ),
            lambda index, item: item.is_valid_for(views[index], lens, camera_from_lidar[index]),
        )
        points = [v.scan.points[item.rows] for v, item in zip(views, point_features, strict=True)]
        pixels = [
            lens.project(poses.transform(pose, part))[0]
            for pose, part in zip(camera_from_lidar, points, strict=True)
        ]
        image_features = ImageEncoder(*arguments, size, cache).encode_images(
            images, [part[:, 1] for part in pixels]
        )
        scale = torch.tensor([native_lens.width / lens.width, native_lens.height / lens.height])
        scale, counts = scale.to(device), list(map(len, points))
        device_points, device_pixels = (
            torch.cat(parts).to(device).split(counts) for parts in (points, pixels)
        )
        return [
            self._match_points(part, part_pixels, item.queries, image, scale)
            for part, part_pixels, item, image in zip(
                device_points, device_pixels, point_features, image_features, strict=True
            )
        ]

    def _match_points(
        self, points: Tensor, pixels: Tensor, queries: Tensor, image: ImageFeatures, scale: Tensor
    ) -> Likelihoods:
        """`pixels` are in the resampled image, and `scale` converts them to the camera's."""
        keys, scaled_queries = image.keys, queries * image.channel_scales
        if self.settings.wide:
            centres, log_totals = _search_image(scaled_queries, keys)
        else:
            centres = to_cells(pixels).round().long()
            centres[:, 1] -= image.first_cell_row
        cells, is_inside = windows.get_window_cells(
            centres, self.settings.radius_cells, keys.shape[:2]
        )
        window_logits = _gather_logits(scaled_queries, keys, cells)
        offset = (scale - 1) / 2
        offset[1] += STRIDE * image.first_cell_row * scale[1]
        matches = windows.build_likelihoods(
            points, window_logits, is_inside, centres, scale, offset
        )
        confidence = matches.confidence
        if self.settings.wide:
            window_log_mass = window_logits.masked_fill(~is_inside, -1e4).logsumexp((1, 2))
            confidence = confidence * (window_log_mass - log_totals).exp()
        weight = self.network.weights(queries, matches.confidence)
        if weight is not None:
            confidence = confidence * weight
        return replace(matches, confidence=confidence.clamp(0, 1), weight=weight)


def _search_image(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query's (N, 2) best cell of the whole image, and the log of its total odds."""
    height, width, _ = keys.shape
    flat_keys, cells, log_totals = keys.flatten(0, 1).float().T, [], []
    for batch in queries.split(_SEARCH_ROW_COUNT if keys.is_cpu else max(len(queries), 1)):
        logits = (batch @ flat_keys).view(len(batch), height, width)
        # `amax` is vectorized and `argmax` is not, so the row is found first.
        maxima, rows = logits.amax(2).max(1)
        columns = logits.take_along_dim(rows[:, None, None], 1)[:, 0].argmax(1)
        cells.append(torch.stack([columns, rows], 1))
        odds = logits.sub_(maxima[:, None, None]).clamp_min_(-80).exp_()
        log_totals.append(maxima + odds.sum((1, 2)).log())
    return torch.cat(cells), torch.cat(log_totals)


def _gather_logits(queries: Tensor, keys: Tensor, cells: Tensor) -> Tensor:
    """Return the logits of (N, S, S) cells. Small batches keep the gathered keys in the cache."""
    row_count = _GATHER_ROW_COUNT if keys.is_cpu else max(len(cells), 1)
    logits = [
        query_batch[:, None] @ F.embedding(cell_batch.flatten(1), keys.flatten(0, 1)).float().mT
        for cell_batch, query_batch in zip(
            cells.split(row_count), queries.split(row_count), strict=True
        )
    ]
    return torch.cat(logits).view_as(cells)
