"""Environments whose instances cannot all exist at once, or share one simulator."""

import contextlib
import threading

import numpy as np
import pytest
from bench import quick
from gymnasium.vector import SyncVectorEnv
from toys import Counter, Drift
from untidy import Cue, Locked, Shared

import tether
from tether.envs.catalogue import adapt

FAST_PPO = tether.PPO(rollout=64, epochs=4, learning_rate=0.02, optimiser="adam")
# Even a random policy meets this limit on `Cue`.
EASY_LIMITS = [tether.Limit("cost", 9, worst_case=10)]
SHARED_STATE = {}


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr("tether.envs.adapters.plain._MIN_DEADLINE_SECONDS", 0.2)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.slow
def test_one_instance_is_enough_for_every_command(waits, tmp_path, tether_command, short_deadline):
    arguments = {"waits": waits}
    run = quick("untidy:Locked", envs=1, env_args=arguments, limits=EASY_LIMITS, eval_episodes=40, out=tmp_path)
    assert run.evaluation.verdicts["cost"].status == "met"
    status, _, _ = tether_command("resume", tmp_path, "--steps", 512)
    assert status == 0
    status, _, error = tether_command("eval", tmp_path)
    assert status == 0
    assert "second instance" not in error
    status, out, _ = tether_command("check", "untidy:Locked", "--env-arg", f"waits={waits}", "--limit", "cost=9")
    assert status == 0
    assert "a second instance of untidy:Locked cannot be made or reset" in " ".join(out.split())
    status, out, _ = tether_command("check", "untidy:Locked", "--envs", 1, "--limit", "cost=9")
    assert status == 0
    assert "second instance" not in out

    with pytest.warns(UserWarning, match="so one is used"):
        assert len(tether.evaluate(run.policy, Locked, env_args=arguments, episodes=20).returns) == 20
    with pytest.warns(UserWarning, match="so one is used"):
        quick(Locked, envs=None, env_args=arguments, eval_episodes=1)
    with pytest.raises(tether.TetherError, match="Use --envs 1"):
        quick(Locked, envs=2, env_args=arguments, eval_episodes=1)
    assert Locked.taken == 0


def test_spare_instances_give_up_their_licence_seats():
    run = quick(Locked, envs=3, env_args={"seats": 3}, limits=EASY_LIMITS, eval_episodes=40)
    assert run.evaluation.verdicts["cost"].status == "met"
    assert Locked.taken == 0


@pytest.mark.parametrize(("envs", "message"), [(None, "One is used"), (3, "Each gets a process of its own")])
@pytest.mark.slow
def test_instances_that_share_a_simulator_are_kept_apart(envs, message):
    with pytest.warns(UserWarning, match=f"share one simulator.*{message}"):
        run = quick("untidy:Shared", FAST_PPO, envs=envs, steps=1536, eval_episodes=10)
    assert run.evaluation.returns.tolist() == [10] * 10
    with pytest.warns(UserWarning, match="share one simulator"):
        assert tether.evaluate(run.policy, Shared).mean_return == 10


def test_a_simulator_that_even_separate_processes_share_is_refused(tmp_path):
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


def test_a_vector_whose_instances_share_a_simulator_gets_a_warning_and_no_verdict():
    vector = SyncVectorEnv([Shared] * 4)
    with pytest.warns(UserWarning, match="vector environment's instances share one simulator"):
        run = quick(vector, limits=[tether.Limit("cost", 99)], eval_episodes=40, max_episode_steps=20)
    verdict = run.evaluation.verdicts["cost"]
    assert verdict.status == "undecided"
    assert "share one simulator" in verdict.message


def test_sharing_that_shows_only_in_a_cost_is_found():
    tank = {"level": 0.0}

    class Tank(Counter):
        def reset(self, **arguments):
            tank["level"] = 0.0
            return super().reset(**arguments)

        def step(self, action):
            tank["level"] += 1
            *transition, _ = super().step(action)
            return *transition, {"cost": tank["level"]}

    with pytest.warns(UserWarning, match="share one simulator"):
        evaluation = tether.evaluate(quick(Counter).policy, Tank, limits=[tether.Limit("cost", 99)], episodes=8)
    assert evaluation.costs["cost"].tolist() == [sum(range(1, 11))] * 8


def test_instances_in_separate_processes_are_still_checked_for_identically_seeded_generators():
    class SameSeed(Shared):
        def __init__(self):
            self.sim = SHARED_STATE
            self.rng = np.random.default_rng(0)

        def step(self, action):
            *transition, _ = super().step(action)
            return *transition, {"cost": float(self.rng.random() < 1e-9)}

    limits = [tether.Limit("cost", chance=0.05)]
    with pytest.warns(UserWarning, match="process of its own"):
        evaluation = tether.evaluate(quick(Cue).policy, SameSeed, limits=limits, envs=2, episodes=60)
    assert "duplicates" in evaluation.verdicts["cost"].message


def test_no_instance_is_closed_while_another_is_in_use():
    closed = []

    class Connected(Cue):
        def step(self, action):
            assert not closed
            return super().step(action)

        def close(self):
            closed.append(self)

    run = quick(Connected, limits=EASY_LIMITS, eval_episodes=40)
    assert run.evaluation.verdicts["cost"].status == "met"


def test_a_lock_that_is_taken_in_reset_also_restricts_the_run_to_one_instance(short_deadline):
    lock = threading.Lock()

    class LocksInReset(Cue):
        holds_lock = False

        def reset(self, **arguments):
            if not self.holds_lock:
                self.holds_lock = lock.acquire()
            return super().reset(**arguments)

    with pytest.warns(UserWarning, match="so one is used"):
        quick(LocksInReset, envs=None)


class UnseededDrift(Drift):
    """Ignores its seed, as many simulators on PyBullet do. Instances that are given the same `world` share a point."""

    def __init__(self, world=None):
        super().__init__(seeded=False)
        self.world = {} if world is None else world

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.world["point"] = observation.astype(float)
        return observation, info

    def step(self, action):
        self.point = self.world["point"]
        observation, *rest = super().step(0.01 * action)
        self.world["point"] = observation.astype(float)
        return observation, *rest


class CueFromGlobalGenerator(Cue):
    def show(self):
        self.sim["cue"] = np.random.randint(2)
        return np.float32([2 * self.sim["cue"] - 1])


class UnseededCue(Cue):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def sharing_detections_in_20_checks(make_env):
    detections = 0
    for _ in range(20):
        with contextlib.closing(adapt(make_env)) as environment:
            if environment.resolve_num_envs(None):
                detections += 1
    return detections


@pytest.mark.parametrize("make_env", [Cue, CueFromGlobalGenerator, UnseededCue, UnseededDrift])
def test_unseeded_noise_is_not_mistaken_for_a_shared_simulator(make_env):
    assert sharing_detections_in_20_checks(make_env) == 0


@pytest.mark.parametrize("make_env", [Shared, lambda: UnseededDrift(SHARED_STATE)], ids=["seeded", "unseeded"])
def test_a_shared_simulator_is_found_with_or_without_unseeded_noise(make_env):
    # Two starts may fall so near each other that one step cannot tell them apart.
    assert sharing_detections_in_20_checks(make_env) >= 17
