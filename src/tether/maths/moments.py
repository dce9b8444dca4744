"""Running means and variances, and standardising by a batch's own."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Moments(NamedTuple):
    """The mean and variance of all that was seen. Before anything is, they leave values as they are."""

    total: Array
    mean: Array
    variance: Array

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Moments":
        return Moments(*(jnp.asarray(np.float32(array)) for array in (0, np.zeros(shape), np.ones(shape))))

    def updated(self, batch: Array) -> "Moments":
        """Merges in a batch with any leading axes (Chan et al. 1979)."""
        rows = batch.reshape(-1, *self.mean.shape)
        # Measured from the first row, a constant feature has a variance of exactly zero.
        offsets = rows - rows[0]
        shift = rows[0] + offsets.mean(0) - self.mean
        total = self.total + len(rows)
        share = len(rows) / total
        variance = (1 - share) * self.variance + share * offsets.var(0) + share * (1 - share) * shift**2
        return Moments(total, self.mean + share * shift, variance)

    @property
    def std(self) -> Array:
        """The standard deviation, kept clear of zero and of the mean's rounding error."""
        return self.variance.__array_namespace__().sqrt(self.variance + (1e-5 * self.mean) ** 2 + 1e-12)

    @property
    def magnitude(self) -> Array:
        """The root mean square."""
        return jnp.sqrt(self.variance + self.mean**2 + 1e-12)


def centre(values: Float[Array, "*batch signal"]) -> Float[Array, "*batch signal"]:
    return values - values.mean(tuple(range(values.ndim - 1)))


def typical_size(values: Float[Array, "*batch signal"]) -> Float[Array, " signal"]:
    """Each signal's root mean square, safe to divide by."""
    return jnp.sqrt((values**2).mean(tuple(range(values.ndim - 1)))) + 1e-8


def explained_variance(predicted: Array, target: Array) -> Array:
    """1 for a perfect critic, 0 for one no better than a constant; NaN where the target does not vary."""
    return 1 - (target - predicted).var() / jnp.where(target.var() > 0, target.var(), jnp.nan)
