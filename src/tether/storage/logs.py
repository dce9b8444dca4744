"""Turns a log's columns into steps of an environment's spaces, and refuses a row that is none."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tether.envs.costs import Cost, Step
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.experience.rollout import take
from tether.experience.steps import Steps
from tether.spaces import Leaf, Observation, nest, port_names
from tether.storage import logs_files
from tether.storage.logs_table import Table

# A plant often leaves the bounds that its space declares. A value is taken for a slip only if fewer rows do.
_LOOSE_SHARE, _LOOSE_ROWS = 0.01, 3


class Log(NamedTuple):
    """`followed` marks the steps whose next observation is known, or not needed."""

    steps: Steps
    followed: np.ndarray
    summary: str  # how many rows were used, and why the others were not


def read(given: Any, environment: Environment, costed: int) -> Log:
    """A cost that has no column is worked out where that can be done, for the last `costed` steps."""
    spaces, table = environment.spaces, logs_files.opened(given, environment.spaces)
    seen, acted = _needed(table, "observation", spaces.observation), _needed(table, "action", spaces.actions.leaves)
    later = _places(table, "next_observation", spaces.observation)
    mask = table.find_all(["mask"], sum(spaces.actions.choices)) if spaces.masked else []
    single = {name: table.find(name) for name in ("reward", "terminated", "truncated", "done")}
    costs = [table.find(f"cost.{cost.name}") for cost in environment.costs]
    keys = {key: table.find(f"info.{key}") for cost in environment.costs for key in cost.keys}
    keys = {key: table.find(key) if place is None else place for key, place in keys.items()}
    episode = next((x for name in ("episode", "episode_id") if (x := table.find(name)) is not None), None)

    place, claims = Counter(place for places in (*seen, *acted) for place in places).most_common(1)[0]
    if claims > 1:
        raise TetherError(f"{table.names[place]} in {table.title} could be either of two parts. Name them in full.")
    groups = [*seen, *acted, *later, mask, single.values(), costs, keys.values()]
    wanted = [place for group in groups for place in group if place is not None]
    columns = _Columns(table, table.numbers(wanted, [] if episode is None else [episode]), wanted[0])
    if not columns.rows:
        raise TetherError(f"{table.title} has no steps in it.")

    parts = [columns.leaf(leaf, places) for leaf, places in zip(spaces.observation, seen, strict=True)]
    for leaf, part, places in zip(spaces.observation, parts, seen, strict=True):
        columns.check_declared(leaf, part, places, environment)
    legal = columns.joined(mask) > 0 if mask else np.ones((columns.rows, sum(spaces.actions.choices)), bool)
    observation = Observation(tuple(parts), legal if spaces.masked else None)
    action = tuple(columns.leaf(leaf, x, leaf.dtype) for leaf, x in zip(spaces.actions.leaves, acted, strict=True))
    if (masks := spaces.legal(observation)) is not None:
        for row in np.flatnonzero(~spaces.actions.allowed(action, masks))[:1]:
            raise TetherError(f"{table.where(row, acted[0][0], 0)} is an action that the mask there forbids.")

    terminated, truncated, ended = _ends(table, columns, single, episode, environment.cap)
    reached = jax.tree.map(lambda array: np.roll(array, -1, 0), observation)
    followed = ~ended | terminated
    if all(later):
        given_next = (columns.leaf(leaf, x) for leaf, x in zip(spaces.observation, later, strict=True))
        reached, followed = reached._replace(parts=tuple(given_next)), followed | truncated
    signals = np.column_stack([columns.signal(place) for place in (single["reward"], *costs)])
    steps = Steps(observation, action, signals, terminated, ended & ~terminated, reached)
    infos = {key: columns.signal(place) for key, place in keys.items() if place is not None}
    for column, cost in enumerate(environment.costs, 1):
        if costs[column - 1] is None and set(cost.keys) <= infos.keys():
            known = followed if all(later) else ~ended
            signals[-costed:, column] = _worked_out(cost, environment, steps, infos, known, costed)
    return Log(steps, followed, f"used all {columns.rows:,} rows of {table.title}.")


def _ends(
    table: Table, columns: "_Columns", single: dict[str, int | None], episode: int | None, cap: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are terminated, truncated, and last. One that is `done` before the time limit is terminated."""
    terminated, truncated, done = (columns.flags(single[name]) for name in ("terminated", "truncated", "done"))
    ended = terminated | truncated | done | columns.changes(episode)
    ended[[-1, *(seam - 1 for seam in table.seams)]] = True
    if single["terminated"] is None:
        terminated[ended] = (done & ~truncated)[ended] & (np.diff(np.flatnonzero(ended), prepend=-1) < (cap or 0))
        if single["reward"] is not None and single["truncated"] is None and not (cap and done.any()):
            warnings.warn(
                f"{table.title} does not say how its episodes end, so no critic learns from their last rows. "
                "If a failure can end one, mark that in a column named terminated.",
                stacklevel=1,
            )
    return terminated, truncated, ended


