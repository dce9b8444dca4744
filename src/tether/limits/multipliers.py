"""Ways of enforcing limits that mix the advantages: the policy follows (A_r - Σ λ·A_c) / (1 + Σ λ).

The advantages are standardised first and the violation is free of units, so one set of gains suits any scale
and offset of cost, and any length of episode.
"""

import abc
from typing import Annotated, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator, CostStatus
from tether.limits.method import Enforcement
from tether.settings import Setting, record

# A multiplier's gains are per update of at least this many steps; smaller updates take their share.
_PACE_STEPS = 512
# A run with fewer updates than this has less time to find its multipliers, so they move faster, up to so many times.
_UNHURRIED_UPDATES, _MOST_HASTE, _SMALL = 250, 4, 0.5
# Where episodes can end early, some multipliers are held under a cap, which opens over the run or over these steps.
# That of a sum opens only this far while an event is over its aim.
_FIRST_CAP, _YOUTH_STEPS, _WHILE_FAILING = 0.1, 500_000, 0.08
_HEDGING = 0.04

MostMultiplier = Annotated[float, Setting("Cap on each multiplier", above=0, high=1e6)]


class Control(NamedTuple):
    multipliers: Float[Array, " limit"]
    integral: Float[Array, " limit"]
    smoothed: Float[Array, " limit"]  # the recent violation


def _ascend(multipliers: Array, rate: Array | float, violation: Array, most: float) -> Array:
    """A step in log(1 + λ), under a cap. A large multiplier falls faster the further its cost is under the limit,
    so one that has long been climbing does not pin the policy once the cost has come down.
    """
    step = rate * violation * (1 + multipliers * jnp.maximum(-violation, 0))
    return jnp.clip(jnp.expm1(jnp.log1p(multipliers) + step), 0, most)


def _caps(estimator: CostEstimator, reading: CostStatus, most: float) -> Float[Array, " limit"]:
    """How high each multiplier may be by now.

    A policy that is pressed not to fail before it has learned its task learns to do nothing. So an event's cap opens
    late, unless most episodes go on having it. One that is pressed to spend little while it still fails learns a
    reckless way, and keeps it. So the cap of a sum that failing would cut short also waits for the events, unless the
    sum is far over its limit.
    """
    episode_step = jnp.minimum(estimator.history.total / jnp.minimum(estimator.budget, _YOUTH_STEPS), 1)
    failing = (estimator.events & (reading.violations > 0)).any()
    event = _FIRST_CAP + most * (episode_step * jnp.maximum(episode_step, estimator.estimate.broken)) ** 2
    total = _FIRST_CAP * jnp.maximum(reading.violations, 1) ** 2 + most * episode_step**4 * jnp.where(
        failing, _WHILE_FAILING, 1
    )
    return jnp.where(
        reading.can_be_cut_short, total, jnp.where(estimator.events & ~estimator.extent.even, event, jnp.inf)
    )


class _Multiplying(abc.ABC):
    """A way of this kind says only how it `adjust`s its multipliers."""

    acts_on: ClassVar[str] = "advantages"
    max_multiplier: MostMultiplier

    @abc.abstractmethod
    def adjust(self, control: Control, violation: Array, pace: Array) -> Control: ...

    def init(self, limits: int) -> Control:
        return Control(*jnp.zeros((3, limits), jnp.float32))

    def update(self, state: Control, estimator: CostEstimator, steps: int) -> Control:
        updates, reading = estimator.budget / max(steps, _PACE_STEPS), estimator.read()
        haste = jnp.clip(_UNHURRIED_UPDATES / updates, 1, _MOST_HASTE)
        # Where episodes differ much, a mean that is clearly over its limit is still a small violation, which would
        # take a long run to close. So the haste counts once more on small ones.
        keenness = jnp.where(estimator.events, 1, 1 + (haste - 1) / (1 + (reading.violations / _SMALL) ** 2))
        violations, pace = jnp.clip(keenness * reading.violations, -1, 3), min(1, steps / _PACE_STEPS) * haste
        multipliers, integral, smoothed = self.adjust(state, violations, pace)
        most = _caps(estimator, reading, self.max_multiplier)
        return Control(jnp.minimum(multipliers, most), jnp.minimum(integral, most), smoothed)

    def enforcement(self, state: Control, estimator: CostEstimator) -> Enforcement:
        """Under limits the best policy mixes choices whose mixed advantages tie. With no bonus for that, a multiplier
        drives it from one pure choice to another, each harder to leave than the last. The bonus fades with the reward's
        weight, or under large multipliers it would drown the reward.
        """
        return Enforcement(state.multipliers, _HEDGING * jnp.minimum(1, 2 / (1 + state.multipliers.sum())))


@record
class Lagrangian(_Multiplying):
    """Ascends one multiplier per limit."""

    name: ClassVar[str] = "lagrangian"

    multiplier_rate: Annotated[float, Setting("Ascent per update at a violation of 1", above=0)] = 0.025
    optimism: Annotated[
        float, Setting("Updates by which the ascent looks ahead, which damps its cycles; 0 is plain ascent", low=0)
    ] = 30.0
    max_multiplier: MostMultiplier = 10.0

    def adjust(self, control: Control, violation: Array, pace: Array) -> Control:
        integral = _ascend(control.integral, pace * self.multiplier_rate, violation, self.max_multiplier)
        ahead = _ascend(integral, self.optimism * self.multiplier_rate, violation, self.max_multiplier)
        return Control(ahead, integral, violation)


@record
class PID(_Multiplying):
    """Sets each multiplier by a controller on the violation (Stooke et al. 2020)."""

    name: ClassVar[str] = "pid"

    kp: Annotated[float, Setting("Proportional gain, on the violation as a share of the cost's room", low=0)] = 1.0
    ki: Annotated[float, Setting("Integral gain, per update", low=0)] = 0.02
    kd: Annotated[float, Setting("Derivative gain, on rises of the violation", low=0)] = 0.25
    max_multiplier: MostMultiplier = 10.0

    def adjust(self, control: Control, violation: Array, pace: Array) -> Control:
        integral = _ascend(control.integral, pace * self.ki, violation, self.max_multiplier)
        rise = violation - control.smoothed
        multipliers = integral + self.kp * violation + self.kd * jnp.maximum(rise, 0)
        return Control(jnp.clip(multipliers, 0, self.max_multiplier), integral, control.smoothed + 0.25 * pace * rise)
