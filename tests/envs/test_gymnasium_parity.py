"""Time limits, bounds and info keys mean what they do in Gymnasium."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.envs.registration import WrapperSpec

import tether
from tether.envs.adapters.envpool import _ENVPOOL_INFO_KEYS
from tether.envs.catalogue import adapt
from tether.envs.gymnasium_spaces import describe, require_match
from tether.envs.seeds import Stream

WRAPPERS = {
    "Skipping-v0": WrapperSpec("MaxAndSkipObservation", "gymnasium.wrappers:MaxAndSkipObservation", {"skip": 4}),
    "Timed-v0": WrapperSpec("TimeAwareObservation", "gymnasium.wrappers:TimeAwareObservation", {}),
}
for name, wrapper in WRAPPERS.items():
    gym.register(name, gym.spec("Pendulum-v1").entry_point, max_episode_steps=200, additional_wrappers=(wrapper,))
PENDULUMS = ["Pendulum-v1", *WRAPPERS]
TIME_LIMIT_ARGUMENTS = [{}, {"max_episode_steps": None}, {"max_episode_steps": 40}, {"max_episode_steps": 500}]
# A longer episode is taken to be endless, and its length is given as None.
MAX_STEPS = 600


def length_in_tether(env, arguments=None, max_episode_steps=None, simulator="gymnasium"):
    batch = adapt(env, arguments, (), simulator, max_episode_steps).open(1)
    batch.reset(0, Stream.PROBE)
    for steps in range(1, MAX_STEPS):
        batch.step(np.zeros((1, 1), np.float32))
        if batch.ended[0]:
            assert not batch.step_buffer.terminated[0]
            return steps
    return None


def length_in_gymnasium(name, arguments):
    env = gym.make(name, **arguments)
    env.reset(seed=0)
    for steps in range(1, MAX_STEPS):
        _, _, _, truncated, _ = env.step(np.zeros(1, np.float32))
        if truncated:
            return steps
    return None


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*itertools.product(PENDULUMS, TIME_LIMIT_ARGUMENTS), ("Pendulum-v1", {"max_episode_steps": -1})],
)
def test_an_episode_lasts_as_long_as_in_gymnasium(name, arguments):
    expected = length_in_gymnasium(name, arguments)
    assert length_in_tether(name, arguments) == expected
    if name == "Pendulum-v1":
        assert length_in_tether(name, arguments, simulator="envpool") == expected


@pytest.mark.parametrize("steps", [30, 500])
def test_max_episode_steps_replaces_the_registered_time_limit(steps):
    for name in PENDULUMS:
        assert length_in_tether(name, max_episode_steps=steps) == steps
    for simulator, argument in itertools.product(["gymnasium", "envpool"], [None, -1]):
        assert length_in_tether("Pendulum-v1", {"max_episode_steps": argument}, steps, simulator) == steps


def test_a_time_limit_that_cannot_be_lifted_gives_a_warning():
    with pytest.warns(UserWarning, match="TimeLimit of its own.*200 steps"):
        assert length_in_tether(lambda: gym.make("Pendulum-v1"), max_episode_steps=500) == 200


@pytest.mark.parametrize("argument", [0, -2, 1.5, "many", float("nan")])
def test_a_time_limit_that_is_not_a_count_of_steps_is_refused(argument):
    with pytest.raises(tether.TetherError, match="max_episode_steps in env_args"):
        length_in_tether("Pendulum-v1", {"max_episode_steps": argument})


@pytest.mark.parametrize("name", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_a_version_1_run_keeps_the_registered_length_that_its_setting_could_not_raise(name, tmp_path, tether_command):
    config = quick(name, max_episode_steps=200, out=tmp_path, steps=64).folder / "config.toml"
    config.write_text(config.read_text().replace("version = 3", "version = 1").replace("= 200", "= 500"))
    with pytest.warns(UserWarning, match="does not lengthen"):
        resumed = tether.resume(tmp_path, steps=1024)
    assert {line["episode_length"] for line in resumed.metrics} == {None, 200}

    def evaluated_length(*flags):
        _, output, _ = tether_command("eval", tmp_path, "--json", "--episodes", 2, *flags)
        return json.loads(output)["mean_length"]

    assert evaluated_length() == 200
    assert evaluated_length("--max-episode-steps", 300) == 300


def test_a_bound_is_the_same_in_either_precision():
    def spaces(bound, dtype):
        return describe(gym.spaces.Discrete(2), gym.spaces.Box(-bound, bound, (2,), dtype))

    require_match(spaces(0.4, np.float32), spaces(0.4, np.float64), "it")
    with pytest.raises(tether.TetherError, match="does not fit"):
        require_match(spaces(0.4, np.float32), spaces(0.4001, np.float64), "it")
    require_match(adapt("Humanoid-v5", simulator="envpool").spaces, adapt("Humanoid-v5").spaces, "it")


@pytest.mark.parametrize("name", _ENVPOOL_INFO_KEYS)
def test_envpool_has_gymnasiums_names_for_the_parts_of_the_reward(name):
    env = gym.make(name)
    env.reset(seed=0)
    *_, info = env.step(env.action_space.sample())
    keys = [key for key in info if "reward" in key]
    costs = [tether.Limit(key, 1).as_cost() for key in keys]
    batch = adapt(name, costs=costs, simulator="envpool").open(1)
    batch.reset(0, Stream.PROBE)
    batch.step(np.full((1, env.action_space.shape[0]), 0.5, np.float32))
    reward, *values = batch.step_buffer.rewards_and_costs[0]
    parts = dict(zip(keys, values, strict=True))
    # Where this key exists, it is a second name for one of the other parts.
    duplicate = parts.pop("forward_reward", None)
    assert sum(parts.values()) == pytest.approx(reward, abs=1e-3)
    assert duplicate in (None, *parts.values())


@pytest.mark.parametrize("cost", [None, "reward_ctrl < 0"])
def test_the_error_for_a_key_that_envpool_lacks_suggests_gymnasium(cost):
    with pytest.raises(tether.TetherError, match=r"(?s)reward_ctrl.*EnvPool.*simulator=\"gymnasium\""):
        quick("Hopper-v5", simulator="envpool", limits=[tether.Limit("reward_ctrl", 1, cost)])


def test_another_error_in_a_cost_does_not_blame_envpools_info():
    limit = tether.Limit("wide", 1, lambda obs, action, info: obs)
    with pytest.raises(tether.TetherError, match="should be one number") as caught:
        quick("CartPole-v1", simulator="envpool", limits=[limit])
    assert "EnvPool's info" not in str(caught.value)
