"""Adapts a JAX environment. Training runs it inside compiled rollouts, and evaluation runs it one step at a time."""

import jax
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled
from tether.envs.adapters.jax_env import EnvState, JaxEnv, Transition, is_key
from tether.envs.adapters.playground import DIVERGED_KEY, Playground
from tether.envs.costs import CostReader
from tether.envs.environment import Environment
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.spaces import Observation, nest


class JaxEnvironment(Environment):
    """The adapter for an environment with gymnax's interface."""

    follows_seed = True
    compiled = True

    def _inspect(self) -> None:
        self.jax_env = JaxEnv(self.made, self.costs, self.step_limit, self.name)
        self.spaces = self.jax_env.spaces
        if isinstance(self.made, Playground):
            self.critic_only = self.made.critic_only

    def _own_time_limit(self) -> int | None:
        time_limit = self.jax_env.time_limit
        return None if time_limit is None else int(time_limit)

    def _simulator(self, num_envs: int, workers: int) -> "JaxSimulator":
        step_buffer, cost_reader = self._step_buffer(num_envs)
        return JaxSimulator(self.jax_env, step_buffer, cost_reader)

    def check_costs(self) -> None:
        """Do nothing, because `JaxEnv` read every cost when it traced the step."""


class JaxSimulator:
    """A `Simulator` that steps parallel JAX environments in one compiled call, and fills the step buffer."""

    replayable = False
    seeds_every_episode = False
    resets_on_next_step = False
    busy: str | int = "the JAX environment"

    def __init__(self, env: JaxEnv, step_buffer: StepBuffer, costs: CostReader) -> None:
        self.step_buffer = step_buffer
        self.costs = costs

        # Each environment has a key of its own, so that an episode depends on nothing but its seed.
        def step(key: Array, state: EnvState, actions: tuple) -> tuple[Array, EnvState, Transition]:
            next_key, step_key = jax.random.split(key)
            next_state, transition = env.step(step_key, state, actions, evaluating=True)
            return next_key, next_state, transition

        def reset(seed: Array) -> tuple[Array, EnvState]:
            next_key, reset_key = jax.random.split(jax.random.key(seed))
            return next_key, env.reset(reset_key)

        self._step = Compiled(lambda keys, states, actions: jax.vmap(step)(keys, states, actions))
        self._reset = Compiled(lambda seeds: jax.vmap(reset)(seeds))

    def returned(self, env_index: int, with_info: bool) -> RawOutput:
        step_buffer = self.step_buffer
        observation = nest(step_buffer.spaces.observation, [part[env_index] for part in step_buffer.current.parts])
        # A JAX environment's reset has no info.
        was_just_reset = step_buffer.episode_step[env_index] == 0 or step_buffer.ended[env_index]
        if not with_info or was_just_reset:
            return RawOutput(observation, {})
        info = jax.tree.map(lambda rows: rows[env_index] if is_key(rows) else np.asarray(rows)[env_index], self._info)
        return RawOutput(observation, info)

    def reset(self) -> None:
        step_buffer = self.step_buffer
        seeds = np.array([step_buffer.episode_seed(env_index) for env_index in range(step_buffer.num_envs)], np.int32)
        self._keys, self._states = self._reset(seeds)
        _copy_observation(self._states.observation, into=step_buffer.current)

    def step(self) -> None:
        step_buffer = self.step_buffer
        actions = tuple(part.astype(jax.dtypes.canonicalize_dtype(part.dtype)) for part in step_buffer.actions)
        self._keys, self._states, transition = self._step(self._keys, self._states, actions)
        _copy_observation(self._states.observation, into=step_buffer.current)
        _copy_observation(transition.next_observation, into=step_buffer.next_observation)
        step_buffer.rewards_and_costs[:] = transition.rewards_and_costs
        step_buffer.terminated[:] = transition.terminated
        step_buffer.truncated[:] = transition.truncated
        step_buffer.values[:] = transition.values
        step_buffer.uncounted[:] = transition.uncounted
        step_buffer.real[:] = True
        self._info = transition.info
        if DIVERGED_KEY in self._info:
            # The episode's last numbers are substitutes, so it counts as lost. Column 1 counts lost episodes.
            step_buffer.failures[:, 1] += np.asarray(self._info[DIVERGED_KEY]) & step_buffer.active

    def close(self) -> None:
        """There is nothing to release."""


def _copy_observation(observation: Observation, into: Observation) -> None:
    for target, array in zip(into.arrays, observation.arrays, strict=True):
        target[...] = array
