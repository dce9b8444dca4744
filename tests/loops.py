"""A control loop whose behaviour is known in closed form, and controllers for it."""

from collections import deque

import gymnasium as gym
import numpy as np

TRACK = {"obs[0]": "obs[1]"}


class Lag(gym.Env):
    """A first-order lag behind a dead time. It starts at rest, and has a step of the set-point and then of a load.

    The observation is the measurement, the set-point and the valve's position. At rest, the value is `gain * valve`.
    `set_point` and `load` fix the values that are otherwise drawn.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(0.0, 100.0, (1,))

    def __init__(self, gain=0.5, delay=3, pole=0.8, noise=0.02, length=60, set_point=None, load=None):
        self.gain = gain
        self.delay = delay
        self.pole = pole
        self.noise = noise
        self.length = length
        self.fixed_set_point = set_point
        self.fixed_load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.set_point, next_set_point = self.np_random.uniform(20, 30, 2)
        load = self.np_random.uniform(-2, 2)
        self.next_set_point = next_set_point if self.fixed_set_point is None else self.fixed_set_point
        self.load = load if self.fixed_load is None else self.fixed_load
        self.value = self.set_point
        self.valve = self.value / self.gain
        self.pipe = deque([self.valve] * self.delay)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.valve = float(np.clip(action[0], 0, 100))
        self.pipe.append(self.valve)
        steady_value = self.gain * self.pipe.popleft() + self.load * (self.time >= 30)
        self.value += (1 - self.pole) * (steady_value - self.value)
        error = self.set_point - self.value
        self.time += 1
        if self.time == 3:
            self.set_point = self.next_set_point
        info = {"error": error, "gain": self.gain, "delay": self.delay}
        return self._observe(), -abs(error), False, self.time >= self.length, info

    def _observe(self):
        return np.float32([self.value + self.noise * self.np_random.normal(), self.set_point, self.valve])


class PID:
    """The textbook controller in velocity form. The gains are per step."""

    def __init__(self, kp=0.6, ki=0.1, kd=0.0):
        self.kp = kp
        self.ki = ki
        self.kd = kd
        self.reset()

    def reset(self):
        self.errors = None

    def act(self, observation):
        measured, set_point, valve = map(float, observation)
        error = set_point - measured
        last, before_last = self.errors or (error, error)
        self.errors = error, last
        move = self.ki * error + self.kp * (error - last) + self.kd * (error - 2 * last + before_last)
        return np.float32([np.clip(valve + move, 0, 100)])


def closed_loop(env, controller, seed=0):
    """The true errors and the actions of one episode, by a plain Gymnasium loop."""
    observation, _ = env.reset(seed=seed)
    controller.reset()
    errors = []
    actions = []
    truncated = False
    while not truncated:
        action = controller.act(observation)
        observation, _, _, truncated, info = env.step(action)
        errors.append(info["error"])
        actions.append(float(action[0]))
    return np.array(errors), np.array(actions)
