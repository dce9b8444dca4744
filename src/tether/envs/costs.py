"""Reads a step's costs into one row of signals."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.nan_reads import NanReads
from tether.errors import TetherError, did_you_mean
from tether.expressions.expression import FURTHER, Expression
from tether.spaces import Actions, nest

_FIRST = ("obs", "action", "info")
# A final state is tried with this many actions, spread from the lowest to the highest.
_TRIED_ACTIONS = 17
# What is overlooked at an episode's end when it could be anything.
UNKNOWN = 1e30
# A value that meets a bound exactly may pass it by this share in single precision.
ROUNDING = float(np.finfo(np.float32).eps)
_SCALARS = float, np.float32, bool, np.bool_


class Step(NamedTuple):
    """All that a cost may read. A simulator may leave None in a field that no cost asks for."""

    obs: Any
    action: Any
    info: Mapping
    next_obs: Any
    previous_action: Any
    reward: Any
    terminated: Any
    truncated: Any
    env: Any


class Attributes:
    """An environment as a cost sees it: an attribute is that of the outermost wrapper that has it."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        return self._find(name)

    @staticmethod
    def of(env: Any) -> Any:
        return Attributes(env.get_wrapper_attr) if hasattr(env, "get_wrapper_attr") else env


class Cost(NamedTuple):
    """With no function, the cost's value is `info[name]`, and zero on a step whose info lacks it.

    A function takes the first `positional` fields of a `Step`, and then those that are `named`. `sign` is -1 where less
    is worse.

    Training and the rollout work with a cost that is summed over an episode. Under a limit on a sum, that is the value
    itself. Under a limit `of` the peak or the final value, it is how far the value is beyond the `bound`, on the steps
    that the limit covers.
    """

    name: str
    function: Callable[..., Any] | None = None
    positional: int = 0
    named: tuple[str, ...] = ()
    sign: int = 1
    only_positive: bool = False
    of: str = "sum"
    bound: float = 0.0

    @staticmethod
    def defined_by(name: str, given: Callable[..., Any] | str | None, refused: tuple[str, ...] = ()) -> "Cost":
        """`refused` are the functions that an expression may not apply to a single number."""
        if isinstance(given, str):
            expression = Expression(given, refused)
            return Cost(name, expression, len(_FIRST), expression.further)
        if given is None:
            return Cost(name)
        return Cost(name, given, *_parameters(name, given))

    @property
    def keys(self) -> tuple[str, ...]:
        """Of the info, as far as they can be told."""
        return self.function.keys if isinstance(self.function, Expression) else () if self.function else (self.name,)

    @property
    def misses_last_state(self) -> bool:
        """No action is chosen from an episode's last observation, so what a cost reads from `obs` never sees it."""
        if isinstance(self.function, Expression):
            return self.function.reads_obs
        return self.positional > 0 or "obs" in self.named

    @property
    def blind_spots(self) -> str:
        """How it may miss an episode's end, with the cures."""
        sentences = []
        if self.misses_last_state:
            sentences.append(
                "`obs` is the state before a step, so it is never the last. Tether tries the cost on the last state "
                "too, and there it was higher, or failed. Write the cost with next_obs."
            )
        if self.keys:
            keys = " or ".join(self.keys)
            sentences.append(f"Where a last step lacks {keys}, the cost is not known. Give it there.")
        return " ".join(sentences)

    def value(self, step: Step, xp: Any = np, zeros: bool | None = None) -> Any:
        """The value that the user defined. `zeros` is as in `Expression`."""
        # A step that has no value takes no part in a peak.
        absent = -self.sign * np.inf if self.of == "peak" else 0.0
        if self.function is None:
            return self._as_number(step.info.get(self.name, absent), xp)
        if isinstance(self.function, Expression):
            named = {name: getattr(step, name) for name in self.named}
            value = self.function(step.obs, step.action, step.info, xp=xp, zeros=zeros, absent=absent, **named)
            return self._as_number(value, xp)
        reads = NanReads(self.name, xp)
        step = step._replace(info=reads.watch(step.info, "info"), env=reads.watch_attributes(step.env, "env"))
        named = {name: getattr(step, name) for name in self.named}
        value = self._as_number(self.function(*step[: self.positional], **named), xp)
        unknown = reads.found
        if "next_obs" in self.named and (xp is not np or step.terminated):
            # Any other observation that is not finite stops the run.
            unknown |= xp.logical_not(_is_finite(step.next_obs, xp))
        return value if unknown is False else xp.where(unknown, np.nan, value)[()]

    def _as_number(self, value: Any, xp: Any) -> Any:
        return number(value, f"the cost {self.name!r}") if xp is np else xp.asarray(value, float).reshape(())

    def summand(self, value: Any, step: Step, xp: Any = np) -> Any:
        """What a step with this value adds to its episode's sum."""
        if self.of == "sum":
            return xp.maximum(value, 0) if self.only_positive else value
        excess = self.sign * (value - self.bound)
        excess = xp.where(excess <= ROUNDING * abs(self.bound), 0.0, excess)
        return excess if self.of == "peak" else excess * xp.logical_or(step.terminated, step.truncated)

    def at(self, step: Step, xp: Any = np, zeros: bool | None = None) -> Any:
        return self.summand(self.value(step, xp, zeros), step, xp)

    def uncounted(self, last: Step, counted: Any, actions: Sequence[Any], xp: Any = np) -> Any:
        """By how much an episode's end may be worse than was counted. It is `UNKNOWN` where it could be anything."""
        worse: list[Any] = [0.0]
        if self.misses_last_state:
            worse.append(self._in_last_state(last, counted, actions, xp))
            worse.append(xp.where(_is_finite(last.next_obs, xp), 0.0, UNKNOWN))
        if any(key not in last.info for key in self.keys):
            if self.of == "final":
                worse.append(UNKNOWN)
            elif self.function is not None:
                worse += [self._worsening(self.at(last, xp, zeros), counted) for zeros in (False, True)]
        most = functools.reduce(xp.maximum, worse)
        return xp.where(most < UNKNOWN, most, UNKNOWN)

    def _worsening(self, summand: Any, counted: Any) -> Any:
        return (self.sign if self.of == "sum" else 1) * (summand - counted)

    def _in_last_state(self, last: Step, counted: Any, actions: Sequence[Any], xp: Any) -> Any:
        """By how much it is worse than the one before, whatever is done there, and whether it stays or moves on."""
        onward = "next_obs" in self.named and hasattr(last.obs, "shape")
        later = [last.next_obs, 2 * last.next_obs - last.obs] if onward else [last.next_obs]
        least: Any = np.inf
        for action, reached in itertools.product((last.action, *actions), later):
            imagined = last._replace(obs=last.next_obs, action=action, next_obs=reached)
            least = xp.fmin(least, self._worsening(self.at(imagined, xp), counted))
            if isinstance(least, float) and least <= 0:
                break
        # A function that remembers its last arguments is left with the real ones.
        self.at(last, xp)
        return least

    def __str__(self) -> str:
        if self.function is None:
            return f'info["{self.name}"]'
        if isinstance(self.function, Expression):
            return self.function.text
        return f"your function {getattr(self.function, '__name__', type(self.function).__name__)}"


