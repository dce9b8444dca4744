"""Decides from independent episodes whether a limit is met.

A limit is a ceiling (`at_most`), a floor (`at_least`), or a bound on the chance that an episode breaks one of those.
"Never" is a chance of 0. The statistics here treat a floor as a ceiling on the negated cost: `limit.sign` is 1 for a
ceiling and -1 for a floor. A breach is an episode whose own cost is beyond the bound.

The betting bound is a confidence bound that stays valid as episodes are added. It needs the cost's worst case.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tether.envs.costs import ROUNDING
from tether.errors import counted
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER_CHANCE, Limit, percent
from tether.maths.betting import BoundedSample
from tether.maths.confidence import RISK, required_trials_without_hit, student_margin, upper_share

Status = Literal["met", "likely", "undecided", "violated"]
# These count as inside the limit when policies are selected or compared. Only `met` satisfies `--require-met`.
INSIDE = ("met", "likely")

NEGATIVE_COST_NOTE = "The cost is negative on some steps, so 0 bounds its mean. For never, give a chance of 0."

# A verdict never advises more episodes than this.
_MAX_ADVISED = 10**8
# The advice rests on a mean that is itself an estimate, so it asks for this many times the episodes that would do.
_ADVICE_MARGIN = 1.5


@dataclass(frozen=True)
class Verdict:
    """What an evaluation shows about one limit.

    Attributes:
        name: The limit's name.
        status: One of four results.
            "met": the limit is proved to hold, with 95% confidence.
            "likely": the mean is inside the limit by Student's bound, which a rare and costly episode could break.
            "undecided": the episodes do not show whether the limit holds. `message` says why.
            "violated": the episodes show that the limit is broken.
        at_most: The limit's ceiling, if it has one.
        per: Whether the limit is per "episode" or per "step".
        mean: The mean cost, in the limit's units. Under a chance, this is the share of episodes that break the bound.
        lower: A one-sided 95% lower bound on the true value of `mean`.
        upper: A one-sided 95% upper bound on the true value of `mean`.
        worst: The cost of the worst episode, in the limit's units.
        share_over: The share of episodes whose own cost breaks the bound.
        episodes: How many episodes the verdict rests on.
        more_episodes: About how many more episodes would decide or prove the limit. It is None if none are advised.
        message: The result in words, with what to do next.
        at_least: The limit's floor, if it has one.
        chance: The share of episodes that the limit allows to break its bound, if it is a limit on a chance.
        of: What the limit bounds in each episode: the "sum", the "peak" or the "final" value.
        worst_case: The worst case on which a proof of the mean rests, whether it was stated or derived.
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


