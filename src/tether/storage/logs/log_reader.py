"""Turns a log into steps of an environment, and tells the user which of its rows were used."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tether.envs.costs import Cost, Step
from tether.envs.environment import Environment
from tether.errors import TetherError, counted
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps
from tether.spaces import Spaces, nest
from tether.storage.logs import clocks, markers, sources
from tether.storage.logs.layout import Layout, find_layout
from tether.storage.logs.order import Order
from tether.storage.logs.screening import screen_rows
from tether.storage.logs.table import Table
from tether.storage.logs.tally import Tally
from tether.storage.logs.timeline import order_rows
from tether.storage.logs.values import Values


class Log(NamedTuple):
    steps: RecordedSteps
    followed: np.ndarray  # marks the steps whose next observation is known, or is not needed
    summary: str  # tells the user how many rows were used, and why the others were not


class _Sequence(NamedTuple):
    """The rows that are used, in order of time. Every other field has an element for each of those rows."""

    rows: np.ndarray
    is_last: np.ndarray  # the next row is not the next step
    is_interrupted: np.ndarray  # the row is last only because a gap or a bad row follows it
    is_resumed: np.ndarray  # the row follows a gap or a bad row within its episode
    episode_steps: np.ndarray  # the row's step number in its episode, from 1, counting the rows that are missing


def read(given: Any, environment: Environment, max_computed_steps: int) -> Log:
    """Read a log of the environment.

    Args:
        given: The path of a CSV or an .npz file, or a Minari dataset, its folder or its id.
        environment: Supplies the spaces, the costs and the time limit.
        max_computed_steps: A cost that has no column is computed from the other columns if that is possible, but only
            for this many of the last steps.
    """
    table = sources.open_table(given, environment.spaces)
    layout = find_layout(table, environment.spaces, environment.costs)
    time_columns = [candidate.columns[-1] for candidate in clocks.named_candidates(table, layout)]
    table.load_rows(needed=layout.numeric, optional=time_columns)
    if not table.row_count:
        raise TetherError(f"{table.title} has no steps in it.")

    values = Values(table, layout)
    # The tally records which rows are still in use, and why the others are not. Rows of measurement units never count.
    tally = Tally(is_body=~markers.unit_rows(table, layout, values.readable_cells()))
    tally.leave_out(table.has_extra_cells, "with more cells than the header", table.row_name)
    tally.leave_out(markers.summary_rows(table), "of summary figures", table.row_name)
    # A row that screening leaves out still has a place in time, so ordering needs the rows as they are at this point.
    is_data = tally.kept
    screen_rows(table, layout, values, environment, tally)
    _require_some_rows(table, tally)
    timeline = order_rows(table, layout, values, is_data, tally, environment.spaces)
    _require_some_rows(table, tally)

    sequence = _sequence_of(timeline.order, tally.kept, values.episode_ends())
    terminated = _terminations(table, layout, values, sequence, environment.step_limit)
    steps = _recorded_steps(layout, values, sequence, terminated, environment.spaces)
    followed = _has_next_observation(layout, values, sequence, terminated, environment.spaces)
    _fill_in_costs(steps, followed, layout, values, sequence, environment, max_computed_steps)

    sentences = [_describe_rows_used(table, tally, timeline.description)]
    sentences += _remarks(table, layout, values, timeline.order, tally)
    return Log(steps=steps, followed=followed, summary=" ".join(sentences))


def _require_some_rows(table: Table, tally: Tally) -> None:
    if tally.kept.any():
        return
    message = f"{table.title} has no steps in it."
    if tally.reasons():
        message += f" It has {', and '.join(tally.reasons())}. Fix those rows."
    raise TetherError(message)


def _sequence_of(order: Order, kept: np.ndarray, episode_ends: np.ndarray) -> _Sequence:
    """Find where the ordered rows break into separate runs of steps, and drop the rows that are not kept."""
    # `np.roll(array, 1)` gives each row's predecessor, and `np.roll(array, -1)` its successor.
    is_kept = kept[order.rows]
    starts_episode = order.starts | np.roll(episode_ends[order.rows], 1)
    continues = ~starts_episode & ~order.gaps & is_kept & np.roll(is_kept, 1)
    follows_break = ~starts_episode & ~continues

    steps_since_previous_row = np.where(starts_episode, 1, np.maximum(np.round(order.periods), 1))
    elapsed = np.cumsum(steps_since_previous_row)
    elapsed_at_episode_start = np.maximum.accumulate(np.where(starts_episode, elapsed, 0))
    return _Sequence(
        rows=order.rows[is_kept],
        is_last=~np.roll(continues, -1)[is_kept],
        is_interrupted=np.roll(follows_break, -1)[is_kept],
        is_resumed=follows_break[is_kept],
        episode_steps=(1 + elapsed - elapsed_at_episode_start)[is_kept],
    )


def _terminations(
    table: Table, layout: Layout, values: Values, sequence: _Sequence, max_episode_steps: int | None
) -> np.ndarray:
    if layout.terminated is not None:
        return values.flag(layout.terminated)[sequence.rows]
    # `done` does not say how an episode ended, but an end before the time limit must be a termination.
    done = values.flag(layout.done)[sequence.rows]
    truncated = values.flag(layout.truncated)[sequence.rows]
    can_tell_endings = layout.truncated is not None or (max_episode_steps and done.any())
    if layout.reward is not None and not can_tell_endings:
        warnings.warn(
            f"{table.title} does not say how its episodes end, so no critic learns from their last rows. "
            "If a failure can end an episode, mark that in a column named terminated.",
            stacklevel=1,
        )
    return done & ~truncated & (sequence.episode_steps < (max_episode_steps or 0))


def _recorded_steps(
    layout: Layout, values: Values, sequence: _Sequence, terminated: np.ndarray, spaces: Spaces
) -> RecordedSteps:
    """Each cost is still NaN, unless the log gives its excess: how far a peak or final value is beyond its bound."""
    rows = sequence.rows
    observation = values.observation(spaces, rows)
    next_observation = jax.tree.map(lambda array: np.roll(array, -1, 0), observation)
    if layout.next_observation:
        leaves = zip(spaces.observation, layout.next_observation, strict=True)
        next_parts = tuple(values.leaf(leaf, columns, rows) for leaf, columns in leaves)
        next_observation = next_observation._replace(parts=next_parts)
    rewards_and_costs = [values.scalars(column)[rows] for column in (layout.reward, *layout.excesses)]
    return RecordedSteps(
        observation=observation,
        action=values.action(spaces, rows),
        rewards_and_costs=np.column_stack(rewards_and_costs),
        terminated=terminated,
        truncated=sequence.is_last & ~terminated,
        next_observation=next_observation,
    )


def _has_next_observation(
    layout: Layout, values: Values, sequence: _Sequence, terminated: np.ndarray, spaces: Spaces
) -> np.ndarray:
    """Marks the steps whose next observation is known. A step that terminated needs none, so it is marked too."""
    known = ~sequence.is_last | terminated
    if layout.next_observation:
        known |= values.flag(layout.truncated)[sequence.rows]
        # The row before a gap is complete if a flag shows that its episode went on. With action masks it is not,
        # because the next mask comes from the next row.
        if layout.flags and not spaces.masked:
            known |= sequence.is_interrupted
    return known


def _fill_in_costs(
    steps: RecordedSteps,
    followed: np.ndarray,
    layout: Layout,
    values: Values,
    sequence: _Sequence,
    environment: Environment,
    max_computed_steps: int,
) -> None:
    """Write each cost into `steps`, from the log's column if it has one, and otherwise by evaluating it.

    In `steps.rewards_and_costs`, column 0 is the reward, and column `1 + index` is the cost of limit `index`.
    """
    infos = {key: values.scalars(column)[sequence.rows] for key, column in layout.infos.items()}
    has_next_observation = followed if layout.next_observation else ~sequence.is_last
    # The row before a gap is not its episode's last, so a limit on the final value must not see it as truncated.
    episode_truncated = steps.truncated & ~sequence.is_interrupted
    only_endings = Step(
        obs=None,
        action=None,
        info={},
        next_obs=None,
        previous_action=None,
        reward=None,
        terminated=steps.terminated,
        truncated=episode_truncated,
        env=None,
    )
    for index, cost in enumerate(environment.costs):
        if layout.costs[index] is not None:
            logged = values.scalars(layout.costs[index])[sequence.rows]
            steps.rewards_and_costs[:, 1 + index] = cost.summand(logged, only_endings)
        elif layout.excesses[index] is None and set(cost.keys) <= infos.keys():
            is_computable = _has_inputs(cost, steps, infos, has_next_observation, sequence.is_resumed)
            is_computable[:-max_computed_steps] = False
            computed = _compute_cost(cost, environment.spaces, steps, infos, is_computable, episode_truncated)
            steps.rewards_and_costs[:, 1 + index] = computed


def _has_inputs(
    cost: Cost,
    steps: RecordedSteps,
    infos: Mapping[str, np.ndarray],
    has_next_observation: np.ndarray,
    is_resumed: np.ndarray,
) -> np.ndarray:
    has_inputs = np.ones(len(is_resumed), bool)
    # `keys` are the entries of `info` that the cost reads, and `named` are the other parts of a step that it takes.
    for key in cost.keys:
        has_inputs &= ~np.isnan(infos[key])
    if "next_obs" in cost.named:
        has_inputs &= has_next_observation
    if "previous_action" in cost.named:
        has_inputs &= ~is_resumed
    if "reward" in cost.named:
        has_inputs &= ~np.isnan(steps.rewards_and_costs[:, 0])
    return has_inputs


def _compute_cost(
    cost: Cost,
    spaces: Spaces,
    steps: RecordedSteps,
    infos: Mapping[str, np.ndarray],
    is_computable: np.ndarray,
    episode_truncated: np.ndarray,
) -> np.ndarray:
    """The cost of each computable step, and NaN for the others."""
    costs = np.full(len(is_computable), np.nan)
    starts = steps.starts
    try:
        for row in np.flatnonzero(is_computable):
            recorded = take(steps, row)
            action = nest(spaces.actions.leaves, recorded.action)
            step = Step(
                obs=nest(spaces.observation, recorded.observation.parts),
                action=action,
                info=_InfoWithoutDefaults({key: readings[row] for key, readings in infos.items()}),
                next_obs=nest(spaces.observation, recorded.next_observation.parts),
                previous_action=action if starts[row] else nest(spaces.actions.leaves, take(steps.action, row - 1)),
                reward=recorded.rewards_and_costs[0],
                terminated=recorded.terminated,
                truncated=episode_truncated[row],
                env=None,
            )
            costs[row] = cost.at(step)
    except Exception:
        # The cost reads something that no log has, such as an attribute of the environment, so it stays unknown.
        costs[:] = np.nan
    return costs


class _InfoWithoutDefaults(dict):
    """An `info` whose `get` raises KeyError. A key that the log lacks is unknown, so no default may stand in for it."""

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]


def _describe_rows_used(table: Table, tally: Tally, ordering: str) -> str:
    used = int(tally.kept.sum())
    total = int(tally.is_body.sum())
    rows = f"all {counted(total, 'row')}" if used == total else f"{used:,} of the {total:,} rows"
    name = Path(table.title).name if Path(table.title).is_absolute() else table.title
    return f"Used {rows} of {name}, {ordering}."


def _remarks(table: Table, layout: Layout, values: Values, order: Order, tally: Tally) -> list[str]:
    remarks = [f"Left out {reason}." for reason in tally.reasons()]
    if not tally.is_body.all():
        first_unit_row = int(tally.is_body.argmin())
        remarks.append(f"Read {table.row_name(first_unit_row)} as units, which are not converted.")

    # A pause between two episodes is not a gap.
    follows_episode_end = np.roll(values.episode_ends()[order.rows], 1)
    gaps = np.flatnonzero(order.gaps & ~follows_episode_end)
    if len(gaps):
        longest = gaps[order.periods[gaps].argmax()]
        where = f"between {table.row_name(order.rows[longest - 1])} and {table.row_name(order.rows[longest])}"
        if len(gaps) > 1:
            where = f"the longest: {where}"
        remarks.append(f"Broke the sequence at {counted(len(gaps), 'gap')} in time ({where}).")

    for column in layout.for_critics:
        is_missing = np.isnan(values.scalars(column)) & tally.kept
        if is_missing.any():
            remarks.append(
                f"No critic learns from {counted(int(is_missing.sum()), 'row')} without {table.names[column]} "
                f"({table.quote(int(is_missing.argmax()), column)})."
            )
    return remarks
