"""Carries out one plan in this process: sets it up, trains, saves as it goes, and ships."""

import contextlib
import dataclasses
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

import tether
from tether.errors import RunFailed, TetherError
from tether.judging import shipping
from tether.judging.episodes import Stopped
from tether.judging.shipping import Shipped
from tether.networks.policy import Policy
from tether.runs import starts
from tether.runs.observer import Observer, Run, Start
from tether.runs.signals import StopRequest
from tether.storage import checkpoint, config, folder, metrics_log, policy_file
from tether.storage.files import write_json
from tether.storage.ledger import Ledger
from tether.training.cluster import Cluster
from tether.training.loop import Trainer
from tether.training.plan import Plan


class Task(NamedTuple):
    plan: Plan
    out: Path | None
    resuming: bool = False


def execute(task: Task, observer: Observer, cluster: Cluster | None = None) -> Run:
    with contextlib.ExitStack() as stack:
        # Entered first, so that a SIGTERM is passed on only after the workers and the lock are gone.
        signals = stack.enter_context(contextlib.ExitStack())
        if task.out and task.resuming and not (cluster and cluster.rank):
            stack.enter_context(folder.locked(task.out))
        environment = stack.enter_context(contextlib.closing(task.plan.environment()))
        plan = task.plan.resolved(environment)
        if isinstance(plan.env, str):
            plan = dataclasses.replace(plan, env=environment.source.given)
        if cluster:
            # These may differ between machines; the spaces stand in for the environment.
            own = {"env": repr(environment.spaces), "workers": 0, "render": 0, "start_from": plan.start_from is None}
            cluster.agree({**config.to_table(plan), **own, "out": task.out is not None, "resume": task.resuming})
        environment.check_costs()
        trainer = stack.enter_context(
            contextlib.closing(Trainer(plan, environment, cluster.machines if cluster else 1))
        )
        session = _Session(trainer, task.out, observer, cluster)
        session.begin(task.resuming, stack)
        return session.run(signals.enter_context(StopRequest()))


