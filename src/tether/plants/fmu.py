"""A Functional Mock-up Unit (FMU) as the model of a plant: what its model description says, and how it is simulated."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError, import_extra, in_user_code
from tether.plants import episode as episodes
from tether.plants import naming
from tether.plants.definition import TIME, Definition, Keywords, require_known
from tether.plants.episode import Episode, Outcome
from tether.plants.fmu_process import FmuProcess
from tether.plants.quantities import Range, number_or_range
from tether.plants.simulation import Simulation

_TYPES_WITHOUT_NUMBERS = ("String", "Binary", "Clock")
_MAX_VARIABLES = 100_000
# Exporters write the largest float where a variable has no bound.
_NO_BOUND = 1e30


class Variable(NamedTuple):
    """One number of an FMU. An array of FMI 3 has one for each entry."""

    name: str  # as the plant calls it
    array: str  # the name of the array that it belongs to, if any
    causality: str
    is_settable: bool  # before the simulation begins
    is_input: bool  # whether it can be set during the simulation, as a tunable parameter can too
    is_state: bool
    is_whole: bool
    unit: str
    bounds: Range
    start: float


@dataclass(frozen=True)
class Fmu:
    """The `variables` are in the order in which an `FmuProcess` reads them."""

    path: Path
    content_hash: str
    variables: tuple[Variable, ...]
    references: tuple[tuple[str, int, int], ...]  # the type, the value reference and the size of each FMI variable
    model_exchange: bool
    takes_whole_steps: bool

    @staticmethod
    def of(given_path: str | os.PathLike, names: Mapping[str, str], model_exchange: bool | None) -> "Fmu":
        fmpy = import_extra("fmpy", "fmu")
        path = Path(given_path).expanduser().absolute()
        if not path.is_file():
            raise TetherError(f"there is no file {path}.")
        try:
            description = fmpy.read_model_description(path, validate=False)
            platforms = fmpy.supported_platforms(str(path))
        except Exception as error:
            raise TetherError(f"{path} is not an FMU, or is damaged ({error!s:.200}).") from None
        if description.fmiVersion.startswith("1"):
            raise TetherError(f"{path.name} follows FMI 1. Export it for FMI 2 or 3.")
        if fmpy.platform not in platforms:
            raise TetherError(
                f"{path.name} has no binary for {fmpy.platform}, only for: {', '.join(platforms) or 'none'}. "
                "Export it on this kind of machine, or if it has C code, run: fmpy compile FILE"
            )
        if model_exchange is None:
            model_exchange = description.coSimulation is None
        interface = description.modelExchange if model_exchange else description.coSimulation
        if interface is None:
            raise TetherError(
                f"{path.name} has no interface for {'model exchange' if model_exchange else 'co-simulation'}."
            )

        numeric = [
            variable
            for variable in description.modelVariables
            if variable.type not in _TYPES_WITHOUT_NUMBERS and variable.causality != "independent"
        ]
        sizes = [math.prod(variable.shape or ()) for variable in numeric]
        if sum(sizes) > _MAX_VARIABLES:
            raise TetherError(
                f"{path.name} has {sum(sizes):,} variables, and a plant may have up to {_MAX_VARIABLES:,}."
            )
        states = {variable.derivative.name for variable in numeric if variable.derivative}
        variables = [entry for variable in numeric for entry in _entries_of(variable, variable.name in states)]
        new_names = naming.renamed([variable.name for variable in variables], names)
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
        return Fmu(
            path=path,
            content_hash=content_hash,
            variables=tuple(variable._replace(name=name) for variable, name in zip(variables, new_names, strict=True)),
            references=tuple((each.type, each.valueReference, size) for each, size in zip(numeric, sizes, strict=True)),
            model_exchange=model_exchange,
            takes_whole_steps=not (model_exchange or interface.canHandleVariableCommunicationStepSize),
        )

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def by_name(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.variables}

    def with_value(self, keywords: Keywords, name: str, value: Any) -> Keywords | None:
        if name not in self.by_name:
            return None
        table = "parameters" if self.by_name[name].causality in ("parameter", "input") else "states"
        return dataclasses.replace(keywords, **{table: getattr(keywords, table) | {name: value}})

    def simulator(self, keywords: Keywords) -> "FmuSimulator":
        variables = self.by_name
        arrays: dict[str, list[str]] = {}
        for variable in self.variables:
            if variable.array:
                arrays.setdefault(variable.array, []).append(variable.name)
        given = self._with_inputs(naming.with_arrays_expanded(keywords, arrays))
        units = {TIME: "s"} | {name: variable.unit for name, variable in variables.items() if variable.unit}
        given = dataclasses.replace(given, units=units | given.units)

        settable = [name for name, variable in variables.items() if variable.is_settable]
        require_known(given.states, "states", settable, "variable whose start can be set")
        whole_names = frozenset(name for name, variable in variables.items() if variable.is_whole)
        definition = Definition.of(
            given, self.takes_whole_steps, computed=list(variables), arrays=arrays, whole_names=whole_names
        )
        naming.require_used(definition, given, variables)
        self._require_settable(definition)
        return FmuSimulator(self, definition)

    def _with_inputs(self, given: Keywords) -> Keywords:
        """Fill in the actuators, their bounds and their initial values from the model description."""
        own_inputs = {variable.name: variable for variable in self.variables if variable.is_input}
        assigned = {*given.signals, *given.parameters}
        unassigned = [name for name, each in own_inputs.items() if each.causality == "input" and name not in assigned]
        inputs = given.inputs or dict.fromkeys(unassigned)
        require_known(inputs, "inputs", [*own_inputs], "input")
        inputs = {name: own_inputs[name].bounds if bounds is None else bounds for name, bounds in inputs.items()}
        for name, bounds in inputs.items():
            if isinstance(bounds, Range) and not np.isfinite(bounds).all():
                raise TetherError(
                    f'{self.name} does not bound {name}. Give its bounds, as in inputs={{"{name}": (0, 1)}}.'
                )
        ranges = {name: number_or_range(bounds, f"the input {name}") for name, bounds in inputs.items()}
        starts = {name: np.clip(own_inputs[name].start, *bounds) for name, bounds in ranges.items()}
        return dataclasses.replace(given, inputs=inputs, initial_inputs=starts | given.initial_inputs)

    def _require_settable(self, definition: Definition) -> None:
        variables = self.by_name
        starts = {name: start for name, start in definition.states.items() if isinstance(start, Range)}
        for name, (low, high) in (definition.known_ranges | starts).items():
            variable = variables.get(name)
            if variable is None:
                continue
            if name in definition.signals and not variable.is_input:
                raise TetherError(f"{name} is not an input of {self.name}, so it cannot be a signal.")
            if not variable.is_settable:
                raise TetherError(f"{self.name} computes {name} itself, so it cannot be set.")
            if variable.is_whole and (low % 1 or high % 1):
                raise TetherError(f"{name} takes only whole numbers, so it cannot go from {low:g} to {high:g}.")
            if low < variable.bounds.low or high > variable.bounds.high:
                raise TetherError(
                    f"{name} goes from {low:g} to {high:g}, but {self.name} allows only "
                    f"{variable.bounds.low:g} to {variable.bounds.high:g}."
                )


def _entries_of(variable: Any, is_state: bool) -> list[Variable]:
    def attribute(name: str) -> Any:
        return getattr(variable, name) or getattr(variable.declaredType, name, None)

    low, high = float(attribute("min") or "-inf"), float(attribute("max") or "inf")
    if variable.type == "Boolean":
        low, high = 0, 1
    bounds = Range(-math.inf if low < -_NO_BOUND else low, math.inf if high > _NO_BOUND else high)
    words = (variable.start or "0").replace("true", "1").replace("false", "0").split()
    shape = variable.shape or ()
    is_given = variable.causality in ("input", "parameter") or variable.initial in ("exact", "approx")
    return [
        Variable(
            name=variable.name + "".join(f"[{position}]" for position in index),
            array=variable.name if len(shape) == 1 else "",
            causality=variable.causality,
            is_settable=is_given
            and variable.variability != "constant"
            and variable.initial != "calculated"
            and variable.causality != "structuralParameter",
            is_input=variable.causality == "input"
            or (variable.causality, variable.variability) == ("parameter", "tunable"),
            is_state=is_state,
            is_whole=variable.type not in ("Real", "Float32", "Float64"),
            unit=attribute("unit") or "",
            bounds=bounds,
            start=float(start),
        )
        for index, start in zip(np.ndindex(shape), np.resize(words, math.prod(shape)), strict=True)
    ]


@dataclass
class FmuSimulator:
    fmu: Fmu
    definition: Definition
    is_compiled: bool = False

    def simulation(self, size: int) -> Simulation:
        assert size == 1
        return _FmuSimulation(self.fmu, self.definition)


class _Reading(NamedTuple):
    values: list[float]
    has_ended: bool


class _FmuSimulation(Simulation):
    """One episode at a time, in a process of its own. It is also the `Dynamics` of that episode."""

    xp: Any = np
    follows_signals = False

    def __init__(self, fmu: Fmu, definition: Definition) -> None:
        # An inner variable may be NaN by design. A cost that reads one refuses that by itself.
        essential = [variable.name for variable in fmu.variables if variable.causality == "output" or variable.is_state]
        super().__init__(definition, 1, checked_names=[*essential, *definition.observe, *definition.outputs])
        self._indices = {variable.name: index for index, variable in enumerate(fmu.variables)}
        self._inputs = [name for name in (*definition.inputs, *definition.signals) if name in self._indices]
        starts = [variable.start for variable in fmu.variables]
        self._process = FmuProcess(fmu.path, fmu.references, starts, fmu.model_exchange)

    def close(self) -> None:
        self._process.close()

    def _begin(self, started: Mapping[int, Episode]) -> Outcome:
        definition = self.definition
        (episode,) = started.values()
        given = episodes.given_values(definition, episode, episode.positions[0], 0.0, np)
        given |= zip(definition.states, episode.state, strict=True)
        settings = {self._indices[name]: float(value) for name, value in given.items() if name in self._indices}
        self._reading = _Reading(*self._process.start(settings))
        with in_user_code("a function of the plant failed"), np.errstate(all="ignore"):
            self._episode, outcome = episodes.begin(definition, self, episode, self._reading)
        return Outcome._make(np.asarray(array)[None] for array in outcome)

    def _advance(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        with in_user_code("a function of the plant failed"), np.errstate(all="ignore"):
            self._episode, self._reading, outcome = episodes.transition(
                self.definition, self, self._episode, self._reading, actions[0]
            )
        return Outcome._make(np.asarray(array)[None] for array in outcome)

    def advance(self, reading: _Reading, given_at: Callable[[Any], dict[str, Any]], start: Any, end: Any) -> _Reading:
        if reading.has_ended:
            return reading
        given = given_at(start)
        settings = {self._indices[name]: float(given[name]) for name in self._inputs}
        dt = self.definition.dt
        return _Reading(*self._process.advance(settings, float(start * dt), float((end - start) * dt)))

    def read(self, reading: _Reading) -> dict[str, float]:
        return dict(zip(self._indices, reading.values, strict=True))

    def has_ended(self, reading: _Reading) -> bool:
        return reading.has_ended

    def repeat(self, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
        while condition(carry):
            carry = body(carry)
        return carry
