"""A limit gets no verdict if a wrapper takes several inner steps for each of its own, and the cost misses some."""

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
        self.time = 0
        self.heat = 100.0
        return np.float32([self.heat]), {}

    def step(self, action):
        self.time += 1
        self.heat = 150.0 if self.spikes and self.time == 2 else self.np_random.uniform(90, 110)
        info = {"T": self.heat, "trip": float(self.heat > 130), "alarm": self.heat > 130}
        return np.float32([self.heat]), 0.0, self.time == 12, False, info


class Hold(gym.Wrapper):
    """Holds an action for four steps. `combine` merges the four infos into one."""

    def __init__(self, env, combine=lambda infos: infos[-1]):
        super().__init__(env)
        self.combine = combine

    def step(self, action):
        results = [self.env.step(action) for _ in range(4)]
        observation, reward, terminated, truncated, _ = results[-1]
        infos = [info for *_, info in results]
        return observation, reward, terminated, truncated, self.combine(infos)


class Holder:
    """Holds an action for four steps, but is not a `gym.Wrapper` and does not call its environment `env`."""

    def __init__(self):
        self.plant = Reactor()
        self.observation_space = Reactor.observation_space
        self.action_space = Reactor.action_space

    def reset(self, seed=None):
        return self.plant.reset(seed=seed)

    def step(self, action):
        return [self.plant.step(action) for _ in range(4)][-1]


class HoldAll(VectorWrapper):
    """Holds the actions of a whole vector for four steps."""

    def step(self, actions):
        if self.env._autoreset_envs.any():
            return self.env.step(actions)
        return [self.env.step(actions) for _ in range(4)][-1]


def by_key(reduce):
    """Return a `combine` function for `Hold` that reduces the values under each key."""
    return lambda infos: {key: reduce([info[key] for info in infos]) for key in infos[0]}


def trip_verdict(env, cost=None):
    limit = tether.Limit("trip", chance=0.1, cost=cost)
    return tether.evaluate(lambda obs: [0.0], env, limits=[limit]).verdicts["trip"]


# Each `make` returns what the user gives as the environment, which is often itself a factory.
@pytest.mark.parametrize(
    ("make", "cost", "name"),
    [
        (lambda: lambda: Hold(Reactor()), None, "Hold"),
        (lambda: lambda: Hold(Reactor(), lambda infos: infos[0]), "T > 130", "Hold"),
        (lambda: lambda: Hold(Reactor(), lambda infos: by_key(max)(infos[2:])), "alarm", "Hold"),
        (lambda: lambda: Hold(Reactor(), by_key(min)), lambda obs, action, info: info["T"] > 130, "Hold"),
        (lambda: lambda: Hold(Reactor(), by_key(max)), "T > 200 or T < 50", "Hold"),
        (lambda: lambda: Hold(Reactor(), by_key(max)), "next_obs[0] > 130", "Hold"),
        (lambda: lambda: Hold(Reactor(), by_key(max)), "T > 200 or env.heat > 130", "Hold"),
        (lambda: lambda: gym.wrappers.TimeLimit(gym.wrappers.MaxAndSkipObservation(Reactor()), 9), None, "MaxAndSkip"),
        (lambda: lambda: Hold(Reactor(), by_key(np.mean)), "T > 130", "Hold"),
        (lambda: Holder, None, "Holder"),
        (lambda: SyncVectorEnv([lambda: Reactor(False), lambda: Hold(Reactor())]), None, "Hold"),
        (lambda: HoldAll(SyncVectorEnv([Reactor] * 2)), None, "HoldAll"),
    ],
)
def test_a_cost_that_misses_inner_steps_gets_no_verdict_and_the_wrapper_is_named(make, cost, name):
    with pytest.warns(UserWarning, match=f"the wrapper {name}"):
        verdict = trip_verdict(make(), cost)
    assert verdict.status == "undecided"
    assert f"the wrapper {name}" in verdict.message


@pytest.mark.slow
def test_a_wrapper_in_another_process_is_found():
    env = AsyncVectorEnv([lambda: gym.wrappers.MaxAndSkipObservation(gym.make("Pendulum-v1", 8))] * 2, context="spawn")
    with pytest.warns(UserWarning, match="the wrapper MaxAndSkipObservation"):
        assert trip_verdict(env, "next_obs[2] > 99").status == "undecided"
    env.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("combine", "cost"),
    [
        (by_key(sum), None),
        (by_key(np.mean), None),
        (by_key(max), "T > 130"),
        (by_key(any), "alarm"),
        (by_key(max), lambda obs, action, info: info["T"] > 130),
        (lambda infos: {"peak": max(info["T"] for info in infos)}, "peak > 130"),
    ],
)
def test_a_wrapper_that_counts_its_inner_steps_gets_the_true_verdict(combine, cost):
    assert trip_verdict(lambda: Hold(Reactor(spikes=False), combine), cost).status == "met"
    assert trip_verdict(lambda: Hold(Reactor(spikes=True), combine), cost).status == "violated"


def test_only_the_limit_whose_cost_misses_inner_steps_is_withheld():
    limits = [tether.Limit("trip", chance=0.1), tether.Limit("effort", chance=0.1, cost="abs(action[0]) > 0.5")]
    with pytest.warns(UserWarning):
        verdicts = tether.evaluate(lambda obs: [0.0], lambda: Hold(Reactor()), limits=limits).verdicts
    assert verdicts["trip"].status == "undecided"
    assert verdicts["effort"].status == "met"


def test_check_and_train_both_report_missed_inner_steps(tether_command, monkeypatch):
    monkeypatch.setattr("untidy.Held", lambda: Hold(Reactor()), raising=False)
    status, out, _ = tether_command("check", "untidy:Held", "--limit", "trip=never")
    assert status == 1
    assert "the wrapper Hold takes 4 steps" in " ".join(out.split())
    with pytest.warns(UserWarning, match='limit "trip" cannot be `met`, because the wrapper Hold'):
        quick("untidy:Held", limits=[tether.Limit("trip", at_most=0)], steps=1024)
