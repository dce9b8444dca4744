"""A water heater that should hold 60 °C while taps open and close, and the controller that runs it today."""

import numpy as np

import tether


def equations(v):
    passed = 0.2 * (v.element - v.water)
    return {"element": 30 * v.power - passed, "water": 0.2 * passed - v.draw * (v.water - v.inlet)}


Heater = tether.Plant(
    equations,
    dt=1,
    duration=60,
    states={"water": (48, 60), "element": "water"},
    inputs={"power": (0, 1)},  # the share of 15 kW
    parameters={"inlet": 15},
    signals={"draw": tether.Steps(0, 0.07, every=(2, 18))},  # the share of the tank that is drawn in a minute
    outputs={"energy": "0.25 * power"},
    observe=["water", "element", "draw"],
    reward="-abs(water - 60) / 10",
    units={"time": "min", "water": "°C", "element": "°C", "energy": "kWh"},
)


def thermostat(observation):
    """Proportional, and capped so that the element stays cool."""
    return np.float32([np.clip(0.25 + 0.04 * (60 - observation[0]), 0, 0.42)])
