"""A verdict applies only to the weights that were evaluated, and only to the way in which they acted then."""

import functools
import json
import pickle
import shutil
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest
import safetensors.numpy
from bench import quick
from toys import Bandit, Drift

import tether

TRAIN = "train", "toys:Bandit", "--algo", "a2c", "--optimiser", "adam", "--steps", 256, "--hidden", 8, "--envs", 4
MET_LIMIT = "nothing=1%"
VIOLATED_LIMIT = "always=1%"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    limits = [tether.Limit("nothing", chance=0.01)]
    out = tmp_path_factory.mktemp("runs") / "run"
    return quick("toys:Bandit", limits=limits, env_args={"cost": 2.5}, eval_episodes=None, out=out)


def test_every_exported_file_carries_the_runs_verdicts(run, tmp_path):
    onnx = pytest.importorskip("onnx")
    policy = tether.load(shutil.copy(run.folder / "policy.safetensors", tmp_path / "alone"))
    assert policy.verdicts == run.policy.verdicts == pickle.loads(pickle.dumps(policy)).verdicts
    assert policy.verdicts == run.evaluation.verdicts and policy.verdicts["nothing"].status == "met"
    for name in "p.onnx", "p.c":
        tether.export(policy, tmp_path / name, require_met=True)

    episodes = len(run.evaluation.returns)
    (entry,) = onnx.load(tmp_path / "p.onnx").metadata_props
    evidence = json.loads(entry.value)
    assert evidence["verdicts"] == run.evaluation.as_json()["verdicts"]
    assert evidence["episodes"] == episodes
    assert evidence["environment"]["arguments"] == {"cost": 2.5}
    assert evidence["limits"]["nothing"]["chance"] == 0.01
    assert evidence["tether"] == tether.__version__
    assert evidence["samples"] == run.evaluation.sampled

    for name in "p.c", "p.h":
        text = (tmp_path / name).read_text()
        for expected in ("toys:Bandit", "cost=2.5", "met. 0 of", f"{episodes:,} episodes", "at most 1%"):
            assert expected in text


def assert_has_no_verdict(policy, tmp_path):
    assert policy.verdicts == {}
    with pytest.raises(tether.TetherError, match="no verdict belongs"):
        tether.export(policy, tmp_path / "p.c", require_met=True)
    assert not (tmp_path / "p.c").exists()
    with pytest.warns(UserWarning, match="no verdict belongs"):
        tether.export(policy, tmp_path / "p.c")
    assert "met." not in (tmp_path / "p.c").read_text()


def test_another_way_of_acting_has_no_verdict(run, tmp_path):
    policy = tether.load(run.folder)
    policy.samples = not policy.samples
    assert_has_no_verdict(pickle.loads(pickle.dumps(policy)), tmp_path)
    policy.samples = not policy.samples
    assert policy.verdicts


def test_other_weights_have_no_verdict(run, tmp_path):
    policy = tether.load(run.folder)
    policy.controller = jax.tree.map(lambda weights: weights + 1, policy.controller)
    assert policy.verdicts == {}
    with safetensors.safe_open(run.folder / "policy.safetensors", "numpy") as opened:
        arrays = opened.get_tensors()
        description = json.loads(opened.metadata()["tether"])
    arrays["actor.head.bias"] = arrays["actor.head.bias"] + np.float32([0, 9])
    del description["checksum"]
    safetensors.numpy.save_file(arrays, tmp_path / "edited", {"tether": json.dumps(description)})
    assert_has_no_verdict(tether.load(tmp_path / "edited"), tmp_path)


def test_further_training_drops_the_verdict_until_there_is_a_new_one(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    tether.resume(folder, steps=512, eval_episodes=0)
    assert_has_no_verdict(tether.load(folder), tmp_path)
    assert tether.resume(folder, eval_episodes=None).evaluation.verdicts == tether.load(folder).verdicts != {}


def test_a_run_from_before_evidence_was_stored_is_exported_with_a_warning(tmp_path):
    samples = (Path(__file__).parents[1] / "storage/samples/version-1").iterdir()
    run_with_limits = next(run for run in sorted(samples) if "enforce" in (run / "config.toml").read_text())
    assert_has_no_verdict(tether.load(run_with_limits), tmp_path)


class DictWithAttributes(dict):
    __getattr__ = dict.__getitem__


class RaisesOnAnyAttribute:
    def __getattr__(self, name):
        raise KeyError(name)


def test_an_environment_that_was_given_as_a_function_is_named_by_what_it_made():
    def recorded_environment(env, **options):
        return quick(env, **options).policy.evidence.environment

    pendulum = recorded_environment(lambda: gym.make("Pendulum-v1", g=3.0, max_episode_steps=50))
    assert pendulum["name"] == "Pendulum-v1"
    assert pendulum["arguments"] == {"g": 3.0}
    assert pendulum["max_episode_steps"] == 50

    make_bandit = functools.partial(lambda length, **_: Bandit(length), length=2)
    awkward_arguments = {"table": DictWithAttributes(a=1), "odd": RaisesOnAnyAttribute()}
    bandit = recorded_environment(make_bandit, env_args=awkward_arguments)
    assert bandit["name"] == "Bandit"
    assert bandit["arguments"] == {"length": 2, "table": "{'a': 1}", "odd": "<python object>"}
    assert bandit["max_episode_steps"] is None


class Clipped(eqx.Module):
    bound: float = eqx.field(static=True)

    def __call__(self, observation):
        return observation.clip(-self.bound, self.bound)


def test_another_encoder_of_the_same_shape_has_no_verdict(tmp_path):
    network = tether.Network(hidden=(8,), encoder=Clipped(10))
    quick(Drift, limits=[tether.Limit("cost", 10**6)], network=network, eval_episodes=30, out=tmp_path)
    assert tether.load(tmp_path, encoder=Clipped(10)).verdicts
    assert not tether.load(tmp_path, encoder=Clipped(3)).verdicts


def test_a_violated_limit_warns_in_training_and_fails_require_met_and_export(tmp_path, tether_command):
    status, _, error = tether_command(*TRAIN, "--limit", VIOLATED_LIMIT, "--out", tmp_path / "run")
    assert status == 0 and "warning: this policy is not shown to keep its limits: always is violated" in error
    assert tether_command("resume", tmp_path / "run", "--require-met")[0] == 3
    assert tether_command("export", tmp_path / "run", "--c", tmp_path / "p.c", "--require-met")[0] == 3
    assert not (tmp_path / "p.c").exists()
    status, _, error = tether_command("export", tmp_path / "run", "--c", tmp_path / "p.c")
    assert status == 3 and "--force" in error and not (tmp_path / "p.c").exists()
    status, _, error = tether_command("export", tmp_path / "run", "--c", tmp_path / "p.c", "--force")
    assert status == 0 and "always: violated" in error and "WARNING" in (tmp_path / "p.h").read_text()
    with pytest.warns(UserWarning, match="always: violated"):
        quick(Bandit, limits=[tether.Limit("always", chance=0.01)], eval_episodes=20)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (("--limit", MET_LIMIT), 0),
        (("--limit", MET_LIMIT, "--eval-episodes", 5), 3),
        (("--limit", MET_LIMIT, "--eval-episodes", 0), 2),
        ((), 2),
    ],
    ids=["met", "undecided", "not evaluated", "no limit"],
)
def test_require_met_passes_only_if_every_limit_is_met(flags, status, tmp_path, tether_command):
    assert tether_command(*TRAIN, *flags, "--require-met", "--out", tmp_path / "run")[0] == status
