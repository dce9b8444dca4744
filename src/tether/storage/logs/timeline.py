"""Chooses the clock that orders a log, and refuses a log whose order is ambiguous."""

import functools
from typing import NamedTuple

import numpy as np

from tether.errors import TetherError
from tether.storage.logs.clocks import DAY, DAY_FIRST, MONTH_FIRST, Candidate, Clock, find_candidates, readings
from tether.storage.logs.layout import Layout
from tether.storage.logs.order import Order, Rows, as_written, by_clock, find_moves
from tether.storage.logs.table import Table, plain
from tether.storage.logs.tally import Tally
from tether.storage.logs.values import Values

# A column that may not be a clock is taken for one if it changes in this share of the rows, mostly in one direction.
_LEAST_CHANGING_SHARE = 0.1
_ONE_DIRECTION_SHARE = 0.75
# If this share of the rows repeat a time, the clock is too coarse for them, and a finer one may do.
_COARSE_SHARE = 0.25


class Timeline(NamedTuple):
    order: Order
    description: str  # how the rows were ordered


def arrange(table: Table, layout: Layout, values: Values, is_data: np.ndarray, tally: Tally) -> Timeline:
    """Orders the rows that `is_data` marks, and leaves out those that are duplicates or have no time."""
    labels = _labels(table, layout.episode, is_data)
    table_rows = Rows(labels, table.exports, values.ends(), tally.kept, list(values.columns.values()))
    candidates = find_candidates(table, layout, is_data)

    refusal = None
    for candidate in candidates:
        clocks = readings(table, candidate, is_data)
        if not clocks or not (candidate.is_certain or _changes_often(table_rows, clocks[0])):
            continue
        clock, order = _best_reading(table, table_rows, clocks)
        if order.is_sound:
            _require_one_time_a_row(table, layout, candidates, clock, order, is_data)
            _leave_out_unordered(table, clock, order, tally)
            order = _split_where_counter_restarts(table, candidates, order)
            return Timeline(order, _description(table, clock, order, states_date_order=len(clocks) > 1))
        if candidate.is_certain or _runs_one_way(table_rows, clock):
            refusal = refusal or _refusal(table, clock, order)
            if 0 < len(order.conflicts) < _COARSE_SHARE * is_data.sum():
                break
    if refusal:
        raise refusal
    # A summary or a garbled line stays in the order, where it breaks the sequence as any bad row does.
    order = as_written(table_rows, np.flatnonzero(tally.counted))
    return Timeline(order, "in the order given, since no column tells the time")


def _labels(table: Table, place: int | None, is_data: np.ndarray) -> np.ndarray:
    """A number for each row's episode label, in the order of first appearance. A blank label is as the one above."""
    import pandas as pd

    if place is None or not table.is_column(place):
        return np.zeros(table.rows, int)
    labels = pd.Series(table.texts(place), dtype=object)
    codes, _ = pd.factorize(labels.where(is_data & ~labels.isin(["", "nan"])))
    last_labelled = np.maximum.accumulate(np.where(codes >= 0, np.arange(table.rows), 0))
    return codes[last_labelled] + 1


def _changes_often(table_rows: Rows, clock: Clock) -> bool:
    moves = find_moves(table_rows, clock.times)
    return int(np.count_nonzero(moves)) > _LEAST_CHANGING_SHARE * len(moves)


def _runs_one_way(table_rows: Rows, clock: Clock) -> bool:
    moves = find_moves(table_rows, clock.times)
    return max((moves > 0).sum(), (moves < 0).sum()) >= _ONE_DIRECTION_SHARE * np.count_nonzero(moves)


