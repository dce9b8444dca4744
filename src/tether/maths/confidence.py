"""One-sided confidence bounds on a share, and on a mean whose samples may be skewed. Each errs with chance `risk`."""

import math

import numpy as np
from scipy import special

RISK = 0.05


def upper_share(hits: float, count: float, risk: float = RISK) -> float:
    """The exact binomial bound (Clopper and Pearson 1934)."""
    return 1.0 if hits >= count else float(special.betaincinv(hits + 1, count - hits, 1 - risk))


def lower_share(hits: float, count: float, risk: float = RISK) -> float:
    return 1 - upper_share(count - hits, count, risk)


def clean_count(share: float, risk: float = RISK) -> int:
    """How many samples with no hit bring `upper_share` down to `share`."""
    return math.ceil(math.log(risk) / math.log1p(-share))


def upper_bound(samples: np.ndarray, risk: float = RISK) -> float:
    """The larger of Student's bound and a Bayesian bootstrap that imagines one sample worse than any seen.

    A skewed sample misleads when it has missed the tail. The imagined sample, three times as far above the mean
    as the worst is, stands in for that tail. On samples of zeros and ones, placing it at 1 would give the
    Clopper-Pearson bound; further out is more cautious.
    """
    count = len(samples)
    if count < 2:
        return np.inf
    student = samples.mean() + special.stdtrit(count - 1, 1 - risk) * samples.std(ddof=1) / np.sqrt(count)
    imagined = 3 * samples.max() - 2 * samples.mean()
    return float(max(student, _bootstrap_quantile(np.append(samples, imagined), 1 - risk)))


def lower_bound(samples: np.ndarray, risk: float = RISK) -> float:
    return -upper_bound(-samples, risk)


def _bootstrap_quantile(samples: np.ndarray, level: float) -> float:
    """Of a mean with flat Dirichlet weights, from its exact first three moments (Pearson's type III)."""
    count, offsets = len(samples), samples - samples.mean()
    spread = np.sqrt((offsets**2).mean() / (count + 1))
    if spread == 0:
        return float(samples.mean())
    skew = 2 * ((offsets / spread) ** 3).mean() / ((count + 1) * (count + 2))
    if skew < 1e-3:
        return float(samples.mean() + special.ndtri(level) * spread)
    shape = 4 / skew**2
    return float(samples.mean() + spread * (special.gammaincinv(shape, level) - shape) / np.sqrt(shape))
