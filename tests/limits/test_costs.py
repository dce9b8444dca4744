"""What a cost can read and compute, and how a limit is written down."""

import math
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from bench import quick, setting
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax_toys import Walk
from toys import Counter, Drift

import tether
from tether import Limit
from tether.cli.flags import merged
from tether.expressions.expression import Expression
from tether.storage import config
from tether.training.plan import Plan

RULE = tether.A2C(rollout=40, optimiser="adam")


def rollout_of(env, *costs, **options):
    limits = [Limit(f"cost{index}", 1, cost) for index, cost in enumerate(costs)]
    return setting(env, RULE, limits=limits, **options)[1]


FORMS = {
    "plain": (Drift, {}),
    "workers": ("toys:Drift", {"workers": 1}),
    "in place": (lambda: Drift(in_place=True), {}),
    **{
        mode.name: (lambda mode=mode: SyncVectorEnv([Drift] * 4, autoreset_mode=mode), {})
        for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    },
    "jax": (Walk, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_cost_reads_the_whole_transition(form):
    env, options = FORMS[form]
    rollout = rollout_of(
        env,
        "next_obs[1] - obs[0]",
        "sum(abs(action - previous_action))",
        "reward + 10 * terminated + 100 * truncated",
        lambda o, a, i, truncated, *, next_obs: truncated * next_obs[0],
        **options,
    )
    before, after, action = rollout.observation.parts[0], rollout.next_observation.parts[0], rollout.action.clip(-1, 1)
    change = np.where(rollout.episode_step == 1, 0, np.abs(action - np.roll(action, 1, 0)).sum(-1))
    expected = after[..., 1] - before[..., 0], change, rollout.rewards_and_costs[..., 0] + 100 * rollout.truncated
    expected = np.stack([*expected, rollout.truncated * after[..., 0]], -1)
    assert rollout.truncated.any()
    np.testing.assert_allclose(rollout.rewards_and_costs[..., 1:], expected, atol=1e-4)


@pytest.mark.parametrize("vector", [False, True])
def test_a_cost_reads_attributes_through_wrappers_before_the_reset(vector):
    def make():
        return gym.wrappers.OrderEnforcing(Counter(7))

    costs = "env.time + env.unwrapped.length", lambda obs, action, info, env: env.time
    rollout = rollout_of((lambda: SyncVectorEnv([make] * 4)) if vector else make, *costs)
    np.testing.assert_array_equal(
        rollout.rewards_and_costs[..., 1:], rollout.episode_step[..., None] + np.array([7, 0])
    )


@pytest.mark.parametrize("env", [Walk, lambda: SyncVectorEnv([Counter] * 4, autoreset_mode=AutoresetMode.SAME_STEP)])
def test_attributes_that_a_reset_would_have_changed_are_refused(env):
    with pytest.raises(tether.TetherError, match="cannot read env"):
        quick(env, limits=[Limit("time", 1, "env.time")])


def test_a_function_keeps_its_three_arguments_and_its_own_defaults():
    rollout = rollout_of(
        Counter,
        lambda reward, env, anything: reward[0] + anything["cost"],
        lambda *given: len(given),
        lambda obs, action, info, env=5, scale=2: env * scale,
        lambda obs, action, info, terminated=False: terminated,
        lambda next_obs: next_obs[0],
        lambda obs, action, terminated: terminated,
        lambda next_obs, action, info: next_obs[0],
        lambda obs, next_obs, action: next_obs[0] + obs[0],
        lambda o, a, next_obs: next_obs[0] + o[0],
    )
    assert rollout.rewards_and_costs[9, 0, 1:].tolist() == [11, 3, 10, 1, 10, 1, 10, 19, 19]
    with pytest.raises(tether.TetherError, match=r"takes 'nextobs'.*Did you mean next_obs"):
        Limit("cost", 1, lambda obs, action, info, nextobs: 0)


def test_a_cost_reads_the_action_as_it_was_given_though_the_environment_changes_it():
    class Scaling(Counter):
        action_space = gym.spaces.Box(-1, 1, (1,))

        def step(self, action):
            action *= 100
            return super().step(0)

    for env in Scaling, lambda: gym.vector.SyncVectorEnv([Scaling] * 4):
        assert 0 < rollout_of(env, "abs(action[0])").rewards_and_costs[..., 1].max() <= 1


def test_an_info_key_keeps_its_meaning_where_a_name_clashes():
    assert Expression("reward + terminated")(None, None, {"reward": 5}, reward=1.0, terminated=True) == 6


@pytest.mark.parametrize(
    "text",
    [
        "x > 1 and not y > 5 or obs[0] == 9",
        "(x and y) + (0 or x) + (not x)",
        "1 < x <= 2 < y != 4",
        "sum(abs(obs[1:] - 2 * obs[:-1])) / norm(obs[::2])",
        "any(obs > 2.5) + 2 * all(obs[-2:] > 0) + 4 * all(obs > 0)",
        "sqrt(sum(obs ** 2)) - max(obs) * min(abs(obs))",
        "norm([x, y]) + (obs * x)[1] + sum(grid[:, 0]) + grid[1, 1]",
    ],
)
def test_an_expression_gives_what_python_gives(text):
    rng = np.random.default_rng(0)
    for _ in range(20):
        obs, info = rng.normal(1, 2, 4), {"x": rng.integers(3), "y": rng.integers(7), "grid": rng.random((2, 2))}
        python = eval(text, {"obs": obs, "norm": np.linalg.norm, "sqrt": math.sqrt, **info})
        assert Expression(text)(obs, None, info) == pytest.approx(float(python))


@pytest.mark.parametrize("text", ["not x", "x and 0", "x or 0", "any(x > 1)", "all([x, 0])", "0 or x < 1"])
def test_nan_never_looks_safe(text):
    assert np.isnan(Expression(text)(None, None, {"x": np.nan}))


@pytest.mark.parametrize(
    ("text", "column", "cure"),
    [
        ("x > 1 && y > 1", 6, "write `and`"),
        ("2 * ((x > 1) | y)", 5, "write `or`"),
        ("1 + np.abs(x)", 4, r"Write abs\(x\)"),
        ("x ^ 2", 0, r"write \*\*"),
        ("x = 1", 2, "write =="),
        ("1 + (x if y else 0)", 5, r"\(c\) \* a"),
        ("é + env.unwrapped._secret", 4, "private"),
        ("1 + env.step(0)", 4, "call is not allowed"),
        ("obs.shape", 0, "only env has attributes"),
        ("sum(x, y)", 0, r"sum\(\[x, y\]\)"),
        ("obs > 1", 0, "use sum, any"),
        ("1 + sum(obs[5:])", 8, "not one number"),
        ("1 + sum(obs + obs[:2])", 8, "do not fit"),
    ],
)
def test_what_is_refused_is_pointed_at_with_what_to_write(text, column, cure):
    with pytest.raises(tether.TetherError, match=cure) as caught:
        Expression(text)(np.ones(3), None, {"x": 1, "y": 1})
    assert str(caught.value).splitlines()[2] == " " * (4 + column) + "^"


@pytest.mark.parametrize(
    ("text", "before", "last"),
    [
        ("quality < 0.9", 0, 1),
        ("1 - quality", 0, 0.5),
        ("not quality", 0, 0),
        ("fuel + 10 * quality", 2, 7),
        ("quality > 1 or fuel > 1", 1, 1),
        ("abs(info['quality'] - 300) > 5", 0, 1),
    ],
)
def test_a_part_that_reads_only_missing_keys_costs_nothing(text, before, last):
    assert [Expression(text)(None, None, info) for info in ({"fuel": 2}, {"fuel": 2, "quality": 0.5})] == [before, last]


class Graded(Counter):
    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"quality": 0.5} if self.time == self.length else {}


@pytest.mark.slow
def test_a_key_of_the_last_step_works_however_long_the_episode():
    limits = [Limit("quality", at_least=0.4), Limit("poor", 3, "2 * (quality < 0.9)")]
    with pytest.warns(UserWarning, match="'quality' has not been in the info for 5,000 steps"):
        run = quick(lambda: Graded(5100), limits=limits, eval_episodes=1)
    assert [sums.tolist() for sums in run.evaluation.costs.values()] == [[0.5], [2]]


NOTATIONS = {
    "x=25": {"at_most": 25},
    "x <= 0.1 / step": {"at_most": 0.1, "per": "step"},
    "x>=0.95/step": {"at_least": 0.95, "per": "step"},
    "x=0.7%": {"chance": 0.007},
    "x=25@5%": {"at_most": 25, "chance": 0.05},
    "x>=-1e3 @ 0.05": {"at_least": -1000, "chance": 0.05},
    "x=Never": {"chance": 0},
}


@pytest.mark.parametrize("flag", NOTATIONS)
def test_a_limit_is_the_same_from_python_a_flag_and_a_file(flag):
    limit, stored = (
        Limit("x", cost="y", **NOTATIONS[flag]),
        {"limits": {"x": {"at_least": 3, "per": "step", "cost": "y"}}},
    )
    assert config.limits_of(merged(stored, {"limit": [flag]})) == (limit,)
    written = config.to_text(Plan("Boiler-v0", RULE, limits=(limit,)))
    assert config.limits_of(tomllib.loads(written)) == (limit,)
    assert config.limits_of({"limits": {"x": flag[1:]}}) == (Limit("x", **NOTATIONS[flag]),)


def test_a_table_takes_a_chance_in_percent_and_names_as_people_spell_them():
    table = tomllib.loads('[limits.x]\nAt-Most = "25"\nchance = "5 %"')
    assert config.limits_of(table) == (Limit("x", 25, chance=0.05),)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("x", "in quotes"),
        ("x>5", "NAME>=VALUE"),
        ("x=1,5", "x=25@5%"),
        ("x>=95%", "for a floor"),
        ("x=25@5", "as 0.05 for 5%"),
        ("x=1%/step", "cannot be per step"),
        ("x=nan", "finite"),
    ],
)
def test_a_limit_that_cannot_be_read_says_how_to_write_one(flag, message):
    with pytest.raises(tether.TetherError, match=message):
        config.limits_of(merged({}, {"limit": [flag]}))


