"""The results of whole episodes, as selection, verdicts and comparisons read them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tether.evaluation.compiled_episodes import Played
from tether.evaluation.cost_traces import CostTrace
from tether.limits.limit import Limit
from tether.limits.overspending import count_breaches
from tether.policy.guard import CHARGE


class Episodes(NamedTuple):
    """The results of some episodes. Each array has a row for each episode.

    On an axis called `column`, the reward is at 0 and the cost of limit i is at 1 + i.
    """

    totals: np.ndarray  # [episode, column]: the sums over the episode
    lengths: np.ndarray
    cut: np.ndarray  # whether the episode was cut off before it had ended
    uncounted: np.ndarray  # [episode, column]: how much cost the state that ended the episode may add to the count
    traces: np.ndarray  # [episode, field of `CostTrace`, column]
    margins: np.ndarray  # [episode, column]: the largest margin of a cost that is a condition, and otherwise NaN
    numbers: np.ndarray  # the episode's index in its `Stream`, the sequence of seeds that serves one purpose
    env_indices: np.ndarray  # which of the parallel environments played the episode
    turns: np.ndarray  # how many of the stream's episodes come before this one in that environment
    first_observation_hashes: np.ndarray
    failures: np.ndarray  # [episode, 2]: that environment's failures since its previous episode: 0 recovered, 1 lost
    interventions: np.ndarray  # the number of steps in which a guard acted

    @staticmethod
    def concatenate(parts: Iterable["Episodes"]) -> "Episodes":
        return Episodes._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))

    @staticmethod
    def of_played(played: Played, numbers: np.ndarray, num_envs: int) -> "Episodes":
        """Compiled episodes, as if that many environments had taken turns to play them."""
        turns, env_indices = np.divmod(numbers, num_envs)
        return Episodes(
            totals=played.totals,
            lengths=played.lengths,
            cut=np.zeros(len(numbers), bool),
            uncounted=played.uncounted,
            traces=played.traces,
            margins=played.margins,
            numbers=numbers,
            env_indices=env_indices,
            turns=turns,
            first_observation_hashes=played.first_observation_hashes,
            failures=np.zeros((len(numbers), 2), int),
            interventions=played.interventions,
        )

    @property
    def num_episodes(self) -> int:
        return len(self.lengths)

    @property
    def charged_returns(self) -> np.ndarray:
        """The returns, less a charge for each step in which a guard acted. Training ranks policies by these."""
        charge = CHARGE * np.abs(self.returns).sum() / max(self.lengths.sum(), 1)
        return self.returns - charge * self.interventions

    @property
    def returns(self) -> np.ndarray:
        return self.totals[:, 0]

    @property
    def num_lost(self) -> int:
        """How many other episodes could not be finished, because their environment failed."""
        return int(self.failures[:, 1].sum())

    @property
    def trace(self) -> CostTrace:
        return CostTrace._make(self.traces.swapaxes(0, 1))

    def breaches(self, limits: Sequence[Limit]) -> np.ndarray:
        """A row for each limit: [episodes, those beyond its bound, their summed excess]."""
        whole = count_breaches(limits, self.totals, self.lengths, ~self.cut, whole=True)
        return whole + count_breaches(limits, self.totals, self.lengths, self.cut, whole=False)

    def followed_by(self, more: "Episodes") -> "Episodes":
        return Episodes.concatenate([self, more])

    def take(self, rows: np.ndarray) -> "Episodes":
        return Episodes._make(array[rows] for array in self)
