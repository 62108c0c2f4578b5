"""A sequence of matchers from coarse to fine, and running one of them on views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor

from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches, transfer_matches
from calibnet.matching import warps
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.moving_mask import find_static_points
from calibnet.matching.protocol import BatchMatcher, Matcher, MatcherCapabilities, View
from calibnet.parallel import map_in_threads


@dataclass(frozen=True)
class MatchingPass:
    """A matcher with the feature cache that its cascade shares."""

    matcher: BatchMatcher
    cache: FeatureCache

    @property
    def capabilities(self) -> MatcherCapabilities:
        return self.matcher.capabilities

    @property
    def is_wide(self) -> bool:
        return self.capabilities.search_range == "wide"

    def match_views(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], time_offset_s: float = 0.0
    ) -> Iterator[Matches]:
        """Match one camera's views, each from its own pose: in threads, or else lazily.

        The points of the results are in the LiDAR frame at the exposure of their own row. That of
        the middle row is `time_offset_s` later than the rig states.
        """
        batch_size = self.capabilities.get_batch_size(views[0].lens) if views else 1
        batches = list(
            batched(zip(views, camera_from_lidar, strict=True), batch_size, strict=False)
        )
        match_batch = partial(self._match_batch, time_offset_s=time_offset_s)
        if self.capabilities.is_thread_safe:
            return chain.from_iterable(map_in_threads(match_batch, batches))
        return chain.from_iterable(map(match_batch, batches))

    def match_view(self, view: View, camera_from_lidar: Tensor) -> Matches:
        return next(self.match_views([view], [camera_from_lidar]))

    @torch.no_grad()
    def _match_batch(
        self, batch: Sequence[tuple[View, Tensor]], time_offset_s: float
    ) -> list[Matches]:
        """Match with the images rotated upright, and return pixels of the original images."""
        views = [view for view, _ in batch]
        camera_from_scan = [p @ view.compute_exposure_from_scan(time_offset_s) for view, p in batch]
        rotation_count = warps.count_upright_rotations(views[0], camera_from_scan[0])
        upright_views = [
            warps.rotate_view(
                apply_rolling_shutter(view, pose, time_offset_s), rotation_count, self.cache
            )
            for view, pose in zip(views, camera_from_scan, strict=True)
        ]
        upright_poses = [warps.rotate_pose(pose, rotation_count) for pose in camera_from_scan]
        raw_parts = self.matcher.match_batch(upright_views, upright_poses, self.cache)
        # The remaining operations are small, and on a GPU each would make the host wait.
        device, parts = raw_parts[0].points.device, []
        for view, pose, matches in zip(
            views, camera_from_scan, transfer_matches(raw_parts, "cpu"), strict=True
        ):
            if self.capabilities.output == "points":
                matches = matches.drop_likelihoods()
            matches = replace(matches, frame=torch.full_like(matches.frame, view.frame))
            matches = warps.rotate_matches(matches, upright_views[0].lens, -rotation_count % 4)
            if not self.is_wide and view.moving_points is not None:
                matches = matches[find_static_points(matches.points, view, pose)]
            parts.append(move_to_exposure(matches, view, time_offset_s))
        return transfer_matches(parts, device)


Cascade = Sequence[MatchingPass]
"""Passes from coarse to fine."""


def make_cascade(matchers: Sequence[Matcher | BatchMatcher]) -> Cascade:
    if not matchers:
        raise InputError("matchers is empty; give one or more, ordered from coarse to fine")
    batch_matchers = [_adapt_matcher(matcher) for matcher in matchers]
    cache = FeatureCache(sum(item.capabilities.feature_cache_bytes for item in batch_matchers))
    return [MatchingPass(matcher, cache) for matcher in batch_matchers]


def get_max_focal_px(cascade: Cascade) -> float:
    return max(matching_pass.capabilities.max_focal_px for matching_pass in cascade)


def is_thread_safe(cascade: Cascade) -> bool:
    return all(matching_pass.capabilities.is_thread_safe for matching_pass in cascade)


def select_local_passes(cascade: Cascade) -> Cascade:
    """Return the passes for a pose that is already close."""
    return [matching_pass for matching_pass in cascade if not matching_pass.is_wide] or cascade


def move_to_exposure(matches: Matches, view: View, time_offset_s: float) -> Matches:
    """Transform the points from the scan's stamp to the exposure, and add their velocities."""
    if view.motion is None:
        return matches
    points = poses.transform(view.compute_exposure_from_scan(time_offset_s), matches.points)
    velocities = view.motion.compute_point_velocities(points, view.lag_s + time_offset_s)
    return replace(matches, points=points, velocities=velocities)


def apply_rolling_shutter(view: View, camera_from_scan: Tensor, time_offset_s: float) -> View:
    """Move each point by the rig's motion from the middle row's exposure to its own row's."""
    if view.motion is None or not view.readout_time_s:
        return view
    points = shifted_points = view.scan.points
    velocities = view.motion.compute_point_velocities(points, view.lag_s + time_offset_s)
    for _ in range(2):  # the shift changes the row
        pixels, _ = view.lens.project(poses.transform(camera_from_scan, shifted_points))
        delays_s = view.readout_time_s * view.lens.compute_row_fractions(pixels)
        shifted_points = points + delays_s[:, None] * velocities
    return replace(view, scan=replace(view.scan, points=shifted_points))


@dataclass(frozen=True)
class _SingleViewMatcher:
    """A `Matcher` as a `BatchMatcher`."""

    matcher: Matcher
    capabilities: MatcherCapabilities

    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        return list(map(self.matcher.match, views, camera_from_lidar, strict=True))


def _adapt_matcher(matcher: Any) -> BatchMatcher:
    if hasattr(matcher, "capabilities") and hasattr(matcher, "match_batch"):
        return matcher
    if missing := [name for name in ("wide", "label_sigma", "match") if not hasattr(matcher, name)]:
        raise InputError(
            f"the matcher {type(matcher).__name__} has no {missing[0]}; give it wide, label_sigma "
            "and match, or else capabilities and match_batch"
        )
    capabilities = MatcherCapabilities(
        search_range="wide" if matcher.wide else "local", label_sigma=matcher.label_sigma
    )
    return _SingleViewMatcher(matcher, capabilities)
