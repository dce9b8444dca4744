"""The leaves of a space as strict JSON, and reading them back from a file that may say anything."""

import functools
import math
import operator
from typing import Any

import numpy as np

from tether.envs.gymnasium_spaces import DEEPEST, MOST_LEAVES, are_bounds, is_image
from tether.spaces import Leaf, nest
from tether.storage import schema

_MOST_ENTRIES = 10**8
# JSON has no such numbers. As text, Python's `float` and JavaScript's `Number` both read them.
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}


def described(leaves: tuple[Leaf, ...]) -> list[dict[str, Any]]:
    def entry(leaf: Leaf) -> dict[str, Any]:
        bounds = {side: [_INFINITIES.get(x, x) for x in getattr(leaf, side)] for side in ("low", "high")}
        path = [key.item() if isinstance(key, np.generic) else key for key in leaf.path]
        return {**schema.to_entries(leaf), **bounds, "path": path}

    return list(map(entry, leaves))


def read(entries: list[dict[str, Any]], root: str) -> tuple[Leaf, ...]:
    """Of the "observation" or the "action". Raises ValueError for what no environment could have had."""
    if not 0 < len(entries) <= MOST_LEAVES:
        raise ValueError(f"the {root} has {len(entries)} parts")
    leaves = tuple(map(_leaf, entries))
    for leaf in leaves:
        if fault := _fault(leaf, root):
            raise ValueError(f"{leaf.name(root):.80} {fault}")
    nested = nest(leaves, range(len(leaves)))
    if any(functools.reduce(operator.getitem, leaf.path, nested) != index for index, leaf in enumerate(leaves)):
        raise ValueError(f"the parts of the {root} lie in each other's places")
    return leaves


def _leaf(entry: dict[str, Any]) -> Leaf:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    def bound(value: Any) -> float:
        if type(value) not in (int, float) and value not in _INFINITIES.values():
            raise ValueError(f"{value!r:.40} is not a bound")
        return float(value)

    bounds: dict[str, Any] = {side: tuple(map(bound, entry[side])) for side in ("low", "high")}
    leaf = schema.from_entries(Leaf, {name: frozen(value) for name, value in entry.items()} | bounds)
    hash(leaf)
    return leaf


def _fault(leaf: Leaf, root: str) -> str | None:
    sides = type(leaf.shape) is tuple and len(leaf.shape) <= 32 and all(type(x) is int and x > 0 for x in leaf.shape)
    if not sides or leaf.size > _MOST_ENTRIES:
        return f"claims the shape {leaf.shape!r:.60}"
    counts = {"box": leaf.size, "choice": leaf.size} | ({} if root == "action" else {"box": 0, "image": 1})
    if leaf.kind not in counts or not len(leaf.low) == len(leaf.high) == counts[leaf.kind]:
        return "is of an unknown kind, or has the wrong number of bounds"
    if (dtype := np.dtype(leaf.dtype)).kind not in "biuf" or dtype.name != leaf.dtype:
        return f"claims the type {leaf.dtype!r:.40}"
    nesting = type(leaf.nesting) is str and type(leaf.path) is tuple and not leaf.nesting.strip("dt")
    if not nesting or not len(leaf.nesting) == len(leaf.path) <= DEEPEST:
        return "is nested wrongly"
    if not are_bounds(leaf.low, leaf.high):
        return "has bounds that are NaN or reversed"
    if leaf.kind == "choice":
        if not all(x.is_integer() and -(2**31) <= x < 2**31 for x in leaf.low + leaf.high):
            return "has bounds that are not whole numbers of 32 bits"
        if sum(leaf.choices) > _MOST_ENTRIES:
            return f"claims {sum(leaf.choices):,} values"
    if leaf.kind == "image" and not is_image(leaf.shape, leaf.dtype, leaf.low[0], leaf.high[0]):
        return "is not an image"
    return None
