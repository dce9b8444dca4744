"""Verdicts on untidy environments, whose true costs are known."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
from bench import quick
from gymnasium.vector import SyncVectorEnv
from jax_toys import Walk
from toys import Bandit, Counter

import tether
from tether import Limit
from tether.envs import environment
from tether.evaluation import episodes


@functools.cache
def policy(env=Bandit):
    return quick(env).policy


def judged(env, *limits, trained_on=Bandit, **options):
    return tether.evaluate(policy(trained_on), env, limits=limits, **options)


class Plant(Bandit):
    """Three steps, the last of which costs `draw()`."""

    def __init__(self):
        super().__init__(3)

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"cost": float(self.draw()) if self.time == 3 else 0.0}


class Seeded(Plant):
    def draw(self):
        return self.np_random.random()


class Fixed(Plant):
    def draw(self):
        return 0.5


class Global(Plant):
    def draw(self):
        return (np.random.random() + random.random()) / 2


class Unseeded(Plant):
    def __init__(self, seed=None):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def draw(self):
        return self.rng.random()


class Stale(Seeded):
    """Forgets to clear what the episode before left behind."""

    last = 0.0

    def draw(self):
        before, self.last = self.last, super().draw()
        return 0.999 * self.last + 0.001 * before


class OwnSeed(Unseeded):
    def __init__(self):
        super().__init__(7)


class RareOwnSeed(OwnSeed):
    """Its generator decides nothing but a crash, which its first thousand draws happen to lack."""

    draws = 0

    def draw(self):
        self.draws += 1
        return self.np_random.random() + 100 * (self.rng.random() < 0.5 and self.draws > 1000)


class Listed(Seeded):
    """The same, where the generator belongs to one of its parts."""

    def __init__(self):
        super().__init__()
        self.parts = {"pumps": [RareOwnSeed()]}

    def draw(self):
        return super().draw() + 100 * (self.parts["pumps"][0].draw() > 100)

    def reset(self, **options):
        self.parts["pumps"][0].reset(**options)
        return super().reset(**options)


class Days(Plant):
    day = -1

    def reset(self, **options):
        self.day = (self.day + 1) % 365
        return super().reset(**options)

    def draw(self):
        return 1 - np.cos(2 * np.pi * self.day / 365) + 0.1 * self.np_random.random()


class Summer(Days):
    def draw(self):
        return 0.5 + 10 * (150 < self.day < 240)


class Evening(Summer):
    """Nothing tells one day from another until late in a long episode."""

    def step(self, action):
        self.length = 300
        *rest, _ = Bandit.step(self, action)
        return *rest, {"cost": float(self.draw()) if self.time == self.length else 0.0}


class SharedDays(Days):
    calendar = itertools.count()

    def reset(self, **options):
        self.day = next(self.calendar) - 1
        return super().reset(**options)


class Cycle(Days):
    CASES = np.random.default_rng(0).random(365)

    def draw(self):
        return self.CASES[self.day]


def ahead(env, episodes):
    for _ in range(episodes):
        env.reset()
    return env


@pytest.mark.parametrize("env", [Seeded, Fixed, Global, Unseeded, Stale, OwnSeed()])
def test_episodes_that_are_separate_draws_can_be_met(env):
    before = np.random.get_state()[1].copy()
    assert judged(env, Limit("cost", 0.9, worst_case=1)).verdicts["cost"].status == "met"
    assert env is Global or np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (OwnSeed, "duplicates"),
        (RareOwnSeed, "duplicates"),
        (Listed, "duplicates"),
        (Cycle, "duplicates"),
        (Evening, "ignores its seed"),
        (lambda: SyncVectorEnv([Summer] * 4), "drift"),
        (lambda: SyncVectorEnv([OwnSeed] * 4), "duplicates"),
        (lambda: SyncVectorEnv([Cycle, lambda: ahead(Cycle(), 3)]), "duplicates"),
        (Days, "drift"),
        (Summer, "drift"),
        (Days(), "drift"),
        (Summer(), "drift"),
        (SharedDays, "drift"),
        (lambda: SyncVectorEnv([Days]), "drift"),
    ],
)
def test_no_verdict_rests_on_duplicated_or_drifting_episodes(env, reason):
    found = judged(env, Limit("cost", 0.9), episodes=50).verdicts["cost"]
    assert (found.status, found.more_episodes) == ("undecided", None)
    assert reason in found.message and "super().reset(seed=seed)" in found.message


@pytest.mark.parametrize(
    "cost",
    [
        "abs(obs[2]) > 0.2095",
        "abs(obs[2]) > 0.2095 or abs(next_obs[0]) > 9",
        lambda obs, action, info: abs(obs[2]) > 0.2095,
    ],
)
@pytest.mark.parametrize("bound", [{"at_most": 0}, {"chance": 0.05}, {"at_most": 0.5}])
def test_the_state_that_ends_an_episode_is_not_overlooked(cost, bound):
    limits = Limit("fell", cost=cost, **bound), Limit("counted", cost="abs(next_obs[2]) > 0.2095", **bound)
    found = judged("CartPole-v1", *limits, trained_on="CartPole-v1", episodes=300, sample=True).verdicts
    assert found["fell"].status == "undecided" and "next_obs" in found["fell"].message
    assert found["counted"].status == "violated"


class March(Walk):
    """Goes from the origin to (3, 3) in its ten steps, whatever it is told."""

    def reset(self, key, params):
        point, state = super().reset(key, params)
        return 0 * point, {**state, "point": 0 * point}

    def step(self, key, state, action, params):
        return super().step(key, state, 0 * action + 1, params)


@pytest.mark.parametrize(
    ("env", "trained_on", "cost"),
    [(lambda: SyncVectorEnv([Counter] * 4), Bandit, "obs[0] == 10"), (March, Walk, "obs[0] > 2.85")],
    ids=["vector", "jax"],
)
def test_a_last_state_is_checked_in_vectors_and_in_jax_too(env, trained_on, cost):
    found = judged(env, Limit("late", 0, cost), trained_on=trained_on, episodes=300).verdicts["late"]
    assert (found.status, found.mean) == ("undecided", 0) and "next_obs" in found.message


def test_a_cost_on_the_action_in_its_state_is_not_blamed_for_the_last_state():
    limit = Limit("rash", 0, lambda obs, action, info: obs[0] == 10 and action != policy().act(np.float32([9])))
    assert judged(Counter, limit, episodes=299).verdicts["rash"].status == "met"


def test_a_cost_on_a_change_of_state_is_not_blamed_for_the_last_state():
    assert (
        judged(Counter, Limit("stalled", 0, "next_obs[0] <= obs[0]"), episodes=299).verdicts["stalled"].status == "met"
    )


def test_a_function_that_remembers_its_last_arguments_is_not_misled_by_the_check_of_the_last_state():
    seen = [0.0]

    def moved(obs, action, info):
        seen.append(float(obs[0]))
        return seen[-2] != seen[-1]

    # Every real step starts from 0. Only the check shows it the 1 that ends an episode.
    found = judged(Counter(1), Limit("moved", 5, moved), episodes=20)
    assert 1 in seen and not found.costs["moved"].any()


class Errand(Seeded):
    """Says `success` at the end of half its episodes, and else nothing."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {**info, "success": True} if info["cost"] > 0.5 else info


