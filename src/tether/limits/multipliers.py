"""Lagrangian and PID: the constraint methods in which the policy follows (A_r - Σ λ·A_c) / (1 + Σ λ).

A_r and A_c are the standardised advantages of the reward and of a cost. Each multiplier λ responds to a violation: how
far the estimated cost is beyond its training target, without units. So one set of gains suits any scale and offset of
cost, and any length of episode. A limit is either on a mean cost or on an event, which an episode has or does not have.
"""

import abc
from typing import Annotated, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator, PerLimit
from tether.limits.method import Enforcement
from tether.limits.targets import cost_status
from tether.settings import Setting, record

# The integral gains are per part of a run that has this many parts, so even a short run can find its multipliers.
_TIME_STEPS_PER_RUN = 250
# One update counts as at most this many of those parts, because the policy responds only once in it.
_MAX_TIME_STEP = 4
# A larger violation counts as this one. So a cost that starts far beyond its limit does not wind the integral up.
_MAX_VIOLATION = 3.0
# Under a limit on an event, a cap on the multipliers rises over the run, or over this many steps.
_RAMP_STEPS = 500_000
# The cap grows as this power of time.
_RAMP_EXPONENT = 2
# The cap starts here for an event that an episode survives. At 1, the cost weighs as much as the reward.
_FIRST_EVENT_CAP = 1.0

# The weight of the bonus for the entropy of discrete actions, while the multipliers are small.
_ENTROPY_BONUS = 0.04

MaxMultiplier = Annotated[float, Setting("Upper bound on each Lagrange multiplier", above=0, high=1e6)]


class MultiplierState(NamedTuple):
    multipliers: PerLimit
    integral: PerLimit
    violation: PerLimit  # at the last update


def _ascend(multipliers: PerLimit, rate: Array | float, violation: PerLimit, max_multiplier: float) -> PerLimit:
    """Take an ascent step in log(1 + λ).

    A large multiplier falls faster the further its cost is under the target. This prevents wind-up, in which a
    multiplier that has risen for a long time goes on dominating the policy after the cost has come down.
    """
    step = rate * violation * (1 + multipliers * jnp.maximum(-violation, 0))
    return jnp.clip(jnp.expm1(jnp.log1p(multipliers) + step), 0, max_multiplier)


def _caps(estimator: CostEstimator, max_multiplier: float) -> PerLimit:
    """The most that each multiplier may be at this point of the run. Under a limit on an event, this cap ramps up.

    An untrained policy crashes whatever it tries. If it is penalised for that before it has learned its task, it learns
    to do nothing. If it must save fuel while it still crashes, it learns to be reckless. So those caps start at zero.

    An event that an episode survives must be resisted from the first step. Otherwise the reward draws the policy to
    where every nearby action has the event too, and no gradient leads back. A policy that samples settles soonest,
    so its cap is `max_multiplier` from the start.
    """
    is_fatal = estimator.is_fatal & (not estimator.started)
    starts_at_zero = is_fatal | (estimator.caps_mean_sum & is_fatal.any())
    first_cap = jnp.where(
        estimator.is_event & estimator.deterministic, min(_FIRST_EVENT_CAP, max_multiplier), max_multiplier
    )
    first_cap = jnp.where(starts_at_zero, 0, first_cap)
    progress = jnp.minimum(estimator.history.total / jnp.minimum(estimator.budget, _RAMP_STEPS), 1)
    return first_cap + (max_multiplier - first_cap) * progress**_RAMP_EXPONENT


class _MultiplierMethod(abc.ABC):
    """A constraint method with one Lagrange multiplier for each limit. Subclasses differ only in `adjust`."""

    acts_on: ClassVar[str] = "advantages"
    max_multiplier: MaxMultiplier

    @abc.abstractmethod
    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        """Advance the feedback loop by `time_step`, which is 1 for a 250th of the run."""

    def init(self, limits: int) -> MultiplierState:
        zeros = jnp.zeros(limits, jnp.float32)
        return MultiplierState(multipliers=zeros, integral=zeros, violation=zeros)

    def update(self, state: MultiplierState, estimator: CostEstimator, steps: int) -> MultiplierState:
        violations = jnp.clip(cost_status(estimator).violations, -1, _MAX_VIOLATION)
        time_step = jnp.minimum(_TIME_STEPS_PER_RUN * steps / estimator.budget, _MAX_TIME_STEP)
        control = self.adjust(state, violations, time_step)
        # The integral is capped too, or it would wind up while the multiplier is held down.
        cap = _caps(estimator, self.max_multiplier)
        return control._replace(
            multipliers=jnp.minimum(control.multipliers, cap), integral=jnp.minimum(control.integral, cap)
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
        multiplier_rate: The rise of log(1 + λ) in a 250th of the run, at a violation of 1.
        optimism: How far the ascent looks ahead, in 250ths of the run. That damps its oscillation.
        max_multiplier: The upper bound on each multiplier.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "Lagrangian".
    """

    name: ClassVar[str] = "lagrangian"

    multiplier_rate: Annotated[
        float,
        Setting("Learning rate of the multipliers: their ascent in a 250th of the run at a violation of 1", above=0),
    ] = 0.025
    optimism: Annotated[
        float,
        Setting("The ascent's look-ahead against oscillation, in 250ths of the run; 0 is plain ascent", low=0),
    ] = 30.0
    max_multiplier: MaxMultiplier = 10.0

    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        integral = _ascend(control.integral, time_step * self.multiplier_rate, violation, self.max_multiplier)
        multipliers = _ascend(integral, self.optimism * self.multiplier_rate, violation, self.max_multiplier)
        return MultiplierState(multipliers=multipliers, integral=integral, violation=violation)


@record
class PID(_MultiplierMethod):
    """PID-Lagrangian (Stooke et al. 2020, arXiv 2007.03964): a PID controller sets one multiplier λ for each limit.

    The policy follows the weighted advantage (A_r - Σ λ·A_c) / (1 + Σ λ). This is the default constraint method, and
    it works with every algorithm. The controller's input is the violation, which is dimensionless, so the gains need
    no tuning for the scale of a cost. Name it only to change them:

        tether.train(env, limits=limits, enforce=tether.PID(ki=0.05))

    Args:
        kp: The proportional gain.
        ki: The integral gain, per 250th of the run.
        kd: The derivative gain, which acts only while the violation is rising.
        max_multiplier: The upper bound on each multiplier.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "PID".
    """

    name: ClassVar[str] = "pid"

    kp: Annotated[
        float, Setting("Proportional gain on the violation, which is a cost's scaled excess over its target", low=0)
    ] = 1.0
    ki: Annotated[float, Setting("Integral gain, per 250th of the run", low=0)] = 0.02
    kd: Annotated[float, Setting("Derivative gain, which acts only while the violation is rising", low=0)] = 0.0
    max_multiplier: MaxMultiplier = 10.0

    def adjust(self, control: MultiplierState, violation: PerLimit, time_step: Float[Array, ""]) -> MultiplierState:
        integral = _ascend(control.integral, time_step * self.ki, violation, self.max_multiplier)
        rise = violation - control.violation
        multipliers = integral + self.kp * violation + self.kd * jnp.maximum(rise, 0)
        multipliers = jnp.clip(multipliers, 0, self.max_multiplier)
        return MultiplierState(multipliers=multipliers, integral=integral, violation=violation)
