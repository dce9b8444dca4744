"""How several critics are combined, and how weighting their errors by a predicted variance changes the fit."""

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


def make_critics(states, num_returns=1, count=1, weighted=True, hidden=()):
    problem = Problem(describe(states, spaces.Discrete(2)), SMALL, num_returns, 1, 1)
    return q_critics.create(
        "Algorithm", np.random.default_rng(0), problem, hidden, count, "adam" if weighted else "sgd"
    )


def fit(critic, states, targets, rate):
    batches = q_critics.Batch(
        Observation((states,)), np.zeros((*targets.shape[:2], 1), np.float32), np.float32(targets)
    )
    optimiser = Optimiser("adam", rate, None)
    descend = jax.jit(
        lambda critic, state, rate_scale: optimiser.descend(critic, state, q_critics.loss, batches, rate_scale)[:2]
    )
    state = optimiser.init(critic)
    for rate_scale in 1, 1, 0.3, 0.1, 0.01:
        critic, state = descend(critic, state, rate_scale)
    return critic[0]


@pytest.mark.parametrize(("pessimism", "rewards"), [(0, [2, 16 / 3]), (0.5, [1.5, 11 / 3]), (1, [1, 2])])
def test_the_reward_lies_between_the_critics_mean_and_their_lowest_and_a_cost_at_their_mean(pessimism, rewards):
    tables = np.float32([[[1, 10], [5, 0]], [[3, 20], [2, 4]], [[2, 0], [9, 2]]])
    fresh = make_critics(spaces.Discrete(2), num_returns=2, count=3)
    critics = tuple(
        eqx.tree_at(lambda critic: critic.head.bias, critic, table.ravel())
        for critic, table in zip(fresh, tables, strict=True)
    )
    found = q_critics.Ensemble(critics, pessimism)(Observation((np.arange(1),)))[0]
    np.testing.assert_allclose(found.T, [rewards, [10, 2]], rtol=1e-6)


def test_weighting_keeps_the_mean_of_a_rare_loss_and_learns_its_variance():
    rng = np.random.default_rng(0)
    chances = np.array([0.02, 0.1, 0.5])
    states = rng.integers(3, size=(400, 256))
    falls = rng.random(states.shape) < chances[states]
    critic = fit(make_critics(spaces.Discrete(3)), states, -1.0 * falls[..., None], 0.02)
    q, log_variance = (output[:, 0, 0] for output in critic.with_log_variance(Observation((np.arange(3),)), None))
    seen = np.array([falls[states == state].mean() for state in range(3)])
    np.testing.assert_allclose(q, -seen, rtol=0.05)
    np.testing.assert_allclose(np.exp(log_variance), seen * (1 - seen), rtol=0.15)


def test_a_critic_too_small_for_all_states_fits_those_that_can_be_predicted():
    """A line cannot pass through these three points. The last is very noisy, so it should get little weight."""
    rng = np.random.default_rng(0)
    x = rng.choice(np.float32([-1, 0, 1]), (400, 256, 1), p=[0.45, 0.45, 0.1])
    targets = np.where(x == 1, 3 + 6 * rng.standard_normal(x.shape), 0)
    errors = []
    for weighted in False, True:
        critic = fit(make_critics(spaces.Box(-1, 1, (1,)), weighted=weighted), x, targets, 0.03)
        errors.append(np.abs(critic(Observation((np.float32([[-1], [0]]),)))[:, 0, 0]).max())
    least_squares = np.polyval(np.polyfit(x.ravel(), targets.ravel(), 1), 0)
    assert errors[0] == pytest.approx(least_squares, rel=0.1)
    assert errors[1] < errors[0] / 2


def test_a_long_wait_for_the_first_reward_does_not_freeze_the_critic():
    rng = np.random.default_rng(0)
    states = rng.integers(3, size=(2000, 32))
    optimiser = Optimiser("adam", 0.01, None)
    critic = make_critics(spaces.Discrete(3), hidden=(8,))
    state = optimiser.init(critic)

    @jax.jit
    def descend(critic, state, batches):
        return optimiser.descend(critic, state, q_critics.loss, batches, 1)

    for reward in 0, 1:
        targets = np.float32(reward * (states == 2))[..., None]
        batches = q_critics.Batch(Observation((states,)), np.zeros_like(targets), targets)
        critic, state, _ = descend(critic, state, batches)
    # A frozen critic would still give 0 everywhere. How near it is to [0, 0, 1] by now depends on rounding.
    *unrewarded, rewarded = critic[0](Observation((np.arange(3),)))[:, 0, 0]
    assert rewarded - max(unrewarded) > 0.25


def test_a_cost_with_no_error_left_weighs_no_more_than_the_reward():
    log_variance = jnp.log(jnp.array([[0.01, 1e-9]] * 4))
    weights = jax.grad(lambda errors: q_critics.variance_weighted_loss(errors, log_variance).sum())(jnp.zeros((4, 2)))
    reward, cost = weights[0].tolist()
    assert cost == pytest.approx(reward, rel=0.15)
