"""Ways of enforcing limits that bend the trust-region step.

Both work in coordinates where the trust region is the unit ball: `gain` and `slopes` are the gradients of the reward
and of the costs there, and `excess` is how far each cost is over its aim.
"""

from typing import Annotated, ClassVar

from jaxtyping import Array

from tether.maths.bounded_steps import constrained_step, projected_step
from tether.settings import Setting, record

# Every subset of the limits is tried, so their number is capped.
MOST_BENT_LIMITS = 8

Correction = Annotated[
    float, Setting("Share of the gap between a cost and its aim that one update may close", above=0, high=1)
]


@record
class CPO:
    """The best step inside the trust region and the linearised limits (Achiam et al. 2017)."""

    name: ClassVar[str] = "cpo"
    acts_on: ClassVar[str] = "step"

    correction: Correction = 0.5

    def bend(self, gain: Array, slopes: Array, excess: Array) -> Array:
        return constrained_step(gain, slopes, excess)


@record
class PCPO:
    """The reward step, projected on to the linearised limits (Yang et al. 2020)."""

    name: ClassVar[str] = "pcpo"
    acts_on: ClassVar[str] = "step"

    correction: Correction = 0.5

    def bend(self, gain: Array, slopes: Array, excess: Array) -> Array:
        return projected_step(gain, slopes, excess)
