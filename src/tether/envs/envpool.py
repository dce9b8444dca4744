"""Adapts EnvPool's compiled simulators."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tether.envs import velocity
from tether.envs.board import Board
from tether.envs.costs import CostReader
from tether.envs.describe import describe
from tether.envs.environment import Environment
from tether.envs.source import Source
from tether.envs.vector import Vector
from tether.errors import TetherError, import_extra, nearest


def _task(source: Source) -> tuple[str, dict[str, Any]]:
    if not isinstance(source.given, str) or source.file:
        raise TetherError('EnvPool runs only its own tasks, by id. Use simulator="gymnasium" for this environment.')
    task = velocity.TASKS.get(source.given)
    name, known = task.robot if task else source.given, import_extra("envpool", "envpool").list_all_envs()
    if name not in known:
        raise TetherError(f"EnvPool has no task {name!r}.{nearest(name, known)}")
    # Without this, Humanoid-v4's contact forces differ from Gymnasium's.
    return name, {**({"post_constraint": True} if name == "Humanoid-v4" else {}), **source.arguments}


class _WithSpeedCost:
    """A pool that adds a velocity task's `info["cost"]`."""

    def __init__(self, pool: Any, task: velocity.Task) -> None:
        self._pool, self._task = pool, task
        self.reset, self.close = pool.reset, pool.close

    def step(self, actions: Any) -> tuple:
        *rest, info = self._pool.step(actions)
        return *rest, {**info, "cost": self._task.cost(info)}


class EnvPool(Vector):
    lingers = _same_step = False

    def __init__(self, source: Source, board: Board, costs: CostReader, cap: int | None, threads: int) -> None:
        self.board, self.costs, self._cap = board, costs, cap
        self._source, self._threads, self._vector = source, threads, None
        self._resetting = np.zeros(board.copies, bool)

    def close(self) -> None:
        if self._vector is not None:
            self._vector.close()

    def _reset_all(self) -> tuple[Any, Mapping]:
        # A pool takes seeds only when it is made.
        self.close()
        name, arguments = _task(self._source)
        seeds = [self.board.episode_seed(index) for index in range(self.board.copies)]
        pool = import_extra("envpool", "envpool").make_gymnasium(
            name, num_envs=len(seeds), num_threads=self._threads, seed=seeds, **arguments
        )
        task = velocity.TASKS.get(self._source.given)
        self._vector = _WithSpeedCost(pool, task) if task else pool
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return pool.reset()

    def _restart(self, which: np.ndarray) -> None:
        observation, info = self._vector.reset(np.flatnonzero(which).astype(np.int32))
        for leaf, part in zip(self.board.spaces.observation, self.board.current.parts, strict=True):
            part[info["env_id"]] = leaf.pick(observation, batch=(int(which.sum()),))


class PooledEnvironment(Environment):
    takes_workers = follows_seed = True

    def _inspect(self) -> None:
        name, arguments = _task(self.source)
        try:
            spec = import_extra("envpool", "envpool").make_spec(name, **arguments)
        except (TypeError, ValueError) as error:
            raise TetherError(f"EnvPool's {name} does not take these arguments: {error}") from error
        # EnvPool gives its float32 boxes float64 bounds, and Gymnasium warns of each.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.spaces = describe(spec.gymnasium_observation_space, spec.gymnasium_action_space)

    def _simulator(self, copies: int, workers: int) -> EnvPool:
        return EnvPool(self.source, *self._board(copies), self.cap, threads=workers + 1)
