"""Scales observations by the values that training has seen, and not by the bounds that their space declares."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.maths.moments import Moments
from tether.spaces import Leaf, Observation, Spaces, channel_axis, has_varied

# A normalised observation is clipped at this many standard deviations.
MAX_DEVIATIONS = 10.0


def _standardised(part: Array, moments: Moments) -> Array:
    """An entry that never varied in training becomes 0, since the network has learned nothing about it."""
    varied = has_varied(moments.mean, moments.variance)
    scale = varied / jnp.sqrt(jnp.where(varied, moments.variance, 1))
    return jnp.clip((part - moments.mean) * scale, -MAX_DEVIATIONS, MAX_DEVIATIONS)


class ObservedRange(NamedTuple):
    """The lowest and highest value seen in each entry of a discrete observation, or in each channel of an image."""

    low: Array
    high: Array

    @staticmethod
    def declared(leaf: Leaf) -> "ObservedRange":
        """The range that the space declares."""
        shape = leaf.shape
        if leaf.kind == "image":
            shape = tuple(side if axis == channel_axis(leaf.shape) else 1 for axis, side in enumerate(leaf.shape))
        low = np.resize(np.array(leaf.low, np.float32), shape)
        high = np.resize(np.array(leaf.high, np.float32), shape)
        return ObservedRange(jnp.asarray(low), jnp.asarray(high))

    @staticmethod
    def empty(leaf: Leaf) -> "ObservedRange":
        """The declared range with its ends swapped, so that the first value that is seen replaces both."""
        declared = ObservedRange.declared(leaf)
        return ObservedRange(low=declared.high, high=declared.low)

    def updated(self, part: Array) -> "ObservedRange":
        rows = part.reshape(-1, *part.shape[part.ndim - self.low.ndim :])
        pixel_axes = [1 + axis for axis, side in enumerate(self.low.shape) if side == 1]
        low = rows.min((0, *pixel_axes)).reshape(self.low.shape)
        high = rows.max((0, *pixel_axes)).reshape(self.low.shape)
        return ObservedRange(jnp.minimum(self.low, low), jnp.maximum(self.high, high))

    def applied(self, leaf: Leaf, part: Array) -> Array:
        """Hold what never varied at its one value, and raise the contrast of a faint image channel.

        A channel that uses at most half of its range is stretched by a whole factor, so that bytes stay bytes.
        """
        if leaf.kind == "choice":
            return jnp.where(self.low == self.high, self.low.astype(part.dtype), part)
        darkest, brightest = leaf.low[0], leaf.high[0]
        used = self.high - self.low
        whole_factor = (brightest - darkest) // jnp.where(used > 0, used, np.inf)
        gain = jnp.where(used == 0, 0, jnp.maximum(whole_factor, 1))
        stretched = darkest + gain * (part.astype(jnp.float32) - jnp.where(gain == 1, darkest, self.low))
        return jnp.where(gain == 1, part, jnp.clip(stretched, darkest, brightest).astype(part.dtype))


class Normaliser(eqx.Module):
    """The statistics of each leaf of the observation: `moments` for a box, and in `spans` a range for any other."""

    moments: tuple[Moments | None, ...]
    spans: tuple[ObservedRange | None, ...]
    spaces: Spaces = eqx.field(static=True)

    @staticmethod
    def create(spaces: Spaces, enabled: bool) -> "Normaliser":
        leaves = spaces.observation
        moments = [Moments.empty(leaf.shape) if enabled and leaf.kind == "box" else None for leaf in leaves]
        spans = [ObservedRange.empty(leaf) if enabled and leaf.kind != "box" else None for leaf in leaves]
        return Normaliser(tuple(moments), tuple(spans), spaces)

    def __call__(self, observation: Observation) -> Observation:
        """The normalised observation. Its mask includes any mask that is one of the leaves."""
        parts = []
        for index, part in enumerate(observation.parts):
            moments = self.moments[index]
            span = self.spans[index]
            if part is not None and moments:
                part = _standardised(part, moments)
            elif part is not None and span:
                part = span.applied(self.spaces.observation[index], part)
            parts.append(part)
        return Observation(tuple(parts), self.spaces.legal(observation))

    def updated(self, observation: Observation) -> "Normaliser":
        """The normaliser once it has also seen this batch of observations."""

        def each_updated(statistics: tuple) -> tuple:
            pairs = zip(statistics, observation.parts, strict=True)
            return tuple(statistic.updated(part) if statistic else None for statistic, part in pairs)

        return Normaliser(each_updated(self.moments), each_updated(self.spans), self.spaces)
