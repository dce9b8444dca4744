"""Stores a tree of arrays under the names that the schema gives them, and fills a tree of the same form from those."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tether.storage.schema import stored_name


def nodes(tree: Any, name: str, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[tuple[str, Any]]:
    """Each leaf with its stored name, in JAX's order. `name` is that of the tree, and may be empty."""
    if is_leaf(tree) or jax.tree_util.all_leaves([tree]):
        yield name, tree
        return
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    for (key,), child in children:
        if isinstance(key, jax.tree_util.GetAttrKey):
            part = stored_name(type(tree), key.name)
        else:
            part = jax.tree_util.keystr((key,), simple=True)
        yield from nodes(child, f"{name}.{part}" if name else part, is_leaf)


def named(tree: Any, name: str = "") -> dict[str, np.ndarray]:
    return {leaf_name: np.asarray(leaf, order="C") for leaf_name, leaf in nodes(tree, name)}


def filled(template: Any, arrays: Mapping[str, np.ndarray], name: str = "") -> Any:
    """Raises ValueError if an array is missing, or differs in shape or type."""
    leaves = []
    for leaf_name, like in nodes(template, name):
        if leaf_name not in arrays:
            raise ValueError(f"it has no array {leaf_name}")
        found = arrays[leaf_name]
        if (found.shape, found.dtype) != (like.shape, like.dtype):
            raise ValueError(f"{leaf_name} is {found.dtype}{found.shape}, not {like.dtype}{like.shape}")
        leaves.append(found)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
