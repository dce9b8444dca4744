"""Finds the rows that a log itself marks as not being readings.

These are rows of measurement units such as `kg/s`, summary figures such as `Average`, and rows of bad quality. A
quality column says whether a sensor's reading can be trusted, in words or in codes such as those of the OPC protocols.
"""

import re
from collections.abc import Sequence

import numpy as np

from tether.errors import TetherError
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, canonical_name, matches, words_of

# Units are looked for in this many rows under a header, and a footer in this many rows at the end of a file.
_MAX_UNIT_ROWS = 4
_MAX_FOOTER_ROWS = 12

_STARTS_AS_NUMBER = r"[+−-]?[.,]?\d.*"
# These units start as a number does: `1`, `1/min`, and ranges such as `0-100%`.
_UNIT_WITH_DIGITS = r"1|1/\D.*|0 ?(-|–|/|\.\.+) ?10*\D*"
_STATISTIC = (
    r"averages?|avg|mean|median|min|minimum|max|maximum|sum|summary|(sub|grand )?totals?|count|variance"
    r"|st(an)?d(ard)?\.? ?(dev(iation)?)?|st\.? ?dev|mittelwert|summe|moyenne"
)
_SUMMARY_LABEL = rf"(.* )?({_STATISTIC})\b.*"

_QUALITY_WORDS = {"quality", "qual", "qualität", "qualité", "qc", "valid", "validity"}
# A column with one of these words may describe the plant and not the data, as a pump's status does. In such a column,
# only values that clearly concern the data count.
_STATUS_WORDS = {"status", "flag", "q"}
_FILLER_WORDS = {"data", "opc", "code", "value", "tag", "row", "sample", "signal", "is"}

# The text in the cells of a quality column.
_GOOD = r"good.*|ok|g|gut|valid|normal|true|yes"
_BAD = (
    r"(bad|uncertain|questionable|doubtful|suspect|invalid|stale|substituted|not good|schlecht).*"
    r"|i/?o time ?out|comm\w* ?(fail|error|loss).*|no data|not connected|(sensor|device) fail.*|out of serv.*"
)
# In OPC DA, a code is good if the two high bits of its low byte are both set.
_OPC_DA_GOOD = 192
# In OPC UA, a code is not good if either of its top two bits is set.
_OPC_UA_NOT_GOOD = 2**30
# A column with more distinct numbers than this holds measurements, and not codes.
_MAX_QUALITY_CODES = 8
# Where no standard applies, the commonest code is the good one, if at least this share of the rows have it.
_MIN_GOOD_SHARE = 0.75


def unit_rows(table: Table, layout: Layout, is_readable: dict[int, np.ndarray]) -> np.ndarray:
    """Marks the rows right under a header that have words where readings belong, and no number or time anywhere.

    `is_readable` marks, for each numeric column, the cells that hold a number or the state of a switch.
    """
    text_columns = [column for column in table.scalar_columns() if table.is_text(column)]
    reading_columns = [column for column in text_columns if column in layout.numeric]
    marked = np.zeros(table.row_count, bool)
    if not reading_columns:
        return marked

    # If several files were joined together, each has its own header. These arrays are [file, row under the header].
    first_rows = np.flatnonzero(np.diff(table.file_numbers, prepend=-1))
    top_rows = np.minimum(first_rows[:, None] + np.arange(_MAX_UNIT_ROWS), table.row_count - 1)
    has_number = np.zeros(top_rows.shape, bool)
    has_word = np.zeros(top_rows.shape, bool)
    for column in text_columns:
        cells = table.texts(column)[top_rows]
        is_number = matches(cells.ravel(), _STARTS_AS_NUMBER) & ~matches(cells.ravel(), _UNIT_WITH_DIGITS)
        has_number |= is_number.reshape(top_rows.shape)
        if column in reading_columns:
            has_word |= (cells != "") & ~is_readable[column][top_rows]
    # The units end at the first row that is anything else.
    is_units = np.logical_and.accumulate(has_word & ~has_number, axis=1)

    _require_same_units(table, first_rows[is_units[:, 0]], reading_columns)
    marked[top_rows[is_units]] = True
    return marked


def _require_same_units(table: Table, rows: np.ndarray, columns: Sequence[int]) -> None:
    """`rows` has the first row of units of each of the files that were joined together."""
    if len(rows) < 2:
        return
    units = np.column_stack([table.texts(column)[rows] for column in columns])
    changes = np.argwhere(units != units[0])
    if len(changes):
        row_index, column_index = changes[0]
        earlier = table.quote(rows[0], columns[column_index])
        later = table.quote(rows[row_index], columns[column_index])
        raise TetherError(f"the units in {table.title} change: {earlier}, but {later}. Export all in one unit.")


def summary_rows(table: Table) -> np.ndarray:
    """Marks the rows with a label such as `Average`, either in a column of numbers or times, or in a footer."""
    end_of_own_file = np.searchsorted(table.file_numbers, table.file_numbers, side="right")
    rows_to_end = end_of_own_file - np.arange(table.row_count)  # 1 for the last row of a file
    is_near_end = rows_to_end <= _MAX_FOOTER_ROWS
    marked = np.zeros(table.row_count, bool)
    for column in filter(table.is_text, table.scalar_columns()):
        cells = table.texts(column)
        # The slow pattern is tried only on the cells that start with a letter.
        starts_with_letter = np.strings.isalpha(cells.astype("U1"))
        has_label = np.zeros(table.row_count, bool)
        has_label[starts_with_letter] = matches(cells[starts_with_letter], _SUMMARY_LABEL)
        if not has_label.any():
            continue
        is_mostly_numbers = matches(cells, _STARTS_AS_NUMBER).mean() >= 0.5
        if is_mostly_numbers:
            marked |= has_label & (is_near_end | (column == 0))
        elif is_near_end[has_label].all():
            # In a column of words, `Max` may be an operating mode. A footer differs in that it names each statistic
            # once, and nothing but statistics follows it.
            distinct_labels = set(zip(table.file_numbers[has_label], cells[has_label], strict=True))
            next_is_label_or_end = np.append(has_label[1:], True) | (rows_to_end == 1)
            if len(distinct_labels) == has_label.sum() and next_is_label_or_end[has_label].all():
                marked |= has_label
    return marked


