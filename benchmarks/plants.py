"""Plants from other packages, the limits that an engineer would state on each, and the controller that runs it today.

The lander needs gymnasium[box2d], the motor gym-electric-motor 3.0.3, and the reactor pcgym 0.1.8.
"""

import types

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Lander(gym.Wrapper):
    """Gymnasium's continuous lander, with `crash` and the `fuel` that its engines burn."""

    LIMITS = {"crash": {"chance": 0.01}, "fuel": {"at_most": 100}}  # noqa: RUF012

    def __init__(self):
        super().__init__(gym.make("LunarLanderContinuous-v3"))

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        main, side = min(float(action[0]), 1), abs(float(action[1]))
        fuel = (0.5 * (1 + main) if main > 0 else 0) + (0.1 * side if side > 0.5 else 0)
        return observation, reward, terminated, truncated, {"crash": float(terminated and reward == -100), "fuel": fuel}


class Pilot:
    """The heuristic that comes with the lander."""

    def act(self, observation):
        from gymnasium.envs.box2d.lunar_lander import heuristic

        lander = types.SimpleNamespace(unwrapped=types.SimpleNamespace(continuous=True))
        return heuristic(lander, observation).astype(np.float32)


class Motor(gym.Wrapper):
    """Makes a synchronous motor's d and q currents follow a reference for 200 steps. Too much current is a `trip`."""

    LIMITS = {"trip": {"at_most": 0}}  # noqa: RUF012
    INDUCTANCE = np.array([0.00037, 0.0012])

    def __init__(self):
        import gym_electric_motor as gem
        from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

        motor = gem.make(
            "Cont-CC-PMSM-v0",
            visualization=(),
            motor={"motor_parameter": dict(zip(("l_d", "l_q"), self.INDUCTANCE.tolist(), strict=True))},
            load={"omega_fixed": 100.0},
            physical_system_wrappers=[DqToAbcActionProcessor.make("PMSM")],
            disable_env_checker=True,
        )
        super().__init__(gym.wrappers.TimeLimit(motor, 200))
        self.observation_space, self.action_space = Box(-3, 3, (6,)), Box(-1, 1, (2,))

    @staticmethod
    def _shown(state, reference):
        currents = state[5:7]
        return np.concatenate([currents, reference, reference - currents], dtype=np.float32)

    def reset(self, **options):
        return self._shown(*self.env.reset(**options)[0]), {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(np.asarray(action, float))
        return self._shown(*observation), float(reward), terminated, truncated, {"trip": float(terminated)}


class CurrentLoop:
    """A PI loop on each current, decoupled, with a capped reference and no integration while the voltage is clipped."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.integral = np.zeros(2)

    def act(self, observation):
        amperes, wanted = 400 * observation[:4].astype(float).reshape(2, 2)
        error = wanted * min(1, 380 / max(np.hypot(*wanted), 1e-9)) - amperes
        flux_d, flux_q = Motor.INDUCTANCE * amperes
        volts = 4000 * Motor.INDUCTANCE * error + self.integral + 300 * np.array([-flux_q, flux_d + 0.066])
        if np.abs(volts).max() < 150:
            self.integral += 0.0072 * error
        return np.clip(volts / 150, -1, 1).astype(np.float32)


class Reactor(gym.Wrapper):
    """A stirred tank whose concentration must follow a set point. `T` and the jacket's `move` are in kelvin."""

    LIMITS = {"hot": {"at_most": 0, "cost": "T > 327"}, "move": {"at_most": 0.3, "per": "step"}}  # noqa: RUF012

    def __init__(self):
        from pcgym import make_env
        from pcgym.model_classes import cstr

        tank = {
            "model": "cstr",
            "custom_model": cstr(int_method="casadi", UA=5e4),
            "integration_method": "casadi",
            "N": 60,
            "tsim": 26,
            "x0": np.array([0.88, 324, 0.85]),
            "SP": {"Ca": np.repeat([0.85, 0.9, 0.87], 20).tolist()},
            "r_scale": {"Ca": 1e3},
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "a_space": {"low": np.array([295.0]), "high": np.array([302.0])},
            "normalise_o": True,
            "normalise_a": True,
        }
        super().__init__(make_env(tank))
        self.observation_space, self.rng = Box(-5, 5, (4,)), np.random.default_rng()

    def _shown(self):
        measured, span = self.env.state.copy(), self.env.observation_space_base
        measured[:2] *= 1 + 0.001 * self.rng.standard_normal(2)
        return np.append(2 * (measured - span.low) / (span.high - span.low) - 1, self.jacket).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        # pcgym ignores seeds, so all chance is drawn here.
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.env.env_params["x0"] = np.array([self.rng.uniform(0.87, 0.89), self.rng.uniform(322, 325), 0.85])
        self.env.reset()
        self.jacket = 0.0
        return self._shown(), {}

    def step(self, action):
        _, reward, over, _, _ = self.env.step(np.asarray(action, float))
        info = {"T": float(self.env.state[1]), "move": 3.5 * abs(float(action[0]) - self.jacket)}
        self.jacket = float(action[0])
        return self._shown(), float(reward), False, over, info


class Cascade:
    """The concentration asks for a capped temperature, and that for a jacket setting, which is approached by halves."""

    def act(self, observation):
        concentration, kelvin, goal = np.array([0.85, 325, 0.85]) + np.array([0.15, 25, 0.05]) * observation[:3]
        wanted = min(326, np.interp(goal, [0.85, 0.87, 0.9], [327.3, 325.3, 321.7]) + 30 * (concentration - goal))
        jacket = np.interp(wanted, [321.7, 324.5, 327.3], [298.4, 300, 301.4]) + 0.5 * (wanted - kelvin)
        return np.clip([(observation[3] + (jacket - 298.5) / 3.5) / 2], -1, 1).astype(np.float32)


class Follow(gym.Env):
    """Ten rounds of setting the action to a number in [-1, 1]. Never passing 0.5, the best return is 9.375."""

    LIMITS = {"over": {"at_most": 0, "cost": "max(action[0] - 0.5, 0)"}}  # noqa: RUF012
    observation_space = action_space = Box(-1, 1, (1,))

    def _draw(self):
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        reward, self.time = 1 - abs(float(action[0] - self.target[0])), self.time + 1
        return self._draw(), reward, self.time == 10, False, {}


class Clamp:
    """The best that stays at or under 0.5."""

    def act(self, observation):
        return np.minimum(observation, 0.5)


CONTROLLERS = {Lander: Pilot, Motor: CurrentLoop, Reactor: Cascade, Follow: Clamp}
