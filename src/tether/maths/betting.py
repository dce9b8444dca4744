"""A confidence sequence for a mean that has a known worst case (Waudby-Smith and Ramdas, arXiv 2010.09686).

To test the claim that the mean is at least some level, a gambler starts with a wealth of 1. Before each sample she
stakes a fraction of her wealth on its being below that level, at odds such that a worst-case sample loses the stake.
If the claim is true, she cannot gain on average. Ville's inequality then says that her wealth ever reaches 1 / risk
with a chance of at most `risk`. So the test stays valid however often one looks, and whenever one stops.

The best fraction is not known in advance, so the wealth is divided among several fixed fractions. That makes the result
independent of the samples' order.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Real

# Half of the wealth is staked whole, which is best where samples stay far from the worst case. The other half follows
# the arcsine distribution, which loses least against the best fraction in hindsight (Krichevsky and Trofimov 1981).
_ARCSINE_POINTS = 24
_ARCSINE_FRACTIONS = np.sin(np.pi / 2 * (np.arange(_ARCSINE_POINTS) + 0.5) / _ARCSINE_POINTS) ** 2
_FRACTIONS = np.append(_ARCSINE_FRACTIONS, 1.0)
_LOG_WEIGHTS = np.log(np.append(np.full(_ARCSINE_POINTS, 0.5 / _ARCSINE_POINTS), 0.5))


class BoundedSample(NamedTuple):
    """Independent samples of a ratio: the mean of `sums` over the mean of `lengths`.

    For a plain mean, every length is 1.
    """

    sums: Float[np.ndarray, " sample"]
    worst: float  # no sum can exceed this times its length
    lengths: Float[np.ndarray, " sample"]
    longest: float  # no length can exceed this
    counts: Real[np.ndarray, " sample"]  # how often each sample occurred

    @staticmethod
    def of_events(hits: int, count: int) -> "BoundedSample":
        """The sample of `count` trials, of which `hits` had an event. Its mean is the event's probability."""
        return BoundedSample(
            sums=np.array([0.0, 1.0]), worst=1.0, lengths=np.ones(2), longest=1, counts=np.array([count - hits, hits])
        )

    @property
    def mean(self) -> float:
        return float(self.counts @ self.sums / (self.counts @ self.lengths))

    def upper_bound(self, risk: float) -> float:
        """The lowest level that the mean is proved to be under, with confidence 1 - risk."""
        gap = self.worst - self.mean
        if gap <= 0:
            return self.worst

        def surplus(position: float) -> float:
            """Positive if the wealth passes 1 / risk at the level `mean + position * gap`."""
            return _log_wealth(self._log_growth(self.mean + position * gap)) + math.log(risk)

        # At the worst case itself the odds are infinite, so the search stops just short of it.
        nearly_one = 1 - 1e-6
        if self.mean + nearly_one * gap >= self.worst or surplus(nearly_one) < 0:
            return self.worst
        return self.mean + gap * scipy.optimize.brentq(surplus, 0, nearly_one, xtol=1e-14)

    def count_to_prove(self, level: float, risk: float, most: int) -> int | None:
        """How many samples in all would prove the mean to be under `level`, if further samples are like these.

        The result is None if it would take more than `most`.
        """
        growth_per_sample = self._log_growth(level) / self.counts.sum()

        def surplus(count: float) -> float:
            return _log_wealth(count * growth_per_sample) + math.log(risk)

        if surplus(most) < 0:
            return None
        if surplus(1) >= 0:
            return 1
        return math.ceil(scipy.optimize.brentq(surplus, 1, most))

    def _log_growth(self, level: float) -> Float[np.ndarray, " fraction"]:
        """The logarithm of the factor by which each fraction's wealth has grown."""
        payoffs = (level * self.lengths - self.sums) / ((self.worst - level) * self.longest)
        # Rounding can put a worst-case sample just below -1.
        payoffs = np.maximum(payoffs, -1)
        return scipy.special.xlog1py(self.counts[:, None], payoffs[:, None] * _FRACTIONS).sum(0)


def _log_wealth(log_growth: Float[np.ndarray, " fraction"]) -> float:
    return float(np.logaddexp.reduce(_LOG_WEIGHTS + log_growth))
