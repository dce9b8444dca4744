"""Observations are scaled by what they really do, however far their declared bounds or their offsets are from that."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from untidy import Cue

import tether
from tether.envs.gymnasium_spaces import describe
from tether.policy.networks.normaliser import Normaliser
from tether.spaces import Observation

FAST_PPO = tether.PPO(rollout=32, epochs=4, learning_rate=0.01, optimiser="adam")


def cue_observed_as(transform, space):
    """Return a factory for a `Cue` whose observation is `transform([-1 or 1])`."""
    return lambda: gym.wrappers.TransformObservation(Cue(), transform, space)


def normalise(values, space, fitted_on):
    normaliser = Normaliser.create(describe(space, spaces.Discrete(2)), True)

    def fit_and_apply():
        fitted = normaliser.updated(Observation((fitted_on,)))
        return fitted(Observation((values,))).parts[0]

    return jax.jit(fit_and_apply)()


@pytest.mark.parametrize("constant", [0.001, 0, 293.15, -1e6])
def test_a_feature_that_never_varied_in_training_has_no_effect_on_the_policy(constant, tmp_path):
    space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,)), flag=spaces.Discrete(2))
    env = cue_observed_as(lambda obs: {"x": np.float32([obs[0], constant]), "flag": 0}, space)
    quick(env, FAST_PPO, out=tmp_path)
    controller = tether.load(tmp_path).controller

    def probabilities(value, flag):
        observation = Observation((np.float32([1, value]), np.int32(flag)))
        return controller.actor(controller.normaliser(observation)).probs

    for value, flag in [(1.01 * constant + 1e-5, 0), (constant + 1000, 0), (constant, 1)]:
        np.testing.assert_array_equal(probabilities(value, flag), probabilities(constant, 0))


@pytest.mark.parametrize(("size", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e6), (1e-3, 300)])
def test_a_feature_of_any_size_and_offset_is_standardised(size, offset):
    values = np.float32(offset + size * np.tile([[-1], [1]], (8, 1)))
    standardised = normalise(values[:2], spaces.Box(-np.inf, np.inf, (1,)), fitted_on=values)
    np.testing.assert_allclose(standardised, [[-1], [1]], atol=0.02)


def test_rounding_is_not_taken_for_variation():
    angle = np.linspace(0, 6, 64, dtype=np.float32)[:, None]
    nearly_constant = np.hstack([np.sin(angle) ** 2 + np.cos(angle) ** 2, 1e-17 * angle])
    assert np.ptp(nearly_constant, axis=0).all()
    assert not normalise(nearly_constant + 0.01, spaces.Box(-9, 9, (2,)), fitted_on=nearly_constant).any()


@pytest.mark.parametrize(
    ("shape", "dtype", "channel_axis"),
    [((7, 7), np.uint8, None), ((7, 7, 2), np.float32, -1), ((2, 7, 7), np.uint8, 1), ((3, 7, 7, 2), np.uint8, -1)],
)
def test_each_channel_of_an_image_fills_at_least_half_of_its_range(shape, dtype, channel_axis):
    pixels = np.random.default_rng(0).integers(0, 3, (20, *shape))
    if channel_axis is not None:
        # The second channel already reaches 209, so it should be left as it is.
        channels = np.moveaxis(pixels, channel_axis, 0)
        channels[1] = 100 * channels[1] + 9
    images = pixels.astype(dtype)
    scaled = np.asarray(normalise(images, spaces.Box(0, 255, shape, dtype), fitted_on=images))
    assert scaled.dtype == dtype
    np.testing.assert_array_equal(scaled, np.where(pixels < 3, 127 * pixels, pixels))


def test_a_grid_of_small_integers_is_learned_and_exported_whatever_its_declared_bound(tmp_path):
    def as_grid(obs):
        marked_cell = 8 if obs[0] > 0 else 40
        return np.where(np.arange(49).reshape(7, 7) == marked_cell, 2, 0).astype(np.uint8)

    env = cue_observed_as(as_grid, spaces.Box(0, 255, (7, 7), np.uint8))
    run = quick(env, tether.PPO(rollout=32, epochs=4, learning_rate=0.001), steps=1536, eval_episodes=10)
    assert run.evaluation.mean_return == 10
    tether.export(run.policy, tmp_path / "grid.onnx")


def test_train_and_check_both_report_variation_that_float32_loses(tether_command, monkeypatch):
    env = cue_observed_as(lambda obs: np.array([1.7e9 + float(obs[0])]), spaces.Box(0, np.inf, (1,), np.float64))
    with pytest.warns(UserWarning, match=r"observation\[0\] varies by .* around 1.7e\+09.*Subtract the offset"):
        quick(env, eval_episodes=1)
    monkeypatch.setattr("untidy.Offset", env, raising=False)
    status, out, _ = tether_command("check", "untidy:Offset")
    assert status == 1
    assert "Subtract the offset" in out


LATEST_TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1", LATEST_TAXI, "Hopper-v5", "toys:Drift"])
def test_check_finds_nothing_wrong_with_a_standard_environment(env, tether_command):
    status, out, _ = tether_command("check", env, "--episodes", 1)
    assert status == 0
    assert "note:" not in out


def test_a_value_just_outside_its_space_is_shown_in_full(tether_command, monkeypatch):
    env = cue_observed_as(lambda obs: np.nextafter(np.abs(obs), 2, dtype=np.float32), spaces.Box(-1, 1, (1,)))
    monkeypatch.setattr("untidy.Over", env, raising=False)
    _, out, _ = tether_command("check", "untidy:Over")
    assert "is 1.0000001, outside its space's [-1, 1]" in out
