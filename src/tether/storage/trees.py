"""Stores a tree of arrays under names, and fills a tree of the same form from them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def name_of(path: tuple, prefix: str) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator=".")


def named(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    return {name_of(path, prefix): np.asarray(leaf, order="C") for path, leaf in jax.tree.leaves_with_path(tree)}


def filled(template: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """Raises ValueError if an array is missing, or differs in shape or type."""

    def fill(path: tuple, like: Any) -> np.ndarray:
        name = name_of(path, prefix)
        if name not in arrays:
            raise ValueError(f"it has no array {name}")
        found = arrays[name]
        if (found.shape, found.dtype) != (like.shape, like.dtype):
            raise ValueError(f"{name} is {found.dtype}{found.shape}, not {like.dtype}{like.shape}")
        return found

    return jax.tree.map_with_path(fill, template)
