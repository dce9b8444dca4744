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
from tether.algorithms.catalogue import RULES
from tether.algorithms.rule import Problem
from tether.envs.describe import describe
from tether.limits.objective import Objective
from tether.training.plan import Plan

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
    },
}
every_rule = pytest.mark.parametrize("name", RULES)


def brisk(name, **changes):
    return RULES[name](**{"rollout": 16, **BRISK[name], **changes})


@functools.cache
def drifting(name, seed=0, **arguments):
    return quick(Drift, brisk(name), env_args=arguments, steps=4000, seed=seed, eval_episodes=30)


@every_rule
def test_it_learns_to_steer_and_reports_plain_numbers(name):
    run = drifting(name)
    # Standing still earns about -1.3 a step, and heading straight home about -0.2.
    assert run.evaluation.returns.sum() / run.evaluation.steps > -0.6
    assert json.loads(json.dumps(run.metrics, allow_nan=False)) == run.metrics
    assert [line["steps"] for line in run.metrics] == list(range(64, 4000, 64)) and run.steps == 3968


@every_rule
def test_a_seed_decides_the_weights(name):
    first, again, other = drifting(name), drifting(name, scale=1.0), drifting(name, seed=1)
    np.testing.assert_array_equal(flat(first.policy.controller), flat(again.policy.controller))
    assert (flat(first.policy.controller) != flat(other.policy.controller)).any()


@every_rule
@pytest.mark.parametrize("arguments", [{"scale": 1000.0, "offset": 1000.0}, {"scale": 0.001}])
def test_the_scale_of_rewards_and_observations_does_not_matter(name, arguments):
    evaluation = drifting(name, **arguments).evaluation
    assert evaluation.returns.sum() / evaluation.steps / arguments["scale"] > -0.6


@pytest.mark.parametrize("name", [name for name in RULES if name != "npg"])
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


def trace(rule, env):
    problem = Problem(describe(env.observation_space, env.action_space), SMALL, 1, 4, 16)
    state, rollout = rule.init(np.random.default_rng(0), problem), setting(env, tether.PPO(rollout=16))[1]
    jax.eval_shape(rule.update, state, rollout, jax.random.key(0), Objective.create(), np.float32(0.5))


@every_rule
def test_no_setting_is_accepted_and_ignored(name):
    """Each setting is read while the update is traced or its state is made; other tests check what it does."""
    read = set()

    class Watched(RULES[name]):
        def __getattribute__(self, attribute):
            # Settling the defaults reads settings too, but is no use of them.
            if sys._getframe(1).f_globals["__name__"] != settings.__name__:
                read.add(attribute)
            return super().__getattribute__(attribute)

    for env in (Drift, Bandit)[: 1 + (name == "replay-trpo")]:
        rule = object.__new__(Watched)
        described = describe(env.observation_space, env.action_space)
        vars(rule).update(vars(settings.settled(brisk(name), described)))
        trace(rule, env)
    assert set(settings.fields(RULES[name])) - read == {"rollout"}


@pytest.mark.parametrize(
    ("actions", "rule", "expected"),
    [
        (spaces.Box(-1, 1), tether.TRPO(), (0.01, 0.9, 0.6)),
        (spaces.Box(-1, 1, (16,)), tether.TRPO(), (0.03, 0.9, 0.25)),
        (spaces.Discrete(3), tether.TRPO(), (0.03, 0.98, 0.6)),
        (spaces.Box(-1, 1, (12,)), tether.NPG(), (0.03, 0.9, 0.29)),
        (spaces.Box(-1, 1, (16,)), tether.TRPO(max_kl=0.5, gae_lambda=0), (0.5, 0, 0.25)),
    ],
)
def test_settings_left_to_depend_on_the_actions_are_settled_in_the_plan(actions, rule, expected):
    plan = Plan(lambda: Anything(action_space=actions), rule)
    plan = plan.resolved(plan.environment())
    assert (plan.algorithm.max_kl, plan.algorithm.gae_lambda, plan.network.initial_spread) == expected


@pytest.mark.parametrize(
    ("observations", "actions", "given", "expected"),
    [
        (spaces.Box(-1, 1, (3,)), spaces.Discrete(3), {}, "soap"),
        (spaces.Box(-1, 1, (3,)), spaces.Discrete(3), {"optimiser": "adam"}, "adam"),
        (spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1), {"learning_rate": 0.01}, "adam"),
        (spaces.Discrete(5), spaces.Discrete(3), {}, "adam"),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(3), {}, "adam"),
    ],
)
def test_ppos_optimiser_follows_the_spaces(observations, actions, given, expected):
    plan = Plan(lambda: Anything(observation_space=observations, action_space=actions), tether.PPO(**given))
    assert plan.resolved(plan.environment()).algorithm.optimiser == expected


@pytest.mark.parametrize(
    ("entries", "given", "expected"),
    [
        (1, {}, (0.002, 0.6, 3, "target", 0.6)),
        (6, {}, (0.001, 0.3, 3, "target", 0.6)),
        (17, {}, (0.001, 0.2, 1, "critic", 0.2)),
        (1, {"critic_learning_rate": 0, "target_rate": 1}, (0, 1, 3, "target", 0.6)),
        (1, {"critic_optimiser": optax.sgd(0.1)}, (None, 0.6, 3, "target", 0.6)),
    ],
)
def test_replay_trpos_defaults_follow_the_actions_entries(entries, given, expected):
    plan = Plan(lambda: Anything(action_space=spaces.Box(-1, 1, (entries,))), tether.ReplayTRPO(**given))
    plan = plan.resolved(plan.environment())
    rule, spread = plan.algorithm, plan.network.initial_spread
    assert (rule.critic_learning_rate, rule.target_rate, rule.return_steps, rule.actor_follows, spread) == expected


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_any_optax_transformation_may_be_the_optimiser(name):
    rule = dataclasses.replace(RULES[name](rollout=16), optimiser=optax.set_to_zero())
    still = quick(Drift, rule)
    assert max(line["kl"] for line in still.metrics) < 1e-10
    with pytest.raises(tether.TetherError, match="leave learning_rate out"):
        RULES[name](optimiser=optax.sgd(0.1), learning_rate=0.5)
