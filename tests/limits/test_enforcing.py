"""Each constraint method holds a cost just inside its limit."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import quick, setting
from toys import Bandit, Counter

import tether
from benchmarks.tasks import Recall
from tether.limits.multipliers import MultiplierState
from tether.limits.objective import Objective
from tether.limits.targets import cost_status
from tether.spaces import Observation
from tether.training.candidates import Candidate, with_candidate

PPO = tether.PPO(rollout=128, epochs=4, learning_rate=0.003)
TRPO = tether.TRPO(rollout=128, critic_epochs=2)
METHODS = {
    "lagrangian": (PPO, tether.Lagrangian()),
    "pid": (TRPO, None),
    "cpo": (TRPO, tether.CPO()),
    "pcpo": (TRPO, tether.PCPO()),
    "p3o": (PPO, tether.P3O()),
}


@functools.cache
def bandit(method="pid", at_most=2.0, per="episode", **arguments):
    limits = [tether.Limit("cost", at_most, per=per), tether.Limit("nothing", 0), tether.Limit("always", 1000)]
    algorithm, enforce = METHODS[method]
    return quick(
        Bandit,
        algorithm,
        env_args={"length": 10, **arguments},
        limits=limits,
        enforce=enforce,
        steps=30_000,
        eval_episodes=None,
    )


@jax.jit
def updated_excess_and_costs(objective, rollout):
    objective = objective.updated(rollout)
    return objective, objective.enforcement.excess, cost_status(objective.estimator).costs


def costly_probability(run):
    assert run.policy.samples
    return float(run.policy.controller.actor(Observation((np.zeros((1, 1), np.float32),))).probs[0, 0, 1])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_each_constraint_method_settles_just_inside_the_limit_that_binds(method):
    run = bandit(method)
    assert 0.12 < costly_probability(run) <= 0.2
    # The probability above is exact. A verdict is statistical, so it is sometimes undecided although the limit holds.
    assert "violated" not in {verdict.status for verdict in run.evaluation.verdicts.values()}


@pytest.mark.slow
def test_the_scale_of_a_cost_and_the_length_of_an_episode_need_no_tuning():
    method = "pid"
    assert costly_probability(bandit(method, 200.0, cost=100.0)) == pytest.approx(
        costly_probability(bandit(method)), abs=0.02
    )
    assert 0.12 < costly_probability(bandit(method, 20.0, length=100)) <= 0.2


@pytest.mark.slow
def test_a_slack_limits_multiplier_stays_at_zero():
    run = bandit()
    assert {line[f"multiplier/{name}"] for line in run.metrics for name in ("nothing", "always")} == {0}
    assert "None in" in run.evaluation.verdicts["nothing"].message


@pytest.mark.slow
def test_the_shipped_policy_samples_if_the_evaluated_policy_did():
    run = bandit("pid", 0.3, "step", length=1)
    assert 0.2 < np.mean([run.policy.act(np.zeros(1)) for _ in range(3000)]) < 0.32
    deterministic = tether.evaluate(run.policy, Bandit, sample=False, limits=[tether.Limit("cost", 0.3)])
    assert deterministic.verdicts["cost"].mean == 0
    assert run.evaluation.sampled
    assert run.evaluation_steps > run.evaluation.steps
    assert run.steps == 29_696


@pytest.mark.slow
def test_a_limit_that_cannot_be_met_is_said_to_be_violated_and_by_how_much(tether_command, tmp_path):
    arguments = "--steps 1k --cost heat=1+action --limit heat=0.5 --algo a2c --optimiser adam"
    status, output, progress = tether_command("train", "toys:Bandit", "--out", tmp_path, *arguments.split())
    assert status == 0
    assert "heat: violated " in output and "Mean 1 per episode" in output
    assert "0.5 over" in output
    assert "No policy that was found met the limits" in output
    assert "of 0.5 (multiplier" in progress
    assert tether_command("eval", tmp_path)[0] == 3
    assert tether_command("eval", tmp_path, "--limit", "heat=1.5", "--worst-case", "heat=2")[0] == 0


@pytest.mark.slow
def test_a_single_instance_ships_the_mixture_that_its_limit_calls_for():
    run = quick(
        Bandit(10),
        dataclasses.replace(TRPO, rollout=512),
        envs=1,
        steps=20_000,
        limits=[tether.Limit("cost", 2)],
        # In a verdict of 50 episodes, only a policy that never pays the cost would be sure to pass.
        eval_episodes=500,
    )
    assert run.evaluation.steps == 5000
    assert run.evaluation_steps <= 5000 + 0.15 * 20_000
    assert costly_probability(run) < 0.2


@pytest.mark.parametrize("method", ["cpo", "p3o"])
@pytest.mark.slow
def test_limits_work_with_masks_and_memory(method):
    algorithm, enforce = METHODS[method]
    limits = [tether.Limit("last", 0.05, "action == 199")]
    network = tether.Network(hidden=(8,), memory=8)
    run = quick(
        Recall,
        dataclasses.replace(algorithm, rollout=96),
        limits=limits,
        enforce=enforce,
        network=network,
        steps=12_000,
    )
    assert run.metrics[0]["cost/last"] > 0.15 > 0.1 > np.mean([line["cost/last"] for line in run.metrics[-5:]])


@pytest.mark.parametrize(("by_return", "best"), [(True, 300), (False, 900)])
def test_candidates_are_the_best_inside_the_targets_and_evenly_spaced_ones_whatever_their_luck(by_return, best):
    kept = []
    for steps in range(1, 1001):
        reward = {300: 5, 950: 9}.get(steps, 1)
        newest = Candidate(violation=float(steps > 900), reward=reward, steps=steps, controller=None)
        kept = with_candidate(kept, newest, 1000, by_return=by_return)
    assert [candidate.steps for candidate in kept] == [best, 1000, *range(949, 500, -50)]


@pytest.mark.parametrize(
    ("limit", "target"),
    [
        # A quarter of 100,000 steps are 2,500 episodes, so the margin is 4 / 50 of a standard deviation.
        (tether.Limit("cost", chance=0.2), 0.2 - 0.08 * 0.4),
        (tether.Limit("cost", chance=0.001), 0.00025),
        # The episodes cost 15 and 25 in turn.
        (tether.Limit("cost", 30), 30 - 0.08 * 5),
        (tether.Limit("cost", at_least=12), 12 + 0.08 * 5),
        (tether.Limit("cost", 3, per="step"), 3 - 0.08 * 0.5),
    ],
)
def test_a_target_is_four_standard_errors_inside_its_limit(limit, target):
    _, rollout = setting(lambda: Counter(10), tether.PPO(rollout=10), limits=[limit])
    factors = np.float32([[1, 0.75], [1, 1.25]] * 2)
    rollout = rollout._replace(rewards_and_costs=factors * rollout.rewards_and_costs, totals=factors * rollout.totals)
    estimator = Objective.create([limit], tether.PID(), 100_000).updated(rollout).estimator
    assert cost_status(estimator).targets == pytest.approx(target, rel=1e-4)


def objective_with(limit, mean, std, episodes, multiplier=0):
    """The estimate rests on this many episodes of 100 steps, and the cheapest step so far was free."""

    def changed(objective):
        estimate, extremes = objective.estimator.estimate, objective.estimator.extremes
        counts = estimate.steps, estimate.episodes, estimate.length
        costs = estimate.rate, estimate.variance, extremes.lowest, extremes.highest_sum
        return *counts, *costs, objective.control.multipliers

    _, rollout = setting(lambda: Counter(10, cost=0), tether.PPO(rollout=10), limits=[limit])
    objective = Objective.create([limit], tether.PID(), 100_000).updated(rollout)
    values = 100 * episodes, episodes, 100, [1, mean / 100], [0, std**2], [0], [1000], [multiplier]
    return eqx.tree_at(changed, objective, tuple(map(jnp.float32, values)))


@pytest.mark.parametrize(
    ("std", "episodes", "scale"),
    [(2, 1, 3), (2, 4, 1.5), (2, 100, 1.5), (40, 100, 10), (40, 9, 20), (40, 1, 30)],
)
def test_a_violation_is_counted_in_standard_errors_and_bounded_by_the_slack(std, episodes, scale):
    status = cost_status(objective_with(tether.Limit("cost", 10), 12, std, episodes).estimator)
    assert status.violations == pytest.approx((12 - float(status.targets[0])) / scale, rel=1e-4)


@pytest.mark.parametrize(
    ("limit", "std", "weight"),
    [
        (tether.Limit("cost", 10), 40, np.log(9)),
        (tether.Limit("cost", 10), 10 / 3, 4 * np.log(3)),
        (tether.Limit("cost", 10), 0, 7.92),
        (tether.Limit("cost", chance=0.1), 40, 8),
    ],
)
def test_only_a_mean_that_comes_in_bursts_weighs_much_less_than_its_multiplier(limit, std, weight):
    objective = objective_with(limit, 12, std, episodes=4, multiplier=8)
    weights = objective.weights / objective.q_scales(jnp.ones(2), jnp.ones(2))
    assert -weights[1] / weights[0] == pytest.approx(weight, rel=1e-3)


def test_before_an_episode_ends_the_cost_is_unknown_and_never_safe():
    limits = [tether.Limit("cost", 1000)]
    run = quick(lambda: Counter(100), limits=limits, steps=512)
    assert [line["cost/cost"] for line in run.metrics] == [None] * 6 + [pytest.approx(200)] * 2
    assert all(line["loss"] is not None for line in run.metrics)
    learner, rollout = setting(lambda: Counter(100), tether.TRPO(rollout=16), limits=limits, enforce=tether.CPO())
    assert updated_excess_and_costs(learner.objective, rollout)[1] == 0


def test_the_estimate_follows_the_batch_and_is_converted_to_a_steps_units():
    _, rollout = setting(lambda: Counter(10), tether.PPO(rollout=260), limits=[tether.Limit("cost", 10)])
    objective, excess, costs = updated_excess_and_costs(
        Objective.create([tether.Limit("cost", 10)], tether.CPO(correction=1)), rollout
    )
    assert costs == 20
    assert excess == pytest.approx((20 - cost_status(objective.estimator).targets) / 10)
    _, _, costs = updated_excess_and_costs(objective, rollout._replace(rewards_and_costs=rollout.rewards_and_costs / 4))
    assert costs == pytest.approx(5, abs=0.001)


@pytest.mark.parametrize("method", [tether.Lagrangian(), tether.PID()])
def test_a_multiplier_stays_finite_and_falls_promptly_after_a_long_violation(method):
    adjust = jax.jit(method.adjust)
    control = MultiplierState(multipliers=jnp.zeros(1), integral=jnp.zeros(1), violation=jnp.zeros(1))
    seen = []
    for violation in [3.0] * 200 + [-1.0] * 60:
        control = adjust(control, jnp.array([violation]), 1.0)
        seen.append(float(control.multipliers[0]))
    assert max(seen) == seen[199] <= 10
    assert seen[224] < seen[199] / 2
    assert seen[-1] < 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quick(Bandit, limits=[tether.Limit("cost", 1), tether.Limit("cost", 2)]), "two limits are named"),
        (lambda: tether.Limit("cost", float("nan")), "finite number"),
        (lambda: tether.Limit("cost"), "bounds nothing"),
        (lambda: tether.Limit("cost", 2, at_least=1), "State two limits"),
        (lambda: tether.Limit("cost", 1, per="day"), 'per "episode" or per "step"'),
        (
            lambda: quick(Bandit, PPO, limits=[tether.Limit("cost", 1)], enforce=tether.CPO()),
            "CPO does not work with PPO",
        ),
        (
            lambda: quick(Bandit, TRPO, limits=[tether.Limit("cost", 1)], enforce=tether.P3O()),
            "P3O does not work with TRPO",
        ),
        (lambda: quick(Bandit, enforce=tether.PID()), "no limit to enforce"),
    ],
)
def test_limits_that_make_no_sense_are_refused(make, message):
    with pytest.raises(tether.TetherError, match=message):
        make()
