"""The stored search distribution follows the library's own optimiser."""

import numpy as np
from cmaes import CMA

from tether.maths.cma import SearchDistribution


def ranks_of(points):
    losses = ((points - 1) ** 2 * [1, 10, 100]).sum(1)
    return np.argsort(np.argsort(losses))


def test_it_moves_as_an_optimiser_that_was_never_interrupted():
    optimiser = CMA(mean=np.zeros(3), sigma=0.5, population_size=8, seed=0)
    distribution = SearchDistribution.around(np.zeros(3), 0.5)
    for _ in range(12):
        points = np.array([optimiser.ask() for _ in range(8)])
        optimiser.tell(list(zip(points, ranks_of(points), strict=True)))
        distribution = distribution.updated(points, ranks_of(points))
    np.testing.assert_allclose(distribution.mean, optimiser.mean, atol=1e-4)
    np.testing.assert_allclose(distribution.step_size, optimiser._sigma, rtol=1e-3)
    np.testing.assert_allclose(distribution.covariance, optimiser._C, atol=1e-3)


def test_it_finds_the_minimum_of_an_ill_conditioned_quadratic():
    distribution = SearchDistribution.around(np.zeros(3), 0.5)
    for generation in range(70):
        draw = distribution.sampler(generation)
        points = np.array([draw() for _ in range(8)])
        distribution = distribution.updated(points, ranks_of(points))
    np.testing.assert_allclose(distribution.mean, 1, atol=1e-3)
