"""Runs in each earlier format, for every rule and way of enforcing.

Beside each, `expected.json` has what the Tether that wrote it did: its actions, and its metrics on resuming.
"""

import json
import re
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import pytest
import safetensors.numpy
import tomli_w
from bench import flat, quick
from toys import Drift

import tether
from tether.algorithms.catalogue import RULES
from tether.limits.catalogue import WAYS
from tether.storage import config
from tether.training.plan import Plan

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("samples/*/*/expected.json"))


def test_the_samples_cover_the_rules_and_ways_of_the_first_release():
    tables = [tomllib.loads((run / "config.toml").read_text()) for run in SAMPLES if run.parent.name == "version-1"]
    assert {table["algo"] for table in tables} == RULES.keys() - {"sac"}
    assert {table["enforce"] for table in tables if "enforce" in table} == WAYS.keys()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_old_run_acts_alike_reports_exports_and_resumes(sample, tmp_path, tether_command):
    run, expected = shutil.copytree(sample, tmp_path / "run"), json.loads((sample / "expected.json").read_text())
    policy = tether.load(run)
    actions = [policy.act(observation, sample=False) for observation in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert tether_command("report", run)[0] == tether_command("export", run, "--onnx", tmp_path / "x.onnx")[0] == 0

    again = {"algorithm": tether.PPO(optimiser=optax.adamw(0.01))} if "optax" in sample.name else {}
    lines = tether.resume(run, steps=80, **again).metrics
    assert [line["update"] for line in lines] == [1, 2, 3, 4, 5]
    # Version 1 steered by other estimates, so under limits only the first rollout is the same. Without, every figure
    # is, and those of the second update show that the optimisers' averages came through.
    steered_otherwise = sample.parent.name == "version-1" and "enforce" in (sample / "config.toml").read_text()
    for line, had in zip(lines[3:], expected["resumed"][: 1 if steered_otherwise else 2], strict=False):
        names = ["steps", "episodes"] if steered_otherwise else had
        for name in names:
            assert line[name] == had[name] or np.allclose(line[name], had[name], rtol=2e-3, atol=1e-6), name
    assert [line["update"] for line in tether.resume(run, steps=96, **again).metrics][-1] == 6


@pytest.mark.parametrize(("rule", "gained"), [(tether.PPO(), "apart"), (tether.ReplayTRPO(), "lag")])
def test_a_runs_settings_that_lack_a_later_one_keep_the_learner_that_they_had(rule, gained, tmp_path):
    table = config.to_table(Plan("Pendulum-v1", rule))
    for left_out, expected in ([gained], False), ([gained, "gamma"], True):
        (tmp_path / "x.toml").write_text(tomli_w.dumps({name: table[name] for name in table if name not in left_out}))
        assert getattr(config.to_plan(config.read(tmp_path / "x.toml")).algorithm, gained) is expected


@pytest.mark.parametrize("optimiser", ["adam", "rmsprop", "soap", optax.adamw(0.01)], ids=range(4))
def test_no_stored_name_is_one_of_optaxs(optimiser, tmp_path):
    quick(Drift, tether.A2C(rollout=16, optimiser=optimiser), out=tmp_path)
    names = [name for name in safetensors.numpy.load_file(next(tmp_path.glob("checkpoints/*"))) if "optimiser" in name]
    ours = r"learner\.rule\.optimiser\.(steps|momentum|power|slots\.\d+\.[a-z.]+|arrays\.\d+)"
    assert names and all(re.fullmatch(ours, name) for name in names)


class Renamed(NamedTuple):
    inner: optax.OptState
    extra: tuple = ()


def as_in_another_optax(transformation, extra=()):
    def update(gradient, state, weights):
        change, inner = transformation.update(gradient, state.inner, weights)
        return change, state._replace(inner=inner)

    return optax.GradientTransformation(lambda weights: Renamed(transformation.init(weights), extra), update)


def test_a_run_resumes_whatever_a_later_optax_does_to_its_states(tmp_path, monkeypatch):
    def rule(optimiser):
        return tether.A2C(rollout=16, optimiser=optimiser, schedule="constant")

    adam = optax.adam(0.01)
    whole = quick("toys:Drift", rule(adam))
    for name in "ab":
        quick("toys:Drift", rule(adam), steps=128, out=tmp_path / name)
    renamed = tether.resume(tmp_path / "a", algorithm=rule(as_in_another_optax(adam)), steps=256)
    np.testing.assert_array_equal(flat(renamed.policy.controller), flat(whole.policy.controller))

    # In the same Optax, a state of another form is another optimiser.
    with pytest.raises(tether.TetherError, match="does not fit this run"):
        tether.resume(tmp_path / "b", algorithm=rule(optax.rmsprop(0.01)), steps=256)
    monkeypatch.setattr(optax, "__version__", "99")
    with pytest.warns(UserWarning, match="optimiser starts afresh"):
        grown = tether.resume(tmp_path / "b", algorithm=rule(as_in_another_optax(adam, (np.zeros(3, "f"),))), steps=256)
    assert grown.metrics[2]["loss"] == whole.metrics[2]["loss"] and grown.steps == 256
