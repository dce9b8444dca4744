"""Finds the rows that an export itself marks as no measurements: units, summaries, and those of bad quality."""

import re

import numpy as np

from tether.errors import TetherError
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, matches, plain, words_of

_MOST_UNIT_ROWS = 4
_STARTS_AS_NUMBER = r"[+−-]?[.,]?\d.*"
_UNIT_WITH_DIGITS = r"1|1/\D.*|0 ?(-|–|/|\.\.+) ?10*\D*"

_MOST_FOOTER_ROWS = 12
_STATISTIC = (
    r"averages?|avg|mean|median|min|minimum|max|maximum|sum|summary|(sub|grand )?totals?|count|variance"
    r"|st(an)?d(ard)?\.? ?(dev(iation)?)?|st\.? ?dev|mittelwert|summe|moyenne"
)
_SUMMARY = rf"(.* )?({_STATISTIC})\b.*"

_QUALITY_WORDS = {"quality", "qual", "qualität", "qualité", "qc", "valid", "validity"}
# These may also tell of the plant, as a pump's status does, so only what plainly concerns the data counts.
_STATUS_WORDS = {"status", "flag", "q"}
_FILLER_WORDS = {"data", "opc", "code", "value", "tag", "row", "sample", "signal", "is"}
_GOOD = r"good.*|ok|g|gut|valid|normal|true|yes"
_BAD = (
    r"(bad|uncertain|questionable|doubtful|suspect|invalid|stale|substituted|not good|schlecht).*"
    r"|i/?o time ?out|comm\w* ?(fail|error|loss).*|no data|not connected|(sensor|device) fail.*|out of serv.*"
)
# In OPC DA a code is good if both high bits of its low byte are set. In OPC UA it is bad if either of its top two is.
_OPC_DA_GOOD = 192
_OPC_UA_NOT_GOOD = 2**30
_MOST_QUALITY_CODES = 8
_GOOD_MAJORITY = 0.75


def unit_rows(table: Table, layout: Layout, is_reading: dict[int, np.ndarray]) -> np.ndarray:
    """Marks the rows right under a header that have words where readings belong, and no number or time anywhere.

    `is_reading` marks, for each numeric column, the cells that hold a number or a switch's state.
    """
    places = [place for place in table.single_columns() if table.is_text(place)]
    numeric = [index for index, place in enumerate(places) if place in layout.numeric]
    marked = np.zeros(table.rows, bool)
    if not numeric:
        return marked
    first_rows = np.flatnonzero(np.diff(table.exports, prepend=-1))
    tops = np.minimum(first_rows[:, None] + np.arange(_MOST_UNIT_ROWS), table.rows - 1)
    cells = np.stack([table.texts(place)[tops] for place in places], axis=-1)  # [export, row, column]
    flat = cells.ravel()
    has_number = (matches(flat, _STARTS_AS_NUMBER) & ~matches(flat, _UNIT_WITH_DIGITS)).reshape(cells.shape).any(-1)
    has_word = np.any([(cells[..., index] != "") & ~is_reading[places[index]][tops] for index in numeric], axis=0)
    is_units = np.logical_and.accumulate(has_word & ~has_number, axis=1)
    marked[tops[is_units]] = True

    labelled = np.flatnonzero(is_units[:, 0])
    for export in labelled[1:]:
        for index in numeric:
            if cells[export, 0, index] != cells[labelled[0], 0, index]:
                earlier, later = (table.quote(first_rows[x], places[index]) for x in (labelled[0], export))
                raise TetherError(f"the units in {table.title} change: {earlier}, but {later}. Export all in one unit.")
    return marked


def summary_rows(table: Table) -> np.ndarray:
    """Marks the rows with a label such as `Average`, either in a column of numbers or times, or in a footer."""
    rows_below = np.searchsorted(table.exports, table.exports, side="right") - np.arange(table.rows)
    in_footer = rows_below <= _MOST_FOOTER_ROWS
    marked = np.zeros(table.rows, bool)
    for place in filter(table.is_text, table.single_columns()):
        cells = table.texts(place)
        starts_with_letter = np.strings.isalpha(cells.astype("U1"))
        labelled = np.zeros(table.rows, bool)
        labelled[starts_with_letter] = matches(cells[starts_with_letter], _SUMMARY)
        if not labelled.any():
            continue
        if matches(cells, _STARTS_AS_NUMBER).mean() >= 0.5:
            marked |= labelled & (in_footer | (place == 0))
        elif not (labelled & ~in_footer).any():
            # A footer names each statistic once, and nothing but statistics follows it.
            follows = np.append(labelled[1:], True) | (rows_below == 1)
            is_once = len(set(zip(table.exports[labelled], cells[labelled], strict=True))) == labelled.sum()
            if is_once and follows[labelled].all():
                marked |= labelled
    return marked


