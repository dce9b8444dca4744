"""The plants of the comparison with MPC. Each is written once, for a maths module `m`: `jax.numpy` or `casadi`.

The first four were used to tune ModelGradient. Those in `SET_ASIDE` were first run once its defaults were fixed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import jax.numpy as jnp
import numpy as np

import tether
from benchmarks.plants import Reactor

SEEDS = range(5)
# In the test of robustness, each uncertain parameter is drawn within this share of its nominal value.
SPREAD = 0.2


@dataclass(frozen=True)
class Case:
    """A plant, its limits and its MPC.

    Attributes:
        rates: Gives the states' derivatives, from `v` and `m`.
        cost: The cost of a step, as an expression. It may read the move of each input, as `pump_move`.
        keywords: The other keywords of the `Plant`.
        bounds: For each limit of never, the quantity that must stay at or under 0, as an expression.
        uncertain: The parameters that are drawn within 20% in the test of robustness.
        horizon: The steps that MPC looks ahead.
        back_offs: How far inside each bound MPC aims, so that noise does not take it over.
        other_limits: Limits on means, which MPC keeps through `move_weight`.
    """

    rates: Callable
    cost: str
    keywords: dict
    bounds: dict[str, str]
    uncertain: tuple[str, ...]
    horizon: int
    back_offs: dict[str, float]
    other_limits: tuple = ()
    move_weight: float = 0.0

    def plant(self, spread=0.0):
        parameters = dict(self.keywords["parameters"])
        for name in self.uncertain:
            parameters[name] = tuple(sorted(parameters[name] * np.array([1 - spread, 1 + spread])))
        reward = f"-({self.cost})"
        for index, name in enumerate(self.keywords["inputs"]):
            reward = reward.replace(f"{name}_move", f"(action[{index}] - previous_action[{index}])")
        equations = functools.partial(self.rates, m=jnp)
        return tether.Plant(equations, reward=reward, **self.keywords | {"parameters": parameters})

    @property
    def limits(self):
        never = [tether.Limit(name, at_most=0, cost=f"{bound} > 0") for name, bound in self.bounds.items()]
        return [*never, *self.other_limits]


def reactor(v, m):
    """The stirred tank of PC-Gym (Bloor et al. 2024), with its default parameters. Time is in minutes."""
    reaction = 7.2e10 * m.exp(-8750 / v.T) * v.Ca
    return {"Ca": 1 - v.Ca - reaction, "T": 350 - v.T + 5e4 / 239 * reaction + v.UA / 23_900 * (v.jacket - v.T)}


class PcgymReactor(gym.Wrapper):
    """PC-Gym's own simulation of the reactor, in the units of the plant here."""

    _CENTRES = np.array([0.85, 325, 0.85, 298.5], np.float32)
    _HALF_RANGES = np.array([0.15, 25, 0.05, 3.5], np.float32)

    def __init__(self):
        super().__init__(Reactor())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = gym.spaces.Box(295, 302, (1,))

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        return self._CENTRES + self._HALF_RANGES * observation, info

    def step(self, action):
        observation, *results = self.env.step((action - self._CENTRES[-1]) / self._HALF_RANGES[-1])
        return self._CENTRES + self._HALF_RANGES * observation, *results


def four_tanks(v, m):
    """The quadruple tank of Johansson (2000), in its non-minimum-phase setting. Levels are in cm."""
    levels = (v.h1, v.h2, v.h3, v.h4)
    holes = (v.a1, v.a2, 0.071, 0.057)
    q1, q2, q3, q4 = (hole * m.sqrt(2 * 981 * m.fmax(level, 1e-6)) for hole, level in zip(holes, levels, strict=True))
    return {
        "h1": (q3 - q1 + 0.43 * 3.14 * v.v1) / 28,
        "h2": (q4 - q2 + 0.34 * 3.29 * v.v2) / 32,
        "h3": (0.66 * 3.29 * v.v2 - q3) / 28,
        "h4": (0.57 * 3.14 * v.v1 - q4) / 32,
    }


def drive(v, m):
    """The currents of a permanent-magnet synchronous motor, with the parameters of Traue et al. (2020)."""
    return {
        "i_d": (v.u_d - 0.018 * v.i_d + v.speed * v.L_q * v.i_q) / v.L_d,
        "i_q": (v.u_q - 0.018 * v.i_q - v.speed * (v.L_d * v.i_d + 0.066)) / v.L_q,
    }


