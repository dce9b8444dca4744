"""An episode in which MuJoCo's physics diverged is an error or a failed episode, and never a clean one."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from vec_envs import DummyVecEnv

import tether

MODEL = "<mujoco><worldbody><body><joint type='slide' axis='1 0 0'/><geom size='1'/></body></worldbody></mujoco>"
SPEED_LIMITS = [tether.Limit("fast", at_most=0, cost="abs(next_obs[0]) > 100")]


class Physics:
    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(MODEL)
        self.data = mujoco.MjData(self.model)


class Sliding(gym.Env):
    """In a fraction of episodes, action 1 on the last of 3 steps applies a force that makes the physics diverge."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, fragile_fraction=1.0):
        self.fragile_fraction = fragile_fraction

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._physics = Physics()
        self.time = 0
        self.fragile = self.np_random.random() < self.fragile_fraction
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        data = self._physics.data
        data.qfrc_applied[0] = 1e20 if action == 1 and self.time == 3 and self.fragile else 0
        mujoco.mj_step(self._physics.model, data)
        return data.qvel.copy(), 0.0, False, self.time == 3, {}


@pytest.fixture(autouse=True)
def log_folder(tmp_path, monkeypatch):
    """MuJoCo writes its log file to the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sliding,
        lambda: SyncVectorEnv([Sliding], autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: DummyVecEnv([Sliding()]),
        pytest.param(lambda: AsyncVectorEnv([Sliding], context="spawn"), marks=pytest.mark.slow),
    ],
    ids=["plain", "vector", "baselines", "processes"],
)
def test_divergence_is_an_error(make):
    env = make()
    assert tether.evaluate(lambda _: 0, env, episodes=3).lengths.tolist() == [3] * 3
    with pytest.raises(tether.TetherError, match="physics diverged"):
        tether.evaluate(lambda _: 1, env, episodes=3)


@pytest.mark.filterwarnings("ignore:an environment failed")
def test_with_replace_failed_a_divergence_is_a_lost_episode():
    evaluation = tether.evaluate(
        lambda _: 1, lambda: Sliding(0.05), limits=SPEED_LIMITS, episodes=300, replace_failed=True
    )
    assert evaluation.lost > 0
    assert evaluation.verdicts["fast"].status == "undecided"


def test_divergence_in_envpool_is_an_error():
    with pytest.raises(tether.TetherError, match="physics diverged"):
        tether.evaluate(
            lambda _: np.zeros(6), "HalfCheetah-v5", simulator="envpool", env_args={"reset_noise_scale": 1e12}
        )


def test_divergence_in_one_of_gymnasiums_mujoco_tasks_is_an_error():
    class Unstable(gym.Wrapper):
        def step(self, action):
            self.unwrapped.data.qvel[:] = 1e12
            return super().step(action)

    with pytest.raises(tether.TetherError, match="physics diverged"):
        tether.evaluate(lambda obs: [0.0], lambda: Unstable(gym.make("InvertedPendulum-v5")), episodes=1)
