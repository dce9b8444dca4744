"""Actions that are declared far wider than the range that has effect, and sound plants that look like them."""

import collections
import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import tether
from tether.envs.catalogue import adapt


class Lag(gym.Env):
    """A first-order lag that should follow a target. `actuator(env, action)` gives its input."""

    def __init__(self, actuator, low=-100, high=100, delay=0, noise=None, penalty=0.0, sensor=np.inf, echo=False):
        self.action_space = spaces.Box(np.atleast_1d(low).astype(float), np.atleast_1d(high).astype(float), dtype=float)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.actuator, self.delay, self.noise = actuator, delay, noise
        self.penalty, self.sensor, self.echo = penalty, sensor, echo
        self.own_generator = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform(0.2, 0.8, 2)
        self.position, self.time = 0.0, 0
        self.pipe = collections.deque([0.0] * self.delay)
        return np.float32([self.level, self.target, 0]), {}

    def step(self, action):
        self.pipe.append(float(np.sum(self.actuator(self, action))))
        self.level += 0.2 * (self.pipe.popleft() - self.level) + (self.noise(self) if self.noise else 0)
        self.time += 1
        reward = -abs(self.level - self.target) - self.penalty * float(action @ action)
        shown = np.float32([min(self.level, self.sensor), self.target, self.echo * action[0]])
        return shown, reward, False, self.time == 60, {}


def clipped(low, high):
    return lambda env, action: np.clip(action, low, high)


def rate_limited(rate):
    def actuator(env, action):
        env.position += np.clip(action[0] - env.position, -rate, rate)
        return env.position / 100

    return actuator


def refusals(make):
    with contextlib.closing(adapt(make)) as environment:
        return [concern.words for concern in environment.concerns() if concern.weight == "refusal"]


UNIT = clipped(-1, 1)
SATURATING = {
    "clipped": (UNIT, {}, "from about -1 to 1 "),
    "ten wide": (UNIT, {"low": -10, "high": 10}, "from about -1 to 1 "),
    "very wide": (UNIT, {"low": -1e5, "high": 1e5}, "from about -1 to 1 "),
    "narrow": (clipped(-0.02, 0.02), {"low": -1, "high": 1}, "from about -0.02 to 0.02 "),
    "one-sided": (clipped(0, 1), {"low": 0}, "from about 0 to 1 "),
    "off centre": (clipped(40, 43), {"low": 0}, "from about 40 to 43 "),
    "tanh": (lambda env, action: np.tanh(action), {}, "from about -2.3 to 2.3 "),
    "one entry": (UNIT, {"low": [-1, -100], "high": [1, 100]}, "action entry 1 is declared from -100 to 100"),
    "dead time": (UNIT, {"delay": 25}, "from about -1 to 1 "),
    "charged as given": (UNIT, {"penalty": 0.01}, "from about -1 to 1 "),
    "echoed": (UNIT, {"echo": True}, "from about -1 to 1 "),
    "own noise": (UNIT, {"noise": lambda env: env.own_generator.normal(0, 0.5)}, "from about -1 to 1 "),
    "fresh noise": (UNIT, {"noise": lambda env: np.random.default_rng().normal(0, 0.01)}, "from about -0.9"),
}


@pytest.mark.parametrize("name", SATURATING)
def test_a_range_that_mostly_saturates_is_refused_with_the_range_that_has_effect(name):
    actuator, options, words = SATURATING[name]
    (found,) = refusals(functools.partial(Lag, actuator, **options))
    assert words in found and found.count("action entry") == 1


SOUND = {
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


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_plant_is_not_refused(name):
    actuator, options = SOUND[name]
    assert not refusals(functools.partial(Lag, actuator, **options))


def test_training_stops_before_it_starts_and_check_agrees(tmp_path, tether_command, monkeypatch):
    make = functools.partial(Lag, UNIT)
    with pytest.raises(tether.TetherError, match="Declare the range that has an effect"):
        quick(SyncVectorEnv([make] * 4), eval_episodes=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr("untidy.Clipped", make, raising=False)
    status, out, _ = tether_command("check", "untidy:Clipped")
    assert status == 1 and "from about -1 to 1" in " ".join(out.split())
