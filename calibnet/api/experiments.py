"""The functions that evaluate and train matchers."""

# Some return types are imported late, and `inspect.signature` must work without them.
from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from calibnet.api.arguments import (
    Matchers,
    PathLike,
    Recordings,
    list_rig_files,
    mark_as_guess,
    open_recordings,
    open_selected_sensors,
    prepare_output,
    resolve_matchers,
    validate_intrinsics,
)
from calibnet.calibration.pipeline import (
    resolve_lenses,
)
from calibnet.errors import InputError
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import make_cascade
from calibnet.matching.weights import load_matchers, load_networks, save_networks
from calibnet.output.files import (
    write_outputs,
)
from calibnet.output.tables import Table
from calibnet.output.tracking import log_run
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.files import prefix_errors
from calibnet.recordings.recording import Recording
from calibnet.settings import EvaluationSettings, Settings

if TYPE_CHECKING:
    from calibnet.evaluation.results import Evaluation
    from calibnet.evaluation.search import Candidate
    from calibnet.training.finetuning.self_training import Finetuning

_MAX_WANDB_ROW_COUNT = 200_000
"""The limit of a `wandb.Table`."""


def evaluate(
    recording: Recordings,
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    evaluation: EvaluationSettings = EvaluationSettings(),
    wandb: str | None = None,
    progress: Progress = ignore_progress,
    *,
    matchers: Matchers | None = None,
    baseline: PathLike | Sequence[PathLike] | Matchers = (),
) -> Evaluation:
    """Make the paper's tables, for one or more recordings whose rigs are the truth.

    A recording may also be a glob, or a split such as `splits.yaml:test`. `baseline` holds other
    weights or matchers, which run from the same starts for a paired comparison.
    """
    from calibnet.evaluation.experiment import select_scored_cameras
    from calibnet.evaluation.runner import evaluate_recordings

    output_directory = prepare_output(out, wandb)
    baseline_inputs = _resolve_baseline(baseline, settings)
    if matchers is not None:
        matchers, settings = resolve_matchers(matchers, settings)
    recordings = open_recordings(recording, rig, settings)
    for name, opened in recordings.items():
        with prefix_errors(Path(name)):
            select_scored_cameras(opened.rig, evaluation).require_calibrated_poses()
    result = evaluate_recordings(recordings, settings, evaluation, matchers, progress)
    if baseline_inputs:
        baseline_matchers, baseline_settings = baseline_inputs
        baseline_result = evaluate_recordings(
            recordings, baseline_settings, evaluation, baseline_matchers, progress
        )
        result = replace(result, baseline=baseline_result)
    if output_directory:
        _write_evaluation(result, output_directory, wandb)
    return result


def _resolve_baseline(
    baseline: PathLike | Sequence[PathLike] | Matchers, settings: Settings
) -> tuple[Matchers | None, Settings] | None:
    """Return the baseline's matcher objects, if it has any, and its settings."""
    items: list[Any] = [baseline] if isinstance(baseline, PathLike) else list(baseline)
    if not items:
        return None
    settings = replace(settings, weights=(), matcher=None, matcher_arguments={})
    if not all(isinstance(item, PathLike) for item in items):
        make_cascade(items)  # bad input is reported before the first matcher runs
        return resolve_matchers(items, settings)
    settings = replace(settings, weights=tuple(map(str, items)))
    load_matchers(settings)
    return None, settings


def _write_evaluation(result: Evaluation, output_directory: Path, wandb: str | None) -> None:
    from calibnet.evaluation import trials

    tables = result.tables()
    texts = {
        "tables.md": "\n".join(table.to_markdown() for table in tables.values()),
        "tables.json": result.format_json(),
        "trials.csv": trials.format_csv(result.list_trial_rows()),
        "estimate.yaml": format_rig(mark_as_guess(result.rig)),
    }
    files = write_outputs(texts, output_directory)
    if wandb:
        rows: list[Any] = list(islice(result.list_trial_rows(False), _MAX_WANDB_ROW_COUNT))
        tables["trials"] = Table("Trials", trials.COLUMNS, rows)
        config, metrics = result.build_config(), result.list_metrics()
        log_run(
            wandb, "evaluation", output_directory, config, metrics, tables, result.overlays, files
        )


def search(
    recording: Recording | PathLike,
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    evaluation: EvaluationSettings = EvaluationSettings(),
    samples: int = 30,
    wandb: str | None = None,
    progress: Progress = ignore_progress,
) -> list[Candidate]:
    """Try random values of λ, μ, δ and τ on cached matches. Returns them best first."""
    from calibnet.evaluation.experiment import start_experiment
    from calibnet.evaluation.search import build_search_table, run_random_search

    if not 1 <= samples <= 10_000:
        raise InputError(f"samples must be from 1 to 10000, not {samples}")
    output_directory = prepare_output(out, wandb)
    opened = open_selected_sensors(recording, rig, settings)
    with start_experiment(opened, settings, evaluation, progress) as experiment:
        candidates = run_random_search(experiment, samples, progress)
    if output_directory:
        table, best = (
            build_search_table(candidates),
            {"adjustment": asdict(candidates[0].adjustment)},
        )
        files = write_outputs(
            {"search.md": table.to_markdown(), "best.yaml": yaml.safe_dump(best)}, output_directory
        )
        if wandb:
            metrics = {"score": candidates[0].score}
            log_run(
                wandb,
                "search",
                output_directory,
                settings.to_shareable_dict(),
                metrics,
                {"search": table},
                {},
                files,
            )
    return candidates


def finetune(
    recordings: Recordings,
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    steps: int | None = None,
    settings: Settings = Settings(),
    recipe: PathLike = "self-train",
    wandb: str | None = None,
    progress: Progress = ignore_progress,
) -> Finetuning:
    """Adapt the matcher to recordings that have only a first guess, and calibrate them with it.

    `recipe` is a training config, whose number of steps `steps` replaces.
    """
    from calibnet.training.finetuning.self_training import run_self_training

    opened = list(open_recordings(recordings, rig, settings).values())
    for item in opened:
        validate_intrinsics(item.rig, settings)
    input_weights = [
        Path(path) for path in settings.weights if Path(path).name == "weights.safetensors"
    ]
    output_directory = prepare_output(out, wandb, [*list_rig_files(opened, rig), *input_weights])
    log = (wandb, output_directory) if wandb and output_directory else None
    # Labels are poses, so the lens that goes with them must be settled before training.
    if any(camera.alternative for item in opened for camera in item.rig.cameras.values()):
        matchers = load_matchers(settings)
        opened = [resolve_lenses(item, matchers, settings, progress) for item in opened]
    result = run_self_training(opened, settings, recipe, steps, log, progress)
    if output_directory:
        files = write_outputs(result.render_files(), output_directory)
        if wandb:
            metrics = {"better": float(result.judgement.better), "scatter": result.judgement.ratio}
            log_run(
                wandb,
                "finetuning",
                output_directory,
                settings.to_shareable_dict(),
                metrics,
                {},
                {},
                files[:2],
            )
    return result


def pack(weights: Sequence[PathLike], out: PathLike) -> None:
    """Join weights files, coarse to fine, into one new `.safetensors` file."""
    if Path(out).suffix != ".safetensors" or Path(out).exists():
        raise InputError(f"give --out a new file that ends in .safetensors, not {out}")
    save_networks(load_networks(weights), Path(out))