class Costs(NamedTuple):
    """One limit's cost in each of some episodes.

    Attributes:
        values: What the limit bounds in each episode: the sum, the peak or the final value. These are never negated.
        lengths: The number of steps in each episode.
        signed: Whether `limit.sign * cost < 0` on some step, so that steps can make up for one another.
        worst_case: The worst that the cost can be, as far as is known.
    """

    limit: Limit
    values: np.ndarray
    lengths: np.ndarray
    signed: bool = False
    worst_case: WorstCase = WorstCase()

    @property
    def ceiling(self) -> float:
        """The limit's bound, negated under a floor, with an allowance for rounding."""
        return self.limit.sign * self.limit.bound + ROUNDING * abs(self.limit.bound)

    @property
    def denominators(self) -> np.ndarray:
        """What each value is divided by: the episode's length under a limit per step, and otherwise 1."""
        return self.lengths if self.limit.per == "step" else np.ones(len(self.values))

    @property
    def episode_costs(self) -> np.ndarray:
        """Each episode's own cost, in the limit's units, and negated under a floor."""
        return self.limit.sign * self.values / self.denominators

    @property
    def broken(self) -> np.ndarray:
        """Whether each episode breaks the bound."""
        return self.episode_costs > self.ceiling

    @property
    def samples(self) -> np.ndarray:
        """One number for each episode, whose mean is what a limit on the mean bounds.

        A limit per step bounds a ratio: total cost over total steps. The numbers are then that ratio linearised (the
        delta method), so that their standard error is the ratio's, to first order.
        """
        sums = self.limit.sign * self.values
        if self.limit.per == "episode":
            return sums
        rate = sums.sum() / self.lengths.sum()
        return rate + (sums - rate * self.lengths) / self.lengths.mean()

    @property
    def bounded_sample(self) -> BoundedSample | None:
        """The sample from which the mean can be proved, or None if the worst case is not known."""
        if not self.worst_case.allows_proof(self.limit):
            return None
        return BoundedSample(
            sums=self.limit.sign * self.values,
            worst=self.worst_case.cost,
            lengths=self.denominators,
            longest=self.worst_case.steps if self.limit.per == "step" else 1,
            counts=np.ones(len(self.values)),
        )

    @property
    def is_constant(self) -> bool:
        """Whether every episode has the same cost, apart from rounding."""
        return bool(np.ptp(self.episode_costs) <= ROUNDING * np.abs(self.episode_costs).max())

    @property
    def never(self) -> bool:
        """Whether no episode at all may break the bound.

        A ceiling of 0 means never, unless the cost can be negative. Then it bounds the mean, like any other ceiling.
        """
        if self.limit.chance is not None:
            return self.limit.chance == 0
        can_be_negative = self.signed or (self.episode_costs < 0).any()
        return self.limit.at_most == 0 and not can_be_negative

    @property
    def is_on_mean(self) -> bool:
        """Whether the limit bounds the mean cost, and not the chance of an event."""
        return not (self.never or self.limit.chance)


class _Result(NamedTuple):
    """The result of one statistical test. Under a floor, the figures of a mean are still negated."""

    status: Status
    mean: float
    lower: float
    upper: float
    message: str
    more_episodes: int | None = None


def fewest_episodes(limit: Limit, risk: float) -> int:
    """How many episodes prove a chance or a limit of never, if no episode breaks it. For a mean, this is 1."""
    if limit.chance:
        clean_episode = BoundedSample.of_events(0, 1)  # 0 breaches in 1 episode
        return clean_episode.count_to_prove(limit.chance, risk, _MAX_ADVISED) or _MAX_ADVISED
    return required_trials_without_hit(NEVER_CHANCE, risk) if limit.on_event else 1


def shown_chance(clean_episodes: int, risk: float) -> str:
    """The bound on the chance of a breach after so many episodes without one, rounded up to one digit."""
    upper = upper_share(0, clean_episodes, risk)
    unit = 10 ** math.floor(math.log10(upper))
    return percent(unit * math.ceil(upper / unit))


def verdict_for(costs: Costs, risk: float = RISK) -> Verdict:
    """Give the verdict on one limit.

    If the limit is truly broken, the chance that the verdict is ever `met` is at most `risk`, however often it is
    asked for as episodes are added.
    """
    limit = costs.limit
    if costs.never:
        result = _test_never(costs, risk)
    elif limit.chance:
        result = _test_chance(costs, risk)
    else:
        result = _test_mean(costs, risk)

    if limit.chance is None and limit.sign < 0:
        # Undo the negation of a floor's cost. Subtracting from 0 avoids a negative zero, as adding 0.0 does below.
        result = result._replace(mean=0 - result.mean, lower=0 - result.upper, upper=0 - result.lower)
    worst = float(limit.sign * costs.episode_costs.max()) + 0.0
    share_over = float(costs.broken.mean())
    is_provable_mean = costs.is_on_mean and costs.worst_case.allows_proof(limit)
    return Verdict(
        name=limit.name,
        status=result.status,
        at_most=limit.at_most,
        at_least=limit.at_least,
        chance=limit.chance,
        per=limit.per,
        of=limit.of or "sum",
        worst_case=costs.worst_case.as_stated(limit) if is_provable_mean else None,
        mean=result.mean,
        lower=result.lower,
        upper=result.upper,
        worst=worst,
        share_over=share_over,
        episodes=len(costs.values),
        more_episodes=result.more_episodes,
        message=result.message + _note_on_worst_episode(costs, worst, share_over),
    )