def bad_quality(table: Table, layout: Layout, kept: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """Marks the rows that each quality column calls bad. The result is keyed by that column and its entry.

    A quality column is ignored if it describes a column that the steps do not use. Only the `kept` rows are used to
    learn which codes a column has.
    """
    is_bad_by_column = {}
    used_columns = {*layout.numeric, layout.episode}
    words_by_column = [words_of(name) for name in table.names]
    for column, words in enumerate(words_by_column):
        if column in used_columns or not table.is_per_row(column):
            continue
        is_named_quality = bool(_QUALITY_WORDS.intersection(words))
        if not is_named_quality and not _STATUS_WORDS.intersection(words):
            if _holds_only_quality_words(table, column, kept):
                is_bad_by_column[column, 0] = matches(table.texts(column), _BAD)
            continue

        described = _described_columns(column, words_by_column)
        if described and not used_columns.intersection(described):
            continue
        # `steam quality` is a measurement, unless there is also a column named `steam`.
        may_be_measurement = bool(_subject_of(words)) and not described
        is_certain = is_named_quality and not may_be_measurement
        for entry in range(table.width(column)):
            is_bad_by_column[column, entry] = _is_called_bad(table, column, entry, kept, is_certain)
    return is_bad_by_column


def _subject_of(words: list[str]) -> list[str]:
    """What a quality column is about: `level` for `Level quality code`, and nothing for `OPC quality`."""
    rest = [word for word in words if word not in _QUALITY_WORDS | _STATUS_WORDS | _FILLER_WORDS]
    return words_of(" ".join(rest)) if rest else []


def _described_columns(quality_column: int, words_by_column: list[list[str]]) -> list[int]:
    """The columns whose quality this column gives. There is none if it is about the whole row or an absent column."""
    words = words_by_column[quality_column]
    subject = _subject_of(words)
    if subject:
        return [column for column, name in enumerate(words_by_column) if name in (subject, [*subject, "value"])]
    # If several columns are named just `Quality`, each belongs to the column on its left.
    return [quality_column - 1] if words_by_column.count(words) > 1 else []


def _holds_only_quality_words(table: Table, column: int, kept: np.ndarray) -> bool:
    """Whether every cell is blank or a word such as Good or Bad, which shows a quality column under any name."""
    if not table.is_text(column) or table.width(column) != 1:
        return False
    pattern = re.compile(rf"|{_GOOD}|{_BAD}", re.IGNORECASE)
    return all(map(pattern.fullmatch, table.texts(column)[kept]))


def _is_called_bad(table: Table, column: int, entry: int, kept: np.ndarray, is_certain: bool) -> np.ndarray:
    """Marks the bad rows. If the column `is_certain` to be about quality, anything but its good value is bad."""
    codes = table.numbers(column)[:, entry].astype(float)
    is_bad = _has_bad_code(table, column, entry, codes, kept, is_certain)
    if table.is_text(column):
        cells = table.texts(column, entry)
        is_bad |= matches(cells, _BAD)
        is_good = matches(cells, _GOOD)
        if is_certain and is_good.any():
            is_word = (cells != "") & np.isnan(codes)
            is_bad |= is_word & ~is_good
    return is_bad


def _has_bad_code(
    table: Table, column: int, entry: int, codes: np.ndarray, kept: np.ndarray, is_certain: bool
) -> np.ndarray:
    """Marks the rows whose numeric quality code is bad. `codes` is NaN where a cell holds no number."""
    none_is_bad = np.zeros(len(codes), bool)
    has_code = np.isfinite(codes)
    distinct, counts = np.unique(codes[has_code & kept], return_counts=True)
    are_whole_numbers = not (distinct % 1).any()
    if not are_whole_numbers or not 1 < len(distinct) <= _MAX_QUALITY_CODES:
        return none_is_bad
    if _OPC_DA_GOOD in distinct:
        low_bytes = np.where(has_code, codes, 0) % 256
        return has_code & (low_bytes < _OPC_DA_GOOD)
    if 0 in distinct and np.abs(distinct).max() >= _OPC_UA_NOT_GOOD:
        return has_code & (np.abs(codes) >= _OPC_UA_NOT_GOOD)
    if not is_certain:
        return none_is_bad
    if "valid" in canonical_name(table.names[column]) and distinct.tolist() == [0, 1]:
        return codes == 0

    # Plant databases disagree on whether 0 or 1 means good, but most rows of a useful log are good.
    commonest = distinct[counts.argmax()]
    is_bad = has_code & (codes != commonest)
    if counts.max() < _MIN_GOOD_SHARE * counts.sum():
        other = table.quote(int((is_bad & kept).argmax()), column, entry)
        raise TetherError(
            f"cannot tell which quality code is good in {table.title}: {other}, and {counts.max():,} of "
            f"{counts.sum():,} rows have {commonest:.0f}. Write Good and Bad there, or rename the column to ignore it."
        )
    return is_bad
