"""Adam (Kingma and Ba 2015), for one flat array of weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int


class AdamState(NamedTuple):
    steps: Int[Array, ""]
    first_moment: Float[Array, " weight"] | None  # None if there is no momentum
    second_moment: Float[Array, " weight"]


def scale_by_adam(beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    """Adam without its learning rate. With `beta1=0` it is RMSprop, and stores no first moment."""

    def init(weights: Any) -> AdamState:
        return AdamState(
            steps=jnp.int32(0),
            first_moment=jnp.zeros_like(weights) if beta1 else None,
            second_moment=jnp.zeros_like(weights),
        )

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Array, AdamState]:
        steps = state.steps + 1
        second_moment = (1 - beta2) * gradient**2 + beta2 * state.second_moment
        if beta1:
            first_moment = (1 - beta1) * gradient + beta1 * state.first_moment
            unbiased_first = first_moment / (1 - beta1**steps)
        else:
            first_moment = None
            unbiased_first = gradient
        unbiased_second = second_moment / (1 - beta2**steps)
        direction = unbiased_first / (jnp.sqrt(unbiased_second) + epsilon)
        return direction, AdamState(steps=steps, first_moment=first_moment, second_moment=second_moment)

    return optax.GradientTransformation(init, update)


def split_state(state: Any, parts: Sequence[Any]) -> list[Any]:
    """Split the state among the `parts` of a model that was flattened into one array.

    This works for any optimiser of one flat array. Each part gets its slice of every vector, and every scalar.
    """

    def state_between(start: int, stop: int) -> Any:
        return jax.tree.map(lambda array: array[start:stop] if array.ndim else array, state)

    states = []
    start = 0
    for part in parts:
        stop = start + sum(array.size for array in jax.tree.leaves(part))
        states.append(state_between(start, stop))
        start = stop
    return states


def join_states(states: Sequence[Any]) -> Any:
    """Undo `split_state`."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays) if arrays[0].ndim else arrays[0], *states)
