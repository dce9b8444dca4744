"""What an update rule is asked to do: the reward, and how the limits bear on it just now."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator
from tether.limits.limit import Limit
from tether.limits.method import ConstraintMethod, Enforcement
from tether.rollout.record import Rollout

_LEAST_STAKE = 0.01
# At a multiplier of 1, sampled advantages of an event weigh this many times what the spreads say. Not where the greedy
# policy is steered: there the samples have events that it has not, and would push it further inside than it need be.
_EVENT_PRICE = 4.0


class UpdateLimits(NamedTuple):
    """The share of its update that the actor will be allowed, and a cap on its spread. Both are applied after the
    update, so a rule need heed them only where it moves the actor several times in one.

    `trust` is for a rule that climbs a critic, which at first knows only actions near the policy's: it is the share of
    its usual trust region that such a rule should use.
    """

    stride: Any = 1.0
    max_std: Any = jnp.inf
    trust: Any = 1.0


class Objective(eqx.Module):
    """With no limits there is one signal, `method` is None, and the weights are just [1]."""

    estimator: CostEstimator
    control: Any  # the way's state
    method: ConstraintMethod | None = eqx.field(static=True)
    update_limits: UpdateLimits | None = None  # only in a run that did not start afresh

    @staticmethod
    def create(
        limits: Sequence[Limit] = (),
        method: ConstraintMethod | None = None,
        budget: int = 1,
        deterministic: bool = False,
    ) -> "Objective":
        estimator = CostEstimator.create(limits, budget, deterministic)
        return (
            Objective(estimator, method.init(len(limits)), method)
            if method and limits
            else Objective(estimator, None, None)
        )

    def updated(self, rollout: Rollout) -> "Objective":
        estimator = self.estimator.updated(rollout)
        return Objective(
            estimator,
            self.method and self.method.update(self.control, estimator, rollout.episode_step.size),
            self.method,
        )

    @property
    def enforcement(self) -> Enforcement:
        return self.method.enforcement(self.control, self.estimator) if self.method else Enforcement()

    @property
    def limited(self) -> bool:
        return bool(self.estimator.limits)

    @property
    def baseline(self) -> Float[Array, " signal"]:
        return self.estimator.baseline

    @property
    def weights(self) -> Float[Array, " signal"]:
        """How much each standardised signal counts."""
        multipliers = self.enforcement.multipliers
        multipliers = jnp.zeros(len(self.estimator.limits)) if multipliers is None else multipliers
        return jnp.concatenate([jnp.ones(1), -multipliers]) / (1 + multipliers.sum())

    def sizes(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        """What to divide each signal's advantages by, given their typical sizes. Both are in multiples of `unit`.

        Once a cost has become rare, what is left of its advantages is the critic's error, and must not be blown up to
        the size of the reward's. So a cost never weighs more, against the reward, than their spreads over the run say.
        """
        if not self.limited:
            return measured
        return jnp.maximum(measured, self._by_spreads(measured, unit))

    def sampled_sizes(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        """The same for advantages that come from sampled returns, and not from a critic.

        Those of an event are mostly chance, and a policy that has settled on a gamble has next to none in reward. By
        their sizes no multiplier would be price enough to bring it back. So an event is priced by the spreads alone,
        and all sizes then grow together, which keeps the mixture standardised.
        """
        if not self.limited:
            return measured
        priced = self._by_spreads(measured, unit) / (1 if self.estimator.deterministic else _EVENT_PRICE)
        sizes = jnp.where(jnp.append(False, self.estimator.events), priced, self.sizes(measured, unit))
        return sizes * (jnp.abs(self.weights) @ jnp.maximum(measured / sizes, 1))

    def _by_spreads(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        history = self.estimator.history
        # Where episodes can end early, even a reward that never varies is something to lose.
        at_stake = jnp.where(self.estimator.extent.even, _LEAST_STAKE, 1) * history.mean[0]
        spreads = history.std.at[0].set(jnp.hypot(history.std[0], at_stake)) / unit
        return measured[0] * spreads / spreads[0]
