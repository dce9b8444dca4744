"""Wraps one instance of a plain environment: it is never reset twice without a step, and diverged physics fails."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from tether.envs.adapters.divergence import DivergenceCounters
from tether.envs.calls import close, layers, mask_method, replaced, split_reset
from tether.envs.costs import Attributes
from tether.envs.gymnasium_spaces import describe
from tether.envs.seeds import global_generators_kept
from tether.errors import RunFailed
from tether.spaces import Observation, Spaces, nest


class Instance:
    """Some simulators raise, hang or start wrongly when one reset follows another. A hang cannot be tested for, so
    every instance takes one step in between, and the result of that step is discarded.

    `start` is what the last reset returned, or None if there has been a step since.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.start: Any = None
        self._closed = False
        self._divergence = DivergenceCounters()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(Attributes.of(self.env), name)

    @property
    def action_masks(self) -> Callable[[], Any] | None:
        """None if the environment has no such method, since whatever wraps this goes by that."""
        return self._current_masks if mask_method(self.env) else None

    def _current_masks(self) -> Any:
        method = mask_method(self.env)
        return method() if method else None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        if self._closed:
            raise RunFailed("this instance has been closed")
        self.step_if_just_reset()
        self.start = self.env.reset(*arguments, **keywords)
        self._divergence.begin_episode(self.env)
        return self.start

    def step(self, action: Any) -> Any:
        self.start = None
        result = self.env.step(action)
        self._divergence.check()
        return result

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            close(self.env)

    def replace(self, make: Callable[[], Any]) -> None:
        """Closes the instance before it makes the next, so that one licence seat is enough."""
        self.start = None
        self.close()
        self.env = make()
        self._closed = False

    def step_if_just_reset(self) -> None:
        start = self.start
        if start is None:
            return
        self.start = None
        # Nothing reads this step. If the simulator is broken, the reset that follows reports it.
        with contextlib.suppress(Exception, SystemExit), global_generators_kept():
            self.env.step(self._neutral_action(start))

    @functools.cached_property
    def _spaces(self) -> Spaces:
        return describe(self.env.observation_space, self.env.action_space)

    def _neutral_action(self, start: Any) -> Any:
        """The continuous entries are as near to zero as their bounds allow, and each choice is the first legal one."""
        actions = self._spaces.actions
        low, high = actions.ranges
        nearest_zero = np.clip(0, low, high)
        raw = [2 * (nearest_zero - low) / np.maximum(high - low, 1e-30) - 1] if actions.bounded else [0 * low]
        if actions.choices:
            legal = np.split(self._legal(start), np.cumsum(actions.choices)[:-1])
            raw.append([flags.argmax() for flags in legal])
        parts = actions.for_environment(np.concatenate(raw, dtype=np.float32)[None])
        return nest(actions.leaves, [part[0] for part in parts])

    def _legal(self, start: Any) -> np.ndarray:
        spaces = self._spaces
        observation, info = split_reset(start)
        given = info["action_mask"] if "action_mask" in info else self._current_masks()
        mask = np.ones(sum(spaces.actions.choices), bool) if given is None else spaces.actions.flatten_mask(given)
        parts = tuple(leaf.pick(observation) for leaf in spaces.observation)
        return spaces.legal(Observation(parts, mask))


@contextlib.contextmanager
def members_guarded(vector: Any) -> Iterator[None]:
    """For a while, does the same for each instance of a vector environment, if the instances are in this process.

    The vector keeps its own objects, so the methods of each one's innermost layer are redirected.
    """
    members = getattr(layers(vector)[-1], "envs", None) if isinstance(vector, VectorEnv) else None
    with contextlib.ExitStack() as restore:
        for member in members if isinstance(members, list) else ():
            env = layers(member)[-1]
            original = types.SimpleNamespace(
                reset=env.reset,
                step=env.step,
                action_masks=mask_method(env),
                observation_space=env.observation_space,
                action_space=env.action_space,
            )
            instance = Instance(original)
            restore.callback(instance.step_if_just_reset)
            restore.enter_context(replaced(env, "reset", instance.reset))
            restore.enter_context(replaced(env, "step", instance.step))
        yield
