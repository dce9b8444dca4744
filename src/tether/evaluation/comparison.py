"""Says whether one controller does better than another, from episodes that both played on the same seeds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import Costs, Verdict
from tether.evaluation.withholding import costs_of
from tether.limits.limit import Limit, percent
from tether.maths.confidence import RISK, lower_share, student_margin, upper_share

Status = Literal["better", "worse", "undecided"]


@dataclass(frozen=True)
class Difference:
    """The `mean` of the one that was judged less the `other`'s lies between `lower` and `upper`, with 95% confidence.

    A cost is in its limit's units. Under a chance, that is the share of episodes that break the bound.
    """

    status: Status
    mean: float
    other: float
    lower: float
    upper: float
    message: str


@dataclass(frozen=True, eq=False)
class Comparison:
    """Against the controller called `name`. `status` goes by the limits first, and then by the return."""

    name: str
    status: Status
    message: str
    episodes: int
    returns: Difference
    costs: dict[str, Difference]
    verdicts: dict[str, Verdict]  # the other's

    def as_json(self) -> dict[str, Any]:
        return finite(dataclasses.asdict(self))

    def __str__(self) -> str:
        rows = [("return", self.returns), *self.costs.items()]
        return "\n".join([self.message, *(f"  {name}: {row.status}. {row.message}" for name, row in rows)])

    __repr__ = __str__


def finite(table: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {k: finite(x) if isinstance(x, dict) else None if x in (np.inf, -np.inf) else x for k, x in table.items()}


def _shared(own: Episodes, other: Episodes) -> list[Episodes]:
    _, *rows = np.intersect1d(own.numbers, other.numbers, return_indices=True)
    return [Episodes(*(array[row] for array in x)) for x, row in zip((own, other), rows, strict=True)]


def _unlike(own: Episodes, other: Episodes) -> str | None:
    """An episode that is lost is played again from another seed, which spares whoever lost it a hard one."""
    if any(lost := [int(episodes.failures[:, 1].sum()) for episodes in (own, other)]):
        return f"the simulator failed for good in {lost[0]:,} of its episodes, and in {lost[1]:,} of the other's."
    if ((own.cut | other.cut) & ((own.cut != other.cut) | (own.lengths != other.lengths))).any():
        return (
            f"{own.cut.sum():,} of its episodes never ended and were cut, and {other.cut.sum():,} of the other's, so "
            "their sums are not alike. Set max_episode_steps."
        )
    return None


def _on_means(own: np.ndarray, other: np.ndarray, risk: float) -> tuple[float, float]:
    """The paired Student interval."""
    gaps = own - other
    margin = student_margin(gaps, risk / 2)
    return float(gaps.mean() - margin), float(gaps.mean() + margin)


def _on_events(own: np.ndarray, other: np.ndarray, risk: float) -> tuple[float, float]:
    """Exact bounds on the episodes in which only one had it, and on those in which only the other did."""
    gained, lost, rest = int((own & ~other).sum()), int((other & ~own).sum()), (len(own), risk / 4)
    return lower_share(gained, *rest) - upper_share(lost, *rest), upper_share(gained, *rest) - lower_share(lost, *rest)


def _difference(own: np.ndarray, other: np.ndarray, good: int, risk: float) -> Difference:
    """`good` is 1 where more is better, and else -1."""
    events = own.dtype == bool
    lower, upper = (_on_events if events else _on_means)(own, other, risk)
    way = good * ((lower > 0) - (upper < 0))

    def shown(value: float, sign: str = "") -> str:
        return f"{'+' * bool(value > 0 and sign)}{percent(value)}" if events else f"{value + 0.0:{sign}.4g}"

    words = f"{shown(own.mean())} against {shown(other.mean())}"
    if not events and np.array_equal(own, other):
        words += ", and the same in every episode."
    elif math.isfinite(upper):
        words += f"; the difference is {shown(own.mean() - other.mean(), '+')}, "
        words += f"and from {shown(lower, '+')} to {shown(upper, '+')} with 95% confidence."
    status: Status = "better" if way > 0 else "worse" if way < 0 else "undecided"
    return Difference(status, float(own.mean()), float(other.mean()), lower, upper, words)


def _each(costs: Costs) -> np.ndarray:
    return costs.broken if costs.limit.chance is not None else costs.limit.sign * costs.samples


def compare(
    name: str,
    limits: Sequence[Limit],
    played: tuple[Episodes, Episodes],
    verdicts: tuple[dict[str, Verdict], dict[str, Verdict]],
    doubt: str | None,
    handicaps: tuple[str | None, str | None] = (None, None),
) -> Comparison:
    """Of each pair, the other's comes second. `doubt` is why the episodes are not separate draws, if they are not.

    A handicap is why a side may have been run wrongly. That side can win, but cannot lose.
    """
    own, other = _shared(*played)
    doubt = doubt or _unlike(own, other)
    rows = [_difference(own.totals[:, 0], other.totals[:, 0], 1, RISK)]
    for limit, own_costs, other_costs in zip(limits, costs_of(own, limits), costs_of(other, limits), strict=True):
        good = -1 if limit.chance is not None else -limit.sign
        rows.append(_difference(_each(own_costs), _each(other_costs), good, RISK))
    status, why = _overall(rows[0].status, *verdicts)
    doubt = doubt or {"worse": handicaps[0], "better": handicaps[1]}.get(status)
    if doubt:
        words = "{0.mean:.4g} against {0.other:.4g}."
        rows = [Difference("undecided", x.mean, x.other, -np.inf, np.inf, words.format(x)) for x in rows]
    status, why = ("undecided" if doubt else status), doubt or why
    opening = {"better": "Better than", "worse": "Worse than", "undecided": "Not shown to be better than"}[status]
    message = f"{opening} {name}, over the same {len(own.lengths):,} episode{'s' * (len(own.lengths) != 1)}: {why}"
    costs = {limit.name: row for limit, row in zip(limits, rows[1:], strict=True)}
    return Comparison(name, status, message, len(own.lengths), rows[0], costs, verdicts[1])


def _overall(earns: Status, own: Mapping[str, Verdict], other: Mapping[str, Verdict]) -> tuple[Status, str]:
    """No return makes up for a limit. One that is `likely` counts as kept."""

    def named(verdicts: Mapping[str, Verdict], status: str) -> str:
        return ", ".join(name for name, verdict in verdicts.items() if verdict.status == status)

    by_return = {"better": "it earns more", "worse": "it earns less", "undecided": "the returns are too near to tell"}
    broken, unproved, others_broken = named(own, "violated"), named(own, "undecided"), named(other, "violated")
    if broken and not others_broken:
        status: Status = "undecided" if named(other, "undecided") and earns != "worse" else "worse"
        return status, f"it breaks the limit on {broken}, and {by_return[earns]}."
    if others_broken and not (broken or unproved):
        return (
            "better",
            f"it is inside every limit, while the other breaks that on {others_broken}; {by_return[earns]}.",
        )
    if earns == "better" and (broken or unproved):
        return "undecided", f"it earns more, but is not shown to meet the limit on {broken or unproved}."
    if earns == "worse" and others_broken and not broken:
        return "undecided", f"it earns less, but the other breaks the limit on {others_broken}."
    return earns, f"{by_return[earns]}."
