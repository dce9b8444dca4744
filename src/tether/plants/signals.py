"""A plant's set-points and disturbances. However one is given, it becomes a table that is linear between its points.

A table's times are counted in steps. A jump is two points at one time, and the later of them holds at that time.
"""

import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError, in_user_code
from tether.plants.quantities import Range, in_steps, is_sequence, number, number_or_range

# A function of time is tabulated to within this share of its range.
_FUNCTION_TOLERANCE = 1e-5
# It is compared with a straight line at these shares of an interval. They are irrational, so no period hides from both.
_PROBED_SHARES = (0.382, 0.707)
# A change within this many steps is taken for a jump.
_JUMP_STEPS = 1e-7
_MAX_POINTS = 1_000_000
# In a table up to this long, comparing all the times is quicker than a binary search.
_SHORT_TABLE = 64


@dataclass(frozen=True)
class Steps:
    """A signal of a `Plant` that changes to a new random level from time to time, as a set-point or a load does.

    Each level is drawn uniformly, the first too. A change begins at the control step that is nearest to its time.

    Args:
        low: The lowest level.
        high: The highest level.
        every: The time between changes. Give a range, such as `(50, 150)`, to draw that afresh for each change.
        ramp: The time that a change takes. With 0, the signal jumps.
    """

    low: float
    high: float
    every: float | tuple[float, float]
    ramp: float = 0.0


class Piece(NamedTuple):
    """A signal from some time until its next point."""

    value: Any
    slope: Any  # per step
    end: Any


class Table(NamedTuple):
    """Its first time is at most 0, and its last is after the episode's end."""

    times: Any
    values: Any

    def piece_at(self, now: Any, xp: Any) -> Piece:
        times = xp.asarray(self.times)
        values = xp.asarray(self.values)
        later = (times <= now).sum() if len(times) <= _SHORT_TABLE else xp.searchsorted(times, now, side="right")
        later = xp.minimum(later, len(times) - 1)
        slope = (values[later] - values[later - 1]) / (times[later] - times[later - 1])
        return Piece(value=values[later - 1] + slope * (now - times[later - 1]), slope=slope, end=times[later])


class Signal(NamedTuple):
    """A signal that is the same in every episode has a `table`. Any other has `levels`, and is drawn."""

    range: Range
    table: Table | None = None
    levels: int = 0  # the most that an episode can have
    intervals: Range = Range(0, 0)  # between changes, in steps
    ramp: float = 0.0  # in steps

    @property
    def is_held(self) -> bool:
        """Whether it is constant within each step."""
        if self.table is None:
            return not self.ramp
        times, values = self.table
        changes = np.diff(values) != 0
        return not (np.diff(times)[changes].any() or (times[1:][changes] % 1).any())

    def drawn(self, shares: Any, steps: int, xp: Any) -> Table:
        """The table of one episode, from `2 * levels` numbers between 0 and 1."""
        level_shares, interval_shares = shares.reshape(2, self.levels)
        change_times = xp.floor(xp.cumsum(self.intervals.at(interval_shares[1:])) + 0.5)
        # No action would follow a change at the episode's end.
        change_times = xp.where(change_times < steps, change_times, steps + 1)
        # Each level holds from the end of the ramp that leads to it, until the next change.
        starts = xp.concatenate([xp.zeros(1), change_times + self.ramp])
        ends = xp.maximum(starts, xp.append(change_times, steps + 2 + self.ramp))
        return Table(xp.stack([starts, ends], 1).ravel(), xp.repeat(self.range.at(level_shares), 2))


def signal_of(given: Any, name: str, dt: float, steps: int) -> Signal:
    what = f"the signal {name}"
    if isinstance(given, Steps):
        return _random_steps(given, what, dt, steps)
    if callable(given):
        return _fixed(*_tabulated(given, what, dt, steps), steps)
    if hasattr(given, "to_numpy") and hasattr(given, "index"):
        # A pandas series has its times as its index.
        if dt != 1 and np.array_equal(given.index, np.arange(len(given))):
            raise TetherError(
                f"the index of {what} counts 0, 1, 2, which may be times or steps. For a value at each step, give its "
                ".to_numpy(). For times, give (times, values)."
            )
        given = (given.index.to_numpy(), given.to_numpy())
    if is_sequence(given) and len(given) == 2 and all(map(is_sequence, given)):
        return _fixed(*_series(given[0], given[1], what, dt, steps), steps)
    if is_sequence(given) and len(given) != 2:
        times, values = _series(dt * np.arange(len(given)), given, what, dt, steps)
        return _fixed(np.repeat(times, 2)[1:], np.repeat(values, 2)[:-1], steps)
    return Signal(number_or_range(given, what), levels=1)


