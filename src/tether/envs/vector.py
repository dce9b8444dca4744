"""Steps a ready vector environment, and hides its way of resetting."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tether.envs.board import Board
from tether.envs.copies import mask_method, split_reset, split_step
from tether.envs.costs import CostReader
from tether.errors import TetherError, users_fault
from tether.spaces import Observation, nest


class InfoRow(Mapping):
    """One copy's view of a vector's info, which holds an array for each key and says in `_key` who gave it."""

    def __init__(self, info: Mapping, index: int | np.integer) -> None:
        self._info, self._index = info, index

    def __getitem__(self, key: str) -> Any:
        given = self._info.get(f"_{key}")
        if given is not None and not given[self._index]:
            raise KeyError(key)
        value = self._info[key]
        return InfoRow(value, self._index) if isinstance(value, Mapping) else value[self._index]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._info if not str(key).startswith("_") and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def has_mask_method(vector: Any) -> bool:
    base = vector.unwrapped
    if isinstance(base, AsyncVectorEnv):
        return all(base.call("has_wrapper_attr", "action_masks"))
    return mask_method(base.envs[0] if isinstance(base, SyncVectorEnv) else base) is not None


class Vector:
    replayable = False

    def __init__(self, vector: Any, board: Board, costs: CostReader, cap: int | None) -> None:
        self.board, self.costs, self._vector, self._cap = board, costs, vector, cap
        base = vector.unwrapped
        mode = getattr(base, "autoreset_mode", None) or vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._same_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        # Resetting just the copies that ended avoids the filler step. Without shared memory, Gymnasium's asynchronous
        # workers would still make one, and a wrapper or a native vector may not know the option.
        selective = type(vector) is SyncVectorEnv or (type(vector) is AsyncVectorEnv and vector.shared_memory)
        self._selective = selective or AutoresetMode(mode) == AutoresetMode.DISABLED
        self._ragged = not (self._selective or self._same_step)
        if cap and not self._selective:
            raise TetherError("this vector environment cannot reset one copy, so set the time limit where you make it.")
        self._resetting = np.zeros(board.copies, bool)
        self._mask_method = board.spaces.masked and has_mask_method(vector)
        self._keep_fractions(base)

    def reset(self) -> None:
        try:
            self._resetting[:] = False
            observation, info = self._reset_all()
            self._write(self.board.current, np.ones(self.board.copies, bool), observation, info)
        except Exception as error:
            raise users_fault("the vector environment failed in reset", error) from error

    def step(self) -> None:
        try:
            self._step()
        except (EOFError, ConnectionError) as error:
            raise users_fault("the vector environment failed", TetherError("one of its workers died.")) from error
        except Exception as error:
            raise users_fault("the vector environment failed in step", error) from error

    def close(self) -> None:
        vars(self._vector.unwrapped).pop("_add_info", None)

    def _step(self) -> None:
        board, spaces = self.board, self.board.spaces
        actions = [array.copy() for array in board.actions]
        observation, reward, terminated, truncated, info = split_step(
            self._vector.step(nest(spaces.actions.leaves, actions))
        )
        board.real[:] = ~self._resetting
        board.signals[:, 0], board.terminated[:], board.truncated[:] = reward, terminated, truncated
        reset_already = (board.terminated | board.truncated) & self._same_step
        if self._cap:
            board.truncated |= board.age == self._cap
        ended = board.terminated | board.truncated
        for index in np.flatnonzero(board.real) if self.costs.costs else ():
            before = action = None
            if self.costs.needs_observation:
                before = nest(spaces.observation, [part[index] for part in board.current.parts])
                action = nest(spaces.actions.leaves, [array[index] for array in actions])
            row = InfoRow(info["final_info"] if reset_already[index] else info, index)
            self.costs.read(board.signals[index], before, action, row)
        self._write(board.reached, slice(None), observation, info)
        board.carry_over(slice(None))
        if not np.count_nonzero(ended):
            self._resetting[:] = False
            return
        for index in np.flatnonzero(reset_already):
            for leaf, part in zip(spaces.observation, board.reached.parts, strict=True):
                part[index] = leaf.pick(info["final_obs"][index])
            if spaces.masked:
                board.reached.mask[index] = self._flat_mask(InfoRow(info["final_info"], index).get("action_mask"))
        board.episode += ended
        waiting = ended & ~reset_already
        if self._ragged:
            self._resetting = waiting
            if spaces.masked:
                board.current.mask[waiting] = True
        elif waiting.any():
            self._restart(waiting)

    def _reset_all(self) -> tuple[Any, Mapping]:
        seeds = [self.board.episode_seed(index) for index in range(self.board.copies)]
        listed = isinstance(self._vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return split_reset(self._vector.reset(seed=seeds if listed else seeds[0]))

    def _restart(self, which: np.ndarray) -> None:
        listed = isinstance(self._vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seeds = [self.board.episode_seed(i) if ended else None for i, ended in enumerate(which)] if listed else None
        observation, info = self._vector.reset(seed=seeds, options={"reset_mask": which.copy()})
        self._write(self.board.current, which, observation, info)

    def _write(self, into: Observation, rows: Any, observation: Any, info: Mapping) -> None:
        spaces, copies = self.board.spaces, self.board.copies
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            part[rows] = leaf.pick(observation, batch=(copies,))[rows]
        if spaces.masked:
            called = self._called_masks() if self._mask_method and "action_mask" not in info else None
            for index in np.arange(copies)[rows]:
                mask = InfoRow(info, index).get("action_mask") if called is None else called[index]
                into.mask[index] = self._flat_mask(mask)

    def _called_masks(self) -> Any:
        base = self._vector.unwrapped
        return base.call("action_masks") if isinstance(base, SyncVectorEnv | AsyncVectorEnv) else base.action_masks()

    def _flat_mask(self, mask: Any) -> Any:
        return True if mask is None else self.board.spaces.actions.flatten_mask(mask)

    @staticmethod
    def _keep_fractions(base: Any) -> None:
        """Gymnasium gives an info array the type of the first copy's value, so costs 0 and 0.7 would become 0 and 0."""
        add_info = base._add_info

        def widen(value: Any) -> Any:
            whole = (
                isinstance(value, int | np.integer | np.bool_ | np.ndarray) and np.asarray(value).dtype.kind in "biu"
            )
            return np.asarray(value, float)[()] if whole and np.size(value) == 1 else value

        def add_as_floats(infos: dict, info: dict, index: int) -> dict:
            return add_info(infos, {k: v if k == "final_obs" else widen(v) for k, v in info.items()}, index)

        base._add_info = add_as_floats
