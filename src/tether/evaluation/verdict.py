"""Says from independent episodes whether a limit is met. Inside, a floor is a ceiling on the negated cost."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tether.envs.costs import ROUNDING
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER, Limit, percent
from tether.maths.betting import BoundedSample
from tether.maths.confidence import RISK, clean_count, student_margin, upper_share

Status = Literal["met", "likely", "undecided", "violated"]
# These count as inside the limit when policies are chosen or compared. Only `met` passes the release gate.
INSIDE = ("met", "likely")

# More episodes than this are never advised.
_MOST_ADVISED = 10**8
# The advice rests on a mean that is itself an estimate, so it asks for this many times the episodes that would do.
_ADVICE_MARGIN = 1.5
SIGNED = "The cost is negative on some steps, so 0 bounds its mean. For never, give a chance of 0."


@dataclass(frozen=True)
class Verdict:
    """What an evaluation shows of one limit.

    `mean` is in the limit's units, and `lower` and `upper` are one-sided 95% bounds on it. Under a chance, those three
    are shares of episodes. `share_over` is the share whose own cost breaks the bound. `worst_case` is the one that a
    proof of a mean rests on, whether it was stated or derived.
    """

    name: str
    status: Status
    at_most: float | None
    per: str
    mean: float
    lower: float
    upper: float
    worst: float
    share_over: float
    episodes: int
    more_episodes: int | None
    message: str
    at_least: float | None = None
    chance: float | None = None
    of: str = "sum"
    worst_case: float | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.status}. {self.message}"


class _Finding(NamedTuple):
    status: Status
    mean: float
    lower: float
    upper: float
    more_episodes: int | None
    message: str


class Costs(NamedTuple):
    """One limit's episodes.

    `values` has what the limit is of, for each episode: its sum, peak or final value. `signed` says that some step's
    cost was on the good side of zero.
    """

    limit: Limit
    values: np.ndarray
    lengths: np.ndarray
    signed: bool = False
    worst_case: WorstCase = WorstCase()

    @property
    def ceiling(self) -> float:
        return self.limit.sign * self.limit.bound + ROUNDING * abs(self.limit.bound)

    @property
    def spans(self) -> np.ndarray:
        """For each episode, how many of the limit's units it holds: its steps, or else one episode."""
        return self.lengths if self.limit.per == "step" else np.ones(len(self.values))

    @property
    def each(self) -> np.ndarray:
        """Each episode's own cost, in the limit's units."""
        return self.limit.sign * self.values / self.spans

    @property
    def broken(self) -> np.ndarray:
        return self.each > self.ceiling

    @property
    def samples(self) -> np.ndarray:
        """One number per episode, whose mean is what a limit on the mean bounds.

        Per step that is total cost over total steps, a ratio, whose error is to first order that of these numbers.
        """
        sums = self.limit.sign * self.values
        if self.limit.per == "episode":
            return sums
        rate = sums.sum() / self.lengths.sum()
        return rate + (sums - rate * self.lengths) / self.lengths.mean()

    @property
    def bounded_sample(self) -> BoundedSample | None:
        """The sample from which the mean can be proved, if its worst case is known."""
        if not self.worst_case.suffices(self.limit):
            return None
        longest = self.worst_case.steps if self.limit.per == "step" else 1
        sums = self.limit.sign * self.values
        return BoundedSample(sums, self.worst_case.cost, self.spans, longest, np.ones(len(sums)))

    @property
    def constant(self) -> bool:
        return bool(np.ptp(self.each) <= ROUNDING * np.abs(self.each).max())

    @property
    def never(self) -> bool:
        """Where steps can make up for one another, a bound of 0 is on the mean like any other."""
        if self.limit.chance is not None:
            return self.limit.chance == 0
        return self.limit.at_most == 0 and not (self.signed or (self.each < 0).any())

    @property
    def on_mean(self) -> bool:
        return not (self.never or self.limit.chance)


