"""The contract that every constraint method implements."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator


class Enforcement(NamedTuple):
    """What a constraint method asks of the algorithm in one update. Its `acts_on` says which fields it fills in."""

    # For "advantages": the weight of each cost's standardised advantage, against a weight of 1 for the reward's.
    multipliers: Float[Array, " limit"] | None = None
    # For "advantages": the weight of a bonus for the entropy of discrete actions.
    entropy_bonus: Array | float = 0.0
    # For "loss": `penalty(ratio, cost_advantages, excess, clip)` is added to the policy loss.
    # `ratio` and `clip` are PPO's. The algorithm passes `excess` in the units of the advantages.
    penalty: Callable[[Array, Array, Array, float], Array] | None = None
    # For "step": `correct_step(reward_gradient, cost_gradients, excess)` is the step to take.
    # The algorithm passes the gradients in coordinates where the trust region is the unit ball.
    correct_step: Callable[[Array, Array, Array], Array] | None = None
    # For "loss" and "step": how far each cost's mean advantage must fall in this update; negative if it may rise.
    excess: Any = None


class ConstraintMethod(Protocol):
    """A frozen record of settings, with pure methods that enforce limits. Its state is any tree of arrays."""

    name: ClassVar[str]
    # What the method changes: "advantages", "loss" or "step". The algorithm must list that in its `enforceable`.
    acts_on: ClassVar[str]

    def init(self, limits: int) -> Any:
        """Return the initial state. `limits` is the number of limits."""

    def update(self, state: Any, estimator: CostEstimator, steps: int) -> Any:
        """Return the next state. The estimator has just been updated with a rollout of `steps` steps."""

    def enforcement(self, state: Any, estimator: CostEstimator) -> Enforcement:
        """Return what the algorithm must do in this update."""
