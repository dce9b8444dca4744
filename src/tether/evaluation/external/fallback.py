"""Runs a controller of the user's own as a guard's fallback."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.errors import RunFailed, TetherError, in_user_code
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.policy.input_range import InputRange
from tether.spaces import Entries, Observation, Spaces, nest

# A fallback is recognised by its actions on this many made-up observations.
_PROBES = 8
_TOLERANCE = 1e-4


class NamedFallback(NamedTuple):
    """What a policy file holds of a fallback that is outside it. `response` is None if that could not be found."""

    name: str
    response: list[float] | None

    @property
    def advice(self) -> str:
        return (
            f"this policy's guard hands over to {self.name!r:.60}, and a policy file runs no code. Give that "
            "controller again, as in tether.load(path, fallback=...) or --fallback file.py:Name."
        )

    def action(self, observation: Observation, previous_action: np.ndarray | None, takes_over: bool) -> np.ndarray:
        raise TetherError(self.advice)

    def identity(self, input_range: InputRange) -> "NamedFallback":
        return self

    def is_same_as(self, other: "NamedFallback") -> bool:
        if self.response is None or other.response is None:
            return self == other
        is_same_size = len(self.response) == len(other.response)
        return is_same_size and np.allclose(self.response, other.response, rtol=_TOLERANCE, atol=_TOLERANCE)


class ExternalFallback:
    """It is reset whenever it takes over, and is called only while the guard acts.

    Args:
        make: Gives a new instance of the controller.
        spaces: The environment's spaces.
        visible: The indices of the observation's leaves that a deployed controller has.
    """

    def __init__(self, make: Callable[[], ExternalController], spaces: Spaces, visible: tuple[int, ...]) -> None:
        self._make = make
        self._all_spaces = spaces
        self._visible = visible
        self._spaces = dataclasses.replace(spaces, observation=tuple(spaces.observation[index] for index in visible))
        self._controller = make()
        self._steps = 0
        self.name = self._controller.name
        if self._controller.takes_info:
            raise TetherError(f"the fallback {self.name} reads info, which a deployed controller does not have.")

    @staticmethod
    def of(given: Any, spaces: Spaces, visible: tuple[int, ...], name: str | None = None) -> "ExternalFallback":
        """From a function, a class or an object. Each instance has its own copy of an object."""

        def make() -> ExternalController:
            with in_user_code("the fallback cannot be copied for each episode. Give a class that makes it"):
                return ExternalController(copy.deepcopy(given), name)

        return ExternalFallback(make, spaces, visible)

    def another(self) -> "ExternalFallback":
        return ExternalFallback(self._make, self._all_spaces, self._visible)

    def action(self, observation: Observation, previous_action: np.ndarray | None, takes_over: bool) -> np.ndarray:
        """Both actions are raw. There is no previous one at an episode's first step."""
        spaces = self._spaces
        actions = spaces.actions
        inputs = Inputs(
            observation=nest(spaces.observation, [observation.parts[index] for index in self._visible]),
            info={},
            legal=self._all_spaces.legal(observation),
            seed=0,
            previous_action=None if previous_action is None else actions.for_environment(previous_action),
        )
        if takes_over:
            if self._steps and not self._controller.can_restart:
                self._controller = self._make()
            self._controller.restart(spaces, inputs)
            self._steps = 0
        self._steps += 1
        return actions.encode(self._controller.checked_action(spaces, inputs, self._steps, sample=False))

    def identity(self, input_range: InputRange) -> NamedFallback:
        """Its name, and its actions on made-up observations, by which an edit of its gains is noticed."""
        try:
            return NamedFallback(self.name, np.ravel([*self.another()._answers(input_range)]).tolist())
        except RunFailed:
            return NamedFallback(self.name, None)

    def require_separate_instances(self, input_range: InputRange) -> None:
        """Refuse a controller whose state is in a closure or a global, which all the parallel episodes would share."""
        try:
            alone = [*self.another()._answers(input_range)]
            in_turns = [*zip(self.another()._answers(input_range), self.another()._answers(input_range), strict=True)]
        except RunFailed:
            return
        if not np.allclose(np.array(alone)[:, None], in_turns, atol=_TOLERANCE):
            raise TetherError(
                f"two instances of the fallback {self.name} act differently on the same observations. It draws random "
                "numbers, or keeps its state in a closure or a global. Give a class, with the state in its attributes."
            )

    def _answers(self, input_range: InputRange) -> Iterator[np.ndarray]:
        spaces = self._all_spaces
        entries = Entries.of(spaces, self._visible)
        lowest = [np.nan_to_num(leaf.bounds[0], neginf=0).astype(leaf.stored) for leaf in spaces.observation]
        mask = np.ones(sum(spaces.actions.choices), bool) if spaces.masked else None
        action = np.zeros(spaces.actions.size, np.float32)
        vectors = input_range.usual_values(np.random.default_rng(0).random((_PROBES, entries.size)))
        for step, vector in enumerate(vectors.astype(np.float32)):
            drawn = dict(enumerate(entries.observation(vector).parts)) if entries.size else {}
            parts = [drawn[index] if index in entries.indices else part for index, part in enumerate(lowest)]
            action = self.action(Observation(tuple(parts), mask), action, takes_over=step == 0)
            yield action
