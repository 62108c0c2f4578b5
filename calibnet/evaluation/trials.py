"""One estimate of one camera's pose: the rows that every table is computed from."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from calibnet.evaluation.identity import MatcherIdentity
from calibnet.evaluation.statistics import MIN_CLUSTER_COUNT, Errors, Labels

COLUMNS = (
    "matcher", "sha256", "recording", "protocol", "method", "trial", "camera", "frame", "et_m",
    "er_deg", "failed", "verdict",
)  # fmt: skip
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

Cell = str | float | None


@dataclass(frozen=True, slots=True)
class Trial:
    recording: str
    protocol: str
    method: str
    index: int
    """Of the start."""
    camera: str
    frame: int | None
    """None for an estimate from all frames."""
    et_m: float
    er_deg: float
    """Both are infinite for a failure."""
    verdict: str | None
    """Of the default procedure."""
    estimate: Tensor = field(compare=False, repr=False)
    truth: Tensor = field(compare=False, repr=False)


def group_trials[Key](
    trials: Iterable[Trial], get_key: Callable[[Trial], Key]
) -> dict[Key, list[Trial]]:
    groups: dict[Key, list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[get_key(trial)].append(trial)
    return dict(groups)


def stack_errors(trials: Sequence[Trial]) -> Errors:
    """Return (N, 2) metres and degrees."""
    return np.array([(trial.et_m, trial.er_deg) for trial in trials])


def select_clusters(trials: Sequence[Trial]) -> tuple[str, Labels]:
    """Return what a bootstrap resamples: the recordings if there are enough, or else the starts."""
    recordings = [trial.recording for trial in trials]
    if len(set(recordings)) >= MIN_CLUSTER_COUNT:
        return "recordings", recordings
    return "starts", [(trial.recording, trial.index) for trial in trials]


def list_cells(trial: Trial, matcher: MatcherIdentity) -> list[Cell]:
    """Return a value for each of `COLUMNS`. A failure has no errors."""
    has_failed = not math.isfinite(trial.et_m)
    errors = (None, None) if has_failed else (trial.et_m, trial.er_deg)
    case = trial.recording, trial.protocol, trial.method, trial.index, trial.camera, trial.frame
    return [matcher.name, matcher.sha256, *case, *errors, int(has_failed), trial.verdict]


def format_csv(rows: Iterable[Sequence[Cell]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: Cell) -> Cell:
    """A spreadsheet would run a camera's or a recording's name that starts like a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
