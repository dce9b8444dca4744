"""Carries out one plan in this process: sets it up, trains, saves as it goes, and ships."""

import contextlib
import dataclasses
import math
import signal
import time
from pathlib import Path
from typing import NamedTuple

from tether.envs import working_folder
from tether.envs.checks.concerns import Concern
from tether.envs.environment import Environment
from tether.errors import RunFailed, TetherError
from tether.evaluation import final_evaluation
from tether.evaluation.cost_traces import suspected_running_totals
from tether.evaluation.episodes import Stopped
from tether.policy.controller import weights_digest
from tether.rollout.collector import Collector
from tether.runs import starts, stored
from tether.runs.observer import Observer, Run
from tether.runs.plant_watch import PlantWatch
from tether.runs.stop_request import StopRequest
from tether.spaces import MASK_KEYS
from tether.storage import config, folder, verdict_file
from tether.storage.evidence import Evidence
from tether.storage.ledger import Ledger
from tether.storage.run_writer import RunWriter
from tether.training import demonstrations
from tether.training.cluster import Cluster
from tether.training.plan import Plan
from tether.training.setup import Setup, set_up
from tether.training.state import State
from tether.training.step import Step, compile_step, compile_update, on_devices, open_collector, reached_target

_FEWEST_VETTED_STEPS = 1000


class Task(NamedTuple):
    plan: Plan
    out: Path | None
    resuming: bool = False
    risk_share: float = 1.0  # of the 5% risk of a false `met`; a study divides that among its runs


def execute(task: Task, observer: Observer, cluster: Cluster | None = None) -> Run:
    # The signals are left last, so that a SIGTERM is passed on only after the workers and the lock are gone.
    with contextlib.ExitStack() as signals, working_folder.kept(), contextlib.ExitStack() as stack:
        started = time.time()
        shared = None if cluster and cluster.rank else task.out
        if shared and task.resuming:
            stack.enter_context(folder.locked(shared))
        environment = stack.enter_context(contextlib.closing(task.plan.environment()))
        environment.check_costs()
        _vet(task, environment, observer)
        plan = _agreed(task, environment, cluster)
        setup = set_up(plan, environment, cluster.machines if cluster else 1)

        ledger, state = Ledger.of(plan, environment, task.risk_share), None
        watch = PlantWatch.of(environment, shared, started) if shared else None
        plant_changed = False
        if watch and task.resuming:
            ledger = ledger.continued(watch.run)
            plant_changed = watch.resume(ledger, observer)
        elif watch:
            ledger.plant = watch.at_start
        if task.out and task.resuming:
            state = starts.saved_state(setup, task.out, observer)
        resumed_at = state.progress.updates if state else -1
        state, rows = (state, None) if state else starts.fresh_state(setup, observer)
        state, update = on_devices(setup, state), None
        if rows:
            state = demonstrations.learn_from(setup, update := compile_update(setup, state), state, rows)
        if shared and not task.resuming:
            stack.enter_context(folder.claimed(shared, plan))

        collector = stack.enter_context(contextlib.closing(open_collector(setup, state)))
        position, exact = collector.go_to(state.position)
        if not setup.placement.gather([exact]).all():
            cause = "has changed" if plant_changed else "has changed, ignores its seed, or runs its own resets"
            observer.notice(
                f"the episodes in progress could not be played again (the environment {cause}), so they start afresh. "
                "The run goes on, but not bit for bit as an unbroken one would."
            )
        stop = signals.enter_context(StopRequest())
        earlier = verdict_file.StoredEvidence()
        if shared and task.resuming:
            earlier = verdict_file.StoredEvidence.read(
                shared, plan.network.encoder, Evidence.of(plan, environment).claims
            )
        finished = state.progress.steps + math.prod(plan.shape) > plan.options.steps
        history = earlier.history(ledger.risk, state.progress.updates if finished else None)
        lines = [_headline(setup, collector.workers, state.progress.steps)]
        lines += final_evaluation.announcement(plan, environment, history)
        lines += [str(state.start.imitation)] if state.start and state.start.imitation else []
        observer.started(plan.options.steps, state.learner.objective.estimator.limits, lines)
        step, state = compile_step(setup, collector, state, update), state._replace(position=position)
        run_writer = stack.enter_context(contextlib.closing(RunWriter(task.out, setup, ledger, resumed_at)))
        return _Session(setup, collector, step, run_writer, observer, cluster, watch).run(
            state, ledger.risk, earlier, stop
        )


def _headline(setup: Setup, workers: int, done: int) -> str:
    plan, (rollout, num_envs), processes = setup.plan, setup.plan.shape, setup.plan.options.processes
    return (
        f"{plan.algorithm.name} on {setup.environment.name}: {plan.options.steps:,} steps in batches of {num_envs} "
        f"copies × {rollout}, {f'{processes} processes' if processes > 1 else 'one process'} with {workers} "
        f"worker{'s' * (workers != 1)}, updates on {setup.placement}{f'; from step {done:,}' * (done > 0)}"
    )


