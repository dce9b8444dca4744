"""Gives MuJoCo Playground's tasks gymnax's interface."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import TetherError, did_you_mean, import_extra

# The part of an observation that a real robot cannot sense.
_PRIVILEGED_KEY = "privileged_state"
# The info key that marks the step on which the physics turned NaN.
DIVERGED_KEY = "physics_diverged"


class _Episode(NamedTuple):
    state: Any  # Playground's own
    time: Array  # in the task's own steps, so each repeat of an action counts


class Playground:
    """A MuJoCo Playground task, as an environment for `train` and `evaluate`.

    The task's metrics are the step's info, so a limit may name them. Each action is repeated `action_repeat` times,
    and an episode is truncated after `episode_length` of the task's own steps.

    Args:
        name: The task's name in Playground's registry, such as "CartpoleBalance".
        **overrides: Entries of the task's configuration to change.

    Attributes:
        critic_only: The keys of the observation that only the critic sees: "privileged_state", if the task has it.

    Raises:
        TetherError: Playground is not installed, or has no task of that name.
    """

    default_params = None

    def __init__(self, name: str, **overrides: Any) -> None:
        registry = import_extra("mujoco_playground", "playground").registry
        if name not in registry.ALL_ENVS:
            raise TetherError(f"MuJoCo Playground has no task {name!r}.{did_you_mean(name, registry.ALL_ENVS)}")
        config = registry.get_default_config(name)
        # The Warp backend keeps one pool of contacts for all environments, so it cannot reset a single one.
        self._env = registry.load(name, config, {"impl": "jax", **overrides})
        self._episode_length = overrides.get("episode_length", config.episode_length)
        self._action_repeat = overrides.get("action_repeat", getattr(config, "action_repeat", 1))
        self._observation_size = self._env.observation_size
        has_privileged_state = isinstance(self._observation_size, Mapping) and _PRIVILEGED_KEY in self._observation_size
        self.critic_only = (_PRIVILEGED_KEY,) if has_privileged_state else ()

    def observation_space(self, params: None) -> gym.Space:
        if isinstance(self._observation_size, Mapping):
            return gym.spaces.Dict({key: _unbounded_box(size) for key, size in self._observation_size.items()})
        return _unbounded_box(self._observation_size)

    def action_space(self, params: None) -> gym.Space:
        return gym.spaces.Box(-1, 1, (self._env.action_size,))

    def reset(self, key: Array, params: None) -> tuple[Any, _Episode]:
        state = self._env.reset(key)
        return state.obs, _Episode(state=state, time=jnp.int32(0))

    def step(self, key: Array, episode: _Episode, action: Array, params: None) -> tuple:
        """Return `(obs, state, reward, terminated, truncated, info)`, and start a new episode if this one ends."""
        state, (rewards, diverged) = jax.lax.scan(
            lambda state, _: self._inner_step(state, action), episode.state, length=self._action_repeat
        )
        time = episode.time + self._action_repeat
        terminated = state.done > 0
        truncated = time >= self._episode_length
        # This is a true reset, and not a stored first state, because a verdict needs independent episodes.
        _, new_episode = self.reset(key, params)
        next_episode = jax.tree.map(
            lambda new, continued: jnp.where(terminated | truncated, new, continued),
            new_episode,
            _Episode(state=state, time=time),
        )
        info = {**state.metrics, "final_observation": state.obs, DIVERGED_KEY: diverged.any()}
        return next_episode.state.obs, next_episode, rewards.sum(), terminated, truncated, info

    def _inner_step(self, before: Any, action: Array) -> tuple[Any, tuple[Array, Array]]:
        """Take one of the task's own steps, unless the episode has ended.

        Returns:
            `(next_state, (reward, diverged))`. After the end, the state is unchanged and the reward is 0.
        """
        # A task writes into the dictionaries of the state that it is given, so it gets a copy.
        state = self._env.step(jax.tree.map(lambda leaf: leaf, before), action)
        # A task ends its episode when the physics turns NaN, which need not show in what it reports.
        physics = (state.data.qpos, state.data.qvel) if hasattr(state, "data") else ()
        diverged = (state.done > 0) & ~_all_finite((physics, state.obs, state.metrics, state.reward))

        def finite_or(value: Array, fallback: Any) -> Array:
            # Only the step that diverged gets the fallback. Any other NaN is a fault, and is left to be reported.
            return jnp.where(diverged & ~jnp.isfinite(value), fallback, value)

        state = state.replace(
            obs=jax.tree.map(finite_or, state.obs, before.obs),
            metrics=jax.tree.map(finite_or, state.metrics, before.metrics),
            reward=finite_or(state.reward, 0),
        )
        had_ended = before.done > 0
        state = jax.tree.map(
            lambda old, new: jnp.where(had_ended, old, new).astype(jnp.result_type(old)), before, state
        )
        reward = jnp.where(had_ended, 0, state.reward)
        return state, (reward, diverged & ~had_ended)


def _unbounded_box(size: Any) -> gym.Space:
    return gym.spaces.Box(-np.inf, np.inf, tuple(np.atleast_1d(size)))


def _all_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()
