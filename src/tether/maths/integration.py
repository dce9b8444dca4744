"""Integrates an ordinary differential equation with adaptive steps, by an explicit method or one for stiff equations.

The equation is autonomous: `rates(state)` does not take the time, so a caller that needs it makes it a state.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Vector = Float[Array, " state"]
Rates = Callable[[Vector], Vector]

# The next step is this share of the longest that the error estimate allows,
_SAFETY = 0.9
# and differs from the last one by at most these factors.
_MIN_FACTOR = 0.1
_MAX_FACTOR = 8.0
# The integration has stalled once a step would be this share of the whole interval.
_SHORTEST_SHARE = 1e-14

# Dormand and Prince (1980). Each row has the weights of the earlier stages, and the last row gives the solution.
_EXPLICIT_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_EXPLICIT_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

# The Rosenbrock method RODAS (Hairer and Wanner 1996, section IV.7), in the form that needs no product with a Jacobian.
_GAMMA = 0.25
_STIFF_WEIGHTS = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950, 1.0),
)
_STIFF_COUPLINGS = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)


def _weighted_sum(weights: tuple[float, ...], stages: list[Vector]) -> Vector | float:
    return sum(weight * stage for weight, stage in zip(weights, stages, strict=True))


def explicit_step(rates: Rates, state: Vector, length: Array) -> tuple[Vector, Vector]:
    """The next state, to the fifth order, and an estimate of its error."""
    slopes = [rates(state)]
    for weights in _EXPLICIT_WEIGHTS:
        point = state + length * _weighted_sum(weights, slopes)
        slopes.append(rates(point))
    return point, length * _weighted_sum(_EXPLICIT_ERROR_WEIGHTS, slopes)


def stiff_step(rates: Rates, state: Vector, length: Array) -> tuple[Vector, Vector]:
    """The next state, to the fourth order, and an estimate of its error. It is stable for a step of any length."""
    # A formula such as sqrt(maximum(level, 0)) has no finite derivative where it is flat.
    jacobian = jnp.nan_to_num(jax.jacfwd(rates)(state), posinf=0, neginf=0)
    inverse = jnp.linalg.inv(jnp.eye(len(state)) / (_GAMMA * length) - jacobian)
    increments: list[Vector] = []
    for weights, couplings in zip(_STIFF_WEIGHTS, _STIFF_COUPLINGS, strict=True):
        point = state + _weighted_sum(weights, increments)
        increments.append((inverse * (rates(point) + _weighted_sum(couplings, increments) / length)).sum(1))
    return point + increments[-1], increments[-1]


class Method(NamedTuple):
    step: Callable[[Rates, Vector, Array], tuple[Vector, Vector]]
    error_order: int  # the estimate of the error shrinks as this power of the step's length


EXPLICIT = Method(explicit_step, error_order=5)
STIFF = Method(stiff_step, error_order=4)


class Solution(NamedTuple):
    state: Vector
    remaining: Array  # the part of the interval that is still to be integrated. Unless it is 0, the integration failed
    next_length: Array
    attempts: Array  # the steps that were tried, whether they were accepted or not


def integrate(
    method: Method,
    rates: Rates,
    state: Vector,
    duration: Array,
    tolerance: Callable[[Vector], Vector],
    attempts: int,
    longest: float = jnp.inf,
) -> Solution:
    """Take up to `attempts` steps no longer than `longest`, each with errors of at most `tolerance(state)`."""

    def is_unfinished(solution: Solution) -> Array:
        has_stalled = solution.next_length < _SHORTEST_SHARE * duration
        return (solution.remaining > 0) & (solution.attempts < attempts) & ~has_stalled

    def attempt(solution: Solution) -> Solution:
        length = jnp.minimum(jnp.minimum(solution.next_length, longest), solution.remaining)
        next_state, errors = method.step(rates, solution.state, length)
        error = jnp.max(jnp.abs(errors) / tolerance(solution.state))
        # A step that is too long may leave the region in which the rates are defined.
        error = jnp.where(jnp.isfinite(errors).all() & jnp.isfinite(next_state).all(), error, jnp.inf)
        is_accepted = error <= 1
        return Solution(
            state=jnp.where(is_accepted, next_state, solution.state),
            remaining=solution.remaining - is_accepted * length,
            next_length=length * jnp.clip(_SAFETY * error ** (-1 / method.error_order), _MIN_FACTOR, _MAX_FACTOR),
            attempts=solution.attempts + 1,
        )

    return jax.lax.while_loop(is_unfinished, attempt, Solution(state, duration, duration, jnp.zeros(())))