def bad_quality(table: Table, layout: Layout, rows: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """For the place and entry of each quality column that concerns the steps, marks the rows that it calls bad.

    Only the given `rows` show which codes a column uses.
    """
    found = {}
    used = {*layout.numeric, layout.episode}
    names = [words_of(name) for name in table.names]
    for place, words in enumerate(names):
        if place in used or not table.is_column(place):
            continue
        subject = _subject(words)
        is_quality = bool(_QUALITY_WORDS.intersection(words))
        if not is_quality and not _STATUS_WORDS.intersection(words):
            if table.is_text(place) and table.width(place) == 1 and _holds_only_quality(table.texts(place)[rows]):
                found[place, 0] = matches(table.texts(place), _BAD)
            continue

        described = [other for other, name in enumerate(names) if subject and name in (subject, [*subject, "value"])]
        if not subject and names.count(words) > 1:
            described = [place - 1]
        if described and not used.intersection(described):
            continue
        # A name such as `steam quality` may be that of a measurement.
        is_quality = is_quality and (not subject or bool(described))
        for entry in range(table.width(place)):
            found[place, entry] = _called_bad(table, place, entry, rows, is_quality)
    return found


def _subject(words: list[str]) -> list[str]:
    """What a quality column is about: `level` for `Level quality code`, and nothing for `OPC quality`."""
    rest = [word for word in words if word not in _QUALITY_WORDS | _STATUS_WORDS | _FILLER_WORDS]
    return words_of(" ".join(rest)) if rest else []


def _holds_only_quality(cells: np.ndarray) -> bool:
    pattern = re.compile(rf"|{_GOOD}|{_BAD}", re.IGNORECASE)
    return all(map(pattern.fullmatch, cells))


def _called_bad(table: Table, place: int, entry: int, rows: np.ndarray, is_quality: bool) -> np.ndarray:
    codes = table.numbers(place)[:, entry].astype(float)
    bad = _bad_codes(table, place, entry, codes, rows, is_quality)
    if table.is_text(place):
        cells = table.texts(place, entry)
        bad |= matches(cells, _BAD)
        good = matches(cells, _GOOD)
        if is_quality and good.any():
            bad |= ~good & (cells != "") & np.isnan(codes)
    return bad


def _bad_codes(
    table: Table, place: int, entry: int, codes: np.ndarray, rows: np.ndarray, is_quality: bool
) -> np.ndarray:
    known = np.isfinite(codes)
    distinct, counts = np.unique(codes[known & rows], return_counts=True)
    if not 1 < len(distinct) <= _MOST_QUALITY_CODES or (distinct % 1).any():
        return np.zeros(len(codes), bool)
    if _OPC_DA_GOOD in distinct:
        return known & (np.where(known, codes, 0) % 256 < _OPC_DA_GOOD)
    if 0 in distinct and np.abs(distinct).max() >= _OPC_UA_NOT_GOOD:
        return known & (np.abs(codes) >= _OPC_UA_NOT_GOOD)
    if not is_quality:
        return np.zeros(len(codes), bool)
    if "valid" in plain(table.names[place]) and distinct.tolist() == [0, 1]:
        return codes == 0
    # Historians disagree on whether 0 or 1 is good, but most of a useful log is.
    usual = distinct[counts.argmax()]
    bad = known & (codes != usual)
    if counts.max() < _GOOD_MAJORITY * counts.sum():
        other = table.quote(int((bad & rows).argmax()), place, entry)
        raise TetherError(
            f"cannot tell which quality code is good in {table.title}: {other}, and {counts.max():,} of "
            f"{counts.sum():,} rows have {usual:.0f}. Write Good and Bad there, or rename the column to ignore it."
        )
    return bad
