"""What every update rule must do."""

import dataclasses
import functools
import json
import sys

import jax
import numpy as np
import optax
import pytest
from bench import SMALL, flat, quick, setting
from gymnasium import spaces
from toys import Anything, Bandit, Drift

import tether
from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.algorithms.contract import Problem
from tether.envs.gymnasium_spaces import describe
from tether.limits.objective import Objective
from tether.training.plan import Options, Plan

BRISK = {
    "a2c": {"learning_rate": 0.02, "critic_pace": 1},
    "ppo": {"learning_rate": 0.005, "epochs": 4},
    "npg": {"critic_epochs": 2},
    "trpo": {"critic_epochs": 2},
    "actor-critic": {"learning_starts": 64, "actor_learning_rate": 0.02, "critic_hidden": [16], "buffer_size": 2048},
    "replay-trpo": {
        "random_steps": 64,
        "critic_hidden": [16],
        "critic_batch": 32,
        "actor_batch": 64,
        "critic_steps": 8,
        "buffer_size": 2048,
        "critic_learning_rate": 0.03,
        "rounds": 1,
    },
    "sac": {
        "random_steps": 64,
        "critic_hidden": [16],
        "critic_batch": 32,
        "replay_ratio": 0.5,
        "buffer_size": 2048,
        "critic_learning_rate": 0.01,
        "actor_learning_rate": 0.01,
    },
}
every_rule = pytest.mark.parametrize("name", ALGORITHMS)


def brisk(name, **changes):
    return ALGORITHMS[name](**{"rollout": 16, **BRISK[name], **changes})


@functools.cache
def drifting(name, seed=0, **arguments):
    return quick(Drift, brisk(name), env_args=arguments, steps=4000, seed=seed, eval_episodes=30)


@every_rule
@pytest.mark.slow
def test_it_learns_to_steer_and_reports_plain_numbers(name):
    run = drifting(name)
    # Standing still earns about -1.3 a step, and heading straight home about -0.2.
    assert run.evaluation.returns.sum() / run.evaluation.steps > -0.6
    assert json.loads(json.dumps(run.metrics, allow_nan=False)) == run.metrics
    assert [line["steps"] for line in run.metrics] == list(range(64, 4000, 64)) and run.steps == 3968


@every_rule
@pytest.mark.slow
def test_a_seed_decides_the_weights(name):
    first, again, other = drifting(name), drifting(name, scale=1.0), drifting(name, seed=1)
    np.testing.assert_array_equal(flat(first.policy.controller), flat(again.policy.controller))
    assert (flat(first.policy.controller) != flat(other.policy.controller)).any()


@every_rule
@pytest.mark.parametrize("arguments", [{"scale": 1000.0, "offset": 1000.0}, {"scale": 0.001}])
@pytest.mark.slow
def test_the_scale_of_rewards_and_observations_does_not_matter(name, arguments):
    evaluation = drifting(name, **arguments).evaluation
    assert evaluation.returns.sum() / evaluation.steps / arguments["scale"] > -0.6


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "npg"])
@pytest.mark.slow
def test_it_takes_nested_observations_masks_and_a_limit_together(name):
    observations = spaces.Dict(
        {
            "picture": spaces.Box(0, 255, (8, 8, 1), np.uint8),
            "constant": spaces.Box(7, 7, (1,)),
            "n": spaces.Discrete(3),
        }
    )
    limits = [tether.Limit("greed", 0, "action == 3")]

    def make():
        return Anything(observations, spaces.Discrete(4), float, length=2, mask=lambda env: np.array([1, 0, 1, 1]))

    run = quick(make, brisk(name), steps=3000, limits=limits, enforce=tether.PID(kp=3, ki=1))
    assert max(line["multiplier/greed"] for line in run.metrics) > 1
    assert np.mean([line["episode_cost/greed"] for line in run.metrics[-5:]]) < 0.3
    # Always taking 2, the best action inside the limit, earns 4; a coin toss between 0 and 2 earns 2.
    assert tether.evaluate(run.policy, make, episodes=16, sample=False).mean_return > 3


def dials(entries):
    return spaces.Box(-1, 1, (entries,))


def resolved(rule, actions, observations=None, **parts):
    plan = Plan(lambda: Anything(observations, actions), rule, **parts)
    return plan.resolved(plan.environment())


def left_open(record):
    return [name for name, field in settings.fields(record).items() if field.setting.automatic]


@every_rule
@pytest.mark.parametrize("actions", [spaces.Discrete(3), dials(1), dials(400)], ids=["choice", "one", "many"])
def test_a_plan_has_a_value_for_all_that_was_left_to_the_spaces(name, actions):
    plan = resolved(ALGORITHMS[name](), actions)
    values = [getattr(part, key) for part in (plan.algorithm, plan.network) for key in left_open(type(part))]
    assert None not in [*values, plan.algorithm.rollout, plan.options.envs]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (tether.TRPO, {"max_kl": 0.5, "gae_lambda": 0}),
        (tether.PPO, {"optimiser": "rmsprop", "learning_rate": 0, "gae_lambda": 0}),
        (
            tether.ReplayTRPO,
            {"critic_learning_rate": 0, "target_rate": 1, "return_steps": 7},
        ),
    ],
)
def test_a_value_that_was_given_wins_even_if_it_is_zero(kind, given):
    # A short run under a limit, where PPO would choose a rate of its own.
    parts = {"options": Options(steps=5000), "limits": (tether.Limit("push", 1, "action[0]"),)}
    plan = resolved(kind(**given), dials(1), network=tether.Network(initial_spread=1.25), **parts)
    assert {key: getattr(plan.algorithm, key) for key in given} == given and plan.network.initial_spread == 1.25


