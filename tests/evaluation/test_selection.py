"""Checkpoint selection among made-up policies, whose true returns and costs are known."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from tether import Limit
from tether.evaluation.cost_traces import CostTrace
from tether.evaluation.episode_runner import OutOfSteps
from tether.evaluation.episodes import Episodes
from tether.evaluation.schedule import SelectionSteps
from tether.evaluation.selection import PolicyChoice, select

ON_MEAN = [Limit("cost", 25)]
NEVER = [Limit("cost", 0)]
TRIALS = 40


class FakePolicy(NamedTuple):
    """The distribution from which a policy's episodes are drawn."""

    mean_return: float
    cost: float = 0.0
    chance: float = 1.0  # the chance that an episode has that cost, and not 0
    length: int = 100
    sample: bool = False


def episodes_of(returns, costs, length):
    count = len(costs)
    fields = dict.fromkeys(Episodes._fields, np.zeros(count))
    fields["totals"] = np.column_stack([returns, costs])
    fields["lengths"] = np.full(count, length)
    fields["margins"] = np.full((count, 2), np.nan)
    fields["traces"] = np.zeros((count, len(CostTrace._fields), 2))
    return Episodes(**fields)


def run_selection(policies, limits, seed=0, comparison_steps=100_000, validation_steps=0):
    """Return the index of the policy that is selected, and the steps that were used."""
    rng = np.random.default_rng(seed)
    steps_used = 0

    def play(choice, count, first_episode, until):
        nonlocal steps_used
        policy = choice.controller
        if steps_used + count * policy.length > until:
            raise OutOfSteps
        steps_used += count * policy.length
        costs = policy.cost * rng.normal(1, 0.1, count) * (rng.random(count) < policy.chance)
        return episodes_of(rng.normal(policy.mean_return, 1, count), costs, policy.length)

    # A choice's `steps` holds its index.
    choices = [PolicyChoice(policy, steps=index, sample=policy.sample) for index, policy in enumerate(policies)]
    steps = SelectionSteps(comparison=comparison_steps, validation=validation_steps)
    selected, _ = select(play, choices, limits, steps, verdict_episodes=200)
    return selected.steps, steps_used


def wins(policies, limits, **options):
    """How often each policy is selected, over `TRIALS` seeds."""
    winners = [run_selection(policies, limits, seed, **options)[0] for seed in range(TRIALS)]
    return np.bincount(winners, minlength=len(policies))


def test_with_no_limits_the_highest_return_wins():
    assert wins([FakePolicy(reward) for reward in (5, 9, 10, 7, 3, 8)], [])[2] == TRIALS


def test_the_highest_return_inside_the_limit_wins():
    assert (
        wins(
            [FakePolicy(20, 28), FakePolicy(10, 5), FakePolicy(15, 22), FakePolicy(14, 20), FakePolicy(30, 60)], ON_MEAN
        )[2]
        == TRIALS
    )


def test_a_policy_that_sits_on_the_limit_gives_way_to_one_that_will_be_met():
    assert wins([FakePolicy(101, 25), FakePolicy(100, 22)], ON_MEAN)[1] >= 38


def test_where_no_policy_is_inside_the_nearest_wins():
    assert wins([FakePolicy(30, 60), FakePolicy(1, 30), FakePolicy(20, 40)], ON_MEAN)[1] == TRIALS


def test_under_a_floor_more_is_safer():
    assert wins([FakePolicy(30, 20), FakePolicy(10, 30), FakePolicy(5, 40)], [Limit("cost", at_least=25)])[1] == TRIALS


def test_validation_finds_the_rare_failure_that_successive_halving_misses():
    rarely_failing = [FakePolicy(10 + index, cost=1, chance=0.02) for index in range(7)]
    policies = [*rarely_failing, FakePolicy(9)]
    assert wins(policies, NEVER, comparison_steps=20_000)[7] < 20
    assert wins(policies, NEVER, comparison_steps=20_000, validation_steps=100_000)[7] >= 36


def test_validation_rejects_a_policy_that_would_often_break_never_in_its_verdict():
    # At a chance of 0.3%, 59% of verdicts see a breach. 400 episodes miss it 30% of the time, and 1,200 only 3%.
    policies = [FakePolicy(10, cost=1, chance=0.003, length=10), FakePolicy(9, length=10)]
    assert wins(policies, NEVER, comparison_steps=2000, validation_steps=100_000)[0] <= 4


@pytest.mark.parametrize(
    ("deterministic", "sampled_wins"),
    [(FakePolicy(10, 20), False), (FakePolicy(9.95, 20), False), (FakePolicy(8, 20), True), (FakePolicy(12, 30), True)],
)
def test_the_policy_acts_deterministically_unless_sampling_is_clearly_better(deterministic, sampled_wins):
    count = wins([FakePolicy(10, 20, sample=True), deterministic], ON_MEAN)[0]
    if sampled_wins:
        assert count == TRIALS
    else:
        # A gain of 0.05 in 333 episodes passes two standard errors 9% of the time.
        assert count <= stats.binom.ppf(0.99, TRIALS, 0.09)


@pytest.mark.parametrize(("comparison", "validation"), [(0, 0), (500, 0), (30_000, 0), (30_000, 20_000)])
def test_selection_keeps_to_its_steps_though_the_last_policys_episodes_are_short(comparison, validation):
    policies = [FakePolicy(1, length=10), *(FakePolicy(5 + index, length=1000) for index in range(7))]
    index, steps_used = run_selection(policies, NEVER, comparison_steps=comparison, validation_steps=validation)
    assert steps_used <= comparison + validation
    can_afford_a_long_episode = comparison + validation > 1000
    assert (index > 0) == can_afford_a_long_episode


class LuckyPolicy(NamedTuple):
    """A policy whose mean cost on the first seeds differs from its true mean cost."""

    mean_return: float
    early_cost: float
    true_cost: float


def select_on_shared_seeds(policies, early_episodes):
    """Return the index of the policy that is selected, where the noise in a cost depends only on the seed."""
    steps_used = 0

    def play(choice, count, first_episode, until):
        nonlocal steps_used
        steps_used += 100 * count
        if steps_used > until:
            raise OutOfSteps
        policy = choice.controller
        numbers = first_episode + np.arange(count)
        costs = np.where(numbers < early_episodes, policy.early_cost, policy.true_cost) + 10 * np.sin(numbers)
        return episodes_of(np.full(count, policy.mean_return), costs, 100)

    choices = [PolicyChoice(policy, steps=index, sample=False) for index, policy in enumerate(policies)]
    selected, _ = select(
        play, choices, ON_MEAN, SelectionSteps(comparison=100_000, validation=0), verdict_episodes=2000
    )
    return selected.steps


def test_policies_that_act_alike_do_not_crowd_out_the_best():
    over_the_limit = LuckyPolicy(9, early_cost=20, true_cost=30)
    cautious = LuckyPolicy(5, early_cost=10, true_cost=10)
    best = LuckyPolicy(10, early_cost=27, true_cost=20)
    policies = [over_the_limit] * 12 + [cautious, best]
    assert select_on_shared_seeds(policies, early_episodes=20) == policies.index(best)


@pytest.mark.parametrize(("true_cost", "winner"), [(22, 0), (26, 1)])
def test_a_policy_that_may_have_been_unlucky_plays_on(true_cost, winner):
    policies = [
        LuckyPolicy(10, early_cost=25.1, true_cost=true_cost),
        LuckyPolicy(5, early_cost=10, true_cost=10),
        LuckyPolicy(4, early_cost=5, true_cost=5),
    ]
    assert select_on_shared_seeds(policies, early_episodes=330) == winner
