"""A verdict travels with its weights and their way of acting, and with nothing else."""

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
KEPT, BROKEN = "nothing=1%", "always=1%"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    limits, out = [tether.Limit("nothing", chance=0.01)], tmp_path_factory.mktemp("runs") / "run"
    return quick("toys:Bandit", limits=limits, env_args={"cost": 2.5}, eval_episodes=None, out=out)


def test_every_shipped_file_carries_the_runs_verdicts(run, tmp_path):
    onnx = pytest.importorskip("onnx")
    policy = tether.load(shutil.copy(run.folder / "policy.safetensors", tmp_path / "alone"))
    assert policy.verdicts == run.policy.verdicts == pickle.loads(pickle.dumps(policy)).verdicts
    assert policy.verdicts == run.evaluation.verdicts and policy.verdicts["nothing"].status == "met"
    for name in "p.onnx", "p.c":
        tether.export(policy, tmp_path / name, require_met=True)
    (entry,) = onnx.load(tmp_path / "p.onnx").metadata_props
    carried, episodes = json.loads(entry.value), len(run.evaluation.returns)
    assert carried["verdicts"] == run.evaluation.as_json()["verdicts"] and carried["episodes"] == episodes
    assert carried["environment"]["arguments"] == {"cost": 2.5} and carried["limits"]["nothing"]["chance"] == 0.01
    assert carried["tether"] == tether.__version__ and carried["samples"] == run.evaluation.sampled
    for text in (tmp_path / "p.c").read_text(), (tmp_path / "p.h").read_text():
        assert all(x in text for x in ("toys:Bandit", "cost=2.5", "met. 0 of", f"{episodes:,} episodes", "at most 1%"))


def assert_unjudged(policy, tmp_path):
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
    assert_unjudged(pickle.loads(pickle.dumps(policy)), tmp_path)
    policy.samples = not policy.samples
    assert policy.verdicts


def test_other_weights_have_no_verdict(run, tmp_path):
    policy = tether.load(run.folder)
    policy.controller = jax.tree.map(lambda x: x + 1, policy.controller)
    assert policy.verdicts == {}
    with safetensors.safe_open(run.folder / "policy.safetensors", "numpy") as opened:
        arrays, description = opened.get_tensors(), json.loads(opened.metadata()["tether"])
    arrays["actor.head.bias"] = arrays["actor.head.bias"] + np.float32([0, 9])
    del description["checksum"]
    safetensors.numpy.save_file(arrays, tmp_path / "edited", {"tether": json.dumps(description)})
    assert_unjudged(tether.load(tmp_path / "edited"), tmp_path)


def test_training_on_drops_the_verdict_until_there_is_a_new_one(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    tether.resume(folder, steps=512, eval_episodes=0)
    assert_unjudged(tether.load(folder), tmp_path)
    assert tether.resume(folder, eval_episodes=None).evaluation.verdicts == tether.load(folder).verdicts != {}


def test_a_run_from_before_evidence_was_stored_is_exported_with_a_warning(tmp_path):
    samples = (Path(__file__).parents[1] / "storage/samples/version-1").iterdir()
    limited = next(run for run in sorted(samples) if "enforce" in (run / "config.toml").read_text())
    assert_unjudged(tether.load(limited), tmp_path)


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Touchy:
    def __getattr__(self, name):
        raise KeyError(name)


def test_an_environment_that_was_an_object_is_named_by_what_it_made():
    def plant(env, **options):
        found = quick(env, **options).policy.evidence.environment
        return found["name"], found["arguments"], found["max_episode_steps"]

    assert plant(lambda: gym.make("Pendulum-v1", g=3.0, max_episode_steps=50)) == ("Pendulum-v1", {"g": 3.0}, 50)
    odd = {"table": Attributes(a=1), "touchy": Touchy()}
    made = functools.partial(lambda length, **_: Bandit(length), length=2)
    assert plant(made, env_args=odd) == (
        "Bandit",
        {"length": 2, "table": "{'a': 1}", "touchy": "<python object>"},
        None,
    )


class Clipped(eqx.Module):
    most: float = eqx.field(static=True)

    def __call__(self, seen):
        return seen.clip(-self.most, self.most)


def test_another_encoder_of_the_same_shape_has_no_verdict(tmp_path):
    network = tether.Network(hidden=(8,), encoder=Clipped(10))
    quick(Drift, limits=[tether.Limit("cost", 10**6)], network=network, eval_episodes=30, out=tmp_path)
    assert (
        tether.load(tmp_path, encoder=Clipped(10)).verdicts and not tether.load(tmp_path, encoder=Clipped(3)).verdicts
    )


def test_a_violated_limit_is_a_warning_and_behind_the_gate_a_failure(tmp_path, tether_command):
    status, _, error = tether_command(*TRAIN, "--limit", BROKEN, "--out", tmp_path / "run")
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
        (("--limit", KEPT), 0),
        (("--limit", KEPT, "--eval-episodes", 5), 3),
        (("--limit", KEPT, "--eval-episodes", 0), 2),
        ((), 2),
    ],
    ids=["met", "undecided", "not judged", "no limit"],
)
def test_the_gate_opens_only_on_met(flags, status, tmp_path, tether_command):
    assert tether_command(*TRAIN, *flags, "--require-met", "--out", tmp_path / "run")[0] == status
