"""Moves the first rows of a large array to and from a device, without using memory for the rest."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

# An array of no more than this is moved whole, and a larger one in pieces of this size.
_PIECE_BYTES = 4 << 20

_write = jax.jit(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)


def _pieces(array: Any, rows: int) -> Iterator[slice]:
    """Slices that cover the first `rows`. All have the same length, so that one compilation serves them."""
    length = max(1, _PIECE_BYTES * len(array) // array.nbytes)
    for start in range(0, rows, length):
        stop = min(start + length, len(array))
        yield slice(stop - length, stop)


def _unwritten(like: np.ndarray, device: Any) -> jax.Array:
    """An uninitialised device array.

    The operating system gives a page memory only once it is written. Zeros would write every page, and so would the
    first donation of an array that NumPy owns. So on a CPU the array is the output of a call that writes nothing.
    """
    if device.platform != "cpu":
        return jnp.zeros(like.shape, like.dtype, device=device)
    nothing = buffer_callback(lambda context, out: None, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return jax.jit(nothing, out_shardings=jax.sharding.make_single_device_sharding(device))()


def put(array: np.ndarray, rows: int, device: Any) -> jax.Array:
    """Copy the first `rows` of an array to a device. The other rows of the result may hold anything."""
    if array.nbytes <= _PIECE_BYTES:
        return jax.device_put(array, device)
    placed = _unwritten(array, device)
    for piece in _pieces(array, rows):
        placed = _write(placed, array[piece], piece.start).block_until_ready()
    return placed


def get(array: jax.Array, rows: int) -> np.ndarray:
    """The first `rows` of an array on one device. On a CPU they are a view."""
    if array.nbytes <= _PIECE_BYTES or all(device.platform == "cpu" for device in array.devices()):
        return np.asarray(array)[:rows]
    return _fetched(array, rows)


def _fetched(array: jax.Array, rows: int) -> np.ndarray:
    host = np.empty(array.shape, array.dtype)
    for piece in _pieces(array, rows):
        host[piece] = jax.lax.dynamic_slice_in_dim(array, piece.start, piece.stop - piece.start)
    return host[:rows]
