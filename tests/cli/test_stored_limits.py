"""The limits that a policy was trained under follow it into `eval` and into a run that starts from it."""

import json
import shutil
from pathlib import Path

import pytest
from bench import quick
from toys import Bandit

import tether

OLD_RUN = Path(__file__).parents[1] / "storage/samples/version-2/with-text-and-a-start"
SHORT_RUN = "--algo", "a2c", "--optimiser", "adam", "--steps", 64, "--hidden", 8, "--envs", 4, "--eval-episodes", 5


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Trained policies. Each episode is truncated after 3 of its 7 steps, and `twice` costs 2 on every step."""
    folder = tmp_path_factory.mktemp("files")
    limits = [tether.Limit("twice", at_most=5, cost="2 * always"), tether.Limit("nothing", chance=0.5)]
    options = {"env_args": {"length": 7}, "max_episode_steps": 3, "eval_episodes": 0}
    run = quick("toys:Bandit", limits=limits, out=folder / "run", **options)
    shutil.copy(folder / "run/policy.safetensors", folder / "copy.safetensors")
    tether.export(run.policy, folder / "copy.onnx")
    limits = [tether.Limit("heat", at_most=0, cost=lambda obs, action, info: 1.0)]
    quick(Bandit, limits=limits, out=folder / "function", eval_episodes=0)
    shutil.copy(folder / "function/policy.safetensors", folder / "function.safetensors")
    return folder


@pytest.mark.parametrize("subject", ["copy.safetensors", "copy.onnx", "--controller copy.onnx"])
def test_eval_tests_the_limits_in_a_file_on_episodes_of_its_length(subject, files, tether_command, monkeypatch):
    monkeypatch.chdir(files)
    status, output, _ = tether_command("eval", *subject.split(), "--env", "toys:Bandit", "--episodes", 30, "--json")
    verdicts = json.loads(output)["verdicts"]
    assert status == 3
    assert verdicts.keys() == {"twice", "nothing"}
    assert (verdicts["twice"]["status"], verdicts["twice"]["mean"]) == ("violated", 6)


def test_evaluate_tests_the_stored_limits_unless_it_is_given_others(files):
    def costs(**options):
        evaluation = tether.evaluate(files / "copy.safetensors", Bandit(7), episodes=4, **options)
        return {name: sums[0] for name, sums in evaluation.costs.items()}

    assert costs() == {"twice": 6, "nothing": 0}
    assert costs(limits=[]) == {}
    assert costs(limits=[tether.Limit("always", 9)]) == {"always": 7}
    with pytest.warns(UserWarning, match="length=7"):
        tether.evaluate(files / "copy.onnx", Bandit, episodes=2)


def test_a_limit_on_a_function_is_never_silently_skipped(files, tether_command):
    command = "eval", files / "function.safetensors", "--env", "toys:Bandit", "--episodes", 4
    status, _, error = tether_command(*command)
    assert status == 2
    assert "heat" in error
    assert "--cost" in error
    status, output, _ = tether_command(*command, "--cost", "heat=always")
    assert status == 3
    assert "heat: violated" in output
    with pytest.warns(UserWarning, match="heat"):
        assert tether.evaluate(files / "function", Bandit, episodes=4).verdicts["heat"].status == "undecided"
    with pytest.raises(tether.TetherError, match=r"heat.*limits=\[\]"):
        quick(Bandit, start_from=files / "function")


def test_the_limits_in_a_file_of_the_last_release_are_tested(tmp_path, tether_command):
    copy = shutil.copy(OLD_RUN / "policy.safetensors", tmp_path / "copy.safetensors")
    status, output, _ = tether_command("eval", copy, "--env", "toys:Bandit", "--episodes", 5)
    assert status == 3
    assert "nothing: undecided" in output


def test_eval_and_check_read_the_plant_from_a_settings_file(files, tmp_path, tether_command):
    plant = tmp_path / "plant.toml"
    settings = 'env = "toys:Bandit"\nsteps = "1M"\nmax_episode_steps = 4\n[env_args]\nlength = 9\n'
    plant.write_text(f"{settings}[limits]\nalways = 2\n")
    status, output, _ = tether_command("check", "--config", plant)
    assert status == 0
    assert "a mean of 4 per episode" in output
    for subject in files / "run", files / "copy.onnx":
        output = tether_command("eval", subject, "--config", plant, "--episodes", 3, "--json")[1]
        assert json.loads(output)["costs"] == {"twice": [8] * 3, "nothing": [0] * 3, "always": [4] * 3}
    assert "a mean of 2 per episode" in tether_command("check", "--config", plant, "--env-arg", "length=2")[1]
    plant.write_text(f"{settings}[limts]\nalways = 2\n")
    status, _, error = tether_command("eval", files / "run", "--config", plant)
    assert status == 2
    assert "Did you mean limits?" in error


@pytest.mark.parametrize(
    ("start", "flags", "costs"),
    [
        ("run", (), {"twice": 2, "nothing": 0}),
        ("copy.safetensors", ("--limit", "twice=1"), {"twice": 2}),
        ("run", ("--no-limits",), {}),
    ],
)
def test_a_run_keeps_the_limits_of_its_start(start, flags, costs, files, tmp_path, tether_command):
    status, _, error = tether_command(
        "train", "toys:Bandit", *SHORT_RUN, "--start-from", files / start, *flags, "--out", tmp_path / "run"
    )
    found = json.loads((tmp_path / "run/summary.json").read_text())["evaluation"]["costs"]
    assert status == 0
    assert {name: sums[0] for name, sums in found.items()} == costs
    assert ("keeping the limits" in error) == (not flags)


def test_train_keeps_the_limits_of_its_start_unless_it_is_given_others(files, capsys):
    def limits(start, **options):
        return set(quick(Bandit, start_from=start, eval_episodes=0, **options).policy.evidence.limits)

    assert limits(tether.load(files / "run")) == {"twice", "nothing"}
    assert "keeping the limits" in capsys.readouterr().err
    assert limits(files / "run", limits=[]) == set()
    assert limits(files / "copy.onnx", steps=2000) == {"twice", "nothing"}


def test_naming_the_runs_own_environment_keeps_its_arguments(tmp_path, tether_command):
    limits = [tether.Limit("always", at_most=5)]
    quick("toys:Bandit", limits=limits, env_args={"length": 7}, out=tmp_path / "run", eval_episodes=0)
    output = tether_command("eval", tmp_path / "run", "--env", "toys:Bandit", "--episodes", 3, "--json")[1]
    assert json.loads(output)["costs"] == {"always": [7, 7, 7]}


PLANT_WITH_MODES = """
from toys import Bandit

class Plant(Bandit):
    def __init__(self, mode="easy"):
        super().__init__({"easy": 1, "hard": 7}[mode])
"""


def test_a_policy_is_not_evaluated_on_a_default_that_it_was_not_trained_with(tmp_path, tether_command):
    (tmp_path / "modes.py").write_text(PLANT_WITH_MODES)
    plant = f"{tmp_path}/modes.py:Plant"
    limits = [tether.Limit("always", at_most=5, worst_case=7)]
    quick(plant, limits=limits, env_args={"mode": "hard"}, out=tmp_path / "run", eval_episodes=0)
    copy = shutil.copy(tmp_path / "run/policy.safetensors", tmp_path / "copy.safetensors")
    status, _, error = tether_command("eval", copy, "--env", plant)
    assert status == 2
    assert "mode" in error
    assert "--env-arg" in error
    status, output, _ = tether_command("eval", copy, "--env", plant, "--env-arg", "mode=hard", "--episodes", 5)
    assert status == 3
    assert "violated" in output
    with pytest.warns(UserWarning, match="mode"):
        assert tether.evaluate(copy, plant).verdicts["always"].status == "undecided"
    assert tether.evaluate(copy, plant, limits=limits).verdicts["always"].status == "met"
