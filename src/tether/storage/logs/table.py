"""A log as named columns, whatever file it came from, and the names that people give those columns."""

import abc
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tether.errors import TetherError
from tether.storage.logs import numbers

_SAME = {
    "observation": "obs observations state states",
    "action": "act actions",
    "reward": "rewards rew",
    "cost": "costs",
    "mask": "masks",
    "terminated": "terminal terminals termination terminations",
    "truncated": "timeout timeouts truncation truncations",
    "done": "dones",
    "episode": "episodes",
    "info": "infos",
}
_WORDS = {other: word for word, others in _SAME.items() for other in others.split()}


def plain(name: str) -> str:
    """Without its case, its punctuation and a unit in brackets, so that `Obs[3] (K)` is `observation_3`."""
    name = re.sub(r"\([^)]*[^\d)][^)]*\)|\[[^]]*[^\d\]'\"][^]'\"]*]", "", name) if name[:1] not in "([" else name
    words = [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name.lower())]
    first = int(words[:1] == ["next"])
    return ".".join(_WORDS.get(word, word) if place == first else word for place, word in enumerate(words))


def words_of(name: str) -> list[str]:
    """The words of its plain form, where a capital also begins a word, as in `StatusCode`."""
    return plain(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)).split(".")


def matches(cells: np.ndarray, pattern: str) -> np.ndarray:
    """Marks the cells whose whole text matches the pattern, in any case."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    compiled = re.compile(pattern, re.IGNORECASE | re.DOTALL)
    return np.array([bool(compiled.fullmatch(text)) for text in distinct], bool)[codes]


class Table(abc.ABC):
    """`names` are as the user wrote them. One may stand for a single column, or for an array of several.

    A column's place is its index in `names`. Call `prepare` before asking for any cells.
    """

    rows: int
    exports: np.ndarray  # for each row, which of the files that were joined it came from
    overfull: np.ndarray  # marks the rows that have more cells than the header

    def __init__(self, title: str, names: Iterable[str]) -> None:
        self.title = title
        self.names = list(names)
        self._places = defaultdict[str, list[int]](list)
        for place, name in enumerate(self.names):
            self._places[plain(name)].append(place)

    @abc.abstractmethod
    def prepare(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        """Loads the rows. The `needed` columns must hold numbers, and the `optional` ones may."""

    @abc.abstractmethod
    def numbers(self, place: int) -> np.ndarray:
        """As `[row, entry]`, with NaN in a cell that holds no number."""

    @abc.abstractmethod
    def texts(self, place: int, entry: int = 0) -> np.ndarray:
        """Each row's cell, as a Python string."""

    @abc.abstractmethod
    def row_name(self, row: int) -> str:
        """As the user's own editor counts it."""

    @abc.abstractmethod
    def cell_name(self, row: int, place: int, entry: int = 0) -> str:
        """As the user's own editor counts it."""

    def width(self, place: int) -> int:
        return 1

    def is_column(self, place: int) -> bool:
        """Whether it has something for each row. An archive may also hold other arrays."""
        return True

    def is_text(self, place: int) -> bool:
        return True

    def single_columns(self) -> list[int]:
        return [place for place in range(len(self.names)) if self.is_column(place) and self.width(place) == 1]

    def quote(self, row: int, place: int, entry: int = 0) -> str:
        """Says where a cell is and what it holds."""
        text = self.texts(place, entry)[row]
        shown = f"{text!r:.40}" if text else "blank"
        return f"{self.cell_name(row, place, entry)} is {shown}"

    def find(self, name: str) -> int | None:
        """Two that read alike are told apart only by a key of the user's own, as `observation.T` is from `.t`."""
        places = self._places.get(plain(name), [])
        exact = [place for place in places if self.names[place].strip() == name and "." in name]
        if len(exact or places) > 1:
            alike = " and ".join(f"{self.names[place]!r:.40}" for place in places[:2])
            raise TetherError(f"{self.title} has {alike}, and either could be {name}. Keep one.")
        return next(iter(exact or places), None)

    def find_all(self, stems: Sequence[str], size: int) -> list[int]:
        """The places of an array's entries: under names numbered from 0 or from 1, or under one name."""
        for stem in stems:
            numbered = (re.fullmatch(rf"{re.escape(plain(stem))}\.([0-9]{{1,9}})", key) for key in self._places)
            numbers = sorted(int(found[1]) for found in numbered if found)
            if numbers in (list(range(size)), list(range(1, size + 1))) and (
                size > 1 or plain(stem) not in self._places
            ):
                return [int(self.find(f"{stem}_{number}") or 0) for number in numbers]
            whole = self.find(stem)
            if whole is not None and self.width(whole) == size:
                return [whole]
            if numbers or (whole is not None and stem == stems[0]):
                has = f"{len(numbers)}, from {numbers[0]} to {numbers[-1]}" if numbers else self.width(whole or 0)
                raise TetherError(f"{stem} has {size:,} entries in this environment, but {self.title} has {has}.")
        return []


class Arrays(Table):
    """Those of an .npz file or a Minari dataset."""

    def __init__(self, title: str, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(title, arrays)
        self._arrays = [np.atleast_1d(array) for array in arrays.values()]

    def prepare(self, needed: Sequence[int], optional: Sequence[int]) -> None:
        self.rows = len(self._arrays[needed[0]])
        self.exports = np.zeros(self.rows, int)
        self.overfull = np.zeros(self.rows, bool)
        for place in needed:
            array = self._arrays[place]
            if array.dtype.kind not in "biufSU":
                raise TetherError(f"{self.names[place]} in {self.title} should be numbers, but is {array.dtype}.")
            if len(array) != self.rows:
                raise TetherError(
                    f"{self.title} has {self.rows:,} rows of {self.names[needed[0]]}, but {len(array):,} of "
                    f"{self.names[place]}. Give each a row for every step."
                )

    def width(self, place: int) -> int:
        return int(np.prod(self._arrays[place].shape[1:]))

    def is_column(self, place: int) -> bool:
        array = self._arrays[place]
        return len(array) == self.rows and array.dtype.kind in "biufSUMm"

    def is_text(self, place: int) -> bool:
        return self._arrays[place].dtype.kind in "SUM"

    def numbers(self, place: int) -> np.ndarray:
        if self.is_text(place):
            entries = range(self.width(place))
            return np.column_stack([numbers.parse(self.texts(place, entry), ".") for entry in entries])
        array = self._arrays[place].reshape(self.rows, -1)
        return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array

    def texts(self, place: int, entry: int = 0) -> np.ndarray:
        column = self._arrays[place].reshape(self.rows, -1)[:, entry]
        if column.dtype.kind == "S":
            column = np.strings.decode(column, "utf-8", "replace")
        return np.strings.strip(column.astype(str)).astype(object)

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def cell_name(self, row: int, place: int, entry: int = 0) -> str:
        index = f"{row}, {entry}" if self.width(place) > 1 else f"{row}"
        return f"{self.names[place]}[{index}]"
