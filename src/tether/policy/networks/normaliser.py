"""Makes observations fit to learn from, by what they have been and not by what their space declares."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.maths.moments import Moments
from tether.spaces import Leaf, Observation, Spaces, channel_axis, has_varied

# A normalised observation is clipped at this many standard deviations.
MOST_DEVIATIONS = 10.0


def scale(moments: Moments) -> Any:
    """What standardises each entry, in NumPy or JAX. Nothing was learned of one that never varied, so it is muted."""
    xp = moments.variance.__array_namespace__()
    varied = has_varied(moments.mean, moments.variance)
    return varied / xp.sqrt(xp.where(varied, moments.variance, 1))


class ObservedRange(NamedTuple):
    """The least and the most that was seen: of each entry of a choice, or of each channel of an image."""

    low: Array
    high: Array

    @staticmethod
    def declared(leaf: Leaf) -> "ObservedRange":
        sides: Any = leaf.shape
        if leaf.kind == "image":
            sides = tuple(side if axis == channel_axis(leaf.shape) else 1 for axis, side in enumerate(sides))
        return ObservedRange(*(jnp.asarray(np.resize(np.array(x, np.float32), sides)) for x in (leaf.low, leaf.high)))

    def updated(self, part: Array) -> "ObservedRange":
        rows = part.reshape(-1, *part.shape[part.ndim - self.low.ndim :])
        axes = (0, *(1 + axis for axis, side in enumerate(self.low.shape) if side == 1))
        low, high = (found.reshape(self.low.shape) for found in (rows.min(axes), rows.max(axes)))
        return ObservedRange(jnp.minimum(self.low, low), jnp.maximum(self.high, high))

    def applied(self, leaf: Leaf, part: Array) -> Array:
        """What never varied stays as it was. A channel that uses at most half of its range is stretched over it, by a
        whole number, so that bytes stay bytes.
        """
        if leaf.kind == "choice":
            return jnp.where(self.low == self.high, self.low.astype(part.dtype), part)
        (least,), (most,), used = leaf.low, leaf.high, self.high - self.low
        gain = jnp.where(used == 0, 0, jnp.maximum((most - least) // jnp.where(used > 0, used, np.inf), 1))
        stretched = least + gain * (part.astype(jnp.float32) - jnp.where(gain == 1, least, self.low))
        return jnp.where(gain == 1, part, jnp.clip(stretched, least, most).astype(part.dtype))


class Normaliser(eqx.Module):
    """Keeps moments for each `box` leaf, and a span for each other. Leaves that are absent pass through."""

    moments: tuple[Moments | None, ...]
    spans: tuple[ObservedRange | None, ...]
    spaces: Spaces = eqx.field(static=True)

    @staticmethod
    def create(spaces: Spaces, enabled: bool) -> "Normaliser":
        moments = [Moments.empty(x.shape) if enabled and x.kind == "box" else None for x in spaces.observation]
        # Until anything is seen, a span is inside out.
        spans = [
            ObservedRange(*ObservedRange.declared(x)[::-1]) if enabled and x.kind != "box" else None
            for x in spaces.observation
        ]
        return Normaliser(tuple(moments), tuple(spans), spaces)

    def __call__(self, observation: Observation) -> Observation:
        """Its mask takes in one that is part of the observation."""
        parts = []
        for leaf, moments, span, part in zip(
            self.spaces.observation, self.moments, self.spans, observation.parts, strict=True
        ):
            if part is not None and moments:
                part = jnp.clip((part - moments.mean) * scale(moments), -MOST_DEVIATIONS, MOST_DEVIATIONS)
            parts.append(span.applied(leaf, part) if part is not None and span else part)
        return Observation(tuple(parts), self.spaces.legal(observation))

    def updated(self, observation: Observation) -> "Normaliser":
        def seen(records: tuple) -> tuple:
            return tuple(x and x.updated(part) for x, part in zip(records, observation.parts, strict=True))

        return Normaliser(seen(self.moments), seen(self.spans), self.spaces)
