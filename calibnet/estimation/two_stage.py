"""The paper's procedure: a pose from each frame alone, their median, and one bundle adjustment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.pnp import solve_pnp
from calibnet.estimation.refinement import make_initial_fit, refine_fits
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.progress import Progress
from calibnet.settings import Settings


@dataclass(frozen=True)
class FrameEstimate:
    camera_from_lidar: Tensor | None
    """None if RANSAC failed in any pass."""
    matches: Matches
    """From the last pass; empty if RANSAC failed."""


def run_two_stage_procedure(
    builder: ViewBuilder, cascade: Cascade, settings: Settings, progress: Progress
) -> dict[str, CameraFit]:
    recording = builder.loader.recording
    guesses = recording.rig.require_poses()
    estimates: dict[str, list[FrameEstimate]] = {name: [] for name in guesses}
    batches: dict[str, list[View]] = {}

    def flush_batch(name: str) -> None:
        estimates[name] += estimate_frames(batches.pop(name), guesses[name], cascade, settings.seed)

    indices_by_camera = recording.sample_frames(settings.frames)
    for name, view in builder.stream_views(indices_by_camera, "Stage 1", progress):
        batches.setdefault(name, []).append(view)
        if len(batches[name]) == min(p.capabilities.get_batch_size(view.lens) for p in cascade):
            flush_batch(name)
    for name in list(batches):
        flush_batch(name)
    builder.loader.require_frames(estimates)
    fits = combine_frame_estimates(estimates, recording.rig, settings)
    return refine_fits(fits, settings.adjustment)


def estimate_frames(
    views: Sequence[View], guess: Tensor, cascade: Cascade, seed: int
) -> list[FrameEstimate]:
    """Run Stage 1 on one camera's frames: each pass starts from the previous pass's pose."""
    estimates: dict[int, FrameEstimate] = {}
    active_poses = dict.fromkeys(range(len(views)), guess)
    for matching_pass in cascade:
        indices, starts = list(active_poses), list(active_poses.values())
        results = matching_pass.match_views([views[index] for index in indices], starts)
        for index, matches in zip(indices, results, strict=True):
            pose = solve_pnp(matches, views[index].lens, guess, seed)
            if pose is None:
                del active_poses[index]
                matches = matches[:0]
            else:
                active_poses[index] = pose
            estimates[index] = FrameEstimate(pose, matches.drop_likelihoods())
    return list(estimates.values())


def combine_frame_estimates(
    estimates: Mapping[str, Sequence[FrameEstimate]], rig: Rig, settings: Settings
) -> dict[str, CameraFit]:
    """Return each camera's median pose, with the selected matches. `rig` has the first guesses."""
    fits = {}
    for name, frames in estimates.items():
        frame_poses = [f.camera_from_lidar for f in frames if f.camera_from_lidar is not None]
        pose = poses.median(torch.stack(frame_poses)) if frame_poses else rig.require_poses()[name]
        matches = Matches.join([frame.matches for frame in frames])
        fits[name] = make_initial_fit(rig.cameras[name].lens, pose, matches, settings)
    return fits
