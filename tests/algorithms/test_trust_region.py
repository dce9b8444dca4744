"""The trust-region step, against closed forms and inside NPG and TRPO."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import flat, quick, setting, update
from gymnasium import spaces
from toys import Anything, Counter, Drift

import tether
from tether.algorithms.parts.trust_region import Constraints, LineSearch, step
from tether.maths.line_search import Outcome
from tether.policy.networks.distribution import Distribution

SOLVER = SimpleNamespace(damping=0.0, cg_iterations=10, cg_tolerance=1e-12, fisher_stride=1)
STDS = np.float32([1, 0.5])
HALVING = LineSearch(trials=10, shrink=0.5, min_gain_fraction=0.5)
GENTLE = LineSearch(trials=15, shrink=0.8, min_gain_fraction=0)


def gaussian_step(surrogates, search, constraints=None, network=lambda mean: mean, max_kl=0.02, **solver_settings):
    """The weights are a Gaussian's mean, so the Fisher matrix is diag(1, 4) and the KL is exactly quadratic."""

    def distribution_of(mean, stride):
        return Distribution(network(mean)[None], jnp.log(STDS)[None], jnp.zeros((1, 0, 0)))

    def surrogates_of(distribution):
        return jnp.atleast_1d(surrogates(distribution.mean[0]))

    solver = SimpleNamespace(**vars(SOLVER) | solver_settings)
    return jax.jit(lambda: step(jnp.zeros(2), distribution_of, surrogates_of, solver, max_kl, search, constraints))()


def test_the_full_step_is_the_natural_gradient_scaled_to_the_trust_region():
    mean, report = gaussian_step(lambda mean: mean @ jnp.array([3.0, 8.0]), None)
    # x = (3, 2) and xᵀFx = 25, so the scale is sqrt(0.04 / 25).
    np.testing.assert_allclose(mean, [0.12, 0.08], rtol=1e-5)
    found = report.curvature, report.step_scale, report.kl, report.predicted_gain, report.surrogate_after
    assert found == pytest.approx((25, 0.04, 0.02, 1, 1), rel=1e-4)
    assert (report.gradient_norm, report.direction_norm) == pytest.approx((73**0.5, 13**0.5))


@pytest.mark.parametrize(
    ("solver_settings", "direction"),
    [({"damping": 2.0}, [3 / (1 + 2), 8 / (4 + 2)]), ({"cg_iterations": 1}, [3, 8]), ({"cg_tolerance": 0.5}, [3, 8])],
    ids=str,
)
def test_damping_adds_to_the_curvature_and_a_solve_cut_short_follows_the_plain_gradient(solver_settings, direction):
    mean = gaussian_step(lambda mean: mean @ jnp.array([3.0, 8.0]), None, **solver_settings)[0]
    np.testing.assert_allclose(mean / np.linalg.norm(mean), direction / np.linalg.norm(direction), rtol=1e-4)


@pytest.mark.parametrize(("search", "trial"), [(HALVING, 3), (GENTLE, 5)])
def test_both_common_line_searches_take_the_first_trial_that_gains_enough(search, trial):
    # At fraction f the gain is 0.2 f (1 - 3 f): positive below 1/3, and half of the predicted 0.2 f below 1/6.
    mean, report = gaussian_step(lambda mean: mean[0] - 15 * mean[0] ** 2, search)
    fractions = search.shrink ** np.arange(trial + 1)
    assert report.accepted_trial == trial
    assert mean[0] == pytest.approx(0.2 * fractions[-1])
    np.testing.assert_allclose(report.trial_gains[: trial + 1], 0.2 * fractions * (1 - 3 * fractions), atol=1e-6)
    np.testing.assert_allclose(report.trial_kls[: trial + 1], 0.02 * fractions**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("surrogate", "network", "outcome"),
    [
        (lambda mean: mean[0] - 1e6 * mean[0] ** 2, lambda mean: mean, Outcome.NO_GAIN),
        (lambda mean: mean[0], lambda mean: mean + 1e9 * mean**2, Outcome.KL_TOO_LARGE),
        (lambda mean: mean[0], lambda mean: mean + jnp.where(mean[0] > 0, jnp.nan, 0), Outcome.NOT_FINITE),
        (lambda mean: mean[0] * jnp.nan, lambda mean: mean, Outcome.NOT_FINITE),
        (lambda mean: 0 * mean[0], lambda mean: mean, Outcome.ZERO_GRADIENT),
    ],
)
def test_when_every_trial_fails_the_weights_stay_and_the_outcome_says_why(surrogate, network, outcome):
    mean, report = gaussian_step(surrogate, HALVING, network=network)
    assert np.asarray(mean).tobytes() == bytes(8)
    assert report.outcome == outcome
    assert report.step_norm == 0


