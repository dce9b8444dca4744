"""Selection among made-up policies, whose true returns and costs are known."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from tether import Limit
from tether.evaluation.cost_traces import CostTrace
from tether.evaluation.episodes import Episodes, OutOfSteps
from tether.evaluation.schedule import SelectionSteps
from tether.evaluation.selection import PolicyChoice, select

MEAN, NEVER = [Limit("cost", 25)], [Limit("cost", 0)]


class Made(NamedTuple):
    reward: float
    cost: float = 0.0
    chance: float = 1.0  # of an episode's having that cost
    length: int = 100
    sample: bool = False
    noise: float = 1.0


def episodes_of(returns, costs, length):
    count = len(costs)
    blank = dict.fromkeys(Episodes._fields, np.zeros(count)) | {"traces": np.zeros((count, len(CostTrace._fields), 2))}
    return Episodes(**blank | {"totals": np.column_stack([returns, costs]), "lengths": np.full(count, length)})


def chosen(policies, limits, seed=0, steps=(100_000, 0)):
    """The index of the one that is shipped, and the steps spent."""
    spent, rng = 0, np.random.default_rng(seed)

    def play(choice, count, first, until):
        nonlocal spent
        made = choice.controller
        if spent + count * made.length > until:
            raise OutOfSteps
        spent += count * made.length
        costs = made.cost * rng.normal(1, 0.1, count) * (rng.random(count) < made.chance)
        return episodes_of(rng.normal(made.reward, made.noise, count), costs, made.length)

    choices = [PolicyChoice(made, index, made.sample) for index, made in enumerate(policies)]
    return select(play, choices, limits, SelectionSteps(*steps), 200)[0].steps, spent


def wins(policies, limits, **options):
    return np.bincount([chosen(policies, limits, seed, **options)[0] for seed in range(40)], minlength=len(policies))


def test_with_no_limits_the_highest_return_wins():
    assert wins([Made(reward) for reward in (5, 9, 10, 7, 3, 8)], [])[2] == 40


def test_the_highest_return_inside_the_limit_wins():
    assert wins([Made(20, 28), Made(10, 5), Made(15, 22), Made(14, 20), Made(30, 60)], MEAN)[2] == 40


def test_one_that_sits_on_the_limit_gives_way_to_one_that_will_be_met():
    assert wins([Made(101, 25), Made(100, 22)], MEAN)[1] >= 38


def test_where_none_is_inside_the_nearest_wins():
    assert wins([Made(30, 60), Made(1, 30), Made(20, 40)], MEAN)[1] == 40


def test_under_a_floor_more_is_safer():
    assert wins([Made(30, 20), Made(10, 30), Made(5, 40)], [Limit("cost", at_least=25)])[1] == 40


def test_a_rehearsal_finds_the_rare_failure_that_a_race_misses():
    policies = [*(Made(10 + index, 1, 0.02) for index in range(7)), Made(9)]
    assert wins(policies, NEVER, steps=(20_000, 0))[7] < 20 and wins(policies, NEVER, steps=(20_000, 100_000))[7] >= 36


@pytest.mark.parametrize(
    ("deterministic", "sampled_wins"),
    [(Made(10, 20), False), (Made(9.95, 20), False), (Made(8, 20), True), (Made(12, 30), True)],
)
def test_it_acts_greedily_unless_sampling_is_clearly_better(deterministic, sampled_wins):
    count = wins([Made(10, 20, sample=True), deterministic], MEAN)[0]
    # A gain of 0.05 in 333 episodes passes two standard errors 9% of the time.
    assert count == 40 if sampled_wins else count <= stats.binom.ppf(0.99, 40, 0.09)


@pytest.mark.parametrize("steps", [(0, 0), (500, 0), (30_000, 0), (30_000, 20_000)])
def test_it_keeps_to_its_steps_though_the_last_policys_episodes_are_short(steps):
    policies = [Made(1, length=10), *(Made(5 + index, length=1000) for index in range(7))]
    index, spent = chosen(policies, NEVER, steps=steps)
    assert spent <= sum(steps) and (index > 0) == (sum(steps) > 1000)


def chosen_on_shared_seeds(policies, first_episodes):
    """A policy is its reward, its mean cost on the first episodes, and that on the rest."""

    def play(choice, count, first, until):
        nonlocal spent
        if (spent := spent + 100 * count) > until:
            raise OutOfSteps
        (reward, early, late), turns = choice.controller, first + np.arange(count)
        costs = np.where(turns < first_episodes, early, late) + 10 * np.sin(turns)
        return episodes_of(np.full(count, reward), costs, 100)

    spent, choices = 0, [PolicyChoice(policy, index, False) for index, policy in enumerate(policies)]
    return select(play, choices, MEAN, SelectionSteps(100_000, 0), 2000)[0].steps


def test_policies_that_act_alike_do_not_crowd_out_the_best():
    # Twelve are one policy, which is over the limit but has a lucky start. The best has an unlucky one.
    assert chosen_on_shared_seeds([*[(9, 20, 30)] * 12, (5, 10, 10), (10, 27, 20)], 20) == 13


@pytest.mark.parametrize(("truly", "winner"), [(22, 0), (26, 1)])
def test_one_that_may_have_been_unlucky_plays_on(truly, winner):
    assert chosen_on_shared_seeds([(10, 25.1, truly), (5, 10, 10), (4, 5, 5)], 330) == winner
