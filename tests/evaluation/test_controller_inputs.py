"""A controller is given what a plain Gymnasium loop would give it, or the comparison says why not."""

import contextlib
import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from controllers import PI, Loaded, proportional
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from jax_toys import Walk

import tether
from tether.envs.catalogue import adapt
from tether.envs.seeds import Stream
from tether.evaluation.episode_runner import EpisodeRunner
from tether.evaluation.external.controller import ExternalController
from tether.report.film import film
from tether.runs.evaluate import EvaluationOptions


class Hinted(gym.Env):
    """Each of 10 steps pays 1 for the choice that the last info named. The observation says nothing of it."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(10)

    def __init__(self):
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), self._next_info()

    def step(self, action):
        reward = float(action == self.info["hint"])
        self.time += 1
        return np.zeros(1, np.float32), reward, False, self.time == 10, self._next_info()

    def _next_info(self):
        self.info = {"hint": int(self.np_random.integers(10)), "clock": {"time": self.time}}
        return self.info


def follow(observation, info=None):
    return info["hint"] if info else 0


class Follower:
    def reset(self):
        self.time = 0

    def act(self, observation, info=None):
        assert info["clock"]["time"] == self.time
        self.time += 1
        return info["hint"]


class Predictor:
    def predict(self, observation, state=None, deterministic=False, *, info=None):
        return follow(observation, info), state


def without_signature(function):
    """A decorator that hides the signature."""
    return lambda *arguments, **keywords: function(*arguments, **keywords)


@pytest.mark.parametrize(
    "controller",
    [
        follow,
        lambda observation, info: info["hint"],
        lambda observation, *, info: info["hint"],
        lambda observation, step_info, /: step_info["hint"],
        lambda observation, **keywords: follow(observation, keywords.get("info")),
        without_signature(follow),
        Follower,
        functools.partial(Follower().act),
        Predictor(),
    ],
)
def test_every_form_of_controller_gets_the_info(controller):
    assert tether.evaluate(controller, Hinted, episodes=5).returns.tolist() == [10] * 5


def test_keywords_that_are_passed_on_to_a_function_without_info_are_left_out():
    expected = tether.evaluate(proportional, Loaded, episodes=3).returns
    np.testing.assert_array_equal(
        tether.evaluate(without_signature(proportional), Loaded, episodes=3).returns, expected
    )


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_gives_each_environments_own_info(mode, wrapped):
    vector = SyncVectorEnv([Hinted] * 3, autoreset_mode=mode)
    evaluation = tether.evaluate(Follower, VectorWrapper(vector) if wrapped else vector, episodes=7)
    assert evaluation.returns.tolist() == [10] * 7


def test_a_jax_environment_gives_its_steps_info_and_none_at_a_reset():
    seen = []

    def controller(observation, info):
        seen.append(set(info))
        return proportional(observation)

    length = tether.evaluate(controller, Walk(), episodes=2, envs=1).lengths[0]
    assert seen[0] == seen[length] == set()
    assert "cost" in seen[1]


def test_envpool_gives_each_environments_own_info():
    def controller(observation, info):
        return int(info["elapsed_step"] % 2)

    class Alternating:
        def reset(self):
            self.time = -1

        def act(self, observation):
            self.time += 1
            return self.time % 2

    both = tether.evaluate(controller, "CartPole-v1", against=Alternating, simulator="envpool", episodes=6, envs=3)
    assert both.against.returns.lower == both.against.returns.upper == 0


def test_a_controller_gets_the_info_of_environments_in_a_worker():
    with contextlib.closing(adapt(Hinted)) as environment, contextlib.closing(environment.open(4, workers=1)) as batch:
        runner = EpisodeRunner(batch, cutoff=None)
        episodes = runner.play(ExternalController(Follower), 8, sample=False, seed=0, stream=Stream.EVALUATION)
    assert batch.workers == 1
    assert episodes.returns.tolist() == [10] * 8


@pytest.mark.slow
def test_the_controller_that_a_run_starts_from_gets_the_info():
    run = quick(Hinted, start_from=follow, steps=1000, eval_episodes=8)
    assert run.evaluation.against.returns.other == 10
    assert run.evaluation.against.status == "worse"
    assert "that of the controller follow was 10." in str(run.imitation)
    assert not run.imitation.stateful


def test_a_film_shows_the_controller_with_its_info(tmp_path):
    class Drawn(Hinted):
        render_mode = "rgb_array"
        total_reward = 0

        def step(self, action):
            result = super().step(action)
            self.total_reward += result[1]
            return result

        def render(self):
            return np.zeros((2, 2, 3), np.uint8)

    env = Drawn()
    film(ExternalController(Follower), env, {}, EvaluationOptions(), tmp_path / "film.gif")
    assert env.total_reward >= 10


class Clock(gym.Env):
    """Shows a time that float32 would round to whole minutes, and pays for telling odd seconds from even."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 1.7e9
        return np.array([self.time]), {}

    def step(self, action):
        reward = float(action == self.time % 2)
        self.time += 1
        return np.array([self.time]), reward, False, self.time == 1.7e9 + 10, {}


