"""Keeps the steps that a batch plays."""

import jax
import numpy as np

from tether.envs.batch import Batch
from tether.experience.rollout import take
from tether.experience.steps import Steps, joined
from tether.spaces import Observation

# So many small arrays are joined into one, which takes far less memory.
_LOOSE = 1024


class Tape:
    def __init__(self) -> None:
        self._parts, self._loose = list[Steps](), 0
        self._places = list[tuple[int, int]]()  # each step's episode, and its number in that episode

    def before(self, batch: Batch) -> None:
        self._seen: Observation = jax.tree.map(np.copy, batch.board.current)
        self._episodes = batch.board.episode_numbers()

    def after(self, batch: Batch) -> None:
        board = batch.board
        rows = np.flatnonzero(board.active & board.real)
        whole = Steps(self._seen, board.actions, board.signals, board.terminated, board.truncated, board.reached)
        self._parts.append(take(whole, rows))
        self._places += zip(self._episodes[rows].tolist(), board.age[rows].tolist(), strict=True)
        self._loose = (self._loose + 1) % _LOOSE
        if not self._loose:
            self._parts[-_LOOSE:] = [joined(self._parts[-_LOOSE:])]

    def __len__(self) -> int:
        return len(self._places)

    def steps(self, closed: bool = True) -> Steps:
        """Unless they are `closed`, episodes that were broken off have no mark at their ends."""
        episodes, ages = np.transpose(self._places)
        order = np.argsort(episodes, kind="stable")
        steps = take(joined(self._parts), order)
        last = np.append(ages[order][1:] == 1, True)
        return steps._replace(truncated=steps.truncated | (closed & last & ~steps.terminated))
