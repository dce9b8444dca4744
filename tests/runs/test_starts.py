"""A run that starts from a controller, a policy or logs copies it first, does it no harm, and says how it compares."""

import json
import warnings

import controllers
import jax
import numpy as np
import pytest
from bench import SMALL, flat, quick
from controllers import PI, Loaded, deadbeat, proportional
from gymnasium import spaces
from toys import Anything, Counter, Drift

import tether
from tether.limits.limit import Limit
from tether.storage import checkpoint
from tether.training.metrics import RunningEstimates
from tether.training.warm_start import UpdateOutcome, WarmStart

FILE = controllers.__file__
STILL = tether.A2C(rollout=16, learning_rate=0, optimiser="adam")
REPLAY = {"rollout": 16, "critic_hidden": [16], "critic_steps": 8, "rounds": 1, "actor_batch": 32, "buffer_size": 4096}
POINTS = np.float32([[0.5, -0.5], [-1, 0.3], [0.1, 0.8]])


class Counted(Drift):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def step(self, action):
        self.steps.append(action)
        return super().step(action)


@pytest.mark.parametrize("rule", [STILL, tether.ReplayTRPO(**REPLAY, max_kl=1e-12)], ids=["clipped", "squashed"])
@pytest.mark.slow
def test_a_controller_is_copied_within_the_budget(rule):
    steps = []
    run = quick(lambda: Counted(steps), rule, start_from=proportional, steps=3000)
    np.testing.assert_allclose([run.policy.act(point) for point in POINTS], -0.5 * POINTS, atol=0.04)
    assert run.imitation.explained > 0.99 and not run.imitation.stateful and run.imitation.steps == 300
    assert run.metrics[0]["steps"] == 300 + 64 and run.steps <= 3000
    checks = len(steps) - run.steps
    steps.clear()
    assert quick(lambda: Counted(steps), STILL, steps=1024).steps + checks == len(steps)


@pytest.mark.slow
def test_state_is_noticed_and_memory_copies_it():
    with pytest.warns(UserWarning, match="PI has state that the observation lacks.*memory"):
        plain = quick(Loaded, STILL, start_from=PI(), steps=4000).imitation
    with warnings.catch_warnings(action="error"):
        network = tether.Network(hidden=(8,), memory=8, unroll=16)
        remembering = quick(Loaded, STILL, start_from=PI, steps=4000, network=network).imitation
    assert plain.stateful and plain.explained < 0.9 < remembering.explained


@pytest.mark.slow
def test_chance_in_a_controller_is_not_taken_for_state():
    rng = np.random.default_rng(0)
    assert not quick(
        Drift, STILL, start_from=lambda x: proportional(x + rng.normal(size=2)), steps=999
    ).imitation.stateful


@pytest.mark.slow
def test_large_unbounded_actions_are_copied():
    def env():
        return Anything(action_space=spaces.Box(-np.inf, np.inf, (1,)), reward=lambda action: float(action[0]))

    run = quick(env, tether.PPO(), start_from=lambda x: 300 + 50 * x, steps=2000, network=None)
    assert run.policy.act(np.float32([0.5])) == pytest.approx(325, abs=3)


def test_an_episode_that_imitation_breaks_off_is_not_short_of_a_floor():
    run = quick(Counter, STILL, start_from=lambda _: 0, limits=[Limit("cost", at_least=20)], steps=1130)
    assert run.overspent["cost"].broken == 0 and run.overspent["cost"].episodes > 100


def test_a_controller_that_fails_in_the_last_comparison_costs_no_verdict():
    trained = []
    with pytest.warns(UserWarning, match="could not be compared"):
        given = {"limits": [Limit("cost", at_most=99)], "eval_episodes": 30, "callback": trained.append}
        run = quick(Drift, STILL, start_from=lambda x: proportional(x) + 9 * bool(trained), **given)
    assert run.evaluation.verdicts["cost"].status == "likely" and run.evaluation.against is None


def test_choices_are_copied():
    def env():
        return Anything(spaces.Discrete(3), spaces.Discrete(3, start=5))

    run = quick(env, STILL, start_from=lambda seen: 7 - seen, steps=999)
    assert [run.policy.act(seen) for seen in range(3)] == [7, 6, 5] and run.imitation.explained == 1


