"""Workers change how fast a run is and never its result, and their number suits the workload."""

import contextlib
import os
import time

import jax
import numpy as np
import pytest
from bench import flat, on_bench, quick
from gymnasium import spaces
from toys import Anything, Counter, Drift

import tether
from tether.envs.catalogue import adapt
from tether.envs.workers.worker_count import StepTime, Workload

LIMITS = [tether.Limit("far", 5, lambda obs, action, info: abs(obs[0])), tether.Limit("wide", 5, "action[0] > 0")]


def masked_env():
    return Anything(action_space=spaces.Discrete(5), reward=float, mask=lambda env: np.arange(5) >= env.time % 4)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: Drift(), {"limits": LIMITS}),
        (lambda: Drift(), {"limits": LIMITS, "replace_failed": True}),
        (masked_env, {"network": tether.Network(hidden=(64,), memory=8, unroll=4)}),
    ],
    ids=["whole segments", "step by step", "masks and memory"],
)
def test_workers_do_not_change_the_result(env, options):
    alone = quick(env, workers=0, envs=5, eval_episodes=7, **options)
    with_workers = quick(env, workers=2, envs=5, eval_episodes=7, **options)
    np.testing.assert_array_equal(flat(alone.policy.controller), flat(with_workers.policy.controller))
    np.testing.assert_array_equal(alone.evaluation.returns, with_workers.evaluation.returns)


class WaitsForWorker(Counter):
    """In the main process, no step returns until a worker has reached its fifth step and created the file."""

    def __init__(self, file, main_pid):
        super().__init__()
        self.file = file
        self.main_pid = main_pid

    def step(self, action):
        if os.getpid() != self.main_pid and self.time == 4:
            self.file.touch()
        deadline = time.monotonic() + 30
        while os.getpid() == self.main_pid and not self.file.exists():
            assert time.monotonic() < deadline, "the worker waits at each step"
            time.sleep(0.01)
        return super().step(action)


@pytest.mark.slow
def test_a_worker_does_not_wait_for_the_other_environments(tmp_path):
    main_pid = os.getpid()
    with on_bench(
        lambda: WaitsForWorker(tmp_path / "fifth", main_pid), tether.A2C(rollout=8), envs=2, workers=1
    ) as bench:
        np.testing.assert_array_equal(bench.collect().episode_step.T, [np.arange(1, 9)] * 2)


class Slow(Counter):
    """Sleeps in every step, except in the process `fast_pid`."""

    def __init__(self, seconds, fast_pid=None):
        super().__init__(length=10**6)
        self.seconds = 0 if os.getpid() == fast_pid else seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.slow
def test_a_stop_reaches_a_worker_that_is_far_behind_and_the_next_rollout_is_complete():
    main_pid = os.getpid()
    with on_bench(lambda: Slow(0.005, fast_pid=main_pid), tether.A2C(rollout=200), envs=2, workers=1) as bench:
        state = bench.state
        step_buffer = bench.collector.batch().step_buffer
        rollout, steps, *_ = bench.collector.collect(
            state.explorer, state.position, 0, 10**9, lambda: step_buffer.episode_step[1] > 3
        )
        assert rollout is None
        assert steps == step_buffer.episode_step.sum() < 400
        bench.collector.go_to(None)
        assert (jax.device_get(bench.collect().episode_step)[-1] == 200).all()


class FailsInOneProcess(Slow):
    """Fails after 400 steps in the `failing` process, "main" or "worker", and is slow in the other.

    On closing, it creates a file in the folder, with the name of its process.
    """

    def __init__(self, main_pid, failing, folder):
        self.process = "main" if os.getpid() == main_pid else "worker"
        self.fails = self.process == failing
        self.folder = folder
        super().__init__(seconds=0 if self.fails else 0.02)

    def step(self, action):
        if self.fails and self.time == 400:
            if self.process == "worker":
                os._exit(9)
            raise ZeroDivisionError("division by zero")
        return super().step(action)

    def close(self):
        (self.folder / self.process).touch()


@pytest.mark.parametrize(("failing", "other"), [("main", "worker"), ("worker", "main")])
@pytest.mark.slow
def test_when_one_process_fails_the_other_stops_soon_and_closes_its_environments(failing, other, tmp_path):
    main_pid = os.getpid()
    algorithm = tether.A2C(rollout=500)
    with (
        pytest.raises(tether.TetherError, match=r"division by zero|died"),
        on_bench(lambda: FailsInOneProcess(main_pid, failing, tmp_path), algorithm, envs=2, workers=1) as bench,
    ):
        step_buffer = bench.collector.batch().step_buffer
        bench.collect()
    assert (tmp_path / other).exists()
    assert step_buffer.episode_step.min() < 300


@pytest.mark.parametrize(
    ("workload", "step_seconds", "num_envs", "workers"),
    [
        pytest.param(Workload(steps=10**6, cores=2), 60e-6, 16, 1, id="two cores"),
        pytest.param(Workload(steps=10**6, cores=8), 2e-3, 16, 7, id="eight cores"),
        pytest.param(Workload(steps=10**6, cores=2), 3e-6, 16, 0, id="steps quicker than a handover"),
        pytest.param(Workload(steps=10**7, cores=2, segment_length=128), 3e-6, 16, 1, id="one handover for a segment"),
        pytest.param(Workload(10**6, 2, 32, is_beside_updates=True), 60e-6, 8, 0, id="the update fills the cores"),
        pytest.param(Workload(10**6, 2, 32, is_beside_updates=True), 1e-3, 8, 1, id="the update is the smaller part"),
        pytest.param(Workload(steps=5000, cores=2), 60e-6, 16, 0, id="short run"),
        pytest.param(Workload(steps=10**6, cores=2), 1, 1, 0, id="one environment"),
        pytest.param(Workload(steps=10**6, cores=1), 1, 16, 0, id="one core"),
    ],
)
def test_workers_are_chosen_only_where_they_save_time(workload, step_seconds, num_envs, workers):
    assert workload.best_workers(StepTime(busy=step_seconds), num_envs) == workers


def test_steps_that_wait_get_more_workers_than_there_are_cores(monkeypatch):
    with contextlib.closing(adapt(lambda: Slow(0.005))) as environment:
        pace = StepTime.of(environment.trial_batch())
    assert pace.waiting > 0.004 > pace.busy

    workload = Workload(steps=10**6, cores=2, segment_length=128)
    monkeypatch.setattr("tether.envs.workers.worker_count._worker_bytes", lambda: 150e6)
    monkeypatch.setattr("tether.envs.workers.worker_count.usable_cores", lambda: 2)
    monkeypatch.setattr("tether.envs.workers.worker_count.machine_bytes", lambda: 16e9)
    assert workload.best_workers(pace, num_envs=16) == 15
    # Half of this machine's memory holds only three workers.
    monkeypatch.setattr("tether.envs.workers.worker_count.machine_bytes", lambda: 1e9)
    assert workload.best_workers(pace, num_envs=16) == 3
