"""A linear model from python-control or SciPy, as the equations of a plant."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import linalg, signal

from tether.errors import TetherError
from tether.plants import naming
from tether.plants.compiled import CompiledSimulator
from tether.plants.definition import Definition, Keywords, require_known
from tether.plants.formulas import Values
from tether.plants.quantities import positive_number

# A transfer function without poles gets this state, which stays at 0.
_NO_DYNAMICS = np.zeros((1, 1))


@dataclass(frozen=True, eq=False)
class StateSpace:
    """`dynamics` is [A B], and `outputs` is [C D]. `period` is 0 for continuous time, and NaN if it is unspecified."""

    dynamics: np.ndarray
    outputs: np.ndarray
    period: float
    state_names: list[str]
    input_names: list[str]
    output_names: list[str]
    name = "the linear system"

    @staticmethod
    def of(system: Any, names: Mapping[str, str]) -> "StateSpace":
        try:
            if isinstance(system, tuple | list):
                system = _system_of(system)
            a, b, c, d = _matrices(system)
        except ValueError as error:
            raise TetherError(f"the system has no state-space form: {error}") from None
        if not len(a):
            a, b, c = _NO_DYNAMICS, np.zeros((1, d.shape[1])), np.zeros((len(d), 1))
        dynamics, outputs = np.hstack([a, b]), np.hstack([c, d])
        if not (np.isfinite(dynamics).all() and np.isfinite(outputs).all()):
            raise TetherError("the system has a coefficient that is NaN or infinite.")
        own_names = [
            *_labels(system, "state", "x", len(a)),
            *_labels(system, "input", "u", b.shape[1]),
            *_labels(system, "output", "y", len(c)),
        ]
        all_names = naming.renamed(own_names, names)
        period = getattr(system, "dt", None)
        first_output = dynamics.shape[1]
        return StateSpace(
            dynamics=dynamics,
            outputs=outputs,
            period=np.nan if period is True else float(period or 0),
            state_names=all_names[: len(a)],
            input_names=all_names[len(a) : first_output],
            output_names=all_names[first_output:],
        )

    def with_value(self, keywords: Keywords, name: str, value: Any) -> Keywords | None:
        return (
            dataclasses.replace(keywords, states=keywords.states | {name: value}) if name in self.state_names else None
        )

    def simulator(self, keywords: Keywords) -> CompiledSimulator:
        arrays = self._arrays
        given = naming.with_arrays_expanded(keywords, arrays)
        require_known(given.states, "states", self.state_names, "state")
        require_known(given.inputs, "inputs", self.input_names, "input")
        for name in self.input_names:
            if not any(name in table for table in (given.inputs, given.signals, given.parameters)):
                raise TetherError(f"the system's input {name} is not given. Put it in inputs, signals or parameters.")
        dt = positive_number(given.dt, "dt")
        if self.period > 0 and not np.isclose(self.period, dt, rtol=1e-9, atol=0):
            raise TetherError(f"the system is sampled every {self.period:g}, so dt must be that, and not {dt:g}.")

        states = dict.fromkeys(self.state_names, 0.0) | given.states
        completed = dataclasses.replace(given, states=states, outputs=self._output_functions(given) | given.outputs)
        is_discrete = self.period != 0
        equations = functools.partial(self._products, self.dynamics)
        definition = Definition.of(completed, is_discrete, equations=equations, is_discrete=is_discrete, arrays=arrays)
        naming.require_used(definition, given, self.input_names)

        inputs_are_held = all(definition.signals[name].is_held for name in self.input_names if name in given.signals)
        if not is_discrete and inputs_are_held and not definition.has_fractional_delay:
            definition = definition.as_difference_equations(functools.partial(self._products, self._discretised(dt)))
        return CompiledSimulator(definition)

    @property
    def _arrays(self) -> dict[str, list[str]]:
        """The outputs also make up the array `y` if any of them kept its default name, and so on."""
        groups = {"x": self.state_names, "u": self.input_names, "y": self.output_names}
        return {letter: names for letter, names in groups.items() if set(names) & set(_numbered(letter, len(names)))}

    def _output_functions(self, given: Keywords) -> dict[str, Any]:
        functions = {}
        for name, row in zip(self.output_names, self.outputs, strict=True):
            if name in given.outputs:
                raise TetherError(f"outputs has {name!r}, which the system computes itself. Choose another name.")
            # An output may have the name of the state that it shows.
            is_state = name in self.state_names and (row == np.eye(len(row))[self.state_names.index(name)]).all()
            if not is_state:
                functions[name] = functools.partial(self._product, row)
        return functions

    def _discretised(self, dt: float) -> np.ndarray:
        """[A B] for inputs that are held over each step."""
        states, columns = self.dynamics.shape
        return linalg.expm(dt * np.pad(self.dynamics, [(0, columns - states), (0, 0)]))[:states]

    def _product(self, matrix: np.ndarray, values: Values) -> Any:
        return matrix @ jnp.stack([values[name] for name in (*self.state_names, *self.input_names)])

    def _products(self, matrix: np.ndarray, values: Values) -> dict[str, Any]:
        return dict(zip(self.state_names, self._product(matrix, values), strict=True))


def _numbered(letter: str, count: int) -> list[str]:
    return [f"{letter}[{index}]" for index in range(count)]


def _labels(system: Any, kind: str, letter: str, count: int) -> list[str]:
    """The names that python-control has, or else ones like its defaults. A lone `y[0]` is called `y`."""
    labels = list(getattr(system, f"{kind}_labels", None) or ())
    if len(labels) != count:
        labels = _numbered(letter, count)
    return [letter] if labels == _numbered(letter, 1) else labels


def _matrices(system: Any) -> Sequence[np.ndarray]:
    try:
        if hasattr(system, "num") and hasattr(system, "input_labels"):
            return _realised(system.num, system.den)
        if isinstance(system, signal.lti | signal.dlti):
            system = system.to_ss()
        return [np.atleast_2d(np.asarray(matrix, float)) for matrix in (system.A, system.B, system.C, system.D)]
    except AttributeError:
        raise TetherError(
            "give a state-space model or a transfer function from python-control or SciPy, or the matrices "
            f"(A, B, C, D), not {system!r:.60}."
        ) from None


def _system_of(parts: Sequence[Any]) -> Any:
    """SciPy writes a discrete system as the parts of a continuous one, followed by its period."""
    if len(parts) == 3:
        raise TetherError(
            "three parts may be (numerator, denominator, dt) or (zeros, poles, gain). Say which, with "
            "scipy.signal.dlti(numerator, denominator, dt=dt) or scipy.signal.ZerosPolesGain(zeros, poles, gain)."
        )
    if len(parts) < 4:
        return signal.lti(*parts)
    a, b, c, d, *period = parts
    if np.ndim(d) == 0:
        d = np.full((len(np.atleast_2d(c)), np.atleast_2d(b).shape[1]), d)
    return signal.dlti(a, b, c, d, dt=period[0]) if period else signal.lti(a, b, c, d)


def _realised(numerators: Any, denominators: Any) -> Sequence[np.ndarray]:
    """Give each entry of a matrix of transfer functions its own states. python-control would need Slycot for this."""
    outputs, inputs = len(numerators), len(numerators[0])
    blocks = []
    d = np.zeros((outputs, inputs))
    for row, column in np.ndindex(outputs, inputs):
        if np.any(numerators[row][column]):
            a, b, c, [[d[row, column]]] = signal.tf2ss(numerators[row][column], denominators[row][column])
            blocks.append((a, b * np.eye(inputs)[column], np.eye(outputs)[:, [row]] * c))
    if not blocks:
        raise ValueError("its transfer function is 0.")
    a_blocks, b_blocks, c_blocks = zip(*blocks, strict=True)
    return linalg.block_diag(*a_blocks), np.vstack(b_blocks), np.hstack(c_blocks), d
