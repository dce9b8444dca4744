"""Chooses the clock that orders a log's rows, and refuses a log whose order is ambiguous.

A `Candidate` is a column, or a date and a time column, that may tell the time. It `is_certain` if its name can mean
nothing else, as `timestamp` does and `step` does not. A `Clock` is one way to read it, such as with the day first.
An order is valid if its times are about evenly spaced and it has no conflict: two differing rows with the same time.
"""

import functools
from typing import NamedTuple

import numpy as np

from tether.errors import TetherError
from tether.spaces import Spaces
from tether.storage.logs.clocks import Candidate, Clock, find_candidates, interpretations
from tether.storage.logs.layout import Layout
from tether.storage.logs.order import Order, RowFacts, clock_increments, order_as_written, order_by_clock
from tether.storage.logs.table import Table, canonical_name
from tether.storage.logs.tally import Tally
from tether.storage.logs.timestamps import DAY, DAY_FIRST, MONTH_FIRST
from tether.storage.logs.values import Values

# A candidate that is not certain is tried only if it changes in more than this share of the rows.
_MIN_CHANGING_SHARE = 0.1
# If it gives no valid order, it is still taken for a clock if at least this share of its changes go in one direction.
_MIN_ONE_DIRECTION_SHARE = 0.75
# If at least this share of the rows are in conflict, the clock is too coarse, and a finer clock may still order them.
_MIN_CONFLICT_SHARE_OF_COARSE_CLOCK = 0.25
# A log's period may differ from the plant's by this share.
_PERIOD_TOLERANCE = 0.05
_SECONDS_BY_UNIT = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": DAY}


class Timeline(NamedTuple):
    order: Order
    description: str  # tells the user how the order was found


def order_rows(
    table: Table, layout: Layout, values: Values, is_data: np.ndarray, tally: Tally, spaces: Spaces
) -> Timeline:
    """Order the rows by the first candidate that gives a valid order. A log without a clock keeps its written order.

    `is_data` marks the rows of readings, good or bad. `tally` records which rows are still in use, and why the others
    are not. Rows that are duplicates or have no clear time are left out of it here.
    """
    facts = RowFacts(
        labels=_episode_labels(table, layout.episode, is_data),
        file_numbers=table.file_numbers,
        ends_episode=values.episode_ends(),
        is_kept=tally.kept,
        readings=list(values.by_column.values()),
    )
    candidates = find_candidates(table, layout, is_data)

    first_error = None
    for candidate in candidates:
        clocks = interpretations(table, candidate, is_data)
        if not clocks or not (candidate.is_certain or _changes_often(facts, clocks[0])):
            continue
        clock, order = _best_interpretation(table, facts, clocks)
        if order.is_valid:
            _require_one_time_per_row(table, layout, candidates, clock, order, is_data)
            if not candidate.is_counter:
                _require_plants_period(table, clock, order, spaces)
            _leave_out_unordered(table, clock, order, tally)
            order = _split_where_counter_restarts(table, candidates, order)
            return Timeline(order, _describe(table, clock, order, was_date_order_chosen=len(clocks) > 1))
        # The order is invalid. If the column does seem to be a clock, keep the error, which is raised unless a later
        # candidate succeeds. Any other column is ignored.
        if candidate.is_certain or _runs_one_way(facts, clock):
            first_error = first_error or _invalid_order_error(table, clock, order)
            # A few conflicts are errors in the data, which another clock would only hide, so try no other.
            if 0 < len(order.conflicts) < _MIN_CONFLICT_SHARE_OF_COARSE_CLOCK * is_data.sum():
                break
    if first_error:
        raise first_error
    # `is_body` leaves out only the header's rows of measurement units. A garbled line, or a row such as `Average`,
    # stays in the order, so that it breaks the sequence as any other bad row does.
    order = order_as_written(facts, np.flatnonzero(tally.is_body))
    return Timeline(order, "in the order given, since no column tells the time")


def _episode_labels(table: Table, column: int | None, is_data: np.ndarray) -> np.ndarray:
    """Number each row's episode label, in order of first appearance. A blank label continues the one above it."""
    import pandas as pd

    if column is None or not table.is_per_row(column):
        return np.zeros(table.row_count, int)
    labels = pd.Series(table.texts(column), dtype=object)
    # `factorize` gives -1 to a row that has no label.
    codes, _ = pd.factorize(labels.where(is_data & ~labels.isin(["", "nan"])))
    last_labelled_row = np.maximum.accumulate(np.where(codes >= 0, np.arange(table.row_count), 0))
    return codes[last_labelled_row] + 1


def _changes_often(facts: RowFacts, clock: Clock) -> bool:
    increments = clock_increments(facts, clock)
    return int(np.count_nonzero(increments)) > _MIN_CHANGING_SHARE * len(increments)


def _runs_one_way(facts: RowFacts, clock: Clock) -> bool:
    increments = clock_increments(facts, clock)
    rises = int((increments > 0).sum())
    falls = int((increments < 0).sum())
    return max(rises, falls) >= _MIN_ONE_DIRECTION_SHARE * (rises + falls)


