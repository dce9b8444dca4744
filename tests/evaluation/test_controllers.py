"""Any controller is evaluated on the episodes that a policy gets, and two are compared seed by seed."""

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
from tether.evaluation.comparison import _difference, _overall_status
from tether.evaluation.episode_runner import EpisodeCutoff
from tether.evaluation.verdict import Costs, verdict_for

FILE = controllers.__file__
LOOSE_LIMITS = [tether.Limit("cost", at_most=100)]


class Seeded(Loaded):
    """Notes each episode's seed as it ends."""

    def __init__(self, seeds):
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if truncated:
            self.seeds.append(self.seed)
        return observation, reward, terminated, truncated, info


def return_of_plain_loop(seed):
    env = Loaded()
    controller = PI()
    total = 0
    observation, _ = env.reset(seed=seed)
    for _ in range(20):
        observation, reward, *_ = env.step(controller.act(observation))
        total += reward
    return total


class Recurrent:
    """A PI controller with Stable-Baselines3's signature, whose caller keeps its state."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic
        assert episode_start[0] == (state is None)
        state = (state or 0.0) + observation[0]
        return np.clip(-observation - 0.3 * state, -2, 4), state


class Unresettable:
    """A PI controller with no `reset`."""

    __init__ = PI.reset
    act = PI.act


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
def test_a_controller_with_state_has_the_returns_of_a_plain_loop_over_the_seeds(controller):
    seeds = []
    returns = tether.evaluate(controller, lambda: Seeded(seeds), episodes=10, envs=4).returns
    np.testing.assert_allclose(returns, [return_of_plain_loop(seed) for seed in seeds[-10:]], rtol=1e-6)
    assert len(set(seeds[-10:])) == 10


@pytest.fixture(scope="module")
def policy():
    return quick(Drift, tether.A2C(rollout=16, optimiser="adam", learning_rate=0.03)).policy


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_function_gets_the_episodes_and_the_verdict_of_the_policy_that_it_wraps(policy, mode):
    def evaluate(controller):
        # Behind a wrapper, an environment spends a step on its reset.
        env = gym.vector.VectorWrapper(SyncVectorEnv([Drift] * 3, autoreset_mode=mode)) if mode else Drift
        return tether.evaluate(controller, env, limits=LOOSE_LIMITS, episodes=30)

    own = evaluate(policy)
    wrapped = evaluate(lambda observation: policy.act(observation))
    np.testing.assert_allclose(wrapped.returns, own.returns, rtol=1e-5)
    assert wrapped.verdicts["cost"].status == own.verdicts["cost"].status == "likely"


def test_on_a_jax_environment_no_episode_is_played_twice():
    evaluation = tether.evaluate(deadbeat, Walk(), episodes=12, envs=4, against=proportional)
    assert len(set(evaluation.returns)) == 12
    assert evaluation.against.status == "better"


def test_environments_that_share_a_generator_do_not_get_the_same_episodes(tmp_path):
    env = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
    tether.evaluate(lambda _: 0, env, episodes=80, record=tmp_path / "log.npz")
    log = np.load(tmp_path / "log.npz")
    _, first_rows = np.unique(log["episode"], return_index=True)
    assert len(np.unique(log["observation"][first_rows], axis=0)) == 80


def test_state_that_nothing_resets_is_pointed_out():
    with pytest.warns(UserWarning, match="carries state from one episode into the next, in integral"):
        tether.evaluate(Unresettable(), Loaded, episodes=3)


class Ageing(gym.Env):
    """Action 1 has the highest reward, and ends the episode at step 60.

    Under actions 0 and 2 the episode never ends. Action 0 also has a large cost after step 150.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        cost = 0.01 * self.np_random.random() + (action == 0 and self.time > 150)
        reward = 1.0 if action == 1 else 0.4
        terminated = action == 1 and self.time == 60
        return np.zeros(1, np.float32), reward, terminated, False, {"cost": cost}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_episodes_that_never_end_are_followed_for_each_side_and_not_compared_with_those_that_do(monkeypatch):
    monkeypatch.setattr(EpisodeCutoff.__new__, "__defaults__", (100, 2000))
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
    assert against.status == "undecided"
    assert against.returns.mean > against.returns.other


def test_an_action_reaches_the_environment_to_the_bit():
    env = Anything(action_space=spaces.Box(-0.1, 6.7, (2,), np.float64))
    tether.evaluate(lambda _: [0.0, 0.1 + 0.2], env, episodes=1)
    assert [0.0, 0.1 + 0.2] in [action.tolist() for action in env.taken]


