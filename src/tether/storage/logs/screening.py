"""Leaves out the rows of a log that have a bad or missing reading, or that lie outside the environment's spaces.

A `Tally` records which rows are still `kept`, and why the others were left out. A leaf is one array of a space, and
its kind is "box", "image" or "choice" (discrete).
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.spaces import Leaf, Spaces
from tether.storage.logs import markers, numbers
from tether.storage.logs.layout import Layout
from tether.storage.logs.table import Table, canonical_name, matches
from tether.storage.logs.tally import Tally
from tether.storage.logs.values import OFF_WORDS, ON_WORDS, Values

# A flag such as `terminated` is checked as if it belonged to a space of 0 and 1.
_FLAG_SPACE = Leaf(kind="choice", shape=(), dtype="bool", low=(0,), high=(1,))

# Instruments and databases write these codes for a missing reading: runs of nines, and the ends of 16-bit integers.
_NINES = (999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999)
_MISSING_CODES = (-999, *_NINES, *(-code for code in _NINES), -32768, -32767, 32767, 65535)
# A reward or a cost of 9999 may well be intended, so only the large negative codes count there.
_MISSING_CODES_OF_REWARDS = tuple(code for code in _MISSING_CODES if code <= -999.25)
# Any number of at least this magnitude is a code too, such as the largest float32.
_HUGE = 1e30
# A code is an ordinary reading if its column has a value with `abs(value - code) <= _NEARBY_SHARE * abs(code)`...
_NEARBY_SHARE = 0.05
# ...and the code is at most this many times as frequent as that value.
_MAX_FREQUENCY_RATIO = 3
# A column of measurements has at least this many distinct values.
_MIN_DISTINCT_MEASUREMENTS = 20

# A value outside its space is a glitch if it occurs in under this share of the rows, or in under this many rows. If it
# is more common, the units or the bounds are wrong.
_RARE_SHARE = 0.01
_RARE_ROWS = 3

_HAS_MISSING_CODE = "with a code for a missing value"
_IS_OUTSIDE_SPACE = "outside the space"


def screen_rows(table: Table, layout: Layout, values: Values, environment: Environment, tally: Tally) -> None:
    """Leave the unusable rows out of `tally`, and clean up `values`.

    In `values`, the states of a switch become 0 and 1, and a code for a missing reward or cost becomes NaN.
    """
    for (column, entry), is_bad in markers.bad_quality(table, layout, tally.kept).items():
        tally.leave_out(is_bad, "of bad quality", functools.partial(table.quote, column=column, entry=entry))

    spaces = environment.spaces
    # Tether's own leaf for a Box observation has no bounds, so the bounds that the environment declares are looked up.
    bounded_leaves = [environment.declared(leaf) for leaf in spaces.observation]
    tightest_leaves = [bounded or leaf for leaf, bounded in zip(spaces.observation, bounded_leaves, strict=True)]
    for leaf, columns in _leaves_with_columns(layout, tightest_leaves, spaces.actions.leaves):
        _drop_missing_codes(table, values, leaf, columns, tally)

    for column in filter(table.is_text, layout.numeric):
        for entry in range(table.width(column)):
            _fill_in_switch_states(table, layout, values, column, entry, tally.kept)
    for column in layout.essential:
        is_missing = ~np.isfinite(values.by_column[column])
        describe = _describer(table, is_missing, [column])
        tally.leave_out(is_missing.any(1), "with text or a blank for a number", describe)
    for column in layout.for_critics:
        _require_explicit_zeros(table, values, column, tally.kept)
        values.by_column[column] = _with_nan_for_missing(values, layout, column, tally.kept)

    for leaf, columns in _leaves_with_columns(layout, spaces.observation, spaces.actions.leaves):
        _drop_outside_space(table, values, leaf, columns, tally)
    for column in layout.flags:
        _drop_outside_space(table, values, _FLAG_SPACE, [column], tally)
    for bounded, columns in zip(bounded_leaves, layout.observation, strict=True):
        if bounded:
            _drop_outside_declared_bounds(table, values, bounded, columns, tally)
    _drop_forbidden_actions(table, layout, values, spaces, tally)


def _leaves_with_columns(
    layout: Layout, observation_leaves: Sequence[Leaf], action_leaves: Sequence[Leaf]
) -> list[tuple[Leaf, list[int]]]:
    """Each array of the observation, of the next observation if the log has it, and of the action, with its columns."""
    return [
        *zip(observation_leaves, layout.observation, strict=True),
        *zip(observation_leaves, layout.next_observation, strict=False),
        *zip(action_leaves, layout.action, strict=True),
    ]


def _describer(table: Table, is_faulty: np.ndarray, columns: Sequence[int]) -> Callable[[int], str]:
    """A function that quotes the first faulty cell of a row. `is_faulty` is `[row, entry]`."""

    def describe(row: int) -> str:
        entry = int(is_faulty[row].argmax())
        # Either each entry has its own column, or one column holds them all.
        return table.quote(row, columns[entry]) if len(columns) > 1 else table.quote(row, columns[0], entry)

    return describe


def _is_missing_code(readings: np.ndarray, codes: Sequence[float], kept: np.ndarray) -> np.ndarray:
    """Marks the values that stand for a missing reading. Only the `kept` rows show which values are ordinary."""
    # The comparison is in float32, because a log may have stored a code such as 999.9 at that precision.
    with np.errstate(over="ignore"):
        rounded = readings.astype(np.float32)
    equals_a_code = np.isin(rounded, np.array(codes, np.float32))
    ordinary = rounded[kept & ~equals_a_code & np.isfinite(rounded)]
    is_missing = np.isfinite(readings) & (np.abs(rounded) >= np.float32(_HUGE))
    for code in np.unique(rounded[equals_a_code]):
        # A column that holds nothing but a positive code is taken for a constant setting.
        if code > 0 and not len(ordinary):
            continue
        nearby = ordinary[np.abs(ordinary - code) <= _NEARBY_SHARE * abs(code)]
        _, nearby_counts = np.unique(nearby, return_counts=True)
        has_code = rounded == code
        if (has_code & kept).sum() > _MAX_FREQUENCY_RATIO * nearby_counts.max(initial=0):
            is_missing |= has_code
    return is_missing


def _drop_missing_codes(table: Table, values: Values, leaf: Leaf, columns: Sequence[int], tally: Tally) -> None:
    if leaf.kind == "image":
        return
    array = values.side_by_side(columns)
    low, high = (bound.ravel() for bound in leaf.bounds)
    is_code = np.column_stack([_is_missing_code(readings, _MISSING_CODES, tally.kept) for readings in array.T])
    # A value that the space itself names, as a discrete value or as a bound, is a real reading.
    if leaf.kind == "choice":
        is_code &= (array < low) | (array > high)
    else:
        is_at_bound = (array == low) | (array == high)
        is_code &= ~is_at_bound | (np.abs(array.astype(float)) >= _HUGE)
    tally.leave_out(is_code.any(1), _HAS_MISSING_CODE, _describer(table, is_code, columns))


def _fill_in_switch_states(
    table: Table, layout: Layout, values: Values, column: int, entry: int, kept: np.ndarray
) -> None:
    """Read words such as On and Off as 1 and 0. In a column of measurements, `Off` stays a missing reading."""
    # This is a view, so assigning to it changes `values`.
    readings = values.by_column[column][:, entry]
    is_not_number = np.isnan(readings)
    if not is_not_number.any():
        return
    words = np.where(is_not_number, table.texts(column, entry), "")
    _require_one_format(table, layout, np.where(kept, words, ""), column, entry)

    is_on = matches(words, ON_WORDS)
    is_off = matches(words, OFF_WORDS)
    is_flag = column in layout.flags
    measurement_count = (kept & ~is_not_number & (readings != 0) & (readings != 1)).sum()
    is_mostly_switch = is_on.any() and measurement_count < (is_on | is_off).sum()
    if is_flag or measurement_count == 0 or is_mostly_switch:
        readings[is_on] = 1
        readings[is_off] = 0
    # A log may write a flag only where it is set, and leave the other cells blank.
    if is_flag and not (readings[kept] == 0).any():
        readings[is_not_number & (words == "")] = 0


def _require_one_format(table: Table, layout: Layout, words: np.ndarray, column: int, entry: int) -> None:
    """Refuse the log if a cell has another decimal mark or a column's name, because other rows would be misread too."""
    header_names = {canonical_name(table.names[other]) for other in layout.numeric if other not in layout.flags}
    for word in dict.fromkeys(words):
        if numbers.decimal_mark_of(word):
            problem = "but other numbers have another decimal mark. Write them all with the same one"
        elif word and canonical_name(word) in header_names:
            problem = "so a second header there differs from the first. Export every part with the same columns"
        else:
            continue
        row = int((words == word).argmax())
        raise TetherError(f"in {table.title}, {table.quote(row, column, entry)}, {problem}.")


