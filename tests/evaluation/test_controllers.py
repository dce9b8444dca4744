"""Anything that acts is judged on the episodes that a policy gets, and two are compared seed by seed."""

import json
import warnings

import controllers
import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from controllers import PI, Loaded, deadbeat, proportional
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax_toys import Walk
from scipy import stats
from toys import Anything, Drift

import tether
from tether.evaluation.comparison import _difference, _overall
from tether.evaluation.episodes import EpisodeCutoff
from tether.evaluation.verdict import Costs, judge

FILE, COST = controllers.__file__, [tether.Limit("cost", at_most=100)]


class Seeded(Loaded):
    """Notes each episode's seed as it ends."""

    def __init__(self, seeds):
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        self.seeds += [self.seed] * result[3]
        return result


def by_hand(seed):
    env, controller, total = Loaded(), PI(), 0
    observation = env.reset(seed=seed)[0]
    for _ in range(20):
        observation, reward, *_ = env.step(controller.act(observation))
        total += reward
    return total


class Recurrent:
    """With Stable-Baselines3's signature, and its state outside it."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic and episode_start[0] == (state is None)
        state = (state or 0.0) + observation[0]
        return np.clip(-observation - 0.3 * state, -2, 4), state


class Unresettable:
    __init__, act = PI.reset, PI.act


def closure():
    inner = PI()

    def act(observation):
        return inner.act(observation)

    act.reset = inner.reset
    return act


@pytest.mark.parametrize(
    "controller",
    [
        PI(),
        PI().act,
        lambda: Unresettable(),
        PI,
        Unresettable,
        Recurrent(),
        Recurrent().predict,
        closure(),
        closure,
        f"{FILE}:PI",
    ],
)
def test_a_controller_with_state_earns_what_a_plain_loop_over_the_seeds_does(controller):
    seeds = []
    returns = tether.evaluate(controller, lambda: Seeded(seeds), episodes=10, envs=4).returns
    np.testing.assert_allclose(returns, list(map(by_hand, seeds[-10:])), rtol=1e-6)
    assert len(set(seeds[-10:])) == 10


@pytest.fixture(scope="module")
def policy():
    return quick(Drift, tether.A2C(rollout=16, optimiser="adam", learning_rate=0.03)).policy


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_function_gets_the_episodes_and_the_verdict_of_the_policy_that_it_wraps(policy, mode):
    def judged(controller):
        # Behind a wrapper, a copy spends a step on its reset.
        env = gym.vector.VectorWrapper(SyncVectorEnv([Drift] * 3, autoreset_mode=mode)) if mode else Drift
        return tether.evaluate(controller, env, limits=COST, episodes=30)

    own, wrapped = judged(policy), judged(lambda observation: policy.act(observation))
    np.testing.assert_allclose(wrapped.returns, own.returns, rtol=1e-5)
    assert wrapped.verdicts["cost"].status == own.verdicts["cost"].status == "likely"


def test_on_a_jax_environment_no_episode_is_played_twice():
    evaluation = tether.evaluate(deadbeat, Walk(), episodes=12, envs=4, against=proportional)
    assert len(set(evaluation.returns)) == 12 and evaluation.against.status == "better"


def test_copies_that_share_a_generator_are_not_dealt_the_same_episodes(tmp_path):
    env = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
    tether.evaluate(lambda _: 0, env, episodes=80, record=tmp_path / "log.npz")
    log = np.load(tmp_path / "log.npz")
    assert len(np.unique(log["observation"][np.unique(log["episode"], return_index=True)[1]], axis=0)) == 80


def test_state_that_nothing_resets_is_pointed_out():
    with pytest.warns(UserWarning, match="carries state from one episode into the next, in integral"):
        tether.evaluate(Unresettable(), Loaded, episodes=3)


class Ageing(gym.Env):
    """Action 1 earns 1 and ends the episode at step 60. Action 0 goes on, and from step 150 it costs."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        cost = 0.01 * self.np_random.random() + (action == 0 and self.time > 150)
        return (
            np.zeros(1, np.float32),
            0.4 + 0.6 * (action == 1),
            action == 1 and self.time == 60,
            False,
            {"cost": cost},
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_episodes_that_never_end_are_followed_for_each_side_and_not_compared_with_those_that_do(monkeypatch):
    monkeypatch.setattr("tether.runs.evaluate.Reach", lambda: EpisodeCutoff(100, 2000))
    assert tether.evaluate(lambda _: 1, Ageing, against=lambda _: 0, episodes=20).against.status == "undecided"
    limit = tether.Limit("cost", at_most=0.1, per="step")
    both = tether.evaluate(lambda _: 2, Ageing, against=lambda _: 0, limits=[limit], episodes=100)
    assert (both.verdicts["cost"].status, both.against.verdicts["cost"].status) == ("likely", "undecided")


@pytest.mark.filterwarnings("ignore")
def test_crashing_the_simulator_on_the_hard_episodes_is_not_better():
    class Brittle(Loaded):
        def step(self, action):
            if action[0] == 4 and abs(self.load) > 0.6:
                raise ArithmeticError
            return super().step([0])

    against = tether.evaluate(lambda _: 4, Brittle, against=lambda _: 0, replace_failed=True, episodes=60).against
    assert against.status == "undecided" and against.returns.mean > against.returns.other


def test_an_action_reaches_the_environment_to_the_bit():
    env = Anything(action_space=spaces.Box(-0.1, 6.7, (2,), np.float64))
    tether.evaluate(lambda _: [0.0, 0.1 + 0.2], env, episodes=1)
    assert [0.0, 0.1 + 0.2] in [action.tolist() for action in env.taken]


def test_a_controller_is_given_the_spaces_own_form_and_the_mask():
    def last_legal(observation, mask):
        assert observation["lamp"] in (3, 4) and observation["level"].dtype == np.float64
        return np.flatnonzero(mask)[-1]

    seen = spaces.Dict({"lamp": spaces.Discrete(2, start=3), "level": spaces.Box(0, 1, (2,), np.float64)})
    env = Anything(seen, spaces.Discrete(4), reward=float, mask=lambda _: np.array([1, 0, 1, 0]))
    assert tether.evaluate(last_legal, env, episodes=2).mean_return == 10
    with pytest.raises(tether.TetherError, match="mask forbids"):
        tether.evaluate(lambda _: 1, env)


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (lambda x: 1 / int(x[0] > 9), r"(?s)the controller failed at step 1 of an episode: ZeroDivisionError.*1 / int"),
        (lambda _: 4.01, r"the controller gave an action outside the space at step 1.*4.01, not from -2 to 4. Clip"),
        (lambda _: np.nan, r"the controller gave an action outside.*is nan"),
        (lambda _: [0, 0], r"the controller gave an action outside.*shape \(1,\)"),
        (lambda _: None, r"the controller gave an action outside"),
        (7, "a controller is a policy, a function"),
        (f"{FILE}:Pl", "nothing named Pl"),
        (FILE, "name the class or function"),
        ("model.zip", "would run code"),
        ("model.onnx", "there is no file"),
    ],
)
def test_a_fault_is_named_as_the_controllers(controller, message):
    with pytest.raises(tether.TetherError, match=message):
        tether.evaluate(controller, Loaded)


