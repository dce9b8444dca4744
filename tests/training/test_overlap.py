"""A replay algorithm learns from one rollout while it collects the next, with a policy that is one update old."""

import json
import threading

import numpy as np
import pytest
from bench import flat, on_bench, quick
from toys import Drift

import tether
from tether.storage import checkpoint

REPLAY = tether.ReplayTRPO(rollout=8, random_steps=0, critic_hidden=(8,), critic_steps=2, actor_batch=16, rounds=1)
BATCH = 4 * 8


def test_each_rollout_comes_from_the_policy_before_the_latest_update_and_no_step_is_taken_past_the_budget():
    with on_bench(Drift, REPLAY, steps=5 * BATCH) as bench:
        collect, collected = bench.collector.collect, []

        def noting(explorer, *arguments):
            result = collect(explorer, *arguments)
            collected.append((flat(explorer.controller), result.rollout.policy_version.max()))
            return result

        bench.collector.collect = noting
        policies = [flat(bench.state.controller), *(flat(bench.state.controller) for _ in bench.updates())]
    assert len({policy.tobytes() for policy in policies}) == 6
    assert [version for _, version in collected] == [0, 0, 1, 2, 3]
    for weights, version in collected:
        np.testing.assert_array_equal(weights, policies[version])


def test_an_update_ends_while_the_simulator_is_still_in_the_next_rollout(monkeypatch):
    updated, threads = threading.Event(), set()

    class Waits(Drift):
        def step(self, action):
            threads.add(threading.current_thread())
            return super().step(action)

    with on_bench(Waits, REPLAY) as bench:
        collect = bench.collector.collect
        monkeypatch.setattr("tether.training.step._metrics_line", lambda *_: updated.set() or {"update": 1})

        def waiting(explorer, position, index, *arguments):
            assert index == 0 or updated.wait(60)
            return collect(explorer, position, index, *arguments)

        bench.collector.collect = waiting
        next(bench.updates())
    assert threads == {threading.current_thread()}


class Breaks(Drift):
    """Each instance fails in its third rollout, while `is_broken`."""

    is_broken = True
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.is_broken and self.steps == 20:
            raise OSError("the licence has expired")
        return super().step(action)


def test_an_update_beside_a_failed_rollout_is_saved_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    # The checks before training would use up the steps of an instance.
    monkeypatch.setattr("tether.runs.preflight.check_environment", lambda *_, **__: None)
    with pytest.raises(tether.TetherError, match="licence"):
        quick(Breaks, REPLAY, out=tmp_path)
    assert checkpoint.saved_updates(tmp_path, 0) == [2]
    assert [json.loads(line)["update"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [1, 2]

    monkeypatch.setattr(Breaks, "is_broken", False)
    resumed, whole = tether.resume(tmp_path, env=Breaks), quick(Breaks, REPLAY)
    assert [line["critic_loss"] for line in resumed.metrics] == [line["critic_loss"] for line in whole.metrics]
    observation = np.float32([0.3, -1])
    np.testing.assert_array_equal(resumed.policy.act(observation), whole.policy.act(observation))
