"""Observation and action spaces as plain data: what environments, networks and policy files agree on."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tether.errors import TetherError

# A bound beyond this stands for "no bound", as when a Box is given the largest float.
_FAR = 1e18
# A deviation within this share of the mean is float32's rounding, and one under this size is float64's.
_ROUNDING, _DUST = 2.4e-7, 1e-12
_UNIT = np.array(-1, np.float32), np.array(1, np.float32)
MASK_KEYS = ("action_mask", "action_masks")


class Observation(NamedTuple):
    """One array per leaf of the observation space, and the mask of legal actions if there is one."""

    parts: tuple[Any, ...]
    mask: Any = None

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.parts if self.mask is None else (*self.parts, self.mask)


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space.

    `low` and `high` are flat and inclusive. A `box` observation has none, and an `image` one pair for all pixels.
    `nesting` has a letter for each step of `path`: `d` into a Dict, `t` into a Tuple.
    """

    kind: Literal["box", "image", "choice"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    path: tuple[str | int, ...] = ()
    nesting: str = ""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each entry of a `choice` leaf can take."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @cached_property
    def codes(self) -> np.ndarray:
        """Each value of each entry of a `choice` leaf, in order."""
        values = [low + np.arange(count) for low, count in zip(self.low, self.choices, strict=True)]
        return np.concatenate(values).astype(np.int32)

    @cached_property
    def stored(self) -> np.dtype:
        """The type in which it is kept. Images of bytes stay bytes."""
        if self.kind == "choice":
            return np.dtype(np.int32)
        return np.dtype(np.uint8 if self.kind == "image" and self.dtype == "uint8" else np.float32)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.resize(self.low or -np.inf, self.shape), np.resize(self.high or np.inf, self.shape)

    @property
    def key(self) -> str | None:
        """Its key at the top of a Dict space."""
        return str(self.path[0]) if self.nesting.startswith("d") else None

    def name(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick_last(self, value: Any, terminal: bool) -> np.ndarray:
        """From an episode's last observation. A terminal one may be a placeholder, such as None."""
        try:
            return self.pick(value)
        except TetherError:
            if not terminal:
                raise
            return np.zeros(self.shape, self.stored)

    def pick(self, value: Any, root: str = "observation", batch: tuple[int, ...] = ()) -> np.ndarray:
        """This leaf's array out of a whole value."""
        try:
            for key in self.path:
                value = value[key]
            array = np.asarray(value)
        except (KeyError, IndexError, TypeError, ValueError):
            raise TetherError(f"{self.name(root)} is missing, or is not an array.") from None
        if array.shape != batch + self.shape or array.dtype.kind not in "biuf":
            array = self._tidied(array, root, batch + self.shape)
        if self.stored.kind != "f" and (array.dtype.kind == "f" or array.itemsize > self.stored.itemsize == 1):
            with np.errstate(invalid="ignore"):
                if (spoilt := array != array.astype(self.stored)).any():
                    raise TetherError(f"{self.name(root)} has {array[spoilt][0]}, which {self.dtype} cannot hold.")
        return array

    def _tidied(self, array: np.ndarray, root: str, shape: tuple[int, ...]) -> np.ndarray:
        """A row of a table holds its numbers as objects, and a side of 1 more or less changes no meaning."""
        with contextlib.suppress(ValueError):
            array = np.array(array.tolist()) if array.dtype == object else array
        if array.dtype.kind not in "biuf" or array.squeeze().shape != tuple(side for side in shape if side != 1):
            raise TetherError(
                f"{self.name(root)} should be numbers of shape {shape}, but is {array.dtype} of shape {array.shape}."
            )
        return array.reshape(shape)

    def faults(self, rows: np.ndarray) -> np.ndarray | None:
        """Which entries nothing can be learned from; None when all are sound."""
        if self.kind == "choice":
            sound = (rows >= self.bounds[0]) & (rows <= self.bounds[1])
        elif rows.dtype.kind == "f" and not math.isfinite(np.vdot(rows, rows)):
            sound = np.isfinite(rows)
        else:
            return None
        return None if sound.all() else ~sound

    def outside(self, rows: np.ndarray) -> np.ndarray:
        """Which entries are no value of its space, beyond what float32 rounds."""
        (low, high), rows = self.bounds, np.asarray(rows, float)
        whole = (rows == np.round(rows)) | self.dtype.startswith("float")
        slack = _ROUNDING * np.abs(rows) * (self.kind != "choice")
        with np.errstate(invalid="ignore", over="ignore"):
            return ~(np.isfinite(rows.astype(np.float32)) & whole & (rows + slack >= low) & (rows - slack <= high))

    def __str__(self) -> str:
        span = f" in [{min(self.low):g}, {max(self.high):g}]" if self.low else ""
        return f"{self.name('')} {self.kind}{self.shape or ''}{span}".strip()


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Of an image, or of a stack of colour frames. A grey one has none."""
    if len(shape) == 3:
        return 0 if shape[0] < shape[2] else 2
    return None if len(shape) == 2 else 3 if shape[3] <= shape[1] else 1


def has_varied(mean: Any, variance: Any) -> Any:
    return variance > (_ROUNDING * mean) ** 2 + _DUST**2


def nest(leaves: Sequence[Leaf], arrays: Sequence[Any], depth: int = 0) -> Any:
    """Puts one value per leaf back into the space's dicts and tuples."""
    if len(leaves[0].path) == depth:
        return arrays[0]
    groups: dict[str | int, list[int]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault(leaf.path[depth], []).append(index)
    children = {
        key: nest([leaves[i] for i in group], [arrays[i] for i in group], depth + 1) for key, group in groups.items()
    }
    return children if leaves[0].nesting[depth] == "d" else tuple(children.values())


def port_names(root: str, leaves: Sequence[Leaf]) -> list[str]:
    """For a model's inputs or a table's columns. The root keeps users' keys clear of every other name, and leaves that
    still read alike are numbered.
    """
    paths = [".".join(map(str, (root, *leaf.path))) for leaf in leaves]
    wanted = ["".join(letter if letter.isprintable() else "_" for letter in path) for path in paths]
    names: list[str] = []
    for plain in wanted:
        name, number = plain, 1
        while name in names or (number > 1 and name in wanted):
            number += 1
            name = f"{plain}_{number}"
        names.append(name)
    return names


@dataclass(frozen=True)
class Actions:
    """An action space, and how it maps to raw actions.

    A raw action is one float vector: the continuous entries, for which -1 and 1 are the bounds, and then the index
    of each choice.
    """

    leaves: tuple[Leaf, ...]

    @cached_property
    def continuous(self) -> int:
        return sum(leaf.size for leaf in self.leaves if leaf.kind == "box")

    @cached_property
    def choices(self) -> tuple[int, ...]:
        return tuple(count for leaf in self.leaves if leaf.kind == "choice" for count in leaf.choices)

    @cached_property
    def size(self) -> int:
        return self.continuous + len(self.choices)

    @cached_property
    def noise_size(self) -> int:
        """How many standard normal numbers one sample takes."""
        return self.continuous + len(self.choices) * max(self.choices, default=0)

    @cached_property
    def real_values(self) -> np.ndarray:
        """`[choice, value]`, in which a choice with fewer values than the widest is padded."""
        return np.arange(max(self.choices)) < np.array(self.choices)[:, None]

    @cached_property
    def mask_places(self) -> np.ndarray:
        """Where each of those lies in a flat mask."""
        return (self.real_values.cumsum() - 1).reshape(self.real_values.shape)

    @cached_property
    def bounded(self) -> bool:
        return all(abs(bound) < _FAR for leaf in self.leaves for bound in leaf.low + leaf.high)

    @cached_property
    def ranges(self) -> np.ndarray:
        """The lower and the upper bounds of the continuous entries."""
        pairs = [pair for leaf in self.leaves if leaf.kind == "box" for pair in zip(leaf.low, leaf.high, strict=True)]
        return np.clip(np.reshape(pairs, (-1, 2)).T, -_FAR, _FAR)

    @cached_property
    def layout(self) -> list[tuple[Leaf, slice, np.ndarray]]:
        """Each leaf, its entries of a raw action, and their centre, reach and bounds."""
        layout, cursors = [], {"box": 0, "choice": self.continuous}
        for leaf in self.leaves:
            start = cursors[leaf.kind]
            cursors[leaf.kind] += leaf.size
            layout.append((leaf, slice(start, start + leaf.size), _scaling(leaf)))
        return layout

    def decode(self, raw: Any) -> tuple[Any, ...]:
        """Raw actions as one array per leaf, inside the bounds. Takes NumPy and JAX arrays alike."""
        xp = raw.__array_namespace__()
        parts = []
        for leaf, entries, (centre, reach, low, high) in self.layout:
            if leaf.kind == "choice":
                part = raw[..., entries].astype(np.int32) + np.array(leaf.low, np.int32)
            else:
                part = centre + reach * raw[..., entries]
                part = part if leaf.dtype.startswith("float") else xp.round(part)
                part = xp.minimum(xp.maximum(part, low), high)
            parts.append(part.reshape(raw.shape[:-1] + leaf.shape))
        return tuple(parts)

    @cached_property
    def _raw_bounds(self) -> np.ndarray:
        """The lowest and the highest raw action that `decode` does not clip."""
        bounds = np.full((2, self.size), [[-_FAR], [_FAR]], np.float32)
        for leaf, entries, (centre, reach, low, high) in self.layout:
            if leaf.kind == "box":
                bounds[:, entries] = (np.array([low, high]) - centre) / np.where(reach, reach, 1)
        return bounds

    def clipped(self, raw: Any) -> Any:
        """Raw actions inside the bounds. Takes NumPy and JAX arrays alike."""
        xp = raw.__array_namespace__()
        return xp.minimum(xp.maximum(raw, self._raw_bounds[0]), self._raw_bounds[1])

    def encode(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The raw actions that `decode` turns into these."""
        batch = parts[0].shape[: parts[0].ndim - len(self.leaves[0].shape)]
        raw = np.zeros((*batch, self.size), np.float32)
        for (leaf, entries, (centre, reach, low, _)), part in zip(self.layout, parts, strict=True):
            flat = part.reshape(*batch, leaf.size).astype(float)
            raw[..., entries] = flat - low if leaf.kind == "choice" else (flat - centre) / np.where(reach, reach, 1)
        return raw

    def allowed(self, parts: Sequence[np.ndarray], masks: np.ndarray) -> Any:
        """Whether each action is legal under its flat mask."""
        chosen = self.encode(parts)[..., self.continuous :].astype(int)
        return np.take_along_axis(masks, self._mask_starts + chosen, -1).all(-1)

    @cached_property
    def _is_unit_vector(self) -> bool:
        """The commonest space, in which decoding is only clipping."""
        bounds = (-1,) * self.size, (1,) * self.size
        return self.leaves in [(Leaf("box", (self.size,), dtype, *bounds),) for dtype in ("float32", "float64")]

    def for_environment(self, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        """`decode`, in each leaf's own number type, whose bounds a float32 may not hold exactly."""
        if self._is_unit_vector:
            return (np.minimum(np.maximum(raw, _UNIT[0]), _UNIT[1]).astype(self.leaves[0].dtype, copy=False),)
        if not self.continuous and len(self.leaves) == 1:
            (leaf,) = self.leaves
            return ((raw.reshape(raw.shape[:-1] + leaf.shape) + leaf.bounds[0]).astype(leaf.dtype),)
        return tuple(
            part if leaf.dtype == "float32" else np.clip(part, *leaf.bounds).astype(leaf.dtype)
            for leaf, part in zip(self.leaves, self.decode(raw), strict=True)
        )

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """One flag for each value of each choice, from a flat array or from arrays nested like the space."""
        flat = np.concatenate(self._mask_parts(mask)) if isinstance(mask, Mapping) else _flatten(mask)
        if flat.size != sum(self.choices):
            raise TetherError(
                f"the action mask has {flat.size} entries, but needs {sum(self.choices)}: "
                "one for each value of each discrete action, in order."
            )
        return flat

    def _mask_parts(self, mask: Mapping) -> list[np.ndarray]:
        parts = []
        for leaf in self.leaves:
            part: Any = mask
            for key, into in zip(leaf.path, leaf.nesting, strict=True):
                part = None if part is None else part.get(key) if into == "d" else part[key]
            if leaf.kind == "choice":
                parts.append(np.ones(sum(leaf.choices), bool) if part is None else _flatten(part))
        return parts

    def stuck(self, masks: np.ndarray) -> Any:
        """Whether each flat mask leaves some choice with no legal value."""
        return ~np.logical_or.reduceat(masks, self._mask_starts, axis=-1).all(-1)

    @cached_property
    def _mask_starts(self) -> np.ndarray:
        return np.cumsum((0, *self.choices[:-1]))


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and any(part is None or not np.isscalar(part) for part in mask[:1]):
        return np.concatenate([_flatten(part) for part in mask if part is not None])
    return np.asarray(mask, bool).ravel()


def _scaling(leaf: Leaf) -> np.ndarray:
    """Each entry's centre, reach and bounds."""
    low, high = np.clip(leaf.low, -_FAR, _FAR), np.clip(leaf.high, -_FAR, _FAR)
    both = (low > -_FAR) & (high < _FAR)
    # With one bound, start from zero if that is allowed and not on the edge, else just inside.
    centre = np.where(both, (low + high) / 2, np.clip(0, low + 1, high - 1))
    # Rounding gives each end of an integer range half the width of the rest, unless the range is widened.
    reach = np.where(both, (high - low) / 2 + (0 if leaf.dtype.startswith("float") else 0.5), 1)
    return np.array([centre, reach, low, high], np.float32)


@dataclass(frozen=True)
class Spaces:
    """Everything a network needs to know of an environment."""

    observation: tuple[Leaf, ...]
    actions: Actions
    masked: bool = False

    @cached_property
    def mask_leaves(self) -> tuple[int, ...]:
        """Those of the observation that are an action mask, by their key and their size."""
        found = [index for index, leaf in enumerate(self.observation) if leaf.key in MASK_KEYS]
        return tuple(found) * (sum(self.observation[index].size for index in found) == sum(self.actions.choices))

    def legal(self, seen: Observation) -> Any:
        """The mask that comes beside an observation and the one within it, together; None if there is neither."""
        pairs = [(seen.parts[index], self.observation[index]) for index in self.mask_leaves]
        if not pairs or any(part is None for part, _ in pairs):
            return seen.mask
        flat = [part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size) > 0 for part, leaf in pairs]
        within = flat[0].__array_namespace__().concatenate(flat, -1)
        return within if seen.mask is None else within & seen.mask

    def blank(self, batch: tuple[int, ...], allocate: Any = np.zeros) -> Observation:
        parts = tuple(allocate(batch + leaf.shape, leaf.stored) for leaf in self.observation)
        mask = allocate((*batch, sum(self.actions.choices)), np.dtype(bool)) if self.masked else None
        return Observation(parts, mask)

    @property
    def observation_bytes(self) -> int:
        mask = sum(self.actions.choices) if self.masked else 0
        return mask + sum(leaf.size * leaf.stored.itemsize for leaf in self.observation)
