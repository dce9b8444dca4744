"""Tether follows MuJoCo Playground's conventions. The task is a stand-in, whose every number is known."""

import dataclasses
import sys
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import quick

import tether


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    obs: Any
    reward: Any
    done: Any
    metrics: Any
    info: Any

    replace = dataclasses.replace


@dataclasses.dataclass
class Counting:
    """Step n has reward n. At step `breaks` every number is NaN, which ends the episode if the task `notices`."""

    breaks: int = -1
    notices: bool = True
    action_size = 1
    observation_size = property(lambda self: {"state": (1,), "privileged_state": (2,)})

    def reset(self, key):
        observation = {"state": jnp.zeros(1), "privileged_state": jnp.zeros(2)}
        return State(
            obs=observation,
            reward=jnp.zeros(()),
            done=jnp.zeros(()),
            metrics={"height": jnp.zeros(())},
            info={"count": 0},
        )

    def step(self, state, action):
        state.info["count"] += 1
        broken = state.info["count"] == self.breaks
        count = jnp.where(broken, jnp.nan, state.info["count"])
        state.metrics["height"] = count
        observation = {"state": jnp.full(1, count), "privileged_state": jnp.full(2, count)}
        return state.replace(obs=observation, reward=count, done=1.0 * (broken & self.notices))


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    def load(name, config, overrides):
        return Counting(overrides.get("breaks", -1), overrides.get("notices", True))

    config = SimpleNamespace(episode_length=6, action_repeat=2)
    registry = SimpleNamespace(ALL_ENVS=["Counting"], get_default_config=lambda name: config, load=load)
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry))


def play_episode(**overrides):
    env = tether.Playground("Counting", **overrides)
    key = jax.random.key(0)
    step = jax.jit(env.step)
    _, state = env.reset(key, None)
    rewards = []
    while True:
        _, state, reward, terminated, truncated, info = step(key, state, jnp.zeros(1), None)
        rewards.append(float(reward))
        if terminated or truncated:
            return SimpleNamespace(rewards=rewards, terminated=bool(terminated), last_info=info)


@pytest.mark.parametrize(
    ("overrides", "rewards"), [({}, [1 + 2, 3 + 4, 5 + 6]), ({"action_repeat": 3}, [1 + 2 + 3, 4 + 5 + 6])]
)
def test_an_action_is_repeated_and_the_length_counts_the_tasks_own_steps(overrides, rewards):
    episode = play_episode(**overrides)
    assert episode.rewards == rewards
    assert not episode.terminated


@pytest.mark.parametrize(("breaks", "rewards"), [(3, [3, 0]), (4, [3, 3])])
def test_nan_physics_ends_the_episode_with_the_last_finite_numbers(breaks, rewards):
    episode = play_episode(breaks=breaks)
    assert episode.rewards == rewards
    assert episode.terminated
    assert episode.last_info["height"] == breaks - 1
    assert episode.last_info["final_observation"]["state"][0] == breaks - 1


def test_an_episode_that_ends_on_nan_physics_is_a_failed_one():
    limits = [tether.Limit("high", at_most=0, cost="height > 100")]
    stable = tether.evaluate(lambda _: [0], tether.Playground("Counting"), limits=limits, episodes=300)
    assert stable.verdicts["high"].status == "met"
    assert stable.lost == 0
    broken = tether.evaluate(lambda _: [0], tether.Playground("Counting", breaks=4), limits=limits, episodes=300)
    assert broken.verdicts["high"].status == "undecided"
    assert broken.lost == 300


def test_a_nan_that_does_not_end_the_episode_is_not_hidden():
    assert np.isnan(play_episode(breaks=3, notices=False).rewards[1])


def test_the_policy_acts_without_the_privileged_state():
    run = quick(tether.Playground("Counting", breaks=4), steps=64, eval_episodes=2)
    assert list(run.evaluation.returns) == [6, 6]
    assert run.policy.act({"state": np.ones(1)}).shape == (1,)


def test_a_run_whose_actor_saw_the_privileged_state_can_be_resumed_and_used_as_a_warm_start(tmp_path):
    env_without_hidden_keys = tether.Playground("Counting")
    env_without_hidden_keys.critic_only = ()
    quick(env_without_hidden_keys, steps=64, out=tmp_path)
    resumed = tether.resume(tmp_path, env=tether.Playground("Counting"), steps=128)
    tuned = quick(tether.Playground("Counting"), steps=64, start_from=tmp_path)
    assert resumed.steps == 128
    assert not resumed.policy.network.critic_only
    assert not tuned.policy.network.critic_only
