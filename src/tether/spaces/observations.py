"""An observation as flat arrays, and the pair of spaces that a network is built for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tether.spaces.actions import Actions
from tether.spaces.leaves import Leaf

# Under these keys, a Dict observation may hold the mask of legal actions.
MASK_KEYS = ("action_mask", "action_masks")
# The path of a leaf that no environment gives, and that a stage of the controller adds for the network.
ADDED_PATH = ("<added>",)
# The key of a leaf that holds a plant's true state, for a critic. Its entries come from the info, by their names.
TRUE_STATE = "<true state>"


class Observation(NamedTuple):
    """One part for each array (leaf) of a nested observation space, and the mask of legal actions if there is one."""

    parts: tuple[Any, ...]
    mask: Any = None  # a flag for each value of each discrete action

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.parts if self.mask is None else (*self.parts, self.mask)

    def with_added_part(self, part: Any) -> "Observation":
        return self._replace(parts=(*self.parts, part))


@dataclass(frozen=True)
class Spaces:
    """All that a network needs to know of an environment. If it is `masked`, a mask comes beside each observation.

    A `Plant` also declares the time between steps, and the unit of that time if it has one.
    """

    observation: tuple[Leaf, ...]
    actions: Actions
    masked: bool = False
    time_step: float | None = None
    time_unit: str = ""

    @cached_property
    def measured(self) -> tuple[Leaf, ...]:
        """The leaves of the observation as the environment gives it. Any true state comes after them."""
        return tuple(leaf for leaf in self.observation if leaf.key != TRUE_STATE)

    @cached_property
    def mask_leaves(self) -> tuple[int, ...]:
        """The indices of the observation's leaves that are an action mask, going by their key and their size."""
        indices = tuple(index for index, leaf in enumerate(self.observation) if leaf.key in MASK_KEYS)
        has_mask_size = sum(self.observation[index].size for index in indices) == sum(self.actions.choices)
        return indices if has_mask_size else ()

    def legal(self, observation: Observation) -> Any:
        """The mask beside an observation combined with the mask within it. None if there is neither."""
        if not self.mask_leaves or any(observation.parts[index] is None for index in self.mask_leaves):
            return observation.mask
        flags = []
        for index in self.mask_leaves:
            part = observation.parts[index]
            leaf = self.observation[index]
            flags.append(part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size) > 0)
        within = flags[0].__array_namespace__().concatenate(flags, -1)
        return within if observation.mask is None else within & observation.mask

    def blank(self, batch: tuple[int, ...], allocate: Any = np.zeros) -> Observation:
        """An observation with these leading axes, whose arrays come from `allocate(shape, dtype)`."""
        parts = tuple(allocate(batch + leaf.shape, leaf.stored) for leaf in self.observation)
        mask = allocate((*batch, sum(self.actions.choices)), np.dtype(bool)) if self.masked else None
        return Observation(parts, mask)

    def with_added_leaf(self, size: int) -> "Spaces":
        """The spaces with one more vector at the end of the observation."""
        added = Leaf("box", (size,), "float32", path=ADDED_PATH, nesting="t")
        return replace(self, observation=(*self.observation, added))

    @property
    def observation_bytes(self) -> int:
        mask_bytes = sum(self.actions.choices) if self.masked else 0
        return mask_bytes + sum(leaf.size * leaf.stored.itemsize for leaf in self.observation)
