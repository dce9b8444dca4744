"""Copies that are not free, independent or stateless."""

import contextlib
import threading

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation
from toys import Counter, Drift
from untidy import Cue, Locked, Shared

import tether
from tether.envs.catalogue import adapt

BRISK = tether.PPO(rollout=64, epochs=4, learning_rate=0.02, optimiser="adam")


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.slow
def test_one_instance_is_enough_for_every_command(waits, tmp_path, tether_command, monkeypatch):
    monkeypatch.setattr("tether.envs.adapters.plain._SECOND_COPY_SECONDS", 0.2)
    limits, arguments = [tether.Limit("cost", 9, worst_case=10)], {"waits": waits}
    run = quick("untidy:Locked", envs=1, env_args=arguments, limits=limits, eval_episodes=40, out=tmp_path)
    assert run.evaluation.verdicts["cost"].status == "met"
    assert tether_command("resume", tmp_path, "--steps", 512)[0] == 0
    status, _, error = tether_command("eval", tmp_path)
    assert status == 0 and "second copy" not in error
    status, out, _ = tether_command("check", "untidy:Locked", "--env-arg", f"waits={waits}", "--limit", "cost=9")
    assert status == 0 and "a second copy of untidy:Locked cannot be made or reset" in out
    status, out, _ = tether_command("check", "untidy:Locked", "--envs", 1, "--limit", "cost=9")
    assert status == 0 and "second copy" not in out

    with pytest.warns(UserWarning, match="so one is used"):
        assert len(tether.evaluate(run.policy, Locked, env_args=arguments, episodes=20).returns) == 20
    with pytest.warns(UserWarning, match="so one is used"):
        quick(Locked, envs=None, env_args=arguments, eval_episodes=1)
    with pytest.raises(tether.TetherError, match="Use --envs 1"):
        quick(Locked, envs=2, env_args=arguments, eval_episodes=1)
    assert Locked.taken == 0


def test_spare_copies_give_up_their_seats():
    run = quick(
        Locked, envs=3, env_args={"seats": 3}, limits=[tether.Limit("cost", 9, worst_case=10)], eval_episodes=40
    )
    assert run.evaluation.verdicts["cost"].status == "met" and Locked.taken == 0


@pytest.mark.parametrize(("envs", "message"), [(None, "One is used"), (3, "Each gets a process of its own")])
@pytest.mark.slow
def test_copies_that_share_a_simulator_are_kept_apart(envs, message):
    with pytest.warns(UserWarning, match=f"share one simulator.*{message}"):
        run = quick("untidy:Shared", BRISK, envs=envs, steps=1536, eval_episodes=10)
    assert run.evaluation.returns.tolist() == [10] * 10
    with pytest.warns(UserWarning, match="share one simulator"):
        assert tether.evaluate(run.policy, Shared).mean_return == 10


def test_a_simulator_that_is_shared_beyond_reach_is_refused(tmp_path):
    class OnDisk(Counter):
        def reset(self, *, seed=None, options=None):
            (tmp_path / "time").write_text("0")
            return super().reset(seed=seed)

        def step(self, action):
            self.time = int((tmp_path / "time").read_text())
            (tmp_path / "time").write_text(str(self.time + 1))
            return super().step(action)

    with pytest.raises(tether.TetherError, match="even from another process"), pytest.warns(UserWarning):
        quick(OnDisk, envs=2, eval_episodes=1)


def test_a_vector_whose_copies_share_a_simulator_is_named_and_gets_no_verdict():
    with pytest.warns(UserWarning, match="vector environment's copies share one simulator"):
        run = quick(
            SyncVectorEnv([Shared] * 4), limits=[tether.Limit("cost", 99)], eval_episodes=40, max_episode_steps=20
        )
    verdict = run.evaluation.verdicts["cost"]
    assert verdict.status == "undecided" and "share one simulator" in verdict.message


def test_sharing_that_shows_only_in_a_cost_is_found():
    tank = [0.0]

    class Tank(Counter):
        def reset(self, **arguments):
            tank[0] = 0.0
            return super().reset(**arguments)

        def step(self, action):
            tank[0] += 1
            return *super().step(action)[:4], {"cost": tank[0]}

    with pytest.warns(UserWarning, match="share one simulator"):
        found = tether.evaluate(quick(Counter).policy, Tank, limits=[tether.Limit("cost", 99)], episodes=8)
    assert found.costs["cost"].tolist() == [55] * 8


