"""Costs and returns are the plant's true ones, whatever wrappers or vectors lie between the plant and Tether."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from vec_envs import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecNormalize

import tether

STATISTICS = SimpleNamespace(mean=np.float32([100]), var=np.float32([400]), count=1000)
HOT = tether.Limit("hot", at_most=0, cost="next_obs[0] > 130")


class Oven(gym.Env):
    """Starts near 100 degrees. Action 1 adds 10 degrees, and the reward of each of 4 steps is the temperature.

    `reused` may name "observation" and "info". The oven then returns that same object from every call.
    """

    observation_space = spaces.Box(0, 200, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, reused=()):
        self.reused = reused
        self.observation = np.zeros(1, np.float32)
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show(self.np_random.uniform(95, 99))

    def step(self, action):
        self.time += 1
        observation, info = self._show(self.observation[0] + 10 * action)
        return observation, float(observation[0]), False, self.time == 4, info

    def _show(self, temperature):
        self.observation[0] = temperature
        self.info["trip"] = float(temperature > 130)
        observation = self.observation if "observation" in self.reused else self.observation.copy()
        return observation, self.info if "info" in self.reused else dict(self.info)


def with_frozen_normalisers(env, wrappers=gym.wrappers):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms = STATISTICS
    env.update_running_mean = False
    env = wrappers.NormalizeReward(env)
    env.return_rms = SimpleNamespace(var=400)
    env.update_running_mean = False
    return env


def ovens(**arguments):
    return [Oven(**arguments) for _ in range(3)]


NORMALISED = {
    "factory": lambda: lambda: with_frozen_normalisers(Oven()),
    "instance under a time limit": lambda: gym.wrappers.TimeLimit(with_frozen_normalisers(Oven()), 4),
    "vector": lambda: with_frozen_normalisers(SyncVectorEnv([Oven] * 3), gym.wrappers.vector),
    "inside a vector": lambda: SyncVectorEnv([lambda: with_frozen_normalisers(Oven())] * 3),
    "baselines": lambda: VecNormalize(DummyVecEnv(ovens()), STATISTICS),
    "wrapped baselines": lambda: VecEnvWrapper(VecNormalize(DummyVecEnv(ovens()), STATISTICS)),
}


@pytest.mark.parametrize("make", NORMALISED.values(), ids=NORMALISED)
def test_costs_and_returns_are_true_and_a_controller_sees_what_the_wrapper_shows(make):
    def heat(observation):
        assert abs(observation[0]) < 2
        return 1

    evaluation = tether.evaluate(heat, make(), limits=[HOT], episodes=6)
    assert evaluation.verdicts["hot"].status == "violated"
    assert evaluation.costs["hot"].tolist() == [1] * 6
    # Four steps at 10, 20, 30 and 40 degrees over the start.
    assert np.all((evaluation.returns > 4 * 95 + 100) & (evaluation.returns < 4 * 99 + 100))


@pytest.mark.slow
def test_a_policy_trained_behind_a_frozen_normaliser_takes_raw_observations():
    behind_normalisers = quick(lambda: with_frozen_normalisers(Oven())).policy
    assert behind_normalisers.digest() == quick(Oven).policy.digest()


def test_a_policy_of_an_earlier_release_is_not_shown_raw_observations_in_place_of_normalised_ones():
    run = Path(__file__).parents[1] / "storage/samples/version-2/replay-trpo-pid"

    def make():
        env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
        env.update_running_mean = False
        return env

    with pytest.raises(tether.TetherError, match=r"give tether.load\(path\).act"):
        tether.evaluate(run, make, limits=[])
    assert len(tether.evaluate(tether.load(run).act, make, episodes=2).returns) == 2


def test_a_wrapper_that_reads_normalised_values_is_refused_by_name():
    env = gym.wrappers.TransformObservation(with_frozen_normalisers(Oven()), lambda obs: np.clip(obs, -1, 1), None)
    with pytest.raises(tether.TetherError, match="TransformObservation works on what NormalizeObservation has"):
        tether.evaluate(lambda _: 1, env)


class Model:
    """A stand-in for a Stable-Baselines3 model, which heats while its input is below `threshold`.

    A threshold of 0.5 is 110 degrees after normalisation. `raw` and `shown` are the last observation of training,
    before and after any normaliser, which a model keeps even when it is loaded from a file.
    """

    env = None

    def __init__(self, threshold, normaliser=None, raw=None, shown=None, off_policy=False):
        self.threshold = threshold
        self.normaliser = normaliser
        self._last_original_obs = None if raw is None else np.float32([[raw]])
        self._last_obs = None if shown is None else np.float32([[shown]])
        if off_policy:
            self.replay_buffer = None

    def get_vec_normalize_env(self):
        return self.normaliser

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return int(observation[0] < self.threshold), None


@pytest.mark.parametrize(
    ("model", "env"),
    [
        (Model(0.5, NORMALISED["baselines"]()), Oven),
        (Model(0.5, NORMALISED["baselines"]()), NORMALISED["factory"]()),
        (Model(0.5, raw=97, shown=0.3), NORMALISED["factory"]()),
        (Model(110, shown=107), Oven),
        (Model(110, raw=107, shown=117, off_policy=True), Oven),
        (Model(110, raw=127, shown=97, off_policy=True), Oven),
    ],
    ids=["live", "live and wrapped", "loaded and wrapped", "raw", "raw off-policy", "raw off-policy after a reset"],
)
def test_a_model_is_shown_what_it_was_trained_on(model, env):
    expected = tether.evaluate(lambda observation: int(observation[0] < 110), Oven, episodes=4).returns
    np.testing.assert_array_equal(tether.evaluate(model, env, episodes=4).returns, expected)


@pytest.mark.parametrize("model", [Model(0.5, raw=97, shown=0.3), Model(0.5, raw=127, shown=1.35, off_policy=True)])
def test_a_loaded_model_without_its_statistics_is_refused(model):
    with pytest.raises(tether.TetherError, match="trained behind VecNormalize"):
        tether.evaluate(model, Oven)


@pytest.mark.parametrize(("reused", "limit"), [("observation", HOT), ("info", tether.Limit("trip", at_most=0))])
def test_a_last_step_that_the_reset_writes_over_is_kept_or_the_verdict_is_withheld(reused, limit):
    def verdict_on(vector):
        return tether.evaluate(lambda _: 1, vector, limits=[limit], episodes=300).verdicts[limit.name]

    assert verdict_on(DummyVecEnv(ovens(reused=[reused]))).status == "violated"
    assert verdict_on(SubprocVecEnv(ovens())).status == "violated"
    verdict = verdict_on(SubprocVecEnv(ovens(reused=[reused])))
    assert verdict.status == "undecided"
    assert "Return a new one each time" in verdict.message


def test_an_environment_that_returns_new_arrays_in_other_processes_gets_its_verdict():
    evaluation = tether.evaluate(lambda _, info: 0, SubprocVecEnv(ovens()), limits=[HOT], episodes=300)
    assert evaluation.verdicts["hot"].status == "met"


def test_both_sides_of_a_comparison_meet_the_same_episodes_of_a_vec_env():
    # A policy plays all the environments at once, and a function plays one at a time.
    policy = quick(Oven).policy
    comparison = tether.evaluate(policy, DummyVecEnv(ovens()), against=policy.act, episodes=12).against
    assert comparison.returns.lower == comparison.returns.upper == 0
