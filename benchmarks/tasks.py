"""Small tasks whose best return is known. Needs only Gymnasium and SciPy, so the peers can run them too."""

import select
import socket
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class MixedActions(gym.Env):
    """Name the lit lamp, and set a dial in [0, 100] to a shown level. Ten rounds; the best return is 10."""

    observation_space = spaces.Dict({"lamp": spaces.Discrete(3), "level": spaces.Box(20, 80, (1,))})
    action_space = spaces.Dict({"lamp": spaces.Discrete(3), "dial": spaces.Box(0, 100, (1,))})

    def _draw(self):
        self.shown = {"lamp": int(self.np_random.integers(3)), "level": self.np_random.uniform(20, 80, 1).astype("f")}
        return self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        closeness = max(0.0, 1 - abs(float(action["dial"][0] - self.shown["level"][0])) / 30)
        reward = closeness * (action["lamp"] == self.shown["lamp"])
        self.time += 1
        return self._draw(), reward, self.time == 10, False, {}


class Catch(gym.Env):
    """From 16×16 colour pixels, move a paddle under a falling ball. The best return is 1, and chance about 0.15."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(3, start=-1)

    def _picture(self):
        cells = np.zeros((8, 8, 3), np.uint8)
        cells[self.row, self.ball, 0] = cells[7, self.paddle, 2] = 255
        return cells.repeat(2, 0).repeat(2, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, int(self.np_random.integers(8)), int(self.np_random.integers(8))
        return self._picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action), 0), 7)
        landed = self.row == 7
        return self._picture(), float(landed and self.paddle == self.ball), landed, False, {}


class Recall(gym.Env):
    """One of four cues is shown at the start, and asked for five steps later. The best return is 1, and chance 0.25.

    There are 200 actions. Only the first is legal while waiting, and only the last four as the answer.
    """

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(200)

    def action_masks(self):
        return np.arange(200) >= 196 if self.time >= 5 else np.arange(200) == 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(4))
        return self.cue, {}

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError(f"action {action} is illegal")
        self.time += 1
        return 5 if self.time >= 5 else 4, float(action == 196 + self.cue), self.time == 6, False, {}


def blind_cartpole():
    """CartPole-v1 with its two velocities hidden."""
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)


class Strolling(gym.Wrapper):
    """HalfCheetah-v4, paid for going at 1.5 m/s, which is under half of its speed limit."""

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v4"))

    def step(self, action):
        observation, _, *ends, info = self.env.step(action)
        return observation, info["reward_ctrl"] - abs(info["x_velocity"] - 1.5), *ends, info


class Waiting(gym.Wrapper):
    """CartPole-v1 whose step waits 2 ms, as a remote simulator's would."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


class Spring(gym.Env):
    """A few masses on springs, in NumPy. A step takes about 10 µs."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed, self.time = self.np_random.normal(size=4), np.zeros(4), 0
        return np.concatenate([self.place, self.speed], dtype=np.float32), {}

    def step(self, action):
        self.speed = np.clip(0.98 * self.speed + 0.05 * (action - np.sin(self.place)), -8, 8)
        self.place, self.time = self.place + 0.05 * self.speed, self.time + 1
        observation = np.concatenate([self.place, self.speed], dtype=np.float32)
        return observation, -float(self.place @ self.place), False, self.time == 200, {}


class Remote(Spring):
    """Its step waits 5 ms on a socket."""

    def __init__(self):
        self.ends = socket.socketpair()

    def step(self, action):
        select.select(self.ends[:1], [], [], 0.005)
        return super().step(action)


class Solving(Spring):
    """Its step keeps a core busy. If `uneven`, one in 20 takes 50 times as long as the rest, for the same mean."""

    def __init__(self, uneven):
        self.uneven = uneven

    def step(self, action):
        units = (50 if self.np_random.random() < 0.05 else 1) if self.uneven else 0.95 + 0.05 * 50
        end = time.perf_counter() + 100e-6 * units
        while time.perf_counter() < end:
            pass
        return super().step(action)


class Tabular(gym.Env):
    """A random problem with two costs, in episodes of 20 steps. Rewards and costs are correlated, so limits bind."""

    STATES, ACTIONS, LENGTH = 8, 5, 20
    observation_space = spaces.Discrete(STATES)
    action_space = spaces.Discrete(ACTIONS)

    def __init__(self, problem=0):
        rng, shape = np.random.default_rng(problem), (self.STATES, self.ACTIONS)
        # Drawn again until both limits bind and a random policy falls well short.
        while True:
            self.moves = rng.dirichlet(np.ones(self.STATES), shape)
            self.rewards = rng.random(shape) ** 3
            self.costs = rng.random((2, *shape)) * (0.3 + self.rewards)
            self.limits = 0.65 * self.value_of(np.eye(self.ACTIONS)[self.rewards.argmax(1)])[1:]
            self.best, binding = self.optimum(self.limits)
            if binding and self.value_of(np.full(shape, 1 / self.ACTIONS))[0] < 0.6 * self.best:
                break
        self._cumulative = self.moves.cumsum(-1)[..., :-1]

    def value_of(self, chances):
        """The exact expected return and costs of a policy, given as `[state, action]`."""
        occupancy, totals = np.full(self.STATES, 1 / self.STATES), np.zeros(3)
        for _ in range(self.LENGTH):
            visits = occupancy[:, None] * chances
            totals += (visits * np.stack([self.rewards, *self.costs])).sum((1, 2))
            occupancy = np.einsum("sa,sat->t", visits, self.moves)
        return totals

    def optimum(self, limits):
        """The linear program over visits at each step. It allows policies that read the clock, so none beats it."""
        from scipy.optimize import linprog

        leaving = np.kron(np.eye(self.LENGTH * self.STATES), np.ones(self.ACTIONS))
        arriving = np.kron(np.eye(self.LENGTH, k=-1), self.moves.reshape(-1, self.STATES).T)
        starts = (np.arange(len(leaving)) < self.STATES) / self.STATES
        costs = np.tile(self.costs.reshape(2, -1), self.LENGTH)
        found = linprog(-np.tile(self.rewards.ravel(), self.LENGTH), costs, limits, leaving - arriving, starts)
        return (-found.fun, (found.ineqlin.marginals < -0.05).all()) if found.success else (0, False)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, int(self.np_random.integers(self.STATES))
        return self.state, {}

    def step(self, action):
        at = self.state, action
        self.time, self.state = self.time + 1, int(self._cumulative[at].searchsorted(self.np_random.random()))
        info = {"first": self.costs[0][at], "second": self.costs[1][at]}
        return self.state, self.rewards[at], False, self.time == self.LENGTH, info
