"""Counts what training spends beyond the limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from tether.limits.estimator import Terms
from tether.limits.limit import Limit

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Overspent:
    """Of so many `episodes` of training, the `broken` ones were beyond a limit's bound themselves. `excess` is by how
    much, in the limit's units, as a mean over all of them.
    """

    episodes: int
    broken: int
    excess: float

    def __str__(self) -> str:
        words = f"{self.broken:,} of {self.episodes:,} episodes went beyond the bound"
        return words + f"; the mean excess over all is {self.excess:.3g}" * bool(self.broken)


def count_breaches(
    limits: Sequence[Limit], totals: Any, episode_step: Any, counted: Any, whole: bool
) -> Float[Any, "limit 3"]:
    """The episodes, the broken ones and their summed excess, at the steps that are `counted`. In NumPy or JAX.

    Of an episode that is not `whole`, a sum that is still short of a floor says nothing.
    """
    terms, xp, axes = Terms.of(limits), totals.__array_namespace__(), tuple(range(episode_step.ndim))
    over = terms.signs * totals[..., 1:] / xp.where(terms.per_step, episode_step[..., None], 1) - terms.ceilings
    counted = counted[..., None] & (whole | terms.per_step | (terms.signs > 0))
    broken = counted & (over > _ROUNDING * np.abs(terms.ceilings))
    return xp.stack([counted.sum(axes), broken.sum(axes), (over * broken).sum(axes)], -1)


def add_counts(*tallies: Any) -> list[list[float]]:
    """As plain numbers. An empty one is a tally of nothing."""
    return np.sum([np.asarray(tally, float) for tally in tallies if len(tally)] or np.zeros((1, 0)), 0).tolist()


def overspent(limits: Sequence[Limit], tally: list[list[float]]) -> dict[str, Overspent]:
    return {
        limit.name: Overspent(int(episodes), int(broken), excess / max(episodes, 1))
        for limit, (episodes, broken, excess) in zip(limits, tally, strict=False)
    }
