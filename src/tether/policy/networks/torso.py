"""The contract of a network's hidden part, which is all that one kind of network does otherwise than another."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tether.spaces import Observation


def sequence_length(rollout: int, unroll: int) -> int:
    """The longest that cuts a rollout into equal sequences."""
    return max(length for length in range(1, unroll + 1) if rollout % length == 0)


class SequenceStart(NamedTuple):
    """What a sequence needs besides its observations."""

    memory: Float[Array, "batch size"]
    starts: Bool[Array, "time batch"]


class Torso(eqx.Module):
    """Turns observations into `size` features. Its memory is one vector, zero at the start of an episode.

    A kind must give `step`. It may give `unroll` too, for speed.
    """

    size: int = eqx.field(static=True)
    memory_size: int = eqx.field(static=True)

    @abc.abstractmethod
    def step(self, observation: Observation, memory: Array) -> tuple[Array, Array]:
        """The features and the next memory, for any leading axes."""

    def unroll(self, observation: Observation, history: SequenceStart) -> tuple[Array, Array]:
        """The features and the memory after each step of a `[time, batch]` sequence."""

        def advance(memory: Array, row: tuple[Observation, Array]) -> tuple[Array, tuple[Array, Array]]:
            features, memory = self.step(row[0], jnp.where(row[1][:, None], 0, memory))
            return memory, (features, memory)

        return jax.lax.scan(advance, history.memory, (observation, history.starts))[1]
