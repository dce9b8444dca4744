"""Trains one of the examples, and draws an episode of it for the manual: `python -m docs.draw_examples NAME`.

For the heater and the exchanger, also give the folder of the run that the manual shows. The boiler needs its FMU in the
working folder.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

import tether
from examples import boiler, drive, exchanger, heater, tank

_GREY, _BLUE, _RED = "#8a8f98", "#1f6feb", "#cf222e"


class Panel(NamedTuple):
    title: str
    name: str  # a key of the info, or `action`
    set_point: str | float | None = None
    limits: tuple[float, ...] = ()


class Picture(NamedTuple):
    make_plant: Any
    panels: list[Panel]
    time_label: str
    time_step: float
    baseline: tuple[str, Any] | None = None
    train: Any = None
    seed: int = 0


PICTURES = {
    "heater": Picture(
        heater.Heater,
        [
            Panel("Water (°C)", "water", 60),
            Panel("Element (°C)", "element", limits=(130,)),
            Panel("Power, of 15 kW", "action"),
        ],
        "Minutes",
        1,
        baseline=("The thermostat", heater.thermostat),
    ),
    "exchanger": Picture(
        exchanger.Exchanger,
        [Panel("Outlet (°C)", "T", "set_point"), Panel("Steam valve (%)", "action")],
        "Seconds",
        exchanger.STEP_SECONDS,
        baseline=("The PID", exchanger.PID()),
    ),
    "tank": Picture(
        tank.plant,
        [Panel("Level (m)", "level", "target", (2.2,)), Panel("Pump (m³/s)", "action")],
        "Seconds",
        1,
        baseline=("The PI controller", tank.PI()),
        train=tank.train,
    ),
    "drive": Picture(
        drive.plant,
        [
            Panel("Speed (rad/s)", "speed", "target"),
            Panel("Current (A)", "current", limits=(-12, 12)),
            Panel("Voltage (V)", "action"),
        ],
        "Milliseconds",
        2,
        train=drive.train,
    ),
    "boiler": Picture(
        boiler.plant,
        [
            Panel("Supply (°C)", "supply", "target"),
            Panel("Wall (°C)", "wall", limits=(110,)),
            Panel("Firing", "action"),
        ],
        "Seconds",
        10,
        train=boiler.train,
    ),
}


def episode(picture, controller):
    """The info of each step, with its action."""
    plant = picture.make_plant()
    observation, _ = plant.reset(seed=picture.seed)
    getattr(controller, "reset", lambda: None)()
    infos = []
    truncated = False
    while not truncated:
        action = getattr(controller, "act", controller)(observation)
        observation, _, _, truncated, info = plant.step(action)
        infos.append({"action": action[0], "set_point": observation[0], **info})
    plant.close()
    return infos


def draw(name, policy):
    picture = PICTURES[name]
    figure, axes = plt.subplots(1, len(picture.panels), figsize=(10, 2.6), layout="constrained")
    controllers = [(*picture.baseline, _GREY)] if picture.baseline else []
    for label, controller, colour in [*controllers, ("Tether's policy", policy, _BLUE)]:
        infos = episode(picture, controller)
        times = [picture.time_step * step for step in range(1, len(infos) + 1)]
        for axis, panel in zip(axes, picture.panels, strict=True):
            axis.plot(times, [info[panel.name] for info in infos], color=colour, label=label)
    for axis, panel in zip(axes, picture.panels, strict=True):
        if panel.set_point:
            set_points = [info.get(panel.set_point, panel.set_point) for info in infos]
            axis.plot(times, set_points, color="black", linestyle=":", label="Set-point")
        for limit in panel.limits:
            axis.axhline(limit, color=_RED, linestyle="--", label="Limit")
        axis.set(title=panel.title, xlabel=picture.time_label)
        axis.spines[["top", "right"]].set_visible(False)
    lines = {line.get_label(): line for axis in axes for line in axis.get_lines()}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)


if __name__ == "__main__":
    name, *run_folder = sys.argv[1:]
    if run_folder:
        draw(name, tether.load(*run_folder))
    else:
        run = PICTURES[name].train()
        print(run.evaluation)
        draw(name, run.policy)
