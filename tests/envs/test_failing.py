"""A run survives a simulator that fails, if it is asked to, and saves itself when a simulator hangs."""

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
from tether.envs.seeds import Stream, derive_seed
from tether.evaluation.episode_runner import EpisodeCutoff
from tether.runs.stop_request import StopRequest

pytestmark = pytest.mark.filterwarnings("ignore:.*replaced")


@pytest.fixture(autouse=True)
def reset_step_counter():
    untidy.STEPS[0] = 0


@pytest.fixture(scope="module")
def policy():
    return quick(Cue).policy


def test_a_failure_suggests_replace_failed_and_the_run_resumes_with_it(tmp_path, tether_command):
    flags = "untidy:Flaky --env-arg period=700 --algo a2c --steps 2048 --workers 0 --hidden 4 --eval-episodes 4"
    status, _, error = tether_command("train", *flags.split(), "--out", tmp_path)
    assert status == 1
    assert "the solver diverged" in error
    assert f"tether resume {tmp_path} --replace-failed" in error
    status, _, error = tether_command("resume", tmp_path, "--replace-failed")
    assert status == 0
    assert "2 environments failed in training" in error
    assert json.loads((tmp_path / "summary.json").read_text())["failures"] == 2


@pytest.mark.parametrize("how", ["raise", "nan", "huge", "exit"])
def test_a_transient_failure_is_counted_and_does_not_change_the_policy(how, policy):
    run = quick(Flaky, env_args={"period": 97, "how": how}, replace_failed=True)
    np.testing.assert_array_equal(flat(run.policy.controller), flat(policy.controller))
    assert run.metrics[-1]["failures"] == 2


def test_no_return_includes_a_failed_step_or_crosses_it():
    algorithm = tether.PPO(rollout=40, gamma=1, gae_lambda=1, normalise_values=False, normalise_advantages=False)
    with on_bench(lambda: Flaky(doomed=0.5), algorithm, envs=1, replace_failed=True) as bench:
        rollout = bench.collect()
        learner = bench.state.learner
    episode_steps = rollout.episode_step[:, 0]
    rewards = rollout.rewards_and_costs[:, 0, 0]
    episodes = np.split(np.arange(40), np.flatnonzero(episode_steps == 1)[1:])
    assert {len(rows) for rows in episodes[:-1]} == {4, 10}
    assert rollout.ended.sum() == (episode_steps == 10).sum()
    # The critic starts at zero, so a target is the sum of the remaining rewards of its own episode.
    expected = np.concatenate([rewards[rows][::-1].cumsum()[::-1] for rows in episodes])
    batch = prepare_batch(learner.algorithm_state, rollout, algorithm, learner.objective)
    np.testing.assert_allclose(batch.samples.target.ravel(), expected)


def test_a_worker_that_dies_is_replaced():
    arguments = {"period": 100, "how": "die", "spared": os.getpid()}
    run = quick("untidy:Flaky", env_args=arguments, replace_failed=True, workers=1, steps=400)
    assert run.metrics[-1]["failures"] == 2
    assert {line["episode_length"] for line in run.metrics} == {10}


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
    evaluation = tether.evaluate(policy, Flaky, env_args=arguments, limits=[limit], episodes=600, replace_failed=True)
    assert evaluation.verdicts[limit.name].status == status
    assert evaluation.lengths.tolist() == [10] * 600
    assert evaluation.failures > 0
    assert evaluation.lost == (evaluation.failures if "doomed" in arguments else 0)
    assert f"{evaluation.failures} environments failed" in str(evaluation)


def test_a_cost_that_is_not_finite_is_a_failure_too(policy):
    class NanCost(Flaky):
        def step(self, action):
            *rest, info = Cue.step(self, action)
            return *rest, {"cost": np.nan if self.fails else info["cost"]}

    limits = [tether.Limit("cost", 99)]
    evaluation = tether.evaluate(policy, NanCost, env_args={"doomed": 0.2}, limits=limits, replace_failed=True)
    assert evaluation.lost
    assert evaluation.verdicts["cost"].status == "undecided"


def test_a_failure_during_the_long_trial_episode_is_counted(policy, monkeypatch):
    class Runaway(Cue):
        """The first evaluated episode does not end, and fails at step 30, which is past the cut-off length."""

        def reset(self, *, seed=None, options=None):
            self.runs_away = not untidy.STEPS[0] and seed != derive_seed(Stream.PROBE)
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, ended, _, info = super().step(action)
            if self.runs_away and self.sim["time"] == 30:
                untidy.STEPS[0] = 1
                raise OverflowError
            return observation, reward, ended and not self.runs_away, False, info

    monkeypatch.setattr(EpisodeCutoff.__new__, "__defaults__", (20, 100))
    evaluation = tether.evaluate(policy, Runaway, envs=1, episodes=5, replace_failed=True)
    assert evaluation.failures == 1


def test_a_signal_to_a_process_that_the_simulator_forked_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr("tether.runs.stop_request._GRACE_SECONDS", 0)
    read_end, write_end = os.pipe()
    with StopRequest() as stop, warnings.catch_warnings(action="ignore"):
        child = os.fork()
        if child == 0:
            os.write(write_end, b".")
            time.sleep(60)
            os._exit(0)
        os.read(read_end, 1)
        os.kill(child, signal.SIGTERM)
        _, wait_status = os.waitpid(child, 0)
        assert os.waitstatus_to_exitcode(wait_status) == -signal.SIGTERM
        # If a request had arrived, the first call would start the grace period, and the second would find it over.
        assert not stop.overdue()
        assert not stop.overdue()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


SCRIPT = """
import pathlib, tether, tether.envs.watchdog
tether.envs.watchdog.STUCK_SECONDS = {stuck_seconds}
def hang(line):
    if line["update"] == 3:
        pathlib.Path("hang").touch()
algorithm = tether.A2C(rollout=16, optimiser="adam")
tether.train("untidy:Hanging", algorithm, env_args={arguments}, envs=2, workers={workers}, out="run", callback=hang)
"""


@pytest.fixture
def start_hung_run(tmp_path):
    """Gives a function that trains until a step hangs. It returns the process, and the pids that the step recorded."""
    started = []

    def start(how, in_worker, stuck_seconds=1000):
        arguments = {"how": how, "in_worker": in_worker}
        script = SCRIPT.format(stuck_seconds=stuck_seconds, arguments=arguments, workers=int(in_worker))
        (tmp_path / "script.py").write_text(script)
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
def test_sigterm_saves_a_run_whose_step_hangs_and_leaves_no_process(how, in_worker, start_hung_run, tmp_path):
    process, pids = start_hung_run(how, in_worker)
    process.terminate()
    assert process.wait(60) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    wait_for(lambda: all(map(has_exited, pids)), 30)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["000000003-0.safetensors"]
    assert tether.load(tmp_path / "run").act([1]) in (0, 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's death")
@pytest.mark.parametrize("how", ["child", "gil"])
def test_a_hung_worker_does_not_outlive_a_killed_parent(how, start_hung_run):
    process, pids = start_hung_run(how, in_worker=True)
    process.kill()
    wait_for(lambda: all(map(has_exited, pids)), 30)


@pytest.mark.slow
def test_a_stuck_run_says_where_and_saves_itself(start_hung_run, tmp_path):
    start_hung_run("sleep", in_worker=False, stuck_seconds=1)
    wait_for(lambda: list(tmp_path.glob("run/checkpoints/0*")))
    log = (tmp_path / "log").read_text()
    assert "environment 0, at step 9 of its episode, has not returned" in log
    assert "time.sleep(600)" in log
