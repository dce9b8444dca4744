"""Lists the values and the random generators that an environment holds, so that instances can be compared.

Each is named by its path from the environment, such as `plant.pumps[0].rng`. The search leaves out globals and class
variables, because all instances share those.
"""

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

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_SCALAR_TYPES = (numbers.Number, np.generic, str, bytes, enum.Enum, types.NoneType)
# These three limits bound the time that a search takes.
_MAX_DEPTH = 12
_MAX_CONTAINER_ITEMS = 256
_MAX_OBJECTS = 20_000


def generators(env: Any) -> dict[str, Any]:
    return {path: value for path, value in _walk(env) if isinstance(value, GENERATOR_TYPES)}


@contextlib.contextmanager
def generators_kept(env: Any) -> Iterator[Callable[[], None]]:
    """Yield a function that restores the environment's generators to their present states, and call it at the end."""
    restorers: list[Callable[[], None]] = []
    for generator in generators(env).values():
        if isinstance(generator, np.random.Generator):
            bit_generator = generator.bit_generator
            restorers.append(functools.partial(setattr, bit_generator, "state", bit_generator.state))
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
    """Return each object that can hold others, by its path."""
    return {path: value for path, value in _walk(env) if path and not isinstance(value, _SCALAR_TYPES)}


def values(env: Any) -> dict[str, Any]:
    """Return each number, string and array by its path, in a form that `==` can compare.

    An array is given as its shape and checksum, a list or a dictionary as its length, and a function or a class as
    its name.
    """
    found: dict[str, Any] = {}
    for path, value in _walk(env):
        if isinstance(value, _SCALAR_TYPES):
            is_nan = value != value
            found[path] = "nan" if is_nan else value
        elif isinstance(value, types.FunctionType | type):
            # The tuple keeps the name from being taken for a string attribute, which may be a mere identifier.
            found[path] = (value.__qualname__,)
        elif isinstance(value, dict | list | collections.deque):
            found[path] = len(value)
        elif isinstance(value, set | frozenset):
            found[path] = frozenset(entry for entry in value if isinstance(entry, _SCALAR_TYPES))
        elif _is_array(value):
            # An array of another library may refuse to become NumPy's, as a tensor on a GPU does.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                array = np.asarray(value)
                checksum = 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())
                found[path] = (array.shape, checksum)
    return found


def is_within(path: str, others: Collection[str]) -> bool:
    """Whether the path is one of the others, or leads through one."""
    parents = (path[:end] for end, character in enumerate(path) if character in ".[")
    return path in others or any(parent in others for parent in parents)


def state_of(generator: Any) -> Any:
    """Return a generator's state, in a form that `==` can compare."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    state_as_lists = {name: np.asarray(part).tolist() for name, part in state["state"].items()}
    return state_as_lists, state.get("has_uint32")


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _walk(env: Any) -> Iterator[tuple[str, Any]]:
    """Yield each path and value, breadth first. An object with several paths is entered once, by the shortest."""
    queue = collections.deque([("", env, 0)])
    # The objects are kept, so that no other object can get the same `id`.
    visited = {id(env): env}
    while queue:
        path, value, depth = queue.popleft()
        yield path.removeprefix("."), value
        if depth == _MAX_DEPTH or len(visited) > _MAX_OBJECTS:
            continue
        for name, child in _children(value):
            if isinstance(child, _SCALAR_TYPES) or _is_array(child):
                yield (path + name).removeprefix("."), child
            elif id(child) not in visited:
                visited[id(child)] = child
                queue.append((path + name, child, depth + 1))


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    """Return what an object holds directly, each with the text that extends the path to it."""
    if isinstance(value, (type, types.ModuleType, *GENERATOR_TYPES)):
        return ()
    if isinstance(value, dict):
        return [(f"[{key!r}]", child) for key, child in itertools.islice(value.items(), _MAX_CONTAINER_ITEMS)]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{index}]", child) for index, child in enumerate(itertools.islice(value, _MAX_CONTAINER_ITEMS))]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(".__defaults__", value.__defaults__), *((f".{name}", cell) for name, cell in cells)]
    if isinstance(value, types.CellType):
        # A closure's cell is empty until its variable has been assigned.
        with contextlib.suppress(ValueError):
            return [("", value.cell_contents)]
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__), (".__func__", value.__func__)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    slots = [name for name in getattr(type(value), "__slots__", ()) if not name.startswith("__")]
    attributes = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    return [(f".{name}", child) for name, child in attributes.items()]
