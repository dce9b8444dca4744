"""A water heater that should hold 60 °C while taps open and close, and the controller that runs it today."""

import gymnasium as gym
import numpy as np


class Heater(gym.Env):
    """A step is a minute, and an episode an hour. The element warms before the water does, and can scorch."""

    # The water and the element in °C, and the share of the tank that is drawn in a minute.
    observation_space = gym.spaces.Box(np.float32([0, 0, 0]), np.float32([250, 400, 0.1]))
    # The share of full power, which is 15 kW.
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, inlet: float = 15.0):
        self.inlet = inlet

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.water = self.element = self.np_random.uniform(48, 60)
        self.draw, self.minutes = self.np_random.uniform(0, 0.07), 0
        return self._seen(), {}

    def step(self, action):
        power, passed = float(action[0]), 0.2 * (self.element - self.water)
        self.element += 30 * power - passed
        self.water += 0.2 * passed - self.draw * (self.water - self.inlet)
        if self.np_random.random() < 0.1:
            self.draw = self.np_random.uniform(0, 0.07)
        self.minutes += 1
        info = {"element": self.element, "energy": 0.25 * power}
        return self._seen(), -abs(self.water - 60) / 10, False, self.minutes == 60, info

    def _seen(self):
        return np.float32([self.water, self.element, self.draw])


def thermostat(observation):
    """Proportional, and capped so that the element stays cool."""
    return np.float32([np.clip(0.25 + 0.04 * (60 - observation[0]), 0, 0.42)])
