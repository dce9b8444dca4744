"""Runs in each earlier format, for every rule and way of enforcing.

Beside each, `expected.json` has what the Tether that wrote it did: its actions on some observations.
"""

import contextlib
import dataclasses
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
from bench import flat, quick
from toys import Drift

import tether
from tether.algorithms.catalogue import ALGORITHMS
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.storage import checkpoint, config, schema, trees
from tether.training.setup import set_up
from tether.training.state import first_state

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("samples/*/*/expected.json"))
pytestmark = pytest.mark.filterwarnings("ignore:the setting .* no longer exists")


def test_the_samples_cover_the_rules_and_ways_of_the_first_release():
    tables = [tomllib.loads((run / "config.toml").read_text()) for run in SAMPLES if run.parent.name == "version-1"]
    assert {table["algo"] for table in tables} == ALGORITHMS.keys() - {"sac"}
    assert {table["enforce"] for table in tables if "enforce" in table} == CONSTRAINT_METHODS.keys()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_old_run_acts_alike_reports_exports_and_resumes(sample, tmp_path, tether_command):
    run, expected = shutil.copytree(sample, tmp_path / "run"), json.loads((sample / "expected.json").read_text())
    policy = tether.load(run)
    actions = [policy.act(observation, sample=False) for observation in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert tether_command("report", run)[0] == tether_command("export", run, "--onnx", tmp_path / "x.onnx")[0] == 0

    again = {"algorithm": tether.PPO(optimiser=optax.adamw(0.01))} if "optax" in sample.name else {}
    before = [json.loads(line) for line in (sample / "metrics.jsonl").read_text().splitlines()]
    lines = tether.resume(run, steps=before[-1]["steps"] + 32, **again).metrics
    assert lines[:3] == before and [line["update"] for line in lines] == [1, 2, 3, 4, 5]
    # It goes on with today's learner. But the first new rollout is played by the stored policy, as it was then.
    for had in expected.get("resumed", [])[:1]:
        assert (lines[3]["steps"], lines[3]["episodes"]) == (had["steps"], had["episodes"])
    assert tether.resume(run, steps=before[-1]["steps"] + 48, **again).metrics[-1]["update"] == 6


def newest_checkpoint(run):
    return safetensors.numpy.load_file(max(run.glob("checkpoints/*")))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_array_of_an_old_checkpoint_is_lost_or_renamed(sample, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    table = config.read(run / config.NAME) | ({"optimiser": optax.adamw(0.01)} if "optax" in sample.name else {})
    plan = config.to_plan({name: value for name, value in table.items() if name != "start_from"})
    with contextlib.closing(plan.environment()) as environment:
        setup = set_up(plan.resolved(environment), environment)
        state = checkpoint.load(max(run.glob("checkpoints/*")), first_state(setup))
    stored, loaded = newest_checkpoint(sample), trees.named(state.learner, "learner")
    if sample.parent.name == "version-3" and "old-switches" not in sample.name:
        assert loaded.keys() == {name for name in stored if name.startswith("learner.")}
    # Where a learner gained a critic or a head, only the averages of the critics' optimiser start afresh.
    gained = sample.name == "replay-trpo-old-switches" or ("replay" in sample.name and "3" not in sample.parent.name)
    # Early versions kept a variance and the budget in other forms, and a buffer is padded with empty rows.
    changed = r"variance|verdict_steps|\.buffer\." + (r"|critic_optimiser" if gained else "")
    for name, array in stored.items():
        if name.startswith("learner.") and not re.search(changed, name):
            assert any(np.array_equal(array, found) for found in loaded.values()), name


def test_a_settings_file_that_names_a_removed_setting_opens_and_says_if_that_matters(tmp_path):
    file = tmp_path / "x.toml"
    file.write_text('env = "Pendulum-v1"\nalgo = "replay-trpo"\nlag = false\nspan_episodes = true\nmax_kl = 0.2')
    with pytest.warns(UserWarning, match="lag = False is ignored") as warned:
        assert config.to_plan(config.read(file)).algorithm == tether.ReplayTRPO(max_kl=0.2)
    assert len(warned) == 1


def test_a_field_that_is_renamed_in_the_code_keeps_its_name_on_disk(monkeypatch):
    class Renamed(NamedTuple):
        count: np.ndarray

    Renamed.__module__ = "tether.somewhere"
    with pytest.raises(NotImplementedError, match="has no stored name"):
        trees.named(Renamed(np.ones(1)))
    monkeypatch.setitem(schema.STORED_NAMES, Renamed, {"count": "total"})
    assert trees.named([Renamed(np.ones(1))], "moments") == {"moments.0.total": 1}
    assert trees.filled(Renamed(np.zeros(1)), {"total": np.ones(1)}).count == 1


@pytest.mark.parametrize("kind", schema.STORED_NAMES, ids=lambda kind: kind.__name__)
def test_the_schema_names_each_stored_field_once(kind):
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]
    else:
        fields = kind._fields
    names = schema.STORED_NAMES[kind]
    assert names.keys() == set(fields) and len(set(names.values())) == len(names)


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


@pytest.mark.slow
def test_a_study_of_the_last_release_keeps_its_runs_and_is_extended(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "samples/version-3/study", tmp_path / "study")
    before = [tether.load(folder / f"seed{seed}").digest() for seed in range(2)]
    options = {"steps": 48, "envs": 2, "workers": 0, "max_episode_steps": 10, "eval_episodes": 2}
    options |= {"network": tether.Network(hidden=(3,)), "limits": [tether.Limit("effort", 5, "abs(action[0])")]}
    study = tether.sweep("Pendulum-v1", tether.A2C(rollout=8), seeds=3, out=folder, **options)
    assert [run.policy.digest() for run in study.runs[:2]] == before and len(study.runs) == 3 and not study.failures
