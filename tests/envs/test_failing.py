"""Simulators that fail, and simulators that hang."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import untidy
from bench import flat, on_bench, quick
from untidy import Cue, Flaky

import tether
from tether.algorithms.parts.on_policy import prepare_batch
from tether.envs.seeds import Stream, derive
from tether.evaluation.episodes import EpisodeCutoff
from tether.runs.stop_request import StopRequest

pytestmark = pytest.mark.filterwarnings("ignore:.*replaced")


@pytest.fixture(autouse=True)
def no_steps_yet():
    untidy.STEPS[0] = 0


@pytest.fixture(scope="module")
def policy():
    return quick(Cue).policy


def test_without_the_setting_the_error_names_it_and_the_run_then_goes_on(tmp_path, tether_command):
    flags = [
        "untidy:Flaky",
        "--env-arg",
        "period=700",
        "--algo",
        "a2c",
        "--steps",
        "2048",
        "--workers",
        "0",
        "--hidden",
        "4",
        "--eval-episodes",
        "4",
    ]
    status, _, error = tether_command("train", *flags, "--out", tmp_path)
    assert status == 1 and "the solver diverged" in error and f"tether resume {tmp_path} --replace-failed" in error
    status, _, error = tether_command("resume", tmp_path, "--replace-failed")
    assert status == 0 and "2 copies failed in training" in error
    assert json.loads((tmp_path / "summary.json").read_text())["failures"] == 2


@pytest.mark.parametrize("how", ["raise", "nan", "huge", "exit"])
def test_a_passing_failure_is_counted_and_changes_nothing(how):
    run = quick(Flaky, env_args={"period": 97, "how": how}, replace_failed=True)
    np.testing.assert_array_equal(flat(run.policy.controller), flat(quick(Cue).policy.controller))
    assert run.metrics[-1]["failures"] == 2


def test_nothing_is_learned_of_a_failed_step_nor_across_it():
    rule = tether.PPO(rollout=40, gamma=1, gae_lambda=1, normalise_values=False, normalise_advantages=False)
    with on_bench(lambda: Flaky(doomed=0.5), rule, envs=1, replace_failed=True) as bench:
        rollout, learner = bench.collect(), bench.state.learner
    ages, rewards = rollout.episode_step[:, 0], rollout.rewards_and_costs[:, 0, 0]
    episodes = np.split(np.arange(40), np.flatnonzero(ages == 1)[1:])
    assert {len(rows) for rows in episodes[:-1]} == {4, 10} and rollout.ended.sum() == (ages == 10).sum()
    # The critic starts at zero, so a target is the rest of its own episode's rewards.
    expected = np.concatenate([rewards[rows][::-1].cumsum()[::-1] for rows in episodes])
    np.testing.assert_allclose(
        prepare_batch(learner.algorithm_state, rollout, rule, learner.objective).samples.target.ravel(), expected
    )


def test_a_worker_that_dies_is_replaced():
    arguments = {"period": 100, "how": "die", "spared": os.getpid()}
    run = quick("untidy:Flaky", env_args=arguments, replace_failed=True, workers=1, steps=400)
    assert run.metrics[-1]["failures"] == 2 and {line["episode_length"] for line in run.metrics} == {10}


def test_a_simulator_that_always_fails_ends_the_run():
    with pytest.raises(tether.TetherError, match="in over 100 episodes running"):
        quick(Flaky, env_args={"doomed": 1}, replace_failed=True, steps=10**5)


@pytest.mark.parametrize(
    ("arguments", "limit", "status"),
    [
        ({"doomed": 0.1}, tether.Limit("cost", chance=0.05), "undecided"),
        ({"doomed": 0.01}, tether.Limit("cost", chance=0.05), "met"),
        ({"doomed": 0.01}, tether.Limit("cost", 0), "undecided"),
        ({"doomed": 0.01}, tether.Limit("wear", 20), "undecided"),
        ({"doomed": 0.01}, tether.Limit("wear", 5), "violated"),
        ({"period": 1999}, tether.Limit("wear", 20), "likely"),
        ({"period": 97}, tether.Limit("wear", 20), "undecided"),
        ({"period": 97}, tether.Limit("cost", chance=0.05), "undecided"),
    ],
)
def test_a_failed_episode_never_helps_a_verdict(arguments, limit, status, policy):
    found = tether.evaluate(policy, Flaky, env_args=arguments, limits=[limit], episodes=600, replace_failed=True)
    assert found.verdicts[limit.name].status == status and found.lengths.tolist() == [10] * 600
    assert found.failures > 0 and found.lost == found.failures * ("doomed" in arguments)
    assert f"{found.failures} copies failed" in str(found)


def test_a_cost_that_is_not_finite_is_a_failure_too(policy):
    class Spoilt(Flaky):
        def step(self, action):
            *rest, info = Cue.step(self, action)
            return *rest, {"cost": np.nan if self.fails else info["cost"]}

    limits = [tether.Limit("cost", 99)]
    found = tether.evaluate(policy, Spoilt, env_args={"doomed": 0.2}, limits=limits, replace_failed=True)
    assert found.lost and found.verdicts["cost"].status == "undecided"


def test_a_failure_while_an_episode_is_played_on_to_find_its_end_counts(policy, monkeypatch):
    class Runaway(Cue):
        def reset(self, *, seed=None, options=None):
            self.runs_away = not untidy.STEPS[0] and seed != derive(Stream.PROBE)
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, ended, _, info = super().step(action)
            if self.runs_away and self.sim["time"] == 30:
                untidy.STEPS[0] = 1
                raise OverflowError
            return observation, reward, ended and not self.runs_away, False, info

    monkeypatch.setattr(EpisodeCutoff.__new__, "__defaults__", (20, 100))
    found = tether.evaluate(policy, Runaway, envs=1, episodes=5, replace_failed=True)
    assert found.failures == 1


def test_a_signal_to_a_process_that_the_simulator_forked_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr("tether.runs.stop_request._GRACE_SECONDS", 0)
    ours, theirs = os.pipe()
    with StopRequest() as stop, warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            os.write(theirs, b".")
            time.sleep(60)
            os._exit(0)
        os.read(ours, 1)
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        assert not stop.overdue() and not stop.overdue()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


SCRIPT = """
import pathlib, tether, tether.envs.watchdog
tether.envs.watchdog.STUCK_SECONDS = {stuck}
def hang(line):
    if line["update"] == 3:
        pathlib.Path("hang").touch()
