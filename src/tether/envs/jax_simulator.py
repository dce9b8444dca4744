"""Adapts a JAX environment. Training runs it in compiled rollouts, and judging one step at a time."""

import jax
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled
from tether.envs.board import Board, Returned
from tether.envs.collector import Collecting, Collector
from tether.envs.compiled_collector import CompiledCollector
from tether.envs.costs import CostReader
from tether.envs.environment import Environment
from tether.envs.jax_env import JaxEnv, Situation, Transition, is_key
from tether.envs.playground import DIVERGED, Playground
from tether.spaces import Observation, nest

_JUDGING_COPIES = 64


class JaxEnvironment(Environment):
    follows_seed = compiled = True

    def _inspect(self) -> None:
        self._env = JaxEnv(self.made, self.costs, self.cap, self.name)
        self.spaces = self._env.spaces
        if isinstance(self.made, Playground):
            self.critic_only = self.made.critic_only

    def _own_time_limit(self) -> int | None:
        return self._env.time_limit and int(self._env.time_limit)

    def _simulator(self, copies: int, workers: int) -> "JaxSimulator":
        return JaxSimulator(self._env, *self._board(copies))

    def collector(self, asked: Collecting) -> Collector:
        return CompiledCollector(self._env, lambda: self.open(min(asked.shape[1], _JUDGING_COPIES)), asked)

    def check_costs(self) -> None:
        """Tracing its step has read them all."""


class JaxSimulator:
    replayable = seeds_every_episode = lingers = False
    busy: str | int = "the JAX environment"

    def __init__(self, env: JaxEnv, board: Board, costs: CostReader) -> None:
        self.board, self.costs = board, costs

        # Each copy has a key of its own, so that an episode depends on nothing but its seed.
        def step(key: Array, situation: Situation, actions: tuple) -> tuple[Array, Situation, Transition]:
            key, now = jax.random.split(key)
            return key, *env.step(now, situation, actions, judging=True)

        def reset(seed: Array) -> tuple[Array, Situation]:
            key, now = jax.random.split(jax.random.key(seed))
            return key, env.reset(now)

        self._step = Compiled(lambda keys, situations, actions: jax.vmap(step)(keys, situations, actions))
        self._reset = Compiled(lambda seeds: jax.vmap(reset)(seeds))

    def returned(self, copy: int, with_info: bool) -> Returned:
        board = self.board
        observation = nest(board.spaces.observation, [part[copy] for part in board.current.parts])
        # A JAX environment's reset has no info.
        if not with_info or board.age[copy] == 0 or board.ended[copy]:
            return Returned(observation, {})
        info = jax.tree.map(lambda rows: rows[copy] if is_key(rows) else np.asarray(rows)[copy], self._info)
        return Returned(observation, info)

    def reset(self) -> None:
        seeds = np.array([self.board.episode_seed(copy) for copy in range(self.board.copies)], np.int32)
        self._keys, self._situations = self._reset(seeds)
        _copy(self._situations.observation, self.board.current)

    def step(self) -> None:
        board = self.board
        actions = tuple(part.astype(jax.dtypes.canonicalize_dtype(part.dtype)) for part in board.actions)
        self._keys, self._situations, transition = self._step(self._keys, self._situations, actions)
        _copy(self._situations.observation, board.current)
        _copy(transition.reached, board.reached)
        for name in ("signals", "terminated", "truncated", "values", "overlooked"):
            getattr(board, name)[:] = getattr(transition, name)
        board.real[:] = True
        self._info = transition.info
        if DIVERGED in self._info:
            # The episode's last numbers were made up, so it counts as one that could not be finished.
            board.failures[:, 1] += np.asarray(self._info[DIVERGED]) & board.active

    def close(self) -> None:
        """There is nothing to release."""


def _copy(observation: Observation, into: Observation) -> None:
    for target, array in zip(into.arrays, observation.arrays, strict=True):
        target[...] = array
