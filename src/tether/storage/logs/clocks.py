"""Finds the columns of a log that tell when each row was taken, and reads them as numbers."""

import re
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError
from tether.storage.logs import timestamps
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, matches, words_of
from tether.storage.logs.timestamps import DAY, DAY_FIRST, MONTH_FIRST

# A column is named as a clock if its name has only words from the sets below.
_DATE_WORDS = {"date", "datum", "fecha"}
_TIME_WORDS = {
    *("time", "times", "timestamp", "timestamps", "datetime", "elapsed"),
    *("eventtime", "localtime", "unixtime", "elapsedtime"),
    *("zeit", "uhrzeit", "zeitstempel", "heure", "hora"),
}
# The words in the next two sets may name something else, such as a recipe's step or a step size. Such a column is a
# clock only if its values advance as a clock's do.
_POSSIBLE_TIME_WORDS = {"t", "ts", "epoch", "unix", "utc", "seconds", "sec", "secs", "minutes", "hours"}
_COUNTER_WORDS = {"step", "steps", "timestep", "timesteps", "tick", "sample", "frame"}
_CLOCK_WORDS = _DATE_WORDS | _TIME_WORDS | _POSSIBLE_TIME_WORDS | _COUNTER_WORDS
# These words are allowed in a clock's name, but do not make a column a clock.
_FILLER_WORDS = {
    *("stamp", "local", "gmt", "sim", "simulation", "episode", "event", "log", "source", "global"),
    *("of", "day", "in", "and"),
    *("s", "ms", "us", "ns", "min", "h", "iso", "excel", "serial"),
    *("number", "no", "index", "id"),
}

# A column with any other name is a clock if most of its first cells look like a time or a date.
_LOOKS_LIKE_TIMESTAMP = r".*\d:\d\d.*|\d{1,4}([-/.])\w{1,3}\1\d{2,4}"
_SAMPLED_CELLS = 100
# Such as 20240301 and 20240301143000.
_COMPACT_TIMESTAMP = r"20\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d([0-5]\d){1,2})?"

# A spreadsheet stores a date as a serial number, which counts days from the end of 1899.
_SERIAL_OF_1970 = 25569
_SERIAL_OF_2000 = 36526
_SERIAL_OF_2100 = 73051
# A number is taken for a Unix time if it falls between the years 2001 and 2096.
_MIN_UNIX_SECONDS = 1e9
_MAX_UNIX_SECONDS = 4e9


class Clock(NamedTuple):
    """One interpretation of a time column, or of a date column together with a time column."""

    columns: tuple[int, ...]
    times: np.ndarray  # one for each row of the table; NaN where a row has none
    in_seconds: bool = False  # otherwise the times are in the column's own unit
    has_dates: bool = False  # the times count from 1970
    is_local: bool = False  # the times are a wall clock's, so the end of daylight saving repeats an hour
    is_time_of_day: bool = False  # the times start again at each midnight
    date_order: str = ""  # such as `day first`, if the dates were read from text


class Candidate(NamedTuple):
    """A column that may be the log's clock, or a date column and a time column that may be it together."""

    columns: tuple[int, ...]
    is_certain: bool  # its name can only be that of a clock
    is_counter: bool = False  # its name suggests that it counts steps


def named_candidates(table: Table, layout: Layout) -> list[Candidate]:
    """The columns whose names suggest a clock, with the likeliest first."""
    date_columns: list[int] = []
    time_columns: list[int] = []
    possible_columns: list[int] = []
    counter_columns: list[int] = []
    for column, name in enumerate(table.names):
        words = set(words_of(name)) - _FILLER_WORDS
        is_part_of_step = column in layout.essential or column == layout.episode
        if is_part_of_step or not words or not words <= _CLOCK_WORDS:
            continue
        if _names_a_counter(words):
            counter_columns.append(column)
        elif words & _TIME_WORDS:
            time_columns.append(column)
        elif words & _DATE_WORDS:
            date_columns.append(column)
        elif not re.match(r"T\b|T_", name):  # A capital T is a temperature.
            possible_columns.append(column)

    # A time is paired with the first date column, if there is one. A date alone is a clock only if there is no time.
    if time_columns:
        candidates = [Candidate((*date_columns[:1], column), is_certain=True) for column in time_columns]
    else:
        candidates = [Candidate((column,), is_certain=True) for column in date_columns]
    candidates += [Candidate((column,), is_certain=False) for column in possible_columns]
    candidates += [Candidate((column,), is_certain=False, is_counter=True) for column in counter_columns]
    return candidates


