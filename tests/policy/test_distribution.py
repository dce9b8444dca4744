import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import shaken
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from scipy import stats

import tether
from tether.algorithms.parts.trust_region import fisher_product
from tether.envs.gymnasium_spaces import describe
from tether.policy.networks.actor import Actor
from tether.policy.networks.distribution import ILLEGAL, Distribution
from tether.policy.networks.torso import SequenceStart
from tether.spaces import Observation

MIXED = spaces.Dict({"dial": spaces.Box(-1, 1, (2,)), "gears": spaces.MultiDiscrete([2, 3])})


def mixture(mean, spread, chances):
    log_probs = np.where(np.array(chances) > 0, np.log(np.maximum(chances, 1e-30)), ILLEGAL)
    return Distribution(jnp.array(mean), jnp.log(jnp.array(spread)), jnp.array(log_probs))


FIRST = mixture([0.5, -1.0], [0.3, 2.0], [[0.2, 0.8, 0], [0.5, 0.25, 0.25]])
SECOND = mixture([0.0, 0.0], [0.5, 1.0], [[0.6, 0.4, 0], [0.1, 0.1, 0.8]])


def test_probability_and_entropy_are_scipys():
    normal = stats.norm([0.5, -1], [0.3, 2])
    expected = normal.logpdf([0.1, 0.2]).sum() + np.log(0.8 * 0.25)
    assert FIRST.log_prob(jnp.array([0.1, 0.2, 1, 2])) == pytest.approx(expected, rel=1e-5)
    expected = normal.entropy().sum() + stats.entropy([0.2, 0.8]) + stats.entropy([2, 1, 1])
    assert FIRST.entropy() == pytest.approx(expected, rel=1e-5)


def test_kl_is_summed_over_the_entries_of_an_action():
    x, expected = (
        np.linspace(-20, 20, 40001),
        stats.entropy([0.2, 0.8], [0.6, 0.4]) + stats.entropy([2, 1, 1], [1, 1, 8]),
    )
    for old, new in (((0.5, 0.3), (0, 0.5)), ((-1, 2), (0, 1))):
        expected += np.trapezoid(stats.norm(*old).pdf(x) * (stats.norm(*old).logpdf(x) - stats.norm(*new).logpdf(x)), x)
    assert FIRST.kl(SECOND) == pytest.approx(expected, rel=1e-4)


def test_samples_follow_the_distribution_and_are_never_illegal():
    noise = np.random.default_rng(0).standard_normal((20000, 8), np.float32)
    noise[0], noise[1] = 9, -9
    samples = np.asarray(jax.vmap(FIRST.sample)(noise))
    assert stats.kstest(samples[:, 1], stats.norm(-1, 2).cdf).pvalue > 0.01
    assert samples[:, 2].max() == 1
    np.testing.assert_allclose(np.bincount(samples[:, 3].astype(int)) / 20000, [0.5, 0.25, 0.25], atol=0.01)


@pytest.mark.parametrize("squashed", [False, True])
def test_the_exploring_density_integrates_to_one(squashed):
    policy, x = mixture([0.5], [0.3], [[0.2, 0.8, 0]]), np.linspace(-12, 12, 24001)
    density = jax.vmap(lambda action: jnp.exp(policy.log_prob_exploring(action, jnp.float32(0.3), squashed=squashed)))
    shares = [np.trapezoid(density(np.stack([x, np.full_like(x, choice)], 1)), x) for choice in (0, 1)]
    np.testing.assert_allclose(shares, 0.7 * np.array([0.2, 0.8]) + 0.3 * 0.5, atol=1e-3)


@pytest.mark.parametrize(
    ("action_space", "masked", "memory"),
    [
        (spaces.Box(-1, 1, (2,)), False, None),
        (spaces.Discrete(3), False, None),
        (spaces.MultiBinary(2), False, None),
        (spaces.MultiDiscrete([2, 3]), True, None),
        (MIXED, True, 2),
    ],
)
def test_the_fisher_product_is_the_hessian_of_the_kl(action_space, masked, memory):
    rng, described = np.random.default_rng(0), describe(spaces.Box(-1, 1, (2,)), action_space, has_mask=masked)
    actor = shaken(Actor(rng, described, tether.Network(hidden=(3,), memory=memory)))
    mask = (rng.random((4, 3, 5)) < 0.6) | np.array([1, 0, 1, 0, 0], bool) if masked else None
    observation = Observation((rng.standard_normal((4, 3, 2), np.float32),), mask)
    history = SequenceStart(jnp.zeros((3, memory or 0)), rng.random((4, 3)) < 0.3)
    weights, unravel = ravel_pytree(actor)

    def at(weights):
        return unravel(weights).unroll(observation, history)

    @jax.jit
    def both(weights):
        old = at(weights)
        assert old.entropy().shape == old.log_prob(old.mode()).shape == old.kl(old).shape == (4, 3)
        hessian = jax.hessian(lambda new: old.kl(at(new)).mean())(weights)
        return jax.vmap(fisher_product(at, weights))(jnp.eye(len(weights))), hessian

    product, hessian = both(weights)
    assert np.abs(hessian).max() > 0.05
    np.testing.assert_allclose(product, hessian, atol=2e-5)
