"""Reads a step's reward and costs into one row of signals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError, nearest


class Cost(NamedTuple):
    """With no function, the cost is `info[name]`, and zero on a step whose info lacks it."""

    name: str
    function: Callable[[Any, Any, Any], Any] | None = None


class CostReader:
    """Also notes which named costs have not yet appeared, and what did, to tell a rare cost from a mistyped one."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        self.costs = tuple(costs)
        self.needs_observation = any(cost.function for cost in costs)
        self.unseen = [cost.name for cost in costs if cost.function is None]
        self._keys: set[str] = set()

    def read(self, row: np.ndarray, observation: Any, action: Any, info: Mapping) -> None:
        """Fills `row[1:]`. `observation` is the one that the action was chosen from."""
        if self.unseen:
            self.notice(info)
        for column, (name, function) in enumerate(self.costs, 1):
            value = function(observation, action, info) if function else info.get(name, 0.0)
            row[column] = number(value, f"the cost {name!r}")

    def notice(self, info: Mapping) -> None:
        self._keys.update(map(str, info))
        self.unseen = [name for name in self.unseen if name not in self._keys]

    def require_all_seen(self, environment: str) -> None:
        for name in self.unseen:
            keys = sorted(self._keys)
            gave = f"gave only: {', '.join(keys)}" if keys else "gave an empty info"
            raise TetherError(
                f'limit "{name}" needs info["{name}"], but {environment}\'s step {gave}.{nearest(name, keys)}\n'
                f'Name one of those, or define the cost, as in --cost "{name}={keys[0] if keys else "obs[0]"}>1". '
                "If the cost is rare, give it as 0 on the other steps."
            )


def number(value: Any, what: str) -> float:
    if isinstance(value, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TetherError(f"{what} should be one number, but is {value!r:.60}.")
    return float(array.item())
