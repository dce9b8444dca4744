"""The training step, which every run repeats: collect a rollout, and make one update on it.

This is the part that runs in plain Python: collecting, counting, keeping good policies as candidates for the final
selection, and making the metrics. A count of `steps` is always of environment steps.
"""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed
from tether.limits.overspending import add_counts
from tether.policy.explorers import Explorer
from tether.policy.input_range import widened
from tether.rollout.collector import Collected, Collector, CollectorOptions, Position
from tether.rollout.compiled_collector import CompiledCollector
from tether.rollout.host_collector import HostCollector
from tether.training import metrics
from tether.training.candidates import Candidate, with_candidate
from tether.training.metrics import EpisodeTotals, RunningEstimates
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import Progress, State
from tether.training.update import CompiledUpdate, UpdateSummary, compile_update
from tether.training.warm_start import UpdateAdjustment, UpdateOutcome

# Takes a state, and a function that says whether to stop early. Returns the next state and its line of metrics.
# The line is None if the rest of the budget is too small for a batch, or if the step was stopped.
Step = Callable[[State, Callable[[], bool]], tuple[State, dict[str, Any] | None]]


def on_devices(setup: Setup, state: State) -> State:
    """Move a state to the run's devices. The explorers are copied first, to share no array with the learner."""
    learner = setup.placement.put(state.learner)
    explorer, lagging_explorer = setup.placement.put(jax.tree.map(np.array, (state.explorer, state.lagging_explorer)))
    return state._replace(learner=learner, explorer=explorer, lagging_explorer=lagging_explorer)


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
        steps=_steps_left_per_process(setup, state.progress.steps),
        lag=int(plan.algorithm.defaults.learns_while_collecting),
    )
    if isinstance(setup.environment, JaxEnvironment):
        return CompiledCollector(setup.environment, options)
    return HostCollector(setup.environment, options)


def _steps_left_per_process(setup: Setup, steps_so_far: int) -> int:
    return (setup.plan.options.steps - steps_so_far) // setup.placement.processes


class RolloutStep:
    """The step of a run that is in the state `first`. The run's clock starts when this is made.

    Under an algorithm that `learns_while_collecting`, each rollout is collected by the policy from before the latest
    update. So the next rollout can be collected while an update runs. That rollout is no part of the state, and a
    resumed run collects it again, with the same result.

    Attributes:
        on_update: Is given the next state and its metrics as soon as an update has ended, perhaps from another thread.
            So an update is not lost if the simulator hangs or fails in the rollout beside it.
    """

    def __init__(self, setup: Setup, collector: Collector, first: State, update: CompiledUpdate | None = None) -> None:
        self.on_update: Callable[[State, dict[str, Any]], None] = lambda state, line: None
        self._clock_origin = time.perf_counter() - first.progress.seconds
        self._setup = setup
        self._collector = collector
        self._update = update or compile_update(setup, first)
        self._lags = setup.plan.algorithm.defaults.learns_while_collecting
        # The simulator stays on the caller's thread, because some simulators need the thread that made them.
        self._update_thread = ThreadPoolExecutor(1, "tether learner")
        self._learning: Future | None = None
        # The rollout that was collected beside the last update, and the position from which it began.
        self._ahead: tuple[Position, Collected] | None = None

    def __call__(self, state: State, should_stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        placement = self._setup.placement
        before = state.progress
        if not self._batch_fits_after(before.steps):
            return state, None

        assert state.position
        if self._ahead and self._ahead[0] is state.position and not should_stop():
            collected = self._ahead[1]
        else:
            collected = self._collect(state.next_explorer, state.position, before.updates, before.steps, should_stop)
        self._ahead = None
        # Sum over all processes. If any of them abandoned its rollout, none makes the update.
        own_counts = [collected.steps, collected.failures, collected.rollout is None]
        steps, failures, abandoned_rollouts = placement.gather(own_counts).sum(0).tolist()
        if abandoned_rollouts:
            # After a stop, a resumed run collects these steps again. If the budget ran out, they count as used.
            was_stopped = placement.gather([should_stop()]).any()
            used_steps = 0 if was_stopped else steps
            return state._replace(progress=before._replace(steps=before.steps + used_steps)), None

        learn = functools.partial(self._learn, state, collected._replace(steps=steps, failures=failures))
        # Several processes must exchange their arrays in the same order, which two threads could not promise.
        if not self._lags or placement.processes > 1 or not self._batch_fits_after(before.steps + steps):
            return learn()
        learning = self._learning = self._update_thread.submit(learn)
        try:
            ahead = self._collect(
                state.explorer, collected.position, before.updates + 1, before.steps + steps, should_stop
            )
            self._ahead = collected.position, ahead
        finally:
            # If both fail, the update's error is raised, because its rollout came first.
            result = learning.result()
        return result

    @property
    def is_updating(self) -> bool:
        """Whether an update is running beside a rollout, and so holds the learner."""
        return bool(self._learning and not self._learning.done())

    def _batch_fits_after(self, steps: int) -> bool:
        return steps + self._setup.rollout.episode_step.size <= self._setup.plan.options.steps

    def _collect(
        self, explorer: Explorer, position: Position, index: int, steps: int, should_stop: Callable[[], bool]
    ) -> Collected:
        """Collect a rollout. `index` and `steps` count the rollouts and the steps that came before it."""
        max_steps = _steps_left_per_process(self._setup, steps)
        return self._collector.collect(explorer, position, index, max_steps, should_stop)

    def _learn(self, state: State, collected: Collected) -> tuple[State, dict[str, Any]]:
        """Make the update on a rollout, whose counts are sums over all processes."""
        setup = self._setup
        options = setup.plan.options
        before = state.progress
        update_began = time.perf_counter()
        seed = np.int32(derive_seed(options.seed, Stream.UPDATES, before.updates))
        fraction_done = np.float32(before.steps / options.steps)
        adjustment = state.start.adjustment_at(before.steps + collected.steps) if state.start else None
        learner, explorer, summary = self._update(state.learner, collected.rollout, seed, fraction_done, adjustment)
        summary = setup.placement.get(summary)
        if not summary.is_finite:
            raise RunFailed(
                f"update {before.updates + 1} made the weights NaN or infinite; the policy before it is kept. "
                "Lower the learning rate, or look for huge rewards or observations."
            )
        next_candidates = _next_candidates(setup, state, summary.estimates)
        update_ended = time.perf_counter()

        seconds = update_ended - self._clock_origin
        after = next_progress(before, summary.episode_totals, collected.steps, collected.failures, seconds)
        after = after._replace(seen=widened(before.seen, summary.observed_range))
        start = state.start
        if start and adjustment:
            start = start.updated(_outcome(adjustment, summary, after, run_fraction=collected.steps / options.steps))
        next_state = State(
            learner=learner,
            explorer=explorer,
            position=collected.position,
            candidates=next_candidates,
            progress=after,
            start=start,
            lagging_explorer=state.explorer if self._lags else None,
        )
        line = _metrics_line(setup.plan, before, next_state, update_ended - update_began, adjustment, summary)
        self.on_update(next_state, line)
        return next_state, line


def _next_candidates(setup: Setup, state: State, estimates: RunningEstimates) -> list[Candidate]:
    """Consider the policy that collected the rollout, because the estimates come from that."""
    controller = setup.placement.local(state.next_explorer.controller)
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
