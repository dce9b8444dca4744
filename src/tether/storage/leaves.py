"""Stores the leaves of an observation or action space as strict JSON, and checks them when they are read back.

A leaf is one array of a space. Its kind is "box", "image" or "choice" (discrete), and its path is the keys that lead to
it through Dict and Tuple spaces.
"""

import math
from typing import Any

import numpy as np

from tether.envs.gymnasium_spaces import MAX_LEAVES, MAX_NESTING_DEPTH, are_bounds, is_image
from tether.spaces import TRUE_STATE, Leaf, nest
from tether.storage import schema

# A leaf that claims more entries, more choices or more axes than these is taken for damage.
_MAX_ENTRIES = 10**8
_MAX_AXES = 32
# JSON has no infinite numbers. Python's `float` and JavaScript's `Number` both read these strings.
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}


def to_json(leaves: tuple[Leaf, ...]) -> list[dict[str, Any]]:
    return [_leaf_to_json(leaf) for leaf in leaves]


def _leaf_to_json(leaf: Leaf) -> dict[str, Any]:
    entries = schema.to_entries(leaf)
    entries["low"] = [_INFINITIES.get(bound, bound) for bound in leaf.low]
    entries["high"] = [_INFINITIES.get(bound, bound) for bound in leaf.high]
    entries["path"] = [key.item() if isinstance(key, np.generic) else key for key in leaf.path]
    return entries


def from_json(stored: list[dict[str, Any]], space_name: str) -> tuple[Leaf, ...]:
    """Read the leaves of the "observation" or the "action". Raise ValueError if no environment could have them."""
    if not 0 < len(stored) <= MAX_LEAVES:
        raise ValueError(f"the {space_name} has {len(stored)} parts")
    leaves = tuple(_leaf_from_json(entries) for entries in stored)
    for leaf in leaves:
        problem = _find_problem(leaf, space_name)
        if problem:
            raise ValueError(f"{leaf.name(space_name):.80} {problem}")

    # Nest the leaves' indices as the space is nested. Each leaf's path must then lead to its own index.
    # A plant's true state, which comes last, is no part of that space.
    nested = leaves[:-1] if len(leaves) > 1 and leaves[-1].key == TRUE_STATE else leaves
    nested_indices = nest(nested, range(len(nested)))
    for index, leaf in enumerate(nested):
        node = nested_indices
        for key in leaf.path:
            node = node[key]
        if node != index:
            raise ValueError(f"the parts of the {space_name} lie in each other's places")
    return leaves


def _leaf_from_json(stored: dict[str, Any]) -> Leaf:
    entries = {name: _lists_to_tuples(value) for name, value in stored.items()}
    entries["low"] = tuple(_read_bound(bound) for bound in stored["low"])
    entries["high"] = tuple(_read_bound(bound) for bound in stored["high"])
    leaf = schema.from_entries(Leaf, entries)
    # A leaf must be hashable. This raises TypeError if it holds a JSON object.
    hash(leaf)
    return leaf


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def _read_bound(value: Any) -> float:
    if type(value) not in (int, float) and value not in _INFINITIES.values():
        raise ValueError(f"{value!r:.40} is not a bound")
    return float(value)


def _find_problem(leaf: Leaf, space_name: str) -> str | None:
    """Return what is wrong with the leaf, as words that follow its name. Return None if it is valid."""
    if not _is_shape(leaf.shape) or leaf.size > _MAX_ENTRIES:
        return f"claims the shape {leaf.shape!r:.60}"
    if space_name == "action":
        num_bounds = {"box": leaf.size, "choice": leaf.size}
    else:
        num_bounds = {"box": 0, "choice": leaf.size, "image": 1}
    if leaf.kind not in num_bounds or not len(leaf.low) == len(leaf.high) == num_bounds[leaf.kind]:
        return "is of an unknown kind, or has the wrong number of bounds"
    dtype = np.dtype(leaf.dtype)
    if dtype.kind not in "biuf" or dtype.name != leaf.dtype:
        return f"claims the type {leaf.dtype!r:.40}"
    are_texts = all(type(text) is str for text in (*leaf.names, *leaf.units))
    if not are_texts or len(leaf.names) != len(leaf.units) or len(leaf.names) not in (0, leaf.size):
        return "does not have a name and a unit for each entry"
    if not _has_valid_nesting(leaf):
        return "is nested wrongly"
    if not are_bounds(leaf.low, leaf.high):
        return "has bounds that are NaN or reversed"
    if leaf.kind == "choice":
        if not all(bound.is_integer() and -(2**31) <= bound < 2**31 for bound in leaf.low + leaf.high):
            return "has bounds that are not whole numbers of 32 bits"
        if sum(leaf.choices) > _MAX_ENTRIES:
            return f"claims {sum(leaf.choices):,} values"
    if leaf.kind == "image" and not is_image(leaf.shape, leaf.dtype, leaf.low[0], leaf.high[0]):
        return "is not an image"
    return None


def _is_shape(shape: Any) -> bool:
    if type(shape) is not tuple or len(shape) > _MAX_AXES:
        return False
    return all(type(length) is int and length > 0 for length in shape)


def _has_valid_nesting(leaf: Leaf) -> bool:
    """`nesting` must have one letter for each key of `path`: "d" for a Dict, or "t" for a Tuple."""
    if type(leaf.nesting) is not str or type(leaf.path) is not tuple:
        return False
    return set(leaf.nesting) <= {"d", "t"} and len(leaf.nesting) == len(leaf.path) <= MAX_NESTING_DEPTH
