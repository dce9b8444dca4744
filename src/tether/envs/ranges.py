"""All that an environment draws from a range that the user stated, which is what a search for a breach may choose."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.envs.calls import layers
from tether.envs.environment import Environment
from tether.envs.randomised import randomised_layers
from tether.errors import TetherError
from tether.plants.cases import Case
from tether.plants.definition import Definition
from tether.plants.episode import episode_of
from tether.plants.plant import Plant


class Ranges(NamedTuple):
    """An episode draws a share, from 0 to 1, of each of `size` ranges. `values` says what some shares mean, by name."""

    size: int
    values: Callable[[np.ndarray], dict[str, Any]]

    @property
    def varied(self) -> np.ndarray:
        """The indices of the shares that matter. A plant also draws one for each number that is fixed."""
        lowest = self.values(np.zeros(self.size))
        return np.flatnonzero([self.values(0.999 * unit) != lowest for unit in np.eye(self.size)])

    def seed_of(self, code: str) -> int:
        return Case.of_code(code, self.size).seed


def ranges_of(environment: Environment) -> Ranges:
    for layer in randomised_layers(environment.made):
        return Ranges(layer.num_ranges, layer.arguments_at)
    for layer in layers(environment.made):
        if isinstance(layer, Plant):
            ranges = Ranges(layer.definition.share_counts[-1], functools.partial(_plant_values, layer.definition))
            if len(ranges.varied):
                return ranges
    raise TetherError(
        f"{environment.name} draws nothing from a stated range, so there is nothing to search. Give its arguments "
        "ranges, as in --randomise gain=0.8..1.2, or give a Plant's starts, parameters, delays or signals ranges."
    )


def _plant_values(definition: Definition, shares: np.ndarray) -> dict[str, Any]:
    """Only what is drawn from a range is named. A signal that changes has each of its levels, as [time, level]."""
    episode = episode_of(definition, shares, np)
    numbers = {
        **dict(zip(definition.parameters, episode.parameters, strict=True)),
        **dict(zip(definition.states, episode.state, strict=True)),
        **dict(zip(definition.inputs, episode.action, strict=True)),
    }
    delays = dict(zip(definition.observe, episode.sensor_delays, strict=True))
    delays |= zip(definition.inputs, episode.input_delays, strict=True)

    def is_range(given: Any) -> bool:
        return getattr(given, "low", 0) < getattr(given, "high", 0)

    values: dict[str, Any] = {
        name: float(numbers[name]) for name, given in definition.parameters.items() if is_range(given)
    }
    values |= {
        f"{name} at the start": float(numbers[name]) for name, given in definition.starts.items() if is_range(given)
    }
    values |= {
        f"delay.{name}": float(delays[name] * definition.dt)
        for name, given in definition.delays.items()
        if is_range(given)
    }
    drawn_signals = {name: signal for name, signal in definition.signals.items() if not signal.table}
    for (name, signal), table in zip(drawn_signals.items(), episode.tables, strict=True):
        levels = [
            [time * definition.dt, level]
            for time, level in np.transpose(table)[::2].tolist()
            if time < definition.steps
        ]
        if is_range(signal.range):
            values[name] = levels if signal.levels > 1 else levels[0][1]
    return values