@pytest.mark.parametrize("make", [lambda: Clock, lambda: SyncVectorEnv([Clock] * 2)])
def test_an_observation_keeps_its_precision(make):
    assert tether.evaluate(lambda observation: int(observation[0] % 2), make(), episodes=3).mean_return == 10


def test_reset_gets_the_first_observation_its_info_and_a_repeatable_seed():
    class Recording:
        def __init__(self):
            self.seeds = []

        def reset(self, obs, info=None, seed=None):
            assert obs.shape == (1,)
            self.hint = info["hint"]
            self.seeds.append(seed)

        def act(self, observation, info):
            assert info["clock"]["time"] > 0 or info["hint"] == self.hint
            return 0

    first = Recording()
    second = Recording()
    for controller in (first, second):
        tether.evaluate(controller, Hinted, episodes=4)
    assert first.seeds == second.seeds
    assert len(set(first.seeds)) == 4


def test_a_controller_that_could_sample_is_told_not_to():
    def noisy(observation, info, deterministic=False):
        return info["hint"] if deterministic else 0

    assert tether.evaluate(noisy, Hinted, episodes=2).mean_return == 10


def test_a_required_parameter_that_cannot_be_given_is_refused_before_any_step():
    with pytest.raises(tether.TetherError, match="takes 'setpoint', which Tether cannot give"):
        tether.evaluate(follow, Hinted, against=lambda observation, setpoint: 0)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda observation, target=None: 0, "target=None"),
        (lambda observation, t=0: 0, "t=0"),
        (lambda observation, explore=True: 0, "explore=True"),
    ],
)
def test_nothing_beats_a_controller_whose_parameter_was_left_out(other, named):
    against = tether.evaluate(follow, Hinted, against=other, episodes=10).against
    assert against.status == against.returns.status == "undecided"
    assert named in against.message


def test_a_setting_or_a_bound_parameter_spoils_nothing_and_a_loss_still_counts():
    for other in (lambda _, choice=0: choice, functools.partial(lambda _, target=None: 0, target=None)):
        assert tether.evaluate(follow, Hinted, against=other, episodes=10).against.status == "better"
    against = tether.evaluate(lambda _: 0, Hinted, against=lambda _, info, t=0: info["hint"], episodes=10).against
    assert against.status == "worse"


class Unresettable:
    """A PI controller with no `reset`."""

    __init__ = PI.reset
    act = PI.act


class HalfReset(Unresettable):
    """Its `reset` does not clear the integral."""

    def reset(self):
        self.calls = 0


class Summing:
    """Keeps its integral as a list that only grows."""

    def __init__(self):
        self.errors = []

    def act(self, observation):
        self.errors.append(observation[0])
        return np.clip(-observation - 0.3 * sum(self.errors), -2, 4)


INTEGRAL = [0.0]


def with_global(observation):
    INTEGRAL[0] += observation[0]
    return np.clip(-observation - 0.3 * INTEGRAL[0], -2, 4)


def closure_without_reset():
    inner = PI()
    return lambda observation: inner.act(observation)


@pytest.mark.parametrize("make", [Unresettable, HalfReset, Summing, closure_without_reset, lambda: with_global])
def test_state_that_nothing_resets_gets_no_verdict_and_loses_no_comparison(make):
    limits = [tether.Limit("effort", at_most=100)]
    with pytest.warns(UserWarning, match="carries state from one episode into the next"):
        both = tether.evaluate(PI, Loaded, against=make(), limits=limits, episodes=30)
    assert both.against.status == both.against.verdicts["effort"].status == "undecided"
    assert "carries state" in both.against.message
    assert both.verdicts["effort"].status != "undecided"


class Logging(PI):
    """Keeps a log, and acts with noise from a generator of its own."""

    def __init__(self):
        self.log = []
        self.rng = np.random.default_rng(0)

    def act(self, observation):
        self.last = float(observation[0])
        self.log.append(self.last)
        return np.clip(super().act(observation) + self.rng.normal(0, 0.5), -2, 4)


def test_a_log_a_generator_or_a_view_of_the_plant_is_no_carried_state():
    env = Loaded()
    log = []

    def peeking(observation):
        log.append(observation)
        return np.clip([-env.load], -2, 4)

    with warnings.catch_warnings(action="error"):
        for other in (Logging(), peeking):
            assert tether.evaluate(PI, env, against=other, episodes=30).against.status == "better"
