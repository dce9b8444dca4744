"""Copies of a user's controller play several episodes at once, and the result is that of a plain loop."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
from controllers import PI, Loaded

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
    """The returns, whether the trial allowed copies, and whether they were used to the end."""
    external = ExternalController(controller)
    with contextlib.closing(adapt(Loaded)) as environment:
        side_by_side.allow_if_quicker(external, environment, EPISODES)
        was_allowed = external.plays_side_by_side
        with contextlib.closing(environment.open(16, workers)) as batch:
            episodes = EpisodeRunner(batch, None).play(
                external, EPISODES, sample=False, seed=0, stream=Stream.EVALUATION
            )
    assert episodes.numbers.tolist() == list(range(EPISODES))
    assert not external.carried_state_problem
    return episodes.returns, was_allowed, external.plays_side_by_side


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

    episodes = 0

    def reset(self):
        super().reset()
        self.episodes += 1

    def act(self, observation):
        return super().act(observation) * (0.9999 if self.episodes > 25 else 1)


@pytest.mark.parametrize(
    ("make", "workers", "is_allowed", "is_used_to_the_end"),
    [
        (PI, 0, True, True),
        (PI, 1, True, True),
        (GlobalIntegral, 0, False, False),
        (Locked, 0, False, False),
        (GlobalLatch, 0, True, False),
    ],
)
def test_the_returns_are_those_of_a_plain_loop_wherever_the_state_is_kept(
    make, workers, is_allowed, is_used_to_the_end
):
    returns, *use = played(make(), workers)
    np.testing.assert_allclose(returns, plain_loop(make()), rtol=1e-6)
    assert use == [is_allowed, is_used_to_the_end]


def test_a_controller_that_changes_only_after_many_episodes_is_seen_to_change():
    returns, was_allowed, is_still_used = played(Wears())
    assert was_allowed
    assert not is_still_used
    assert not np.allclose(returns[-10:], plain_loop(PI())[-10:], rtol=1e-6)


def test_the_controller_itself_sees_every_step_once_and_in_order():
    class Logs(PI):
        def __init__(self):
            self.log = []

        def act(self, observation):
            self.log.append(float(observation[0]))
            return super().act(observation)

    controller, alone = Logs(), Logs()
    assert played(controller)[2]
    plain_loop(alone)
    assert controller.log == pytest.approx(alone.log, abs=1e-6)


def test_the_controllers_own_error_is_reported():
    class Fails(PI):
        def act(self, observation):
            assert observation[0] < 0.9, "the level is off the scale"
            return super().act(observation)

    with pytest.raises(tether.TetherError, match=r"Fails failed at step \d+ of an episode(.|\n)*off the scale"):
        played(Fails())


def test_there_is_no_verdict_if_the_episode_that_set_a_copy_wrong_cannot_be_played_again():
    resets = itertools.count()

    class Surges(Loaded):
        """Ignores its seed in one respect: a rare surge."""

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.level, self.load = 0.0, 0.1
            return np.float32([self.level]), {}

        def step(self, action):
            if self.time == 5 and SHARED.get("is_armed") and next(resets) == 3:
                self.level = 1.4
            return super().step(action)

    external = ExternalController(GlobalLatch())
    with contextlib.closing(adapt(Surges)) as environment, contextlib.closing(environment.open(16)) as batch:
        side_by_side.allow_if_quicker(external, environment, EPISODES)
        SHARED["is_armed"] = True
        EpisodeRunner(batch, None).play(external, EPISODES, sample=False, seed=0, stream=Stream.EVALUATION)
    assert "could not be played again" in external.carried_state_problem
