"""Fine-tuning without ground truth: calibrate, train on the result, repeat, and test."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from calibnet.calibration.pipeline import calibrate_recording
from calibnet.config import SettingsParser
from calibnet.errors import InputError
from calibnet.matching.cascade import make_cascade
from calibnet.matching.registry import Network, build_matchers, find_device
from calibnet.matching.weights import load_configured_networks, serialize_networks
from calibnet.output.files import format_json, render_calibration_files
from calibnet.progress import Progress
from calibnet.recordings.recording import Recording
from calibnet.results import Calibration
from calibnet.settings import Settings
from calibnet.training.cli import build_wandb_logger, use_training_environment
from calibnet.training.data.data_module import TrainingData
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.finetuning import acceptance
from calibnet.training.finetuning.acceptance import Judgement
from calibnet.training.finetuning.pseudo_labels import NoLabelsError, PseudoLabels
from calibnet.training.lightning_module import MatcherTraining

_MAX_TEST_IMAGE_COUNT = 16
"""Per camera."""
_DEFAULT_RECIPE = "self-train"
_RECIPE_OVERRIDES = {"cmrnext": ["cmrnext-finetune"]}
"""The configs that follow the default recipe, by the kind of the trained network."""


@dataclass(frozen=True)
class Finetuning:
    judgement: Judgement
    networks: Sequence[Network]
    """The new cascade if it is better, and otherwise the old one."""
    calibrations: Sequence[Calibration]
    """Of each recording, with those networks."""

    def get_calibrations_by_directory(self) -> dict[str, Calibration]:
        """Return the calibrations by their subdirectory of the output directory."""
        if len(self.calibrations) == 1:
            return {".": self.calibrations[0]}
        return {f"recording-{number}": item for number, item in enumerate(self.calibrations, 1)}

    def render_files(self) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {
            "weights.safetensors": serialize_networks(self.networks),
            "finetune.json": format_json({"version": 1} | asdict(self.judgement)),
        }
        for directory, calibration in self.get_calibrations_by_directory().items():
            files |= {
                f"{directory}/{n}": text
                for n, text in render_calibration_files(calibration).items()
            }
        return files


def run_self_training(
    recordings: Sequence[Recording],
    settings: Settings,
    recipe: Path | str,
    step_count: int | None,
    wandb: tuple[str, Path] | None,
    progress: Progress,
) -> Finetuning:
    """`wandb` is a project, and a directory for its files."""
    if not recordings or (step_count is not None and step_count < 1):
        raise InputError("give one recording or more, and --steps 1 or more")
    old_networks = load_configured_networks(settings)
    module, data, trainer_options = _load_recipe(recipe, settings, old_networks)
    data.real = [LabelledRecording(recording) for recording in recordings]
    data.labels = labels = PseudoLabels(settings, progress)
    for labelled in data.real:
        held_out_frames = labelled.split(data.held_out)[1].frames
        if min(map(len, held_out_frames.values())) < acceptance.MIN_IMAGE_COUNT:
            min_count = math.ceil(acceptance.MIN_IMAGE_COUNT / data.held_out)
            raise InputError(
                f"too few frames to hold some out; record at least {min_count}, and preferably 50"
            )

    def calibrate_all(networks: Sequence[Network]) -> list[Calibration]:
        matchers = build_matchers(networks, settings)
        return [calibrate_recording(item, matchers, settings, progress) for item in recordings]

    try:
        _train_module(module, data, trainer_options, step_count, settings, wandb, progress)
    except NoLabelsError as error:
        judgement = Judgement(False, f"Nothing was trained, as {error}.")
        return Finetuning(judgement, old_networks, calibrate_all(old_networks))
    new_networks = module.cpu().get_networks()
    judgement = _test_networks(
        old_networks, new_networks, labels, data.held_out, settings, progress
    )
    if judgement.better:
        calibrations = calibrate_all(new_networks)
        messages = map(
            acceptance.find_contradiction, labels.initial_calibrations, calibrations, strict=True
        )
        if (contradiction := next(filter(None, messages), None)) is None:
            return Finetuning(judgement, new_networks, calibrations)
        judgement = replace(judgement, better=False, reason=contradiction)
    return Finetuning(judgement, old_networks, calibrate_all(old_networks))


def _load_recipe(
    recipe: Path | str, settings: Settings, networks: Sequence[Network]
) -> tuple[MatcherTraining, TrainingData, dict[str, Any]]:
    parser = SettingsParser(prog="calibnet train fit")
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(MatcherTraining, "model", instantiate=False)
    parser.add_class_arguments(TrainingData, "data")
    # Plain values only: with Any, the parser would construct whichever class a recipe names.
    parser.add_argument("--trainer", type=dict[str, bool | int | float | str | None], default={})
    overrides = _RECIPE_OVERRIDES.get(networks[-1].kind, []) if recipe == _DEFAULT_RECIPE else []
    parsed = parser.parse([f"--config={config}" for config in (recipe, *overrides)])
    parsed.data.seed, parsed.data.validation = settings.seed, ()
    parsed.data.flow_crops.halved_from_px = 0 if settings.half_resolution else 2**31
    if not (parsed.data.held_out and {"max_steps", "limit_train_batches"} <= set(parsed.trainer)):
        raise InputError(
            "the recipe needs data.held_out, trainer.max_steps and trainer.limit_train_batches; "
            "start from a copy of self-train.yaml"
        )
    instances = parser.instantiate(parsed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        module = MatcherTraining(**vars(instances.model), _networks=deepcopy(networks))
    return module, instances.data, parsed.trainer


def _train_module(
    module: MatcherTraining,
    data: TrainingData,
    options: dict[str, Any],
    step_count: int | None,
    settings: Settings,
    wandb: tuple[str, Path] | None,
    progress: Progress,
) -> None:
    step_count, device = step_count or options["max_steps"], find_device(settings.device)
    steps_per_epoch = math.ceil(options["limit_train_batches"] * step_count / options["max_steps"])
    logger = build_wandb_logger(wandb[0], str(wandb[1])) if wandb else None
    with use_training_environment(), _disable_lightning_log():
        trainer = Trainer(
            max_steps=step_count,
            limit_train_batches=steps_per_epoch,
            reload_dataloaders_every_n_epochs=1,
            limit_val_batches=0,
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            use_distributed_sampler=False,
            logger=logger or False,
            log_every_n_steps=min(10, steps_per_epoch),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[_ProgressCallback(progress)],
            **{key: options[key] for key in ("gradient_clip_val", "precision") if key in options},
        )
        try:
            trainer.fit(module, datamodule=data)
        finally:
            if logger:
                logger.experiment.finish()


def _test_networks(
    old_networks: Sequence[Network],
    new_networks: Sequence[Network],
    labels: PseudoLabels,
    held_out: float,
    settings: Settings,
    progress: Progress,
) -> Judgement:
    old_cascade = make_cascade(build_matchers(old_networks, settings))
    new_cascade = make_cascade(build_matchers(new_networks, settings))
    old_m: list[float] = []
    new_m: list[float] = []
    for labelled, calibration in zip(
        labels.timed_recordings, labels.initial_calibrations, strict=True
    ):
        test_recording, references = labelled.split(held_out)[1], calibration.rig.get_poses()
        for name, result in calibration.cameras.items():
            if result.verdict != "failed":
                views = test_recording.load_views([name], _MAX_TEST_IMAGE_COUNT)
                old_m += acceptance.measure_scatter_m(
                    views, references, old_cascade, settings, progress
                )
                new_m += acceptance.measure_scatter_m(
                    views, references, new_cascade, settings, progress
                )
    return acceptance.compare_scatter(old_m, new_m)


@contextmanager
def _disable_lightning_log() -> Iterator[None]:
    """Library functions print nothing."""
    logger = logging.getLogger("pytorch_lightning.utilities.rank_zero")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _ProgressCallback(Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.progress("Training", trainer.global_step, trainer.max_steps)
