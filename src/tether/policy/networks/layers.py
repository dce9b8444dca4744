"""Layers that take any leading axes. Weights are drawn with NumPy, so making a network compiles nothing."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_ACTIVATIONS: Any = {"tanh": jnp.tanh, "relu": lambda x: jnp.maximum(x, 0), "elu": jax.nn.elu, "silu": jax.nn.silu}


class ShapesOnly(np.random.Generator):
    """In place of a generator, under `jax.eval_shape`: makes a network's shapes without drawing its weights."""

    def __init__(self) -> None:
        super().__init__(np.random.PCG64(0))


def weights(values: np.ndarray) -> Array:
    return jax.device_put(np.asarray(values, np.float32))


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float, blocks: int = 1) -> Array:
    """`blocks` orthogonal matrices side by side."""
    if isinstance(rng, ShapesOnly):
        return jnp.zeros((rows, blocks * columns), jnp.float32)
    bases, triangles = np.linalg.qr(rng.standard_normal((blocks, max(rows, columns), min(rows, columns))))
    bases *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    return weights(gain * np.hstack([basis if rows >= columns else basis.T for basis in bases]))


class Dense(eqx.Module):
    weight: Array
    bias: Array

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = weights(np.zeros(outputs))

    def __call__(self, x: Array) -> Array:
        # As one matrix, the product and its gradients take the CPU's fast path.
        flat = x.reshape(-1, x.shape[-1]) @ self.weight + self.bias
        return flat.reshape(*x.shape[:-1], len(self.bias))


class Stack(eqx.Module):
    """Dense layers, each followed by an optional layer norm and the activation."""

    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, sizes: Sequence[int], activation: str, layer_norm: bool) -> None:
        self.layers = tuple(Dense(rng, a, b, np.sqrt(2)) for a, b in itertools.pairwise(sizes))
        self.activation, self.layer_norm, self.size = activation, layer_norm, sizes[-1]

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
        # The keep gates start with time scales from 2 to 32 steps, so early gradients reach that far back.
        keep = np.log(np.geomspace(1, 31, size))
        layer = Dense(rng, inputs, 3 * size, 1.0)
        self.from_input = eqx.tree_at(lambda x: x.bias, layer, weights(np.concatenate([keep, np.zeros(2 * size)])))
        self.from_memory = orthogonal(rng, size, size, 1.0, blocks=3)

    def _advance(self, memory: Array, driven: Array) -> Array:
        keep, recall, new = jnp.split(driven, 3, -1)
        held_keep, held_recall, held_new = jnp.split(memory @ self.from_memory, 3, -1)
        candidate = jnp.tanh(new + jax.nn.sigmoid(recall + held_recall) * held_new)
        return candidate + jax.nn.sigmoid(keep + held_keep) * (memory - candidate)

    def step(self, memory: Float[Array, "*batch size"], x: Float[Array, "*batch inputs"]) -> Array:
        return self._advance(memory, self.from_input(x))

    def unroll(self, memory: Array, x: Float[Array, "time batch inputs"], starts: Bool[Array, "time batch"]) -> Array:
        def advance(memory: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            driven, start = row
            memory = self._advance(jnp.where(start[:, None], 0, memory), driven)
            return memory, memory

        return jax.lax.scan(advance, memory, (self.from_input(x), starts))[1]
