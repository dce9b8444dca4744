"""Where a run began, if not from fresh weights, and the care with which it moves away from there."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tether.limits.limit import Limit
from tether.networks import Controller
from tether.training.metrics import Standing

# The actor waits for its critic for this share of the run, up to so many steps.
_HELD_SHARE, _MOST_HELD = 0.1, 20_000
# At its aim, a policy takes this share of each step.
_LEAST_STRIDE = 0.3
# The cap on the spread falls by this factor for each episode that broke a limit, and doubles in this share of a run.
_NARROWING, _WIDENING_SHARE = 0.9, 0.1
_NARROWEST, UNCAPPED = 0.02, 1.9


class Care(NamedTuple):
    """The share of its step that the actor takes, and a cap on its spread."""

    stride: Any
    widest: Any

    def applied(self, old: Controller, new: Controller) -> Controller:
        """The normaliser is part of the policy too, so it waits while the actor does."""
        actor = jax.tree.map(lambda a, b: a + self.stride * (b - a), old.actor, new.actor)
        normaliser = jax.tree.map(lambda a, b: jnp.where(self.stride > 0, b, a), old.normaliser, new.normaliser)
        return dataclasses.replace(new, actor=actor.with_spread(self.widest, jnp.minimum), normaliser=normaliser)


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


class Start(NamedTuple):
    """`earned` is the recent return of training while the actor was held, if any episode ended by then."""

    controller: Controller
    sample: bool
    imitation: Imitation | None
    held_until: int
    widest: float
    stride: float = 1.0
    earned: float | None = None

    @property
    def name(self) -> str:
        return f"the imitation of {self.imitation.teacher}" if self.imitation else "the starting policy"

    def care(self, steps: int) -> Care:
        """For the update that brings the run to so many steps."""
        return Care(np.float32(self.stride * (steps > self.held_until)), np.float32(self.widest))

    def seeing(
        self, limits: Sequence[Limit], standing: Standing, broken: np.ndarray, spread: float, share: float
    ) -> "Start":
        """After an update that took this `share` of the run, in which so many episodes were `broken` for each limit.

        A policy that is inside its limits while its training episodes are not has too much noise. And near its aim a
        step is short, which gives the multipliers time. Far beyond it, it is long again, to come back quickly.
        """
        events, violations = np.array([limit.on_event for limit in limits], bool), np.nan_to_num(standing.violations)
        noisy = int(broken[events & (violations <= 0)].sum())
        widest = min(self.widest, spread) * _NARROWING**noisy if noisy else self.widest * 2 ** (share / _WIDENING_SHARE)
        room = float(np.abs(violations[~events]).min(initial=1))
        stride = _LEAST_STRIDE + (1 - _LEAST_STRIDE) * room
        return self._replace(widest=min(max(widest, min(_NARROWEST, spread)), UNCAPPED), stride=stride)


def held_steps(budget: int) -> int:
    return min(int(_HELD_SHARE * budget), _MOST_HELD)
