"""How many episodes and environment steps checkpoint selection and a verdict (the test of a limit) may take.

All of this is fixed before any of their episodes is played. A limit is `met` once the test has proved it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tether.envs.costs import Cost
from tether.evaluation.verdict import fewest_episodes, shown_chance
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER_CHANCE, Limit
from tether.maths.confidence import RISK, required_trials_without_hit, upper_share

# With no limits, an evaluation has this many episodes.
DEFAULT_EPISODES = 20
# With no limits, a comparison of two controllers has this many episodes.
COMPARED_EPISODES = 50
_MIN_FIRST_EPISODES = 50
# If a run has a start to beat, each of the two comparisons in its checkpoint selection has about this many episodes.
START_EPISODES = 100
# While a limit is undecided, a verdict plays on to this many episodes.
_MAX_EPISODES = 10_000

# A run's verdict may take as many steps as training took, within the range from `_MIN_STEPS` to `DEFAULT_STEPS`.
_MIN_STEPS = 100_000
DEFAULT_STEPS = 500_000
# After a very long run, the verdict may instead take this share of the training steps.
_MIN_SHARE_OF_TRAINING = 0.1
# The episodes without which a limit cannot be met may take up to this many times the verdict's steps.
_MAX_OVERRUN = 10

# Compiled episodes are cheap. Their verdict shows that a limit of never has a chance under this,
_COMPILED_NEVER_CHANCE = 1e-4
# as far as this many steps allow.
COMPILED_STEPS = 10_000_000
# While a limit is undecided, it plays on to this many episodes.
_MAX_COMPILED_EPISODES = 40_000
# Their checkpoint selection compares returns on about this many episodes in all.
_COMPILED_SELECTION_EPISODES = 6000

# Checkpoint selection takes this share of the training steps.
_SELECTION_SHARE = 0.15
# With no limits, checkpoint selection takes at most this many steps.
_MAX_SELECTION_STEPS_WITHOUT_LIMITS = 50_000

# A run's first verdict takes nearly all of the 5% risk. It then needs no more episodes than a separate evaluation
# does: 299 episodes without a breach show that its chance is under 1%, since 0.99 ** 299 < 0.0496.
_FIRST_RISK = 0.0496


def risk_of(look: int) -> float:
    """The chance of a false `met` that is allowed to one of a run's verdicts, which are numbered from 0.

    The risks sum to at most 5%, however many verdicts there are.
    """
    if look == 0:
        return _FIRST_RISK
    return (RISK - _FIRST_RISK) / (look * (look + 1))


def verdict_steps(training_steps: int) -> int:
    """How many steps the verdict after a run may take."""
    within_range = min(max(training_steps, _MIN_STEPS), DEFAULT_STEPS)
    return max(within_range, int(_MIN_SHARE_OF_TRAINING * training_steps))


def never_episodes(episode_length: float, risk: float = _FIRST_RISK) -> int:
    """How many compiled episodes test a limit of never."""
    return min(required_trials_without_hit(_COMPILED_NEVER_CHANCE, risk), int(COMPILED_STEPS / episode_length))


def never_chance(episode_length: float) -> float:
    """The chance that those episodes show, if none of them is a breach."""
    return min(upper_share(0, never_episodes(episode_length), RISK), NEVER_CHANCE)


class SelectionSteps(NamedTuple):
    """The steps that each phase of checkpoint selection may take.

    A few episodes are enough to compare returns, but they cannot show that an event is rare. So under a limit on an
    event, the best checkpoint is also validated on many episodes.
    """

    comparison: int
    validation: int
    against_start: int = 0  # to show that the best checkpoint beats the policy that the run started from

    @staticmethod
    def of(limits: Sequence[Limit], training_steps: int) -> "SelectionSteps":
        comparison = int(_SELECTION_SHARE * training_steps)
        if not limits:
            return SelectionSteps(comparison=min(comparison, _MAX_SELECTION_STEPS_WITHOUT_LIMITS), validation=0)
        needs_validation = any(limit.on_event for limit in limits)
        return SelectionSteps(
            comparison=comparison, validation=verdict_steps(training_steps) if needs_validation else 0
        )

    @staticmethod
    def compiled(limits: Sequence[Limit], episode_length: float) -> "SelectionSteps":
        comparison = int(min(_COMPILED_SELECTION_EPISODES * episode_length, _SELECTION_SHARE * COMPILED_STEPS))
        needs_validation = any(limit.on_event for limit in limits)
        return SelectionSteps(comparison=comparison, validation=COMPILED_STEPS if needs_validation else 0)

    @property
    def total(self) -> int:
        return self.comparison + self.validation + self.against_start

    def with_start(self, steps: int, training_steps: int) -> "SelectionSteps":
        """The steps for a run that has a start to beat. The comparisons get at least `steps`, if a verdict may."""
        affordable = min(steps, verdict_steps(training_steps))
        return self._replace(comparison=max(self.comparison, affordable), against_start=affordable)


class Schedule(NamedTuple):
    """The budget of a verdict.

    Attributes:
        first: How many episodes are played before the first look at the verdicts.
        max_episodes: While a limit is undecided, more episodes are played, up to this many in all.
        max_steps: Those further episodes must keep the verdict's steps within this number.
        risk: The chance of a false `met` that is allowed, however often the verdicts are looked at.
    """

    first: int
    max_episodes: int
    max_steps: int
    risk: float
    uncompiled_first: int | None = None  # what `first` would be for a baseline whose episodes cannot be compiled

    @staticmethod
    def of(
        limits: Sequence[Limit],
        episodes: int | None,
        max_steps: int,
        episode_length: float | None = None,
        risk: float = RISK,
    ) -> "Schedule":
        """Plan a verdict. `episodes` is the number that the user asked for, if any."""
        if episodes or not limits:
            count = episodes or DEFAULT_EPISODES
            return Schedule(first=count, max_episodes=count, max_steps=max_steps, risk=risk)
        first = max(_MIN_FIRST_EPISODES, *(fewest_episodes(limit, risk) for limit in limits))
        if episode_length:
            affordable = max(1, int(_MAX_OVERRUN * max_steps / episode_length))
            first = min(first, affordable)
        # A chance that needs thousands of episodes without a breach needs several times as many once there is one.
        max_episodes = max(_MAX_EPISODES, 4 * first)
        return Schedule(first=first, max_episodes=max_episodes, max_steps=max_steps, risk=risk)

    def compiled(self, limits: Sequence[Limit], episode_length: float) -> "Schedule":
        """The schedule for compiled episodes of up to this length. A number that the user asked for is kept."""
        if self.first == self.max_episodes:
            return self
        has_never = any(limit.on_event and not limit.chance for limit in limits)
        return self._replace(
            uncompiled_first=self.first,
            first=max(self.first, never_episodes(episode_length, self.risk) if has_never else 0),
            max_episodes=max(self.max_episodes, _MAX_COMPILED_EPISODES),
            max_steps=max(self.max_steps, COMPILED_STEPS),
        )

    def with_exactly(self, episodes: int) -> "Schedule":
        return self._replace(first=episodes, max_episodes=episodes)

    def expected_episodes(self, episode_length: float) -> int:
        """How many episodes the verdict would play if a limit stayed undecided."""
        affordable = int(self.max_steps / episode_length)
        return max(self.first, min(self.max_episodes, affordable))


def describe_limit(limit: Limit, cost: Cost, worst_case: WorstCase, schedule: Schedule) -> str:
    """Describe a limit to the user: what it demands, what its cost is, and what a `met` requires."""
    demand = limit.demand
    if limit.at_most == 0 and limit.chance is None:
        demand += " (or a mean of at most 0, if the cost is ever negative)"
    requirement = _what_met_requires(limit, worst_case, schedule)
    return f'limit "{limit.name}": {demand}. The cost is {cost}; {requirement}.'


def _what_met_requires(limit: Limit, worst_case: WorstCase, schedule: Schedule) -> str:
    if limit.on_event:
        needed = fewest_episodes(limit, schedule.risk)
        condition = "if none has" if limit.chance else "none with"
        requirement = f"`met` takes at least {needed:,} episodes, {condition} {limit.breach}"
        if not limit.chance and schedule.first > needed:
            requirement += (
                f", and its {schedule.first:,} can show a chance under {shown_chance(schedule.first, schedule.risk)}"
            )
        if schedule.max_episodes < needed:
            requirement += f", so the {schedule.max_episodes:,} that were asked for cannot show it"
        return requirement
    if worst_case.allows_proof(limit):
        return f"its worst case is {worst_case.as_stated(limit):.6g} per {limit.per}, so it can be proved `met`"
    return f"it can be `likely`, but not `met`. To make it provable, {worst_case.what_is_missing(limit)}"


def describe_budget(schedule: Schedule, selection_steps: int, has_start: bool) -> str:
    """Tell the user how much will be played after training."""
    message = f"after training, choosing a policy takes up to {selection_steps:,} steps"
    if has_start:
        message += f", and up to {2 * START_EPISODES} episodes more to compare it with the start"
    message += f". The verdict takes {schedule.first:,} episodes"
    if schedule.max_episodes > schedule.first:
        message += f", and more while a limit is undecided, within {schedule.max_steps:,} steps"
    return f"{message}."
