"""Turns a log into steps of an environment's spaces, and says which of its rows were used."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tether.envs.costs import Cost, Step
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps
from tether.spaces import Spaces, nest
from tether.storage.logs import clocks, markers, sources
from tether.storage.logs.layout import Layout, find_layout
from tether.storage.logs.order import Order
from tether.storage.logs.table import Table
from tether.storage.logs.tally import Tally, counted
from tether.storage.logs.timeline import arrange
from tether.storage.logs.values import Values, screen


class Log(NamedTuple):
    """`followed` marks the steps whose next observation is known, or not needed."""

    steps: RecordedSteps
    followed: np.ndarray
    summary: str  # how many rows were used, and why the others were not


class _Sequence(NamedTuple):
    """The rows that are used, in order. The other fields have an element for each of them."""

    rows: np.ndarray
    is_last: np.ndarray  # the next row is not the next step
    is_interrupted: np.ndarray  # it is last only because a gap or a bad row follows
    is_resumed: np.ndarray  # it follows a gap or a bad row within its episode
    ages: np.ndarray  # its number in its episode, counting the rows that are missing


def read(given: Any, environment: Environment, costed: int) -> Log:
    """A cost that has no column is worked out where that can be done, for the last `costed` steps."""
    spaces = environment.spaces
    table = sources.opened(given, spaces)
    layout = find_layout(table, spaces, environment.costs)
    table.prepare(layout.numeric, [clock.places[-1] for clock in clocks.named_candidates(table, layout)])
    if not table.rows:
        raise TetherError(f"{table.title} has no steps in it.")

    values = Values(table, layout)
    is_units = markers.unit_rows(table, layout, values.readings())
    tally = Tally(~is_units)
    tally.leave_out(table.overfull, "with more cells than the header", table.row_name)
    tally.leave_out(markers.summary_rows(table), "of summary figures", table.row_name)
    is_data = tally.kept
    screen(table, layout, values, environment, tally)
    _require_rows(table, tally)
    timeline = arrange(table, layout, values, is_data, tally)
    _require_rows(table, tally)

    sequence = _sequence(timeline.order, tally.kept, values.ends())
    steps, followed = _steps(table, layout, values, sequence, environment)
    infos = {key: values.signal(place)[sequence.rows] for key, place in layout.infos.items()}
    has_next = followed if layout.next_observation else ~sequence.is_last
    for index, cost in enumerate(environment.costs):
        if layout.costs[index] is not None:
            cost_values = values.signal(layout.costs[index])[sequence.rows]
            is_cut = steps.truncated & ~sequence.is_interrupted
            ends = Step(None, None, {}, None, None, None, steps.terminated, is_cut, None)
            steps.rewards_and_costs[:, 1 + index] = cost.summand(cost_values, ends)
        elif layout.excesses[index] is None and set(cost.keys) <= infos.keys():
            known = _has_inputs(cost, steps, infos, has_next, sequence.is_resumed)
            known[:-costed] = False
            steps.rewards_and_costs[:, 1 + index] = _worked_out(
                cost, spaces, steps, infos, known, sequence.is_interrupted
            )

    sentences = [
        _rows_used(table, tally, timeline.description),
        *_remarks(table, layout, values, timeline.order, tally),
    ]
    return Log(steps, followed, " ".join(sentences))


def _require_rows(table: Table, tally: Tally) -> None:
    if not tally.kept.any():
        reasons = f" It has {', and '.join(tally.reasons())}. Mend those." if tally.reasons() else ""
        raise TetherError(f"{table.title} has no steps in it.{reasons}")


def _sequence(order: Order, kept: np.ndarray, ends: np.ndarray) -> _Sequence:
    good = kept[order.rows]
    starts = order.starts | np.roll(ends[order.rows], 1)
    continues = ~starts & ~order.gaps & good & np.roll(good, 1)
    is_broken = ~starts & ~continues

    elapsed = np.cumsum(np.where(starts, 1, np.maximum(np.round(order.periods), 1)))
    ages = 1 + elapsed - np.maximum.accumulate(np.where(starts, elapsed, 0))
    return _Sequence(
        rows=order.rows[good],
        is_last=~np.roll(continues, -1)[good],
        is_interrupted=np.roll(is_broken, -1)[good],
        is_resumed=is_broken[good],
        ages=ages[good],
    )


def _steps(
    table: Table, layout: Layout, values: Values, sequence: _Sequence, environment: Environment
) -> tuple[RecordedSteps, np.ndarray]:
    """Also marks the steps whose next observation is known, or not needed."""
    spaces = environment.spaces
    rows = sequence.rows
    terminated = values.flag(layout.terminated)[rows]
    truncated = values.flag(layout.truncated)[rows]
    done = values.flag(layout.done)[rows]
    if layout.terminated is None:
        terminated = done & ~truncated & (sequence.ages < (environment.cap or 0))
        if layout.reward is not None and layout.truncated is None and not (environment.cap and done.any()):
            warnings.warn(
                f"{table.title} does not say how its episodes end, so no critic learns from their last rows. "
                "If a failure can end one, mark that in a column named terminated.",
                stacklevel=1,
            )

    observation = values.observation(spaces, rows)
    next_observation = jax.tree.map(lambda array: np.roll(array, -1, 0), observation)
    followed = ~sequence.is_last | terminated
    if layout.next_observation:
        leaves = zip(spaces.observation, layout.next_observation, strict=True)
        next_parts = tuple(values.leaf(leaf, places, rows) for leaf, places in leaves)
        next_observation = next_observation._replace(parts=next_parts)
        followed |= truncated
        # The legal actions after a step are those of the next row, and only a flag shows that the episode went on.
        if layout.flags and not spaces.masked:
            followed |= sequence.is_interrupted

    rewards_and_costs = np.column_stack([values.signal(place)[rows] for place in (layout.reward, *layout.excesses)])
    action = values.action(spaces, rows)
    steps = RecordedSteps(
        observation, action, rewards_and_costs, terminated, sequence.is_last & ~terminated, next_observation
    )
    return steps, followed


def _has_inputs(
    cost: Cost, steps: RecordedSteps, infos: Mapping[str, np.ndarray], has_next: np.ndarray, is_resumed: np.ndarray
) -> np.ndarray:
    """Marks the steps for which the log shows what the cost reads."""
    known = np.ones(len(has_next), bool)
    for key in cost.keys:
        known &= ~np.isnan(infos[key])
    if "next_obs" in cost.named:
        known &= has_next
    if "previous_action" in cost.named:
        known &= ~is_resumed
    if "reward" in cost.named:
        known &= ~np.isnan(steps.rewards_and_costs[:, 0])
    return known


def _worked_out(
    cost: Cost,
    spaces: Spaces,
    steps: RecordedSteps,
    infos: Mapping[str, np.ndarray],
    known: np.ndarray,
    is_interrupted: np.ndarray,
) -> np.ndarray:
    """The cost of each `known` step, and NaN for the others. NaN throughout if it reads what the log lacks."""
    costs = np.full(len(known), np.nan)
    starts = steps.starts
    with contextlib.suppress(Exception):
        for row in np.flatnonzero(known):
            step = take(steps, row)
            observation = nest(spaces.observation, step.observation.parts)
            next_observation = nest(spaces.observation, step.next_observation.parts)
            action = nest(spaces.actions.leaves, step.action)
            previous_action = action if starts[row] else nest(spaces.actions.leaves, take(steps.action, row - 1))
            info = _Info({key: column[row] for key, column in infos.items()})
            # The row before a gap is not its episode's last, so it has no final value.
            outcome = (step.rewards_and_costs[0], step.terminated, step.truncated & ~is_interrupted[row])
            costs[row] = cost.at(Step(observation, action, info, next_observation, previous_action, *outcome, None))
        return costs
    return np.full(len(known), np.nan)


class _Info(dict):
    """A key that a log lacks is not known, so no function may take it for its default."""

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]


def _rows_used(table: Table, tally: Tally, ordering: str) -> str:
    used = int(tally.kept.sum())
    total = int(tally.counted.sum())
    share = f"all {counted(total, 'row')}" if used == total else f"{used:,} of the {total:,} rows"
    name = Path(table.title).name if Path(table.title).is_absolute() else table.title
    return f"Used {share} of {name}, {ordering}."


def _remarks(table: Table, layout: Layout, values: Values, order: Order, tally: Tally) -> list[str]:
    remarks = [f"Left out {reason}." for reason in tally.reasons()]
    if not tally.counted.all():
        remarks.append(f"Read {table.row_name(int(tally.counted.argmin()))} as units, which are not converted.")

    gaps = np.flatnonzero(order.gaps & ~np.roll(values.ends()[order.rows], 1))
    if len(gaps):
        longest = gaps[order.periods[gaps].argmax()]
        before, after = (table.row_name(row) for row in order.rows[longest - 1 : longest + 1])
        where = f"between {before} and {after}"
        if len(gaps) > 1:
            where = f"the longest: {where}"
        remarks.append(f"Broke the sequence at {counted(len(gaps), 'gap')} in time ({where}).")

    for place in layout.for_critics:
        unknown = np.isnan(values.signal(place)) & tally.kept
        if unknown.any():
            remarks.append(
                f"No critic learns from {counted(int(unknown.sum()), 'row')} without {table.names[place]} "
                f"({table.quote(int(unknown.argmax()), place)})."
            )
    return remarks
