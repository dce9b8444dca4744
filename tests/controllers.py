"""Controllers for the toy environments, written as a user would, and a plant that needs integral action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def proportional(observation, gain=0.5):
    """A proportional controller for `toys.Drift`."""
    return np.clip(-gain * observation, -1, 1)


def idle(observation):
    return 0


def deadbeat(observation):
    return proportional(observation, 1 / 0.3)


class Loaded(gym.Env):
    """Hold a level at zero for 20 steps, against a load that is not observed. Passing 1.5 is a `spill`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-2, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.load = self.np_random.uniform(-1, 1, 2)
        self.time = 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += 0.3 * (float(action[0]) + self.load)
        self.time += 1
        info = {"spill": float(abs(self.level) > 1.5), "effort": abs(float(action[0]))}
        return np.float32([self.level]), -abs(self.level), False, self.time == 20, info


class PI:
    """A proportional-integral controller for `Loaded`."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.integral = 0.0

    def act(self, observation):
        self.integral += observation[0]
        return np.clip(-observation - 0.3 * self.integral, -2, 4)
