"""Playground's conventions, on a stand-in task whose every number is known."""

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
    """Step n pays n. At step `breaks` all turns NaN, which ends the episode if it `notices`."""

    breaks: int = -1
    notices: bool = True
    action_size = 1
    observation_size = property(lambda self: {"state": (1,), "privileged_state": (2,)})

    def reset(self, key):
        seen = {"state": jnp.zeros(1), "privileged_state": jnp.zeros(2)}
        return State(seen, jnp.zeros(()), jnp.zeros(()), {"height": jnp.zeros(())}, {"count": 0})

    def step(self, state, action):
        state.info["count"] += 1
        broken = state.info["count"] == self.breaks
        state.metrics["height"] = count = jnp.where(broken, jnp.nan, state.info["count"])
        seen = {"state": jnp.full(1, count), "privileged_state": jnp.full(2, count)}
        return state.replace(obs=seen, reward=count, done=1.0 * (broken & self.notices))


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    def load(name, config, overrides):
        return Counting(overrides.get("breaks", -1), overrides.get("notices", True))

    config = SimpleNamespace(episode_length=6, action_repeat=2)
    registry = SimpleNamespace(ALL_ENVS=["Counting"], get_default_config=lambda name: config, load=load)
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry))


def episode(**overrides):
    """Its rewards, whether it terminated, and its last info."""
    env, key, rewards = tether.Playground("Counting", **overrides), jax.random.key(0), []
    state, step = env.reset(key, None)[1], jax.jit(env.step)
    while True:
        _, state, reward, terminated, truncated, info = step(key, state, jnp.zeros(1), None)
        rewards.append(float(reward))
        if terminated or truncated:
            return rewards, bool(terminated), info


def test_an_action_is_repeated_and_the_length_counts_the_tasks_own_steps():
    assert episode()[:2] == ([1 + 2, 3 + 4, 5 + 6], False)
    assert episode(action_repeat=3)[:2] == ([1 + 2 + 3, 4 + 5 + 6], False)


@pytest.mark.parametrize(("breaks", "rewards"), [(3, [3, 0]), (4, [3, 3])])
def test_nan_physics_ends_the_episode_with_the_last_sound_numbers(breaks, rewards):
    paid, terminated, info = episode(breaks=breaks)
    assert (paid, terminated) == (rewards, True)
    assert info["height"] == info["final_observation"]["state"][0] == breaks - 1


def test_an_episode_that_ends_on_nan_physics_is_a_failed_one():
    limits = [tether.Limit("high", at_most=0, cost="height > 100")]
    sound, broken = (
        tether.evaluate(lambda _: [0], tether.Playground("Counting", breaks=breaks), limits=limits, episodes=300)
        for breaks in (-1, 4)
    )
    assert (sound.verdicts["high"].status, sound.lost) == ("met", 0)
    assert (broken.verdicts["high"].status, broken.lost) == ("undecided", 300)


def test_a_nan_that_ends_nothing_is_still_a_fault():
    assert np.isnan(episode(breaks=3, notices=False)[0][1])


def test_the_policy_acts_without_the_privileged_state():
    run = quick(tether.Playground("Counting", breaks=4), steps=64, eval_episodes=2)
    assert list(run.evaluation.returns) == [6, 6]
    assert run.policy.act({"state": np.ones(1)}).shape == (1,)


def test_a_run_whose_actor_saw_the_privileged_state_resumes_and_is_started_from(tmp_path):
    before = tether.Playground("Counting")
    before.critic_only = ()
    quick(before, steps=64, out=tmp_path)
    resumed = tether.resume(tmp_path, env=tether.Playground("Counting"), steps=128)
    tuned = quick(tether.Playground("Counting"), steps=64, start_from=tmp_path)
    assert resumed.steps == 128 and not resumed.policy.network.critic_only and not tuned.policy.network.critic_only
