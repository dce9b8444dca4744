"""Turns what an update reports into one flat line of plain numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tether.algorithms.contract import Report
from tether.limits.limit import Limit
from tether.limits.objective import Objective
from tether.limits.overspending import count_breaches
from tether.rollout.record import Rollout

VERSION = 1
# The recent return is the mean over the newest updates that hold at least this many episodes.
RECENT_EPISODES = 20


class EpisodeTotals(NamedTuple):
    """Sums over the episodes that ended in a rollout. Only `spending` is of those that go on."""

    episodes: Array
    length: Array
    totals: Float[Array, " signal"]
    spent: Float[Array, "limit 3"]
    spending: Float[Array, "limit 3"]

    @staticmethod
    def of(rollout: Rollout, limits: Sequence[Limit]) -> "EpisodeTotals":
        ended, episode_step, totals = rollout.ended, rollout.episode_step, rollout.totals
        spent = (
            count_breaches(limits, totals, episode_step, ended, True),
            count_breaches(limits, totals[-1], episode_step[-1], ~ended[-1], False),
        )
        return EpisodeTotals(ended.sum(), (ended * episode_step).sum(), (ended[..., None] * totals).sum((0, 1)), *spent)


class RunningEstimates(NamedTuple):
    """The running estimates for the policy that collected a rollout."""

    reward: Array
    costs: Float[Array, " limit"]
    targets: Float[Array, " limit"]
    violations: Float[Array, " limit"]  # this and `margins` are free of units
    margins: Float[Array, " limit"]
    multipliers: Float[Array, " limit"] | None

    @staticmethod
    def of(objective: Objective) -> "RunningEstimates":
        estimate, reading = objective.estimator.estimate, objective.estimator.read()
        figures = reading.costs, reading.targets, reading.worst_violations, reading.margins
        return RunningEstimates(estimate.rate[0] * estimate.length, *figures, objective.enforcement.multipliers)


def recent_window(window: list[list[float]], tally: EpisodeTotals) -> list[list[float]]:
    """The `[episodes, sum of returns]` of each recent update."""
    window = [*window, [int(tally.episodes), float(tally.totals[0])]] if tally.episodes else window
    while sum(count for count, _ in window[1:]) >= RECENT_EPISODES:
        window = window[1:]
    return window


def recent_return(window: list[list[float]]) -> float | None:
    episodes = sum(count for count, _ in window)
    return _plain(sum(total for _, total in window) / episodes) if episodes else None


def _plain(value: Any) -> Any:
    """JSON has no NaN, so a figure that does not exist is None."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    number = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return None if isinstance(number, float) and not math.isfinite(number) else number


def figures(
    report: Report, tally: EpisodeTotals, window: list[list[float]], standing: RunningEstimates, limits: Sequence[Limit]
) -> dict[str, Any]:
    episodes = int(tally.episodes)
    line: dict[str, Any] = {
        "episodes": episodes,
        "return": _plain(tally.totals[0] / episodes) if episodes else None,
        "recent_return": recent_return(window),
        "episode_length": int(tally.length) / episodes if episodes else None,
    }
    for index, limit in enumerate(limits):
        line[f"cost/{limit.name}"] = _plain(standing.costs[index])
        line[f"limit/{limit.name}"] = limit.level
        line[f"aim/{limit.name}"] = _plain(standing.targets[index])
        line[f"episode_cost/{limit.name}"] = _plain(tally.totals[1 + index] / episodes) if episodes else None
        line[f"broken/{limit.name}"] = int(tally.spent[index, 1])
        if standing.multipliers is not None:
            line[f"multiplier/{limit.name}"] = _plain(standing.multipliers[index])
    return line | {name: _plain(value) for name, value in report.figures().items()}
