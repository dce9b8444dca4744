"""The hidden part of a network: encoder, dense layers and memory."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.networks.encoders import Encoder
from tether.networks.layers import Recurrent, Stack
from tether.networks.network import Network
from tether.spaces import Observation, Spaces


def sequence_length(rollout: int, unroll: int) -> int:
    """The longest that cuts a rollout into equal sequences."""
    return max(length for length in range(1, unroll + 1) if rollout % length == 0)


class History(NamedTuple):
    """What a sequence needs besides its observations. Without a recurrent layer, the memory has size 0."""

    memory: Float[Array, "batch size"]
    starts: Bool[Array, "time batch"]


class Torso(eqx.Module):
    encoder: Encoder
    stack: Stack
    recurrent: Recurrent | None
    memory_size: int = eqx.field(static=True)
    unroll: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spaces: Spaces, network: Network, *, for_critic: bool) -> None:
        self.encoder = Encoder(rng, spaces, network, for_critic=for_critic)
        self.stack = Stack(rng, (self.encoder.size, *network.hidden), network.activation, layer_norm=False)
        self.memory_size, self.unroll = (network.memory, network.unroll) if network.memory else (0, 1)
        self.recurrent = Recurrent(rng, self.stack.size, network.memory) if network.memory else None

    @property
    def size(self) -> int:
        return self.stack.size + self.memory_size

    def __call__(self, observation: Observation, history: History | None = None) -> Array:
        """Features of a `[time, batch]` sequence. The memory after each step is their last `memory_size` entries."""
        present = self.stack(self.encoder(observation))
        if self.recurrent is None:
            return present
        assert history is not None
        return jnp.concatenate([present, self.recurrent.unroll(history.memory, present, history.starts)], -1)

    def step(self, observation: Observation, memory: Array) -> Array:
        """Features one step on from `memory`, for any leading axes."""
        present = self.stack(self.encoder(observation))
        if self.recurrent is None:
            return present
        return jnp.concatenate([present, self.recurrent.step(memory, present)], -1)

    def memory_of(self, features: Array) -> Array:
        return features[..., self.stack.size :]
