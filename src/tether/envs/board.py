"""The arrays through which a batch and its simulator talk. With workers, they lie in shared memory."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tether.envs.costs import CostReader
from tether.envs.seeds import derive
from tether.spaces import Observation, Spaces


class Board:
    def __init__(self, spaces: Spaces, copies: int, signals: int, allocate: Callable = np.zeros) -> None:
        self.spaces, self.copies = spaces, copies
        # Written by the batch.
        self.actions = tuple(allocate((copies, *leaf.shape), leaf.dtype) for leaf in spaces.actions.leaves)
        self.active = allocate((copies,), bool)  # a simulator may skip the rest
        self.age = allocate((copies,), np.int64)  # the step's number in its episode, from 1
        self.seeds = allocate((copies,), np.int64)  # each copy's own, for the stream of episodes being played
        self.episode = allocate((copies,), np.int64)  # the batch sets it at a reset; the simulator counts on
        # Written by the simulator.
        self.reached = spaces.blank((copies,), allocate)  # where the step led, even if the episode ended there
        self.current = spaces.blank((copies,), allocate)  # what to act on next
        self.signals = allocate((copies, signals), np.float64)
        self.terminated = allocate((copies,), bool)
        self.truncated = allocate((copies,), bool)
        self.real = allocate((copies,), bool)  # false where the copy was skipped, or spent the step on a reset

    def episode_seed(self, copy: int) -> int:
        return derive(self.seeds[copy], self.episode[copy])

    def carry_over(self, rows: Any) -> None:
        for current, reached in zip(arrays(self.current), arrays(self.reached), strict=True):
            current[rows] = reached[rows]


def arrays(observation: Observation) -> tuple[np.ndarray, ...]:
    return observation.parts if observation.mask is None else (*observation.parts, observation.mask)


class Carver:
    """Cuts arrays out of one buffer. Given none, it only counts the bytes that they need."""

    def __init__(self, buffer: Any = None) -> None:
        self._buffer, self.used = buffer, 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray | None:
        start = self.used
        self.used += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
        return None if self._buffer is None else np.ndarray(shape, dtype, self._buffer, start)


class Simulator(Protocol):
    """Steps the copies on a board, and starts a new episode wherever one ends."""

    board: Board
    costs: CostReader
    # Whether an episode's seed and actions are enough to play it again.
    replayable: bool
    # Whether some copies spend steps on resetting while the others go on.
    ragged: bool

    def reset(self) -> None: ...
    def step(self) -> None: ...
    def close(self) -> None: ...
