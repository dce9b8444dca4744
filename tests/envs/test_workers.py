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
from tether.envs.workers.worker_count import Pace, Workload

LIMITS = [tether.Limit("far", 5, lambda obs, action, info: abs(obs[0])), tether.Limit("wide", 5, "action[0] > 0")]


def masked():
    return Anything(action_space=spaces.Discrete(5), reward=float, mask=lambda env: np.arange(5) >= env.time % 4)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: Drift(), {"limits": LIMITS}),
        (lambda: Drift(), {"limits": LIMITS, "replace_failed": True}),
        (masked, {"network": tether.Network(hidden=(64,), memory=8, unroll=4)}),
    ],
    ids=["alone for a rollout", "step by step", "masks and memory"],
)
def test_workers_change_nothing(env, options):
    alone, shared = (quick(env, workers=n, envs=5, eval_episodes=7, **options) for n in (0, 2))
    np.testing.assert_array_equal(flat(alone.policy.controller), flat(shared.policy.controller))
    np.testing.assert_array_equal(alone.evaluation.returns, shared.evaluation.returns)


class Relay(Counter):
    """In the first process, no step ends before a worker has made its fifth."""

    def __init__(self, file, first):
        super().__init__()
        self.file, self.first = file, first

    def step(self, action):
        if os.getpid() != self.first and self.time == 4:
            self.file.touch()
        deadline = time.monotonic() + 30
        while os.getpid() == self.first and not self.file.exists():
            assert time.monotonic() < deadline, "the worker waits at each step"
            time.sleep(0.01)
        return super().step(action)


@pytest.mark.slow
def test_a_worker_does_not_wait_for_the_other_copies(tmp_path):
    first = os.getpid()
    with on_bench(lambda: Relay(tmp_path / "fifth", first), tether.A2C(rollout=8), envs=2, workers=1) as bench:
        np.testing.assert_array_equal(bench.collect().episode_step.T, [np.arange(1, 9)] * 2)


class Slow(Counter):
    def __init__(self, seconds, spared=None):
        super().__init__(length=10**6)
        self.seconds = seconds * (os.getpid() != spared)

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.slow
def test_a_stop_reaches_a_worker_that_is_far_behind_and_the_next_rollout_is_sound():
    first = os.getpid()
    with on_bench(lambda: Slow(0.005, first), tether.A2C(rollout=200), envs=2, workers=1) as bench:
        state, step_buffer = bench.state, bench.collector.batch().step_buffer
        rollout, steps, *_ = bench.collector.collect(
            state.explorer, state.position, 0, 10**9, lambda: step_buffer.episode_step[1] > 3
        )
        assert rollout is None and steps == step_buffer.episode_step.sum() < 400
        bench.collector.go_to(None)
        assert (jax.device_get(bench.collect().episode_step)[-1] == 200).all()


class Doomed(Slow):
    """Either process may fail at a step of its own, and the other is slow."""

    def __init__(self, first, failing, file):
        self.fails, self.file = (os.getpid() == first) == (failing == "first"), file
        super().__init__(0.02 * (not self.fails))
        self.first = os.getpid() == first

    def step(self, action):
        if self.fails and self.time == 400:
            os._exit(9) if not self.first else 1 / 0
        return super().step(action)

    def close(self):
        self.file.with_name("first" if self.first else "worker").write_text(str(getattr(self, "time", 0)))


@pytest.mark.parametrize(("failing", "other"), [("first", "worker"), ("worker", "first")])
@pytest.mark.slow
def test_when_one_process_fails_the_other_stops_soon_and_closes_its_copies(failing, other, tmp_path):
    first, rule = os.getpid(), tether.A2C(rollout=500)
    with (
        pytest.raises(tether.TetherError, match=r"division by zero|died"),
        on_bench(lambda: Doomed(first, failing, tmp_path / "x"), rule, envs=2, workers=1) as bench,
    ):
        step_buffer = bench.collector.batch().step_buffer
        bench.collect()
    assert (tmp_path / other).exists() and step_buffer.episode_step.min() < 300


def test_workers_are_chosen_only_where_they_pay():
    assert (
        Workload(10**6, 2).best_workers(Pace(60e-6), 16) == 1 and Workload(10**6, 8).best_workers(Pace(2e-3), 16) == 7
    )
    assert Workload(10**6, 2).best_workers(Pace(3e-6), 16) == Workload(5000, 2).best_workers(Pace(60e-6), 16) == 0
    assert Workload(10**6, 2).best_workers(Pace(1), 1) == Workload(10**6, 1).best_workers(Pace(1), 16) == 0
    # A handover for each rollout pays where one for each step would not.
    assert Workload(10**7, 2, stretch=128).best_workers(Pace(3e-6), 16) == 1


def test_steps_that_wait_get_more_workers_than_there_are_cores(monkeypatch):
    with contextlib.closing(adapt(lambda: Slow(0.005))) as environment:
        pace = Pace.of(environment.trial_batch())
    assert pace.waiting > 0.004 > pace.busy
    monkeypatch.setattr("tether.envs.workers.worker_count._worker_bytes", lambda: 150e6)
    monkeypatch.setattr("tether.envs.workers.worker_count.usable_cores", lambda: 2)
    monkeypatch.setattr("tether.envs.workers.worker_count.machine_bytes", lambda: 16e9)
    assert Workload(10**6, 2, 128).best_workers(pace, 16) == 15
    monkeypatch.setattr("tether.envs.workers.worker_count.machine_bytes", lambda: 1e9)
    assert Workload(10**6, 2, 128).best_workers(pace, 16) == 3