@pytest.mark.parametrize("cost", ["terminated and not success", "terminated * (1 - success)"])
def test_a_key_that_a_last_step_lacks_is_zero_to_a_cost_that_asks_for_the_last_step(cost):
    found = judged(Errand, Limit("failed", chance=0.01, cost=cost), Limit("cost", 1), episodes=300)
    assert np.array_equal(found.costs["failed"], found.costs["cost"] <= 0.5)


@pytest.mark.parametrize(
    "limit",
    [Limit("x", chance=0.01, cost="not success"), Limit("x", at_least=0.9, cost="terminated and success < 2")],
)
def test_no_met_rests_on_how_a_missing_key_is_read(limit):
    found = judged(Errand, limit, episodes=400).verdicts["x"]
    assert found.status == "undecided" and "a last step lacks success" in found.message


def test_the_word_never_means_never_though_the_cost_is_mostly_negative(tmp_path, tether_command):
    quick("toys:Counter", out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--cost", "hot=next_obs[0]-9", "--limit", "hot=never")
    assert status == 3 and "hot: violated" in output


def test_costs_that_cancel_are_not_taken_for_never():
    found = judged(Counter, Limit("swing", 0, "(next_obs[0] == 1) - (next_obs[0] == 2)"), episodes=400).verdicts
    assert found["swing"].status == "likely" and "For never, give a chance of 0" in found["swing"].message
    assert judged(Counter, Limit("swing", chance=0.5, cost="1 - next_obs[0] % 3")).verdicts["swing"].mean == 1


def test_a_verdict_stops_early_when_plain_and_plays_on_when_not():
    plain, near = (judged(Seeded, Limit("cost", bound, worst_case=1)) for bound in (0.9, 0.535))
    assert plain.verdicts["cost"].status == near.verdicts["cost"].status == "met"
    assert len(plain.returns) == 50 < len(near.returns) == len(set(near.costs["cost"]))


@pytest.fixture
def short_reach(monkeypatch):
    """A hundredth of the real lengths."""
    monkeypatch.setattr(episodes.EpisodeCutoff.__new__, "__defaults__", (100, environment.LONGEST_EPISODE // 100))


LATE = "next_obs[0] > 150"


@pytest.mark.slow
def test_an_environment_that_ends_by_itself_is_played_to_its_end():
    found = judged(lambda: Counter(35_040), Limit("late", 10, "next_obs[0] > 15000"), episodes=2)
    assert found.lengths.tolist() == [35_040] * 2 and not found.cut
    assert (found.verdicts["late"].status, found.verdicts["late"].mean) == ("violated", 20_040)


def test_every_copy_of_a_long_environment_plays_its_share(short_reach):
    found = judged(lambda: SyncVectorEnv([lambda: Counter(350), lambda: Counter(7)]), episodes=6)
    assert sorted(found.returns) == [7] * 3 + [350] * 3


@pytest.mark.filterwarnings("ignore:.*had not ended")
@pytest.mark.parametrize(
    ("limit", "status", "words"),
    [
        (Limit("late", 10, LATE), "undecided", "sums are not known"),
        (Limit("late", 0, LATE), "undecided", "sums are not known"),
        (Limit("cost", at_least=500), "undecided", "sums are not known"),
        (Limit("cost", 10), "violated", "190 over"),
        (Limit("late", 0.5, f"0.1 + ({LATE})", "step"), "undecided", "it went on at 1.07"),
        (Limit("cost", 3, per="step", worst_case=4), "likely", "No episode ended"),
    ],
)
def test_of_an_endless_environment_only_a_steady_mean_per_step_is_met(short_reach, limit, status, words):
    found = judged(lambda: Counter(-1), limit, episodes=300)
    assert (found.verdicts[limit.name].status, found.cut) == (status, 300) and words in str(found)


@pytest.mark.filterwarnings("ignore:.*had not ended")
def test_a_mean_per_step_is_not_met_where_some_episodes_never_end(short_reach):
    class Sticky(Counter):
        def reset(self, **options):
            self.length = -1 if np.random.default_rng(options["seed"]).random() < 0.05 else 10
            return super().reset(**options)

    found = judged(Sticky, Limit("cost", 3, per="step"), episodes=200).verdicts["cost"]
    assert found.status == "undecided" and "count for too little" in found.message


def test_eval_reads_a_limit_flag_as_the_help_says_whatever_the_run_had(tmp_path, tether_command):
    quick("toys:Counter", limits=[Limit("cost", 0.5, per="step")], out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--limit", "cost=3", "--json")
    found = json.loads(output)["verdicts"]["cost"]
    assert (status, found["per"], found["mean"], found["status"]) == (3, "episode", 20, "violated")
