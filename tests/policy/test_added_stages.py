"""Stages that are written here, and nowhere else, are trained with, stored, run by workers and exported."""

import ctypes
import dataclasses
import shutil
import subprocess
from typing import Annotated, ClassVar

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import on_bench, quick
from jax_toys import Walk
from scipy import signal, stats

import tether
from tether.policy.networks import NETWORKS
from tether.policy.pipeline import Stage
from tether.policy.policy import Policy
from tether.settings import Setting, record

SMOOTHING = 0.25
MAX_CHANGE = 0.1


class LowPassFilter(Stage):
    smoothing: jax.Array
    size: int = eqx.field(static=True)

    @property
    def memory_size(self):
        return self.size

    def __call__(self, step, memory):
        (measured,) = step.network_input.parts
        filtered = memory + self.smoothing * (measured - memory)
        return step._replace(network_input=step.network_input._replace(parts=(filtered,))), filtered


class RateLimit(Stage):
    max_change: jax.Array
    size: int = eqx.field(static=True)

    @property
    def memory_size(self):
        return self.size

    def __call__(self, step, memory):
        action = memory + jnp.clip(step.applied_action - memory, -self.max_change, self.max_change)
        return step._replace(applied_action=action), action


@record
class Smooth(tether.Network):
    name: ClassVar[str] = "smooth"

    max_change: Annotated[float, Setting("Largest change of a raw action in a step", above=0)] = MAX_CHANGE

    def input_stages(self, spaces):
        return (LowPassFilter(jnp.float32(SMOOTHING), spaces.observation[0].size),)

    def output_stages(self, spaces):
        return (RateLimit(jnp.float32(self.max_change), spaces.actions.size),)


class Echo(gym.Env):
    """The observation is noise, and the reward is the action that it received."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(0, 3, 2).astype(np.float32), {}

    def step(self, action):
        return self.np_random.normal(0, 3, 2).astype(np.float32), float(action[0]), False, False, {}


@pytest.fixture(autouse=True)
def catalogue(monkeypatch):
    monkeypatch.setitem(NETWORKS, Smooth.name, Smooth)


@pytest.mark.parametrize(("env", "workers"), [(Echo, 1), (Walk, 0)], ids=["in a worker", "in JAX"])
def test_a_rollout_records_the_sampled_action_and_the_one_that_was_applied(env, workers):
    with on_bench(env, tether.A2C(rollout=8), network=Smooth(hidden=(8,)), workers=workers) as bench:
        rollout = jax.device_get(bench.collect(update=3))
        controller = bench.state.controller
    applied = np.zeros_like(rollout.action[0])
    filtered = np.zeros_like(rollout.observation.parts[0][0])
    observation, next_observation, _ = controller.network_inputs(
        rollout.observation, rollout.next_observation, rollout.memory, rollout.action, rollout.applied_action
    )
    for time, starts in enumerate(rollout.starts[..., None]):
        applied = applied * ~starts
        applied = applied + np.clip(np.clip(rollout.action[time], -1, 1) - applied, -MAX_CHANGE, MAX_CHANGE)
        np.testing.assert_allclose(rollout.applied_action[time], applied, atol=1e-6)
        filtered = (1 - SMOOTHING) * filtered * ~starts + SMOOTHING * rollout.observation.parts[0][time]
        np.testing.assert_allclose(observation.parts[0][time], filtered, atol=1e-5)
        next_filtered = (1 - SMOOTHING) * filtered + SMOOTHING * rollout.next_observation.parts[0][time]
        np.testing.assert_allclose(next_observation.parts[0][time], next_filtered, atol=1e-5)
    if env is Echo:
        np.testing.assert_allclose(rollout.rewards_and_costs[..., 0], 5 + 5 * rollout.applied_action[..., 0], atol=1e-5)
    distribution = controller.actor(controller.normaliser(observation))
    expected = stats.norm.logpdf(rollout.action, distribution.mean, np.exp(distribution.log_std)).sum(-1)
    np.testing.assert_allclose(rollout.log_prob, expected, atol=1e-4)
    assert (rollout.policy_version == 3).all()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_policy_file_the_c_and_the_onnx_model_all_have_the_stages(tmp_path):
    algorithm = tether.PPO(rollout=16, epochs=2, learning_rate=0.03)
    quick(Echo, algorithm, network=Smooth(hidden=(8,)), max_episode_steps=16, out=tmp_path / "run")
    policy = tether.load(tmp_path / "run")
    bare_controller = dataclasses.replace(policy.controller, input_stages=(), output_stages=())
    bare = Policy(bare_controller, policy.spaces, policy.network)
    observations = np.random.default_rng(0).normal(0, 10, (20, 2)).astype(np.float32)
    # The action's range is 10 wide, so it starts at 5, and a raw change of 0.1 is one of 0.5.
    expected = [5.0]
    for filtered in signal.lfilter([SMOOTHING], [1, SMOOTHING - 1], observations, axis=0):
        expected.append(np.clip(bare.act(filtered)[0], expected[-1] - 0.5, expected[-1] + 0.5))
    assert 0 < np.isclose(np.abs(np.diff(expected)), 0.5).mean() < 1
    np.testing.assert_allclose([policy.act(row)[0] for row in observations], expected[1:], atol=1e-4)

    tether.export(policy, tmp_path / "policy.c")
    subprocess.run(["cc", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=tmp_path, check=True)
    act = ctypes.CDLL(str(tmp_path / "policy.so")).policy_act
    memory, action = np.zeros(3, np.float32), np.zeros(1, np.float32)
    for row, wanted in zip(observations, expected[1:], strict=True):
        assert act(row.ctypes, memory.ctypes, action.ctypes) == 0
        assert action[0] == pytest.approx(wanted, abs=1e-4)

    runtime = pytest.importorskip("onnxruntime")
    tether.export(policy, tmp_path / "policy.onnx")
    session = runtime.InferenceSession(tmp_path / "policy.onnx")
    memory = np.zeros((1, 3), np.float32)
    for row, wanted in zip(observations, expected[1:], strict=True):
        action, memory = session.run(["action", "next_memory"], {"observation": row[None], "memory": memory})
        assert action[0, 0] == pytest.approx(wanted, abs=1e-4)
