"""What every algorithm must do."""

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
from tether.algorithms import catalogue
from tether.algorithms.contract import Problem
from tether.envs.gymnasium_spaces import describe
from tether.limits.objective import Objective
from tether.training.plan import Options, Plan

# These play episodes of their own and collect no rollouts, so each has its own file of tests.
WITHOUT_ROLLOUTS = (tether.CMAES, tether.ModelGradient)
ALGORITHMS = {name: kind for name, kind in catalogue.ALGORITHMS.items() if kind not in WITHOUT_ROLLOUTS}
FAST_SETTINGS = {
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
every_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


def fast_algorithm(name, **changes):
    return ALGORITHMS[name](**{"rollout": 16, **FAST_SETTINGS[name], **changes})


@functools.cache
def drift_run(name, seed=0, **arguments):
    return quick(Drift, fast_algorithm(name), env_args=arguments, steps=4000, seed=seed, eval_episodes=30)


@every_algorithm
@pytest.mark.slow
def test_each_algorithm_learns_to_return_home_and_reports_plain_numbers(name):
    run = drift_run(name)
    # Standing still has a reward of about -1.3 a step, and heading straight home about -0.2.
    assert run.evaluation.returns.sum() / run.evaluation.steps > -0.6
    assert json.loads(json.dumps(run.metrics, allow_nan=False)) == run.metrics
    assert [line["steps"] for line in run.metrics] == list(range(64, 4000, 64))
    assert run.steps == 3968


@every_algorithm
@pytest.mark.slow
def test_a_seed_decides_the_weights(name):
    first = drift_run(name)
    # The argument changes nothing, but makes this a new run and not the cached one.
    again = drift_run(name, scale=1.0)
    other = drift_run(name, seed=1)
    np.testing.assert_array_equal(flat(first.policy.controller), flat(again.policy.controller))
    assert (flat(first.policy.controller) != flat(other.policy.controller)).any()


@every_algorithm
@pytest.mark.parametrize("arguments", [{"scale": 1000.0, "offset": 1000.0}, {"scale": 0.001}])
@pytest.mark.slow
def test_the_scale_of_rewards_and_observations_does_not_matter(name, arguments):
    evaluation = drift_run(name, **arguments).evaluation
    # Standing still gives about -1.25 a step.
    assert evaluation.returns.sum() / evaluation.steps / arguments["scale"] > -0.7


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "npg"])
@pytest.mark.slow
def test_each_algorithm_takes_nested_observations_masks_and_a_limit_together(name):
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

    run = quick(make, fast_algorithm(name), steps=3000, limits=limits, enforce=tether.PID(kp=3, ki=1))
    assert max(line["multiplier/greed"] for line in run.metrics) > 1
    assert np.mean([line["episode_cost/greed"] for line in run.metrics[-5:]]) < 0.3
    # Always taking 2, the best action inside the limit, has a return of 4. A coin toss between 0 and 2 has 2.
    assert tether.evaluate(run.policy, make, episodes=16, sample=False).mean_return > 3


def continuous_actions(entries):
    return spaces.Box(-1, 1, (entries,))


def resolved(algorithm, actions, observations=None, **parts):
    plan = Plan(lambda: Anything(observations, actions), algorithm, **parts)
    return plan.resolved(plan.environment())


def automatic_settings(record):
    return [name for name, field in settings.fields(record).items() if field.setting.automatic]


@every_algorithm
@pytest.mark.parametrize(
    "actions", [spaces.Discrete(3), continuous_actions(1), continuous_actions(400)], ids=["choice", "one", "many"]
)
def test_a_plan_has_a_value_for_every_automatic_setting(name, actions):
    plan = resolved(ALGORITHMS[name](), actions)
    values = [getattr(part, key) for part in (plan.algorithm, plan.network) for key in automatic_settings(type(part))]
    assert None not in [*values, plan.algorithm.rollout, plan.options.envs]


@pytest.mark.parametrize(
    ("algorithm_type", "given"),
    [
        (tether.TRPO, {"max_kl": 0.5, "gae_lambda": 0}),
        (tether.PPO, {"optimiser": "rmsprop", "learning_rate": 0, "gae_lambda": 0}),
        (
            tether.ReplayTRPO,
            {"critic_learning_rate": 0, "gamma": 0, "return_steps": 7},
        ),
    ],
)
def test_a_value_that_was_given_wins_even_if_it_is_zero(algorithm_type, given):
    # A short run under a limit, where PPO would choose a rate of its own.
    parts = {"options": Options(steps=5000), "limits": (tether.Limit("push", 1, "action[0]"),)}
    plan = resolved(
        algorithm_type(**given), continuous_actions(1), network=tether.Network(initial_spread=1.25), **parts
    )
    assert {key: getattr(plan.algorithm, key) for key in given} == given
    assert plan.network.initial_spread == 1.25


