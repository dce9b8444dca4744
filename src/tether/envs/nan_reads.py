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
_MAX_DEPTH = 3
_NEVER_NAN = (int, str, bytes, type(None), type)


class NanReads:
    """Wraps the inputs of a cost function in proxies, which check each value as the function reads it.

    With NumPy, a NaN is an error that names the value. Values that JAX is tracing cannot be tested at once, so
    with JAX the traced flag `found` records whether a NaN was read. `xp` is `numpy` or `jax.numpy`.
    """

    def __init__(self, cost_name: str, xp: Any) -> None:
        self._cost_name = cost_name
        self._xp = xp
        self.found: Any = False

    def watch(self, value: Any, path: str) -> Any:
        """A proxy that checks what is read from the value, or the value itself if no NaN can be read from it.

        `path` names the value in an error, as in `info['speed']`.
        """
        if isinstance(value, _NEVER_NAN):
            return value
        if isinstance(value, float | np.generic):
            if value != value:
                self.refuse(path)
            return value
        if _can_compute_values(value):
            return _WatchedObject(value, self, path)
        if isinstance(value, Mapping):
            is_safe = (
                self._xp is np
                and not any(map(_can_compute_values, value.values()))
                and not _holds_nan(value, _MAX_DEPTH, set())
            )
            return value if is_safe else _WatchedMapping(value, self, path)
        if self._xp is not np:
            return self._watch_traced(value, path)
        # Anything without a NaN is passed as it is, since compiled code would not accept a proxy.
        return _WatchedObject(value, self, path) if _holds_nan(value, _MAX_DEPTH, set()) else value

    def watch_attributes(self, value: Any, path: str) -> Any:
        """A proxy for the value, without first searching it for a NaN."""
        return _WatchedObject(value, self, path)

    def refuse(self, path: str) -> NoReturn:
        raise TetherError(
            f"the cost {self._cost_name!r} read a NaN from {path}, so the cost is not known. "
            "Fix the environment. If the value does not exist on some steps, leave it out there."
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


def _can_compute_values(value: Any) -> bool:
    """Whether the value is a function or an environment, either of which may return a NaN that it does not hold."""
    return callable(value) or hasattr(value, "unwrapped")


def _holds_nan(value: Any, depth: int, visited: set[int]) -> bool:
    """Search for a NaN: through all of a mapping or a sequence, and `depth` levels into other objects' attributes."""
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
        # A long history of numbers may be searched at every step. Summing it is much quicker than testing each.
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
    """A proxy that passes each item and attribute of the object that it wraps, its target, through `NanReads.watch`.

    The proxy's own attributes have an unusual prefix, because they would hide the target's of the same name.
    """

    def __init__(self, target: Any, reads: NanReads, path: str) -> None:
        self._tether_target = target
        self._tether_reads = reads
        self._tether_path = path

    def __getitem__(self, key: Any) -> Any:
        return self._tether_reads.watch(self._tether_target[key], f"{self._tether_path}[{key!r}]")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            # Through `__array_interface__` and the like, NumPy would read an array's memory unchecked.
            raise AttributeError(name)
        return self._tether_reads.watch(getattr(self._tether_target, name), f"{self._tether_path}.{name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The target's class, so that `isinstance` treats the proxy as it would treat the target."""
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
    """The proxy for any other value. Its parts can be read, but arithmetic on the whole counts as reading its NaN."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._tether_reads.watch(self._tether_target(*arguments, **keywords), f"{self._tether_path}()")

    def __iter__(self) -> Iterator[Any]:
        return (self._tether_reads.watch(item, self._tether_path) for item in self._tether_target)

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._tether_reads.refuse(self._tether_path)

    __array_ufunc__ = __array__
    __float__ = __array__
