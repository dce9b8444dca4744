"""Small plants of our own for the wide suite: a warehouse, a windy pendulum, coupled tanks and a battery.

Where the best return can be computed, `best()` does it.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class _Timed(gym.Env):
    """Cut off after `LENGTH` steps. A subclass gives `start`, `advance` and `shown`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start()
        return np.float32(self.shown()), {}

    def step(self, action):
        reward = self.advance(np.clip(action, self.action_space.low, self.action_space.high).astype(float))
        self.time += 1
        return np.float32(self.shown()), float(reward), False, self.time == self.LENGTH, {}


class Stock(_Timed):
    """Order each day for a Poisson demand. Orders take three days; a unit costs 1 a day to hold and 9 to owe."""

    LENGTH, DEMAND, DAYS = 100, 20, 3
    observation_space, action_space = Box(-np.inf, np.inf, (DAYS,)), Box(0, 60, (1,))

    def start(self):
        self.held, self.coming = 2.0 * self.DEMAND, [float(self.DEMAND)] * (self.DAYS - 1)

    def advance(self, action):
        arrived, *self.coming = *self.coming, action[0]
        self.held += arrived - self.np_random.poisson(self.DEMAND)
        return -max(self.held, -9 * self.held)

    def shown(self):
        return [self.held, *self.coming]

    @classmethod
    def best(cls):
        """Ordering up to a level is optimal (Karlin and Scarf 1958). The first days' costs cannot be changed."""
        from scipy.stats import poisson

        def cost(level, days):
            return poisson.expect(lambda demand: np.maximum(level - demand, 9 * (demand - level)), (days * cls.DEMAND,))

        first = [cost((2 + min(day, cls.DAYS - 1)) * cls.DEMAND, day) for day in range(1, cls.DAYS + 1)]
        return -sum(first) - (cls.LENGTH - cls.DAYS) * cost(poisson.ppf(0.9, cls.DAYS * cls.DEMAND), cls.DAYS)


class Gusts(gym.Wrapper):
    """Pendulum-v1 with gusts that push it, noisy sensors and a noisy reward."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = Box(-np.inf, np.inf, (3,))

    def step(self, action):
        self.unwrapped.state[1] += 0.1 * self.np_random.standard_normal()
        observation, reward, *rest = self.env.step(action)
        noise = self.np_random.standard_normal(4) * [0.03, 0.03, 0.2, 2]
        return np.float32(observation + noise[:3]), reward + noise[3], *rest


class Tanks(_Timed):
    """Two pumps hold two of four coupled tanks at set levels (Johansson 2000), with the valves set so that each pump
    mostly feeds the other's tank, late. Levels are in cm, and a step is 10 s.
    """

    LENGTH = 100
    AREAS, OUTLETS = np.array([28, 32, 28, 32]), np.array([0.071, 0.057, 0.071, 0.057])
    PUMPS = np.array([[0.43, 0], [0, 0.34], [0, 0.66], [0.57, 0]]) * [3.14, 3.29]
    DRAINS = np.eye(4, k=2) - np.eye(4)
    observation_space, action_space = Box(0, 100, (6,)), Box(0, 6, (2,))

    def _steady(self):
        flows = np.linalg.solve(-self.DRAINS, self.PUMPS @ self.np_random.uniform(2, 4, 2))
        return (flows / self.OUTLETS) ** 2 / 1962

    def start(self):
        self.levels, self.wanted = self._steady(), self._steady()[:2]

    @classmethod
    def moved(cls, levels, volts):
        for _ in range(2):
            flows = cls.OUTLETS * np.sqrt(1962 * levels)
            levels = np.maximum(levels + 5 * (flows @ cls.DRAINS.T + volts @ cls.PUMPS.T) / cls.AREAS, 0)
        return levels

    def advance(self, action):
        self.levels = self.moved(self.levels, action)
        return -np.abs(self.levels[:2] - self.wanted).sum()

    def shown(self):
        return [*self.levels, *self.wanted]


class Battery(_Timed):
    """Buy and sell power, hour by hour for 40 days, at a price that follows the day and wanders. Fast use wears it."""

    LENGTH, CAPACITY, WEAR, MEMORY, SHOCK = 960, 4, 4.0, 0.9, 4.0
    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (1,))

    @staticmethod
    def usual(hour):
        return 50 + 15 * np.sin(hour * np.pi / 12)

    def start(self):
        self.charge = self.unusual = 0.0

    def advance(self, action):
        bought = np.clip(action[0], -self.charge, self.CAPACITY - self.charge)
        cost = (self.usual(self.time) + self.unusual) * bought + self.WEAR * bought**2
        self.charge += bought
        self.unusual = self.MEMORY * self.unusual + self.SHOCK * self.np_random.standard_normal()
        return -cost

    def shown(self):
        angle = self.time * np.pi / 12
        return [self.charge, self.usual(self.time) + self.unusual, np.sin(angle), np.cos(angle)]

    @classmethod
    def best(cls):
        """By dynamic programming on a grid."""
        charges, unusual = np.linspace(0, cls.CAPACITY, 41), np.linspace(-40, 40, 81)
        moves = np.exp(-0.5 * ((unusual - cls.MEMORY * unusual[:, None]) / cls.SHOCK) ** 2)
        bought, value = (charges - charges[:, None])[..., None], np.zeros((41, 81))
        for hour in reversed(range(cls.LENGTH)):
            later = value @ (moves / moves.sum(1, keepdims=True)).T
            gains = later - (cls.usual(hour) + unusual) * bought - cls.WEAR * bought**2
            value = np.where(np.abs(bought) <= 1 + 1e-9, gains, -np.inf).max(1)
        return value[0, 40]
