"""Solves a positive definite system `A x = b` from matrix-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class _Iterate(NamedTuple):
    iteration: Int[Array, ""]
    solution: Float[Array, " n"]
    residual: Float[Array, " n"]
    direction: Float[Array, " n"]


def conjugate_gradient(
    product: Callable[[Array], Array], target: Float[Array, " n"], *, iterations: int, tolerance: float
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Solve `product(x) = target`. Return `x` and `product(x)`, which the residual gives at no extra cost.

    The solver stops once the squared residual is at most `tolerance` times the squared target,
    so the scale of the target does not matter.
    """
    target_norm = jnp.linalg.norm(target)
    unit_target = target / jnp.where(target_norm > 0, target_norm, 1)

    def is_unfinished(current: _Iterate) -> Array:
        return (current.iteration < iterations) & (current.residual @ current.residual > tolerance)

    def iterate(current: _Iterate) -> _Iterate:
        direction_product = product(current.direction)
        squared_residual = current.residual @ current.residual
        curvature = current.direction @ direction_product
        step_size = jnp.where(curvature > 0, squared_residual / curvature, 0)
        residual = current.residual - step_size * direction_product
        direction = residual + (residual @ residual) / squared_residual * current.direction
        return _Iterate(
            iteration=current.iteration + 1,
            solution=current.solution + step_size * current.direction,
            residual=residual,
            direction=direction,
        )

    first = _Iterate(
        iteration=jnp.array(0), solution=jnp.zeros_like(unit_target), residual=unit_target, direction=unit_target
    )
    last = jax.lax.while_loop(is_unfinished, iterate, first)
    return target_norm * last.solution, target_norm * (unit_target - last.residual)
