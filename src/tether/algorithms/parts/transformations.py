"""Runs a user's own Optax transformation, and keeps its state as plain arrays."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from tether.errors import TetherError


def is_optax(choice: Any) -> bool:
    """Some, such as MultiSteps, are not a GradientTransformation, but have its two functions."""
    return not isinstance(choice, type) and all(callable(getattr(choice, name, None)) for name in ("init", "update"))


class Loss(NamedTuple):
    """What line searches and the like ask for, under Optax's names."""

    value: Array
    grad: Any
    value_fn: Callable[[Any], Array]

    @staticmethod
    def bowl(weights: Any, floor: float = 0.0) -> "Loss":
        def height(weights: Any) -> Array:
            return sum((0.5 * jnp.sum(array**2) for array in jax.tree.leaves(weights)), jnp.float32(floor))

        return Loss(height(weights), weights, height)


class Foreign(eqx.Module):
    """The state of a user's transformation. Its arrays are known by their order, and never by the names inside it."""

    arrays: list[Array]
    structure: Any = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)
    key_kinds: tuple[Any, ...] = eqx.field(static=True)

    @staticmethod
    def start(transformation: Any, model: Any, setting: str, signed: bool) -> "Foreign":
        """Refuses what could not train. A `signed` loss may be negative."""
        try:
            leaves, structure = jax.tree.flatten(transformation.init(model))
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            kinds = tuple(jax.random.key_impl(x) if _is_key(x) else None for x in leaves)
            state = Foreign([_plain(x) for x in leaves], structure, tuple(x.dtype for x in leaves), kinds)
            jax.eval_shape(lambda state, w: state.stepped(transformation, w, w, Loss.bowl(w)), state, model)
        except Exception as error:
            raise TetherError(
                f"the Optax transformation given as {setting} cannot be run ({type(error).__name__}: {error!s:.300}). "
                "It is given the mean gradient and the plain weights, and if it needs them value, grad and value_fn. "
                "Choose one that needs no more."
            ) from error
        if _climbs(transformation, signed):
            raise TetherError(
                f"the Optax transformation given as {setting} steps up the loss, not down. A policy's loss may be "
                "negative, so polyak_sgd needs an f_min below it, such as -10; and reduce_on_plateau must follow an "
                "optimiser, in optax.chain."
            )
        return state

    @property
    def value(self) -> optax.OptState:
        leaves = [
            array.astype(dtype) if kind is None else jax.random.wrap_key_data(array, impl=kind)
            for array, dtype, kind in zip(self.arrays, self.dtypes, self.key_kinds, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def stepped(self, transformation: Any, gradient: Any, weights: Any, loss: Loss) -> tuple[Any, "Foreign"]:
        """The change to the weights, and the next state."""
        try:
            change, state = transformation.update(gradient, self.value, weights)
        except (TypeError, ValueError):
            change, state = transformation.update(gradient, self.value, weights, **loss._asdict())
        pairs = zip(jax.tree.leaves(state), self.arrays, strict=True)
        arrays = [_plain(jnp.asarray(new)).astype(old.dtype).reshape(old.shape) for new, old in pairs]
        return change, Foreign(arrays, self.structure, self.dtypes, self.key_kinds)


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _plain(array: Array) -> Array:
    """In a type that NumPy has, so that it can be saved."""
    if _is_key(array):
        return jax.random.key_data(array)
    return array.astype(jnp.float32 if array.dtype == jnp.bfloat16 else array.dtype)


def _climbs(transformation: Any, signed: bool) -> bool:
    """Whether one that reads the loss goes up the side of a bowl. One that fits only the real weights is trusted."""

    def slope(**extras: Any) -> Array:
        return transformation.update(weights, transformation.init(weights), weights, **extras)[0] @ weights

    with jax.ensure_compile_time_eval(), contextlib.suppress(Exception):
        weights = jnp.full(16, 0.25)
        with contextlib.suppress(TypeError, ValueError):
            jax.eval_shape(slope)
            return False
        return bool(jax.jit(lambda: slope(**Loss.bowl(weights, -1.0 * signed)._asdict()))() > 0)
    return False
