"""Steps that were recorded before training: from a controller on the simulator, or from a plant's log."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from tether.spaces import Observation

Rows = TypeVar("Rows")


class RecordedSteps(NamedTuple):
    """A row for each step, episode after episode. An episode that was broken off is `truncated` there."""

    observation: Observation
    action: tuple[np.ndarray, ...]  # as the environment took it: one for each array of a nested action space
    rewards_and_costs: np.ndarray  # [step, column]: the reward, then each cost; NaN where it is not known
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation

    @property
    def starts(self) -> np.ndarray:
        return np.append(True, self.terminated | self.truncated)[:-1]

    @property
    def episode_step(self) -> np.ndarray:
        """Each step's number in its episode, from 1."""
        rows = np.arange(len(self.rewards_and_costs))
        return 1 + rows - np.maximum.accumulate(rows * self.starts)


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Join records of the same type along their first axis."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
