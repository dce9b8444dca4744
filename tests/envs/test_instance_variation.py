"""Instances that differ from one another, checks that fail, and simulators that cannot be reset twice."""

import itertools
import random
import tempfile
import time
import uuid

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Anything
from untidy import Cue, Locked, Strict

import tether
from tether.envs.checks import variation

RARELY = tether.Limit("trip", chance=0.05)
SHARED_GENERATOR = np.random.default_rng(0)


class Unit(Cue):
    """A bad unit trips in every episode, and nothing else tells it from a good one."""

    bad = False

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest[:2], True, False, {"trip": float(self.is_bad())}

    def is_bad(self):
        return self.bad


def verdict(env, **options):
    return tether.evaluate(lambda obs: 0, env, limits=[RARELY], **options).verdicts["trip"]


def unit(draw, late=30):
    """One unit in 20 is bad. The first few, which are the ones that play the episodes, happen to be good."""
    made = itertools.count()

    class Drawn(Unit):
        def __init__(self):
            super().__init__()
            number = next(made)
            self.bad = bool(draw(self) < 0.05) and number >= late

    return Drawn


def counted():
    seeds = itertools.count()
    return lambda env: np.random.default_rng(next(seeds)).random()


DRAWS = {
    "global": lambda env: np.random.random(),
    "random": lambda env: random.random(),
    "unseeded": lambda env: np.random.default_rng().random(),
    "unseeded random": lambda env: random.Random().random(),
    "np_random": lambda env: env.np_random.random(),
    "module": lambda env: SHARED_GENERATOR.random(),
}


@pytest.mark.filterwarnings("ignore:.*draws a random number")
@pytest.mark.parametrize("envs", [None, 1])
@pytest.mark.parametrize("draw", [DRAWS["global"], DRAWS["np_random"], counted()], ids=["global", "own", "counted"])
def test_a_rare_bad_unit_that_played_no_episode_is_found(draw, envs, monkeypatch):
    monkeypatch.setattr(variation, "_SECONDS", 60)
    found = verdict(unit(draw), envs=envs)
    assert found.status == "undecided" and "instances differ in `bad`" in found.message


def test_a_vector_of_such_units_gets_no_verdict():
    found = verdict(SyncVectorEnv([unit(DRAWS["global"])] * 4))
    assert found.status == "undecided" and "instances differ in `bad`" in found.message


@pytest.mark.parametrize("source", DRAWS)
def test_a_draw_is_found_where_too_few_instances_can_be_compared_to_show_it(source, monkeypatch):
    monkeypatch.setattr(variation, "_SECONDS_AFTER_DRAWS", 0)
    with pytest.warns(UserWarning, match="draws a random number when it is made"):
        found = verdict(unit(DRAWS[source], late=10**6))
    assert found.status == "undecided" and "draws a random number when it is made" in found.message


def test_a_parameter_that_is_drawn_in_the_first_reset_and_kept_is_found():
    class Lazy(Unit):
        gain = None

        def reset(self, **arguments):
            result = super().reset(**arguments)
            self.gain = self.gain or self.np_random.uniform(1, 2)
            return result

    assert "instances differ in `gain`" in verdict(Lazy).message


@pytest.mark.filterwarnings("ignore:.*draws a random number")
def test_a_parameter_that_no_attribute_shows_is_found_by_its_draw():
    table = {}

    class Hidden(Unit):
        def __init__(self):
            super().__init__()
            table[id(self)] = np.random.random()

    assert verdict(Hidden).status == "undecided"


@pytest.mark.filterwarnings("ignore:.*draws a random number")
def test_wear_that_starts_from_a_draw_and_grows_is_found():
    class Worn(Unit):
        def __init__(self):
            super().__init__()
            self.wear = np.random.random()

        def step(self, action):
            self.wear += 1e-6
            return super().step(action)

    assert verdict(Worn).status == "undecided"


class ResetsItself(Unit):
    def __init__(self):
        super().__init__()
        self.reset()


class OwnNoise(Unit):
    def __init__(self):
        super().__init__()
        self.rng, self.legacy, self.plain = np.random.default_rng(), np.random.RandomState(), random.Random()

    def reset(self, **arguments):
        self.storm = self.rng.random() < 0.03
        return super().reset(**arguments)


class FixedTable(Unit):
    def __init__(self):
        super().__init__()
        np.random.seed(3)
        self.table = np.random.random(5) + np.random.default_rng(1).random(5)


class Logging(Unit):
    def __init__(self):
        super().__init__()
        self.history = []

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.history.append(self.np_random.random())
        return result


class DrawnInReset(Unit):
    def __init__(self):
        super().__init__()
        self.gain = np.random.uniform(1, 2)

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.gain = self.np_random.uniform(1, 2)
        return result


class DrawnInResetUnseeded(Unit):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()
        self.gain = self.rng.uniform(1, 2)

    def reset(self, **arguments):
        self.gain = self.rng.uniform(1, 2)
        return super().reset(**arguments)