@pytest.fixture(scope="module")
def good():
    return quick(Drift, STILL, start_from=deadbeat, steps=3000).policy


@pytest.mark.slow
def test_the_critic_learns_first_and_no_action_is_random(good):
    run = quick(
        Drift,
        tether.A2C(rollout=16, optimiser="adam"),
        start_from=good,
        steps=3200,
        callback=lambda x: x["update"] == 5,
    )
    assert [line["stride"] for line in run.metrics] == [0] * 5
    np.testing.assert_array_equal([run.policy.act(x) for x in POINTS], [good.act(x) for x in POINTS])
    # A policy of the other kind is imitated. At random, an episode earns about -25.
    run = quick(Drift, tether.ReplayTRPO(**REPLAY), start_from=good, steps=3200)
    assert run.imitation.teacher == "the starting policy" and run.metrics[0]["spread"] < 0.101
    assert min(line["recent_return"] or 0 for line in run.metrics[:8]) > -8


@pytest.mark.parametrize("eval_episodes", [None, 0])
def test_training_that_wrecks_a_policy_ships_the_one_it_started_with_and_says_so_first(good, eval_episodes, tmp_path):
    wrecking = tether.A2C(rollout=16, optimiser="adam", learning_rate=1)
    run = quick(Drift, wrecking, start_from=good, steps=2000, eval_episodes=eval_episodes, out=tmp_path)
    assert run.metrics[-1]["recent_return"] < -15
    np.testing.assert_array_equal([run.policy.act(x) for x in POINTS], [good.act(x) for x in POINTS])
    if eval_episodes is None:
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert list(summary)[1] == "comparison" and run.evaluation.against.status == "undecided"
        assert str(run.evaluation).startswith(summary["comparison"]) and summary["comparison"].startswith("Not shown")


@pytest.mark.slow
def test_the_command_improves_on_a_controller_and_the_report_leads_with_that(tether_command, tmp_path):
    rule = "--algo", "ppo", "--learning-rate", 0.003, "--hidden", 8, "--steps", "20k", "--limit", "cost=100"
    status, output, _ = tether_command(
        "train", "toys:Drift", "--start-from", f"{FILE}:proportional", *rule, "--out", tmp_path
    )
    assert status == 0 and output.startswith("Better than the controller proportional")
    assert "in training, cost: 0 of" in output
    tether_command("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.index("Better than the controller") < page.index("Limit: cost") < page.index("In training, 0 of")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "plant.csv"
    tether.evaluate(proportional, Drift, episodes=30, record=path)
    return path


def test_logs_are_imitated_and_fill_the_buffer_at_no_cost_in_steps(log, tmp_path, capsys):
    run = quick(Drift, tether.ReplayTRPO(**REPLAY), logs=log, steps=2048, out=tmp_path, callback=lambda _: True)
    np.testing.assert_allclose([run.policy.act(point) for point in POINTS], -0.5 * POINTS, atol=0.04)
    table = np.genfromtxt(log, delimiter=",", names=True)
    assert f"{len(table):,} rows" in capsys.readouterr().err
    arrays = checkpoint.read_arrays(checkpoint.path_of(tmp_path, 1, 0), checkpoint.VERSION)[0]
    stored = {
        name: arrays[f"learner.rule.buffer.store.value.{name}"][:-16]
        for name in ("signals", "next_observation.parts.0")
    }
    assert set(stored["signals"].ravel()) == set(np.float32(table["reward"]))
    # The reward is minus the distance that a step leads to, so each was joined to its true successor.
    np.testing.assert_allclose(
        -np.linalg.norm(stored["next_observation.parts.0"], axis=-1), stored["signals"][..., 0], 1e-5
    )
    assert run.steps == 64 and run.metrics[0]["q"] < -0.1


@pytest.mark.slow
def test_logs_without_a_cost_are_only_imitated(log):
    with pytest.warns(UserWarning, match="lack cost.cost"):
        run = quick(Drift, tether.ReplayTRPO(**REPLAY), logs=log, limits=[Limit("cost", at_most=9)], steps=64)
    assert run.metrics[0]["buffer_fill"] == 64 / 4096 and run.imitation.explained > 0.97


@pytest.mark.slow
def test_a_started_run_resumes_to_the_bit_even_without_its_controller(tmp_path):
    given = {"start_from": proportional, "steps": 2000, "limits": [Limit("cost", at_most=3)], "eval_episodes": 4}
    whole = quick("toys:Drift", tether.ReplayTRPO(**REPLAY), **given)
    quick("toys:Drift", tether.ReplayTRPO(**REPLAY), **given, out=tmp_path, callback=lambda x: x["update"] == 9)
    with pytest.warns(UserWarning, match="compared with the imitation"):
        resumed = tether.resume(tmp_path)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))
    assert resumed.overspent == whole.overspent and resumed.imitation == whole.imitation
    assert [line["stride"] for line in resumed.metrics] == [line["stride"] for line in whole.metrics]


