"""A run that starts from a controller, a policy or logs imitates it, does not spoil it, and is compared with it."""

import json
import warnings

import controllers
import numpy as np
import pytest
from bench import SMALL, flat, quick
from controllers import PI, Loaded, deadbeat, proportional
from gymnasium import spaces
from toys import Anything, Counter, Drift

import tether
from tether.limits.limit import Limit
from tether.storage import checkpoint, config
from tether.training.metrics import RunningEstimates
from tether.training.warm_start import UpdateOutcome, WarmStart

FILE = controllers.__file__
NO_LEARNING = tether.A2C(rollout=16, learning_rate=0, optimiser="adam")
REPLAY = {"rollout": 16, "critic_hidden": [16], "critic_steps": 8, "rounds": 1, "actor_batch": 32, "buffer_size": 4096}
POINTS = np.float32([[0.5, -0.5], [-1, 0.3], [0.1, 0.8]])


class Counted(Drift):
    """An environment that appends each action to the list `steps`."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def step(self, action):
        self.steps.append(action)
        return super().step(action)


@pytest.mark.parametrize(
    "algorithm", [NO_LEARNING, tether.ReplayTRPO(**REPLAY, max_kl=1e-12)], ids=["clipped", "squashed"]
)
@pytest.mark.slow
def test_a_controller_is_imitated_within_the_budget(algorithm):
    steps = []
    # With a structure that is given, neither run below looks for a delay.
    network = tether.Network(hidden=(8,), history=0, linear=False)
    run = quick(lambda: Counted(steps), algorithm, start_from=proportional, steps=3000, network=network)
    np.testing.assert_allclose([run.policy.act(point) for point in POINTS], -0.5 * POINTS, atol=0.04)
    assert run.imitation.explained > 0.99
    assert not run.imitation.stateful
    assert run.imitation.steps == 300
    assert run.metrics[0]["steps"] == 300 + 64
    assert run.steps <= 3000
    checks = len(steps) - run.steps
    steps.clear()
    fresh = quick(lambda: Counted(steps), NO_LEARNING, steps=3000, network=network)
    # The test of whether the controller has state takes 300 steps.
    assert fresh.steps + checks - 300 == len(steps)


@pytest.mark.slow
def test_state_is_noticed_and_memory_imitates_it():
    with pytest.warns(UserWarning, match="PI has state that the observation lacks.*history"):
        stateless = tether.Network(hidden=(8,), history=0, linear=False)
        plain = quick(Loaded, NO_LEARNING, start_from=PI(), steps=4000, network=stateless).imitation
    with warnings.catch_warnings(action="error"):
        network = tether.Network(hidden=(8,), memory=8, unroll=16)
        remembering = quick(Loaded, NO_LEARNING, start_from=PI, steps=4000, network=network).imitation
    assert plain.stateful
    assert plain.explained < 0.9 < remembering.explained


@pytest.mark.slow
def test_randomness_in_a_controller_is_not_taken_for_state():
    rng = np.random.default_rng(0)
    run = quick(Drift, NO_LEARNING, start_from=lambda seen: proportional(seen + rng.normal(size=2)), steps=999)
    assert not run.imitation.stateful


@pytest.mark.slow
def test_large_unbounded_actions_are_imitated():
    def env():
        return Anything(action_space=spaces.Box(-np.inf, np.inf, (1,)), reward=lambda action: float(action[0]))

    run = quick(env, tether.PPO(), start_from=lambda seen: 300 + 50 * seen, steps=2000, network=None)
    assert run.policy.act(np.float32([0.5])) == pytest.approx(325, abs=3)


def test_an_episode_that_imitation_breaks_off_is_not_short_of_a_floor():
    run = quick(Counter, NO_LEARNING, start_from=lambda _: 0, limits=[Limit("cost", at_least=20)], steps=1130)
    assert run.overspent["cost"].broken == 0
    assert run.overspent["cost"].episodes > 100


def test_a_controller_that_fails_in_the_last_comparison_does_not_lose_the_verdict():
    trained = []

    def fails_after_training(observation):
        return proportional(observation) + (9 if trained else 0)

    with pytest.warns(UserWarning, match="could not be compared"):
        given = {"limits": [Limit("cost", at_most=99)], "eval_episodes": 30, "callback": trained.append}
        run = quick(Drift, NO_LEARNING, start_from=fails_after_training, **given)
    assert run.evaluation.verdicts["cost"].status == "likely"
    assert run.evaluation.against is None


def test_choices_are_imitated():
    def env():
        return Anything(spaces.Discrete(3), spaces.Discrete(3, start=5))

    run = quick(env, NO_LEARNING, start_from=lambda seen: 7 - seen, steps=999)
    assert [run.policy.act(seen) for seen in range(3)] == [7, 6, 5]
    assert run.imitation.explained == 1


@pytest.fixture(scope="module")
def good_policy():
    return quick(Drift, NO_LEARNING, start_from=deadbeat, steps=3000).policy


@pytest.mark.slow
def test_the_critic_learns_first_and_no_action_is_random(good_policy):
    run = quick(
        Drift,
        tether.A2C(rollout=16, optimiser="adam"),
        start_from=good_policy,
        steps=6400,
        callback=lambda metrics: metrics["update"] == 5,
    )
    assert [line["stride"] for line in run.metrics] == [0] * 5
    np.testing.assert_array_equal(
        [run.policy.act(point) for point in POINTS], [good_policy.act(point) for point in POINTS]
    )
    # A policy of the other kind is imitated. At random, an episode has a return of about -25.
    run = quick(Drift, tether.ReplayTRPO(**REPLAY), start_from=good_policy, steps=3200)
    assert run.imitation.teacher == "the starting policy"
    assert run.metrics[0]["spread"] < 0.101
    assert min(line["recent_return"] or 0 for line in run.metrics[:8]) > -8


@pytest.mark.parametrize("eval_episodes", [None, 0])
def test_training_that_ruins_a_policy_returns_the_starting_one_and_says_so_first(good_policy, eval_episodes, tmp_path):
    wrecking = tether.A2C(rollout=16, optimiser="adam", learning_rate=0.5)
    run = quick(Drift, wrecking, start_from=good_policy, steps=2000, eval_episodes=eval_episodes, out=tmp_path)
    assert run.metrics[-1]["collapses"] >= 1
    returns = tether.evaluate(run.policy, Drift, against=good_policy).against.returns
    assert returns.mean > 1.1 * returns.other
    if eval_episodes is None:
        assert run.policy.digest() == good_policy.digest()
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert list(summary)[1] == "comparison"
        assert run.evaluation.against.status == "undecided"
        assert str(run.evaluation).startswith(summary["comparison"])
        assert summary["comparison"].startswith("Training found nothing better")


@pytest.mark.slow
def test_the_command_improves_on_a_controller_and_the_report_leads_with_that(tether_command, tmp_path):
    flags = "--algo", "ppo", "--learning-rate", 0.003, "--hidden", 8, "--steps", "20k", "--limit", "cost=100"
    status, output, _ = tether_command(
        "train", "toys:Drift", "--start-from", f"{FILE}:proportional", *flags, "--verbose", "--out", tmp_path
    )
    assert status == 0
    assert "\ncomparison: better " in output
    assert "Better than the controller proportional" in output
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
    assert run.steps == 64
    assert run.metrics[0]["q"] < -0.1


@pytest.mark.slow
def test_logs_without_a_cost_are_only_imitated(log):
    with pytest.warns(UserWarning, match="lack cost.cost"):
        run = quick(Drift, tether.ReplayTRPO(**REPLAY), logs=log, limits=[Limit("cost", at_most=9)], steps=64)
    assert run.metrics[0]["buffer_fill"] == 64 / 4096
    assert run.imitation.explained > 0.97


@pytest.mark.slow
def test_a_started_run_resumes_to_the_bit_even_without_its_controller(tmp_path):
    given = {"start_from": proportional, "steps": 2000, "limits": [Limit("cost", at_most=3)], "eval_episodes": 4}
    whole = quick("toys:Drift", tether.ReplayTRPO(**REPLAY), **given)
    quick(
        "toys:Drift",
        tether.ReplayTRPO(**REPLAY),
        **given,
        out=tmp_path,
        callback=lambda metrics: metrics["update"] == 9,
    )
    with pytest.warns(UserWarning, match="compared with the imitation"):
        resumed = tether.resume(tmp_path)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))
    assert resumed.overspent == whole.overspent
    assert resumed.imitation == whole.imitation
    assert config.read(tmp_path / config.NAME)["start_from"] == config.OBJECT
    assert [line["stride"] for line in resumed.metrics] == [line["stride"] for line in whole.metrics]


@pytest.mark.slow
def test_two_processes_start_from_one_imitation(tmp_path):
    given = {"start_from": f"{FILE}:proportional", "steps": 1000, "processes": 2, "out": tmp_path, "network": SMALL}
    run = quick("toys:Drift", tether.ReplayTRPO(**REPLAY), **given)
    paths = (checkpoint.path_of(tmp_path, len(run.metrics), rank) for rank in (0, 1))
    heads = [checkpoint.read_arrays(path, checkpoint.VERSION)[0]["start.actor.head.weight"] for path in paths]
    np.testing.assert_array_equal(*heads)
    assert run.imitation.explained > 0.9


def test_breaches_in_training_are_counted_including_the_episodes_in_progress():
    # Each of 4 environments takes 64 steps at a cost of 2: six episodes that cost 20, and a seventh that has cost 8.
    limits = [
        Limit("sum", cost="cost", at_most=15),
        Limit("early", cost="cost", at_most=5),
        Limit("rate", cost="cost", at_most=2, per="step"),
        Limit("floor", cost="cost", at_least=22),
    ]
    found = {}
    for name, breaches in quick(Counter, limits=limits).overspent.items():
        total_excess = round(breaches.excess * breaches.episodes)
        found[name] = (breaches.episodes, breaches.broken, total_excess)
    assert found == {
        "sum": (28, 24, 24 * 5),
        "early": (28, 28, 24 * 15 + 4 * 3),
        "rate": (28, 0, 0),
        "floor": (24, 24, 48),
    }


def restraints_over_a_run(violations):
    """The restraints on each of 100 updates. The actor is frozen in the first ten, with these violations."""
    start = WarmStart(None, False, None, frozen_until=10, max_std=0.1)
    estimates = RunningEstimates(0, 0, 0, 0, np.array(violations), None)
    adjustments = []
    for steps in range(1, 101):
        adjustments.append(start.adjustment_at(steps))
        start = start.updated(UpdateOutcome(steps <= 10, 0.01, estimates, recent_return=0.0))
    return adjustments


def test_the_restraints_of_a_warm_start_halve_in_each_tenth_of_the_run_and_then_end():
    adjustments = restraints_over_a_run([-1.0])
    assert [float(each.update_limits.step_fraction) for each in adjustments] == [0] * 10 + [1] * 90
    trusts = [each.update_limits.trust for each in adjustments[10::10]]
    np.testing.assert_allclose(trusts, [0.03, 0.06, 0.12, 0.24, 0.48, 0.96, 1, 1, 1], rtol=1e-5)
    pulls = np.array([each.pull for each in adjustments])
    assert (np.diff(pulls[10:62]) < 0).all()
    assert not pulls[:10].any() and not pulls[62:].any()


@pytest.mark.parametrize(("violations", "max_std"), [([-1.0], 0.1), ([-1.0, 2.0], 0.4), ([], 0.4)])
def test_exploration_noise_grows_unless_the_start_has_limits_and_keeps_them(violations, max_std):
    assert restraints_over_a_run(violations)[30].update_limits.max_std == pytest.approx(max_std)
