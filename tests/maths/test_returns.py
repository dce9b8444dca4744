"""Advantages, clipped objectives and running moments."""

import jax.numpy as jnp
import numpy as np
import pytest

from tether.maths.moments import Moments
from tether.maths.returns import generalised_advantages
from tether.maths.surrogates import clipped_surrogate, value_error


def targets(rewards, values, next_values, terminated, truncated, gamma=0.9, gae_lambda=0.95):
    values = jnp.array(values)
    advantages = generalised_advantages(
        jnp.array(rewards),
        values,
        jnp.array(next_values),
        jnp.array(terminated, bool),
        jnp.array(truncated, bool),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
    return advantages + values


def test_only_termination_drops_the_final_value():
    found = targets([1.0] * 3, [0.0] * 3, [10.0] * 3, [1, 0, 1], [0, 1, 1])
    np.testing.assert_allclose(found, [1, 10, 1], rtol=1e-6)


def test_a_truncated_step_bootstraps_from_its_final_observation_and_not_from_the_reset():
    assert targets([0.0, 0.0], [1.0, 100.0], [10.0, 100.0], [0, 0], [1, 0])[0] == pytest.approx(9)


def test_integer_rewards_give_fractional_advantages():
    assert targets([1, 1], [0, 0], [0, 0], [0, 1], [0, 0], gamma=0.5, gae_lambda=1)[0] == 1.5


@pytest.mark.parametrize("seed", range(3))
def test_advantages_are_the_weighted_mean_of_n_step_returns_within_the_episode_and_the_batch(seed):
    rng = np.random.default_rng(seed)
    steps = 30
    gamma = 0.9
    decay = 0.7
    rewards, values, finals = rng.normal(size=(3, steps))
    terminated, truncated = rng.random((2, steps)) < 0.12
    next_values = np.where(terminated | truncated, finals, np.append(values[1:], finals[-1]))
    expected = []
    for start in range(steps):
        last = next(t for t in range(start, steps) if terminated[t] or truncated[t] or t == steps - 1)
        returns = [
            sum(gamma ** (t - start) * rewards[t] for t in range(start, end + 1))
            + gamma ** (end + 1 - start) * next_values[end] * ~terminated[end]
            for end in range(start, last + 1)
        ]
        weights = [(1 - decay) * decay**n for n in range(len(returns) - 1)]
        expected.append(np.dot([*weights, 1 - sum(weights)], returns))
    found = targets(rewards, values, next_values, terminated, truncated, gamma, decay)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_column_is_not_broadcast_against_a_row():
    with pytest.raises(ValueError, match="shapes disagree"):
        targets([1.0, 1.0], [[0.0], [0.0]], [0.0, 0.0], [0, 0], [0, 0])


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual", "gain"),
    [
        (1.1, 2, None, 2.2),
        (5, 2, None, 2.4),
        (0.5, -2, None, -1.6),
        (5, -2, None, -10),
        (5, -2, 3, -6),
        (1.1, 2, 3, 2.2),
    ],
)
def test_the_dual_clip_floors_only_negative_advantages(ratio, advantage, dual, gain):
    assert clipped_surrogate(jnp.float32(ratio), jnp.float32(advantage), 0.2, dual) == pytest.approx(gain)


def test_the_value_error_stops_falling_beyond_the_clip():
    errors = [float(value_error(jnp.float32(x), jnp.float32(0), jnp.float32(10), 3)) for x in (1, 3, 9, -5)]
    assert errors == [81, 49, 49, 225]


def test_running_moments_are_those_of_all_the_data():
    data = (np.random.default_rng(0).normal(size=(60, 2)) * [3, 0] + [5, 1000.1]).astype(np.float32)
    moments = Moments.empty((2,))
    for batch in np.split(data, [1, 8, 40]):
        moments = moments.updated(jnp.array(batch))
    np.testing.assert_allclose(moments.mean, data.astype(float).mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, data.astype(float).var(0), rtol=1e-5)
