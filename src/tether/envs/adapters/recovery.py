"""Replaces an environment whose simulator fails, and replays the episode on the new one up to the failure."""

import contextlib
import copy
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tether.envs.adapters.instance import Instance
from tether.envs.calls import split_reset, split_step
from tether.envs.costs import to_float
from tether.envs.source import Source
from tether.errors import SimulationFailed, TetherError, user_code_error
from tether.spaces import MAX_FLOAT32, Spaces

# No more of an episode's actions are stored, so a longer episode cannot be replayed.
_MAX_STORED_ACTIONS = 200_000


class EpisodeLost(Exception):
    """The episode cannot continue. The environment has been replaced, and needs a reset."""


class RecoveringInstance(Instance):
    """An `Instance` that replaces its environment when that fails.

    An environment fails if it raises an exception, or gives a number that is not finite: in an observation, as the
    reward, or in its info under one of `keys`. A new environment then replays the episode's seed and actions. If it
    gives the same observations and rewards, and gets past the step that failed, nothing is lost. Otherwise `reset` or
    `step` raises `EpisodeLost`.

    Attributes:
        recoveries: How many failures were recovered from since the simulator last read and zeroed this count.
    """

    _has_warned = False

    def __init__(self, env: Any, source: Source, spaces: Spaces, keys: list[str], render_mode: str | None) -> None:
        super().__init__(env)
        self._source = source
        self._spaces = spaces
        self._render_mode = render_mode
        self._info_keys = keys
        self.recoveries = 0

    def reset(self, *, seed: int) -> Any:  # type: ignore[override]
        self._seed = seed
        self._actions: list[Any] = []
        self._checksum = 0  # of the episode's observations and rewards so far
        return self._with_one_retry(self._checked_reset, restore=lambda: True)

    def step(self, action: Any) -> Any:
        # The environment may change the action that it is given, so each attempt gets a copy.
        stored_action = copy.deepcopy(action)
        result = self._with_one_retry(lambda: self._checked_step(copy.deepcopy(stored_action)), restore=self._replay)
        if len(self._actions) < _MAX_STORED_ACTIONS:
            self._actions.append(stored_action)
        return result

    def _with_one_retry(self, call: Callable[[], Any], restore: Callable[[], bool]) -> Any:
        """Run `call`. If it fails, run it again on a new environment, provided that `restore` returns True."""
        for is_retry in (False, True):
            try:
                if is_retry and not restore():
                    break
                result = call()
                if is_retry:
                    self.recoveries += 1
                return result
            except SimulationFailed as error:
                self._replace_after(error)
            except TetherError:
                raise
            except (Exception, SystemExit) as error:
                self._replace_after(error)
        raise EpisodeLost

    def _replace_after(self, error: BaseException) -> None:
        """Warn once, and make a new environment. An object that the user gave cannot be remade, so it is kept."""
        if not self._has_warned:
            self._has_warned = True
            message = str(user_code_error("an environment failed, and is replaced", error))
            warnings.warn(message.partition("\n")[0], stacklevel=1)
        if self._source.is_instance:
            return
        with contextlib.suppress(Exception):
            self.close()
        # Drop every reference to the old environment, so that what it holds is free before the new one asks for it.
        self.env = None
        error.__traceback__ = None
        self.replace(lambda: self._source.make(self._render_mode))

    def _replay(self) -> bool:
        """Replay the episode so far, and return whether it went exactly as before."""
        expected_checksum = self._checksum
        self._checked_reset()
        for action in self._actions:
            _, _, terminated, truncated, _ = self._checked_step(copy.deepcopy(action))
            if terminated or truncated:
                return False
        return self._checksum == expected_checksum

    def _checked_reset(self) -> Any:
        observation, info = split_reset(super().reset(seed=self._seed))
        self._checksum = 0
        self._check_and_record(observation, reward=0.0)
        return observation, info

    def _checked_step(self, action: Any) -> Any:
        result = split_step(super().step(action))
        observation, reward, terminated, _, info = result
        reward = to_float(reward, "the reward")
        for key in self._info_keys:
            value = info.get(key)
            if isinstance(value, float | np.floating):
                _require_finite(key, value)
        _require_finite("the reward", reward)
        # Nothing is learned from a terminal observation, so it may be anything, and is not checked.
        if not terminated:
            self._check_and_record(observation, reward)
        return result

    def _check_and_record(self, observation: Any, reward: float) -> None:
        parts = [leaf.pick(observation) for leaf in self._spaces.measured]
        if not all((np.abs(part, dtype=float) <= MAX_FLOAT32).all() for part in parts):
            raise FloatingPointError("the observation is not finite")
        data = b"".join(part.tobytes() for part in (*parts, np.float64(reward)))
        self._checksum = zlib.crc32(data, self._checksum)


def _require_finite(name: str, value: Any) -> None:
    # NaN fails this comparison too.
    if not abs(value) <= MAX_FLOAT32:
        raise FloatingPointError(f"{name} is {value}")