@pytest.mark.slow
def test_two_processes_start_from_one_imitation(tmp_path):
    given = {"start_from": f"{FILE}:proportional", "steps": 1000, "processes": 2, "out": tmp_path, "network": SMALL}
    run = quick("toys:Drift", tether.ReplayTRPO(**REPLAY), **given)
    paths = (checkpoint.path_of(tmp_path, len(run.metrics), rank) for rank in (0, 1))
    heads = [checkpoint.read_arrays(path, checkpoint.VERSION)[0]["start.actor.head.weight"] for path in paths]
    np.testing.assert_array_equal(*heads)
    assert run.imitation.explained > 0.9


def test_what_training_spends_is_counted_with_the_episodes_in_progress():
    # Each of 4 copies makes 64 steps at a cost of 2: six episodes of 20, and 8 of a seventh.
    limits = [Limit(name, cost="cost", **bound) for name, bound in BOUNDS.items()]
    spent = quick(Counter, limits=limits).overspent
    found = {name: (x.episodes, x.broken, round(x.excess * x.episodes)) for name, x in spent.items()}
    assert found == {
        "sum": (28, 24, 24 * 5),
        "early": (28, 28, 24 * 15 + 4 * 3),
        "rate": (28, 0, 0),
        "floor": (24, 24, 48),
    }


BOUNDS = {
    "sum": {"at_most": 15},
    "early": {"at_most": 5},
    "rate": {"at_most": 2, "per": "step"},
    "floor": {"at_least": 22},
}


def after(start, violation=-3.0, broken=0, earned=0.0, held=False, so_far=(8, 0, 0), limit=Limit("heat", at_most=9)):  # noqa: B008
    standing = jax.tree.map(np.array, RunningEstimates(0, 0, 0, np.array([violation]), 0.2, None))
    return start.updated(
        [limit], UpdateOutcome(held, 0.1, standing, np.array([[8, broken, 0]]), earned, start.max_std, [so_far])
    )


def test_care_follows_the_room_and_the_breaches():
    start = after(WarmStart(None, False, None, 0, 0.1), held=True)
    strides = [after(start, violation).stride for violation in (-3, -0.5, 0, 3)]
    assert strides[0] == strides[3] == 1 > strides[1] > strides[2] > 0
    assert after(start).max_std > 0.1 and after(start).trust > after(start, earned=-1.0).trust == start.trust
    assert after(start, broken=4).max_std > 0.1 > after(start, broken=8).max_std and not after(start, broken=8).retreat
    assert after(start, 3.0).retreat > after(start, 1.0).retreat > after(start, 0.1).retreat == 0
    outside = after(start, violation=2.0, held=True)
    assert after(outside, 0.0, broken=8).max_std > 0.1 and after(outside, 0.0).stride == 1


def test_an_event_turns_the_actor_back_unless_its_chance_allows_it():
    start, never, often = WarmStart(None, False, None, 0, 0.1), Limit("trip", at_most=0), Limit("trip", chance=0.2)
    tripped = after(start, broken=1, limit=never)
    assert tripped.retreat > 0 == after(tripped, limit=never).retreat
    assert after(tripped, limit=never).max_std == tripped.max_std < 0.1
    for _ in range(20):
        start = after(start, broken=1, limit=often)
        assert not start.retreat
    assert after(start, broken=4, limit=often).retreat
    assert not after(tripped, broken=1, so_far=(100, 11, 0), limit=never).retreat
