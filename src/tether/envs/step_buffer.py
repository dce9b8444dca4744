"""The arrays through which a batch and its simulator exchange each step, and the interface of a simulator."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.envs.costs import CostReader
from tether.envs.seeds import derive_seed
from tether.errors import RunFailed
from tether.spaces import Spaces

# A run ends once one environment has failed in more than this many episodes in a row.
_MAX_ATTEMPTS = 100
# One training episode in this many is a case, if the run was given any.
EPISODES_PER_CASE = 8
# Each array starts on a cache line of its own.
_ALIGNMENT_BYTES = 64


class StepBuffer:
    """The actions and the results of one step, with a row for each parallel environment.

    All the arrays are views of one block of memory, which `allocate(size)` provides. With workers, it is shared memory.
    `num_returns` is the number of columns for the reward and the costs: the reward is column 0.

    Attributes:
        training_cases: The seeds of some chosen episodes, which take the place of a share of those of training.
        cases: If it has any such seeds, they are played in turn in place of all others. Workers do not see this.
    """

    def __init__(
        self,
        spaces: Spaces,
        num_envs: int,
        num_returns: int,
        allocate: Callable[[int], Any] = bytearray,
        training_cases: Sequence[int] = (),
    ) -> None:
        self.training_cases = training_cases
        self.cases: Sequence[int] = ()
        self.spaces = spaces
        self.num_envs = num_envs
        self._num_returns = num_returns
        size = self._lay_out(None, num_envs)
        self._block = np.asarray(memoryview(allocate(size)))
        self._lay_out(self._block, num_envs)

    def _lay_out(self, block: np.ndarray | None, num_envs: int, rows: slice = slice(None)) -> int:
        """Set each array to a view of its `rows` in the block, and return the bytes used. With no block, only count."""
        used_bytes = 0

        def next_array(shape: tuple[int, ...], dtype: Any, rows: slice = rows) -> Any:
            nonlocal used_bytes
            start = used_bytes
            size = math.prod(shape) * np.dtype(dtype).itemsize
            used_bytes += math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            if block is None:
                return None
            return block[start : start + size].view(dtype).reshape(shape)[rows]

        per_env = (num_envs,)
        per_env_and_column = (num_envs, self._num_returns)

        # The batch writes the arrays from here to `attempt`. `actions` has one for each array of the action space.
        self.actions = tuple(next_array((num_envs, *leaf.shape), leaf.dtype) for leaf in self.spaces.actions.leaves)
        # Which environments to step. A simulator may skip the rest.
        self.active = next_array(per_env, bool)
        # The step's number in its episode, counted from 1.
        self.episode_step = next_array(per_env, np.int64)
        # The episode's sums of the reward and the costs, including this step.
        self.totals = next_array(per_env_and_column, np.float64)
        # The seed from which the seed of each of the environment's episodes is derived.
        self.seeds = next_array(per_env, np.int64)
        # The environment's count of episodes. The batch sets it at a reset, and the simulator increments it.
        self.episode = next_array(per_env, np.int64)
        # The episode's place in its sequence of seeds is episode * stride + offset.
        self.stride = next_array(per_env, np.int64)
        self.offset = next_array(per_env, np.int64)
        # How many consecutive places in the sequence have the same seed, so that several controllers can share it.
        self.repeats = next_array(per_env, np.int64)
        # One flag for all environments: whether the episodes are being evaluated, so that `uncounted` is needed.
        self.is_evaluating = next_array((1,), bool, slice(None))
        # One flag for all environments: whether the episodes train or select a policy, and so are not evidence.
        self.is_training = next_array((1,), bool, slice(None))
        # One number for all environments: the step after which each process stops playing its rollout segment.
        self.last_step = next_array((1,), np.int64, slice(None))
        # Whether a real transition ended the episode.
        self.ended = next_array(per_env, bool)
        # How many times this episode has been lost: abandoned because the environment failed.
        self.attempt = next_array(per_env, np.int64)

        # The simulator writes the rest.
        # The observation that the step led to, even if the episode ended there.
        self.next_observation = self.spaces.blank(per_env, next_array)
        # The observation to act on next. If the episode ended, this is the first of the next episode.
        self.current = self.spaces.blank(per_env, next_array)
        self.rewards_and_costs = next_array(per_env_and_column, np.float64)
        # Each cost as the user defined it, before it is clipped at 0 or compared with a bound. Column 0 is unused.
        self.values = next_array(per_env_and_column, np.float64)
        # In an evaluation, the largest margin so far in the episode of each cost that is a condition. Otherwise NaN.
        self.margins = next_array(per_env_and_column, np.float64)
        # The same for this step alone.
        self.step_margins = next_array(per_env_and_column, np.float64)
        # Where an episode ended, how much worse each cost may be than was counted. See `Cost.uncounted`.
        self.uncounted = next_array(per_env_and_column, np.float64)
        self.terminated = next_array(per_env, bool)
        self.truncated = next_array(per_env, bool)
        # Whether the step was a transition. It is false where the environment was skipped, or was only reset.
        self.real = next_array(per_env, bool)
        # Whether the environment failed in this step, and has begun another episode.
        self.lost = next_array(per_env, bool)
        # The failures so far. Column 0 counts those after which the episode was recovered, and column 1 the others.
        self.failures = next_array((num_envs, 2), np.int64)
        return used_bytes

    def view_of_rows(self, rows: range) -> "StepBuffer":
        """A step buffer for some of the environments, which shares its memory with this one."""
        view = copy.copy(self)
        view.num_envs = len(rows)
        view._lay_out(self._block, self.num_envs, slice(rows.start, rows.stop))
        return view

    def episode_numbers(self, rows: Any = slice(None)) -> Any:
        """Environments that share a sequence of seeds take turns in it."""
        return self.episode[rows] * self.stride[rows] + self.offset[rows]

    def episode_seed(self, env_index: int) -> int:
        """The seed of an environment's current episode. Each new attempt at a lost episode has a different seed."""
        seed = derive_seed(self.seeds[env_index], self.episode_numbers(env_index) // self.repeats[env_index])
        attempt = self.attempt[env_index]
        if attempt:
            return derive_seed(seed, attempt)
        if self.cases:
            return self.cases[self.episode_numbers(env_index) % len(self.cases)]
        choice, turn = divmod(seed, EPISODES_PER_CASE)
        if self.training_cases and self.is_training[0] and not turn:
            return self.training_cases[choice % len(self.training_cases)]
        return seed

    def lose(self, env_index: int) -> None:
        """Abandon the step of an environment that has failed, and its episode too."""
        self.lost[env_index] = True
        self.real[env_index] = False
        self.terminated[env_index] = False
        self.truncated[env_index] = False
        self.count_loss(env_index)

    def count_loss(self, env_index: int) -> None:
        """Count a lost episode. The next episode has the same number, and a different seed."""
        self.attempt[env_index] += 1
        self.failures[env_index, 1] += 1
        if self.attempt[env_index] > _MAX_ATTEMPTS:
            raise RunFailed(
                f"environment {env_index} failed in over {_MAX_ATTEMPTS} episodes running. Fix the environment."
            )

    def drop_placeholders(self, ended: Any) -> None:
        """Replace invalid final observations with valid ones, in the rows whose episodes have `ended`.

        Nothing is learned from a terminal observation, so an environment may give anything there, even NaN.
        A discrete clock may also pass its last value on the step that truncates the episode.
        """
        for leaf, part in zip(self.spaces.observation, self.next_observation.parts, strict=True):
            if leaf.kind == "choice":
                part[ended] = np.clip(part[ended], *leaf.bounds)
            elif leaf.faults(part[ended]) is not None:
                terminated = self.terminated[ended].reshape(-1, *[1] * len(leaf.shape))
                part[ended] = np.where(terminated, 0, part[ended])

    def carry_over(self, rows: Any) -> None:
        for current, next_observation in zip(self.current.arrays, self.next_observation.arrays, strict=True):
            current[rows] = next_observation[rows]


class RawOutput(NamedTuple):
    """What one environment's last reset or step gave, before the observation was cast to the step buffer's types."""

    observation: Any
    info: Mapping


class Simulator(Protocol):
    """Steps the environments of a step buffer, and starts a new episode wherever one ends."""

    step_buffer: StepBuffer
    costs: CostReader
    # Whether an episode's seed and actions are enough to play it again.
    replayable: bool
    # Whether each episode that the simulator starts by itself gets a seed of its own.
    seeds_every_episode: bool
    # Whether an environment stays at its last observation for one step, before its next episode starts.
    resets_on_next_step: bool

    @property
    def busy(self) -> str | int:
        """The index of the environment that is being stepped, or a description of what the simulator is waiting for."""

    def returned(self, env_index: int, with_info: bool, /) -> RawOutput:
        """The observation that an environment's next action is chosen from. The info may be empty unless asked for."""

    def reset(self) -> None: ...
    def step(self) -> None: ...
    def close(self) -> None: ...


def describe_current_call(simulator: Simulator, first_env_index: int = 0) -> str:
    """Say what a simulator is waiting for, as the subject of the warning about a stuck call."""
    busy = simulator.busy
    if isinstance(busy, str):
        return busy
    return f"environment {first_env_index + busy}, at step {simulator.step_buffer.episode_step[busy]} of its episode,"
