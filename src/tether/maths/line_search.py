"""Backtracking along a step until a trial is acceptable."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Outcome(enum.IntEnum):
    ACCEPTED = 0
    KL_TOO_LARGE = 1
    NO_GAIN = 2
    NOT_FINITE = 3
    ZERO_GRADIENT = 4
    COST_TOO_HIGH = 5

    def __str__(self) -> str:
        return self.name.lower()


class Trial(NamedTuple):
    gain: Array
    kl: Array
    outcome: Array


class Search(NamedTuple):
    """`outcome` is the last trial's. `accepted` is its index, or -1; `gains` and `kls` are NaN where not tried."""

    outcome: Array
    accepted: Array
    fraction: Array
    gains: Array
    kls: Array


def backtrack(attempt: Callable[[Array], Trial], *, trials: int, shrink: float) -> Search:
    """Tries the fractions 1, `shrink`, `shrink`², ... and stops at the first that `attempt` accepts."""

    def unfinished(carry: tuple[Array, Search]) -> Array:
        index, search = carry
        return (index < trials) & (search.accepted < 0)

    def try_next(carry: tuple[Array, Search]) -> tuple[Array, Search]:
        index, search = carry
        fraction = jnp.float32(shrink) ** index
        trial = attempt(fraction)
        good = trial.outcome == Outcome.ACCEPTED
        return index + 1, Search(
            outcome=trial.outcome.astype(jnp.int32),
            accepted=jnp.where(good, index, -1),
            fraction=jnp.where(good, fraction, 0),
            gains=search.gains.at[index].set(trial.gain),
            kls=search.kls.at[index].set(trial.kl),
        )

    untried = jnp.full(trials, jnp.nan, jnp.float32)
    start = Search(jnp.int32(Outcome.NO_GAIN), jnp.int32(-1), jnp.float32(0), untried, untried)
    return jax.lax.while_loop(unfinished, try_next, (jnp.int32(0), start))[1]
