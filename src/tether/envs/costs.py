"""Reads a step's costs into one row of signals."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.expressions import FURTHER, Expression
from tether.errors import TetherError, nearest
from tether.spaces import Actions, nest

_FIRST = ("obs", "action", "info")
# A final state is tried with this many actions, spread from the lowest to the highest.
_TRIED_ACTIONS = 17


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
    """With no function, the cost is `info[name]`, and zero on a step whose info lacks it.

    A function takes the first `positional` fields of a `Step`, and then those that are `named`. `sign` is -1 where less
    is worse.
    """

    name: str
    function: Callable[..., Any] | None = None
    positional: int = 0
    named: tuple[str, ...] = ()
    sign: int = 1
    only_positive: bool = False

    @staticmethod
    def of(name: str, given: Callable[..., Any] | str | None, sign: int = 1, only_positive: bool = False) -> "Cost":
        if isinstance(given, str):
            expression = Expression(given)
            return Cost(name, expression, len(_FIRST), expression.further, sign, only_positive)
        return Cost(name, given, *(_parameters(name, given) if given else (0, ())), sign, only_positive)

    @property
    def keys(self) -> tuple[str, ...]:
        """Of the info, as far as they can be told."""
        return self.function.keys if isinstance(self.function, Expression) else () if self.function else (self.name,)

    @property
    def misses_last_state(self) -> bool:
        """No action is chosen from an episode's last observation, so a cost that reads only `obs` never sees it."""
        if isinstance(self.function, Expression):
            return self.function.reads_obs and "next_obs" not in self.named
        return (self.positional > 0 or "obs" in self.named) and "next_obs" not in self.named

    def at(self, step: Step, xp: Any = np) -> Any:
        if self.function is None:
            value = step.info.get(self.name, 0.0)
        else:
            named = {name: getattr(step, name) for name in self.named}
            if isinstance(self.function, Expression):
                named["xp"] = xp
            value = self.function(*step[: self.positional], **named)
        value = number(value, f"the cost {self.name!r}") if xp is np else xp.asarray(value, float).reshape(())
        return xp.maximum(value, 0) if self.only_positive else value

    def overlooked(self, last: Step, counted: Any, actions: Sequence[Any], xp: Any = np) -> Any:
        """By how much the state that ended an episode is worse than the one before it, whatever is done there."""
        least: Any = np.inf if self.misses_last_state else 0.0
        for action in (last.action, *actions):
            if isinstance(least, float) and not least > 0:
                break
            least = xp.minimum(
                least, self.sign * (self.at(last._replace(obs=last.next_obs, action=action), xp) - counted)
            )
        return xp.where(least > 0, least, 0)

    def __str__(self) -> str:
        if self.function is None:
            return f'info["{self.name}"]'
        if isinstance(self.function, Expression):
            return self.function.text
        return f"your function {getattr(self.function, '__name__', type(self.function).__name__)}"


def _parameters(name: str, function: Callable[..., Any]) -> tuple[int, tuple[str, ...]]:
    """Three go by position, whatever they are called, unless the function plainly wants others in their place."""
    try:
        every = list(inspect.signature(function).parameters.values())
    except ValueError:
        return len(_FIRST), ()
    listed = [x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    ordered = [x for x in listed if x.kind != x.KEYWORD_ONLY]
    takes_three = len(ordered) >= len(_FIRST) and ordered[len(_FIRST) - 1].name not in FURTHER
    positional = len(_FIRST) if takes_three or any(x.kind == x.VAR_POSITIONAL for x in every) else 0
    known, named = FURTHER if positional else Step._fields, []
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
                f"{nearest(parameter.name, known)} It takes (obs, action, info), then any of: {', '.join(FURTHER)}."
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

    def read(self, row: np.ndarray, step: Step) -> None:
        """Fills `row[1:]`."""
        if self.unseen:
            self.notice(step.info)
        for column, cost in enumerate(self.costs, 1):
            row[column] = cost.at(step)

    def read_overlooked(self, row: np.ndarray, last: Step, signals: np.ndarray, actions: Actions) -> None:
        """Fills `row[1:]`, after `read` has filled `signals`."""
        tried = tried_actions(actions) if "obs" in self.needs else []
        for column, cost in enumerate(self.costs, 1):
            try:
                row[column] = cost.overlooked(last, signals[column], tried)
            except Exception:
                # The user never asked for this call, and a last observation may be a placeholder.
                row[column] = 0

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
                f'limit "{key}" needs info["{key}"], but {environment}\'s step {gave}.{nearest(key, keys)}\n'
                f'Name one of those, or define the cost, as in --cost "{key}={keys[0] if keys else "obs[0]"}>1". '
                "If the cost is rare, give it as 0 on the other steps."
            )


def number(value: Any, what: str) -> float:
    if isinstance(value, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TetherError(f"{what} should be one number, but is {value!r:.60}.")
    return float(array.item())