def _note_on_worst_episode(costs: Costs, worst: float, share_over: float) -> str:
    """A sentence to append to the message, or nothing where the worst episode would add no information."""
    limit = costs.limit
    if costs.is_on_mean and not costs.is_constant:
        side = "over" if limit.sign > 0 else "under"
        return f" Worst episode {limit.format_cost(worst)}; {share_over:.0%} of episodes {side} the limit."
    if limit.on_sum and (costs.is_constant or limit.on_any_cost):
        return ""
    return f" Worst episode {limit.format_cost(worst)}."


def _test_never(costs: Costs, risk: float) -> _Result:
    """Test a limit of never, with the exact binomial bound.

    One breach decides this test. The bound is therefore the betting bound that stakes everything on each episode,
    and it stays valid under repeated looks.
    """
    limit = costs.limit
    breaches = int(costs.broken.sum())
    count = len(costs.values)
    if breaches:
        if limit.chance is not None:
            mean = breaches / count
            lower, upper = _bounds_on_chance(breaches, count, risk)
        else:
            mean = float(costs.samples.mean())
            margin = student_margin(costs.samples)
            lower = max(0, mean - margin)
            upper = mean + margin
        message = f"{breaches:,} of {counted(count, 'episode')} had {limit.breach}, and the limit is never."
        return _Result(status="violated", mean=mean, lower=lower, upper=upper, message=message)

    upper = upper_share(0, count, risk)
    needed = required_trials_without_hit(NEVER_CHANCE, risk)
    message = f"None in {counted(count, 'episode')} had {limit.breach}"
    if count >= needed:
        message += (
            f", which shows a chance under {shown_chance(count, risk)} with 95% confidence. "
            "No test can show that it is 0."
        )
        return _Result(status="met", mean=0.0, lower=0.0, upper=upper, message=message)
    more = needed - count
    message += (
        f", but a chance under {percent(NEVER_CHANCE)} takes {needed:,} to show. {_advice(count, more, 'settle')}"
    )
    return _Result(status="undecided", mean=0.0, lower=0.0, upper=upper, message=message, more_episodes=more)


def _bounds_on_chance(breaches: int, count: int, risk: float) -> tuple[float, float]:
    """The lower and upper bounds. Only the upper bound can give a `met`, so only it is held to `risk`."""
    lower = 1 - BoundedSample.of_events(count - breaches, count).upper_bound(RISK)
    upper = BoundedSample.of_events(breaches, count).upper_bound(risk)
    return lower, upper


def _test_chance(costs: Costs, risk: float) -> _Result:
    """Test a limit on the chance that an episode breaks the bound, with the betting bound."""
    limit = costs.limit
    breaches = int(costs.broken.sum())
    count = len(costs.values)
    share = breaches / count
    lower, upper = _bounds_on_chance(breaches, count, risk)
    message = (
        f"{breaches:,} of {counted(count, 'episode')} ({percent(share)}) had {limit.breach}, "
        f"against a limit of {percent(limit.level)}; "
    )
    if upper <= limit.level:
        message += f"the chance is at most {percent(upper)} with 95% confidence."
        return _Result(status="met", mean=share, lower=lower, upper=upper, message=message)
    if lower > limit.level:
        message += f"the chance is at least {percent(lower)} with 95% confidence."
        return _Result(status="violated", mean=share, lower=lower, upper=upper, message=message)

    # The advice is for the side of the limit on which the share lies so far.
    if share <= limit.level:
        needed = BoundedSample.of_events(breaches, count).count_to_prove(limit.level, risk, _MAX_ADVISED)
    else:
        needed = BoundedSample.of_events(count - breaches, count).count_to_prove(1 - limit.level, RISK, _MAX_ADVISED)
    more = _more_episodes(count, needed, is_exact=breaches == 0)
    message += f"the bounds are {percent(lower)} and {percent(upper)}. {_advice(count, more, 'settle')}"
    return _Result(status="undecided", mean=share, lower=lower, upper=upper, message=message, more_episodes=more)


