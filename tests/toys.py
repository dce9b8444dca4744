"""Tiny environments whose right answers are known."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its own step count. Reward 1 and cost 2 on each step; ends after `length`."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=10, ending="terminated", cost=2):
        self.length, self.ending, self.cost, self.seeds = length, ending, cost, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.seeds.append(seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        end = self.time == self.length
        flags = end and self.ending == "terminated", end and self.ending == "truncated"
        return np.float32([self.time]), 1, *flags, {"cost": self.cost}


class Drift(gym.Env):
    """Steer a noisy point to the origin. Episodes vary in length, and all chance comes from the reset seed."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, in_place=False, scale=1.0, offset=0.0, seeded=True):
        self.in_place, self.scale, self.offset, self.seeded = in_place, scale, offset, seeded
        self.shown, self.info = np.zeros(2, np.float32), {}

    def _show(self, cost):
        self.shown[:], self.info["cost"] = self.point + self.offset, cost
        return (self.shown, self.info) if self.in_place else (self.shown.copy(), dict(self.info))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.point, self.left = self.np_random.normal(size=2), self.np_random.integers(5, 30)
        return self._show(0.0)

    def step(self, action):
        self.point, self.left = self.point + 0.3 * action + 0.05 * self.np_random.normal(size=2), self.left - 1
        shown, info = self._show(float(abs(action).sum()))
        return shown, -self.scale * float(np.linalg.norm(self.point)), False, self.left == 0, info


class Bandit(gym.Env):
    """Action 1 earns 1 and costs `cost`; action 0 earns and costs nothing."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=1, cost=1.0):
        self.length, self.cost = length, cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"cost": self.cost * action, "nothing": 0, "always": 1}
        return np.zeros(1, np.float32), float(action), self.time == self.length, False, info


class Anything(gym.Env):
    """Any spaces. Shows samples, insists on legal actions, and pays `reward(action)`."""

    def __init__(self, observation_space=None, action_space=None, reward=None, length=5, mask=None):
        self.observation_space = spaces.Box(-1, 1, (1,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.reward, self.length, self.mask, self.taken = reward, length, mask, []

    def _info(self):
        self.legal = self.mask and self.mask(self)
        return {"action_mask": self.legal} if self.mask else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self._info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        if self.mask and isinstance(self.action_space, spaces.Discrete):
            assert self.legal[action - self.action_space.start], f"{action} is masked"
        self.time += 1
        self.taken.append(action)
        reward = self.reward(action) if self.reward else 0.0
        return self.observation_space.sample(), reward, self.time == self.length, False, self._info()


class Faulty(Counter):
    """Goes wrong at step `at` of its first episode, in a way named by `fault`; given `spared`, not in that process."""

    def __init__(self, fault=None, at=7, value=np.nan, spared=None):
        super().__init__(length=10**6)
        self.fault, self.at, self.value, self.spared = fault, at, value, spared

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        fault = self.fault if self.time == self.at and os.getpid() != self.spared else None
        if fault == "raise":
            raise ZeroDivisionError("the boiler burst")
        if fault == "kill":
            os.kill(os.getpid(), 9)
        if fault == "four":
            return observation, reward, terminated, info
        observation = {"observation": observation * self.value, "shape": np.zeros(3)}.get(fault, observation)
        reward, cost = (self.value if fault == field else 1 for field in ("reward", "cost"))
        return observation, reward, terminated, truncated, {"cost": cost}
