"""What the scores of several seeds show, whatever their distribution.

A mean over a few seeds has no sound interval, because a rare collapse is usually missing from them. A median has one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from tether.report.wording import counted, number

# With fewer, even the range from the lowest score to the highest holds the median less than 95% of the time.
FEWEST_SEEDS = 6
_RISK = 0.05


class MedianInterval(NamedTuple):
    """It holds the median of all possible seeds with at least this `confidence`."""

    low: float
    high: float
    confidence: float

    def __str__(self) -> str:
        # Rounded down, so that it never claims more than holds.
        percent = np.floor(1000 * self.confidence) / 10
        return f"{percent:g}% interval {number(self.low)} to {number(self.high)}"


def median_interval(scores: Sequence[float]) -> MedianInterval | None:
    """The narrowest pair of order statistics with 95% confidence or more. Too few seeds have none."""
    if len(scores) < FEWEST_SEEDS:
        return None
    ordered = sorted(scores)
    # Leaving out k scores at each end misses the median if at most k fall on one side of it.
    misses = 2 * stats.binom.cdf(np.arange(len(ordered)), len(ordered), 0.5)
    left_out = int(np.sum(misses <= _RISK)) - 1
    return MedianInterval(ordered[left_out], ordered[-1 - left_out], float(1 - misses[left_out]))


def median_in_words(scores: Sequence[float]) -> str:
    words = f"median of {number(float(np.median(scores)))} over {counted(len(scores), 'seed')}"
    interval = median_interval(scores)
    return f"{words} ({interval})" if interval else words


def unseen_share(seeds: int) -> float:
    """With 95% confidence, at most this share of all runs is worse than the worst of so many."""
    return 1 - _RISK ** (1 / seeds)


def caution(seeds: int) -> str:
    """What so many seeds leave open."""
    percent = int(np.ceil(100 * unseen_share(seeds)))
    words = f"With {counted(seeds, 'seed')}, up to {percent}% of runs may do worse than the worst one here."
    if seeds < FEWEST_SEEDS:
        words += f" An interval for the median takes {FEWEST_SEEDS} seeds."
    return words


def interquartile_mean(scores: Sequence[float]) -> float:
    """Leaves out the lowest and highest quarter, rounded down: of fewer than four scores it is the mean."""
    return float(stats.trim_mean(scores, 0.25))