def _vet(task: Task, environment: Environment, observer: Observer) -> None:
    """A run that has begun may go on whatever is found. A tiny one that judges nothing spends no steps on looking."""
    options = task.plan.options
    playing = options.steps >= _FEWEST_VETTED_STEPS or options.eval_episodes != 0
    found = environment.settle_num_envs(options.envs and options.envs // options.processes, playing)
    spaces = environment.spaces
    if not spaces.masked and (hidden := {*MASK_KEYS} & {*task.plan.network.critic_only}) and spaces.mask_leaves:
        found.append(Concern("refusal", f"critic_only hides {hidden.pop()} from the policy, which needs it as a mask."))
    for weight, words in [*found, *environment.concerns(playing and not task.resuming)]:
        if weight == "refusal" and not task.resuming:
            raise TetherError(words)
        observer.notice(words)
    if playing and not task.resuming and not environment.compiled:
        # The run itself will meet any fault, and can say where.
        with contextlib.suppress(RunFailed):
            for words in suspected_running_totals(environment, task.plan.limits):
                observer.notice(words)


def _agreed(task: Task, environment: Environment, cluster: Cluster | None) -> Plan:
    plan = task.plan.resolved(environment)
    if isinstance(plan.env, str):
        plan = dataclasses.replace(plan, env=environment.source.given)
    if cluster:
        # These may differ between machines; the spaces stand in for the environment.
        own = {"env": repr(environment.spaces), "workers": 0, "render": 0, "start_from": plan.start_from is None}
        own["logs"] = plan.logs is None
        cluster.agree({**config.to_table(plan), **own, "out": task.out is not None, "resume": task.resuming})
    return plan


def _with_stronger_comparison(
    shipped: final_evaluation.FinalResult, earlier: verdict_file.StoredEvidence
) -> final_evaluation.FinalResult:
    """The same weights keep their comparison, unless the new one is with the same controller, and no smaller."""
    choice, evaluation, policy = shipped.choice, shipped.evaluation, earlier.policy
    if not (evaluation and policy and policy.path and earlier.summary and earlier.summary["evaluation"].get("against")):
        return shipped
    if (policy.digest(), policy.samples) != (weights_digest(choice.controller), choice.sample):
        return shipped
    old = stored.evaluation_of(earlier.summary["evaluation"], policy.path).against
    new = evaluation.against
    if old and new and new.name == old.name and new.episodes >= old.episodes:
        return shipped
    return shipped._replace(evaluation=dataclasses.replace(evaluation, against=old))


class _Session(NamedTuple):
    setup: Setup
    collector: Collector
    step: Step
    run_writer: RunWriter
    observer: Observer
    cluster: Cluster | None
    watch: PlantWatch | None

    def run(self, state: State, risk: float, earlier: verdict_file.StoredEvidence, stop: StopRequest) -> Run:
        (setup, collector, step, run_writer, observer, cluster, watch) = self
        gather = setup.placement.gather

        def waiting(stuck: bool) -> None:
            """From the watchdog's thread. The processes of a cluster can only save together."""
            if ((overdue := stop.overdue()) or stuck) and not cluster:
                with contextlib.suppress(RunFailed):
                    run_writer.save(state)
            if overdue:
                stop.force()

        def counts() -> dict[str, int]:
            return {"workers": collector.workers, "failures": state.progress.failures}

        setup.environment.watchdog.waiting = waiting
        try:
            stopped, last_save = "target_return" * reached_target(setup, state), time.monotonic()
            while not stopped:
                state, line = step(state, stop)
                if line is None:
                    stopped = "interrupted" if gather([stop()]).any() else "finished"
                    break
                run_writer.add(line)
                due = time.monotonic() - last_save >= setup.plan.options.checkpoint_seconds
                asked, due = gather([observer.reported(line), due]).sum(0)
                stopped = "callback" if asked else "target_return" * reached_target(setup, state)
                if due:
                    run_writer.save(state)
                    last_save = time.monotonic()
            run_writer.save(state)
            if cluster:
                cluster.leave()
            shipped = final_evaluation.without_evaluation(setup, state)
            if stopped != "interrupted" and setup.placement.rank == 0:
                rival = starts.rival(setup, state, observer) if setup.plan.options.eval_episodes != 0 else None
                history = earlier.history(risk, state.progress.updates)
                shipped = earlier.upheld(
                    final_evaluation.select_and_evaluate(
                        setup, state, collector, rival, history, stop, observer.evaluating
                    )
                )
                shipped = _with_stronger_comparison(shipped, earlier)
                plant = watch.judged(shipped.evaluation) if watch and shipped.evaluation and shipped.test else None
                if stop():
                    raise Stopped
                # Kept before it is shown, so that no verdict is seen for free.
                run_writer.keep_test(shipped, plant)
        except (KeyboardInterrupt, Exception) as error:
            # Keep what is sound: the last policy, and a checkpoint unless an update was under way.
            stopped, shipped = "interrupted", final_evaluation.without_evaluation(setup, state)
            if not state.used_up and not cluster:
                with contextlib.suppress(RunFailed):
                    run_writer.save(state)
            # A scheduler's SIGTERM reaches the workers too, and their death is then no fault.
            if not isinstance(error, KeyboardInterrupt | Stopped) and stop.signal != signal.SIGTERM:
                with contextlib.suppress(RunFailed):
                    run_writer.ship(state, shipped, stopped="failed", error=str(error), **counts())
                if run_writer.folder and isinstance(error, RunFailed):
                    error.args = (str(error).replace("tether resume RUN", f"tether resume {run_writer.folder}"),)
                raise
        policy = run_writer.ship(state, shipped, stopped=stopped, error=None, **counts())
        if state.progress.failures:
            observer.notice(f"{state.progress.failures:,} copies failed in training, and were replaced.")
        for concern in shipped.concerns:
            observer.notice(concern.words)
        if (evaluation := shipped.evaluation) and evaluation.cut:
            observer.notice(evaluation.cut_notice)
        counted = state.progress.steps, evaluation, shipped.steps, stopped, run_writer.folder, run_writer.lines()
        return Run(policy, *counted, state.progress.overspent(setup.plan.limits), state.start and state.start.imitation)
