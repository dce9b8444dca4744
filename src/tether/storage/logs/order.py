"""Puts the rows of a log in order by one clock, removes duplicates, and finds where rows are missing.

In this module, `rows` is an array of indices into the table. Any array that is passed beside it, such as `times` or
`starts`, has an element for each of those rows. A row's label is the value in its `episode` column.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.storage.logs.clocks import Clock
from tether.storage.logs.timestamps import DAY, HOUR

# Two rows are consecutive if the time between them is nearer to one sampling period than to none or to two.
_PERIOD_TOLERANCE = 0.5
# An interval is regular if `abs(interval / period - n)` is at most this, for n = 1, 2 or 3.
_MAX_JITTER = 0.25
# A clock with enough intervals to test is refused if under this share of them are regular.
_MIN_REGULAR_SHARE = 0.7
_MIN_INTERVALS_TO_TEST = 10
# Without a clock, episodes count as interleaved if the median run of rows with one label is at most this long. After
# longer runs, a label that returns may have been reused for another episode.
_MAX_INTERLEAVED_RUN = 5


class RowFacts(NamedTuple):
    """What ordering needs to know about each row of the table."""

    labels: np.ndarray  # the row's episode label, as a number
    file_numbers: np.ndarray  # if several files were joined together, which of them the row came from
    ends_episode: np.ndarray  # a flag says that the row is the last of its episode
    is_kept: np.ndarray  # the row has not been left out
    readings: Sequence[np.ndarray]  # `[row, entry]` for each numeric column

    def differ(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Marks the pairs of rows that disagree on a reading that both have."""
        is_different = np.zeros(len(rows), bool)
        for readings in self.readings:
            # Unlike `!=`, these comparisons are false where either reading is NaN.
            is_different |= ((readings[rows] < readings[other_rows]) | (readings[rows] > readings[other_rows])).any(1)
        return is_different


class Order(NamedTuple):
    """The table's rows in order of time, one episode after another. Rows with bad readings are still among them."""

    rows: np.ndarray
    starts: np.ndarray  # marks each of `rows` that begins an episode, by its label or by a restart of the clock
    periods: np.ndarray  # for each of `rows`, the number of sampling periods since the row before
    period: float = np.nan  # the sampling period, in the clock's unit
    duplicates: np.ndarray = np.zeros(0, int)  # the rows that were removed because they repeat another
    unplaced: np.ndarray = np.zeros(0, int)  # the rows that may be in either pass of an hour that repeats in autumn
    conflicts: np.ndarray = np.zeros((0, 2), int)  # the pairs of rows that have one time but different readings
    irregular: np.ndarray = np.zeros(0, int)  # the rows after irregular intervals, if there are too many for a clock

    @property
    def gaps(self) -> np.ndarray:
        """Marks each of `rows` that is not one period after the row before."""
        return ~self.starts & (np.abs(self.periods - 1) >= _PERIOD_TOLERANCE)

    @property
    def is_valid(self) -> bool:
        return not len(self.conflicts) and not len(self.irregular)

    @property
    def flaws(self) -> tuple[bool, int]:
        """A key for choosing between orders. Less is better: valid first, then fewest starts, gaps and conflicts."""
        break_count = int(self.starts.sum() + self.gaps.sum())
        return not self.is_valid, break_count + len(self.conflicts)


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Marks the first element, and each element that differs from the one before."""
    return np.append(True, values[1:] != values[:-1])


def order_as_written(facts: RowFacts, rows: np.ndarray) -> Order:
    """Keep the file's own order, for a log without a clock. Episodes whose rows are interleaved are separated."""
    labels = facts.labels[rows]
    file_numbers = facts.file_numbers[rows]
    starts = _run_starts(labels) | _run_starts(file_numbers)
    run_lengths = np.diff(np.flatnonzero(starts), append=len(rows))
    if np.median(run_lengths) <= _MAX_INTERLEAVED_RUN:
        by_episode = np.lexsort((labels, file_numbers))
        rows = rows[by_episode]
        starts = _run_starts(labels[by_episode]) | _run_starts(file_numbers[by_episode])
    return Order(rows=rows, starts=starts, periods=np.ones(len(rows)))


def clock_increments(facts: RowFacts, clock: Clock) -> np.ndarray:
    """How the clock changes from each row to the next row with the same label, in the file's order."""
    rows = np.flatnonzero(~np.isnan(clock.times))
    rows = rows[np.argsort(facts.labels[rows], kind="stable")]
    has_same_label = ~_run_starts(facts.labels[rows])[1:]
    return np.diff(clock.times[rows])[has_same_label]


