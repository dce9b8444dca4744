"""The natural-gradient step inside a KL trust region, which NPG, TRPO and ReplayTRPO all take.

With gradient g, damped Fisher matrix F and trust region δ, it solves F x = g. The full step is sqrt(2δ / xᵀFx) · x.
Along the axis `surrogate`, the objective is at 0. With constraints, the surrogate of each cost follows.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from tether.algorithms.contract import Report
from tether.maths.conjugate_gradient import conjugate_gradient
from tether.maths.line_search import Outcome, Trial, backtrack
from tether.policy.networks import Actor, Distribution
from tether.settings import Setting, record

# An eigenvalue of the steps' Gram matrix below this means that the steps are linearly dependent.
_MIN_EIGENVALUE = 1e-4

SearchTrials = Annotated[int, Setting("Maximum number of trials in the line search", low=1, high=100)]
SearchShrink = Annotated[
    float, Setting("Factor by which the line search shrinks the step in each trial", above=0, below=1)
]
SearchGain = Annotated[
    float, Setting("Fraction of the predicted improvement that a trial of the line search must reach", low=0, high=1)
]


@record
class SolverSettings:
    """The settings of the conjugate-gradient solver that finds the natural gradient."""

    damping: Annotated[float, Setting("Constant added to the diagonal of the Fisher matrix", low=0)] = 0.1
    cg_iterations: Annotated[int, Setting("Maximum iterations of conjugate gradient", low=1, high=10**4)] = 10
    cg_tolerance: Annotated[
        float, Setting("Squared relative residual at which conjugate gradient stops", low=0, below=1)
    ] = 1e-10
    fisher_stride: Annotated[int, Setting("Fisher-vector products use every n-th sample", low=1)] = 1


class LineSearch(NamedTuple):
    trials: int
    shrink: float
    min_gain_fraction: float  # of the gain that the gradient predicts


class Constraints(NamedTuple):
    """The constraints of CPO and PCPO: the rise of each cost surrogate, plus its `excess`, must be at most zero."""

    correct_step: Callable[[Array, Array, Array], Array]  # (reward gradient, cost gradients, excess) -> step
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
        """Give the outcome by its name, and leave out the trials that were not made."""
        metrics = super().figures()
        metrics["outcome"] = str(Outcome(metrics["outcome"]))
        accepted_trial = int(self.accepted_trial)
        if accepted_trial < 0:
            metrics["accepted_trial"] = None
        else:
            metrics["accepted_trial"] = accepted_trial
            metrics["trial_gains"] = metrics["trial_gains"][: accepted_trial + 1]
            metrics["trial_kls"] = metrics["trial_kls"][: accepted_trial + 1]
        return metrics


class _NaturalGradients(NamedTuple):
    """For the gradient g of each surrogate, the solution of F x = g."""

    directions: Float[Array, "surrogate weight"]  # x
    fisher_directions: Float[Array, "surrogate weight"]  # F x
    curvatures: Float[Array, " surrogate"]  # xᵀFx
    scales: Float[Array, " surrogate"]  # sqrt(2δ / xᵀFx), or 0 if the gradient is zero


def fisher_product(distribution_at: Callable[[Array], Distribution], weights: Array) -> Callable[[Array], Array]:
    """Return the function that multiplies a vector by the Hessian of the mean KL divergence at `weights`.

    It uses the Gauss-Newton form Jᵀ M J, in which J is the network's Jacobian and M the distribution's Fisher matrix.
    """
    distribution, jacobian_product = jax.linearize(distribution_at, weights)
    transposed_product = jax.linear_transpose(jacobian_product, weights)
    num_samples = distribution.entropy().size

    def product(vector: Array) -> Array:
        (total,) = transposed_product(distribution.fisher(jacobian_product(vector)))
        return total / num_samples

    return product


def step(
    actor: Actor,
    distribution_of: Callable[[Actor, int], Distribution],
    surrogates_of: Callable[[Distribution], Float[Array, " surrogate"]],
    solver: SolverSettings,
    max_kl: Array,
    search: LineSearch | None,
    constraints: Constraints | None = None,
) -> tuple[Actor, StepReport]:
    """Take one step that raises the first surrogate. If no trial is accepted, the weights stay exactly as they were.

    Args:
        actor: The actor before the step.
        distribution_of: `distribution_of(actor, n)` is an actor's distribution on every n-th sample.
        surrogates_of: Gives the surrogate to maximise, followed by one cost surrogate for each constraint.
        solver: The settings of conjugate gradient.
        max_kl: The size δ of the trust region.
        search: The line search. Without one, the full step is taken if it is finite.
        constraints: The constraints on the cost surrogates, for CPO and PCPO.
    """
    weights, unravel = ravel_pytree(actor)

    def surrogates_at(weights: Array) -> tuple[Array, tuple[Array, Distribution]]:
        distribution = distribution_of(unravel(weights), 1)
        surrogates = surrogates_of(distribution)
        return surrogates, (surrogates, distribution)

    gradients, (old_surrogates, old_distribution) = jax.jacrev(surrogates_at, has_aux=True)(weights)
    fisher = fisher_product(lambda weights: distribution_of(unravel(weights), solver.fisher_stride), weights)
    natural = _natural_gradients(gradients, fisher, solver, max_kl)
    if constraints:
        full_step = _constrained_step(gradients, natural, max_kl, constraints)
    else:
        full_step = natural.scales[0] * natural.directions[0]
    predicted_gain = gradients[0] @ full_step

    def try_fraction(fraction: Array) -> Trial:
        distribution = distribution_of(unravel(weights + fraction * full_step), 1)
        changes = surrogates_of(distribution) - old_surrogates
        gain = changes[0]
        kl = old_distribution.kl(distribution).mean()

        # Each test is the condition for passing, so that a NaN fails it. Its key is the outcome if it fails.
        is_finite = jnp.isfinite(changes).all() & jnp.isfinite(kl)
        is_finite = is_finite & jnp.isfinite(gradients).all() & jnp.isfinite(full_step).all()
        tests = {Outcome.NOT_FINITE: is_finite, Outcome.ZERO_GRADIENT: (full_step != 0).any()}
        if search:
            tests[Outcome.KL_TOO_LARGE] = kl <= max_kl
            tests[Outcome.NO_GAIN] = (gain > 0) & (gain >= search.min_gain_fraction * fraction * predicted_gain)
        if search and constraints:
            # Recovering usually loses reward, so the gain is not tested while a limit is violated.
            violated = (constraints.excess > 0) & (natural.scales[1:] > 0)
            tests[Outcome.NO_GAIN] |= violated.any()
            slack = jnp.maximum(-constraints.excess, 0)
            tests[Outcome.COST_TOO_HIGH] = jnp.where(violated, changes[1:] < 0, changes[1:] <= slack).all()
        return Trial(gain=gain, kl=kl, outcome=_first_failure(tests))

    if search:
        result = backtrack(try_fraction, trials=search.trials, shrink=search.shrink)
    else:
        result = backtrack(try_fraction, trials=1, shrink=1)
    accepted = result.accepted_trial >= 0
    step_taken = jnp.where(accepted, result.fraction * full_step, 0)
    report = StepReport(
        outcome=result.outcome,
        surrogate_before=old_surrogates[0],
        surrogate_after=old_surrogates[0] + jnp.where(accepted, result.gains[result.accepted_trial], 0),
        predicted_gain=predicted_gain,
        kl=jnp.where(accepted, result.kls[result.accepted_trial], 0),
        max_kl=max_kl,
        step_scale=natural.scales[0],
        step_fraction=result.fraction,
        curvature=natural.curvatures[0],
        gradient_norm=jnp.linalg.norm(gradients[0]),
        direction_norm=jnp.linalg.norm(natural.directions[0]),
        step_norm=jnp.linalg.norm(step_taken),
        accepted_trial=result.accepted_trial,
        trial_gains=result.gains,
        trial_kls=result.kls,
    )
    return unravel(jnp.where(accepted, weights + step_taken, weights)), report


def _natural_gradients(
    gradients: Float[Array, "surrogate weight"], fisher: Callable[[Array], Array], solver: SolverSettings, max_kl: Array
) -> _NaturalGradients:
    def damped_fisher(vector: Array) -> Array:
        return fisher(vector) + solver.damping * vector

    def solve(gradient: Array) -> tuple[Array, Array]:
        return conjugate_gradient(
            damped_fisher, gradient, iterations=solver.cg_iterations, tolerance=solver.cg_tolerance
        )

    directions, fisher_directions = jax.lax.map(solve, gradients)
    curvatures = (directions * fisher_directions).sum(-1)
    scales = jnp.where(curvatures > 0, jnp.sqrt(2 * max_kl / curvatures), 0)
    return _NaturalGradients(
        directions=directions, fisher_directions=fisher_directions, curvatures=curvatures, scales=scales
    )


def _constrained_step(
    gradients: Float[Array, "surrogate weight"], natural: _NaturalGradients, max_kl: Array, constraints: Constraints
) -> Float[Array, " weight"]:
    """Solve the constrained problem in the span of the natural gradients, which has one dimension per surrogate."""
    full_steps = natural.scales[:, None] * natural.directions
    # With the inner product uᵀFv / 2δ, the trust region is the unit ball. Find an orthonormal basis for that product.
    gram_matrix = full_steps @ (natural.scales[:, None] * natural.fisher_directions / (2 * max_kl)).T
    eigenvalues, eigenvectors = jnp.linalg.eigh(gram_matrix)
    inverse_norms = jax.lax.rsqrt(jnp.maximum(eigenvalues, _MIN_EIGENVALUE))
    inverse_norms = jnp.where(eigenvalues > _MIN_EIGENVALUE, inverse_norms, 0)
    basis = (eigenvectors * inverse_norms).T @ full_steps

    slopes = gradients @ basis.T
    return constraints.correct_step(slopes[0], slopes[1:], constraints.excess) @ basis


def _first_failure(tests: dict[Outcome, Bool[Array, ""]]) -> Int[Array, ""]:
    """The key of the first test that failed, or `ACCEPTED` if all passed."""
    failed = [~passed for passed in tests.values()]
    outcomes = [int(outcome) for outcome in tests]
    return jnp.select(failed, outcomes, default=int(Outcome.ACCEPTED))
