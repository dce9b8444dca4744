"""No command replaces a file of another kind, or one that Tether did not write."""

import shutil
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import onnx
import pytest
from policies import make

import tether
from tether.storage import policy_file

SAMPLE = Path(__file__).parents[1] / "storage/samples/version-2/replay-trpo-pid"
FILM = "eval --controller control.py:act --env control.py:Lamp --episodes 1 --video"
VARY = "eval --controller control.py:act --env control.py:Lamp --episodes 2 --vary length=1,2 --out"
COMMAND_FOR_FILE = {
    "model.onnx": "export run --onnx",
    "policy.c": "export run --c",
    "report.html": "report run --out",
    "compare.html": "compare run --out",
    "vary.html": VARY,
    "film.mp4": FILM,
    "film.gif": FILM,
}
CONTROL = """
import numpy as np
from toys import Bandit

class Lamp(Bandit):
    def __init__(self, length=2, render_mode=None):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

def act(observation):
    return 0
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tether.exporting.c_runner.compiler", lambda scratch: None)
    shutil.copytree(SAMPLE, "run")
    policy_file.save(make(), Path("run/policy.safetensors"))
    Path("control.py").write_text(CONTROL)


@pytest.mark.parametrize("name", COMMAND_FOR_FILE)
def test_a_command_replaces_only_its_own_file_and_a_link_stays_a_link(name, tether_command):
    command = COMMAND_FOR_FILE[name].split()
    link = Path(name)
    link.symlink_to("target")
    Path("target").write_text("<!doctype html><title>Mine</title>")
    status, _, error = tether_command(*command, name)
    assert status == 2
    assert "would be lost" in error
    assert "Mine" in link.read_text()

    Path("target").write_text("")
    assert tether_command(*command, name)[0] == 0
    assert tether_command(*command, name)[0] == 0
    assert link.is_symlink()
    assert Path("target").stat().st_size > 0


def test_a_file_that_tether_wrote_is_not_replaced_by_another_kind(tether_command):
    assert tether_command("report", "run", "--out", "page.html")[0] == 0
    assert tether_command("export", "run", "--c", "p.c")[0] == 0
    for command in "compare run --out page.html", "export run --onnx p.h", "export run --onnx run/config.toml":
        before = Path(command.split()[-1]).read_bytes()
        assert tether_command(*command.split())[0] == 2
        assert Path(command.split()[-1]).read_bytes() == before
    assert tether_command("export", "run", "--c", "q.c", "--onnx", "q.h")[0] == 2
    with pytest.raises(tether.TetherError, match="would be lost"):
        tether.export(make(), "run/policy.safetensors")


def test_a_file_of_the_same_format_from_another_program_is_kept(tether_command):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []), producer_name="pytorch"), "model.onnx")
    imageio.mimwrite("film.mp4", [np.zeros((16, 16, 3), np.uint8)])
    assert tether_command("export", "run", "--c", "p.c")[0] == 0
    Path("policy.c").write_text("int mine;\n" + Path("p.c").read_text())
    for name in "model.onnx", "film.mp4", "policy.c":
        assert tether_command(*COMMAND_FOR_FILE[name].split(), name)[0] == 2


@pytest.mark.filterwarnings("ignore:it was NOT checked")
@pytest.mark.parametrize("name", ["policy.c", "policy.h"])
def test_edits_to_exported_c_are_kept_but_its_line_endings_do_not_matter(name, tether_command):
    export = "export", "run", "--c", "policy.c"
    assert tether_command(*export)[0] == 0
    file = Path(name)
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert tether_command(*export)[0] == 0
    file.write_text(file.read_text() + "int mine(void);\n")
    status, _, error = tether_command(*export)
    assert status == 2
    assert "was edited" in error
    assert "mine" in file.read_text()
