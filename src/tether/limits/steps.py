"""Ways of enforcing limits that bend the trust-region step."""

from collections.abc import Callable
from typing import ClassVar

from jaxtyping import Array

from tether.errors import TetherError
from tether.limits.gauge import Gauge
from tether.limits.way import Correcting, Offer
from tether.maths.bounded_steps import constrained_step, projected_step
from tether.settings import record

# Every subset of the limits is tried, so their number is capped.
_MOST_LIMITS = 8


class _Bending(Correcting):
    acts_on: ClassVar[str] = "step"
    bend: ClassVar[Callable[[Array, Array, Array], Array]]

    def init(self, limits: int) -> None:
        if limits > _MOST_LIMITS:
            way = type(self).__name__
            raise TetherError(f"{way} takes at most {_MOST_LIMITS} limits. Use PID or Lagrangian for more.")

    def offer(self, state: None, gauge: Gauge) -> Offer:
        return Offer(bend=type(self).bend, excess=self.correction * gauge.read().excess)


@record
class CPO(_Bending):
    """The best step inside the trust region and the linearised limits (Achiam et al. 2017)."""

    name: ClassVar[str] = "cpo"
    bend = constrained_step


@record
class PCPO(_Bending):
    """The reward step, projected on to the linearised limits (Yang et al. 2020)."""

    name: ClassVar[str] = "pcpo"
    bend = projected_step
