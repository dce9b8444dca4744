"""Replaces a copy whose simulator fails, and brings the new one to where the old one stood."""

import contextlib
import copy
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tether.envs.adapters.instance import Instance
from tether.envs.calls import split_reset, split_step
from tether.envs.costs import number
from tether.envs.source import Source
from tether.errors import TetherError, user_code_error
from tether.spaces import Spaces

# A longer episode is not kept for playing again.
_MOST_ACTIONS = 200_000
_LARGEST = float(np.finfo(np.float32).max)


class Lost(Exception):
    """The episode cannot go on. The copy is new, and needs a reset."""


class Recovering(Instance):
    """Stands in for one copy. It fails by raising an exception, or by giving a number that is not finite: in
    an observation, as the reward, or under one of the `keys` of its info.

    A new copy then plays the episode's seed and actions. If it sees all that the old one saw, and gets past the step
    that failed, nothing is lost. `recoveries` counts those, until whoever steps it takes them.
    """

    _warned = False

    def __init__(self, env: Any, source: Source, spaces: Spaces, keys: list[str], render_mode: str | None) -> None:
        super().__init__(env)
        self._source = source
        self._spaces = spaces
        self._render_mode = render_mode
        self._keys = keys
        self.recoveries = 0

    def reset(self, *, seed: int) -> Any:  # type: ignore[override]
        self._seed, self._actions, self._seen = seed, list[Any](), 0
        return self._attempt(self._start, lambda: True)

    def step(self, action: Any) -> Any:
        kept = copy.deepcopy(action)
        result = self._attempt(lambda: self._advance(copy.deepcopy(kept)), self._replays)
        if len(self._actions) < _MOST_ACTIONS:
            self._actions.append(kept)
        return result

    def _attempt(self, call: Callable[[], Any], restored: Callable[[], bool]) -> Any:
        for again in (False, True):
            try:
                if again and not restored():
                    break
                result = call()
                self.recoveries += again
                return result
            except TetherError:
                raise
            except (Exception, SystemExit) as error:
                self._replace(error)
        raise Lost

    def _replace(self, error: BaseException) -> None:
        if not self._warned:
            self._warned, line = True, str(user_code_error("a copy failed, and is replaced", error)).partition("\n")[0]
            warnings.warn(line, stacklevel=1)
        if not self._source.is_instance:
            with contextlib.suppress(Exception):
                self.close()
            # Whatever the old one holds must be free before the new one asks for it.
            self.env = error.__traceback__ = None
            self.replace(lambda: self._source.make(self._render_mode))

    def _replays(self) -> bool:
        seen = self._seen
        self._start()
        return not any(any(self._advance(copy.deepcopy(x))[2:4]) for x in self._actions) and self._seen == seen

    def _start(self) -> Any:
        result, self._seen = split_reset(super().reset(seed=self._seed)), 0
        self._note(result[0], 0.0)
        return result

    def _advance(self, action: Any) -> Any:
        observation, reward, terminated, _, info = result = split_step(super().step(action))
        read: dict = {key: value for key in self._keys if isinstance(value := info.get(key), float | np.floating)}
        for name, value in {**read, "the reward": (reward := number(reward, "the reward"))}.items():
            if not abs(value) <= _LARGEST:
                raise FloatingPointError(f"{name} is {value}")
        if not terminated:
            self._note(observation, reward)
        return result

    def _note(self, observation: Any, reward: float) -> None:
        parts = [leaf.pick(observation) for leaf in self._spaces.observation]
        if not all((np.abs(part, dtype=float) <= _LARGEST).all() for part in parts):
            raise FloatingPointError("the observation is not finite")
        self._seen = zlib.crc32(b"".join(part.tobytes() for part in (*parts, np.float64(reward))), self._seen)