def _best_interpretation(table: Table, facts: RowFacts, clocks: list[Clock]) -> tuple[Clock, Order]:
    """Choose the order of day and month with the least `flaws`: valid first, then fewest starts, gaps and conflicts.

    If day and month are read the wrong way round, the log seems to have a gap of a month at each midnight.
    """
    orders = {clock.date_order: order_by_clock(facts, clock) for clock in clocks}
    best_clock = min(clocks, key=lambda clock: orders[clock.date_order].flaws)
    best_order = orders[best_clock.date_order]

    # `min` takes the day first when there is a tie, which is safe only if both orders give the same steps.
    alternative = orders.get(MONTH_FIRST) if best_clock.date_order == DAY_FIRST else None
    if alternative and best_order.is_valid and alternative.flaws == best_order.flaws:
        has_same_rows = np.array_equal(alternative.rows, best_order.rows)
        if not has_same_rows or not np.array_equal(alternative.gaps, best_order.gaps):
            first_ambiguous_row = int(np.argmax(np.abs(clocks[0].times - clocks[1].times) > 0))
            raise TetherError(
                f"in {table.title}, {table.quote(first_ambiguous_row, best_clock.columns[0])}. No date shows whether "
                "the day or the month comes first, and that changes the order of the rows. Write dates as 2024-03-01."
            )
    return best_clock, best_order


def _invalid_order_error(table: Table, clock: Clock, order: Order) -> TetherError:
    time_column = clock.columns[-1]
    if len(order.conflicts):
        first, second = sorted(order.conflicts[0])
        time = " ".join(table.texts(column)[first] for column in clock.columns)
        return TetherError(
            f"{table.row_name(first)} and {table.row_name(second)} of {table.title} differ, but both have "
            f"{table.names[time_column]} {time:.60}. Remove the wrong one. If they belong to different units or "
            "episodes, tell those apart in a column named episode. If the times are rounded, export them in full."
        )
    return TetherError(
        f"the rows of {table.title} are not evenly spaced in time, so they are not steps of one length: "
        f"{table.quote(order.irregular[0], time_column)}, and the commonest interval is {_period_text(clock, order)}. "
        "Export them at the controller's period. If each row really is one step, remove or rename that column."
    )


def _require_plants_period(table: Table, clock: Clock, order: Order, spaces: Spaces) -> None:
    """A controller that is copied from a log with another period would have the wrong integral and derivative times."""
    seconds = _SECONDS_BY_UNIT.get(spaces.time_unit) if clock.in_seconds else 1
    if spaces.time_step and seconds and abs(order.period / (seconds * spaces.time_step) - 1) > _PERIOD_TOLERANCE:
        raise TetherError(
            f"the rows of {table.title} are {_period_text(clock, order)} apart, but the plant's dt is "
            f"{f'{spaces.time_step:g} {spaces.time_unit}'.strip()}. Export them at that period, and give a time "
            "that is a plain number in the plant's unit."
        )


def _require_one_time_per_row(
    table: Table, layout: Layout, candidates: list[Candidate], clock: Clock, order: Order, is_data: np.ndarray
) -> None:
    """Refuse the log if another signal's time column differs from `clock` by half a sampling period or more in any row.

    A historian (a plant's database of past readings) may export each tag (each signal) with a time column of its own.
    """
    clock_name = canonical_name(table.names[clock.columns[-1]])
    tag_prefixes = tuple(f"{canonical_name(table.names[column])}." for column in layout.numeric)
    for candidate in candidates:
        column = candidate.columns[-1]
        name = canonical_name(table.names[column])
        # Such columns either all have one name, or each start with their tag's name, as `level.time` does.
        is_tag_clock = name == clock_name or (name.startswith(tag_prefixes) and clock_name.startswith(tag_prefixes))
        if column in clock.columns or not is_tag_clock:
            continue
        others = interpretations(table, candidate, is_data)
        disagreements = [np.abs(other.times - clock.times) >= order.period / 2 for other in others]
        # If the column's dates can be read in several ways, it is enough that one way agrees in every row.
        if others and all(disagrees.any() for disagrees in disagreements):
            row = int(disagreements[0].argmax())
            raise TetherError(
                f"in {table.title}, {table.quote(row, clock.columns[-1])}, but {table.quote(row, column)}. "
                "Export all tags at the same times, with one time column."
            )


def _leave_out_unordered(table: Table, clock: Clock, order: Order, tally: Tally) -> None:
    every_row = np.arange(table.row_count)
    quote_time = functools.partial(table.quote, column=clock.columns[0])
    tally.leave_out(np.isnan(clock.times), "with no time", quote_time)
    tally.leave_out(np.isin(every_row, order.duplicates), "in duplicate", table.row_name)
    # A row is `unplaced` if it could belong to either pass through the hour that repeats when the clocks go back.
    tally.leave_out(np.isin(every_row, order.unplaced), "in the hour that daylight saving repeats", quote_time)


def _split_where_counter_restarts(table: Table, candidates: list[Candidate], order: Order) -> Order:
    """Start a new episode wherever a step counter goes back, although the time runs on."""
    starts = order.starts
    for candidate in candidates:
        if candidate.is_counter:
            counts = table.numbers(candidate.columns[0])[order.rows, 0].astype(float)
            increments = np.diff(counts, prepend=np.nan)
            mostly_counts_up = (increments == 1).mean() >= 0.5
            if mostly_counts_up:
                starts = starts | (increments < 0)
    return order._replace(starts=starts)


def _period_text(clock: Clock, order: Order) -> str:
    return f"{order.period:.6g} s" if clock.in_seconds else f"{order.period:.6g}"


def _describe(table: Table, clock: Clock, order: Order, was_date_order_chosen: bool) -> str:
    """A phrase such as `in order of Timestamp (read day first), 60 s apart`."""
    names = " and ".join(table.names[column] or f"column {column + 1}" for column in clock.columns)
    phrase = f"in order of {names}"
    spans_several_days = np.nanmax(clock.times) // DAY > np.nanmin(clock.times) // DAY
    if was_date_order_chosen and spans_several_days:
        phrase += f" (read {clock.date_order})"
    if not np.isnan(order.period):
        phrase += f", {_period_text(clock, order)} apart"
    return phrase
