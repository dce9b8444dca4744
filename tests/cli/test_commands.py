"""The commands work from end to end, document their flags, and name the cause of bad input."""

import json
import os
import pty
import subprocess
import sys
import tomllib

import gymnasium as gym
import pytest
from toys import Counter

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS

SHORT_RUN = ("--algo", "a2c", "--optimiser", "adam", "--steps", "0.5k", "--hidden", "8", "--eval-episodes", "2")


def test_train_stores_its_flags_and_a_policy_that_eval_can_play_and_no_run_overwrites(
    tether_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, output, progress = tether_command(
        "train", "CartPole-v1", *SHORT_RUN, "--gamma=0.9", "--no-normalise-values"
    )
    (run,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert "over 2 episodes" in output
    assert "steps/s" in progress
    assert "\x1b" not in progress
    stored = tomllib.loads((run / "config.toml").read_text())
    assert (stored["gamma"], stored["normalise_values"], stored["steps"], stored["envs"]) == (0.9, False, 500, 16)
    status, output, _ = tether_command("eval", run, "--json", "--episodes", "3")
    assert status == 0
    assert len(json.loads(output)["returns"]) == 3
    status, _, error = tether_command("eval", run / "policy.safetensors", "--env", "Pendulum-v1")
    assert status == 2
    assert "does not fit Pendulum-v1" in error
    before = (run / "policy.safetensors").read_bytes()
    status, _, error = tether_command("train", "CartPole-v1", *SHORT_RUN, "--seed", "1", "--out", run)
    assert status == 2
    assert "never overwritten" in error
    assert (run / "policy.safetensors").read_bytes() == before


def test_render_shows_one_environment(tether_command, tmp_path):
    modes = []

    class Shown(Counter):
        metadata = {"render_modes": ["human"], "render_fps": 30}  # noqa: RUF012

        def __init__(self, render_mode=None):
            super().__init__()
            self.render_mode = render_mode

        def step(self, action):
            modes.append(self.render_mode)
            return super().step(action)

    gym.register("toys/Shown-v0", Shown)
    tether_command(
        "train", "toys/Shown-v0", *SHORT_RUN, "--eval-episodes", 0, "--render", "--workers", 0, "--out", tmp_path
    )
    assert modes.count("human") * 16 == len(modes) > 0
    modes.clear()
    tether_command("eval", tmp_path, "--render", "--episodes", 2)
    assert modes == ["human"] * 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("nowhere.py:Env", "no file"),
        ("nowhere:Env-v0", "no module named nowhere"),
        ("toys:Counter --env-arg lenght=3", "Its arguments are: length"),
        ("CartPole-v1 --env-arg gravity=3", "does not take these arguments"),
        ("CartPole-v1 --gama 0.9", "Did you mean gamma"),
        ("CartPole-v1 --max-kl 0.1", "and this run would use ppo. Name an algorithm"),
        ("CartPole-v1 --algo ppo --max-kl 0.1", "setting of npg, trpo, replay-trpo, but this run uses ppo"),
        ("CartPole-v1 --algo pop", "must be one of"),
        ("CartPole-v1 --gamma 1.5", "at least 0 and at most 1"),
        ("CartPole-v1 --gamma nan", "gamma must be"),
        ("CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("CartPole-v1 --steps -1e3", "steps must be"),
        ("CartPole-v1 --limit cost", "NAME=VALUE"),
        ("CartPole-v1 --limit a=1 --limit a=2", "twice"),
        ("CartPole-v1 --cost a=obs[0]", "has no limit"),
        ("CartPole-v1 --limit a=1 --enforce cpo", "CPO does not work with PPO"),
        ("CartPole-v1 --rank 1", "needs all of"),
        ("CartPol-v1 --simulator envpool", "EnvPool has no task"),
        ("CartPole-v1 --out /dev/null/run", "cannot write"),
        ("--steps 5", "name an environment"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(arguments, message, tether_command, tmp_path, monkeypatch):
    if "envpool" in arguments:
        pytest.importorskip("envpool")
    monkeypatch.chdir(tmp_path)
    status, output, error = tether_command("train", *arguments.split())
    assert (status, output) == (2, "")
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("module", "flags"), [("mujoco", []), ("envpool", ["--simulator", "envpool"])])
def test_a_missing_extra_gives_the_install_command(module, flags, tether_command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, error = tether_command("train", "HalfCheetah-v5", *flags)
    assert status == 2
    assert f'pip install ".[{module}]"' in error


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_setting_is_a_flag_with_help(name, tether_command, capsys):
    with pytest.raises(SystemExit):
        tether_command("train", "--algo", name, "--help")
    shown = "".join(capsys.readouterr().out.split())
    for field in settings.fields(ALGORITHMS[name]).values():
        assert f"--{field.name.replace('_', '-')}" in shown
        assert "".join(field.setting.help.split()) in shown


def test_the_top_level_help_does_not_import_jax():
    script = "import sys; from tether.cli.main import main; main(['--help']); sys.exit('jax' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "compare" in process.stdout


def test_a_terminal_gets_a_bar(tether_command, tmp_path, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        tether_command("train", "CartPole-v1", *SHORT_RUN, "--out", tmp_path)
        shown = os.read(screen, 65536).decode()
    assert "━" in shown
    assert "steps/s" in shown
    assert "left" in shown
