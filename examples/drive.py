"""A drive: a DC motor, given as a state-space model, that must follow a speed and never pass 12 A.

`python examples/drive.py` trains a controller from scratch.
"""

import tether

RESISTANCE, INDUCTANCE, FLUX, INERTIA = 1.0, 0.004, 0.1, 0.0004

# The states are the current and the speed, and the inputs are the voltage and the load's torque.
A = [[-RESISTANCE / INDUCTANCE, -FLUX / INDUCTANCE], [FLUX / INERTIA, 0]]
B = [[1 / INDUCTANCE, 0], [0, -1 / INERTIA]]
C = [[1, 0], [0, 1]]
D = [[0, 0], [0, 0]]

plant = tether.Plant.from_state_space(
    (A, B, C, D),
    names={"u[0]": "voltage", "u[1]": "load", "y[0]": "current", "y[1]": "speed"},
    dt=0.002,
    duration=0.24,
    inputs={"voltage": (-24, 24)},
    signals={"target": tether.Steps(-80, 80, every=0.08), "load": tether.Steps(-0.2, 0.2, every=0.05)},
    observe=["speed", "target", "current"],
    noise={"speed": 0.2, "current": 0.05},
    reward="-abs(speed - target) / 100",
    units={"time": "s", "speed": "rad/s", "target": "rad/s", "current": "A", "voltage": "V"},
)
LIMITS = [tether.Limit("trip", at_most=0, cost="abs(current) > 12")]


def train(steps=None):
    return tether.train(plant, limits=LIMITS, steps=steps)


if __name__ == "__main__":
    print(train().evaluation)
