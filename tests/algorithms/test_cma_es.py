"""The search over whole episodes, on networks. `runs/test_set_points.py` has it on linear laws."""

import gymnasium as gym
import numpy as np
import pytest
from bench import flat
from toys import Drift

import tether


def searched(env, steps, **settings):
    return tether.train(env, tether.CMAES(), steps=steps, progress=False, **settings)


@pytest.mark.parametrize("arguments", [{}, {"scale": 1000.0, "offset": 1000.0}])
def test_it_learns_to_return_home_at_any_scale(arguments):
    evaluation = searched(Drift, 15_000, env_args=arguments).evaluation
    # Standing still has a reward of about -1.3 a step, and heading straight home about -0.2.
    assert evaluation.returns.sum() / evaluation.steps / arguments.get("scale", 1) > -0.5


def test_the_seed_decides_the_weights():
    first, again, other = (
        flat(searched(Drift, 2000, eval_episodes=0, **settings).policy.controller) for settings in ({}, {}, {"seed": 1})
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


class Push(gym.Env):
    """Pays the action, which it also costs, with noise. So the best return is the bound of the limit."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        cost = float(action[0]) + self.np_random.uniform(-0.05, 0.05)
        return np.zeros(1, np.float32), float(action[0]), True, False, {"push": cost}


@pytest.mark.parametrize(("limit", "best"), [({"at_most": 0.4}, 0.4), ({"at_most": 0.4, "of": "peak"}, 0.35)])
def test_it_ends_just_inside_a_limit_that_binds(limit, best):
    evaluation = searched(Push, 3000, limits=[tether.Limit("push", **limit)]).evaluation
    assert evaluation.verdicts["push"].status in ("met", "likely")
    assert best - 0.06 < evaluation.mean_return < best + 0.001


@pytest.mark.slow
def test_it_balances_the_pole():
    assert searched("CartPole-v1", 150_000).evaluation.mean_return > 450


def test_a_large_network_is_refused():
    with pytest.raises(tether.TetherError, match="up to 1,000 weights"):
        searched(Drift, 2000, network=tether.Network(hidden=(64, 64)))
