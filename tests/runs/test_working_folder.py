"""A relative path keeps its meaning, even if the simulator changes the working folder."""

import os
from pathlib import Path

import pytest
from bench import quick

import tether

PLANT = """
import os
from pathlib import Path
from toys import Bandit

BUILD = Path(__file__).parent / "build"

def change_folder_at(moment):
    if moment == {moment!r}:
        os.chdir(BUILD)

change_folder_at("import")

class Plant(Bandit):
    def __init__(self, table=None):
        super().__init__(2, float(Path(table).read_text()) if table else 1.0)
        change_folder_at("init")

    def reset(self, **options):
        change_folder_at("reset")
        return super().reset(**options)

    def step(self, action):
        change_folder_at("step")
        assert Path("model.dat").exists(), "the simulator needs its own folder"
        return super().step(action)
"""


@pytest.fixture(params=["import", "init", "reset", "step"])
def project(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("build").mkdir()
    Path("build/model.dat").touch()
    Path("table.txt").write_text("3")
    Path("plant.py").write_text(PLANT.format(moment=request.param))
    Path("control.py").write_text("def act(observation):\n    return 1\n")
    yield tmp_path
    assert Path.cwd() == tmp_path
    assert os.listdir("build") == ["model.dat"]


def test_a_program_and_its_simulator_each_keep_their_folder(project):
    def note(report):
        Path("notes.txt").touch()

    run = quick("plant.py:Plant", out="runs/a", callback=note)
    assert run.folder == Path("runs/a")
    assert Path("notes.txt").exists()
    tether.resume("runs/a")
    limits = [tether.Limit("cost", at_most=9)]
    options = {"env_args": {"table": "table.txt"}, "limits": limits, "episodes": 4}
    evaluation = tether.evaluate("control.py:act", "plant.py:Plant", against="runs/a", record="steps.csv", **options)
    assert evaluation.costs["cost"].tolist() == [6] * 4
    tether.export(tether.load("runs/a"), "policy.onnx")
    assert Path("steps.csv").exists()
    assert Path("policy.onnx").exists()


def test_the_commands_write_where_they_say(project, tether_command):
    train = "train plant.py:Plant --algo a2c --optimiser adam --steps 64 --hidden 8 --envs 4 --env-arg table=table.txt"
    status, output, _ = tether_command(*train.split())
    folder = output.rpartition("files: ")[2].split()[0]
    assert status == 0
    assert folder == "runs/Plant-a2c-seed0-1"
    assert Path(folder, "summary.json").exists()
    assert tether_command("eval", folder, "--episodes", 2, "--vary", "table=table.txt,./table.txt")[0] == 0
    assert Path("vary.html").exists()
