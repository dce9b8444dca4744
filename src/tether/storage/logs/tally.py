"""Keeps count of the rows of a log that are left out, and of the reason for each."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tether.errors import counted


class _Example(NamedTuple):
    row: int
    description: str


class Tally:
    """The rows of a log that are still in use. A row that is left out is counted once, under the first reason found."""

    def __init__(self, is_body: np.ndarray) -> None:
        self.is_body = is_body  # marks every row except the header's rows of measurement units, such as `kg/s`
        self.kept = is_body  # marks the rows that have not been left out
        self._counts_by_reason = Counter[str]()
        self._first_examples: dict[str, _Example] = {}

    def leave_out(self, marked: np.ndarray | np.bool_, reason: str, describe: Callable[[int], str]) -> None:
        """Leave out the marked rows.

        Args:
            marked: A Boolean for each row of the table.
            reason: A phrase that can follow a number of rows, such as `of bad quality`.
            describe: Tells the user where a row is, given its index.
        """
        newly_left_out = marked & self.kept
        if not newly_left_out.any():
            return
        self.kept = self.kept & ~newly_left_out
        self._counts_by_reason[reason] += int(newly_left_out.sum())
        first_row = int(newly_left_out.argmax())
        example = self._first_examples.get(reason)
        if example is None or first_row < example.row:
            self._first_examples[reason] = _Example(row=first_row, description=describe(first_row))

    def reasons(self) -> list[str]:
        """A phrase for each reason, with its count and its first example. The commonest reason comes first."""
        phrases = []
        for reason, count in self._counts_by_reason.most_common():
            example = self._first_examples[reason].description
            if count > 1:
                example = f"the first: {example}"
            phrases.append(f"{counted(count, 'row')} {reason} ({example})")
        return phrases
