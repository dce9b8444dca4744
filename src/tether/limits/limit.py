"""A limit, as the user states it."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from tether.envs.costs import Cost
from tether.errors import TetherError

MAX_LIMITS = 64
# No number of episodes can prove that something never happens. So "never" means a chance proved to be under this.
NEVER_CHANCE = 0.01


@dataclass(frozen=True)
class Limit:
    """A bound on a cost, which is a number that each step of the environment gives.

    Pass limits to `train`, which enforces them, or to `evaluate`, which gives a verdict on each. For example:

        Limit("energy", at_most=5)                    # the mean of an episode's sum
        Limit("served", at_least=0.95, per="step")    # the mean per step
        Limit("crash", chance=0.01)                   # any cost at all, in at most 1% of episodes
        Limit("overshoot", at_most=3.5, of="peak")    # never above 3.5

    docs/limits.md describes each kind of limit.

    Args:
        name: What the limit is called. Without `cost`, the cost is `info[name]`.
        at_most: An upper bound on the mean of an episode's undiscounted sum. A bound of 0 means never.
        cost: An expression such as `"x_velocity > 3.2"`, or a function of the observation that was acted on, the action
            and the step's info. A function may name `next_obs`, `previous_action`, `reward`, `terminated`, `truncated`
            and `env` as further parameters.
        per: With `"step"`, the bound is on the total cost divided by the total number of steps.
        at_least: A lower bound, in place of `at_most`.
        chance: The fraction of episodes that may break the bound. Without a bound, the fraction that may have any cost.
        of: `"peak"` bounds an episode's worst step, and `"final"` its last step. No episode may break such a bound,
            unless there is a `chance`. The default is `"sum"`. Give `"sum"` explicitly to confirm that a cost which
            looks like a running total should be summed.
        worst_case: The worst that any episode can cost, or with `per="step"` any step. A bound on a mean can be proved
            only if this is known. Tether derives it where it can.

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
        label = f'limit "{self.name}"'
        self._convert_numbers(label)
        self._check_kind(label)
        if not self.on_sum and self.chance is None:
            object.__setattr__(self, "chance", 0.0)
        self._check_worst_case(label)
        self._check_chance(label)
        if not (self.cost is None or isinstance(self.cost, str) or callable(self.cost)):
            raise TetherError(f"the cost of {label} must be a function (obs, action, info) or text.")
        # The result is not needed. Building the cost now reports a mistake in it where the limit is stated.
        self.as_cost()

    def _convert_numbers(self, label: str) -> None:
        for key in ("at_most", "at_least", "chance", "worst_case"):
            value = getattr(self, key)
            if value is None:
                continue
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (is_number and -1e30 < value < 1e30):
                raise TetherError(f"{key} of {label} must be a finite number, not {value!r:.60}.")
            object.__setattr__(self, key, float(value))

    def _check_kind(self, label: str) -> None:
        if self.at_most is None and self.at_least is None and self.chance is None:
            raise TetherError(f"{label} bounds nothing. Give it at_most, at_least or chance.")
        if self.at_most is not None and self.at_least is not None:
            raise TetherError(f"{label} has both at_most and at_least. State two limits, with two names and one cost.")
        if self.per not in ("episode", "step"):
            raise TetherError(f'{label} must be per "episode" or per "step", not {self.per!r:.60}.')
        if self.of not in (None, "sum", "peak", "final"):
            raise TetherError(f'{label} must be of "sum", "peak" or "final", not {self.of!r:.60}.')
        if not self.on_sum and self.per == "step":
            raise TetherError(f"{label} is on an episode's {self.of} value, so it cannot be per step.")

    def _check_worst_case(self, label: str) -> None:
        if self.worst_case is None or self.sign * self.worst_case > self.sign * self.bound:
            return
        side = "above" if self.sign > 0 else "below"
        extreme = "most" if self.sign > 0 else "least"
        raise TetherError(
            f"worst_case of {label} must be {side} its bound of {self.bound:.12g}, not {self.worst_case:.12g}. "
            f"It is the {extreme} that any {self.per} could give, however badly it went."
        )

    def _check_chance(self, label: str) -> None:
        if self.chance is None:
            return
        if not 0 <= self.chance < 1:
            raise TetherError(f"the chance of {label} must be from 0 to under 1, as 0.05 for 5%, not {self.chance:g}.")
        if self.per == "step":
            raise TetherError(
                f"the chance of {label} is a share of episodes, so it cannot be per step. For a share of steps, make "
                "the cost a comparison, and limit it with at_most and per step."
            )

    def as_cost(self) -> Cost:
        """The cost that environments compute at each step."""
        # Users write max(x) or all(x) to mean "over the episode", but an expression sees one step, and is then summed.
        # Those functions are therefore refused. The exception is any(x) under a limit on any cost, where it is right.
        refused: tuple[str, ...]
        if not self.on_sum:
            refused = ()
        elif self.on_any_cost or self.at_most == 0:
            refused = ("min", "max", "all")
        else:
            refused = ("min", "max", "all", "any")
        cost = Cost.defined_by(self.name, self.cost, refused)
        return cost._replace(
            sign=self.sign,
            only_positive=self.on_any_cost,
            of=self.of or "sum",
            bound=self.bound,
            per_step=self.per == "step",
        )

    def as_sum(self) -> "Limit":
        """The equivalent limit on a sum, which is what training sees.

        Under a peak or final limit, a step's cost is its excess over the bound. So any cost at all breaks the bound.
        """
        return self if self.on_sum else Limit(self.name, chance=self.chance)

    @property
    def on_sum(self) -> bool:
        return self.of in (None, "sum")

    @property
    def on_any_cost(self) -> bool:
        """Whether the limit states only a chance, which is then the chance that an episode has any cost."""
        return self.at_most is None and self.at_least is None

    @property
    def on_event(self) -> bool:
        """Whether the limit is stated on something that either happens in an episode or does not."""
        return self.chance is not None or self.at_most == 0

    @property
    def bound(self) -> float:
        return self.at_most or self.at_least or 0.0

    @property
    def sign(self) -> int:
        """1 for an upper bound. A lower bound has -1, since it is an upper bound on the negated cost."""
        return 1 if self.at_least is None else -1

    @property
    def level(self) -> float:
        """The number with which training and the verdict compare their estimates: the chance, or else the bound."""
        return self.bound if self.chance is None else self.chance

    @property
    def breach(self) -> str:
        """What an episode must have to break the bound, in words, such as "a sum above 25"."""
        side = "above" if self.sign > 0 else "below"
        beyond = f"{side} {self.bound:.12g}"
        if self.of == "peak":
            return f"a step {beyond}"
        if self.of == "final":
            return f"a final value {beyond}"
        if self.sign > 0 and not self.bound:
            return "any cost" if self.chance is None or self.on_any_cost else "a sum above 0"
        return f"a sum {beyond}"

    @property
    def demand(self) -> str:
        """The limit in words, such as "a mean of at most 25 per episode"."""
        if self.chance:
            return f"{self.breach} in at most {percent(self.chance)} of episodes"
        if self.on_event:
            return f"never {self.breach}"
        side = "at most" if self.sign > 0 else "at least"
        return f"a mean of {side} {self.bound:.12g} per {self.per}"

    def format_cost(self, cost: float, resolution: float | None = None) -> str:
        """Format a cost with 4 to 9 digits, enough to show a difference of `resolution` however large the bound is.

        The default resolution is the cost's own distance from the bound.
        """
        if resolution is None:
            resolution = abs(cost - self.bound)
        shared_digits = 0
        if self.bound and 0 < resolution < math.inf:
            shared_digits = round(math.log10(abs(self.bound)) - math.log10(resolution))
        whole_digits = len(f"{abs(cost):.0f}")
        digits = min(9, max(4, 2 + shared_digits, whole_digits))
        # Adding zero turns -0.0 into 0.0.
        return f"{cost + 0.0:.{digits}g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def checked_limits(limits: Iterable[Limit] | Limit | None) -> tuple[Limit, ...]:
    given = (limits,) if isinstance(limits, Limit) else tuple(limits or ())
    if len(given) > MAX_LIMITS or not all(isinstance(limit, Limit) for limit in given):
        raise TetherError(f'limits must be a list of up to {MAX_LIMITS}, such as [tether.Limit("cost", at_most=25)].')
    names = [limit.name for limit in given]
    for name in names:
        if names.count(name) > 1:
            raise TetherError(f'two limits are named "{name}". Give each a name of its own.')
    return given