class _Session:
    def __init__(self, trainer: Trainer, out: Path | None, observer: Observer, cluster: Cluster | None) -> None:
        self._trainer, self._plan, self._observer, self._cluster = trainer, trainer.plan, observer, cluster
        self._out, self._rank = out, trainer.placement.rank
        # One process writes the files that all share.
        self._shared = out if self._rank == 0 else None
        self._log: metrics_log.MetricsLog | None = None
        self._lines: list[dict[str, Any]] = []
        self._saved_update = self._resumed_at = -1
        self._ledger = Ledger.of(trainer.plan, trainer.environment)

    def begin(self, resuming: bool, stack: contextlib.ExitStack) -> None:
        trainer, plan = self._trainer, self._plan
        if resuming and self._shared:
            self._ledger = self._ledger.carrying_on(self._shared)
        saved = starts.newest_checkpoint(trainer, self._out, self._observer) if resuming and self._out else None
        if saved:
            if saved.progress.steps > plan.options.steps:
                raise TetherError(f"this run has made {saved.progress.steps:,} steps already. Set steps to more.")
            trainer.progress, trainer.candidates = saved.progress, saved.candidates
            self._saved_update = self._resumed_at = saved.progress.updates
        learner = trainer.with_budget(saved.learner) if saved else starts.first_learner(trainer)
        if self._shared and not resuming:
            stack.enter_context(folder.claimed(self._shared, plan))
        exact = trainer.start(learner, saved.position if saved else None)
        if not trainer.placement.gather([exact]).all():
            self._observer.notice(
                "the episodes in progress could not be played again (the environment ignores its seed, or runs its own "
                "resets), so they start afresh. The run goes on, but not bit for bit as an unbroken one would."
            )
        if self._shared:
            self._log = stack.enter_context(
                contextlib.closing(metrics_log.MetricsLog(self._shared, trainer.progress.updates))
            )
            self._ledger.write(self._shared)
            if resuming:
                if not saved:
                    (self._shared / folder.SUMMARY).unlink(missing_ok=True)
                folder.write_config(self._shared, plan)
        if self._out:
            checkpoint.prune(self._out, self._rank, trainer.progress.updates)
        self._observer.started(
            Start(
                env=trainer.environment.name,
                algo=plan.algorithm.name,
                steps=trainer.progress.steps,
                budget=plan.options.steps,
                copies=plan.shape[1],
                rollout=plan.shape[0],
                workers=trainer.workers,
                processes=plan.options.processes,
                device=str(trainer.placement),
                limits=trainer.learner.objective.gauge.limits,
                about_limits=shipping.announcement(plan, self._ledger.looks),
            )
        )

    def run(self, stop: StopRequest) -> Run:
        trainer = self._trainer
        try:
            stopped = self._train(stop)
            self._save()
            if self._cluster:
                self._cluster.leave()
            shipped = shipping.unchecked(trainer)
            if stopped != "interrupted" and self._rank == 0:
                shipped = shipping.ship(trainer, self._ledger.looks, stop, self._observer.evaluating)
                if self._shared and shipped.evaluation and shipped.evaluation.verdicts:
                    # Counted before it is shown, so that no verdict is seen for free.
                    self._ledger.looks += 1
                    self._ledger.write(self._shared)
        except (KeyboardInterrupt, Stopped):
            stopped, shipped = "interrupted", self._salvage()
        except Exception as error:
            shipped = self._salvage()
            # A scheduler's SIGTERM reaches the workers too, and their death is then no fault.
            if stop.signal != signal.SIGTERM:
                with contextlib.suppress(RunFailed):
                    self._summarise("failed", shipped, str(error))
                raise
            stopped = "interrupted"
        policy = self._keep(shipped)
        self._summarise(stopped, shipped)
        spent = shipped.selection_steps + (shipped.evaluation.steps if shipped.evaluation else 0)
        if shipped.evaluation and shipped.evaluation.cut:
            self._observer.notice(shipped.evaluation.cut_notice)
        lines = metrics_log.read(self._shared) if self._shared else self._lines
        return Run(policy, trainer.progress.steps, shipped.evaluation, spent, stopped, self._shared, lines)

    def _train(self, stop: StopRequest) -> str:
        trainer, last_save = self._trainer, time.monotonic()
        last = self._log.last_kept if self._log else None
        if trainer.placement.gather([bool(last and trainer.reached_target(last))]).any():
            return "target_return"
        for line in trainer.updates(stop):
            if self._shared and line["update"] == self._resumed_at + 1:
                (self._shared / folder.SUMMARY).unlink(missing_ok=True)
            (self._log.add if self._log else self._lines.append)(line)
            due = time.monotonic() - last_save >= self._plan.options.checkpoint_seconds
            asked, due = trainer.placement.gather([self._observer.reported(line), due]).sum(0)
            if asked or trainer.reached_target(line):
                return "callback" if asked else "target_return"
            if due:
                self._save()
                last_save = time.monotonic()
        return "interrupted" if trainer.placement.gather([stop()]).any() else "finished"

    def _save(self) -> None:
        trainer = self._trainer
        if not self._out or self._saved_update == trainer.progress.updates:
            return
        if self._log:
            self._log.sync()
        self._keep(shipping.unchecked(trainer))
        checkpoint.save(trainer, self._out)
        self._saved_update = trainer.progress.updates
        # Older checkpoints go only when every process has this one.
        trainer.placement.gather([0])
        checkpoint.prune(self._out, self._rank, self._saved_update)

    def _salvage(self) -> Shipped:
        """After a fault, keeps what is sound: the last policy, and a checkpoint unless an update was under way."""
        shipped = shipping.unchecked(self._trainer)
        with contextlib.suppress(RunFailed):
            self._keep(shipped)
            if self._trainer.sound and not self._cluster:
                self._save()
        return shipped

    def _would_lose_check(self, shipped: Shipped) -> bool:
        """A resumed run that has learned nothing new keeps its evaluated policy, unless it has evaluated another."""
        if shipped.evaluation or not self._shared or self._trainer.progress.updates != self._resumed_at:
            return False
        return bool((folder.read_summary(self._shared) or {}).get("evaluation"))

    def _keep(self, shipped: Shipped) -> Policy:
        choice = shipped.choice
        policy = Policy(choice.controller, self._trainer.environment.spaces, self._plan.network, samples=choice.sample)
        if self._shared and not self._would_lose_check(shipped):
            policy_file.save(policy, self._shared / policy_file.NAME)
        return policy

    def _summarise(self, stopped: str, shipped: Shipped, error: str | None = None) -> None:
        if not self._shared or self._would_lose_check(shipped):
            return
        trainer, evaluation = self._trainer, shipped.evaluation
        summary = {
            "version": folder.SUMMARY_VERSION,
            "stopped": stopped,
            "error": error,
            "env": trainer.environment.name,
            "algo": self._plan.algorithm.name,
            "steps": trainer.progress.steps,
            "updates": trainer.progress.updates,
            "seconds": round(trainer.progress.seconds, 2),
            "policy_steps": shipped.choice.steps,
            "selection_steps": shipped.selection_steps,
            "evaluation_steps": shipped.selection_steps + (evaluation.steps if evaluation else 0),
            "device": str(trainer.placement),
            "workers": trainer.workers,
            "versions": {"tether": tether.__version__, "jax": jax.__version__},
            "evaluation": evaluation.as_json() if evaluation else None,
        }
        write_json(self._shared / folder.SUMMARY, summary)
