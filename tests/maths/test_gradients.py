"""Gradients through a plant, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np

from tether.maths.costates import Costates
from tether.maths.differences import with_finite_differences
from tether.maths.spreads import spreads


def test_finite_differences_give_reverse_mode_a_gradient_even_at_an_empty_tank():
    def outflow(point):
        def function(x):
            return jnp.array([jnp.sqrt(jnp.maximum(x[0], 0)) + x[1] ** 3]), None

        return with_finite_differences(function, point, np.ones(2))[0][0]

    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.grad(outflow)(jnp.array([4.0, 2.0])), [0.25, 12], rtol=1e-5)
        np.testing.assert_allclose(jax.grad(outflow)(jnp.array([-1.0, 2.0])), [0, 12], rtol=1e-5)


def test_the_costates_of_a_quadratic_value_are_found_and_noise_is_ignored():
    rng = np.random.default_rng(0)
    hessian = np.array([[-2, 0.5], [0.5, -1]])
    costates = Costates.zero(2, 3)
    for _ in range(12):
        states = rng.normal(3, 1, (500, 2))
        costates = costates.fitted(states, np.column_stack([states @ hessian, rng.normal(0, 50, 500)]))
    state = np.array([2.0, 4.0])
    np.testing.assert_allclose(costates(state), [*state @ hessian, 0], atol=0.05)


def test_a_few_diverged_samples_do_not_change_a_spread():
    samples = np.random.default_rng(0).normal(5, 2, (4000, 1))
    samples[:20] = 1e12
    np.testing.assert_allclose(spreads(samples, np.ones(1)), [2], rtol=0.06)