@pytest.mark.parametrize(
    ("kind", "rising", "falling"),
    [(tether.TRPO, ["max_kl"], ["initial_spread"]), (tether.ReplayTRPO, [], ["initial_spread"])],
)
def test_defaults_move_one_way_as_an_action_gains_entries_and_then_level_off(kind, rising, falling):
    plans = [resolved(kind(), dials(entries)) for entries in (1, 2, 4, 8, 16, 200, 400)]
    for key in rising + falling:
        values = [(vars(plan.algorithm) | vars(plan.network))[key] for plan in plans]
        assert values == sorted(values, reverse=key in falling) and values[0] != values[-2] == values[-1], key


def test_a_length_of_returns_that_was_given_holds_from_the_start():
    plans = (resolved(tether.ReplayTRPO(**given), dials(2)) for given in ({}, {"return_steps": 1}))
    assert [plan.algorithm.early_return_steps for plan in plans] == [8, 1]


def test_a_small_budget_buys_more_work_from_each_step_and_a_large_batch_no_less():
    def work(steps, **options):
        plan = resolved(tether.ReplayTRPO(), dials(2), options=Options(steps=steps, **options))
        assert plan.algorithm.random_steps <= steps / 10
        return plan.algorithm.rounds / (plan.algorithm.rollout * plan.options.envs)

    assert [128 * work(steps) for steps in (1000, 15_625, 125_000, 10**6, 8 * 10**6)] == [10, 4, 2, 1, 0.5]
    assert work(10**6, envs=512) == work(10**6)


@pytest.mark.parametrize("kind", [tether.PPO, tether.TRPO])
def test_advantages_look_further_ahead_among_choices_than_among_dials(kind):
    choosing, dialling = (resolved(kind(), actions).algorithm for actions in (spaces.Discrete(3), dials(3)))
    assert choosing.gae_lambda > dialling.gae_lambda


def test_ppo_takes_soap_only_for_choices_made_from_vectors():
    choice, picture = spaces.Discrete(3), spaces.Box(0, 255, (16, 16, 3), np.uint8)
    pairs = (choice, dials(3)), (dials(1), dials(3)), (choice, choice), (choice, picture)
    assert [resolved(tether.PPO(), *pair).algorithm.optimiser == "soap" for pair in pairs] == [True] + [False] * 3


def test_no_rate_is_made_up_for_an_optax_transformation():
    rule = tether.ReplayTRPO(critic_optimiser=optax.sgd(0.1))
    settled = resolved(rule, dials(1)).algorithm
    assert settled.critic_learning_rate is None
    assert resolved(tether.PPO(optimiser=optax.sgd(0.1)), dials(1)).algorithm.learning_rate is None


@pytest.mark.parametrize(("sample", "correlated"), [(None, True), (True, False)])
def test_a_policy_that_samples_is_steered_with_the_fresh_noise_that_it_ships_with(sample, correlated):
    parts = {"options": Options(sample=sample), "limits": (tether.Limit("push", 1, "action[0]"),)}
    assert bool(resolved(tether.ReplayTRPO(), dials(1), **parts).algorithm.noise_correlation) == correlated


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_any_optax_transformation_may_be_the_optimiser(name):
    rule = dataclasses.replace(ALGORITHMS[name](rollout=16), optimiser=optax.set_to_zero())
    still = quick(Drift, rule)
    assert max(line["kl"] for line in still.metrics) < 1e-10
    with pytest.raises(tether.TetherError, match="leave learning_rate out"):
        ALGORITHMS[name](optimiser=optax.sgd(0.1), learning_rate=0.5)


def trace(rule, env):
    problem = Problem(describe(env.observation_space, env.action_space), SMALL, 1, 4, 16)
    state, rollout = rule.init(np.random.default_rng(0), problem), setting(env, tether.PPO(rollout=16))[1]
    jax.eval_shape(rule.update, state, rollout, jax.random.key(0), Objective.create(), np.float32(0.5))


@every_rule
@pytest.mark.slow
def test_no_setting_is_accepted_and_ignored(name):
    """Each setting is read while the update is traced or its state is made; other tests check what it does."""
    read = set()

    class Watched(ALGORITHMS[name]):
        def __getattribute__(self, attribute):
            # Settling the defaults reads settings too, but is no use of them.
            if sys._getframe(1).f_globals["__name__"] != settings.__name__:
                read.add(attribute)
            return super().__getattribute__(attribute)

    for env in (Drift, Bandit)[: 1 + (name == "replay-trpo")]:
        rule = object.__new__(Watched)
        described = describe(env.observation_space, env.action_space)
        vars(rule).update(vars(settings.with_automatic_values(brisk(name), settings.Sizes(described))))
        trace(rule, env)
    assert set(settings.fields(ALGORITHMS[name])) - read == {"rollout"}
