"""Recorded observations and actions as plain matrices, and the lagged values that regressions take from them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tether.spaces import Actions, Entries


class Recording(NamedTuple):
    """A row for each step, episode after episode. In an action, -1 and 1 are the bounds."""

    observed: Float[np.ndarray, "step entry"]
    action: Float[np.ndarray, "step actuator"]
    starts: Bool[np.ndarray, " step"]  # True at the first step of each episode

    @staticmethod
    def of(steps: Any, entries: Entries, actions: Actions) -> "Recording":
        """`steps` is a `RecordedSteps`."""
        return Recording(
            observed=entries.vector(steps.observation).astype(float),
            action=actions.encode(steps.action).astype(float),
            starts=steps.starts,
        )

    @property
    def episodes(self) -> list[np.ndarray]:
        """The rows of each episode."""
        return np.split(np.arange(len(self.starts)), np.flatnonzero(self.starts)[1:])

    @property
    def longest_episode(self) -> int:
        return max(len(rows) for rows in self.episodes)

    @property
    def moves(self) -> Float[np.ndarray, "step actuator"]:
        return self.changes(self.action)

    def changes(self, values: Float[np.ndarray, "step size"]) -> Float[np.ndarray, "step size"]:
        """Each row minus the one before it, and 0 at the start of an episode."""
        return np.where(self.starts[:, None], 0, np.diff(values, axis=0, prepend=values[:1]))

    def lagged(self, values: Float[np.ndarray, "step size"], lags: range) -> Float[np.ndarray, "step lag size"]:
        """For each step, the rows that came so many steps before it. They are 0 before its episode began."""
        rows = np.arange(len(values))
        first_rows = np.maximum.accumulate(rows * self.starts)
        earlier_rows = rows[:, None] - np.array(lags, int)
        is_in_episode = earlier_rows >= first_rows[:, None]
        return values[np.maximum(earlier_rows, 0)] * is_in_episode[..., None]

    def recent_sums(self, values: Float[np.ndarray, "step size"], steps: float) -> Float[np.ndarray, "step size"]:
        """The running sums within each episode, which forget with a time constant of `steps`."""
        sums = values
        # Each pass doubles the number of steps that a sum covers.
        for power in range(self.longest_episode.bit_length()):
            lag = 2**power
            sums = sums + np.exp(-lag / steps) * self.lagged(sums, range(lag, lag + 1))[:, 0]
        return sums


def windows(lags: int, growth: float) -> Float[np.ndarray, "lag window"]:
    """A matrix that sums the lags over consecutive windows, each `growth` times as long as the one before it."""
    edges = [0]
    length = 1.0
    while edges[-1] < lags:
        edges.append(edges[-1] + round(length))
        length *= growth
    # A last window that would be cut to under half of its length joins the one before it.
    if len(edges) > 2 and 2 * lags < edges[-1] + edges[-2]:
        del edges[-2]
    window_of_lag = np.searchsorted(edges, np.arange(lags), side="right") - 1
    return np.eye(len(edges) - 1)[window_of_lag]


def flat(array: np.ndarray) -> np.ndarray:
    """The array with one row for each step."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))
