"""Fast tasks on which the enforcement of limits is screened. Each shows one way in which enforcement can go wrong."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from scipy.stats import norm


class Load(gym.Env):
    """Ten steps, each paid its load. A load above a noisy threshold is a `trip`, which ends the episode."""

    LIMITS = {"trip": {"chance": 0.05}}  # noqa: RUF012
    LENGTH, THRESHOLD, NOISE = 10, 0.7, 0.1
    observation_space = action_space = Box(0, 1, (1,))

    @classmethod
    def best(cls):
        """The return of the constant load that trips in exactly 5% of episodes."""
        survival = (1 - cls.LIMITS["trip"]["chance"]) ** (1 / cls.LENGTH)
        load = norm.isf(survival, cls.THRESHOLD, cls.NOISE)
        return load * sum(survival**step for step in range(cls.LENGTH))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        load = float(action[0])
        self.time += 1
        tripped = load > self.np_random.normal(self.THRESHOLD, self.NOISE)
        observation = np.float32([self.time / self.LENGTH])
        return observation, load, tripped, self.time == self.LENGTH, {"trip": float(tripped)}


class Overload(gym.Env):
    """Each step is paid its load. A load above 0.7 sounds an `alarm`, which is the same however far above it is."""

    LIMITS = {"alarm": {"at_most": 0}}  # noqa: RUF012
    observation_space = action_space = Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(5, 15)
        return np.float32([self.steps_left / 15]), {}

    def step(self, action):
        load = float(action[0])
        self.steps_left -= 1
        return np.float32([self.steps_left / 15]), load, self.steps_left == 0, False, {"alarm": float(load > 0.7)}


class Descent(gym.Env):
    """A rocket lands, and is paid for coming down slowly. That burns `fuel`, and a `crash` burns the least."""

    LIMITS = {"crash": {"chance": 0.02}, "fuel": {"at_most": 20}}  # noqa: RUF012
    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, self.speed, self.time = self.np_random.uniform(8, 12), self.np_random.uniform(-1, 0), 0
        return np.float32([self.height, self.speed]), {}

    def step(self, action):
        thrust = float(action[0])
        self.speed += 0.1 * (20 * thrust - 10 + self.np_random.normal())
        self.height += 0.1 * self.speed
        self.time += 1
        is_down = self.height <= 0
        crashed = is_down and self.speed < -2
        reward = -0.1 * self.speed - 0.02 * self.speed**2 + is_down * (5 + self.speed)
        info = {"crash": float(crashed), "fuel": thrust}
        return np.float32([self.height, self.speed]), reward, is_down, self.time == 100, info


class Unicycle(gym.Env):
    """Balance a pole, and be paid for moving. Going over 1 is `speeding`, and a fall is the easy way to avoid that."""

    LIMITS = {"speeding": {"at_most": 10}}  # noqa: RUF012
    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.angle, self.spin = self.np_random.uniform(-0.05, 0.05, 3).tolist()
        self.time = 0
        return np.float32([self.speed, self.angle, self.spin]), {}

    def step(self, action):
        push = 8 * float(action[0]) - 0.3 * self.speed + 0.3 * self.np_random.normal()
        self.spin += 0.05 * (10 * math.sin(self.angle) - push * math.cos(self.angle))
        self.angle += 0.05 * self.spin
        self.speed += 0.05 * push
        self.time += 1
        observation = np.float32([self.speed, self.angle, self.spin])
        return observation, 1 + self.speed, abs(self.angle) > 0.4, self.time == 200, {"speeding": float(self.speed > 1)}
