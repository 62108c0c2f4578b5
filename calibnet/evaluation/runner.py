"""Evaluating one matcher on any number of recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from calibnet.calibration.previews import load_previews
from calibnet.evaluation.ablation import ADJUSTED_METHOD, DEFAULT_METHOD, run_trials
from calibnet.evaluation.experiment import Experiment, start_experiment
from calibnet.evaluation.identity import identify_matchers
from calibnet.evaluation.results import Evaluation
from calibnet.evaluation.trials import Trial
from calibnet.geometry.rig import Rig
from calibnet.matching.protocol import BatchMatcher, Matcher
from calibnet.output.overlay import draw_overlay
from calibnet.progress import Progress, ignore_progress, track_progress
from calibnet.recordings.recording import Recording
from calibnet.settings import EvaluationSettings, Settings

_OVERLAY_TITLES = {ADJUSTED_METHOD: ADJUSTED_METHOD, DEFAULT_METHOD: "default"}


def evaluate_recordings(
    recordings: Mapping[str, Recording],
    settings: Settings,
    options: EvaluationSettings,
    matchers: Sequence[Matcher | BatchMatcher] | None,
    progress: Progress,
) -> Evaluation:
    """Run the recordings in turn, so that only one is in memory. Overlays show the first."""
    identity, results = identify_matchers(settings, matchers), list[Evaluation]()
    names = track_progress(
        list(recordings), "Recordings", progress if len(recordings) > 1 else ignore_progress
    )
    for index, name in enumerate(names):
        recording = recordings[name]
        with start_experiment(recording, settings, options, progress, matchers, index) as run:
            trials = run_trials(run, name, progress)
            estimates = _select_first_estimates(trials)
            overlays = {} if index else _draw_overlays(run, estimates)
            rig = _build_rig(run, list(estimates.values())[-1])
            frame_count = max(map(len, run.frame_indices.values()))
            setup = run.settings, run.evaluation
            results.append(Evaluation(identity, [name], frame_count, *setup, trials, overlays, rig))
    return replace(
        results[0],
        recordings=list(recordings),
        frames=max(result.frames for result in results),
        trials=[trial for result in results for trial in result.trials],
    )


def _select_first_estimates(trials: Sequence[Trial]) -> dict[str, dict[str, Tensor]]:
    """Return the first start's poses, by overlay title and camera."""
    estimates: dict[str, dict[str, Tensor]] = {}
    for trial in trials:
        if title := _OVERLAY_TITLES.get(trial.method):
            estimates.setdefault(title, {}).setdefault(trial.camera, trial.estimate)
    return estimates


def _draw_overlays(
    experiment: Experiment, estimates: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, NDArray[np.uint8]]:
    overlays: dict[str, NDArray[np.uint8]] = {}
    for name, preview in load_previews(experiment.builder).items():
        pose_by_title = {
            "start": experiment.draw_starts(name, 0, "per_camera")[0],
            "truth": experiment.truth[name],
        }
        pose_by_title |= {title: item[name] for title, item in estimates.items()}
        lens = experiment.recording.rig.cameras[name].lens
        frame_index = [frame.name for frame in experiment.recording.frames].index(preview.frame)
        view = experiment.builder.load_frame_views(frame_index, [name])[name]
        overlays |= {
            f"{name}/{title}": draw_overlay(preview, lens, pose @ view.compute_exposure_from_scan())
            for title, pose in pose_by_title.items()
            if pose.isfinite().all()
        }
    return overlays


def _build_rig(experiment: Experiment, estimates: Mapping[str, Tensor]) -> Rig:
    cameras = {}
    for name, camera in experiment.recording.rig.cameras.items():
        is_estimated = bool(estimates[name].isfinite().all())
        pose = estimates[name] if is_estimated else experiment.draw_starts(name, 0, "per_camera")[0]
        cameras[name] = replace(camera, camera_from_lidar=pose, calibrated=is_estimated)
    return Rig(cameras)
