"""A steam heat exchanger with dead time, and the PID controller that runs it. One step is 5 seconds."""

from collections import deque

import gymnasium as gym
import numpy as np

STEP_SECONDS = 5.0


class Exchanger(gym.Env):
    """A steam valve (%) sets the outlet temperature (°C). The inlet temperature and the flow are unmeasured loads.

    The observation is [set-point, measured temperature, their difference, last valve position].
    An episode starts at rest, and has one step of the set-point and then one step of the loads.

    Args:
        gain: Multiplies the effect of the steam.
        delay: The dead time, in steps.
        noise: The standard deviation of the measurement.
        length: The number of steps in an episode.
        script: A function from the step's number to (set-point, inlet temperature, flow), in place of the random steps.
    """

    action_space = gym.spaces.Box(0.0, 100.0, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def __init__(self, gain=1.0, delay=7, noise=0.1, length=150, script=None):
        self.gain = gain
        self.delay = int(delay)
        self.noise = noise
        self.length = int(length)
        self.script = script

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        self.time = 0
        self.set_points = random.uniform(52, 68, 2)
        self.set_point_time = random.integers(5, 40)
        self.load_time = random.integers(60, 110)
        inlet = random.uniform(17, 23)
        flow = random.uniform(0.92, 1.08)
        self.loads = [(inlet, flow), (inlet + random.uniform(-3, 3), flow * random.uniform(0.96, 1.04))]

        self.set_point, inlet, flow = self._conditions()
        self.temperature = self.set_point
        self.direction = 0.0
        self.valve = float(np.clip((self.set_point - inlet) * flow / (0.8 * self.gain), 0, 100))
        self.stem = self.valve
        self.pipe = deque([self.valve] * self.delay)
        return self._observe(), {}

    def step(self, action):
        valve = min(max(float(action[0]), 0.0), 100.0)
        travel = abs(valve - self.valve)
        self.valve = valve
        _, inlet, flow = self._conditions()
        self.pipe.append(valve)
        self.stem += (1 - np.exp(-STEP_SECONDS / 8)) * (self.pipe.popleft() - self.stem)
        steady_temperature = inlet + 0.8 * self.gain * self.stem / flow
        self.temperature += (1 - np.exp(-STEP_SECONDS * flow / 60)) * (steady_temperature - self.temperature)
        error = self.set_point - self.temperature
        overshoot = max(0.0, -error * self.direction)
        info = {"T": self.temperature, "error": error, "travel": travel, "overshoot": overshoot}

        self.time += 1
        set_point, _, _ = self._conditions()
        if set_point != self.set_point:
            self.set_point = set_point
            self.direction = np.sign(set_point - self.temperature)
        return self._observe(), -abs(error), False, self.time >= self.length, info

    def _conditions(self):
        if self.script:
            return self.script(self.time)
        return self.set_points[int(self.time >= self.set_point_time)], *self.loads[int(self.time >= self.load_time)]

    def _observe(self):
        measured = self.temperature + self.noise * self.np_random.normal()
        return np.array([self.set_point, measured, self.set_point - measured, self.valve], np.float32)


class PID:
    """A PID controller in velocity form, with a filtered measurement. `ti` and `td` are in seconds."""

    def __init__(self, kp=1.5, ti=75.0, td=10.0):
        self.kp = kp
        self.ti = ti
        self.td = td
        self.reset()

    def reset(self):
        self.filtered = None

    def act(self, observation):
        set_point, measured, _, valve = map(float, observation)
        if self.filtered is None:
            self.filtered = measured
            self.slope = 0.0
            self.last_terms = set_point - measured
        change = 0.6 * (measured - self.filtered)
        self.filtered += change
        self.slope += 0.4 * (change / STEP_SECONDS - self.slope)

        error = set_point - self.filtered
        terms = error - self.td * self.slope  # the proportional and the derivative term
        move = self.kp * (terms - self.last_terms + STEP_SECONDS / self.ti * error)
        self.last_terms = terms
        return np.array([min(max(valve + move, 0.0), 100.0)], np.float32)
