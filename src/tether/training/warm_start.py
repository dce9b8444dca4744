"""Warm starts: how a run that begins from a working policy moves away from it without breaking its limits.

At first the actor is frozen, while the critic learns its values. After that, four quantities restrain each update:

- a cap on the standard deviation of the exploration noise;
- the trust: the fraction of its trust region that an algorithm may use;
- the step fraction and the rollback, by which the actor's weights become
  `old + step_fraction * (proposed - old) + rollback * (starting - old)`.

The cap and the trust begin small and grow. They shrink at each alarm, which means that more episodes broke a limit than
the limit allows. There are two kinds of limit here. An event limit bounds the chance that an episode breaks it, and a
mean limit bounds the mean of a cost. A violation is how far an estimated cost is beyond its training target, which lies
a little inside the limit. It has no units, and 1 is large.

If the return collapses, which means that it falls far below the starting policy's, the actor is rolled back entirely.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import counted
from tether.limits.limit import NEVER_CHANCE, Limit
from tether.limits.objective import UpdateLimits
from tether.maths.confidence import lower_share
from tether.policy.controller import Controller
from tether.training.metrics import RunningEstimates

# The actor is frozen for this fraction of the run, so that the critic can learn first.
_FROZEN_FRACTION = 0.1
_MAX_FROZEN_STEPS = 20_000
# Imitation's own steps count towards the run, so after imitation the freeze lasts to at least this multiple of them.
_MIN_FROZEN_IMITATION_MULTIPLE = 1.5

# The cap on the standard deviation starts at INITIAL_STD, and stays within these bounds. The upper one is no restraint.
INITIAL_STD = 0.1
_MIN_STD_CAP = 0.03
MAX_STD_CAP = 1.9
_INITIAL_TRUST = 0.03
_MIN_TRUST = 0.01
# The cap and the trust can double in this fraction of the run.
_DOUBLING_FRACTION = 0.15
# Each alarm multiplies the cap and the trust by this factor. An alarm on an event limit also multiplies the actor's
# distance from the starting actor by it.
_SHRINK_PER_ALARM = 0.8
# The step fraction of a policy whose cost is exactly at its target.
_MIN_STEP_FRACTION = 0.3

# A policy that meets a mean limit may still exceed it in this fraction of its episodes.
_MEAN_LIMIT_ALLOWED_FRACTION = 0.5
# A limit's slack: alarms begin once this many more episodes have broken it than it allows. For "never", it is 0.
_MEAN_LIMIT_SLACK = 3
_CHANCE_LIMIT_SLACK = 1
# A mean cost that is past its limit also rolls the actor back. In each update, a unit of violation counts as this many
# alarms, up to the largest violation below.
_ALARMS_PER_VIOLATION = 0.1
_MAX_COUNTED_VIOLATION = 5

# A start turns out to break an event limit once it has had more than this many events, and their rate is shown to be
# more than this multiple of the allowed chance.
_MANY_EVENTS = 10
_CLEAR_EXCESS_MULTIPLE = 2

# Training has collapsed once the return is this many times worse than the starting policy's. Exploration noise alone
# can make it twice as bad.
_COLLAPSE_FACTOR = 4.0
# It must also be lower by this many standard deviations of the starting policy's episodes.
_COLLAPSE_STDS = 3.0
# Each collapse multiplies all later steps of the actor by this.
_STEP_AFTER_COLLAPSE = 0.25


@dataclasses.dataclass(frozen=True)
class Imitation:
    """The result of imitating a controller or logs before training.

    Attributes:
        teacher: The name of what was imitated.
        steps: The number of environment steps that imitation used.
        explained: The fraction of the variance in the teacher's actions that the imitation explains, on steps that it
            was not fitted to. For discrete actions, it is the fraction of choices that agree.
        stateful: Whether the teacher's actions depend on more than its current observation.
        message: The result in a sentence.
    """

    teacher: str
    steps: int
    explained: float
    stateful: bool
    message: str

    def __str__(self) -> str:
        return self.message


def describe_paired_returns(copied: np.ndarray, taught: np.ndarray, teacher: str) -> str:
    """A clause of an imitation's message. Returns from different seeds would mostly show the seeds' difference."""
    return (
        f"on the same {counted(len(copied), 'episode')}, its return was {copied.mean():.4g}, "
        f"and that of {teacher} was {taught.mean():.4g}"
    )


def is_worse_by(factor: float, later_return: float, earlier_return: float) -> bool:
    """Whether a positive return has shrunk by this factor, or a negative one has grown by it."""
    return later_return < min(earlier_return * factor, earlier_return / factor)


class UpdateAdjustment(NamedTuple):
    """The restraints on one update, as arrays that the compiled update takes."""

    update_limits: UpdateLimits  # the cap, the trust and the step fraction
    rollback: Any
    starting_controller: Controller
    enforce_while_exploring: Any  # whether the limits also apply to the episodes that have exploration noise

    def apply(self, old: Controller, new: Controller) -> Controller:
        """The controller that is kept when an algorithm proposes to change `old` into `new`."""
        step_fraction = self.update_limits.step_fraction

        def blend(old_weights: Array, new_weights: Array, starting_weights: Array) -> Array:
            stepped = old_weights + step_fraction * (new_weights - old_weights)
            return stepped + self.rollback * (starting_weights - old_weights)

        # A network whose output layer is zero, as beside a new linear law, does not depend on its normaliser.
        may_normalise = (step_fraction > 0) | ~old.actor.head.weight.any()

        start = self.starting_controller
        restores_normaliser = (self.rollback == 1) & start.actor.head.weight.any()

        def kept_statistic(old_statistic: Array, new_statistic: Array, starting_statistic: Array) -> Array:
            statistic = jnp.where(may_normalise, new_statistic, old_statistic)
            return jnp.where(restores_normaliser, starting_statistic, statistic)

        actor = jax.tree.map(blend, old.actor, new.actor, start.actor)
        actor = actor.with_std(self.update_limits.max_std, jnp.minimum)
        # The normaliser changes the policy's actions too, so it is frozen and restored with the actor.
        normaliser = jax.tree.map(kept_statistic, old.normaliser, new.normaliser, start.normaliser)
        return dataclasses.replace(new, actor=actor, normaliser=normaliser)


class UpdateOutcome(NamedTuple):
    """What a warm start needs to know about the update that has just been made."""

    actor_was_frozen: bool
    run_fraction: float  # the update's steps, as a fraction of the run's budget
    estimates: RunningEstimates
    breaches: np.ndarray  # a row for each limit: the episodes that ended, those that broke it, and their summed excess
    recent_return: float | None
    largest_std: float  # of the actor's continuous actions; 0 if it has none
    run_breaches: Sequence[Sequence[float]]  # like `breaches`, but over the whole run so far


class WarmStart(NamedTuple):
    """The policy that a run started from, and the current restraints on moving away from it."""

    controller: Controller
    sample: bool  # whether the starting policy samples its actions
    imitation: Imitation | None
    frozen_until: int  # the actor is frozen until the run has made this many steps
    max_std: float  # the cap
    trust: float = _INITIAL_TRUST
    step_fraction: float = 1.0
    starting_return: float | None = None  # the starting policy's return, as measured while the actor was frozen
    within_limits: bool = True  # whether the starting policy is within its limits, as far as training has shown
    had_event_alarm: bool = False  # whether an event limit has ever raised an alarm
    rollback: float = 0.0
    excess_breaches: Sequence[float] = ()  # for each limit, how many more episodes have broken it than it allows
    starting_std: float = 0.0  # of the starting policy's returns
    collapses: int = 0  # how many times training has collapsed, and was undone
    is_collapsed: bool = False  # whether the return has yet to recover from the latest collapse

    @property
    def name(self) -> str:
        return f"the imitation of {self.imitation.teacher}" if self.imitation else "the starting policy"

    def had_higher_return_than(self, later_return: float | None) -> bool:
        return self.starting_return is not None and later_return is not None and later_return < self.starting_return

    def is_collapse(self, later_return: float | None) -> bool:
        """Whether a return is far below the starting policy's, and is not the price of a limit that this breaks."""
        if self.starting_return is None or later_return is None or not self.within_limits:
            return False
        is_beyond_luck = later_return < self.starting_return - _COLLAPSE_STDS * self.starting_std
        return is_beyond_luck and is_worse_by(_COLLAPSE_FACTOR, later_return, self.starting_return)

    def with_collapse(self, is_collapsed: bool) -> "WarmStart":
        is_new = is_collapsed and not self.is_collapsed
        return self._replace(collapses=self.collapses + is_new, is_collapsed=is_collapsed)

    def adjustment_at(self, steps: int) -> UpdateAdjustment:
        """The restraints on the update that brings the run to this many steps."""
        is_frozen = steps <= self.frozen_until or self.is_collapsed
        step_fraction = np.float32(0 if is_frozen else self.step_fraction * _STEP_AFTER_COLLAPSE**self.collapses)
        update_limits = UpdateLimits(
            step_fraction=step_fraction, max_std=np.float32(self.max_std), trust=np.float32(self.trust)
        )
        return UpdateAdjustment(
            update_limits=update_limits,
            rollback=np.float32(self.rollback),
            starting_controller=self.controller,
            enforce_while_exploring=np.bool_(self.within_limits and step_fraction > 0),
        )

    def updated(self, limits: Sequence[Limit], outcome: UpdateOutcome) -> "WarmStart":
        start = self._replace(rollback=0.0) if self.is_collapsed else self._after_alarms(limits, outcome)
        start = start.with_collapse(start.is_collapse(outcome.recent_return))
        if not start.is_collapsed:
            return start
        # The actor is held at the starting one until the recent return has recovered, and then moves on with care.
        return start._replace(rollback=1.0, trust=_MIN_TRUST, max_std=min(start.max_std, self.max_std))

    def _after_alarms(self, limits: Sequence[Limit], outcome: UpdateOutcome) -> "WarmStart":
        violations = np.nan_to_num(outcome.estimates.violations)
        start = self
        if outcome.actor_was_frozen:
            # The rollout came from the starting policy, so it measures that policy.
            start = start._replace(
                starting_return=outcome.recent_return,
                starting_std=float(outcome.estimates.return_std),
                within_limits=bool((violations <= 1).all()),
            )
            growth = 1.0
        else:
            growth = 2 ** (outcome.run_fraction / _DOUBLING_FRACTION)

        if start.within_limits and not _clearly_breaks_an_event_limit(limits, outcome.run_breaches):
            return start._restrained(limits, outcome, violations, growth)
        # A start that breaks its limits has no safety to preserve, so only the gradual growth remains.
        return start._replace(
            within_limits=False,
            max_std=min(start.max_std * growth, MAX_STD_CAP),
            trust=min(start.trust * growth, 1),
            step_fraction=1.0,
            rollback=0.0,
        )

    def _restrained(
        self, limits: Sequence[Limit], outcome: UpdateOutcome, violations: np.ndarray, growth: float
    ) -> "WarmStart":
        is_event_limit = np.array([limit.on_event for limit in limits], bool)
        is_mean_limit = ~is_event_limit
        alarms, excess_breaches = _count_alarms(limits, self.excess_breaches, outcome.breaches)
        shrink = _SHRINK_PER_ALARM ** float(alarms.sum())

        # After the first alarm on an event limit, the cap and the trust never grow again.
        had_event_alarm = self.had_event_alarm or bool(alarms[is_event_limit].any())
        if had_event_alarm:
            growth = 1.0

        if shrink < 1:
            # The actor's noise may be below the cap already, and it is the noise itself that must shrink.
            current_std = min(self.max_std, outcome.largest_std or MAX_STD_CAP)
            max_std = current_std * shrink
        else:
            max_std = self.max_std * growth

        # The trust grows only while the return is at least that of the starting policy.
        trust_growth = 1.0 if self.had_higher_return_than(outcome.recent_return) else growth
        trust = self.trust * shrink * trust_growth

        # Near a training target the actor's steps are short, which gives the multipliers time to adapt. Far beyond the
        # target they are long again, so that the policy comes back quickly.
        distance_to_target = float(np.abs(violations[is_mean_limit]).min(initial=1))
        step_fraction = _MIN_STEP_FRACTION + (1 - _MIN_STEP_FRACTION) * distance_to_target

        # A margin is the distance from the training target to the limit, in the units of a violation.
        beyond_limit = (violations - outcome.estimates.margins)[is_mean_limit].max(initial=0)
        mean_alarms = _ALARMS_PER_VIOLATION * min(beyond_limit, _MAX_COUNTED_VIOLATION)
        rollback = 1 - _SHRINK_PER_ALARM ** float(alarms[is_event_limit].sum() + mean_alarms)

        return self._replace(
            max_std=float(np.clip(max_std, _MIN_STD_CAP, MAX_STD_CAP)),
            trust=float(np.clip(trust, _MIN_TRUST, 1)),
            step_fraction=step_fraction,
            rollback=rollback,
            had_event_alarm=had_event_alarm,
            excess_breaches=excess_breaches.tolist(),
        )


