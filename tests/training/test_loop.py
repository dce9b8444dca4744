"""The training loop: its budget, its metrics, how it stops, and what it leaves alone."""

import os
import random
import signal

import jax
import numpy as np
import pytest
from bench import SMALL, on_bench, quick
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from toys import Anything, Bandit, Counter, Drift

import tether


def test_returns_and_costs_are_reported_in_the_users_units():
    run = quick(Counter, limits=[tether.Limit("cost", 25)], eval_episodes=4)
    reported = {(line["return"], line["episode_cost/cost"], line["episode_length"]) for line in run.metrics}
    assert reported == {(10, 20, 10)}
    assert run.evaluation.mean_return == 10
    assert run.evaluation.verdicts["cost"].mean == 20


@pytest.mark.parametrize(("budget", "expected_steps"), [(200, 192), (64, 64), (23, 20), (3, 3)])
def test_the_budget_is_never_exceeded_and_the_true_count_is_reported(budget, expected_steps):
    made = []

    def make():
        made.append(Anything())
        return made[-1]

    run = quick(make, steps=budget, envs=4 if budget > 3 else None)
    assert run.steps == run.metrics[-1]["steps"] == sum(len(env.taken) for env in made) == expected_steps


def test_evaluation_takes_an_equal_share_of_episodes_from_each_environment():
    vector = SyncVectorEnv([lambda: Counter(1), lambda: Counter(100)])
    assert sorted(tether.evaluate(quick(Counter).policy, vector, episodes=4).returns) == [1, 1, 100, 100]


@pytest.mark.slow
def test_evaluation_stops_an_endless_episode_at_a_cut_off_and_says_so():
    policy = quick(Counter).policy
    with pytest.warns(UserWarning, match="2 episodes had not ended after 10,000 steps"):
        result = tether.evaluate(policy, Counter(-1), episodes=2)
    assert result.returns.tolist() == [10_000] * 2
    assert tether.evaluate(policy, Counter(-1), episodes=2, max_episode_steps=7).returns.tolist() == [7, 7]


def test_a_callback_sees_each_report_and_can_stop_the_run():
    seen = []

    def stop_at_second_update(report):
        seen.append(report)
        return report["update"] == 2

    run = quick(Counter, callback=stop_at_second_update)
    assert seen == run.metrics
    assert (run.steps, run.stopped) == (128, "callback")


def test_a_run_stops_at_its_target_return():
    run = quick(Bandit, tether.A2C(rollout=16, optimiser="adam", learning_rate=0.05), steps=10**5, target_return=0.9)
    assert run.stopped == "target_return"
    assert [line["recent_return"] >= 0.9 for line in run.metrics[-2:]] == [False, True]


def test_ctrl_c_keeps_the_policy_so_far(tmp_path):
    def interrupt(report):
        if report["update"] == 2:
            os.kill(os.getpid(), signal.SIGINT)

    run = quick(Drift, callback=interrupt, out=tmp_path)
    assert (run.stopped, run.steps) == ("interrupted", 128)
    np.testing.assert_array_equal(tether.load(tmp_path).act(np.ones(2)), run.policy.act(np.ones(2)))


def test_nothing_is_compiled_after_the_first_update():
    compiled = []
    counts = []

    def listen(event, seconds, **_):
        if "compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    quick(Drift, tether.TRPO(rollout=16, critic_epochs=1), callback=lambda _: counts.append(len(compiled)))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert counts[0] > 0
    assert len(set(counts)) == 1


def test_a_call_leaves_the_callers_global_state_alone(tmp_path, monkeypatch):
    def state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return np.random.get_state()[1].tolist(), random.getstate(), dict(os.environ), dict(jax.config.values), handlers

    monkeypatch.chdir(tmp_path)
    before = state()
    quick(Drift, eval_episodes=2).policy.act(np.ones(2), sample=True)
    assert state() == before
    assert not list(tmp_path.iterdir())


def test_a_caller_who_uses_float64_gets_the_same_policy():
    with jax.enable_x64(True):
        action = quick(Drift).policy.act(np.ones(2))
    np.testing.assert_array_equal(action, quick(Drift).policy.act(np.ones(2)))


def test_weights_that_stop_being_finite_end_the_run_with_the_policy_before(tmp_path):
    algorithm = tether.A2C(rollout=16, normalise_values=False, optimiser="sgd", max_grad_norm=None)
    with pytest.raises(tether.TetherError, match="NaN or infinite"):
        quick(Drift, algorithm, env_args={"scale": 1e30}, out=tmp_path)
    assert np.isfinite(tether.load(tmp_path).act(np.ones(2))).all()


def test_a_batch_that_would_not_fit_is_refused_before_it_is_allocated():
    # The observations of this batch alone would take 1.5 TB.
    pictures = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    with pytest.raises(tether.TetherError, match=r"batch of 64 environments .* GB.*Lower envs or rollout"):
        tether.train(lambda: Anything(pictures), tether.PPO(rollout=10**6), steps=10**9, envs=64, network=SMALL)


def test_a_callback_stops_a_run_only_by_returning_true():
    assert quick(Counter, callback=lambda report: 17).steps == 256


def test_with_memory_a_rollout_is_cut_into_long_sequences():
    network = tether.Network(hidden=(2,), memory=2)
    with on_bench(Counter, tether.PPO(), network=network, envs=5) as bench:
        assert bench.setup.plan.shape == (384, 5)
    with pytest.raises(tether.TetherError, match="a multiple, such as 384"):
        quick(Counter, tether.PPO(rollout=409), network=network, steps=10**6)


@pytest.mark.parametrize("misled", [False, True])
@pytest.mark.slow
def test_a_run_whose_return_fell_ships_an_earlier_policy_that_plays_better(misled):
    """If `misled`, the reward favours the wrong action from the fourth update until training ends."""
    is_misleading = False

    def reward(action):
        return 0.5 * (1 - action) if is_misleading else action

    def make():
        return Anything(action_space=spaces.Discrete(2), reward=reward, length=1)

    def callback(line):
        nonlocal is_misleading
        is_misleading = misled and 4 <= line["update"] < 20

    algorithm = tether.TRPO(rollout=256, max_kl=0.1, critic_epochs=1, critic_optimiser="adam", schedule="constant")
    run = quick(make, algorithm, steps=20 * 1024, eval_episodes=10, callback=callback)
    assert run.metrics[-1]["return"] == pytest.approx(0.5 if misled else 1, abs=0.02)
    assert run.evaluation.mean_return == 1
    assert (run.evaluation_steps > 10) == misled


@pytest.mark.parametrize(("hidden", "fetched"), [(256, False), (8, True)])
def test_weights_come_to_the_host_only_to_act_in_numpy(hidden, fetched, monkeypatch):
    converted_shapes = []

    def recording_shapes(convert):
        def recorded(value, *args, **kwargs):
            converted_shapes.append(getattr(value, "shape", None))
            return convert(value, *args, **kwargs)

        return recorded

    network = tether.Network(hidden=(hidden, hidden))
    with on_bench(Drift, tether.A2C(rollout=16), network=network, limits=[tether.Limit("cost", 5)]) as bench:
        updates = bench.updates()
        next(updates)
        monkeypatch.setattr(np, "array", recording_shapes(np.array))
        monkeypatch.setattr(np, "asarray", recording_shapes(np.asarray))
        next(updates)
    assert ((hidden, hidden) in converted_shapes) == fetched
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(bench.state.candidates[0].controller))
