"""Reads a CSV file in the forms in which spreadsheets and historians (a plant's databases of readings) save it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from tether.errors import TetherError
from tether.storage.logs import numbers
from tether.storage.logs.table import Table, canonical_name

_SEPARATORS = ",;\t|"
# A title or notes may come before the header, which is looked for in this many lines.
_MAX_HEADER_LINE = 100
# pandas reads this many cells at a time, and they are then packed into NumPy's strings.
_CELLS_PER_CHUNK = 10**6
# NumPy's own strings take a quarter of the memory that Python's do.
_STRING = np.dtypes.StringDType()
# A single row with extra cells is garbled. If more than this share of the rows have them, the cause is in the format:
# a column has no name, or the numbers contain the separator.
_MAX_SHARE_WITH_EXTRA_CELLS = 0.1


class _Header(NamedTuple):
    line: int  # counted from 1
    separator: str


class CsvTable(Table):
    """A log in a CSV file. A canonical name is one without its case, punctuation or unit: see `canonical_name`.

    Args:
        path: The file.
        is_header: Tells from the canonical names in a line whether it could be the header. Of the lines that could,
            the one with the most cells is taken.
        example_header: Shown to the user if no line could be the header.
    """

    def __init__(self, path: Path, is_header: Callable[[set[str]], bool], example_header: str) -> None:
        self._path = path
        self._header = self._find_header(is_header, example_header)
        self._decimal_mark = "."

        # A record is a row of the file from the header on. Blank lines, remarks and repeated headers are records too.
        raw_columns = self._read_records()
        # A quoted cell may hold line breaks, which move every later record down.
        line_breaks = sum(np.strings.count(cells, "\n") for cells in raw_columns)
        earlier_line_breaks = np.cumsum(line_breaks) - line_breaks
        self._line_of_record = self._header.line + np.arange(len(raw_columns[0])) + earlier_line_breaks
        self._cells_by_column = [np.strings.strip(cells) for cells in raw_columns]

        names = [cells[0] for cells in self._cells_by_column]
        while not names[-1]:
            names.pop()
        super().__init__(str(path), names)

    def _open(self) -> TextIO:
        # A byte that is not UTF-8 can only be in a name or a remark, so replacing it loses no number.
        return self._path.open(encoding="utf-8-sig", errors="replace")

    def _find_header(self, is_header: Callable[[set[str]], bool], example_header: str) -> _Header:
        with self._open() as file:
            first_lines = list(itertools.islice(file, _MAX_HEADER_LINE))
        if any("\0" in text for text in first_lines):
            raise TetherError(f"{self._path} is not UTF-8 text. Save it as CSV UTF-8.")
        candidates = [
            _Header(line=line, separator=separator)
            for line, text in enumerate(first_lines, 1)
            for separator in _SEPARATORS
            if is_header({canonical_name(name.strip(' "')) for name in text.split(separator)})
        ]
        if not candidates:
            first_text = next((text.strip() for text in first_lines if text.strip()), None)
            start = f"It starts {first_text!r:.80}." if first_text else "It is empty."
            raise TetherError(f"{self._path} has no line that names its columns, such as {example_header}. {start}")
        return max(candidates, key=lambda header: first_lines[header.line - 1].count(header.separator))

    def _read_records(self) -> list[np.ndarray]:
        """Every cell from the header on, as an array of text for each column."""
        import pandas as pd

        width = 1 + max(text.count(self._header.separator) for _, text in self._numbered_lines())
        chunks = []
        with self._open() as file:
            # A title may have unpaired quotes, so it is skipped before pandas sees the file.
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
                    chunksize=1 + _CELLS_PER_CHUNK // width,
                )
                for chunk in reader:
                    chunks.append([chunk[column].to_numpy().astype(_STRING) for column in range(width)])
            except pd.errors.ParserError as error:
                raise self._quoting_error(str(error).strip()) from None
        return [np.concatenate(pieces) for pieces in zip(*chunks, strict=True)]

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        """The number and the text of each line from the header on."""
        with self._open() as file:
            for line, text in enumerate(file, 1):
                if line < self._header.line:
                    continue
                # pandas would end a cell at this byte, and take the digits before it for the whole number.
                if "\0" in text:
                    raise TetherError(f"line {line} of {self._path} holds a zero byte. Remove that damaged line.")
                yield line, text

    def _quoting_error(self, pandas_message: str) -> TetherError:
        """pandas counts records and not lines, so the error names the last line that has an unpaired quote."""
        unpaired = [line for line, text in self._numbered_lines() if text.count('"') % 2]
        where = f"line {unpaired[-1]} of {self._path}" if unpaired else self._path
        cause = re.sub(r"^.*C error: | starting at row \d+", "", pandas_message)
        return TetherError(f"{where} is not CSV ({cause}). Look at its quotes.")

    def load_rows(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        self._require_closed_quotes()
        first_cells, *other_columns = self._cells_by_column
        is_filled = [cells != "" for cells in self._cells_by_column]  # [column][record]
        others_are_blank = ~np.any(is_filled[1:], axis=0)
        # A remark starts with #. So does a spreadsheet's error, such as #N/A, but that has other cells beside it.
        is_blank_or_remark = others_are_blank & ((first_cells == "") | np.strings.startswith(first_cells, "#"))
        # Files that were joined together repeat their header. A byte-order mark may come before its first name.
        is_header = np.all([cells == cells[0] for cells in other_columns], axis=0)
        is_header &= np.strings.find(first_cells, first_cells[0]) >= 0

        self._record_of_row = np.flatnonzero(~is_blank_or_remark & ~is_header)
        self.row_count = len(self._record_of_row)
        self.file_numbers = np.cumsum(is_header)[self._record_of_row]
        self.has_extra_cells = np.zeros(self.row_count, bool)
        for unnamed_column_is_filled in is_filled[len(self.names) :]:
            self.has_extra_cells |= unnamed_column_is_filled[self._record_of_row]
        self._require_few_extra_cells()
        self._decimal_mark = self._find_decimal_mark(needed, optional)

    def _require_closed_quotes(self) -> None:
        """A quote that is closed by accident on a later line would hide the rows in between."""
        for cells in self._cells_by_column:
            holds_whole_row = np.strings.count(cells, self._header.separator) >= len(self.names) - 1
            runs_on = holds_whole_row & (np.strings.find(cells, "\n") >= 0)
            if runs_on.any():
                line = self._line_of_record[runs_on.argmax()]
                raise TetherError(f"line {line} of {self.title} has a quote that runs on over the next rows. Close it.")

    def _require_few_extra_cells(self) -> None:
        if self.has_extra_cells.sum() <= _MAX_SHARE_WITH_EXTRA_CELLS * self.row_count:
            return
        row = int(self.has_extra_cells.argmax())
        record = self._record_of_row[row]
        cell_count = 1 + max(column for column, cells in enumerate(self._cells_by_column) if cells[record] != "")
        if self._header.separator == ",":
            advice = "With decimal commas, separate the cells by semicolons."
        else:
            advice = "Give every column a name."
        raise TetherError(
            f"{self.row_name(row)} of {self.title} has {cell_count} cells, and its header {len(self.names)}. {advice}"
        )

    def _find_decimal_mark(self, needed: Sequence[int], optional: Sequence[int]) -> str:
        """The first number that can be read in only one way decides the decimal mark of the whole file."""
        first_ambiguous = None
        for column in (*needed, *optional):
            for row, text in enumerate(self.texts(column)):
                mark = numbers.decimal_mark_of(text)
                if mark and not self.has_extra_cells[row]:
                    return mark
                if first_ambiguous or column not in needed:
                    continue
                # A point is taken for a decimal point, unless semicolons between the cells suggest a European file.
                may_separate_thousands = "," in text or self._header.separator == ";"
                if may_separate_thousands and numbers.AMBIGUOUS_NUMBER.fullmatch(text):
                    first_ambiguous = f"{self.cell_name(row, column)} of {self.title} is {text}"
        if first_ambiguous:
            raise TetherError(
                f"{first_ambiguous}, and no number shows whether that mark separates decimals or thousands. "
                "Save the file with commas between the cells and points in the numbers."
            )
        return "."

    def numbers(self, column: int) -> np.ndarray:
        return numbers.parse(self.texts(column), self._decimal_mark)[:, None]

    def texts(self, column: int, entry: int = 0) -> np.ndarray:
        return self._cells_by_column[column].astype(object)[self._record_of_row]

    def row_name(self, row: int) -> str:
        return f"line {self._line_of_record[self._record_of_row[row]]}"

    def cell_name(self, row: int, column: int, entry: int = 0) -> str:
        return f"{self.row_name(row)}, column {column + 1} ({self.names[column]:.40})"
