"""Puts the rows of a log in order by one clock, without duplicates, and finds where rows are missing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.storage.logs.clocks import DAY, HOUR, Clock

# Rows are consecutive if the time between them is nearer to one sampling period than to none or two.
_TOLERANCE = 0.5
# An interval is regular if it is this near to one, two or three periods. A clock needs this share of such intervals.
_JITTER = 0.25
_REGULAR_SHARE = 0.7
_FEWEST_INTERVALS_TO_JUDGE = 10
# With no clock, a label that returns after longer runs than this may have been used again for another episode.
_LONGEST_INTERLEAVED_RUN = 5


class Rows(NamedTuple):
    """What ordering needs to know of each row of the table."""

    labels: np.ndarray  # a number for each episode label
    exports: np.ndarray  # which of the files that were joined it came from
    ends: np.ndarray  # a flag says that its episode ends here
    good: np.ndarray  # it has not been left out
    values: Sequence[np.ndarray]  # each [row, entry]

    def differ(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether pairs of rows disagree on a reading that both have."""
        different = np.zeros(len(first), bool)
        for column in self.values:
            different |= ((column[first] < column[second]) | (column[first] > column[second])).any(1)
        return different


class Order(NamedTuple):
    """Rows of the table, bad ones included, episode after episode."""

    rows: np.ndarray
    starts: np.ndarray  # marks each of `rows` that begins an episode, by its label or by a restart of the clock
    periods: np.ndarray  # the sampling periods since the row before
    period: float = np.nan
    duplicates: np.ndarray = np.zeros(0, int)
    unplaced: np.ndarray = np.zeros(0, int)  # in the hour that a daylight-saving change repeats, in no clear order
    conflicts: np.ndarray = np.zeros((0, 2), int)  # pairs of different rows at one time
    irregular: np.ndarray = np.zeros(0, int)  # the rows after odd intervals, if there are too many for a clock

    @property
    def gaps(self) -> np.ndarray:
        """Marks each of `rows` that is not one period after the row before."""
        return ~self.starts & (np.abs(self.periods - 1) >= _TOLERANCE)

    @property
    def is_sound(self) -> bool:
        return not len(self.conflicts) and not len(self.irregular)

    @property
    def flaws(self) -> tuple[bool, int]:
        """Less is better."""
        return not self.is_sound, int(self.starts.sum() + self.gaps.sum()) + len(self.conflicts)


def _changes(values: np.ndarray) -> np.ndarray:
    """Marks the first element, and each that differs from the one before."""
    return np.append(True, values[1:] != values[:-1])


def as_written(table_rows: Rows, rows: np.ndarray) -> Order:
    """With no clock the file's order holds, but interleaved episodes are taken apart."""
    labels = table_rows.labels[rows]
    exports = table_rows.exports[rows]
    run_starts = _changes(labels) | _changes(exports)
    run_lengths = np.diff(np.flatnonzero(run_starts), append=len(rows))
    if np.median(run_lengths) > _LONGEST_INTERLEAVED_RUN:
        return Order(rows, run_starts, np.ones(len(rows)))
    grouped = np.lexsort((labels, exports))
    return Order(rows[grouped], _changes(labels[grouped]) | _changes(exports[grouped]), np.ones(len(rows)))


def find_moves(table_rows: Rows, times: np.ndarray) -> np.ndarray:
    """How the clock changes from each row to the next that has the same label, in the file's order."""
    rows = np.flatnonzero(~np.isnan(times))
    rows = rows[np.argsort(table_rows.labels[rows], kind="stable")]
    return np.diff(times[rows])[~_changes(table_rows.labels[rows])[1:]]


def by_clock(table_rows: Rows, clock: Clock) -> Order:
    rows = np.flatnonzero(~np.isnan(clock.times))
    if np.sign(find_moves(table_rows, clock.times)).sum() < 0:
        rows = rows[::-1]
    # From here on, the rows of each label lie together, oldest first as far as the file's own order shows.
    first_seen = np.full(table_rows.labels.max() + 1, len(rows))
    np.minimum.at(first_seen, table_rows.labels[rows], np.arange(len(rows)))
    rows = rows[np.argsort(first_seen[table_rows.labels[rows]], kind="stable")]
    starts = _changes(table_rows.labels[rows])

    times = clock.times[rows]
    unplaced = np.zeros(len(rows), bool)
    if clock.is_time_of_day:
        passes_midnight = ~starts & (np.diff(times, prepend=times[0]) < -DAY / 2)
        times = times + DAY * np.cumsum(passes_midnight)
    if clock.has_dates and clock.is_local:
        times, unplaced = _without_daylight_saving(table_rows, rows, times, starts)

    placed = ~unplaced
    order = _sorted(table_rows, rows[placed], times[placed], np.cumsum(starts)[placed], clock.has_dates)

    # A clock that goes back shows either exports that overlap or a new episode. The reading with fewer flaws holds.
    if _restarts(table_rows, rows, times, starts, clock.has_dates).any():
        repeated = placed & _repeated_by_next_export(table_rows, rows, times)
        new = placed & ~repeated
        starts = _changes(table_rows.labels[rows[new]])
        starts |= _restarts(table_rows, rows[new], times[new], starts, clock.has_dates)
        restarted = _sorted(table_rows, rows[new], times[new], np.cumsum(starts), clock.has_dates)
        if restarted.flaws < order.flaws:
            order = restarted._replace(duplicates=np.append(restarted.duplicates, rows[repeated]))
    return order._replace(unplaced=rows[unplaced])


def _sampling_period(intervals: np.ndarray) -> float:
    """The commonest of the positive intervals, allowing for jitter. Of two that are as common, the shorter."""
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return 1.0
    guesses = np.quantile(intervals, np.linspace(0.1, 0.9, 9), method="lower")
    clusters = (intervals[np.abs(intervals / guess - 1) <= _JITTER] for guess in guesses)
    return float(np.median(max(clusters, key=len)))


