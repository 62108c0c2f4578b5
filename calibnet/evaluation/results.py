"""What an evaluation returns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibnet.evaluation.ablation import ADJUSTED_METHOD
from calibnet.evaluation.identity import MatcherIdentity
from calibnet.evaluation.json_text import format_strict_json
from calibnet.evaluation.published import PUBLISHED
from calibnet.evaluation.scores import (
    Comparison,
    Row,
    build_row,
    compare_trials,
    compute_mean_error_ratio,
)
from calibnet.evaluation.tables import build_tables
from calibnet.evaluation.trials import Cell, Trial, group_trials, list_cells, select_clusters
from calibnet.geometry.rig import Rig
from calibnet.output.tables import Table
from calibnet.results import PROMISE_DEG, PROMISE_M
from calibnet.settings import EvaluationSettings, Settings


@dataclass(frozen=True)
class Evaluation:
    matcher: MatcherIdentity
    recordings: Sequence[str]
    frames: int
    """The most that any camera had."""
    settings: Settings
    protocol: EvaluationSettings
    trials: Sequence[Trial]
    overlays: Mapping[str, NDArray[np.uint8]]
    rig: Rig
    """Of the first recording and start, by the last method that ran."""
    baseline: Evaluation | None = None
    """Of another matcher, on the same frames and from the same starts."""

    @property
    def recording(self) -> str:
        """The recording's name, or the number of recordings."""
        count = len(self.recordings)
        return self.recordings[0] if count == 1 else f"{count} recordings"

    @cached_property
    def grouped_trials(self) -> dict[str, dict[str, list[Trial]]]:
        """By protocol, then by method."""
        return {
            protocol: group_trials(trials, lambda trial: trial.method)
            for protocol, trials in group_trials(self.trials, lambda t: t.protocol).items()
        }

    @cached_property
    def rows(self) -> dict[str, dict[str, Row]]:
        """By protocol, then by method."""
        return {
            protocol: {method: build_row(trials) for method, trials in groups.items()}
            for protocol, groups in self.grouped_trials.items()
        }

    @cached_property
    def comparisons(self) -> dict[str, dict[str, Comparison]]:
        """With `baseline`, by protocol and then by method; empty without one."""
        if self.baseline is None:
            return {}
        return {
            protocol: {
                method: compare_trials(self.baseline.grouped_trials[protocol][method], trials)
                for method, trials in groups.items()
                if method != "no matcher"
            }
            for protocol, groups in self.grouped_trials.items()
        }

    @property
    def bootstrap_unit(self) -> str:
        """What the intervals resample: `recordings` or `starts`."""
        return select_clusters(self.trials)[0]

    @property
    def verdicts(self) -> dict[str, int]:
        """How many of the default procedure's cameras got each verdict, and `good but wrong`."""
        first_protocol = self.trials[0].protocol
        trials = [t for t in self.trials if t.verdict and t.protocol == first_protocol]
        if not trials:
            return {}
        counts = Counter(trial.verdict for trial in trials)
        wrong = [t for t in trials if t.et_m >= PROMISE_M or t.er_deg >= PROMISE_DEG]
        good_but_wrong = {"good but wrong": sum(trial.verdict == "good" for trial in wrong)}
        return {name: counts[name] for name in ("good", "weak", "failed")} | good_but_wrong

    @property
    def score(self) -> float | None:
        """What a search minimises: the errors of `all terms`, as fractions of 10 cm and 0.5°."""
        rows = [rows[ADJUSTED_METHOD] for rows in self.rows.values() if ADJUSTED_METHOD in rows]
        scores = [score for row in rows for score in row.cameras.values()]
        return compute_mean_error_ratio(scores) if scores else None

    def tables(self) -> dict[str, Table]:
        """Return one for each protocol, and `recordings`, `verdicts` and `comparison` if any."""
        return build_tables(self)

    def list_trial_rows(self, with_frames: bool = True) -> Iterator[list[Cell]]:
        """Yield `trials.COLUMNS` for each trial, and then for those of the baseline."""
        for evaluation in filter(None, [self, self.baseline]):
            for trial in evaluation.trials:
                if with_frames or trial.frame is None:
                    yield list_cells(trial, evaluation.matcher)

    def list_metrics(self) -> dict[str, float]:
        """Return flat names, such as `per_camera/all terms/left/et_m`."""
        metrics = {} if self.score is None else {"score": self.score}
        for protocol, rows in self.rows.items():
            for method, row in rows.items():
                prefix = f"{protocol}/{method}"
                scores = {**row.cameras, "between": row.between, "overall": row.overall}
                for name, score in scores.items():
                    values = asdict(score) if score else {}
                    metrics |= {f"{prefix}/{name}/{key}": value for key, value in values.items()}
                if comparison := self.comparisons.get(protocol, {}).get(method):
                    metrics[f"{prefix}/et_change"] = comparison.et_m.relative_change
                    metrics[f"{prefix}/er_change"] = comparison.er_deg.relative_change
        return metrics

    def build_config(self) -> dict[str, Any]:
        protocol = {key: value for key, value in asdict(self.protocol).items() if key != "cache"}
        return {
            "recording": self.recording,
            "recordings": list(self.recordings),
            **self.settings.to_shareable_dict(),
            "evaluation": protocol,
            "measured_matcher": asdict(self.matcher),
            "baseline_matcher": asdict(self.baseline.matcher) if self.baseline else None,
        }

    def format_json(self) -> str:
        published = self.protocol.published
        return format_strict_json(
            {
                "version": 1,
                "config": self.build_config(),
                "frames": self.frames,
                "score": self.score,
                "measured": _convert_to_dicts(self.rows),
                "bootstrap_unit": self.bootstrap_unit,
                "comparison": _convert_to_dicts(self.comparisons),
                "verdicts": self.verdicts,
                "published": asdict(PUBLISHED[published]) if published else None,
            }
        )


def _convert_to_dicts(table: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {key: {name: asdict(item) for name, item in row.items()} for key, row in table.items()}
