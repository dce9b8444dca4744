"""What reaches the terminal, or a program that reads the output."""

import io
import json
import os
import re
import subprocess
import sys

import pytest

from tether.cli.main import main

SHORT_RUN = ("--algo", "a2c", "--optimiser", "adam", "--steps", "0.5k", "--hidden", "8", "--eval-episodes", "2")
NOISY = """
import atexit, ctypes, os, subprocess, sys
from gymnasium.envs.classic_control import CartPoleEnv

def shout(when):
    print("python", when, "λ")
    sys.__stdout__.write(f"original {when}\\n")
    os.write(1, f"descriptor {when}\\n".encode())
    ctypes.CDLL(None).puts(f"buffered {when}".encode())

shout("import")
subprocess.run(["echo", "child"])
atexit.register(shout, "exit")

class Noisy(CartPoleEnv):
    def __init__(self):
        super().__init__()
        shout("init")

    def step(self, action):
        shout("step")
        return super().step(action)

    def close(self):
        shout("close")
"""


@pytest.mark.slow
def test_nothing_that_an_environment_prints_spoils_json(tether_command, tmp_path):
    tether_command("train", "CartPole-v1", *SHORT_RUN, "--out", tmp_path / "run")
    (tmp_path / "noisy.py").write_text(NOISY, encoding="utf-8")
    command = [sys.executable, "-m", "tether", "eval", "run", "--json", "--episodes=2", "--env", "noisy.py:Noisy"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["episodes"] == 2
    assert "child" in done.stderr
    for how in ("python", "original", "descriptor", "buffered"):
        assert all(f"{how} {when}" in done.stderr for when in ("import", "init", "step", "close", "exit"))


@pytest.mark.slow
def test_control_characters_are_spelled_out_by_every_command(tether_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a\x1b[2J\x07\r\x9b\u202e\nforged"
    run = "run\x1b[1m\nforged"
    limit = "--limit", f"{name}=25", "--cost", f"{name}=reward"
    for status, words in [
        (0, ["train", "toys:Counter", *SHORT_RUN, *limit, "--out", run]),
        (0, ["resume", run, "--steps", "1k"]),
        (3, ["eval", run, "--episodes", "2"]),
        (0, ["check", "toys:Counter", *limit]),
        (0, ["report", run]),
        (0, ["compare", run]),
        (2, ["train", "toys:Counter", "--limit", f"{name}=much"]),
        (2, ["eval", name]),
    ]:
        result, *streams = tether_command(*words)
        shown = "".join(streams)
        assert result == status, shown
        assert r"\x1b[" in shown, shown
        assert shown.replace("\n", "").isprintable(), shown
        assert not re.search("^forged", shown, re.M), shown
    assert list(json.loads(tether_command("eval", run, "--episodes", "2", "--json")[1])["verdicts"]) == [name]


@pytest.mark.parametrize(("encoding", "plus_minus"), [("ascii", "+/-"), ("cp1252", "±")])
def test_a_narrow_encoding_fails_nothing(encoding, plus_minus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stream = io.TextIOWrapper(io.BytesIO(), encoding, errors="strict")
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    for algo in ("ppo", "trpo", "replay-trpo", "actor-critic"):
        with pytest.raises(SystemExit):
            main(["train", "--algo", algo, "--enforce", "pid", "--help"])
    assert main(["train", "toys:Counter", *SHORT_RUN, "--limit", "熱=25", "--cost", "熱=reward", "--out", "走"]) == 0
    assert main(["compare", "走"]) == main(["report", "走"]) == 0
    shown = stream.buffer.getvalue().decode(encoding)
    assert f"return: 10 {plus_minus} 0" in shown
    assert r"\u71b1: " in shown


@pytest.mark.slow
def test_a_closed_pipe_affects_neither_the_run_nor_the_exit_status(tmp_path):
    def status_with_closed_pipe(*words):
        reading, writing = os.pipe()
        os.close(reading)
        with open(writing, "wb") as pipe:
            return subprocess.run([sys.executable, "-m", "tether", *words], stdout=pipe, stderr=pipe).returncode

    assert status_with_closed_pipe("--help") == status_with_closed_pipe("train", "--help") == 0
    assert status_with_closed_pipe("train", "CartPole-v1", *SHORT_RUN, "--out", tmp_path) == 0
    assert (tmp_path / "summary.json").exists()
    for form in ((), ("--json",)):
        assert status_with_closed_pipe("eval", tmp_path, "--cost", "alive=1", "--limit", "alive=1", *form) == 3
