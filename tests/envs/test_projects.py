"""An environment that is named by its file or its module is imported correctly, however its project is laid out."""

import json
import re
import shutil
import subprocess
import sys
import textwrap

import gymnasium as gym
import pytest
from bench import quick

import tether
from tether.envs import importing, source
from tether.envs.source import Source

# The reward is HEAT, which most layouts import from physics.py. So the reward shows which physics.py was found.
BOILER = """
import pickle
import gymnasium as gym
import numpy as np
{top}

class Boiler(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        {step}
        assert type(pickle.loads(pickle.dumps(Boiler()))) is Boiler
        return np.zeros(1, np.float32), HEAT, True, False, {{}}

{bottom}
"""


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    projects = importing._Projects()
    registry = dict(gym.registry)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(importing, "PROJECTS", projects)
    monkeypatch.setattr(source, "PROJECTS", projects)
    monkeypatch.chdir(tmp_path)
    yield
    gym.registry.clear()
    gym.registry.update(registry)
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__spec__", "")):
            del sys.modules[name]


def write_project(folder, heat=3, file="boiler.py", top="", step="from physics import HEAT", bottom="", **siblings):
    """Write the boiler's file and the modules beside it, and return the file's path."""
    file = folder / file
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(BOILER.format(top=top, step=step, bottom=bottom))
    for name, text in {"physics": f"HEAT = {heat}", **siblings}.items():
        (file.parent / f"{name}.py").write_text(textwrap.dedent(text))
    return file


def make_boiler(file):
    return Source.of(f"{file}:Boiler").make()


def first_reward(env):
    env.reset()
    _, reward, *_ = env.step(0)
    return reward


def evaluated_return(tether_command, run_folder):
    _, output, _ = tether_command("eval", run_folder, "--json")
    return json.loads(output)["mean_return"]


