"""Keeps the steps that a batch plays."""

import jax
import numpy as np

from tether.envs.batch import Batch
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps, concatenate
from tether.spaces import Observation

# So many small arrays are joined into one, which takes far less memory.
_LOOSE = 1024


class StepRecorder:
    def __init__(self) -> None:
        self._parts, self._loose = list[RecordedSteps](), 0
        self._places = list[tuple[int, int]]()  # each step's episode, and its number in that episode

    def before(self, batch: Batch) -> None:
        self._seen: Observation = jax.tree.map(np.copy, batch.step_buffer.current)
        self._episodes = batch.step_buffer.episode_numbers()

    def after(self, batch: Batch) -> None:
        step_buffer = batch.step_buffer
        rows = np.flatnonzero(step_buffer.active & step_buffer.real)
        whole = RecordedSteps(
            self._seen,
            step_buffer.actions,
            step_buffer.rewards_and_costs,
            step_buffer.terminated,
            step_buffer.truncated,
            step_buffer.next_observation,
        )
        self._parts.append(take(whole, rows))
        self._places += zip(self._episodes[rows].tolist(), step_buffer.episode_step[rows].tolist(), strict=True)
        self._loose = (self._loose + 1) % _LOOSE
        if not self._loose:
            self._parts[-_LOOSE:] = [concatenate(self._parts[-_LOOSE:])]

    def __len__(self) -> int:
        return len(self._places)

    def steps(self, closed: bool = True) -> RecordedSteps:
        """Unless they are `closed`, episodes that were broken off have no mark at their ends."""
        episodes, ages = np.transpose(self._places)
        order = np.argsort(episodes, kind="stable")
        steps = take(concatenate(self._parts), order)
        last = np.append(ages[order][1:] == 1, True)
        return steps._replace(truncated=steps.truncated | (closed & last & ~steps.terminated))
