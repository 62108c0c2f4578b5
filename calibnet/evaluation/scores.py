"""Summaries of trials: the cells and rows of a table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from calibnet.evaluation.metrics import InterCameraError, PoseError
from calibnet.evaluation.statistics import Change, Interval, compare_errors, estimate_interval
from calibnet.evaluation.trials import Trial, group_trials, select_clusters, stack_errors
from calibnet.output.tables import format_error_cell
from calibnet.results import PROMISE_DEG, PROMISE_M


@dataclass(frozen=True)
class Score:
    """The values of `PoseError`. The medians are infinite if most estimates failed."""

    et_m: float
    er_deg: float
    success_rate: float
    failed: int
    count: int

    def format_text(self) -> str:
        return format_error_cell(self.et_m, self.er_deg) if math.isfinite(self.et_m) else "failed"


@dataclass(frozen=True)
class Row:
    cameras: Mapping[str, Score]
    """Cameras of the same name are pooled over the recordings."""
    between: Score | None
    """Over all pairs of cameras; None if there is no pair."""
    overall: Score
    """Over all cameras."""
    et_interval_m: Interval | None
    er_interval_deg: Interval | None
    """Of `overall`'s medians, at 95%. None with too few recordings and starts."""


@dataclass(frozen=True)
class Comparison:
    """A matcher against a baseline, over the same trials of all cameras."""

    et_m: Change
    er_deg: Change


def score_trials(trials: Sequence[Trial]) -> Score:
    metric = PoseError()
    _update_metric(metric, trials)
    return _read_score(metric)


def score_cameras(trials: Sequence[Trial]) -> dict[str, Score]:
    groups = group_trials(trials, lambda trial: trial.camera)
    return {name: score_trials(group) for name, group in groups.items()}


def build_row(trials: Sequence[Trial]) -> Row:
    """Summarize the trials of one protocol and method."""
    between = InterCameraError()
    for rig in group_trials(trials, lambda t: (t.recording, t.index, t.frame)).values():
        if len(rig) > 1:
            _update_metric(between, rig)
    _, clusters = select_clusters(trials)
    return Row(
        score_cameras(trials),
        _read_score(between) if between.update_called else None,
        score_trials(trials),
        *(estimate_interval(errors, clusters) for errors in stack_errors(trials).T),
    )


def compare_trials(baseline: Sequence[Trial], candidate: Sequence[Trial]) -> Comparison:
    """Both hold the same cases, in the same order."""
    _, clusters = select_clusters(candidate)
    return Comparison(*compare_errors(stack_errors(baseline), stack_errors(candidate), clusters))


def compute_mean_error_ratio(scores: Iterable[Score]) -> float:
    """Return the mean of the errors as fractions of 10 cm and 0.5°."""
    ratios = [(score.et_m / PROMISE_M + score.er_deg / PROMISE_DEG) / 2 for score in scores]
    return sum(ratios) / len(ratios)


def _update_metric(metric: PoseError, trials: Sequence[Trial]) -> None:
    estimates = torch.stack([trial.estimate for trial in trials])
    metric.update(estimates, torch.stack([trial.truth for trial in trials]))


def _read_score(metric: PoseError) -> Score:
    values = metric.compute()
    et_m, er_deg, rate = (float(values[key]) for key in ("et_m", "er_deg", "success_rate"))
    return Score(et_m, er_deg, rate, int(values["failed"]), int(values["count"]))
