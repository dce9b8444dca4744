"""A model that is a function of the user's, which gives the states' derivatives or their next values."""

import contextlib
import linecache
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tether.errors import TetherError, is_tether_code, user_code_error
from tether.maths import integration
from tether.plants.definition import TIME, Definition, Keywords, require_known
from tether.plants.formulas import Values, names_read_from, one_number

# The integration of one part of a control step fails after this many steps.
_MAX_ATTEMPTS = 20_000
# Equations that read the time may have a pulse, which a solver's step longer than this share of dt could pass over.
_LONGEST_WITH_TIME = 1 / 16
# Rounding must not count as an error, so each state is also allowed this share of its size.
_RELATIVE_TOLERANCE = 1e-12
# After a failure, the rates are also tried this share of a control step further on, to find the one that is NaN there.
_PROBED_SHARE = 1e-3

_ADVICE_BY_ERROR = {
    jax.errors.TracerArrayConversionError: "uses NumPy on a value of the plant. Write jnp.sqrt for np.sqrt, and so on",
    jax.errors.TracerBoolConversionError: (
        "decides with a value of the plant. Write jnp.where(condition, a, b) for `if`, jnp.maximum and jnp.minimum for "
        "max and min, and & and | for `and` and `or`"
    ),
    jax.errors.TracerIntegerConversionError: "indexes with a value of the plant. Index a jnp.array, or use jnp.interp",
    jax.errors.ConcretizationTypeError: (
        "turns a value of the plant into a Python number. Write jnp.exp for math.exp, and leave out float() and int()"
    ),
}


@dataclass(frozen=True)
class Equations:
    function: Callable[..., Any]
    is_discrete: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "the plant").replace("<lambda>", "the plant")

    def simulator(self, keywords: Keywords) -> Any:
        from tether.plants.compiled import CompiledSimulator

        if not callable(self.function):
            raise TetherError(
                f"a Plant's equations are a function of v, not {self.function!r:.60}. "
                "For other models, use Plant.from_state_space or Plant.from_fmu."
            )
        if not keywords.states:
            raise TetherError('name each state with where it starts, as in states={"level": (0.5, 1.5)}.')
        if not keywords.inputs:
            raise TetherError('name each actuator with its bounds, as in inputs={"pump": (0, 2)}.')
        return CompiledSimulator(
            Definition.of(keywords, self.is_discrete, equations=self.function, is_discrete=self.is_discrete)
        )

    def with_value(self, keywords: Keywords, name: str, value: Any) -> None:
        """Equations have no variables but those that the keywords name."""


class Solved(NamedTuple):
    """The states during a control step, and how their integration has gone."""

    state: Array
    attempts: Array
    failure_time: Array  # in steps. It is NaN unless the integration has failed
    culprit: Array  # the index of the state that caused the failure
    is_undefined: Array  # whether that state's rate is not finite. Otherwise it changes too abruptly

    @staticmethod
    def starting_at(state: Array) -> "Solved":
        return Solved(state, jnp.zeros(()), jnp.full((), jnp.nan, float), jnp.zeros(()), jnp.zeros(()))