@pytest.mark.parametrize(
    ("algorithm_type", "rising", "falling"),
    [(tether.TRPO, ["max_kl"], ["initial_spread"]), (tether.ReplayTRPO, [], ["initial_spread"])],
)
def test_defaults_move_one_way_as_an_action_gains_entries_and_then_level_off(algorithm_type, rising, falling):
    plans = [resolved(algorithm_type(), continuous_actions(entries)) for entries in (1, 2, 4, 8, 16, 200, 400)]
    for key in rising + falling:
        values = [(vars(plan.algorithm) | vars(plan.network))[key] for plan in plans]
        assert values == sorted(values, reverse=key in falling), key
        assert values[0] != values[-2] == values[-1], key


def test_rounds_per_step_rise_for_a_small_budget_and_do_not_fall_for_a_large_batch():
    def rounds_per_step(steps, **options):
        plan = resolved(tether.ReplayTRPO(), continuous_actions(2), options=Options(steps=steps, **options))
        assert plan.algorithm.random_steps <= steps / 10
        return plan.algorithm.rounds / (plan.algorithm.rollout * plan.options.envs)

    assert [128 * rounds_per_step(steps) for steps in (1000, 15_625, 125_000, 10**6, 8 * 10**6)] == [10, 4, 2, 1, 0.5]
    assert rounds_per_step(10**6, envs=512) == rounds_per_step(10**6)


@pytest.mark.parametrize("algorithm_type", [tether.PPO, tether.TRPO])
def test_advantages_look_further_ahead_for_discrete_actions_than_for_continuous_ones(algorithm_type):
    discrete = resolved(algorithm_type(), spaces.Discrete(3)).algorithm
    continuous = resolved(algorithm_type(), continuous_actions(3)).algorithm
    assert discrete.gae_lambda > continuous.gae_lambda


def test_ppo_takes_soap_only_for_discrete_actions_with_vector_observations():
    discrete = spaces.Discrete(3)
    vector = spaces.Box(-1, 1, (3,))
    picture = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def optimiser(actions, observations):
        return resolved(tether.PPO(), actions, observations).algorithm.optimiser

    assert optimiser(discrete, vector) == "soap"
    assert optimiser(continuous_actions(1), vector) == "adam"
    assert optimiser(discrete, discrete) == "adam"
    assert optimiser(discrete, picture) == "adam"


def test_no_rate_is_made_up_for_an_optax_transformation():
    algorithm = tether.ReplayTRPO(critic_optimiser=optax.sgd(0.1))
    resolved_algorithm = resolved(algorithm, continuous_actions(1)).algorithm
    assert resolved_algorithm.critic_learning_rate is None
    assert resolved(tether.PPO(optimiser=optax.sgd(0.1)), continuous_actions(1)).algorithm.learning_rate is None


@pytest.mark.parametrize(("sample", "correlated"), [(None, True), (True, False)])
def test_limits_on_a_sampling_policy_are_enforced_with_the_uncorrelated_noise_that_it_ships_with(sample, correlated):
    parts = {"options": Options(sample=sample), "limits": (tether.Limit("push", 1, "action[0]"),)}
    assert bool(resolved(tether.ReplayTRPO(), continuous_actions(1), **parts).algorithm.noise_correlation) == correlated


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_any_optax_transformation_may_be_the_optimiser(name):
    algorithm = dataclasses.replace(ALGORITHMS[name](rollout=16), optimiser=optax.set_to_zero())
    still = quick(Drift, algorithm)
    assert max(line["kl"] for line in still.metrics) < 1e-10
    with pytest.raises(tether.TetherError, match="leave learning_rate out"):
        ALGORITHMS[name](optimiser=optax.sgd(0.1), learning_rate=0.5)


def trace(algorithm, env):
    problem = Problem(describe(env.observation_space, env.action_space), SMALL, 1, 4, 16)
    state = algorithm.init(np.random.default_rng(0), problem)
    _, rollout = setting(env, tether.PPO(rollout=16))
    jax.eval_shape(algorithm.update, state, rollout, jax.random.key(0), Objective.create(), np.float32(0.5))


@every_algorithm
@pytest.mark.slow
def test_no_setting_is_accepted_and_ignored(name):
    """Each setting is read while the update is traced or its state is made; other tests check what it does."""
    read = set()

    class Watched(ALGORITHMS[name]):
        def __getattribute__(self, attribute):
            # Resolving the defaults reads settings too, but that does not count as using them.
            if sys._getframe(1).f_globals["__name__"] != settings.__name__:
                read.add(attribute)
            return super().__getattribute__(attribute)

    # ReplayTRPO reads some settings only for continuous actions, and others only for discrete ones.
    # ActorCritic reads some only for one kind of target network.
    cases = {"replay-trpo": [(Drift, {}), (Bandit, {})], "actor-critic": [(Drift, {}), (Drift, {"target": "copy"})]}
    for env, changes in cases.get(name, [(Drift, {})]):
        algorithm = object.__new__(Watched)
        described = describe(env.observation_space, env.action_space)
        resolved = settings.with_automatic_values(fast_algorithm(name, **changes), settings.Sizes(described))
        vars(algorithm).update(vars(resolved))
        trace(algorithm, env)
    assert set(settings.fields(ALGORITHMS[name])) - read == {"rollout"}
