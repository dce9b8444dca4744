"""Runs a controller for some consecutive steps, a segment, in a batch of parallel environments, and records them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.policy.numpy_controller import BlockwiseController, Decision
from tether.policy.program import Program
from tether.spaces import Observation

# One episode in this many shows what the deterministic policy costs, and the rest explore.
DETERMINISTIC_PERIOD = 4
# A lone environment's episode may never end, so it changes between exploring and not after this many steps.
_LONGEST_TURN = 1024


def acts_deterministically(turn: Any) -> Any:
    """A turn is an environment's index plus the number of its episode, so the environments take this role in turn."""
    return turn % DETERMINISTIC_PERIOD == 1


class SegmentSteps(NamedTuple):
    """Arrays with the axes [time, env]. A step is not `real` if the simulator spent it on a reset."""

    observation: Observation
    memory: np.ndarray
    action: np.ndarray
    applied_action: np.ndarray
    distribution: np.ndarray
    rewards_and_costs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation
    episode_step: np.ndarray
    totals: np.ndarray
    deterministic: np.ndarray
    real: np.ndarray


class SegmentResult(NamedTuple):
    """`steps` is None if the segment was stopped before its end."""

    steps: SegmentSteps | None
    real_step_count: int
    memory: np.ndarray


class Segment(NamedTuple):
    """One step for each row of `variates`. A worker process can run it if `controller` is a NumPy `Program`."""

    controller: Program | Callable[[Observation, np.ndarray, np.ndarray], Decision]
    memory: np.ndarray  # [env, size]
    variates: np.ndarray  # [time, env, variate]: the random numbers from which the actions are sampled
    deterministic_variates: np.ndarray | None  # if given, some environments act on these instead
    rows: range  # the indices of its environments in the whole batch
    num_envs: int  # in the whole batch

    @property
    def length(self) -> int:
        return len(self.variates)

    def share(self, rows: range) -> "Segment":
        """The part for some of its environments."""
        own = slice(rows.start, rows.stop)
        return self._replace(memory=self.memory[own], variates=np.ascontiguousarray(self.variates[:, own]), rows=rows)

    def play(self, batch: Batch, stop: Callable[[], Any]) -> SegmentResult:
        step_buffer = batch.step_buffer
        decide = self.controller
        if isinstance(decide, Program):
            decide = BlockwiseController(decide, self.rows, self.num_envs)
        steps = self._empty_steps(batch)
        # Each pair is an array of the record, and the array of the step buffer that is copied into it.
        copied_before = list(zip(steps.observation.arrays, step_buffer.current.arrays, strict=True))
        copied_after = [
            *zip(steps.next_observation.arrays, step_buffer.next_observation.arrays, strict=True),
            (steps.rewards_and_costs, step_buffer.rewards_and_costs),
            (steps.terminated, step_buffer.terminated),
            (steps.truncated, step_buffer.truncated),
            (steps.episode_step, step_buffer.episode_step),
            (steps.totals, step_buffer.totals),
        ]
        env_indices = np.array(self.rows)
        memory = self.memory
        real_step_count = 0
        for time, variates in enumerate(self.variates):
            if stop():
                return SegmentResult(None, real_step_count, memory)
            if self.deterministic_variates is not None:
                turn = env_indices if self.num_envs > 1 else step_buffer.episode_step * ~batch.ended // _LONGEST_TURN
                deterministic = acts_deterministically(turn + step_buffer.episode)
                steps.deterministic[time] = deterministic
                variates = np.where(deterministic[:, None], self.deterministic_variates, variates)
            for record, array in copied_before:
                record[time] = array
            decision = decide(step_buffer.current, memory, variates)
            steps.action[time] = decision.action
            steps.applied_action[time] = decision.applied_action
            steps.distribution[time] = decision.distribution
            batch.step(decision.applied_action)
            if batch.guard:
                steps.applied_action[time] = batch.guard.applied
                batch.guard.inform(decision.next_memory)
            for record, array in copied_after:
                record[time] = array
            real_step_count += batch.real_steps
            if batch.real_steps < batch.num_envs:
                steps.real[time] = step_buffer.real
            if memory.size:
                steps.memory[time] = memory
                starts_episode = batch.ended | ~step_buffer.real
                memory = np.where(starts_episode[:, None], np.float32(0), decision.next_memory)
        return SegmentResult(steps, real_step_count, memory)

    def _empty_steps(self, batch: Batch) -> SegmentSteps:
        shape = self.variates.shape[:2]
        actions = batch.spaces.actions
        num_returns = batch.totals.shape[1]

        def zeros(*entry_shape: int, dtype: Any = np.float32) -> np.ndarray:
            return np.zeros(shape + entry_shape, dtype)

        return SegmentSteps(
            observation=batch.spaces.blank(shape),
            memory=zeros(self.memory.shape[1]),
            action=zeros(actions.size),
            applied_action=zeros(actions.size),
            distribution=zeros(actions.continuous + actions.noise_size),
            rewards_and_costs=zeros(num_returns),
            terminated=zeros(dtype=bool),
            truncated=zeros(dtype=bool),
            next_observation=batch.spaces.blank(shape),
            episode_step=zeros(dtype=np.int32),
            totals=zeros(num_returns),
            deterministic=zeros(dtype=bool),
            real=np.ones(shape, bool),
        )
