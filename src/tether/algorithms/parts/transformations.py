"""Runs a user's own Optax transformation, and keeps its state as plain arrays that a checkpoint can store."""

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
    """Whether `choice` has `init` and `update`. Some transformations, such as MultiSteps, have a class of their own."""
    return not isinstance(choice, type) and all(callable(getattr(choice, name, None)) for name in ("init", "update"))


class LossArguments(NamedTuple):
    """The extra keyword arguments that some transformations need, such as line searches. The names are Optax's."""

    value: Array
    grad: Any
    value_fn: Callable[[Any], Array]

    @staticmethod
    def of_quadratic(weights: Any, minimum: float = 0.0) -> "LossArguments":
        """The arguments for the test loss `minimum + |weights|² / 2`, whose gradient is `weights`."""

        def loss(weights: Any) -> Array:
            return sum((0.5 * jnp.sum(array**2) for array in jax.tree.leaves(weights)), jnp.float32(minimum))

        return LossArguments(value=loss(weights), grad=weights, value_fn=loss)


class OptaxState(eqx.Module):
    """The state of a user's Optax transformation, flattened to a list of arrays.

    A checkpoint identifies the arrays by their order, so it does not depend on the names inside Optax's states.
    """

    arrays: list[Array]
    structure: Any = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)
    key_impls: tuple[Any, ...] = eqx.field(static=True)  # the generator of each leaf that is a random key, or None

    @staticmethod
    def create(transformation: Any, model: Any, setting: str, loss_may_be_negative: bool) -> "OptaxState":
        """Create the initial state. Refuse a transformation that could not train, and name the `setting` it came in."""
        try:
            leaves, structure = jax.tree.flatten(transformation.init(model))
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            state = OptaxState(
                arrays=[_to_storable(leaf) for leaf in leaves],
                structure=structure,
                dtypes=tuple(leaf.dtype for leaf in leaves),
                key_impls=tuple(jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves),
            )

            def trial_step(state: OptaxState, weights: Any) -> tuple[Any, OptaxState]:
                arguments = LossArguments.of_quadratic(weights)
                return state.step(transformation, arguments.grad, weights, arguments)

            jax.eval_shape(trial_step, state, model)
        except Exception as error:
            raise TetherError(
                f"the Optax transformation given as {setting} cannot be run ({type(error).__name__}: {error!s:.300}). "
                "It is given the mean gradient and the plain weights, and if it needs them value, grad and value_fn. "
                "Choose one that needs no more."
            ) from error
        if _steps_uphill(transformation, loss_may_be_negative):
            raise TetherError(
                f"the Optax transformation given as {setting} steps up the loss, not down. A policy's loss may be "
                "negative, so polyak_sgd needs an f_min below it, such as -10; and reduce_on_plateau must follow an "
                "optimiser, in optax.chain."
            )
        return state

    @property
    def value(self) -> optax.OptState:
        """The state in the form that the transformation takes."""
        leaves = [
            array.astype(dtype) if key_impl is None else jax.random.wrap_key_data(array, impl=key_impl)
            for array, dtype, key_impl in zip(self.arrays, self.dtypes, self.key_impls, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def step(
        self, transformation: Any, gradient: Any, weights: Any, arguments: LossArguments
    ) -> tuple[Any, "OptaxState"]:
        """Return the changes to the weights, and the next state."""
        try:
            changes, state = transformation.update(gradient, self.value, weights)
        except (TypeError, ValueError):
            changes, state = transformation.update(gradient, self.value, weights, **arguments._asdict())
        arrays = [
            _to_storable(jnp.asarray(new)).astype(old.dtype).reshape(old.shape)
            for new, old in zip(jax.tree.leaves(state), self.arrays, strict=True)
        ]
        return changes, OptaxState(
            arrays=arrays, structure=self.structure, dtypes=self.dtypes, key_impls=self.key_impls
        )


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _to_storable(array: Array) -> Array:
    """Convert the array to a type that NumPy has, so that it can be saved."""
    if _is_key(array):
        return jax.random.key_data(array)
    return array.astype(jnp.float32 if array.dtype == jnp.bfloat16 else array.dtype)


def _steps_uphill(transformation: Any, loss_may_be_negative: bool) -> bool:
    """Whether a transformation that reads the loss makes a quadratic test loss rise.

    A transformation that does not read the loss is trusted, and so is one that fails on any but the real weights.
    """
    with jax.ensure_compile_time_eval(), contextlib.suppress(Exception):
        weights = jnp.full(16, 0.25)

        def slope_along_step(**arguments: Any) -> Array:
            gradient = weights
            change, _ = transformation.update(gradient, transformation.init(weights), weights, **arguments)
            return change @ gradient

        def slope_given_loss() -> Array:
            minimum = -1.0 if loss_may_be_negative else 0.0
            return slope_along_step(**LossArguments.of_quadratic(weights, minimum)._asdict())

        try:
            jax.eval_shape(slope_along_step)
        except (TypeError, ValueError):
            # The transformation does not run without the loss, so it reads the loss.
            return bool(jax.jit(slope_given_loss)() > 0)
    return False
