"""The backtracking line search: shrink a step until a trial is accepted."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Outcome(enum.IntEnum):
    """Whether a trial was accepted, and if not, why. The metric `outcome` is the name in lower case."""

    ACCEPTED = 0
    KL_TOO_LARGE = 1
    NO_GAIN = 2
    NOT_FINITE = 3
    ZERO_GRADIENT = 4
    COST_TOO_HIGH = 5

    def __str__(self) -> str:
        return self.name.lower()


class Trial(NamedTuple):
    gain: Float[Array, ""]  # the rise in the surrogate objective
    kl: Float[Array, ""]
    outcome: Int[Array, ""]


class SearchResult(NamedTuple):
    outcome: Int[Array, ""]  # of the last trial
    accepted_trial: Int[Array, ""]  # -1 if no trial was accepted
    fraction: Float[Array, ""]  # of the full step; 0 if no trial was accepted
    gains: Float[Array, " trial"]  # this and `kls` are NaN for the trials that were not made
    kls: Float[Array, " trial"]


def backtrack(try_fraction: Callable[[Array], Trial], *, trials: int, shrink: float) -> SearchResult:
    """Try the fractions 1, `shrink`, `shrink`², ... of a step, and stop at the first that is accepted."""

    def is_unfinished(carry: tuple[Array, SearchResult]) -> Array:
        index, result = carry
        return (index < trials) & (result.accepted_trial < 0)

    def try_next(carry: tuple[Array, SearchResult]) -> tuple[Array, SearchResult]:
        index, result = carry
        fraction = jnp.float32(shrink) ** index
        trial = try_fraction(fraction)
        accepted = trial.outcome == Outcome.ACCEPTED
        return index + 1, SearchResult(
            outcome=trial.outcome.astype(jnp.int32),
            accepted_trial=jnp.where(accepted, index, -1),
            fraction=jnp.where(accepted, fraction, 0),
            gains=result.gains.at[index].set(trial.gain),
            kls=result.kls.at[index].set(trial.kl),
        )

    untried = jnp.full(trials, jnp.nan, jnp.float32)
    no_result = SearchResult(
        outcome=jnp.int32(Outcome.NO_GAIN),
        accepted_trial=jnp.int32(-1),
        fraction=jnp.float32(0),
        gains=untried,
        kls=untried,
    )
    _, result = jax.lax.while_loop(is_unfinished, try_next, (jnp.int32(0), no_result))
    return result
