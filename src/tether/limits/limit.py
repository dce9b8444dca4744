"""A limit, as the user states it."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tether.envs.costs import Cost
from tether.envs.expressions import Expression
from tether.errors import TetherError

MOST_LIMITS = 64


@dataclass(frozen=True)
class Limit:
    """Bounds the expected undiscounted sum of a cost over an episode, or with `per="step"` its mean per step.

    `cost` is a function of the observation that was acted on, the action and the step's info, or an expression such
    as `"x_velocity > 3.2"`. Without it, the cost is `info[name]`.
    """

    name: str
    at_most: float
    cost: Callable[[Any, Any, Any], Any] | str | None = None
    per: Literal["episode", "step"] = "episode"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= 100:
            raise TetherError(f"a limit's name must be text of 1 to 100 characters, not {self.name!r:.60}.")
        if isinstance(self.at_most, bool) or not isinstance(self.at_most, numbers.Real) or not abs(self.at_most) < 1e30:
            raise TetherError(f'limit "{self.name}" must be a finite number, not {self.at_most!r:.60}.')
        if self.per not in ("episode", "step"):
            raise TetherError(f'limit "{self.name}" must be per "episode" or per "step", not {self.per!r:.60}.')
        if not (self.cost is None or isinstance(self.cost, str) or callable(self.cost)):
            raise TetherError(f'the cost of limit "{self.name}" must be a function (obs, action, info) or text.')
        object.__setattr__(self, "at_most", float(self.at_most))
        self.as_cost()

    def as_cost(self) -> Cost:
        return Cost(self.name, Expression(self.cost) if isinstance(self.cost, str) else self.cost)

    @property
    def scale(self) -> float:
        """What an excess is measured against."""
        return math.fabs(self.at_most) or 1.0


def checked(limits: Iterable[Limit] | Limit | None) -> tuple[Limit, ...]:
    given = (limits,) if isinstance(limits, Limit) else tuple(limits or ())
    if len(given) > MOST_LIMITS or not all(isinstance(limit, Limit) for limit in given):
        raise TetherError(f'limits must be a list of up to {MOST_LIMITS}, such as [tether.Limit("cost", at_most=25)].')
    names = [limit.name for limit in given]
    for name in names:
        if names.count(name) > 1:
            raise TetherError(f'two limits are named "{name}". Give each a name of its own.')
    return given
