import numpy as np
import pytest
from scipy import stats
from tether.limits.verdict import judge

import tether
from benchmarks import verdicts
from tether.maths.confidence import upper_bound

# The last two kinds are those on which the manual says that the bound stops holding.
COSTS = dict(list(verdicts.COSTS.items())[:-2])


def verdict(costs, at_most, lengths=None, per="episode"):
    costs = np.asarray(costs, float)
    return judge(tether.Limit("cost", at_most, per=per), costs, np.ones(len(costs)) if lengths is None else lengths)


@pytest.mark.parametrize("episodes", [50, 200])
@pytest.mark.parametrize("kind", COSTS)
def test_a_mean_just_over_the_limit_is_called_met_at_most_one_time_in_twenty(kind, episodes):
    rng = np.random.default_rng(0)
    statuses = [verdict(COSTS[kind](rng, episodes), 0.999).status for _ in range(2000)]
    assert statuses.count("met") <= 100


@pytest.mark.parametrize("kind", COSTS)
def test_a_mean_far_from_the_limit_is_settled(kind):
    costs = COSTS[kind](np.random.default_rng(0), 1000)
    assert (verdict(costs, 2).status, verdict(costs, 0.5).status) == ("met", "violated")


@pytest.mark.parametrize(("hits", "episodes"), [(1, 20), (3, 100), (40, 100)])
def test_the_bound_on_zeros_and_ones_is_no_bolder_than_clopper_and_pearsons(hits, episodes):
    exact = stats.beta.ppf(0.95, hits + 1, episodes - hits)
    assert exact <= upper_bound(1.0 * (np.arange(episodes) < hits)) < 2.2 * exact


def test_no_cost_at_all_is_met_by_convention_and_says_so():
    found = verdict(np.zeros(60), 0)
    assert found.status == "met" and "convention: none in 60 episodes, so a rate below 3/60" in found.message


def test_a_verdict_shows_the_worst_episode_and_the_share_over():
    found = verdict([1] * 95 + [12] * 4 + [20], 10)
    assert (found.status, found.worst, found.share_over) == ("met", 20, 0.05)


def test_a_limit_per_step_is_on_total_cost_over_total_steps():
    assert verdict([1, 0] * 50, 0.5, np.array([1, 99] * 50), "step").mean == pytest.approx(0.01)


def test_the_further_episodes_asked_for_usually_settle_it():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 100:
        costs = rng.normal(1, 0.3, 20)
        if (found := verdict(costs, 1.08)).status == "undecided" and found.more_episodes:
            more = rng.normal(costs.mean(), costs.std(), min(found.more_episodes, 10**5))
            settled.append(verdict(np.append(costs, more), 1.08).status != "undecided")
    assert np.mean(settled) > 0.6


def test_one_episode_settles_nothing():
    assert verdict([1], 100).status == "undecided"
