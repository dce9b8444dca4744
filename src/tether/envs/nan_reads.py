"""Notices when a cost function reads a NaN. A comparison with NaN is false, so such a cost would look safe."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tether.errors import TetherError

# An object is searched for a NaN at every step, so the search is bounded: this deep, and this many items a level.
_DEEPEST = 3
_WIDEST = 256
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
        if isinstance(value, Mapping):
            return _WatchedMapping(value, self, path)
        if callable(value) or hasattr(value, "unwrapped"):
            return _WatchedObject(value, self, path)
        if self._xp is not np:
            return self._watch_traced(value, path)
        # Anything without a NaN is passed as it is, since compiled code would not take a stand-in.
        return _WatchedObject(value, self, path) if _holds_nan(value, _DEEPEST) else value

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


def _holds_nan(value: Any, depth: int) -> bool:
    if isinstance(value, float):
        return value != value
    if hasattr(value, "dtype"):
        return bool(np.asarray(value != value).any())
    if depth == 0 or isinstance(value, _NEVER_NAN) or callable(value):
        return False
    parts: Iterable[Any]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | deque):
        # Of a long history, the newest items matter.
        parts = reversed(value)
    else:
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts = [*getattr(value, "__dict__", {}).values(), *slots]
    return any(_holds_nan(part, depth - 1) for part in itertools.islice(parts, _WIDEST))


class _Watched:
    def __init__(self, target: Any, reads: NanReads, path: str) -> None:
        self._target = target
        self._reads = reads
        self._path = path

    def __getitem__(self, key: Any) -> Any:
        return self._reads.watch(self._target[key], f"{self._path}[{key!r}]")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            # NumPy would read an array's memory through these, unseen.
            raise AttributeError(name)
        return self._reads.watch(getattr(self._target, name), f"{self._path}.{name}")

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __deepcopy__(self, memo: dict) -> Any:
        return self._reads.watch(copy.deepcopy(self._target, memo), self._path)


class _WatchedMapping(_Watched, Mapping):
    def get(self, key: Any, default: Any = None) -> Any:
        return self._reads.watch(self._target.get(key, default), f"{self._path}[{key!r}]")

    def __contains__(self, key: Any) -> bool:
        return key in self._target

    def __iter__(self) -> Iterator[Any]:
        return iter(self._target)


class _WatchedObject(_Watched, np.lib.mixins.NDArrayOperatorsMixin):
    """Its parts may be read one by one. To compute with it as a whole is to read the NaN that it holds."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._reads.watch(self._target(*arguments, **keywords), f"{self._path}()")

    def __iter__(self) -> Iterator[Any]:
        return (self._reads.watch(item, self._path) for item in self._target)

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._reads.refuse(self._path)

    __array_ufunc__ = __float__ = __array__
