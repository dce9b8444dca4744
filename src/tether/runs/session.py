"""Carries out a run in this process: sets it up, trains with checkpoints, evaluates, and saves the policy."""

import contextlib
import math
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tether import phases
from tether.algorithms.model_gradient import ModelGradient
from tether.envs import working_folder
from tether.errors import RunFailed, counted
from tether.evaluation import final_evaluation
from tether.evaluation.episode_runner import Stopped
from tether.evaluation.final_evaluation import FinalResult
from tether.policy.policy import Policy
from tether.rollout.collector import Collector
from tether.runs import guarding, preflight, starts, stored
from tether.runs.announcement import announce_start
from tether.runs.gradient_step import GradientStep
from tether.runs.observer import Observer, Run
from tether.runs.plant_watch import PlantWatch
from tether.runs.restore import restore_state
from tether.runs.search_step import SearchStep
from tether.runs.stop_request import StopRequest
from tether.runs.structure import Structure, choose_structure, stored_structure
from tether.storage import checkpoint, folder
from tether.storage.evidence import Evidence
from tether.storage.ledger import Ledger
from tether.storage.run_writer import RunWriter
from tether.storage.verdict_file import StoredEvidence
from tether.training import demonstrations
from tether.training.cluster import Cluster
from tether.training.plan import Plan
from tether.training.setup import Setup, set_up
from tether.training.state import State
from tether.training.step import RolloutStep, Step, on_devices, open_collector, reached_target
from tether.training.update import compile_update


class Task(NamedTuple):
    """A run to carry out, and the folder to keep it in."""

    plan: Plan
    out: Path | None
    resuming: bool = False
    # The run's share of the 5% risk of a false `met`. A study divides that risk among its runs.
    risk_share: float = 1.0


class _InitialState(NamedTuple):
    state: State
    resumed_at: int = -1  # the number of updates in the checkpoint that was restored, or -1 if none was
    compiled_update: Any = None  # set if learning from demonstrations has already compiled the update


@phases.recording()
def execute(task: Task, observer: Observer, cluster: Cluster | None = None) -> Run:
    """Carry out the task. `cluster` is given if this process is one of several that train together."""
    # The signal handlers are removed last, so that a SIGTERM is passed on only after the workers and the lock are gone.
    with contextlib.ExitStack() as signal_handlers, working_folder.restoring(), contextlib.ExitStack() as resources:
        start_time = time.time()
        # Only rank 0 owns the folder. The other ranks write nothing there but their own checkpoints.
        owned_folder = None if cluster and cluster.rank != 0 else task.out
        if owned_folder and task.resuming:
            resources.enter_context(folder.locked(owned_folder))

        # Make the environment, check it, and fill in the settings that depend on it.
        environment = resources.enter_context(contextlib.closing(guarding.environment_of(task.plan)))
        preflight.check_environment(environment, task.plan, observer, resuming=task.resuming)
        has_checkpoint = task.out and task.resuming and checkpoint.saved_updates(task.out, 0)
        structure = stored_structure(task.plan) if has_checkpoint else choose_structure(task.plan, environment)
        plan = preflight.resolve_plan(structure.plan, environment)
        preflight.explain_default_algorithm(structure.plan, plan, environment, observer)
        if cluster:
            preflight.require_agreement(cluster, plan, environment, saved=task.out is not None, resuming=task.resuming)
        setup = set_up(plan, environment, cluster.machines if cluster else 1)

        # Record the plant's source code, or on resuming compare it with that record. The ledger holds the record, and
        # counts the run's tests of its limits, which share one risk of a false `met`.
        ledger = Ledger.of(plan, environment, task.risk_share)
        plant_watch = PlantWatch.of(environment, owned_folder, start_time) if owned_folder else None
        plant_changed = False
        if plant_watch and task.resuming:
            ledger = ledger.continued(plant_watch.run)
            plant_changed = plant_watch.check_on_resume(ledger, observer)
        elif plant_watch:
            ledger.plant = plant_watch.record_at_start

        # Restore or create the training state, and bring the environments to where that state left them.
        initial = _initial_state(task, setup, structure, observer)
        if owned_folder and not task.resuming:
            resources.enter_context(folder.claimed(owned_folder, plan))
        collector = resources.enter_context(contextlib.closing(open_collector(setup, initial.state)))
        state = _replay_episodes_in_progress(setup, collector, initial.state, observer, plant_changed)

        stop = signal_handlers.enter_context(StopRequest())
        earlier_evidence = _read_evidence(setup, owned_folder) if owned_folder and task.resuming else StoredEvidence()
        # `plan.shape` is one rollout's (length, number of environments).
        nothing_to_train = state.progress.steps + math.prod(plan.shape) > plan.options.steps
        history = earlier_evidence.history(ledger.risk, state.progress.updates if nothing_to_train else None)
        announce_start(observer, setup, state, structure.lines, history, collector.workers)

        if isinstance(plan.algorithm, ModelGradient):
            step: Step = GradientStep(setup, initial.state)
        elif plan.plays_own_episodes:
            step = SearchStep(setup, collector, initial.state)
        else:
            step = RolloutStep(setup, collector, initial.state, initial.compiled_update)
        run_writer = resources.enter_context(contextlib.closing(RunWriter(task.out, setup, ledger, initial.resumed_at)))
        session = _Session(
            setup=setup,
            collector=collector,
            step=step,
            run_writer=run_writer,
            observer=observer,
            cluster=cluster,
            plant_watch=plant_watch,
            stop=stop,
        )
        return session.run(state, ledger.risk, earlier_evidence)


