"""The one step of every run: collect a rollout, and update on it."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms.contract import Algorithm
from tether.compiling import Compiled
from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.limits import overspending
from tether.parallel_update import ParallelUpdate
from tether.rollout.collector import Collector, CollectorOptions
from tether.rollout.compiled_collector import CompiledCollector
from tether.rollout.host_collector import HostCollector
from tether.rollout.record import PerEnv, Rollout, shared_arrays
from tether.training import candidates, metrics
from tether.training.setup import Setup, require_working_room
from tether.training.state import Learner, Progress, State, with_controller
from tether.training.warm_start import UpdateAdjustment, UpdateOutcome

# Gives the next state and its metrics. There are none if the budget has no room for a batch, or `stop` said so.
Step = Callable[[State, Callable[[], bool]], tuple[State, dict[str, Any] | None]]
# `update`, compiled for one rule.
Update = Callable[..., tuple[Learner, Any, Any]]


def update(
    rule: Algorithm,
    learner: Learner,
    rollout: Rollout,
    seed: Array,
    progress: Array,
    move: UpdateAdjustment | None = None,
) -> tuple[Learner, Any, Any]:
    """The next learner, a copy of its explorer, and the few numbers that the host needs."""
    objective = learner.objective.updated(
        rollout._replace(deterministic=rollout.deterministic | move.guarded) if move else rollout
    )
    observation, next_observation, memory = learner.algorithm_state.explorer.controller.network_inputs(
        rollout.observation, rollout.next_observation, rollout.memory
    )
    learned = rollout._replace(
        observation=observation,
        next_observation=next_observation,
        memory=memory,
        rewards_and_costs=objective.estimator.rewards_and_costs(rollout),
    )
    asked = dataclasses.replace(objective, update_limits=move.update_limits if move else None)
    state, report = rule.update(learner.algorithm_state, learned, jax.random.key(seed), asked, progress)
    if move:
        controller = move.made(learner.algorithm_state.explorer.controller, state.explorer.controller)
        state = with_controller(Learner(state, objective), controller).algorithm_state
    # An infinity may have a meaning in a rule's own state, but not in what acts.
    sound = jnp.isfinite(sum(array.sum() for array in jax.tree.leaves(state.explorer)))
    sound &= ~jnp.stack([jnp.isnan(array).any() for array in shared_arrays(state)]).any()
    spread = state.explorer.controller.actor.std.max(initial=0)
    figures = (
        report,
        metrics.EpisodeTotals.of(rollout, objective.estimator.limits),
        metrics.RunningEstimates.of(objective),
        spread,
        sound,
    )
    return Learner(state, objective), state.explorer, figures


def on_devices(setup: Setup, state: State) -> State:
    put = setup.placement.put
    return state._replace(learner=put(state.learner), explorer=put(jax.tree.map(np.array, state.explorer)))


def open_collector(setup: Setup, state: State) -> Collector:
    (plan, environment, _, _, placement), options = setup, setup.plan.options
    steps, deterministic = (
        (options.steps - state.progress.steps) // placement.processes,
        plan.enforces_deterministically(environment),
    )
    asked = CollectorOptions(state.explorer, plan.shape, options.seed, deterministic, placement, options.workers, steps)
    if isinstance(environment, JaxEnvironment):
        return CompiledCollector(environment, asked)
    return HostCollector(environment, asked)


def compile_update(setup: Setup, first: State) -> Update:
    """For states like `first`, which is on the devices."""
    plan, placement, function = setup.plan, setup.placement, functools.partial(update, setup.plan.algorithm)
    like = placement.described(PerEnv(setup.rollout)).value
    example = first.learner, like, np.int32(0), np.float32(0), first.start and first.start.move(0)
    if len(placement.devices) == 1 and placement.local_device.platform == "cpu":
        compiled: Any = ParallelUpdate(function, example, placement.whole, small=not placement.large)
    else:
        shardings = placement.shardings(first.learner), placement.whole, placement.whole
        compiled = Compiled(function, donate_argnums=0, out_shardings=shardings).prepare(*example)
    require_working_room(plan, compiled)
    return compiled


def compile_step(setup: Setup, collector: Collector, first: State, compiled: Update | None = None) -> Step:
    """Its clock starts now."""
    plan, placement, started = setup.plan, setup.placement, time.perf_counter() - first.progress.seconds
    budget, batch, compiled = (
        plan.options.steps,
        setup.rollout.episode_step.size,
        compiled or compile_update(setup, first),
    )

    def step(state: State, stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        done = state.progress
        if done.steps + batch > budget:
            return state, None
        assert state.position
        room = (budget - done.steps) // placement.processes
        rollout, steps, position, failures = collector.collect(state.explorer, state.position, done.updates, room, stop)
        steps, failures, abandoned = placement.gather([steps, failures, rollout is None]).sum(0).tolist()
        if abandoned:
            # Steps before a stop will be played again on resuming. Steps at the budget's end are spent.
            spent = 0 if placement.gather([stop()]).any() else steps
            return state._replace(progress=done._replace(steps=done.steps + spent)), None

        collected, seed = time.perf_counter(), np.int32(derive(plan.options.seed, Stream.UPDATES, done.updates))
        move = (start := state.start) and start.move(done.steps + steps)
        learner, explorer, figures = compiled(state.learner, rollout, seed, np.float32(done.steps / budget), move)
        report, tally, standing, spread, sound = placement.get(figures)
        if not sound:
            raise RunFailed(
                f"update {done.updates + 1} made the weights NaN or infinite; the policy before it is kept. "
                "Lower the learning rate, or look for huge rewards or observations."
            )
        kept = state.candidates
        if plan.limits or done.recent:
            kept = candidates.consider(kept, placement.local(state.explorer.controller), standing, done.steps, budget)

        now = time.perf_counter()
        recent = metrics.recent_window(done.recent, tally)
        counts = done.updates + 1, done.steps + steps, now - started, recent, done.failures + failures
        progress = Progress(
            *counts, overspending.add_counts(done.spent, tally.spent), overspending.add_counts(tally.spending)
        )
        if start and move:
            earned = metrics.recent_return(recent)
            news = UpdateOutcome(
                not move.update_limits.stride,
                steps / budget,
                standing,
                tally.spent,
                earned,
                float(spread),
                progress.spent,
            )
            start = start.updated(plan.limits, news)
        line = {
            "version": metrics.VERSION,
            "update": progress.updates,
            "steps": progress.steps,
            "seconds": round(progress.seconds, 4),
            "steps_per_second": round(steps / (progress.seconds - done.seconds), 1),
            "update_seconds": round(now - collected, 5),
            **({"failures": progress.failures} if plan.options.replace_failed else {}),
            **({"stride": round(float(move.update_limits.stride), 4)} if move else {}),
            **metrics.figures(report, tally, recent, standing, plan.limits),
        }
        return State(learner, explorer, position, kept, progress, start), line

    return step


def reached_target(setup: Setup, state: State) -> bool:
    """Only over enough episodes, and only inside the limits."""
    target, (episodes, total) = setup.plan.options.target_return, np.reshape(state.progress.recent, (-1, 2)).sum(0)
    if target is None or episodes < metrics.RECENT_EPISODES or total / episodes < target:
        return False
    return bool(
        (jax.jit(metrics.RunningEstimates.of)(setup.placement.get(state.learner.objective)).violations <= 0).all()
    )
