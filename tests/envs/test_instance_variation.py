"""A limit is not `met` if the instances of an environment differ, or if the check of that cannot be finished."""

import itertools
import random
import tempfile
import time
import uuid

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from untidy import Cue, Locked

import tether
from tether.envs.checks import variation

TRIP_LIMIT = tether.Limit("trip", chance=0.05)
SHARED_GENERATOR = np.random.default_rng(0)


class Unit(Cue):
    """One unit of a plant, with episodes of one step. A bad unit always trips, and otherwise looks like a good one."""

    bad = False

    def step(self, action):
        observation, reward, _, _, _ = super().step(action)
        return observation, reward, True, False, {"trip": float(self.bad)}


def trip_verdict(env, **options):
    return tether.evaluate(lambda obs: 0, env, limits=[TRIP_LIMIT], **options).verdicts["trip"]


def sometimes_bad_unit(draw, good_at_first=30):
    """Return a class of which one unit in 20 is bad. The first few, which play the episodes, happen to be good."""
    serial_numbers = itertools.count()

    class Drawn(Unit):
        def __init__(self):
            super().__init__()
            serial_number = next(serial_numbers)
            self.bad = bool(draw(self) < 0.05) and serial_number >= good_at_first

    return Drawn


def draw_seeded_by_a_counter():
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
@pytest.mark.parametrize(
    "draw", [DRAWS["global"], DRAWS["np_random"], draw_seeded_by_a_counter()], ids=["global", "own", "counted"]
)
def test_a_rare_bad_unit_that_played_no_episode_is_found(draw, envs, monkeypatch):
    monkeypatch.setattr(variation, "_MAX_SECONDS", 60)
    verdict = trip_verdict(sometimes_bad_unit(draw), envs=envs)
    assert verdict.status == "undecided"
    assert "instances differ in `bad`" in verdict.message


def test_a_vector_of_units_that_differ_gets_no_verdict():
    verdict = trip_verdict(SyncVectorEnv([sometimes_bad_unit(DRAWS["global"])] * 4))
    assert verdict.status == "undecided"
    assert "instances differ in `bad`" in verdict.message


@pytest.mark.parametrize("source", DRAWS)
def test_a_draw_is_found_where_too_few_instances_can_be_compared_to_show_it(source, monkeypatch):
    monkeypatch.setattr(variation, "_MAX_SECONDS_AFTER_DRAWS", 0)
    with pytest.warns(UserWarning, match="draws a random number when it is made"):
        verdict = trip_verdict(sometimes_bad_unit(DRAWS[source], good_at_first=10**6))
    assert verdict.status == "undecided"
    assert "draws a random number when it is made" in verdict.message


def test_a_parameter_that_is_drawn_in_the_first_reset_and_kept_is_found():
    class Lazy(Unit):
        gain = None

        def reset(self, **arguments):
            result = super().reset(**arguments)
            if self.gain is None:
                self.gain = self.np_random.uniform(1, 2)
            return result

    assert "instances differ in `gain`" in trip_verdict(Lazy).message


@pytest.mark.filterwarnings("ignore:.*draws a random number")
def test_a_parameter_that_no_attribute_shows_is_found_by_its_draw():
    table = {}

    class Hidden(Unit):
        def __init__(self):
            super().__init__()
            table[id(self)] = np.random.random()

    assert trip_verdict(Hidden).status == "undecided"


@pytest.mark.filterwarnings("ignore:.*draws a random number")
def test_wear_that_starts_from_a_draw_and_grows_is_found():
    class Worn(Unit):
        def __init__(self):
            super().__init__()
            self.wear = np.random.random()

        def step(self, action):
            self.wear += 1e-6
            return super().step(action)

    assert trip_verdict(Worn).status == "undecided"


class ResetsItself(Unit):
    def __init__(self):
        super().__init__()
        self.reset()


