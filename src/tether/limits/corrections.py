"""Ways of enforcing that keep no state: each update closes part of the gap between a cost and its aim."""

from collections.abc import Callable
from typing import Annotated, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.errors import TetherError
from tether.limits.estimator import CostEstimator
from tether.limits.method import Enforcement
from tether.maths.bounded_steps import constrained_step, projected_step
from tether.maths.surrogates import clipped_surrogate
from tether.settings import Setting, record

# Every subset of the limits is tried, so their number is capped.
_MOST_LIMITS = 8


@record
class _Correcting:
    correction: Annotated[
        float, Setting("Share of the gap between a cost and its aim that one update may close", above=0, high=1)
    ] = 0.5

    def init(self, limits: int) -> None: ...

    def update(self, state: None, estimator: CostEstimator, steps: int) -> None: ...


class _Bending(_Correcting):
    acts_on: ClassVar[str] = "step"
    correct_step: ClassVar[Callable[[Array, Array, Array], Array]]

    def init(self, limits: int) -> None:
        if limits > _MOST_LIMITS:
            method = type(self).__name__
            raise TetherError(f"{method} takes at most {_MOST_LIMITS} limits. Use PID or Lagrangian for more.")

    def enforcement(self, state: None, estimator: CostEstimator) -> Enforcement:
        return Enforcement(correct_step=type(self).correct_step, excess=self.correction * estimator.read().excess)


@record
class CPO(_Bending):
    """The best step inside the trust region and the linearised limits (Achiam et al. 2017)."""

    name: ClassVar[str] = "cpo"
    correct_step = constrained_step


@record
class PCPO(_Bending):
    """The reward step, projected on to the linearised limits (Yang et al. 2020)."""

    name: ClassVar[str] = "pcpo"
    correct_step = projected_step


@record
class P3O(_Correcting):
    """An exact penalty on the clipped cost surrogate (Zhang et al. 2022)."""

    name: ClassVar[str] = "p3o"
    acts_on: ClassVar[str] = "loss"

    penalty: Annotated[float, Setting("Weight of a predicted excess, against the standardised reward", above=0)] = 3.0

    def enforcement(self, state: None, estimator: CostEstimator) -> Enforcement:
        return Enforcement(penalty=self.loss, excess=self.correction * estimator.read().excess)

    def loss(
        self, ratio: Float[Array, "*batch"], advantages: Float[Array, "*batch limit"], excess: Array, clip: float
    ) -> Array:
        # Less the advantages themselves, it is zero for the old policy on every minibatch, as it is in expectation.
        rise = -clipped_surrogate(ratio[..., None], -advantages, clip) - advantages
        return self.penalty * jnp.maximum(rise.mean(tuple(range(ratio.ndim))) + excess, 0).sum()
