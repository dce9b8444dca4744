"""Verdicts on untidy environments, whose true costs are known."""

import functools
import itertools
import json
import random

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.vector import SyncVectorEnv
from jax_toys import Walk
from toys import Bandit, Counter

import tether
from tether import Limit
from tether.envs.environment import MAX_EPISODE_STEPS
from tether.evaluation.episode_runner import EpisodeCutoff


@functools.cache
def policy(env=Bandit):
    """A barely trained policy that fits the spaces of `env`."""
    return quick(env).policy


def evaluate(env, *limits, trained_on=Bandit, **options):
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
        before = self.last
        self.last = super().draw()
        return 0.999 * self.last + 0.001 * before


class OwnSeed(Unseeded):
    """Every instance seeds its own generator with the same number."""

    def __init__(self):
        super().__init__(7)


class RareOwnSeed(OwnSeed):
    """Its generator decides nothing but a crash, which its first thousand draws happen to lack."""

    draws = 0

    def draw(self):
        self.draws += 1
        return self.np_random.random() + 100 * (self.rng.random() < 0.5 and self.draws > 1000)


class NestedOwnSeed(Seeded):
    """Like `RareOwnSeed`, but the generator belongs to one of its parts."""

    def __init__(self):
        super().__init__()
        self.parts = {"pumps": [RareOwnSeed()]}

    def draw(self):
        return super().draw() + 100 * (self.parts["pumps"][0].draw() > 100)

    def reset(self, **options):
        self.parts["pumps"][0].reset(**options)
        return super().reset(**options)


class Days(Plant):
    """Each reset moves on to the next day of the year, whatever the seed."""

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
    """All instances share one calendar."""

    calendar = itertools.count()

    def reset(self, **options):
        self.day = next(self.calendar) - 1
        return super().reset(**options)


class Cycle(Days):
    """Every instance goes through the same list of unrelated cases."""

    CASES = np.random.default_rng(0).random(365)

    def draw(self):
        return self.CASES[self.day]


def after_resets(env, count):
    for _ in range(count):
        env.reset()
    return env


@pytest.mark.parametrize("env", [Seeded, Fixed, Global, Unseeded, Stale, OwnSeed()])
def test_episodes_that_are_independent_can_be_met(env):
    before = np.random.get_state()[1].copy()
    assert evaluate(env, Limit("cost", 0.9, worst_case=1)).verdicts["cost"].status == "met"
    assert env is Global or np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (OwnSeed, "duplicates"),
        (RareOwnSeed, "duplicates"),
        (NestedOwnSeed, "duplicates"),
        (Cycle, "duplicates"),
        (Evening, "ignores its seed"),
        (lambda: SyncVectorEnv([Summer] * 4), "drift"),
        (lambda: SyncVectorEnv([OwnSeed] * 4), "duplicates"),
        (lambda: SyncVectorEnv([Cycle, lambda: after_resets(Cycle(), 3)]), "duplicates"),
        (Days, "drift"),
        (Summer, "drift"),
        (Days(), "drift"),
        (Summer(), "drift"),
        (SharedDays, "drift"),
        (lambda: SyncVectorEnv([Days]), "drift"),
    ],
)
def test_no_verdict_rests_on_duplicated_or_drifting_episodes(env, reason):
    found = evaluate(env, Limit("cost", 0.9), episodes=50).verdicts["cost"]
    assert (found.status, found.more_episodes) == ("undecided", None)
    assert reason in found.message
    assert "super().reset(seed=seed)" in found.message


# Each of these reads the state before the step, so it misses the state in which the pole has fallen.
COSTS_OF_FALLING = {
    "expression": "abs(obs[2]) > 0.2095",
    "mixed": "abs(obs[2]) > 0.2095 or abs(next_obs[0]) > 9",
    "function": lambda obs, action, info: abs(obs[2]) > 0.2095,
}
BOUNDS = {"never": {"at_most": 0}, "chance": {"chance": 0.05}, "mean": {"at_most": 0.5}}


