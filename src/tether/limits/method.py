"""The contract that every way of enforcing limits keeps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Float

from tether.limits.estimator import CostEstimator


class Enforcement(NamedTuple):
    """What a way asks of a rule in one update. It gives the part that its `acts_on` names."""

    # "advantages": how much each standardised cost counts against the reward, and a bonus for mixing choices.
    multipliers: Float[Array, " limit"] | None = None
    entropy_bonus: Array | float = 0.0
    # "loss": added to it, given the probability ratios, the costs' advantages, `excess` in their units, and the clip.
    penalty: Callable[[Array, Array, Array, float], Array] | None = None
    # "step": the step to take, given the reward's gradient, the costs' and `excess`, where the trust region is the
    # unit ball.
    correct_step: Callable[[Array, Array, Array], Array] | None = None
    # By how much each cost's mean advantage must fall in this update; negative where it may rise.
    excess: Any = None


class ConstraintMethod(Protocol):
    """A frozen record of settings, with pure methods. Its state is any tree of arrays."""

    name: ClassVar[str]
    acts_on: ClassVar[str]

    def init(self, limits: int) -> Any: ...

    def update(self, state: Any, estimator: CostEstimator, steps: int) -> Any:
        """The next state, once the gauge has seen a rollout of that many steps."""

    def enforcement(self, state: Any, estimator: CostEstimator) -> Enforcement: ...
