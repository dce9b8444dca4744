"""Reads a CSV file as a spreadsheet or a historian saves it."""

import contextlib
import csv
import itertools
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.spelling import TRUTHS
from tether.storage.logs_table import Table, plain

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES, _ROWS_AT_ONCE = 100, 4096
_WORDS = {
    **{word: float(truth) for word, truth in TRUTHS.items()},
    "wahr": 1.0,
    "falsch": 0.0,
    "vrai": 1.0,
    "faux": 0.0,
}
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_NUMBER = re.compile(r"[+-]?[\d'’\s.,]*?(?P<mark>[.,])\d*(e[+-]?\d+)?", re.I)


class Sheet(Table):
    """Its header is the first line of which `is_header` is true, given the plain names in it."""

    def __init__(self, path: Path, is_header: Callable[[set[str]], bool], wanted: str) -> None:
        self._path, self._lines = path, np.zeros(0, int)
        tops = {}
        for self._separator in _SEPARATORS:
            with contextlib.closing(self._rows()) as rows:
                tops[self._separator] = list(itertools.islice(rows, _MOST_TITLE_LINES))
        found = [
            (len(cells), -line, separator, cells)
            for separator, rows in tops.items()
            for line, cells in rows
            if is_header(set(map(plain, cells)))
        ]
        if not found:
            first = next((f"It starts {','.join(cells)!r:.80}." for _, cells in tops[","]), "It is empty.")
            raise TetherError(f"{path} has no line that names its columns, such as {wanted}. {first}")
        _, line, self._separator, names = max(found)
        self._header = -line
        super().__init__(str(path), names)

    def _rows(self, after: int = 0) -> Generator[tuple[int, list[str]], None, None]:
        """Those that are not blank, each with the number of its line. Only a title may have stray quotes."""
        # A byte that is not UTF-8 can only be in a name or a remark, and no number is lost with it.
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines, first = itertools.islice(file, after, None), after + 1
            reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=after > 0)
            try:
                for cells in reader:
                    if "\0" in (text := "".join(cells)):
                        raise TetherError(f"{self._path} is not UTF-8 text. Save it as CSV UTF-8.")
                    if after and "\n" in text and text.count(self._separator) >= len(self.names) - 1:
                        raise csv.Error("a quote there runs on over the next rows")
                    if text.strip():
                        yield after + reader.line_num, cells
                    first = after + reader.line_num + 1
            except csv.Error as error:
                raise TetherError(f"line {first} of {self._path} is not CSV: {error}. Look at its quotes.") from None

    def _steps(self) -> Iterator[tuple[int, list[str]]]:
        """Files that were joined repeat their header. A remark starts with #, as a spreadsheet's errors do too."""
        count, rows, self.seams = len(self.names), 0, []
        for line, cells in self._rows(self._header):
            if cells[1:] == self.names[1:]:
                self.seams.append(rows)
            elif "".join(cells[count:]).strip():
                raise TetherError(
                    f"line {line} of {self.title} has {len(cells)} cells, and its header {count}. "
                    + "With decimal commas, part the cells by semicolons." * (self._separator == ",")
                )
            elif not cells[0].startswith("#") or "".join(cells[1:]).strip():
                rows += 1
                yield line, cells + [""] * (count - len(cells))

    def where(self, row: int, place: int, entry: int = 0) -> str:
        return self._at(int(self._lines[row]), place)

    def _at(self, line: int, place: int) -> str:
        return f"line {line}, column {place + 1} ({self.names[place].strip():.40}) of {self.title}"

    def _decimal_mark(self, places: Sequence[int]) -> str:
        """The first number that can be read in only one way settles it for the whole file."""
        doubtful = ""
        for line, cells in self._steps():
            for place in places:
                text = cells[place].strip().replace("−", "-")
                if _EITHER.fullmatch(text):
                    doubtful = doubtful or f"{self._at(line, place)} is {text}" * (
                        "," in text or self._separator == ";"
                    )
                elif (found := _NUMBER.fullmatch(text)) and text.count(found["mark"]) == 1:
                    return found["mark"]
        if doubtful:
            raise TetherError(
                f"{doubtful}, and no number shows whether that mark parts thousands. "
                "Save it with commas between the cells and points in the numbers."
            )
        return "."

    def numbers(self, places: Sequence[int], lenient: Sequence[int]) -> dict[int, np.ndarray]:
        mark, steps, lines = self._decimal_mark(places), self._steps(), []
        parts: dict[int, list[np.ndarray]] = {place: [np.zeros(0)] for place in (*lenient, *places)}
        while rows := list(itertools.islice(steps, _ROWS_AT_ONCE)):
            lines += [line for line, _ in rows]
            for place, found in parts.items():
                texts = [cells[place].strip() for _, cells in rows]
                values: Any = (
                    _column(texts, mark) if place in places else [zlib.crc32(x.encode()) or np.nan for x in texts]
                )
                if None in values:
                    index = values.index(None)
                    text = f"{texts[index]!r:.40}" if texts[index] else "empty"
                    raise TetherError(
                        f"{self._at(rows[index][0], place)} is {text}, which is not a number such as 0{mark}5. "
                        "Mend it, or remove the line."
                    )
                found.append(np.array(values, float))
        self._lines = np.array(lines)
        return {place: np.concatenate(found)[:, None] for place, found in parts.items()}


def _column(texts: list[str], mark: str) -> Sequence[float | None]:
    if mark == "." or "." not in "".join(texts):
        with contextlib.suppress(ValueError):
            return [float(text.replace(mark, ".")) for text in texts]
    return [_number(text, mark) for text in texts]


def _number(text: str, mark: str) -> float | None:
    """The other mark may only part thousands."""
    text, other = text.strip().lower().replace("−", "-"), ",."[mark == ","]
    if grouped := re.fullmatch(rf"([+-]?[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}})+)([{mark}]\d*)?", text):
        text = re.sub(r"[^\d+-]", "", grouped[1]) + (grouped[2] or "")
    with contextlib.suppress(ValueError):
        return None if other in text else float(text.replace(mark, "."))
    return _WORDS.get(text)
