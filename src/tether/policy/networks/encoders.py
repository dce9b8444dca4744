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
from tether.spaces import ADDED_PATH, Leaf, Observation, channel_axis, nest

# Convolutions are added until no side of the image is longer than this.
_FINAL_SIDE = 6
# The first convolution has a stride of 4, and not 2, if every side of the image is at least this long.
_LARGE_SIDE = 48
_FIRST_FILTERS = 16
_MAX_FILTERS = 64
_IMAGE_FEATURES = 128


def _as_floats(leaf: Leaf, part: Array) -> Array:
    """An image scaled to [0, 1], a discrete observation as one flat row of one-hot codes, and a box as it is."""
    if leaf.kind == "image":
        return (part.astype(jnp.float32) - leaf.low[0]) / (leaf.high[0] - leaf.low[0])
    if leaf.kind == "box":
        return part
    flat = part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size)
    repeated = flat if leaf.size == 1 else flat[..., np.repeat(np.arange(leaf.size), leaf.choices)]
    return (repeated == leaf.codes).astype(jnp.float32)


def _channels_last(images: Any) -> Any:
    """`[batch, height, width, channels]`, from grey images, either order of channels, or stacks of colour frames."""
    axis = channel_axis(images.shape[1:])
    if axis is None:
        return images[..., None]
    other_axes = [other for other in range(images.ndim) if other != 1 + axis]
    images = images.transpose(*other_axes, 1 + axis)
    if images.ndim == 5:
        # The frames of a stack become more channels.
        batch, _, height, width, _ = images.shape
        return images.transpose(0, 2, 3, 1, 4).reshape(batch, height, width, -1)
    return images


def _patches(images: Array, stride: int) -> Array:
    """Square windows whose side is twice the stride, each flat on the last axis, so that a convolution is one product.

    Inside a compiled loop on a CPU, the gradient of XLA's own convolution is about twenty times slower than this.
    """
    batch, height, width, channels = images.shape
    rows = math.ceil(height / stride)
    columns = math.ceil(width / stride)
    margin = stride // 2
    vertical_padding = (margin, (rows + 1) * stride - height - margin)
    horizontal_padding = (margin, (columns + 1) * stride - width - margin)
    padded = jnp.pad(images, [(0, 0), vertical_padding, horizontal_padding, (0, 0)])
    # The image is cut into blocks of stride by stride pixels, and a window is two by two blocks.
    blocks = padded.reshape(batch, rows + 1, stride, columns + 1, stride * channels)
    blocks = blocks.transpose(0, 1, 3, 2, 4).reshape(batch, rows + 1, columns + 1, stride * stride * channels)
    return jnp.concatenate([blocks[:, i : i + rows, j : j + columns] for i in (0, 1) for j in (0, 1)], -1)


class Convolutions(eqx.Module):
    """Strided convolutions that shrink an image until it is small, and then one dense layer."""

    kernels: tuple[Dense, ...]
    strides: tuple[int, ...] = eqx.field(static=True)
    summary: Dense

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        _, height, width, channels = _channels_last(np.empty((1, *shape), bool)).shape
        kernels: list[Dense] = []
        strides = []
        while max(height, width) > _FINAL_SIDE:
            stride = 4 if not kernels and min(height, width) >= _LARGE_SIDE else 2
            filters = min(_FIRST_FILTERS * 2 ** len(kernels), _MAX_FILTERS)
            kernels.append(Dense(rng, (2 * stride) ** 2 * channels, filters, np.sqrt(2)))
            strides.append(stride)
            height = math.ceil(height / stride)
            width = math.ceil(width / stride)
            channels = filters
        self.kernels = tuple(kernels)
        self.strides = tuple(strides)
        self.summary = Dense(rng, height * width * channels, _IMAGE_FEATURES, np.sqrt(2))

    def __call__(self, images: Array) -> Array:
        x = _channels_last(images)
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            x = jnp.maximum(kernel(_patches(x, stride)), 0)
        return jnp.maximum(self.summary(x.reshape(x.shape[0], -1)), 0)


