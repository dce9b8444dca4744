"""The files of a run: their size, the arguments that they hold, their permissions, and use by other programs."""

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
    "algorithm",
    [
        tether.ReplayTRPO(buffer_size=640, random_steps=64, **SMALL),
        tether.ActorCritic(buffer_size=640, learning_starts=0, **SMALL),
    ],
    ids=lambda algorithm: algorithm.name,
)
@pytest.mark.slow
def test_a_checkpoint_has_only_the_filled_rows_and_the_rest_are_never_read(algorithm, tmp_path, monkeypatch):
    def filled_with_junk(template, device):
        junk = math.nan if template.dtype.kind == "f" else 1
        return jax.numpy.full(template.shape, junk, template.dtype, device=device)

    uninterrupted = quick("toys:Drift", algorithm, steps=768)
    monkeypatch.setattr(partial_transfer, "_PIECE_BYTES", 200)
    monkeypatch.setattr(partial_transfer, "_unwritten", filled_with_junk)
    quick("toys:Drift", algorithm, steps=768, out=tmp_path, callback=lambda line: line["update"] == 3)
    arrays = safetensors.numpy.load_file(checkpoint.path_of(tmp_path, 3, 0))
    assert {array.shape[:2] for name, array in arrays.items() if ".store." in name} == {(3 * 16, 4)}
    tether.resume(tmp_path, callback=lambda line: line["update"] == 11)
    resumed = tether.resume(tmp_path)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(uninterrupted.policy.controller))


@pytest.mark.parametrize("rows", [0, 1, 7, 10])
def test_rows_come_back_from_a_device_in_pieces_as_they_went(rows, monkeypatch):
    monkeypatch.setattr(partial_transfer, "_PIECE_BYTES", 24)
    array = np.arange(20, dtype=np.float32).reshape(10, 2)
    on_device = partial_transfer.put(array, rows, jax.devices()[0])
    np.testing.assert_array_equal(partial_transfer._fetched(on_device, rows), array[:rows])


# Trains and resumes with wide observations, and prints the peak memory of its process in kilobytes.
PEAK_MEMORY_SCRIPT = f"""
import gymnasium as gym, tether, toys
env = lambda: toys.Anything(gym.spaces.Box(-1, 1, (300,)), gym.spaces.Box(-1, 1, (2,)))
algorithm = tether.ReplayTRPO(**{SMALL})
stop = lambda line: line["update"] % 2 == 0
tether.train(env, algorithm, out="run", callback=stop, envs=4, workers=0, eval_episodes=0, checkpoint_seconds=0)
tether.resume("run", env=env, callback=stop)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_steps_taken_and_not_the_buffers_2_gigabytes(tmp_path):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    peak_kilobytes = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT], cwd=tmp_path, env=env))
    assert peak_kilobytes * 1024 < 1.4e9
    assert all(path.stat().st_size < 2e7 for path in tmp_path.glob("run/checkpoints/*"))


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else 1


def read_back(value, tmp_path):
    """Write a settings file with the value as an argument, under an awkward name, and return the file's table."""
    plan = Plan("X-v0", tether.PPO(), env_args={"a b.\n": value})
    (tmp_path / "a.toml").write_bytes(config.to_text(plan).encode())
    return config.read(tmp_path / "a.toml")


WRAPPERS = [lambda inner: [inner], lambda inner: {"a": inner}, lambda inner: (inner,)]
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
    *(nested(depth, wrap) for depth in (16, 140) for wrap in WRAPPERS),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_an_argument_comes_back_as_it_was(value, tmp_path):
    table = read_back(value, tmp_path)
    assert repr(config.to_plan(table).env_args) == repr({"a b.\n": value})
    # Comparing lists lets the same NaN object equal itself.
    assert [table["env_args"]["a b.\n"]] == [config.storable_argument(value)]


def test_an_argument_that_no_file_holds_is_to_be_passed_again(tmp_path):
    circular = []
    circular += [circular, circular]
    too_deep = nested(400, lambda inner: {"a": inner})
    for value in (circular, too_deep, 10**5000, np.ones(3), [object()], (np.float32(1),)):
        with pytest.raises(tether.TetherError, match="Python objects"):
            config.to_plan(read_back(value, tmp_path))


def market(prices, **others):
    return Counter(length=len(prices) % 100)


def test_a_run_with_a_year_of_prices_resumes_evaluates_and_reports(tmp_path, tether_command):
    prices = [*np.random.default_rng(0).random(52_559), math.nan]
    run = quick(f"{__file__}:market", env_args={"prices": prices}, out=tmp_path / "run", steps=64).folder
    assert (run / config.NAME).stat().st_size > config.MAX_BYTES
    np.testing.assert_array_equal(config.arguments_of(config.read(run / config.NAME))["prices"], prices)
    assert tether.resume(run, steps=128, env_args={"prices": prices}).steps == 128
    assert json.loads(tether_command("eval", run, "--json")[1])["mean_length"] == 60
    assert tether_command("report", run)[0] == 0
    assert (run / "report.html").stat().st_size < 500_000


def test_what_could_not_be_read_back_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(tether.TetherError, match="not valid text"):
        quick(market, env_args={"prices": [1], "\ud800": 1}, out=tmp_path / "run")
    monkeypatch.setattr(config, "MAX_VERSIONED_BYTES", 5000)
    with pytest.raises(tether.TetherError, match="Put the data in a file"):
        quick(market, env_args={"prices": [1] * 5001}, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_every_file_is_as_open_to_colleagues_as_the_umask_says(tmp_path):
    previous_umask = os.umask(0o002)
    try:
        quick(Drift, out=tmp_path)
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {0o664}


@pytest.fixture
def windows(monkeypatch):
    """Imitate Windows, on which an open file can be neither replaced nor removed."""

    def failing_on_open_files(function):
        def call(*paths, dir_fd=None):
            folder = os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else ""
            open_files = {file.path for file in psutil.Process().open_files()}
            if any(str(Path(folder, path)) in open_files for path in paths):
                raise PermissionError(13, "The file is being used by another process")
            return function(*(Path(folder, path) for path in paths))

        return call

    monkeypatch.setattr(files, "_RETRY_PAUSES", (0,))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, failing_on_open_files(getattr(os, name)))


def test_a_run_outlasts_programs_that_hold_its_files_open(windows, tmp_path):
    def hold_files_open(line):
        if line["update"] == 2:
            for path in (tmp_path / "policy.safetensors", checkpoint.path_of(tmp_path, 1, 0)):
                held.enter_context(path.open("rb"))
        if line["update"] == 5:
            held.close()

    with contextlib.ExitStack() as held, pytest.warns(UserWarning, match="policy.safetensors: another program"):
        run = quick(Drift, out=tmp_path, steps=384, checkpoint_seconds=0, callback=hold_files_open)
    assert checkpoint.saved_updates(tmp_path, 0) == [6, 5]
    np.testing.assert_array_equal(flat(tether.load(tmp_path).controller), flat(run.policy.controller))


def test_a_run_that_fails_at_once_leaves_no_folder_though_its_lock_was_open(windows, tmp_path):
    with pytest.raises(tether.TetherError, match="not valid text"):
        quick(market, env_args={"prices": [1], "\ud800": 1}, out=tmp_path / "runs/a")
    assert not list(tmp_path.iterdir())
