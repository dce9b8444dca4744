"""One-sided confidence bounds on a mean, for samples that may be skewed or mostly zero."""

import numpy as np
from scipy import special

CONFIDENCE = 0.95


def upper_bound(samples: np.ndarray) -> float:
    """The larger of Student's bound and a Bayesian bootstrap that imagines one sample worse than any seen.

    A skewed sample misleads when it has missed the tail. The imagined sample, three times as far above the mean
    as the worst is, stands in for that tail. On samples of zeros and ones, placing it at 1 would give the
    Clopper-Pearson bound; further out is more cautious.
    """
    count = len(samples)
    if count < 2:
        return np.inf
    student = samples.mean() + special.stdtrit(count - 1, CONFIDENCE) * samples.std(ddof=1) / np.sqrt(count)
    return float(max(student, _bootstrap_quantile(np.append(samples, 3 * samples.max() - 2 * samples.mean()))))


def lower_bound(samples: np.ndarray) -> float:
    return -upper_bound(-samples)


def _bootstrap_quantile(samples: np.ndarray) -> float:
    """Of a mean with flat Dirichlet weights, from its exact first three moments (Pearson's type III)."""
    count, offsets = len(samples), samples - samples.mean()
    spread = np.sqrt((offsets**2).mean() / (count + 1))
    if spread == 0:
        return float(samples.mean())
    skew = 2 * ((offsets / spread) ** 3).mean() / ((count + 1) * (count + 2))
    if skew < 1e-3:
        return float(samples.mean() + special.ndtri(CONFIDENCE) * spread)
    shape = 4 / skew**2
    return float(samples.mean() + spread * (special.gammaincinv(shape, CONFIDENCE) - shape) / np.sqrt(shape))