def _is_finite(observation: Any, xp: Any) -> Any:
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return xp.asarray([_is_finite(part, xp) for part in parts], bool).all()
    return observation is None or xp.isfinite(xp.asarray(observation, float)).all()


def _parameters(name: str, function: Callable[..., Any]) -> tuple[int, tuple[str, ...]]:
    """The first three go by position, unless their names plainly ask for other inputs."""
    try:
        every = list(inspect.signature(function).parameters.values())
    except ValueError:
        return len(_FIRST), ()
    listed = [x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    ordered = [x for x in listed if x.kind != x.KEYWORD_ONLY]
    first = [x.name for x in ordered[: len(_FIRST)]]
    if any(x.kind in (x.VAR_POSITIONAL, x.POSITIONAL_ONLY) for x in every):
        positional = len(_FIRST)
    elif set(first) <= set(Step._fields):
        positional = len(_FIRST) * (tuple(first) == _FIRST)
    elif len(first) == len(_FIRST):
        positional = len(list(itertools.dropwhile(FURTHER.__contains__, reversed(first))))
    else:
        positional = 0
    known, named = Step._fields[positional:], []
    for parameter in [x for x in listed if x not in ordered[:positional]]:
        default = parameter.default
        # A default such as `env=env` binds a value of the user's own, and `terminated=False` only holds the place.
        bound = not (
            default is parameter.empty or default is None or (isinstance(default, int | float) and not default)
        )
        if parameter.name in known and not bound:
            named.append(parameter.name)
        elif default is parameter.empty:
            raise TetherError(
                f'the cost of limit "{name}" takes {parameter.name!r}, which Tether cannot give.'
                f"{did_you_mean(parameter.name, known)} "
                f"It takes (obs, action, info), then any of: {', '.join(FURTHER)}."
            )
    return positional, tuple(named)


def tried_actions(actions: Actions) -> list[Any]:
    """Some actions, as an environment takes them."""
    shares = np.linspace(0, 1, _TRIED_ACTIONS, dtype=np.float32)[:, None]
    raw = np.hstack(
        [np.repeat(2 * shares - 1, actions.continuous, 1), np.round(shares * (np.array(actions.choices) - 1))]
    )
    parts = actions.for_environment(raw.astype(np.float32))
    return [nest(actions.leaves, [part[row] for part in parts]) for row in range(_TRIED_ACTIONS)]


class CostReader:
    """Also notes which keys of the info have not yet appeared, and which did, to tell rare from mistyped."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        self.costs = tuple(costs)
        self.needs = {field for cost in costs for field in (*_FIRST[: cost.positional], *cost.named)}
        self.unseen = [key for cost in costs for key in cost.keys]
        self.keys: set[str] = set()

    def read(self, step_buffer: Any, copy: Any, step: Step) -> None:
        """Fills that copy's costs on the board, and where its episode ends and is judged, what they overlook."""
        if self.unseen:
            self.notice(step.info)
        row = step_buffer.rewards_and_costs[copy]
        for column, cost in enumerate(self.costs, 1):
            value = cost.value(step)
            step_buffer.values[copy, column] = value
            row[column] = cost.summand(value, step)
        if (step.terminated or step.truncated) and step_buffer.judging[0]:
            tried, step_buffer.uncounted[copy] = (
                tried_actions(step_buffer.spaces.actions) if "obs" in self.needs else [],
                0,
            )
            for column, cost in enumerate(self.costs, 1):
                try:
                    step_buffer.uncounted[copy, column] = cost.uncounted(step, row[column], tried)
                except Exception:
                    # The user never asked for this call, so it does not stop the run. It withholds the verdict.
                    step_buffer.uncounted[copy, column] = UNKNOWN

    def notice(self, info: Mapping) -> None:
        self.keys.update(map(str, info))
        self.unseen = [key for key in self.unseen if key not in self.keys]

    def require_all_seen(self, environment: str) -> None:
        keys = sorted(self.keys)
        for key in self.unseen:
            cost = next(cost for cost in self.costs if key in cost.keys)
            if isinstance(cost.function, Expression):
                cost.function.refuse_key(key, keys)
            gave = f"gave only: {', '.join(keys)}" if keys else "gave an empty info"
            raise TetherError(
                f'limit "{key}" needs info["{key}"], but {environment}\'s step {gave}.{did_you_mean(key, keys)}\n'
                f'Name one of those, or define the cost, as in --cost "{key}={keys[0] if keys else "obs[0]"}>1". '
                "If the cost is rare, give it as 0 on the other steps."
            )


def number(value: Any, what: str) -> float:
    if isinstance(value, _SCALARS):
        return value if isinstance(value, float) else float(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TetherError(f"{what} should be one number, but is {value!r:.60}.")
    return float(array.item())
