"""Turns a JAX environment with gymnax's interface into pure `reset` and `step` functions that also compute costs."""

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

_NUMERIC_TYPES = (jax.Array, np.ndarray, np.generic, int, float)


def is_jax_env(candidate: Any) -> bool:
    """Whether this is a gymnax-style environment, or the `(env, params)` pair that `gymnax.make` returns."""
    env = candidate[0] if isinstance(candidate, tuple) and len(candidate) == 2 else candidate
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "step", None))


class EnvState(NamedTuple):
    """All that one environment carries from a step to the next."""

    state: Any  # the state of the user's environment
    observation: Observation
    episode_step: Array  # how many steps this episode has taken
    last_action: Any  # None unless a cost reads `previous_action`


class Transition(NamedTuple):
    """The result of one step. In `values` and `uncounted`, entry 0 is unused and entry `1 + i` is for cost `i`."""

    next_observation: Observation  # where the step led, even if the episode ended there
    rewards_and_costs: Array  # the reward, and then what each cost adds to its episode's sum
    terminated: Array
    truncated: Array
    values: Array  # each cost as the user defined it; see `Cost.value`
    uncounted: Array | None  # only in evaluation: how much worse each cost may be at an episode's end than was counted
    info: dict | None  # only in evaluation: the numbers in the step's info


class JaxEnv:
    """One JAX environment, as functions that callers batch with `jax.vmap`.

    If the user's environment has a method `action_masks(state)`, that gives the action mask.
    """

    def __init__(self, env: Any, costs: Sequence[Cost], max_episode_steps: int | None, name: str) -> None:
        if isinstance(env, tuple):
            self._env, self._params = env
        else:
            self._env = env
            self._params = getattr(env, "default_params", None)
        self._cost_reader = CostReader(costs)
        self._max_episode_steps = max_episode_steps
        self._name = name
        self.time_limit = getattr(self._params, "max_steps_in_episode", None)
        # What messages call each column of `rewards_and_costs`.
        self.column_names = ["the reward", *(f"the cost {cost.name!r}" for cost in costs)]
        self.spaces = describe(
            self._env.observation_space(self._params),
            self._env.action_space(self._params),
            has_mask=hasattr(self._env, "action_masks"),
        )
        if "env" in self._cost_reader.needs:
            raise TetherError(f"a cost cannot read env in a JAX environment such as {name}. Put the value in its info.")
        with in_user_code(f"{name}, or a cost, cannot be traced by JAX"):
            key = jax.random.key(0)
            action_parts = self._central_action_parts()
            jax.eval_shape(lambda: self.step(key, self.reset(key), action_parts))

    def reset(self, key: Array) -> EnvState:
        observation, state = self._env.reset(key, self._params)
        placeholder_action = self._environment_action(self._central_action_parts())
        return EnvState(
            state=_with_strong_types(state),
            observation=self._observe(observation, state),
            episode_step=jnp.int32(0),
            last_action=self._if_costs_read_previous_action(placeholder_action),
        )

    def step(
        self, key: Array, before: EnvState, action_parts: Sequence[Array], evaluating: bool = False
    ) -> tuple[EnvState, Transition]:
        """Take one step, and reset if the episode ends. `action_parts` has each array of the action space."""
        action = self._environment_action(action_parts)
        observation, state, reward, terminated, truncated, info = self._checked_step(key, before.state, action)
        terminated = jnp.asarray(terminated, bool)
        truncated = jnp.asarray(truncated, bool)
        ended = terminated | truncated
        episode_step = before.episode_step + 1
        state = _with_types_of(state, before.state)
        after = EnvState(
            state=state,
            observation=self._observe(observation, state),
            episode_step=jnp.where(ended, 0, episode_step),
            last_action=self._if_costs_read_previous_action(action),
        )
        reached = self._observe(info["final_observation"], state)
        next_observation = _without_placeholders(reached, terminated, ended)

        if self._max_episode_steps:
            # The user's environment resets itself at its own endings, but knows nothing of this time limit.
            at_time_limit = (episode_step == self._max_episode_steps) & ~ended
            fresh = self.reset(jax.random.fold_in(key, 1))
            after = jax.tree.map(lambda new, old: jax.lax.select(at_time_limit, new, old), fresh, after)
            truncated |= at_time_limit

        self._cost_reader.notice(info)
        self._cost_reader.require_all_seen(self._name)
        step = Step(
            obs=nest(self.spaces.observation, before.observation.parts),
            action=action,
            info=info,
            next_obs=nest(self.spaces.observation, reached.parts),
            previous_action=self._previous_action(before, action),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            env=None,
        )
        return after, self._transition(step, next_observation, evaluating)

    def _checked_step(self, key: Array, state: Any, action: Any) -> tuple:
        result = self._env.step(key, state, action, self._params)
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise TetherError(
                f"{self._name}'s step must return (obs, state, reward, terminated, truncated, info) with "
                'info["final_observation"], as gymnax 1.1 does. Older versions make a time limit look like failure.'
            )
        info = result[-1]
        if "action_mask" in info and self.spaces.actions.choices and not self.spaces.masked:
            raise TetherError("a JAX environment's reset has no info, so give masks by a method action_masks(state).")
        return result

    def _transition(self, step: Step, next_observation: Observation, evaluating: bool) -> Transition:
        costs = self._cost_reader.costs
        values = [cost.value(step, jnp) for cost in costs]
        summands = [cost.summand(value, step, jnp) for cost, value in zip(costs, values, strict=True)]
        rewards_and_costs = _stack_scalars([step.reward, *summands])
        uncounted = None
        numeric_info = None
        if evaluating:
            actions = tried_actions(self.spaces.actions)
            missed = [
                cost.uncounted(step, rewards_and_costs[column], actions, jnp) for column, cost in enumerate(costs, 1)
            ]
            uncounted = _stack_scalars([0, *missed])
            numeric_info = jax.tree.map(_number_or_none, dict(step.info))
        return Transition(
            next_observation=next_observation,
            rewards_and_costs=rewards_and_costs,
            terminated=step.terminated,
            truncated=step.truncated,
            values=_stack_scalars([0, *values]),
            uncounted=uncounted,
            info=numeric_info,
        )

    def _central_action_parts(self) -> Sequence[Array]:
        return self.spaces.actions.decode(jnp.zeros(self.spaces.actions.size))

    def _environment_action(self, parts: Sequence[Array]) -> Any:
        leaves = self.spaces.actions.leaves
        dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
        return nest(leaves, [part.astype(dtype) for part, dtype in zip(parts, dtypes, strict=True)])

    def _if_costs_read_previous_action(self, action: Any) -> Any:
        return action if "previous_action" in self._cost_reader.needs else None

    def _previous_action(self, before: EnvState, action: Any) -> Any:
        """On the first step of an episode, the current action stands in for the previous one."""
        return jax.tree.map(
            lambda previous, current: jnp.where(before.episode_step, previous, current),
            before.last_action,
            self._if_costs_read_previous_action(action),
        )

    def _observe(self, observation: Any, state: Any) -> Observation:
        parts = []
        for leaf in self.spaces.observation:
            part = observation
            for key in leaf.path:
                part = part[key]
            parts.append(jnp.asarray(part).astype(leaf.stored).reshape(leaf.shape))
        mask = jnp.asarray(self._env.action_masks(state), bool).ravel() if self.spaces.masked else None
        return Observation(tuple(parts), mask)


