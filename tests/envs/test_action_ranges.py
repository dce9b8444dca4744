"""Action ranges that are declared far wider than the range that matters, and valid plants that resemble them."""

import collections
import contextlib
import functools
import re

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from toys import Anything

import tether
from tether.envs.catalogue import adapt


class Lag(gym.Env):
    """A first-order lag that should follow a target.

    Args:
        actuator: `actuator(env, action)` gives the lag's input.
        low: The declared lower bound of the action.
        high: The declared upper bound of the action.
        delay: The dead time, in steps.
        noise: `noise(env)` gives the disturbance of each step.
        penalty: The weight of the squared action in the reward.
        sensor: The highest level that can be measured.
        echo: Whether the observation repeats the action.
    """

    def __init__(self, actuator, low=-100, high=100, delay=0, noise=None, penalty=0.0, sensor=np.inf, echo=False):
        self.action_space = spaces.Box(np.atleast_1d(low).astype(float), np.atleast_1d(high).astype(float), dtype=float)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.actuator = actuator
        self.delay = delay
        self.noise = noise
        self.penalty = penalty
        self.sensor = sensor
        self.echo = echo
        self.own_generator = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform(0.2, 0.8, 2)
        self.position = 0.0
        self.time = 0
        self.pipe = collections.deque([0.0] * self.delay)
        return np.float32([self.level, self.target, 0]), {}

    def step(self, action):
        self.pipe.append(float(np.sum(self.actuator(self, action))))
        disturbance = self.noise(self) if self.noise else 0
        self.level += 0.2 * (self.pipe.popleft() - self.level) + disturbance
        self.time += 1
        reward = -abs(self.level - self.target) - self.penalty * float(action @ action)
        observation = np.float32([min(self.level, self.sensor), self.target, action[0] if self.echo else 0])
        return observation, reward, False, self.time == 60, {}


def clipped(low, high):
    return lambda env, action: np.clip(action, low, high)


def rate_limited(rate):
    def actuator(env, action):
        env.position += np.clip(action[0] - env.position, -rate, rate)
        return env.position / 100

    return actuator


def refusals(make):
    with contextlib.closing(adapt(make)) as environment:
        return [concern.message for concern in environment.concerns() if concern.severity == "refusal"]


UNIT_CLIP = clipped(-1, 1)
# Each case has an actuator, the other arguments of `Lag`, and a part of the expected message.
SATURATING = {
    "clipped": (UNIT_CLIP, {}, "from about -1 to 1 "),
    "ten wide": (UNIT_CLIP, {"low": -10, "high": 10}, "from about -1 to 1 "),
    "very wide": (UNIT_CLIP, {"low": -1e5, "high": 1e5}, "from about -1 to 1 "),
    "narrow": (clipped(-0.02, 0.02), {"low": -1, "high": 1}, "from about -0.02 to 0.02 "),
    "one-sided": (clipped(0, 1), {"low": 0}, "from about 0 to 1 "),
    "off centre": (clipped(40, 43), {"low": 0}, "from about 40 to 43 "),
    "tanh": (lambda env, action: np.tanh(action), {}, "from about -2.3 to 2.3 "),
    "one entry": (UNIT_CLIP, {"low": [-1, -100], "high": [1, 100]}, "action entry 1 is declared from -100 to 100"),
    "dead time": (UNIT_CLIP, {"delay": 25}, "from about -1 to 1 "),
    "charged as given": (UNIT_CLIP, {"penalty": 0.01}, "from about -1 to 1 "),
    "echoed": (UNIT_CLIP, {"echo": True}, "from about -1 to 1 "),
    "own noise": (UNIT_CLIP, {"noise": lambda env: env.own_generator.normal(0, 0.5)}, "from about -1 to 1 "),
    "fresh noise": (
        UNIT_CLIP,
        {"noise": lambda env: np.random.default_rng().normal(0, 0.01)},
        r"from about -(0.[89]\d*|1) to (0.[89]\d*|1) ",
    ),
}


@pytest.mark.parametrize("name", SATURATING)
def test_a_range_that_mostly_saturates_is_refused_with_the_range_that_has_effect(name):
    actuator, options, expected = SATURATING[name]
    (message,) = refusals(functools.partial(Lag, actuator, **options))
    assert re.search(expected, message)
    assert message.count("action entry") == 1


VALID = {
    "valve": (lambda env, action: action / 100, {"low": 0}),
    "quick-opening valve": (lambda env, action: np.sqrt(action / 100), {"low": 0}),
    "rate limit": (rate_limited(1.0), {"low": 0}),
    "slow rate limit": (rate_limited(0.01), {}),
    "rate limit and dead time": (rate_limited(2.0), {"low": 0, "delay": 20}),
    "noisy rate limit": (rate_limited(2.0), {"low": 0, "noise": lambda env: np.random.default_rng().normal(0, 1e-3)}),
    "threshold": (lambda env, action: action > 3, {"low": 0}),
    "dead band": (lambda env, action: np.sign(action) * (abs(action) > 1), {}),
    "inner loop": (lambda env, action: 50 * np.clip(action - env.level, -1, 1) / 10, {"low": 0}),
    "saturating sensor": (lambda env, action: action / 50, {"low": 0, "sensor": 0.1}),
    "half used": (clipped(-50, 50), {}),
    "no effect": (lambda env, action: 0, {}),
}


@pytest.mark.parametrize("name", VALID)
def test_a_plant_that_only_seems_to_saturate_is_not_refused(name):
    actuator, options = VALID[name]
    assert not refusals(functools.partial(Lag, actuator, **options))


def test_train_and_check_both_refuse_a_saturating_range(tmp_path, tether_command, monkeypatch):
    make = functools.partial(Lag, UNIT_CLIP)
    with pytest.raises(tether.TetherError, match="Declare the range that has an effect"):
        quick(SyncVectorEnv([make] * 4), eval_episodes=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr("untidy.Clipped", make, raising=False)
    status, out, _ = tether_command("check", "untidy:Clipped")
    assert status == 1
    assert "from about -1 to 1" in " ".join(out.split())


def one_dial(low, high, reward):
    """Return a factory for an environment with one action from `low` to `high`, whose reward is `reward(value)`."""
    return lambda: Anything(
        spaces.Box(0, 0, (1,)), spaces.Box(low, high, (1,)), lambda action: reward(float(action[0]))
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (one_dial(0, 1e4, lambda value: -((value - 2) ** 2)), "times what doing nothing does"),
        (one_dial(-np.inf, np.inf, lambda value: -abs(value - 500)), "an action has no bounds"),
        (one_dial(-1000, 1000, lambda value: float(abs(value - 0.3) < 0.1)), "the policy kept action entry 0 between"),
    ],
    ids=["heavy penalty at the ends", "unbounded", "sparse"],
)
def test_training_warns_of_a_misleading_action_range(env, message):
    with pytest.warns(UserWarning) as caught:
        quick(env, eval_episodes=1)
    assert any(message in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error")
def test_one_saturating_measurement_beside_a_proportional_one_is_no_fault(tether_command, monkeypatch):
    class Heater(Anything):
        def step(self, action):
            _, reward, terminated, truncated, info = super().step(action)
            return np.float32([action[0], action[0] > 0]), reward, terminated, truncated, info

    env = functools.partial(Heater, spaces.Box(0, 100, (2,)), spaces.Box(0, 100, (1,)))
    monkeypatch.setattr("untidy.Heater", env, raising=False)
    status, _, _ = tether_command("check", "untidy:Heater")
    assert status == 0
