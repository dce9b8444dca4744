"""Turns what an update reports into one flat line of plain numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from tether.experience.rollout import Rollout
from tether.limits.limit import Limit
from tether.limits.objective import Objective
from tether.maths.line_search import Outcome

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
    multipliers: Float[Array, " limit"]

    @staticmethod
    def of(objective: Objective) -> "Standing":
        estimate, reading = objective.gauge.estimate, objective.gauge.read()
        figures = reading.costs, reading.aims, reading.wary_violations, reading.margins
        return Standing(estimate.rate[0] * estimate.length, *figures, objective.control.multipliers)


def recent_window(window: list[list[float]], tally: Tally) -> list[list[float]]:
    """The `[episodes, sum of returns]` of each recent update."""
    window = [*window, [int(tally.episodes), float(tally.totals[0])]] if tally.episodes else window
    while sum(count for count, _ in window[1:]) >= RECENT_EPISODES:
        window = window[1:]
    return window


def _plain(value: Any) -> Any:
    """JSON has no NaN, so a figure that does not exist is None."""
    if isinstance(value, np.ndarray) and value.ndim:
        return [_plain(item) for item in value]
    number = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return number if math.isfinite(number) else None


def _flatten(report: Any) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for name, value in report._asdict().items():
        line |= _flatten(value) if isinstance(value, tuple) else {name: _plain(value)}
    return line


def figures(
    report: Any, tally: Tally, window: list[list[float]], standing: Standing, limits: Sequence[Limit], mixes: bool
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
        if mixes:
            line[f"multiplier/{limit.name}"] = _plain(standing.multipliers[index])
    line |= _flatten(report)
    if "outcome" in line:
        line["outcome"] = str(Outcome(line["outcome"]))
        tried = line["accepted_trial"] + 1 or len(line["trial_kls"])
        line["trial_gains"], line["trial_kls"] = line["trial_gains"][:tried], line["trial_kls"][:tried]
        line["accepted_trial"] = line["accepted_trial"] if line["accepted_trial"] >= 0 else None
    return line
