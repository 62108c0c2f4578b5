"""The expensive part of an evaluation: running the matcher once from every start."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from torch import Tensor

from calibnet.calibration.pipeline import calibrate_views
from calibnet.errors import InputError
from calibnet.estimation.two_stage import FrameEstimate, estimate_frames
from calibnet.evaluation.cache import (
    ESTIMATOR_PACKAGES,
    compute_digest,
    compute_source_digest,
    load_or_compute,
    log_reads,
)
from calibnet.evaluation.perturbations import sample_starts
from calibnet.evaluation.stated_motion import (
    COMPENSATED_SWEEP,
    StatedMotionBuilder,
    list_stated_motions,
)
from calibnet.geometry.matches import Matches
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import make_cascade
from calibnet.matching.custom import includes_custom_network
from calibnet.matching.plugins import get_plugins, import_plugin
from calibnet.matching.protocol import BatchMatcher, Matcher, View
from calibnet.matching.registry import find_device
from calibnet.matching.weights import (
    list_configured_weights,
    load_configured_networks,
    load_matchers,
)
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.prepared_views import PreparedViews, prepare_views
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.recording import Recording
from calibnet.results import Verdict
from calibnet.settings import EvaluationSettings, Settings

FAILED_POSE = torch.full((4, 4), math.nan, dtype=torch.float64)
_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class Experiment:
    """A recording with a known rig, a matcher, and seeded starts.

    The ground truth serves only to draw the starts; the estimators get a rig without it.
    """

    def __init__(
        self,
        recording: Recording,
        settings: Settings,
        evaluation: EvaluationSettings,
        matchers: Sequence[Matcher | BatchMatcher] | None = None,
        cache_directory: Path | None = None,
        recording_index: int = 0,
    ) -> None:
        """`recording_index` gives each recording of an evaluation other starts."""
        rig = recording.rig
        if evaluation.truth == "cmrnext" and recording.cmrnext_rig:
            rig = recording.cmrnext_rig
        else:
            evaluation = replace(evaluation, truth="recording")
        # A reference pose goes with the reference's intrinsics, so no row may change those.
        self.settings, self.evaluation = replace(settings, intrinsics="fixed"), evaluation
        rig = select_scored_cameras(rig, evaluation)
        self.recording = recording.with_rig(rig.without_priors())
        self.truth = self.recording.rig.require_calibrated_poses()
        self.frame_indices = self.recording.sample_frames(settings.frames)
        no_poses: dict[str, Any] = dict.fromkeys(rig.cameras)
        self._input = self.recording.with_rig(self.recording.rig.with_poses(no_poses))
        self.builder = ViewBuilder(FrameLoader(self._input, skip_damaged=False))
        # The paper's procedure assumes that each scan is as at its images' exposure.
        motions = list_stated_motions(self._input)
        if all(index in motions for row in self.frame_indices.values() for index in row):
            self.builder = StatedMotionBuilder(
                self.builder.loader, None, COMPENSATED_SWEEP, motions
            )
        self._recording_seed = (recording_index,) if recording_index else ()
        self._cascade = make_cascade(load_matchers(settings) if matchers is None else matchers)
        self._device = find_device(settings.device)
        self._cache_directory = cache_directory or Path(evaluation.cache)
        self._matcher_digest = compute_digest(
            list_configured_weights(settings) if matchers is None else None,
            (
                settings.half_resolution,
                settings.reduced_precision,
                settings.occlusion_radius_px,
                settings.occlusion_threshold,
                settings.seed,
                self._device.type,
            ),
            compute_source_digest(*ESTIMATOR_PACKAGES),
        )
        self._view_digests: dict[tuple[str, int], str] = {}

    def draw_starts(self, camera: str, trial: int, protocol: str) -> Tensor:
        """Return (F, 4, 4), one per frame. A camera's single start is that of its first frame."""
        count, ranges = len(self.frame_indices[camera]), self.evaluation
        seed = (self.settings.seed, trial, list(self.truth).index(camera), *self._recording_seed)
        starts = sample_starts(
            self.truth[camera], count, ranges.translation_m, ranges.rotation_deg, seed
        )
        return starts if protocol == "per_frame" else starts[:1].expand(count, 4, 4)

    def match_frames(self, progress: Progress, rank: int | None = None) -> None:
        """Fill the cache frame by frame, so that each image is encoded once for all starts.

        With `rank`, only that process's share of the frames is matched.
        """
        starts = {
            name: [
                self.draw_starts(name, trial, protocol)
                for trial in range(self.evaluation.trials)
                for protocol in self.evaluation.protocols
            ]
            for name in self.truth
        }
        for name, view in self.builder.stream_views(self.frame_indices, "Matching", progress):
            self._view_digests[name, view.frame] = compute_digest(view)
            position = self.frame_indices[name].index(view.frame)
            if rank in (None, len(self._view_digests) % self.evaluation.devices):
                for frame_starts in starts[name]:
                    self._estimate_frame(name, view.frame, frame_starts[position], view)

    def get_frame_estimates(self, camera: str, trial: int, protocol: str) -> list[FrameEstimate]:
        """Return Stage 1's result for each frame, after `match_frames`."""
        estimate = partial(self._estimate_frame, camera)
        starts = self.draw_starts(camera, trial, protocol)
        return list(map(estimate, self.frame_indices[camera], starts, strict=True))

    def run_default_procedure(self, trial: int) -> tuple[Tensor, Tensor, list[Verdict]]:
        """Return the (C, 4, 4) poses with and without stereo constraints, and the verdicts."""
        defaults = Settings()
        settings = replace(
            self.settings,
            procedure=defaults.procedure,
            selection=defaults.selection,
            adjustment=defaults.adjustment,
        )
        starts = {name: self.draw_starts(name, trial, "per_camera")[0] for name in self.truth}
        guess = self._input.rig.with_poses(starts)
        prepared, input_digest = self._prepared_views

        def calibrate() -> dict[str, Tensor]:
            result = calibrate_views(prepared, guess, self._cascade, settings, ignore_progress)
            poses = [
                pose if result.rig.cameras[name].calibrated else FAILED_POSE
                for name, pose in result.rig.require_poses().items()
            ]
            return {
                "poses": torch.stack(poses),
                "unpaired": torch.stack([result.unpaired.get(n, FAILED_POSE) for n in self.truth]),
                "verdicts": torch.tensor(
                    [_VERDICTS.index(c.verdict) for c in result.cameras.values()]
                ),
            }

        options = replace(settings, device="auto").to_shareable_dict()
        key = compute_digest(self._matcher_digest, input_digest, options, guess)
        entry = load_or_compute(self._cache_directory, key, calibrate)
        return entry["poses"], entry["unpaired"], [_VERDICTS[index] for index in entry["verdicts"]]

    @cached_property
    def _prepared_views(self) -> tuple[PreparedViews, str]:
        """The default procedure's input, and the digest of everything that was read for it."""
        recording, read_log = log_reads(self._input)
        prepared = prepare_views(recording, self.settings, ignore_progress)
        frames = [(f.lidar_stamp_s, f.camera_stamps_s, sorted(f.images)) for f in recording.frames]
        metadata = {k: v for k, v in vars(recording).items() if k not in ("name", "frames")}
        return prepared, compute_digest(sorted(read_log.items()), frames, metadata)

    def _estimate_frame(
        self, camera: str, frame_index: int, start: Tensor, view: View | None = None
    ) -> FrameEstimate:
        def estimate() -> dict[str, Tensor]:
            views = [view or self.builder.load_frame_views(frame_index, [camera])[camera]]
            [result] = estimate_frames(views, start, self._cascade, self.settings.seed)
            pose = FAILED_POSE if result.camera_from_lidar is None else result.camera_from_lidar
            return {"pose": pose, **result.matches.get_columns()}

        key = compute_digest(self._matcher_digest, self._view_digests[camera, frame_index], start)
        entry = load_or_compute(self._cache_directory, key, estimate)
        pose = entry.pop("pose")
        return FrameEstimate(
            None if pose.isnan().any() else pose, Matches(**entry).to(self._device)
        )