def _require_explicit_zeros(table: Table, values: Values, column: int, kept: np.ndarray) -> None:
    """Refuse a column that is mostly blank and never zero.

    Such a cost may be written only where it arises. Critics that skipped the blanks would then never see a zero cost.
    """
    readings = values.scalars(column)[kept]
    if not table.is_text(column) or np.isnan(readings).all() or (readings == 0).any():
        return
    is_blank = kept & (table.texts(column) == "")
    if is_blank.sum() > kept.sum() / 2:
        raise TetherError(
            f"in {table.title}, {table.quote(int(is_blank.argmax()), column)}, as most of that column is, and a blank "
            "could mean either zero or unknown. Write 0 or NaN there."
        )


def _with_nan_for_missing(values: Values, layout: Layout, column: int, kept: np.ndarray) -> np.ndarray:
    """A column of rewards, costs or infos as `[row, 1]`, with NaN wherever its reading is missing."""
    readings = values.scalars(column)
    if column in layout.infos.values():
        is_code = _is_missing_code(readings, _MISSING_CODES, kept)
    else:
        # The step at which an episode fails may really have a penalty such as -9999.
        may_be_failure = values.flag(layout.terminated) | values.flag(layout.done)
        may_be_penalty = may_be_failure & (np.abs(readings) < _HUGE)
        is_code = _is_missing_code(readings, _MISSING_CODES_OF_REWARDS, kept) & ~may_be_penalty
    return np.where(is_code | ~np.isfinite(readings), np.nan, readings)[:, None]


