"""An action space, and the conversion between its actions and the raw vectors that networks work with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tether.errors import TetherError
from tether.spaces.leaves import Leaf

# A bound beyond this stands for no bound, as when a Box is given the largest float.
_UNBOUNDED = 1e18
# In a guarded controller's memory, the last action begins at this index. See `policy/guard.py`.
LAST_ACTION = 2
_MINUS_ONE = np.array(-1, np.float32)
_ONE = np.array(1, np.float32)


class LeafLayout(NamedTuple):
    """Where a leaf lies in a raw action. `scaling` has four rows: each entry's centre, half range, low and high."""

    leaf: Leaf
    entries: slice
    scaling: np.ndarray


@dataclass(frozen=True)
class Actions:
    """An action space, as a tuple of leaves: the arrays of a space that may be nested.

    A raw action is one vector of floats. It has the continuous entries first, for which -1 and 1 are the bounds.
    Then it has the index of the value of each choice, which is an entry of a discrete space.
    A flat mask has a flag for each value of each choice, which is true if that value is legal.
    """

    leaves: tuple[Leaf, ...]

    @cached_property
    def continuous(self) -> int:
        """The number of continuous entries."""
        return sum(leaf.size for leaf in self.leaves if leaf.kind == "box")

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of values of each choice."""
        return tuple(count for leaf in self.leaves if leaf.kind == "choice" for count in leaf.choices)

    @cached_property
    def size(self) -> int:
        """The length of a raw action."""
        return self.continuous + len(self.choices)

    @cached_property
    def noise_size(self) -> int:
        """How many standard normal numbers one sample takes."""
        return self.continuous + len(self.choices) * max(self.choices, default=0)

    @cached_property
    def is_real_value(self) -> np.ndarray:
        """Flags of shape `[choice, value]`. They are false where a choice is padded to the width of the widest."""
        return np.arange(max(self.choices)) < np.array(self.choices)[:, None]

    @cached_property
    def mask_indices(self) -> np.ndarray:
        """For each `[choice, value]`, its index in a flat mask."""
        return (self.is_real_value.cumsum() - 1).reshape(self.is_real_value.shape)

    @cached_property
    def bounded(self) -> bool:
        return all(abs(bound) < _UNBOUNDED for leaf in self.leaves for bound in leaf.low + leaf.high)

    @cached_property
    def ranges(self) -> np.ndarray:
        """Two rows: the lower and the upper bounds of the continuous entries."""
        pairs = [pair for leaf in self.leaves if leaf.kind == "box" for pair in zip(leaf.low, leaf.high, strict=True)]
        return np.clip(np.reshape(pairs, (-1, 2)).T, -_UNBOUNDED, _UNBOUNDED)

    @property
    def names(self) -> list[str]:
        """The entries of all the leaves in order, such as `action[0]`."""
        return [name for leaf in self.leaves for name in leaf.entry_names("action")]

    @cached_property
    def centres_and_half_ranges(self) -> np.ndarray:
        """Two rows, by which a continuous entry is `centre + half_range * raw`. A half range of 0 is given as 1."""
        centres, half_ranges = np.hstack([part.scaling[:2] for part in self.layout if part.leaf.kind == "box"])
        return np.array([centres, np.where(half_ranges, half_ranges, 1)], float)

    @cached_property
    def layout(self) -> list[LeafLayout]:
        layout = []
        next_entry = {"box": 0, "choice": self.continuous}
        for leaf in self.leaves:
            start = next_entry[leaf.kind]
            next_entry[leaf.kind] += leaf.size
            layout.append(LeafLayout(leaf, slice(start, start + leaf.size), _scaling(leaf)))
        return layout

    def decode(self, raw: Any) -> tuple[Any, ...]:
        """Raw actions as one array for each leaf, inside the bounds. Takes NumPy and JAX arrays alike."""
        xp = raw.__array_namespace__()
        parts = []
        for leaf, entries, (centre, half_range, low, high) in self.layout:
            if leaf.kind == "choice":
                part = raw[..., entries].astype(np.int32) + np.array(leaf.low, np.int32)
            else:
                part = centre + half_range * raw[..., entries]
                if not leaf.dtype.startswith("float"):
                    part = xp.round(part)
                part = xp.minimum(xp.maximum(part, low), high)
            parts.append(part.reshape(raw.shape[:-1] + leaf.shape))
        return tuple(parts)

    def for_environment(self, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        """`decode`, in each leaf's own number type, whose bounds a float32 may not hold exactly.

        This runs at every step, so the two commonest spaces take a shorter way to the same result.
        """
        if self._is_unit_vector:
            clipped = np.minimum(np.maximum(raw, _MINUS_ONE), _ONE)
            return (clipped.astype(self.leaves[0].dtype, copy=False),)
        if not self.continuous and len(self.leaves) == 1:
            (leaf,) = self.leaves
            return ((raw.reshape(raw.shape[:-1] + leaf.shape) + leaf.bounds[0]).astype(leaf.dtype),)
        return tuple(
            part if leaf.dtype == "float32" else np.clip(part, *leaf.bounds).astype(leaf.dtype)
            for leaf, part in zip(self.leaves, self.decode(raw), strict=True)
        )

    def encode(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The raw actions that `decode` turns into these."""
        batch = parts[0].shape[: parts[0].ndim - len(self.leaves[0].shape)]
        raw = np.zeros((*batch, self.size), np.float32)
        for (leaf, entries, (centre, half_range, low, _)), part in zip(self.layout, parts, strict=True):
            flat = part.reshape(*batch, leaf.size).astype(float)
            if leaf.kind == "choice":
                raw[..., entries] = flat - low
            else:
                raw[..., entries] = (flat - centre) / np.where(half_range, half_range, 1)
        return raw

    def clipped(self, raw: Any) -> Any:
        """Raw actions inside the bounds. Takes NumPy and JAX arrays alike."""
        xp = raw.__array_namespace__()
        low, high = self._raw_bounds
        return xp.minimum(xp.maximum(raw, low), high)

    def in_units(self, raw: Any) -> Any:
        """Raw actions as vectors in the environment's units, in the same order. Takes NumPy and JAX arrays alike."""
        offsets, scales = self._offsets_and_scales
        return offsets + scales * raw

    def from_units(self, vectors: Any) -> Any:
        """The inverse of `in_units`, to the nearest action that the space has."""
        xp = vectors.__array_namespace__()
        offsets, scales = self._offsets_and_scales
        raw = self.clipped((vectors - offsets) / scales)
        if not self.choices:
            return raw
        last_indices = np.array(self.choices, np.float32) - 1
        indices = xp.minimum(xp.maximum(xp.round(raw[..., self.continuous :]), 0), last_indices)
        return xp.concatenate([raw[..., : self.continuous], indices], -1)

    def allowed(self, parts: Sequence[np.ndarray], masks: np.ndarray) -> Any:
        """Whether each action is legal under its flat mask."""
        chosen = self.encode(parts)[..., self.continuous :].astype(int)
        return np.take_along_axis(masks, self._mask_starts + chosen, -1).all(-1)

    def leaves_no_action(self, masks: np.ndarray) -> Any:
        """Whether each flat mask leaves some choice with no legal value."""
        has_legal_value = np.logical_or.reduceat(masks, self._mask_starts, axis=-1)
        return ~has_legal_value.all(-1)

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """A flat mask, from a flat array or from arrays that are nested like the space."""
        flat = np.concatenate(self._masks_by_leaf(mask)) if isinstance(mask, Mapping) else _flatten(mask)
        if flat.size != sum(self.choices):
            raise TetherError(
                f"the action mask has {flat.size} entries, but needs {sum(self.choices)}: "
                "one for each value of each discrete action, in order."
            )
        return flat

    def _masks_by_leaf(self, mask: Mapping) -> list[np.ndarray]:
        """Every value is legal in a leaf that the mask leaves out."""
        masks = []
        for leaf in self.leaves:
            part: Any = mask
            for key, container in zip(leaf.path, leaf.nesting, strict=True):
                if part is not None:
                    part = part.get(key) if container == "d" else part[key]  # "d" marks a Dict space
            if leaf.kind == "choice":
                masks.append(np.ones(sum(leaf.choices), bool) if part is None else _flatten(part))
        return masks

    @cached_property
    def _offsets_and_scales(self) -> np.ndarray:
        rows = np.ones((2, self.size), np.float32)
        for leaf, entries, (centre, half_range, low, _) in self.layout:
            rows[:, entries] = (
                (centre, np.where(half_range, half_range, 1)) if leaf.kind == "box" else (low, np.ones_like(low))
            )
        return rows

    @cached_property
    def _mask_starts(self) -> np.ndarray:
        return np.cumsum((0, *self.choices[:-1]))

    @cached_property
    def _raw_bounds(self) -> np.ndarray:
        """The lowest and the highest raw action that `decode` does not clip."""
        bounds = np.full((2, self.size), [[-_UNBOUNDED], [_UNBOUNDED]], np.float32)
        for leaf, entries, (centre, half_range, low, high) in self.layout:
            if leaf.kind == "box":
                bounds[:, entries] = (np.array([low, high]) - centre) / np.where(half_range, half_range, 1)
        return bounds

    @cached_property
    def _is_unit_vector(self) -> bool:
        """Whether it is one vector of floats between -1 and 1, for which decoding is only clipping."""
        low = (-1,) * self.size
        high = (1,) * self.size
        return any(self.leaves == (Leaf("box", (self.size,), dtype, low, high),) for dtype in ("float32", "float64"))


def _flatten(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])
    if is_nested:
        return np.concatenate([_flatten(part) for part in mask if part is not None])
    return np.asarray(mask, bool).ravel()


def _scaling(leaf: Leaf) -> np.ndarray:
    low = np.clip(leaf.low, -_UNBOUNDED, _UNBOUNDED)
    high = np.clip(leaf.high, -_UNBOUNDED, _UNBOUNDED)
    has_both_bounds = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
    # With at most one bound, the centre is zero, unless that is less than 1 inside the bound.
    centre = np.where(has_both_bounds, (low + high) / 2, np.clip(0, low + 1, high - 1))
    # Without this margin, rounding would make each end of an integer range half as likely as any other value.
    margin = 0 if leaf.dtype.startswith("float") else 0.5
    half_range = np.where(has_both_bounds, (high - low) / 2 + margin, 1)
    return np.array([centre, half_range, low, high], np.float32)
