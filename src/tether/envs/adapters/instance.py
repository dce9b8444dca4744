"""Guards one instance of an environment against two resets in a row, and against diverged physics."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from tether.envs.adapters.divergence import DivergenceCounters
from tether.envs.calls import close, layers, mask_method, replaced, split_reset
from tether.envs.costs import WrapperAttributes
from tether.envs.gymnasium_spaces import describe
from tether.envs.seeds import restoring_global_generators
from tether.errors import RunFailed
from tether.spaces import Actions, Observation, Spaces, nest


def _never(_: Any) -> bool:
    return False


class Instance:
    """A wrapper for one environment, which steps between any two resets and raises if MuJoCo's physics diverges.

    Some simulators raise, hang or start wrongly when one reset follows another. A hang cannot be tested for, so
    every instance takes one step in between, and the result of that step is discarded.

    Attributes:
        env: The user's environment.
        last_reset: What the last reset returned, or None if there has been a step since.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.last_reset: Any = None
        # Says whether a guard would act on a first observation. The step between two resets is then left out.
        self.needs_guard: Callable[[Any], bool] = _never
        self._closed = False
        self._divergence = DivergenceCounters()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(WrapperAttributes.of(self.env), name)

    @property
    def action_masks(self) -> Callable[[], Any] | None:
        """The method that gives the action mask. Callers take None to mean that the environment has no such method."""
        return self._current_masks if mask_method(self.env) else None

    def _current_masks(self) -> Any:
        method = mask_method(self.env)
        return method() if method else None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        if self._closed:
            raise RunFailed("this instance has been closed")
        self.step_if_just_reset()
        self.last_reset = self.env.reset(*arguments, **keywords)
        self._divergence.begin_episode(self.env)
        return self.last_reset

    def step(self, action: Any) -> Any:
        self.last_reset = None
        result = self.env.step(action)
        self._divergence.check()
        return result

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            close(self.env)

    def replace(self, make_env: Callable[[], Any]) -> None:
        """Close the old environment before making the new one, since a simulator's licence may allow only one."""
        self.last_reset = None
        self.close()
        self.env = make_env()
        self._closed = False

    def step_if_just_reset(self) -> None:
        reset_result = self.last_reset
        if reset_result is None:
            return
        self.last_reset = None
        # Nothing reads this step. If the simulator is broken, the reset that follows reports it.
        with contextlib.suppress(Exception, SystemExit), restoring_global_generators():
            if not self.needs_guard(split_reset(reset_result)[0]):
                self.env.step(self._neutral_action(reset_result))

    @functools.cached_property
    def _spaces(self) -> Spaces:
        return describe(self.env.observation_space, self.env.action_space)

    def _neutral_action(self, reset_result: Any) -> Any:
        """Return the action with each continuous entry nearest to zero, and each discrete one its first legal value."""
        actions = self._spaces.actions
        raw_parts: list[Any] = [raw_action_nearest_zero(actions) if actions.bounded else 0 * actions.ranges[0]]
        if actions.choices:
            masks = np.split(self._legal_mask(reset_result), np.cumsum(actions.choices)[:-1])
            raw_parts.append([mask.argmax() for mask in masks])
        raw_action = np.concatenate(raw_parts, dtype=np.float32)
        batched_parts = actions.for_environment(raw_action[None])
        return nest(actions.leaves, [part[0] for part in batched_parts])

    def _legal_mask(self, reset_result: Any) -> np.ndarray:
        spaces = self._spaces
        observation, info = split_reset(reset_result)
        given_mask = info["action_mask"] if "action_mask" in info else self._current_masks()
        if given_mask is None:
            mask = np.ones(sum(spaces.actions.choices), bool)
        else:
            mask = spaces.actions.flatten_mask(given_mask)
        parts = tuple(leaf.pick(observation) for leaf in spaces.observation)
        return spaces.legal(Observation(parts, mask))


def raw_action_nearest_zero(actions: Actions) -> np.ndarray:
    """Return the action nearest to zero in the environment's units, rescaled so that the bounds are -1 and 1."""
    low, high = actions.ranges
    nearest_zero = np.clip(0, low, high)
    return 2 * (nearest_zero - low) / np.maximum(high - low, 1e-30) - 1


@contextlib.contextmanager
def guarding_members(vector: Any) -> Iterator[None]:
    """Give each environment of a vector the guards of an `Instance` during the block, if they are in this process.

    The vector keeps its own objects, so the methods of each environment's innermost layer are redirected.
    """
    members = getattr(layers(vector)[-1], "envs", None) if isinstance(vector, VectorEnv) else None
    if not isinstance(members, list):
        yield
        return
    with contextlib.ExitStack() as restore:
        for member in members:
            env = layers(member)[-1]
            unguarded = types.SimpleNamespace(
                reset=env.reset,
                step=env.step,
                action_masks=mask_method(env),
                observation_space=env.observation_space,
                action_space=env.action_space,
            )
            instance = Instance(unguarded)
            restore.callback(instance.step_if_just_reset)
            restore.enter_context(replaced(env, "reset", instance.reset))
            restore.enter_context(replaced(env, "step", instance.step))
        yield