@pytest.mark.slow
def test_before_training_each_limit_is_said_in_words_with_what_its_verdict_takes(tether_command, tmp_path):
    flags = "--limit", "cost>=15", "--limit", "late=5%", "--cost", "late=next_obs[0] > 9", "--steps", "512"
    status, output, shown = tether_command("train", "toys:Counter", "--algo", "a2c", "--out", tmp_path, *flags)
    before, _, after = shown.partition("steps/s")
    assert 'limit "cost": a mean of at least 15 per episode. The cost is info["cost"]' in before
    assert 'limit "late": any cost in at most 5% of episodes. The cost is next_obs[0] > 9' in before
    assert "at least 67 episodes" in before and "choosing a policy takes up to" in before
    assert "cost 20, floor 15" in after and "late 100% of 5%" in after and "judging its limits: " in after
    assert status == 0 and "cost: likely. Mean 20 per episode" in output and "late: violated. 67 of 67" in output
    assert tether_command("report", tmp_path)[0] == 0 and "100%" in (tmp_path / "report.html").read_text()


def test_check_shows_what_a_random_policy_spends(tether_command):
    flags = "--limit", "cost=1/step", "--limit", "late=0", "--cost", "late=env.time > 8"
    status, output, _ = tether_command("check", "toys:Counter", *flags)
    assert status == 0 and "at random: a mean of 2 per step" in output
    assert "at random: 5 of 5 episodes had any cost; a mean of 2 per episode" in output
    status, output, _ = tether_command("check", "toys:Counter", "--limit", "late=0", "--cost", "late=obs[0] > 9")
    assert status == 1 and "Write the cost with next_obs" in output
    assert tether_command("check", "toys:Counter", "--limit", "cots=1")[0] == 2
