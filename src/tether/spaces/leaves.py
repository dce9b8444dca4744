"""One array of a space: its description, and how its value is taken out of a nested value and put back."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tether.errors import TetherError

# Training works in float32, in which a larger number would be infinite.
MAX_FLOAT32 = np.float64(np.finfo(np.float32).max)
# A difference within this share of a value may be only the rounding of a float32.
_FLOAT32_ROUNDING = 2.4e-7
# A difference under this size may be only the rounding of a float64 computation whose true result is zero.
_FLOAT64_RESIDUE = 1e-12


@dataclass(frozen=True)
class Leaf:
    """One array of a space. A "box" holds real numbers, and a "choice" holds discrete values.

    `low` and `high` are flat and inclusive. A box observation has none, and an image has one pair for all pixels.
    `path` has the keys that lead to it in a nested space. `nesting` has `d` (Dict) or `t` (Tuple) for each key.
    A `Plant` also gives the `names` of the entries, and their `units`.
    """

    kind: Literal["box", "image", "choice"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    path: tuple[str | int, ...] = ()
    nesting: str = ""
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each entry of a choice can take."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @cached_property
    def codes(self) -> np.ndarray:
        """Each value of each entry of a choice, in the order of a one-hot encoding."""
        values = [low + np.arange(count) for low, count in zip(self.low, self.choices, strict=True)]
        return np.concatenate(values).astype(np.int32)

    @cached_property
    def stored(self) -> np.dtype:
        """The type in which Tether keeps its values. An image of bytes stays bytes."""
        if self.kind == "choice":
            return np.dtype(np.int32)
        return np.dtype(np.uint8 if self.kind == "image" and self.dtype == "uint8" else np.float32)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` in the leaf's shape. They are infinite where it has none."""
        return np.resize(self.low or -np.inf, self.shape), np.resize(self.high or np.inf, self.shape)

    @property
    def key(self) -> str | None:
        """Its key at the top of a Dict space."""
        return str(self.path[0]) if self.nesting.startswith("d") else None

    def name(self, root: str) -> str:
        """As Python would index it, such as `observation['level']`."""
        return root + "".join(f"[{key!r}]" for key in self.path)

    def entry_names(self, root: str) -> list[str]:
        """Each entry as an expression would name it, such as `obs['level'][2]`."""
        indices = ("".join(f"[{position}]" for position in index) for index in np.ndindex(self.shape))
        return list(self.names) or [self.name(root) + index for index in indices]

    @property
    def labels(self) -> list[str]:
        """The name of each entry with its unit, such as `level (m)`. It is empty unless the entries have names."""
        return [f"{name} ({unit})" if unit else name for name, unit in zip(self.names, self.units, strict=True)]

    def pick(self, value: Any, root: str = "observation", batch: tuple[int, ...] = ()) -> np.ndarray:
        """This leaf's array from a value of the whole space.

        Raises:
            TetherError: If the array is missing, has another shape, or has a value that the leaf cannot hold.
        """
        try:
            for key in self.path:
                value = value[key]
            array = np.asarray(value)
        except (KeyError, IndexError, TypeError, ValueError):
            raise TetherError(f"{self.name(root)} is missing, or is not an array.") from None
        if array.shape != batch + self.shape or array.dtype.kind not in "biuf":
            array = self._converted(array, root, batch + self.shape)
        if self.stored.kind != "f":
            self._require_exact(array, root)
        return array

    def pick_last(self, value: Any, terminal: bool) -> np.ndarray:
        """`pick` for an episode's last observation. A terminal placeholder, such as None, gives zeros."""
        try:
            return self.pick(value)
        except TetherError:
            if not terminal:
                raise
            return np.zeros(self.shape, self.stored)

    def faults(self, rows: np.ndarray) -> np.ndarray | None:
        """Flags for the entries that are not finite, or not one of a choice's values. None if all are valid."""
        if self.kind == "choice":
            is_valid = (rows >= self.bounds[0]) & (rows <= self.bounds[1])
        elif rows.dtype.kind == "f" and not math.isfinite(np.vdot(rows, rows)):
            # This runs at every step, and the one product is quicker than testing each entry.
            is_valid = np.isfinite(rows)
        else:
            return None
        return None if is_valid.all() else ~is_valid

    def outside(self, rows: np.ndarray) -> np.ndarray:
        """Flags for the entries that are outside the space, by more than the rounding of a float32."""
        low, high = self.bounds
        rows = np.asarray(rows, float)
        fits_type = (rows == np.round(rows)) | self.dtype.startswith("float")
        with np.errstate(invalid="ignore", over="ignore"):
            slack = 0 if self.kind == "choice" else _FLOAT32_ROUNDING * np.abs(rows)
            is_within_bounds = (rows + slack >= low) & (rows - slack <= high)
            return ~(np.isfinite(rows.astype(np.float32)) & fits_type & is_within_bounds)

    def __str__(self) -> str:
        bounds = f" in [{min(self.low):g}, {max(self.high):g}]" if self.low else ""
        names = f": {', '.join(self.labels)}" if self.names else ""
        return f"{self.name('')} {self.kind}{self.shape or ''}{bounds}{names}".strip()

    def _converted(self, array: np.ndarray, root: str, shape: tuple[int, ...]) -> np.ndarray:
        """Accept numbers that are held as objects, as in a row of a table, and extra or missing axes of length 1."""
        if array.dtype == object:
            with contextlib.suppress(ValueError):
                array = np.array(array.tolist())
        if array.dtype.kind not in "biuf" or array.squeeze().shape != tuple(side for side in shape if side != 1):
            raise TetherError(
                f"{self.name(root)} should be numbers of shape {shape}, but is {array.dtype} of shape {array.shape}."
            )
        return array.reshape(shape)

    def _require_exact(self, array: np.ndarray, root: str) -> None:
        """Refuse a fraction for an integer leaf, and a value that does not fit in a byte for a leaf of bytes."""
        is_wider_than_bytes = self.stored.itemsize == 1 and array.itemsize > 1
        if array.dtype.kind == "f" or is_wider_than_bytes:
            with np.errstate(invalid="ignore"):
                is_changed = array != array.astype(self.stored)
            if is_changed.any():
                raise TetherError(f"{self.name(root)} has {array[is_changed][0]}, which {self.dtype} cannot hold.")


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The colour axis of an image, or of a stack of colour frames. It is the shorter end. A grey image has none."""
    if len(shape) == 2:
        return None
    if len(shape) == 3:
        return 0 if shape[0] < shape[2] else 2
    return 3 if shape[3] <= shape[1] else 1


def has_varied(mean: Any, variance: Any) -> Any:
    """Whether a variance is more than rounding would give."""
    return variance > (_FLOAT32_ROUNDING * mean) ** 2 + _FLOAT64_RESIDUE**2


def nest(leaves: Sequence[Leaf], arrays: Sequence[Any], depth: int = 0) -> Any:
    """Put one value for each leaf back into the space's dicts and tuples."""
    if len(leaves[0].path) == depth:
        return arrays[0]
    indices_by_key: dict[str | int, list[int]] = {}
    for index, leaf in enumerate(leaves):
        indices_by_key.setdefault(leaf.path[depth], []).append(index)
    children = {
        key: nest([leaves[index] for index in indices], [arrays[index] for index in indices], depth + 1)
        for key, indices in indices_by_key.items()
    }
    return children if leaves[0].nesting[depth] == "d" else tuple(children.values())


def port_names(root: str, leaves: Sequence[Leaf]) -> list[str]:
    """A name for each leaf as a model's input or a table's column, such as `observation.level`.

    The root keeps users' keys apart from every other name. Leaves whose names would be the same are numbered.
    """
    paths = [".".join(map(str, (root, *leaf.path))) for leaf in leaves]
    preferred = ["".join(letter if letter.isprintable() else "_" for letter in path) for path in paths]
    names: list[str] = []
    for stem in preferred:
        name = stem
        number = 1
        while name in names or (number > 1 and name in preferred):
            number += 1
            name = f"{stem}_{number}"
        names.append(name)
    return names