@pytest.fixture(scope="module")
def verdicts_on_falling():
    costs = COSTS_OF_FALLING | {"counted": "abs(next_obs[2]) > 0.2095"}
    limits = [Limit(f"{cost}_{bound}", cost=costs[cost], **BOUNDS[bound]) for cost in costs for bound in BOUNDS]
    return evaluate("CartPole-v1", *limits, trained_on="CartPole-v1", episodes=300, sample=True).verdicts


@pytest.mark.parametrize("cost", COSTS_OF_FALLING)
@pytest.mark.parametrize("bound", BOUNDS)
def test_the_state_that_ends_an_episode_is_not_overlooked(verdicts_on_falling, cost, bound):
    verdict = verdicts_on_falling[f"{cost}_{bound}"]
    assert verdict.status == "undecided"
    assert "next_obs" in verdict.message
    assert verdicts_on_falling[f"counted_{bound}"].status == "violated"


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
    found = evaluate(env, Limit("late", 0, cost), trained_on=trained_on, episodes=300).verdicts["late"]
    assert (found.status, found.mean) == ("undecided", 0)
    assert "next_obs" in found.message


def test_a_cost_on_the_action_in_its_state_is_not_blamed_for_the_last_state():
    limit = Limit("rash", 0, lambda obs, action, info: obs[0] == 10 and action != policy().act(np.float32([9])))
    assert evaluate(Counter, limit, episodes=299).verdicts["rash"].status == "met"


def test_a_cost_on_a_change_of_state_is_not_blamed_for_the_last_state():
    limit = Limit("stalled", 0, "next_obs[0] <= obs[0]")
    assert evaluate(Counter, limit, episodes=299).verdicts["stalled"].status == "met"


def test_a_function_that_remembers_its_last_arguments_is_not_misled_by_the_check_of_the_last_state():
    seen = [0.0]

    def moved(obs, action, info):
        seen.append(float(obs[0]))
        return seen[-2] != seen[-1]

    # Every real step starts from 0. Only the check shows it the 1 that ends an episode.
    found = evaluate(Counter(1), Limit("moved", 5, moved), episodes=20)
    assert 1 in seen
    assert not found.costs["moved"].any()


class Errand(Seeded):
    """Gives `success` at the end of half its episodes. The key is absent at every other step."""

    def step(self, action):
        *rest, info = super().step(action)
        if info["cost"] > 0.5:
            info["success"] = True
        return *rest, info


@pytest.mark.parametrize("cost", ["terminated and not success", "terminated * (1 - success)"])
def test_a_key_that_a_last_step_lacks_is_zero_to_a_cost_that_asks_for_the_last_step(cost):
    found = evaluate(Errand, Limit("failed", chance=0.01, cost=cost), Limit("cost", 1), episodes=300)
    assert np.array_equal(found.costs["failed"], found.costs["cost"] <= 0.5)


@pytest.mark.parametrize(
    "limit",
    [Limit("x", chance=0.01, cost="not success"), Limit("x", at_least=0.9, cost="terminated and success < 2")],
)
def test_no_met_rests_on_how_a_missing_key_is_read(limit):
    found = evaluate(Errand, limit, episodes=400).verdicts["x"]
    assert found.status == "undecided"
    assert "a last step lacks success" in found.message


