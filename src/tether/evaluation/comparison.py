"""Decides whether a controller does better than a baseline, from episodes that both played on the same seeds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tether.errors import counted
from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import Costs, Verdict
from tether.evaluation.withholding import costs_of
from tether.limits.limit import Limit, percent
from tether.maths.confidence import RISK, lower_share, student_margin, upper_share

Status = Literal["better", "worse", "undecided"]

# A comparison's message begins with these words if a run returns the policy that it started from.
START_IS_KEPT = "Training found nothing better than"

# A policy computes in single precision. So its exact copy of a controller may differ from that by this share.
_ROUNDING_SHARE = 1e-5

_OPENINGS = {"better": "Better than", "worse": "Worse than", "undecided": "Not shown to be better than"}
_ABOUT_RETURNS = {
    "better": "it has a higher return",
    "worse": "it has a lower return",
    "undecided": "the returns are too near to tell",
}


@dataclass(frozen=True)
class Difference:
    """How the return, or one cost, differs between the evaluated controller and the baseline.

    A cost is in its limit's units. For a limit on a chance, it is the share of episodes that break the bound.

    Attributes:
        status: Whether the evaluated controller is "better" or "worse" in this respect, or "undecided".
        mean: The evaluated controller's mean.
        other: The baseline's mean.
        lower: The lower end of a 95% confidence interval for `mean - other`.
        upper: The upper end of that interval.
        message: The figures in words.
    """

    status: Status
    mean: float
    other: float
    lower: float
    upper: float
    message: str


@dataclass(frozen=True, eq=False)
class Comparison:
    """The comparison of the evaluated controller with a baseline.

    Attributes:
        name: The baseline's name.
        status: "better", "worse" or "undecided". It goes by the limits first, and then by the return.
        message: The status in words, with its reason.
        episodes: How many episodes both controllers played.
        returns: The difference in return.
        costs: The difference in cost, for each limit's name.
        verdicts: The baseline's own verdicts.
    """

    name: str
    status: Status
    message: str
    episodes: int
    returns: Difference
    costs: dict[str, Difference]
    verdicts: dict[str, Verdict]

    def as_json(self) -> dict[str, Any]:
        return without_infinities(dataclasses.asdict(self))

    def __str__(self) -> str:
        lines = [self.message]
        for name, difference in [("return", self.returns), *self.costs.items()]:
            lines.append(f"  {name}: {difference.status}. {difference.message}")
        return "\n".join(lines)

    __repr__ = __str__


class Side(NamedTuple):
    """The results of one of the two controllers."""

    episodes: Episodes
    verdicts: dict[str, Verdict]
    handicap: str | None  # the reason why the controller may have been run wrongly. If so, it can win but cannot lose


def without_infinities(table: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each infinity in a nested dictionary by None, because JSON has no infinity."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            result[key] = without_infinities(value)
        elif value in (np.inf, -np.inf):
            result[key] = None
        else:
            result[key] = value
    return result


def compare(own: Side, baseline: Side, baseline_name: str, limits: Sequence[Limit], problem: str | None) -> Comparison:
    """Compare two controllers on the episodes that both played.

    `problem` is the reason why the episodes are not independent, if they are not. Everything is then undecided.
    """
    _, own_rows, baseline_rows = np.intersect1d(own.episodes.numbers, baseline.episodes.numbers, return_indices=True)
    own_episodes = own.episodes.take(own_rows)
    baseline_episodes = baseline.episodes.take(baseline_rows)

    returns = _difference(own_episodes.returns, baseline_episodes.returns, more_is_better=True)
    cost_pairs = zip(costs_of(own_episodes, limits), costs_of(baseline_episodes, limits), strict=True)
    costs = {own_costs.limit.name: _cost_difference(own_costs, other_costs) for own_costs, other_costs in cost_pairs}
    status, reason = _overall_status(returns.status, own.verdicts, baseline.verdicts)

    losers_handicap = {"worse": own.handicap, "better": baseline.handicap}.get(status)
    problem = problem or _why_not_comparable(own_episodes, baseline_episodes) or losers_handicap
    if problem:
        status = "undecided"
        reason = problem
        returns = _as_undecided(returns)
        costs = {name: _as_undecided(difference) for name, difference in costs.items()}

    count = own_episodes.num_episodes
    return Comparison(
        name=baseline_name,
        status=status,
        message=f"{_OPENINGS[status]} {baseline_name}, over the same {counted(count, 'episode')}: {reason}",
        episodes=count,
        returns=returns,
        costs=costs,
        verdicts=baseline.verdicts,
    )


def _why_not_comparable(own: Episodes, other: Episodes) -> str | None:
    # An episode that a simulator failure lost is replaced from another seed, so that controller may skip a hard one.
    if own.num_lost or other.num_lost:
        return (
            f"the simulator failed for good in {own.num_lost:,} of its episodes, "
            f"and in {other.num_lost:,} of the other's."
        )
    either_was_cut = own.cut | other.cut
    ended_differently = (own.cut != other.cut) | (own.lengths != other.lengths)
    if (either_was_cut & ended_differently).any():
        return (
            f"{own.cut.sum():,} of its episodes never ended and were cut, and {other.cut.sum():,} of the other's, so "
            "their sums cannot be compared. Set max_episode_steps."
        )
    return None


def _as_undecided(difference: Difference) -> Difference:
    message = f"{difference.mean:.4g} against {difference.other:.4g}."
    return dataclasses.replace(difference, status="undecided", lower=-np.inf, upper=np.inf, message=message)


def _cost_difference(own: Costs, other: Costs) -> Difference:
    limit = own.limit
    if limit.chance is not None:
        return _difference(own.broken, other.broken, more_is_better=False)
    # For a lower limit, `sign` is -1 and `samples` are negated costs. Multiplying by `sign` restores the costs.
    return _difference(limit.sign * own.samples, limit.sign * other.samples, more_is_better=limit.sign < 0)


def _difference(own: np.ndarray, other: np.ndarray, *, more_is_better: bool) -> Difference:
    """Compare paired values. These are numbers, or Booleans that say in which episodes an event happened."""
    if own.dtype == bool:
        lower, upper = _interval_for_events(own, other)
    else:
        lower, upper = _interval_for_means(own, other)

    rounding = _ROUNDING_SHARE * np.abs(other).mean()
    status: Status = "undecided"
    if lower > rounding:
        status = "better" if more_is_better else "worse"
    elif upper < -rounding:
        status = "worse" if more_is_better else "better"
    return Difference(
        status=status,
        mean=float(own.mean()),
        other=float(other.mean()),
        lower=lower,
        upper=upper,
        message=_describe_difference(own, other, lower, upper),
    )


def _interval_for_means(own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """The paired Student interval."""
    differences = own - other
    margin = student_margin(differences, RISK / 2)
    return float(differences.mean() - margin), float(differences.mean() + margin)


def _interval_for_events(own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """The interval for P(only `own` has the event) - P(only `other` has it), from exact binomial bounds on each."""
    count = len(own)
    only_own = int((own & ~other).sum())
    only_other = int((other & ~own).sum())
    # Four bounds share the risk.
    risk = RISK / 4
    lower = lower_share(only_own, count, risk) - upper_share(only_other, count, risk)
    upper = upper_share(only_own, count, risk) - lower_share(only_other, count, risk)
    return lower, upper


def _describe_difference(own: np.ndarray, other: np.ndarray, lower: float, upper: float) -> str:
    are_events = own.dtype == bool

    # Adding 0.0 turns a negative zero into 0.
    def plain(value: float) -> str:
        return percent(value) if are_events else f"{value + 0.0:.4g}"

    def with_sign(value: float) -> str:
        if not are_events:
            return f"{value + 0.0:+.4g}"
        return f"+{percent(value)}" if value > 0 else percent(value)

    message = f"{plain(own.mean())} against {plain(other.mean())}"
    if not are_events and np.array_equal(own, other):
        message += ", and the same in every episode."
    elif math.isfinite(upper):
        message += f"; the difference is {with_sign(own.mean() - other.mean())}, "
        message += f"and from {with_sign(lower)} to {with_sign(upper)} with 95% confidence."
    return message


def _overall_status(by_return: Status, own: Mapping[str, Verdict], other: Mapping[str, Verdict]) -> tuple[Status, str]:
    """Return the status and its reason. No return makes up for a broken limit. A `likely` limit counts as kept."""

    def names_with(status: str, verdicts: Mapping[str, Verdict]) -> str:
        return ", ".join(name for name, verdict in verdicts.items() if verdict.status == status)

    own_violated = names_with("violated", own)
    own_undecided = names_with("undecided", own)
    other_violated = names_with("violated", other)
    other_undecided = names_with("undecided", other)
    about_returns = _ABOUT_RETURNS[by_return]

    if own_violated and not other_violated:
        status: Status = "undecided" if other_undecided and by_return != "worse" else "worse"
        return status, f"it breaks the limit on {own_violated}, and {about_returns}."
    if other_violated and not (own_violated or own_undecided):
        return "better", f"it is inside every limit, while the other breaks that on {other_violated}; {about_returns}."
    if by_return == "better" and (own_violated or own_undecided):
        return "undecided", f"{about_returns}, but is not shown to meet the limit on {own_violated or own_undecided}."
    if by_return == "worse" and other_violated and not own_violated:
        return "undecided", f"{about_returns}, but the other breaks the limit on {other_violated}."
    return by_return, f"{about_returns}."
