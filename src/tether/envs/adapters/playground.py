"""MuJoCo Playground's tasks behind gymnax's interface."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import TetherError, did_you_mean, import_extra

_PRIVILEGED = "privileged_state"
# The key of the info that marks the step on which the physics turned NaN.
DIVERGED = "physics_diverged"


class _Episode(NamedTuple):
    state: Any
    time: Array


def _all_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


class Playground:
    """A Playground task by name, as an environment for `train`. `overrides` change entries of its configuration.

    The task's metrics are the step's info, so a limit may name them.
    """

    default_params = None

    def __init__(self, name: str, **overrides: Any) -> None:
        registry = import_extra("mujoco_playground", "playground").registry
        if name not in registry.ALL_ENVS:
            raise TetherError(f"MuJoCo Playground has no task {name!r}.{did_you_mean(name, registry.ALL_ENVS)}")
        config = registry.get_default_config(name)
        # The Warp backend keeps one pool of contacts for all copies, so a single copy cannot be reset.
        self._env = registry.load(name, config, {"impl": "jax", **overrides})
        self._length = overrides.get("episode_length", config.episode_length)
        self._repeat = overrides.get("action_repeat", getattr(config, "action_repeat", 1))
        self._size = self._env.observation_size
        # A real robot cannot sense this.
        self.critic_only = (_PRIVILEGED,) if isinstance(self._size, Mapping) and _PRIVILEGED in self._size else ()

    def observation_space(self, params: None) -> gym.Space:
        def box(size: Any) -> gym.Space:
            return gym.spaces.Box(-np.inf, np.inf, tuple(np.atleast_1d(size)))

        size = self._size
        return gym.spaces.Dict({key: box(x) for key, x in size.items()}) if isinstance(size, Mapping) else box(size)

    def action_space(self, params: None) -> gym.Space:
        return gym.spaces.Box(-1, 1, (self._env.action_size,))

    def reset(self, key: Array, params: None) -> tuple[Any, _Episode]:
        state = self._env.reset(key)
        return state.obs, _Episode(state, jnp.int32(0))

    def step(self, key: Array, episode: _Episode, action: Array, params: None) -> tuple:
        state, (rewards, diverged) = jax.lax.scan(
            lambda state, _: self._advance(state, action), episode.state, length=self._repeat
        )
        time = episode.time + self._repeat
        terminated, truncated = state.done > 0, time >= self._length
        # A true reset, not a stored first state: a verdict needs episodes that are independent.
        after = jax.tree.map(
            lambda fresh, going: jnp.where(terminated | truncated, fresh, going),
            self.reset(key, params)[1],
            _Episode(state, time),
        )
        info = {**state.metrics, "final_observation": state.obs, DIVERGED: diverged.any()}
        return after.state.obs, after, rewards.sum(), terminated, truncated, info

    def _advance(self, before: Any, action: Array) -> tuple[Any, tuple[Array, Array]]:
        """One of the task's own steps, unless it has ended, with its reward and whether the physics diverged in it."""
        # A task writes into the dictionaries of the state that it is given, so it gets a copy.
        state = self._env.step(jax.tree.map(lambda same: same, before), action)
        # A task ends its episode when the physics turns NaN, which need not show in what it reports.
        physics = (state.data.qpos, state.data.qvel) if hasattr(state, "data") else ()
        diverged = (state.done > 0) & ~_all_finite((physics, state.obs, state.metrics, state.reward))

        def finite(new: Array, old: Any) -> Array:
            """Training needs numbers for that last step. Any other NaN is a fault, and is left to be found."""
            return jnp.where(diverged & ~jnp.isfinite(new), old, new)

        obs, metrics = jax.tree.map(finite, (state.obs, state.metrics), (before.obs, before.metrics))
        state = state.replace(obs=obs, metrics=metrics, reward=finite(state.reward, 0))
        over = before.done > 0
        state = jax.tree.map(lambda old, new: jnp.where(over, old, new).astype(jnp.result_type(old)), before, state)
        return state, (jnp.where(over, 0, state.reward), diverged & ~over)
