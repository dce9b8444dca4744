"""Lagrangian and PID: the constraint methods in which the policy follows (A_r - Σ λ·A_c) / (1 + Σ λ).

A_r and A_c are the standardised advantages of the reward and of a cost. Each multiplier λ responds to a violation: how
far the estimated cost is beyond its training target, without units. So one set of gains suits any scale and offset of
cost, and any length of episode. A limit is either on a mean cost or on an event, which an episode has or does not have.
"""

import abc
from typing import Annotated, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator, CostStatus, PerLimit
from tether.limits.method import Enforcement
from tether.settings import Setting, record

# The gains are stated for an update of at least this many steps. A smaller update has proportionally smaller gains.
_REFERENCE_BATCH = 512
# A run with fewer updates than this has less time to find its multipliers, so they move faster, up to a maximum factor.
_REFERENCE_UPDATES = 250
_MAX_SPEED_UP = 4
# In such a run, violations up to about this size are amplified by the same factor again.
_SMALL_VIOLATION = 0.5

# Where episodes can end early, some multipliers have a cap that starts at this value.
_INITIAL_CAP = 0.1
# The cap rises over the run, or over this many steps if the run is longer.
_CAP_RAMP_STEPS = 500_000
# While any event is over its target, the cap for a limit on a sum rises only by this fraction.
_CAP_FRACTION_WHILE_FAILING = 0.08

# The weight of the bonus for the entropy of discrete actions, while the multipliers are small.
_ENTROPY_BONUS = 0.04

MaxMultiplier = Annotated[float, Setting("Upper bound on each Lagrange multiplier", above=0, high=1e6)]


class MultiplierState(NamedTuple):
    multipliers: PerLimit
    integral: PerLimit
    smoothed: PerLimit  # a moving average of the violation


def _ascend(multipliers: PerLimit, rate: Array | float, violation: PerLimit, max_multiplier: float) -> PerLimit:
    """Take an ascent step in log(1 + λ).

    A large multiplier falls faster the further its cost is under the target. This prevents wind-up, in which a
    multiplier that has risen for a long time goes on dominating the policy after the cost has come down.
    """
    step = rate * violation * (1 + multipliers * jnp.maximum(-violation, 0))
    return jnp.clip(jnp.expm1(jnp.log1p(multipliers) + step), 0, max_multiplier)


def _multiplier_caps(estimator: CostEstimator, status: CostStatus, max_multiplier: float) -> PerLimit:
    """How high each multiplier may be at this point of the run."""
    # `history.total` is the number of steps so far, and `estimate.broken` is the fraction of episodes with the event.
    ramp = jnp.minimum(estimator.history.total / jnp.minimum(estimator.budget, _CAP_RAMP_STEPS), 1)

    # The cap for an event rises late, unless most episodes go on having the event.
    # A policy that is penalised for the event before it has learned its task learns to do nothing.
    event_cap = _INITIAL_CAP + max_multiplier * (ramp * jnp.maximum(ramp, estimator.estimate.broken)) ** 2

    # The cap for a sum that an event could cut short stays low while any event is over its target, unless the sum is
    # far over its limit. A policy that must keep a sum low while it still fails learns a reckless strategy for good.
    is_failing = (estimator.is_event & (status.violations > 0)).any()
    cap_fraction = jnp.where(is_failing, _CAP_FRACTION_WHILE_FAILING, 1)
    sum_cap = _INITIAL_CAP * jnp.maximum(status.violations, 1) ** 2 + max_multiplier * ramp**4 * cap_fraction

    caps = jnp.where(estimator.is_event & ~estimator.extent.has_fixed_length, event_cap, jnp.inf)
    return jnp.where(status.can_be_cut_short, sum_cap, caps)


