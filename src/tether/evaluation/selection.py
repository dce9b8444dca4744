"""Chooses the policy to ship, and its way of acting, on episodes that play no part in its verdict.

The candidates race on the same seeds, and the field is halved after each round. Then, under a limit on an event, the
leader rehearses its verdict, and gives way to the next if it fails. Under others, one that may have been unlucky plays
on, until it leads or no luck could make it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tether.evaluation.episodes import Episodes, OutOfSteps
from tether.evaluation.schedule import SelectionSteps
from tether.evaluation.verdict import Costs
from tether.evaluation.withholding import costs_of
from tether.limits.limit import NEVER, Limit

_ROUNDS, _FEWEST_PER_ROUND, _MOST_PER_ROUND, _FEWEST_KEPT = 3, 2, 4000, 3
# A verdict's upper bound lies about this many standard errors above its mean.
_BOUND_ERRORS = 2.5
# An event's verdict is likely to be met where its true chance is under this share of the limit; for never, of 1%.
_SAFE_SHARE, _SAFE_SHARE_OF_NEVER = 0.4, 0.1
# Good luck is this many standard errors on a mean. Of an event, a policy is taken to have had this much before its
# first episode, with good luck and without.
_HOPE, _PRIOR_HITS = 1.5, (0.1, 0.5)
# A leader has rehearsed enough once this many events would have come at the limit's own rate, in this many parts.
_REHEARSED_EVENTS, _REHEARSAL_PARTS = 4, 8
# Where there is no rehearsal, this share of the race's steps is kept for appeals, which allow for this much bad luck.
_APPEAL_SHARE, _APPEAL_HOPE = 1 / 3, 3.0
# Sampling is clearly better where it earns this many standard errors more, or is this many times as likely to be met.
_CLEAR_ERRORS, _CLEAR_ODDS = 2.0, 2.0


class PolicyChoice(NamedTuple):
    controller: Any
    steps: int
    sample: bool


# Plays a choice for a number of episodes, from a first one, while selection's steps in all stay within a number.
Play = Callable[[PolicyChoice, int, int, int], Episodes]


@dataclass(eq=False)
class _Entry:
    """`returns` are those of the race, on the seeds that its rivals had too."""

    choice: PolicyChoice
    episodes: Episodes
    returns: np.ndarray

    @property
    def conduct(self) -> object:
        """Equal for policies that act alike, as many do once they are greedy. Episodes that never vary show nothing."""
        totals = self.episodes.totals
        return (self.choice.sample, totals.tobytes()) if np.ptp(totals, axis=0).any() else self


def _outlook(costs: Costs, verdict_episodes: int, hope: float) -> tuple[float, float]:
    """How far outside its limit a cost is, and the chance of `met`, were it `hope` standard errors lower."""
    count = len(costs.values)
    if costs.never or costs.limit.chance:
        allowed, hits = costs.limit.chance or 0, int(costs.broken.sum())
        safe = _SAFE_SHARE * allowed or _SAFE_SHARE_OF_NEVER * NEVER
        safe = max(safe, allowed - _BOUND_ERRORS * np.sqrt(allowed * (1 - allowed) / verdict_episodes))
        chance = special.betainc(hits + _PRIOR_HITS[hope <= 0], count - hits + 1, safe)
        hoped = max(hits - hope * np.sqrt(count * allowed * (1 - allowed)), 0)
        return max(hoped / count - allowed, 0) / (allowed or NEVER), float(chance)
    samples = costs.samples
    spread = samples.std(ddof=1) if count > 1 else 0.0
    own_error, verdict_error = spread / np.sqrt(count), spread / np.sqrt(verdict_episodes)
    room = costs.ceiling - samples.mean() + hope * own_error
    error = np.hypot(own_error, verdict_error)
    chance = special.ndtr((room - _BOUND_ERRORS * verdict_error) / error) if spread else room >= 0
    return max(-room, 0) / (abs(costs.ceiling) or 1), float(chance)


@dataclass
class _Field:
    limits: Sequence[Limit]
    verdict_episodes: int
    entries: list[_Entry]

    def outlook(self, entry: _Entry, hope: float = 0) -> tuple[float, float]:
        each = [_outlook(costs, self.verdict_episodes, hope) for costs in costs_of(entry.episodes, self.limits)]
        return sum(over for over, _ in each), float(np.prod([chance for _, chance in each]))

    def ranked(self, hope: float = 0) -> list[_Entry]:
        """Those inside the limits by return, then the rest by how far outside they are.

        Near a limit, the highest return is often the luckiest costs. So a return is weighed by the chance of a verdict
        of `met`, and one that is not is taken to forfeit as much as the whole return.
        """
        rewards = [entry.returns.mean() for entry in self.entries]
        forfeit = min(rewards) - max(map(abs, rewards)) - 1e-12

        def rank(entry: _Entry) -> tuple[float, float]:
            over, chance = self.outlook(entry, hope)
            return over, -chance * (entry.returns.mean() - forfeit)

        return sorted(self.entries, key=rank)

    def leader(self, hope: float = 0) -> _Entry:
        ranked = self.ranked(hope)
        best, deterministic = ranked[0], next((entry for entry in ranked if not entry.choice.sample), None)
        if deterministic is None or deterministic is best:
            return best
        (over, chance), (greedy_over, greedy_chance) = self.outlook(best, hope), self.outlook(deterministic, hope)
        shared = min(len(best.returns), len(deterministic.returns))
        gains = best.returns[:shared] - deterministic.returns[:shared]
        earns_more = gains.mean() > _CLEAR_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1))
        return best if greedy_over > over or chance > _CLEAR_ODDS * greedy_chance or earns_more else deterministic

    def halve(self) -> None:
        """Few episodes say little. So those go on who would be best with good luck, with none, and with bad.

        Those that act alike take one place, or a lucky start would let them crowd out all the rest.
        """
        hopeful, plain, wary = (self.ranked(hope) for hope in (_HOPE, 0, -_HOPE))
        deterministic = [entry for entry in plain if not entry.choice.sample][:1]
        kept = [plain[0], wary[0], *deterministic, *itertools.chain(*zip(hopeful, plain, strict=True))]
        distinct: dict[object, _Entry] = {}
        for entry in kept:
            distinct.setdefault(entry.conduct, entry)
        self.entries = list(distinct.values())[: max(_FEWEST_KEPT, len(self.entries) // 2)]


def select(
    play: Play, choices: Sequence[PolicyChoice], limits: Sequence[Limit], steps: SelectionSteps, verdict_episodes: int
) -> tuple[PolicyChoice, float | None]:
    """The best of the `choices`, or of as many of the first as the steps pay for, and the length of its episodes.

    With no steps to judge any by, it is the first.
    """
    field, spent = _Field(limits, verdict_episodes, []), 0
    with contextlib.suppress(OutOfSteps):
        # How long each one's episodes are is not known until it has played some.
        for choice in choices:
            if spent > steps.race / _ROUNDS and len(field.entries) > _FEWEST_KEPT:
                break
            episodes = play(choice, _FEWEST_PER_ROUND, 0, sum(steps))
            field.entries.append(_Entry(choice, episodes, episodes.totals[:, 0]))
            spent += episodes.lengths.sum()
        _race(field, play, steps, spent)
        if steps.rehearsal:
            _rehearse(field, play, sum(steps))
        else:
            _appeal(field, play, steps.race)
    if not field.entries:
        return choices[0], None
    leader = field.leader()
    return leader.choice, float(leader.episodes.lengths.mean())


def _race(field: _Field, play: Play, steps: SelectionSteps, spent: int) -> None:
    """Before a rehearsal, those who drop out stay in the field, since the rest may yet fail it."""
    racing, planned = dataclasses.replace(field), steps.race * (1 if steps.rehearsal else 1 - _APPEAL_SHARE)
    for round_ in range(1, _ROUNDS + 1):
        lap, played = sum(x.episodes.lengths.mean() for x in racing.entries), len(racing.entries[0].returns)
        count = int(min((planned * round_ / _ROUNDS - spent) / lap, _MOST_PER_ROUND))
        if count > 0:
            more = [play(entry.choice, count, played, sum(steps)) for entry in racing.entries]
            luck = -np.mean([entry.returns.mean() for entry in racing.entries])
            for entry, episodes in zip(racing.entries, more, strict=True):
                entry.episodes = entry.episodes.joined(episodes)
                entry.returns, spent = entry.episodes.totals[:, 0], spent + episodes.lengths.sum()
            # The new seeds may be easier or harder, and those who did not play them are taken to share that luck.
            luck += np.mean([entry.returns.mean() for entry in racing.entries])
            for entry in set(field.entries) - set(racing.entries):
                entry.returns = entry.returns + luck
        racing.halve()
        field.entries = field.entries if steps.rehearsal else racing.entries


def _rehearse(field: _Field, play: Play, steps: int) -> None:
    rarest = min(limit.chance or NEVER for limit in field.limits if limit.on_event)
    enough = int(_REHEARSED_EVENTS / rarest)
    while len((leader := field.leader(_HOPE)).episodes.lengths) < enough and not field.outlook(leader, _HOPE)[0]:
        more = play(leader.choice, -(-enough // _REHEARSAL_PARTS), len(leader.episodes.lengths), steps)
        leader.episodes = leader.episodes.joined(more)


def _appeal(field: _Field, play: Play, steps: int) -> None:
    """All raced on the same seeds, so costly ones put every policy that is near a limit over it at once."""
    while (hopeful := field.leader(_APPEAL_HOPE)) is not field.leader():
        played = len(hopeful.episodes.lengths)
        hopeful.episodes = hopeful.episodes.joined(play(hopeful.choice, played // 4 + 1, played, steps))
