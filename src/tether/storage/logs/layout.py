"""Finds which of a log's columns hold the observation, the action and the other parts of a step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tether.envs.costs import Cost
from tether.errors import TetherError
from tether.spaces import Leaf, Spaces, port_names
from tether.storage.logs.table import Table

_EPISODE_NAMES = ("episode", "episode_id", "episode_number", "episode_no", "episode_index")


class Layout(NamedTuple):
    """The index of the column that holds each part of a step, or None where the log has no such column.

    An observation or an action has a list of columns for each leaf of its space. A leaf is one array of a space, so
    only a Dict or a Tuple space has several.
    """

    observation: list[list[int]]
    action: list[list[int]]
    next_observation: list[list[int]]  # empty unless the log has every leaf
    mask: list[int]
    terminated: int | None
    truncated: int | None
    done: int | None
    reward: int | None
    costs: list[int | None]  # one for each limit
    excesses: list[int | None]  # one for each limit: how far a peak or a final value is beyond its bound
    infos: dict[str, int]  # by the key of `info` that a cost reads
    episode: int | None

    @property
    def flags(self) -> list[int]:
        """The columns that mark the end of an episode."""
        return [column for column in (self.terminated, self.truncated, self.done) if column is not None]

    @property
    def essential(self) -> list[int]:
        """The columns without which a row is not a step."""
        groups = (*self.observation, *self.action, *self.next_observation, self.mask, self.flags)
        return [column for group in groups for column in group]

    @property
    def for_critics(self) -> list[int]:
        """The columns that only the critics need. A row that lacks one of them can still be imitated."""
        distinct = dict.fromkeys((self.reward, *self.costs, *self.excesses, *self.infos.values()))
        essential = self.essential
        return [column for column in distinct if column is not None and column not in essential]

    @property
    def numeric(self) -> list[int]:
        return self.essential + self.for_critics


def find_layout(table: Table, spaces: Spaces, costs: Sequence[Cost]) -> Layout:
    """Match the table's column names to the parts of a step. Only the observation and the action are required."""
    observation = _require_leaf_columns(table, "observation", spaces.observation)
    action = _require_leaf_columns(table, "action", spaces.actions.leaves)
    uses = Counter(column for columns in (*observation, *action) for column in columns)
    most_used_column, use_count = uses.most_common(1)[0]
    if use_count > 1:
        name = table.names[most_used_column]
        raise TetherError(f"{name} in {table.title} could be either of two parts. Name them in full.")

    next_observation = _find_leaf_columns(table, "next_observation", spaces.observation)
    infos = {key: _find_first(table, (f"info.{key}", key)) for cost in costs for key in cost.keys}
    layout = Layout(
        observation=observation,
        action=action,
        next_observation=next_observation if all(next_observation) else [],
        mask=table.find_array(["mask"], sum(spaces.actions.choices)) if spaces.masked else [],
        terminated=table.find("terminated"),
        truncated=table.find("truncated"),
        done=table.find("done"),
        reward=table.find("reward"),
        costs=[table.find(f"cost.{cost.name}") for cost in costs],
        excesses=[None if cost.of == "sum" else table.find(f"excess.{cost.name}") for cost in costs],
        infos={key: column for key, column in infos.items() if column is not None},
        episode=_find_first(table, _EPISODE_NAMES),
    )
    for column in (*layout.flags, *layout.for_critics, *layout.infos.values()):
        if table.width(column) != 1:
            raise TetherError(f"{table.names[column]} in {table.title} should have one number for each step.")
    return layout


def _find_first(table: Table, names: Sequence[str]) -> int | None:
    for name in names:
        column = table.find(name)
        if column is not None:
            return column
    return None


def _find_leaf_columns(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    """The columns of each leaf, or an empty list for a leaf that the table lacks."""
    columns_by_leaf = []
    for full_name, leaf in zip(port_names(root, leaves), leaves, strict=True):
        names = [full_name]
        # A column may be named by its key in a Dict space alone, such as `level` for `observation.level`.
        if leaf.key and root != "next_observation":
            names.append(full_name.removeprefix(f"{root}."))
        columns_by_leaf.append(_find_named_entries(table, root, leaf) or table.find_array(names, leaf.size))
    return columns_by_leaf


def _find_named_entries(table: Table, root: str, leaf: Leaf) -> list[int]:
    """A plant's `level` may be in a column `observation.level` or `level`. The list is empty if no entry is found."""
    prefixes = (f"{root}.",) if root == "next_observation" else (f"{root}.", "")
    columns = {name: _find_first(table, [prefix + name for prefix in prefixes]) for name in leaf.names}
    found = [column for column in columns.values() if column is not None and table.width(column) == 1]
    return found if len(found) == leaf.size else []


def _require_leaf_columns(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    columns_by_leaf = _find_leaf_columns(table, root, leaves)
    for name, leaf, columns in zip(port_names(root, leaves), leaves, columns_by_leaf, strict=True):
        if not columns:
            missing = f"{name}_0 to {name}_{leaf.size - 1}" if leaf.size > 1 else name
            missing = " and ".join(entry for entry in leaf.names if table.find(entry) is None) or missing
            raise TetherError(f"{table.title} lacks {missing}. It has: {', '.join(table.names):.300}.")
    return columns_by_leaf
