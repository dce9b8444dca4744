"""The contract of a network's hidden layers, which are called its torso. A new kind of network gives a new torso."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tether.spaces import Observation


def sequence_length(rollout: int, unroll: int) -> int:
    """The greatest length, up to `unroll`, that cuts a rollout into equal sequences."""
    return max(length for length in range(1, unroll + 1) if rollout % length == 0)


class SequenceStart(NamedTuple):
    """The memory before a sequence's first step, and the steps at which a new episode clears it."""

    memory: Float[Array, "batch size"]
    starts: Bool[Array, "time batch"]


class Torso(eqx.Module):
    """Turns observations into `size` features. Its memory is one vector, which is zero at the start of an episode.

    A subclass must define `step`. It may also define `unroll`, for speed.
    """

    size: int = eqx.field(static=True)
    memory_size: int = eqx.field(static=True)

    @abc.abstractmethod
    def step(self, observation: Observation, memory: Array) -> tuple[Array, Array]:
        """The features and the next memory, for any leading axes."""

    def unroll(self, observation: Observation, start: SequenceStart) -> tuple[Array, Array]:
        """The features and the memory after each step of a `[time, batch]` sequence."""

        def advance(memory: Array, row: tuple[Observation, Array]) -> tuple[Array, tuple[Array, Array]]:
            step_observation, starts_episode = row
            features, memory = self.step(step_observation, jnp.where(starts_episode[:, None], 0, memory))
            return memory, (features, memory)

        _, outputs = jax.lax.scan(advance, start.memory, (observation, start.starts))
        return outputs
