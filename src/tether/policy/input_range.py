"""The bounds beyond which an observation is far outside all that training saw, as the reading of a failed sensor is."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tether.expressions.affine import affine_form
from tether.policy.networks import Normaliser
from tether.settings import Pairs
from tether.spaces import Entries

# An entry is far outside once it is this many times the width of its range in training beyond that range.
_WIDTHS = 2
# The range of an entry that never varied, or that `track` reads, counts as at least this share of its size.
_MIN_RELATIVE_WIDTH = 0.25
# Where only the normaliser's statistics are known, training is taken to have seen this many standard deviations.
_SEEN_DEVIATIONS = 4
_LARGEST = float(np.finfo(np.float32).max)


def widened(seen: Any, observed: Float[np.ndarray, "row entry"]) -> list[list[float]]:
    """The lowest and the highest value of each entry, from those that were `seen` before, if any, and some more."""
    rows = np.vstack([*seen, observed])
    return [rows.min(0).tolist(), rows.max(0).tolist()]


class InputRange(NamedTuple):
    """A bound below and a bound above for each of the real numbers of an observation."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @staticmethod
    def around(seen: Any, entries: Entries, track: Pairs) -> "InputRange":
        """`seen` has the lowest and the highest value of each entry. If it is empty, nothing is outside."""
        if not (len(seen) and entries.size):
            return InputRange((-_LARGEST,) * entries.size, (_LARGEST,) * entries.size)
        low, high = np.array(seen, float)
        is_tracked = affine_form([formula for pair in track for formula in pair], entries, "track")[0].any(1)
        least_widths = _MIN_RELATIVE_WIDTH * np.maximum(np.abs(low), np.abs(high))
        widths = np.where(is_tracked | (low == high), np.maximum(high - low, least_widths), high - low)
        margins = _WIDTHS * np.where(widths > 0, widths, 1)
        bounds = np.clip([low - margins, high + margins], -_LARGEST, _LARGEST).astype(np.float32)
        return InputRange._make(tuple(row) for row in bounds.tolist())

    @staticmethod
    def of_normaliser(normaliser: Normaliser, entries: Entries, track: Pairs) -> "InputRange":
        """An estimate, for a policy whose training kept no range."""
        statistics = [normaliser.moments[index] for index in entries.indices]
        fitted = [moments for moments in statistics if moments and moments.total > 0]
        if not fitted or len(fitted) < len(statistics):
            return InputRange.around((), entries, track)
        means = np.concatenate([np.ravel(moments.mean) for moments in fitted])
        reaches = _SEEN_DEVIATIONS * np.concatenate([np.ravel(moments.variance) for moments in fitted]) ** 0.5
        return InputRange.around([means - reaches, means + reaches], entries, track)

    def is_outside(self, vector: Float[Any, "*batch entry"]) -> Bool[Any, "*batch entry"]:
        """Takes NumPy and JAX arrays alike."""
        return (vector < np.array(self.low, np.float32)) | (vector > np.array(self.high, np.float32))

    def usual_values(self, shares: Float[np.ndarray, "*batch entry"]) -> np.ndarray:
        """Values that training saw, from the lowest for a share of 0 to the highest for 1."""
        low, high = np.array(self)
        return np.where(high < _LARGEST, low + (high - low) * (_WIDTHS + shares) / (1 + 2 * _WIDTHS), shares)
