"""A plant from an FMU: a gas boiler that is written in Modelica, and must hold its supply temperature.

`python examples/boiler.py` compiles `Boiler.mo` with OpenModelica's `omc`, trains a controller, and exports that as an
FMU too. Both FMUs are written to the working folder.
"""

import subprocess
from pathlib import Path

import tether

LIMITS = [tether.Limit("boiling", chance=0.05, cost="wall > 110")]


def compile_model():
    model = Path(__file__).with_name("Boiler.mo").resolve().as_posix()
    Path("boiler.mos").write_text(f'loadFile("{model}"); buildModelFMU(Boiler, version="2.0", fmuType="me");')
    subprocess.run(["omc", "boiler.mos"], check=True)


def plant():
    return tether.Plant.from_fmu(
        "Boiler.fmu",
        dt=10,
        duration=1000,
        inputs=["firing"],
        parameters={"conductance": (450, 550)},
        signals={"target": tether.Steps(50, 62, every=400), "flow_rate": tether.Steps(0.07, 0.12, every=300)},
        observe=["supply", "target", "wall"],
        noise={"supply": 0.05, "wall": 0.2},
        reward="-abs(supply - target)",
    )


def train(steps=30_000):
    return tether.train(plant(), track={"supply": "target"}, limits=LIMITS, steps=steps)


if __name__ == "__main__":
    compile_model()
    run = train()
    print(run.evaluation)
    print(tether.export(run.policy, "controller.fmu"))
