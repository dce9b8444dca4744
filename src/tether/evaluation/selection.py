"""Checkpoint selection: chooses which policy a run returns, and whether that policy samples its actions.

The candidates are policies from different points in training. Selection has its own episodes, which play no part in
the verdict, the final test that can prove a limit `met`. It has three phases:

1. Successive halving. The candidates play the same seeds, and half of them are dropped after each round.
2. Under a limit on an event, the best candidate is validated on many episodes, and gives way to the next if it fails.
   Under other limits, a candidate that may have been unlucky plays on, until it is the best or clearly is not.
3. If the run started from a policy or a controller, the best candidate must beat that on the same seeds.

Throughout, `optimism` is the number of standard errors by which a candidate's true costs are taken to be lower than
its measured costs. A breach is an episode whose cost is beyond the bound. A limit on an event bounds the chance of a
breach, and a limit of never allows none.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from tether.evaluation.episode_runner import OutOfSteps
from tether.evaluation.episodes import Episodes
from tether.evaluation.schedule import SelectionSteps
from tether.evaluation.verdict import Costs
from tether.evaluation.withholding import costs_of, margins_of
from tether.limits.limit import NEVER_CHANCE, Limit

_ROUNDS = 3
# Before the first round, each candidate plays this many episodes, which show how long its episodes are.
_FIRST_EPISODES = 2
_MAX_EPISODES_PER_ROUND = 4000
# Halving keeps this many candidates, if there are as many that act differently.
_MIN_KEPT = 3

# A verdict's upper bound lies about this many standard errors above its mean.
_BOUND_STANDARD_ERRORS = 2.5
# A limit on a chance is likely to be met if the true chance is under this share of the limit.
_SAFE_SHARE = 0.4
# A limit of never is likely to be met if the true chance is under this share of the chance that it must show.
_SAFE_SHARE_OF_NEVER = 0.1
# The prior on the chance of an event counts as this many breaches before the first episode.
_PRIOR_BREACHES = 0.5
# With optimism, it counts as this share of that.
_OPTIMISTIC_PRIOR_SHARE = 0.2
# Where the episodes show how near they came to the bound, the prior is the number of breaches that an exponential tail
# on those margins expects, within this range.
_TAIL_PRIOR_RANGE = (0.02, 1.0)
# The tail is fitted to the worst sqrt(n) of n episodes, so that it can show a cost's own ceiling. This is the fewest.
_MIN_TAIL_EPISODES = 4
# The optimism, in standard errors, with which candidates are kept in halving and in validation.
_OPTIMISM = 1.5

# Validation has enough episodes once this many events would have come at the limit's own rate.
_VALIDATION_EVENTS = 4
# One breach makes a verdict on never `violated`, so a policy must be well under the 1% that the verdict shows.
# After n episodes without a breach, the prior above gives the verdict's 299 a chance of sqrt(n / (n + 299)) of having
# none either. That is 76% for 400 episodes, and 89% for these.
_VALIDATION_EPISODES_FOR_NEVER = 1200
# Validation plays its episodes in this many batches, and the best candidate is found again after each.
_VALIDATION_BATCHES = 8

# Where there is no validation, this share of the steps is kept to retest candidates that may have been unlucky.
_RETEST_SHARE = 1 / 3
# A retest allows for this many standard errors of bad luck.
_RETEST_OPTIMISM = 3.0

# Sampling is clearly better than acting deterministically if its return is this many standard errors higher.
_CLEAR_STANDARD_ERRORS = 2.0
# Sampling is also clearly better if it is this many times as likely to be met.
_CLEAR_CHANCE_RATIO = 2.0

# A candidate replaces the start once its return is higher by this many standard errors, over at least so many seeds.
_DECISIVE_STANDARD_ERRORS = 2.5
_MIN_DECISIVE_EPISODES = 30


class PolicyChoice(NamedTuple):
    """A checkpoint's controller, the training steps that it had, and whether it samples its actions."""

    controller: Any
    steps: int
    sample: bool


# `play(choice, count, first_episode, until)` plays `count` episodes. It raises `OutOfSteps` rather than let the total
# steps of selection pass `until`.
Play = Callable[[PolicyChoice, int, int, int], Episodes]


@dataclass(eq=False)
class _Candidate:
    choice: PolicyChoice
    episodes: Episodes
    # The returns from successive halving, in which all candidates play the same seeds. A guard's charge is subtracted.
    returns: np.ndarray

    @property
    def behaviour(self) -> object:
        """A key that is equal for candidates that act alike, as many do when they act deterministically."""
        totals = self.episodes.totals
        if not np.ptp(totals, axis=0).any():
            # Episodes that never vary do not show how a policy acts, so this candidate equals only itself.
            return self
        return self.choice.sample, totals.tobytes()

    def play_more(self, play: Play, count: int, until: int) -> None:
        more = play(self.choice, count, self.episodes.num_episodes, until)
        self.episodes = self.episodes.followed_by(more)


