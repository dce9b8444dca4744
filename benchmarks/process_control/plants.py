"""Process plants, each with one of the difficulties that control engineers meet. This file uses nothing of Tether's.

An episode has one step of the set-points, and later one step of an unmeasured load. The reward is minus the absolute
error. The info has `overshoot`, of the true value, and `travel`, the sum of the actuators' moves.
"""

import contextlib
import io
import math
import random
from collections import deque

import gymnasium as gym
import numpy as np


class Process(gym.Env):
    """The scenario that all the plants share. A subclass sets the attributes, and defines `settle` and `advance`.

    The observation is the measurements, then the set-points, and then whatever `also_observed` gives.
    `script(time)` gives (set-points, load) in place of the random steps.
    """

    length = 200  # of an episode, in steps
    actuators = ((0.0, 100.0),)
    set_point_ranges = ((0.0, 1.0),)
    load_size = 1.0  # the load steps from 0 to a value within this of 0
    noise = 0.0
    delay = 0  # of the actuators, in steps
    shows_actuators = True

    def __init__(self, length=None, script=None):
        self.length = length or self.length
        self.script = script
        low, high = np.array(self.actuators, np.float32).T
        self.action_space = gym.spaces.Box(low, high)
        observation, _ = self.reset(seed=0)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, observation.shape)

    def settle(self, set_points):
        """Put the plant in its first state. Return the controlled values and the actuators' positions."""
        raise NotImplementedError

    def advance(self, inputs, load):
        """Simulate one step, and return the controlled values."""
        raise NotImplementedError

    def has_failed(self):
        return False

    def also_observed(self):
        return self.position if self.shows_actuators else []

    def measure(self):
        return self.values + self.noise * self.np_random.standard_normal(len(self.values))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        low, high = np.array(self.set_point_ranges).T
        self.levels = self.np_random.uniform(low, high, (2, len(low)))
        self.set_point_time = int(self.np_random.uniform(0.03, 0.2) * type(self).length)
        self.load_time = int(self.np_random.uniform(0.5, 0.7) * type(self).length)
        self.load = self.np_random.uniform(-1, 1) * self.load_size
        self.time = 0
        self.set_points, _ = self._conditions()
        self.values, self.position = (np.array(part, float) for part in self.settle(self.set_points))
        self.direction = np.zeros(len(low))
        self.pipe = deque([self.position] * self.delay)
        return self._observe(), {}

    def step(self, action):
        position = np.minimum(np.maximum(action, self.action_space.low), self.action_space.high).astype(float)
        travel = np.abs(position - self.position).sum()
        self.position = position
        self.pipe.append(position)
        _, load = self._conditions()
        self.values = np.array(self.advance(self.pipe.popleft(), load))
        error = self.set_points - self.values
        info = {"travel": travel, "overshoot": max(0.0, (-error * self.direction).max()), "error": error}
        reward = -np.abs(error).sum()

        self.time += 1
        failed = self.has_failed()
        if failed:
            reward *= 1 + self.length - self.time
        set_points, _ = self._conditions()
        if (set_points != self.set_points).any():
            self.set_points = set_points
            self.direction = np.sign(set_points - self.values)
        return self._observe(), reward, failed, self.time >= self.length, info

    def _conditions(self):
        if self.script:
            return self.script(self.time)
        return self.levels[int(self.time >= self.set_point_time)], self.load * (self.time >= self.load_time)

    def _observe(self):
        return np.concatenate([self.measure(), self.set_points, self.also_observed()], dtype=np.float32)


def _lagged(value, target, time_constant):
    """One step of a first-order lag, whose time constant is in steps."""
    return value + (1 - math.exp(-1 / time_constant)) * (target - value)


class PaperMachine(Process):
    """Long dead time. A stock valve sets the sheet's basis weight (g/m²), which a scanner measures far downstream."""

    length = 400
    set_point_ranges = ((70.0, 90.0),)
    load_size = 4.0
    noise = 0.15
    delay = 24

    def settle(self, set_points):
        self.weight = set_points[0]
        return [self.weight], [(self.weight - 20) / 1.2]

    def advance(self, inputs, load):
        self.weight = _lagged(self.weight, 20 + 1.2 * inputs[0] + load, 6)
        return [self.weight]


