"""A random search over Stage 2's settings, with the ranges of the W&B sweep file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import yaml

from calibnet import bundled
from calibnet.errors import InputError
from calibnet.evaluation.ablation import (
    ADJUSTED_METHOD,
    build_trials,
    list_starts,
    run_stage_1,
    run_stage_2,
)
from calibnet.evaluation.experiment import Experiment
from calibnet.evaluation.scores import compute_mean_error_ratio, score_trials
from calibnet.evaluation.trials import Trial, group_trials
from calibnet.output.tables import Table
from calibnet.progress import Progress, track_progress
from calibnet.settings import AdjustmentSettings


@dataclass(frozen=True)
class Candidate:
    adjustment: AdjustmentSettings
    score: float
    """As `Evaluation.score`."""
    is_given: bool
    """Whether these are the settings that the search started from."""


def run_random_search(
    experiment: Experiment, sample_count: int, progress: Progress
) -> list[Candidate]:
    """Return the given settings and `sample_count` random ones, best first."""
    settings = experiment.settings
    if not list_starts(experiment):
        raise InputError("a search needs matches; give evaluation.protocols")
    ranges = yaml.safe_load(bundled.SWEEP.read_text("utf-8"))["parameters"]
    rng = np.random.default_rng(settings.seed)
    options = [settings.adjustment]
    for _ in range(sample_count):
        sampled_values: dict[str, Any] = {
            key.removeprefix("adjustment."): math.exp(rng.uniform(*np.log([r["min"], r["max"]])))
            for key, r in ranges.items()
        }
        options.append(replace(settings.adjustment, **sampled_values))

    trials: list[list[Trial]] = [[] for _ in options]
    for protocol, index in track_progress(list_starts(experiment), "Searching", progress):
        _, fits = run_stage_1(experiment, protocol, index)
        for option, option_trials in zip(options, trials, strict=True):
            estimates = run_stage_2(fits, replace(settings, adjustment=option))
            case = "", protocol, ADJUSTED_METHOD, index
            option_trials += build_trials(case, estimates, experiment.truth)
    candidates = [
        Candidate(option, _score_candidate(option_trials), option is options[0])
        for option, option_trials in zip(options, trials, strict=True)
    ]
    return sorted(candidates, key=lambda candidate: candidate.score)


def build_search_table(candidates: Sequence[Candidate]) -> Table:
    rows = []
    for candidate in candidates:
        option = candidate.adjustment
        values = [candidate.score, option.pose_prior, option.relative_prior, option.cauchy_scale_px]
        cells = [f"{value:.3g}" for value in (*values, option.gate_px or math.inf)]
        rows.append([*cells, "given" if candidate.is_given else "sampled"])
    return Table(
        "Stage 2 settings, best first", ["score", "λ", "μ", "δ (px)", "τ (px)", "origin"], rows
    )


def _score_candidate(trials: Sequence[Trial]) -> float:
    groups = group_trials(trials, lambda trial: (trial.protocol, trial.camera))
    return compute_mean_error_ratio(map(score_trials, groups.values()))
