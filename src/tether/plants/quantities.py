"""Reads the numbers and the ranges that a plant is given."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError

# A time within this many steps of a whole step is taken to be that step, since 0.3 / 0.1 is not exactly 3.
_STEP_ROUNDING = 1e-6


class Range(NamedTuple):
    """The interval from which each episode draws a value. A fixed number has equal ends."""

    low: float
    high: float

    def at(self, share: Any) -> Any:
        return self.low + share * (self.high - self.low)


def number(value: Any, what: str) -> float:
    """`what` names the value in an error."""
    if not isinstance(value, str | bytes) and np.ndim(value) == 0:
        with contextlib.suppress(TypeError):
            if math.isfinite(value):
                return float(value)
    raise TetherError(f"{what} must be a finite number, not {value!r:.60}.")


def positive_number(value: Any, what: str) -> float:
    result = number(value, what)
    if result <= 0:
        raise TetherError(f"{what} must be above 0, not {result:g}.")
    return result


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def number_or_range(value: Any, what: str) -> Range:
    if not is_sequence(value):
        return Range(number(value, what), number(value, what))
    if len(value) != 2:
        raise TetherError(f"{what} must be a number, or a range such as (0.5, 1.5), not {value!r:.60}.")
    low, high = (number(end, f"each end of {what}") for end in value)
    if low > high:
        raise TetherError(f"{what} has the empty range ({low:g}, {high:g}). Give its lower end first.")
    return Range(low, high)


def in_steps(time: Any, dt: float) -> Any:
    steps = np.divide(time, dt)
    return np.where(np.abs(steps - np.round(steps)) < _STEP_ROUNDING, np.round(steps), steps)[()]
