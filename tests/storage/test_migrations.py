"""Runs and studies in each earlier format still open, for every algorithm and constraint method.

Each sample run has an `expected.json`, with the actions that the release that wrote it gave for some observations.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
import tomllib
import types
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
from tether.storage.study_file import StudyFile
from tether.training.setup import set_up
from tether.training.state import first_state

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("samples/*/*/expected.json"))
for_each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
pytestmark = pytest.mark.filterwarnings("ignore:the setting .* no longer exists")


def test_the_samples_cover_the_algorithms_and_constraint_methods_of_the_first_release():
    tables = [tomllib.loads((run / "config.toml").read_text()) for run in SAMPLES if run.parent.name == "version-1"]
    assert {table["algo"] for table in tables} == ALGORITHMS.keys() - {"sac", "cma-es", "model-gradient"}
    assert {table["enforce"] for table in tables if "enforce" in table} == CONSTRAINT_METHODS.keys()


@for_each_sample
def test_an_old_run_acts_alike_reports_exports_and_resumes(sample, tmp_path, tether_command):
    run = shutil.copytree(sample, tmp_path / "run")
    expected = json.loads((sample / "expected.json").read_text())
    policy = tether.load(run)
    actions = [policy.act(observation, sample=False) for observation in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert tether_command("report", run)[0] == 0
    assert tether_command("export", run, "--onnx", tmp_path / "policy.onnx")[0] == 0

    objects = {"algorithm": tether.PPO(optimiser=optax.adamw(0.01))} if "optax" in sample.name else {}
    old_lines = [json.loads(line) for line in (sample / "metrics.jsonl").read_text().splitlines()]
    old_steps = old_lines[-1]["steps"]
    lines = tether.resume(run, steps=old_steps + 32, **objects).metrics
    assert lines[:3] == old_lines
    assert [line["update"] for line in lines] == [1, 2, 3, 4, 5]
    # Learning has changed since, but the first new rollout is collected by the stored policy, as it was then.
    if expected.get("resumed"):
        assert lines[3]["steps"] == expected["resumed"][0]["steps"]
        assert lines[3]["episodes"] == expected["resumed"][0]["episodes"]

    # The run is now stored in the current formats, and resumes from those too.
    assert tether.resume(run, steps=old_steps + 48, eval_episodes=0, **objects).metrics[-1]["update"] == 6


@for_each_sample
def test_no_array_of_an_old_checkpoint_is_lost_or_renamed(sample):
    table = config.read(sample / config.NAME)
    table.pop("start_from", None)
    if "optax" in sample.name:
        table["optimiser"] = optax.adamw(0.01)
    plan = config.to_plan(table)
    path = max(sample.glob("checkpoints/*"))
    with contextlib.closing(plan.environment()) as environment:
        setup = set_up(plan.resolved(environment), environment)
        state = checkpoint.load(path, first_state(setup))
    loaded = trees.to_arrays(state.learner, "learner")
    stored = {name: array for name, array in safetensors.numpy.load_file(path).items() if name.startswith("learner.")}

    # These statistics served guesses at the kind of a limit, which training no longer makes.
    stored = {name: array for name, array in stored.items() if not name.endswith(("quiet", "binary", "lowest_last"))}

    is_version_3 = sample.parent.name == "version-3"
    has_removed_settings = sample.name == "replay-trpo-old-switches"
    if is_version_3 and not has_removed_settings:
        gained = {f"learner.objective.gauge.{name}" for name in ("extent.highest_survived", "estimate.truncated")}
        assert loaded.keys() == stored.keys() | gained

    # Early versions kept a variance and the budget in other forms, and a replay buffer is padded with empty rows.
    may_change = ["variance", "verdict_steps", ".buffer."]
    # Where the learner has gained a critic or a head, the state of the critics' optimiser starts afresh.
    if has_removed_settings or ("replay" in sample.name and not is_version_3):
        may_change.append("critic_optimiser")
    for name, array in stored.items():
        if not any(part in name for part in may_change):
            assert any(np.array_equal(array, loaded_array) for loaded_array in loaded.values()), name


def test_a_settings_file_that_names_a_removed_setting_opens_and_says_if_that_matters(tmp_path):
    file = tmp_path / "x.toml"
    file.write_text('env = "Pendulum-v1"\nalgo = "replay-trpo"\nlag = false\nspan_episodes = true\nmax_kl = 0.2')
    with pytest.warns(UserWarning, match="lag = False is ignored") as warned:
        assert config.to_plan(config.read(file)).algorithm == tether.ReplayTRPO(max_kl=0.2)
    assert len(warned) == 1


@pytest.mark.parametrize(("early", "return_steps"), [(8, None), (1, 1)])
def test_replay_trpos_removed_settings_open_with_their_meaning_and_stay_trpos(early, return_steps):
    table = {
        "env": "Pendulum-v1",
        "algo": "replay-trpo",
        "return_steps": 1,
        "early_return_steps": early,
        "recency": 3.0,
    }
    with pytest.warns(UserWarning, match="damping = 0.5 is ignored") as warned:
        assert config.to_plan(table | {"damping": 0.5}).algorithm == tether.ReplayTRPO(return_steps=return_steps)
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="damping = 0.5 is ignored"):
        config.to_plan({"env": "Pendulum-v1", "damping": 0.5})
    assert config.to_plan({"env": "Pendulum-v1", "algo": "trpo", "damping": 0.5}).algorithm.damping == 0.5


def test_a_field_that_is_renamed_in_the_code_keeps_its_name_on_disk(monkeypatch):
    class Renamed(NamedTuple):
        count: np.ndarray

    Renamed.__module__ = "tether.somewhere"
    with pytest.raises(NotImplementedError, match="has no stored name"):
        trees.to_arrays(Renamed(np.ones(1)))
    monkeypatch.setitem(schema.STORED_NAMES, Renamed, {"count": "total"})
    assert trees.to_arrays([Renamed(np.ones(1))], "moments") == {"moments.0.total": 1}
    assert trees.from_arrays(Renamed(np.zeros(1)), {"total": np.ones(1)}).count == 1


@pytest.mark.parametrize("kind", schema.STORED_NAMES, ids=lambda kind: kind.__name__)
def test_the_schema_names_each_stored_field_once(kind):
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]
    else:
        fields = kind._fields
    names = schema.STORED_NAMES[kind]
    assert names.keys() == set(fields)
    assert len(set(names.values())) == len(names)


@pytest.mark.parametrize("optimiser", ["adam", "rmsprop", "soap", optax.adamw(0.01)], ids=range(4))
def test_no_stored_name_is_one_of_optaxs(optimiser, tmp_path):
    quick(Drift, tether.A2C(rollout=16, optimiser=optimiser), out=tmp_path)
    arrays = safetensors.numpy.load_file(next(tmp_path.glob("checkpoints/*")))
    names = [name for name in arrays if "optimiser" in name]
    tethers_names = r"learner\.rule\.optimiser\.(steps|momentum|power|slots\.\d+\.[a-z.]+|arrays\.\d+)"
    assert names
    assert all(re.fullmatch(tethers_names, name) for name in names)


class WrappedState(NamedTuple):
    inner: optax.OptState
    extra: tuple = ()


def as_in_another_optax(transformation, extra=()):
    """Return the same optimiser with its state under other names, and with any `extra` arrays in that state."""

    def update(gradient, state, weights):
        change, inner = transformation.update(gradient, state.inner, weights)
        return change, state._replace(inner=inner)

    return optax.GradientTransformation(lambda weights: WrappedState(transformation.init(weights), extra), update)


def test_a_run_resumes_whatever_a_later_optax_does_to_its_states(tmp_path, monkeypatch):
    def a2c_with(optimiser):
        return tether.A2C(rollout=16, optimiser=optimiser, schedule="constant")

    adam = optax.adam(0.01)
    uninterrupted = quick("toys:Drift", a2c_with(adam))
    for name in "ab":
        quick("toys:Drift", a2c_with(adam), steps=128, out=tmp_path / name)
    renamed = tether.resume(tmp_path / "a", algorithm=a2c_with(as_in_another_optax(adam)), steps=256)
    np.testing.assert_array_equal(flat(renamed.policy.controller), flat(uninterrupted.policy.controller))

    # In the same Optax, a state of another form is another optimiser.
    with pytest.raises(tether.TetherError, match="does not fit this run"):
        tether.resume(tmp_path / "b", algorithm=a2c_with(optax.rmsprop(0.01)), steps=256)
    monkeypatch.setattr(optax, "__version__", "99")
    with_larger_state = as_in_another_optax(adam, extra=(np.zeros(3, np.float32),))
    with pytest.warns(UserWarning, match="optimiser starts afresh"):
        restarted = tether.resume(tmp_path / "b", algorithm=a2c_with(with_larger_state), steps=256)
    assert restarted.metrics[2]["loss"] == uninterrupted.metrics[2]["loss"]
    assert restarted.steps == 256


@pytest.mark.slow
def test_a_study_of_the_last_release_keeps_its_runs_and_is_extended(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "samples/version-3/study", tmp_path / "study")
    before = [tether.load(folder / f"seed{seed}").digest() for seed in range(2)]
    options = {"steps": 48, "envs": 2, "workers": 0, "max_episode_steps": 10, "eval_episodes": 2}
    options |= {"network": tether.Network(hidden=(3,)), "limits": [tether.Limit("effort", 5, "abs(action[0])")]}
    study = tether.sweep("Pendulum-v1", tether.A2C(rollout=8), seeds=3, out=folder, **options)
    assert [run.policy.digest() for run in study.runs[:2]] == before
    assert len(study.runs) == 3
    assert not study.failures


def write_study_of_version_1(folder, subject):
    content = {"version": 1, "subject": subject, "trials": [], "looks": 0, "best": None, "findings": []}
    (folder / "study.json").write_text(json.dumps(content))


def test_a_study_of_version_1_still_recognises_its_objects_by_their_hashes(tmp_path):
    def study_with(gain):
        arguments = {"controller": functools.partial(types.SimpleNamespace, gains=np.full(3, gain))}
        return StudyFile.of("sweep", {"env_args": arguments}, vary={}, files={})

    # This hash was computed by the release that wrote version 1.
    arguments = {"controller": "partial with the hash 06acf1eff0"}
    write_study_of_version_1(tmp_path, {"kind": "sweep", "env_args": arguments, "vary": []})
    study_with(1.0).continued(tmp_path)
    with pytest.raises(tether.TetherError, match="holds another study"):
        study_with(2.0).continued(tmp_path)


def test_a_study_of_version_1_that_started_from_a_policy_object_continues(tmp_path):
    def study_from(start):
        return StudyFile.of("sweep", {"start_from": start}, vary={}, files={})

    write_study_of_version_1(tmp_path, {"kind": "sweep", "start_from": "Policy with the hash 0123456789", "vary": []})
    with pytest.raises(tether.TetherError, match="holds another study"):
        study_from("runs/other").continued(tmp_path)
    study_from(tether.load(SAMPLES[0])).continued(tmp_path).write(tmp_path)
    # From then on, the study tells one policy from another again.
    with pytest.raises(tether.TetherError, match="holds another study"):
        study_from(tether.load(SAMPLES[1])).continued(tmp_path)
