"""Tether never resets an environment twice without a step, because some simulators fail or hang on that."""

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Anything
from untidy import Strict

import tether


class UsersWrapper(gym.Wrapper):
    """A wrapper that does nothing. It is the user's own, so the checks before training make extra resets."""


@pytest.mark.parametrize(
    "make",
    [
        lambda: Strict,
        lambda: lambda: UsersWrapper(Strict()),
        Strict,
        lambda: SyncVectorEnv([Strict] * 3),
        lambda: SyncVectorEnv([Strict] * 3, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
    ids=["class", "wrapped", "instance", "vector", "same step"],
)
def test_a_simulator_is_never_reset_twice_without_a_step(make, monkeypatch):
    monkeypatch.setattr(Strict, "second_resets", 0)
    env = make()
    limits = [tether.Limit("cost", chance=0.2)]
    # The second evaluation finds an instance or a vector as the first one left it.
    for _ in range(2):
        evaluation = tether.evaluate(lambda obs: int(obs[0] > 0), env, limits=limits, against=lambda obs: 0)
        assert evaluation.mean_return == 10
        assert evaluation.verdicts["cost"].status == "met"
    assert Strict.second_resets == 0


def test_the_step_between_two_resets_is_legal_and_changes_no_result():
    env = Anything(action_space=spaces.Discrete(3), mask=lambda env: np.arange(3) == 2, reward=float)
    evaluation = tether.evaluate(lambda obs: 2, env, episodes=3)
    assert evaluation.returns.tolist() == [10] * 3
    # The three episodes themselves have 15 steps.
    assert len(env.taken) > 15


@pytest.mark.slow
def test_a_simulator_that_forbids_two_resets_trains_with_workers_resumes_and_passes_check(tmp_path, tether_command):
    options = {"limits": [tether.Limit("cost", 10.5)], "eval_episodes": 60, "workers": 1}
    tolerant = quick("untidy:Cue", out=tmp_path / "Cue", **options)
    strict = quick("untidy:Strict", out=tmp_path / "Strict", **options)
    np.testing.assert_array_equal(tolerant.evaluation.returns, strict.evaluation.returns)
    resumed = tether.resume(tmp_path / "Strict", steps=512)
    assert resumed.evaluation.verdicts["cost"].status in ("met", "likely")
    status, _, _ = tether_command("check", "untidy:Strict", "--limit", "cost=10.5")
    assert status == 0