def _is_rare(fault_count: Any, kept: np.ndarray) -> Any:
    """Whether so many faulty rows are few enough to be glitches. Even in a tiny log they must be a minority."""
    row_count = kept.sum()
    return (fault_count < max(_RARE_ROWS, _RARE_SHARE * row_count)) & (fault_count < row_count / 2)


def _is_outside(values: Values, leaf: Leaf, columns: Sequence[int], kept: np.ndarray) -> np.ndarray:
    """Marks, as `[row, entry]`, the entries of the kept rows that are outside the leaf's space."""
    is_outside = leaf.outside(values.side_by_side(columns).reshape(-1, *leaf.shape))
    return is_outside.reshape(len(kept), -1) & kept[:, None]


def _drop_outside_space(table: Table, values: Values, leaf: Leaf, columns: Sequence[int], tally: Tally) -> None:
    """Leave out the rows that are outside the space if they are rare, and otherwise refuse the log."""
    is_outside = _is_outside(values, leaf, columns, tally.kept)
    faulty_rows = is_outside.any(1)
    describe = _describer(table, is_outside, columns)
    if faulty_rows.any() and not _is_rare(faulty_rows.sum(), tally.kept):
        row = int(faulty_rows.argmax())
        expected = "a finite number" if leaf.dtype.startswith("float") else "a whole number"
        if leaf.low:
            entry = is_outside[row].argmax()
            low, high = (bound.flat[entry] for bound in leaf.bounds)
            expected += f" from {low:.9g} to {high:.9g}"
        raise TetherError(
            f"in {table.title}, {describe(row)}, which is not {expected}. "
            f"{faulty_rows.sum():,} of {tally.kept.sum():,} rows are outside the space. "
            "Convert them to the environment's units, or clip them as the actuator would."
        )
    tally.leave_out(faulty_rows, _IS_OUTSIDE_SPACE, describe)


def _drop_outside_declared_bounds(
    table: Table, values: Values, bounded: Leaf, columns: Sequence[int], tally: Tally
) -> None:
    """Leave out the observations that are beyond their bounds if they are rare, and otherwise only warn.

    Training ignores an observation's bounds, so a plant may often leave the bounds that it declares.
    """
    is_outside = _is_outside(values, bounded, columns, tally.kept)
    counts_by_entry = is_outside.sum(0)
    is_glitch = is_outside & _is_rare(counts_by_entry, tally.kept)
    is_frequent = is_outside & ~is_glitch

    array = values.side_by_side(columns)
    is_code = np.zeros_like(is_outside)
    for entry in np.flatnonzero(is_frequent.any(0)):
        outside = array[is_outside[:, entry], entry]
        inside = array[tally.kept & ~is_outside[:, entry], entry]
        # Among varied measurements, a single value that recurs beyond the bounds is the plant's own code, such as -1.
        is_single_value = np.ptp(outside.astype(float)) == 0
        are_measurements = len(np.unique(inside)) >= _MIN_DISTINCT_MEASUREMENTS and (inside % 1).any()
        if is_single_value and are_measurements:
            is_code[:, entry] = is_outside[:, entry]
    tally.leave_out(is_code.any(1), _HAS_MISSING_CODE, _describer(table, is_code, columns))
    tally.leave_out(is_glitch.any(1), _IS_OUTSIDE_SPACE, _describer(table, is_glitch, columns))

    is_unexplained = is_frequent & ~is_code
    if is_unexplained.any():
        row, entry = np.argwhere(is_unexplained)[0]
        describe = _describer(table, is_unexplained, columns)
        warnings.warn(
            f"in {table.title}, {describe(row)}, outside the space, which has "
            f"{bounded.low[entry]:.6g} to {bounded.high[entry]:.6g} there. "
            f"So are {counts_by_entry[entry]:,} rows: check that the units agree.",
            stacklevel=1,
        )


def _drop_forbidden_actions(table: Table, layout: Layout, values: Values, spaces: Spaces, tally: Tally) -> None:
    """Leave out the rows whose action their own mask forbids if they are rare, and otherwise refuse the log."""
    rows = np.flatnonzero(tally.kept)
    masks = spaces.legal(values.observation(spaces, rows)) if len(rows) else None
    if masks is None:
        return
    is_forbidden = np.zeros(table.row_count, bool)
    is_forbidden[rows] = ~spaces.actions.allowed(values.action(spaces, rows), masks)
    describe = functools.partial(table.quote, column=layout.action[0][0])
    if is_forbidden.any() and not _is_rare(is_forbidden.sum(), tally.kept):
        raise TetherError(
            f"in {table.title}, {describe(int(is_forbidden.argmax()))}, an action that the mask there forbids. "
            f"{is_forbidden.sum():,} of {len(rows):,} rows have such an action. "
            "Give each row the mask that applied when its action was chosen."
        )
    tally.leave_out(is_forbidden, "with an action that the mask forbids", describe)
