"""A policy with a history can act on what it no longer observes, and only plants that need one get one."""

import gymnasium as gym
import numpy as np
import pytest
from loops import Lag
from policies import make

import tether
from tether.policy.controller import Controller
from tether.policy.networks import Network
from tether.policy.policy import Policy


def with_history(length):
    spaces = make().spaces
    network = Network(hidden=(8,), history=length)
    return Policy(Controller.create(np.random.default_rng(0), spaces, network), spaces, network)


def test_the_memory_holds_the_latest_changes_and_the_applied_actions():
    policy = with_history(3)
    observations = np.random.default_rng(0).uniform(-1, 1, (6, 4)).astype(np.float32)
    actions = np.array([policy.act(observation) for observation in observations])
    # The actions are between -2 and 2, and the memory has them between -1 and 1.
    expected = [[1], observations[-1], np.diff(observations, axis=0)[:-4:-1].ravel(), actions[:-4:-1].ravel() / 2]
    np.testing.assert_allclose(np.ravel(policy.memory), np.concatenate(expected), atol=1e-6)


def test_reset_forgets_the_history():
    policy = with_history(3)
    first = policy.act([1, 0, 0, 0])
    policy.act([0, 2, 0, 0])
    assert (policy.act([1, 0, 0, 0]) != first).any()
    policy.reset()
    np.testing.assert_array_equal(policy.act([1, 0, 0, 0]), first)


class Echo(gym.Env):
    """Pays for repeating the observation of two steps ago. A policy without state can expect -1/3 a step at best."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = [self.np_random.uniform(-1, 1)] * 3
        return np.float32(self.shown[-1:]), {}

    def step(self, action):
        reward = -((float(action[0]) - self.shown[-3]) ** 2)
        self.shown.append(self.np_random.uniform(-1, 1))
        return np.float32(self.shown[-1:]), reward, False, len(self.shown) == 43, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        (tether.PPO(gamma=0.5), 20_000),
        (tether.ReplayTRPO(gamma=0.5, critic_hidden=[32]), 6000),
        (tether.SAC(gamma=0.5, critic_hidden=[32]), 6000),
        (tether.CMAES(), 40_000),
    ],
)
def test_each_kind_of_algorithm_learns_from_the_history(algorithm, steps):
    run = tether.train(Echo, algorithm, network=Network(history=2), steps=steps, eval_episodes=20, progress=False)
    assert run.evaluation.mean_return / 40 > -0.1


def chosen_history(env, capsys, **settings):
    run = tether.train(env, tether.CMAES(), steps=30_000, eval_episodes=0, callback=lambda _: True, **settings)
    return run.policy.network.history, capsys.readouterr().err


@pytest.mark.parametrize("delay", [2, 9])
def test_a_dead_time_is_noticed_announced_and_covered(delay, capsys):
    history, announcement = chosen_history(Lag, capsys, env_args={"delay": delay}, progress=True)
    assert delay < history < 2 * delay + 8
    assert f"history of {history} steps" in announcement


def test_a_history_of_0_forces_a_policy_without_state(capsys):
    assert chosen_history(Lag, capsys, network=Network(history=0))[0] == 0


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", lambda: Lag(delay=0)])
def test_a_plant_that_shows_its_whole_state_gets_no_history(env, capsys):
    assert chosen_history(env, capsys)[0] == 0
