"""Sums up the scores of several seeds (Agarwal et al. 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_FEWEST_SEEDS, _ENOUGH_SEEDS, _RESAMPLES = 3, 10, 10_000


class Aggregate(NamedTuple):
    """`interval` is a 95% percentile bootstrap. `caution` says why it is missing or not to be trusted."""

    iqm: float | None
    interval: tuple[float, float] | None
    caution: str | None


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Leaves out the lowest and highest quarter, rounded down: of fewer than four values it is the mean."""
    return stats.trim_mean(values, 0.25, axis=axis)


def aggregate(scores: Sequence[float]) -> Aggregate:
    if not scores:
        return Aggregate(None, None, "No run has a final evaluation.")
    # Sorted and seeded, so that the same runs give the same interval in any order.
    values = np.sort(scores)
    iqm = float(interquartile_mean(values))
    if len(values) < _FEWEST_SEEDS:
        return Aggregate(iqm, None, f"Too few seeds for an interval, which needs {_FEWEST_SEEDS}.")
    resamples = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    low, high = np.percentile(interquartile_mean(resamples, axis=1), [2.5, 97.5])
    caution = f"With only {len(values)} seeds the interval is likely too narrow; aim for {_ENOUGH_SEEDS} or more."
    return Aggregate(iqm, (float(low), float(high)), caution if len(values) < _ENOUGH_SEEDS else None)
