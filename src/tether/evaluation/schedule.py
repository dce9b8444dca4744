"""What choosing a policy and judging it may spend. It is settled before any of their episodes is played."""

from collections.abc import Sequence
from typing import NamedTuple

from tether.evaluation.verdict import fewest_episodes
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import Limit
from tether.maths.confidence import RISK

# With no limits, an evaluation has this many episodes, and a comparison the second number.
DEFAULT_EPISODES, COMPARED_EPISODES = 20, 50
# A verdict starts with at least this many episodes, and plays on to at most this many.
_FIRST_EPISODES, _MOST_EPISODES = 50, 10_000
# It plays on within as many steps as training took, but no fewer and no more than these, unless that is under this
# share of them. Only the episodes without which a limit cannot be met may take more, up to this many times as many.
_LEAST_STEPS, DEFAULT_STEPS, _LEAST_SHARE, _MOST_OVERRUN = 100_000, 500_000, 0.1, 10
# Selection's share of the training steps. With no limits it has at most this many.
_SELECTION_SHARE, _MOST_PLAIN_SELECTION = 0.15, 50_000
# A run's first verdict takes nearly all of the risk, so that it is as good as an evaluation's: 299 episodes show never.
_FIRST_RISK = 0.0496


def risk_of(look: int) -> float:
    """For a run's verdicts, numbered from 0. The risks sum to 5%, however many there are."""
    return (RISK - _FIRST_RISK) / (look * (look + 1)) if look else _FIRST_RISK


def verdict_steps(training_steps: int) -> int:
    return max(min(max(training_steps, _LEAST_STEPS), DEFAULT_STEPS), int(_LEAST_SHARE * training_steps))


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
    """A verdict plays `first` episodes. While a limit is unsettled it plays on, to `most` and within `steps`.

    `risk` is the chance of a false `met` that it may take, however often it is looked at.
    """

    first: int
    most: int
    steps: int
    risk: float

    @staticmethod
    def of(
        limits: Sequence[Limit], episodes: int | None, steps: int, length: float | None = None, risk: float = RISK
    ) -> "Schedule":
        """`episodes` is the user's own number, and `length` that of an episode where it is known."""
        if episodes or not limits:
            count = episodes or DEFAULT_EPISODES
            return Schedule(count, count, steps, risk)
        first = max(_FIRST_EPISODES, *(fewest_episodes(limit, risk) for limit in limits))
        if length:
            first = min(first, max(1, int(_MOST_OVERRUN * steps / length)))
        # A chance that needs thousands of clean episodes needs several times as many once there is a breach.
        return Schedule(first, max(_MOST_EPISODES, 4 * first), steps, risk)

    def expected_episodes(self, length: float) -> int:
        """How many it would play if no limit were settled sooner."""
        return max(self.first, min(self.most, int(self.steps / length)))


def described(limit: Limit, worst_case: WorstCase, schedule: Schedule) -> str:
    """The limit in words, its cost, and what it takes to be met."""
    if limit.on_event:
        fewest = fewest_episodes(limit, schedule.risk)
        takes = f"`met` takes at least {fewest:,} episodes, {'if none has' if limit.chance else 'none with'} "
        takes += limit.breach
        if schedule.most < fewest:
            takes += f", so the {schedule.most:,} that were asked for cannot show it"
    elif worst_case.suffices(limit):
        takes = f"its worst case is {limit.sign * worst_case.cost + 0.0:.6g} per {limit.per}, so it can be proved `met`"
    else:
        takes = f"it can be `likely`, but not `met`. To make it provable, {worst_case.what_is_missing(limit)}"
    demand = limit.demand
    if limit.at_most == 0 and limit.chance is None:
        demand += " (or a mean of at most 0, if the cost is ever negative)"
    return f'limit "{limit.name}": {demand}. The cost is {limit.as_cost()}; {takes}.'


def budget(limits: Sequence[Limit], schedule: Schedule, training_steps: int) -> str:
    words = f"after training, choosing a policy takes up to {sum(SelectionSteps.of(limits, training_steps)):,} steps. "
    words += f"The verdict takes {schedule.first:,} episodes"
    if schedule.most > schedule.first:
        words += f", and more while a limit is unsettled, within {schedule.steps:,} steps"
    return f"{words}."
