"""The training step, which every run repeats: collect a rollout, and make one update on it.

`update` is the pure part, which is compiled and runs on the devices. `compile_step` wraps it in the part that runs in
plain Python: collecting, counting, keeping good policies as candidates for the final selection, and making the metrics.

The learner is the algorithm's state with the cost estimates and the multipliers. The explorer is the behaviour policy.
A count of `steps` is always of environment steps.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms.contract import Report, RolloutAlgorithm
from tether.compiling import Compiled
from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed
from tether.limits.estimate import Estimate
from tether.limits.overspending import add_counts
from tether.parallel_update import ParallelUpdate
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.guard import CHARGE
from tether.policy.input_range import widened
from tether.rollout.collector import Collector, CollectorOptions
from tether.rollout.compiled_collector import CompiledCollector
from tether.rollout.host_collector import HostCollector
from tether.rollout.record import PerEnv, Rollout, shared_arrays
from tether.training import metrics
from tether.training.candidates import Candidate, with_candidate
from tether.training.metrics import EpisodeTotals, RunningEstimates
from tether.training.plan import Plan
from tether.training.setup import Setup, require_update_memory
from tether.training.state import Learner, Progress, State, with_controller
from tether.training.warm_start import UpdateAdjustment, UpdateOutcome


class UpdateSummary(NamedTuple):
    """The few numbers that are fetched from the devices after an update."""

    report: Report
    episode_totals: EpisodeTotals
    estimates: RunningEstimates
    is_finite: Array  # False if the update made the weights NaN or infinite
    observed_range: Array  # the lowest and the highest value of each of the observation's real numbers
    guard_share: Array | None  # of the rollout's steps in which the guard acted


# Takes a state, and a function that says whether to stop early. Returns the next state and its line of metrics.
# The line is None if the rest of the budget is too small for a batch, or if the step was stopped.
Step = Callable[[State, Callable[[], bool]], tuple[State, dict[str, Any] | None]]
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


def on_devices(setup: Setup, state: State) -> State:
    """Move a state to the run's devices. The explorer is copied first, so that it shares no array with the learner."""
    learner = setup.placement.put(state.learner)
    explorer = setup.placement.put(jax.tree.map(np.array, state.explorer))
    return state._replace(learner=learner, explorer=explorer)


def open_collector(setup: Setup, state: State) -> Collector:
    """Start the parallel environments that collect this process's rollouts. The caller must close the result."""
    plan = setup.plan
    options = CollectorOptions(
        explorer=state.explorer,
        shape=plan.shape,
        seed=plan.options.seed,
        deterministic=plan.enforces_deterministically(setup.environment),
        placement=setup.placement,
        workers=plan.options.workers,
        steps=_steps_left_per_process(setup, state.progress),
    )
    if isinstance(setup.environment, JaxEnvironment):
        return CompiledCollector(setup.environment, options)
    return HostCollector(setup.environment, options)


def _steps_left_per_process(setup: Setup, progress: Progress) -> int:
    return (setup.plan.options.steps - progress.steps) // setup.placement.processes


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


