"""MuJoCo Playground's tasks behind gymnax's interface."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import TetherError, import_extra, nearest


class _Episode(NamedTuple):
    state: Any
    time: Array


class Playground:
    """A Playground task by name, as an environment for `train`. `overrides` change entries of its configuration.

    The task's metrics are the step's info, so a limit may name them.
    """

    default_params = None

    def __init__(self, name: str, **overrides: Any) -> None:
        registry = import_extra("mujoco_playground", "playground").registry
        if name not in registry.ALL_ENVS:
            raise TetherError(f"MuJoCo Playground has no task {name!r}.{nearest(name, registry.ALL_ENVS)}")
        config = registry.get_default_config(name)
        # The Warp backend keeps one pool of contacts for all copies, so a single copy cannot be reset.
        self._env = registry.load(name, config, {"impl": "jax", **overrides})
        self._length = overrides.get("episode_length", config.episode_length)

    def observation_space(self, params: None) -> gym.Space:
        def box(size: Any) -> gym.Space:
            return gym.spaces.Box(-np.inf, np.inf, tuple(np.atleast_1d(size)))

        size = self._env.observation_size
        return gym.spaces.Dict({key: box(x) for key, x in size.items()}) if isinstance(size, Mapping) else box(size)

    def action_space(self, params: None) -> gym.Space:
        return gym.spaces.Box(-1, 1, (self._env.action_size,))

    def reset(self, key: Array, params: None) -> tuple[Any, _Episode]:
        state = self._env.reset(key)
        return state.obs, _Episode(state, jnp.int32(0))

    def step(self, key: Array, episode: _Episode, action: Array, params: None) -> tuple:
        state = self._env.step(episode.state, action)
        terminated, truncated = state.done > 0, episode.time + 1 >= self._length
        # A true reset, not a stored first state: a verdict needs episodes that are independent.
        after = jax.tree.map(
            lambda fresh, going: jnp.where(terminated | truncated, fresh, going),
            self.reset(key, params)[1],
            _Episode(state, episode.time + 1),
        )
        info = {**state.metrics, "final_observation": state.obs}
        return after.state.obs, after, state.reward, terminated, truncated, info
