"""Turns each limit's cost into a *learned cost*: the number that a critic predicts, and that the actor keeps low.

Along the axis `column`, the reward is at 0 and the cost of limit `i` is at `1 + i`.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator
from tether.limits.stated import ROUNDING
from tether.rollout.record import Rollout

# A failed episode is charged this fraction of what it left unused of a limit on a mean sum.
_FAILURE_CHARGE = 1.0


def rewards_and_learned_costs(estimator: CostEstimator, rollout: Rollout) -> Float[Array, "time env column"]:
    """A limit on a mean, or `at_most=0`, learns from the cost itself.

    For the chance of any cost, the learned cost of a costly step rises from 1/2 to 1 with the size of that cost.
    For a chance on a sum, the learned cost is the step's change in `penalty(sum)`. That penalty is 0 within the bound,
    and 1 + log(1 + relative excess) beyond it.
    So an episode that has already broken the bound still shows which actions are better.
    """
    limits = estimator.arrays
    signed = limits.with_signs(rollout)
    costs = signed.rewards_and_costs[..., 1:]
    sums = signed.totals[..., 1:]

    def penalty(sums: Array) -> Array:
        excess = jnp.maximum(sums - limits.ceilings, 0) / np.where(limits.ceilings, np.abs(limits.ceilings), 1)
        return (excess > ROUNDING) * (1 + jnp.log1p(excess))

    any_costs = jnp.where(costs > 0, (1 + costs / jnp.maximum(costs, estimator.extremes.highest)) / 2, 0)
    chance_costs = jnp.where(limits.on_any_cost, any_costs, penalty(sums) - penalty(sums - costs))
    learned_costs = jnp.where(limits.has_chance, chance_costs, costs)

    # Crashing would be the cheapest way to save fuel. So an episode that terminates in a limited event enters an
    # absorbing state, which uses up whatever was left of each limit on a mean sum.
    has_failed = signed.terminated & (estimator.is_event & (learned_costs > 0)).any(-1)
    unused = jnp.maximum(limits.ceilings - sums, 0)
    learned_costs += jnp.where(has_failed[..., None] & estimator.caps_mean_sum, _FAILURE_CHARGE * unused, 0)
    return jnp.concatenate([signed.rewards_and_costs[..., :1], learned_costs], -1)


def baseline(estimator: CostEstimator) -> Float[Array, " column"]:
    """The offset that an algorithm subtracts from each step's reward and learned costs.

    The offset can change during a run, so replay buffers store the costs without subtracting it.
    For a limit per step, where episodes can end early, it is the limit itself. A step under the limit then counts
    as a gain, which the policy would give up by ending the episode.
    """
    limits = estimator.arrays
    extremes = estimator.extremes
    ceilings = jnp.clip(limits.ceilings, extremes.lowest, extremes.highest)
    offsets = jnp.where(limits.per_step & ~extremes.has_fixed_length, ceilings, estimator.unavoidable_cost)
    return jnp.append(0.0, offsets)


def min_returns(estimator: CostEstimator) -> Float[Array, " column"]:
    """The lowest possible returns: zero for a cost that is never under its baseline, and otherwise -inf."""
    is_never_negative = estimator.extremes.lowest >= baseline(estimator)[1:]
    return jnp.append(-jnp.inf, jnp.where(is_never_negative, 0, -jnp.inf))
