"""A fault in an environment or in a cost is reported with what went wrong, and where."""

import itertools
import json
import os
import warnings

import numpy as np
import psutil
import pytest
import toys
from bench import flat, quick
from gymnasium.vector import AsyncVectorEnv
from toys import Counter, Faulty

import tether
from tether.errors import RunFailed

LIMITS = [tether.Limit("cost", 100)]
SHORT_A2C = tether.A2C(rollout=4, optimiser="adam")


def workers_alive():
    return [child for child in psutil.Process().children(recursive=True) if "tether" in " ".join(child.cmdline()[1:])]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("field", ["observation", "reward", "cost"])
@pytest.mark.slow
def test_a_value_that_is_not_finite_names_the_environment_step_and_field(field, value, tmp_path):
    instance_numbers = itertools.count(1)

    def make():
        # The first two instances are only inspected, so the fifth is environment 2.
        return Faulty(field if next(instance_numbers) == 5 else None, value=value)

    with pytest.raises(RunFailed, match=rf"environment 2, step 7 .*{field}.* is {value}"):
        quick(make, SHORT_A2C, limits=LIMITS, out=tmp_path)
    # The saved policy is that of the one update before the fault.
    after_one_update = quick(Faulty, SHORT_A2C, limits=LIMITS, callback=lambda line: True)
    np.testing.assert_array_equal(flat(tether.load(tmp_path).controller), flat(after_one_update.policy.controller))
    assert json.loads((tmp_path / "summary.json").read_text())["stopped"] == "failed"


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_shows_the_users_own_traceback(workers, tmp_path):
    spared = os.getpid() if workers else None
    with pytest.raises(RunFailed, match=r"(?s)step 7.*toys\.py.*raise ZeroDivisionError.*the boiler burst") as caught:
        quick(lambda: Faulty("raise", spared=spared), SHORT_A2C, workers=workers, out=tmp_path)
    assert "serial.py" not in str(caught.value)
    assert not workers_alive()
    assert tether.load(tmp_path).act(np.zeros(1)) in (0, 1)


def test_a_killed_worker_is_reported_with_its_signal():
    with pytest.raises(RunFailed, match=r"worker with environments 2 to 3 died \(signal 9\)"):
        quick(Faulty, SHORT_A2C, env_args={"fault": "kill", "spared": os.getpid()}, workers=1)
    assert not workers_alive()


@pytest.mark.parametrize("workers", [0, 3])
def test_a_factory_that_returns_one_object_is_refused(workers, tmp_path):
    env = Counter()
    with pytest.raises(tether.TetherError, match="same environment every time"):
        quick(lambda: env, workers=workers, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_fault_ends_the_command_with_status_1(tether_command, tmp_path):
    status, _, error = tether_command("train", "toys:Faulty", "--env-arg", "fault=reward", "--out", tmp_path)
    assert status == 1
    assert "environment 0, step 7" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("env", "argument", "fault"),
    [
        ("Faulty", "fault=four", "4 values, as older Gym"),
        ("Faulty", "fault=shape", "shape (1,), but is float64 of shape (3,)"),
        ("Faulty", "fault=observation", "observation[0] is nan"),
        ("Faulty", "fault=raise", "the boiler burst"),
        ("Counter", "length=-1", "had not ended after 10,000 steps"),
        ("Drift", "seeded=false", "the seed is ignored"),
    ],
)
def test_check_finds_faults(tether_command, env, argument, fault):
    status, output, _ = tether_command("check", f"{toys.__file__}:{env}", "--env-arg", argument)
    assert status == 1
    assert fault in output


def test_check_finds_an_observation_outside_its_space(tether_command):
    _, output, _ = tether_command("check", "toys:Faulty", "--env-arg", "fault=observation", "--env-arg", "value=-2")
    assert "observation[0] is -14, outside its space's [0, inf]" in output


def test_check_describes_a_valid_environment(tether_command):
    status, output, _ = tether_command("check", "toys:Counter")
    assert status == 0
    for fact in (
        "box(1,)",
        "choice in [0, 1]",
        "steps/s",
        "mean 10, from 10 to 10",
        "info keys       cost",
        "no faults",
    ):
        assert fact in output


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (tether.Limit("heat", 1), r'info\["heat"\].*gave only: cost'),
        (tether.Limit("heat", 1, "cots > 1"), "There is no 'cots', only: cost"),
        (tether.Limit("heat", 1, "obs[3]"), "Index 3 is out of range"),
    ],
)
def test_a_cost_that_cannot_be_read_is_refused_before_training(limit, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message) as caught:
        quick(Counter, limits=[limit], out=tmp_path / "run")
    assert not isinstance(caught.value, RunFailed)
    assert not (tmp_path / "run").exists()


def test_a_dead_worker_of_a_gymnasium_vector_is_reported_and_the_other_workers_end():
    made = []

    def make():
        made.append(AsyncVectorEnv([Counter, lambda: Faulty("kill")], context="spawn"))
        return made[-1]

    with pytest.raises(RunFailed, match="one of its workers died"), warnings.catch_warnings(action="ignore"):
        quick(make, envs=None)
    assert not any(process.is_alive() for process in made[0].processes)
