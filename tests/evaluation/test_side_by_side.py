"""Copies of a user's controller play several episodes at once, and the result is that of a plain loop."""

import contextlib
import dataclasses
import threading

import numpy as np
import pytest
from controllers import PI, Loaded, proportional

import tether
from tether.envs.catalogue import adapt
from tether.envs.seeds import Stream, derive_seed
from tether.evaluation import side_by_side
from tether.evaluation.episode_runner import EpisodeRunner
from tether.evaluation.external.controller import ExternalController

EPISODES = 40
SHARED = {}


@pytest.fixture(autouse=True)
def _whatever_its_speed(monkeypatch):
    monkeypatch.setattr(side_by_side, "_SHARED_SECONDS", 1)


def plain_loop(controller):
    env, returns = Loaded(), []
    for number in range(EPISODES):
        observation, _ = env.reset(seed=derive_seed(derive_seed(0, Stream.EVALUATION, 0), number))
        controller.reset()
        returns.append(0)
        for _ in range(20):
            observation, reward, *_ = env.step(controller.act(observation).astype(np.float32))
            returns[-1] += reward
    return returns


def played(controller, workers=0):
    """The returns, and the controller as Tether holds it."""
    external = ExternalController(controller)
    with contextlib.closing(adapt(Loaded)) as environment:
        side_by_side.allow_if_quicker(external, environment, EPISODES)
        with contextlib.closing(environment.open(16, workers)) as batch:
            runner = EpisodeRunner(batch, None)
            episodes = runner.play(external, EPISODES, sample=False, seed=0, stream=Stream.EVALUATION)
    assert episodes.numbers.tolist() == list(range(EPISODES))
    return episodes.returns, external


class GlobalIntegral(PI):
    integral = property(lambda _: SHARED["integral"], lambda _, value: SHARED.update(integral=value))


class Locked(PI):
    def __init__(self):
        self.lock = threading.Lock()


class GlobalLatch(PI):
    """A level that few episodes reach sets a global latch, which shuts the actuator for the rest of the episode."""

    def reset(self):
        super().reset()
        SHARED["latch"] = False

    def act(self, observation):
        SHARED["latch"] |= bool(observation[0] > 0.9)
        return super().act(observation) * (not SHARED["latch"])


class Wears(PI):
    """Its gain drops for good in its 25th episode. No copy plays as many."""

    def __init__(self):
        self.episodes = 0

    def reset(self):
        super().reset()
        self.episodes += 1

    def act(self, observation):
        return super().act(observation) * (0.9999 if self.episodes > 25 else 1)


class Scheduled(PI):
    """Once it has been reset, it cannot be copied."""

    def __init__(self):
        pass

    def reset(self):
        super().reset()
        self.gains = (1 - step / 100 for step in range(100))

    def act(self, observation):
        return super().act(observation) * next(self.gains)


@dataclasses.dataclass
class Proportional:
    gain: float = 0.5

    def reset(self):
        pass

    def act(self, observation):
        return proportional(observation, self.gain)


@pytest.mark.parametrize(
    ("make", "workers", "is_copied"),
    [
        (PI, 0, True),
        (PI, 1, True),
        (Scheduled, 0, True),
        (Proportional, 0, True),
        (GlobalIntegral, 0, False),
        (Locked, 0, False),
        (GlobalLatch, 0, False),
    ],
)
def test_the_returns_are_those_of_a_plain_loop_wherever_the_state_is_kept(make, workers, is_copied):
    returns, external = played(make(), workers)
    np.testing.assert_allclose(returns, plain_loop(make()), rtol=1e-6)
    assert bool(external.spare) == is_copied
    assert not external.carried_state_problem


def test_a_controller_that_changes_only_after_many_episodes_gets_no_verdict():
    evaluation = tether.evaluate(Wears(), Loaded, limits=[tether.Limit("spill", chance=0.5)], episodes=EPISODES)
    assert evaluation.verdicts["spill"].status == "undecided"
    assert "acted differently from a copy" in evaluation.verdicts["spill"].message


def closure_with_a_list():
    calls = []
    return lambda observation: calls.append(1) or [3.0 * (len(calls) < 4)]


def closure_with_a_counter():
    calls = 0

    def act(observation):
        nonlocal calls
        calls += 1
        return [3.0 * (calls < 4)]

    return act


def class_with_a_counter():
    class Primes:
        calls = 0

        def act(self, observation):
            type(self).calls += 1
            return [3.0 * (self.calls < 4)]

    return Primes()


def function_with_an_attribute():
    def act(observation):
        act.calls += 1
        return [3.0 * (act.calls < 4)]

    act.calls = 0
    return act


@pytest.mark.parametrize(
    "make", [closure_with_a_list, closure_with_a_counter, class_with_a_counter, function_with_an_attribute]
)
def test_no_copy_uses_up_a_kick_that_the_controller_gives_only_once(make):
    evaluation = tether.evaluate(make(), Loaded, limits=[tether.Limit("kick", 0, "action[0] > 2")], episodes=EPISODES)
    assert evaluation.costs["kick"].tolist() == [3] + [0] * (EPISODES - 1)


def test_the_controller_itself_sees_every_step_once_and_in_order():
    class Logs(PI):
        def __init__(self):
            self.log = []

        def act(self, observation):
            self.log.append(float(observation[0]))
            return super().act(observation)

    controller, alone = Logs(), Logs()
    assert played(controller)[1].spare
    plain_loop(alone)
    assert controller.log == pytest.approx(alone.log, abs=1e-6)


def test_the_controllers_own_error_is_reported():
    class Fails(PI):
        def act(self, observation):
            assert observation[0] < 0.9, "the level is off the scale"
            return super().act(observation)

    with pytest.raises(tether.TetherError, match=r"Fails failed at step \d+ of an episode(.|\n)*off the scale"):
        played(Fails())


def test_a_controller_that_the_environment_writes_to_is_not_copied():
    class Listens(Proportional):
        def __init__(self):
            self.gain, self.board = 0.5, {}

        def act(self, observation):
            return super().act(observation) * (self.board.get("load", 0) < 0.9)

    class Writes(Loaded):
        def step(self, action):
            controller.board["load"] = float(self.load)
            return super().step(action)

    controller = Listens()
    alone, together = (tether.evaluate(controller, Writes, episodes=EPISODES, envs=envs).returns for envs in (1, None))
    np.testing.assert_allclose(together[1:], alone[1:])