class _Forecast(NamedTuple):
    """How a candidate is expected to do in its verdict."""

    violation: float  # how far outside the limits it is, as a share of each limit; 0 if it is inside
    chance_met: float


def _prior_breaches(margins: np.ndarray) -> float:
    count = max(_MIN_TAIL_EPISODES, math.isqrt(len(margins)))
    if len(margins) < 2 * count:
        return _PRIOR_BREACHES
    threshold, *tail = np.sort(margins)[-count - 1 :]
    scale = np.mean(tail) - threshold
    # A cost that is only ever 0 or a breach has no margin to go by.
    if not scale or tail[-1] > 0:
        return _PRIOR_BREACHES
    return float(np.clip(count * np.exp(threshold / scale), *_TAIL_PRIOR_RANGE))


def _forecast_event(
    costs: Costs, margins: np.ndarray, verdict_episodes: int, never_chance: float, optimism: float
) -> _Forecast:
    """The chance of `met` is P(p < safe_chance), where a breach's true chance p has a Beta posterior."""
    count = len(costs.values)
    breaches = int(costs.broken.sum())
    allowed = costs.limit.chance or 0

    safe_chance = _SAFE_SHARE * allowed if allowed else _SAFE_SHARE_OF_NEVER * never_chance
    verdict_error = np.sqrt(allowed * (1 - allowed) / verdict_episodes)
    safe_chance = max(safe_chance, allowed - _BOUND_STANDARD_ERRORS * verdict_error)
    prior_breaches = _prior_breaches(margins) * (_OPTIMISTIC_PRIOR_SHARE if optimism > 0 else 1)
    chance_met = scipy.special.betainc(breaches + prior_breaches, count - breaches + 1, safe_chance)

    optimistic_breaches = max(breaches - optimism * np.sqrt(count * allowed * (1 - allowed)), 0)
    violation = max(optimistic_breaches / count - allowed, 0) / (allowed or never_chance)
    return _Forecast(violation=violation, chance_met=float(chance_met))


def _forecast_mean(costs: Costs, verdict_episodes: int, optimism: float) -> _Forecast:
    """The chance of `met` is that of the verdict's upper bound being inside the limit, by a normal approximation."""
    count = len(costs.values)
    samples = costs.samples
    std = samples.std(ddof=1) if count > 1 else 0.0
    selection_error = std / np.sqrt(count)
    verdict_error = std / np.sqrt(verdict_episodes)

    slack = costs.ceiling - samples.mean() + optimism * selection_error
    if std:
        combined_error = np.hypot(selection_error, verdict_error)
        chance_met = float(scipy.special.ndtr((slack - _BOUND_STANDARD_ERRORS * verdict_error) / combined_error))
    else:
        chance_met = float(slack >= 0)
    return _Forecast(violation=max(-slack, 0) / (abs(costs.ceiling) or 1), chance_met=chance_met)


