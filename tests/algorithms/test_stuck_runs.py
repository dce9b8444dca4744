"""Causes that kept ReplayTRPO at a poor policy.

In one run on Hopper, the critics believed that leaving an action's bound would lose a quarter of the return. The
simulator showed that it changed nothing. The tanh squashed the noise there, so no step ever contradicted them. In other
runs, the robot fell after 400 steps, which a horizon of 100 steps hardly sees.
"""

import dataclasses
import itertools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from bench import on_bench, setting
from gymnasium import spaces
from scipy import stats
from toys import Anything, Counter, Drift

import tether
from tether.algorithms.parts.off_policy import initial_explorer
from tether.algorithms.parts.q_critics import Ensemble
from tether.spaces import Observation

BOX = spaces.Box(-1, 1, (1,))
SMALL = tether.ReplayTRPO(rollout=16, random_steps=0, critic_hidden=(16,), actor_batch=64, buffer_size=20_000)


@pytest.mark.parametrize(
    ("mean", "options", "std"),
    [(3, {}, 1.5), (-2, {}, 1), (0.5, {}, 0.5), (3, {"sample": True, "limits": [tether.Limit("x", 9, "reward")]}, 0.5)],
)
def test_noise_widens_near_a_bound_unless_it_is_the_noise_that_limits_are_enforced_on(mean, options, std):
    algorithm = dataclasses.replace(SMALL, rollout=512, noise_correlation=0)
    network = tether.Network(hidden=(), initial_spread=0.5)
    with on_bench(lambda: Anything(spaces.Box(0, 0, (1,)), BOX), algorithm, network=network, **options) as bench:
        bench.change(lambda actor: actor.head.bias, np.float32([mean]))
        rollout = bench.collect()
    actions = np.asarray(rollout.action)[..., 0]
    assert actions.std() == pytest.approx(std, rel=0.06)
    np.testing.assert_allclose(rollout.log_prob, stats.norm.logpdf(actions, mean, std), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("widens", [True, False])
def test_only_widened_noise_corrects_a_critic_that_wrongly_believes_in_the_bound(widens, monkeypatch):
    if not widens:
        monkeypatch.setattr(
            "tether.algorithms.parts.off_policy.initial_explorer", lambda *given, **_: initial_explorer(*given)
        )
    slope = [1]
    algorithm = dataclasses.replace(SMALL, rounds=1, buffer_size=1024, max_kl=1e-12)

    def env():
        return Anything(spaces.Box(0, 0, (1,)), BOX, lambda action: 1 + slope[0] * (float(action[0]) - 1), length=1)

    def believed_loss_at_zero(bench):
        state = bench.state.learner.algorithm_state
        q = Ensemble(state.critic, pessimism=0)(Observation((np.zeros((2, 1), np.float32),)), np.float32([[1], [0]]))
        return float((q[0] - q[1])[0, 0] * state.return_unit(0)[0])

    with on_bench(env, algorithm) as bench:
        list(itertools.islice(bench.updates(), 20))
        assert believed_loss_at_zero(bench) == pytest.approx(1, abs=0.2)
        # From now on the actor is at its bound, and the action makes no difference.
        slope[0] = 0
        bench.change(lambda actor: actor.head.bias, np.float32([4]))
        list(itertools.islice(bench.updates(), 100))
        assert (abs(believed_loss_at_zero(bench)) < 0.2) == widens


@pytest.mark.parametrize(
    ("length", "shortest", "truncated", "progress", "horizon"),
    [
        (400, 20, 0, 0, 100),
        (400, 20, 0, 0.25, 200),
        (250, 20, 0, 0.5, 250),
        (1000, 20, 1, 0.9, 400),
        (50, 20, 0, 0.9, 100),
        (1000, np.inf, 1, 0.9, 100),
        # A short time limit cuts the horizon, as far as episodes reach that limit.
        (10, 2, 1, 0.9, 10),
        (10, 2, 0.25, 0.9, 40),
        (25, 2, 1, 0.25, 50),
        (10, np.inf, 1, 0.9, 100),
    ],
)
def test_the_horizon_suits_the_length_of_episodes_that_can_terminate(length, shortest, truncated, progress, horizon):
    def changed(objective):
        estimate, extremes = objective.estimator.estimate, objective.estimator.extremes
        return estimate.length, estimate.truncated, extremes.longest, extremes.shortest

    values = tuple(jnp.float32([length, truncated, length, shortest]))
    objective = eqx.tree_at(changed, setting(Drift, SMALL)[0].objective, values)
    assert 1 / (1 - SMALL.discount(objective, progress)) == pytest.approx(horizon, rel=1e-4)
    assert tether.ReplayTRPO(gamma=0.9).discount(objective, progress) == 0.9


@pytest.mark.parametrize(("ending", "share"), [("terminated", 0), ("truncated", 1)])
def test_the_share_of_episodes_that_reach_their_time_limit_is_measured(ending, share):
    learner, rollout = setting(lambda: Counter(10, ending), tether.PPO(rollout=25))
    assert learner.objective.updated(rollout).estimator.estimate.truncated == pytest.approx(share)


class Alarm(Drift):
    """The reward is the first action. Above 0.4 it sounds an alarm, which is the same however far above it is."""

    def step(self, action):
        observation, _, *ends, _ = super().step(0 * action)
        return observation, float(action[0]), *ends, {"alarm": float(action[0] > 0.4)}


@pytest.mark.slow
def test_the_reward_does_not_carry_the_policy_across_an_alarm_from_which_no_gradient_leads_back():
    run = tether.train(Alarm, steps=12_000, limits=[tether.Limit("alarm", at_most=0)], workers=0)
    assert run.evaluation.verdicts["alarm"].status == "met"
    assert run.evaluation.mean_return > 0
