"""Detects a controller that carries state from one episode into the next, where that changes its actions.

The values that a controller holds may change for harmless reasons, as a log or a cache does. So a change is only a
reason to look closer: the controller is then shown the start of its first episode again, and must act as it did.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tether.envs.object_graph import reachable_objects

# This many steps of the first episode are kept for the replays.
_REPLAYED_STEPS = 100
# After this many replays that show nothing, there is a replay only each time that the number of episodes doubles.
_EARLY_REPLAYS = 8
# An action has changed if it moved by more than this times max |action|. A solver's warm start moves it by less.
_TOLERANCE = 1e-3
# An array with more entries than this is taken to be a table or a network's weights, and not state.
_MAX_STATE_SIZE = 1024

_ENVIRONMENT_TYPES = (gym.Env, gym.vector.VectorEnv)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)

# The names of the attributes and keys that lead from the controller to a value that it holds.
_Path = tuple[str, ...]
# Resets the controller, shows it the inputs of some steps, and returns its action at each.
_Replay = Callable[[Sequence[Any]], list[np.ndarray]]


class _Snapshot(NamedTuple):
    """One value that a controller holds, in a form that can be compared later."""

    is_float: bool
    content: str | int  # the text of a number or an array, or the length of a container


class CarriedStateDetector:
    """Watches one controller over its episodes.

    Attributes:
        carried_name: The name of the value that was seen to carry over, once there is one.
        thorough: If true, any change leads to a replay, even a log that grew. If false, only a changed float does.
    """

    def __init__(self) -> None:
        self.carried_name: str | None = None
        self.thorough = False
        self._num_episodes = 0
        self._num_replays = 0
        # These describe the first episode.
        self._first_snapshots: dict[_Path, _Snapshot] = {}
        self._first_generator_states: dict[_Path, Any] = {}
        self._inputs: list[Any] = []
        self._actions: list[np.ndarray] = []

    @property
    def wants_step(self) -> bool:
        return self._num_episodes == 1 and len(self._inputs) < _REPLAYED_STEPS

    def add_step(self, inputs: Any, action: np.ndarray) -> None:
        self._inputs.append(inputs)
        self._actions.append(action)

    def begin_episode(self, controller: Any, replay: _Replay) -> bool:
        """Check a controller that has just been reset.

        Returns:
            Whether the controller was replayed. If so, the caller must reset it again.
        """
        self._num_episodes += 1
        if self._num_episodes == 1:
            self._first_snapshots = snapshots_of(controller)
            self._first_generator_states = _states_of(_generators(controller))
            return False
        if not self._is_check_due():
            return False
        changed_name = self._changed_name(snapshots_of(controller))
        if not changed_name:
            return False
        self._num_replays += 1
        if self._acts_differently(controller, replay):
            self.carried_name = changed_name
        return True

    def _is_check_due(self) -> bool:
        if self.carried_name or not self._inputs:
            return False
        is_power_of_two = self._num_episodes.bit_count() == 1
        if is_power_of_two:
            return True
        return self._num_replays < _EARLY_REPLAYS and (self.thorough or self._num_episodes <= _EARLY_REPLAYS)

    def _acts_differently(self, controller: Any, replay: _Replay) -> bool:
        def replay_first_episode() -> list[np.ndarray]:
            with _rewind_generators(_generators(controller), self._first_generator_states):
                return replay(self._inputs)

        actions = replay_first_episode()
        # A controller that holds the environment may read the plant, which has moved on since the first episode.
        # So for such a controller, two replays are compared with each other. Both are [step, entry of the action].
        expected = replay_first_episode() if _holds_environment(controller) else self._actions
        tolerance = _TOLERANCE * np.abs(expected).max(0)
        return bool((np.abs(np.subtract(actions, expected)) > tolerance).any())

    def _changed_name(self, snapshots: dict[_Path, _Snapshot]) -> str | None:
        """The name of a value that is not as it was at the start of the first episode. Floats are named first."""
        first = self._first_snapshots
        changed = [path for path in first if path in snapshots and snapshots[path] != first[path]]
        suspects = [path for path in changed if snapshots[path].is_float]
        if self.thorough:
            added_or_removed = sorted(snapshots.keys() ^ first.keys())
            suspects += changed + added_or_removed
        if not suspects:
            return None
        names = [name for name in suspects[0] if name.isidentifier() and name not in ("self", "function")]
        return ".".join(names) or "a value"


def _is_controllers_own(value: Any) -> bool:
    """Whether to look inside a value. The state of an environment or a random generator is not the controller's."""
    return not issubclass(type(value), _ENVIRONMENT_TYPES + _GENERATOR_TYPES)


def _holds_environment(controller: Any) -> bool:
    return any(
        issubclass(type(value), _ENVIRONMENT_TYPES) for _, value in reachable_objects(controller, _is_controllers_own)
    )


def snapshots_of(controller: Any) -> dict[_Path, _Snapshot]:
    """A snapshot of each number, string, small array and container that the controller holds."""
    snapshots = {}
    for path, value in reachable_objects(controller, _is_controllers_own):
        kind = type(value)
        if value is None or issubclass(kind, int | float | str):
            snapshots[path] = _Snapshot(is_float=issubclass(kind, float), content=repr(value))
        elif hasattr(kind, "tolist") and hasattr(kind, "shape") and np.prod(value.shape) <= _MAX_STATE_SIZE:
            is_float = "float" in str(getattr(value, "dtype", ""))
            snapshots[path] = _Snapshot(is_float=is_float, content=repr(value.tolist()))
        elif issubclass(kind, list | dict | set):
            snapshots[path] = _Snapshot(is_float=False, content=len(value))
    return snapshots


def _generators(controller: Any) -> dict[_Path, Any]:
    """The random generators that the controller holds, and the two global ones."""
    held = {
        path: value
        for path, value in reachable_objects(controller, _is_controllers_own)
        if issubclass(type(value), _GENERATOR_TYPES)
    }
    return held | {("numpy.random",): np.random, ("random",): random}


@contextlib.contextmanager
def _rewind_generators(generators: dict[_Path, Any], earlier_states: dict[_Path, Any]) -> Iterator[None]:
    """Let a controller that acts at random draw what it drew at first, and afterwards go on as it would have."""
    current_states = _states_of(generators)
    for path in generators.keys() & earlier_states.keys():
        _set_state(generators[path], earlier_states[path])
    try:
        yield
    finally:
        for path, generator in generators.items():
            _set_state(generator, current_states[path])


def _states_of(generators: dict[_Path, Any]) -> dict[_Path, Any]:
    return {path: _get_state(generator) for path, generator in generators.items()}


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)