def _best_reading(table: Table, table_rows: Rows, clocks: list[Clock]) -> tuple[Clock, Order]:
    """In the wrong order of day and month, a log has a gap of a month at each midnight."""
    orders = {clock.date_order: by_clock(table_rows, clock) for clock in clocks}
    best = min(clocks, key=lambda clock: orders[clock.date_order].flaws)
    order = orders[best.date_order]
    rival = orders.get(MONTH_FIRST) if best.date_order == DAY_FIRST else None
    if rival and order.is_sound and rival.flaws == order.flaws:
        is_same = np.array_equal(rival.rows, order.rows) and np.array_equal(rival.gaps, order.gaps)
        if not is_same:
            row = int(np.nanargmax(np.abs(clocks[0].times - clocks[1].times) > 0))
            raise TetherError(
                f"in {table.title}, {table.quote(row, best.places[0])}. No date shows whether the day or the month "
                "comes first, and that changes the order of the rows. Write dates as 2024-03-01."
            )
    return best, order


def _refusal(table: Table, clock: Clock, order: Order) -> TetherError:
    place = clock.places[-1]
    if len(order.conflicts):
        first, second = sorted(order.conflicts[0])
        time = " ".join(table.texts(place)[first] for place in clock.places)
        return TetherError(
            f"{table.row_name(first)} and {table.row_name(second)} of {table.title} differ, but both have "
            f"{table.names[place]} {time:.60}. Remove the wrong one. If they belong to different units or episodes, "
            "tell those apart in a column named episode. If the times are rounded, export them in full."
        )
    return TetherError(
        f"the rows of {table.title} are not evenly spaced in time, so they are not steps of one length: "
        f"{table.quote(order.irregular[0], place)}, and the commonest interval is {_interval(clock, order.period)}. "
        "Export them at the controller's period. If each row is one step all the same, remove or rename that column."
    )


def _require_one_time_a_row(
    table: Table, layout: Layout, candidates: list[Candidate], clock: Clock, order: Order, is_data: np.ndarray
) -> None:
    """Some historians give each tag a time column of its own. The cells of a row must then be of one moment."""
    own_name = plain(table.names[clock.places[-1]])
    tags = tuple(f"{plain(table.names[place])}." for place in layout.numeric)
    for candidate in candidates:
        place = candidate.places[-1]
        name = plain(table.names[place])
        if place in clock.places or not (name == own_name or (name.startswith(tags) and own_name.startswith(tags))):
            continue
        others = readings(table, candidate, is_data)
        apart = [np.abs(other.times - clock.times) >= order.period / 2 for other in others]
        if apart and all(rows.any() for rows in apart):
            row = int(apart[0].argmax())
            raise TetherError(
                f"in {table.title}, {table.quote(row, clock.places[-1])}, but {table.quote(row, place)}. "
                "Export all tags at the same times, with one time column."
            )


def _leave_out_unordered(table: Table, clock: Clock, order: Order, tally: Tally) -> None:
    every_row = np.arange(table.rows)
    describe_time = functools.partial(table.quote, place=clock.places[0])
    tally.leave_out(np.isnan(clock.times), "with no time", describe_time)
    tally.leave_out(np.isin(every_row, order.duplicates), "in duplicate", table.row_name)
    tally.leave_out(np.isin(every_row, order.unplaced), "in the hour that daylight saving repeats", describe_time)


def _split_where_counter_restarts(table: Table, candidates: list[Candidate], order: Order) -> Order:
    """Beside a time that runs on, a step number that goes back shows a new episode."""
    starts = order.starts
    for candidate in candidates:
        if candidate.is_counter:
            moves = np.diff(table.numbers(candidate.places[0])[order.rows, 0].astype(float), prepend=np.nan)
            if (moves == 1).mean() >= 0.5:
                starts = starts | (moves < 0)
    return order._replace(starts=starts)


def _interval(clock: Clock, period: float) -> str:
    return f"{period:.6g} s" if clock.in_seconds else f"{period:.6g}"


def _description(table: Table, clock: Clock, order: Order, states_date_order: bool) -> str:
    names = " and ".join(table.names[place] or f"column {place + 1}" for place in clock.places)
    words = f"in order of {names}"
    spans_days = np.nanmax(clock.times) // DAY > np.nanmin(clock.times) // DAY
    if states_date_order and spans_days:
        words += f" (read {clock.date_order})"
    if not np.isnan(order.period):
        words += f", {_interval(clock, order.period)} apart"
    return words
