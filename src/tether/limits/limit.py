"""A limit, as the user states it."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from tether.envs.costs import Cost
from tether.errors import TetherError

MOST_LIMITS = 64
# No number of episodes shows that something never happens. "Never" is shown by a chance under this.
NEVER = 0.01


@dataclass(frozen=True)
class Limit:
    """Bounds a cost, which is a number that each step gives.

    Args:
        name: What the limit is called. Without `cost`, the cost is `info[name]`.
        at_most: A ceiling on the mean of an episode's undiscounted sum. A ceiling of 0 means never.
        cost: An expression such as `"x_velocity > 3.2"`, or a function of the observation that was acted on, the action
            and the step's info. A function may name `next_obs`, `previous_action`, `reward`, `terminated`, `truncated`
            and `env` as further parameters.
        per: With `"step"`, the bound is on total cost over total steps.
        at_least: A floor, in the place of `at_most`.
        chance: The share of episodes that may break the bound. Given alone, it is the share that may have any cost.
        of: `"peak"` bounds an episode's worst step, and `"final"` its last step. No episode may break such a bound,
            unless there is a `chance`. Left out it is `"sum"`, and a cost that looks like a running total is queried.
        worst_case: The worst that any episode can cost, or with `per="step"` any step. A mean can be proved only if
            this is known. Tether derives it where it can.

    Raises:
        TetherError: If the arguments do not describe one limit.
    """

    name: str
    at_most: float | None = None
    cost: Callable[..., Any] | str | None = None
    per: Literal["episode", "step"] = "episode"
    _: KW_ONLY
    at_least: float | None = None
    chance: float | None = None
    of: Literal["sum", "peak", "final"] | None = None
    worst_case: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= 100:
            raise TetherError(f"a limit's name must be text of 1 to 100 characters, not {self.name!r:.60}.")
        it = f'limit "{self.name}"'
        given: dict[str, Any] = {
            key: getattr(self, key)
            for key in ("at_most", "at_least", "chance", "worst_case")
            if getattr(self, key) is not None
        }
        for key, value in given.items():
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not -1e30 < given[key] < 1e30:
                raise TetherError(f"{key} of {it} must be a finite number, not {value!r:.60}.")
            object.__setattr__(self, key, float(value))
        if given.keys() <= {"worst_case"}:
            raise TetherError(f"{it} bounds nothing. Give it at_most, at_least or chance.")
        if "at_most" in given and "at_least" in given:
            raise TetherError(f"{it} has both at_most and at_least. State two limits, with two names and one cost.")
        if self.per not in ("episode", "step"):
            raise TetherError(f'{it} must be per "episode" or per "step", not {self.per!r:.60}.')
        if self.of not in (None, "sum", "peak", "final"):
            raise TetherError(f'{it} must be of "sum", "peak" or "final", not {self.of!r:.60}.')
        if not self.on_sum and self.per == "step":
            raise TetherError(f"{it} is on an episode's {self.of} value, so it cannot be per step.")
        if not self.on_sum and self.chance is None:
            object.__setattr__(self, "chance", 0.0)
        if self.worst_case is not None and self.sign * self.worst_case <= self.sign * self.bound:
            side, extreme = ("above", "most") if self.sign > 0 else ("below", "least")
            raise TetherError(
                f"worst_case of {it} must be {side} its bound of {self.bound:.12g}, not {self.worst_case:.12g}. "
                f"It is the {extreme} that any {self.per} could give, however badly it went."
            )
        if self.chance is not None and not 0 <= self.chance < 1:
            raise TetherError(f"the chance of {it} must be from 0 to under 1, as 0.05 for 5%, not {self.chance:g}.")
        if self.chance is not None and self.per == "step":
            raise TetherError(
                f"the chance of {it} is a share of episodes, so it cannot be per step. For a share of steps, make "
                "the cost a comparison, and limit it with at_most and per step."
            )
        if not (self.cost is None or isinstance(self.cost, str) or callable(self.cost)):
            raise TetherError(f"the cost of {it} must be a function (obs, action, info) or text.")
        self.as_cost()

    def as_cost(self) -> Cost:
        # Users write max(x) or all(x) to span the episode. Summed, only any(x) under a limit on any cost means that.
        refused: tuple[str, ...] = ()
        if self.on_sum:
            on_any_step = self.on_any_cost or self.at_most == 0
            refused = ("min", "max", "all") if on_any_step else ("min", "max", "all", "any")
        cost = Cost.defined_by(self.name, self.cost, refused)
        return cost._replace(sign=self.sign, only_positive=self.on_any_cost, of=self.of or "sum", bound=self.bound)

    def as_sum(self) -> "Limit":
        """The same limit on what `Cost.summand` gives, which is what training sees."""
        return self if self.on_sum else Limit(self.name, chance=self.chance)

    @property
    def on_sum(self) -> bool:
        return self.of in (None, "sum")

    @property
    def on_any_cost(self) -> bool:
        return self.at_most is None and self.at_least is None

    @property
    def on_event(self) -> bool:
        """Whether it is stated of something that an episode has or has not."""
        return self.chance is not None or self.at_most == 0

    @property
    def bound(self) -> float:
        return self.at_most or self.at_least or 0.0

    @property
    def sign(self) -> int:
        """A floor is a ceiling on the negated cost."""
        return 1 if self.at_least is None else -1

    @property
    def level(self) -> float:
        """What the figures of training and of the verdict are held against: the chance, or else the bound."""
        return self.bound if self.chance is None else self.chance

    @property
    def breach(self) -> str:
        """What an episode does that counts against a chance."""
        beyond = f"{'above' if self.sign > 0 else 'below'} {self.bound:.12g}"
        if not self.on_sum:
            return f"{'a step' if self.of == 'peak' else 'a final value'} {beyond}"
        if self.sign > 0 and not self.bound:
            return "any cost" if self.chance is None or self.on_any_cost else "a sum above 0"
        return f"a sum {beyond}"

    @property
    def demand(self) -> str:
        """The limit in words."""
        if self.chance:
            return f"{self.breach} in at most {percent(self.chance)} of episodes"
        if self.chance is not None or self.at_most == 0:
            return f"never {self.breach}"
        return f"a mean of at {'most' if self.sign > 0 else 'least'} {self.bound:.12g} per {self.per}"

    def shown(self, cost: float, reach: float | None = None) -> str:
        """With digits enough to show a difference of `reach`, or its own from the bound, however large their offset."""
        reach = abs(cost - self.bound) if reach is None else reach
        fine = round(math.log10(abs(self.bound)) - math.log10(reach)) if self.bound and 0 < reach < math.inf else 0
        return f"{cost + 0.0:.{min(9, max(4, 2 + fine, len(f'{abs(cost):.0f}')))}g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def checked(limits: Iterable[Limit] | Limit | None) -> tuple[Limit, ...]:
    given = (limits,) if isinstance(limits, Limit) else tuple(limits or ())
    if len(given) > MOST_LIMITS or not all(isinstance(limit, Limit) for limit in given):
        raise TetherError(f'limits must be a list of up to {MOST_LIMITS}, such as [tether.Limit("cost", at_most=25)].')
    names = [limit.name for limit in given]
    for name in names:
        if names.count(name) > 1:
            raise TetherError(f'two limits are named "{name}". Give each a name of its own.')
    return given