def order_by_clock(facts: RowFacts, clock: Clock) -> Order:
    """Order the rows that have a time."""
    rows = _group_by_label(facts, clock)
    starts = _run_starts(facts.labels[rows])
    times = clock.times[rows]
    if clock.is_time_of_day:
        passes_midnight = ~starts & (np.diff(times, prepend=times[0]) < -DAY / 2)
        times = times + DAY * np.cumsum(passes_midnight)
    is_unplaced = np.zeros(len(rows), bool)
    if clock.has_dates and clock.is_local:
        times, is_unplaced = _undo_daylight_saving(facts, rows, times, starts)

    is_placed = ~is_unplaced
    episodes = np.cumsum(starts)
    order = _sort(facts, rows[is_placed], times[is_placed], episodes[is_placed], clock.has_dates)

    # A clock that goes back shows either that two files overlap, as the order above assumes, or that a new episode
    # starts. The interpretation with fewer flaws is taken.
    if _clock_restarts(facts, rows, times, starts, clock.has_dates).any():
        is_overlap = is_placed & _overlaps_previous_file(facts, rows, times)
        is_new = is_placed & ~is_overlap
        with_restarts = _sort_with_restarts(facts, rows[is_new], times[is_new], clock.has_dates)
        if with_restarts.flaws < order.flaws:
            order = with_restarts._replace(duplicates=np.append(with_restarts.duplicates, rows[is_overlap]))
    return order._replace(unplaced=rows[is_unplaced])


def _group_by_label(facts: RowFacts, clock: Clock) -> np.ndarray:
    """The rows that have a time, grouped by label, and oldest first as far as the file's order shows."""
    rows = np.flatnonzero(~np.isnan(clock.times))
    is_newest_first = np.sign(clock_increments(facts, clock)).sum() < 0
    if is_newest_first:
        rows = rows[::-1]
    first_position_of_label = np.full(facts.labels.max() + 1, len(rows))
    np.minimum.at(first_position_of_label, facts.labels[rows], np.arange(len(rows)))
    return rows[np.argsort(first_position_of_label[facts.labels[rows]], kind="stable")]


def _sampling_period(intervals: np.ndarray) -> float:
    """The commonest of the positive intervals, allowing for jitter. If two are equally common, the shorter is taken."""
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return 1.0
    guesses = np.quantile(intervals, np.linspace(0.1, 0.9, 9), method="lower")
    clusters = (intervals[np.abs(intervals / guess - 1) <= _MAX_JITTER] for guess in guesses)
    return float(np.median(max(clusters, key=len)))


def _clock_restarts(
    facts: RowFacts, rows: np.ndarray, times: np.ndarray, starts: np.ndarray, has_dates: bool
) -> np.ndarray:
    """Marks the rows at which the clock may have been reset for a new episode that has the same label."""
    intervals = np.diff(times, prepend=times[0])
    is_near_first_time = times <= times.min() + (1 + _PERIOD_TOLERANCE) * _sampling_period(intervals[~starts])
    returns_to_first_time = (intervals < 0) & is_near_first_time
    # A row that merely repeats the last row of an episode does not begin a new one.
    follows_episode_end = np.roll(facts.ends_episode[rows], 1) & facts.differ(rows, np.roll(rows, 1))
    if has_dates:
        # Dates are seldom reset, so the episode must have ended, and the time must also stand still or start again.
        return ~starts & follows_episode_end & ((intervals == 0) | returns_to_first_time)
    return ~starts & ((follows_episode_end & (intervals <= 0)) | returns_to_first_time)


def _sort_with_restarts(facts: RowFacts, rows: np.ndarray, times: np.ndarray, has_dates: bool) -> Order:
    """Sort the rows, taking each restart of the clock for the start of an episode."""
    starts = _run_starts(facts.labels[rows])
    starts |= _clock_restarts(facts, rows, times, starts, has_dates)
    return _sort(facts, rows, times, np.cumsum(starts), has_dates)


