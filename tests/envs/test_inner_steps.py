"""Wrappers that take several steps for each of their own."""

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import tether


class Reactor(gym.Env):
    """Twelve steps long. With `spikes`, its second step is too hot, and no other."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, spikes=True):
        self.spikes = spikes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.heat = 0, 100.0
        return np.float32([self.heat]), {}

    def step(self, action):
        self.time += 1
        self.heat = 150.0 if self.spikes and self.time == 2 else self.np_random.uniform(90, 110)
        info = {"T": self.heat, "trip": float(self.heat > 130), "alarm": self.heat > 130}
        return np.float32([self.heat]), 0.0, self.time == 12, False, info


class Hold(gym.Wrapper):
    """Holds an action for four steps. `combine` makes one info of theirs."""

    def __init__(self, env, combine=lambda infos: infos[-1]):
        super().__init__(env)
        self.combine = combine

    def step(self, action):
        results = [self.env.step(action) for _ in range(4)]
        return *results[-1][:4], self.combine([result[4] for result in results])


class Holder:
    """The same, without Gymnasium's base class or its names."""

    def __init__(self):
        self.plant = Reactor()
        self.observation_space, self.action_space = Reactor.observation_space, Reactor.action_space

    def reset(self, seed=None):
        return self.plant.reset(seed=seed)

    def step(self, action):
        return [self.plant.step(action) for _ in range(4)][-1]


class HoldAll(VectorWrapper):
    def step(self, actions):
        if self.env._autoreset_envs.any():
            return self.env.step(actions)
        return [self.env.step(actions) for _ in range(4)][-1]


def each(reduce):
    return lambda infos: {key: reduce(info[key] for info in infos) for key in infos[0]}


def verdict(env, cost=None):
    limit = tether.Limit("trip", chance=0.1, cost=cost)
    return tether.evaluate(lambda obs: [0.0], env, limits=[limit]).verdicts["trip"]


@pytest.mark.parametrize(
    ("make", "cost", "name"),
    [
        (lambda: lambda: Hold(Reactor()), None, "Hold"),
        (lambda: lambda: Hold(Reactor(), lambda infos: infos[0]), "T > 130", "Hold"),
        (lambda: lambda: Hold(Reactor(), lambda infos: each(max)(infos[2:])), "alarm", "Hold"),
        (lambda: lambda: Hold(Reactor(), each(min)), lambda obs, action, info: info["T"] > 130, "Hold"),
        (lambda: lambda: Hold(Reactor(), each(max)), "T > 200 or T < 50", "Hold"),
        (lambda: lambda: Hold(Reactor(), each(max)), "next_obs[0] > 130", "Hold"),
        (lambda: lambda: Hold(Reactor(), each(max)), "T > 200 or env.heat > 130", "Hold"),
        (lambda: lambda: gym.wrappers.TimeLimit(gym.wrappers.MaxAndSkipObservation(Reactor()), 9), None, "MaxAndSkip"),
        (lambda: lambda: Hold(Reactor(), each(lambda values: np.mean(list(values)))), "T > 130", "Hold"),
        (lambda: Holder, None, "Holder"),
        (lambda: SyncVectorEnv([lambda: Reactor(False), lambda: Hold(Reactor())]), None, "Hold"),
        (lambda: HoldAll(SyncVectorEnv([Reactor] * 2)), None, "HoldAll"),
    ],
)
def test_a_cost_that_misses_inner_steps_gets_no_verdict_and_the_wrapper_is_named(make, cost, name):
    with pytest.warns(UserWarning, match=f"the wrapper {name}"):
        found = verdict(make(), cost)
    assert found.status == "undecided" and f"the wrapper {name}" in found.message


@pytest.mark.slow
def test_a_wrapper_in_another_process_is_found():
    env = AsyncVectorEnv([lambda: gym.wrappers.MaxAndSkipObservation(gym.make("Pendulum-v1", 8))] * 2, context="spawn")
    with pytest.warns(UserWarning, match="the wrapper MaxAndSkipObservation"):
        assert verdict(env, "next_obs[2] > 99").status == "undecided"
    env.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("combine", "cost"),
    [
        (each(sum), None),
        (each(lambda values: np.mean(list(values))), None),
        (each(max), "T > 130"),
        (each(any), "alarm"),
        (each(max), lambda obs, action, info: info["T"] > 130),
        (lambda infos: {"peak": max(info["T"] for info in infos)}, "peak > 130"),
    ],
)
def test_a_wrapper_that_counts_its_inner_steps_is_judged(combine, cost):
    assert verdict(lambda: Hold(Reactor(spikes=False), combine), cost).status == "met"
    assert verdict(lambda: Hold(Reactor(spikes=True), combine), cost).status == "violated"


def test_only_the_limit_whose_cost_misses_inner_steps_is_withheld():
    limits = [tether.Limit("trip", chance=0.1), tether.Limit("effort", chance=0.1, cost="abs(action[0]) > 0.5")]
    with pytest.warns(UserWarning):
        found = tether.evaluate(lambda obs: [0.0], lambda: Hold(Reactor()), limits=limits).verdicts
    assert (found["trip"].status, found["effort"].status) == ("undecided", "met")


def test_it_is_said_before_training_and_by_check(tether_command, monkeypatch):
    monkeypatch.setattr("untidy.Held", lambda: Hold(Reactor()), raising=False)
    status, out, _ = tether_command("check", "untidy:Held", "--limit", "trip=never")
    assert status == 1 and "the wrapper Hold takes 4 steps" in " ".join(out.split())
    with pytest.warns(UserWarning, match='limit "trip" cannot be `met`, because the wrapper Hold'):
        quick("untidy:Held", limits=[tether.Limit("trip", at_most=0)], steps=1024)