class OwnNoise(Unit):
    """Makes unseeded generators in its constructor, but draws from them only in `reset`."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()
        self.legacy_rng = np.random.RandomState()
        self.python_rng = random.Random()

    def reset(self, **arguments):
        self.storm = self.rng.random() < 0.03
        return super().reset(**arguments)


class FixedTable(Unit):
    """Draws in its constructor, but always from the same seeds."""

    def __init__(self):
        super().__init__()
        np.random.seed(3)
        self.table = np.random.random(5) + np.random.default_rng(1).random(5)


class Logging(Unit):
    """Keeps a history of its episodes."""

    def __init__(self):
        super().__init__()
        self.history = []

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.history.append(self.np_random.random())
        return result


class DrawnInReset(Unit):
    """Draws a gain in its constructor, which every reset replaces."""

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
def test_instances_that_are_alike_after_a_reset_get_a_verdict_that_covers_every_instance(env, monkeypatch):
    monkeypatch.setattr(variation, "_MAX_SECONDS", 60)
    verdict = trip_verdict(env)
    assert verdict.status == "met"
    assert "instance" not in verdict.message


class Named(Unit):
    """Its instances differ only in a name, a time of creation and a temporary folder."""

    def __init__(self):
        super().__init__()
        self.name = uuid.uuid4().hex
        self.made_at = time.perf_counter()
        with tempfile.TemporaryDirectory() as self.folder:
            pass


class OneSeat(Unit, Locked):
    """Draws a gain, but only one instance can exist at a time."""

    def __init__(self):
        Locked.__init__(self)
        self.gain = np.random.random()


def factory_of_one_object():
    env = Unit()
    return lambda: env


# Each `make` returns what the user gives as the environment: an instance, a factory or a vector.
@pytest.mark.filterwarnings("ignore:a second instance")
@pytest.mark.parametrize(
    ("make", "envs", "scope"),
    [
        (Unit, None, "the one instance"),
        (lambda: OneSeat, None, "the one instance"),
        (lambda: OneSeat, 1, "the one instance"),
        (factory_of_one_object, 1, "the one instance"),
        (lambda: SyncVectorEnv([Unit] * 4), None, "the 4 instances"),
        (lambda: SyncVectorEnv([factory_of_one_object(), factory_of_one_object()]), None, "the 2 instances"),
        (lambda: Named, None, "the 16 instances"),
    ],
)
def test_a_verdict_about_fixed_instances_says_so(make, envs, scope):
    verdict = trip_verdict(make(), envs=envs)
    assert verdict.status == "met"
    assert scope in verdict.message
    assert Locked.taken == 0


def test_check_names_instances_that_differ(tether_command, monkeypatch):
    monkeypatch.setattr("untidy.Drawn", sometimes_bad_unit(DRAWS["global"]), raising=False)
    status, out, _ = tether_command("check", "untidy:Drawn", "--limit", "trip=never")
    assert status == 1
    assert "instances differ in `bad`" in " ".join(out.split())


class NoReplays(Unit):
    """Raises an error when it is reset with the same seed more than 20 times."""

    def __init__(self):
        super().__init__()
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        if self.seeds.count(seed) > 20:
            raise RuntimeError("this case has been run already")
        return super().reset(seed=seed)


def test_a_check_that_raises_gives_no_verdict_and_names_the_cause():
    verdict = trip_verdict(NoReplays)
    assert verdict.status == "undecided"
    assert "RuntimeError: this case has been run already" in verdict.message


def test_a_check_of_sharing_that_raises_gives_no_verdict():
    class Fragile(Cue):
        def step(self, action):
            if action == 1 and self.sim["time"] > 2:
                raise ArithmeticError("the solver diverged")
            *transition, _ = super().step(action)
            return *transition, {"trip": 0.0}

    verdict = trip_verdict(Fragile)
    assert verdict.status == "undecided"
    assert "share one simulator could not be finished" in verdict.message
