"""Adam (Kingma and Ba 2015), for one flat array of weights."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array


class AdamState(NamedTuple):
    steps: Array
    first_moment: Array | None
    second_moment: Array


def scale_by_adam(momentum_decay: float, power_decay: float, epsilon: float) -> optax.GradientTransformation:
    """For one flat array of weights. With no momentum it is RMSprop."""

    def init(weights: Any) -> AdamState:
        return AdamState(jnp.int32(0), jnp.zeros_like(weights) if momentum_decay else None, jnp.zeros_like(weights))

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Array, AdamState]:
        steps, momentum, move = state.steps + 1, None, gradient
        power = (1 - power_decay) * gradient**2 + power_decay * state.second_moment
        if momentum_decay:
            momentum = (1 - momentum_decay) * gradient + momentum_decay * state.first_moment
            move = momentum / (1 - momentum_decay**steps)
        return move / (jnp.sqrt(power / (1 - power_decay**steps)) + epsilon), AdamState(steps, momentum, power)

    return optax.GradientTransformation(init, update)


def divided(state: Any, parts: Sequence[Any]) -> list[Any]:
    """The state of each of the `parts` that were flattened together. It suits any optimiser of one flat array."""
    edges = np.cumsum([0, *(sum(array.size for array in jax.tree.leaves(part)) for part in parts)])
    return [jax.tree.map(lambda x, a=a, b=b: x[a:b] if x.ndim else x, state) for a, b in itertools.pairwise(edges)]


def joined(states: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts) if parts[0].ndim else parts[0], *states)
