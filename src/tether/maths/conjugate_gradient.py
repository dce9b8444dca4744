"""Solves a positive definite system from matrix-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class _Search(NamedTuple):
    iteration: Array
    solution: Array
    residual: Array
    direction: Array


def conjugate_gradient(
    product: Callable[[Array], Array], target: Float[Array, " n"], *, iterations: int, tolerance: float
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """`x` with `product(x) ≈ target`, and `product(x)`, which the residual gives for free.

    Stops once the squared residual is within `tolerance` of the squared target, so the target's scale does not matter.
    """
    size = jnp.linalg.norm(target)
    unit = target / jnp.where(size > 0, size, 1)

    def unfinished(search: _Search) -> Array:
        return (search.iteration < iterations) & (search.residual @ search.residual > tolerance)

    def improve(search: _Search) -> _Search:
        bent = product(search.direction)
        left, curvature = search.residual @ search.residual, search.direction @ bent
        stride = jnp.where(curvature > 0, left / curvature, 0)
        residual = search.residual - stride * bent
        direction = residual + (residual @ residual) / left * search.direction
        return _Search(search.iteration + 1, search.solution + stride * search.direction, residual, direction)

    search = jax.lax.while_loop(unfinished, improve, _Search(jnp.array(0), jnp.zeros_like(unit), unit, unit))
    return size * search.solution, size * (unit - search.residual)
