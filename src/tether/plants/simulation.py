"""The interfaces behind a `Plant`: a model, and a simulation of some of its episodes side by side."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tether.errors import SimulationFailed, TetherError
from tether.plants.definition import Definition, Keywords
from tether.plants.episode import Draws, Episode, Outcome, episode_of


class Simulation(abc.ABC):
    """`size` episodes that are stepped together. This class adds the sensors' noise, and refuses what is not finite.

    A subclass advances the model. Only the rows of an outcome that were reset or active mean anything.
    """

    def __init__(self, definition: Definition, size: int, checked_names: Sequence[str]) -> None:
        """The values of the `checked_names` must be finite."""
        self.definition = definition
        self.size = size
        self.steps = np.zeros(size, int)  # of each episode so far
        self._noise = np.zeros((size, definition.steps + 1, len(definition.observe)))
        self._checked = np.flatnonzero(np.isin(definition.names, checked_names))

    def reset(self, draws: Mapping[int, Draws]) -> Outcome:
        """Start a new episode in each of some rows, each with its own draws."""
        episodes = {}
        for row, (shares, noise) in draws.items():
            self._noise[row] = noise
            episodes[row] = episode_of(self.definition, shares, np)
        rows = list(draws)
        self.steps[rows] = 0
        return self._measured(self._begin(episodes), rows)

    def step(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        if np.isnan(actions).any():
            row, column = np.argwhere(np.isnan(actions))[0]
            name = list(self.definition.inputs)[column]
            raise TetherError(f"the action for {name} is nan at time {self.steps[row] * self.definition.dt:g}.")
        outcome = self._advance(np.asarray(actions, float), active)
        self.steps += active
        return self._measured(outcome, active)

    def info(self, values: np.ndarray) -> dict[str, Any]:
        """One row of an outcome's values, by name."""
        info = dict(zip(self.definition.names, values.tolist(), strict=True))
        return info | {name: np.array([info[key] for key in keys]) for name, keys in self.definition.arrays.items()}

    def close(self) -> None:  # noqa: B027
        """Release what the simulation holds."""

    @abc.abstractmethod
    def _begin(self, episodes: Mapping[int, Episode]) -> Outcome:
        """Put the episodes in their rows."""

    @abc.abstractmethod
    def _advance(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        """Take a step in each active row."""

    def _measured(self, outcome: Outcome, rows: Any) -> Outcome:
        numbers = np.column_stack([outcome.values[:, self._checked], outcome.reward])[rows]
        if not np.isfinite(numbers).all():
            row, column = np.argwhere(~np.isfinite(numbers))[0]
            names = [*(self.definition.names[index] for index in self._checked), "the reward"]
            time = self.steps[rows][row] * self.definition.dt
            raise SimulationFailed(f"{names[column]} is {numbers[row, column]} at time {time:g}.")
        return outcome._replace(observation=outcome.observation + self._noise[np.arange(self.size), self.steps])


class Simulator(Protocol):
    """A model with a plant's keywords. All the instances of a plant share one, and so share its compiled code."""

    definition: Definition
    is_compiled: bool  # otherwise a simulation holds only one episode

    def simulation(self, size: int) -> Simulation: ...


class Model(Protocol):
    """What a plant is made from. It is plain data, which can be sent to another process and hashed."""

    @property
    def name(self) -> str: ...

    def simulator(self, keywords: Keywords) -> Simulator: ...

    def with_value(self, keywords: Keywords, name: str, value: Any) -> Keywords | None:
        """The keywords with a value for one of the model's own variables, or None if it has no such variable."""
