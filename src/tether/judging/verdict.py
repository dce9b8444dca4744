"""Says from independent episodes whether a limit is met. Inside, a floor is a ceiling on the negated cost."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tether.limits.limit import NEVER, Limit, percent
from tether.maths.confidence import RISK, clean_count, lower_bound, lower_share, upper_bound, upper_share

Status = Literal["met", "violated", "undecided"]

# A mean is not met until a kind of episode that is this common would have been seen. Per step the share is smaller,
# since one episode that gets stuck can outweigh all the rest. Where no cost at all was seen, it is that of "never".
_COMMON = {"episode": 0.15, "step": 0.03}
# Fewer costly episodes than this hardly show how costly one can be, so the smaller share holds then too.
_FEWEST_COSTLY = 3
# Sums of floats may miss a bound that they meet exactly.
_ROUNDING = 1e-9
_MOST_ASKED = 1e8
SIGNED = "The cost is negative on some steps, so 0 bounds its mean. For never, give a chance of 0."


@dataclass(frozen=True)
class Verdict:
    """`mean` is in the limit's units, and `lower` and `upper` are one-sided 95% bounds on it.

    Under a chance, those three are shares of episodes. `share_over` is the share whose own cost breaks the bound.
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

    def __str__(self) -> str:
        return f"{self.name}: {self.status}. {self.message}"


class Risk(NamedTuple):
    """The chance of a wrong `met` that a verdict may take. It is shared among the stages at which play may stop."""

    whole: float = RISK
    stages: int = 1

    @property
    def each(self) -> float:
        return self.whole / self.stages


class _Finding(NamedTuple):
    status: Status
    mean: float
    lower: float
    upper: float
    more: int | None
    words: str


class Costs(NamedTuple):
    """One limit's episodes. `signed` says that some step's cost was on the good side of zero."""

    limit: Limit
    sums: np.ndarray
    lengths: np.ndarray
    signed: bool = False

    @property
    def ceiling(self) -> float:
        return self.limit.sign * self.limit.bound + _ROUNDING * abs(self.limit.bound)

    @property
    def each(self) -> np.ndarray:
        """Each episode's own cost, in the limit's units."""
        return self.limit.sign * self.sums / (self.lengths if self.limit.per == "step" else 1)

    @property
    def broken(self) -> np.ndarray:
        return self.each > self.ceiling

    @property
    def samples(self) -> np.ndarray:
        """One number per episode, whose mean is what a limit on the mean bounds.

        Per step that is total cost over total steps, a ratio, whose error is to first order that of these numbers.
        """
        sums = self.limit.sign * self.sums
        if self.limit.per == "episode":
            return sums
        rate = sums.sum() / self.lengths.sum()
        return rate + (sums - rate * self.lengths) / self.lengths.mean()

    @property
    def constant(self) -> bool:
        return bool(np.ptp(self.each) <= _ROUNDING * np.abs(self.each).max())

    @property
    def never(self) -> bool:
        """Where steps can make up for one another, a bound of 0 is on the mean like any other."""
        if self.limit.chance is not None:
            return self.limit.chance == 0
        return self.limit.bound == 0 and not (self.signed or (self.each < 0).any())


def fewest_episodes(limit: Limit, risk: Risk) -> int:
    """With fewer, no costs could make it `met`."""
    if limit.chance:
        return clean_count(limit.chance, risk.each)
    if limit.chance == 0 or limit.at_most == 0:
        return clean_count(NEVER, risk.whole)
    return clean_count(_COMMON[limit.per], risk.each)


