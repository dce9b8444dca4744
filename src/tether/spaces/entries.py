"""The real numbers of an observation as one flat vector, which is what a linear control law reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tether.spaces.leaves import Leaf
from tether.spaces.observations import Observation, Spaces


@dataclass(frozen=True)
class Entries:
    """Some of an observation's box leaves. `indices` has the place of each among all its leaves."""

    leaves: tuple[Leaf, ...]
    indices: tuple[int, ...]

    @staticmethod
    def of(spaces: Spaces, visible: Iterable[int] | None = None) -> "Entries":
        """The box leaves among the `visible` ones, or among all that are measured."""
        candidates = range(len(spaces.measured)) if visible is None else visible
        indices = tuple(index for index in candidates if spaces.observation[index].kind == "box")
        return Entries(leaves=tuple(spaces.observation[index] for index in indices), indices=indices)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def names(self) -> list[str]:
        """Each entry as an expression would name it, such as `obs[2]`."""
        return [name for leaf in self.leaves for name in leaf.entry_names("obs")]

    def vector(self, observation: Observation) -> Any:
        """The entries along the last axis. Takes NumPy and JAX arrays alike, with any leading axes."""
        pieces = []
        for leaf, index in zip(self.leaves, self.indices, strict=True):
            part = observation.parts[index]
            pieces.append(part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size))
        return pieces[0].__array_namespace__().concatenate(pieces, -1)

    def observation(self, vector: Any) -> Observation:
        """The inverse of `vector`, for one observation. Any other leaf before the last of these is None."""
        parts = [None] * (1 + max(self.indices))
        start = 0
        for leaf, index in zip(self.leaves, self.indices, strict=True):
            parts[index] = vector[start : start + leaf.size].reshape(leaf.shape)
            start += leaf.size
        return Observation(tuple(parts))
