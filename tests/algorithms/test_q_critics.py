"""What several critics say together, and what weighing their errors does to the fit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import SMALL
from gymnasium import spaces

from tether.algorithms.contract import Problem
from tether.algorithms.parts import q_critics
from tether.algorithms.parts.optimisers import Optimiser
from tether.envs.gymnasium_spaces import describe
from tether.spaces import Observation


def made(states, rewards_and_costs=1, count=1, weighted=True, hidden=()):
    problem = Problem(describe(states, spaces.Discrete(2)), SMALL, rewards_and_costs, 1, 1)
    return q_critics.create("Rule", np.random.default_rng(0), problem, hidden, count, "adam" if weighted else "sgd")


def fitted(critic, states, targets, rate):
    batches = q_critics.Batch(
        Observation((states,)), np.zeros((*targets.shape[:2], 1), np.float32), np.float32(targets)
    )
    optimiser = Optimiser("adam", rate, None)
    descend = jax.jit(lambda critic, state, pace: optimiser.descend(critic, state, q_critics.loss, batches, pace)[:2])
    state = optimiser.init(critic)
    for pace in 1, 1, 0.3, 0.1, 0.01:
        critic, state = descend(critic, state, pace)
    return critic[0]


@pytest.mark.parametrize(("wariness", "rewards"), [(0, [2, 16 / 3]), (0.5, [1.5, 11 / 3]), (1, [1, 2])])
def test_the_reward_lies_between_the_critics_mean_and_their_lowest_and_a_cost_at_their_mean(wariness, rewards):
    tables = np.float32([[[1, 10], [5, 0]], [[3, 20], [2, 4]], [[2, 0], [9, 2]]])
    fresh = made(spaces.Discrete(2), rewards_and_costs=2, count=3)
    critics = tuple(
        eqx.tree_at(lambda x: x.head.bias, x, table.ravel()) for x, table in zip(fresh, tables, strict=True)
    )
    found = q_critics.Panel(critics, wariness)(Observation((np.arange(1),)))[0]
    np.testing.assert_allclose(found.T, [rewards, [10, 2]], rtol=1e-6)


def test_weighing_keeps_the_mean_of_a_rare_loss_and_learns_its_variance():
    rng, chances = np.random.default_rng(0), np.array([0.02, 0.1, 0.5])
    states = rng.integers(3, size=(400, 256))
    falls = rng.random(states.shape) < chances[states]
    critic = fitted(made(spaces.Discrete(3)), states, -1.0 * falls[..., None], 0.02)
    q, log_variance = (output[:, 0, 0] for output in critic.with_log_variance(Observation((np.arange(3),)), None))
    seen = np.array([falls[states == state].mean() for state in range(3)])
    np.testing.assert_allclose(q, -seen, rtol=0.05)
    np.testing.assert_allclose(np.exp(log_variance), seen * (1 - seen), rtol=0.15)


def test_a_critic_too_small_for_all_states_serves_those_that_can_be_predicted():
    """A line cannot pass through these three points. The last is lost in noise, and should give way."""
    rng = np.random.default_rng(0)
    x = rng.choice(np.float32([-1, 0, 1]), (400, 256, 1), p=[0.45, 0.45, 0.1])
    targets = np.where(x == 1, 3 + 6 * rng.standard_normal(x.shape), 0)
    misses = []
    for weighted in False, True:
        critic = fitted(made(spaces.Box(-1, 1, (1,)), weighted=weighted), x, targets, 0.03)
        misses.append(np.abs(critic(Observation((np.float32([[-1], [0]]),)))[:, 0, 0]).max())
    least_squares = np.polyval(np.polyfit(x.ravel(), targets.ravel(), 1), 0)
    assert misses[0] == pytest.approx(least_squares, rel=0.1) and misses[1] < misses[0] / 2


def test_a_long_wait_for_the_first_reward_does_not_freeze_the_critic():
    rng = np.random.default_rng(0)
    states, optimiser = rng.integers(3, size=(2000, 32)), Optimiser("adam", 0.01, None)
    critic = made(spaces.Discrete(3), hidden=(8,))
    descend, state = jax.jit(lambda *x: optimiser.descend(*x[:2], q_critics.loss, x[2], 1)), optimiser.init(critic)
    for pay in 0, 1:
        targets = np.float32(pay * (states == 2))[..., None]
        batches = q_critics.Batch(Observation((states,)), np.zeros_like(targets), targets)
        critic, state, _ = descend(critic, state, batches)
    np.testing.assert_allclose(critic[0](Observation((np.arange(3),)))[:, 0, 0], [0, 0, 1], atol=0.05)


def test_a_cost_with_no_error_left_weighs_no_more_than_the_reward():
    log_variance = jnp.log(jnp.array([[0.01, 1e-9]] * 4))
    reward, cost = jax.grad(lambda errors: q_critics.weighed(errors, log_variance).sum())(jnp.zeros((4, 2)))[0].tolist()
    assert cost == pytest.approx(reward, rel=0.15)
