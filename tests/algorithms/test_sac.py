"""SAC against the closed forms of the policy and the values that it should converge to."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from bench import flat, on_bench, quick
from gymnasium import spaces
from scipy import integrate, special, stats
from toys import Drift

import tether
from tether.algorithms.parts import q_critics
from tether.algorithms.sac import squashed_entropy
from tether.policy.networks import Distribution
from tether.spaces import Observation

SMALL = {"rollout": 16, "critic_hidden": (32, 32), "critic_batch": 64, "buffer_size": 8192, "random_steps": 256}
FAST = {**SMALL, "critic_learning_rate": 0.003, "actor_learning_rate": 0.01}


@pytest.mark.parametrize(("mean", "std"), [(0, 0.1), (0, 1), (1.5, 0.5), (-3, 1.5)])
def test_the_entropy_is_that_of_the_squashed_density(mean, std):
    def term(raw):
        density = stats.norm.pdf(raw, mean, std)
        return -special.xlogy(density, density * np.cosh(raw) ** 2)

    noise = np.float32(stats.norm.ppf((np.arange(4000) + 0.5) / 4000))[:, None]
    distribution = Distribution(np.full_like(noise, mean), np.full_like(noise, np.log(std)), np.zeros((4000, 0, 0)))
    exact = integrate.quad(term, mean - 10 * std, mean + 10 * std)[0]
    assert squashed_entropy(distribution, noise).mean() == pytest.approx(exact, abs=2e-3)


class Levers(gym.Env):
    """One state, for ever, in which three levers of twelve may be pulled."""

    REWARDS = np.array([1.0, 0.6, 0.0])
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(12)

    def action_masks(self):
        return np.arange(12) < 3

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.REWARDS[action], False, False, {}


@pytest.mark.slow
def test_with_a_discrete_action_sac_converges_to_the_softmax_and_the_soft_values_at_the_entropy_asked_for():
    algorithm = tether.SAC(gamma=0.5, target_entropy=0.8 / np.log(3), **FAST)
    with on_bench(Levers, algorithm, steps=6000, max_episode_steps=9) as bench:
        temperature = np.mean([line["temperature"] for line in list(bench.updates())[-10:]])
        state = bench.state.learner.algorithm_state
    observation = Observation((np.arange(1),), np.arange(12)[None] < 3)
    best = special.softmax(Levers.REWARDS / temperature)
    assert stats.entropy(best) == pytest.approx(0.8, abs=0.03)
    np.testing.assert_allclose(state.controller.actor(observation).probs[0, 0, :3], best, atol=0.02)
    # The soft value solves V = T log Σ exp((r + γV) / T).
    value = temperature * special.logsumexp(Levers.REWARDS / temperature) / (1 - 0.5)
    q = q_critics.Ensemble(state.critic, 1)(observation)[0, :3, 0] * state.return_unit(0)
    np.testing.assert_allclose(q, Levers.REWARDS + 0.5 * value, atol=0.04)


def test_a_target_entropy_that_no_discrete_action_can_have_is_refused():
    with pytest.raises(tether.TetherError, match="a fraction between 0 and 1, not -1"):
        quick(Levers, tether.SAC(target_entropy=-1))


class Bowls(gym.Env):
    """One step, in a wide bowl or in one three times as narrow."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.narrow = np.float32([self.np_random.integers(2)])
        return self.narrow, {}

    def step(self, action):
        return self.narrow, -(9 ** self.narrow[0]) * action[0] ** 2, True, False, {}


@pytest.fixture(scope="module")
def bowls(tmp_path_factory):
    out = tmp_path_factory.mktemp("sac") / "run"
    return quick(Bowls, tether.SAC(target_entropy=-0.5, **FAST), steps=6000, sample=True, out=out), out


@pytest.mark.slow
def test_the_std_is_the_boltzmann_one_in_each_state_and_is_shipped(bowls):
    run, out = bowls
    temperature = np.mean([line["temperature"] for line in run.metrics[-10:]])
    # exp(-k a² / T) has a variance of T / 2k.
    exact = np.sqrt(temperature / 2 / np.array([1, 9]))
    policy = tether.load(out)
    drawn = [[policy.act(np.float32([narrow]))[0] for _ in range(3000)] for narrow in (0, 1)]
    np.testing.assert_allclose(np.std(drawn, 1), exact, rtol=0.2)


@pytest.mark.slow
def test_sac_and_replay_trpo_start_from_each_others_policies(bowls):
    still = {**SMALL, "random_steps": 10**6}
    first = bowls[0].policy
    second = quick(Bowls, tether.ReplayTRPO(rounds=1, **still), start_from=first, steps=64).policy
    third = quick(Bowls, tether.SAC(**still), start_from=second, steps=64).policy
    again = quick(Bowls, tether.SAC(**still), start_from=first, steps=64).policy
    actors = [policy.controller.actor for policy in (first, second, third, again)]
    for actor in actors[1:]:
        np.testing.assert_array_equal(flat((actor.torso, actor.head)), flat((actors[0].torso, actors[0].head)))
    assert actors[1].std_head is None
    assert not flat(actors[2].std_head).any()
    np.testing.assert_array_equal(flat(actors[3].std_head), flat(actors[0].std_head))


@pytest.mark.slow
def test_a_resumed_run_is_the_run_that_never_stopped(tmp_path):
    algorithm = tether.SAC(**{**SMALL, "random_steps": 64, "schedule": "constant"})
    whole = quick("toys:Drift", algorithm)
    quick("toys:Drift", algorithm, steps=128, out=tmp_path)
    resumed = tether.resume(tmp_path, steps=256)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))


@pytest.mark.parametrize("ratio", [0.25, 2])
@pytest.mark.slow
def test_the_critics_take_the_steps_that_the_ratio_says(ratio):
    with on_bench(Drift, tether.SAC(replay_ratio=ratio, **SMALL), steps=128) as bench:
        list(bench.updates())
        state = jax.device_get(bench.state.learner.algorithm_state)
    assert (state.critic_optimiser.steps, state.actor_state.optimiser.steps) == (128 * ratio, 64 * ratio)
