"""The relative pose of two cameras whose views overlap, from their images.

It uses the same adjustment as a camera's own pose, with the first camera as the reference frame.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pnp import solve_pnp
from calibnet.estimation.refinement import refine_fit
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches, join_matches
from calibnet.geometry.precision import multiply_matrices
from calibnet.matching.cascade import move_to_exposure
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View
from calibnet.matching.stereo.features import match_features
from calibnet.matching.stereo.patches import match_patches, measure_overlap
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import AdjustmentSettings
from calibnet.thresholds import VERDICT_THRESHOLDS

STEREO_ADJUSTMENT = AdjustmentSettings(
    cauchy_scale_px=2.0, gate_px=None, pose_prior=0.0, relative_prior=0.0
)
_MAX_FRAME_COUNT = 12
_FEATURE_FRAME_COUNT = 6
_MAX_NEIGHBOUR_COUNT = 2
_MIN_OVERLAP = 0.04
_MIN_MATCH_COUNT = 60
_MIN_TRACKED_RATIO = 0.3
"""Inliers over the patches that were tried."""
_MAX_ROUND_COUNT = 4
_CONVERGED_SHIFT_PX = 2.5
_CACHE_BYTES = 150_000_000


@dataclass(frozen=True)
class StereoPair:
    """Two cameras' simultaneous views. The first camera's pose gives its pixels a depth."""

    first: str
    second: str
    view_pairs: Sequence[tuple[View, View]]
    first_fit: CameraFit
    cache: FeatureCache

    def align_from_fit(
        self, second_fit: CameraFit | None, is_time_offset_free: bool, seed: int
    ) -> CameraFit | None:
        """Start from the second camera's own fit, or without one from SIFT matches."""
        start: Tensor | None
        if second_fit is None:
            start, time_offset_s = self.estimate_initial_pose(seed), self.first_fit.time_offset_s
        else:
            start = second_fit.camera_from_lidar @ poses.inverse(self.first_fit.camera_from_lidar)
            time_offset_s = second_fit.time_offset_s
        return (
            None if start is None else self.align_images(start, time_offset_s, is_time_offset_free)
        )

    def estimate_initial_pose(self, seed: int) -> Tensor | None:
        """Return `second_from_first` from SIFT matches, without any initial estimate."""
        sampled = replace(self, view_pairs=sample_evenly(self.view_pairs, _FEATURE_FRAME_COUNT))
        parts = [
            match_features(
                first, second, self.first_fit.compute_camera_from_scan(first), self.cache
            )
            for first, second in sampled.view_pairs
        ]
        matches = sampled._move_to_first_camera(parts, self.first_fit.time_offset_s)
        identity = poses.exp(self.first_fit.camera_from_lidar.new_zeros(6))
        return solve_pnp(matches, self.view_pairs[0][1].lens, identity, seed)

    def align_images(
        self,
        second_from_first: Tensor,
        time_offset_s: float,
        is_time_offset_free: bool,
        min_match_count: int = _MIN_MATCH_COUNT,
    ) -> CameraFit | None:
        """Alternate patch tracking and adjustment. The fit's pose is `second_from_first`."""
        lens = self.view_pairs[0][1].lens
        for _ in range(_MAX_ROUND_COUNT):
            second_from_lidar = second_from_first @ self.first_fit.camera_from_lidar
            results = [
                match_patches(
                    first,
                    second,
                    self.first_fit.compute_camera_from_scan(first),
                    second_from_lidar @ second.compute_exposure_from_scan(time_offset_s),
                    self.cache,
                )
                for first, second in self.view_pairs
            ]
            matches = self._move_to_first_camera([part for part, _ in results], time_offset_s)
            if len(matches) < min_match_count:
                return None
            start = CameraFit(
                lens,
                second_from_first,
                matches,
                time_offset_s=time_offset_s,
                free_parameters=frozenset([Parameter.TIME_OFFSET] if is_time_offset_free else []),
            )
            fit = refine_fit(start, STEREO_ADJUSTMENT)
            if fit.measure_shift_px(start) < _CONVERGED_SHIFT_PX:
                break
            second_from_first, time_offset_s = fit.camera_from_lidar, fit.time_offset_s
        inlier_count = fit.compute_inlier_ratio(STEREO_ADJUSTMENT) * len(matches)
        attempt_count = sum(count for _, count in results)
        return fit if inlier_count >= _MIN_TRACKED_RATIO * attempt_count else None

    def _move_to_first_camera(self, parts: Sequence[Matches], time_offset_s: float) -> Matches:
        """Transform the points into the first camera's frame, at the second's exposure time."""
        matches = join_matches(
            [
                self._correct_readout(move_to_exposure(part, second, time_offset_s), first, second)
                for part, (first, second) in zip(parts, self.view_pairs, strict=True)
            ]
        )
        first_from_lidar, velocities = self.first_fit.camera_from_lidar, matches.velocities
        if velocities is not None:
            velocities = multiply_matrices(velocities, first_from_lidar[:3, :3].T.float())
        points = poses.transform(first_from_lidar, matches.points)
        return replace(matches, points=points, velocities=velocities)

    def _correct_readout(self, matches: Matches, first: View, second: View) -> Matches:
        """Move each point from its row's exposure in the first image to that in the second."""
        if matches.velocities is None or not (first.readout_time_s or second.readout_time_s):
            return matches
        first_points = poses.transform(self.first_fit.camera_from_lidar, matches.points)
        first_rows = first.lens.compute_row_fractions(first.lens.project(first_points)[0])
        second_rows = second.lens.compute_row_fractions(matches.pixels)
        delays_s = second.readout_time_s * second_rows - first.readout_time_s * first_rows
        return replace(matches, points=matches.points + delays_s[:, None] * matches.velocities)