def judge(costs: Costs, risk: Risk = Risk()) -> Verdict:  # noqa: B008
    limit, each = costs.limit, costs.each
    find = _never if costs.never else _chance if limit.chance else _mean
    status, mean, lower, upper, more, words = find(costs, risk)
    if limit.chance is None and limit.sign < 0:
        mean, lower, upper = 0 - mean, 0 - upper, 0 - lower
    worst = float(limit.sign * each.max()) + 0.0
    if not costs.constant and not limit.on_any_cost:
        words += f" Worst episode {limit.shown(worst)}"
        side = "over" if limit.sign > 0 else "under"
        words += f"; {costs.broken.mean():.0%} of episodes {side} the limit." if find is _mean else "."
    return Verdict(
        name=limit.name,
        status=status,
        at_most=limit.at_most,
        at_least=limit.at_least,
        chance=limit.chance,
        per=limit.per,
        mean=mean,
        lower=lower,
        upper=upper,
        worst=worst,
        share_over=float(costs.broken.mean()),
        episodes=len(each),
        more_episodes=more,
        message=words,
    )


def _never(costs: Costs, risk: Risk) -> _Finding:
    """Only one course of play leads to `met`, so it can take the whole risk however often it is looked at."""
    hits, count, limit = int(costs.broken.sum()), len(costs.sums), costs.limit
    if hits:
        words = f"{hits:,} of {_episodes(count)} had {limit.breach}, and the limit is never."
        if limit.chance is None:
            samples = costs.samples
            bounds = max(0, lower_bound(samples, risk.each)), upper_bound(samples, risk.each)
            return _Finding("violated", float(samples.mean()), *bounds, None, words)
        bounds = lower_share(hits, count, risk.each), upper_share(hits, count, risk.each)
        return _Finding("violated", hits / count, *bounds, None, words)
    upper, more = upper_share(0, count, risk.whole), clean_count(NEVER, risk.whole) - count
    words = f"None in {_episodes(count)} had {limit.breach}"
    if more <= 0:
        words += f", which shows a chance under {percent(NEVER)} with 95% confidence. No test can show that it is 0."
        return _Finding("met", 0.0, 0.0, upper, None, words)
    words += f", but a chance under {percent(NEVER)} takes {count + more:,} to show. {_settling(more)}"
    return _Finding("undecided", 0.0, 0.0, upper, more, words)


def _chance(costs: Costs, risk: Risk) -> _Finding:
    hits, count, limit = int(costs.broken.sum()), len(costs.sums), costs.limit
    lower, upper = lower_share(hits, count, risk.each), upper_share(hits, count, risk.each)
    status, more = _status(lower, upper, limit.level), None
    words = f"{hits:,} of {_episodes(count)} ({percent(hits / count)}) had {limit.breach}, "
    words += f"against a limit of {percent(limit.level)}; "
    if status == "undecided":
        more = _more_for_share(hits, count, limit.level, risk.each)
        words += f"the bounds are {percent(lower)} and {percent(upper)}. {_settling(more)}"
    else:
        bound = f"at most {percent(upper)}" if status == "met" else f"at least {percent(lower)}"
        words += f"the chance is {bound} with 95% confidence."
    return _Finding(status, hits / count, lower, upper, more, words)


