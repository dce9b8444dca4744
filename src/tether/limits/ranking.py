"""Ranks the members of a population under limits, from the few episodes that each of them has played.

Those episodes say how the members differ, because all had the same seeds. They say little about how near the
population is to a limit, so that is estimated from the episodes of the latest generations. A member's forecast is the
sum of the two. Members whose forecasts are inside the limits come first, by their returns (Deb 2000).

A margin is how far an episode's cost is beyond a limit's bound. It is negative inside the bound.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tether.limits.limit import NEVER_CHANCE, Limit

# This many seeds are remembered. The mean of a cost is estimated from the newest of them, since the policy changes.
_REMEMBERED_SEEDS = 128
_SEEDS_FOR_MEAN = 24
# A mean is held this many standard deviations of an episode's cost inside its bound. That is about one standard error
# of the estimate, plus the half-width of the verdict's interval.
_MEAN_SAFETY = 0.35
# An event is held to this share of its allowed chance, so that the verdict can prove the limit.
_EVENT_SHARE = 0.3
# Beyond the worst seed so far, margins are taken to reach this share of its distance from their upper quartile.
# With 40 seeds, that reaches a chance of 0.3% for an exponential tail, and of 0.2% for a normal one.
_TAIL_SHARE = 0.5
# In units of their spread over the population, travel counts this much against the return. So it decides only between
# members whose returns are nearly equal.
_TRAVEL_WEIGHT = 0.2


class Outcomes(NamedTuple):
    """What each member of a population did on each of some seeds."""

    returns: Float[np.ndarray, "seed member"]
    margins: Float[np.ndarray, "seed member limit"]
    travels: Float[np.ndarray, "seed member"]  # the sum of the actuators' moves


class RecentSeeds(NamedTuple):
    """The margins of the population's centre on the latest seeds that it played, the oldest first."""

    seeds: Int[np.ndarray, " slot"]  # -1 in a slot that is still empty
    margins: Float[np.ndarray, "slot limit"]

    @staticmethod
    def empty(limit_count: int) -> "RecentSeeds":
        return RecentSeeds(
            seeds=np.full(_REMEMBERED_SEEDS, -1, np.int32),
            margins=np.zeros((_REMEMBERED_SEEDS, limit_count), np.float32),
        )

    @property
    def known_margins(self) -> Float[np.ndarray, "seed limit"]:
        return self.margins[self.seeds >= 0].astype(float)

    def with_seeds(self, seeds: Sequence[int], new_margins: Float[np.ndarray, "seed limit"]) -> "RecentSeeds":
        """Add new seeds. A seed that was played again keeps its place, and gets its new margins."""
        all_seeds = self.seeds.copy()
        all_margins = self.margins.copy()
        for seed, margins in zip(seeds, new_margins, strict=True):
            if seed not in all_seeds:
                all_seeds = np.roll(all_seeds, -1)
                all_margins = np.roll(all_margins, -1, axis=0)
                all_seeds[-1] = seed
            all_margins[all_seeds == seed] = margins
        return RecentSeeds(all_seeds, all_margins)

    def levels(self, limits: Sequence[Limit]) -> Float[np.ndarray, " limit"]:
        return levels_of(self.known_margins, limits)

    def costs_and_targets(self, limits: Sequence[Limit]) -> tuple[np.ndarray, np.ndarray]:
        """The estimate of what each limit bounds, a mean or a chance, and the value at which the search holds that."""
        rows = []
        for limit, margins in zip(limits, self.known_margins.T, strict=True):
            newest = margins[-_SEEDS_FOR_MEAN:]
            if _is_on_event(limit, margins):
                rows.append([(margins > 0).mean(), _EVENT_SHARE * (limit.chance or 0)])
            else:
                rows.append(limit.bound + limit.sign * np.array([newest.mean(), -_MEAN_SAFETY * newest.std()]))
        costs, targets = np.reshape(rows, (len(limits), 2)).T
        return costs, targets

    def hardest_seeds(self, limits: Sequence[Limit]) -> list[int]:
        """The worst seed of each limit on an event that the population does not yet keep safely.

        A mild episode does not show what breaks such a limit, so the population plays these seeds again.
        """
        if not len(self.known_margins):
            return []
        hardest = set()
        for limit, margins, level in zip(limits, self.known_margins.T, self.levels(limits), strict=True):
            if _is_on_event(limit, margins) and level > 0:
                hardest.add(int(self.seeds[self.seeds >= 0][margins.argmax()]))
        return sorted(hardest)

    def ranked(
        self, limits: Sequence[Limit], outcomes: Outcomes, seeds: Sequence[int], new_count: int
    ) -> tuple["RecentSeeds", Int[np.ndarray, " member"], float]:
        """Take in a generation, whose last member is its centre, and rank the other members.

        Only the first `new_count` seeds count towards the return, since the others were chosen for being hard.

        Returns:
            The seeds with this generation's, each member's place from 0, and the share that look inside the limits.
        """
        recent = self.with_seeds(seeds, outcomes.margins[:, -1])
        members = Outcomes._make(array[:, :-1] for array in outcomes)
        violations = recent._violations(limits, members).sum(1)
        returns = _standardised(members.returns[:new_count].mean(0))
        travels = _standardised(members.travels[:new_count].mean(0))
        best_first = np.lexsort((_TRAVEL_WEIGHT * travels - returns, violations))
        return recent, np.argsort(best_first), float((violations == 0).mean())

    def _violations(self, limits: Sequence[Limit], outcomes: Outcomes) -> Float[np.ndarray, "member limit"]:
        """How far each member is forecast to be outside each limit, in units of the spread of that limit's margins."""
        columns = []
        for index, (limit, level) in enumerate(zip(limits, self.levels(limits), strict=True)):
            known = self.known_margins[:, index]
            margins = outcomes.margins[..., index]
            own = margins.max(0) if _is_on_event(limit, known) else margins.mean(0)
            forecast = level + own - np.median(own)
            columns.append(np.maximum(forecast, 0) / (np.append(known, margins).std() or 1))
        return np.reshape(columns, (len(limits), outcomes.returns.shape[1])).T


def levels_of(all_margins: Float[np.ndarray, "episode limit"], limits: Sequence[Limit]) -> Float[np.ndarray, " limit"]:
    """For each limit, the margin that a policy must keep under 0: a high quantile, or else a little over the mean."""
    levels = []
    for limit, margins in zip(limits, all_margins.T, strict=True):
        if _is_on_event(limit, margins):
            chance = _EVENT_SHARE * (limit.chance or NEVER_CHANCE)
            unseen_share = max(0.0, 1 - chance * len(margins))
            levels.append(np.quantile(margins, 1 - chance) + unseen_share * _TAIL_SHARE * _tail_width(margins))
        else:
            newest = margins[-_SEEDS_FOR_MEAN:]
            levels.append(newest.mean() + _MEAN_SAFETY * newest.std())
    return np.array(levels)


def _standardised(values: np.ndarray) -> np.ndarray:
    """The spread is the median deviation, since one unstable member would make all the others look alike."""
    deviations = values - np.median(values)
    return deviations / (np.median(np.abs(deviations)) or deviations.std() or 1)


def _is_on_event(limit: Limit, margins: np.ndarray) -> bool:
    """A bound of 0 on a sum means never, unless the cost can be negative."""
    is_signed_sum = limit.chance is None and limit.as_cost().margin() is None and (margins < 0).any()
    return limit.on_event and not is_signed_sum


def _tail_width(margins: np.ndarray) -> float:
    return float(margins.max() - np.quantile(margins, 0.75))
