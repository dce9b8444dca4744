"""Draws the README's picture from a run of the demo: `python -m docs.draw_heater RUN`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tether
from examples.heater import Heater, thermostat

SEED = 0


def episode(controller):
    """For each minute of one hour: the water's temperature, the element's, and the power in kW."""
    heater = Heater()
    observation, _ = heater.reset(seed=SEED)
    rows = []
    truncated = False
    while not truncated:
        action = controller(observation)
        observation, _, _, truncated, _ = heater.step(action)
        rows.append([heater.water, heater.element, 15 * action[0]])
    return np.transpose(rows)


def draw(run):
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.6), layout="constrained")
    controllers = [("The thermostat", thermostat, "#8a8f98"), ("Tether's policy", tether.load(run).act, "#1f6feb")]
    for name, controller, colour in controllers:
        for axis, values in zip(axes, episode(controller), strict=True):
            axis.plot(np.arange(1, len(values) + 1), values, color=colour, label=name)
    water, element, _ = axes
    water.axhline(60, color="black", linestyle=":", label="Set-point")
    element.axhline(130, color="#cf222e", linestyle="--", label="Limit")
    for axis, title in zip(axes, ["Water (°C)", "Heating element (°C)", "Power (kW)"], strict=True):
        axis.set(title=title, xlabel="Minutes")
        axis.spines[["top", "right"]].set_visible(False)
    lines = [*water.get_lines(), element.get_lines()[-1]]
    figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(Path(__file__).with_name("heater.png"), dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1])
