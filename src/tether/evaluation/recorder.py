"""Records the transitions of a batch of parallel environments, for a log or for imitation."""

import jax
import numpy as np

from tether.envs.batch import Batch
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps, concatenate
from tether.spaces import Observation

# This many small chunks are merged into one, which takes far less memory.
_CHUNKS_PER_MERGE = 1024


class StepRecorder:
    """Keeps each step of the active environments that is `real`: a transition, and not only a reset."""

    def __init__(self) -> None:
        self._chunks: list[RecordedSteps] = []
        self._num_unmerged = 0
        # For each step, the number of its episode and its own number in that episode.
        self._episode_numbers: list[int] = []
        self._episode_steps: list[int] = []

    def before_step(self, batch: Batch) -> None:
        """Keep what the step will overwrite."""
        self._observation: Observation = jax.tree.map(np.copy, batch.step_buffer.current)
        self._current_episodes = batch.step_buffer.episode_numbers()

    def after_step(self, batch: Batch) -> None:
        step_buffer = batch.step_buffer
        rows = np.flatnonzero(step_buffer.active & step_buffer.real)
        all_rows = RecordedSteps(
            observation=self._observation,
            action=step_buffer.actions,
            rewards_and_costs=step_buffer.rewards_and_costs,
            terminated=step_buffer.terminated,
            truncated=step_buffer.truncated,
            next_observation=step_buffer.next_observation,
        )
        self._chunks.append(take(all_rows, rows))
        self._episode_numbers += self._current_episodes[rows].tolist()
        self._episode_steps += step_buffer.episode_step[rows].tolist()

        self._num_unmerged += 1
        if self._num_unmerged == _CHUNKS_PER_MERGE:
            self._chunks[-_CHUNKS_PER_MERGE:] = [concatenate(self._chunks[-_CHUNKS_PER_MERGE:])]
            self._num_unmerged = 0

    def __len__(self) -> int:
        return len(self._episode_steps)

    def steps(self, closed: bool = True) -> RecordedSteps:
        """Return the steps, episode after episode.

        Args:
            closed: Whether to mark the last step of an episode that was broken off as truncated.
        """
        order = np.argsort(self._episode_numbers, kind="stable")
        steps = take(concatenate(self._chunks), order)
        if not closed:
            return steps
        is_first = np.array(self._episode_steps)[order] == 1
        is_last = np.append(is_first[1:], True)
        return steps._replace(truncated=steps.truncated | (is_last & ~steps.terminated))
