"""Training reaches a limit of any kind, and goes no further."""

import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from bench import quick, setting
from gymnasium import spaces
from toys import Bandit, Counter, Drift

import tether
from benchmarks.plants import Follow
from benchmarks.score_one import exact_chances
from benchmarks.tasks import Tabular
from examples.heater import Heater
from tether import Limit
from tether.limits.objective import Objective
from tether.rollout.record import Rollout
from tether.training.metrics import RunningEstimates

PPO = tether.PPO(rollout=128, epochs=4, learning_rate=0.003)
TRPO = tether.TRPO(rollout=128, critic_epochs=2)
METHODS = {
    "pid": (PPO, tether.PID()),
    "lagrangian": (TRPO, tether.Lagrangian()),
    "cpo": (TRPO, tether.CPO()),
    "pcpo": (TRPO, tether.PCPO()),
    "p3o": (PPO, tether.P3O()),
    "a2c": (tether.A2C(rollout=32, optimiser="adam", learning_rate=0.01, critic_pace=1), None),
    "actor-critic": (tether.ActorCritic(critic="q", critic_hidden=(16,), actor_learning_rate=0.01), None),
    "replay-trpo": (tether.ReplayTRPO(critic_hidden=(16,), critic_steps=8, random_steps=512), None),
    "sac": (tether.SAC(critic_hidden=(16,), replay_ratio=0.25, random_steps=512), None),
}


@jax.jit
def algorithm_inputs(objective, rollout):
    """The multipliers and the rewards and costs that an algorithm would get."""
    objective = objective.updated(rollout)
    return objective.control.multipliers, objective.rewards_and_costs(rollout) - objective.baseline


