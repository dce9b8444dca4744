"""Reads the numeric columns of a log, and leaves out the rows that hold no step of the environment's spaces."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.spaces import Leaf, Observation, Spaces
from tether.storage.logs import markers, numbers
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, matches, plain
from tether.storage.logs.tally import Tally

_ON = "true|yes|on|wahr|vrai"
_OFF = "false|no|off|falsch|faux"
_FLAG = Leaf("choice", (), "bool", (0,), (1,))

# What instruments and historians write for a missing reading: rows of nines, and the ends of 16-bit integers.
_NINES = (999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999)
_MISSING_CODES = (-999, *_NINES, *(-code for code in _NINES), -32768, -32767, 32767, 65535)
# A reward or a cost of 9999 may well be meant.
_MISSING_CODES_OF_SIGNALS = tuple(code for code in _MISSING_CODES if code <= -999.25)
_HUGE = 1e30
# A code is a reading like any other if the column has values this near it, which are about as frequent.
_NEAR = 0.05
_AS_FREQUENT = 3
# A column of measurements has at least this many distinct values.
_VARIED = 20
_CODED = "with a code for a missing value"

# A value outside its space is a slip if it is this rare. If it is more common, the units or the bounds are wrong.
_RARE_SHARE = 0.01
_RARE_ROWS = 3


class Values:
    """`columns[place]` is `[row, entry]`, with NaN where a reading is missing."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table = table
        self._layout = layout
        self.columns = {place: table.numbers(place) for place in layout.numeric}

    def joined(self, places: Sequence[int]) -> np.ndarray:
        return np.hstack([self.columns[place] for place in places])

    def leaf(self, leaf: Leaf, places: Sequence[int], rows: np.ndarray, dtype: Any = None) -> np.ndarray:
        return self.joined(places)[rows].reshape(-1, *leaf.shape).astype(dtype or leaf.stored)

    def observation(self, spaces: Spaces, rows: np.ndarray) -> Observation:
        leaves = zip(spaces.observation, self._layout.observation, strict=True)
        parts = tuple(self.leaf(leaf, places, rows) for leaf, places in leaves)
        if not spaces.masked:
            return Observation(parts, None)
        if not self._layout.mask:
            return Observation(parts, np.ones((len(rows), sum(spaces.actions.choices)), bool))
        return Observation(parts, self.joined(self._layout.mask)[rows] > 0)

    def action(self, spaces: Spaces, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        leaves = zip(spaces.actions.leaves, self._layout.action, strict=True)
        return tuple(self.leaf(leaf, places, rows, leaf.dtype) for leaf, places in leaves)

    def signal(self, place: int | None) -> np.ndarray:
        return np.full(self._table.rows, np.nan) if place is None else self.columns[place][:, 0].astype(float)

    def flag(self, place: int | None) -> np.ndarray:
        return self.signal(place) == 1

    def ends(self) -> np.ndarray:
        """Marks the rows that a flag calls the last of an episode."""
        layout = self._layout
        return self.flag(layout.terminated) | self.flag(layout.truncated) | self.flag(layout.done)

    def readings(self) -> dict[int, np.ndarray]:
        """For each column of text, marks the cells that hold a number or the state of a switch."""
        found = {}
        for place in filter(self._table.is_text, self.columns):
            found[place] = ~np.isnan(self.columns[place][:, 0])
            found[place][~found[place]] = matches(self._table.texts(place)[~found[place]], f"{_ON}|{_OFF}")
        return found


def screen(table: Table, layout: Layout, values: Values, environment: Environment, tally: Tally) -> None:
    """Leaves out the rows of bad quality, those that lack a reading, and those that lie outside the spaces."""
    for (place, entry), bad in markers.bad_quality(table, layout, tally.kept).items():
        tally.leave_out(bad, "of bad quality", functools.partial(table.quote, place=place, entry=entry))

    spaces = environment.spaces
    declared = [environment.declared(leaf) for leaf in spaces.observation]
    observed = [bounded or leaf for leaf, bounded in zip(spaces.observation, declared, strict=True)]
    actions = list(zip(spaces.actions.leaves, layout.action, strict=True))
    next_observed = zip(observed, layout.next_observation, strict=False)
    for leaf, places in (*zip(observed, layout.observation, strict=True), *next_observed, *actions):
        _drop_missing_codes(table, values, leaf, places, tally)

    for place in filter(table.is_text, layout.numeric):
        for entry in range(table.width(place)):
            _read_words(table, layout, values.columns[place][:, entry], place, entry, tally.kept)
    for place in layout.essential:
        missing = ~np.isfinite(values.columns[place])
        tally.leave_out(missing.any(1), "with text or a blank for a number", _describer(table, missing, [place]))
    for place in layout.for_critics:
        _require_zeros_written(table, values, place, tally.kept)
        values.columns[place] = _known_signal(values, layout, place, tally.kept)

    observations = zip(spaces.observation, layout.observation, strict=True)
    next_observations = zip(spaces.observation, layout.next_observation, strict=False)
    flags = [(_FLAG, [place]) for place in layout.flags]
    for leaf, places in (*observations, *next_observations, *actions, *flags):
        _drop_outside_space(table, values, leaf, places, tally)
    for bounded, places in zip(declared, layout.observation, strict=True):
        if bounded:
            _drop_outside_bounds(table, values, bounded, places, tally)
    _drop_forbidden_actions(table, layout, values, spaces, tally)


def _describer(table: Table, faults: np.ndarray, places: Sequence[int]) -> Callable[[int], str]:
    """Gives a function that quotes a row's first fault. `faults` is `[row, entry]`."""

    def describe(row: int) -> str:
        entry = int(faults[row].argmax())
        return table.quote(row, places[entry]) if len(places) > 1 else table.quote(row, places[0], entry)

    return describe


def _missing_codes(column: np.ndarray, codes: Sequence[float], rows: np.ndarray) -> np.ndarray:
    """Marks the values that stand for a missing reading. Only the given `rows` show what is usual."""
    with np.errstate(over="ignore"):
        rounded = column.astype(np.float32)
    is_code = np.isin(rounded, np.array(codes, np.float32))
    others = rounded[rows & ~is_code & np.isfinite(rounded)]
    marked = np.isfinite(column) & (np.abs(rounded) >= np.float32(_HUGE))
    for code in np.unique(rounded[is_code]):
        occurrences = rounded == code
        near = others[np.abs(others - code) <= _NEAR * abs(code)]
        usual_count = np.unique(near, return_counts=True)[1].max(initial=0)
        is_constant_setting = code > 0 and not len(others)
        if not is_constant_setting and (occurrences & rows).sum() > _AS_FREQUENT * usual_count:
            marked |= occurrences
    return marked


def _drop_missing_codes(table: Table, values: Values, leaf: Leaf, places: Sequence[int], tally: Tally) -> None:
    if leaf.kind == "image":
        return
    array = values.joined(places)
    low, high = (bound.ravel() for bound in leaf.bounds)
    coded = np.column_stack([_missing_codes(column, _MISSING_CODES, tally.kept) for column in array.T])
    # A space that names a value, as a choice or as a bound, means it.
    if leaf.kind == "choice":
        coded &= (array < low) | (array > high)
    else:
        coded &= ((array != low) & (array != high)) | (np.abs(array.astype(float)) >= _HUGE)
    tally.leave_out(coded.any(1), _CODED, _describer(table, coded, places))


def _read_words(table: Table, layout: Layout, column: np.ndarray, place: int, entry: int, rows: np.ndarray) -> None:
    """Fills in the states of a switch, such as On and Off. In a column of measurements, `Off` is no reading."""
    unread = np.isnan(column)
    if not unread.any():
        return
    words = np.where(unread, table.texts(place, entry), "")
    _require_one_format(table, layout, np.where(rows, words, ""), place, entry)
    on = matches(words, _ON)
    off = matches(words, _OFF)
    measurements = (rows & ~unread & (column != 0) & (column != 1)).sum()
    if measurements == 0 or place in layout.flags or (on.any() and measurements < (on | off).sum()):
        column[on] = 1
        column[off] = 0
    # A flag may be written only where it is set.
    if place in layout.flags and not (column[rows] == 0).any():
        column[unread & (words == "")] = 0


def _require_one_format(table: Table, layout: Layout, words: np.ndarray, place: int, entry: int) -> None:
    """Some text shows that other rows would be misread, so leaving out its own row is not enough."""
    names = {plain(table.names[other]) for other in layout.numeric if other not in layout.flags}
    for word in dict.fromkeys(words):
        if numbers.decimal_mark_of(word):
            problem = "but other numbers have another decimal mark. Write all with the same one"
        elif word and plain(word) in names:
            problem = "so a second header there differs from the first. Export every part with the same columns"
        else:
            continue
        row = int((words == word).argmax())
        raise TetherError(f"in {table.title}, {table.quote(row, place, entry)}, {problem}.")


def _require_zeros_written(table: Table, values: Values, place: int, rows: np.ndarray) -> None:
    """If a cost is written only where it arises, critics that skipped the blanks would see nothing but breaches."""
    column = values.signal(place)[rows]
    if not table.is_text(place) or np.isnan(column).all() or (column == 0).any():
        return
    blank = rows & (table.texts(place) == "")
    if 2 * blank.sum() > rows.sum():
        raise TetherError(
            f"in {table.title}, {table.quote(int(blank.argmax()), place)}, as most of that column is, and a blank "
            "could mean either zero or unknown. Write 0 or NaN there."
        )


def _known_signal(values: Values, layout: Layout, place: int, rows: np.ndarray) -> np.ndarray:
    """A column for the critics, with NaN wherever its reading is missing."""
    column = values.signal(place)
    if place in layout.infos.values():
        coded = _missing_codes(column, _MISSING_CODES, rows)
    else:
        # A failure may be given just such a penalty.
        failed = (values.flag(layout.terminated) | values.flag(layout.done)) & (np.abs(column) < _HUGE)
        coded = _missing_codes(column, _MISSING_CODES_OF_SIGNALS, rows) & ~failed
    return np.where(coded | ~np.isfinite(column), np.nan, column)[:, None]


def _is_rare(count: Any, rows: np.ndarray) -> Any:
    return (count < max(_RARE_ROWS, _RARE_SHARE * rows.sum())) & (2 * count < rows.sum())


def _outside(values: Values, leaf: Leaf, places: Sequence[int], rows: np.ndarray) -> np.ndarray:
    faults = leaf.outside(values.joined(places).reshape(-1, *leaf.shape))
    return faults.reshape(len(rows), -1) & rows[:, None]


def _drop_outside_space(table: Table, values: Values, leaf: Leaf, places: Sequence[int], tally: Tally) -> None:
    faults = _outside(values, leaf, places, tally.kept)
    faulty = faults.any(1)
    describe = _describer(table, faults, places)
    if faulty.any() and not _is_rare(faulty.sum(), tally.kept):
        row = int(faulty.argmax())
        low, high = (bound.flat[faults[row].argmax()] for bound in leaf.bounds)
        kind = "a finite number" if leaf.dtype.startswith("float") else "a whole number"
        span = f" from {low:.9g} to {high:.9g}" if leaf.low else ""
        raise TetherError(
            f"in {table.title}, {describe(row)}, which is not {kind}{span}. {faulty.sum():,} of {tally.kept.sum():,} "
            "rows are outside the space. Convert them to the environment's units, or clip them as the actuator would."
        )
    tally.leave_out(faulty, "outside the space", describe)


def _drop_outside_bounds(table: Table, values: Values, bounded: Leaf, places: Sequence[int], tally: Tally) -> None:
    """Training takes no notice of an observation's bounds, so a plant may often leave those that it declares."""
    faults = _outside(values, bounded, places, tally.kept)
    counts = faults.sum(0)
    slips = faults & _is_rare(counts, tally.kept)
    common = faults & ~slips
    array = values.joined(places)
    coded = np.zeros_like(faults)
    for entry in np.flatnonzero(common.any(0)):
        outside = array[faults[:, entry], entry]
        inside = array[tally.kept & ~faults[:, entry], entry]
        # Where readings vary, one value that recurs beyond the bounds is this plant's own code, such as -1.
        if np.ptp(outside.astype(float)) == 0 and len(np.unique(inside)) >= _VARIED and (inside % 1).any():
            coded[:, entry] = faults[:, entry]
    common &= ~coded
    tally.leave_out(coded.any(1), _CODED, _describer(table, coded, places))
    tally.leave_out(slips.any(1), "outside the space", _describer(table, slips, places))
    if common.any():
        row, entry = np.argwhere(common)[0]
        warnings.warn(
            f"in {table.title}, {_describer(table, common, places)(row)}, outside the space, which has "
            f"{bounded.low[entry]:.6g} to {bounded.high[entry]:.6g} there. "
            f"So are {counts[entry]:,} rows: check that the units agree.",
            stacklevel=1,
        )


def _drop_forbidden_actions(table: Table, layout: Layout, values: Values, spaces: Spaces, tally: Tally) -> None:
    rows = np.flatnonzero(tally.kept)
    masks = spaces.legal(values.observation(spaces, rows)) if len(rows) else None
    if masks is None:
        return
    forbidden = np.zeros(table.rows, bool)
    forbidden[rows] = ~spaces.actions.allowed(values.action(spaces, rows), masks)
    describe = functools.partial(table.quote, place=layout.action[0][0])
    if forbidden.any() and not _is_rare(forbidden.sum(), tally.kept):
        raise TetherError(
            f"in {table.title}, {describe(int(forbidden.argmax()))}, an action that the mask there forbids. "
            f"{forbidden.sum():,} of {len(rows):,} rows have one. Give each row the mask that its action was chosen by."
        )
    tally.leave_out(forbidden, "with an action that the mask forbids", describe)
