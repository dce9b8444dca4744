"""Finds the columns of a log that tell when each row was taken, and reads them as numbers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, matches, words_of

HOUR = 3600.0
DAY = 24 * HOUR

_DATE_WORDS = {"date", "datum", "fecha"}
_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "datetime", "elapsed", "zeit", "uhrzeit", "zeitstempel"}
_TIME_WORDS |= {"heure", "hora", "eventtime", "localtime", "unixtime", "elapsedtime"}
# These may name something else, such as a recipe's step or a step size. They are clocks only if they count like one.
_POSSIBLE_TIME_WORDS = {"t", "ts", "epoch", "unix", "utc", "seconds", "sec", "secs", "minutes", "hours"}
_COUNTER_WORDS = {"step", "steps", "timestep", "timesteps", "tick", "sample", "frame"}
_FILLER_WORDS = {
    "stamp",
    "local",
    "gmt",
    "sim",
    "simulation",
    "episode",
    "of",
    "day",
    "in",
    "and",
    "event",
    "log",
    "source",
}
_FILLER_WORDS |= {"s", "ms", "us", "ns", "min", "h", "iso", "excel", "serial", "number", "no", "index", "id", "global"}

_STAMP = (
    r"^(?P<date>.*?)[\sT,_-]*(?<![\d:])(?P<time>\d+:\d\d(?::\d\d)?(?:[.,:]\d+)?)\s*(?P<half>[AP]\.?\s?M\b\.?)?"
    r"\s*(?P<zone>[A-Z]{1,5})?\s*(?P<offset>[+-]\d\d?(?::?\d\d)?)?(?:\s*[A-Z]{3,5}|\[.*\])?$"
)
_COMPACT_STAMP = r"^((?:19|20)\d\d[01]\d[0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)([0-5]\d)?(?=$|[Z.+-])"
_LOOKS_LIKE_STAMP = r".*\d:\d\d.*|\d{1,4}([-/.])\w{1,3}\1\d{2,4}"
_WEEKDAY = r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*"
# Hours ahead of UTC. Only the differences within one log matter, so a name that two regions share does no harm.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2}
_ZONES |= {"EEST": 3, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}

# Dates are matched after their punctuation is turned into spaces.
_CLEAR_FORMATS: tuple[str, ...] = (
    "%Y %m %d",
    "%Y%m%d",
    "%Y %b %d",
    "%d %b %Y",
    "%d %b %y",
    "%d%b%Y",
    "%d%b%y",
    "%d %B %Y",
)
_CLEAR_FORMATS += ("%b %d %Y", "%b %d %y", "%B %d %Y")
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
_ORDERS = {DAY_FIRST: ("%d %m %Y", "%d %m %y"), MONTH_FIRST: ("%m %d %Y", "%m %d %y"), "year first": ("%y %m %d",)}

# A spreadsheet counts days from the end of 1899. These are 1970, 2000 and 2100.
_SERIAL_1970 = 25569
_SERIAL_RANGE = (36526, 73051)
# Seconds since 1970, from 2001 to 2096.
_EPOCH_RANGE = (1e9, 4e9)


class Clock(NamedTuple):
    """One reading of a time column, or of a date column together with a time column."""

    places: tuple[int, ...]
    times: np.ndarray  # NaN where a row has none
    in_seconds: bool = False  # otherwise in the column's own unit
    has_dates: bool = False  # the times count from 1970
    is_local: bool = False  # the times are a wall clock's, so a daylight-saving change repeats an hour
    is_time_of_day: bool = False
    date_order: str = ""


class Candidate(NamedTuple):
    """Columns that may be the log's clock."""

    places: tuple[int, ...]
    is_certain: bool  # its name leaves no doubt
    is_counter: bool = False


def named_candidates(table: Table, layout: Layout) -> list[Candidate]:
    """The likeliest first."""
    dates, times, possible, counters = [], [], [], []
    for place, name in enumerate(table.names):
        words = set(words_of(name)) - _FILLER_WORDS
        clock_words = _DATE_WORDS | _TIME_WORDS | _POSSIBLE_TIME_WORDS | _COUNTER_WORDS
        if not words or not words <= clock_words or place in layout.essential or place == layout.episode:
            continue
        if words & _COUNTER_WORDS and not words & (_TIME_WORDS - {"time"}) and words != {"sample", "time"}:
            counters.append(place)
        elif words & _TIME_WORDS:
            times.append(place)
        elif words & _DATE_WORDS:
            dates.append(place)
        elif not re.match(r"T\b|T_", name):  # a capital T is a temperature
            possible.append(place)
    certain: list[tuple[int, ...]] = [(*dates[:1], place) for place in times] or [(place,) for place in dates]
    return [
        *(Candidate(places, is_certain=True) for places in certain),
        *(Candidate((place,), is_certain=False) for place in possible),
        *(Candidate((place,), is_certain=False, is_counter=True) for place in counters),
    ]


