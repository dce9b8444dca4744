"""The usual torso: an encoder, dense layers, and a recurrent layer if there is memory."""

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
        present = self.stack(self.encoder(observation))
        if self.recurrent is None:
            return present, present[..., :0]
        memory = self.recurrent.step(memory, present)
        return jnp.concatenate([present, memory], -1), memory

    def unroll(self, observation: Observation, history: SequenceStart) -> tuple[Array, Array]:
        if self.recurrent is None:
            return self.step(observation, history.memory)
        present = self.stack(self.encoder(observation))
        memory = self.recurrent.unroll(history.memory, present, history.starts)
        return jnp.concatenate([present, memory], -1), memory
