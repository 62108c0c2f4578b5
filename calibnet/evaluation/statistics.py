"""Bootstrap intervals of median errors, and paired comparisons.

Errors that share a recording, or a training seed, are not independent. So whole clusters are
resampled, and crossed factors each on their own (Owen's pigeonhole bootstrap).
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
MIN_CLUSTER_COUNT = 6
"""With fewer clusters, all of them have the same sign by chance more often than 5% of the time."""
TIE_M, TIE_DEG = 0.005, 0.02
"""Smaller differences are ties, whatever their interval."""
_RESAMPLE_COUNT, _BATCH_ENTRY_COUNT = 2000, 4_000_000

Errors = NDArray[np.floating]
"""Infinite for a failure."""
Labels = Sequence[Hashable]
"""The cluster of each error."""
Interval = tuple[float, float]


@dataclass(frozen=True)
class Change:
    """Two medians over the same cases."""

    baseline: float
    candidate: float
    interval: Interval | None
    """Of `relative_change`. None with too few clusters."""
    outcome: Literal["better", "worse", "tie", "undecided"]

    @property
    def relative_change(self) -> float:
        """-0.3 if the candidate's median is 30% lower."""
        return float(_compute_relative_change(np.array(self.baseline), np.array(self.candidate)))

    def format_text(self) -> str:
        bounds = " ({:+.0%} to {:+.0%})".format(*self.interval) if self.interval else ""
        return f"{self.relative_change:+.0%}{bounds}, {self.outcome}"


def compute_median(errors: Errors) -> float:
    """Take the lower middle value, as `PoseError` does."""
    return float(np.quantile(errors, 0.5, method="inverted_cdf"))


def estimate_interval(errors: Errors, *factors: Labels) -> Interval | None:
    """Return the interval of the median, or None if the first factor has too few clusters."""
    medians = _resample_medians(errors[None], factors)
    return None if medians is None else _select_bounds(medians[0])


def compare_medians(baseline: Errors, candidate: Errors, tie: float, *factors: Labels) -> Change:
    """Compare paired errors. Each resample takes the same clusters from both."""
    medians = _resample_medians(np.stack([baseline, candidate]), factors)
    interval = None if medians is None else _select_bounds(_compute_relative_change(*medians))
    old, new = compute_median(baseline), compute_median(candidate)
    if old == new or abs(new - old) < tie:
        return Change(old, new, interval, "tie")
    if interval is None or interval[0] <= 0 <= interval[1]:
        return Change(old, new, interval, "undecided")
    return Change(old, new, interval, "better" if interval[1] < 0 else "worse")


def compare_errors(baseline: Errors, candidate: Errors, *factors: Labels) -> tuple[Change, Change]:
    """Compare (N, 2) errors in metres and degrees."""
    return (
        compare_medians(baseline[:, 0], candidate[:, 0], TIE_M, *factors),
        compare_medians(baseline[:, 1], candidate[:, 1], TIE_DEG, *factors),
    )


def _resample_medians(errors: Errors, factors: Sequence[Labels]) -> Errors | None:
    """Return (S, R) medians of (S, N) errors, for R seeded resamples."""
    if len(set(factors[0])) < MIN_CLUSTER_COUNT:
        return None
    rng, draws = np.random.default_rng(0), []
    for labels in factors:
        index_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
        count = len(index_by_label)
        multiplicities = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLE_COUNT)
        draws.append((multiplicities, np.array([index_by_label[label] for label in labels])))
    batch_count = math.ceil(_RESAMPLE_COUNT * errors.shape[1] / _BATCH_ENTRY_COUNT)
    medians = np.empty((len(errors), _RESAMPLE_COUNT))
    for series, order in enumerate(errors.argsort(1)):
        for rows in np.array_split(np.arange(_RESAMPLE_COUNT), batch_count):
            weights = np.prod([table[rows][:, indices[order]] for table, indices in draws], 0)
            totals = weights.cumsum(1)
            medians[series, rows] = errors[series, order[(2 * totals >= totals[:, -1:]).argmax(1)]]
    return medians


def _compute_relative_change(baseline: Errors, candidate: Errors) -> Errors:
    """Two failures, like two zeros, are no change."""
    with np.errstate(all="ignore"):
        return np.where(baseline == candidate, 0, candidate / baseline - 1)


def _select_bounds(values: Errors) -> Interval:
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(values, [tail, 1 - tail], method="inverted_cdf").tolist()
    return low, high
