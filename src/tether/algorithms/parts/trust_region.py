"""The natural-gradient step inside a KL trust region, which NPG, TRPO and ReplayTRPO all take."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from tether.algorithms.contract import Report
from tether.maths.conjugate_gradient import conjugate_gradient
from tether.maths.line_search import Outcome, Trial, backtrack
from tether.policy.networks import Actor, Distribution
from tether.settings import Setting, record

SearchTrials = Annotated[int, Setting("Most trials of the line search", low=1, high=100)]
SearchShrink = Annotated[float, Setting("Each trial's step, as a share of the one before", above=0, below=1)]
SearchGain = Annotated[float, Setting("Share of the predicted gain that a trial must reach", low=0, high=1)]


@record
class Solver:
    """The settings that find the natural gradient."""

    damping: Annotated[float, Setting("Added to the Fisher matrix's diagonal", low=0)] = 0.1
    cg_iterations: Annotated[int, Setting("Most iterations of conjugate gradient", low=1, high=10**4)] = 10
    cg_tolerance: Annotated[float, Setting("Squared relative residual at which it stops", low=0, below=1)] = 1e-10
    fisher_stride: Annotated[int, Setting("Fisher products use every k-th sample", low=1)] = 1


class LineSearch(NamedTuple):
    trials: int
    shrink: float
    gain_share: float


class Constraints(NamedTuple):
    """The step is to keep each cost surrogate's rise plus its `excess` at or below zero."""

    correct_step: Callable[[Array, Array, Array], Array]
    excess: Float[Array, " limit"]


class StepReport(Report):
    outcome: Array
    surrogate_before: Array
    surrogate_after: Array
    predicted_gain: Array  # of the full step
    kl: Array
    max_kl: Array
    step_scale: Array  # sqrt(2δ / xᵀFx)
    step_fraction: Array
    curvature: Array  # xᵀFx, with the damping
    gradient_norm: Array
    direction_norm: Array
    step_norm: Array
    accepted_trial: Array
    trial_gains: Array
    trial_kls: Array

    def figures(self) -> dict[str, Any]:
        line, accepted = super().figures(), int(self.accepted_trial)
        tried = {name: line[name][: accepted + 1 or None] for name in ("trial_gains", "trial_kls")}
        line |= {"outcome": str(Outcome(line["outcome"])), "accepted_trial": accepted if accepted >= 0 else None}
        return line | tried


def fisher_product(distribution_at: Callable[[Array], Distribution], weights: Array) -> Callable[[Array], Array]:
    """The Hessian of the mean KL times a vector, in Gauss-Newton form: forward, scale, backward."""
    distribution, forward = jax.linearize(distribution_at, weights)
    backward = jax.linear_transpose(forward, weights)
    count = distribution.entropy().size
    return lambda vector: backward(distribution.fisher(forward(vector)))[0] / count


def step(
    actor: Actor,
    distribution_of: Callable[[Actor, int], Distribution],
    surrogates_of: Callable[[Distribution], Float[Array, " surrogate"]],
    solver: Solver,
    max_kl: Array,
    search: LineSearch | None,
    constraints: Constraints | None = None,
) -> tuple[Actor, StepReport]:
    """Raises the first surrogate. Any others are costs, one for each of the `constraints`.

    `distribution_of(actor, k)` evaluates every k-th sample. With no `search`, the full step is taken if it is finite.
    """
    weights, unravel = ravel_pytree(actor)

    def surrogates_at(weights: Array) -> tuple[Array, tuple[Array, Distribution]]:
        distribution = distribution_of(unravel(weights), 1)
        surrogates = surrogates_of(distribution)
        return surrogates, (surrogates, distribution)

    gradients, (before, old) = jax.jacrev(surrogates_at, has_aux=True)(weights)
    fisher = fisher_product(lambda w: distribution_of(unravel(w), solver.fisher_stride), weights)

    def damped(vector: Array) -> Array:
        return fisher(vector) + solver.damping * vector

    solve = functools.partial(
        conjugate_gradient, damped, iterations=solver.cg_iterations, tolerance=solver.cg_tolerance
    )
    directions, bent = jax.lax.map(solve, gradients)
    curvatures = (directions * bent).sum(-1)
    scales = jnp.where(curvatures > 0, jnp.sqrt(2 * max_kl / curvatures), 0)
    full = scales[0] * directions[0]
    if constraints:
        basis = _orthonormal(scales[:, None] * directions, scales[:, None] * bent / (2 * max_kl))
        slopes = gradients @ basis.T
        full = constraints.correct_step(slopes[0], slopes[1:], constraints.excess) @ basis
    predicted = gradients[0] @ full

    def attempt(fraction: Array) -> Trial:
        new = distribution_of(unravel(weights + fraction * full), 1)
        change, kl = surrogates_of(new) - before, old.kl(new).mean()
        # Each test says what is good, so that a NaN fails it.
        sound = jnp.isfinite(change).all() & jnp.isfinite(kl) & jnp.isfinite(gradients).all() & jnp.isfinite(full).all()
        tests = {Outcome.NOT_FINITE: sound, Outcome.ZERO_GRADIENT: (full != 0).any()}
        if search:
            tests[Outcome.KL_TOO_LARGE] = kl <= max_kl
            tests[Outcome.NO_GAIN] = (change[0] > 0) & (change[0] >= search.gain_share * fraction * predicted)
        if search and constraints:
            # Recovering usually loses reward, so while a limit is violated the gain is not tested.
            violated = (constraints.excess > 0) & (scales[1:] > 0)
            tests[Outcome.NO_GAIN] |= violated.any()
            room = jnp.maximum(-constraints.excess, 0)
            tests[Outcome.COST_TOO_HIGH] = jnp.where(violated, change[1:] < 0, change[1:] <= room).all()
        outcome = jnp.select([~passed for passed in tests.values()], list(map(int, tests)), int(Outcome.ACCEPTED))
        return Trial(change[0], kl, outcome)

    found = backtrack(attempt, trials=search.trials if search else 1, shrink=search.shrink if search else 1)
    accepted = found.accepted >= 0
    taken = jnp.where(accepted, found.fraction * full, 0)
    report = StepReport(
        outcome=found.outcome,
        surrogate_before=before[0],
        surrogate_after=before[0] + jnp.where(accepted, found.gains[found.accepted], 0),
        predicted_gain=predicted,
        kl=jnp.where(accepted, found.kls[found.accepted], 0),
        max_kl=max_kl,
        step_scale=scales[0],
        step_fraction=found.fraction,
        curvature=curvatures[0],
        gradient_norm=jnp.linalg.norm(gradients[0]),
        direction_norm=jnp.linalg.norm(directions[0]),
        step_norm=jnp.linalg.norm(taken),
        accepted_trial=found.accepted,
        trial_gains=found.gains,
        trial_kls=found.kls,
    )
    return unravel(jnp.where(accepted, weights + taken, weights)), report


def _orthonormal(steps: Array, bent: Array) -> Array:
    """A basis of the steps' span in which the trust region is the unit ball. `steps @ bent.T` is their Gram matrix."""
    sizes, axes = jnp.linalg.eigh(steps @ bent.T)
    return (axes * jnp.where(sizes > 1e-4, jax.lax.rsqrt(jnp.maximum(sizes, 1e-4)), 0)).T @ steps
