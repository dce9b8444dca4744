"""A policy that is violated, or worse than where it started, is exported only by force."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
from bench import quick
from remote import Alternating, Remote

import tether

OLD_RUN = Path(__file__).parents[1] / "storage/samples/version-2/with-text-and-a-start"


@pytest.fixture(scope="module")
def worse_run(tmp_path_factory):
    """A run that meets its limit. Having no memory, it gets at most half of its starting controller's return."""
    run = quick(
        "remote:Remote",
        start_from=Alternating(),
        limits=[tether.Limit("nothing", chance=0.1)],
        steps=2000,
        eval_episodes=None,
        out=tmp_path_factory.mktemp("worse") / "run",
    )
    assert run.policy.verdicts["nothing"].status == "met"
    assert run.evaluation.mean_return < 3
    return run.folder


@pytest.mark.parametrize("source", ["run", "policy file", "run of the last release"])
def test_a_worse_policy_needs_force_and_its_files_say_so(source, worse_run, tmp_path, tether_command):
    policy_file = shutil.copy(worse_run / "policy.safetensors", tmp_path / "alone.safetensors")
    path = {"run": worse_run, "policy file": policy_file, "run of the last release": OLD_RUN}[source]
    command = ["export", path, "--onnx", tmp_path / "p.onnx", "--c", tmp_path / "p.c"]
    for flags in ([], ["--require-met"], ["--require-met", "--force"]):
        status, _, error = tether_command(*command, *flags)
        assert status == 3
        assert "worse than the controller" in error
        assert not list(tmp_path.glob("p.*"))
    with pytest.raises(tether.TetherError, match="force=True"):
        tether.export(tether.load(path), tmp_path / "p.c")

    assert tether_command(*command, "--force")[0] == 0
    evidence = json.loads(onnx.load(tmp_path / "p.onnx").metadata_props[0].value)
    assert evidence["comparison"]["status"] == "worse"
    assert "Comparison: worse" in (tmp_path / "p.h").read_text()


def test_resuming_does_not_pass_a_worse_policy_although_the_controller_is_gone(worse_run, tmp_path, tether_command):
    run = shutil.copytree(worse_run, tmp_path / "run")
    assert tether_command("resume", run, "--require-met")[0] == 3
    assert tether_command("export", run, "--c", tmp_path / "p.c")[0] == 3


def test_a_likely_limit_is_exported_but_does_not_pass_require_met(tmp_path):
    policy = quick(Remote, limits=[tether.Limit("cost", at_most=100)], eval_episodes=40).policy
    assert policy.verdicts["cost"].status == "likely"
    with pytest.raises(tether.TetherError, match="likely"):
        tether.export(policy, tmp_path / "p.onnx", require_met=True, force=True)
    with pytest.warns(UserWarning, match="likely"):
        tether.export(policy, tmp_path / "p.onnx")
