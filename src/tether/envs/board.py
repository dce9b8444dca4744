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


class Board:
    """All its arrays lie in one block, of as many bytes as `memory` is asked for."""

    def __init__(self, spaces: Spaces, copies: int, signals: int, memory: Callable[[int], Any] = bytearray) -> None:
        self.spaces, self.copies, self._signals = spaces, copies, signals
        self._raw = np.asarray(memoryview(memory(self._lay_out(None, copies))))
        self._lay_out(self._raw, copies)

    def _lay_out(self, raw: np.ndarray | None, copies: int, rows: slice = slice(None)) -> int:
        used, spaces = 0, self.spaces

        def carve(shape: tuple[int, ...], dtype: Any, own: slice = rows) -> Any:
            nonlocal used
            start, size = used, math.prod(shape) * np.dtype(dtype).itemsize
            used += -(-size // 64) * 64
            return None if raw is None else raw[start : start + size].view(dtype).reshape(shape)[own]

        # Written by the batch.
        self.actions = tuple(carve((copies, *leaf.shape), leaf.dtype) for leaf in spaces.actions.leaves)
        self.active = carve((copies,), bool)  # a simulator may skip the rest
        self.age = carve((copies,), np.int64)  # the step's number in its episode, from 1
        self.totals = carve((copies, self._signals), np.float64)  # the episode's sums, this step included
        self.seeds = carve((copies,), np.int64)  # each copy's own, for the stream of episodes being played
        self.episode = carve((copies,), np.int64)  # the batch sets it at a reset; the simulator counts on
        self.stride = carve((copies,), np.int64)  # this and `offset` number the episodes; see `episode_numbers`
        self.offset = carve((copies,), np.int64)
        self.judging = carve((1,), bool, slice(1))  # asks for `overlooked`
        self.last_step = carve((1,), np.int64, slice(1))  # each share gives up its stretch once it has made it
        self.ended = carve((copies,), bool)  # by a real step
        self.attempt = carve((copies,), np.int64)  # how often this episode was lost; the batch clears it at a reset
        # Written by the simulator.
        self.reached = spaces.blank((copies,), carve)  # where the step led, even if the episode ended there
        self.current = spaces.blank((copies,), carve)  # what to act on next
        self.signals = carve((copies, self._signals), np.float64)
        self.values = carve((copies, self._signals), np.float64)  # each cost as the user defined it; see `Cost.value`
        self.overlooked = carve((copies, self._signals), np.float64)  # where an episode ended; see `Cost.overlooked`
        self.terminated = carve((copies,), bool)
        self.truncated = carve((copies,), bool)
        self.real = carve((copies,), bool)  # false where the copy was skipped, or spent the step on a reset
        self.lost = carve((copies,), bool)  # the copy failed in this step, and has begun another episode
        self.failures = carve((copies, 2), np.int64)  # all so far: those that were made good, and those that were not
        return used

    def part(self, rows: range) -> "Board":
        """A view of some of its copies."""
        part = copy.copy(self)
        part.copies = len(rows)
        part._lay_out(self._raw, self.copies, slice(rows.start, rows.stop))
        return part

    def episode_numbers(self, copies: Any = slice(None)) -> Any:
        """The number of each copy's episode in its stream of seeds. Copies that share a stream take turns in it."""
        return self.episode[copies] * self.stride[copies] + self.offset[copies]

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
        for leaf, part in zip(self.spaces.observation, self.reached.parts, strict=True):
            if leaf.kind == "choice":
                part[ended] = np.clip(part[ended], *leaf.bounds)
            elif leaf.faults(part[ended]) is not None:
                part[ended] = np.where(self.terminated[ended].reshape(-1, *[1] * len(leaf.shape)), 0, part[ended])

    def carry_over(self, rows: Any) -> None:
        for current, reached in zip(self.current.arrays, self.reached.arrays, strict=True):
            current[rows] = reached[rows]


class Returned(NamedTuple):
    """What one copy's last reset or step gave, before the observation was rounded for the board."""

    observation: Any
    info: Mapping


class Simulator(Protocol):
    """Steps the copies on a board, and starts a new episode wherever one ends."""

    board: Board
    costs: CostReader
    # Whether an episode's seed and actions are enough to play it again.
    replayable: bool
    # Whether an episode that it starts by itself gets its own seed.
    seeds_every_episode: bool
    # Whether a copy stays at its last observation for a step, before its next episode starts.
    lingers: bool

    @property
    def busy(self) -> str | int:
        """The copy that it is stepping just now, or words for what it waits on."""

    def returned(self, copy: int, with_info: bool) -> Returned:
        """What that copy is to act on next. Unless it is asked for, the info may be left empty."""

    def reset(self) -> None: ...
    def step(self) -> None: ...
    def close(self) -> None: ...


def whereabouts(simulator: Simulator, first_copy: int = 0) -> str:
    busy = simulator.busy
    if isinstance(busy, str):
        return busy
    return f"copy {first_copy + busy}, at step {simulator.board.age[busy]} of its episode,"
