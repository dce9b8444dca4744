"""A controller as a NumPy program. This module does not import JAX, so a worker can hold one."""

import math
from typing import Any, NamedTuple

import numpy as np

from tether.policy.program import NumpyFunction, Program
from tether.spaces import Observation

# The most rows that `BlockwiseController` puts through one matrix product.
_BLOCK_HEIGHT = 16


class Decision(NamedTuple):
    """What a controller gives for one step. Each field is a vector, after any batch axes."""

    action: Any  # see `ControlStep`
    applied_action: Any
    next_memory: Any
    distribution: Any  # see `Distribution.flattened`


def given_arrays(observation: Observation, memory: Any, variates: Any) -> list[Any]:
    """The inputs of a step that are present, in the order in which a program takes them."""
    return [array for array in (*observation.parts, observation.mask, memory, variates) if array is not None]


class NumpyController:
    """Runs a program that was lowered from `Explorer.decide`, on a batch of one shape."""

    def __init__(self, program: Program, batch: tuple[int, ...]) -> None:
        self._function = NumpyFunction(program, batch)
        self._shapes = [(*batch, vector.size) for vector in program.inputs]

    def __call__(self, observation: Observation, memory: np.ndarray, variates: np.ndarray | None) -> Decision:
        return self.on_arrays(given_arrays(observation, memory, variates))

    def on_arrays(self, arrays: list[np.ndarray]) -> Decision:
        action, applied_action, next_memory, distribution = self._function(
            *map(np.ndarray.reshape, arrays, self._shapes)
        )
        # A stage may remember an input as it is, and the simulator will write over that array.
        return Decision(action, applied_action, next_memory.copy(), distribution)


class BlockwiseController:
    """Acts for some `rows` of a batch, and gives each the same bits that it would get beside any other rows.

    This makes a run independent of the number of workers. A matrix product may round a row differently according to
    its position and the matrix's height. So rows keep their positions in blocks of one height, which are padded.
    """

    def __init__(self, program: Program, rows: range, num_envs: int) -> None:
        height = min(num_envs, _BLOCK_HEIGHT)
        start = rows.start % height
        self._own_rows = slice(start, start + len(rows))
        block_count = math.ceil(self._own_rows.stop / height)
        self._row_count = block_count * height
        self._controller = NumpyController(program, (height,) if block_count == 1 else (block_count, height))
        self._is_one_whole_block = len(rows) == height and block_count == 1
        self._padded: list[np.ndarray] = []

    def __call__(self, observation: Observation, memory: np.ndarray, variates: np.ndarray) -> Decision:
        arrays = given_arrays(observation, memory, variates)
        if self._is_one_whole_block:
            return self._controller.on_arrays(arrays)
        if not self._padded:
            self._padded = [np.zeros((self._row_count, *array.shape[1:]), array.dtype) for array in arrays]
        for padded, array in zip(self._padded, arrays, strict=True):
            padded[self._own_rows] = array
        return Decision(*map(self._unpadded, self._controller.on_arrays(self._padded)))

    def _unpadded(self, array: np.ndarray) -> np.ndarray:
        rows = array if array.ndim == 2 else array.reshape(self._row_count, array.shape[-1])
        return rows[self._own_rows]
