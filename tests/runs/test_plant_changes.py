"""A verdict is about the plant that it was given on, so `export` and `resume` report any change to that plant."""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest
from bench import quick
from toys import Bandit

import tether

FILES = {
    "limits.py": "TRIP = 1000.0\nUNUSED = 1\n",
    "tuning.json": '{"alarm": 2000}',
    "prices.txt": "1.0",
    "boiler.py": '''
import json
from pathlib import Path
import numpy as np
from limits import TRIP
from toys import Bandit

HERE = Path(__file__).parent
KP = 2

class Boiler(Bandit):
    """No short episode gets near the trip."""

    def __init__(self, noisy=False):
        super().__init__(2)
        self.noisy = noisy
        self.alarm = json.loads((HERE / "tuning.json").read_text())["alarm"]
        self.price = float((HERE / "prices.txt").read_text())

    def step(self, action):
        observation, reward, *rest, info = super().step(action)
        noise = np.random.default_rng().normal() if self.noisy else 0
        return observation, 1 + self.price * reward + noise, *rest, {"trip": self.time > min(TRIP, self.alarm)}

def controller(observation):
    return KP
''',
}
LIMITS = [tether.Limit("trip", chance=0.1)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    with contextlib.chdir(folder):
        for name, noisy in ("run", False), ("noisy", True):
            run = quick("boiler.py:Boiler", limits=LIMITS, env_args={"noisy": noisy}, eval_episodes=None, out=name)
            assert run.policy.verdicts["trip"].status == "met"
    return folder


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """Work in a copy of the project, so every test also shows that moving a project does not count as a change."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("run", "change", "named"),
    [
        ("run", ("limits.py", "1000.0", "900.0"), "TRIP in limits.py"),
        ("noisy", ("boiler.py", "1 + self", "2 + self"), "Boiler in boiler.py"),
        ("run", ("tuning.json", "2000", "1500"), "tuning.json"),
        ("run", ("prices.txt", "1.0", "1.1"), "a different reward"),
    ],
)
def test_a_change_is_named_and_the_verdict_is_neither_exported_nor_replaced(
    run, change, named, project, tether_command
):
    edit(*change)
    policy = Path(run, "policy.safetensors").read_bytes()
    status, _, error = tether_command("export", run, "--onnx", "p.onnx", "--require-met", "--force")
    assert status == 3
    assert named in error
    assert "--start-from" in error
    assert not Path("p.onnx").exists()
    status, _, error = tether_command("resume", run, "--steps", 512)
    assert status == 2
    assert named in error
    assert Path(run, "policy.safetensors").read_bytes() == policy
    status, output, error = tether_command("export", run, "--onnx", "p.onnx")
    assert status == 0
    assert named in error
    assert "trip met" not in output
    assert b'"met"' not in Path("p.onnx").read_bytes()


@pytest.mark.parametrize("run", ["run", "noisy"])
def test_comments_and_code_that_the_plant_never_uses_are_no_change(run, project, tether_command):
    edit("boiler.py", "No short episode", "Hardly an episode")
    edit("boiler.py", "KP = 2", "# The gain\nKP = 3")
    edit("limits.py", "1000.0\nUNUSED = 1", "1_000.0  # kelvin\nUNUSED = 2")
    edit("tuning.json", "{", "{\n  ")
    status, _, error = tether_command("export", run, "--onnx", "p.onnx", "--require-met")
    assert status == 0
    assert "importing" in error
    assert "not rechecked" not in error


def test_without_the_plant_export_works_and_says_so(trained, tmp_path, tether_command):
    copy = shutil.copy(trained / "run/policy.safetensors", tmp_path / "copy.safetensors")
    status, _, error = tether_command("export", copy, "--onnx", tmp_path / "p.onnx", "--require-met")
    assert status == 0
    assert "not rechecked" in error
    assert "importing" not in error
    run = shutil.copytree(trained / "run", tmp_path / "run")
    edit(run / "config.toml", "boiler.py", "gone.py")
    status, _, error = tether_command("export", run, "--onnx", tmp_path / "p.onnx", "--require-met")
    assert status == 0
    assert "not rechecked" in error


def test_starting_from_the_old_run_gives_a_verdict_on_the_new_plant(project, tether_command):
    edit("limits.py", "1000.0", "1.0")
    with pytest.raises(tether.TetherError, match="TRIP"):
        tether.export(tether.load("run"), "p.onnx", require_met=True)
    with pytest.warns(UserWarning, match="violated"):
        run = quick("boiler.py:Boiler", start_from="run", eval_episodes=20, out="again")
    assert run.policy.verdicts["trip"].mean == 1


def test_an_object_that_is_passed_again_must_behave_as_it_did(tmp_path):
    limits = [tether.Limit("nothing", chance=0.1)]
    quick(Bandit(length=2), envs=1, limits=limits, eval_episodes=None, out=tmp_path)
    with pytest.raises(tether.TetherError, match=r"plant has changed.*episode length"):
        tether.resume(tmp_path, env=Bandit(length=3))
    assert tether.resume(tmp_path, env=Bandit(length=2)).policy.verdicts["nothing"].status == "met"


def test_a_run_without_a_verdict_continues_after_an_edit_and_names_it(project):
    quick("boiler.py:Boiler", limits=LIMITS, out="early")
    edit("limits.py", "1000.0", "900.0")
    with pytest.warns(UserWarning, match="TRIP in limits.py"):
        tether.resume("early", steps=512, eval_episodes=None)
    tether.export(tether.load("early"), "p.onnx", require_met=True)
