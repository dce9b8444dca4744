"""The clipped objectives of PPO."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def clipped_surrogate(
    ratio: Float[Array, "*#batch"], advantage: Float[Array, "*batch"], clip: float, dual_clip: float | None = None
) -> Float[Array, "*batch"]:
    """What PPO maximises (Schulman et al. 2017), with the floor of Ye et al. (2019) under negative advantages."""
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    if dual_clip is None:
        return gain
    return jnp.where(advantage < 0, jnp.maximum(gain, dual_clip * advantage), gain)


def value_error(
    value: Float[Array, "*batch"], old: Float[Array, "*batch"], target: Float[Array, "*batch"], clip: float | None
) -> Float[Array, "*batch"]:
    """Squared error. With `clip`, moving further than that from the old value earns nothing."""
    error = (value - target) ** 2
    if clip is None:
        return error
    return jnp.maximum(error, (old + jnp.clip(value - old, -clip, clip) - target) ** 2)
