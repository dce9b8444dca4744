"""Checks the keywords that a plant is given, and turns them into one `Definition`, whatever its model is."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.plants.formulas import Formula, unknown_name_error
from tether.plants.quantities import Range, in_steps, is_sequence, number, number_or_range, positive_number
from tether.plants.signals import Signal, signal_of

MAX_STEPS = 200_000
TIME = "time"
# Beside the plant's own names, its reward can read these.
REWARD_INPUTS = ("action", "previous_action", "terminated")
# An expression gives these names another meaning.
_RESERVED_NAMES = (TIME, *REWARD_INPUTS, "obs", "next_obs", "info", "reward", "truncated", "env")
# The keywords that give something for each of several names.
TABLES = (
    "states",
    "inputs",
    "parameters",
    "signals",
    "outputs",
    "initial_inputs",
    "noise",
    "delay",
    "rate_limit",
    "units",
)


@dataclass(frozen=True)
class Keywords:
    """The keywords of `Plant`, as the user gave them."""

    dt: Any
    duration: Any
    observe: Any
    reward: Any
    terminate: Any = None
    states: Any = field(default_factory=dict)
    inputs: Any = field(default_factory=dict)
    parameters: Any = field(default_factory=dict)
    signals: Any = field(default_factory=dict)
    outputs: Any = field(default_factory=dict)
    initial_inputs: Any = field(default_factory=dict)
    noise: Any = field(default_factory=dict)
    delay: Any = field(default_factory=dict)
    rate_limit: Any = field(default_factory=dict)
    units: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        for keyword in TABLES:
            table = getattr(self, keyword)
            if table is None:
                table = {}
            if not isinstance(table, Mapping) or not all(isinstance(name, str) and name for name in table):
                raise TetherError(f"{keyword} must be a dict whose keys are names, not {table!r:.60}.")
            # The copy keeps a later change to the user's own dict out of the plant.
            object.__setattr__(self, keyword, dict(table))
        observe = [self.observe] if isinstance(self.observe, str) else self.observe
        if not (is_sequence(observe) and len(observe) and all(isinstance(name, str) for name in observe)):
            raise TetherError(f'observe must be a list of names, such as ["level", "target"], not {observe!r:.60}.')
        object.__setattr__(self, "observe", list(observe))


@dataclass(frozen=True, eq=False)
class Definition:
    """All that defines a plant's episodes. Delays are in steps, and so are the rate limits.

    Attributes:
        states: How each state starts. For an FMU, it has only those whose start the user gave.
        computed: The names whose values an FMU gives.
        arrays: For a name that stands for an array, the names of its entries.
        equations: Gives the states' derivatives, or their next values if `is_discrete`. An FMU has none.
        whole_names: The names that can have only whole numbers, as an FMU's integers and Booleans can.
        takes_whole_steps: Whether the model cannot be advanced by part of a step.
    """

    dt: float
    steps: int
    states: dict[str, Range | Formula]
    inputs: dict[str, Range]
    initial_inputs: dict[str, Range | Formula]
    parameters: dict[str, Range]
    signals: dict[str, Signal]
    outputs: dict[str, Formula]
    observe: list[str]
    reward: Formula
    terminate: Formula | None
    noise: np.ndarray  # for each observed name
    delays: dict[str, Range]
    rate_limits: np.ndarray  # for each input
    units: dict[str, str]
    computed: Sequence[str] = ()
    arrays: Mapping[str, Sequence[str]] = field(default_factory=dict)
    whole_names: frozenset[str] = frozenset()
    equations: Callable[..., Any] | None = None
    is_discrete: bool = False
    takes_whole_steps: bool = False

    @staticmethod
    def of(keywords: Keywords, takes_whole_steps: bool, **from_model: Any) -> "Definition":
        dt = positive_number(keywords.dt, "dt")
        steps = _step_count(positive_number(keywords.duration, "duration"), dt)
        inputs = {name: _bounds(name, given) for name, given in keywords.inputs.items()}
        for keyword, known, kind in (
            ("initial_inputs", [*inputs], "input"),
            ("rate_limit", [*inputs], "input"),
            ("noise", keywords.observe, "observed value"),
            ("delay", [*inputs, *keywords.observe], "input or observed value"),
        ):
            require_known(getattr(keywords, keyword), keyword, known, kind)

        rates = {name: positive_number(rate, f"the rate limit of {name}") for name, rate in keywords.rate_limit.items()}
        definition = Definition(
            dt=dt,
            steps=steps,
            states={name: _start(given, f"the start of {name}") for name, given in keywords.states.items()},
            inputs=inputs,
            initial_inputs={name: _initial_input(name, bounds, keywords) for name, bounds in inputs.items()},
            parameters={
                name: number_or_range(given, f"the parameter {name}") for name, given in keywords.parameters.items()
            },
            signals={name: signal_of(given, name, dt, steps) for name, given in keywords.signals.items()},
            outputs={name: Formula(given, f"the output {name}") for name, given in keywords.outputs.items()},
            observe=keywords.observe,
            reward=Formula(keywords.reward, "the reward"),
            terminate=None if keywords.terminate is None else Formula(keywords.terminate, "terminate"),
            noise=np.array([_noise(name, keywords.noise.get(name, 0)) for name in keywords.observe]),
            delays={name: _delay(name, given, dt, steps, takes_whole_steps) for name, given in keywords.delay.items()},
            rate_limits=np.array([dt * rates.get(name, np.inf) for name in inputs]),
            units={name: str(unit) for name, unit in keywords.units.items()},
            takes_whole_steps=takes_whole_steps,
            **from_model,
        )
        definition._require_distinct_names()
        definition._require_known_names()
        return definition

    @functools.cached_property
    def names(self) -> list[str]:
        """Every name that has one number, in the order in which a simulation gives their values."""
        tables = (self.states, self.inputs, self.parameters, self.signals, self.computed, self.outputs)
        return list(dict.fromkeys([TIME, *(name for table in tables for name in table)]))

    @functools.cached_property
    def input_bounds(self) -> np.ndarray:
        """Two rows: the lower bounds, and the upper."""
        return np.reshape(list(self.inputs.values()), (-1, 2)).T

    @property
    def drawn_signals(self) -> list[Signal]:
        return [signal for signal in self.signals.values() if not signal.table]

    @functools.cached_property
    def share_counts(self) -> list[int]:
        """How many uniform numbers an episode has drawn after its ranges and delays, and after each drawn signal."""
        first = len(self.parameters) + len(self.starts) + len(self.inputs) + len(self.observe)
        return list(itertools.accumulate((2 * signal.levels for signal in self.drawn_signals), initial=first))

    @property
    def formulas(self) -> list[Formula]:
        return [self.reward, *filter(None, [self.terminate]), *self.outputs.values()]

    @property
    def known_ranges(self) -> dict[str, Range]:
        """The ranges that no episode can leave. A state has none, since its range is only where it starts."""
        signal_ranges = {name: signal.range for name, signal in self.signals.items()}
        return {TIME: Range(0, self.steps * self.dt), **self.inputs, **self.parameters, **signal_ranges}

    @property
    def dead_time(self) -> int:
        """The most steps for which the declared delays can hide an action from the observation."""
        on_inputs = [delay.high for name, delay in self.delays.items() if name in self.inputs]
        on_sensors = [delay.high for name, delay in self.delays.items() if name not in (*self.inputs, *self.signals)]
        return math.ceil(max(on_inputs, default=0) + max(on_sensors, default=0))

    @functools.cached_property
    def has_fractional_delay(self) -> bool:
        delays = () if self.takes_whole_steps else self.delays.values()
        return any(delay.low != delay.high or delay.low % 1 for delay in delays)

    def as_difference_equations(self, equations: Callable[..., Any]) -> "Definition":
        return dataclasses.replace(self, equations=equations, is_discrete=True, takes_whole_steps=True)

    def _require_distinct_names(self) -> None:
        keywords_by_name: dict[str, str] = {}
        for keyword in ("states", "inputs", "parameters", "signals", "outputs"):
            for name in getattr(self, keyword):
                if name in _RESERVED_NAMES:
                    raise TetherError(f"{keyword} has {name!r}, which has a meaning of its own. Choose another name.")
                if name in keywords_by_name:
                    raise TetherError(f"{name} is in both {keywords_by_name[name]} and {keyword}. Rename one of them.")
                if keyword == "outputs" and name in self.computed:
                    raise TetherError(f"outputs has {name!r}, which the model computes itself. Choose another name.")
                keywords_by_name[name] = keyword
        repeated = [name for name in self.observe if self.observe.count(name) > 1]
        if repeated:
            raise TetherError(f"observe names {repeated[0]} twice.")

    def _require_known_names(self) -> None:
        require_known(self.observe, "observe", self.names)
        require_known(self.units, "units", self.names)
        readable = [*self.names, *self.arrays]
        for formula in self.formulas:
            require_known(
                formula.names, formula.what, [*readable, *REWARD_INPUTS] if formula is self.reward else readable
            )

        drawn = [name for name, start in self.starts.items() if isinstance(start, Range)]
        known_at_start = [TIME, *self.parameters, *self.signals, *drawn]
        for name, start in self.starts.items():
            if isinstance(start, Formula):
                require_known(start.names, start.what, known_at_start, "parameter, signal or earlier start")
                known_at_start.append(name)

    @functools.cached_property
    def starts(self) -> dict[str, Range | Formula]:
        return self.states | self.initial_inputs


def require_known(names: Any, where: str, known: Sequence[str], kind: str = "name") -> None:
    known_set = set(known)
    for name in names:
        if name not in known_set:
            raise unknown_name_error(name, where, known, kind)


def _step_count(duration: float, dt: float) -> int:
    if duration / dt > MAX_STEPS + 0.5:
        raise TetherError(f"duration / dt is {duration / dt:,.0f} steps, and an episode may have up to {MAX_STEPS:,}.")
    if duration < dt:
        raise TetherError(f"duration is {duration:g}, which is less than one step of dt, {dt:g}.")
    return math.ceil(in_steps(duration, dt))


def _bounds(name: str, given: Any) -> Range:
    bounds = number_or_range(given, f"the input {name}")
    if np.float32(bounds.low) == np.float32(bounds.high):
        raise TetherError(f"the input {name} needs a lower and a higher bound, such as (0, 2), not {given!r:.60}.")
    return bounds


def _start(given: Any, what: str) -> Range | Formula:
    return Formula(given, what) if isinstance(given, str) or callable(given) else number_or_range(given, what)


def _initial_input(name: str, bounds: Range, keywords: Keywords) -> Range | Formula:
    nearest_zero = min(max(0, bounds.low), bounds.high)
    start = _start(keywords.initial_inputs.get(name, nearest_zero), f"the initial input {name}")
    if isinstance(start, Range) and (start.low < bounds.low or start.high > bounds.high):
        raise TetherError(f"the initial input {name} is outside its bounds, {bounds.low:g} to {bounds.high:g}.")
    return start


def _noise(name: str, given: Any) -> float:
    deviation = number(given, f"the noise of {name}")
    if deviation < 0:
        raise TetherError(f"the noise of {name} is a standard deviation, so it cannot be {deviation:g}.")
    return deviation


def _delay(name: str, given: Any, dt: float, steps: int, takes_whole_steps: bool) -> Range:
    delay = Range(*in_steps(number_or_range(given, f"the delay of {name}"), dt).tolist())
    if delay.low < 0 or delay.high >= steps:
        raise TetherError(f"the delay of {name} must be at least 0, and shorter than duration, not {given!r:.60}.")
    if takes_whole_steps and (delay.low % 1 or delay.high % 1):
        raise TetherError(
            f"the delay of {name} is {given!r:.60}, but this model moves only in whole steps. Give multiples of {dt:g}."
        )
    return delay
