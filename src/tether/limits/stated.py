"""The stated limits as arrays, as training uses them: each is an upper bound, or ceiling, on a sum of costs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tether.limits.limit import Limit
from tether.rollout.record import Rollout

# A relative difference below this is taken to be rounding error.
ROUNDING = 1e-6


class LimitArrays(NamedTuple):
    """NumPy arrays with one entry for each limit."""

    signs: Any  # 1 for an upper bound, and -1 for a lower bound
    ceilings: Any  # the bound times the sign
    per_step: Any
    on_event: Any  # whether it is stated as a chance or as never
    has_chance: Any
    chances: Any  # 0 where no chance is stated
    on_any_cost: Any

    @staticmethod
    def of(limits: Sequence[Limit]) -> "LimitArrays":
        limits = [limit.as_sum() for limit in limits]
        return LimitArrays(
            signs=np.array([limit.sign for limit in limits], np.float32),
            ceilings=np.array([limit.sign * limit.bound for limit in limits], np.float32),
            per_step=np.array([limit.per == "step" for limit in limits], bool),
            on_event=np.array([limit.on_event for limit in limits], bool),
            has_chance=np.array([limit.chance is not None for limit in limits], bool),
            chances=np.array([limit.chance or 0 for limit in limits], np.float32),
            on_any_cost=np.array([limit.on_any_cost for limit in limits], bool),
        )

    def with_signs(self, rollout: Rollout) -> Rollout:
        """The rollout with each cost that has a lower bound negated."""
        signs = jnp.append(1.0, self.signs)
        return rollout._replace(rewards_and_costs=signs * rollout.rewards_and_costs, totals=signs * rollout.totals)
