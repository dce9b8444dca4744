"""The clipped objectives of PPO."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def clipped_surrogate(
    ratio: Float[Array, "*#batch"], advantage: Float[Array, "*batch"], clip: float, dual_clip: float | None = None
) -> Float[Array, "*batch"]:
    """The objective that PPO maximises (Schulman et al. 2017).

    With `dual_clip`, it is at least `dual_clip * advantage` where the advantage is negative (Ye et al. 2019).
    """
    surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    if dual_clip is None:
        return surrogate
    return jnp.where(advantage < 0, jnp.maximum(surrogate, dual_clip * advantage), surrogate)


def value_error(
    value: Float[Array, "*batch"], old_value: Float[Array, "*batch"], target: Float[Array, "*batch"], clip: float | None
) -> Float[Array, "*batch"]:
    """The critic's squared error. With `clip`, moving further than that from the old value does not lower it."""
    error = (value - target) ** 2
    if clip is None:
        return error
    clipped_value = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum(error, (clipped_value - target) ** 2)
