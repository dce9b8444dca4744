"""Statistics of the scores of several seeds, which hold whatever the distribution of those scores is.

A score is the mean return of a run's final evaluation. The mean over a few seeds has no valid confidence interval,
because a rare collapse of training is usually missing from the sample. The median does have one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from tether.errors import counted
from tether.report.wording import number

# With fewer seeds, even the range from the lowest score to the highest holds the median less than 95% of the time.
_MIN_SEEDS_FOR_INTERVAL = 6
# Every statement here is made with 95% confidence.
_RISK = 0.05


class MedianInterval(NamedTuple):
    """An interval that holds the median score of all possible seeds, with at least the stated `confidence`."""

    low: float
    high: float
    confidence: float

    def __str__(self) -> str:
        # The confidence is rounded down, so that it is never overstated.
        percent = np.floor(1000 * self.confidence) / 10
        return f"{percent:g}% interval {number(self.low)} to {number(self.high)}"


def median_interval(scores: Sequence[float]) -> MedianInterval | None:
    """The narrowest pair of order statistics with a confidence of 95% or more, or None if there are too few scores."""
    if len(scores) < _MIN_SEEDS_FOR_INTERVAL:
        return None
    ordered = sorted(scores)
    # An interval that leaves out k scores at each end misses the median if at most k scores lie on one side of it.
    miss_probabilities = 2 * stats.binom.cdf(np.arange(len(ordered)), len(ordered), 0.5)
    left_out = int(np.sum(miss_probabilities <= _RISK)) - 1
    return MedianInterval(
        low=ordered[left_out], high=ordered[-1 - left_out], confidence=float(1 - miss_probabilities[left_out])
    )


def median_in_words(scores: Sequence[float]) -> str:
    """A phrase such as `median of 20 over 6 seeds (96.8% interval 18 to 50)`."""
    phrase = f"median of {number(float(np.median(scores)))} over {counted(len(scores), 'seed')}"
    interval = median_interval(scores)
    return f"{phrase} ({interval})" if interval else phrase


def max_share_below_worst(seeds: int) -> float:
    """A 95% upper bound on the share of all possible runs that score below the worst of this many seeds."""
    return 1 - _RISK ** (1 / seeds)


def caution(seeds: int) -> str:
    """A warning of what this number of seeds cannot show."""
    percent = int(np.ceil(100 * max_share_below_worst(seeds)))
    message = f"With {counted(seeds, 'seed')}, up to {percent}% of runs may do worse than the worst one here."
    if seeds < _MIN_SEEDS_FOR_INTERVAL:
        message += f" An interval for the median takes {_MIN_SEEDS_FOR_INTERVAL} seeds."
    return message


def interquartile_mean(scores: Sequence[float]) -> float:
    """The mean without the `len(scores) // 4` lowest scores and as many of the highest."""
    return float(stats.trim_mean(scores, 0.25))
