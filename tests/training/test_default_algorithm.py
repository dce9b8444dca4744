"""Which algorithm a run gets when it names none."""

import contextlib
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from bench import SMALL, quick
from gymnasium import spaces
from toys import Anything, Drift

import tether
from tether.storage import config

BOX = spaces.Box(-1, 1, (2,))


def chosen_algorithm(observations=BOX, actions=BOX, **table):
    plan = config.to_plan({"env": lambda: Anything(observations, actions), **table})
    with contextlib.closing(plan.environment()) as environment:
        return plan.resolved(environment).algorithm


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"steps": "2k", "envs": 32},
        {"limits": {"effort": {"at_most": 1, "cost": "action[0]"}}},
        {"observations": spaces.Dict({"a": BOX, "b": spaces.Discrete(3)})},
    ],
)
def test_continuous_control_gets_replay_trpo_and_keeps_its_gamma(given):
    algorithm = chosen_algorithm(gamma=0.9, **given)
    assert (algorithm.name, algorithm.gamma) == ("replay-trpo", 0.9)


@pytest.mark.parametrize(
    "given",
    [
        {"actions": spaces.Discrete(3)},
        {"actions": spaces.Tuple([BOX, spaces.Discrete(3)])},
        {"actions": spaces.Box(-np.inf, np.inf, (2,))},
        {"observations": spaces.Box(0, 255, (8, 8, 1), np.uint8)},
        {"observations": spaces.Box(-1, 1, (513,))},
        {"memory": 8},
        {"shared": True},
        {"enforce": "p3o", "limits": {"effort": {"at_most": 1, "cost": "action[0]"}}},
        {"steps": 1999},
        {"envs": 33},
        {"epochs": 3},
        {"epochs": 3, "rollout": 64},
        {"algo": "ppo"},
    ],
)
def test_what_replay_trpo_cannot_do_or_was_not_asked_for_gets_ppo(given):
    assert chosen_algorithm(**given).name == "ppo"


@pytest.mark.parametrize("given", [{"rollout": 64}, {"schedule": "cosine"}, {"entropy_weight": 0.01}])
def test_a_setting_that_both_algorithms_have_goes_to_whichever_is_chosen(given):
    for actions, name in (BOX, "replay-trpo"), (spaces.Discrete(3), "ppo"):
        algorithm = chosen_algorithm(actions=actions, **given)
        assert algorithm.name == name
        assert {key: getattr(algorithm, key) for key in given} == given


def test_a_setting_that_only_replay_trpo_has_never_changes_the_algorithm(tmp_path, tether_command):
    algorithm = chosen_algorithm(max_kl=0.02)
    assert (algorithm.name, algorithm.max_kl) == ("replay-trpo", 0.02)
    for flags, message in [
        ("CartPole-v1 --max-kl 0.02", "max_kl is a setting of replay-trpo, and this run would use ppo"),
        ("Pendulum-v1 --max-kl 0.02 --epochs 3", "max_kl is a setting of replay-trpo, and epochs is one of ppo"),
        ("Pendulum-v1 --critic-pace 2", "critic_pace is a setting of a2c"),
    ]:
        status, _, error = tether_command("train", *flags.split(), "--out", tmp_path / "run")
        assert status == 2
        assert message in error


def test_an_entropy_bonus_that_replay_trpo_would_ignore_gets_a_warning():
    with pytest.warns(UserWarning, match="entropy_weight does nothing for continuous actions"):
        quick(Drift, tether.ReplayTRPO(entropy_weight=0.01, critic_hidden=[4], critic_steps=1, buffer_size=256))


def test_the_size_of_a_vector_environment_counts_in_the_choice():
    for num_envs, name in (4, "replay-trpo"), (33, "ppo"):
        plan = config.to_plan({"env": gym.vector.SyncVectorEnv([Drift] * num_envs)})
        assert plan.resolved(plan.environment()).algorithm.name == name


def stored_algorithm_name(out, **given):
    tether.train("toys:Drift", network=SMALL, workers=0, eval_episodes=0, callback=lambda _: True, out=out, **given)
    return tomllib.loads((out / "config.toml").read_text())["algo"]


@pytest.mark.slow
def test_the_choice_is_stored_and_fine_tuning_keeps_to_the_policys_kind(tmp_path):
    assert stored_algorithm_name(tmp_path / "first") == "replay-trpo"
    assert stored_algorithm_name(tmp_path / "brief", start_from=tmp_path / "first", steps=1000) == "replay-trpo"
    assert stored_algorithm_name(tmp_path / "clipped", start_from=quick(Drift).policy) == "ppo"
