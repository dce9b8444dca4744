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
from tether.expressions.expression import Expression

COST = [tether.Limit("cost", 100)]
SHORT = tether.A2C(rollout=4, optimiser="adam")


def workers_alive():
    return [child for child in psutil.Process().children(recursive=True) if "tether" in " ".join(child.cmdline()[1:])]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("field", ["observation", "reward", "cost"])
@pytest.mark.slow
def test_a_value_that_is_not_finite_names_the_copy_step_and_field(field, value, tmp_path):
    # The first two made are only inspected, so the fifth is copy 2.
    count = itertools.count()
    with pytest.raises(RunFailed, match=rf"copy 2, step 7 .*{field}.* is {value}"):
        quick(lambda: Faulty(field if next(count) == 4 else None, value=value), SHORT, limits=COST, out=tmp_path)
    sound = quick(Faulty, SHORT, limits=COST, callback=lambda line: True)
    np.testing.assert_array_equal(flat(tether.load(tmp_path).controller), flat(sound.policy.controller))
    assert json.loads((tmp_path / "summary.json").read_text())["stopped"] == "failed"


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_shows_the_users_own_traceback(workers, tmp_path):
    spared = os.getpid() if workers else None
    with pytest.raises(RunFailed, match=r"(?s)step 7.*toys\.py.*raise ZeroDivisionError.*the boiler burst") as caught:
        quick(lambda: Faulty("raise", spared=spared), SHORT, workers=workers, out=tmp_path)
    assert "copies.py" not in str(caught.value) and not workers_alive()
    assert tether.load(tmp_path).act(np.zeros(1)) in (0, 1)


def test_a_killed_worker_is_a_prompt_error():
    with pytest.raises(RunFailed, match=r"worker with copies 2 to 3 died \(signal 9\)"):
        quick(Faulty, SHORT, env_args={"fault": "kill", "spared": os.getpid()}, workers=1)
    assert not workers_alive()


@pytest.mark.parametrize("workers", [0, 3])
def test_a_factory_that_returns_one_object_is_refused(workers, tmp_path):
    env = Counter()
    with pytest.raises(tether.TetherError, match="same environment every time"):
        quick(lambda: env, workers=workers, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_fault_ends_the_command_with_status_1(tether_command, tmp_path):
    status, _, error = tether_command("train", "toys:Faulty", "--env-arg", "fault=reward", "--out", tmp_path)
    assert status == 1 and "copy 0, step 7" in error and "Traceback" not in error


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
    assert status == 1 and fault in output


def test_check_finds_an_observation_outside_its_space(tether_command):
    output = tether_command("check", "toys:Faulty", "--env-arg", "fault=observation", "--env-arg", "value=-2")[1]
    assert "observation[0] is -14, outside its space's [0, inf]" in output


def test_check_describes_a_sound_environment(tether_command):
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
    ("text", "value"),
    [
        ("speed > 3.2", 1),
        ("1 < speed < 3", 0),
        ("-(speed > 1) - (speed > 2)", -2),
        ("hypot(obs[0], obs[-1]) / 2", 2.5),
        ("max(0, abs(action['turn'][0]) - 1, 0.1) + min(speed, 2) ** 2 % 3", 1.5),
        ("info['odd key'] * 2", 14),
    ],
)
def test_an_expression_computes_what_it_says(text, value):
    assert Expression(text)(np.array([3, 4]), {"turn": np.array([-1.5])}, {"speed": 4, "odd key": 7}) == value


@pytest.mark.parametrize(
    ("text", "column"),
    [("speed >", 7), ("1 + open('x')", 4), ("speed.real", 0), ("obs[speed]", 4), ("1 + 'a'", 4), ("2 * abs(1, 2)", 4)],
)
def test_a_malformed_expression_points_at_its_fault(text, column):
    with pytest.raises(tether.TetherError) as caught:
        tether.Limit("cost", 1, text)
    assert str(caught.value).splitlines()[2] == " " * (4 + column) + "^"


@pytest.mark.parametrize("text", ["1+" * 300 + "1", "-" * 400 + "1", "(" * 240 + "1" + ")" * 240, "", "1\0"])
def test_an_oversized_or_empty_expression_is_refused(text):
    with pytest.raises(tether.TetherError, match=r"may have 500 characters|nested more than|not a whole expression"):
        tether.Limit("cost", 1, text)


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
    assert not isinstance(caught.value, RunFailed) and not (tmp_path / "run").exists()


def test_a_comparison_with_nan_does_not_look_safe():
    assert np.isnan(Expression("speed > 3")(None, None, {"speed": np.nan}))


def test_a_dead_worker_of_a_gymnasium_vector_is_named_and_takes_the_others_with_it():
    made = []

    def make():
        made.append(AsyncVectorEnv([Counter, lambda: Faulty("kill")], context="spawn"))
        return made[-1]

    with pytest.raises(RunFailed, match="one of its workers died"), warnings.catch_warnings(action="ignore"):
        quick(make, envs=None)
    assert not any(process.is_alive() for process in made[0].processes)