def test_a_controller_is_given_the_spaces_own_form_and_the_mask():
    def last_legal(observation, mask):
        assert observation["lamp"] in (3, 4)
        assert observation["level"].dtype == np.float64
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
def test_an_exported_model_has_the_returns_of_its_policy(network, tmp_path):
    pytest.importorskip("onnxruntime")
    policy = quick(Drift, tether.A2C(rollout=16, optimiser="adam", learning_rate=0.03), network=network).policy
    path = tmp_path / "policy.onnx"
    tether.export(policy, path)
    difference = tether.evaluate(path, Drift, against=policy, episodes=20).against.returns
    assert -1e-4 < difference.lower <= difference.upper < 1e-4
    with pytest.raises(tether.TetherError, match="does not fit"):
        tether.evaluate(path, Loaded)


def gentler(observation):
    return proportional(observation, 0.49)


def test_the_paired_difference_is_that_of_two_evaluations_and_far_more_precise():
    both = tether.evaluate(proportional, Drift, against=gentler, limits=LOOSE_LIMITS, episodes=40)
    other = tether.evaluate(gentler, Drift, limits=LOOSE_LIMITS, episodes=40)
    against = both.against
    assert against.returns.other == other.mean_return
    assert against.costs["cost"].other == other.costs["cost"].mean()
    assert against.returns.lower < both.mean_return - other.mean_return < against.returns.upper
    assert against.returns.upper < both.returns.std() / 20
    assert (against.status, against.returns.status, against.costs["cost"].status) == ("better", "better", "worse")


@pytest.mark.parametrize(("baseline", "status"), [(proportional, "worse"), (gentler, "undecided")])
def test_a_controller_is_worse_than_a_better_one_and_not_told_apart_from_itself(baseline, status):
    assert tether.evaluate(gentler, Drift, against=baseline, episodes=15).against.status == status


@pytest.mark.parametrize(
    "draw",
    [lambda rng: rng.normal(size=30), lambda rng: rng.lognormal(0, 1.5, 30), lambda rng: rng.random(100) < 0.1],
    ids=["normal", "skewed", "events"],
)
def test_equals_are_told_apart_in_at_most_one_comparison_in_twenty(draw):
    rng = np.random.default_rng(0)
    differences = [_difference(draw(rng), draw(rng), more_is_better=True) for _ in range(1000)]
    told_apart = sum(difference.status != "undecided" for difference in differences)
    assert told_apart <= stats.binom.ppf(0.99, 1000, 0.05)


@pytest.mark.parametrize(
    ("by_return", "own", "other", "overall"),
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
def test_no_return_makes_up_for_a_limit(by_return, own, other, overall):
    def verdicts(status):
        if status == "likely":
            return {"trip": verdict_for(Costs(tether.Limit("trip", at_most=1), np.zeros(9), np.ones(9)))}
        sums = {"met": np.zeros(300), "undecided": np.zeros(3), "violated": np.ones(3)}[status]
        return {"trip": verdict_for(Costs(tether.Limit("trip", at_most=0), sums, np.ones_like(sums)))}

    status, _ = _overall_status(by_return, verdicts(own), verdicts(other))
    assert status == overall


def test_nothing_is_decided_on_environments_that_play_the_same_episodes():
    class Twin(Drift):
        def __init__(self):
            super().__init__(seeded=False)
            self.np_random = np.random.default_rng(0)

    with warnings.catch_warnings(action="ignore"):
        against = tether.evaluate(deadbeat, Twin, against=proportional).against
    assert against.status == against.returns.status == "undecided"
    assert "ignores its seed" in against.message


@pytest.mark.slow
def test_the_command_evaluates_a_controller_and_compares_a_run_with_one(tether_command, tmp_path):
    env = f"{FILE}:Loaded"
    limit = ("--limit", "spill=0")
    status, output, _ = tether_command("eval", "--controller", f"{FILE}:PI", "--env", env, *limit)
    assert status == 0
    assert "by PI" in output
    assert "spill: met" in output
    quick(env, out=tmp_path)
    status, output, _ = tether_command("eval", tmp_path, "--against", f"{FILE}:PI", "--json", *limit)
    against = json.loads(output)["against"]
    assert status == 3
    assert against["status"] == against["returns"]["status"] == "worse"
    assert tether_command("eval", tmp_path, "--controller", f"{FILE}:PI", *limit)[0] == 0
    assert "--env" in tether_command("eval", "--controller", f"{FILE}:PI")[2]
