"""The usual torso: an encoder, dense layers, and a recurrent layer if there is memory."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.networks.encoders import Encoder
from tether.networks.layers import Recurrent, Stack
from tether.networks.torso import History, Torso
from tether.spaces import Observation

_IN_NUMPY: dict[str, Callable[[np.ndarray], np.ndarray]] = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}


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

    def unroll(self, observation: Observation, history: History) -> tuple[Array, Array]:
        if self.recurrent is None:
            return self.step(observation, history.memory)
        present = self.stack(self.encoder(observation))
        memory = self.recurrent.unroll(history.memory, present, history.starts)
        return jnp.concatenate([present, memory], -1), memory

    def in_numpy(self) -> Callable[[np.ndarray], np.ndarray] | None:
        if self.encoder.custom or self.recurrent or not (activation := _IN_NUMPY.get(self.stack.activation)):
            return None
        layers = [(layer.weight, layer.bias) for layer in self.stack.layers]

        def features(x: np.ndarray) -> np.ndarray:
            for weight, bias in layers:
                x = activation(x.dot(weight) + bias)
            return x

        return features
