"""Where a run began, if not from fresh weights, and the care with which it moves away from there."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.limits.limit import NEVER, Limit
from tether.limits.objective import UpdateLimits
from tether.maths.confidence import lower_share
from tether.policy.controller import Controller
from tether.policy.networks import Actor
from tether.training.metrics import RunningEstimates

# The actor waits for its critic for this share of the run, up to so many steps.
_HELD_SHARE, _MOST_HELD = 0.1, 20_000
# At its aim, a policy takes this share of each step.
_LEAST_STRIDE = 0.3
# At each alarm the cap on the spread and the trust fall by this factor, and after an event so does the way that the
# actor has come. The first two may double in this share of a run.
_FALL, _DOUBLING_SHARE = 0.8, 0.15
# Under a limit on the mean, this share of episodes may be beyond it. It takes so many more to raise an alarm.
_USUAL_SHARE, _SLACK_OF_MEAN, _SLACK_OF_CHANCE = 0.5, 3, 1
# A mean that is past its limit turns the actor back too: in each update, as so many alarms for each unit of violation.
_ALARMS_BEYOND, _FURTHEST = 0.1, 5
# A start is not inside after all once it has had so many events, at this many times their chance.
_MANY_EVENTS, _PLAINLY = 10, 2
_NARROWEST, INITIAL_STD, UNCAPPED = 0.03, 0.1, 1.9
_LEAST_TRUST, _FIRST_TRUST = 0.01, 0.03


class UpdateAdjustment(NamedTuple):
    """What is made of an update. The actor also goes back by the share `retreat` of its way from `home`. While
    `guarded`, the episodes that explore are held to the limits too.
    """

    update_limits: UpdateLimits
    retreat: Any
    home: Actor
    guarded: Any

    def made(self, old: Controller, new: Controller) -> Controller:
        """The normaliser is part of the policy too, so it waits while the actor does."""
        stride, max_std, _ = self.update_limits

        def moved(old: Array, new: Array, home: Array) -> Array:
            return old + stride * (new - old) + self.retreat * (home - old)

        actor = jax.tree.map(moved, old.actor, new.actor, self.home).with_std(max_std, jnp.minimum)
        normaliser = jax.tree.map(lambda a, b: jnp.where(stride > 0, b, a), old.normaliser, new.normaliser)
        return dataclasses.replace(new, actor=actor, normaliser=normaliser)


@dataclasses.dataclass(frozen=True)
class Imitation:
    """`explained` is the share of the variance in the `teacher`'s actions that the imitation has, on steps that it was
    not fitted to; of choices, it is the share that agree. `stateful` says that the teacher goes by more than it sees.
    """

    teacher: str
    steps: int
    explained: float
    stateful: bool
    message: str

    def __str__(self) -> str:
        return self.message


class UpdateOutcome(NamedTuple):
    """Of an update that took this `share` of the run. `earned` is the recent return, and `spread` the actor's."""

    held: bool
    share: float
    standing: RunningEstimates
    spent: np.ndarray
    earned: float | None
    std: float
    so_far: Sequence[Sequence[float]]  # as `spent`, over the whole run


class WarmStart(NamedTuple):
    """`earned` and `inside` are how it did in training while the actor was held, as far as that showed."""

    controller: Controller
    sample: bool
    imitation: Imitation | None
    held_until: int
    max_std: float
    trust: float = _FIRST_TRUST
    stride: float = 1.0
    earned: float | None = None
    inside: bool = True
    warned: bool = False  # an event has raised an alarm
    retreat: float = 0.0
    debts: Sequence[float] = ()  # for each limit, the episodes that broke it beyond the share that may

    @property
    def name(self) -> str:
        return f"the imitation of {self.imitation.teacher}" if self.imitation else "the starting policy"

    def earned_more_than(self, later: float | None) -> bool:
        return self.earned is not None and later is not None and later < self.earned

    def move(self, steps: int) -> UpdateAdjustment:
        """For the update that brings the run to so many steps."""
        update_limits = UpdateLimits(
            *map(np.float32, (self.stride * (steps > self.held_until), self.max_std, self.trust))
        )
        return UpdateAdjustment(
            update_limits,
            np.float32(self.retreat),
            self.controller.actor,
            np.bool_(self.inside and update_limits.stride),
        )

    def updated(self, limits: Sequence[Limit], news: UpdateOutcome) -> "WarmStart":
        """Until an event raises an alarm, noise and trust grow; trust only while episodes earn what they did at first.

        Near its aim a step is short, which gives the multipliers time. Far beyond it, it is long again, to come back
        quickly. A start that is outside its limits has nothing to keep, so all that is left of this is the growth.
        """
        events, violations = np.array([x.on_event for x in limits], bool), np.nan_to_num(news.standing.violations)
        start = self._replace(earned=news.earned, inside=bool((violations <= 1).all())) if news.held else self
        start = start._replace(inside=start.inside and not _plainly_outside(limits, news.so_far))
        growth = 1 if news.held else 2 ** (news.share / _DOUBLING_SHARE)
        if not start.inside:
            max_std, trust = min(self.max_std * growth, UNCAPPED), min(self.trust * growth, 1)
            return start._replace(max_std=max_std, trust=trust, stride=1.0, retreat=0.0)
        alarms, debts = _alarms(limits, self.debts, news.spent)
        fall, warned = _FALL ** float(alarms.sum()), self.warned or bool(alarms[events].any())
        beyond = (violations - news.standing.margins)[~events].max(initial=0)
        growth = 1 if warned else growth
        max_std = min(self.max_std, news.std or UNCAPPED) * fall if fall < 1 else self.max_std * growth
        trust = self.trust * fall * (1 if start.earned_more_than(news.earned) else growth)
        return start._replace(
            max_std=float(np.clip(max_std, _NARROWEST, UNCAPPED)),
            trust=float(np.clip(trust, _LEAST_TRUST, 1)),
            stride=_LEAST_STRIDE + (1 - _LEAST_STRIDE) * float(np.abs(violations[~events]).min(initial=1)),
            retreat=1 - _FALL ** float(alarms[events].sum() + _ALARMS_BEYOND * min(beyond, _FURTHEST)),
            warned=warned,
            debts=debts.tolist(),
        )


def _plainly_outside(limits: Sequence[Limit], so_far: Sequence[Sequence[float]]) -> bool:
    """The first few episodes may have been lucky. Turning back at each event would then keep the actor outside."""
    return any(
        limit.on_event and broken > _MANY_EVENTS and lower_share(broken, episodes) > _PLAINLY * (limit.chance or NEVER)
        for limit, (episodes, broken, _) in zip(limits, so_far, strict=True)
    )


def _alarms(limits: Sequence[Limit], debts: Sequence[float], spent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each limit, and the debts that are left: a cumulative sum chart (Page 1954)."""
    allowed = np.array([(x.chance or 0) if x.on_event else _USUAL_SHARE for x in limits])
    slack = np.array([_SLACK_OF_CHANCE * bool(x.chance) if x.on_event else _SLACK_OF_MEAN for x in limits])
    owed = np.maximum(np.array(debts or 0) + spent[:, 1] - allowed * spent[:, 0], 0)
    return np.maximum(owed - slack, 0), np.minimum(owed, slack)


def held_steps(budget: int) -> int:
    return min(int(_HELD_SHARE * budget), _MOST_HELD)
