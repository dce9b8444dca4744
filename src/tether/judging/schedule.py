"""What choosing a policy and judging it may spend. It is settled before any of their episodes is played."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tether.judging.verdict import Risk, fewest_episodes
from tether.limits.limit import NEVER, Limit
from tether.maths.confidence import RISK, clean_count

# With no limits, an evaluation has this many episodes, and a comparison the second number.
USUAL_EPISODES, COMPARED_EPISODES = 20, 50
# A verdict starts with at least this many episodes, and plays on in stages, to at most this many.
_FIRST_EPISODES, _STAGES, _MOST_EPISODES = 50, 3, 10_000
# It plays on within as many steps as training took, but no fewer and no more than these, unless that is under this
# share of them. Only the episodes without which a limit cannot be met may take more, up to this many times as many.
_LEAST_STEPS, USUAL_STEPS, _LEAST_SHARE, _MOST_OVERRUN = 100_000, 500_000, 0.1, 10
# Selection's share of the training steps. With no limits it has at most this many.
_SELECTION_SHARE, _MOST_PLAIN_SELECTION = 0.15, 50_000
# A run's first verdict takes nearly all of the risk, so that it is as good as an evaluation's: 299 episodes show never.
_FIRST_RISK = 0.0496


def risk_of(look: int) -> float:
    """For a run's verdicts, numbered from 0. The risks sum to 5%, however many there are."""
    return (RISK - _FIRST_RISK) / (look * (look + 1)) if look else _FIRST_RISK


def verdict_steps(training_steps: int) -> int:
    return max(min(max(training_steps, _LEAST_STEPS), USUAL_STEPS), int(_LEAST_SHARE * training_steps))


class SelectionSteps(NamedTuple):
    """A few episodes compare returns, but they cannot show that an event is rare. For that the leader rehearses."""

    race: int
    rehearsal: int

    @staticmethod
    def of(limits: Sequence[Limit], training_steps: int) -> "SelectionSteps":
        race = int(_SELECTION_SHARE * training_steps)
        if not limits:
            return SelectionSteps(min(race, _MOST_PLAIN_SELECTION), 0)
        return SelectionSteps(race, verdict_steps(training_steps) * any(limit.on_event for limit in limits))

    def at_least(self, race: int, training_steps: int) -> "SelectionSteps":
        """But no more than a verdict may take."""
        return self._replace(race=max(self.race, min(race, verdict_steps(training_steps))))


class Schedule(NamedTuple):
    """The numbers of episodes at which a verdict is tried, and the steps within which it may go on to the next."""

    stages: tuple[int, ...]
    steps: int
    risk: Risk

    @staticmethod
    def of(
        limits: Sequence[Limit], episodes: int | None, steps: int, length: float | None = None, risk: float = RISK
    ) -> "Schedule":
        """`episodes` is the user's own number, and `length` that of an episode where it is known."""
        if episodes or not limits:
            return Schedule((episodes or USUAL_EPISODES,), steps, Risk(risk))
        shared = Risk(risk, _STAGES)
        first = max(_FIRST_EPISODES, *(fewest_episodes(limit, shared) for limit in limits))
        clean = clean_count(NEVER, shared.each)
        # A tenth is kept in hand, since the episodes may turn out longer.
        paid = min(int(0.9 * steps / length), _MOST_EPISODES) if length else 4 * max(first, clean)
        first = min(first, max(1, int(_MOST_OVERRUN * steps / length))) if length else first
        last = max(first, paid, clean)
        middle = round(math.sqrt(first * last))
        return Schedule(tuple(sorted({first, max(first, min(middle, paid)), last})), steps, shared)

    def shortened(self) -> "Schedule":
        """To its first stage, and then the episodes that a cost needs if it never varies."""
        first = self.stages[0]
        clean = min(clean_count(NEVER, self.risk.each), self.stages[-1])
        return self._replace(stages=tuple(sorted({first, max(first, clean)})))

    def most_steps(self, no_cost_yet: bool) -> int:
        """A cost that has not varied needs its hundreds of episodes as never does, though nobody could foresee it."""
        return self.steps * (_MOST_OVERRUN if no_cost_yet else 1)


def described(limit: Limit, schedule: Schedule) -> str:
    """The limit in words, its cost, and what it takes to be met."""
    fewest = fewest_episodes(limit, schedule.risk)
    takes = f"`met` takes at least {fewest:,} episodes"
    if limit.on_event:
        takes += f", {'if none has' if limit.chance else 'none with'} {limit.breach}"
    if schedule.stages[-1] < fewest:
        takes += f", so the {schedule.stages[-1]:,} that were asked for cannot show it"
    unless = " (or a mean of at most 0, if the cost is ever negative)" * (limit.at_most == 0 and limit.chance is None)
    return f'limit "{limit.name}": {limit.demand}{unless}. The cost is {limit.as_cost()}; {takes}.'


def budget(limits: Sequence[Limit], schedule: Schedule, training_steps: int) -> str:
    first, *later = schedule.stages
    words = f"after training, choosing a policy takes up to {sum(SelectionSteps.of(limits, training_steps)):,} steps. "
    words += f"The verdict takes {first:,} episodes"
    if later:
        clean = clean_count(NEVER, schedule.risk.each)
        words += f", and more while a limit is undecided, within {schedule.steps:,} steps"
        words += f" (or to {clean:,} episodes, where a cost never varies)" * (first < clean)
    return f"{words}."
