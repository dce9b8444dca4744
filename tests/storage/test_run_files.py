"""What a run keeps: how much, for whom, and while other programs look on."""

import contextlib
import datetime
import json
import math
import os
import stat
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import safetensors.numpy
from bench import flat, quick
from toys import Counter, Drift

import tether
from tether.rollout import partial_transfer
from tether.storage import checkpoint, config, files
from tether.training.plan import Plan

SMALL = {"rollout": 16, "critic_hidden": [8], "critic_steps": 2, "critic_batch": 16, "actor_batch": 16}


@pytest.mark.parametrize(
    "rule",
    [
        tether.ReplayTRPO(buffer_size=640, random_steps=64, **SMALL),
        tether.ActorCritic(buffer_size=640, learning_starts=0, **SMALL),
    ],
    ids=lambda rule: rule.name,
)
@pytest.mark.slow
def test_a_checkpoint_has_only_the_filled_rows_and_the_rest_are_never_read(rule, tmp_path, monkeypatch):
    def poisoned(like, device):
        return jax.numpy.full(like.shape, math.nan if like.dtype.kind == "f" else 1, like.dtype, device=device)

    whole = quick("toys:Drift", rule, steps=768)
    monkeypatch.setattr(partial_transfer, "_PIECE_BYTES", 200)
    monkeypatch.setattr(partial_transfer, "_unwritten", poisoned)
    quick("toys:Drift", rule, steps=768, out=tmp_path, callback=lambda line: line["update"] == 3)
    arrays = safetensors.numpy.load_file(checkpoint.path_of(tmp_path, 3, 0))
    assert {array.shape[:2] for name, array in arrays.items() if ".store." in name} == {(3 * 16, 4)}
    tether.resume(tmp_path, callback=lambda line: line["update"] == 11)
    np.testing.assert_array_equal(flat(tether.resume(tmp_path).policy.controller), flat(whole.policy.controller))


@pytest.mark.parametrize("rows", [0, 1, 7, 10])
def test_rows_come_back_from_a_device_in_pieces_as_they_went(rows, monkeypatch):
    monkeypatch.setattr(partial_transfer, "_PIECE_BYTES", 24)
    array = np.arange(20, dtype=np.float32).reshape(10, 2)
    np.testing.assert_array_equal(
        partial_transfer._fetched(partial_transfer.put(array, rows, jax.devices()[0]), rows), array[:rows]
    )