@pytest.mark.parametrize(
    ("method", "excess", "expected"),
    [
        # The region is a² + 4b² ≤ 0.04; the reward is a + 2b, and the cost a.
        (tether.CPO(), -1.0, [0.1414, 0.0707]),
        (tether.CPO(), -0.12, [0.12, 0.08]),
        (tether.CPO(), 0.16, [-0.16, 0.06]),
        (tether.CPO(), 5.0, [-0.2, 0]),
        (tether.PCPO(), -0.12, [0.12, 0.0707]),
        (tether.PCPO(), 0.1, [-0.1, 0.0707]),
    ],
)
def test_a_constrained_step_is_the_one_worked_by_hand_even_when_it_loses_reward(method, excess, expected):
    constraints = Constraints(type(method).correct_step, jnp.array([excess]))
    mean, report = gaussian_step(lambda m: jnp.stack([m[0] + 2 * m[1], m[0]]), LineSearch(5, 0.999, 0), constraints)
    assert report.outcome == Outcome.ACCEPTED
    np.testing.assert_allclose(mean, expected, atol=1e-3)


def test_the_line_search_checks_the_costs():
    constraints = Constraints(tether.CPO.correct_step, jnp.array([-1e-9]))
    report = gaussian_step(lambda m: jnp.stack([m[0], m[0] ** 2]), HALVING, constraints)[1]
    assert report.outcome == Outcome.COST_TOO_HIGH


def test_accepted_steps_stay_inside_max_kl_and_each_search_starts_from_the_full_step():
    algorithm = tether.TRPO(
        rollout=16, max_kl=0.5, damping=1e-3, search_shrink=0.9, schedule="constant", critic_epochs=1
    )
    lines = quick(Drift, algorithm, steps=2560).metrics
    assert all(line["kl"] <= 0.5 for line in lines)
    accepted = [line for line in lines if line["outcome"] == "accepted"]
    assert len({line["accepted_trial"] for line in accepted}) > 1
    for line in accepted:
        assert line["step_fraction"] == pytest.approx(0.9 ** line["accepted_trial"], rel=1e-5)
        assert line["step_norm"] == pytest.approx(
            line["step_fraction"] * line["step_scale"] * line["direction_norm"], rel=1e-3
        )


def test_a_batch_in_which_nothing_happened_gets_a_small_trust_region():
    run = quick(lambda: Counter(length=40), tether.NPG(rollout=16, max_kl=0.02, critic_epochs=1, schedule="constant"))
    assert [line["max_kl"] for line in run.metrics] == pytest.approx([0.001, 0.001, 0.02, 0.001])


@functools.cache
def trpo_update(**changes):
    algorithm = tether.TRPO(**{"rollout": 32, "critic_epochs": 1, **changes})
    learner, rollout = setting(Drift, algorithm, network=tether.Network(hidden=(8,), shared=True))
    state, report = update(algorithm, learner, rollout)
    old_actor = learner.algorithm_state.controller.actor
    new_actor = state.controller.actor
    kl = old_actor(rollout.observation).kl(new_actor(rollout.observation)).mean()
    return SimpleNamespace(weight_change=flat(new_actor) - flat(old_actor), kl=kl, report=report)


def test_fitting_a_shared_critic_leaves_the_policy_where_the_line_search_put_it():
    result = trpo_update()
    assert result.kl == pytest.approx(float(result.report.step.kl), rel=1e-3)
    assert 0.005 < result.kl <= 0.02


def test_a_subsampled_fisher_gives_a_step_near_the_full_ones():
    full = trpo_update().weight_change
    subsampled = trpo_update(fisher_stride=2, critic_minibatch=None).weight_change
    assert 0.9 < full @ subsampled / np.linalg.norm(full) / np.linalg.norm(subsampled) < 0.99999


@pytest.mark.parametrize("algorithm", [tether.NPG(critic_epochs=1), tether.TRPO(critic_epochs=1)])
@pytest.mark.slow
def test_with_no_advantage_the_step_is_zero_and_says_so(algorithm):
    run = quick(lambda: Anything(action_space=spaces.Box(-1, 1, (1,))), dataclasses.replace(algorithm, rollout=16))
    assert {(line["outcome"], line["step_norm"], line["value_loss"]) for line in run.metrics} == {
        ("zero_gradient", 0, 0)
    }
