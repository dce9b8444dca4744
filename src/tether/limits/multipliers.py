"""Ways of enforcing limits that mix the advantages: the policy follows (A_r - Σ λ·A_c) / (1 + Σ λ).

The advantages are standardised first and the violation is free of units, so one set of gains suits any scale
and offset of cost, and any length of episode.
"""

from typing import Annotated, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.settings import Setting, record

MostMultiplier = Annotated[float, Setting("Cap on each multiplier", above=0, high=1e6)]


class Control(NamedTuple):
    multipliers: Float[Array, " limit"]
    integral: Float[Array, " limit"]
    smoothed: Float[Array, " limit"]  # the recent violation


def _ascend(multipliers: Array, rate: Array | float, violation: Array, most: float) -> Array:
    """A step in log(1 + λ), under a cap. A large multiplier falls faster the further its cost is under the limit,
    so one that has long been climbing does not pin the policy once the cost has come down.
    """
    step = rate * violation * (1 + multipliers * jnp.maximum(-violation, 0))
    return jnp.clip(jnp.expm1(jnp.log1p(multipliers) + step), 0, most)


@record
class Lagrangian:
    """Ascends one multiplier per limit."""

    name: ClassVar[str] = "lagrangian"
    acts_on: ClassVar[str] = "advantages"

    multiplier_rate: Annotated[float, Setting("Ascent per update at a violation of 1", above=0)] = 0.025
    optimism: Annotated[
        float, Setting("Updates by which the ascent looks ahead, which damps its cycles; 0 is plain ascent", low=0)
    ] = 30.0
    max_multiplier: MostMultiplier = 10.0

    def adjust(self, control: Control, violation: Array, pace: Array) -> Control:
        integral = _ascend(control.integral, pace * self.multiplier_rate, violation, self.max_multiplier)
        ahead = _ascend(integral, self.optimism * self.multiplier_rate, violation, self.max_multiplier)
        return Control(ahead, integral, violation)


@record
class PID:
    """Sets each multiplier by a controller on the violation (Stooke et al. 2020)."""

    name: ClassVar[str] = "pid"
    acts_on: ClassVar[str] = "advantages"

    kp: Annotated[float, Setting("Proportional gain, on the violation as a share of the cost's room", low=0)] = 1.0
    ki: Annotated[float, Setting("Integral gain, per update", low=0)] = 0.02
    kd: Annotated[float, Setting("Derivative gain, on rises of the violation", low=0)] = 0.25
    max_multiplier: MostMultiplier = 10.0

    def adjust(self, control: Control, violation: Array, pace: Array) -> Control:
        integral = _ascend(control.integral, pace * self.ki, violation, self.max_multiplier)
        rise = violation - control.smoothed
        multipliers = integral + self.kp * violation + self.kd * jnp.maximum(rise, 0)
        return Control(jnp.clip(multipliers, 0, self.max_multiplier), integral, control.smoothed + 0.25 * pace * rise)
