"""Means and variances, both running and of one batch."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Moments(NamedTuple):
    """The running mean and variance of all samples so far.

    Before the first sample they are 0 and 1, so that standardising changes nothing.
    """

    total: Float[Array, ""]  # the number of samples
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Moments":
        return Moments(
            total=jnp.asarray(np.float32(0)),
            mean=jnp.asarray(np.zeros(shape, np.float32)),
            variance=jnp.asarray(np.ones(shape, np.float32)),
        )

    def updated(self, batch: Array) -> "Moments":
        """Merge in a batch that has any leading axes (Chan et al. 1979)."""
        samples = batch.reshape(-1, *self.mean.shape)
        # Measuring from the first sample gives a constant feature a variance of exactly zero.
        offsets = samples - samples[0]
        mean_difference = samples[0] + offsets.mean(0) - self.mean
        total = self.total + len(samples)
        weight = len(samples) / total
        variance = (1 - weight) * self.variance + weight * offsets.var(0) + weight * (1 - weight) * mean_difference**2
        return Moments(total=total, mean=self.mean + weight * mean_difference, variance=variance)

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The standard deviation, kept above zero and above the mean's rounding error. It works in NumPy too."""
        xp = self.variance.__array_namespace__()
        return xp.sqrt(self.variance + (1e-5 * self.mean) ** 2 + 1e-12)

    @property
    def root_mean_square(self) -> Float[Array, "*shape"]:
        return jnp.sqrt(self.variance + self.mean**2 + 1e-12)


def centre(values: Float[Array, "*batch column"]) -> Float[Array, "*batch column"]:
    batch_axes = tuple(range(values.ndim - 1))
    return values - values.mean(batch_axes)


def root_mean_square(values: Float[Array, "*batch column"]) -> Float[Array, " column"]:
    """Each column's root mean square, plus a little so that it is safe to divide by."""
    batch_axes = tuple(range(values.ndim - 1))
    return jnp.sqrt((values**2).mean(batch_axes)) + 1e-8


def explained_variance(predicted: Float[Array, "*batch"], target: Float[Array, "*batch"]) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for one that is no better than a constant, and NaN if the target does not vary."""
    return 1 - (target - predicted).var() / jnp.where(target.var() > 0, target.var(), jnp.nan)