class _MultiplierMethod(abc.ABC):
    """A constraint method with one Lagrange multiplier for each limit. Subclasses differ only in `adjust`."""

    acts_on: ClassVar[str] = "advantages"
    max_multiplier: MaxMultiplier

    @abc.abstractmethod
    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        """Advance the feedback loop by `time_step`, which is 1 for an update of the size that the gains assume."""

    def init(self, limits: int) -> MultiplierState:
        zeros = jnp.zeros(limits, jnp.float32)
        return MultiplierState(multipliers=zeros, integral=zeros, smoothed=zeros)

    def update(self, state: MultiplierState, estimator: CostEstimator, steps: int) -> MultiplierState:
        updates_in_run = estimator.budget / max(steps, _REFERENCE_BATCH)
        status = estimator.read()
        speed_up = jnp.clip(_REFERENCE_UPDATES / updates_in_run, 1, _MAX_SPEED_UP)
        # Where episodes differ widely, a mean that is clearly over its limit still gives a small violation, which would
        # take a long run to remove. So in a short run, the small violations of a mean are amplified.
        amplification = 1 + (speed_up - 1) / (1 + (status.violations / _SMALL_VIOLATION) ** 2)
        amplification = jnp.where(estimator.is_event, 1, amplification)
        violations = jnp.clip(amplification * status.violations, -1, 3)

        time_step = min(1, steps / _REFERENCE_BATCH) * speed_up
        control = self.adjust(state, violations, time_step)
        caps = _multiplier_caps(estimator, status, self.max_multiplier)
        return control._replace(
            multipliers=jnp.minimum(control.multipliers, caps), integral=jnp.minimum(control.integral, caps)
        )

    def enforcement(self, state: MultiplierState, estimator: CostEstimator) -> Enforcement:
        # Under limits, the best policy randomises among discrete actions whose weighted advantages are equal.
        # Without an entropy bonus, the multipliers drive the policy from one deterministic choice to another, and each
        # is harder to leave than the last. The bonus shrinks with the reward's weight, or under large multipliers it
        # would outweigh the reward.
        entropy_bonus = _ENTROPY_BONUS * jnp.minimum(1, 2 / (1 + state.multipliers.sum()))
        return Enforcement(multipliers=state.multipliers, entropy_bonus=entropy_bonus)


@record
class Lagrangian(_MultiplierMethod):
    """The Lagrangian method: gradient ascent on one multiplier λ for each limit.

    The policy follows the weighted advantage (A_r - Σ λ·A_c) / (1 + Σ λ). The method works with every algorithm.
    `PID` is the default; choose this one if you want the classic method, which is `optimism=0`:

        tether.train(env, limits=limits, enforce=tether.Lagrangian(optimism=0))

    Args:
        multiplier_rate: The rise of log(1 + λ) in one update, at a violation of 1.
        optimism: The number of updates by which the ascent looks ahead, which damps its oscillation.
        max_multiplier: The upper bound on each multiplier.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "Lagrangian".
    """

    name: ClassVar[str] = "lagrangian"

    multiplier_rate: Annotated[
        float, Setting("Learning rate of the multipliers: their ascent per update at a violation of 1", above=0)
    ] = 0.025
    optimism: Annotated[
        float, Setting("Updates by which the ascent looks ahead, to damp its oscillation; 0 is plain ascent", low=0)
    ] = 30.0
    max_multiplier: MaxMultiplier = 10.0

    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        integral = _ascend(control.integral, time_step * self.multiplier_rate, violation, self.max_multiplier)
        multipliers = _ascend(integral, self.optimism * self.multiplier_rate, violation, self.max_multiplier)
        return MultiplierState(multipliers=multipliers, integral=integral, smoothed=violation)


@record
class PID(_MultiplierMethod):
    """PID-Lagrangian (Stooke et al. 2020, arXiv 2007.03964): a PID controller sets one multiplier λ for each limit.

    The policy follows the weighted advantage (A_r - Σ λ·A_c) / (1 + Σ λ). This is the default constraint method, and
    it works with every algorithm. The controller's input is the violation, which is dimensionless, so the gains need
    no tuning for the scale of a cost. Name it only to change them:

        tether.train(env, limits=limits, enforce=tether.PID(ki=0.05))

    Args:
        kp: The proportional gain.
        ki: The integral gain, per update.
        kd: The derivative gain, which acts only while the violation is rising.
        max_multiplier: The upper bound on each multiplier.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "PID".
    """

    name: ClassVar[str] = "pid"

    kp: Annotated[
        float, Setting("Proportional gain on the violation, which is a cost's scaled excess over its target", low=0)
    ] = 1.0
    ki: Annotated[float, Setting("Integral gain, per update", low=0)] = 0.02
    kd: Annotated[float, Setting("Derivative gain, which acts only while the violation is rising", low=0)] = 0.25
    max_multiplier: MaxMultiplier = 10.0

    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        integral = _ascend(control.integral, time_step * self.ki, violation, self.max_multiplier)
        rise = violation - control.smoothed
        multipliers = integral + self.kp * violation + self.kd * jnp.maximum(rise, 0)
        return MultiplierState(
            multipliers=jnp.clip(multipliers, 0, self.max_multiplier),
            integral=integral,
            smoothed=control.smoothed + 0.25 * time_step * rise,
        )
