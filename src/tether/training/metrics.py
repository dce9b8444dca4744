"""Turns what an update reports into one flat line of plain numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tether.algorithms.rule import Report
from tether.experience.rollout import Rollout
from tether.limits.limit import Limit
from tether.limits.objective import Objective

VERSION = 1
# The recent return is the mean over the newest updates that hold at least this many episodes.
RECENT_EPISODES = 20


class Tally(NamedTuple):
    """Sums over the episodes that ended in a rollout."""

    episodes: Array
    length: Array
    totals: Float[Array, " signal"]

    @staticmethod
    def of(rollout: Rollout) -> "Tally":
        ended = rollout.ended
        return Tally(ended.sum(), (ended * rollout.age).sum(), (ended[..., None] * rollout.totals).sum((0, 1)))


class Standing(NamedTuple):
    """The running estimates for the policy that collected a rollout."""

    reward: Array
    costs: Float[Array, " limit"]
    aims: Float[Array, " limit"]
    violations: Float[Array, " limit"]  # this and `margins` are free of units
    margins: Float[Array, " limit"]
    multipliers: Float[Array, " limit"] | None

    @staticmethod
    def of(objective: Objective) -> "Standing":
        estimate, reading = objective.gauge.estimate, objective.gauge.read()
        figures = reading.costs, reading.aims, reading.wary_violations, reading.margins
        return Standing(estimate.rate[0] * estimate.length, *figures, objective.offer.multipliers)


def recent_window(window: list[list[float]], tally: Tally) -> list[list[float]]:
    """The `[episodes, sum of returns]` of each recent update."""
    window = [*window, [int(tally.episodes), float(tally.totals[0])]] if tally.episodes else window
    while sum(count for count, _ in window[1:]) >= RECENT_EPISODES:
        window = window[1:]
    return window


def _plain(value: Any) -> Any:
    """JSON has no NaN, so a figure that does not exist is None."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    number = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return None if isinstance(number, float) and not math.isfinite(number) else number


def figures(
    report: Report, tally: Tally, window: list[list[float]], standing: Standing, limits: Sequence[Limit]
) -> dict[str, Any]:
    episodes, recent = int(tally.episodes), sum(count for count, _ in window)
    line: dict[str, Any] = {
        "episodes": episodes,
        "return": _plain(tally.totals[0] / episodes) if episodes else None,
        "recent_return": _plain(sum(total for _, total in window) / recent) if recent else None,
        "episode_length": int(tally.length) / episodes if episodes else None,
    }
    for index, limit in enumerate(limits):
        line[f"cost/{limit.name}"] = _plain(standing.costs[index])
        line[f"limit/{limit.name}"] = limit.level
        line[f"aim/{limit.name}"] = _plain(standing.aims[index])
        line[f"episode_cost/{limit.name}"] = _plain(tally.totals[1 + index] / episodes) if episodes else None
        if standing.multipliers is not None:
            line[f"multiplier/{limit.name}"] = _plain(standing.multipliers[index])
    return line | {name: _plain(value) for name, value in report.figures().items()}
