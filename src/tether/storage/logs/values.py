"""Holds the numbers in a log's columns, and assembles them into observations and actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tether.spaces import Leaf, Observation, Spaces
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, matches

# The words that a log may have for the two states of a switch, in English, German and French.
ON_WORDS = "true|yes|on|wahr|vrai"
OFF_WORDS = "false|no|off|falsch|faux"


class Values:
    """The numeric columns of a log. `by_column[column]` is `[row, entry]`, with NaN where a reading is missing."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table = table
        self._layout = layout
        self.by_column = {column: table.numbers(column) for column in layout.numeric}

    def side_by_side(self, columns: Sequence[int]) -> np.ndarray:
        """Several columns as one array of `[row, entry]`."""
        return np.hstack([self.by_column[column] for column in columns])

    def leaf(self, leaf: Leaf, columns: Sequence[int], rows: np.ndarray, dtype: Any = None) -> np.ndarray:
        """One array of an observation or an action, as `[row, *leaf.shape]`."""
        return self.side_by_side(columns)[rows].reshape(-1, *leaf.shape).astype(dtype or leaf.stored)

    def observation(self, spaces: Spaces, rows: np.ndarray) -> Observation:
        """The observations in these rows. If the environment has masks but the log has none, every action is legal."""
        leaves = zip(spaces.observation, self._layout.observation, strict=True)
        parts = tuple(self.leaf(leaf, columns, rows) for leaf, columns in leaves)
        if not spaces.masked:
            return Observation(parts, mask=None)
        if not self._layout.mask:
            return Observation(parts, mask=np.ones((len(rows), sum(spaces.actions.choices)), bool))
        return Observation(parts, mask=self.side_by_side(self._layout.mask)[rows] > 0)

    def action(self, spaces: Spaces, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The actions in these rows, as an array for each leaf of the action space."""
        leaves = zip(spaces.actions.leaves, self._layout.action, strict=True)
        return tuple(self.leaf(leaf, columns, rows, leaf.dtype) for leaf, columns in leaves)

    def scalars(self, column: int | None) -> np.ndarray:
        """The one number that the column has in each row. A column that the log lacks is all NaN."""
        if column is None:
            return np.full(self._table.row_count, np.nan)
        return self.by_column[column][:, 0].astype(float)

    def flag(self, column: int | None) -> np.ndarray:
        return self.scalars(column) == 1

    def episode_ends(self) -> np.ndarray:
        """Marks the rows that a flag calls the last of an episode."""
        layout = self._layout
        return self.flag(layout.terminated) | self.flag(layout.truncated) | self.flag(layout.done)

    def readable_cells(self) -> dict[int, np.ndarray]:
        """For each column of text, marks the cells that hold a number or the state of a switch."""
        readable_by_column = {}
        for column in filter(self._table.is_text, self.by_column):
            is_not_number = np.isnan(self.by_column[column][:, 0])
            is_readable = ~is_not_number
            is_readable[is_not_number] = matches(self._table.texts(column)[is_not_number], f"{ON_WORDS}|{OFF_WORDS}")
            readable_by_column[column] = is_readable
        return readable_by_column
