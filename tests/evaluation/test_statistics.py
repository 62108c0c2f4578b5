import numpy as np
import pytest
from scipy import stats

from calibnet.evaluation.statistics import compare_medians, compute_median, estimate_interval


def test_independent_errors_give_scipys_interval():
    errors = np.random.default_rng(0).lognormal(size=201)
    expected = stats.bootstrap([errors], np.median, method="percentile", rng=1).confidence_interval
    assert estimate_interval(errors, range(201)) == pytest.approx(tuple(expected), rel=0.03)


def test_the_interval_covers_the_true_median_when_errors_share_a_cluster():
    rng, clusters = np.random.default_rng(1), np.repeat(np.arange(20), 3).tolist()
    samples = np.exp(rng.normal(size=(100, 20))[:, clusters] + 0.1 * rng.normal(size=(100, 60)))

    def measure_coverage(labels):
        intervals = [estimate_interval(errors, labels) for errors in samples]
        return np.mean([low <= 1 <= high for low, high in intervals])

    assert measure_coverage(range(60)) < 0.85 < measure_coverage(clusters)


def test_pairing_detects_a_change_far_smaller_than_the_spread():
    baseline = np.random.default_rng(2).lognormal(size=15)
    change = compare_medians(baseline, 0.9 * baseline, 0.005, range(15))
    assert (change.outcome, change.format_text()) == ("better", "-10% (-10% to -10%), better")
    assert compare_medians(0.9 * baseline, baseline, 0.005, range(15)).outcome == "worse"
    assert compare_medians(baseline, baseline[::-1] * 0.9, 0.005, range(15)).outcome == "undecided"
    assert compare_medians(baseline / 100, 0.009 * baseline, 0.005, range(15)).outcome == "tie"


def test_one_lucky_seed_is_no_evidence():
    scenes, seeds = np.tile(np.arange(10), 3).tolist(), np.repeat(np.arange(3), 10)
    baseline, candidate = np.ones(30), np.array([0.5, 0.9, 1.2])[seeds]
    assert compare_medians(baseline, candidate, 0.005, scenes).outcome == "better"
    assert compare_medians(baseline, candidate, 0.005, scenes, list(seeds)).outcome == "undecided"


def test_failures_and_too_few_clusters():
    failed, finite = np.full(8, np.inf), np.arange(1.0, 9)
    assert (compute_median(finite), compute_median(np.append(failed, 1))) == (4, np.inf)
    assert compare_medians(failed, finite, 0.005, range(8)).outcome == "better"
    assert compare_medians(finite, failed, 0.005, range(8)).outcome == "worse"
    assert compare_medians(failed, failed, 0.005, range(8)).outcome == "tie"
    few = compare_medians(finite, finite / 2, 0.005, [0, 1, 2, 3, 4, 4, 4, 4])
    assert (few.interval, few.outcome) == (None, "undecided")