def _names_a_counter(words: set[str]) -> bool:
    """`step` and `time step` are counters, but `step timestamp` and `sample time` are times."""
    if words == {"sample", "time"} or words & (_TIME_WORDS - {"time"}):
        return False
    return bool(words & _COUNTER_WORDS)


def find_candidates(table: Table, layout: Layout, is_data: np.ndarray) -> list[Candidate]:
    """The columns that are named as clocks, or that hold dates or times under any name. The likeliest is first.

    `is_data` marks the rows of readings, as opposed to measurement units, summary figures and garbled lines.
    """
    scalar_columns = set(table.scalar_columns())
    named = [candidate for candidate in named_candidates(table, layout) if scalar_columns.issuperset(candidate.columns)]
    taken = {layout.episode, *layout.numeric, *(column for candidate in named for column in candidate.columns)}

    date_columns: list[int] = []
    time_columns: list[int] = []
    for column in filter(table.is_text, sorted(scalar_columns - taken)):
        sample = table.texts(column)[is_data][:_SAMPLED_CELLS]
        if matches(sample, _LOOKS_LIKE_TIMESTAMP).mean() > 0.5:
            if matches(sample, ".*:.*").any():
                time_columns.append(column)
            else:
                date_columns.append(column)
    return [
        *(candidate for candidate in named if candidate.is_certain),
        *(Candidate((*date_columns[:1], column), is_certain=False) for column in time_columns),
        *(Candidate((column,), is_certain=False) for column in date_columns),
        *(candidate for candidate in named if not candidate.is_certain),
    ]


def interpretations(table: Table, candidate: Candidate, is_data: np.ndarray) -> list[Clock]:
    """The ways to read the candidate as a clock.

    There are several if its dates can be read in several orders of day, month and year. There is none if most rows of
    data have no time in it.
    """
    clocks = _read_column(table, candidate.columns[-1], is_data)
    if len(candidate.columns) == 2 and not clocks[0].has_dates:
        clocks = _with_dates(table, candidate.columns[0], clocks[0], is_data)
    clocks = [clock._replace(times=np.where(is_data, clock.times, np.nan)) for clock in clocks]
    if np.isfinite(clocks[0].times).sum() >= is_data.sum() / 2:
        return clocks
    if candidate.is_certain:
        for column in clocks[0].columns:
            _require_times_or_blanks(table, column, is_data)
    return []


def _require_times_or_blanks(table: Table, column: int, is_data: np.ndarray) -> None:
    times = _read_column(table, column, is_data)[0].times
    is_unreadable = is_data & np.isnan(times) & (table.texts(column) != "")
    if is_unreadable.any():
        raise TetherError(
            f"in {table.title}, {table.quote(int(is_unreadable.argmax()), column)}, which cannot be read as a time. "
            "Write times as 2024-03-01 14:30:00, or as seconds."
        )


def _with_dates(table: Table, date_column: int, time_of_day: Clock, is_data: np.ndarray) -> list[Clock]:
    """Add the dates in another column to a time of day. A clock that is not a time of day is returned as it is."""
    seconds = time_of_day.times
    if not time_of_day.in_seconds:
        # A spreadsheet stores a time of day as a fraction of a day.
        is_fraction = (time_of_day.times >= 0) & (time_of_day.times < 1)
        is_mostly_fractions = is_fraction[is_data].mean() > 0.5
        if not is_mostly_fractions:
            return [time_of_day]
        seconds = np.round(time_of_day.times * DAY, 3)
    columns = (date_column, *time_of_day.columns)
    clocks = []
    for dates in _read_column(table, date_column, is_data, is_date=True):
        midnights = dates.times // DAY * DAY
        clocks.append(dates._replace(columns=columns, times=midnights + seconds, is_local=time_of_day.is_local))
    return clocks


def _read_column(table: Table, column: int, is_data: np.ndarray, is_date: bool = False) -> list[Clock]:
    """Read a column as numbers if most of its cells are numbers, and otherwise as text. The list is never empty."""
    numbers = table.numbers(column)[:, 0].astype(float)
    numbers[~np.isfinite(numbers) | ~is_data] = np.nan
    known = numbers[~np.isnan(numbers)]
    if len(known) >= is_data.sum() / 2 and not _are_compact_timestamps(known):
        return [_clock_from_numbers(column, numbers, is_date)]
    return _clocks_from_text(table, column, is_data)


