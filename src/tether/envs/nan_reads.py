"""Notices when a cost function reads a NaN. A comparison with NaN is false, so such a cost would look safe."""

import contextlib
import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tether.errors import TetherError

# A plant's objects may lead to the whole program, so the search for a NaN follows attributes only this deep.
_DEEPEST = 3
_NEVER_NAN = (int, str, bytes, type(None), type)


class NanReads:
    """Wraps what a cost function is given, and checks each value as the function takes it out.

    With NumPy, a NaN is an error that names the value. Traced values cannot be tested, so with JAX `found` is set.
    """

    def __init__(self, cost_name: str, xp: Any) -> None:
        self._cost_name = cost_name
        self._xp = xp
        self.found: Any = False

    def watch(self, value: Any, path: str) -> Any:
        """A stand-in that checks what is read from the value, or the value itself if no NaN can be read from it."""
        if isinstance(value, _NEVER_NAN):
            return value
        if isinstance(value, float | np.generic):
            return value if value == value else self.refuse(path)
        if _computes(value):
            return _WatchedObject(value, self, path)
        if isinstance(value, Mapping):
            is_safe = (
                self._xp is np and not any(map(_computes, value.values())) and not _holds_nan(value, _DEEPEST, set())
            )
            return value if is_safe else _WatchedMapping(value, self, path)
        if self._xp is not np:
            return self._watch_traced(value, path)
        # Anything without a NaN is passed as it is, since compiled code would not take a stand-in.
        return _WatchedObject(value, self, path) if _holds_nan(value, _DEEPEST, set()) else value

    def watch_attributes(self, value: Any, path: str) -> Any:
        return _WatchedObject(value, self, path)

    def refuse(self, path: str) -> NoReturn:
        raise TetherError(
            f"the cost {self._cost_name!r} read a NaN from {path}, so the cost is not known. "
            "Mend the environment. If the value does not exist on some steps, leave it out there."
        )

    def _watch_traced(self, value: Any, path: str) -> Any:
        if hasattr(value, "dtype"):
            self.found |= self._xp.any(value != value)
        elif isinstance(value, list | tuple):
            for item in value:
                self.watch(item, path)
        else:
            return _WatchedObject(value, self, path)
        return value


def _computes(value: Any) -> bool:
    """A function or an environment may give a NaN that it does not hold."""
    return callable(value) or hasattr(value, "unwrapped")


def _holds_nan(value: Any, depth: int, visited: set[int]) -> bool:
    """Searches tables and lists whole, and the attributes of other objects to the `depth`."""
    if isinstance(value, float):
        return value != value
    if hasattr(value, "dtype"):
        return bool(np.asarray(value != value).any())
    if isinstance(value, _NEVER_NAN) or callable(value) or id(value) in visited:
        return False
    parts: Iterable[Any]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | deque):
        # A long history of numbers is read at every step, and its sum is a far quicker test.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if value and isinstance(value[0], float) and not math.isnan(math.fsum(value)):
                return False
        parts = value
    elif depth == 0:
        return False
    else:
        depth -= 1
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts = [*getattr(value, "__dict__", {}).values(), *slots]
    visited.add(id(value))
    return any(_holds_nan(part, depth, visited) for part in parts)


class _Watched:
    """Its own attributes have names that no plant uses, since they would hide the plant's."""

    def __init__(self, target: Any, reads: NanReads, path: str) -> None:
        self._tether_target = target
        self._tether_reads = reads
        self._tether_path = path

    def __getitem__(self, key: Any) -> Any:
        return self._tether_reads.watch(self._tether_target[key], f"{self._tether_path}[{key!r}]")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            # NumPy would read an array's memory through these, unseen.
            raise AttributeError(name)
        return self._tether_reads.watch(getattr(self._tether_target, name), f"{self._tether_path}.{name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the value itself."""
        return type(self._tether_target)

    def __len__(self) -> int:
        return len(self._tether_target)

    def __bool__(self) -> bool:
        return bool(self._tether_target)

    def __deepcopy__(self, memo: dict) -> Any:
        return self._tether_reads.watch(copy.deepcopy(self._tether_target, memo), self._tether_path)


class _WatchedMapping(_Watched, Mapping):
    def get(self, key: Any, default: Any = None) -> Any:
        return self._tether_reads.watch(self._tether_target.get(key, default), f"{self._tether_path}[{key!r}]")

    def __contains__(self, key: Any) -> bool:
        return key in self._tether_target

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tether_target)

    def __or__(self, other: Mapping) -> Any:
        return self._tether_reads.watch(self._tether_target | other, self._tether_path)

    def __ror__(self, other: Mapping) -> Any:
        return self._tether_reads.watch(other | self._tether_target, self._tether_path)


class _WatchedObject(_Watched, np.lib.mixins.NDArrayOperatorsMixin):
    """Its parts may be read one by one. To compute with it as a whole is to read the NaN that it holds."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._tether_reads.watch(self._tether_target(*arguments, **keywords), f"{self._tether_path}()")

    def __iter__(self) -> Iterator[Any]:
        return (self._tether_reads.watch(item, self._tether_path) for item in self._tether_target)

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._tether_reads.refuse(self._tether_path)

    __array_ufunc__ = __float__ = __array__
