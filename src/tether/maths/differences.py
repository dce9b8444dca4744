"""Differentiates a function by finite differences, in a form that JAX's reverse mode can use.

Automatic differentiation cannot go backwards through a solver with adaptive steps. It also gives NaN for formulas that
engineers write every day, such as `sqrt(maximum(level, 0))` at an empty tank. Finite differences need only values.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# In double precision, this step balances the error of rounding against that of curvature, with a wide margin.
_SCALE_SHARE = 1e-6
# A large offset needs a step that rounding does not lose.
_VALUE_SHARE = 1e-10


def with_finite_differences(
    function: Callable[[Array], tuple[Float[Array, " output"], Any]],
    point: Float[Array, " input"],
    scales: Float[Any, " input"],
) -> tuple[Float[Array, " output"], Any]:
    """The function's results at the point. The first of them has a gradient, and the second has none.

    `scales` has the size of a usual change in each input. Nothing else that the function reads may have a gradient.
    """
    fixed = jax.lax.stop_gradient(point)
    steps = _SCALE_SHARE * scales + _VALUE_SHARE * jnp.abs(fixed)
    outputs, others = jax.vmap(function)(fixed + steps * jnp.eye(1 + len(point), len(point), -1))
    slopes = (outputs[1:] - outputs[0]) / steps[:, None]
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
    change = ((point - fixed)[:, None] * slopes).sum(0)  # this is zero, and only carries the gradient
    return outputs[0] + change, jax.tree.map(lambda array: array[0], others)
