"""Keeps count of the rows of a log that are left out, and of why."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


class Tally:
    """A row is counted once, under the first reason that is found for it."""

    def __init__(self, counted: np.ndarray) -> None:
        self.counted = counted  # all rows but those that belong to the header
        self.kept = counted
        self._counts = Counter[str]()
        self._examples: dict[str, tuple[int, str]] = {}

    def leave_out(self, rows: Any, reason: str, describe: Callable[[int], str]) -> None:
        """`rows` marks them. `reason` follows their number, and `describe` points to one of them."""
        new = rows & self.kept
        if not new.any():
            return
        self.kept = self.kept & ~new
        self._counts[reason] += int(new.sum())
        first = int(new.argmax())
        if reason not in self._examples or first < self._examples[reason][0]:
            self._examples[reason] = (first, describe(first))

    def reasons(self) -> list[str]:
        """A phrase for each, the commonest first."""
        phrases = []
        for reason, count in self._counts.most_common():
            example = self._examples[reason][1]
            if count > 1:
                example = f"the first: {example}"
            phrases.append(f"{counted(count, 'row')} {reason} ({example})")
        return phrases