rule = tether.A2C(rollout=16, optimiser="adam")
tether.train("untidy:Hanging", rule, env_args={arguments}, envs=2, workers={workers}, out="run", callback=hang)
"""


@pytest.fixture
def hung(tmp_path):
    started = []

    def start(how, in_worker, stuck=1000):
        arguments = {"how": how, "in_worker": in_worker}
        (tmp_path / "script.py").write_text(SCRIPT.format(stuck=stuck, arguments=arguments, workers=int(in_worker)))
        path = os.pathsep.join([str(Path(untidy.__file__).parent), *sys.path])
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "script.py"], cwd=tmp_path, stderr=log, env={**os.environ, "PYTHONPATH": path}
            )
        started.append(process)
        wait_for(lambda: (tmp_path / "hung").exists() and (tmp_path / "hung").read_text())
        return process, list(map(int, (tmp_path / "hung").read_text().split()))

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize(("how", "in_worker"), [("sleep", False), ("c", False), ("child", True), ("gil", True)])
def test_sigterm_saves_a_run_whose_step_hangs_and_leaves_no_process(how, in_worker, hung, tmp_path):
    process, pids = hung(how, in_worker)
    process.terminate()
    assert process.wait(60) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    wait_for(lambda: all(map(gone, pids)), 30)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["000000003-0.safetensors"]
    assert tether.load(tmp_path / "run").act([1]) in (0, 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's death")
@pytest.mark.parametrize("how", ["child", "gil"])
def test_a_hung_worker_does_not_outlive_a_killed_parent(how, hung):
    process, pids = hung(how, True)
    process.kill()
    wait_for(lambda: all(map(gone, pids)), 30)


@pytest.mark.slow
def test_a_stuck_run_says_where_and_saves_itself(hung, tmp_path):
    hung("sleep", False, stuck=1)
    wait_for(lambda: list(tmp_path.glob("run/checkpoints/0*")))
    said = (tmp_path / "log").read_text()
    assert "copy 0, at step 9 of its episode, has not returned" in said and "time.sleep(600)" in said