def _initial_state(task: Task, setup: Setup, structure: Structure, observer: Observer) -> _InitialState:
    """Restore the newest checkpoint if there is one. Otherwise make a new state, and learn from any demonstrations."""
    restored = restore_state(setup, task.out, observer) if task.out and task.resuming else None
    if restored:
        return _InitialState(state=on_devices(setup, restored), resumed_at=restored.progress.updates)
    if setup.plan.network.linear and not structure.linear_start:
        # Every checkpoint was damaged, so the law must be found again. Its shape is fixed by the stored settings.
        structure = choose_structure(setup.plan, setup.environment)
    state, demonstrated_steps = starts.new_state(setup, structure, observer)
    state = on_devices(setup, state)
    if not demonstrated_steps or setup.plan.plays_own_episodes:
        return _InitialState(state=state)
    update = compile_update(setup, state)
    state = demonstrations.learn_from(setup, update, state, demonstrated_steps)
    return _InitialState(state=state, compiled_update=update)


def _replay_episodes_in_progress(
    setup: Setup, collector: Collector, state: State, observer: Observer, plant_changed: bool
) -> State:
    """Replay each episode up to `state.position`, the environments' saved state, and record where they really got."""
    position, is_exact = collector.go_to(state.position)
    if not setup.placement.gather([is_exact]).all():
        cause = "has changed" if plant_changed else "has changed, ignores its seed, or runs its own resets"
        observer.notice(
            f"the episodes in progress could not be played again (the environment {cause}), so they start afresh. "
            "The run continues, but will not match an uninterrupted run bit for bit."
        )
    return state._replace(position=position)


def _read_evidence(setup: Setup, run: Path) -> StoredEvidence:
    """Read the policy and the evaluation that the run saved before it was resumed."""
    claims = Evidence.of(setup.plan, setup.environment).claims
    return StoredEvidence.read(run, setup.plan.network.encoder, claims, setup.environment.new_fallback())


