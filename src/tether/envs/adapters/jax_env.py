"""Environments written in JAX with gymnax's interface, as pure functions over a batch of copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.envs.costs import Cost, CostReader, Step, tried_actions
from tether.envs.gymnasium_spaces import describe
from tether.errors import TetherError, in_user_code
from tether.spaces import Observation, nest

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)


def is_jax_env(made: Any) -> bool:
    """An environment with default parameters, or the pair that `gymnax.make` returns."""
    env = made[0] if isinstance(made, tuple) and len(made) == 2 else made
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "step", None))


class EnvState(NamedTuple):
    """Where one copy stands between steps."""

    state: Any
    observation: Observation
    episode_step: Array
    last_action: Any  # None unless a cost reads it


class Transition(NamedTuple):
    next_observation: Observation
    rewards_and_costs: Array
    terminated: Array
    truncated: Array
    values: Array
    uncounted: Array | None
    info: dict | None  # the numbers in the step's info, if it is being judged


class JaxEnv:
    """`reset` and `step` are for one copy. A mask comes from the environment's `action_masks(state)` method."""

    def __init__(self, made: Any, costs: Sequence[Cost], cap: int | None, name: str) -> None:
        self._env, self._params = made if isinstance(made, tuple) else (made, getattr(made, "default_params", None))
        self._costs, self._cap, self._name = CostReader(costs), cap, name
        self.time_limit = getattr(self._params, "max_steps_in_episode", None)
        self.signal_names = ["the reward", *(f"the cost {cost.name!r}" for cost in costs)]
        spaces = self._env.observation_space(self._params), self._env.action_space(self._params)
        self.spaces = describe(*spaces, has_mask=hasattr(self._env, "action_masks"))
        if "env" in self._costs.needs:
            raise TetherError(f"a cost cannot read env in a JAX environment such as {name}. Put the value in its info.")
        with in_user_code(f"{name}, or a cost, cannot be traced by JAX"):
            key, action = jax.random.key(0), self.spaces.actions.decode(jnp.zeros(self.spaces.actions.size))
            jax.eval_shape(lambda: self.step(key, self.reset(key), action))

    def reset(self, key: Array) -> EnvState:
        observation, state = self._env.reset(key, self._params)
        action = self._typed(self.spaces.actions.decode(jnp.zeros(self.spaces.actions.size)))
        return EnvState(_strong(state), self._observe(observation, state), jnp.int32(0), self._remembered(action))

    def step(
        self, key: Array, before: EnvState, parts: Sequence[Array], judging: bool = False
    ) -> tuple[EnvState, Transition]:
        action = self._typed(parts)
        result = self._env.step(key, before.state, action, self._params)
        if len(result) != 6 or "final_observation" not in result[5]:
            raise TetherError(
                f"{self._name}'s step must return (obs, state, reward, terminated, truncated, info) with "
                'info["final_observation"], as gymnax 1.1 does. Older versions make a time limit look like failure.'
            )
        observation, state, reward, terminated, truncated, info = result
        if "action_mask" in info and self.spaces.actions.choices and not self.spaces.masked:
            raise TetherError("a JAX environment's reset has no info, so give masks by a method action_masks(state).")
        terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
        ended, episode_step = terminated | truncated, before.episode_step + 1
        state = jax.tree.map(lambda new, old: new if is_key(old) else jnp.asarray(new, old.dtype), state, before.state)
        after = EnvState(
            state, self._observe(observation, state), jnp.where(ended, 0, episode_step), self._remembered(action)
        )
        reached = self._observe(info["final_observation"], state)
        # Nothing is learned from a terminal observation, so it may be a placeholder.
        blank = [jnp.where(terminated & ~jnp.isfinite(part), 0, part) for part in reached.parts]
        given, reached = reached, reached._replace(parts=tuple(blank))
        if reached.mask is not None:
            reached = reached._replace(mask=reached.mask | ended)
        if self._cap:
            cut, fresh = (episode_step == self._cap) & ~ended, self.reset(jax.random.fold_in(key, 1))
            after = jax.tree.map(lambda new, old: jax.lax.select(cut, new, old), fresh, after)
            truncated |= cut
        self._costs.notice(info)
        self._costs.require_all_seen(self._name)
        previous = jax.tree.map(
            lambda old, new: jnp.where(before.episode_step, old, new), before.last_action, self._remembered(action)
        )
        obs, next_obs = (nest(self.spaces.observation, seen.parts) for seen in (before.observation, given))
        step = Step(obs, action, info, next_obs, previous, reward, terminated, truncated, None)
        costs = self._costs.costs
        values = [cost.value(step, jnp) for cost in costs]
        rewards_and_costs = _row(
            [reward, *(cost.summand(value, step, jnp) for cost, value in zip(costs, values, strict=True))]
        )
        uncounted = numbers = None
        if judging:
            tried = tried_actions(self.spaces.actions)
            uncounted = _row(
                [0, *(cost.uncounted(step, rewards_and_costs[i], tried, jnp) for i, cost in enumerate(costs, 1))]
            )
            numbers = jax.tree.map(lambda x: x if isinstance(x, _NUMBERS) else None, dict(info))
        return after, Transition(
            reached, rewards_and_costs, terminated, truncated, _row([0, *values]), uncounted, numbers
        )

    def _typed(self, parts: Sequence[Array]) -> Any:
        leaves = self.spaces.actions.leaves
        typed = [x.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf, x in zip(leaves, parts, strict=True)]
        return nest(leaves, typed)

    def _remembered(self, action: Any) -> Any:
        return action if "previous_action" in self._costs.needs else None

    def _observe(self, observation: Any, state: Any) -> Observation:
        parts = []
        for leaf in self.spaces.observation:
            part = observation
            for key in leaf.path:
                part = part[key]
            parts.append(jnp.asarray(part).astype(leaf.stored).reshape(leaf.shape))
        mask = jnp.asarray(self._env.action_masks(state), bool).ravel() if self.spaces.masked else None
        return Observation(tuple(parts), mask)


def _row(numbers: Sequence[Any]) -> Array:
    return jnp.stack([jnp.asarray(number, jnp.float32).reshape(()) for number in numbers])


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _strong(state: Any) -> Any:
    """With every number an array of a definite type, as a compiled loop needs."""
    return jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x).astype(jnp.asarray(x).dtype), state)
