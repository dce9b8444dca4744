"""Discounted sums, temporal-difference errors and advantages."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def discounted_sums(
    terms: Float[Array, "time *batch"], discounts: Float[Array, "time *#batch"]
) -> Float[Array, "time *batch"]:
    """Compute `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, where the sum after the last row is zero."""

    def accumulate(next_sum: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, discount = step
        total = term + discount * next_sum
        return total, total

    _, sums = jax.lax.scan(accumulate, jnp.zeros_like(terms[0]), (terms, discounts), reverse=True)
    return sums


def td_errors(
    rewards: Float[Array, "*batch"],
    values: Float[Array, "*batch"],
    next_values: Float[Array, "*batch"],
    terminated: Bool[Array, "*#batch"],
    gamma: float,
) -> Float[Array, "*batch"]:
    """Compute one-step temporal-difference errors, of rewards or of costs."""
    if not rewards.shape == values.shape == next_values.shape or terminated.ndim != rewards.ndim:
        shapes = [array.shape for array in (rewards, values, next_values, terminated)]
        raise ValueError(f"shapes disagree: {shapes}")
    # A truncated episode bootstraps from its final observation; a terminated one does not.
    return rewards + gamma * jnp.where(terminated, 0.0, next_values) - values


def generalised_advantages(
    rewards: Float[Array, "time *batch"],
    values: Float[Array, "time *batch"],
    next_values: Float[Array, "time *batch"],
    terminated: Bool[Array, "time *#batch"],
    truncated: Bool[Array, "time *#batch"],
    *,
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "time *batch"]:
    """Compute generalised advantage estimates (Schulman et al. 2015), of rewards or of costs."""
    errors = td_errors(rewards, values, next_values, terminated, gamma)
    # The trace stops at either kind of end, because the next row belongs to a new episode.
    decays = gamma * gae_lambda * ~(terminated | truncated)
    return discounted_sums(errors, decays)
