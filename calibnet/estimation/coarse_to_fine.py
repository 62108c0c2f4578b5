"""The default procedure's inner loop: alternate matching and adjustment over all frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.parameters import Parameter
from calibnet.estimation.pnp import solve_confident_pnp
from calibnet.estimation.refinement import make_initial_fit, refine_fits
from calibnet.geometry.matches import Matches, join_matches
from calibnet.geometry.motion import scale_twists_to_metres
from calibnet.matching.cascade import Cascade, MatchingPass
from calibnet.matching.protocol import View
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.progress import Progress, ignore_progress, track_progress
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings

_MAX_ROUND_COUNT = 3
_REPEAT_SHIFT_THRESHOLDS = 2.0
"""A pass is repeated if it moved the projections by more than this many inlier thresholds."""
_MAX_LOST_INLIER_RATIO, _MIN_NEAR_INLIER_RATIO = 0.1, 0.9
"""Of likelihoods after a coarse pass. Below the first, no finer pass can find the camera, and above
the second, the next pass is in range."""
_COARSE_MATCH_COUNT, _WIDE_MATCH_COUNT = 20_000, 2400
"""A coarse pass stops early at the first, as with a dense matcher, and a wide one at the second."""
_FRAME_SIGMA_M = 0.01
"""The error that a frame's matches share under an exact motion, for a point at the lever arm."""


@dataclass(frozen=True)
class AlignmentOptions:
    task: str = "Matching"
    """The name under which progress is reported."""
    free_parameters: frozenset[Parameter] = frozenset()
    """What `align_cameras` solves for, besides the poses."""
    max_coarse_frame_count: int = 10
    """Frames per camera in every pass but the last."""


def align_cameras(
    views: ViewsByCamera,
    initial_poses: Mapping[str, Tensor],
    cascade: Cascade,
    settings: Settings,
    progress: Progress = ignore_progress,
    options: AlignmentOptions | None = None,
) -> dict[str, CameraFit]:
    """Align the cameras of `initial_poses`, from the sensor model that their views state."""
    options = options or AlignmentOptions()
    starts = {
        name: replace(
            CameraFit.without_matches(views[name][0].lens, pose),
            readout_time_s=views[name][0].readout_time_s,
            free_parameters=options.free_parameters,
        )
        for name, pose in initial_poses.items()
    }
    return realign_fits(views, starts, cascade, settings, progress, options)


def realign_fits(
    views: ViewsByCamera,
    starts: Mapping[str, CameraFit],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
    options: AlignmentOptions,
) -> dict[str, CameraFit]:
    """Repeat each pass of the cascade, from `starts`, until it no longer moves the fits."""
    fits = {name: replace(fit, frame_rotations=None) for name, fit in starts.items()}
    lost_names = set[str]()
    for pass_number, matching_pass in enumerate(cascade, 1):
        task = f"{options.task}, pass {pass_number} of {len(cascade)}"
        max_frame_count = options.max_coarse_frame_count if pass_number < len(cascade) else None
        active_names = [name for name in fits if name not in lost_names]
        for _ in range(_MAX_ROUND_COUNT):
            if not active_names:
                break
            initial_fits = {}
            for name in track_progress(active_names, task, progress):
                lens, pose = fits[name].lens, fits[name].camera_from_lidar
                matches = _match_frames(matching_pass, views[name], fits[name], max_frame_count)
                if matching_pass.is_wide:
                    start_pose = starts[name].camera_from_lidar
                    pnp_pose = solve_confident_pnp(matches, lens, start_pose, settings.seed)
                    pose = pose if pnp_pose is None else pnp_pose
                matches = make_initial_fit(lens, pose, matches, settings).matches
                initial_fits[name] = replace(fits[name], camera_from_lidar=pose, matches=matches)
            refined_fits = refine_fits(initial_fits, settings.adjustment)
            active_names = [
                n for n in active_names if _has_moved(fits[n], refined_fits[n], settings)
            ]
            if pass_number < len(cascade):
                ratios = {
                    name: fit.compute_inlier_ratio(settings.adjustment)
                    for name, fit in refined_fits.items()
                    if fit.matches.has_likelihoods
                }
                lost_names.update(name for name in ratios if ratios[name] < _MAX_LOST_INLIER_RATIO)
                active_names = [
                    name
                    for name in active_names
                    if name not in lost_names and ratios.get(name, 0) < _MIN_NEAR_INLIER_RATIO
                ]
            fits |= refined_fits
    return fits


def _match_frames(
    matching_pass: MatchingPass, views: Sequence[View], fit: CameraFit, max_frame_count: int | None
) -> Matches:
    """Match from the fit's estimate. With `max_frame_count`, the pass is a coarse one."""
    if max_frame_count is not None:
        views = sample_evenly(views, max_frame_count)
    # In bit-reversed order, so that any prefix spans the whole recording.
    order = sorted(range(len(views)), key=lambda index: f"{index:020b}"[::-1])
    views = [fit.adapt_view(views[index]) for index in order]
    parts: list[Matches] = []
    for frame_count, match_count in _list_stopping_rules(matching_pass, max_frame_count):
        batch = views[len(parts) : frame_count]
        view_poses = [fit.camera_from_lidar] * len(batch)
        parts += matching_pass.match_views(batch, view_poses, fit.time_offset_s)
        if sum(map(len, parts)) >= match_count:
            break
    if views[0].motion is not None and max_frame_count is None:
        weights = [_compute_motion_weight(view, fit.time_offset_s) for view in views]
        parts = [p.scale_weights(w / max(weights)) for p, w in zip(parts, weights, strict=True)]
    return join_matches(parts)


def _list_stopping_rules(
    matching_pass: MatchingPass, max_frame_count: int | None
) -> list[tuple[int | None, int]]:
    """Return frame counts, each with the number of matches that ends the pass after them."""
    if max_frame_count is None:
        return [(None, 0)]
    min_count = _WIDE_MATCH_COUNT if matching_pass.is_wide else _COARSE_MATCH_COUNT
    return [(4, _COARSE_MATCH_COUNT), (6, min_count), (None, 0)]


def _compute_motion_weight(view: View, time_offset_s: float) -> float:
    """Return the inverse variance of a frame's error, with that of its pose at the exposure."""
    assert view.motion is not None
    sigmas_m = scale_twists_to_metres(view.motion.compute_pose_sigmas(view.lag_s + time_offset_s))
    return 1 / (_FRAME_SIGMA_M**2 + float(sigmas_m.square().mean()))


def _has_moved(previous: CameraFit, current: CameraFit, settings: Settings) -> bool:
    shift_px = current.measure_shift_px(previous)
    threshold_px = current.get_inlier_threshold_px(settings.adjustment)
    return shift_px > _REPEAT_SHIFT_THRESHOLDS * threshold_px