def _restarts(table_rows: Rows, rows: np.ndarray, times: np.ndarray, starts: np.ndarray, has_dates: bool) -> np.ndarray:
    """Marks the rows at which the clock may have been set back for a new episode."""
    intervals = np.diff(times, prepend=times[0])
    is_at_origin = times <= times.min() + (1 + _TOLERANCE) * _sampling_period(intervals[~starts])
    follows_end = np.roll(table_rows.ends[rows], 1) & table_rows.differ(rows, np.roll(rows, 1))
    if has_dates:
        return ~starts & follows_end & ((intervals == 0) | ((intervals < 0) & is_at_origin))
    return ~starts & ((follows_end & (intervals <= 0)) | (is_at_origin & (intervals < 0)))


def _repeated_by_next_export(table_rows: Rows, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Marks the rows with which an export begins, if the one before it ended with the very same."""
    repeated = np.zeros(len(rows), bool)
    labels = table_rows.labels[rows]
    for seam in np.flatnonzero(_changes(table_rows.exports[rows]) & ~_changes(labels)):
        earlier = np.flatnonzero((times[:seam] == times[seam]) & (labels[:seam] == labels[seam]))
        earlier = earlier[~table_rows.differ(rows[earlier], np.full(len(earlier), rows[seam]))]
        for start in earlier:
            before = slice(start, seam)
            after = slice(seam, 2 * seam - start)
            if np.array_equal(times[before], times[after]) and not table_rows.differ(rows[before], rows[after]).any():
                repeated[after] = True
                break
    return repeated


def _without_daylight_saving(
    table_rows: Rows, rows: np.ndarray, times: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Undoes each setting back of the clocks. Also marks the rows of a repeated hour that the file does not order.

    Europe, North America, Australia and New Zealand set them back early on a Sunday, in their autumn.
    """
    hours = times // HOUR
    is_sunday = (times // DAY) % 7 == 3  # 1970 began on a Thursday
    months = times.astype("int64").astype("datetime64[s]").astype("datetime64[M]").astype("int64") % 12 + 1
    may_repeat = is_sunday & np.isin(hours % 24, (1, 2, 3)) & np.isin(months, (3, 4, 10, 11))
    episodes = np.cumsum(starts)
    period = _sampling_period(np.diff(times)[~starts[1:]])

    corrected = times.copy()
    unplaced = np.zeros(len(rows), bool)
    for hour in np.unique(hours[may_repeat]):
        inside = np.flatnonzero(hours == hour)
        order = _sorted(table_rows, rows[inside], times[inside], episodes[inside], has_dates=True)
        # In a repeated hour, most times have two rows. A lone conflict is something else.
        is_repeated = 2 * len(order.conflicts) >= len(order.rows)
        goes_on = ~_changes(episodes[inside]) & (np.diff(inside, prepend=-2) == 1)
        intervals = np.diff(times[inside], prepend=0)
        is_set_back = goes_on & (np.abs((intervals + HOUR) / period - 1) < _TOLERANCE)
        is_set_back &= table_rows.differ(rows[inside], rows[inside - 1])
        # Where the rows of the two passes are the same, they are exports that overlap.
        if not is_repeated and (len(order.duplicates) or not is_set_back.any()):
            continue
        stretches = np.cumsum(~goes_on | is_set_back)
        second_pass = np.isin(stretches, stretches[is_set_back])
        corrected[hours > hour] += HOUR
        corrected[inside[second_pass]] += HOUR
        if len(_sorted(table_rows, rows[inside], corrected[inside], episodes[inside], has_dates=True).conflicts):
            unplaced[inside] = True
    return corrected, unplaced


def _sorted(table_rows: Rows, rows: np.ndarray, times: np.ndarray, episodes: np.ndarray, has_dates: bool) -> Order:
    if not len(rows):
        return Order(rows, np.zeros(0, bool), np.zeros(0))
    first_times = np.zeros(episodes.max() + 1)
    if has_dates:
        first_times[:] = np.inf
        np.minimum.at(first_times, episodes, times)
    # Of the rows at one time, a good one with the most readings comes first, and is the one that is kept.
    missing = np.sum([np.isnan(column[rows]).sum(1) for column in table_rows.values], 0)
    by_time = np.lexsort((rows, missing, ~table_rows.good[rows], times, episodes, first_times[episodes]))
    rows = rows[by_time]
    times = times[by_time]
    starts = _changes(episodes[by_time])

    is_first = starts | _changes(times)
    firsts = rows[is_first][np.cumsum(is_first) - 1]
    pairs = np.column_stack([firsts, rows])[~is_first & table_rows.good[rows]]
    is_conflict = table_rows.differ(pairs[:, 0], pairs[:, 1])

    rows = rows[is_first]
    starts = starts[is_first]
    intervals = np.diff(times[is_first], prepend=times[0])
    within_episode = ~starts & ~np.roll(table_rows.ends[rows], 1)
    period = _sampling_period(intervals[within_episode])
    periods = intervals / period
    is_odd = within_episode & (np.abs(periods - np.clip(np.round(periods), 1, 3)) > _JITTER)
    judged = within_episode.sum()
    is_irregular = judged >= _FEWEST_INTERVALS_TO_JUDGE and is_odd.sum() > (1 - _REGULAR_SHARE) * judged
    return Order(
        rows=rows,
        starts=starts,
        periods=periods,
        period=period if judged else np.nan,
        duplicates=pairs[~is_conflict, 1],
        conflicts=pairs[is_conflict],
        irregular=rows[is_odd & is_irregular],
    )