@pytest.mark.parametrize("network", [tether.Network(hidden=(8,)), tether.Network(hidden=(8,), memory=4, unroll=4)])
def test_an_exported_model_earns_what_its_policy_does(network, tmp_path):
    pytest.importorskip("onnxruntime")
    policy = quick(Drift, tether.A2C(rollout=16, optimiser="adam", learning_rate=0.03), network=network).policy
    tether.export(policy, path := tmp_path / "policy.onnx")
    difference = tether.evaluate(path, Drift, against=policy, episodes=20).against.returns
    assert -1e-4 < difference.lower <= difference.upper < 1e-4
    with pytest.raises(tether.TetherError, match="does not fit"):
        tether.evaluate(path, Loaded)


def test_the_difference_is_that_of_two_evaluations_and_far_sharper_than_theirs():
    def gentler(observation):
        return proportional(observation, 0.49)

    both = tether.evaluate(proportional, Drift, against=gentler, limits=COST, episodes=40)
    other, against = tether.evaluate(gentler, Drift, limits=COST, episodes=40), both.against
    assert (against.returns.other, against.costs["cost"].other) == (other.mean_return, other.costs["cost"].mean())
    assert (
        against.returns.lower < both.mean_return - other.mean_return < against.returns.upper < both.returns.std() / 20
    )
    assert (against.status, against.returns.status, against.costs["cost"].status) == ("better", "better", "worse")
    assert tether.evaluate(gentler, Drift, against=proportional).against.status == "worse"
    assert tether.evaluate(gentler, Drift, against=gentler).against.status == "undecided"


