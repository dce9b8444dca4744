"""Walks the objects that a user's environment or controller holds, to search them or to copy their data."""

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# One object may lead to the whole program, so the search is bounded in depth, in total and for each container.
_MAX_DEPTH = 8
_MAX_OBJECTS = 5000
_MAX_ITEMS_PER_CONTAINER = 256


def reachable_objects(
    root: Any, enter: Callable[[Any], bool] = lambda _: True
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each object that can be reached from `root`, breadth first.

    A path is the attribute names and keys that lead to the object. `enter` says whether to look inside an object.
    The search runs none of the objects' own code, such as properties.
    """
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    entered = {}
    for _ in range(_MAX_OBJECTS):
        if not queue:
            return
        path, value = queue.popleft()
        yield path, value
        if len(path) < _MAX_DEPTH and id(value) not in entered and enter(value):
            # Keeping a reference stops Python from reusing the id for another object.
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


def is_from_library(value: Any) -> bool:
    """Whether a function, a class or a module belongs to Python, to Tether or to an installed package."""
    is_module = isinstance(value, types.ModuleType)
    module = value.__name__ if is_module else getattr(value, "__module__", None) or "builtins"
    package = module.partition(".")[0]
    if package == "tether" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


def _children(value: Any) -> list[tuple[Any, Any]]:
    """The objects that a value holds directly, each with its name or index."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(itertools.islice(value.items(), _MAX_ITEMS_PER_CONTAINER))
    if issubclass(kind, list | tuple | deque):
        return list(itertools.islice(enumerate(value), _MAX_ITEMS_PER_CONTAINER))
    if kind is types.MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is functools.partial:
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is types.FunctionType:
        return _variables_used_by(value)
    if issubclass(kind, type | types.ModuleType) or kind.__module__ in ("builtins", "numpy"):
        return []
    return _attributes(value)


def _variables_used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    """The globals that a function names, its closure, its default arguments and its own attributes."""
    code = function.__code__
    found = [(name, function.__globals__[name]) for name in code.co_names if name in function.__globals__]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:
            continue  # The variable has not been assigned yet.
    return [*found, ("defaults", (function.__defaults__, function.__kwdefaults__)), *vars(function).items()]


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    """An object's instance attributes, its slots, and the public variables of its class."""
    found = {}
    for name, member in vars(type(value)).items():
        if isinstance(member, types.MemberDescriptorType):
            try:
                found[name] = member.__get__(value)
            except AttributeError:
                continue  # The slot is empty.
        elif not name.startswith("_") and not hasattr(type(member), "__get__"):
            found[name] = member
    has_instance_dict = type(value).__dictoffset__ != 0
    if has_instance_dict:
        found.update(object.__getattribute__(value, "__dict__"))
    return list(found.items())
