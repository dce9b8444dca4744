"""Parses the text of dates, times of day and time zones into seconds.

The functions take a pandas Series of upper-case text.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

HOUR = 3600.0
DAY = 24 * HOUR

_TIMESTAMP = r"""(?x)
    ^(?P<date>.*?) [\sT,_-]*
    (?<![\d:]) (?P<time>\d+:\d\d (?::\d\d)? (?:[.,:]\d+)?) \s*
    (?P<am_pm>[AP]\.?\s?M\b\.?)? \s*
    (?P<zone>[A-Z]{1,5})? \s*
    (?P<offset>[+-]\d\d? (?::?\d\d)?)?
    (?:\s*[A-Z]{3,5} | \[.*\])?$  # the name of a zone after its offset is ignored
"""
# Such as 20240301143000 and 20240301T1430. The groups are the date, the hour, the minute and the second.
_COMPACT_TIMESTAMP = r"^((?:19|20)\d\d[01]\d[0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)([0-5]\d)?(?=$|[Z.+-])"
# Such as the end of `01.03.2024 14.30.00`.
_TIME_WITH_DOTS = r"(?<= )(\d\d?)\.(\d\d)\.(\d\d)$"
# Such as `0 DAYS 00:00:05`, `1.5 S`, and ISO 8601's `PT5S`.
_DURATION = r"\d+ DAYS? [\d:.]+|[\d.]+ ?(MS|S|SEC|MIN|H)|PT?\d\w+"
_WEEKDAY = r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*"
_ORDINAL_ENDING_OR_PUNCTUATION = r"(?<=\d)(ST|ND|RD|TH)\b|\W+"

# The zones by their hours ahead of UTC. Only differences within one log matter, so it does no harm that some of these
# names are also used in another region.
_ZONES_BY_OFFSET = {
    -8: ("PST",),
    -7: ("MST", "PDT"),
    -6: ("CST", "MDT"),
    -5: ("EST", "CDT"),
    -4: ("EDT",),
    0: ("Z", "UTC", "GMT", "WET"),
    1: ("WEST", "BST", "CET", "MEZ"),
    2: ("CEST", "MESZ", "EET"),
    3: ("EEST",),
    10: ("AEST",),
    11: ("AEDT",),
    12: ("NZST",),
    13: ("NZDT",),
}
_HOURS_AHEAD_OF_UTC = {zone: hours for hours, zones in _ZONES_BY_OFFSET.items() for zone in zones}

# Dates are matched against these formats after their punctuation has been turned into spaces. pandas is not left to
# infer the format, because it could guess a different order of day and month for each cell.
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    "%Y%m%d",
    "%Y %b %d",
    "%d %b %Y",
    "%d %b %y",
    "%d%b%Y",
    "%d%b%y",
    "%d %B %Y",
    "%b %d %Y",
    "%b %d %y",
    "%B %d %Y",
)
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
_FORMATS_BY_DATE_ORDER = {
    DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}


class SplitTimestamps(NamedTuple):
    """Timestamps whose times have been parsed, but whose dates are still text. Each field has an element per cell."""

    dates: Any  # a Series; a cell without a time of day is taken to be all date
    seconds: np.ndarray  # since midnight, less the zone's offset from UTC; a missing time of day counts as midnight
    has_time: np.ndarray
    has_zone: np.ndarray


def with_standard_times(cells: Any) -> Any:
    """Rewrite compact timestamps, and times that have dots, so that every time of day has colons."""

    def expand(match: re.Match[str]) -> str:
        date, hour, minute, second = match.groups(default="00")
        return f"{date} {hour}:{minute}:{second}"

    cells = cells.str.replace(_COMPACT_TIMESTAMP, expand, regex=True)
    return cells.str.replace(_TIME_WITH_DOTS, r"\1:\2:\3", regex=True)


def split(cells: Any) -> SplitTimestamps:
    parts = cells.str.extract(_TIMESTAMP).astype(object)
    has_time = parts["time"].notna().to_numpy()
    parts = parts.where(parts.notna(), "")
    offsets = _convert_distinct(parts["zone"] + parts["offset"], _utc_offsets)
    seconds_of_day = _convert_distinct(parts["time"] + parts["am_pm"].str[:1], _seconds_of_day)
    return SplitTimestamps(
        dates=parts["date"].where(has_time, cells),
        seconds=np.where(has_time, seconds_of_day, 0.0) - np.nan_to_num(offsets),
        has_time=has_time,
        has_zone=~np.isnan(offsets),
    )


def is_duration(cells: Any) -> np.ndarray:
    return cells.str.fullmatch(_DURATION).to_numpy(bool)


def duration_seconds(cells: Any) -> np.ndarray:
    """Each duration in seconds, and NaN for any other cell."""
    import pandas as pd

    durations = cells.where(is_duration(cells), "")
    # pandas reads ISO 8601 durations in upper case, and other units in lower case.
    texts = durations.map(lambda text: text if text.startswith("P") else text.lower())
    return pd.to_timedelta(texts, errors="coerce").dt.total_seconds().to_numpy()


def midnights_by_date_order(dates: Any) -> dict[str, np.ndarray]:
    """For each order of day, month and year, the start of each date in seconds since 1970, or NaN if it is no date."""
    return {
        date_order: _convert_distinct(dates, _midnights, _UNAMBIGUOUS_FORMATS + formats)
        for date_order, formats in _FORMATS_BY_DATE_ORDER.items()
    }


def _convert_distinct(texts: Any, convert: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """Apply `convert` to each distinct text only once. A log repeats its dates and zones many times."""
    import pandas as pd

    codes, distinct = pd.factorize(texts)
    return np.asarray(convert(pd.Series(distinct, dtype=object), *arguments), float)[codes]


def _utc_offsets(zones: Any) -> Any:
    """The seconds by which a zone such as `CET`, `+01:00` or `UTC+1` is ahead of UTC. An unknown zone gives NaN."""
    parts = zones.str.extract(r"(?P<hours>[+-]\d\d?):?(?P<minutes>\d\d)?$").astype(float)
    stated = parts["hours"] * HOUR + np.copysign(parts["minutes"].fillna(0) * 60, parts["hours"])
    named = zones.map(_HOURS_AHEAD_OF_UTC).astype(float) * HOUR
    return stated.fillna(named)


def _seconds_of_day(times: Any) -> Any:
    """The seconds since midnight of times such as `14:30` and `2:30:15.5P`, where A and P stand for AM and PM."""
    # A spreadsheet drops the hour from a time that has fractions of a second, as in `30:15.5`.
    times = times.str.replace(r"^(\d+:\d\d[.,])", r"0:\1", regex=True).str.replace(",", ".")
    pattern = r"^(?P<hours>\d+):(?P<minutes>\d\d?)(?::(?P<seconds>\d\d))?(?:[.:](?P<decimals>\d+))?(?P<am_pm>[AP])?$"
    parts = times.str.extract(pattern).astype(object)
    hours = parts["hours"].astype(float)
    hours_from_12_hour_clock = hours % 12 + np.where(parts["am_pm"] == "P", 12, 0)
    hours = hours.where(parts["am_pm"].isna(), hours_from_12_hour_clock)
    minutes = parts["minutes"].astype(float)
    seconds = parts["seconds"].astype(float).fillna(0)
    fraction = ("0." + parts["decimals"].where(parts["decimals"].notna(), "0")).astype(float)
    return hours * HOUR + minutes * 60 + seconds + fraction


def _midnights(dates: Any, formats: Sequence[str]) -> np.ndarray:
    """The start of each date in seconds since 1970, read by the first of the formats that fits it."""
    import pandas as pd

    texts = dates.str.replace(_WEEKDAY, "", regex=True)
    texts = texts.str.replace(_ORDINAL_ENDING_OR_PUNCTUATION, " ", regex=True)
    texts = texts.str.replace("SEPT ", "SEP ").str.strip()
    # Text of four characters or fewer is too short to be a date.
    texts = texts.where(texts.str.len() > 4)
    seconds = np.full(len(dates), np.nan)
    for date_format in formats:
        days = pd.to_datetime(texts, format=date_format, errors="coerce")
        parsed = (days.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        seconds = np.where(np.isnan(seconds), parsed, seconds)
    return seconds
