"""One-sided confidence bounds for a sample whose size was fixed in advance. Each fails with probability `risk`."""

import math

import numpy as np
import scipy
from jaxtyping import Float

# Bounds have 95% confidence unless the caller says otherwise.
RISK = 0.05


def upper_share(hits: float, count: float, risk: float = RISK) -> float:
    """The exact upper bound on a probability, from `hits` in `count` trials (Clopper and Pearson 1934)."""
    if hits >= count:
        return 1.0
    return float(scipy.special.betaincinv(hits + 1, count - hits, 1 - risk))


def lower_share(hits: float, count: float, risk: float = RISK) -> float:
    """The exact lower bound on a probability, from `hits` in `count` trials."""
    return 1 - upper_share(count - hits, count, risk)


def required_trials_without_hit(share: float, risk: float = RISK) -> int:
    """How many trials without a hit it takes to bring `upper_share` down to `share`."""
    return math.ceil(math.log(risk) / math.log1p(-share))


def student_margin(samples: Float[np.ndarray, " sample"], risk: float = RISK) -> float:
    """The distance from the sample mean to Student's t bound, which is exact only for normal samples."""
    count = len(samples)
    if count < 2:
        return math.inf
    standard_error = samples.std(ddof=1) / math.sqrt(count)
    return float(scipy.special.stdtrit(count - 1, 1 - risk) * standard_error)