def _overlaps_previous_file(facts: RowFacts, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Marks the rows at the start of each joined file that exactly repeat the end of the file before it."""
    is_overlap = np.zeros(len(rows), bool)
    labels = facts.labels[rows]
    joins = np.flatnonzero(_run_starts(facts.file_numbers[rows]) & ~_run_starts(labels))
    for join in joins:
        # The overlap must begin at an earlier row that equals the first row after the join.
        same_time = np.flatnonzero((times[:join] == times[join]) & (labels[:join] == labels[join]))
        same_row = same_time[~facts.differ(rows[same_time], np.full(len(same_time), rows[join]))]
        for start in same_row:
            before = slice(start, join)
            after = slice(join, join + (join - start))
            if np.array_equal(times[before], times[after]) and not facts.differ(rows[before], rows[after]).any():
                is_overlap[after] = True
                break
    return is_overlap


def _may_be_in_repeated_hour(times: np.ndarray) -> np.ndarray:
    """Marks the times early on an autumn Sunday, when Europe, North America and Australasia set their clocks back."""
    is_sunday = (times // DAY) % 7 == 3  # 1970 began on a Thursday.
    hours_of_day = (times // HOUR) % 24
    months_since_1970 = times.astype("int64").astype("datetime64[s]").astype("datetime64[M]").astype("int64")
    months = months_since_1970 % 12 + 1
    return is_sunday & np.isin(hours_of_day, (1, 2, 3)) & np.isin(months, (3, 4, 10, 11))


def _undo_daylight_saving(
    facts: RowFacts, rows: np.ndarray, times: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add an hour to every time that comes after the clocks were set back.

    Returns:
        The corrected times, and a mask of the rows in a repeated hour whose two passes the file's order does not tell
        apart.
    """
    hours = times // HOUR
    episodes = np.cumsum(starts)
    period = _sampling_period(np.diff(times)[~starts[1:]])

    corrected = times.copy()
    is_unplaced = np.zeros(len(rows), bool)
    for hour in np.unique(hours[_may_be_in_repeated_hour(times)]):
        in_hour = np.flatnonzero(hours == hour)
        # Where the clocks are set back, the interval between consecutive rows is about `period - HOUR`.
        follows_previous = ~_run_starts(episodes[in_hour]) & (np.diff(in_hour, prepend=-2) == 1)
        intervals = np.diff(times[in_hour], prepend=0)
        is_set_back = follows_previous & (np.abs((intervals + HOUR) / period - 1) < _PERIOD_TOLERANCE)
        is_set_back &= facts.differ(rows[in_hour], rows[in_hour - 1])

        order = _sort(facts, rows[in_hour], times[in_hour], episodes[in_hour], has_dates=True)
        # In a repeated hour, most times have two different rows. A single conflict has some other cause.
        most_times_conflict = len(order.conflicts) >= len(order.rows) / 2
        # If the two passes have identical rows, they come from files that overlap, and the clocks did not change.
        is_seen_set_back = is_set_back.any() and not len(order.duplicates)
        if not most_times_conflict and not is_seen_set_back:
            continue

        run_numbers = np.cumsum(~follows_previous | is_set_back)
        is_second_pass = np.isin(run_numbers, run_numbers[is_set_back])
        corrected[hours > hour] += HOUR
        corrected[in_hour[is_second_pass]] += HOUR
        corrected_order = _sort(facts, rows[in_hour], corrected[in_hour], episodes[in_hour], has_dates=True)
        if len(corrected_order.conflicts):
            is_unplaced[in_hour] = True
    return corrected, is_unplaced


def _sort(facts: RowFacts, rows: np.ndarray, times: np.ndarray, episodes: np.ndarray, has_dates: bool) -> Order:
    """Sort the rows by episode and time, keep one row for each time, and measure the intervals between them."""
    if not len(rows):
        return Order(rows=rows, starts=np.zeros(0, bool), periods=np.zeros(0))
    permutation = _sorting_permutation(facts, rows, times, episodes, has_dates)
    rows = rows[permutation]
    times = times[permutation]
    starts = _run_starts(episodes[permutation])

    # Each later row at the same time is paired with the first. It is either a duplicate or in conflict with the first.
    is_first_at_time = starts | _run_starts(times)
    first_row_at_time = rows[is_first_at_time][np.cumsum(is_first_at_time) - 1]
    pairs = np.column_stack([first_row_at_time, rows])[~is_first_at_time & facts.is_kept[rows]]
    is_conflict = facts.differ(pairs[:, 0], pairs[:, 1])

    rows = rows[is_first_at_time]
    starts = starts[is_first_at_time]
    intervals = np.diff(times[is_first_at_time], prepend=times[0])
    is_within_episode = ~starts & ~np.roll(facts.ends_episode[rows], 1)
    period = _sampling_period(intervals[is_within_episode])
    periods = intervals / period

    jitter = np.abs(periods - np.clip(np.round(periods), 1, 3))
    is_irregular = is_within_episode & (jitter > _MAX_JITTER)
    interval_count = is_within_episode.sum()
    max_irregular = (1 - _MIN_REGULAR_SHARE) * interval_count
    is_too_irregular = interval_count >= _MIN_INTERVALS_TO_TEST and is_irregular.sum() > max_irregular
    return Order(
        rows=rows,
        starts=starts,
        periods=periods,
        period=period if interval_count else np.nan,
        duplicates=pairs[~is_conflict, 1],
        conflicts=pairs[is_conflict],
        irregular=rows[is_irregular] if is_too_irregular else np.zeros(0, int),
    )


def _sorting_permutation(
    facts: RowFacts, rows: np.ndarray, times: np.ndarray, episodes: np.ndarray, has_dates: bool
) -> np.ndarray:
    # With dates, episodes are sorted by when they began. Without dates, they keep their order.
    episode_start_times = np.zeros(episodes.max() + 1)
    if has_dates:
        episode_start_times[:] = np.inf
        np.minimum.at(episode_start_times, episodes, times)
    # Only the first row at each time is used, so rows that are kept come first, and then those with the most readings.
    is_left_out = ~facts.is_kept[rows]
    missing_counts = np.sum([np.isnan(readings[rows]).sum(1) for readings in facts.readings], 0)
    # `lexsort` sorts by its last key first.
    return np.lexsort((rows, missing_counts, is_left_out, times, episodes, episode_start_times[episodes]))
