"""Chooses the policy to ship, and its way of acting, on episodes that play no part in its verdict.

The candidates race on the same seeds, and the field is halved after each round. Then, under a limit on an event, the
leader rehearses its verdict, and gives way to the next if it fails.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tether.judging.episodes import Episodes, OutOfSteps
from tether.judging.evaluation import costs_of
from tether.judging.schedule import SelectionSteps
from tether.judging.verdict import Costs
from tether.limits.limit import NEVER, Limit

_ROUNDS, _FEWEST_PER_ROUND, _MOST_PER_ROUND, _FEWEST_KEPT = 3, 2, 4000, 3
# A verdict's upper bound lies about this many standard errors above its mean.
_BOUND_ERRORS = 2.5
# An event's verdict is likely to be met where its true chance is under this share of the limit; for never, of 1%.
# Before any episode, a policy is taken to have had this much of one.
_SAFE_SHARE, _SAFE_SHARE_OF_NEVER, _PRIOR_HITS = 0.4, 0.1, 0.1
# A leader has rehearsed enough once this many events would have come at the limit's own rate, in this many parts.
_REHEARSED_EVENTS, _REHEARSAL_PARTS = 4, 8
# Sampling is clearly better where it earns this many standard errors more, or is this many times as likely to be met.
_CLEAR_ERRORS, _CLEAR_ODDS = 2.0, 2.0


class Choice(NamedTuple):
    controller: Any
    steps: int
    sample: bool


# Plays a choice for a number of episodes, from a first one, while selection's steps in all stay within a number.
Play = Callable[[Choice, int, int, int], Episodes]


@dataclass(eq=False)
class _Entry:
    """`returns` are those of the race, on the seeds that its rivals had too."""

    choice: Choice
    episodes: Episodes
    returns: np.ndarray


def _outlook(costs: Costs, verdict_episodes: int, hope: float) -> tuple[float, float]:
    """How far outside its limit a cost is, and the chance of `met`, were it `hope` standard errors lower."""
    count = len(costs.sums)
    if costs.never or costs.limit.chance:
        allowed, hits = costs.limit.chance or 0, int(costs.broken.sum())
        safe = _SAFE_SHARE * allowed or _SAFE_SHARE_OF_NEVER * NEVER
        safe = max(safe, allowed - _BOUND_ERRORS * np.sqrt(allowed * (1 - allowed) / verdict_episodes))
        hoped = max(hits - hope * np.sqrt(hits), 0) if allowed else hits
        chance = special.betainc(hoped + _PRIOR_HITS, count - hits + 1, safe)
        return max(hoped / count - allowed, 0) / (allowed or NEVER), float(chance)
    samples = costs.samples
    spread = samples.std(ddof=1) if count > 1 else 0.0
    own_error, verdict_error = spread / np.sqrt(count), spread / np.sqrt(verdict_episodes)
    room = costs.ceiling - samples.mean() + hope * own_error
    chance = (
        special.ndtr((room - _BOUND_ERRORS * verdict_error) / np.hypot(own_error, verdict_error))
        if spread
        else room >= 0
    )
    return max(-room, 0) / (abs(costs.ceiling) or 1), float(chance)


@dataclass
class _Race:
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

    def leader(self) -> _Entry:
        ranked = self.ranked()
        best, greedy = ranked[0], next((entry for entry in ranked if not entry.choice.sample), None)
        if greedy is None or greedy is best:
            return best
        (over, chance), (greedy_over, greedy_chance) = self.outlook(best), self.outlook(greedy)
        gains = best.returns - greedy.returns
        earns_more = gains.mean() > _CLEAR_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1))
        return best if greedy_over > over or chance > _CLEAR_ODDS * greedy_chance or earns_more else greedy

    def halve(self) -> None:
        """Few episodes say little. So those go on who would be best with good luck, with none, and with bad."""
        hopeful, plain, wary = (self.ranked(hope) for hope in (1.5, 0, -1.5))
        greedy = [entry for entry in plain if not entry.choice.sample][:1]
        kept = [plain[0], wary[0], *greedy, *itertools.chain(*zip(hopeful, plain, strict=True))]
        self.entries = list(dict.fromkeys(kept))[: max(_FEWEST_KEPT, len(self.entries) // 2)]


def select(
    play: Play,
    choices: Sequence[Choice],
    limits: Sequence[Limit],
    steps: SelectionSteps,
    length: float,
    verdict_episodes: int,
) -> tuple[Choice, float]:
    """The best of the `choices`, or of as many of the first as the steps pay for, and the length of its episodes.

    `length` is a guess at that. With no steps to judge any by, it is the first.
    """
    race, played, spent = _Race(limits, verdict_episodes, []), 0, 0

    def share(round_: int, field: int, length: float) -> int:
        each = (steps.race - spent) / (_ROUNDS - round_) / field / length
        return int(np.clip(each, _FEWEST_PER_ROUND, _MOST_PER_ROUND))

    with contextlib.suppress(OutOfSteps):
        choices = choices[: max(_FEWEST_KEPT + 1, int(steps.race / _ROUNDS / length / _FEWEST_PER_ROUND))]
        played = share(0, len(choices), length)
        for choice in choices:
            episodes = play(choice, played, 0, sum(steps))
            race.entries.append(_Entry(choice, episodes, episodes.totals[:, 0]))
            spent += episodes.lengths.sum()
        for round_ in range(1, _ROUNDS):
            race.halve()
            count = share(round_, len(race.entries), np.mean([x.episodes.lengths.mean() for x in race.entries]))
            more = [play(entry.choice, count, played, sum(steps)) for entry in race.entries]
            for entry, episodes in zip(race.entries, more, strict=True):
                entry.episodes = entry.episodes.joined(episodes)
                entry.returns, spent = entry.episodes.totals[:, 0], spent + episodes.lengths.sum()
            played += count
        if steps.rehearsal:
            _rehearse(race, play, sum(steps))
    if not race.entries:
        return choices[0], length
    return race.leader().choice, float(race.leader().episodes.lengths.mean())


def _rehearse(race: _Race, play: Play, steps: int) -> None:
    rarest = min(limit.chance or NEVER for limit in race.limits if limit.chance is not None or limit.at_most == 0)
    enough = int(_REHEARSED_EVENTS / rarest)
    while len((leader := race.leader()).episodes.lengths) < enough and not race.outlook(leader, hope=1.5)[0]:
        more = play(leader.choice, -(-enough // _REHEARSAL_PARTS), len(leader.episodes.lengths), steps)
        leader.episodes = leader.episodes.joined(more)