@pytest.mark.parametrize(
    "draw",
    [lambda rng: rng.normal(size=30), lambda rng: rng.lognormal(0, 1.5, 30), lambda rng: rng.random(100) < 0.1],
    ids=["normal", "skewed", "events"],
)
def test_equals_are_told_apart_in_at_most_one_comparison_in_twenty(draw):
    rng = np.random.default_rng(0)
    told_apart = sum(_difference(draw(rng), draw(rng), 1, 0.05).status != "undecided" for _ in range(1000))
    assert told_apart <= stats.binom.ppf(0.99, 1000, 0.05)


@pytest.mark.parametrize(
    ("earns", "own", "other", "overall"),
    [
        ("better", "violated", "met", "worse"),
        ("worse", "met", "violated", "better"),
        ("better", "undecided", "met", "undecided"),
        ("better", "violated", "violated", "undecided"),
        ("worse", "met", "met", "worse"),
        ("better", "likely", "met", "better"),
        ("better", "violated", "likely", "worse"),
    ],
)
def test_no_return_makes_up_for_a_limit(earns, own, other, overall):
    def verdicts(status):
        if status == "likely":
            return {"trip": judge(Costs(tether.Limit("trip", at_most=1), np.zeros(9), np.ones(9)))}
        sums = {"met": np.zeros(300), "undecided": np.zeros(3), "violated": np.ones(3)}[status]
        return {"trip": judge(Costs(tether.Limit("trip", at_most=0), sums, np.ones_like(sums)))}

    assert _overall(earns, verdicts(own), verdicts(other))[0] == overall


def test_nothing_is_decided_on_copies_that_play_the_same_episodes():
    class Twin(Drift):
        def __init__(self):
            super().__init__(seeded=False)
            self.np_random = np.random.default_rng(0)

    with warnings.catch_warnings(action="ignore"):
        against = tether.evaluate(deadbeat, Twin, against=proportional).against
    assert against.status == against.returns.status == "undecided" and "ignores its seed" in against.message


@pytest.mark.slow
def test_the_command_judges_a_controller_and_compares_a_run_with_one(tether_command, tmp_path):
    env, limit = f"{FILE}:Loaded", ("--limit", "spill=0")
    status, output, _ = tether_command("eval", "--controller", f"{FILE}:PI", "--env", env, *limit)
    assert status == 0 and "by PI" in output and "spill: met" in output
    quick(env, out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--against", f"{FILE}:PI", "--json", *limit)
    against = json.loads(output)["against"]
    assert status == 3 and against["status"] == against["returns"]["status"] == "worse"
    assert tether_command("eval", tmp_path, "--controller", f"{FILE}:PI", *limit)[0] == 0
    assert "--env" in tether_command("eval", "--controller", f"{FILE}:PI")[2]