def _fixed(times: np.ndarray, values: np.ndarray, steps: int) -> Signal:
    table = Table(np.append(times, max(times[-1], steps) + 1), np.append(values, values[-1]))
    return Signal(Range(float(values.min()), float(values.max())), table)


def _random_steps(given: Steps, what: str, dt: float, steps: int) -> Signal:
    levels = number_or_range((given.low, given.high), what)
    every = number_or_range(given.every, f"`every` of {what}")
    intervals = Range(*in_steps(every, dt).tolist())
    ramp = float(in_steps(number(given.ramp, f"`ramp` of {what}"), dt))
    if intervals.low < 1:
        raise TetherError(f"{what} changes every {every.low:g}, which is less than dt, {dt:g}.")
    if not 0 <= ramp <= intervals.low:
        raise TetherError(f"`ramp` of {what} must be between 0 and the time between changes, {every.low:g}.")
    return Signal(levels, levels=math.ceil(steps / intervals.low), intervals=intervals, ramp=ramp)


def _series(given_times: Any, given_values: Any, what: str, dt: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    times, values = np.asarray(given_times), np.asarray(given_values)
    if any(array.ndim != 1 or array.dtype.kind not in "biuf" for array in (times, values)):
        raise TetherError(f"{what} must have plain numbers as its values, and as its times from the episode's start.")
    if len(times) != len(values) or not len(times):
        raise TetherError(f"{what} has {len(times):,} times and {len(values):,} values. Give a value for each time.")
    times, values = times.astype(float), values.astype(float)
    is_bad = ~np.isfinite(times + values)
    if is_bad.any():
        raise TetherError(f"{what} is {values[is_bad][0]} at time {times[is_bad][0]:g}. Fill that in, or leave it out.")
    if (np.diff(times) < 0).any():
        raise TetherError(f"the times of {what} go backwards after {times[np.argmax(np.diff(times) < 0)]:g}.")
    step_times = in_steps(times, dt)
    if step_times[0] > 0 or step_times[-1] < steps - 1:
        raise TetherError(
            f"{what} covers the times {times[0]:g} to {times[-1]:g}, but an episode goes from 0 to {steps * dt:g}. "
            "Extend it, or lower duration."
        )
    return step_times, values


def _tabulated(function: Callable[[float], Any], what: str, dt: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample the function at each step, and then halve each interval in which it is not yet a straight line."""

    def value_at(time: float) -> float:
        return number(function(time * dt), f"{what} at time {time * dt:g}")

    # A function that is written with jax.numpy would otherwise be rounded to single precision.
    precision = sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else contextlib.nullcontext()
    with in_user_code(f"{what} failed"), precision:
        pending = [(float(step), value_at(step)) for step in range(steps, -1, -1)]
        if any(value_at(time) != value for time, value in pending):
            raise TetherError(f"{what} differs when it is called again for the same time. For chance, use Steps.")
        probes = [value_at(step + _PROBED_SHARES[0]) for step in range(steps)]
        tolerance = _FUNCTION_TOLERANCE * np.ptp(probes + [value for _, value in pending])

        points = [pending.pop()]
        while pending:
            start, first = points[-1]
            end, last = pending[-1]
            errors = [value_at(start + at * (end - start)) - first - at * (last - first) for at in _PROBED_SHARES]
            if max(map(abs, errors)) <= tolerance:
                points.append(pending.pop())
            elif end - start < _JUMP_STEPS:
                points += [(end, first), pending.pop()]
            else:
                pending.append(((start + end) / 2, value_at((start + end) / 2)))
            if len(points) > _MAX_POINTS:
                raise TetherError(f"{what} needs over {_MAX_POINTS:,} points. Give a smoother function.")

    times, values = np.transpose(points)
    is_needless = np.zeros(len(times), bool)
    is_needless[1:-1] = (values[:-2] == values[1:-1]) & (values[1:-1] == values[2:])
    return times[~is_needless], values[~is_needless]