def _mean(costs: Costs, risk: Risk) -> _Finding:
    limit, samples, count = costs.limit, costs.samples, len(costs.sums)
    mean, fewest = float(samples.mean()), clean_count(_COMMON[limit.per], risk.each)
    rare = f"episodes rarer than 1 in {max(1, round(1 / upper_share(0, count, risk.each))):,}"
    assumption = f"{rare} are not far worse than those seen"
    if event := _as_event(costs):
        hits, usual, size = event
        lower = usual + size * lower_share(hits, count, risk.each) if count > 1 else -math.inf
        upper = usual + size * upper_share(hits, count, risk.each)
        share = (costs.ceiling - usual) / size
        more = _more_for_share(hits, count, share, risk.each) if 0 < share < 1 else None
        if costs.constant and not mean:
            # Nothing shows how large a cost would be, so it must at least be shown to be rare.
            fewest = clean_count(NEVER, risk.each)
        elif costs.constant and mean != -1 and share >= 0:
            # The size is only a guess, and a cost that never varies may sit as near the limit as it likes.
            enough = clean_count(NEVER, risk.each)
            upper, more = (mean, None) if count >= enough else (upper, min(more or enough, enough - count))
        if hits:
            assumption = f"no episode is worse than {limit.shown(limit.sign * (usual + size))}"
    else:
        lower, upper = lower_bound(samples, risk.each), upper_bound(samples, risk.each)
        more = _more_for_mean(count, (upper if mean <= costs.ceiling else lower) - mean, costs.ceiling - mean)
        if np.count_nonzero(costs.each > costs.each.min()) < _FEWEST_COSTLY:
            fewest = clean_count(min(_COMMON.values()), risk.each)
    status = _status(lower, upper, costs.ceiling)
    if count < fewest and status != "violated":
        status, more = "undecided", max(fewest - count, (more or 0) * (status == "undecided"))

    def shown(value: float) -> str:
        return limit.shown(limit.sign * value, upper - mean)

    good, bad, past = ("at most", "at least", "over") if limit.sign > 0 else ("at least", "at most", "short")
    words = f"Mean {shown(mean)} per {limit.per} over {_episodes(count)}, "
    words += f"against a {'limit' if limit.sign > 0 else 'floor'} of {limit.bound:.12g}"
    if status == "met":
        words += f"; {good} {shown(upper)} with 95% confidence, assuming that {assumption}."
    elif status == "violated":
        words += f", so {mean - costs.ceiling:.4g} {past}; {bad} {shown(lower)} with 95% confidence."
    elif upper <= costs.ceiling or count == 1:
        words += f"; too few to rule out a rarer and costlier kind of episode. {_settling(more)}"
    else:
        words += f"; the bounds are {' and '.join(map(shown, (lower, upper)[:: limit.sign]))}. {_settling(more)}"
    if limit.at_most == 0:
        words += f" {SIGNED}"
    elif status == "undecided" and costs.constant and not more:
        words += " To ask that it hold in every episode, add a chance of 0."
    return _Finding(status, mean, lower, upper, more if status == "undecided" else None, words)


def _as_event(costs: Costs) -> tuple[int, float, float] | None:
    """Where episodes have one cost or another: how many had the worse, the usual one, and the step between them.

    Where all had the same, the worse is imagined: 1 away from a cost of 0 or a success of 1, and else as much again.
    """
    each = costs.each
    if costs.constant:
        return 0, float(each.mean()), abs(float(each.mean())) or 1.0
    values, counts = np.unique(each, return_counts=True)
    alike = costs.limit.per == "episode" or np.ptp(costs.lengths) == 0
    if alike and len(values) == 2 and (counts.min() > 1 or set(np.abs(values)) == {0, 1}):
        return int(counts[1]), float(values[0]), float(values[1] - values[0])
    return None


def _status(lower: float, upper: float, ceiling: float) -> Status:
    return "met" if upper <= ceiling else "violated" if lower > ceiling else "undecided"


def _more_for_share(hits: int, count: int, share: float, risk: float) -> int | None:
    """With hits, asks for half as many again, as their rate is itself a guess."""
    if not hits:
        clean = clean_count(share, risk)
        return max(1, clean - count) if clean < _MOST_ASKED else None
    needed = float(count)
    while needed < _MOST_ASKED:
        expected, needed = hits * 1.1 * needed / count, 1.1 * needed
        if _status(lower_share(expected, needed, risk), upper_share(expected, needed, risk), share) != "undecided":
            return _rounded(1.5 * needed - count)
    return None


def _more_for_mean(count: int, reach: float, gap: float) -> int | None:
    """A bound's reach falls as the root of the count. Asks for half as many again, as the gap is itself a guess."""
    needed = 1.5 * count * (reach / gap) ** 2 - count if gap else math.inf
    return _rounded(needed) if 0 < needed < _MOST_ASKED else None


def _rounded(count: float) -> int:
    return int(float(f"{math.ceil(count):.2g}"))


def _settling(more: int | None) -> str:
    return f"About {more:,} more episodes would settle it." if more else "It is too near the limit to settle."


def _episodes(count: int) -> str:
    return f"{count:,} episode{'s' * (count != 1)}"