def cart_pole(v, m):
    """The pendulum on a cart of Barto, Sutton and Anderson (1983), without friction."""
    push = (v.force + v.mass * v.length * v.spin**2 * m.sin(v.angle)) / (v.cart + v.mass)
    inertia = v.length * (4 / 3 - v.mass * m.cos(v.angle) ** 2 / (v.cart + v.mass))
    turning = (9.8 * m.sin(v.angle) - m.cos(v.angle) * push) / inertia
    acceleration = push - v.mass * v.length * turning * m.cos(v.angle) / (v.cart + v.mass)
    return {"x": v.speed, "speed": acceleration, "angle": v.spin, "spin": turning}


def paper_machine(v, m):
    """A headbox and its dryers as two lags behind a dead time, after Astrom and Hagglund (2006). Time is in seconds."""
    return {"flow": (v.gain * v.valve - v.flow) / 4, "weight": (v.flow - v.weight) / v.lag}


def quadrotor(v, m):
    """The twelve states of a quadrotor (Bouabdallah 2007), with a mass of 0.65 kg. Its torques are per unit inertia."""
    lift = v.thrust / v.mass
    sin_roll, cos_roll, sin_yaw, cos_yaw = m.sin(v.roll), m.cos(v.roll), m.sin(v.yaw), m.cos(v.yaw)
    return {
        "x": v.vx,
        "y": v.vy,
        "z": v.vz,
        "vx": lift * (cos_roll * m.sin(v.pitch) * cos_yaw + sin_roll * sin_yaw) - v.drag * v.vx,
        "vy": lift * (cos_roll * m.sin(v.pitch) * sin_yaw - sin_roll * cos_yaw) - v.drag * v.vy,
        "vz": lift * cos_roll * m.cos(v.pitch) - 9.81 - v.drag * v.vz,
        "roll": v.p,
        "pitch": v.q,
        "yaw": v.r,
        "p": v.agility * v.roll_torque - 0.73 * v.q * v.r,
        "q": v.agility * v.pitch_torque + 0.73 * v.p * v.r,
        "r": v.agility * v.yaw_torque,
    }


_REACTOR_DT = 26 / 60
REACTOR_STEPS = 59
_QUADROTOR_STATES = {
    **dict.fromkeys(("x", "y", "z"), (-1, 1)),
    **dict.fromkeys(("vx", "vy", "vz"), (-0.3, 0.3)),
    **dict.fromkeys(("roll", "pitch", "yaw", "p", "q", "r"), (-0.1, 0.1)),
}

