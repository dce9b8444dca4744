"""The statistics of a verdict, on episodes that are drawn and not played."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import verdicts
from tether import Limit
from tether.judging.schedule import Schedule, risk_of
from tether.judging.verdict import Costs, Risk, judge
from tether.maths.confidence import upper_bound

# The last two kinds are those on which the manual says that the bound stops holding.
COSTS = dict(list(verdicts.COSTS.items())[:-2])


def verdict(costs, *bound, lengths=None, **limit):
    costs = np.asarray(costs, float)
    return judge(Costs(Limit("cost", *bound, **limit), costs, np.ones(len(costs)) if lengths is None else lengths))


def events(hits, count):
    return 1.0 * (np.arange(count) < hits)


@pytest.mark.parametrize("episodes", [20, 50, 200, None])
@pytest.mark.parametrize("kind", COSTS)
def test_a_mean_just_over_the_limit_is_called_met_at_most_one_time_in_twenty(kind, episodes):
    assert verdicts.share_met(COSTS[kind], episodes, 600) <= 0.05


@pytest.mark.parametrize("kind", list(COSTS)[:-1])
def test_a_mean_far_from_the_limit_is_settled(kind):
    costs = COSTS[kind](np.random.default_rng(0), 1000)
    assert (verdict(costs, 2).status, verdict(costs, 0.5).status) == ("met", "violated")


@pytest.mark.parametrize(("hits", "episodes"), [(1, 20), (3, 100), (40, 100)])
def test_the_general_bound_on_zeros_and_ones_is_no_bolder_than_clopper_and_pearsons(hits, episodes):
    exact = stats.beta.ppf(0.95, hits + 1, episodes - hits)
    assert exact <= upper_bound(events(hits, episodes)) < 2.2 * exact


@pytest.mark.parametrize("limit", [{"at_most": 0.02}, {"chance": 0.02}])
def test_an_event_gets_the_exact_binomial_bound(limit):
    found = verdict(events(29, 2000), **limit)
    assert found.status == "met" and stats.binom.cdf(29, 2000, found.upper) == pytest.approx(0.05)
    assert verdict(events(30, 2000), **limit).status == "undecided"


@pytest.mark.parametrize("size", [1, 100, 1e-3])
@pytest.mark.parametrize("hits", range(5))
def test_fifty_episodes_never_show_that_an_event_is_rarer_than_one_in_a_hundred(hits, size):
    assert verdict(size * events(hits, 50), 0.01 * size).status != "met"
    assert verdict(size * events(hits, 50), chance=0.01).status != "met"


def test_an_undecided_event_says_how_many_episodes_it_needs():
    assert verdict(np.zeros(50), 0.01).more_episodes == verdict(np.zeros(50), chance=0.01).more_episodes == 249
    found = verdict(events(1, 200), chance=0.02)
    total = 200 + found.more_episodes
    assert found.status == "undecided" and verdict(events(total // 200, total), chance=0.02).status == "met"


@pytest.mark.parametrize("chance", [0.01, 0.05, 0.3])
def test_over_all_stages_and_all_of_a_runs_verdicts_a_chance_at_its_limit_is_met_at_most_one_time_in_twenty(chance):
    limit, total = Limit("cost", chance=chance), 0.0
    for look in range(4):
        stages, _, risk = Schedule.of([limit], None, 100_000, 100, risk_of(look))
        for count in stages:
            hits = 0
            while judge(Costs(limit, events(hits, count), np.ones(count)), risk).status == "met":
                hits += 1
            total += stats.binom.cdf(hits - 1, count, chance)
    assert 0.01 < total <= 0.05 and sum(map(risk_of, range(10**4))) <= 0.05


@pytest.mark.parametrize("limit", [{"at_most": 0}, {"chance": 0}, {"at_most": 0, "per": "step"}])
def test_never_is_met_from_299_clean_episodes_and_any_cost_violates_it(limit):
    # 299 is the first power of 0.99 that is under 0.05.
    short, enough = verdict(np.zeros(298), **limit), verdict(np.zeros(299), **limit)
    assert (short.status, short.more_episodes) == ("undecided", 1)
    assert enough.status == "met" and "a chance under 1%" in enough.message
    assert verdict(1e-9 * events(1, 10**4), **limit).status == "violated"
    assert judge(Costs(Limit("cost", **limit), np.zeros(299), np.ones(299)), Risk(risk_of(0), 3)).status == "met"


def test_a_cost_that_goes_negative_is_held_to_zero_on_the_mean():
    found = verdict(np.random.default_rng(0).normal(-1, 1, 100), 0)
    assert found.status == "met" and found.share_over > 0 and "bounds its mean" in found.message


@pytest.mark.parametrize(("costs", "limit"), [([0], 25), ([1], 100), ([24.9, 24.9], 25), ([1, 2, 3, 4], 1000)])
def test_a_few_episodes_settle_nothing(costs, limit):
    found = verdict(costs, limit)
    assert (
        found.status == "undecided"
        and verdict(np.resize(costs, len(costs) + found.more_episodes), limit).status == "met"
    )


def test_a_cost_that_never_varies_is_met_soon_when_far_from_the_limit_and_late_when_at_it():
    assert verdict([20] * 20, 25).status == verdict([25] * 299, 25).status == "met"
    assert verdict([25] * 298, 25).status == "undecided" and verdict([25.1] * 5, 25).status == "violated"


@pytest.mark.parametrize("usual", [0, 0.1])
@pytest.mark.parametrize("episodes", [50, 100, 300])
def test_episodes_that_get_stuck_and_carry_the_cost_rarely_pass_a_limit_per_step(usual, episodes):
    rng, met = np.random.default_rng(0), 0
    for _ in range(1000):
        stuck = rng.random(episodes) < 0.03
        costs = np.where(stuck, 500, rng.binomial(10, usual, episodes))
        met += verdict(costs, 0.5, per="step", lengths=np.where(stuck, 500, 10)).status == "met"
    # The true cost of a step is at least 15 / 24.7, so each of these is a mistake.
    assert met <= stats.binom.ppf(0.99, 1000, 0.05)


@pytest.mark.parametrize("bound", [8, 10, 12])
def test_a_floor_mirrors_a_ceiling_and_speaks_in_its_own_direction(bound):
    costs = np.random.default_rng(0).normal(10, 2, 100)
    floor, ceiling = verdict(costs, at_least=bound), verdict(-costs, -bound)
    assert (floor.status, floor.mean, floor.lower, floor.worst) == (
        ceiling.status,
        -ceiling.mean,
        -ceiling.upper,
        costs.min(),
    )
    assert f"floor of {bound}" in floor.message and "-" not in floor.message


def test_a_chance_on_a_sum_counts_the_episodes_that_pass_the_bound():
    costs = [20] * 190 + [25] * 8 + [400] * 2
    assert (verdict(costs, 25, chance=0.05).status, verdict(costs, 25, chance=0.05).mean) == ("met", 0.01)
    assert (verdict(costs, at_least=25, chance=0.05).status, verdict(costs, at_least=25, chance=0.05).mean) == (
        "violated",
        0.95,
    )


def test_a_constant_on_the_cost_and_the_limit_moves_the_bounds_and_nothing_else():
    costs = np.random.default_rng(0).exponential(1, 60)
    plain, moved = verdict(costs, 1.6), verdict(50 * costs + 1000, 1080)
    assert plain.status == moved.status and moved.upper == pytest.approx(50 * plain.upper + 1000)


def test_a_met_mean_shows_the_worst_episode_the_share_over_and_what_it_assumes():
    found = verdict([1] * 95 + [12] * 4 + [20], 10)
    assert (found.status, found.worst, found.share_over) == ("met", 20, 0.05)
    assert "assuming that episodes rarer than 1 in 34 are not far worse" in found.message


def test_a_limit_per_step_is_on_total_cost_over_total_steps():
    assert verdict([1, 0] * 50, 0.5, per="step", lengths=np.array([1, 99] * 50)).mean == pytest.approx(0.01)


def test_the_further_episodes_asked_for_usually_settle_it():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 100:
        costs = rng.normal(1, 0.3, 20)
        if (found := verdict(costs, 1.08)).status == "undecided" and found.more_episodes:
            more = rng.normal(costs.mean(), costs.std(), min(found.more_episodes, 10**5))
            settled.append(verdict(np.append(costs, more), 1.08).status != "undecided")
    assert np.mean(settled) > 0.6


def test_figures_can_be_told_from_their_limit_however_large_the_offset():
    message = verdict(101_325 + np.linspace(0, 0.75, 200), 101_325.5).message
    assert "a limit of 101325.5;" in message and "Worst episode 101325.75;" in message
