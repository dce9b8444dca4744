"""CPO, PCPO and P3O: the constraint methods that have no state.

Each update closes a fraction of the gap between a cost and its training target, which lies a margin inside the limit.
`CostStatus.excess` is that gap, per step of the environment.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.errors import TetherError
from tether.limits.estimator import CostEstimator
from tether.limits.method import Enforcement
from tether.limits.targets import cost_status
from tether.maths.bounded_steps import constrained_step, projected_step
from tether.maths.surrogates import clipped_surrogate
from tether.settings import Setting, record

# CPO and PCPO try every subset of the limits as the active set, so their work doubles with each limit.
_MAX_LIMITS = 8


@record
class _StatelessMethod:
    correction: Annotated[
        float, Setting("Fraction of the gap between a cost and its target that one update may close", above=0, high=1)
    ] = 0.5

    def init(self, limits: int) -> None: ...

    def update(self, state: None, estimator: CostEstimator, steps: int) -> None: ...


class _StepMethod(_StatelessMethod):
    """A method that replaces the natural-gradient step by its own `correct_step`."""

    acts_on: ClassVar[str] = "step"
    correct_step: ClassVar[Callable[[Array, Array, Array], Array]]

    def init(self, limits: int) -> None:
        if limits > _MAX_LIMITS:
            method = type(self).__name__
            raise TetherError(f"{method} takes at most {_MAX_LIMITS} limits. Use PID or Lagrangian for more.")

    def enforcement(self, state: None, estimator: CostEstimator) -> Enforcement:
        return Enforcement(correct_step=type(self).correct_step, excess=self.correction * cost_status(estimator).excess)


@record
class CPO(_StepMethod):
    """Constrained policy optimisation (Achiam et al. 2017, arXiv 1705.10528).

    Each update takes the best step that is inside both the trust region and the linearised limits, or a recovery step
    if there is none. Choose it when episodes are short and the cost should settle without cycling. It works with TRPO
    and NPG, and takes up to 8 limits:

        tether.train(env, tether.TRPO(), limits=limits, enforce=tether.CPO())

    Args:
        correction: The fraction of the gap between a cost and its target that one update may close.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "CPO".
    """

    name: ClassVar[str] = "cpo"
    correct_step = constrained_step


@record
class PCPO(_StepMethod):
    """Projection-based constrained policy optimisation (Yang et al. 2020, arXiv 2010.03152).

    Each update finds the best step for the reward alone, and projects it on to the linearised limits. Choose it when
    episodes are short and the cost should settle without cycling. It works with TRPO and NPG, and takes up to 8 limits:

        tether.train(env, tether.TRPO(), limits=limits, enforce=tether.PCPO())

    Args:
        correction: The fraction of the gap between a cost and its target that one update may close.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "PCPO".
    """

    name: ClassVar[str] = "pcpo"
    correct_step = projected_step


@record
class P3O(_StatelessMethod):
    """Penalised proximal policy optimisation (Zhang et al. 2022, arXiv 2205.11814).

    It adds an exact penalty on the clipped cost surrogate to PPO's loss. Choose it when episodes are short and the cost
    should settle without cycling. It works only with PPO:

        tether.train(env, tether.PPO(), limits=limits, enforce=tether.P3O())

    Args:
        correction: The fraction of the gap between a cost and its target that one update may close.
        penalty: The weight of a cost's predicted excess, against the standardised reward.

    Raises:
        TetherError: If a setting is unknown or out of range. docs/settings.md lists the ranges, under "P3O".
    """

    name: ClassVar[str] = "p3o"
    acts_on: ClassVar[str] = "loss"

    penalty: Annotated[
        float, Setting("Weight of a cost's predicted excess over its target, against the standardised reward", above=0)
    ] = 3.0

    def enforcement(self, state: None, estimator: CostEstimator) -> Enforcement:
        return Enforcement(penalty=self.loss, excess=self.correction * cost_status(estimator).excess)

    def loss(
        self,
        ratio: Float[Array, "*batch"],
        advantages: Float[Array, "*batch limit"],
        excess: Float[Array, " limit"],
        clip: float,
    ) -> Float[Array, ""]:
        """`penalty` times the sum over the limits of max(0, the predicted rise of the cost + its excess)."""
        cost_surrogate = -clipped_surrogate(ratio[..., None], -advantages, clip)
        # Subtracting the advantages makes the old policy's rise zero on every minibatch, as it is in expectation.
        rise = cost_surrogate - advantages
        batch_axes = tuple(range(ratio.ndim))
        return self.penalty * jnp.maximum(rise.mean(batch_axes) + excess, 0).sum()
