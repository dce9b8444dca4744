"""A log as named columns, whatever kind of file it came from, and the ways in which people spell those names."""

import abc
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tether.errors import TetherError
from tether.storage.logs import numbers

_SYNONYMS = {
    "observation": ("obs", "observations", "state", "states"),
    "action": ("act", "actions"),
    "reward": ("rewards", "rew"),
    "cost": ("costs",),
    "mask": ("masks",),
    "terminated": ("terminal", "terminals", "termination", "terminations"),
    "truncated": ("timeout", "timeouts", "truncation", "truncations"),
    "done": ("dones",),
    "episode": ("episodes",),
    "info": ("infos",),
}
_CANONICAL_WORDS = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms}
# Text in brackets is a unit, as in `(K)` or `[m/s]`, unless it is an index or a quoted key, as in `[3]` or `['level']`.
_UNIT_IN_BRACKETS = r"\([^)]*[^\d)][^)]*\)|\[[^]]*[^\d\]'\"][^]'\"]*]"
_NUMBER_OR_WORD = r"\d+|[^\W\d_]+"
_BEFORE_CAPITALISED_WORD = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"


def canonical_name(name: str) -> str:
    """A column's name without its case, punctuation, unit or choice of synonym: `Obs[3] (K)` is `observation.3`."""
    if not name.startswith(("(", "[")):
        name = re.sub(_UNIT_IN_BRACKETS, "", name)
    # Leading zeros are dropped, so that `obs03` is the same as `obs3`.
    words = [word.lstrip("0") or "0" for word in re.findall(_NUMBER_OR_WORD, name.lower())]
    # Only the word that names the part of a step has synonyms. Later words are the user's own keys.
    position = 1 if words[:1] == ["next"] else 0
    if position < len(words):
        words[position] = _CANONICAL_WORDS.get(words[position], words[position])
    return ".".join(words)


def words_of(name: str) -> list[str]:
    """The words of a name's canonical form. Here a capital letter also begins a word, as in `StatusCode`."""
    return canonical_name(re.sub(_BEFORE_CAPITALISED_WORD, " ", name)).split(".")


def matches(cells: np.ndarray, pattern: str) -> np.ndarray:
    """Marks the cells whose whole text matches the pattern, ignoring case."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    compiled = re.compile(pattern, re.IGNORECASE | re.DOTALL)
    return np.array([bool(compiled.fullmatch(text)) for text in distinct], bool)[codes]


class Table(abc.ABC):
    """The cells of a log. Call `load_rows` before asking for any of them.

    A column is identified by its index in `names`, which holds the names as the user wrote them. A column of a CSV file
    has one entry in each row, but an array of an .npz file is a single column that may have several.
    """

    row_count: int
    file_numbers: np.ndarray  # if several files were joined into this one, which of them each row came from
    has_extra_cells: np.ndarray  # marks the rows that have more cells than the header

    def __init__(self, title: str, names: Iterable[str]) -> None:
        self.title = title  # what a message calls the log
        self.names = list(names)
        self._columns_by_name = defaultdict[str, list[int]](list)
        for column, name in enumerate(self.names):
            self._columns_by_name[canonical_name(name)].append(column)

    @abc.abstractmethod
    def load_rows(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        """Load and check the rows. The `needed` columns must hold numbers, and the `optional` columns may."""

    @abc.abstractmethod
    def numbers(self, column: int) -> np.ndarray:
        """The column as `[row, entry]`, with NaN in each cell that holds no number."""

    @abc.abstractmethod
    def texts(self, column: int, entry: int = 0) -> np.ndarray:
        """Each row's cell, as a Python string."""

    @abc.abstractmethod
    def row_name(self, row: int) -> str:
        """Where the row is, counted as the user's own editor counts it."""

    @abc.abstractmethod
    def cell_name(self, row: int, column: int, entry: int = 0) -> str:
        """Where the cell is, counted in the same way as in `row_name`."""

    def width(self, column: int) -> int:
        """The number of entries that the column has in each row."""
        return 1

    def is_per_row(self, column: int) -> bool:
        """Whether the column has a value for each row. An .npz file may also hold other arrays, such as a seed."""
        return True

    def is_text(self, column: int) -> bool:
        """Whether the column's cells have to be parsed from text."""
        return True

    def scalar_columns(self) -> list[int]:
        return [column for column in range(len(self.names)) if self.is_per_row(column) and self.width(column) == 1]

    def quote(self, row: int, column: int, entry: int = 0) -> str:
        """A phrase for a message, which says where a cell is and what it holds."""
        text = self.texts(column, entry)[row]
        content = f"{text!r:.40}" if text else "blank"
        return f"{self.cell_name(row, column, entry)} is {content}"

    def find(self, name: str) -> int | None:
        """The column whose name has the same canonical form, or None. Raises TetherError if there are several."""
        columns = self._columns_by_name.get(canonical_name(name), [])
        # A user's keys may differ only in case, as `observation.T` and `observation.t` do, so an exact match wins.
        is_key = "." in name or not name.islower()
        exact_matches = [column for column in columns if is_key and self.names[column].strip() == name]
        best_matches = exact_matches or columns
        if len(best_matches) > 1:
            both = " and ".join(f"{self.names[column]!r:.40}" for column in columns[:2])
            raise TetherError(f"{self.title} has {both}, and either could be {name}. Keep one.")
        return best_matches[0] if best_matches else None

    def find_array(self, names: Sequence[str], size: int) -> list[int]:
        """The columns of an array with `size` entries, under the first of its `names` that the table has.

        The entries are either in columns that are numbered from 0 or from 1, or all in one column. The result is empty
        if the table lacks the array, and TetherError is raised if the array has the wrong size.
        """
        for name in names:
            suffixes = self._number_suffixes(name)
            is_complete = suffixes in (list(range(size)), list(range(1, size + 1)))
            # If there is both a `temp` and a `temp1`, the second is another key, and not the only entry of the first.
            is_another_key = size == 1 and canonical_name(name) in self._columns_by_name
            if is_complete and not is_another_key:
                numbered = [self.find(f"{name}_{suffix}") for suffix in suffixes]
                return [column for column in numbered if column is not None]

            whole = self.find(name)
            if whole is not None and self.width(whole) == size:
                return [whole]
            wrong_size = f"{name} has {size:,} entries in this environment, but {self.title} has"
            if suffixes:
                raise TetherError(f"{wrong_size} {len(suffixes)}, from {suffixes[0]} to {suffixes[-1]}.")
            if whole is not None and name == names[0]:
                raise TetherError(f"{wrong_size} {self.width(whole)}.")
        return []

    def _number_suffixes(self, name: str) -> list[int]:
        """The numbers that follow this name in the names of columns, in order: 0 and 1 for `obs0` and `obs1`."""
        pattern = re.compile(rf"{re.escape(canonical_name(name))}\.([0-9]{{1,9}})")
        return sorted(int(match[1]) for match in map(pattern.fullmatch, self._columns_by_name) if match)


