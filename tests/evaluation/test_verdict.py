"""The statistics of a verdict, on episodes that are drawn and not played."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import verdicts
from tether import Limit
from tether.evaluation.schedule import risk_of
from tether.evaluation.verdict import Costs, verdict_for
from tether.evaluation.worst_case import WorstCase
from tether.maths.betting import BoundedSample


def verdict(costs, *bound, lengths=None, time_limit=None, risk=0.05, **keywords):
    limit = Limit("cost", *bound, **keywords)
    lengths = np.ones(len(costs)) if lengths is None else lengths
    worst_case = WorstCase.derived(limit, time_limit=time_limit)
    return verdict_for(Costs(limit, np.asarray(costs, float), lengths, worst_case=worst_case), risk)


def events(hits, count):
    """The costs of `count` episodes, of which `hits` cost 1 and the rest 0."""
    return 1.0 * (np.arange(count) < hits)


def within_one_in_twenty(mistakes, trials):
    """Whether so many mistakes are consistent with a true rate of 5%."""
    return mistakes <= stats.binom.ppf(0.99, trials, 0.05)


@pytest.mark.parametrize("kind", verdicts.COSTS)
def test_a_mean_just_over_the_limit_is_met_at_most_one_time_in_twenty_however_skewed_its_cost(kind):
    draw, worst_case = verdicts.COSTS[kind]
    assert within_one_in_twenty(verdicts.statuses(draw, worst_case, 400, 150)["met"], 150)
    assert verdicts.statuses(draw, None, 400, 50)["met"] == 0


@pytest.mark.parametrize("kind", verdicts.COSTS)
def test_a_mean_far_from_the_limit_is_settled(kind):
    draw, worst_case = verdicts.COSTS[kind]
    costs = draw(np.random.default_rng(0), 3000)
    assert verdict(costs, 1.9, worst_case=worst_case).status == "met"
    assert verdict(costs, 1.9).status == "likely"
    assert verdict(costs, 0.4).status == "violated"


@pytest.mark.parametrize(("chance", "episodes"), [(0.01, 1200), (0.05, 500), (0.3, 150)])
def test_a_chance_at_its_limit_is_met_at_most_one_time_in_twenty_with_a_look_after_every_episode(chance, episodes):
    """Sums exactly over all courses of play. `alive[k]` is the probability of k hits and no `met` so far."""
    alive = np.ones(1)
    most_hits_met = -1
    for count in range(1, episodes + 1):
        alive = np.convolve(alive, [1 - chance, chance])
        while BoundedSample.of_events(most_hits_met + 1, count).upper_bound(0.05) <= chance:
            most_hits_met += 1
        alive[: most_hits_met + 1] = 0
    assert 0.02 < 1 - alive.sum() <= 0.05


def test_a_runs_verdicts_share_five_percent():
    assert sum(map(risk_of, range(10**4))) <= 0.05


@pytest.mark.parametrize(("hits", "episodes"), [(0, 300), (1, 20), (3, 100), (40, 100), (29, 2000)])
def test_the_bound_on_a_chance_is_wider_than_the_one_for_a_single_look_but_not_by_much(hits, episodes):
    single_look = stats.beta.ppf(0.95, hits + 1, episodes - hits)
    assert single_look < verdict(events(hits, episodes), chance=0.5).upper < 1.6 * single_look


def test_a_constant_cost_is_proved_within_a_factor_of_two_of_the_best_bet():
    # Staking everything multiplies the wealth by (15 - 4.25) / (15 - 5) an episode. No bet does better.
    # The proof needs a wealth of 20.
    log_growth = np.log(10.75 / 10)
    fewest = int(np.ceil(np.log(20) / log_growth))
    most = int(np.ceil(np.log(40) / log_growth))
    short = verdict([4.25] * (fewest - 1), 5, worst_case=15)
    assert short.status == "likely"
    assert short.episodes + short.more_episodes <= most
    assert verdict([4.25] * (short.episodes + short.more_episodes), 5, worst_case=15).status == "met"
    assert verdict([4.25] * (short.episodes + short.more_episodes - 1), 5, worst_case=15).status == "likely"


def test_likely_is_students_bound_and_says_what_would_prove_it():
    costs = np.random.default_rng(0).normal(10, 2, 30)
    student = stats.ttest_1samp(costs, 0, alternative="less").confidence_interval(0.95).high
    inside = verdict(costs, student + 1e-5)
    outside = verdict(costs, student - 1e-5)
    assert (inside.status, outside.status) == ("likely", "undecided")
    assert inside.upper == pytest.approx(student)
    assert "--worst-case cost=" in inside.message


@pytest.mark.parametrize("size", [1, 100, 1e-3])
@pytest.mark.parametrize("hits", range(5))
def test_fifty_episodes_never_show_that_an_event_is_rarer_than_one_in_a_hundred(hits, size):
    assert verdict(size * events(hits, 50), 0.01 * size, worst_case=size).status != "met"
    assert verdict(size * events(hits, 50), chance=0.01).status != "met"


def test_an_undecided_event_says_how_many_episodes_it_needs():
    total = 50 + verdict(np.zeros(50), chance=0.01).more_episodes
    assert [verdict(np.zeros(n), chance=0.01).status for n in (total - 1, total)] == ["undecided", "met"]
    found = verdict(events(1, 200), chance=0.02)
    total = 200 + found.more_episodes
    assert found.status == "undecided"
    assert verdict(events(total // 200, total), chance=0.02).status == "met"


@pytest.mark.parametrize("limit", [{"at_most": 0}, {"chance": 0}, {"at_most": 0, "per": "step"}])
def test_never_is_met_from_299_clean_episodes_and_any_cost_violates_it(limit):
    # 299 is the first power of 0.99 that is under 0.05.
    short = verdict(np.zeros(298), **limit)
    enough = verdict(np.zeros(299), **limit)
    assert (short.status, short.more_episodes) == ("undecided", 1)
    assert enough.status == "met"
    assert "a chance under 1%" in enough.message
    assert verdict(1e-9 * events(1, 10**4), **limit).status == "violated"
    assert verdict(np.zeros(299), risk=risk_of(0), **limit).status == "met"


def test_a_cost_that_goes_negative_is_held_to_zero_on_the_mean():
    found = verdict(np.random.default_rng(0).normal(-1, 1, 100), 0, worst_case=4)
    assert found.status == "met"
    assert found.share_over > 0
    assert "bounds its mean" in found.message


@pytest.mark.parametrize(("costs", "limit"), [([0], 25), ([1], 100), ([24, 24], 25), ([1, 2, 3, 4], 100)])
def test_a_few_episodes_prove_nothing(costs, limit):
    found = verdict(costs, limit, worst_case=200)
    assert found.status != "met"
    assert verdict(np.resize(costs, len(costs) + found.more_episodes), limit, worst_case=200).status == "met"


def test_a_cost_that_sits_on_its_limit_is_likely_for_ever():
    found = verdict([25] * 1000, 25, worst_case=30)
    assert (found.status, found.more_episodes) == ("likely", None)
    assert verdict([25.1] * 5, 25).status == "violated"


@pytest.mark.parametrize("episodes", [50, 300])
def test_episodes_that_get_stuck_and_carry_the_cost_rarely_pass_a_limit_per_step(episodes):
    rng = np.random.default_rng(0)
    limit = {"at_most": 0.5, "per": "step", "worst_case": 1}
    met = 0
    for _ in range(200):
        stuck = rng.random(episodes) < 0.021
        costs = np.where(stuck, 500, 0)
        lengths = np.where(stuck, 500, 10)
        met += verdict(costs, lengths=lengths, time_limit=500, **limit).status == "met"
    # The true cost of a step is 10.5 / 20.29, so each of these is a mistake.
    assert within_one_in_twenty(met, 200)
    clean = {"costs": np.zeros(300), "lengths": np.full(300, 10), **limit}
    assert verdict(**clean, time_limit=500).status == "met"
    assert verdict(**clean).status == "likely"
    assert "max_episode_steps" in verdict(**clean).message


@pytest.mark.parametrize("bound", [8, 9.9, 10.2, 12])
def test_a_floor_mirrors_a_ceiling_and_its_message_has_the_floors_direction(bound):
    costs = np.random.default_rng(0).normal(10, 2, 100)
    floor = verdict(costs, at_least=bound, worst_case=1)
    ceiling = verdict(-costs, -bound, worst_case=-1)
    assert (floor.status, floor.mean, floor.lower) == (ceiling.status, -ceiling.mean, -ceiling.upper)
    assert floor.worst == costs.min()
    assert f"floor of {bound}" in floor.message
    assert "-" not in floor.message


def test_a_chance_on_a_sum_counts_the_episodes_that_pass_the_bound():
    costs = [20] * 380 + [25] * 16 + [400] * 4
    ceiling = verdict(costs, 25, chance=0.05)
    floor = verdict(costs, at_least=25, chance=0.05)
    assert (ceiling.status, ceiling.mean) == ("met", 0.01)
    assert (floor.status, floor.mean) == ("violated", 0.95)


def test_units_and_offset_move_the_bounds_and_nothing_else():
    costs = np.random.default_rng(0).uniform(0, 2, 60)
    plain = verdict(costs, 1.6, worst_case=3)
    moved = verdict(50 * costs + 1000, 1080, worst_case=1150)
    assert plain.status == moved.status == "met"
    assert moved.upper == pytest.approx(50 * plain.upper + 1000)


def test_a_met_mean_shows_the_worst_episode_the_share_over_and_its_worst_case():
    found = verdict([1] * 95 + [12] * 4 + [20], 10, worst_case=40)
    assert (found.status, found.worst, found.share_over, found.worst_case) == ("met", 20, 0.05, 40)
    assert "given a worst case of 40" in found.message


def test_a_limit_per_step_is_on_total_cost_over_total_steps():
    assert verdict([1, 0] * 50, 0.5, per="step", lengths=np.array([1, 99] * 50)).mean == pytest.approx(0.01)


def test_the_further_episodes_asked_for_usually_settle_it():
    rng = np.random.default_rng(0)
    settled = []
    while len(settled) < 100:
        costs = rng.normal(1, 0.3, 20)
        found = verdict(costs, 1.08)
        if found.status == "undecided" and found.more_episodes:
            more = rng.normal(costs.mean(), costs.std(), min(found.more_episodes, 10**5))
            settled.append(verdict(np.append(costs, more), 1.08).status != "undecided")
    assert np.mean(settled) > 0.6


def test_figures_can_be_told_from_their_limit_however_large_the_offset():
    message = verdict(101_325 + np.linspace(0, 0.75, 200), 101_325.5).message
    assert "a limit of 101325.5;" in message
    assert "Worst episode 101325.75;" in message
