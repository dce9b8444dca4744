"""Turns what an update reports into one line of metrics: a flat dictionary of plain numbers.

Along the axis `column`, the reward is at 0 and the cost of limit `i` is at `1 + i`. A breach is one episode whose own
cost is beyond a limit's bound. A violation is how far an estimated cost is beyond its training target.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from tether.algorithms.contract import Report
from tether.limits.limit import Limit
from tether.limits.objective import Objective
from tether.limits.overspending import count_breaches
from tether.limits.targets import cost_status
from tether.rollout.record import Rollout

VERSION = 1
# The recent return is the mean over the newest updates that together hold at least this many episodes.
RECENT_EPISODES = 20

# For each of those updates, oldest first: [the number of episodes that ended, the sum of their returns].
RecentWindow = list[list[float]]


class EpisodeTotals(NamedTuple):
    """Sums over the episodes that ended in one rollout."""

    episodes: Int[Any, ""]
    steps: Int[Any, ""]
    rewards_and_costs: Float[Any, " column"]
    breaches: Float[Any, "limit 3"]  # for each limit: [episodes, breaches, their summed excess over the bound]
    unfinished_breaches: Float[Any, "limit 3"]  # the same, for the episodes still going on at the rollout's end

    @staticmethod
    def of(rollout: Rollout, limits: Sequence[Limit]) -> "EpisodeTotals":
        ended = rollout.ended
        # The last two arguments say which episodes to count, and whether those are complete. Row -1 is the last step.
        breaches = count_breaches(limits, rollout.totals, rollout.episode_step, ended, True)
        unfinished_breaches = count_breaches(limits, rollout.totals[-1], rollout.episode_step[-1], ~ended[-1], False)
        return EpisodeTotals(
            episodes=ended.sum(),
            steps=(ended * rollout.episode_step).sum(),
            rewards_and_costs=(ended[..., None] * rollout.totals).sum((0, 1)),
            breaches=breaches,
            unfinished_breaches=unfinished_breaches,
        )


class RunningEstimates(NamedTuple):
    """The running estimates of the return and the costs of the policy that collected a rollout.

    `costs` and `targets` are in the user's units. A violation is (cost - target) / scale, and has no units.
    """

    reward: Float[Any, ""]  # the return of an episode
    return_std: Float[Any, ""]
    costs: Float[Any, " limit"]
    targets: Float[Any, " limit"]  # the training targets, each a little inside its limit
    violations: Float[Any, " limit"]  # NaN while the cost is unknown
    multipliers: Float[Any, " limit"] | None  # None unless the constraint method has Lagrange multipliers

    @staticmethod
    def of(objective: Objective) -> "RunningEstimates":
        estimate = objective.estimator.estimate
        status = cost_status(objective.estimator)
        return RunningEstimates(
            reward=estimate.rate[0] * estimate.length,  # the mean reward per step, times the length of an episode
            return_std=estimate.variance[0] ** 0.5,
            costs=status.costs,
            targets=status.targets,
            violations=jnp.where(jnp.isnan(status.costs), jnp.nan, status.violations),
            multipliers=objective.enforcement.multipliers,
        )


def advance_window(window: RecentWindow, totals: EpisodeTotals) -> RecentWindow:
    """Add a rollout's episodes to the window, and drop the oldest updates that it no longer needs."""
    if totals.episodes:
        window = [*window, [int(totals.episodes), float(totals.rewards_and_costs[0])]]
    while count_episodes(window[1:]) >= RECENT_EPISODES:
        window = window[1:]
    return window


def count_episodes(window: RecentWindow) -> float:
    return sum(episodes for episodes, _ in window)


def recent_return(window: RecentWindow) -> float | None:
    episodes = count_episodes(window)
    if not episodes:
        return None
    return _json_value(sum(summed_return for _, summed_return in window) / episodes)


def learning_metrics(
    report: Report, totals: EpisodeTotals, window: RecentWindow, estimates: RunningEstimates, limits: Sequence[Limit]
) -> dict[str, Any]:
    """One update's metrics of the episodes, the limits and the algorithm, under their documented names."""
    episodes = int(totals.episodes)

    def per_episode(total: Any) -> float | None:
        return _json_value(total / episodes) if episodes else None

    line: dict[str, Any] = {
        "episodes": episodes,
        "return": per_episode(totals.rewards_and_costs[0]),
        "recent_return": recent_return(window),
        "episode_length": per_episode(int(totals.steps)),
    }
    for index, limit in enumerate(limits):
        _, broken_episodes, _ = totals.breaches[index]
        line[f"cost/{limit.name}"] = _json_value(estimates.costs[index])
        line[f"limit/{limit.name}"] = limit.level  # the stated chance, or else the bound
        line[f"aim/{limit.name}"] = _json_value(estimates.targets[index])  # "aim" is the training target
        line[f"episode_cost/{limit.name}"] = per_episode(totals.rewards_and_costs[1 + index])
        line[f"broken/{limit.name}"] = int(broken_episodes)  # the number of breaches
        if estimates.multipliers is not None:
            line[f"multiplier/{limit.name}"] = _json_value(estimates.multipliers[index])
    return line | {name: _json_value(value) for name, value in report.figures().items()}


def _json_value(value: Any) -> Any:
    """Convert NumPy's numbers to Python's. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
