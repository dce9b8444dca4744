"""Adapts a JAX environment. Training runs it in compiled rollouts, and judging one step at a time."""

import jax
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled
from tether.envs.adapters.jax_env import EnvState, JaxEnv, Transition, is_key
from tether.envs.adapters.playground import DIVERGED, Playground
from tether.envs.costs import CostReader
from tether.envs.environment import Environment
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.spaces import Observation, nest


class JaxEnvironment(Environment):
    follows_seed = compiled = True

    def _inspect(self) -> None:
        self.jax_env = JaxEnv(self.made, self.costs, self.cap, self.name)
        self.spaces = self.jax_env.spaces
        if isinstance(self.made, Playground):
            self.critic_only = self.made.critic_only

    def _own_time_limit(self) -> int | None:
        return self.jax_env.time_limit and int(self.jax_env.time_limit)

    def _simulator(self, num_envs: int, workers: int) -> "JaxSimulator":
        return JaxSimulator(self.jax_env, *self._step_buffer(num_envs))

    def check_costs(self) -> None:
        """Tracing its step has read them all."""


class JaxSimulator:
    replayable = seeds_every_episode = resets_on_next_step = False
    busy: str | int = "the JAX environment"

    def __init__(self, env: JaxEnv, step_buffer: StepBuffer, costs: CostReader) -> None:
        self.step_buffer, self.costs = step_buffer, costs

        # Each copy has a key of its own, so that an episode depends on nothing but its seed.
        def step(key: Array, situation: EnvState, actions: tuple) -> tuple[Array, EnvState, Transition]:
            key, now = jax.random.split(key)
            return key, *env.step(now, situation, actions, judging=True)

        def reset(seed: Array) -> tuple[Array, EnvState]:
            key, now = jax.random.split(jax.random.key(seed))
            return key, env.reset(now)

        self._step = Compiled(lambda keys, situations, actions: jax.vmap(step)(keys, situations, actions))
        self._reset = Compiled(lambda seeds: jax.vmap(reset)(seeds))

    def returned(self, copy: int, with_info: bool) -> RawOutput:
        step_buffer = self.step_buffer
        observation = nest(step_buffer.spaces.observation, [part[copy] for part in step_buffer.current.parts])
        # A JAX environment's reset has no info.
        if not with_info or step_buffer.episode_step[copy] == 0 or step_buffer.ended[copy]:
            return RawOutput(observation, {})
        info = jax.tree.map(lambda rows: rows[copy] if is_key(rows) else np.asarray(rows)[copy], self._info)
        return RawOutput(observation, info)

    def reset(self) -> None:
        seeds = np.array([self.step_buffer.episode_seed(copy) for copy in range(self.step_buffer.num_envs)], np.int32)
        self._keys, self._situations = self._reset(seeds)
        _copy(self._situations.observation, self.step_buffer.current)

    def step(self) -> None:
        step_buffer = self.step_buffer
        actions = tuple(part.astype(jax.dtypes.canonicalize_dtype(part.dtype)) for part in step_buffer.actions)
        self._keys, self._situations, transition = self._step(self._keys, self._situations, actions)
        _copy(self._situations.observation, step_buffer.current)
        _copy(transition.next_observation, step_buffer.next_observation)
        for name in ("rewards_and_costs", "terminated", "truncated", "values", "uncounted"):
            getattr(step_buffer, name)[:] = getattr(transition, name)
        step_buffer.real[:] = True
        self._info = transition.info
        if DIVERGED in self._info:
            # The episode's last numbers were made up, so it counts as one that could not be finished.
            step_buffer.failures[:, 1] += np.asarray(self._info[DIVERGED]) & step_buffer.active

    def close(self) -> None:
        """There is nothing to release."""


def _copy(observation: Observation, into: Observation) -> None:
    for target, array in zip(into.arrays, observation.arrays, strict=True):
        target[...] = array
