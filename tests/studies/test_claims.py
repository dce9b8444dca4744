"""A study's claims about its seeds are true as often as it says, even when some seeds collapse."""

import types

import numpy as np
import pytest
from scipy import stats

from tether.report.scores import max_share_below_worst, median_interval
from tether.studies import confirmation, risk

SEEDS = confirmation.DEFAULT_SEEDS


def collapsing(rng, count, mean=100.0, std=1.0):
    """Normally distributed returns, except that one seed in ten has a return of 0."""
    return np.where(rng.random(count) < 0.1, 0.0, rng.normal(mean, std, count))


@pytest.mark.parametrize("seeds", [6, 10, 30])
def test_the_interval_holds_the_median_as_often_as_it_says(seeds):
    rng = np.random.default_rng(seeds)
    median = stats.norm.ppf(0.4 / 0.9, loc=100)
    intervals = [median_interval(collapsing(rng, seeds).tolist()) for _ in range(2000)]
    covered = np.mean([interval.low <= median <= interval.high for interval in intervals])
    assert intervals[0].confidence >= 0.95
    assert covered == pytest.approx(intervals[0].confidence, abs=0.012)


def test_the_interval_is_scipys_and_too_few_seeds_have_none():
    scores = np.random.default_rng(0).normal(size=25)
    assert median_interval(scores.tolist())[:2] == tuple(stats.quantile_test(scores).confidence_interval(0.95))
    assert median_interval([1, 2, 3, 4, 5]) is None


def test_the_share_of_runs_below_the_worst_seed_is_bounded_19_times_in_20():
    shares_below_the_worst = np.random.default_rng(0).random((10_000, 5)).min(axis=1)
    assert np.mean(shares_below_the_worst <= max_share_below_worst(5)) == pytest.approx(0.95, abs=0.01)


def runs(returns, statuses=()):
    """Stand-ins for the evaluations of several seeds. With `statuses`, each has a verdict on one limit."""
    evaluations = {}
    for seed, mean_return in enumerate(returns):
        verdicts = {"fuel": types.SimpleNamespace(status=statuses[seed])} if statuses else {}
        evaluations[seed] = types.SimpleNamespace(mean_return=float(mean_return), verdicts=verdicts)
    return evaluations


def wins(tuned, defaults):
    return confirmation.compare(tuned, defaults, risk=0.05 * risk.share(0)).better


@pytest.mark.parametrize("std", [0.5, 3, 10])
def test_a_winner_that_is_usually_ahead_but_no_better_on_average_seldom_wins(std):
    rng = np.random.default_rng(0)
    won = [wins(runs(collapsing(rng, SEEDS, 100 / 0.9, std)), runs(rng.normal(100, std, SEEDS))) for _ in range(1000)]
    # The true rate is about 4.3%, and this allows for two standard errors.
    assert np.mean(won) <= 0.056


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_with_few_seeds_a_winner_that_is_ahead_on_only_half_of_all_seeds_seldom_wins(seeds):
    rng = np.random.default_rng(0)
    won = [wins(runs(rng.choice([99, 150], seeds)), runs(np.full(seeds, 100))) for _ in range(1000)]
    assert np.mean(won) <= 0.05


def test_a_large_gain_is_found_though_both_sides_collapse():
    rng = np.random.default_rng(0)
    won = [wins(runs(collapsing(rng, SEEDS, 200)), runs(collapsing(rng, SEEDS))) for _ in range(200)]
    assert np.mean(won) > 0.95
    assert wins(runs([20, 21, 19, 22, 20]), runs([10, 11, 9, 10, 12]))


def test_the_limits_come_before_the_return_and_likely_counts_as_within_them():
    high = [20, 21, 19, 22, 20]
    low = [10, 11, 9, 10, 12]
    assert wins(runs(low, ["likely"] * 5), runs(high, ["violated"] * 5))
    assert wins(runs(high, ["likely"] * 5), runs(low, ["met"] * 5))
    assert not wins(runs(high, ["met"] * 4 + ["undecided"]), runs(low, ["met"] * 5))
    assert not wins(runs(high, ["violated"] * 5), runs(low, ["violated"] * 5))


def test_a_winner_whose_run_failed_does_not_win():
    assert not wins(runs(np.arange(9) + 100), runs(np.arange(10)))


@pytest.mark.parametrize("planned", [1, 7, 90])
def test_the_shares_of_any_number_of_claims_sum_to_one(planned):
    total = sum(risk.share(index, planned) for index in range(100_000))
    assert 0.999 < total <= 1
