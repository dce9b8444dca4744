"""Identifies a Python value by its content, so that an equal value is recognised in another process.

This works on objects in memory, and so hashes a function by its bytecode. That also covers code without a source file,
such as a notebook's. `source_code.py` does a different job: it checks the user's files without running them.

Sweeps and searches store these hashes. Any change to what is hashed needs a new version of `study.json`.
"""

import contextlib
import functools
import hashlib
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.envs.object_graph import is_from_library
from tether.plants.plant import Plant
from tether.storage import literals

# In a description, this stands between a value's name and its hash.
HASH_SEPARATOR = " with the hash "
_HASH_DIGITS = 10
# A list with more items, or a text with more characters, is described by its start and its hash.
_MAX_DESCRIBED_LENGTH = 200
# References from one object to another are followed to this depth.
_MAX_DEPTH = 12
# Python itself keeps these attributes in a class. Some of them appear only after the class has been pickled.
_INTERNAL_CLASS_ATTRIBUTES = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__doc__", "_abc_impl")


def hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]


def file_hash(path: Path) -> str | None:
    """Return a short hash of the file's content, or None if the file cannot be read."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HASH_DIGITS]
    return None


def content_hash(value: Any) -> str:
    """Return a short hash of everything that the value holds or refers to."""
    contents = list(_walk(value, _MAX_DEPTH, visited={}))
    return hashed(repr(contents).encode())


def described(value: Any) -> Any:
    """Describe the value in JSON's types, so that different values have different descriptions.

    A short literal is described by its `repr`. A long one is described by its start and its hash, and any other object
    by its name and its hash.
    """
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _MAX_DESCRIBED_LENGTH:
        return [described(item) for item in value]

    stored = literals.to_toml(value.item() if isinstance(value, np.generic) else value)
    if stored != literals.OBJECT:
        label = repr(stored)
        if len(label) <= _MAX_DESCRIBED_LENGTH:
            return label
    elif isinstance(value, os.PathLike):
        label = str(value)
    else:
        label = getattr(value, "__name__", type(value).__name__)
    return f"{label:.60}{HASH_SEPARATOR}{content_hash(value)}"


def _walk(value: Any, depth_left: int, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield a plain description of the value, and of each value that it refers to.

    `visited` maps `id(value)` to the value. It keeps each value alive, so that no other value can take the same id.
    """
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic | os.PathLike):
        yield repr(value)
        return
    if isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
        return
    if hasattr(type(value), "__array__"):
        array = np.asarray(value)
        if array.dtype != object:
            yield array.shape, hashed(array.tobytes())
            return
    if depth_left == 0 or id(value) in visited:
        return

    visited[id(value)] = value
    yield value.__qualname__ if isinstance(value, type | types.FunctionType) else None
    for part in _parts(value):
        yield from _walk(part, depth_left - 1, visited)


def _parts(value: Any) -> list[Any]:
    """Return the values that this value refers to. The code of a library is left out, and known only by its name."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Plant):
        return [value.recipe.model, value.recipe.keywords]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.FunctionType):
        bound_values = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        if is_from_library(value):
            return bound_values
        global_values = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*bound_values, value.__code__, global_values]
    if isinstance(value, types.CellType):
        # A closure's cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            return [value.cell_contents]
    if isinstance(value, type):
        if is_from_library(value):
            return []
        attributes = {name: item for name, item in vars(value).items() if name not in _INTERNAL_CLASS_ATTRIBUTES}
        return [value.__bases__, attributes]
    if isinstance(value, types.ModuleType):
        return []
    return [type(value), getattr(value, "__dict__", None)]