def find_candidates(table: Table, layout: Layout, rows: np.ndarray) -> list[Candidate]:
    """Those that are named as clocks, and those that hold dates or times under any other name."""
    single = set(table.single_columns())
    named = [candidate for candidate in named_candidates(table, layout) if single.issuperset(candidate.places)]
    taken = {layout.episode, *layout.numeric, *(place for candidate in named for place in candidate.places)}
    dates: list[int] = []
    stamps: list[int] = []
    for place in filter(table.is_text, sorted(single - taken)):
        sample = table.texts(place)[rows][:100]
        if matches(sample, _LOOKS_LIKE_STAMP).mean() > 0.5:
            (stamps if matches(sample, ".*:.*").any() else dates).append(place)
    unnamed = [Candidate((*dates[:1], place), is_certain=False) for place in stamps]
    unnamed += [Candidate((place,), is_certain=False) for place in dates]
    return sorted([*unnamed, *named], key=lambda candidate: not candidate.is_certain)


def readings(table: Table, candidate: Candidate, rows: np.ndarray) -> list[Clock]:
    """Several if its dates can be read in several orders, and none if it holds no times in most of the `rows`."""
    clocks = list(_read_column(table, candidate.places[-1], rows))
    if len(candidate.places) == 2 and not clocks[0].has_dates:
        clocks = _with_dates(table, candidate.places[0], clocks[0], rows)
    clocks = [clock._replace(times=np.where(rows, clock.times, np.nan)) for clock in clocks]
    if np.isfinite(clocks[0].times).sum() >= rows.sum() / 2:
        return clocks
    for place in clocks[0].places if candidate.is_certain else ():
        unread = rows & np.isnan(next(_read_column(table, place, rows)).times) & (table.texts(place) != "")
        if unread.any():
            raise TetherError(
                f"in {table.title}, {table.quote(int(unread.argmax()), place)}, which is no time that can be read. "
                "Write times as 2024-03-01 14:30:00, or as seconds."
            )
    return []


def _with_dates(table: Table, date_place: int, clock: Clock, rows: np.ndarray) -> list[Clock]:
    """Adds a time of day to the date in another column."""
    seconds = clock.times
    if not clock.in_seconds:
        is_fraction_of_day = ((seconds >= 0) & (seconds < 1))[rows].mean() > 0.5
        if not is_fraction_of_day:
            return [clock]
        seconds = np.round(seconds * DAY, 3)
    places = (date_place, *clock.places)
    found = []
    for dates in _read_column(table, date_place, rows, is_date=True):
        midnights = dates.times // DAY * DAY
        found.append(dates._replace(places=places, times=midnights + seconds, is_local=clock.is_local))
    return found


def _read_column(table: Table, place: int, rows: np.ndarray, is_date: bool = False) -> Iterator[Clock]:
    numbers = table.numbers(place)[:, 0].astype(float)
    numbers[~np.isfinite(numbers) | ~rows] = np.nan
    known = numbers[~np.isnan(numbers)]
    if len(known) >= rows.sum() / 2 and not _are_compact_stamps(known):
        yield _from_numbers(place, numbers, is_date)
    else:
        yield from _from_texts(table, place, rows)


def _are_compact_stamps(numbers: np.ndarray) -> bool:
    """Such as 20240301 and 20240301143000."""
    ends = np.array([f"{number:.0f}" for number in (numbers.min(), numbers.max())], object)
    return bool(matches(ends, r"20\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d([0-5]\d){1,2})?").all())


def _from_numbers(place: int, numbers: np.ndarray, is_date: bool) -> Clock:
    low, high = np.nanquantile(numbers, [0.1, 0.9])
    if _SERIAL_RANGE[0] <= low <= high <= _SERIAL_RANGE[1] and (is_date or np.nansum(numbers % 1) > 0):
        seconds = np.round((numbers - _SERIAL_1970) * DAY, 3)
        return Clock((place,), seconds, in_seconds=True, has_dates=True, is_local=True)
    for per_second in (1, 1e3, 1e6, 1e9):
        if _EPOCH_RANGE[0] <= low / per_second <= high / per_second <= _EPOCH_RANGE[1]:
            return Clock((place,), numbers / per_second, in_seconds=True, has_dates=True)
    return Clock((place,), numbers, is_local=True)


