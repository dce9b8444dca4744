"""Looks through the objects that a user's environment or controller holds."""

import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_DEEPEST = 8
_MOST_OBJECTS = 5000
_WIDEST_CONTAINER = 256


def held_by(root: Any, enter: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each object that can be reached from `root`, with its path, the nearest first. It runs none of their code.

    Args:
        root: Where to start.
        enter: Says whether to look inside an object.
    """
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    entered = {}
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        path, value = queue.popleft()
        yield path, value
        if len(path) < _DEEPEST and id(value) not in entered and enter(value):
            # The object is kept, so that no other gets its id.
            entered[id(value)] = value
            queue.extend(((*path, str(name)), child) for name, child in _children(value))


def plain_copy(value: Any) -> Any:
    """A copy of an observation or an info. Arrays and containers are copied, and other objects are shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: plain_copy(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain_copy, value))
    return value


def _children(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(itertools.islice(value.items(), _WIDEST_CONTAINER))
    if issubclass(kind, list | tuple | deque):
        return list(itertools.islice(enumerate(value), _WIDEST_CONTAINER))
    if kind is types.MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is functools.partial:
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is types.FunctionType:
        return _used_by(value)
    if issubclass(kind, type | types.ModuleType) or kind.__module__ in ("builtins", "numpy"):
        return []
    return _attributes(value)


def _used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    """Its closure, the globals that it names, its defaults and its own attributes."""
    code = function.__code__
    found = [(name, function.__globals__[name]) for name in code.co_names if name in function.__globals__]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:
            continue  # The variable has not been assigned yet.
    return [*found, ("defaults", (function.__defaults__, function.__kwdefaults__)), *vars(function).items()]


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    """Its own, those in its slots, and the variables of its class."""
    found = {}
    for name, member in vars(type(value)).items():
        if isinstance(member, types.MemberDescriptorType):
            try:
                found[name] = member.__get__(value)
            except AttributeError:
                continue  # The slot is empty.
        elif not name.startswith("_") and not hasattr(type(member), "__get__"):
            found[name] = member
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return list(found.items())
