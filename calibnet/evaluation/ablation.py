"""The trials of one recording: the paper's rows, all from one pass of the matcher, and ours."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calibnet.adjustment.solver import MIN_MATCH_COUNT
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.refinement import refine_fits
from calibnet.estimation.two_stage import combine_frame_estimates
from calibnet.evaluation.experiment import FAILED_POSE, Experiment
from calibnet.evaluation.trials import Trial
from calibnet.geometry import poses
from calibnet.progress import Progress, track_progress
from calibnet.settings import Settings

ADJUSTED_METHOD, DEFAULT_METHOD = "all terms", "default procedure"
_UNPAIRED_METHOD = "default, without camera pairs"
ESTIMATORS = {
    "no matcher": "median of the starts",
    "per-frame matcher": "RANSAC PnP",
    "Stage 1": "median over frames",
    "reprojection only": "bundle adjustment without priors",
    "priors only": "priors without matches",
    ADJUSTED_METHOD: "bundle adjustment",
    _UNPAIRED_METHOD: "iterated bundle adjustment",
    DEFAULT_METHOD: "iterated bundle adjustment",
}
"""What computes each method's estimate."""

Estimates = Mapping[str, Mapping[int | None, Tensor]]
"""By camera, then by frame; an estimate from all frames has the single key None."""


def run_trials(experiment: Experiment, recording_name: str, progress: Progress) -> list[Trial]:
    evaluation, truth, trials = experiment.evaluation, experiment.truth, []
    for protocol, index in track_progress(list_starts(experiment), "Adjusting", progress):
        for method, estimates in _run_paper_methods(experiment, protocol, index):
            trials += build_trials((recording_name, protocol, method, index), estimates, truth)
    if not evaluation.default_procedure:
        return trials
    for index in track_progress(range(evaluation.trials), "Default procedure", progress):
        paired, unpaired, verdicts = experiment.run_default_procedure(index)
        results = {_UNPAIRED_METHOD: unpaired} if len(truth) > 1 else {}
        for protocol in evaluation.protocols or ["per_camera"]:
            for method, result in (results | {DEFAULT_METHOD: paired}).items():
                estimates = {name: {None: pose} for name, pose in zip(truth, result, strict=True)}
                rows = build_trials((recording_name, protocol, method, index), estimates, truth)
                if method == DEFAULT_METHOD:
                    rows = [replace(row, verdict=v) for row, v in zip(rows, verdicts, strict=True)]
                trials += rows
    return trials


def build_trials(
    case: tuple[str, str, str, int], estimates: Estimates, truth: Mapping[str, Tensor]
) -> list[Trial]:
    """`case` is the recording, the protocol, the method and the index of the start."""
    trials = []
    for name, pose_by_frame in estimates.items():
        distances = poses.distance(truth[name], torch.stack(list(pose_by_frame.values())))
        errors = torch.stack(distances, 1).tolist()
        for (frame, pose), (et_m, er_deg) in zip(pose_by_frame.items(), errors, strict=True):
            if math.isnan(et_m + er_deg):
                et_m = er_deg = math.inf
            trials.append(Trial(*case, name, frame, et_m, er_deg, None, pose, truth[name]))
    return trials


def list_starts(experiment: Experiment) -> Sequence[tuple[str, int]]:
    """Return each protocol with the index of each of its starts."""
    evaluation = experiment.evaluation
    return [(name, index) for name in evaluation.protocols for index in range(evaluation.trials)]


def run_stage_1(
    experiment: Experiment, protocol: str, index: int
) -> tuple[Estimates, dict[str, CameraFit]]:
    """Return the pose from each frame, and their medians with the selected matches."""
    names = list(experiment.truth)
    frames = {name: experiment.get_frame_estimates(name, index, protocol) for name in names}
    frame_poses: Estimates = {
        name: {
            frame_index: FAILED_POSE if item.camera_from_lidar is None else item.camera_from_lidar
            for frame_index, item in zip(experiment.frame_indices[name], frames[name], strict=True)
        }
        for name in names
    }
    guesses = {name: experiment.draw_starts(name, index, protocol)[0] for name in names}
    guess_rig = experiment.recording.rig.with_poses(guesses)
    return frame_poses, combine_frame_estimates(frames, guess_rig, experiment.settings)


def run_stage_2(initial_fits: Mapping[str, CameraFit], settings: Settings) -> Estimates:
    return {
        name: {None: fit.camera_from_lidar if fit.is_converged else FAILED_POSE}
        for name, fit in refine_fits(initial_fits, settings.adjustment).items()
    }


def _run_paper_methods(
    experiment: Experiment, protocol: str, index: int
) -> Iterator[tuple[str, Estimates]]:
    settings = experiment.settings
    starts = {name: experiment.draw_starts(name, index, protocol) for name in experiment.truth}
    yield "no matcher", {name: {None: poses.median(item)} for name, item in starts.items()}
    frame_poses, fits = run_stage_1(experiment, protocol, index)
    yield "per-frame matcher", frame_poses
    medians: Estimates = {
        name: {None: fit.camera_from_lidar if len(fit.matches) >= MIN_MATCH_COUNT else FAILED_POSE}
        for name, fit in fits.items()
    }
    yield "Stage 1", medians
    no_priors = replace(settings.adjustment, pose_prior=0, relative_prior=0)
    yield "reprojection only", run_stage_2(fits, replace(settings, adjustment=no_priors))
    # Both priors are centred on Stage 1 and vanish there, so that is their exact minimum.
    yield "priors only", medians
    yield ADJUSTED_METHOD, run_stage_2(fits, settings)
