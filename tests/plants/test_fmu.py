"""Plants from FMUs, and a policy as an FMU. The plant is `tank.c`, whose response is known in closed form."""

import dataclasses
import math
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import tether
from tether.plants import fmu_process
from tether.plants.episode import draw

fmpy = pytest.importorskip("fmpy")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

# The name, the attributes of the variable, and those of its type.
VARIABLES = [
    ("level", 'causality="output" initial="exact"', 'start="1" unit="m"'),
    ("der(level)", "", 'derivative="{level}"'),
    ("pump", 'causality="input"', 'start="0.5" min="0" max="4" unit="l/s"'),
    ("draw", 'causality="input"', 'start="0"'),
    ("k", 'causality="parameter" variability="fixed"', 'start="1" min="0.1"'),
    *((name, 'causality="parameter" variability="fixed"', 'start="0"') for name in ("fault", "faulty_k", "leak")),
    ("valve.flow", "", ""),
]
every_interface = pytest.mark.parametrize(("version", "model_exchange"), [(2, False), (2, True), (3, False), (3, True)])


def model_description(version):
    interfaces = (
        '<ModelExchange modelIdentifier="tank"/>'
        '<CoSimulation modelIdentifier="tank" canHandleVariableCommunicationStepSize="true"/>'
    )
    if version == 2:
        header = 'fmiVersion="2.0" guid="tank" numberOfEventIndicators="1"'
        template = '<ScalarVariable name="{}" valueReference="{}" {}><Real {}/></ScalarVariable>'
        structure = '<Outputs><Unknown index="1"/></Outputs><Derivatives><Unknown index="2"/></Derivatives>'
    else:
        header = 'fmiVersion="3.0" instantiationToken="tank"'
        template = '<Float64 name="{}" valueReference="{}" {} {}/>'
        structure = '<ContinuousStateDerivative valueReference="1"/><EventIndicator valueReference="0"/>'
    variables = "".join(
        template.format(name, reference, own, typed.format(level=int(version == 2)))
        for reference, (name, own, typed) in enumerate(VARIABLES)
    )
    return (
        f'<fmiModelDescription {header} modelName="tank">{interfaces}<ModelVariables>{variables}</ModelVariables>'
        f"<ModelStructure>{structure}</ModelStructure></fmiModelDescription>"
    )


@pytest.fixture(scope="module")
def fmus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fmus")
    headers = Path(fmpy.__file__).with_name("c-code")
    # FMPy requires every function of the standard. Those that the tank lacks are errors to call.
    names = sorted(
        {
            name
            for file in headers.glob("fmi[23]Functions.h")
            for name in re.findall(r"TYPE\s+(fmi\w+);", file.read_text())
        }
    )
    (folder / "missing.c").write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in names)
    )
    for version, platform in (2, fmpy.platform), (3, fmpy.platform_tuple):
        flags = ["-shared", "-fPIC", f"-I{headers}", f"-DFMI{version}", "-o", folder / "library"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("tank.c"), folder / "missing.c", "-lm"], check=True)
        with zipfile.ZipFile(folder / f"tank{version}.fmu", "w") as archive:
            archive.writestr("modelDescription.xml", model_description(version))
            archive.write(folder / "library", f"binaries/{platform}/tank{fmpy.sharedLibraryExtension}")
    return {version: folder / f"tank{version}.fmu" for version in (2, 3)}


def tank(path, **changes):
    keywords = {"dt": 1, "duration": 20, "inputs": ["pump"], "observe": ["level"], "reward": "-abs(level - 2)"}
    return tether.Plant.from_fmu(path, **keywords | changes)


def levels(plant, pump):
    infos = [plant.reset(seed=0)[1], *(plant.step([pump])[4] for _ in range(20))]
    plant.close()
    return np.array([info["level"] for info in infos])


@every_interface
def test_a_step_response_with_a_fractional_dead_time_is_the_closed_form(fmus, version, model_exchange):
    plant = tank(
        fmus[version],
        model_exchange=model_exchange,
        states={"level": 0.6},
        parameters={"k": 0.5},
        signals={"draw": 0.2},
        delay={"pump": 2.4},
    )
    # It starts at rest, since the pump's own start value is 0.5.
    expected = 2 - 1.4 * np.exp(-0.5 * np.maximum(np.arange(21) - 2.4, 0) / 4)
    np.testing.assert_allclose(levels(plant, 1.2), expected, atol=1e-6)


@pytest.mark.parametrize("version", [2, 3])
def test_model_exchange_stops_at_a_state_event(fmus, version):
    # From 1, the level passes 3 on its way to 4 after 4 ln 3, and then starts again.
    expected = 4 - 3 * np.exp(-(np.arange(21) % (4 * math.log(3))) / 4)
    np.testing.assert_allclose(levels(tank(fmus[version], model_exchange=True), 4), expected, atol=1e-5)


def test_bounds_units_and_inner_names_come_from_the_model_description(fmus):
    plant = tank(fmus[2], parameters={"k": 2})
    assert (plant.action_space.low, plant.action_space.high) == (0, 4)
    assert plant.definition.units.items() >= {"level": "m", "pump": "l/s", "time": "s"}.items()
    limit = tether.Limit("flow", at_most=9, of="peak", cost="valve.flow")
    # The level falls from 1, so the first step has the highest flow.
    evaluation = tether.evaluate(lambda _: np.zeros(1), plant, limits=[limit], episodes=1)
    assert evaluation.costs["flow"] == pytest.approx(2 * math.exp(-0.5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": ["pupm"]}, "Did you mean pump"),
        ({"inputs": None}, "does not bound draw"),
        ({"inputs": {"pump": (0, 9)}}, "allows only 0 to 4"),
        ({"signals": {"drwa": 0.1}}, "Did you mean draw"),
        ({"signals": {"k": 1.0}}, "not an input"),
        ({"parameters": {"valve.flow": 1.0}}, "computes valve.flow itself"),
        ({"observe": ["levle"]}, "Did you mean level"),
    ],
)
def test_a_mistake_is_named(fmus, changes, message):
    with pytest.raises(tether.TetherError, match=message):
        tank(fmus[2], **changes)