CASES = {
    "reactor": Case(
        reactor,
        cost="1000 * (Ca - goal) ** 2",
        keywords={
            "dt": _REACTOR_DT,
            "duration": REACTOR_STEPS * _REACTOR_DT,
            "states": {"Ca": (0.87, 0.89), "T": (322, 325)},
            "inputs": {"jacket": (295, 302)},
            "initial_inputs": {"jacket": 298.5},
            "parameters": {"UA": 5e4},
            "signals": {"goal": np.repeat([0.85, 0.9, 0.87], 20)},
            "observe": ["Ca", "T", "goal", "jacket"],
            "noise": {"Ca": 0.00088, "T": 0.324},
            "delay": {"goal": _REACTOR_DT},  # PC-Gym shows each new set-point one step late
        },
        bounds={"hot": "T - 327"},
        other_limits=(tether.Limit("move", at_most=0.3, per="step", cost="abs(action[0] - previous_action[0])"),),
        uncertain=("UA",),
        horizon=20,
        back_offs={"hot": 0.8},
        move_weight=0.15,
    ),
    "four-tanks": Case(
        four_tanks,
        cost="(h1 - r1) ** 2 + (h2 - r2) ** 2 + 0.1 * (v1_move ** 2 + v2_move ** 2)",
        keywords={
            "dt": 10,
            "duration": 1200,
            "states": {"h1": (11, 14), "h2": (11, 14), "h3": (4, 5.5), "h4": (4, 5.5)},
            "inputs": {"v1": (0, 6), "v2": (0, 6)},
            "initial_inputs": {"v1": 3.15, "v2": 3.15},
            "parameters": {"a1": 0.071, "a2": 0.057},
            "signals": {"r1": tether.Steps(10, 15, every=(300, 900)), "r2": tether.Steps(10, 15, every=(300, 900))},
            "observe": ["h1", "h2", "h3", "h4", "r1", "r2", "v1", "v2"],
            "noise": dict.fromkeys(("h1", "h2", "h3", "h4"), 0.02),
        },
        bounds={"spill3": "h3 - 8", "spill4": "h4 - 8"},
        uncertain=("a1", "a2"),
        horizon=60,
        back_offs={"spill3": 0.08, "spill4": 0.08},
    ),
    "drive": Case(
        drive,
        cost="((i_d - r_d) ** 2 + (i_q - r_q) ** 2) / 1e4",
        keywords={
            "dt": 1e-4,
            "duration": 0.01,
            "states": {"i_d": (-100, 0), "i_q": (-100, 100)},
            "inputs": {"u_d": (-150, 150), "u_q": (-150, 150)},
            "parameters": {"L_d": 0.00037, "L_q": 0.0012, "speed": (0, 400)},
            "signals": {
                "r_d": tether.Steps(-200, 0, every=(0.002, 0.006)),
                "r_q": tether.Steps(-200, 200, every=(0.002, 0.006)),
            },
            "observe": ["i_d", "i_q", "r_d", "r_q", "speed"],
            "noise": {"i_d": 0.5, "i_q": 0.5},
        },
        bounds={"trip": "(i_d ** 2 + i_q ** 2) ** 0.5 - 230"},
        uncertain=("L_d", "L_q"),
        horizon=30,
        back_offs={"trip": 2.5},
    ),
    "cart-pole": Case(
        cart_pole,
        cost="(x - goal) ** 2 + angle ** 2 + 0.001 * force ** 2",
        keywords={
            "dt": 0.04,
            "duration": 8,
            "states": {"x": (-0.5, 0.5), "speed": (-0.2, 0.2), "angle": (-0.1, 0.1), "spin": (-0.2, 0.2)},
            "inputs": {"force": (-10, 10)},
            "parameters": {"cart": 1.0, "mass": 0.1, "length": 0.5},
            "signals": {"goal": tether.Steps(-1, 1, every=(2, 4))},
            "observe": ["x", "speed", "angle", "spin", "goal"],
            "noise": {"x": 0.002, "speed": 0.005, "angle": 0.001, "spin": 0.005},
        },
        bounds={"left": "-1.1 - x", "right": "x - 1.1"},
        uncertain=("cart", "length"),
        horizon=50,
        back_offs={"left": 0.02, "right": 0.02},
    ),
    "paper-machine": Case(
        paper_machine,
        cost="(weight - target) ** 2 + 0.1 * valve_move ** 2",
        keywords={
            "dt": 1,
            "duration": 180,
            "states": {"flow": (0.8, 1.2), "weight": "flow"},
            "inputs": {"valve": (0, 2.5)},
            "initial_inputs": {"valve": "flow / gain"},
            "parameters": {"gain": 1.0, "lag": 10.0},
            "signals": {"target": tether.Steps(0.5, 1.5, every=(40, 80))},
            "observe": ["flow", "weight", "target", "valve"],
            "noise": {"flow": 0.005, "weight": 0.005},
            "delay": {"valve": 8},
        },
        bounds={"flood": "flow - 1.7"},
        uncertain=("gain", "lag"),
        horizon=40,
        back_offs={"flood": 0.01},
    ),
    "quadrotor": Case(
        quadrotor,
        cost=(
            "x ** 2 + y ** 2 + z ** 2 + yaw ** 2 + 0.05 * (vx ** 2 + vy ** 2 + vz ** 2) + 0.01 * (thrust - 6.38) ** 2"
            " + 0.001 * (roll_torque ** 2 + pitch_torque ** 2 + yaw_torque ** 2)"
        ),
        keywords={
            "dt": 0.05,
            "duration": 4,
            "states": _QUADROTOR_STATES,
            "inputs": {"thrust": (0, 13), **dict.fromkeys(("roll_torque", "pitch_torque", "yaw_torque"), (-15, 15))},
            "initial_inputs": {"thrust": 6.38},
            "parameters": {"mass": 0.65, "drag": 0.1, "agility": 1.0},
            "observe": [*_QUADROTOR_STATES],
            "noise": dict.fromkeys(_QUADROTOR_STATES, 0.002),
        },
        bounds={"tilt": "roll ** 2 + pitch ** 2 - 0.16"},
        uncertain=("mass", "agility"),
        horizon=40,
        back_offs={"tilt": 0.008},
    ),
}
SET_ASIDE = ("paper-machine", "quadrotor")