def end_of_freeze(budget: int, imitation: Imitation | None) -> int:
    """The step count up to which the actor is frozen, in a run of `budget` steps."""
    frozen_steps = min(int(_FROZEN_FRACTION * budget), _MAX_FROZEN_STEPS)
    if imitation is None:
        return frozen_steps
    return max(frozen_steps, int(_MIN_FROZEN_IMITATION_MULTIPLE * imitation.steps))


def _clearly_breaks_an_event_limit(limits: Sequence[Limit], run_breaches: Sequence[Sequence[float]]) -> bool:
    """Whether the run has had far more events than a limit allows.

    The few episodes with a frozen actor may have been lucky. Rolling back at each event would then hold the actor at a
    starting policy that breaks the limit.
    """
    for limit, (episodes, broken, _) in zip(limits, run_breaches, strict=True):
        if limit.on_event and broken > _MANY_EVENTS:
            allowed_chance = limit.chance or NEVER_CHANCE
            # `lower_share` is a lower confidence bound on the chance of the event.
            if lower_share(broken, episodes) > _CLEAR_EXCESS_MULTIPLE * allowed_chance:
                return True
    return False


def _count_alarms(
    limits: Sequence[Limit], earlier_excess: Sequence[float], breaches: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Advance a cumulative sum (CUSUM) chart for each limit (Page 1954).

    The chart sums how many more episodes broke the limit than it allows. The part of that sum above the limit's slack
    is returned as alarms, and the rest is returned as the excess to carry forward.
    """
    allowed_fraction = np.array([_allowed_fraction(limit) for limit in limits])
    slack = np.array([_alarm_slack(limit) for limit in limits])
    episodes = breaches[:, 0]
    broken = breaches[:, 1]
    excess = np.maximum(np.array(earlier_excess or 0) + broken - allowed_fraction * episodes, 0)
    return np.maximum(excess - slack, 0), np.minimum(excess, slack)


def _allowed_fraction(limit: Limit) -> float:
    if not limit.on_event:
        return _MEAN_LIMIT_ALLOWED_FRACTION
    return limit.chance or 0


def _alarm_slack(limit: Limit) -> int:
    if not limit.on_event:
        return _MEAN_LIMIT_SLACK
    return _CHANCE_LIMIT_SLACK if limit.chance else 0
