"""Advantages and returns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def discounted_sums(terms: Float[Array, "time *batch"], carried: Float[Array, "time *#batch"]) -> Array:
    """`sums[t] = terms[t] + carried[t] * sums[t + 1]`, with nothing beyond the last row."""

    def look_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, carry = step
        total = term + carry * later
        return total, total

    return jax.lax.scan(look_back, jnp.zeros_like(terms[0]), (terms, carried), reverse=True)[1]


def surprises(
    rewards_and_costs: Float[Array, "*batch"],
    values: Float[Array, "*batch"],
    next_values: Float[Array, "*batch"],
    terminated: Bool[Array, "*#batch"],
    gamma: float,
) -> Float[Array, "*batch"]:
    """Temporal-difference errors. A truncated episode still has a future, so only termination drops it."""
    if not rewards_and_costs.shape == values.shape == next_values.shape or terminated.ndim != rewards_and_costs.ndim:
        raise ValueError(f"shapes disagree: {[x.shape for x in (rewards_and_costs, values, next_values, terminated)]}")
    return rewards_and_costs + gamma * jnp.where(terminated, 0.0, next_values) - values


def advantages(
    rewards_and_costs: Float[Array, "time *batch"],
    values: Float[Array, "time *batch"],
    next_values: Float[Array, "time *batch"],
    terminated: Bool[Array, "time *#batch"],
    truncated: Bool[Array, "time *#batch"],
    *,
    gamma: float,
    trace_decay: float,
) -> Float[Array, "time *batch"]:
    """Generalised advantage estimates (Schulman et al. 2015). The trace stops wherever an episode does."""
    errors = surprises(rewards_and_costs, values, next_values, terminated, gamma)
    return discounted_sums(errors, gamma * trace_decay * ~(terminated | truncated))