REGISTER = 'gym.register("Boiler-v0", entry_point={})'
ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--seed", default=3)
HEAT = parser.parse_args().seed
"""
LAYOUTS = {
    "lazy sibling": {},
    "package": {
        "file": "plant/envs/boiler.py",
        "step": "from .physics import HEAT",
        "__init__": "from . import boiler",
    },
    "no __init__": {"file": "plant/envs/boiler.py", "step": "from ..envs.physics import HEAT"},
    "absolute": {"file": "plant/envs/boiler.py", "step": "from plant.envs.physics import HEAT"},
    "sibling in a package": {
        "file": "plant/boiler.py",
        "__init__": "",
        "physics": "from boiler import Boiler; HEAT = 3",
    },
    "script in a package": {"file": "plant/boiler.py", "__init__": "1 / 0", "../physics": "HEAT = 0"},
    "registered in a package": {
        "file": "plant/boiler.py",
        "step": "from .physics import HEAT",
        "physics": "from boiler import Boiler; HEAT = 3",
    },
    "imported back": {"bottom": "SIZE = []; SIZE.append(3)", "physics": "import boiler; HEAT = boiler.SIZE[0]"},
    "a library's name": {"file": "random.py"},
    "a library's package": {"file": "json/boiler.py", "step": "from .physics import HEAT"},
    "not a valid module name": {"file": "boiler-1.2.py"},
    "argparse": {"top": ARGPARSE, "step": "pass"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_finds_what_it_would_under_plain_python(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tether", "train", "--steps", "9"])
    file = write_project(tmp_path / "a", **LAYOUTS[layout])
    assert first_reward(make_boiler(file)) == 3
    assert sys.argv == ["tether", "train", "--steps", "9"]
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a/boiler.py:Boiler-v0", {"bottom": REGISTER.format('"boiler:Boiler"')}),
        ("a/plant/envs/boiler.py:Boiler-v0", {**LAYOUTS["package"], "bottom": REGISTER.format("Boiler")}),
        ("boiler:Boiler", {"file": "../boiler.py"}),
    ],
)
def test_a_worker_imports_the_same_files(name, layout, tmp_path, capfd):
    write_project(tmp_path / "a", **layout)
    assert {line["return"] for line in quick(name, workers=1).metrics} == {3}
    assert not capfd.readouterr().err


@pytest.mark.slow
def test_a_file_does_not_see_the_arguments_of_the_tether_command(tmp_path):
    write_project(tmp_path, top=ARGPARSE.replace("parse_args()", "parse_known_args()[0]"), step="pass")
    flags = "--algo a2c --optimiser adam --hidden 8 --steps 64 --envs 4 --rollout 16 --eval-episodes 0 --seed 7 --out r"
    subprocess.run([sys.executable, "-m", "tether", "train", "boiler.py:Boiler", *flags.split()], check=True)
    assert json.loads((tmp_path / "r/metrics.jsonl").read_text())["return"] == 3


def test_a_file_that_ends_the_program_is_named(tmp_path):
    file = write_project(tmp_path, top="raise SystemExit(2)")
    with pytest.raises(tether.TetherError, match=r"importing .*boiler\.py ended the program"):
        Source.of(f"{file}:Boiler")


@pytest.mark.parametrize("name", ["boiler.py:Boiler", "boiler.py:Boiler-v0", "boiler:Boiler", "boiler:Boiler-v0"])
def test_two_projects_with_the_same_names_each_use_their_own(name, tmp_path, monkeypatch):
    register_once = 'if "Boiler-v0" not in gym.registry: ' + REGISTER.format("Boiler")
    for heat in (1, 2):
        write_project(tmp_path / str(heat), heat, bottom=register_once)
    envs = {}
    for heat in (1, 2, 1):
        monkeypatch.chdir(tmp_path / str(heat))
        envs[heat] = Source.of(name).make()
    assert [first_reward(envs[heat]) for heat in (2, 1, 2, 1)] == [2, 1, 2, 1]


def test_another_project_neither_uses_nor_replaces_the_programs_own_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_project(tmp_path / "mine", heat=1).parent)
    import boiler

    programs_env = Source.of(boiler.Boiler).make()
    assert first_reward(programs_env) == 1
    other_env = make_boiler(write_project(tmp_path / "other", heat=2))
    assert first_reward(other_env) == 2
    assert first_reward(programs_env) == 1
    assert sys.modules["boiler"] is boiler
    assert type(make_boiler("mine/boiler.py")) is boiler.Boiler


def test_a_file_that_was_edited_is_read_again(tmp_path):
    for heat in (1, 2):
        file = write_project(tmp_path, step=f"HEAT = {heat}")
        assert first_reward(make_boiler(file)) == heat


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
@pytest.mark.parametrize(
    ("name", "is_version_1"), [("envs/boiler.py", False), ("envs/boiler.py", True), ("envs.boiler", False)]
)
@pytest.mark.slow
def test_a_project_that_is_moved_or_copied_uses_its_own_files(
    relocate, name, is_version_1, tmp_path, monkeypatch, tether_command
):
    write_project(tmp_path / "first", heat=1, file="envs/boiler.py", step="from .physics import HEAT")
    monkeypatch.chdir(tmp_path / "first")
    settings = quick(f"{name}:Boiler", out="runs/a").folder / "config.toml"
    if is_version_1:
        without_project_table = re.sub(r"(?s)\[project].*", "", settings.read_text())
        settings.write_text(without_project_table.replace("version = 3", "version = 1"))
    monkeypatch.chdir(tmp_path)
    relocate(tmp_path / "first", tmp_path / "second")
    (tmp_path / "second/envs/physics.py").write_text("HEAT = 20")
    run = tmp_path / "second/runs/a"
    assert evaluated_return(tether_command, run) == 20
    status, _, _ = tether_command("train", "--config", run / "config.toml", "--out", "again")
    assert status == 0
    assert tether.resume("again").metrics[-1]["return"] == 20
    assert tether.resume(run, steps=320).metrics[-1]["return"] == 20


def test_a_run_finds_its_file_after_the_run_is_moved_or_its_config_names_another(tmp_path, tether_command):
    first = write_project(tmp_path / "first", heat=1)
    other = write_project(tmp_path / "other", heat=2)
    run = shutil.move(quick(f"{first}:Boiler", out="first/runs/a").folder, tmp_path / "a")
    assert evaluated_return(tether_command, run) == 1
    settings = shutil.move(run, tmp_path / "first/runs/a") / "config.toml"
    settings.write_text(settings.read_text().replace(str(first), str(other), 1))
    assert evaluated_return(tether_command, settings.parent) == 2
