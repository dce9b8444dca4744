"""Measures how widely samples are spread, in a way that a few episodes which have diverged cannot spoil."""

import numpy as np
from jaxtyping import Float

from tether.maths.moments import Moments

# The middle 90% of a normal distribution spans this many standard deviations.
_NORMAL_SPAN = 3.3
# A sample counts as at most this many such spans from the median.
_MAX_SPANS = 5
# A spread under this share of a value is only rounding.
_ROUNDING = 1e-9


def spreads(samples: Float[np.ndarray, "n column"], otherwise: Float[np.ndarray, " column"]) -> np.ndarray:
    """Each column's standard deviation, from its quantiles if they differ. For a constant other than 0, its size."""
    low, high = np.quantile(samples, [0.05, 0.95], axis=0)
    result = otherwise
    for candidate in (np.abs(low), samples.std(0), (high - low) / _NORMAL_SPAN):
        result = np.where(candidate > _ROUNDING * np.abs(low), candidate, result)
    return result


def clipped_moments(samples: Float[np.ndarray, "n column"]) -> Moments:
    low, median, high = np.quantile(samples.astype(float), [0.05, 0.5, 0.95], axis=0)
    reach = np.where(high > low, _MAX_SPANS * (high - low), np.inf)
    offsets = np.clip(samples - median, -reach, reach)
    moments = (len(samples), median + offsets.mean(0), offsets.var(0))
    return Moments._make(np.asarray(array, np.float32) for array in moments)
