"""Declared bounds and offsets that are far from what matters."""

import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from toys import Anything
from untidy import Cue

import tether
from tether.envs.gymnasium_spaces import describe
from tether.policy.networks.normaliser import Normaliser
from tether.spaces import Observation

BRISK = tether.PPO(rollout=32, epochs=4, learning_rate=0.01, optimiser="adam")


def showing(function, space):
    return lambda: gym.wrappers.TransformObservation(Cue(), function, space)


def normalised(space, seen, given):
    normaliser = Normaliser.create(describe(space, spaces.Discrete(2)), True)
    return jax.jit(lambda: normaliser.updated(Observation((seen,)))(Observation((given,))).parts[0])()


@pytest.mark.parametrize("constant", [0.001, 0, 293.15, -1e6])
def test_a_feature_that_never_varied_cannot_swing_the_policy(constant, tmp_path):
    space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,)), flag=spaces.Discrete(2))
    env = showing(lambda x: {"x": np.float32([x[0], constant]), "flag": 0}, space)
    quick(env, BRISK, out=tmp_path)
    actor, normaliser = (policy := tether.load(tmp_path)).controller.actor, policy.controller.normaliser

    def chances(value, flag):
        return actor(normaliser(Observation((np.float32([1, value]), np.int32(flag))))).probs

    for value, flag in (1.01 * constant + 1e-5, 0), (constant + 1000, 0), (constant, 1):
        np.testing.assert_array_equal(chances(value, flag), chances(constant, 0))


@pytest.mark.parametrize(("size", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e6), (1e-3, 300)])
def test_a_feature_of_any_size_and_offset_is_standardised(size, offset):
    values = np.float32(offset + size * np.tile([[-1], [1]], (8, 1)))
    np.testing.assert_allclose(
        normalised(spaces.Box(-np.inf, np.inf, (1,)), values, values[:2]), [[-1], [1]], atol=0.02
    )


def test_rounding_is_not_taken_for_variation():
    angle = np.linspace(0, 6, 64, dtype=np.float32)[:, None]
    ones = np.hstack([np.sin(angle) ** 2 + np.cos(angle) ** 2, 1e-17 * angle])
    assert np.ptp(ones, axis=0).all() and not normalised(spaces.Box(-9, 9, (2,)), ones, ones + 0.01).any()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((7, 7), np.uint8), ((7, 7, 2), np.float32), ((2, 7, 7), np.uint8), ((3, 7, 7, 2), np.uint8)]
)
def test_each_channel_of_an_image_fills_at_least_half_of_its_range(shape, dtype):
    codes = np.random.default_rng(0).integers(0, 3, (20, *shape))
    axis = {(7, 7): None, (2, 7, 7): 1}.get(shape, -1)
    if axis:
        np.moveaxis(codes, axis, 0)[1] = 100 * np.moveaxis(codes, axis, 0)[1] + 9
    found = np.asarray(normalised(spaces.Box(0, 255, shape, dtype), codes.astype(dtype), codes.astype(dtype)))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, np.where(codes < 3, 127 * codes, codes))


def test_a_board_of_small_codes_is_learned_and_exported_whatever_its_declared_bound(tmp_path):
    def step_buffer(x):
        return np.where(np.arange(49).reshape(7, 7) == (8 if x[0] > 0 else 40), 2, 0).astype(np.uint8)

    rule = tether.PPO(rollout=32, epochs=4, learning_rate=0.001)
    run = quick(showing(step_buffer, spaces.Box(0, 255, (7, 7), np.uint8)), rule, steps=1536, eval_episodes=10)
    assert run.evaluation.mean_return == 10
    tether.export(run.policy, tmp_path / "board.onnx")


def test_variation_that_float32_loses_is_named_by_check_and_train(tether_command, monkeypatch):
    env = showing(lambda x: np.array([1.7e9 + float(x[0])]), spaces.Box(0, np.inf, (1,), np.float64))
    with pytest.warns(UserWarning, match=r"observation\[0\] varies by .* around 1.7e\+09.*Subtract the offset"):
        quick(env, eval_episodes=1)
    monkeypatch.setattr("untidy.Offset", env, raising=False)
    status, out, _ = tether_command("check", "untidy:Offset")
    assert status == 1 and "Subtract the offset" in out


def dial(low, high, reward):
    return lambda: Anything(
        spaces.Box(0, 0, (1,)), spaces.Box(low, high, (1,)), lambda action: reward(float(action[0]))
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (dial(0, 1e4, lambda x: -((x - 2) ** 2)), "times what doing nothing does"),
        (dial(-np.inf, np.inf, lambda x: -abs(x - 500)), "an action has no bounds"),
        (dial(-1000, 1000, lambda x: float(abs(x - 0.3) < 0.1)), "the policy kept action entry 0 between"),
    ],
    ids=["blowing up", "unbounded", "sparse"],
)
def test_a_range_of_actions_that_misleads_is_named(env, message):
    with pytest.warns(UserWarning) as said:
        quick(env, eval_episodes=1)
    assert any(message in str(warning.message) for warning in said)


TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1", TAXI, "Hopper-v5", "toys:Drift"])
def test_a_tidy_environment_raises_no_concern(env, tether_command):
    status, out, _ = tether_command("check", env, "--episodes", 1)
    assert status == 0 and "note:" not in out


@pytest.mark.filterwarnings("error")
def test_a_signal_that_saturates_beside_one_that_does_not_is_no_fault(tether_command, monkeypatch):
    class Heater(Anything):
        def step(self, action):
            return np.float32([action[0], action[0] > 0]), *super().step(action)[1:]

    env = functools.partial(Heater, spaces.Box(0, 100, (2,)), spaces.Box(0, 100, (1,)))
    monkeypatch.setattr("untidy.Heater", env, raising=False)
    assert tether_command("check", "untidy:Heater")[0] == 0


def test_a_value_just_outside_its_space_is_shown_in_full(tether_command, monkeypatch):
    env = showing(lambda x: np.nextafter(np.abs(x), 2, dtype=np.float32), spaces.Box(-1, 1, (1,)))
    monkeypatch.setattr("untidy.Over", env, raising=False)
    assert "is 1.0000001, outside its space's [-1, 1]" in tether_command("check", "untidy:Over")[1]
