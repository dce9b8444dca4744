"""Plays a stretch of steps on a batch, or on one process's share of it, and records them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.plain_actor import InBlocks, PlainActor
from tether.spaces import Observation

# A lone copy's episode may never end, so its turn does.
_LONGEST_TURN = 1024

Act = Callable[[Observation, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def acts_greedily(turn: Any) -> Any:
    """One turn in four shows what the greedy policy spends, and the rest explore. A copy's first turn is its number."""
    return turn % 4 == 1


class Steps(NamedTuple):
    """As in a rollout, but that some may not be `real`."""

    observation: Observation
    memory: np.ndarray
    action: np.ndarray
    signals: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation
    age: np.ndarray
    totals: np.ndarray
    greedy: np.ndarray
    real: np.ndarray


class Played(NamedTuple):
    """`steps` is None if it was stopped before its end. `made` is how many were real, either way."""

    steps: Steps | None
    made: int
    memory: np.ndarray


class Stretch(NamedTuple):
    """One step for each row of `noise`, which is `[time, copy, number]`. With `calm`, some copies act on that instead.

    `rows` are the copies that it is for, of so many `copies`.
    """

    actor: PlainActor | Act
    squashed: bool
    memory: np.ndarray
    noise: np.ndarray
    calm: np.ndarray | None
    rows: range
    copies: int

    def share(self, rows: range) -> "Stretch":
        own = slice(rows.start, rows.stop)
        return self._replace(memory=self.memory[own], noise=np.ascontiguousarray(self.noise[:, own]), rows=rows)

    def play(self, batch: Batch, stop: Callable[[], Any]) -> Played:
        board, memory, count, spaces = batch.board, self.memory, 0, batch.spaces
        act = InBlocks(self.actor, self.rows, self.copies) if isinstance(self.actor, PlainActor) else self.actor
        steps, numbers = self._blank(batch), np.array(self.rows)
        before = list(zip(steps.observation.arrays, board.current.arrays, strict=True))
        after = list(zip(steps.next_observation.arrays, board.reached.arrays, strict=True))
        after += [
            (getattr(steps, x), getattr(board, x)) for x in ("signals", "terminated", "truncated", "age", "totals")
        ]
        for time, noise in enumerate(self.noise):
            if stop():
                return Played(None, count, memory)
            if self.calm is not None:
                turn = numbers if self.copies > 1 else board.age * ~batch.ended // _LONGEST_TURN
                steps.greedy[time] = greedy = acts_greedily(turn + board.episode)
                noise = np.where(greedy[:, None], self.calm, noise)
            for record, array in before:
                record[time] = array
            action, remembered = act(board.current, memory, noise)
            steps.action[time] = action
            batch.step(spaces.actions.for_environment(np.tanh(action) if self.squashed else action))
            for record, array in after:
                record[time] = array
            count += batch.real_steps
            if batch.real_steps < batch.copies:
                steps.real[time] = board.real
            if memory.size:
                steps.memory[time] = memory
                memory = np.where((batch.ended | ~board.real)[:, None], np.float32(0), remembered)
        return Played(steps, count, memory)

    def _blank(self, batch: Batch) -> Steps:
        shape, spaces, signals = self.noise.shape[:2], batch.spaces, batch.totals.shape[1]

        def array(*more: int, dtype: Any = np.float32) -> np.ndarray:
            return np.zeros(shape + more, dtype)

        return Steps(
            observation=spaces.blank(shape),
            memory=array(self.memory.shape[1]),
            action=array(spaces.actions.size),
            signals=array(signals),
            terminated=array(dtype=bool),
            truncated=array(dtype=bool),
            next_observation=spaces.blank(shape),
            age=array(dtype=np.int32),
            totals=array(signals),
            greedy=array(dtype=bool),
            real=~array(dtype=bool),
        )