class SurgeTank(Process):
    """An integrator. A higher speed of the outlet pump lowers the level (m). The pump's speed is not observed."""

    set_point_ranges = ((1.5, 2.5),)
    load_size = 8.0
    noise = 0.004
    delay = 3
    shows_actuators = False

    def settle(self, set_points):
        self.level = set_points[0]
        self.outflow = 40.0
        return [self.level], [self.outflow]

    def advance(self, inputs, load):
        self.outflow = _lagged(self.outflow, inputs[0], 2)
        self.level = min(max(self.level + 0.002 * (40 + load - self.outflow), 0), 4)
        return [self.level]


class UnstableReactor(Process):
    """An unstable plant: pcgym's stirred tank, held at its middle steady state by its jacket (K). A step is 1.2 s."""

    actuators = ((270.0, 330.0),)
    set_point_ranges = ((346.0, 354.0),)
    load_size = 4.0  # of the feed's temperature
    noise = 0.03
    delay = 1

    def __init__(self, **arguments):
        from pcgym.model_classes import cstr

        self.model = cstr(int_method="casadi")
        super().__init__(**arguments)

    def settle(self, set_points):
        model = self.model
        rate = model.k0 * math.exp(-model.EA_over_R / set_points[0])
        self.state = np.array([1 / (1 + rate), set_points[0]])
        _, heating = model(self.state, np.array([set_points[0], 350.0, 1.0]))
        return [set_points[0]], [set_points[0] - heating * model.rho * model.C * model.V / model.UA]

    def advance(self, inputs, load):
        held = np.array([inputs[0], 350 + load, 1.0])
        halfway = self.state + 0.01 * np.array(self.model(self.state, held))
        self.state = self.state + 0.02 * np.array(self.model(halfway, held))
        return [self.state[1]]

    def has_failed(self):
        return not 325 < self.state[1] < 375


class FourTanks(Process):
    """Coupled loops: pcgym's quadruple tank (Johansson 2000), with levels in cm and pumps in volts. A step is 5 s."""

    actuators = ((0.0, 15.0), (0.0, 15.0))
    set_point_ranges = ((17.0, 21.0), (25.0, 29.0))
    load_size = 1.0  # in volts at the first pump
    noise = 0.03

    def __init__(self, **arguments):
        from pcgym.model_classes import four_tank

        self.model = four_tank(int_method="casadi", gamma_1=0.7, gamma_2=0.6)
        super().__init__(**arguments)

    def settle(self, set_points):
        model = self.model
        outflows = np.array([model.a1, model.a2]) * np.sqrt(2 * model.g * set_points / 100)
        shares = np.array([[model.gamma_1, 1 - model.gamma_2], [1 - model.gamma_1, model.gamma_2]])
        flows = np.linalg.solve(shares, outflows)
        upper_flows = np.array([shares[0, 1] * flows[1], shares[1, 0] * flows[0]])
        upper_levels = (upper_flows / [model.a3, model.a4]) ** 2 / (2 * model.g)
        self.state = np.concatenate([set_points / 100, upper_levels])
        return set_points, flows / [model.k1, model.k2]

    def advance(self, inputs, load):
        rates = self.model(self.state, [max(inputs[0] + load, 0), inputs[1]])
        self.state = np.maximum(self.state + 5 * np.array(rates), 0)
        return 100 * self.state[:2]


class ConicalTank(Process):
    """A nonlinear gain. The tank's area grows with the square of its level (cm), and a valve fills it."""

    set_point_ranges = ((20.0, 50.0),)
    load_size = 6.0
    noise = 0.08
    delay = 3

    def settle(self, set_points):
        self.level = set_points[0]
        return [self.level], [8 * math.sqrt(self.level)]

    def advance(self, inputs, load):
        area = 3 + 0.012 * self.level**2
        self.level = min(max(self.level + (inputs[0] + load - 8 * math.sqrt(self.level)) / area, 0), 90)
        return [self.level]