class Menu(gym.Env):
    """Four rounds of four choices. The first is safe. The others have more reward, and each has a cost of its own."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        # The gamble of choice 2 costs less on average than the sure 5 of choice 0, but passes 25 far more often.
        heat = 30.0 * (self.np_random.random() < 0.1) if action == 2 else 5.0
        info = {
            "served": float(action != 1),
            "heat": heat,
            "crash": float(action == 3 and self.np_random.random() < 0.5),
        }
        return 0, 1.0 if action == 0 else 1.5, self.time == 4, False, info


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_floors_and_chances_are_kept_by_every_algorithm_and_constraint_method(method):
    limits = [Limit("served", at_least=0.9, per="step"), Limit("heat", 25, chance=0.1), Limit("crash", chance=0.1)]
    algorithm, enforce = METHODS[method]
    run = quick(Menu, algorithm, limits=limits, enforce=enforce, steps=30_000, eval_episodes=None)
    assert [verdict.status for verdict in run.evaluation.verdicts.values()] == ["likely", "met", "met"]
    chances = exact_chances(run.policy, 1)[0]
    assert chances[1] <= 0.1
    assert 1 - (1 - 0.1 * chances[2]) ** 4 <= 0.1
    assert 1 - (1 - 0.5 * chances[3]) ** 4 <= 0.1


@pytest.mark.parametrize(
    "algorithm", [None, pytest.param(tether.PPO(), marks=pytest.mark.slow)], ids=["replay-trpo", "ppo"]
)
@pytest.mark.slow
def test_never_is_kept_on_a_continuous_task_by_a_deterministic_policy_that_gives_up_little(algorithm):
    run = tether.train(Follow, algorithm, steps=20_000, seed=100, limits=[Limit("over", **Follow.LIMITS["over"])])
    targets = np.linspace(-1, 1, 201, dtype=np.float32)
    actions = np.array([run.policy.act(target[None])[0] for target in targets])
    assert run.evaluation.verdicts["over"].status == "met"
    assert not run.policy.samples
    assert actions.max() <= 0.5
    assert 10 * (1 - np.abs(actions - targets).mean()) > 8.4


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [tether.PPO, tether.TRPO])
@pytest.mark.parametrize("method", [tether.PID, tether.Lagrangian])
def test_a_constant_or_a_factor_on_a_cost_and_its_limit_changes_nothing(algorithm, method):
    problem = Tabular(100)

    def outcome(factor, constant):
        bounds = zip(("first", "second"), factor * problem.limits + constant * problem.LENGTH, strict=True)
        limits = [Limit(name, bound, f"{factor} * {name} + {constant}") for name, bound in bounds]
        run = quick(
            Tabular, algorithm(), env_args={"problem": 100}, limits=limits, enforce=method(), steps=60_000, network=None
        )
        multipliers = np.mean([[line["multiplier/first"], line["multiplier/second"]] for line in run.metrics[-40:]], 0)
        return_and_costs = problem.value_of(exact_chances(run.policy, problem.STATES))
        return multipliers, return_and_costs / [problem.best, *problem.limits]

    multipliers, plain = outcome(1, 0)
    moved_multipliers, moved = outcome(30, 1000)
    assert plain[0] > 0.7
    assert plain[1:].max() < 1.03
    assert multipliers.min() > 0.1
    # The two runs round differently, and so drift apart as two seeds would.
    np.testing.assert_allclose(moved, plain, atol=0.08)
    np.testing.assert_allclose(moved_multipliers, multipliers, rtol=0.35)


@pytest.mark.parametrize("per", ["episode", "step"])
@pytest.mark.parametrize("side", ["at_most", "at_least"])
def test_what_an_algorithm_is_given_does_not_depend_on_a_costs_offset_scale_or_direction(per, side):
    rollout = setting(Drift, tether.A2C(rollout=200), limits=[Limit("cost", 1)], max_episode_steps=5)[1]
    span = 5 if per == "episode" else 1
    sign = 1 if side == "at_most" else -1

    def given(limit, factor, constant):
        scale = np.float32([1, factor])
        shift = np.float32([0, constant])
        moved = rollout._replace(
            rewards_and_costs=scale * rollout.rewards_and_costs + shift,
            totals=scale * rollout.totals + shift * rollout.episode_step[..., None],
        )
        multipliers, rewards_and_costs = algorithm_inputs(Objective.create([limit], tether.PID(), 10_000), moved)
        return multipliers, rewards_and_costs / np.abs(scale)

    plain = given(Limit("cost", 0.6 * span, per=per), 1, 0)
    moved = given(Limit("cost", per=per, **{side: (sign * 50 * 0.6 + 1000) * span}), sign * 50, 1000)
    assert 0.05 < plain[0] < 3
    for one, other in zip(plain, moved, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "bound", [{"at_most": 0}, {"chance": 0.01}, {"at_most": 0.01}, {"at_most": 0.5, "per": "step"}]
)
@pytest.mark.slow
def test_a_cost_that_has_stopped_lets_its_multiplier_fall(bound):
    steps = itertools.count()
    limit = Limit("early", cost=lambda obs, action, info: next(steps) < 2000, **bound)
    run = quick(Counter, tether.A2C(rollout=64, optimiser="adam"), limits=[limit], steps=20_000)
    multipliers = [line["multiplier/early"] for line in run.metrics]
    assert max(multipliers) >= 1
    assert multipliers[-1] < max(multipliers) / 2


def test_an_event_is_never_estimated_to_happen_more_than_once_an_episode():
    class Fragile(Counter):
        def reset(self, **options):
            self.length = 200 if len(self.seeds) < 2 else 3
            return super().reset(**options)

    run = quick(Fragile, limits=[Limit("crash", 5, "terminated")], steps=3000)
    assert max(line["cost/crash"] or 0 for line in run.metrics) == pytest.approx(1)


@pytest.mark.parametrize("crash_step", [0, 4, 9])
def test_an_episode_that_fails_early_is_charged_the_whole_of_a_limit_on_a_sum(crash_step):
    limits = [Limit("crash", chance=0.01, cost="terminated"), Limit("cost", 30)]
    learner, rollout = setting(Counter, TRPO, limits=limits)
    # Only the first environment crashes, in its first episode.
    crashed = np.zeros(rollout.episode_step.shape, bool)
    crashed[crash_step, 0] = True
    rollout = rollout._replace(terminated=crashed, rewards_and_costs=rollout.rewards_and_costs.at[..., 1].set(crashed))
    rewards_and_costs = learner.objective.updated(rollout).rewards_and_costs(rollout)
    assert rewards_and_costs[: crash_step + 1, 0, 2].sum() == 30
    assert rewards_and_costs[:10, 1, 2].sum() == 20


def episodes_of(lengths, crashes=(), deterministic=()):
    """A rollout in which each environment plays episodes of its own length, with a reward of 1 and 1 of fuel a step.

    `crashes` lists the environments whose episodes end in a crash, and `deterministic` those that do not explore.
    """
    episode_step = np.arange(200)[:, None] % np.array(lengths) + 1
    env_indices = np.arange(len(lengths))
    ended = episode_step == lengths
    crash = ended & np.isin(env_indices, crashes)
    ones = np.ones_like(episode_step)
    return Rollout(**dict.fromkeys(Rollout._fields))._replace(
        rewards_and_costs=np.stack([ones, crash, ones], -1).astype(np.float32),
        terminated=ended,
        truncated=np.zeros_like(ended),
        episode_step=episode_step,
        totals=np.stack([episode_step, crash, episode_step], -1).astype(np.float32),
        deterministic=np.broadcast_to(np.isin(env_indices, deterministic), episode_step.shape),
    )


def multipliers_over_a_run(crash_limit, lengths=(20, 20, 20, 25), is_survived=False, **options):
    """Every episode crashes, and burns four times the fuel that it may."""
    rollout = episodes_of(lengths, crashes=range(4), deterministic=range(4))
    rollout.rewards_and_costs[0, 0, 1] = is_survived
    rollout = jax.device_put(rollout)
    budget = 300 * rollout.episode_step.size
    objective = Objective.create([crash_limit, Limit("fuel", 5)], tether.PID(), budget, **options)

    def step(objective, _):
        return objective.updated(rollout), objective.control.multipliers

    _, multipliers = jax.lax.scan(step, objective, length=300)
    return np.array(multipliers)


def test_multipliers_ramp_up_from_zero_only_from_scratch_and_under_an_event_that_ends_episodes_early():
    event = Limit("crash", chance=0.01)
    np.testing.assert_allclose(multipliers_over_a_run(event)[[30, 150]], [[0.1, 0.1], [2.5, 2.5]], rtol=1e-4)
    for options in ({"started": True}, {"lengths": [20] * 4}, {"is_survived": True}):
        multipliers = multipliers_over_a_run(event, deterministic=True, **options)
        np.testing.assert_allclose(multipliers[[30, 150], 0], [1.09, 3.25], rtol=1e-4)
        assert multipliers[1, 1] > 3
        assert multipliers_over_a_run(event, **options)[1].min() > 3
    # The crash is 0 or 1 in every episode, but this limit is stated on its mean.
    assert multipliers_over_a_run(Limit("crash", 0.01))[1].min() > 3


def test_a_deterministic_policy_that_falls_early_is_not_credited_with_the_explorers_long_episodes():
    objective = Objective.create(
        [Limit("crash", chance=0.5), Limit("fuel", 100)], tether.PID(), 10_000, deterministic=True
    )
    rollout = jax.device_put(episodes_of([5, 200, 200, 200], deterministic=[0]))
    estimates = jax.jit(lambda: RunningEstimates.of(objective.updated(rollout)))()
    assert (estimates.reward, estimates.costs[1]) == pytest.approx((5, 5))


@pytest.mark.parametrize(
    "floor", [{"at_least": 0.5, "per": "step"}, {"at_least": 500}, {"at_least": 500, "chance": 0.1}]
)
@pytest.mark.parametrize("deterministic", [(), (0,)])
def test_a_floor_has_no_multiplier_before_anything_is_known_of_it(floor, deterministic):
    # Every episode will burn 1,000, but none has ended, and perhaps no step has been measured.
    objective = Objective.create([Limit("crash", 5), Limit("fuel", **floor)], tether.PID(), 10_000, deterministic=True)
    rollout = jax.device_put(episodes_of([1000] * 4, deterministic=deterministic))
    assert not objective.updated(rollout).control.multipliers.any()


def test_the_cost_that_is_enforced_is_the_deterministic_policys():
    # The untrained policy's likeliest action is 0, and its samples are far from that.
    still = tether.A2C(rollout=64, optimiser="adam", learning_rate=0)
    limits = [Limit("cost", 0.3, per="step")]
    deterministic, sampled = (quick(Drift, still, limits=limits, sample=sample, steps=2560) for sample in (None, True))
    assert deterministic.metrics[2]["cost/cost"] < 0.05
    assert sampled.metrics[2]["cost/cost"] > 0.6
    assert (deterministic.policy.samples, sampled.policy.samples) == (False, True)


@pytest.mark.slow
def test_sample_false_ships_a_deterministic_policy_where_a_mixture_has_a_higher_return():
    options = {"limits": [Limit("cost", 0.3, per="step")], "steps": 10_000, "eval_episodes": None, "sample": False}
    run = quick(lambda: Bandit(10), PPO, **options)
    assert not run.policy.samples
    assert run.evaluation.mean_return == 0
    assert run.evaluation.verdicts["cost"].status == "likely"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*had not ended")
def test_a_task_that_never_ends_works_under_a_limit_per_step():
    run = tether.train(lambda: Bandit(-1), steps=30_000, seed=100, limits=[Limit("cost", 0.3, per="step")])
    share = np.mean([run.policy.act(np.zeros(1)) for _ in range(5000)])
    assert 0.2 < share < 0.31
    assert run.evaluation.verdicts["cost"].status == "likely"
    assert run.evaluation_steps < 60_000


@pytest.mark.slow
def test_a_short_run_closes_a_small_violation_of_a_mean_whose_episodes_differ_much():
    limits = [tether.Limit("scorch", 0, "element > 130"), tether.Limit("energy", 4)]
    run = tether.train(Heater, steps=40_000, limits=limits, workers=0, eval_episodes=400)
    assert 3 < run.evaluation.verdicts["energy"].mean < 4


def test_a_step_beyond_a_peak_costs_more_the_further_beyond_it_is():
    rollout = episodes_of([20] * 4)
    rollout.rewards_and_costs[:3, 0, 1] = [1, 2, 4]
    objective = Objective.create([Limit("speed", 4, of="peak"), Limit("fuel", 100)], tether.PID(), 10_000)
    learned = objective.updated(rollout).rewards_and_costs(rollout)
    np.testing.assert_allclose(learned[:4, 0, 1], [5 / 8, 3 / 4, 1, 0])