def _from_texts(table: Table, place: int, rows: np.ndarray) -> Iterator[Clock]:
    """Dates are matched against a list of formats, since pandas would guess another order for each cell."""
    import pandas as pd

    cells = pd.Series(np.where(rows, table.texts(place), ""), dtype=object).str.upper()
    cells = cells.str.replace(_COMPACT_STAMP, _spread_out, regex=True)
    cells = cells.str.replace(r"(?<= )(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    parts = cells.str.extract(_STAMP).astype(object)
    has_time = parts["time"].notna().to_numpy()
    parts = parts.where(parts.notna(), "")
    dates = parts["date"].where(has_time, cells)

    offsets = _each_distinct(parts["zone"] + parts["offset"], _offsets)
    has_zone = ~np.isnan(offsets)
    is_local = not has_zone.any()
    seconds = np.where(has_time, _each_distinct(parts["time"] + parts["half"].str[:1], _seconds_of_day), 0.0)
    seconds = seconds - np.nan_to_num(offsets)

    if (has_time & (dates == "").to_numpy()).sum() > has_time.sum() / 2:
        seconds = np.where(has_time & (dates == ""), seconds, np.nan)
        yield Clock((place,), seconds, in_seconds=True, is_local=is_local, is_time_of_day=True)
        return
    durations = cells.str.fullmatch(r"\d+ DAYS? [\d:.]+|[\d.]+ ?(MS|S|SEC|MIN|H)|PT?\d\w+").to_numpy(bool)
    if durations.sum() > rows.sum() / 2:
        texts = cells.where(durations, "").map(lambda text: text if text.startswith("P") else text.lower())
        yield Clock((place,), pd.to_timedelta(texts, errors="coerce").dt.total_seconds().to_numpy(), in_seconds=True)
        return

    for date_order, midnights in _date_readings(table, place, dates).items():
        times = midnights + seconds
        zoneless = ~np.isnan(times) & ~has_zone
        if has_zone.any() and zoneless.any():
            raise TetherError(
                f"in {table.title}, {table.quote(int(has_zone.argmax()), place)}, with a time zone, but "
                f"{table.quote(int(zoneless.argmax()), place)}, with none. Export all times in one way, such as UTC."
            )
        yield Clock((place,), times, in_seconds=True, has_dates=True, is_local=is_local, date_order=date_order)


def _spread_out(stamp: re.Match[str]) -> str:
    return f"{stamp[1]} {stamp[2]}:{stamp[3]}:{stamp[4] or '00'}"


def _each_distinct(texts: Any, convert: Any, *arguments: Any) -> np.ndarray:
    """Converts each distinct text of a pandas Series only once."""
    import pandas as pd

    codes, distinct = pd.factorize(texts)
    return np.asarray(convert(pd.Series(distinct, dtype=object), *arguments), float)[codes]


def _offsets(zones: Any) -> Any:
    """The seconds by which each of `CET`, `+01:00` and `UTC+1` is ahead of UTC. NaN for a zone that is not known."""
    parts = zones.str.extract(r"([+-]\d\d?):?(\d\d)?$").astype(float)
    offsets = parts[0] * HOUR + np.copysign(parts[1].fillna(0) * 60, parts[0])
    return offsets.fillna(zones.map(_ZONES).astype(float) * HOUR)


def _seconds_of_day(times: Any) -> Any:
    """Of `14:30`, `2:30:15.5P` and the like. A spreadsheet shows fractions of a second without the hour: `30:15.5`."""
    parts = times.str.replace(r"^(\d+:\d\d[.,])", r"0:\1", regex=True).str.replace(",", ".")
    parts = parts.str.extract(r"^(\d+):(\d\d?)(?::(\d\d))?(?:[.:](\d+))?([AP])?$").astype(object)
    hours = parts[0].astype(float)
    hours = hours.where(parts[4].isna(), hours % 12 + 12 * (parts[4] == "P"))
    fraction = ("0." + parts[3].where(parts[3].notna(), "0")).astype(float)
    return hours * HOUR + parts[1].astype(float) * 60 + parts[2].astype(float).fillna(0) + fraction


def _midnights(dates: Any, formats: Sequence[str]) -> np.ndarray:
    """Seconds since 1970, by the first of the formats that fits."""
    import pandas as pd

    words = dates.str.replace(_WEEKDAY, "", regex=True).str.replace(r"(?<=\d)(ST|ND|RD|TH)\b|\W+", " ", regex=True)
    words = words.str.replace("SEPT ", "SEP ").str.strip()
    seconds = np.full(len(dates), np.nan)
    for date_format in formats:
        days = pd.to_datetime(words.where(words.str.len() > 4), format=date_format, errors="coerce")
        parsed = (days.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        seconds = np.where(np.isnan(seconds), parsed, seconds)
    return seconds


def _date_readings(table: Table, place: int, dates: Any) -> dict[str, np.ndarray]:
    """The midnight of each row's date, for each order of day, month and year that reads as many dates as any."""
    found = {order: _each_distinct(dates, _midnights, _CLEAR_FORMATS + formats) for order, formats in _ORDERS.items()}
    known = {order: ~np.isnan(midnights) for order, midnights in found.items()}
    most = max(readable.sum() for readable in known.values())
    only_day_first = known[DAY_FIRST] & ~known[MONTH_FIRST]
    only_month_first = known[MONTH_FIRST] & ~known[DAY_FIRST]
    if only_day_first.any() and only_month_first.any():
        raise TetherError(
            f"in {table.title}, {table.quote(int(only_day_first.argmax()), place)}, with the day first, but "
            f"{table.quote(int(only_month_first.argmax()), place)}, with the month first. Write dates as 2024-03-01."
        )
    best: dict[str, np.ndarray] = {}
    for order, midnights in found.items():
        is_new = not any(np.array_equal(midnights, other, equal_nan=True) for other in best.values())
        if known[order].sum() == most and is_new:
            best[order] = midnights
    return best
