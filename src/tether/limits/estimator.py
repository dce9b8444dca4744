"""Keeps the running statistics of the costs during training. `targets.py` and `learned_costs.py` read them.

A lower bound is handled as an upper bound, or ceiling, on the negated cost.
Along the axis `column`, the reward is at 0 and the cost of limit `i` is at `1 + i`. So `[1:]` selects the costs.
"""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tether.limits.estimate import Estimate, Extremes
from tether.limits.limit import Limit
from tether.limits.stated import ROUNDING, LimitArrays
from tether.maths.moments import Moments
from tether.rollout.record import Rollout

PerLimit = Float[Array, " limit"]


class CostEstimator(eqx.Module):
    estimate: Estimate  # moving averages over recent steps and episodes
    extremes: Extremes  # the lowest and highest costs and lengths of the whole run
    history: Moments  # of the reward and the learned costs, over the whole run
    budget: Array  # the number of steps in the run
    limits: tuple[Limit, ...] = eqx.field(static=True)
    # If true, `estimate` counts only the environments that act deterministically, as the final policy will.
    deterministic: bool = eqx.field(static=True)
    started: bool = eqx.field(static=True)  # whether the run began from a policy that already does the task

    @staticmethod
    def create(limits: Sequence[Limit], budget: int, deterministic: bool, started: bool) -> "CostEstimator":
        num_limits = len(limits)
        return CostEstimator(
            estimate=Estimate.empty(1 + num_limits),
            extremes=Extremes.empty(num_limits),
            history=Moments.empty((1 + num_limits,)),
            budget=jnp.float32(budget),
            limits=tuple(dataclasses.replace(limit, cost=None) for limit in limits),
            deterministic=deterministic,
            started=started,
        )

    def updated(self, rollout: Rollout) -> "CostEstimator":
        limits = self.arrays
        signed = limits.with_signs(rollout)
        step_allowance = limits.ceilings * limits.per_step
        allowance = jnp.where(limits.per_step, step_allowance * signed.episode_step[..., None], limits.ceilings)
        broken = signed.totals[..., 1:] > allowance + ROUNDING * jnp.abs(allowance)
        counted = signed.deterministic if self.deterministic else jnp.ones_like(signed.deterministic)
        estimate = self.estimate.updated(signed, counted, broken, jnp.append(0.0, step_allowance))
        return dataclasses.replace(self, estimate=estimate, extremes=self.extremes.updated(signed))

    @property
    def arrays(self) -> LimitArrays:
        return LimitArrays.of(self.limits)

    @property
    def is_event(self) -> Bool[Array, " limit"]:
        """Whether a limit bounds the fraction of episodes in which something happens, and not a mean.

        That is as the user stated it. But `at_most=0` is defined to bound the mean of a cost that can be negative.
        """
        limits = self.arrays
        return limits.has_chance | (limits.on_event & (self.extremes.lowest >= 0))

    @property
    def is_fatal(self) -> Bool[Array, " limit"]:
        """Whether a limit is on an event, such as a crash, that has ended an episode early whenever it has happened."""
        extremes = self.extremes
        return self.is_event & (extremes.highest > 0) & (extremes.highest_survived <= 0) & ~extremes.has_fixed_length

    @property
    def caps_mean_sum(self) -> Bool[Array, " limit"]:
        """Whether a limit is an upper bound on the mean of an episode's sum, which an early end helps to keep."""
        limits = self.arrays
        return ~self.is_event & ~limits.per_step & (limits.signs > 0)

    @property
    def unavoidable_cost(self) -> PerLimit:
        """The cost that every step has had. Costs are measured from it, so that a cost's offset changes nothing."""
        extremes = self.extremes
        # A policy that can end an episode early can avoid even the cheapest step.
        is_unavoidable = jnp.isfinite(extremes.lowest) & (self.arrays.per_step | extremes.has_fixed_length)
        return jnp.where(is_unavoidable & ~self.is_event, extremes.lowest, 0)
