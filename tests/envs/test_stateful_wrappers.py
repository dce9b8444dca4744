"""Wrappers that learn statistics are refused, because the saved policy would lack those statistics."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.utils import RunningMeanStd
from toys import Counter, Drift
from vec_envs import DummyVecEnv, VecNormalize

import tether
from tether.envs.catalogue import adapt


def normalised_drift():
    return NormalizeObservation(Drift())


@pytest.mark.parametrize(
    "make",
    [
        lambda: normalised_drift,
        lambda: lambda: gym.Wrapper(normalised_drift()),
        lambda: SyncVectorEnv([normalised_drift] * 4),
        lambda: AsyncVectorEnv([lambda: NormalizeObservation(gym.make("CartPole-v1"))] * 2, context="spawn"),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Drift] * 4)),
    ],
    ids=["factory", "beneath a wrapper", "inside a vector", "in other processes", "around a vector"],
)
def test_a_wrapper_that_learns_statistics_is_refused_before_training(make, tmp_path):
    env = make()
    with pytest.raises(tether.TetherError, match="Remove NormalizeObservation: Tether standardises"):
        quick(env, out=tmp_path / "run")
    if hasattr(env, "close"):
        env.close()
    assert not (tmp_path / "run").exists()


def test_the_normaliser_of_stable_baselines_is_refused_by_name():
    vector = DummyVecEnv([Counter() for _ in range(4)])
    with pytest.raises(tether.TetherError, match="Remove VecNormalize"):
        quick(VecNormalize(vector, RunningMeanStd(), training=True))


@pytest.mark.filterwarnings("error")
def test_a_normaliser_with_frozen_statistics_is_accepted():
    def make():
        env = normalised_drift()
        env.update_running_mean = False
        return env

    assert quick(make, eval_episodes=2).steps == 256


@pytest.mark.filterwarnings("error")
def test_a_wrapper_that_only_has_the_name_of_a_normaliser_is_accepted():
    class NormalizeObservation(gym.ObservationWrapper):
        def observation(self, observation):
            return observation / 2

    assert quick(lambda: NormalizeObservation(Drift()), eval_episodes=2).steps == 256


def test_a_users_own_running_mean_is_refused():
    class Centre(gym.ObservationWrapper):
        mean = 0.0

        def observation(self, observation):
            self.mean += 0.01 * (observation - self.mean)
            return observation - self.mean

    with pytest.raises(tether.TetherError, match=r"the wrapper Centre .* remembers earlier episodes"):
        quick(lambda: Centre(Drift()), eval_episodes=1)


def test_a_wrapper_that_adds_unseeded_noise_is_reported_and_not_refused():
    class Noisy(gym.ObservationWrapper):
        def observation(self, observation):
            return observation + np.random.default_rng().normal(0, 0.01)

    with contextlib.closing(adapt(lambda: Noisy(Drift()))) as environment:
        (concern,) = environment.concerns()
    assert concern.severity == "fault"
    assert "Draw its noise from self.np_random" in concern.message