class EquationDynamics:
    """The `Dynamics` of equations. `tolerances` has the absolute error that each state may gain in a solver's step."""

    xp: Any = jnp
    repeat = staticmethod(jax.lax.while_loop)

    def __init__(
        self, definition: Definition, method: integration.Method, tolerances: Array, max_attempts: int = _MAX_ATTEMPTS
    ) -> None:
        self.follows_signals = not definition.is_discrete
        self._definition = definition
        self._method = method
        self._tolerances = tolerances
        self._max_attempts = max_attempts
        self._reads_time = False

    def read(self, solved: Solved) -> dict[str, Any]:
        return dict(zip(self._definition.states, solved.state, strict=True))

    def has_ended(self, solved: Solved) -> bool:
        return False

    def advance(self, solved: Solved, given_at: Callable[[Any], dict[str, Any]], start: Any, end: Any) -> Solved:
        if self._definition.is_discrete:
            return solved._replace(state=self._evaluate(solved.state, given_at(start)))

        # The last entry of the integrated vector is the time since `start`, in steps.
        def rates(vector: Array) -> Array:
            derivatives = self._evaluate(vector[:-1], given_at(start + vector[-1]))
            return jnp.append(self._definition.dt * derivatives, 1)

        def tolerance(vector: Array) -> Array:
            return jnp.append(self._tolerances, 1) + _RELATIVE_TOLERANCE * jnp.abs(vector)

        had_failed = ~jnp.isnan(solved.failure_time)
        duration = jnp.where(had_failed, 0, end - start)
        first = jnp.append(solved.state, 0)
        jax.eval_shape(rates, first)  # this finds out whether the equations read the time
        longest = _LONGEST_WITH_TIME if self._reads_time else jnp.inf
        solution = integration.integrate(self._method, rates, first, duration, tolerance, self._max_attempts, longest)

        reached = solution.state
        last_rates = rates(reached)
        further_rates = rates(reached + _PROBED_SHARE * last_rates)
        is_undefined = jnp.where(jnp.isfinite(last_rates).all(), jnp.isnan(further_rates), ~jnp.isfinite(last_rates))
        abruptness = jnp.nan_to_num(jnp.abs(further_rates - last_rates) / tolerance(reached))
        has_failed = solution.remaining > 0
        culprit = jnp.where(is_undefined.any(), is_undefined.argmax(), abruptness.argmax())
        return Solved(
            state=reached[:-1],
            attempts=solved.attempts + solution.attempts,
            failure_time=jnp.where(has_failed, start + reached[-1], solved.failure_time),
            culprit=jnp.where(has_failed, culprit, solved.culprit),
            is_undefined=jnp.where(has_failed, is_undefined.any(), solved.is_undefined),
        )

    def _evaluate(self, state: Array, given: dict[str, Any]) -> Array:
        definition = self._definition
        assert definition.equations
        known = given | dict(zip(definition.states, state, strict=True))
        values = Values(known, definition.outputs, definition.arrays, jnp)
        results = definition.equations(values)
        self._reads_time = TIME in names_read_from(values)
        noun = "next value" if definition.is_discrete else "derivative"
        if not isinstance(results, Mapping):
            raise TetherError(
                f"the equations must return a dict with each state's {noun} under its name, "
                f"not a {type(results).__name__}."
            )
        require_known(results, "the result of the equations", [*definition.states], "state")
        for name in definition.states:
            if name not in results:
                raise TetherError(f"the equations give no {noun} of {name}. Return it, or make {name} a parameter.")
        return jnp.stack([one_number(results[name], f"the {noun} of {name}", jnp) for name in definition.states])


def failure_message(definition: Definition, solved: Solved) -> str:
    name = list(definition.states)[int(solved.culprit)]
    where = (
        f"at time {solved.failure_time * definition.dt:.6g}, where {name} is {solved.state[int(solved.culprit)]:.6g}"
    )
    if solved.is_undefined:
        return (
            f"the derivative of {name} becomes NaN or infinite {where}. Look for a division by 0, or a root or a "
            "logarithm of a negative number. Guard those, as in jnp.sqrt(jnp.maximum(x, 0))."
        )
    return (
        f"the equations cannot be integrated accurately {where}. Either that grows without bound, or its derivative "
        "keeps jumping, as with jnp.sign. End such an episode with terminate, or smooth the jump, as in "
        "jnp.tanh(speed / 0.01)."
    )


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Name the line of a user's function that cannot be traced, and say what to write there."""
    try:
        yield
    except TetherError as error:
        raise TetherError(f"{error}{_users_line(error)}") from None
    except Exception as error:
        for kind, advice in _ADVICE_BY_ERROR.items():
            if isinstance(error, kind):
                raise TetherError(
                    f"the plant's functions are compiled by JAX (import jax.numpy as jnp), and one of them {advice}."
                    f"{_users_line(error)}"
                ) from None
        raise TetherError(str(user_code_error("a function of the plant failed", error))) from error


def _users_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    # The user's own frames come after Tether's first, and are not those of a library that they call.
    own = [frame for frame in frames if not is_tether_code(frame) and "-packages" not in frame.filename]
    own = [frame for frame in own if frame.filename != contextlib.__file__ and not frame.filename.startswith("<frozen")]
    if not own:
        return ""
    frame = own[-1]
    line = linecache.getline(frame.filename, frame.lineno or 0).strip()
    return f"\n  {frame.filename}, line {frame.lineno}, in {frame.name}:\n    {line}"