def fewest_episodes(limit: Limit, risk: float) -> int:
    """Under a chance or never, how many episodes prove the limit if none breaks it. Under a mean it is 1."""
    if limit.chance:
        return BoundedSample.of_events(0, 1).count_to_prove(limit.chance, risk, _MOST_ADVISED) or _MOST_ADVISED
    return clean_count(NEVER, risk) if limit.on_event else 1


def judge(costs: Costs, risk: float = RISK) -> Verdict:
    """If the limit is truly broken, the verdict is ever `met` with a chance of at most `risk`."""
    limit = costs.limit
    if costs.never:
        found = _never(costs, risk)
    elif limit.chance:
        found = _chance(costs, risk)
    else:
        found = _mean(costs, risk)
    mean, lower, upper = found.mean, found.lower, found.upper
    if limit.chance is None and limit.sign < 0:
        mean, lower, upper = 0 - mean, 0 - upper, 0 - lower
    worst = float(limit.sign * costs.each.max()) + 0.0
    share_over = float(costs.broken.mean())
    message = found.message
    if costs.on_mean and not costs.constant:
        side = "over" if limit.sign > 0 else "under"
        message += f" Worst episode {limit.shown(worst)}; {share_over:.0%} of episodes {side} the limit."
    elif not limit.on_sum or not (costs.constant or limit.on_any_cost):
        message += f" Worst episode {limit.shown(worst)}."
    provable = costs.on_mean and costs.worst_case.suffices(limit)
    return Verdict(
        name=limit.name,
        status=found.status,
        at_most=limit.at_most,
        at_least=limit.at_least,
        chance=limit.chance,
        per=limit.per,
        of=limit.of or "sum",
        worst_case=limit.sign * costs.worst_case.cost + 0.0 if provable else None,
        mean=mean,
        lower=lower,
        upper=upper,
        worst=worst,
        share_over=share_over,
        episodes=len(costs.values),
        more_episodes=found.more_episodes,
        message=message,
    )


def _never(costs: Costs, risk: float) -> _Finding:
    """One breach decides this, so the bet stakes everything on each episode. That gives the exact binomial bound."""
    limit = costs.limit
    hits = int(costs.broken.sum())
    count = len(costs.values)
    if hits:
        message = f"{hits:,} of {_episodes(count)} had {limit.breach}, and the limit is never."
        if limit.chance is not None:
            return _Finding("violated", hits / count, *_bounds_on_chance(hits, count, risk), None, message)
        mean = float(costs.samples.mean())
        margin = student_margin(costs.samples)
        return _Finding("violated", mean, max(0, mean - margin), mean + margin, None, message)
    upper = upper_share(0, count, risk)
    needed = clean_count(NEVER, risk)
    message = f"None in {_episodes(count)} had {limit.breach}"
    if count >= needed:
        message += f", which shows a chance under {percent(NEVER)} with 95% confidence. No test can show that it is 0."
        return _Finding("met", 0.0, 0.0, upper, None, message)
    more = needed - count
    message += f", but a chance under {percent(NEVER)} takes {needed:,} to show. {_advice(count, more, 'settle')}"
    return _Finding("undecided", 0.0, 0.0, upper, more, message)


def _bounds_on_chance(hits: int, count: int, risk: float) -> tuple[float, float]:
    lower = 1 - BoundedSample.of_events(count - hits, count).upper_bound(RISK)
    return lower, BoundedSample.of_events(hits, count).upper_bound(risk)


