"""Finds out whether a controller carries state from one episode into the next, where that changes what it does.

What it holds may change for harmless reasons, as a log or a cache does. So a change is only a reason to look closer:
the controller is then shown the start of its first episode again, and must act as it did.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tether.envs.object_graph import held_by

_REPLAYED_STEPS = 100
# After this many replays that show nothing, there is one only each time that the number of episodes doubles.
_EARLY_REPLAYS = 8
# An action has changed if it moved by this share of its largest size. A solver's warm start moves it by less.
_TOLERANCE = 1e-3
# A larger array is taken to be a table or a network's weights.
_LARGEST_STATE = 1024
_ENVIRONMENTS = (gym.Env, gym.vector.VectorEnv)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class CarriedState:
    """Watches one controller. `found` names the value that was seen to carry over, once one has.

    With `thorough` false, only a real number that was overwritten leads to a replay, and a log that grew does not.
    """

    def __init__(self) -> None:
        self.found: str | None = None
        self.thorough = False
        self._episodes = 0
        self._replays = 0
        self._first_values: dict[tuple[str, ...], Any] = {}
        self._first_generators: dict[tuple[str, ...], Any] = {}
        self._inputs: list[Any] = []
        self._actions: list[np.ndarray] = []

    @property
    def wants_step(self) -> bool:
        return self._episodes == 1 and len(self._inputs) < _REPLAYED_STEPS

    def add_step(self, inputs: Any, action: np.ndarray) -> None:
        self._inputs.append(inputs)
        self._actions.append(action)

    def begin_episode(self, controller: Any, replay: Callable[[Sequence[Any]], list[np.ndarray]]) -> bool:
        """Comes after the controller's reset. Says whether it replayed, so that it must be reset again."""
        self._episodes += 1
        if self._episodes == 1:
            self._first_values = _values(controller)
            self._first_generators = {path: _state(x) for path, x in _generators(controller).items()}
            return False
        has_doubled = self._episodes.bit_count() == 1
        if self.found or not self._inputs or not (has_doubled or self._episodes <= _EARLY_REPLAYS or self.thorough):
            return False
        if self._replays >= _EARLY_REPLAYS and not has_doubled:
            return False
        changed = self._changed(_values(controller))
        if not changed:
            return False
        self._replays += 1
        with _rewound(_generators(controller), self._first_generators):
            again = replay(self._inputs)
        expected = self._actions
        if any(issubclass(type(value), _ENVIRONMENTS) for _, value in held_by(controller, _is_own)):
            # It may read the plant, which has moved on since. So two replays are compared with each other.
            with _rewound(_generators(controller), self._first_generators):
                expected = replay(self._inputs)
        if (np.abs(np.subtract(again, expected)) > _TOLERANCE * np.abs(expected).max(0)).any():
            self.found = changed
        return True

    def _changed(self, values: dict[tuple[str, ...], Any]) -> str | None:
        """The name of a value that is not as it was at the start of the first episode."""
        first = self._first_values
        paths = [path for path in first if path in values and values[path] != first[path]]
        reals = [path for path in paths if values[path][0]]
        added_or_gone = sorted(values.keys() ^ first.keys())
        paths = [*reals, *paths, *added_or_gone] if self.thorough else reals
        if not paths:
            return None
        names = [name for name in paths[0] if name.isidentifier() and name not in ("self", "function")]
        return ".".join(names) or "a value"


def _is_own(value: Any) -> bool:
    """A controller may hold the environment, whose state is not its own."""
    return not issubclass(type(value), _ENVIRONMENTS + _GENERATORS)


def _values(controller: Any) -> dict[tuple[str, ...], tuple[bool, Any]]:
    """For each number, array or container that it holds: whether it has real numbers, and what it holds."""
    values: dict[tuple[str, ...], tuple[bool, Any]] = {}
    for path, value in held_by(controller, _is_own):
        kind = type(value)
        if value is None or issubclass(kind, int | float | str):
            values[path] = (issubclass(kind, float), repr(value))
        elif hasattr(kind, "tolist") and hasattr(kind, "shape") and np.prod(value.shape) <= _LARGEST_STATE:
            is_real = "float" in str(getattr(value, "dtype", ""))
            values[path] = (is_real, repr(value.tolist()))
        elif issubclass(kind, list | dict | set):
            values[path] = (False, len(value))
    return values


def _generators(controller: Any) -> dict[tuple[str, ...], Any]:
    held = {path: value for path, value in held_by(controller, _is_own) if issubclass(type(value), _GENERATORS)}
    return held | {("numpy.random",): np.random, ("random",): random}


@contextlib.contextmanager
def _rewound(generators: dict[tuple[str, ...], Any], states: dict[tuple[str, ...], Any]) -> Iterator[None]:
    """So that a controller which acts at random draws what it drew at first, and then goes on as it would have."""
    now = {path: _state(generator) for path, generator in generators.items()}
    for path in generators.keys() & states.keys():
        _set_state(generators[path], states[path])
    try:
        yield
    finally:
        for path, generator in generators.items():
            _set_state(generator, now[path])


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)
