"""The search distribution of CMA-ES (Hansen 2016), as arrays that a checkpoint can hold.

The package `cmaes` does the arithmetic. It saves its state only as a pickle, so this module moves that state in and out
of its optimiser's attributes, and a test compares the result with an optimiser that was never interrupted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


def default_population(dimensions: int) -> int:
    """Hansen's default, rounded down to an even number."""
    return 2 * (2 + int(1.5 * math.log(dimensions)))


class SearchDistribution(NamedTuple):
    """A normal distribution with the covariance `step_size ** 2 * covariance`, and the paths by which those adapt."""

    mean: Float[np.ndarray, " dimension"]
    step_size: Float[np.ndarray, ""]
    covariance: Float[np.ndarray, "dimension dimension"]
    step_size_path: Float[np.ndarray, " dimension"]
    covariance_path: Float[np.ndarray, " dimension"]
    generation: Int[np.ndarray, ""]

    @staticmethod
    def around(mean: np.ndarray, step_size: float) -> "SearchDistribution":
        zeros = np.zeros(len(mean))
        return _as_stored([mean, step_size, np.eye(len(mean)), zeros, zeros], generation=0)

    def sampler(self, seed: int) -> Callable[[], np.ndarray]:
        """A function that draws one point at each call."""
        return self._optimiser(population=None, seed=seed).ask

    def updated(self, points: Float[np.ndarray, "member dimension"], ranks: np.ndarray) -> "SearchDistribution":
        """The next generation's distribution. The best of the points has the lowest rank."""
        optimiser = self._optimiser(population=len(points), seed=0)
        optimiser.tell(list(zip(points, ranks.tolist(), strict=True)))
        floats = [optimiser.mean, optimiser._sigma, optimiser._C, optimiser._p_sigma, optimiser._pc]
        return _as_stored(floats, optimiser.generation)

    def _optimiser(self, population: int | None, seed: int) -> Any:
        # The package takes a while to import, and most runs never search.
        from cmaes import CMA

        optimiser = CMA(
            mean=np.array(self.mean, float),
            sigma=float(self.step_size),
            cov=np.array(self.covariance, float),
            population_size=population,
            seed=seed,
        )
        optimiser._p_sigma = np.array(self.step_size_path, float)
        optimiser._pc = np.array(self.covariance_path, float)
        optimiser._g = int(self.generation)
        return optimiser


def _as_stored(floats: list[Any], generation: int) -> SearchDistribution:
    """A checkpoint holds single precision, and a resumed run must continue from exactly the same numbers."""
    return SearchDistribution._make(
        [*(np.array(array, np.float32) for array in floats), np.array(generation, np.int32)]
    )
