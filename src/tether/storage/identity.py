"""Tells one Python value from another by what is in it, and alike in every process."""

import contextlib
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.storage import literals

_LONGEST, _DEEPEST = 200, 12
_LIBRARIES = ("site-packages", "dist-packages")
# What Python itself keeps in a class, some of it only once the class has been pickled.
_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__doc__", "_abc_impl")


def hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]


def described(value: Any) -> Any:
    """In JSON's terms. What is long, or is an object, is known by its start or its name, and a hash."""
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _LONGEST:
        return list(map(described, value))
    text = repr(stored := literals.stored(value.item() if isinstance(value, np.generic) else value))
    if stored == literals.OBJECT:
        text = str(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)
    elif len(text) <= _LONGEST:
        return text
    return f"{text:.60} with the hash {hashed(repr(list(_contents(value, _DEEPEST, {}))).encode())}"


def of_file(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:10]
    return None


def _is_users(value: Any) -> bool:
    """A library's own code is known by its name."""
    module = getattr(value, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "tether"} and not any(
        x in file for x in _LIBRARIES
    )


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.FunctionType):
        bound = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*bound, value.__code__, named] if _is_users(value) else bound
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            return [value.cell_contents]
    if isinstance(value, type):
        own = {name: x for name, x in vars(value).items() if name not in _BOOKKEEPING}
        return [value.__bases__, own] if _is_users(value) else []
    return [] if isinstance(value, types.ModuleType) else [type(value), getattr(value, "__dict__", None)]


def _contents(value: Any, depth: int, seen: dict[int, Any]) -> Iterator[Any]:
    """`seen` keeps what was visited alive, so that no other value takes its id."""
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic | os.PathLike):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype != object:
        yield array.shape, hashed(array.tobytes())
    elif depth and id(value) not in seen:
        seen[id(value)] = value
        yield getattr(value, "__qualname__", None) if isinstance(value, type | types.FunctionType) else None
        for part in _parts(value):
            yield from _contents(part, depth - 1, seen)
