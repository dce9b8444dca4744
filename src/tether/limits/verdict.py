"""Says from fresh episodes whether a limit is met."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tether.limits.limit import Limit
from tether.maths.confidence import lower_bound, upper_bound

# The range for the number of episodes behind the verdict at the end of training.
FEWEST_EPISODES, MOST_EPISODES = 50, 4000


@dataclass(frozen=True)
class Verdict:
    """A statement about the mean cost, in the limit's units. `lower` and `upper` are one-sided 95% bounds on it."""

    name: str
    status: Literal["met", "violated", "undecided"]
    at_most: float
    per: str
    mean: float
    lower: float
    upper: float
    worst: float
    share_over: float
    episodes: int
    more_episodes: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.name}: {self.status}. {self.message}"


def samples_of(limit: Limit, costs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """One number per episode, whose mean is what the limit bounds.

    Per step that is total cost over total steps, a ratio, whose error is to first order that of these numbers.
    """
    if limit.per == "episode":
        return costs
    rate = costs.sum() / lengths.sum()
    return rate + (costs - rate * lengths) / lengths.mean()


def judge(limit: Limit, costs: np.ndarray, lengths: np.ndarray) -> Verdict:
    """`costs` holds each episode's sum."""
    samples, each, count = (
        samples_of(limit, costs, lengths),
        costs if limit.per == "episode" else costs / lengths,
        len(costs),
    )
    mean, lower, upper = float(samples.mean()), lower_bound(samples), upper_bound(samples)
    worst, share_over, more = float(each.max()), float((each > limit.at_most).mean()), None
    # Sums of floats may miss a limit that they meet exactly.
    at_most = limit.at_most + 1e-9 * abs(limit.at_most)
    status: Literal["met", "violated", "undecided"]
    if not costs.any() and at_most >= 0:
        status, lower, upper = "met", 0.0, 0.0
        message = (
            f"By convention: none in {count} episodes, so a rate below 3/{count} of episodes with any cost. "
            "That does not bound how large such a cost would be."
        )
    else:
        status = "met" if upper <= at_most else "violated" if lower > at_most else "undecided"
        message = f"Mean {mean:.4g} per {limit.per} over {count} episodes, against a limit of {limit.at_most:g}"
        if status == "met":
            message += f"; at most {upper:.4g} with 95% confidence."
        elif status == "violated":
            message += f", so {mean - limit.at_most:.4g} over; at least {lower:.4g} with 95% confidence."
        else:
            more = _more_episodes(count, (upper if mean <= at_most else lower) - mean, limit.at_most - mean)
            settle = f"About {more:,} more episodes would settle it." if more else "It is too near the limit to settle."
            message += f"; the bounds are {lower:.4g} and {upper:.4g}. {settle}"
        message += f" Worst episode {worst:.4g}; {share_over:.0%} of episodes over the limit."
    return Verdict(
        limit.name, status, limit.at_most, limit.per, mean, lower, upper, worst, share_over, count, more, message
    )


def _more_episodes(count: int, reach: float, gap: float) -> int | None:
    """A bound's reach falls as the root of the count. Asks for half as many again, as the gap is itself a guess."""
    if not math.isfinite(reach):
        return FEWEST_EPISODES
    needed = 1.5 * count * (reach / gap) ** 2 - count if gap else math.inf
    return int(float(f"{math.ceil(needed):.2g}")) if needed < 1e8 else None