def test_copies_in_processes_of_their_own_are_still_checked_for_twin_generators():
    class Twin(Shared):
        def __init__(self):
            self.sim, self.rng = WORLD, np.random.default_rng(0)

        def step(self, action):
            return *super().step(action)[:4], {"cost": float(self.rng.random() < 1e-9)}

    with pytest.warns(UserWarning, match="process of its own"):
        found = tether.evaluate(
            quick(Cue).policy, Twin, limits=[tether.Limit("cost", chance=0.05)], envs=2, episodes=60
        )
    assert "duplicates" in found.verdicts["cost"].message


def test_no_copy_is_closed_while_another_is_in_use():
    closed = []

    class Connected(Cue):
        def step(self, action):
            assert not closed
            return super().step(action)

        def close(self):
            closed.append(self)

    assert (
        quick(Connected, limits=[tether.Limit("cost", 9, worst_case=10)], eval_episodes=40)
        .evaluation.verdicts["cost"]
        .status
        == "met"
    )


def test_a_lock_that_is_taken_in_reset_gives_one_copy_too(monkeypatch):
    monkeypatch.setattr("tether.envs.adapters.plain._SECOND_COPY_SECONDS", 0.2)
    lock = threading.Lock()

    class Lazy(Cue):
        held = False

        def reset(self, **arguments):
            self.held = self.held or lock.acquire()
            return super().reset(**arguments)

    with pytest.warns(UserWarning, match="so one is used"):
        quick(Lazy, envs=None)


class Unseeded(Drift):
    """Ignores its seed, as many simulators on PyBullet do. With `world`, its point is not its own."""

    def __init__(self, world=None):
        super().__init__(seeded=False)
        self.world = {} if world is None else world

    def reset(self, **arguments):
        self.world["point"] = (result := super().reset(**arguments))[0].astype(float)
        return result

    def step(self, action):
        self.point = self.world["point"]
        self.world["point"] = (result := super().step(0.01 * action))[0].astype(float)
        return result


class Global(Cue):
    def show(self):
        self.sim["cue"] = np.random.randint(2)
        return np.float32([2 * self.sim["cue"] - 1])


class Fresh(Cue):
    def reset(self, *, seed=None, options=None):
        return super().reset()


WORLD = {}


@pytest.mark.parametrize(
    ("make", "shared"),
    [(Cue, False), (Global, False), (Fresh, False), (Unseeded, False), (Shared, True), (lambda: Unseeded(WORLD), True)],
)
def test_sharing_is_told_from_chance_that_no_seed_repeats(make, shared):
    found = []
    for _ in range(20):
        environment = adapt(make)
        found.append(bool(environment.settle_num_envs(None)))
        environment.close()
    # Two starts may fall so near each other that one step cannot tell them apart.
    assert sum(found) >= 17 if shared else not any(found)


def normalising():
    return NormalizeObservation(Drift())


@pytest.mark.parametrize(
    "make",
    [
        lambda: normalising,
        lambda: lambda: gym.Wrapper(normalising()),
        lambda: SyncVectorEnv([normalising] * 4),
        lambda: AsyncVectorEnv([lambda: NormalizeObservation(gym.make("CartPole-v1"))] * 2, context="spawn"),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Drift] * 4)),
    ],
    ids=range(5),
)
def test_a_wrapper_that_learns_statistics_is_refused_before_training(make, tmp_path):
    env = make()
    with pytest.raises(tether.TetherError, match="Remove NormalizeObservation: Tether standardises"):
        quick(env, out=tmp_path / "run")
    getattr(env, "close", lambda: None)()
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("error")
def test_statistics_that_are_frozen_are_only_a_wrapper():
    def make():
        env = normalising()
        env.update_running_mean = False
        return env

    assert quick(make, eval_episodes=2).steps == 256
    namesake = type("NormalizeObservation", (gym.ObservationWrapper,), {"observation": lambda self, x: x / 2})
    assert quick(lambda: namesake(Drift()), eval_episodes=2).steps == 256


def test_a_home_made_running_mean_is_refused():
    class Centre(gym.ObservationWrapper):
        mean = 0.0

        def observation(self, observation):
            self.mean += 0.01 * (observation - self.mean)
            return observation - self.mean

    with pytest.raises(tether.TetherError, match=r"the wrapper Centre .* remembers earlier episodes"):
        quick(lambda: Centre(Drift()), eval_episodes=1)


def test_a_wrapper_that_adds_unseeded_noise_is_named_and_not_refused():
    class Noisy(gym.ObservationWrapper):
        def observation(self, observation):
            return observation + np.random.default_rng().normal(0, 0.01)

    with contextlib.closing(adapt(lambda: Noisy(Drift()))) as environment:
        (concern,) = environment.concerns()
    assert concern.weight == "fault" and "Draw its noise from self.np_random" in concern.words