def select_scored_cameras(rig: Rig, evaluation: EvaluationSettings) -> Rig:
    names = [name for name in evaluation.cameras if name in rig.cameras]
    return rig.select_cameras(names or list(rig.cameras))


@contextmanager
def start_experiment(
    recording: Recording,
    settings: Settings,
    evaluation: EvaluationSettings,
    progress: Progress,
    matchers: Sequence[Matcher | BatchMatcher] | None = None,
    recording_index: int = 0,
) -> Iterator[Experiment]:
    """Match all frames from all starts, in `evaluation.devices` processes.

    A user's matcher gets a temporary cache, since no key covers all of the code that it runs.
    """
    if matchers is not None and evaluation.devices > 1:
        raise InputError("matcher objects run in one process; set evaluation.devices to 1")
    with ExitStack() as stack:
        cache_directory = None
        if matchers is not None or includes_custom_network(load_configured_networks(settings)):
            cache_directory = Path(stack.enter_context(TemporaryDirectory()))
        build_experiment = partial(
            Experiment,
            recording,
            evaluation=evaluation,
            cache_directory=cache_directory,
            recording_index=recording_index,
        )
        experiment = build_experiment(settings=settings, matchers=matchers)
        if evaluation.devices > 1:
            progress(task := f"Matching in {evaluation.devices} processes", 0, 1)
            _launch_workers(build_experiment, settings, evaluation.devices)
            progress(task, 1, 1)
        experiment.match_frames(progress)
        yield experiment


def _launch_workers(
    build_experiment: Callable[..., Experiment], settings: Settings, count: int
) -> None:
    from lightning_fabric import Fabric

    accelerator = find_device(settings.device).type
    if accelerator == "cuda" and count > (gpu_count := torch.cuda.device_count()):
        raise InputError(f"evaluation.devices is {count}; there are only {gpu_count} GPUs")
    fabric = Fabric(accelerator=accelerator, devices=count, strategy="ddp_spawn")
    fabric.launch(partial(_run_worker, build_experiment, settings, list(get_plugins().values())))


def _run_worker(
    build_experiment: Callable[..., Experiment],
    settings: Settings,
    plugins: Sequence[str],
    fabric: Any,
) -> None:
    rank = fabric.global_rank
    # The parent process reads all frames afterwards, and reports bad input.
    with suppress(InputError):
        for source in plugins:
            import_plugin(source)
        experiment = build_experiment(settings=replace(settings, device=str(fabric.device)))
        experiment.match_frames(ignore_progress, rank)
        if (evaluation := experiment.evaluation).default_procedure:
            for trial in range(rank, evaluation.trials, evaluation.devices):
                experiment.run_default_procedure(trial)