class StickingValve(Process):
    """A flow loop (m³/h) whose valve has static friction, by the two-parameter model of He et al. (2007)."""

    set_point_ranges = ((15.0, 35.0),)
    load_size = 3.0
    noise = 0.08
    delay = 2
    static_friction = 1.5  # in % of the valve's travel
    moving_friction = 1.0

    def settle(self, set_points):
        self.flow = set_points[0]
        self.stem = 2 * self.flow
        return [self.flow], [self.stem]

    def advance(self, inputs, load):
        force = inputs[0] - self.stem
        if abs(force) > self.static_friction:
            self.stem = inputs[0] - math.copysign(self.moving_friction, force)
        self.flow = _lagged(self.flow, self.stem / 2 + load, 5)
        return [self.flow]


class VanDeVusse(Process):
    """Inverse response: the van de Vusse reactor, with the rates of Bequette (2003). A step is 3 s.

    The dilution rate (1/min) sets the product's concentration (mol/l). The load is on the feed's concentration.
    """

    length = 240
    actuators = ((0.1, 1.0),)
    set_point_ranges = ((0.95, 1.12),)
    load_size = 0.5
    noise = 0.001

    def settle(self, set_points):
        rates = np.linspace(0.1, 1.0, 2000)
        feed_left = 3 * (np.sqrt((rates + 5 / 6) ** 2 + 20 / 3 * rates) - rates - 5 / 6)
        products = 5 / 6 * feed_left / (rates + 5 / 3)
        self.reactant = np.interp(set_points[0], products, feed_left)
        self.product = set_points[0]
        return [self.product], [np.interp(set_points[0], products, rates)]

    def advance(self, inputs, load):
        rate = inputs[0]
        for _ in range(2):
            reactant = self.reactant
            self.reactant += 0.025 * (rate * (10 + load - reactant) - 5 / 6 * reactant - reactant**2 / 6)
            self.product += 0.025 * (5 / 6 * reactant - (rate + 5 / 3) * self.product)
        return [self.product]


class WoodBerry(Process):
    """Coupled loops with dead times: the distillation column of Wood and Berry (1973). A step is 1 minute.

    Reflux and steam (lb/min) set the top and bottom compositions (%). The load is on the feed.
    """

    length = 300
    actuators = ((1.45, 2.45), (1.21, 2.21))
    set_point_ranges = ((95.5, 96.5), (0.5, 1.5))
    load_size = 0.2
    noise = 0.01
    # A row for each composition, and a column for the reflux, the steam and the feed.
    gains = np.array([[12.8, -18.9, 3.8], [6.6, -19.4, 4.9]])
    time_constants = np.array([[16.7, 21.0, 14.9], [10.9, 14.4, 13.2]])
    dead_times = np.array([[1, 3, 8], [7, 3, 3]])
    nominal_values = np.array([96.0, 1.0])
    nominal_inputs = np.array([1.95, 1.71])

    def settle(self, set_points):
        deviations = np.append(np.linalg.solve(self.gains[:, :2], set_points - self.nominal_values), 0)
        self.past = np.tile(deviations, (9, 1))
        self.effects = self.gains * deviations
        return set_points, self.nominal_inputs + deviations[:2]

    def advance(self, inputs, load):
        self.past = np.vstack([np.append(inputs - self.nominal_inputs, load), self.past[:-1]])
        delayed = self.past[self.dead_times, np.arange(3)]
        self.effects += (1 - np.exp(-1 / self.time_constants)) * (self.gains * delayed - self.effects)
        return self.nominal_values + self.effects.sum(1)


class HeaterBoard(Process):
    """A slow thermal plant: the simulator of the Temperature Control Lab (the `tclab` package). A step is 5 s.

    It starts cold. Its sensor is quantised, the load is its second heater, and the heater's power is not observed.
    """

    length = 300
    set_point_ranges = ((38.0, 55.0),)
    load_size = 100.0
    shows_actuators = False

    def settle(self, set_points):
        from tclab import TCLabModel

        with contextlib.redirect_stdout(io.StringIO()):
            self.board = TCLabModel(synced=False)
        self.board.tlast = 0.0
        self.board.maxstep = 1.0
        return [self.board.Ta], [0.0]

    def advance(self, inputs, load):
        self.board.Q1(inputs[0])
        self.board.Q2(abs(load))
        self.board.update(5.0 * (self.time + 1))
        return [self.board._T1]

    def measure(self):
        # The board draws its noise from Python's global generator.
        random.seed(int(self.np_random.integers(2**31)))
        return [self.board.T1]