@pytest.mark.filterwarnings("error", "ignore:DrawnInReset.* draws a random number")
@pytest.mark.parametrize("env", [Unit, ResetsItself, OwnNoise, FixedTable, Logging, DrawnInReset, DrawnInResetUnseeded])
def test_instances_that_are_alike_after_a_reset_are_met_for_all(env, monkeypatch):
    monkeypatch.setattr(variation, "_SECONDS", 60)
    found = verdict(env)
    assert found.status == "met" and "instance" not in found.message


class Named(Unit):
    def __init__(self):
        super().__init__()
        self.name, self.made_at = uuid.uuid4().hex, time.perf_counter()
        with tempfile.TemporaryDirectory() as self.folder:
            pass


class OneSeat(Unit, Locked):
    def __init__(self):
        Locked.__init__(self)
        self.gain = np.random.random()


@pytest.mark.filterwarnings("ignore:a second copy")
@pytest.mark.parametrize(
    ("make", "envs", "words"),
    [
        (Unit, None, "the one instance"),
        (lambda: OneSeat, None, "the one instance"),
        (lambda: OneSeat, 1, "the one instance"),
        (lambda: lambda env=Unit(): env, 1, "the one instance"),  # noqa: B008
        (lambda: SyncVectorEnv([Unit] * 4), None, "the 4 instances"),
        (lambda: SyncVectorEnv([lambda env=Unit(): env for _ in range(2)]), None, "the 2 instances"),  # noqa: B008
        (lambda: Named, None, "the 16 instances"),
    ],
)
def test_a_verdict_about_fixed_instances_says_so(make, envs, words):
    found = verdict(make(), envs=envs)
    assert found.status == "met" and words in found.message and Locked.taken == 0


def test_check_names_instances_that_differ(tether_command, monkeypatch):
    monkeypatch.setattr("untidy.Drawn", unit(DRAWS["global"]), raising=False)
    status, out, _ = tether_command("check", "untidy:Drawn", "--limit", "trip=never")
    assert status == 1 and "instances differ in `bad`" in " ".join(out.split())


class NoReplays(Unit):
    """Refuses a seed that it has had many times."""

    def __init__(self):
        super().__init__()
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        if self.seeds.count(seed) > 20:
            raise RuntimeError("this case has been run already")
        return super().reset(seed=seed)


def test_a_check_that_raises_gives_no_verdict_and_names_the_cause():
    found = verdict(NoReplays)
    assert found.status == "undecided" and "RuntimeError: this case has been run already" in found.message


def test_a_check_of_sharing_that_raises_gives_no_verdict():
    class Fragile(Cue):
        def step(self, action):
            if action == 1 and self.sim["time"] > 2:
                raise ArithmeticError("the solver diverged")
            return *super().step(action)[:4], {"trip": 0.0}

    found = verdict(Fragile)
    assert found.status == "undecided" and "share one simulator could not be finished" in found.message


class Passing(gym.Wrapper):
    """A wrapper of the user's own, which Tether looks through before training."""


@pytest.mark.parametrize(
    "make",
    [
        lambda: Strict,
        lambda: lambda: Passing(Strict()),
        Strict,
        lambda: SyncVectorEnv([Strict] * 3),
        lambda: SyncVectorEnv([Strict] * 3, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
    ids=["class", "wrapped", "instance", "vector", "same step"],
)
def test_a_simulator_is_never_reset_twice_without_a_step(make, monkeypatch):
    monkeypatch.setattr(Strict, "second_resets", 0)
    env, limits = make(), [tether.Limit("cost", chance=0.2)]
    for _ in range(2):
        found = tether.evaluate(lambda obs: int(obs[0] > 0), env, limits=limits, against=lambda obs: 0)
        assert found.mean_return == 10 and found.verdicts["cost"].status == "met"
    assert Strict.second_resets == 0


def test_the_step_between_two_resets_is_legal_and_changes_no_result():
    def make():
        return Anything(action_space=spaces.Discrete(3), mask=lambda env: np.arange(3) == 2, reward=float)

    env = make()
    found = tether.evaluate(lambda obs: 2, env, episodes=3)
    assert found.returns.tolist() == [10] * 3 and len(env.taken) > 15


@pytest.mark.slow
def test_such_a_simulator_trains_resumes_and_is_checked_with_workers(tmp_path, tether_command):
    limits = [tether.Limit("cost", 10.5)]
    options = {"limits": limits, "eval_episodes": 60, "workers": 1}
    runs = [quick(f"untidy:{name}", out=tmp_path / name, **options) for name in ("Cue", "Strict")]
    np.testing.assert_array_equal(*(run.evaluation.returns for run in runs))
    resumed = tether.resume(tmp_path / "Strict", steps=512)
    assert resumed.evaluation.verdicts["cost"].status in ("met", "likely")
    assert tether_command("check", "untidy:Strict", "--limit", "cost=10.5")[0] == 0


def test_diverged_physics_is_a_failure_of_a_plain_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    class Unstable(gym.Wrapper):
        def step(self, action):
            self.unwrapped.data.qvel[:] = 1e12
            return super().step(action)

    with pytest.raises(tether.TetherError, match="physics diverged"):
        tether.evaluate(lambda obs: [0.0], lambda: Unstable(gym.make("InvertedPendulum-v5")), episodes=1)