def _are_compact_timestamps(numbers: np.ndarray) -> bool:
    extremes = np.array([f"{numbers.min():.0f}", f"{numbers.max():.0f}"], object)
    return bool(matches(extremes, _COMPACT_TIMESTAMP).all())


def _clock_from_numbers(column: int, numbers: np.ndarray, is_date: bool) -> Clock:
    """Recognise a spreadsheet's serial dates and Unix times by their size. Other numbers keep their own unit."""
    low, high = np.nanquantile(numbers, [0.1, 0.9])
    # Whole numbers in the range of serial dates could also count steps or seconds, unless `is_date` says otherwise.
    has_fractions = np.nansum(numbers % 1) > 0
    if _SERIAL_OF_2000 <= low <= high <= _SERIAL_OF_2100 and (is_date or has_fractions):
        seconds = np.round((numbers - _SERIAL_OF_1970) * DAY, 3)
        return Clock((column,), seconds, in_seconds=True, has_dates=True, is_local=True)
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if _MIN_UNIX_SECONDS <= low / ticks_per_second <= high / ticks_per_second <= _MAX_UNIX_SECONDS:
            return Clock((column,), numbers / ticks_per_second, in_seconds=True, has_dates=True)
    return Clock((column,), numbers, is_local=True)


def _clocks_from_text(table: Table, column: int, is_data: np.ndarray) -> list[Clock]:
    """Read a column of times of day, of durations, or of dates with or without times."""
    import pandas as pd

    cells = pd.Series(np.where(is_data, table.texts(column), ""), dtype=object).str.upper()
    cells = timestamps.with_standard_times(cells)
    stamps = timestamps.split(cells)
    is_local = not stamps.has_zone.any()

    has_only_time = stamps.has_time & (stamps.dates == "").to_numpy()
    if has_only_time.sum() > stamps.has_time.sum() / 2:
        seconds = np.where(has_only_time, stamps.seconds, np.nan)
        return [Clock((column,), seconds, in_seconds=True, is_local=is_local, is_time_of_day=True)]
    if timestamps.is_duration(cells).sum() > is_data.sum() / 2:
        return [Clock((column,), timestamps.duration_seconds(cells), in_seconds=True)]

    clocks = []
    for date_order, midnights in _plausible_date_orders(table, column, stamps.dates).items():
        times = midnights + stamps.seconds
        lacks_zone = ~np.isnan(times) & ~stamps.has_zone
        if stamps.has_zone.any() and lacks_zone.any():
            with_zone = table.quote(int(stamps.has_zone.argmax()), column)
            without_zone = table.quote(int(lacks_zone.argmax()), column)
            raise TetherError(
                f"in {table.title}, {with_zone}, with a time zone, but {without_zone}, with none. "
                "Export all times in one way, such as UTC."
            )
        clocks.append(
            Clock((column,), times, in_seconds=True, has_dates=True, is_local=is_local, date_order=date_order)
        )
    return clocks


def _plausible_date_orders(table: Table, column: int, dates: Any) -> dict[str, np.ndarray]:
    """The start of each row's date, under each order of day, month and year that reads the most dates.

    Of orders that give the same dates, only the first is returned.
    """
    midnights_by_order = timestamps.midnights_by_date_order(dates)
    is_readable = {order: ~np.isnan(midnights) for order, midnights in midnights_by_order.items()}
    only_day_first = is_readable[DAY_FIRST] & ~is_readable[MONTH_FIRST]
    only_month_first = is_readable[MONTH_FIRST] & ~is_readable[DAY_FIRST]
    if only_day_first.any() and only_month_first.any():
        raise TetherError(
            f"in {table.title}, {table.quote(int(only_day_first.argmax()), column)}, with the day first, but "
            f"{table.quote(int(only_month_first.argmax()), column)}, with the month first. Write dates as 2024-03-01."
        )
    max_readable = max(marked.sum() for marked in is_readable.values())
    plausible: dict[str, np.ndarray] = {}
    for order, midnights in midnights_by_order.items():
        is_repeat = any(np.array_equal(midnights, other, equal_nan=True) for other in plausible.values())
        if is_readable[order].sum() == max_readable and not is_repeat:
            plausible[order] = midnights
    return plausible