class _Untrained:
    """The part of a user's module that is not trained. It may hold anything, so it is compared by identity."""

    def __init__(self, module: Any) -> None:
        self.module = module


class CustomEncoder(eqx.Module):
    """A user's module, which takes one observation, applied to a batch."""

    trained: Any
    untrained: _Untrained = eqx.field(static=True)
    leaves: tuple[Leaf, ...] = eqx.field(static=True)

    @staticmethod
    def wrapping(module: Any, leaves: tuple[Leaf, ...]) -> "CustomEncoder":
        trained, untrained = eqx.partition(module, eqx.is_inexact_array)
        trained = jax.tree.map(lambda array: jnp.array(array, jnp.float32), trained)
        return CustomEncoder(trained, _Untrained(untrained), leaves)

    def __call__(self, parts: list[Array]) -> Array:
        module = eqx.combine(self.trained, self.untrained.module)

        def encode_one(*one_observation: Array) -> Array:
            return module(nest(self.leaves, list(map(_as_floats, self.leaves, one_observation))))

        return jax.vmap(encode_one)(*parts)

    def output_size(self) -> int:
        example = [jax.ShapeDtypeStruct((1, *leaf.shape), leaf.stored) for leaf in self.leaves]
        try:
            output = jax.eval_shape(self, example)
        except Exception as error:
            raise TetherError(str(user_code_error("the encoder failed on one observation", error))) from error
        if len(getattr(output, "shape", ())) != 2:
            raise TetherError("the encoder must return one vector for one observation. Flatten its output.")
        return output.shape[1]


class Encoder(eqx.Module):
    """Encodes each leaf of an observation, and joins the results into a vector of `size` entries.

    A user's module takes the leaves whose indices are `custom_leaves`. Tether encodes the `own_leaves`.
    """

    custom: CustomEncoder | None
    convolutions: tuple[Convolutions | None, ...]  # for each of `own_leaves`
    leaves: tuple[Leaf, ...] = eqx.field(static=True)
    custom_leaves: tuple[int, ...] = eqx.field(static=True)
    own_leaves: tuple[int, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        leaves: tuple[Leaf, ...],
        visible: tuple[int, ...],
        module: Any,
        for_critic: bool,
    ) -> None:
        """A user's `module` takes those of the `visible` leaves that the environment gave. A critic takes all."""
        self.leaves = leaves
        self.custom = None
        self.custom_leaves = ()
        size = 0
        if module is not None:
            self.custom_leaves = tuple(index for index in visible if leaves[index].path != ADDED_PATH)
            self.custom = CustomEncoder.wrapping(module, tuple(leaves[index] for index in self.custom_leaves))
            size = self.custom.output_size()
        taken = range(len(leaves)) if for_critic else visible
        self.own_leaves = tuple(index for index in taken if index not in self.custom_leaves)
        own = [leaves[index] for index in self.own_leaves]
        self.convolutions = tuple(Convolutions(rng, leaf.shape) if leaf.kind == "image" else None for leaf in own)
        self.size = size + sum(map(_encoded_size, own))

    def __call__(self, observation: Observation) -> Array:
        first = (self.custom_leaves + self.own_leaves)[0]
        first_part = observation.parts[first]
        batch = first_part.shape[: first_part.ndim - len(self.leaves[first].shape)]

        def with_one_batch_axis(index: int) -> Array:
            return observation.parts[index].reshape(math.prod(batch), *self.leaves[index].shape)

        pieces = []
        if self.custom:
            pieces.append(self.custom([with_one_batch_axis(index) for index in self.custom_leaves]))
        for index, convolutions in zip(self.own_leaves, self.convolutions, strict=True):
            floats = _as_floats(self.leaves[index], with_one_batch_axis(index))
            pieces.append(convolutions(floats) if convolutions else floats.reshape(floats.shape[0], -1))
        return jnp.concatenate(pieces, -1).reshape(*batch, self.size)


def _encoded_size(leaf: Leaf) -> int:
    if leaf.kind == "image":
        return _IMAGE_FEATURES
    return sum(leaf.choices) if leaf.kind == "choice" else leaf.size
