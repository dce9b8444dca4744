"""Reads a CSV file as a spreadsheet or a historian saves it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from tether.errors import TetherError
from tether.storage.logs import numbers
from tether.storage.logs.table import Table, plain

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_CELLS_AT_ONCE = 10**6
# One row with too many cells is garbled. If more than this share have too many, the separator is also in the numbers.
_MOST_OVERFULL_SHARE = 0.1
# NumPy's own strings take a quarter of the memory that Python's do.
_STRING = np.dtypes.StringDType()


class _Header(NamedTuple):
    line: int
    separator: str


class Sheet(Table):
    """Its header is the widest of the first lines of which `is_header` is true, given the plain names in it."""

    def __init__(self, path: Path, is_header: Callable[[set[str]], bool], wanted: str) -> None:
        self._path = path
        self._header = self._find_header(is_header, wanted)
        self._decimal_mark = "."
        self._columns = self._read_columns()
        line_breaks = sum(np.strings.count(column, "\n") for column in self._columns)
        self._all_lines = self._header.line + np.arange(len(self._columns[0])) + np.cumsum(line_breaks) - line_breaks
        self._columns = [np.strings.strip(column) for column in self._columns]
        names = [column[0] for column in self._columns]
        while not names[-1]:
            names.pop()
        super().__init__(str(path), names)

    def _open(self) -> TextIO:
        # A byte that is not UTF-8 can only be in a name or a remark, and no number is lost with it.
        return self._path.open(encoding="utf-8-sig", errors="replace")

    def _find_header(self, is_header: Callable[[set[str]], bool], wanted: str) -> _Header:
        with self._open() as file:
            top = list(itertools.islice(file, _MOST_TITLE_LINES))
        if any("\0" in text for text in top):
            raise TetherError(f"{self._path} is not UTF-8 text. Save it as CSV UTF-8.")
        found = [
            _Header(line, separator)
            for line, text in enumerate(top, 1)
            for separator in _SEPARATORS
            if is_header({plain(name.strip(' "')) for name in text.split(separator)})
        ]
        if not found:
            first = next((f"It starts {text.strip()!r:.80}." for text in top if text.strip()), "It is empty.")
            raise TetherError(f"{self._path} has no line that names its columns, such as {wanted}. {first}")
        return max(found, key=lambda header: top[header.line - 1].count(header.separator))

    def _read_columns(self) -> list[np.ndarray]:
        """Every cell from the header on, as text."""
        import pandas as pd

        width = 1 + max(text.count(self._header.separator) for text in self._lines_from_header())
        chunks = []
        with self._open() as file:
            # A title may have stray quotes, so pandas is not shown it.
            for _ in range(self._header.line - 1):
                file.readline()
            try:
                reader = pd.read_csv(
                    file,
                    sep=self._header.separator,
                    names=range(width),
                    index_col=False,
                    dtype=object,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    chunksize=1 + _CELLS_AT_ONCE // width,
                )
                for chunk in reader:
                    chunks.append([chunk[place].to_numpy().astype(_STRING) for place in range(width)])
            except pd.errors.ParserError as error:
                raise self._quote_error(str(error).strip()) from None
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]

    def _lines_from_header(self) -> Iterator[str]:
        with self._open() as file:
            for line, text in enumerate(itertools.islice(file, self._header.line - 1, None), self._header.line):
                # pandas would end a cell at this byte, and take the digits before it for the whole number.
                if "\0" in text:
                    raise TetherError(f"line {line} of {self._path} holds a zero byte. Remove that damaged line.")
                yield text

    def _quote_error(self, cause: str) -> TetherError:
        lines = enumerate(self._lines_from_header(), self._header.line)
        unpaired = [line for line, text in lines if text.count('"') % 2]
        where = f"line {unpaired[-1]} of {self._path}" if unpaired else self._path
        cause = re.sub(r"^.*C error: | starting at row \d+", "", cause)
        return TetherError(f"{where} is not CSV ({cause}). Look at its quotes.")

    def prepare(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        self._require_closed_quotes()
        first = self._columns[0]
        filled = [column != "" for column in self._columns]
        only_first = ~np.any(filled[1:], axis=0)
        # A remark starts with #, but so do a spreadsheet's errors, which have other cells beside them.
        is_blank_or_remark = only_first & ((first == "") | np.strings.startswith(first, "#"))
        # Files that were joined repeat their header, where a byte-order mark may cling to the first name.
        is_header = np.all([column == column[0] for column in self._columns[1:]], axis=0)
        is_header &= np.strings.find(first, first[0]) >= 0
        self._kept = np.flatnonzero(~is_blank_or_remark & ~is_header)

        self.rows = len(self._kept)
        self.exports = np.cumsum(is_header)[self._kept]
        self.overfull = np.zeros(self.rows, bool)
        for beyond_header in filled[len(self.names) :]:
            self.overfull |= beyond_header[self._kept]
        if self.overfull.sum() > _MOST_OVERFULL_SHARE * self.rows:
            row = int(self.overfull.argmax())
            count = 1 + max(place for place, cells in enumerate(filled) if cells[self._kept[row]])
            cure = "Give every column a name."
            if self._header.separator == ",":
                cure = "With decimal commas, part the cells by semicolons."
            raise TetherError(
                f"{self.row_name(row)} of {self.title} has {count} cells, and its header {len(self.names)}. {cure}"
            )
        self._decimal_mark = self._find_decimal_mark(needed, optional)

    def _require_closed_quotes(self) -> None:
        """A quote that is closed by accident on a later line would hide the rows between."""
        for column in self._columns:
            has_whole_row = np.strings.count(column, self._header.separator) >= len(self.names) - 1
            runs_on = has_whole_row & (np.strings.find(column, "\n") >= 0)
            if runs_on.any():
                line = self._all_lines[runs_on.argmax()]
                raise TetherError(f"line {line} of {self.title} has a quote that runs on over the next rows. Close it.")

    def _find_decimal_mark(self, needed: Sequence[int], optional: Sequence[int]) -> str:
        """The first number that can be read in only one way settles it for the whole file."""
        doubtful = None
        for place in (*needed, *optional):
            for row, text in enumerate(self.texts(place)):
                mark = numbers.decimal_mark_of(text)
                if mark and not self.overfull[row]:
                    return mark
                may_be_thousands = "," in text or self._header.separator == ";"
                if not doubtful and place in needed and may_be_thousands and numbers.EITHER_MARK.fullmatch(text):
                    doubtful = f"{self.cell_name(row, place)} of {self.title} is {text}"
        if doubtful:
            raise TetherError(
                f"{doubtful}, and no number shows whether that mark parts thousands. "
                "Save it with commas between the cells and points in the numbers."
            )
        return "."

    def numbers(self, place: int) -> np.ndarray:
        return numbers.parse(self.texts(place), self._decimal_mark)[:, None]

    def texts(self, place: int, entry: int = 0) -> np.ndarray:
        return self._columns[place].astype(object)[self._kept]

    def row_name(self, row: int) -> str:
        return f"line {self._all_lines[self._kept[row]]}"

    def cell_name(self, row: int, place: int, entry: int = 0) -> str:
        return f"{self.row_name(row)}, column {place + 1} ({self.names[place]:.40})"
