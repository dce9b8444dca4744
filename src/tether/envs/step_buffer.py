"""The arrays through which a batch and its simulator talk. With workers, they lie in shared memory."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.envs.costs import CostReader
from tether.envs.seeds import derive
from tether.errors import RunFailed
from tether.spaces import Spaces

_MOST_ATTEMPTS = 100


class StepBuffer:
    """All its arrays lie in one block, of as many bytes as `memory` is asked for."""

    def __init__(
        self, spaces: Spaces, num_envs: int, rewards_and_costs: int, memory: Callable[[int], Any] = bytearray
    ) -> None:
        self.spaces, self.num_envs, self._rewards_and_costs = spaces, num_envs, rewards_and_costs
        self._raw = np.asarray(memoryview(memory(self._lay_out(None, num_envs))))
        self._lay_out(self._raw, num_envs)

    def _lay_out(self, raw: np.ndarray | None, num_envs: int, rows: slice = slice(None)) -> int:
        used, spaces = 0, self.spaces

        def carve(shape: tuple[int, ...], dtype: Any, own: slice = rows) -> Any:
            nonlocal used
            start, size = used, math.prod(shape) * np.dtype(dtype).itemsize
            used += -(-size // 64) * 64
            return None if raw is None else raw[start : start + size].view(dtype).reshape(shape)[own]

        # Written by the batch.
        self.actions = tuple(carve((num_envs, *leaf.shape), leaf.dtype) for leaf in spaces.actions.leaves)
        self.active = carve((num_envs,), bool)  # a simulator may skip the rest
        self.episode_step = carve((num_envs,), np.int64)  # the step's number in its episode, from 1
        self.totals = carve((num_envs, self._rewards_and_costs), np.float64)  # the episode's sums, this step included
        self.seeds = carve((num_envs,), np.int64)  # each copy's own, for the stream of episodes being played
        self.episode = carve((num_envs,), np.int64)  # the batch sets it at a reset; the simulator counts on
        self.stride = carve((num_envs,), np.int64)  # this and `offset` number the episodes; see `episode_numbers`
        self.offset = carve((num_envs,), np.int64)
        self.judging = carve((1,), bool, slice(1))  # asks for `uncounted`
        self.last_step = carve((1,), np.int64, slice(1))  # each share gives up its stretch once it has made it
        self.ended = carve((num_envs,), bool)  # by a real step
        self.attempt = carve((num_envs,), np.int64)  # how often this episode was lost; the batch clears it at a reset
        # Written by the simulator.
        self.next_observation = spaces.blank((num_envs,), carve)  # where the step led, even if the episode ended there
        self.current = spaces.blank((num_envs,), carve)  # what to act on next
        self.rewards_and_costs = carve((num_envs, self._rewards_and_costs), np.float64)
        self.values = carve(
            (num_envs, self._rewards_and_costs), np.float64
        )  # each cost as the user defined it; see `Cost.value`
        self.uncounted = carve(
            (num_envs, self._rewards_and_costs), np.float64
        )  # where an episode ended; see `Cost.uncounted`
        self.terminated = carve((num_envs,), bool)
        self.truncated = carve((num_envs,), bool)
        self.real = carve((num_envs,), bool)  # false where the copy was skipped, or spent the step on a reset
        self.lost = carve((num_envs,), bool)  # the copy failed in this step, and has begun another episode
        self.failures = carve((num_envs, 2), np.int64)  # all so far: those that were made good, and those that were not
        return used

    def part(self, rows: range) -> "StepBuffer":
        """A view of some of its copies."""
        part = copy.copy(self)
        part.num_envs = len(rows)
        part._lay_out(self._raw, self.num_envs, slice(rows.start, rows.stop))
        return part

    def episode_numbers(self, num_envs: Any = slice(None)) -> Any:
        """The number of each copy's episode in its stream of seeds. Copies that share a stream take turns in it."""
        return self.episode[num_envs] * self.stride[num_envs] + self.offset[num_envs]

    def episode_seed(self, copy: int) -> int:
        seed = derive(self.seeds[copy], self.episode_numbers(copy))
        return derive(seed, self.attempt[copy]) if self.attempt[copy] else seed

    def lose(self, copy: int) -> None:
        """Gives up a copy's step, and with it the episode."""
        self.lost[copy], self.real[copy], self.terminated[copy], self.truncated[copy] = True, False, False, False
        self.count_loss(copy)

    def count_loss(self, copy: int) -> None:
        """The next episode has the number of the one that was lost, and another seed."""
        self.attempt[copy] += 1
        self.failures[copy, 1] += 1
        if self.attempt[copy] > _MOST_ATTEMPTS:
            raise RunFailed(f"copy {copy} failed in over {_MOST_ATTEMPTS} episodes running. Mend the environment.")

    def drop_placeholders(self, ended: Any) -> None:
        """Nothing is learned from a terminal observation, so it may be anything. A clock may also pass its last value
        as it truncates the episode.
        """
        for leaf, part in zip(self.spaces.observation, self.next_observation.parts, strict=True):
            if leaf.kind == "choice":
                part[ended] = np.clip(part[ended], *leaf.bounds)
            elif leaf.faults(part[ended]) is not None:
                part[ended] = np.where(self.terminated[ended].reshape(-1, *[1] * len(leaf.shape)), 0, part[ended])

    def carry_over(self, rows: Any) -> None:
        for current, reached in zip(self.current.arrays, self.next_observation.arrays, strict=True):
            current[rows] = reached[rows]


class RawOutput(NamedTuple):
    """What one copy's last reset or step gave, before the observation was rounded for the board."""

    observation: Any
    info: Mapping


class Simulator(Protocol):
    """Steps the copies on a board, and starts a new episode wherever one ends."""

    step_buffer: StepBuffer
    costs: CostReader
    # Whether an episode's seed and actions are enough to play it again.
    replayable: bool
    # Whether an episode that it starts by itself gets its own seed.
    seeds_every_episode: bool
    # Whether a copy stays at its last observation for a step, before its next episode starts.
    resets_on_next_step: bool

    @property
    def busy(self) -> str | int:
        """The copy that it is stepping just now, or words for what it waits on."""

    def returned(self, copy: int, with_info: bool) -> RawOutput:
        """What that copy is to act on next. Unless it is asked for, the info may be left empty."""

    def reset(self) -> None: ...
    def step(self) -> None: ...
    def close(self) -> None: ...


def whereabouts(simulator: Simulator, first_env_index: int = 0) -> str:
    busy = simulator.busy
    if isinstance(busy, str):
        return busy
    return f"copy {first_env_index + busy}, at step {simulator.step_buffer.episode_step[busy]} of its episode,"