@dataclass
class _Session:
    setup: Setup
    collector: Collector
    step: Step
    run_writer: RunWriter
    observer: Observer
    cluster: Cluster | None
    plant_watch: PlantWatch | None
    stop: StopRequest
    # The state after the latest update. The error handler saves it, as does the thread that detects a stuck simulator.
    state: State = field(init=False)

    def run(self, state: State, risk: float, earlier_evidence: StoredEvidence) -> Run:
        """Train, evaluate and save. `risk` is the chance of a false `met` that a new verdict may take."""
        self.state = state
        self.setup.environment.watchdog.waiting = self._while_simulator_is_busy
        if isinstance(self.step, RolloutStep):
            self.step.on_update = self._keep
        try:
            stopped = self._train()
            self.run_writer.save(self.state)
            if self.cluster:
                self.cluster.leave()
            if stopped != "interrupted" and self.setup.placement.rank == 0:
                result = self._select_and_evaluate(risk, earlier_evidence)
            else:
                result = final_evaluation.without_evaluation(self.setup, self.state)
        except (KeyboardInterrupt, Exception) as error:
            # Keep what is still valid: the last policy, and a checkpoint unless an update was under way.
            stopped = "interrupted"
            result = final_evaluation.without_evaluation(self.setup, self.state)
            if not self.state.learner_is_deleted:
                self._try_to_save_checkpoint()
            # A scheduler's SIGTERM reaches the workers too, so an error after it is not a failure of the run.
            was_asked_to_stop = isinstance(error, KeyboardInterrupt | Stopped) or self.stop.signal == signal.SIGTERM
            if not was_asked_to_stop:
                self._record_failure(result, error)
                raise
        return self._finish(result, stopped)

    @phases.during("training")
    def _train(self) -> str:
        """Make updates until there is a reason to stop. Return that reason, as `Run.stopped` names it."""
        gather = self.setup.placement.gather
        last_save_time = time.monotonic()
        while not reached_target(self.setup, self.state):
            state, metrics = self.step(self.state, self.stop)
            self._keep(state, metrics)
            if metrics is None:
                return "interrupted" if gather([self.stop()]).any() else "finished"

            save_is_due = time.monotonic() - last_save_time >= self.setup.plan.options.checkpoint_seconds
            callback_stops = self.observer.reported(metrics)
            # `gather` gives [process, flag]. All must stop and save at the same update, so each does if any would.
            callback_stops, save_is_due = gather([callback_stops, save_is_due]).sum(0)
            if save_is_due:
                self.run_writer.save(self.state)
                last_save_time = time.monotonic()
            if callback_stops:
                return "callback"
        return "target_return"

    def _keep(self, state: State, metrics: dict[str, Any] | None) -> None:
        """Take a step's result as the run's state, unless the step has handed it over already."""
        if metrics and state is not self.state:
            self.run_writer.add(metrics)
        self.state = state

    @phases.during("evaluation")
    def _select_and_evaluate(self, risk: float, earlier_evidence: StoredEvidence) -> FinalResult:
        """Select the policy to return, evaluate it on fresh episodes, and store the test of its limits."""
        baseline = None
        if self.setup.plan.options.eval_episodes != 0:
            baseline = starts.baseline_controller(self.setup, self.state, self.observer)
        history = earlier_evidence.history(risk, self.state.progress.updates)
        result = final_evaluation.select_and_evaluate(
            self.setup,
            self.state,
            self.collector,
            baseline,
            history,
            self.stop,
            self.observer.evaluating,
            wants_traces=self.run_writer.folder is not None,
        )
        result = earlier_evidence.with_stronger_verdicts(result)
        result = stored.with_earlier_comparison(result, earlier_evidence)

        plant_record = None
        if self.plant_watch and result.evaluation and result.test:
            plant_record = self.plant_watch.record_after(result.evaluation)
        if self.stop():
            raise Stopped
        # The test is stored before its verdicts are shown, so that every verdict that is seen counts against the risk.
        self.run_writer.save_test(result, plant_record)
        return result

    def _while_simulator_is_busy(self, stuck: bool) -> None:
        """Save if the simulator is stuck or is delaying a stop request. The watchdog calls this from its thread."""
        if isinstance(self.step, RolloutStep) and self.step.is_updating:
            # The state cannot be saved until the update ends, and the watchdog will call again.
            return
        stop_is_overdue = self.stop.overdue()
        if (stop_is_overdue or stuck) and not self.state.learner_is_deleted:
            self._try_to_save_checkpoint()
        if stop_is_overdue:
            self.stop.force()

    def _try_to_save_checkpoint(self) -> None:
        # The processes of a cluster can only save together.
        if not self.cluster:
            with contextlib.suppress(RunFailed):
                self.run_writer.save(self.state)

    def _record_failure(self, result: FinalResult, error: BaseException) -> None:
        """Save the last policy with the error, and put the run's folder into any advice that the error gives."""
        with contextlib.suppress(RunFailed):
            self._save_result(result, stopped="failed", error=str(error))
        if self.run_writer.folder and isinstance(error, RunFailed):
            error.args = (str(error).replace("tether resume RUN", f"tether resume {self.run_writer.folder}"),)

    def _save_result(self, result: FinalResult, stopped: str, error: str | None = None) -> Policy:
        return self.run_writer.save_policy(
            self.state,
            result,
            stopped=stopped,
            error=error,
            workers=self.collector.workers,
            failures=self.state.progress.failures,
        )

    def _finish(self, result: FinalResult, stopped: str) -> Run:
        """Save the policy and the summary, and report any problems that were found on the way."""
        policy = self._save_result(result, stopped)
        progress = self.state.progress
        if progress.failures:
            self.observer.notice(f"{progress.failures:,} environments failed in training, and were replaced.")
        if self.state.start and self.state.start.collapses:
            times = counted(self.state.start.collapses, "time")
            self.observer.notice(f"the return collapsed {times} in training, and each collapse was undone.")
        for concern in result.concerns:
            self.observer.notice(concern.message)
        if result.evaluation and result.evaluation.cut:
            self.observer.notice(result.evaluation.cut_notice)
        return Run(
            policy=policy,
            steps=progress.steps,
            evaluation=result.evaluation,
            evaluation_steps=result.steps,
            stopped=stopped,
            folder=self.run_writer.folder,
            metrics=self.run_writer.lines(),
            overspent=progress.overspent(self.setup.plan.limits),
            imitation=self.state.start.imitation if self.state.start else None,
        )