def test_the_word_never_means_never_though_the_cost_is_mostly_negative(tmp_path, tether_command):
    quick("toys:Counter", out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--cost", "hot=next_obs[0]-9", "--limit", "hot=never")
    assert status == 3
    assert "hot: violated" in output


def test_costs_that_cancel_are_not_taken_for_never():
    found = evaluate(Counter, Limit("swing", 0, "(next_obs[0] == 1) - (next_obs[0] == 2)"), episodes=400).verdicts
    assert found["swing"].status == "likely"
    assert "For never, give a chance of 0" in found["swing"].message
    assert evaluate(Counter, Limit("swing", chance=0.5, cost="1 - next_obs[0] % 3")).verdicts["swing"].mean == 1


def test_a_verdict_stops_early_far_from_its_limit_and_plays_on_near_it():
    far = evaluate(Seeded, Limit("cost", 0.9, worst_case=1))
    near = evaluate(Seeded, Limit("cost", 0.535, worst_case=1))
    assert far.verdicts["cost"].status == near.verdicts["cost"].status == "met"
    assert len(far.returns) == 50
    assert len(near.returns) > 50
    assert len(set(near.costs["cost"])) == len(near.returns)


def shorten_cutoff(monkeypatch):
    """Use a hundredth of the real lengths."""
    monkeypatch.setattr(EpisodeCutoff.__new__, "__defaults__", (100, MAX_EPISODE_STEPS // 100))


@pytest.fixture
def short_cutoff(monkeypatch):
    shorten_cutoff(monkeypatch)


LATE = "next_obs[0] > 150"


@pytest.mark.slow
def test_an_environment_that_ends_by_itself_is_played_to_its_end():
    found = evaluate(lambda: Counter(35_040), Limit("late", 10, "next_obs[0] > 15000"), episodes=2)
    assert found.lengths.tolist() == [35_040] * 2
    assert not found.cut
    assert (found.verdicts["late"].status, found.verdicts["late"].mean) == ("violated", 20_040)


def test_every_parallel_environment_plays_its_share_of_long_episodes(short_cutoff):
    found = evaluate(lambda: SyncVectorEnv([lambda: Counter(350), lambda: Counter(7)]), episodes=6)
    assert sorted(found.returns) == [7] * 3 + [350] * 3


ENDLESS_CASES = [
    (Limit("late_sum", 10, LATE), "undecided", "sums are not known"),
    (Limit("late_never", 0, LATE), "undecided", "sums are not known"),
    (Limit("floor", at_least=500, cost="cost"), "undecided", "sums are not known"),
    (Limit("ceiling", 10, "cost"), "violated", "190 over"),
    (Limit("late_rate", 0.5, f"0.1 + ({LATE})", "step"), "undecided", "it went on at 1.07"),
    (Limit("cost", 3, per="step", worst_case=4), "likely", "No episode ended"),
]


@pytest.fixture(scope="module")
def endless_evaluation():
    limits = [limit for limit, _, _ in ENDLESS_CASES]
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.warns(UserWarning, match="had not ended"):
        shorten_cutoff(monkeypatch)
        return evaluate(lambda: Counter(-1), *limits, episodes=300)


@pytest.mark.parametrize(("limit", "status", "fragment"), ENDLESS_CASES)
def test_in_an_endless_environment_only_a_steady_mean_per_step_is_likely(endless_evaluation, limit, status, fragment):
    verdict = endless_evaluation.verdicts[limit.name]
    assert endless_evaluation.cut == 300
    assert verdict.status == status
    assert fragment in verdict.message
    assert fragment in str(endless_evaluation)


@pytest.mark.filterwarnings("ignore:.*had not ended")
def test_a_mean_per_step_is_not_met_where_some_episodes_never_end(short_cutoff):
    class Sticky(Counter):
        def reset(self, **options):
            self.length = -1 if np.random.default_rng(options["seed"]).random() < 0.05 else 10
            return super().reset(**options)

    found = evaluate(Sticky, Limit("cost", 3, per="step"), episodes=200).verdicts["cost"]
    assert found.status == "undecided"
    assert "count for too little" in found.message


def test_eval_reads_a_limit_flag_as_the_help_says_whatever_the_run_had(tmp_path, tether_command):
    quick("toys:Counter", limits=[Limit("cost", 0.5, per="step")], out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--limit", "cost=3", "--json")
    found = json.loads(output)["verdicts"]["cost"]
    assert (status, found["per"], found["mean"], found["status"]) == (3, "episode", 20, "violated")


class OneArray(gym.Env):
    """Crashes in every episode, and gives one array both as its observation and in its info."""

    observation_space = action_space = gym.spaces.Box(-10, 10, (1,))

    def __init__(self):
        self.state = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.uniform(0, 0.1)
        return self.state, {}

    def step(self, action):
        self.state += 0.6
        return self.state, 1.0, bool(self.state[0] > 1), False, {"state": self.state}


@pytest.mark.slow
def test_a_cost_is_not_met_if_a_vectors_reset_writes_over_the_info_that_it_reads():
    vector = gym.vector.AsyncVectorEnv([OneArray] * 2, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    limits = [Limit("crash", at_most=0, cost="state[0] > 1")]
    try:
        assert tether.evaluate(lambda _: [0.0], vector, limits=limits).verdicts["crash"].status == "undecided"
    finally:
        vector.close()
