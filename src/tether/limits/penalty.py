"""The way of enforcing limits that adds to PPO's loss."""

from typing import Annotated, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.limits.gauge import Gauge
from tether.limits.way import Correcting, Offer
from tether.maths.surrogates import clipped_surrogate
from tether.settings import Setting, record


@record
class P3O(Correcting):
    """An exact penalty on the clipped cost surrogate (Zhang et al. 2022)."""

    name: ClassVar[str] = "p3o"
    acts_on: ClassVar[str] = "loss"

    penalty: Annotated[float, Setting("Weight of a predicted excess, against the standardised reward", above=0)] = 3.0

    def offer(self, state: None, gauge: Gauge) -> Offer:
        return Offer(penalty=self.loss, excess=self.correction * gauge.read().excess)

    def loss(
        self, ratio: Float[Array, "*batch"], advantages: Float[Array, "*batch limit"], excess: Array, clip: float
    ) -> Array:
        # Less the advantages themselves, it is zero for the old policy on every minibatch, as it is in expectation.
        rise = -clipped_surrogate(ratio[..., None], -advantages, clip) - advantages
        return self.penalty * jnp.maximum(rise.mean(tuple(range(ratio.ndim))) + excess, 0).sum()
