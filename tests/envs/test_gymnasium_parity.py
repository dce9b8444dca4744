"""Time limits, bounds and info keys mean what they do in Gymnasium."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.envs.registration import WrapperSpec

import tether
from tether.envs.adapters.envpool import _RENAMED
from tether.envs.catalogue import adapt
from tether.envs.gymnasium_spaces import describe, require_match
from tether.envs.seeds import Stream

WRAPPERS = {
    "Skipping-v0": WrapperSpec("MaxAndSkipObservation", "gymnasium.wrappers:MaxAndSkipObservation", {"skip": 4}),
    "Timed-v0": WrapperSpec("TimeAwareObservation", "gymnasium.wrappers:TimeAwareObservation", {}),
}
PENDULUM = gym.spec("Pendulum-v1").entry_point
for name, wrapper in WRAPPERS.items():
    gym.register(name, PENDULUM, max_episode_steps=200, additional_wrappers=(wrapper,))


def length(env, arguments=None, cap=None, simulator="gymnasium"):
    batch = adapt(env, arguments, (), simulator, cap).open(1)
    batch.reset(0, Stream.PROBE)
    for steps in range(1, 600):
        batch.step(np.zeros((1, 1), np.float32))
        if batch.ended[0]:
            assert not batch.step_buffer.terminated[0]
            return steps
    return None


def in_gymnasium(name, arguments):
    env = gym.make(name, **arguments)
    env.reset(seed=0)
    return next((steps for steps in range(1, 600) if env.step(np.zeros(1, np.float32))[3]), None)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *itertools.product(["Pendulum-v1", *WRAPPERS], [{}, *({"max_episode_steps": x} for x in (None, 40, 500))]),
        ("Pendulum-v1", {"max_episode_steps": -1}),
    ],
)
def test_an_episode_lasts_as_long_as_in_gymnasium(name, arguments):
    assert length(name, arguments) == in_gymnasium(name, arguments)
    if name == "Pendulum-v1":
        assert length(name, arguments, simulator="envpool") == in_gymnasium(name, arguments)


@pytest.mark.parametrize("cap", [30, 500])
def test_the_setting_is_the_length_whatever_is_registered(cap):
    assert {length(name, cap=cap) for name in ["Pendulum-v1", *WRAPPERS]} == {cap}
    for simulator, argument in itertools.product(["gymnasium", "envpool"], [None, -1]):
        assert length("Pendulum-v1", {"max_episode_steps": argument}, cap, simulator) == cap


def test_a_limit_that_cannot_be_lifted_or_is_none_is_named():
    with pytest.warns(UserWarning, match="TimeLimit of its own.*200 steps"):
        assert length(lambda: gym.make("Pendulum-v1"), cap=500) == 200
    for argument in (0, -2, 1.5, "many", float("nan")):
        with pytest.raises(tether.TetherError, match="max_episode_steps in env_args"):
            length("Pendulum-v1", {"max_episode_steps": argument})


@pytest.mark.parametrize("name", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_a_run_from_when_the_setting_only_shortened_keeps_its_episodes(name, tmp_path, tether_command):
    settings = quick(name, max_episode_steps=200, out=tmp_path, steps=64).folder / "config.toml"
    settings.write_text(settings.read_text().replace("version = 3", "version = 1").replace("= 200", "= 500"))
    with pytest.warns(UserWarning, match="does not lengthen"):
        assert {line["episode_length"] for line in tether.resume(tmp_path, steps=1024).metrics} == {None, 200}
    for flags, steps in (((), 200), (("--max-episode-steps", 300), 300)):
        assert (
            json.loads(tether_command("eval", tmp_path, "--json", "--episodes", 2, *flags)[1])["mean_length"] == steps
        )


def test_a_bound_is_the_same_in_either_precision():
    def spaces(bound, dtype):
        return describe(gym.spaces.Discrete(2), gym.spaces.Box(-bound, bound, (2,), dtype))

    require_match(spaces(0.4, np.float32), spaces(0.4, np.float64), "it")
    with pytest.raises(tether.TetherError, match="does not fit"):
        require_match(spaces(0.4, np.float32), spaces(0.4001, np.float64), "it")
    require_match(adapt("Humanoid-v5", simulator="envpool").spaces, adapt("Humanoid-v5").spaces, "it")


@pytest.mark.parametrize("name", _RENAMED)
def test_envpool_has_gymnasiums_names_for_the_parts_of_the_reward(name):
    env = gym.make(name)
    env.reset(seed=0)
    keys = [key for key in env.step(env.action_space.sample())[4] if "reward" in key]
    costs = [tether.Limit(key, 1).as_cost() for key in keys]
    batch = adapt(name, costs=costs, simulator="envpool").open(1)
    batch.reset(0, Stream.PROBE)
    batch.step(np.full((1, env.action_space.shape[0]), 0.5, np.float32))
    reward, *parts = batch.step_buffer.rewards_and_costs[0]
    parts = dict(zip(keys, parts, strict=True))
    forward = parts.pop("forward_reward", None)
    assert sum(parts.values()) == pytest.approx(reward, abs=1e-3) and forward in (None, *parts.values())


@pytest.mark.parametrize("cost", [None, "reward_ctrl < 0"])
def test_a_key_that_envpool_lacks_is_put_down_to_envpool(cost):
    with pytest.raises(tether.TetherError, match=r"(?s)reward_ctrl.*EnvPool.*simulator=\"gymnasium\""):
        quick("Hopper-v5", simulator="envpool", limits=[tether.Limit("reward_ctrl", 1, cost)])
