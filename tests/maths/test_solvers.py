"""The linear solver, the constrained steps and the optimisers, against reference implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize

from tether.maths.adam import scale_by_adam
from tether.maths.bounded_steps import constrained_step, projected_step
from tether.maths.conjugate_gradient import conjugate_gradient
from tether.maths.soap import scale_by_soap


@pytest.mark.parametrize("scale", [1, 1e-8, 0])
def test_conjugate_gradient_agrees_with_a_dense_solve_at_any_scale(scale):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(12, 12))
    target = scale * rng.normal(size=12)
    matrix = jnp.array(root @ root.T + np.eye(12))
    found, product = conjugate_gradient(lambda v: matrix @ v, jnp.array(target), iterations=40, tolerance=1e-12)
    np.testing.assert_allclose(found, np.linalg.solve(matrix, target), atol=1e-4 * scale)
    np.testing.assert_allclose(product, target, atol=1e-4 * scale)


def solve(loss, slopes, excess, ball):
    constraints = [{"type": "ineq", "fun": lambda y: -(slopes @ y + excess)}]
    if ball:
        constraints.append({"type": "ineq", "fun": lambda y: 1 - y @ y})
    return minimize(loss, np.zeros(slopes.shape[1]), constraints=constraints, method="SLSQP", tol=1e-12).x


def problems(limits):
    rng = np.random.default_rng(limits)
    for _ in range(60):
        yield rng.normal(size=limits + 1), rng.normal(size=(limits, limits + 1)), 1.3 * rng.normal(size=limits)


@pytest.mark.parametrize("limits", [1, 2, 4])
def test_the_cpo_step_is_what_a_general_solver_finds(limits):
    step = jax.jit(constrained_step)
    feasible = []
    for gradient, slopes, excess in problems(limits):
        nearest = solve(lambda y: y @ y, slopes, excess, ball=False)
        feasible.append(nearest @ nearest < 1)
        best = solve(lambda y, g=gradient: -g @ y, slopes, excess, ball=True)
        expected = best if feasible[-1] else nearest / np.linalg.norm(nearest)
        np.testing.assert_allclose(step(gradient, slopes, excess), expected, atol=3e-3)
    assert 5 < sum(feasible) < 55


@pytest.mark.parametrize("limits", [1, 2, 4])
def test_the_pcpo_step_is_the_projection_that_a_general_solver_finds(limits):
    step = jax.jit(projected_step)
    for gradient, slopes, excess in problems(limits):
        free = gradient / np.linalg.norm(gradient)
        nearest = solve(lambda y, free=free: (y - free) @ (y - free), slopes, excess, ball=False)
        np.testing.assert_allclose(step(gradient, slopes, excess), nearest / max(1, np.linalg.norm(nearest)), atol=3e-3)


@pytest.mark.parametrize("step", [constrained_step, projected_step])
def test_degenerate_limits_give_sensible_steps(step):
    step = jax.jit(step)
    gradient = np.array([3.0, 4.0])
    for excess in (-1.0, 0.0, 1.0):
        np.testing.assert_allclose(step(gradient, np.zeros((2, 2)), np.full(2, excess)), [0.6, 0.8], atol=1e-6)
    twins = np.array([[1.0, 0], [2.0, 0]])
    assert step(gradient, twins, np.array([0.5, 1.0]))[0] == pytest.approx(-0.5, abs=1e-4)
    opposed = np.array([[1.0, 0], [-1.0, 0]])
    np.testing.assert_allclose(step(gradient, opposed, np.array([0.9, 0.1])), [-1, 0], atol=1e-6)


def test_soap_solves_a_rotated_ill_conditioned_problem_that_slows_adam():
    rng = np.random.default_rng(0)
    inputs = jnp.array(rng.normal(size=(64, 8)) * np.geomspace(1, 0.03, 8) @ np.linalg.qr(rng.normal(size=(8, 8)))[0])
    answer = jnp.array(rng.normal(size=(8, 3)))

    def distance_after(scaling):
        optimiser = optax.chain(scaling, optax.scale_by_learning_rate(optax.linear_schedule(0.05, 0, 600)))

        def step(carry, _):
            weights, state = carry
            gradient = jax.grad(lambda weights: ((inputs @ (weights - answer)) ** 2).mean())(weights)
            change, state = optimiser.update(gradient, state)
            return (weights + change, state), None

        start = jnp.zeros((8, 3))
        (weights, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), length=600)
        return np.linalg.norm(weights - answer)

    assert distance_after(scale_by_soap()) < 0.5 * distance_after(optax.scale_by_adam())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (scale_by_adam(0.9, 0.999, 1e-6), optax.scale_by_adam(eps=1e-6)),
        (scale_by_adam(0, 0.99, 1e-5), optax.scale_by_rms(0.99, 1e-5, eps_in_sqrt=False, bias_correction=True)),
    ],
)
def test_adam_and_rmsprop_move_as_optaxs_do(ours, theirs):
    gradients = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32) * np.float32([1e-6, 1e-3, 1, 1, 1e3])

    def moves(optimiser):
        def step(state, gradient):
            change, state = optimiser.update(gradient, state)
            return state, change

        _, changes = jax.lax.scan(step, optimiser.init(gradients[0]), gradients)
        return changes

    np.testing.assert_allclose(moves(ours), moves(theirs), rtol=1e-5)
