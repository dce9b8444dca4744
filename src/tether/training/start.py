"""Where a run began, if not from fresh weights, and the care with which it moves away from there."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tether.limits.limit import Limit
from tether.limits.objective import Care
from tether.networks import Controller
from tether.training.metrics import Standing

# The actor waits for its critic for this share of the run, up to so many steps.
_HELD_SHARE, _MOST_HELD = 0.1, 20_000
# At its aim, a policy takes this share of each step.
_LEAST_STRIDE = 0.3
# The cap on the spread falls by this factor for each episode that broke a limit, and doubles in this share of a run.
_NARROWING, _WIDENING_SHARE = 0.9, 0.1
_NARROWEST, FIRST_SPREAD, UNCAPPED = 0.05, 0.1, 1.9


def taken(care: Care, old: Controller, new: Controller) -> Controller:
    """The normaliser is part of the policy too, so it waits while the actor does."""
    actor = jax.tree.map(lambda a, b: a + care.stride * (b - a), old.actor, new.actor)
    normaliser = jax.tree.map(lambda a, b: jnp.where(care.stride > 0, b, a), old.normaliser, new.normaliser)
    return dataclasses.replace(new, actor=actor.with_spread(care.widest, jnp.minimum), normaliser=normaliser)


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


class News(NamedTuple):
    """Of an update that took this `share` of the run. `earned` is the recent return, and `spread` the actor's."""

    held: bool
    share: float
    standing: Standing
    spent: np.ndarray
    earned: float | None
    spread: float


class Start(NamedTuple):
    """`earned` and `inside` are how it did in training while the actor was held, as far as that showed."""

    controller: Controller
    sample: bool
    imitation: Imitation | None
    held_until: int
    widest: float
    stride: float = 1.0
    earned: float | None = None
    inside: bool = True

    @property
    def name(self) -> str:
        return f"the imitation of {self.imitation.teacher}" if self.imitation else "the starting policy"

    def care(self, steps: int) -> Care:
        """For the update that brings the run to so many steps."""
        return Care(np.float32(self.stride * (steps > self.held_until)), np.float32(self.widest))

    def seeing(self, limits: Sequence[Limit], news: News) -> "Start":
        """Noise narrows when episodes break a limit, and widens only while they earn what they did at first. Near its
        aim a step is short, which gives the multipliers time. Far beyond it, it is long again, to come back quickly.

        A start that is outside its limits has nothing to keep.
        """
        events, violations = np.array([x.on_event for x in limits], bool), np.nan_to_num(news.standing.violations)
        start = self._replace(earned=news.earned, inside=bool((violations <= 1).all())) if news.held else self
        # Under a limit on the mean, up to half of the episodes may be beyond it.
        episodes, broken, _ = news.spent.T
        breaches = float(np.where(events, broken, np.maximum(2 * broken - episodes, 0)).sum())
        widest, poorer = self.widest, start.earned is not None and news.earned is not None and news.earned < start.earned
        if start.inside and breaches and news.spread:
            widest = max(min(widest, news.spread) * _NARROWING**breaches, min(_NARROWEST, news.spread))
        elif not (news.held or (start.inside and poorer)):
            widest = min(widest * 2 ** (news.share / _WIDENING_SHARE), UNCAPPED)
        room = float(np.abs(violations[~events]).min(initial=1)) if start.inside else 1
        return start._replace(widest=widest, stride=_LEAST_STRIDE + (1 - _LEAST_STRIDE) * room)


def held_steps(budget: int) -> int:
    return min(int(_HELD_SHARE * budget), _MOST_HELD)