def test_a_whole_number_is_rounded_in_the_info_as_it_is_for_the_fmu(fmus):
    plant = tank(fmus[2])
    variables = tuple(each._replace(is_whole=each.name == "pump") for each in plant.recipe.model.variables)
    simulation = (
        dataclasses.replace(plant.recipe.model, variables=variables).simulator(plant.recipe.keywords).simulation(1)
    )
    simulation.reset({0: draw(plant.definition, np.random.default_rng(0))})
    info = simulation.info(simulation.step(np.array([[0.51]]), np.ones(1, bool)).values[0])
    assert (info["pump"], info["level"]) == (1, 1)


def test_a_file_that_is_no_fmu_is_refused():
    with pytest.raises(tether.TetherError, match="is not an FMU"):
        tank(__file__)


@every_interface
def test_a_fault_raises_with_its_time_and_an_ending_terminates(fmus, version, model_exchange):
    for fault in 1, 2, 3:
        with pytest.raises(tether.TetherError, match=r"time [456]"):
            levels(tank(fmus[version], model_exchange=model_exchange, parameters={"fault": fault}), 1)
    plant = tank(fmus[version], model_exchange=model_exchange, parameters={"fault": 4})
    plant.reset()
    assert [plant.step([1])[2] for _ in range(6)] == [False] * 5 + [True]


@pytest.mark.parametrize("fault", [1, 2])
def test_a_failed_step_or_a_crash_is_a_failed_episode_and_never_a_clean_one(fmus, fault):
    plant = tank(fmus[2], duration=7, parameters={"k": (1, 2), "fault": fault, "faulty_k": 1.96})
    limit = tether.Limit("spill", chance=0.05, cost="level > 2.9")
    with pytest.warns(UserWarning, match="failed"):
        evaluation = tether.evaluate(lambda _: np.ones(1), plant, limits=[limit], episodes=70, envs=1)
    assert evaluation.lost > 0
    assert evaluation.verdicts["spill"].status != "met"


def test_an_fmu_that_leaks_does_not_grow_without_bound(fmus, monkeypatch):
    monkeypatch.setattr(fmu_process, "_EPISODES_PER_PROCESS", 10)
    plant = tank(fmus[2], parameters={"leak": 5})
    sizes = []
    for _ in range(35):
        plant.reset()
        sizes.append(psutil.Process(plant._simulation._process._process.pid).memory_info().rss)
    assert 40e6 < max(sizes) - sizes[0] < 60e6


def test_simulating_an_fmu_imports_no_jax(fmus):
    code = (
        f"import sys, tether; plant = tether.Plant.from_fmu({str(fmus[3])!r}, dt=1, duration=2, inputs=['pump'], "
        "observe=['level'], reward='level'); plant.reset(); plant.step([1]); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def shipped(fmus, tmp_path_factory):
    plant = tank(fmus[2], dt=0.5, duration=15, signals={"target": 2.0}, observe=["level", "target", "pump"])
    run = tether.train(plant, track={"level": "target"}, steps=2000, envs=2, workers=1, eval_episodes=2)
    path = tmp_path_factory.mktemp("shipped") / "controller.fmu"
    return run, path, tether.export(run.policy, path)


def test_the_exported_fmu_is_valid_and_has_named_ports_and_the_evidence(shipped):
    from fmpy.validation import validate_fmu

    run, path, interface = shipped
    assert interface.checked_by == "FMPy"
    assert validate_fmu(str(path)) == []
    description = fmpy.read_model_description(path)
    assert [(each.name, each.causality, each.unit) for each in description.modelVariables] == [
        ("level", "input", "m"),
        ("target", "input", None),
        ("pump_measured", "input", "l/s"),
        ("pump", "output", "l/s"),
    ]
    assert run.policy.digest() in description.description
    # It replaces its own file, and no other.
    tether.export(run.policy, path)


def started(path, folder):
    description = fmpy.read_model_description(path, validate=False)
    instance = fmpy.instantiate_fmu(fmpy.extract(path, folder / path.stem), description)
    instance.setupExperiment(startTime=0.0)
    instance.enterInitializationMode()
    instance.exitInitializationMode()
    return instance


@pytest.mark.parametrize(("reads_before_step", "parts"), [(False, 1), (True, 1), (False, 5), (True, 5)])
def test_the_two_fmus_coupled_in_fmpy_alone_earn_the_return_of_the_evaluation(
    shipped, fmus, reads_before_step, parts, tmp_path
):
    run, path, _ = shipped
    controller, plant = started(path, tmp_path), started(fmus[2], tmp_path)
    length = 0.5 / parts
    total = 0
    for step in range(30 * parts):
        level, pump = plant.getReal([0, 2])
        controller.setReal([0, 1, 2], [level, 2.0, pump])
        early = controller.getReal([3]) if reads_before_step else None
        controller.doStep(step * length, length)
        plant.setReal([2], early or controller.getReal([3]))
        plant.doStep(step * length, length)
        total -= abs(plant.getReal([0])[0] - 2) * ((step + 1) % parts == 0)
    assert total == pytest.approx(run.evaluation.mean_return, rel=1e-3)
