"""What an algorithm optimises in one update: the reward, and the costs as the constraint method now weighs them.

The reward and the costs share one array. Along its axis `column`, the reward is at 0 and limit `i` is at `1 + i`.
A limit is on an *event* if it bounds the fraction of episodes in which something happens, and not a mean cost.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits import learned_costs
from tether.limits.estimator import CostEstimator
from tether.limits.limit import Limit
from tether.limits.method import ConstraintMethod, Enforcement
from tether.limits.targets import cost_status
from tether.rollout.record import Rollout

PerColumn = Float[Array, " column"]

# Where episodes cannot end early, only this fraction of the mean reward counts towards the reward's scale.
_MIN_MEAN_REWARD_FRACTION = 0.01
# An event's sampled advantages weigh this many times more than `_scales_from_history` alone would make them.
# This does not apply where limits are enforced on the deterministic policy. The samples then have events which that
# policy does not, and they would push it further inside the limit than it needs to be.
_EVENT_WEIGHT = 4.0


class UpdateLimits(NamedTuple):
    """The restrictions that a warm start puts on one update of the actor.

    Training applies `step_fraction` and `max_std` after the update.
    So an algorithm needs to read them only if it moves the actor several times in one update.
    """

    # The fraction of the actor's update that will be kept.
    step_fraction: Any = 1.0
    # The upper bound on the standard deviation of continuous actions.
    max_std: Any = jnp.inf
    # The fraction of its trust region that an algorithm should use if its actor maximises a learned Q function.
    # At first, such a critic is accurate only for actions near the policy's.
    trust: Any = 1.0


class Objective(eqx.Module):
    """The cost estimator and the constraint method, with their states.

    Without limits, the reward is the only column, `method` is None, and `weights` is [1].
    """

    estimator: CostEstimator
    control: Any  # the constraint method's state
    method: ConstraintMethod | None = eqx.field(static=True)
    update_limits: UpdateLimits | None = None  # given only after a warm start

    @staticmethod
    def create(
        limits: Sequence[Limit] = (),
        method: ConstraintMethod | None = None,
        budget: int = 1,
        deterministic: bool = False,
        started: bool = False,
    ) -> "Objective":
        estimator = CostEstimator.create(limits, budget, deterministic, started)
        if not (method and limits):
            return Objective(estimator=estimator, control=None, method=None)
        return Objective(estimator=estimator, control=method.init(len(limits)), method=method)

    def updated(self, rollout: Rollout) -> "Objective":
        estimator = self.estimator.updated(rollout)
        if self.has_limits:
            learned = learned_costs.rewards_and_learned_costs(estimator, rollout)
            estimator = dataclasses.replace(estimator, history=estimator.history.updated(learned))
        control = self.method.update(self.control, estimator, rollout.episode_step.size) if self.method else None
        return Objective(estimator=estimator, control=control, method=self.method)

    def rewards_and_costs(self, rollout: Rollout) -> Float[Array, "time env column"]:
        """What the critic learns from: the reward, and for each limit a cost that is to be kept low."""
        return learned_costs.rewards_and_learned_costs(self.estimator, rollout)

    @property
    def enforcement(self) -> Enforcement:
        return self.method.enforcement(self.control, self.estimator) if self.method else Enforcement()

    @property
    def has_limits(self) -> bool:
        return bool(self.estimator.limits)

    @property
    def baseline(self) -> PerColumn:
        """The offset to subtract from each step's reward and costs, such as a cost that no policy can avoid."""
        return learned_costs.baseline(self.estimator)

    @property
    def min_returns(self) -> PerColumn:
        return learned_costs.min_returns(self.estimator)

    @property
    def weights(self) -> PerColumn:
        """The weight of each column's standardised advantage: (1, -λ) / (1 + Σ λ)."""
        return jnp.append(1.0, -self._multipliers) / (1 + self._multipliers.sum())

    @property
    def _multipliers(self) -> Float[Array, " limit"]:
        multipliers = self.enforcement.multipliers
        return jnp.zeros(len(self.estimator.limits)) if multipliers is None else multipliers

    def q_scales(self, measured: PerColumn, unit: PerColumn) -> PerColumn:
        """The divisors that standardise each column of a Q critic, given its `measured` sensitivity to the action.

        Both the measured sizes and the result are in multiples of `unit`.

        If a cost comes in bursts, its gradient is mostly the critic's error. An actor that weighs it well above the
        reward follows that error, and unlearns its task. So the divisor of a limit on a mean grows with its multiplier
        λ, which makes its weight log(1 + nλ) / n for a noisiness of n. For a steady cost, that is λ.

        Once a cost has become rare, its gradient is mostly the critic's error, which must not be amplified to the size
        of the reward's gradient. So a cost's divisor is at least that of `_scales_from_history`.

        For an event that episodes survive, Q often jumps at some action. The few samples on that jump have a large
        gradient, and dividing by it would let the reward carry the policy across. So the more episodes have the event,
        the nearer its divisor comes to that of `_scales_from_history`.
        """
        if not self.has_limits:
            return measured
        estimator = self.estimator
        noise_weight = cost_status(estimator).noisiness * self._multipliers
        growth = jnp.where(noise_weight > 0, noise_weight / jnp.log1p(noise_weight), 1)
        from_history = self._scales_from_history(measured, unit)
        scales = jnp.maximum(measured * jnp.append(1.0, growth), from_history)
        frequency = jnp.append(0.0, estimator.estimate.broken * (estimator.is_event & ~estimator.is_fatal))
        return scales * (from_history / scales) ** frequency

    def sampled_advantage_scales(self, measured: PerColumn, unit: PerColumn) -> PerColumn:
        """Like `q_scales`, for advantages that come from sampled returns, given their root mean squares.

        An event's sampled advantages are mostly noise, and a policy that has settled on a risky action has almost no
        advantages in reward. If each were divided by its measured size, no multiplier would be large enough to change
        that policy. So an event's divisor comes from the standard deviations over the run alone.
        """
        if not self.has_limits:
            return measured
        event_weight = 1 if self.estimator.deterministic else _EVENT_WEIGHT
        from_history = self._scales_from_history(measured, unit)
        is_event = jnp.append(False, self.estimator.is_event)
        scales = jnp.where(is_event, from_history / event_weight, jnp.maximum(measured, from_history))
        # All the divisors then grow by one factor, which keeps the weighted sum of the advantages standardised.
        return scales * (jnp.abs(self.weights) @ jnp.maximum(measured / scales, 1))

    def _scales_from_history(self, measured: PerColumn, unit: PerColumn) -> PerColumn:
        """For each column, measured[reward] * std[column] / std[reward], with the standard deviations of the run."""
        history = self.estimator.history
        # Where episodes can end early, even a constant reward can be lost, so its mean counts towards its scale.
        mean_fraction = jnp.where(self.estimator.extremes.has_fixed_length, _MIN_MEAN_REWARD_FRACTION, 1)
        reward_std = jnp.hypot(history.std[0], mean_fraction * history.mean[0])
        stds = history.std.at[0].set(reward_std) / unit
        return measured[0] * stds / stds[0]
