"""A process with dead time: a tank whose pump acts 3 seconds late, with an uncertain outlet and an unmeasured draw.

`python examples/tank.py` improves on its PI controller.
"""

import jax.numpy as jnp
import numpy as np

import tether


def tank(v):
    return {"level": (v.pump - v.k * jnp.sqrt(jnp.maximum(v.level, 0)) - v.draw) / v.area}


plant = tether.Plant(
    tank,
    dt=1,
    duration=150,
    states={"level": "target"},
    inputs={"pump": (0, 2)},
    initial_inputs={"pump": "k * sqrt(level) + draw"},  # so that each episode starts at rest
    parameters={"area": 4, "k": (0.8, 1.2)},
    signals={"target": tether.Steps(0.5, 1.8, every=50), "draw": tether.Steps(0, 0.3, every=35)},
    observe=["level", "target", "pump"],
    noise={"level": 0.01},
    delay={"pump": 3},
    reward="-abs(level - target)",
    units={"time": "s", "level": "m", "target": "m", "pump": "m³/s"},
)
LIMITS = [tether.Limit("spill", at_most=0, cost="level > 2.2")]


class PI:
    def reset(self):
        self.last_error = 0.0

    def act(self, observation):
        level, target, pump = observation
        error = target - level
        move = 0.55 * (error - self.last_error) + 0.08 * error
        self.last_error = error
        return np.float32([np.clip(pump + move, 0, 2)])


def train(steps=None):
    return tether.train(plant, track={"level": "target"}, start_from=PI, limits=LIMITS, steps=steps)


if __name__ == "__main__":
    print(train().evaluation)
