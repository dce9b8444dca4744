"""A user's own Optax transformation steps as it does under Optax, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from bench import quick

import tether
from tether.algorithms.parts.optimisers import Optimiser

KINDS = {
    "noisy_sgd": lambda: optax.noisy_sgd(0.05, key=jax.random.key(3)),
    "lbfgs": optax.lbfgs,
    "polyak_sgd": lambda: optax.polyak_sgd(0.1, f_min=-10),
    "plateau": lambda: optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.05), 3),
    "bfloat16": lambda: optax.adam(0.05, mu_dtype=jnp.bfloat16),
}


def error(weights, target):
    return jnp.sum(jnp.array([1.0, 3.0]) * (weights["w"] - target) ** 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_transformation_takes_the_steps_that_a_plain_optax_loop_does(kind):
    transformation = KINDS[kind]()
    weights = {"w": jnp.zeros(2)}
    targets = jnp.linspace(1, 2, 7)

    def loss(weights, target):
        return error(weights, target), 0.0 * target

    optimiser = Optimiser(transformation, learning_rate=0, max_grad_norm=None)
    reached, _, _ = optimiser.descend(weights, optimiser.init(weights), loss, targets, 1.0)

    @jax.jit
    def step(weights, state, target):
        value, grad = jax.value_and_grad(error)(weights, target)
        extras = {"value": value, "grad": grad, "value_fn": lambda w: error(w, target)}
        change, state = transformation.update(grad, state, weights, **extras)
        return optax.apply_updates(weights, change), state

    state = transformation.init(weights)
    for target in targets:
        weights, state = step(weights, state, target)
    assert (weights["w"] > 0.05).all()
    np.testing.assert_allclose(reached["w"], weights["w"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_transformation_trains_and_resumes_exactly(kind, tmp_path):
    algorithm = tether.A2C(rollout=16, optimiser=KINDS[kind](), schedule="constant")
    quick(toys.Drift, algorithm, steps=512, out=tmp_path / "whole")
    quick(toys.Drift, algorithm, steps=512, out=tmp_path / "cut", callback=lambda line: line["update"] == 4)
    before = (tmp_path / "cut" / "policy.safetensors").read_bytes()
    tether.resume(tmp_path / "cut", env=toys.Drift, algorithm=algorithm)
    whole, resumed = ((tmp_path / run / "policy.safetensors").read_bytes() for run in ("whole", "cut"))
    assert whole == resumed != before


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (optax.polyak_sgd(), "steps up the loss.*f_min"),
        (optax.contrib.reduce_on_plateau(), "steps up the loss.*optax.chain"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "given as optimiser cannot be run"),
        (optax.contrib.sophia(0.1), "cannot be run.*obj_fn"),
    ],
    ids=["polyak_sgd", "plateau", "lookahead", "sophia"],
)
def test_a_transformation_that_could_not_train_is_refused_before_the_run_begins(transformation, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message):
        quick(toys.Drift, tether.A2C(rollout=16, optimiser=transformation), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_polyaks_step_suits_a_critic_whose_loss_is_never_negative():
    Optimiser(optax.polyak_sgd(), learning_rate=0, max_grad_norm=None, prefix="critic_").init({"w": jnp.zeros(2)})
