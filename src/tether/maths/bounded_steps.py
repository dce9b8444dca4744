"""Best steps inside a ball and some half-spaces: `|y| <= 1` and `slopes @ y + excess <= 0`.

These problems are tiny, so every set of active constraints is tried, which is exact and needs no iteration.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_SLACK = 1e-4


def _unit(vector: Array, least: float = 0.0) -> Array:
    size = jnp.linalg.norm(vector, axis=-1, keepdims=True)
    return jnp.where(size > least, vector / jnp.where(size > least, size, 1), 0)


class _Faces(NamedTuple):
    """The half-spaces with unit normals, and for each subset the map from its violations back on to its face."""

    normals: Array
    excess: Array
    inverses: Array

    def project(self, point: Array) -> Array:
        return point - self.inverses @ (self.normals @ point + self.excess)

    def hold(self, points: Array) -> Array:
        tolerance = _SLACK * jnp.maximum(1, jnp.linalg.norm(points, axis=-1, keepdims=True))
        return (points @ self.normals.T + self.excess <= tolerance).all(-1)


def _faces(slopes: Array, excess: Array) -> _Faces:
    # No step changes a constraint with no slope, so it has no say.
    size = jnp.linalg.norm(slopes, axis=-1)
    normals, distance = _unit(slopes), jnp.where(size > 0, jnp.clip(excess / size, -1e6, 1e6), -1)
    subsets = np.array(list(itertools.product([0, 1], repeat=len(excess))), np.float32)
    inverses = jax.vmap(lambda active: jnp.linalg.pinv(active[:, None] * normals, rtol=1e-4) * active)(subsets)
    return _Faces(normals, distance, inverses)


def _nearest_inside(faces: _Faces, point: Array) -> Array:
    """The projection of `point`, scaled back into the ball. Where the half-spaces contradict, a step against them."""
    points = faces.project(point)
    inside = faces.hold(points)
    nearest = points[jnp.argmin(jnp.where(inside, jnp.linalg.norm(points - point, axis=-1), jnp.inf))]
    retreat = -_unit(jnp.maximum(faces.excess, 0) @ faces.normals, least=1e-6)
    return jnp.where(inside.any(), nearest / jnp.maximum(1, jnp.linalg.norm(nearest)), retreat)


def projected_step(gain: Float[Array, " n"], slopes: Float[Array, "m n"], excess: Float[Array, " m"]) -> Array:
    """The best step for `gain` alone, projected on to the half-spaces and scaled back into the ball."""
    return _nearest_inside(_faces(slopes, excess), _unit(gain))


def constrained_step(gain: Float[Array, " n"], slopes: Float[Array, "m n"], excess: Float[Array, " m"]) -> Array:
    """Maximises `gain @ y`. If no point of the ball is allowed, heads for the nearest point that is."""
    faces, gain, origin = _faces(slopes, excess), _unit(gain), jnp.zeros_like(gain)
    feet = faces.project(origin)
    room = 1 - (feet**2).sum(-1)
    along = _unit(gain - faces.inverses @ (faces.normals @ gain), least=_SLACK)
    points = feet + jnp.sqrt(jnp.maximum(room, 0))[:, None] * along
    allowed = faces.hold(points) & (room >= -_SLACK)
    best = points[jnp.argmax(jnp.where(allowed, points @ gain, -jnp.inf))]
    return jnp.where(allowed.any(), best, _nearest_inside(faces, origin))