def list_stereo_pairs(
    views: ViewsByCamera, located_fits: Mapping[str, CameraFit]
) -> list[StereoPair]:
    """Return the pairs whose images may align.

    Each camera of `located_fits` is paired in both directions with those that it overlaps most.
    Every other camera is tried against all of them.
    """
    ordered_names = []
    for first, second in _select_overlapping_pairs(views, located_fits):
        ordered_names += [(first, second), (second, first)]
    for second in views:
        if second not in located_fits:
            ordered_names += [(first, second) for first in located_fits]
    cache = FeatureCache(_CACHE_BYTES)
    return [
        StereoPair(first, second, view_pairs, located_fits[first], cache)
        for first, second in ordered_names
        if (view_pairs := _pair_views(views, first, second))
    ]


def _select_overlapping_pairs(
    views: ViewsByCamera, fits: Mapping[str, CameraFit]
) -> list[tuple[str, str]]:
    overlaps = {}
    for first_name, second_name in combinations(fits, 2):
        frame_overlaps = [
            measure_overlap(
                first,
                second,
                fits[first_name].compute_camera_from_scan(first),
                fits[second_name].compute_camera_from_scan(second),
            )
            for first, second in _pair_views(views, first_name, second_name)[::4]
        ]
        overlaps[first_name, second_name] = statistics.mean(frame_overlaps or [0.0])
    ranked_pairs = sorted(
        (pair for pair, overlap in overlaps.items() if overlap > _MIN_OVERLAP),
        key=lambda pair: (-overlaps[pair], sorted(pair)),
    )
    selected_pairs: set[tuple[str, str]] = set()
    for name in fits:
        selected_pairs.update(
            [pair for pair in ranked_pairs if name in pair][:_MAX_NEIGHBOUR_COUNT]
        )
    return sorted(selected_pairs)


def _pair_views(views: ViewsByCamera, first_name: str, second_name: str) -> list[tuple[View, View]]:
    """Return views of the same frames. If the motion is unknown, they must be simultaneous."""
    second_views = {view.frame: view for view in views[second_name]}
    max_lag_s = VERDICT_THRESHOLDS.max_uncompensated_lag_s
    view_pairs = [
        (first, second)
        for first in views[first_name]
        if (second := second_views.get(first.frame))
        and (first.motion or abs(first.lag_s - second.lag_s) <= max_lag_s)
    ]
    return sample_evenly(view_pairs, _MAX_FRAME_COUNT)