def is_key(array: Any) -> bool:
    """Whether this is an array of JAX's random keys, which cannot be converted as numbers can."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _without_placeholders(observation: Observation, terminated: Array, ended: Array) -> Observation:
    """Zero any NaN or infinity in a terminal observation, as nothing learns from it. At any end, allow all actions."""
    parts = tuple(jnp.where(terminated & ~jnp.isfinite(part), 0, part) for part in observation.parts)
    mask = None if observation.mask is None else observation.mask | ended
    return Observation(parts, mask)


def _stack_scalars(scalars: Sequence[Any]) -> Array:
    return jnp.stack([jnp.asarray(scalar, jnp.float32).reshape(()) for scalar in scalars])


def _number_or_none(value: Any) -> Any:
    return value if isinstance(value, _NUMERIC_TYPES) else None


def _with_strong_types(state: Any) -> Any:
    """Make every number an array of a definite type, because a compiled loop's state must keep its types."""

    def convert(leaf: Any) -> Array:
        if is_key(leaf):
            return leaf
        array = jnp.asarray(leaf)
        return array.astype(array.dtype)

    return jax.tree.map(convert, state)


def _with_types_of(state: Any, template: Any) -> Any:
    return jax.tree.map(lambda new, old: new if is_key(old) else jnp.asarray(new, old.dtype), state, template)
