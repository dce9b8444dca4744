"""Finds which of a log's columns hold the parts of a step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tether.envs.costs import Cost
from tether.errors import TetherError
from tether.spaces import Leaf, Spaces, port_names
from tether.storage.logs.table import Table

_EPISODE_NAMES = ("episode", "episode_id", "episode_number", "episode_no", "episode_index")


class Layout(NamedTuple):
    """The places of the columns. An observation or an action has a list of places for each leaf of its space."""

    observation: list[list[int]]
    action: list[list[int]]
    next_observation: list[list[int]]  # empty unless the log has every leaf
    mask: list[int]
    terminated: int | None
    truncated: int | None
    done: int | None
    reward: int | None
    costs: list[int | None]
    excesses: list[int | None]  # how far a peak or a final value is beyond its bound
    infos: dict[str, int]
    episode: int | None

    @property
    def flags(self) -> list[int]:
        return [place for place in (self.terminated, self.truncated, self.done) if place is not None]

    @property
    def essential(self) -> list[int]:
        """A row that lacks one of these is no step."""
        groups = (*self.observation, *self.action, *self.next_observation, self.mask, self.flags)
        return [place for group in groups for place in group]

    @property
    def for_critics(self) -> list[int]:
        """A row that lacks one of these can still be imitated."""
        places = dict.fromkeys((self.reward, *self.costs, *self.excesses, *self.infos.values()))
        essential = self.essential
        return [place for place in places if place is not None and place not in essential]

    @property
    def numeric(self) -> list[int]:
        return self.essential + self.for_critics


def find_layout(table: Table, spaces: Spaces, costs: Sequence[Cost]) -> Layout:
    observation = _required_places(table, "observation", spaces.observation)
    action = _required_places(table, "action", spaces.actions.leaves)
    place, claims = Counter(place for places in (*observation, *action) for place in places).most_common(1)[0]
    if claims > 1:
        raise TetherError(f"{table.names[place]} in {table.title} could be either of two parts. Name them in full.")

    next_observation = _places(table, "next_observation", spaces.observation)
    infos = {key: _first_of(table, (f"info.{key}", key)) for cost in costs for key in cost.keys}
    layout = Layout(
        observation=observation,
        action=action,
        next_observation=next_observation if all(next_observation) else [],
        mask=table.find_all(["mask"], sum(spaces.actions.choices)) if spaces.masked else [],
        terminated=table.find("terminated"),
        truncated=table.find("truncated"),
        done=table.find("done"),
        reward=table.find("reward"),
        costs=[table.find(f"cost.{cost.name}") for cost in costs],
        excesses=[None if cost.of == "sum" else table.find(f"excess.{cost.name}") for cost in costs],
        infos={key: place for key, place in infos.items() if place is not None},
        episode=_first_of(table, _EPISODE_NAMES),
    )
    for place in (*layout.flags, *layout.for_critics, *layout.infos.values()):
        if table.width(place) != 1:
            raise TetherError(f"{table.names[place]} in {table.title} should have one number a step.")
    return layout


def _first_of(table: Table, names: Sequence[str]) -> int | None:
    places = (table.find(name) for name in names)
    return next((place for place in places if place is not None), None)


def _places(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    """A part of a Dict may also go by its key alone."""
    found = []
    for name, leaf in zip(port_names(root, leaves), leaves, strict=True):
        bare = [name.partition(".")[2]] if leaf.key and not root.startswith("next") else []
        found.append(table.find_all([name, *bare], leaf.size))
    return found


def _required_places(table: Table, root: str, leaves: Sequence[Leaf]) -> list[list[int]]:
    found = _places(table, root, leaves)
    for name, leaf, places in zip(port_names(root, leaves), leaves, found, strict=True):
        if not places:
            names = f"{name}_0 to {name}_{leaf.size - 1}" if leaf.size > 1 else name
            raise TetherError(f"{table.title} lacks {names}. It has: {', '.join(table.names):.300}.")
    return found
