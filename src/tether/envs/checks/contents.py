"""Lists what an environment object holds, however deep: its plain values and its random generators."""

import collections
import contextlib
import enum
import functools
import itertools
import numbers
import random
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_PLAIN = numbers.Number, np.generic, str, bytes, enum.Enum, types.NoneType
_DEEPEST, _WIDEST_CONTAINER, _MOST_OBJECTS = 12, 256, 20_000


def generators(env: Any) -> dict[str, Any]:
    """Each random generator, by its path from the environment, such as `plant.pumps[0].rng`."""
    return {path: value for path, value in _walk(env) if isinstance(value, GENERATORS)}


@contextlib.contextmanager
def generators_kept(env: Any) -> Iterator[Callable[[], None]]:
    """Gives a function that puts the generators back as they are now, and calls it at the end."""
    restorers: list[Callable[[], None]] = []
    for generator in generators(env).values():
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            restorers.append(functools.partial(setattr, bits, "state", bits.state))
        elif isinstance(generator, np.random.RandomState):
            restorers.append(functools.partial(generator.set_state, generator.get_state(legacy=False)))
        elif not isinstance(generator, random.SystemRandom):
            restorers.append(functools.partial(generator.setstate, generator.getstate()))

    def restore() -> None:
        for restorer in restorers:
            restorer()

    try:
        yield restore
    finally:
        restore()


def objects(env: Any) -> dict[str, Any]:
    """Each object that can hold others, by its path."""
    return {path: value for path, value in _walk(env) if path and not isinstance(value, _PLAIN)}


def values(env: Any) -> dict[str, Any]:
    """Each number, text and array by its path, in a form that `==` can compare.

    An array is given as a checksum, and a list or a dictionary as its length.
    """
    found: dict[str, Any] = {}
    for path, value in _walk(env):
        if isinstance(value, _PLAIN):
            found[path] = value if value == value else "nan"
        elif isinstance(value, types.FunctionType | type):
            found[path] = (value.__qualname__,)
        elif isinstance(value, dict | list | collections.deque):
            found[path] = len(value)
        elif isinstance(value, set | frozenset):
            found[path] = frozenset(entry for entry in value if isinstance(entry, _PLAIN))
        elif _is_array(value):
            # An array of another library may refuse to become NumPy's, as a tensor on a GPU does.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                array = np.asarray(value)
                found[path] = (array.shape, 0 if array.dtype.hasobject else zlib.crc32(array.tobytes()))
    return found


def is_within(path: str, others: Collection[str]) -> bool:
    """Whether the path is one of the others, or leads through one."""
    return path in others or any(path[:end] in others for end, letter in enumerate(path) if letter in ".[")


def state_of(generator: Any) -> Any:
    """A generator's state, in a form that `==` can compare."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return {name: np.asarray(part).tolist() for name, part in state["state"].items()}, state.get("has_uint32")


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _walk(env: Any) -> Iterator[tuple[str, Any]]:
    """Goes breadth first. An object that can be reached in several ways is entered once, by its shortest path."""
    queue = collections.deque([("", env, 0)])
    visited = {id(env): env}
    while queue:
        path, value, depth = queue.popleft()
        yield path.removeprefix("."), value
        if depth == _DEEPEST or len(visited) > _MOST_OBJECTS:
            continue
        for name, child in _children(value):
            if isinstance(child, _PLAIN) or _is_array(child):
                yield (path + name).removeprefix("."), child
            elif id(child) not in visited:
                visited[id(child)] = child
                queue.append((path + name, child, depth + 1))


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, (type, types.ModuleType, *GENERATORS)):
        return ()
    if isinstance(value, dict):
        return [(f"[{key!r}]", child) for key, child in itertools.islice(value.items(), _WIDEST_CONTAINER)]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{index}]", child) for index, child in enumerate(itertools.islice(value, _WIDEST_CONTAINER))]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(".__defaults__", value.__defaults__), *((f".{name}", cell) for name, cell in cells)]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            return [("", value.cell_contents)]
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__), (".__func__", value.__func__)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    slots = [name for name in getattr(type(value), "__slots__", ()) if not name.startswith("__")]
    attributes = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    return [(f".{name}", child) for name, child in attributes.items()]
