"""The steps of CPO and PCPO, in coordinates where the trust region is the unit ball.

A step `y` is feasible if `|y| <= 1` and `slopes @ y + excess <= 0`. Each row of `slopes` is one constraint's gradient.
These problems are tiny, so every set of active constraints is tried, which is exact and needs no iteration.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# A constraint that is missed by less than this counts as met, to allow for rounding.
_TOLERANCE = 1e-4


def _unit_vector(vector: Float[Array, "*batch n"], min_norm: float = 0.0) -> Float[Array, "*batch n"]:
    """The vector scaled to length 1, or zero if it is no longer than `min_norm`."""
    norm = jnp.linalg.norm(vector, axis=-1, keepdims=True)
    return jnp.where(norm > min_norm, vector / jnp.where(norm > min_norm, norm, 1), 0)


class _HalfSpaces(NamedTuple):
    """The constraints `normals @ y + offsets <= 0`, with normals of length 1."""

    normals: Float[Array, "m n"]
    offsets: Float[Array, " m"]
    # For each active set, the pseudo-inverse of its normals. It maps violations to the shortest step that removes them.
    pseudo_inverses: Float[Array, "active_set n m"]

    def project(self, point: Float[Array, " n"]) -> Float[Array, "active_set n"]:
        """For each active set, the nearest point at which its constraints hold with equality."""
        return point - self.pseudo_inverses @ (self.normals @ point + self.offsets)

    def contain(self, points: Float[Array, "point n"]) -> Bool[Array, " point"]:
        tolerance = _TOLERANCE * jnp.maximum(1, jnp.linalg.norm(points, axis=-1, keepdims=True))
        return (points @ self.normals.T + self.offsets <= tolerance).all(-1)


def _half_spaces(slopes: Float[Array, "m n"], excess: Float[Array, " m"]) -> _HalfSpaces:
    norms = jnp.linalg.norm(slopes, axis=-1)
    normals = _unit_vector(slopes)
    # No step can change a constraint whose gradient is zero, so that constraint is treated as met.
    offsets = jnp.where(norms > 0, jnp.clip(excess / norms, -1e6, 1e6), -1)
    active_sets = np.array(list(itertools.product([0, 1], repeat=len(excess))), np.float32)

    def pseudo_inverse(active: Array | np.ndarray) -> Array:
        return jnp.linalg.pinv(active[:, None] * normals, rtol=1e-4) * active

    return _HalfSpaces(normals=normals, offsets=offsets, pseudo_inverses=jax.vmap(pseudo_inverse)(active_sets))


def _project_into_ball(half_spaces: _HalfSpaces, point: Float[Array, " n"]) -> Float[Array, " n"]:
    """Project `point` on to the half-spaces, and scale the result back into the ball.

    If the half-spaces have no point in common, give a unit step against the normals of the violated ones.
    """
    candidates = half_spaces.project(point)
    feasible = half_spaces.contain(candidates)
    distances = jnp.where(feasible, jnp.linalg.norm(candidates - point, axis=-1), jnp.inf)
    nearest = candidates[jnp.argmin(distances)]
    recovery = -_unit_vector(jnp.maximum(half_spaces.offsets, 0) @ half_spaces.normals, min_norm=1e-6)
    return jnp.where(feasible.any(), nearest / jnp.maximum(1, jnp.linalg.norm(nearest)), recovery)


def projected_step(
    gradient: Float[Array, " n"], slopes: Float[Array, "m n"], excess: Float[Array, " m"]
) -> Float[Array, " n"]:
    """PCPO's step: the best step along `gradient`, projected on to the half-spaces and scaled back into the ball."""
    return _project_into_ball(_half_spaces(slopes, excess), _unit_vector(gradient))


def constrained_step(
    gradient: Float[Array, " n"], slopes: Float[Array, "m n"], excess: Float[Array, " m"]
) -> Float[Array, " n"]:
    """CPO's step: the feasible `y` that maximises `gradient @ y`.

    If no point of the ball meets the constraints, the step heads for the nearest point that does.
    """
    half_spaces = _half_spaces(slopes, excess)
    gradient = _unit_vector(gradient)
    origin = jnp.zeros_like(gradient)

    # Where an active set holds with equality, the ball is cut down to a smaller ball.
    # The best point of that ball is one radius from its centre, along the part of the gradient that lies in it.
    centres = half_spaces.project(origin)
    squared_radii = 1 - (centres**2).sum(-1)
    tangents = gradient - half_spaces.pseudo_inverses @ (half_spaces.normals @ gradient)
    directions = _unit_vector(tangents, min_norm=_TOLERANCE)
    candidates = centres + jnp.sqrt(jnp.maximum(squared_radii, 0))[:, None] * directions

    feasible = half_spaces.contain(candidates) & (squared_radii >= -_TOLERANCE)
    best = candidates[jnp.argmax(jnp.where(feasible, candidates @ gradient, -jnp.inf))]
    return jnp.where(feasible.any(), best, _project_into_ball(half_spaces, origin))
