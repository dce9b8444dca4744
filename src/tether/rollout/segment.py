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


def acts_deterministically(turn: Any) -> Any:
    """One turn in four shows what the greedy policy spends, and the rest explore. A copy's first turn is its number."""
    return turn % 4 == 1


class SegmentSteps(NamedTuple):
    """As in a rollout, but that some may not be `real`."""

    observation: Observation
    memory: np.ndarray
    action: np.ndarray
    rewards_and_costs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation
    episode_step: np.ndarray
    totals: np.ndarray
    deterministic: np.ndarray
    real: np.ndarray


class SegmentResult(NamedTuple):
    """`steps` is None if it was stopped before its end. `made` is how many were real, either way."""

    steps: SegmentSteps | None
    made: int
    memory: np.ndarray


class Segment(NamedTuple):
    """One step for each row of `noise`, which is `[time, copy, number]`. With `calm`, some copies act on that instead.

    `rows` are the copies that it is for, of so many `num_envs`.
    """

    actor: PlainActor | Act
    squashed: bool
    memory: np.ndarray
    noise: np.ndarray
    calm: np.ndarray | None
    rows: range
    num_envs: int

    def share(self, rows: range) -> "Segment":
        own = slice(rows.start, rows.stop)
        return self._replace(memory=self.memory[own], noise=np.ascontiguousarray(self.noise[:, own]), rows=rows)

    def play(self, batch: Batch, stop: Callable[[], Any]) -> SegmentResult:
        step_buffer, memory, count, spaces = batch.step_buffer, self.memory, 0, batch.spaces
        act = InBlocks(self.actor, self.rows, self.num_envs) if isinstance(self.actor, PlainActor) else self.actor
        steps, numbers = self._blank(batch), np.array(self.rows)
        before = list(zip(steps.observation.arrays, step_buffer.current.arrays, strict=True))
        after = list(zip(steps.next_observation.arrays, step_buffer.next_observation.arrays, strict=True))
        after += [
            (getattr(steps, x), getattr(step_buffer, x))
            for x in ("rewards_and_costs", "terminated", "truncated", "episode_step", "totals")
        ]
        for time, noise in enumerate(self.noise):
            if stop():
                return SegmentResult(None, count, memory)
            if self.calm is not None:
                turn = numbers if self.num_envs > 1 else step_buffer.episode_step * ~batch.ended // _LONGEST_TURN
                steps.deterministic[time] = deterministic = acts_deterministically(turn + step_buffer.episode)
                noise = np.where(deterministic[:, None], self.calm, noise)
            for record, array in before:
                record[time] = array
            action, remembered = act(step_buffer.current, memory, noise)
            steps.action[time] = action
            batch.step(spaces.actions.for_environment(np.tanh(action) if self.squashed else action))
            for record, array in after:
                record[time] = array
            count += batch.real_steps
            if batch.real_steps < batch.num_envs:
                steps.real[time] = step_buffer.real
            if memory.size:
                steps.memory[time] = memory
                memory = np.where((batch.ended | ~step_buffer.real)[:, None], np.float32(0), remembered)
        return SegmentResult(steps, count, memory)

    def _blank(self, batch: Batch) -> SegmentSteps:
        shape, spaces, rewards_and_costs = self.noise.shape[:2], batch.spaces, batch.totals.shape[1]

        def array(*more: int, dtype: Any = np.float32) -> np.ndarray:
            return np.zeros(shape + more, dtype)

        return SegmentSteps(
            observation=spaces.blank(shape),
            memory=array(self.memory.shape[1]),
            action=array(spaces.actions.size),
            rewards_and_costs=array(rewards_and_costs),
            terminated=array(dtype=bool),
            truncated=array(dtype=bool),
            next_observation=spaces.blank(shape),
            episode_step=array(dtype=np.int32),
            totals=array(rewards_and_costs),
            deterministic=array(dtype=bool),
            real=~array(dtype=bool),
        )
