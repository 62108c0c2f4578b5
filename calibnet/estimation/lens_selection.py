"""Testing a camera's stated lens against its alternative: raw K and D against rectified P."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import AlignmentOptions, align_cameras
from calibnet.estimation.initialization import locate_cameras
from calibnet.formats.camera_info import describe_lens_option
from calibnet.geometry.rig import Camera, Rig
from calibnet.matching.cascade import Cascade
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.progress import Progress
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings

_TEST_FRAME_COUNT = 6
_MIN_GAIN_SIGMAS = 2.0
"""The alternative must raise the frames' inlier ratio by this many standard errors."""
_MIN_RELATIVE_GAIN = 0.03


@dataclass(frozen=True)
class LensSelection:
    prepared: PreparedViews
    guess: Rig
    """Both with the lens that fits each camera. The recording has a note on each change."""
    initial_poses: Mapping[str, Tensor]
    """The poses that were found on the way, so that no search is repeated."""


def select_lenses(
    prepared: PreparedViews, guess: Rig, cascade: Cascade, settings: Settings, progress: Progress
) -> LensSelection:
    """Give each camera its alternative lens, if it has one that its images clearly prefer.

    A wrong lens can reach a consensus at a wrong pose, so every alternative is tested.
    """
    cameras, notes, initial_poses = dict(guess.cameras), {}, {}
    for name, camera in guess.cameras.items():
        if camera.alternative is None:
            continue
        candidates = [camera, camera.swap_lens()]
        fit, other_fit = _fit_candidates(prepared, name, candidates, cascade, settings, progress)
        if _is_clearly_better(other_fit, fit, settings):
            cameras[name], fit = candidates[1], other_fit
            is_rectified = camera.alternative.rectified
            notes[name] = (
                f"it uses {describe_lens_option(is_rectified)}, which fits its images "
                f"clearly better than {describe_lens_option(not is_rectified)}"
            )
        if fit.has_consensus(settings.adjustment):
            initial_poses[name] = fit.camera_from_lidar
    if notes:
        guess = replace(guess, cameras=cameras)
        prepared = _replace_rig(prepared, guess, notes)
    return LensSelection(prepared, guess, initial_poses)


def _fit_candidates(
    prepared: PreparedViews,
    name: str,
    candidates: Sequence[Camera],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
) -> list[CameraFit]:
    """Fit each candidate to the same few frames. Search only if the guess leads nowhere."""
    frames = [view.frame for view in sample_evenly(prepared.views[name], _TEST_FRAME_COUNT)]
    subset = replace(prepared, raw_scans={index: prepared.raw_scans[index] for index in frames})
    subsets = [_replace_rig(subset, Rig({name: camera}), {}) for camera in candidates]

    def align_candidates(pose: Tensor) -> list[CameraFit]:
        options = AlignmentOptions("Comparing the lenses")
        return [
            align_cameras(item.views, {name: pose}, cascade, settings, progress, options)[name]
            for item in subsets
        ]

    guessed_pose = candidates[0].camera_from_lidar
    if guessed_pose is not None:
        fits = align_candidates(guessed_pose)
        can_search = cascade[0].capabilities.supports_global_search
        if not can_search or any(fit.has_consensus(settings.adjustment) for fit in fits):
            return fits
    fits = []
    for item in subsets:
        guesses = item.loader.recording.rig.get_poses()
        fits.append(locate_cameras(item, guesses, cascade, settings, progress)[name])
        if fits[-1].has_consensus(settings.adjustment):
            return align_candidates(fits[-1].camera_from_lidar)
    return fits


def _replace_rig(prepared: PreparedViews, rig: Rig, lens_notes: Mapping[str, str]) -> PreparedViews:
    """Return the same keyframes for these cameras, with their lenses."""
    recording = prepared.loader.recording
    recording = replace(recording, rig=rig, lens_notes={**recording.lens_notes, **lens_notes})
    images = {
        index: {name: image for name, image in by_camera.items() if name in rig.cameras}
        for index, by_camera in prepared.images.items()
    }
    return replace(prepared, loader=replace(prepared.loader, recording=recording), images=images)


def _is_clearly_better(fit: CameraFit, stated_fit: CameraFit, settings: Settings) -> bool:
    """Compare the inlier ratios frame by frame, at one threshold."""
    if not fit.has_consensus(settings.adjustment):
        return False
    frames = fit.matches.frame.unique().tolist()
    threshold_px = fit.get_inlier_threshold_px(settings.adjustment)
    ratios = _compute_frame_inlier_ratios(fit, frames, threshold_px)
    stated_ratios = _compute_frame_inlier_ratios(stated_fit, frames, threshold_px)
    gains = ratios - stated_ratios
    standard_error = float(gains.std()) / len(gains) ** 0.5 if len(gains) > 1 else 0.0
    min_gain = max(
        _MIN_GAIN_SIGMAS * standard_error, _MIN_RELATIVE_GAIN * float(stated_ratios.mean())
    )
    return float(gains.mean()) > min_gain


def _compute_frame_inlier_ratios(fit: CameraFit, frames: list[int], threshold_px: float) -> Tensor:
    is_inlier, match_frames = (fit.errors_px <= threshold_px).cpu(), fit.matches.frame.cpu()
    return torch.stack([is_inlier[match_frames == i].float().mean() for i in frames]).nan_to_num()