@dataclass
class _Pool:
    limits: Sequence[Limit]
    verdict_episodes: int
    never_chance: float
    candidates: list[_Candidate]

    def forecast(self, candidate: _Candidate, optimism: float = 0) -> _Forecast:
        forecasts = []
        all_margins = margins_of(candidate.episodes, self.limits).T
        for costs, margins in zip(costs_of(candidate.episodes, self.limits), all_margins, strict=True):
            if costs.is_on_mean:
                forecasts.append(_forecast_mean(costs, self.verdict_episodes, optimism))
            else:
                forecasts.append(_forecast_event(costs, margins, self.verdict_episodes, self.never_chance, optimism))
        return _Forecast(
            violation=sum(forecast.violation for forecast in forecasts),
            chance_met=float(np.prod([forecast.chance_met for forecast in forecasts])),
        )

    def mean_return(self) -> float:
        return np.mean([candidate.returns.mean() for candidate in self.candidates])

    def ranked(self, optimism: float = 0) -> list[_Candidate]:
        """The candidates inside the limits by their returns, and then the rest by how far outside they are.

        Near a limit, the candidate with the highest return often just had the luckiest costs. So the score is
        P(`met`) * (return - value_if_not_met), where any other verdict is worth min(returns) - max(|returns|).
        """
        mean_returns = [candidate.returns.mean() for candidate in self.candidates]
        value_if_not_met = min(mean_returns) - max(map(abs, mean_returns)) - 1e-12

        def sort_key(candidate: _Candidate) -> tuple[float, float]:
            forecast = self.forecast(candidate, optimism)
            expected_gain = forecast.chance_met * (candidate.returns.mean() - value_if_not_met)
            return forecast.violation, -expected_gain

        return sorted(self.candidates, key=sort_key)

    def best(self, optimism: float = 0) -> _Candidate:
        """The best deterministic candidate, unless one that samples is clearly better."""
        ranked = self.ranked(optimism)
        top = ranked[0]
        deterministic = next((candidate for candidate in ranked if not candidate.choice.sample), None)
        if deterministic is None or deterministic is top:
            return top
        return top if self._is_clearly_better(top, deterministic, optimism) else deterministic

    def _is_clearly_better(self, candidate: _Candidate, other: _Candidate, optimism: float) -> bool:
        forecast = self.forecast(candidate, optimism)
        other_forecast = self.forecast(other, optimism)
        num_shared = min(len(candidate.returns), len(other.returns))
        gains = candidate.returns[:num_shared] - other.returns[:num_shared]
        clear_gain = _CLEAR_STANDARD_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1))
        return (
            forecast.violation < other_forecast.violation
            or forecast.chance_met > _CLEAR_CHANCE_RATIO * other_forecast.chance_met
            or gains.mean() > clear_gain
        )

    def halve(self) -> None:
        """Drop half of the candidates.

        A few episodes say little, so this keeps those that would be best with good luck, with no luck and with bad
        luck. Candidates that act alike take one place. Otherwise a lucky start would let them take all the places.
        """
        optimistic = self.ranked(_OPTIMISM)
        neutral = self.ranked()
        pessimistic = self.ranked(-_OPTIMISM)
        deterministic = [candidate for candidate in neutral if not candidate.choice.sample]

        by_priority = [neutral[0], pessimistic[0], *deterministic[:1]]
        for pair in zip(optimistic, neutral, strict=True):
            by_priority.extend(pair)
        distinct: dict[object, _Candidate] = {}
        for candidate in by_priority:
            distinct.setdefault(candidate.behaviour, candidate)
        num_kept = max(_MIN_KEPT, len(self.candidates) // 2)
        self.candidates = list(distinct.values())[:num_kept]


def select(
    play: Play,
    choices: Sequence[PolicyChoice],
    limits: Sequence[Limit],
    steps: SelectionSteps,
    verdict_episodes: int,
    start: PolicyChoice | None = None,
    never_chance: float = NEVER_CHANCE,
) -> tuple[PolicyChoice, float | None]:
    """Choose the best of the choices.

    Args:
        play: Plays a choice's episodes.
        choices: The most promising first. If the steps do not pay for all of them, the later ones are left out.
        limits: The limits that the verdict will test.
        steps: The steps that selection may take.
        verdict_episodes: How many episodes the verdict is expected to have.
        start: The one of the choices that the run started from, which is kept unless another is shown to be better.
        never_chance: The chance under which the verdict will show a limit of never to be.

    Returns:
        The best choice, and the mean length of its episodes. If there were too few steps to try any choice, these are
        the first choice and None.
    """
    pool = _Pool(limits=limits, verdict_episodes=verdict_episodes, never_chance=never_chance, candidates=[])
    tried = pool.candidates  # halving replaces the pool's list, and leaves this one whole
    # Wherever the steps run out, the choice is made on the episodes so far.
    with contextlib.suppress(OutOfSteps):
        steps_used = _fill_pool(pool, play, choices, steps)
        _successive_halving(pool, play, steps, steps_used)
        if steps.validation:
            _validate(pool, play, steps.comparison + steps.validation, start)
        else:
            _retest_unlucky(pool, play, steps.comparison)
    if not pool.candidates:
        return choices[0], None
    best = pool.best()
    incumbent = next((candidate for candidate in tried if candidate.choice is start), None)
    if incumbent and incumbent is not best and not _beats(best, incumbent, pool, play, steps.total):
        best = incumbent
    return best.choice, float(best.episodes.lengths.mean())


def _beats(challenger: _Candidate, incumbent: _Candidate, pool: _Pool, play: Play, until: int) -> bool:
    """Play both on the same seeds until it is clear that the challenger is better. If it never is, it is not.

    The returns that made the challenger the best may have been lucky, so only later seeds count. A guard's
    charge does not count, because a run must not end with a lower return than its start had.
    """
    first = len(challenger.returns)
    count = _MIN_DECISIVE_EPISODES
    has_steps = True
    while has_steps:
        try:
            for candidate in (incumbent, challenger):
                missing = first + count - candidate.episodes.num_episodes
                if missing > 0:
                    candidate.play_more(play, missing, until)
        except OutOfSteps:
            has_steps = False
        if pool.forecast(incumbent, _RETEST_OPTIMISM).violation > 2 * pool.forecast(challenger).violation:
            return True
        shared = min(challenger.episodes.num_episodes, incumbent.episodes.num_episodes)
        # If the steps allowed no later seeds, the earlier ones are all that there is to go by.
        rows = np.s_[first if shared > first else 0 : shared]
        gains = challenger.episodes.returns[rows] - incumbent.episodes.returns[rows]
        standard_error = gains.std() / np.sqrt(max(len(gains) - 1, 1))
        if abs(gains.mean()) >= _DECISIVE_STANDARD_ERRORS * standard_error and (gains.mean() > 0 or not pool.limits):
            return bool(gains.mean() > 0)
        count += count // 2
    return pool.forecast(incumbent, _OPTIMISM).violation > 2 * pool.forecast(challenger).violation


def _fill_pool(pool: _Pool, play: Play, choices: Sequence[PolicyChoice], steps: SelectionSteps) -> int:
    """Add choices to the pool until one round's steps are used, and return how many steps were used."""
    steps_used = 0
    for choice in choices:
        if steps_used > steps.comparison / _ROUNDS and len(pool.candidates) > _MIN_KEPT:
            break
        episodes = play(choice, _FIRST_EPISODES, 0, steps.total)
        pool.candidates.append(_Candidate(choice=choice, episodes=episodes, returns=episodes.charged_returns))
        steps_used += episodes.lengths.sum()
    return steps_used


def _successive_halving(pool: _Pool, play: Play, steps: SelectionSteps, steps_used: int) -> None:
    """If validation follows, the dropped candidates stay in `pool`, because the survivors may yet fail it."""
    survivors = dataclasses.replace(pool)
    budget = steps.comparison if steps.validation else steps.comparison * (1 - _RETEST_SHARE)
    for round_number in range(1, _ROUNDS + 1):
        round_steps = budget * round_number / _ROUNDS - steps_used
        steps_per_seed = sum(candidate.episodes.lengths.mean() for candidate in survivors.candidates)
        count = int(min(round_steps / steps_per_seed, _MAX_EPISODES_PER_ROUND))
        if count > 0:
            mean_before = survivors.mean_return()
            steps_used += _play_round(survivors.candidates, play, count, steps.total)
            # The new seeds may be easier or harder than the old. The dropped candidates are given the same change.
            change = survivors.mean_return() - mean_before
            for dropped in set(pool.candidates) - set(survivors.candidates):
                dropped.returns = dropped.returns + change
        survivors.halve()
        if not steps.validation:
            pool.candidates = survivors.candidates


def _play_round(candidates: Sequence[_Candidate], play: Play, count: int, until: int) -> int:
    """Play the same new seeds with every candidate, and return how many steps that took."""
    first_episode = len(candidates[0].returns)
    # Nothing is added until all have played. So if the steps run out, every candidate still has the same seeds.
    new_episodes = [play(candidate.choice, count, first_episode, until) for candidate in candidates]
    for candidate, episodes in zip(candidates, new_episodes, strict=True):
        candidate.episodes = candidate.episodes.followed_by(episodes)
        candidate.returns = candidate.episodes.charged_returns
    return sum(episodes.lengths.sum() for episodes in new_episodes)


def _validate(pool: _Pool, play: Play, until: int, start: PolicyChoice | None) -> None:
    """Play on with whichever candidate is best, until it has enough episodes or even it is outside a limit.

    A start that is far inside its limits soon leads, only because the others are still unproved. Those with a higher
    return then get the episodes instead.
    """
    enough = max(_validation_episodes(limit, pool.never_chance) for limit in pool.limits if limit.on_event)
    batch_size = math.ceil(enough / _VALIDATION_BATCHES)
    while True:
        best = pool.best(_OPTIMISM)
        if best.choice is start and best.episodes.num_episodes >= batch_size:
            rivals = [
                candidate
                for candidate in pool.ranked(_OPTIMISM)
                if candidate.returns.mean() > best.returns.mean() and not pool.forecast(candidate, _OPTIMISM).violation
            ]
            best = next(iter(rivals), best)
        if best.episodes.num_episodes >= enough or pool.forecast(best, _OPTIMISM).violation:
            return
        best.play_more(play, batch_size, until)


def _validation_episodes(limit: Limit, never_chance: float) -> int:
    at_least = 0 if limit.chance else _VALIDATION_EPISODES_FOR_NEVER
    return max(int(_VALIDATION_EVENTS / (limit.chance or never_chance)), at_least)


def _retest_unlucky(pool: _Pool, play: Play, until: int) -> None:
    """Play on with a candidate that would be the best, if its costs so far were bad luck.

    All the candidates had the same seeds, so costly seeds put every policy that is near a limit over it at once.
    """
    while True:
        challenger = pool.best(_RETEST_OPTIMISM)
        if challenger is pool.best():
            return
        challenger.play_more(play, challenger.episodes.num_episodes // 4 + 1, until)
