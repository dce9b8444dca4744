"""Counts the training episodes that went beyond each limit's bound. Each such episode is a breach."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from tether.limits.limit import Limit
from tether.limits.stated import ROUNDING, LimitArrays


@dataclass(frozen=True)
class Overspent:
    """How often, and how far, training went beyond one limit's bound.

    Attributes:
        episodes: The number of training episodes that were counted.
        broken: The number of those whose own cost was beyond the bound.
        excess: The mean excess over all counted episodes, in the limit's units. An episode within the bound adds zero.
    """

    episodes: int
    broken: int
    excess: float

    def __str__(self) -> str:
        message = f"{self.broken:,} of {self.episodes:,} episodes went beyond the bound"
        if self.broken:
            message += f"; the mean excess over all is {self.excess:.3g}"
        return message


def count_breaches(
    limits: Sequence[Limit], totals: Any, episode_step: Any, counted: Any, whole: bool
) -> Float[Any, "limit 3"]:
    """Give a row for each limit: [episodes, breaches, their summed excess over the bound]. In NumPy or JAX.

    Args:
        totals: At each step, the episode's sums so far: the reward's, and then each cost's.
        episode_step: At each step, the episode's length so far.
        counted: True at the last step of each episode that is to be counted.
        whole: Whether those episodes are complete. An incomplete one is not counted against a lower bound on a sum,
            because it could still reach that bound.
    """
    arrays = LimitArrays.of(limits)
    xp = totals.__array_namespace__()
    batch_axes = tuple(range(episode_step.ndim))
    costs = arrays.signs * totals[..., 1:] / xp.where(arrays.per_step, episode_step[..., None], 1)
    excess = costs - arrays.ceilings
    counted = counted[..., None] & (whole | arrays.per_step | (arrays.signs > 0))
    broken = counted & (excess > ROUNDING * np.abs(arrays.ceilings))
    return xp.stack([counted.sum(batch_axes), broken.sum(batch_axes), (excess * broken).sum(batch_axes)], -1)


def add_counts(*tallies: Any) -> list[list[float]]:
    """Add results of `count_breaches`, as plain lists. An empty list stands for nothing counted."""
    arrays = [np.asarray(tally, float) for tally in tallies if len(tally)]
    return np.sum(arrays, 0).tolist() if arrays else []


def overspent(limits: Sequence[Limit], tally: list[list[float]]) -> dict[str, Overspent]:
    """Turn the `tally`, which has the rows of `count_breaches`, into a record for each limit's name."""
    return {
        limit.name: Overspent(episodes=int(episodes), broken=int(broken), excess=excess / max(episodes, 1))
        for limit, (episodes, broken, excess) in zip(limits, tally, strict=False)
    }
