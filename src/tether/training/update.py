"""One update of a run: the pure function that learns from a rollout, and is compiled to run on the devices.

The learner is the algorithm's state with the cost estimates and the multipliers. The explorer is the behaviour policy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether import phases
from tether.algorithms.contract import Report, RolloutAlgorithm
from tether.compiling import Compiled
from tether.limits.estimate import Estimate
from tether.parallel_update import ParallelUpdate
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.guard import CHARGE
from tether.rollout.record import PerEnv, Rollout, shared_arrays
from tether.training.metrics import EpisodeTotals, RunningEstimates
from tether.training.setup import Setup, require_update_memory
from tether.training.state import Learner, State, with_controller
from tether.training.warm_start import UpdateAdjustment


class UpdateSummary(NamedTuple):
    """The few numbers that are fetched from the devices after an update."""

    report: Report
    episode_totals: EpisodeTotals
    estimates: RunningEstimates
    is_finite: Array  # False if the update made the weights NaN or infinite
    observed_range: Array  # the lowest and the highest value of each of the observation's real numbers
    guard_share: Array | None  # of the rollout's steps in which the guard acted


# `update`, compiled for one algorithm. It takes the arguments after `algorithm`.
CompiledUpdate = Callable[..., tuple[Learner, Explorer, UpdateSummary]]


def update(
    algorithm: RolloutAlgorithm,
    learner: Learner,
    rollout: Rollout,
    seed: Array,
    progress: Array,
    adjustment: UpdateAdjustment | None = None,
) -> tuple[Learner, Explorer, UpdateSummary]:
    """Update the cost estimates and the multipliers on a rollout, and then run the algorithm's own update.

    `progress` is the fraction of the run's steps that came before the rollout. Only a warm start has an `adjustment`.
    The explorer is returned separately too, so that it stays valid when the next update writes over the learner.
    """
    objective = learner.objective.updated(rollout)

    old_controller = learner.algorithm_state.explorer.controller
    observation, next_observation, memory = old_controller.network_inputs(
        rollout.observation, rollout.next_observation, rollout.memory, rollout.action, rollout.applied_action
    )
    rewards_and_costs = objective.rewards_and_costs(rollout)
    guard_share = None
    if old_controller.guard:
        guard_acted = old_controller.guard.acts(rollout.observation, rollout.memory)[..., 0]
        rewards_and_costs = rewards_and_costs.at[..., 0].add(-_charge(objective.estimator.estimate) * guard_acted)
        guard_share = guard_acted.mean()
    training_rollout = rollout._replace(
        observation=observation,
        next_observation=next_observation,
        memory=memory,
        rewards_and_costs=rewards_and_costs,
    )
    training_objective = dataclasses.replace(objective, update_limits=adjustment.update_limits if adjustment else None)
    algorithm_state, report = algorithm.update(
        learner.algorithm_state, training_rollout, jax.random.key(seed), training_objective, progress
    )
    learner = Learner(algorithm_state=algorithm_state, objective=objective)
    if adjustment is not None:
        learner = with_controller(learner, adjustment.apply(old_controller, algorithm_state.explorer.controller))

    explorer = learner.algorithm_state.explorer
    is_finite = _has_finite_weights(learner.algorithm_state)
    summary = UpdateSummary(
        report=report,
        episode_totals=EpisodeTotals.of(rollout, objective.estimator.limits),
        estimates=RunningEstimates.of(objective),
        is_finite=is_finite,
        observed_range=_observed_range(old_controller, rollout),
        guard_share=guard_share,
    )
    return learner, explorer, summary


def _charge(estimate: Estimate) -> Array:
    """What a step costs the policy if its guard acts. The unit is the reward's spread, or its size if it has none."""
    spread = jnp.sqrt(estimate.step_variance[0])
    return CHARGE * jnp.where(spread > 0, spread, jnp.abs(estimate.rate[0]))


def _observed_range(controller: Controller, rollout: Rollout) -> Array:
    pairs = zip(controller.visible_leaves, rollout.observation.parts, strict=True)
    boxes = [part.reshape(*part.shape[:2], -1) for leaf, part in pairs if leaf and leaf.kind == "box"]
    vectors = jnp.concatenate([jnp.zeros((*rollout.episode_step.shape, 0)), *boxes], -1)
    return jnp.stack([vectors.min((0, 1)), vectors.max((0, 1))])


def _has_finite_weights(algorithm_state: Any) -> Array:
    """The explorer must be finite. The rest of an algorithm's state may use an infinity on purpose, but never a NaN."""
    policy_is_finite = jnp.isfinite(sum(array.sum() for array in jax.tree.leaves(algorithm_state.explorer)))
    has_nan = jnp.stack([jnp.isnan(array).any() for array in shared_arrays(algorithm_state)]).any()
    return policy_is_finite & ~has_nan


@phases.during("compiling")
def compile_update(setup: Setup, example: State) -> CompiledUpdate:
    """Compile `update` for states like the `example`, which must be on the devices."""
    placement = setup.placement
    function = functools.partial(update, cast(RolloutAlgorithm, setup.plan.algorithm))
    rollout_shapes = placement.described(PerEnv(setup.rollout)).value
    adjustment = example.start.adjustment_at(steps=0) if example.start else None
    arguments = (example.learner, rollout_shapes, np.int32(0), np.float32(0), adjustment)
    if len(placement.devices) == 1 and placement.local_device.platform == "cpu":
        compiled: Any = ParallelUpdate(function, arguments, placement.whole, small=not placement.large)
    else:
        result_shardings = (placement.shardings(example.learner), placement.whole, placement.whole)
        compiled = Compiled(function, donate_argnums=0, out_shardings=result_shardings).prepare(*arguments)
    require_update_memory(setup.plan, compiled)
    return compiled
