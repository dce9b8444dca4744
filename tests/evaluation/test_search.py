"""A search finds breaches that random episodes miss, inside the stated ranges, and they can be played again."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
from bench import quick

import tether

SOURCE = """
import tether

plant = tether.Plant(
    lambda v: {"x": v.gain * v.load + 0.5 * v.x + 0.001 * v.u},
    discrete=True,
    dt=1,
    duration=2,
    states={"x": (0, 1)},
    inputs={"u": (-1, 1)},
    parameters={"gain": (0, 1), "fixed": 3},
    signals={"load": tether.Steps(0, 1, every=1)},
    outputs={"flag": "x > 1.72"},
    observe=["x"],
    noise={"x": 0.1},
    reward="-u ** 2",
)


def idle(observation):
    return [0.0]
"""
DEFINED = {}
exec(SOURCE, DEFINED)
PLANT, idle = DEFINED["plant"], DEFINED["idle"]
# The largest x is 1.75, when the gain, both loads and the start are all 1. Above 1.72 its chance is about 1e-7.
RARE = tether.Limit("high", at_most=0, cost="x > 1.72")


class Corner(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=1.0, lag=1.0, delay=3):
        self.heat = gain / lag + delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {"heat": self.heat}


@pytest.fixture(scope="module")
def policy():
    return quick(PLANT).policy


@pytest.mark.parametrize("cost", ["x > 1.72", "flag"])
def test_a_breach_that_random_episodes_miss_makes_never_violated_and_is_not_counted(policy, cost):
    limits = [tether.Limit("high", at_most=0, cost=cost)]
    plain = tether.evaluate(policy, PLANT, limits=limits, episodes=300)
    searched = tether.evaluate(policy, PLANT, limits=limits, episodes=300, search=True)
    assert (plain.verdicts["high"].status, searched.verdicts["high"].status) == ("met", "violated")
    np.testing.assert_array_equal(searched.returns, plain.returns)
    assert searched.verdicts["high"].episodes == 300

    case = searched.search.cases["high"]
    assert case.values.keys() == {"gain", "x at the start", "load"}
    (_, first_load), (_, second_load) = case.values["load"]
    gain, start = case.values["gain"], case.values["x at the start"]
    assert all(0 <= value <= 1 for value in (gain, start, first_load, second_load))
    assert gain * (second_load + 0.5 * first_load) + 0.25 * start > 1.715


def test_a_limit_that_holds_stays_met_and_the_worst_case_is_near_the_true_one(policy):
    limits = [tether.Limit("high", at_most=0, cost="x > 2"), tether.Limit("often", chance=0.05, cost="x > 1.72")]
    evaluation = tether.evaluate(policy, PLANT, limits=limits, episodes=300, search=True)
    assert [verdict.status for verdict in evaluation.verdicts.values()] == ["met", "met"]
    assert evaluation.search.cases["high"].margin == pytest.approx(1.75 - 2, abs=0.005)
    assert evaluation.search.cases["often"].is_breach


def test_it_searches_the_arguments_of_an_environment_and_a_case_plays_again():
    ranges = {"gain": (0.5, 2), "lag": (0.5, 2), "delay": (1, 9)}
    arguments = {"limits": [tether.Limit("heat", at_most=12.97, of="peak")], "randomise": ranges}
    evaluation = tether.evaluate(idle, Corner, search=True, **arguments)
    case = evaluation.search.cases["heat"]
    assert evaluation.verdicts["heat"].status == "violated"
    assert case.values["delay"] == 9

    again = tether.evaluate(idle, Corner, case=case.code, **arguments)
    assert again.costs["heat"] == pytest.approx([Corner(**case.values).heat])
    assert again.verdicts["heat"].status == "violated"


def test_a_case_gives_no_other_verdict(policy):
    code = tether.evaluate(policy, PLANT, search=True).search.cases["return"].code
    limits = [tether.Limit("u", at_most=5), tether.Limit("high", at_most=0, cost="x > 2")]
    verdicts = tether.evaluate(policy, PLANT, limits=limits, case=code).verdicts
    assert {verdict.status for verdict in verdicts.values()} == {"undecided"}


def test_the_command_prints_a_command_that_replays_the_breach_and_draws_it(tmp_path, tether_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my plant.py").write_text(SOURCE)
    flags = ["--controller", "my plant.py:idle", "--env", "my plant.py:plant", "--cost", "high=x > 1.72"]
    status, printed, _ = tether_command("eval", *flags, "--limit", "high=never", "--search")
    assert status == 3
    assert "high: violated" in printed
    assert "<img" in (tmp_path / "search.html").read_text()
    status, replayed, _ = tether_command(*shlex.split(printed.partition("To play it again: tether ")[2]))
    assert status == 3
    assert "1 of 1 episode had any cost" in replayed


def test_a_simulator_that_fails_inside_the_ranges_leaves_no_met():
    class Brittle(Corner):
        def step(self, action):
            if self.heat > 6.97:
                raise RuntimeError("no convergence")
            return super().step(action)

    limits = [tether.Limit("heat", at_most=10, of="peak")]
    evaluation = tether.evaluate(
        idle, Brittle, limits=limits, randomise={"gain": (0.5, 2), "lag": (0.5, 2)}, search=True
    )
    assert evaluation.verdicts["heat"].status == "undecided"
    assert "stopped" in evaluation.verdicts["heat"].message


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (Corner, {"search": True}, "nothing to search"),
        (PLANT, {"case": "1234"}, "not the code of a case"),
        (PLANT, {"case": "ca5eca5e00000000ffff"}, "draws 1 numbers"),
    ],
)
def test_what_cannot_be_searched_or_played_is_refused(env, arguments, message):
    with pytest.raises(tether.TetherError, match=message):
        tether.evaluate(idle, env, **arguments)


def test_training_plays_the_cases_and_its_verdict_does_not(policy, tmp_path):
    code = tether.evaluate(policy, PLANT, limits=[RARE], episodes=20, search=True).search.cases["high"].code
    run = quick(PLANT, limits=[RARE], cases=[code], steps=2048, eval_episodes=300)
    assert run.overspent["high"].broken == pytest.approx(1024 / 8, rel=0.3)
    assert run.evaluation.verdicts["high"].status == "met"

    quick(PLANT, limits=[RARE], search=True, eval_episodes=300, out=tmp_path / "run")
    with pytest.raises(tether.TetherError, match="breaks a limit"):
        tether.export(tether.load(tmp_path / "run"), tmp_path / "policy.c")