def _test_mean(costs: Costs, risk: float) -> _Result:
    """Test a limit on the mean. `met` rests on the betting bound alone. The other statuses rest on Student's bounds."""
    count = len(costs.values)
    mean = float(costs.samples.mean())
    margin = student_margin(costs.samples)
    lower = mean - margin
    upper = mean + margin

    sample = costs.bounded_sample
    proved_upper = sample.upper_bound(risk) if sample else math.inf
    more_to_prove = None
    if sample and mean < costs.limit.sign * costs.limit.bound and costs.ceiling < proved_upper:
        needed = sample.count_to_prove(costs.ceiling, risk, _MAX_ADVISED)
        more_to_prove = _more_episodes(count, needed, is_exact=costs.is_constant)

    status: Status
    more = None
    if proved_upper <= costs.ceiling:
        status = "met"
        upper = proved_upper
    elif upper <= costs.ceiling:
        status = "likely"
        more = more_to_prove
    elif lower > costs.ceiling:
        status = "violated"
    else:
        status = "undecided"
        more = more_to_prove or _more_episodes_for_student(count, margin, costs.ceiling - mean)

    result = _Result(status=status, mean=mean, lower=lower, upper=upper, message="", more_episodes=more)
    return result._replace(message=_message_on_mean(costs, result, margin))


def _message_on_mean(costs: Costs, result: _Result, margin: float) -> str:
    """Put the result in words, in the limit's own direction. `margin` decides how many digits are shown."""
    limit = costs.limit
    count = len(costs.values)
    is_ceiling = limit.sign > 0

    def shown(value: float) -> str:
        return limit.format_cost(limit.sign * value, margin)

    kind = "limit" if is_ceiling else "floor"
    no_worse_than = "at most" if is_ceiling else "at least"
    no_better_than = "at least" if is_ceiling else "at most"

    message = f"Mean {shown(result.mean)} per {limit.per} over {counted(count, 'episode')}, "
    message += f"against a {kind} of {limit.bound:.12g}"
    if result.status == "met":
        message += f"; {no_worse_than} {shown(result.upper)} with 95% confidence, "
        message += f"given a worst case of {costs.worst_case.as_stated(limit):.6g}."
    elif result.status == "likely":
        message += f"; {no_worse_than} {shown(result.upper)} by Student's bound, "
        message += "which a rare and costly episode could break. "
        if costs.worst_case.allows_proof(limit):
            message += _advice(count, result.more_episodes, "prove")
        else:
            message += f"For a proof, {costs.worst_case.what_is_missing(limit)}."
    elif result.status == "violated":
        message += f", so {result.mean - costs.ceiling:.4g} {'over' if is_ceiling else 'short'}; "
        message += f"{no_better_than} {shown(result.lower)} with 95% confidence."
    else:
        if count > 1:
            smaller, larger = (result.lower, result.upper) if is_ceiling else (result.upper, result.lower)
            message += f"; the bounds are {shown(smaller)} and {shown(larger)}"
        message += f". {_advice(count, result.more_episodes, 'settle')}"
    if limit.at_most == 0:
        message += f" {NEGATIVE_COST_NOTE}"
    return message


def _more_episodes_for_student(count: int, margin: float, gap: float) -> int | None:
    """How many more episodes would shrink Student's margin to `gap`, the distance from the mean to the limit."""
    if count == 1:
        # One episode has no margin, and a second gives it one.
        return 1
    # The margin falls as the square root of the count.
    needed = count * (margin / gap) ** 2 if gap else math.inf
    if needed < _MAX_ADVISED:
        return _more_episodes(count, math.ceil(needed), is_exact=False)
    return None


def _more_episodes(count: int, needed: int | None, is_exact: bool) -> int | None:
    """How many to advise, if `needed` are needed in all. An estimate gets a margin, and two significant digits."""
    if needed is None:
        return None
    if is_exact:
        return max(1, needed - count)
    more = max(1, math.ceil(_ADVICE_MARGIN * needed - count))
    return int(float(f"{more:.2g}"))


def _advice(count: int, more: int | None, verb: Literal["settle", "prove"]) -> str:
    if not more:
        return f"It is too near the limit to {verb}."
    return f"About {more:,} more episodes would {verb} it: ask for {count + more:,} in all."
