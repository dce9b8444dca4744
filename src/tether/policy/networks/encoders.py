"""Turns an observation of any space into one vector."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import TetherError, user_code_error
from tether.policy.networks.layers import Dense
from tether.spaces import Leaf, Observation, channel_axis, nest


def _as_floats(leaf: Leaf, part: Array) -> Array:
    """Images in [0, 1], choices as one flat row of one-hot codes, boxes as they are."""
    if leaf.kind == "image":
        return (part.astype(jnp.float32) - leaf.low[0]) / (leaf.high[0] - leaf.low[0])
    if leaf.kind == "box":
        return part
    flat = part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size)
    spread = flat if leaf.size == 1 else flat[..., np.repeat(np.arange(leaf.size), leaf.choices)]
    return (spread == leaf.codes).astype(jnp.float32)


def _channels_last(images: Any) -> Any:
    """`[n, height, width, channels]` from grey images, either order of channels, or a stack of colour frames."""
    if (axis := channel_axis(images.shape[1:])) is None:
        return images[..., None]
    images = images.transpose(*(other for other in range(images.ndim) if other != 1 + axis), 1 + axis)
    if images.ndim == 5:
        return images.transpose(0, 2, 3, 1, 4).reshape(images.shape[0], *images.shape[2:4], -1)
    return images


def _patches(images: Array, stride: int) -> Array:
    """Windows of twice the stride a side, each flat on the last axis, so that a convolution is one matrix product.

    Inside a compiled loop on a CPU, the gradient of XLA's own convolution is about twenty times slower than this.
    """
    count, height, width, channels = images.shape
    rows, columns, edge = math.ceil(height / stride), math.ceil(width / stride), stride // 2
    margins = [(edge, (cells + 1) * stride - side - edge) for cells, side in ((rows, height), (columns, width))]
    padded = jnp.pad(images, [(0, 0), *margins, (0, 0)])
    blocks = padded.reshape(count, rows + 1, stride, columns + 1, stride * channels)
    blocks = blocks.transpose(0, 1, 3, 2, 4).reshape(count, rows + 1, columns + 1, stride * stride * channels)
    return jnp.concatenate([blocks[:, i : i + rows, j : j + columns] for i in (0, 1) for j in (0, 1)], -1)


class Convolutions(eqx.Module):
    """Strided convolutions that halve an image until it is small, then one dense layer."""

    kernels: tuple[Dense, ...]
    strides: tuple[int, ...] = eqx.field(static=True)
    summary: Dense

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        _, height, width, channels = _channels_last(np.empty((1, *shape), bool)).shape
        kernels: list[Dense] = []
        strides = []
        while max(height, width) > 6:
            stride, filters = 4 if not kernels and min(height, width) >= 48 else 2, min(16 << len(kernels), 64)
            kernels.append(Dense(rng, (2 * stride) ** 2 * channels, filters, np.sqrt(2)))
            strides.append(stride)
            height, width, channels = math.ceil(height / stride), math.ceil(width / stride), filters
        self.kernels, self.strides = tuple(kernels), tuple(strides)
        self.summary = Dense(rng, height * width * channels, 128, np.sqrt(2))

    def __call__(self, images: Array) -> Array:
        x = _channels_last(images)
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            x = jnp.maximum(kernel(_patches(x, stride)), 0)
        return jnp.maximum(self.summary(x.reshape(x.shape[0], -1)), 0)


class _Fixed:
    """What is not trained in a user's module. It may hold anything, so it is compared by identity."""

    def __init__(self, rest: Any) -> None:
        self.rest = rest


class CustomEncoder(eqx.Module):
    trained: Any
    fixed: _Fixed = eqx.field(static=True)
    leaves: tuple[Leaf, ...] = eqx.field(static=True)

    def __call__(self, parts: list[Array]) -> Array:
        module = eqx.combine(self.trained, self.fixed.rest)
        return jax.vmap(lambda *one: module(nest(self.leaves, list(map(_as_floats, self.leaves, one)))))(*parts)

    def output_size(self) -> int:
        try:
            output = jax.eval_shape(self, [jax.ShapeDtypeStruct((1, *x.shape), x.stored) for x in self.leaves])
        except Exception as error:
            raise TetherError(str(user_code_error("the encoder failed on one observation", error))) from error
        if len(getattr(output, "shape", ())) != 2:
            raise TetherError("the encoder must return one vector for one observation. Flatten its output.")
        return output.shape[1]


class Encoder(eqx.Module):
    """A user's module takes the leaves that the actor sees; every other leaf gets the encoding of its kind."""

    custom: CustomEncoder | None
    convolutions: tuple[Convolutions | None, ...]
    leaves: tuple[Leaf, ...] = eqx.field(static=True)
    custom_leaves: tuple[int, ...] = eqx.field(static=True)
    own_leaves: tuple[int, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, leaves: tuple[Leaf, ...], visible: tuple[int, ...], module: Any, whole: bool
    ) -> None:
        """If `whole`, it also takes the leaves that are not `visible` to the actor."""
        self.leaves, self.custom, self.custom_leaves, size = leaves, None, (), 0
        if module is not None:
            trained, rest = eqx.partition(module, eqx.is_inexact_array)
            trained = jax.tree.map(lambda array: jnp.array(array, jnp.float32), trained)
            self.custom = CustomEncoder(trained, _Fixed(rest), tuple(self.leaves[index] for index in visible))
            self.custom_leaves, size = visible, self.custom.output_size()
        seen = range(len(self.leaves)) if whole else visible
        self.own_leaves = tuple(index for index in seen if index not in self.custom_leaves)
        own = [self.leaves[index] for index in self.own_leaves]
        self.convolutions = tuple(Convolutions(rng, leaf.shape) if leaf.kind == "image" else None for leaf in own)
        for leaf, convolutions in zip(own, self.convolutions, strict=True):
            size += len(convolutions.summary.bias) if convolutions else sum(leaf.choices) or leaf.size
        self.size = size

    def __call__(self, observation: Observation) -> Array:
        first = (self.custom_leaves + self.own_leaves)[0]
        batch = observation.parts[first].shape[: observation.parts[first].ndim - len(self.leaves[first].shape)]

        def rows(index: int) -> Array:
            return observation.parts[index].reshape(math.prod(batch), *self.leaves[index].shape)

        pieces = [self.custom([rows(index) for index in self.custom_leaves])] if self.custom else []
        for index, convolutions in zip(self.own_leaves, self.convolutions, strict=True):
            floats = _as_floats(self.leaves[index], rows(index))
            pieces.append(convolutions(floats) if convolutions else floats.reshape(floats.shape[0], -1))
        return jnp.concatenate(pieces, -1).reshape(*batch, self.size)