def _chance(costs: Costs, risk: float) -> _Finding:
    limit = costs.limit
    hits = int(costs.broken.sum())
    count = len(costs.values)
    share = hits / count
    lower, upper = _bounds_on_chance(hits, count, risk)
    message = f"{hits:,} of {_episodes(count)} ({percent(share)}) had {limit.breach}, "
    message += f"against a limit of {percent(limit.level)}; "
    if upper <= limit.level:
        message += f"the chance is at most {percent(upper)} with 95% confidence."
        return _Finding("met", share, lower, upper, None, message)
    if lower > limit.level:
        message += f"the chance is at least {percent(lower)} with 95% confidence."
        return _Finding("violated", share, lower, upper, None, message)
    if share <= limit.level:
        needed = BoundedSample.of_events(hits, count).count_to_prove(limit.level, risk, _MOST_ADVISED)
    else:
        needed = BoundedSample.of_events(count - hits, count).count_to_prove(1 - limit.level, RISK, _MOST_ADVISED)
    more = _more_episodes(count, needed, exact=hits == 0)
    message += f"the bounds are {percent(lower)} and {percent(upper)}. {_advice(count, more, 'settle')}"
    return _Finding("undecided", share, lower, upper, more, message)


def _mean(costs: Costs, risk: float) -> _Finding:
    """`met` rests on the betting bound alone. The other statuses rest on Student's bounds."""
    limit = costs.limit
    count = len(costs.values)
    mean = float(costs.samples.mean())
    margin = student_margin(costs.samples)
    lower, upper = mean - margin, mean + margin
    sample = costs.bounded_sample
    proved_upper = sample.upper_bound(risk) if sample else math.inf

    def shown(value: float) -> str:
        return limit.shown(limit.sign * value, margin)

    good, bad, past = ("at most", "at least", "over") if limit.sign > 0 else ("at least", "at most", "short")
    message = f"Mean {shown(mean)} per {limit.per} over {_episodes(count)}, "
    message += f"against a {'limit' if limit.sign > 0 else 'floor'} of {limit.bound:.12g}"
    to_prove = None
    if sample and mean < limit.sign * limit.bound and costs.ceiling < proved_upper:
        needed = sample.count_to_prove(costs.ceiling, risk, _MOST_ADVISED)
        to_prove = _more_episodes(count, needed, exact=costs.constant)

    status: Status
    more = None
    if proved_upper <= costs.ceiling:
        status, upper = "met", proved_upper
        worst_case = limit.sign * costs.worst_case.cost + 0.0
        message += f"; {good} {shown(upper)} with 95% confidence, given a worst case of {worst_case:.6g}."
    elif upper <= costs.ceiling:
        status, more = "likely", to_prove
        message += f"; {good} {shown(upper)} by Student's bound, which a rare and costly episode could break. "
        if sample:
            message += _advice(count, more, "prove")
        else:
            message += f"For a proof, {costs.worst_case.what_is_missing(limit)}."
    elif lower > costs.ceiling:
        status = "violated"
        message += f", so {mean - costs.ceiling:.4g} {past}; {bad} {shown(lower)} with 95% confidence."
    else:
        status, more = "undecided", to_prove or _more_for_student(count, margin, costs.ceiling - mean)
        if count > 1:
            message += f"; the bounds are {' and '.join(map(shown, (lower, upper)[:: limit.sign]))}"
        message += f". {_advice(count, more, 'settle')}"
    if limit.at_most == 0:
        message += f" {SIGNED}"
    return _Finding(status, mean, lower, upper, more, message)


def _more_for_student(count: int, margin: float, gap: float) -> int | None:
    """The margin falls as the square root of the count. One episode has no margin, and a second gives it one."""
    if count == 1:
        return 1
    needed = count * (margin / gap) ** 2 if gap else math.inf
    return _more_episodes(count, math.ceil(needed) if needed < _MOST_ADVISED else None, exact=False)


def _more_episodes(count: int, needed: int | None, exact: bool) -> int | None:
    if needed is None:
        return None
    if exact:
        return max(1, needed - count)
    more = max(1, math.ceil(_ADVICE_MARGIN * needed - count))
    return int(float(f"{more:.2g}"))


def _advice(count: int, more: int | None, verb: str) -> str:
    if not more:
        return f"It is too near the limit to {verb}."
    return f"About {more:,} more episodes would {verb} it: ask for {count + more:,} in all."


def _episodes(count: int) -> str:
    return "1 episode" if count == 1 else f"{count:,} episodes"
