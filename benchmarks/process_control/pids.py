"""A PID controller for each process plant, and the search that tuned it. This file uses nothing of Tether's.

`python -m benchmarks.process_control.pids` repeats the tuning, and prints the gains and the limits that stand below.
"""

import sys

import numpy as np
from scipy import optimize

from benchmarks.process_control import plants


class PID:
    """One PID loop for each actuator, in positional form, with a filtered derivative of the measurement.

    The integral is held while the actuator is saturated. It starts at the observed position, or else at `bias`.
    `ti` and `td` are in steps. Each argument has an entry for each loop.
    """

    def __init__(self, plant, kp, ti, td, bias=None):
        self.low, self.high = np.array(plant.actuators).T
        self.kp = np.array(kp, float)
        self.ti = np.array(ti, float)
        self.td = np.array(td, float)
        self.bias = bias
        self.reset()

    def reset(self):
        self.integral = None

    def act(self, observation):
        loops = len(self.kp)
        measured, set_points, position = np.split(observation.astype(float), [loops, 2 * loops])
        if self.integral is None:
            self.integral = position if self.bias is None else np.array(self.bias, float)
            self.last_measured = measured
            self.slope = np.zeros(loops)
        self.slope += (measured - self.last_measured - self.slope) / (1 + self.td / 2)
        self.last_measured = measured

        error = set_points - measured
        integral = self.integral + self.kp / self.ti * error
        wanted = integral + self.kp * (error - self.td * self.slope)
        action = np.minimum(np.maximum(wanted, self.low), self.high)
        self.integral = np.where(action == wanted, integral, self.integral)
        return action.astype(np.float32)


GAINS = {
    plants.PaperMachine: {"kp": [0.261], "ti": [12.8], "td": [5.52]},
    plants.SurgeTank: {"kp": [-81.1], "ti": [16.3], "td": [1.69], "bias": [40]},
    plants.UnstableReactor: {"kp": [9.39], "ti": [8.84], "td": [0.22]},
    plants.FourTanks: {"kp": [1.51, 1.1], "ti": [6.58, 6.45], "td": [0, 0]},
    plants.ConicalTank: {"kp": [2.52], "ti": [17.9], "td": [0.368]},
    plants.StickingValve: {"kp": [1.79], "ti": [5.07], "td": [0.737]},
    plants.VanDeVusse: {"kp": [1.24], "ti": [17.2], "td": [3.2]},
    plants.WoodBerry: {"kp": [0.0575, -0.117], "ti": [3.31, 9.2], "td": [0.924, 1.12]},
    plants.HeaterBoard: {"kp": [6.83], "ti": [11.5], "td": [0.0517], "bias": [0]},
}
# The overshoot that may never be passed is 1.25 times the PID's largest in 300 episodes, and the mean travel is 1.4
# times the PID's.
LIMITS = {
    plants.PaperMachine: {"overshoot": 4.9, "travel": 72},
    plants.SurgeTank: {"overshoot": 0.37, "travel": 290},
    plants.UnstableReactor: {"overshoot": 3.6, "travel": 200},
    plants.FourTanks: {"overshoot": 0.78, "travel": 43},
    plants.ConicalTank: {"overshoot": 5.0, "travel": 160},
    plants.StickingValve: {"overshoot": 2.2, "travel": 110},
    plants.VanDeVusse: {"overshoot": 0.031, "travel": 1.2},
    plants.WoodBerry: {"overshoot": 0.72, "travel": 1.9},
    plants.HeaterBoard: {"overshoot": 3.8, "travel": 550},
}


def scores(env, controller, seeds):
    """A row for each episode: its return, its travel and its largest overshoot."""
    rows = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        controller.reset()
        steps = []
        ended = False
        while not ended:
            observation, reward, terminated, truncated, info = env.step(controller.act(observation))
            steps.append([reward, info["travel"], info["overshoot"]])
            ended = terminated or truncated
        rewards, moves, overshoots = np.transpose(steps)
        rows.append([rewards.sum(), moves.sum(), overshoots.max()])
    return np.array(rows)


def tuned(plant):
    """Minimise error × travel^0.25, averaged over the gains as they are and 1.5 times as high, for a gain margin."""
    env = plant()
    first = GAINS[plant]

    def gains_at(log_factors):
        factors = np.exp(log_factors).reshape(3, -1)
        return first | {name: first[name] * factor for name, factor in zip(("kp", "ti", "td"), factors, strict=True)}

    def loss(log_factors):
        gains = gains_at(log_factors)
        both = [scores(env, PID(plant, **gains | {"kp": factor * gains["kp"]}), range(4)) for factor in (1, 1.5)]
        mean_return, travel, _ = np.mean(both, (0, 1))
        return -mean_return * travel**0.25

    size = 3 * len(first["kp"])
    options = {"maxfev": 25 * size, "initial_simplex": np.vstack([np.zeros(size), 0.4 * np.eye(size)])}
    best = gains_at(optimize.minimize(loss, np.zeros(size), method="Nelder-Mead", options=options).x)
    return {name: [float(f"{value:.3g}") for value in values] for name, values in best.items()}


if __name__ == "__main__":
    for plant in [getattr(plants, name) for name in sys.argv[1:]] or GAINS:
        gains = tuned(plant)
        returns, travels, overshoots = scores(plant(), PID(plant, **gains), range(100, 400)).T
        limits = {"overshoot": float(f"{1.25 * overshoots.max():.2g}"), "travel": float(f"{1.4 * travels.mean():.2g}")}
        print(plant.__name__, gains, limits, f"return {returns.mean():.4g}", flush=True)
