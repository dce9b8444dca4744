"""The default torso: an encoder, dense layers, and a recurrent layer if there is memory."""

import jax.numpy as jnp
from jaxtyping import Array

from tether.policy.networks.encoders import Encoder
from tether.policy.networks.layers import Recurrent, Stack
from tether.policy.networks.torso import SequenceStart, Torso
from tether.spaces import Observation


class Layered(Torso):
    encoder: Encoder
    stack: Stack
    recurrent: Recurrent | None

    def step(self, observation: Observation, memory: Array) -> tuple[Array, Array]:
        features = self.stack(self.encoder(observation))
        if self.recurrent is None:
            return features, features[..., :0]
        memory = self.recurrent.step(memory, features)
        return jnp.concatenate([features, memory], -1), memory

    def unroll(self, observation: Observation, start: SequenceStart) -> tuple[Array, Array]:
        if self.recurrent is None:
            return self.step(observation, start.memory)
        features = self.stack(self.encoder(observation))
        memory = self.recurrent.unroll(start.memory, features, start.starts)
        return jnp.concatenate([features, memory], -1), memory
