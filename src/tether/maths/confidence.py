"""One-sided confidence bounds for a sample whose size was fixed in advance. Each is wrong with chance `risk`."""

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


def student_margin(samples: np.ndarray, risk: float = RISK) -> float:
    """How far Student's bound lies from the samples' mean. It is exact only for normal samples."""
    count = len(samples)
    if count < 2:
        return math.inf
    standard_error = samples.std(ddof=1) / math.sqrt(count)
    return float(special.stdtrit(count - 1, 1 - risk) * standard_error)