def compile_step(setup: Setup, collector: Collector, first: State, compiled: CompiledUpdate | None = None) -> Step:
    """Build the step of a run that is in the state `first`. The run's clock starts at this call."""
    clock_origin = time.perf_counter() - first.progress.seconds
    compiled_update = compiled or compile_update(setup, first)
    plan = setup.plan
    placement = setup.placement
    budget = plan.options.steps
    batch_steps = setup.rollout.episode_step.size

    def step(state: State, should_stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        before = state.progress
        if before.steps + batch_steps > budget:
            return state, None

        assert state.position
        max_steps = _steps_left_per_process(setup, before)
        collected = collector.collect(state.explorer, state.position, before.updates, max_steps, should_stop)
        # Sum over all processes. If any of them abandoned its rollout, none makes the update.
        own_counts = [collected.steps, collected.failures, collected.rollout is None]
        steps, failures, abandoned_rollouts = placement.gather(own_counts).sum(0).tolist()
        if abandoned_rollouts:
            # After a stop, a resumed run collects these steps again. If the budget ran out, they count as used.
            was_stopped = placement.gather([should_stop()]).any()
            used_steps = 0 if was_stopped else steps
            return state._replace(progress=before._replace(steps=before.steps + used_steps)), None

        update_began = time.perf_counter()
        seed = np.int32(derive_seed(plan.options.seed, Stream.UPDATES, before.updates))
        fraction_done = np.float32(before.steps / budget)
        adjustment = state.start.adjustment_at(before.steps + steps) if state.start else None
        learner, explorer, summary = compiled_update(state.learner, collected.rollout, seed, fraction_done, adjustment)
        summary = placement.get(summary)
        if not summary.is_finite:
            raise RunFailed(
                f"update {before.updates + 1} made the weights NaN or infinite; the policy before it is kept. "
                "Lower the learning rate, or look for huge rewards or observations."
            )
        next_candidates = _next_candidates(setup, state, summary.estimates)
        update_ended = time.perf_counter()

        after = next_progress(before, summary.episode_totals, steps, failures, seconds=update_ended - clock_origin)
        after = after._replace(seen=widened(before.seen, summary.observed_range))
        start = state.start
        if start and adjustment:
            start = start.updated(_outcome(adjustment, summary, after, run_fraction=steps / budget))
        next_state = State(
            learner=learner,
            explorer=explorer,
            position=collected.position,
            candidates=next_candidates,
            progress=after,
            start=start,
        )
        return next_state, _metrics_line(plan, before, next_state, update_ended - update_began, adjustment, summary)

    return step


def _next_candidates(setup: Setup, state: State, estimates: RunningEstimates) -> list[Candidate]:
    """Consider the policy from before the update, because the estimates come from the rollout that it collected."""
    controller = setup.placement.local(state.explorer.controller)
    newest = Candidate.of(controller, estimates, state.progress.steps)
    # A policy whose costs are still unknown must not be taken for a safe one. Without limits, it needs a return.
    is_measured = math.isfinite(newest.violation) and (setup.plan.limits or state.progress.recent)
    if not is_measured:
        return state.candidates
    return with_candidate(state.candidates, newest, setup.plan.options.steps, by_return=True)


def next_progress(before: Progress, totals: EpisodeTotals, steps: int, failures: int, seconds: float) -> Progress:
    return Progress(
        updates=before.updates + 1,
        steps=before.steps + steps,
        seconds=seconds,
        recent=metrics.advance_window(before.recent, totals),
        failures=before.failures + failures,
        spent=add_counts(before.spent, totals.breaches),
        unfinished_breaches=add_counts(totals.unfinished_breaches),
    )


def _outcome(
    adjustment: UpdateAdjustment, summary: UpdateSummary, progress: Progress, run_fraction: float
) -> UpdateOutcome:
    return UpdateOutcome(
        actor_was_frozen=not adjustment.update_limits.step_fraction,
        run_fraction=run_fraction,
        estimates=summary.estimates,
        recent_return=metrics.recent_return(progress.recent),
    )


def timing_metrics(plan: Plan, before: Progress, state: State, update_seconds: float) -> dict[str, Any]:
    """The metrics that every kind of step has. `state` is the state after the step."""
    after = state.progress
    line: dict[str, Any] = {
        "version": metrics.VERSION,
        "update": after.updates,
        "steps": after.steps,
        "seconds": round(after.seconds, 4),
        "steps_per_second": round((after.steps - before.steps) / (after.seconds - before.seconds), 1),
        "update_seconds": round(update_seconds, 5),
    }
    if plan.options.replace_failed:
        line["failures"] = after.failures
    if state.start:
        line["collapses"] = state.start.collapses
    return line


def _metrics_line(
    plan: Plan,
    before: Progress,
    state: State,
    update_seconds: float,
    adjustment: UpdateAdjustment | None,
    summary: UpdateSummary,
) -> dict[str, Any]:
    line = timing_metrics(plan, before, state, update_seconds)
    if summary.guard_share is not None:
        line["guard_share"] = float(summary.guard_share)
    if adjustment is not None:
        # The fraction of the algorithm's change to the actor that the warm start kept.
        line["stride"] = round(float(adjustment.update_limits.step_fraction), 4)
    return line | metrics.learning_metrics(
        summary.report, summary.episode_totals, state.progress.recent, summary.estimates, plan.limits
    )


def reached_target(setup: Setup, state: State) -> bool:
    """Whether the return has reached `target_return` over enough episodes, with no cost past its training target."""
    target_return = setup.plan.options.target_return
    if target_return is None or metrics.count_episodes(state.progress.recent) < metrics.RECENT_EPISODES:
        return False
    recent_return = metrics.recent_return(state.progress.recent)
    if recent_return is None or recent_return < target_return:
        return False
    if setup.plan.plays_own_episodes:
        return state.candidates[0].steps == state.progress.steps and not state.candidates[0].violation
    estimates = jax.jit(RunningEstimates.of)(setup.placement.get(state.learner.objective))
    return bool((estimates.violations <= 0).all())