# NumPy's codes for kinds of dtype: Boolean, signed, unsigned and float; bytes and text; a date and a duration.
_NUMBER_KINDS = "biuf"
_STRING_KINDS = "SU"
_DATE_KIND = "M"
_DURATION_KIND = "m"


class ArrayTable(Table):
    """A log that is made of named arrays, as an .npz file or a Minari dataset is."""

    def __init__(self, title: str, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(title, arrays)
        self._arrays = [np.atleast_1d(array) for array in arrays.values()]

    def load_rows(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        self.row_count = len(self._arrays[needed[0]])
        self.file_numbers = np.zeros(self.row_count, int)
        self.has_extra_cells = np.zeros(self.row_count, bool)
        for column in needed:
            array = self._arrays[column]
            if array.dtype.kind not in _NUMBER_KINDS + _STRING_KINDS:
                raise TetherError(f"{self.names[column]} in {self.title} should be numbers, but is {array.dtype}.")
            if len(array) != self.row_count:
                raise TetherError(
                    f"{self.title} has {self.row_count:,} rows of {self.names[needed[0]]}, but {len(array):,} of "
                    f"{self.names[column]}. Give each a row for every step."
                )

    def width(self, column: int) -> int:
        return int(np.prod(self._arrays[column].shape[1:]))

    def is_per_row(self, column: int) -> bool:
        array = self._arrays[column]
        is_readable = array.dtype.kind in _NUMBER_KINDS + _STRING_KINDS + _DATE_KIND + _DURATION_KIND
        return is_readable and len(array) == self.row_count

    def is_text(self, column: int) -> bool:
        return self._arrays[column].dtype.kind in _STRING_KINDS + _DATE_KIND

    def numbers(self, column: int) -> np.ndarray:
        if self.is_text(column):
            entries = range(self.width(column))
            return np.column_stack([numbers.parse(self.texts(column, entry), ".") for entry in entries])
        array = self._arrays[column].reshape(self.row_count, -1)
        return array / np.timedelta64(1, "s") if array.dtype.kind == _DURATION_KIND else array

    def texts(self, column: int, entry: int = 0) -> np.ndarray:
        cells = self._arrays[column].reshape(self.row_count, -1)[:, entry]
        if cells.dtype.kind == "S":
            cells = np.strings.decode(cells, "utf-8", "replace")
        return np.strings.strip(cells.astype(str)).astype(object)

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def cell_name(self, row: int, column: int, entry: int = 0) -> str:
        index = f"{row}, {entry}" if self.width(column) > 1 else f"{row}"
        return f"{self.names[column]}[{index}]"
