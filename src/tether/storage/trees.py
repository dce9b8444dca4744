"""Converts between a JAX tree of arrays and a flat dict of arrays, under the names that `schema.py` gives them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tether.storage.schema import stored_name


def named_leaves(tree: Any, prefix: str, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its stored name, in JAX's order.

    A name is the dotted path to the leaf, as in "learner.rule.critic.0.head.bias". It starts with the `prefix`, which
    may be empty. A node for which `is_leaf` is true is yielded whole.
    """
    if is_leaf(tree) or jax.tree_util.all_leaves([tree]):
        yield prefix, tree
        return
    # Flatten only one level, because a field's stored name depends on the class that holds it.
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    for (key,), child in children:
        if isinstance(key, jax.tree_util.GetAttrKey):
            part = stored_name(type(tree), key.name)
        else:
            part = jax.tree_util.keystr((key,), simple=True)
        child_prefix = f"{prefix}.{part}" if prefix else part
        yield from named_leaves(child, child_prefix, is_leaf)


def find_nodes(tree: Any, prefix: str, is_wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    return [(name, node) for name, node in named_leaves(tree, prefix, is_wanted) if is_wanted(node)]


def to_arrays(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    return {name: np.asarray(leaf, order="C") for name, leaf in named_leaves(tree, prefix)}


def from_arrays(template: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """Return a tree with the structure of the `template`, whose leaves are taken from the `arrays`.

    Raises:
        ValueError: If an array is missing, or differs from the template's in shape or type.
    """
    leaves = []
    for name, expected in named_leaves(template, prefix):
        if name not in arrays:
            raise ValueError(f"it has no array {name}")
        array = arrays[name]
        if array.shape != expected.shape or array.dtype != expected.dtype:
            raise ValueError(f"{name} is {array.dtype}{array.shape}, not {expected.dtype}{expected.shape}")
        leaves.append(array)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