def _places(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    """A part of a Dict may also go by its key alone."""
    found = []
    for name, leaf in zip(port_names(root, leaves), leaves, strict=True):
        bare = [name.partition(".")[2]] if leaf.key and not root.startswith("next") else []
        found.append(table.find_all([name, *bare], leaf.size))
    return found


def _needed(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    found = _places(table, root, leaves)
    for name, leaf, places in zip(port_names(root, leaves), leaves, found, strict=True):
        if not places:
            names = f"{name}_0 to {name}_{leaf.size - 1}" if leaf.size > 1 else name
            raise TetherError(f"{table.title} lacks {names}. It has: {', '.join(table.names):.300}.")
    return found


class _Columns:
    def __init__(self, table: Table, numbers: dict[int, np.ndarray], first: int) -> None:
        self._table, self._numbers, self.rows = table, numbers, len(numbers[first])

    def joined(self, places: list[int]) -> np.ndarray:
        return np.hstack([self._numbers[place] for place in places])

    def _first(self, faults: np.ndarray, places: list[int]) -> tuple[str, int]:
        """Where the first lies and what it is, and its entry."""
        row, entry = np.argwhere(faults.reshape(self.rows, -1))[0].tolist()
        place, within = (places[entry], 0) if len(places) > 1 else (places[0], entry)
        return f"{self._table.where(row, place, within)} is {self._numbers[place][row, within]:.9g}", entry

    def leaf(self, leaf: Leaf, places: list[int], dtype: Any = None) -> np.ndarray:
        values = self.joined(places).reshape(-1, *leaf.shape)
        if (faults := leaf.outside(values)).any():
            words, entry = self._first(faults, places)
            low, high = (bound.flat[entry] for bound in leaf.bounds)
            kind = "a finite number" if leaf.dtype.startswith("float") else "a whole number"
            span = f" from {low:.9g} to {high:.9g}" * bool(leaf.low)
            raise TetherError(f"{words}, which is outside the space: not {kind}{span}. Mend it, or remove the row.")
        return values.astype(dtype or leaf.stored)

    def check_declared(self, leaf: Leaf, part: np.ndarray, places: list[int], environment: Environment) -> None:
        """Training takes no notice of an observation's bounds, but a log may have a slip or be in other units."""
        if not (bounded := environment.declared(leaf)) or not (faults := bounded.outside(part)).any():
            return
        counts = faults.sum(0)
        slips = faults & (counts < max(_LOOSE_ROWS, _LOOSE_SHARE * self.rows))
        words, entry = self._first(slips if slips.any() else faults, places)
        words += f", outside the space, which has {bounded.low[entry]:.6g} to {bounded.high[entry]:.6g} there"
        if slips.any():
            raise TetherError(f"{words}. Mend it or remove the row, or widen the space if the plant does go there.")
        warnings.warn(f"{words}. So are {counts.flat[entry]:,} rows: check that the units agree.", stacklevel=1)

    def signal(self, place: int | None) -> np.ndarray:
        if place is None:
            return np.full(self.rows, np.nan)
        if self._table.width(place) != 1:
            raise TetherError(f"{self._table.names[place]} in {self._table.title} should have one number a step.")
        return self.leaf(Leaf("box", (), "float64"), [place], float)

    def flags(self, place: int | None) -> np.ndarray:
        if place is None:
            return np.zeros(self.rows, bool)
        self.signal(place)
        return self.leaf(Leaf("choice", (), "bool", (0,), (1,)), [place], bool)

    def changes(self, place: int | None) -> np.ndarray:
        """Marks each row whose successor has another label. A blank one is as the one above."""
        if place not in self._numbers:
            return np.zeros(self.rows, bool)
        labels = self._numbers[place][:, 0]
        labels = np.nan_to_num(labels[np.maximum.accumulate(np.arange(self.rows) * ~np.isnan(labels))])
        return labels != np.roll(labels, -1)


def _worked_out(
    cost: Cost, environment: Environment, steps: Steps, infos: Mapping[str, np.ndarray], known: np.ndarray, count: int
) -> Any:
    """NaN throughout if it reads what the log lacks, and on a step that needs a next observation not `known`."""
    spaces, starts, values = environment.spaces, steps.starts, []
    with contextlib.suppress(Exception):
        for row in range(len(known))[-count:]:
            if "next_obs" in cost.named and not known[row]:
                values.append(np.nan)
                continue
            step = take(steps, row)
            seen, reached = (nest(spaces.observation, x.parts) for x in (step.observation, step.next_observation))
            action, before = (nest(spaces.actions.leaves, take(steps.action, x)) for x in (row, row - 1 + starts[row]))
            info, flags = _Info({key: x[row] for key, x in infos.items()}), (step.terminated, step.truncated)
            values.append(cost.at(Step(seen, action, info, reached, before, step.signals[0], *flags, None)))
        return values
    return np.nan


class _Info(dict):
    """A key that a log lacks is not known, so no function may take it for its default."""

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]
