"""Warm starts: how a run that begins from a working policy moves away from it gradually.

At first the actor is frozen, while the critic learns its values. After that, one quantity decides how far the actor is
let go: the *trust*, which grows from a small value to 1. While it is small, the actor takes short steps, and is pulled
back towards the starting actor after each update. That pull is the proximal step of a decaying penalty on the squared
distance between their weights, so it works with every algorithm.

If the return collapses, which means that it falls far below the starting policy's, the starting actor is restored.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import counted
from tether.limits.objective import UpdateLimits
from tether.policy.controller import Controller
from tether.policy.networks import Actor
from tether.training.metrics import RunningEstimates

# The actor is frozen for this fraction of the run, so that the critic can learn first.
_FROZEN_FRACTION = 0.05
# The cap on the standard deviation of the exploration noise starts at this value.
INITIAL_STD = 0.1
# The cap grows no further than this, at which it restrains nothing.
MAX_STD_CAP = 1.9
# The trust starts at this value, and doubles in this fraction of the run.
_INITIAL_TRUST = 0.03
_DOUBLING_FRACTION = 0.1
# At first, each update moves the actor about this fraction of the way back to its start.
_INITIAL_PULL = 0.4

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

    update_limits: UpdateLimits
    pull: Any  # the fraction of the way that the actor is then moved back to the starting one; 1 after a collapse
    starting_controller: Controller

    def apply(self, old: Controller, new: Controller) -> Controller:
        """The controller that is kept when an algorithm proposes to change `old` into `new`."""
        start = self.starting_controller
        step_fraction = self.update_limits.step_fraction
        actor = _moved_towards(old.actor, new.actor, step_fraction)
        actor = _moved_towards(actor, start.actor, self.pull)
        actor = actor.with_std(self.update_limits.max_std, jnp.minimum)

        # The normaliser changes the policy's actions too, so it is frozen and restored with the actor.
        # But a network whose output layer is zero, as beside a new linear law, does not depend on its normaliser.
        normaliser = _choose((step_fraction > 0) | ~old.actor.head.weight.any(), new.normaliser, old.normaliser)
        normaliser = _choose((self.pull == 1) & start.actor.head.weight.any(), start.normaliser, normaliser)
        return dataclasses.replace(new, actor=actor, normaliser=normaliser)


def _moved_towards(actor: Actor, goal: Actor, fraction: Array) -> Actor:
    return jax.tree.map(lambda weights, goal_weights: weights + fraction * (goal_weights - weights), actor, goal)


def _choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


class UpdateOutcome(NamedTuple):
    """What a warm start needs to know about the update that has just been made."""

    actor_was_frozen: bool
    run_fraction: float  # the update's steps, as a fraction of the run's budget
    estimates: RunningEstimates
    recent_return: float | None


class WarmStart(NamedTuple):
    """The policy that a run started from, and the current restraints on moving away from it."""

    controller: Controller
    sample: bool  # whether the starting policy samples its actions
    imitation: Imitation | None
    frozen_until: int  # the actor is frozen until the run has made this many steps
    max_std: float  # the cap on the standard deviation of the exploration noise
    trust: float = _INITIAL_TRUST  # the fraction of its trust region that an algorithm may use
    starting_return: float | None = None  # the starting policy's return, as measured while the actor was frozen
    within_limits: bool = True  # whether the starting policy is within its limits, as far as training has shown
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
        step_fraction = np.float32(0 if is_frozen else _STEP_AFTER_COLLAPSE**self.collapses)
        update_limits = UpdateLimits(
            step_fraction=step_fraction, max_std=np.float32(self.max_std), trust=np.float32(self.trust)
        )
        pull = 0 if is_frozen else _INITIAL_PULL * _INITIAL_TRUST * (1 / self.trust - 1)
        return UpdateAdjustment(
            update_limits=update_limits,
            pull=np.float32(1 if self.is_collapsed else min(pull, _INITIAL_PULL)),
            starting_controller=self.controller,
        )

    def updated(self, outcome: UpdateOutcome) -> "WarmStart":
        start = self
        if not outcome.actor_was_frozen:
            growth = 2 ** (outcome.run_fraction / _DOUBLING_FRACTION)
            start = self._replace(trust=min(self.trust * growth, 1))
            # More noise would take a policy that keeps its limits beyond them.
            keeps_limits = self.within_limits and len(outcome.estimates.violations) > 0
            if not keeps_limits:
                start = start._replace(max_std=min(self.max_std * growth, MAX_STD_CAP))
        elif not self.is_collapsed:
            # The rollout came from the starting policy, so it measures that policy.
            start = self._replace(
                starting_return=outcome.recent_return,
                starting_std=float(outcome.estimates.return_std),
                within_limits=not (outcome.estimates.violations > 1).any(),
            )
        start = start.with_collapse(start.is_collapse(outcome.recent_return))
        # The actor is held at the starting one until the recent return has recovered, and then moves on with care.
        return start._replace(trust=_INITIAL_TRUST) if start.is_collapsed else start


def end_of_freeze(budget: int, steps_used: int) -> int:
    """The step count up to which the actor is frozen, in a run that used some of its `budget` to make its start."""
    return steps_used + int(_FROZEN_FRACTION * budget)