WIDE = f"""
import gymnasium as gym, tether, toys
env = lambda: toys.Anything(gym.spaces.Box(-1, 1, (300,)), gym.spaces.Box(-1, 1, (2,)))
rule, stop = tether.ReplayTRPO(**{SMALL}), lambda line: line["update"] % 2 == 0
tether.train(env, rule, out="run", callback=stop, envs=4, workers=0, eval_episodes=0, checkpoint_seconds=0)
tether.resume("run", env=env, callback=stop)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_steps_taken_and_not_the_buffers_2_gigabytes(tmp_path):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    peak = subprocess.run(
        [sys.executable, "-c", WIDE], cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE
    ).stdout
    assert int(peak) * 1024 < 1.4e9 and all(path.stat().st_size < 2e7 for path in tmp_path.glob("run/checkpoints/*"))


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else 1


def read_back(value, tmp_path):
    (tmp_path / "a.toml").write_bytes(config.to_text(Plan("X-v0", tether.PPO(), env_args={"a b.\n": value})).encode())
    return config.read(tmp_path / "a.toml")


VALUES = [
    [1.5, math.nan, -math.inf, -0.0, 1e-320, 10**30, True, "a\r\n\0\x7f"],
    (math.nan, -math.inf, None, b"\xff", 1j, {"b"}, set(), (), (1,)),
    {1: "a", (2, 3): None, "": {"a.b": 1}},
    {"": 1, "a.b": {"\n": []}},
    {"python_literal": "1"},
    "<python object>",
    {"a": "<python object>"},
    ["\ud800", {"\udc80": 1}],
    [datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2)],
    *(nested(depth, wrap) for depth in (16, 140) for wrap in (lambda x: [x], lambda x: {"a": x}, lambda x: (x,))),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_an_argument_comes_back_as_it_was(value, tmp_path):
    table = read_back(value, tmp_path)
    assert repr(config.to_plan(table).env_args) == repr({"a b.\n": value})
    assert table["env_args"]["a b.\n"] in (config.storable_argument(value),)


def test_an_argument_that_no_file_holds_is_to_be_passed_again(tmp_path):
    circle = []
    circle += [circle, circle]
    for value in (circle, nested(400, lambda x: {"a": x}), 10**5000, np.ones(3), [object()], (np.float32(1),)):
        with pytest.raises(tether.TetherError, match="Python objects"):
            config.to_plan(read_back(value, tmp_path))


def market(prices, **others):
    return Counter(length=len(prices) % 100)


def test_a_run_with_a_year_of_prices_resumes_evaluates_and_reports(tmp_path, tether_command):
    prices = [*np.random.default_rng(0).random(52_559), math.nan]
    run = quick(f"{__file__}:market", env_args={"prices": prices}, out=tmp_path / "run", steps=64).folder
    assert (run / config.NAME).stat().st_size > config.LARGEST_BYTES
    np.testing.assert_array_equal(config.arguments_of(config.read(run / config.NAME))["prices"], prices)
    assert tether.resume(run, steps=128, env_args={"prices": prices}).steps == 128
    assert json.loads(tether_command("eval", run, "--json")[1])["mean_length"] == 60
    assert tether_command("report", run)[0] == 0 and (run / "report.html").stat().st_size < 500_000


def test_what_could_not_be_read_back_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(tether.TetherError, match="not valid text"):
        quick(market, env_args={"prices": [1], "\ud800": 1}, out=tmp_path / "run")
    monkeypatch.setattr(config, "LARGEST_VERSIONED_BYTES", 5000)
    with pytest.raises(tether.TetherError, match="Put the data in a file"):
        quick(market, env_args={"prices": [1] * 5001}, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_every_file_is_as_open_to_colleagues_as_the_umask_says(tmp_path):
    had = os.umask(0o002)
    try:
        quick(Drift, out=tmp_path)
    finally:
        os.umask(had)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {0o664}


@pytest.fixture
def windows(monkeypatch):
    """A file that is open can be neither replaced nor removed."""

    def guarded(function):
        def call(*paths, dir_fd=None):
            folder = os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else ""
            if {str(Path(folder, path)) for path in paths} & {file.path for file in psutil.Process().open_files()}:
                raise PermissionError(13, "The file is being used by another process")
            return function(*(Path(folder, path) for path in paths))

        return call

    monkeypatch.setattr(files, "_PAUSES", (0,))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


def test_a_run_outlasts_programs_that_hold_its_files_open(windows, tmp_path):
    def look(line):
        if line["update"] == 2:
            for path in (tmp_path / "policy.safetensors", checkpoint.path_of(tmp_path, 1, 0)):
                held.enter_context(path.open("rb"))
        if line["update"] == 5:
            held.close()

    with contextlib.ExitStack() as held, pytest.warns(UserWarning, match="policy.safetensors: another program"):
        run = quick(Drift, out=tmp_path, steps=384, checkpoint_seconds=0, callback=look)
    assert checkpoint.saved_updates(tmp_path, 0) == [6, 5]
    np.testing.assert_array_equal(flat(tether.load(tmp_path).controller), flat(run.policy.controller))


def test_a_run_that_fails_at_once_leaves_no_folder_though_its_lock_was_open(windows, tmp_path):
    with pytest.raises(tether.TetherError, match="not valid text"):
        quick(market, env_args={"prices": [1], "\ud800": 1}, out=tmp_path / "runs/a")
    assert not list(tmp_path.iterdir())
