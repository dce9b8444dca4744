"""Layers that take any leading axes. Weights are drawn with NumPy, so that making a network compiles nothing."""

import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": lambda x: jnp.maximum(x, 0),
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


class ShapesOnly(np.random.Generator):
    """Stands in for a random generator under `jax.eval_shape`, to make a network's shapes without drawing weights."""

    def __init__(self) -> None:
        super().__init__(np.random.PCG64(0))


def weights(values: np.ndarray) -> Array:
    return jax.device_put(np.asarray(values, np.float32))


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float, blocks: int = 1) -> Array:
    """`blocks` random orthogonal matrices side by side, each times `gain`."""
    if isinstance(rng, ShapesOnly):
        return jnp.zeros((rows, blocks * columns), jnp.float32)
    bases, triangles = np.linalg.qr(rng.standard_normal((blocks, max(rows, columns), min(rows, columns))))
    # With these signs, every orthogonal matrix is equally likely.
    bases *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    return weights(gain * np.hstack([basis if rows >= columns else basis.T for basis in bases]))


class Dense(eqx.Module):
    """A fully connected layer."""

    weight: Array
    bias: Array

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = weights(np.zeros(outputs))

    def __call__(self, x: Array) -> Array:
        # With the leading axes joined into one, the product and its gradients take the CPU's fast path.
        flat = x.reshape(-1, x.shape[-1]) @ self.weight + self.bias
        return flat.reshape(*x.shape[:-1], len(self.bias))


class Stack(eqx.Module):
    """A multilayer perceptron. Each dense layer is followed by an optional RMS normalisation, and the activation."""

    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, sizes: Sequence[int], activation: str, layer_norm: bool) -> None:
        self.layers = tuple(Dense(rng, inputs, outputs, np.sqrt(2)) for inputs, outputs in itertools.pairwise(sizes))
        self.activation = activation
        self.layer_norm = layer_norm
        self.size = sizes[-1]

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer(x)
            if self.layer_norm:
                x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
            x = _ACTIVATIONS[self.activation](x)
        return x


class Recurrent(eqx.Module):
    """A gated recurrent unit (Cho et al. 2014)."""

    from_input: Dense
    from_memory: Array

    def __init__(self, rng: np.random.Generator, inputs: int, size: int) -> None:
        # The update gates start with time constants from 2 to 32 steps, so that early gradients reach that far back.
        update_bias = np.log(np.geomspace(1, 31, size))
        bias = weights(np.concatenate([update_bias, np.zeros(2 * size)]))
        self.from_input = eqx.tree_at(lambda layer: layer.bias, Dense(rng, inputs, 3 * size, gain=1.0), bias)
        self.from_memory = orthogonal(rng, size, size, gain=1.0, blocks=3)

    def step(self, memory: Float[Array, "*batch size"], x: Float[Array, "*batch inputs"]) -> Array:
        return self._next_memory(memory, self.from_input(x))

    def unroll(self, memory: Array, x: Float[Array, "time batch inputs"], starts: Bool[Array, "time batch"]) -> Array:
        """The memory after each step. The input's projection is computed for all steps at once."""

        def advance(memory: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            projected_input, starts_episode = row
            memory = self._next_memory(jnp.where(starts_episode[:, None], 0, memory), projected_input)
            return memory, memory

        _, memories = jax.lax.scan(advance, memory, (self.from_input(x), starts))
        return memories

    def _next_memory(self, memory: Array, projected_input: Array) -> Array:
        input_update, input_reset, input_candidate = jnp.split(projected_input, 3, -1)
        memory_update, memory_reset, memory_candidate = jnp.split(memory @ self.from_memory, 3, -1)
        reset_gate = jax.nn.sigmoid(input_reset + memory_reset)
        candidate = jnp.tanh(input_candidate + reset_gate * memory_candidate)
        update_gate = jax.nn.sigmoid(input_update + memory_update)
        return candidate + update_gate * (memory - candidate)
