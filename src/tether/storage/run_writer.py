"""Writes a run's files as the run goes on: its metrics, checkpoints, policy, ledger and summary.

The ledger counts the policies that the run has tested against its limits, and identifies its simulator (the plant).
The summary says how the run ended. Secrets are the environment's text arguments, any of which may be a password.
"""

import dataclasses
import math
import threading
import warnings
from pathlib import Path
from typing import Any

import jax

import tether
from tether import phases
from tether.envs.environment import Environment
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.final_evaluation import FinalResult, without_evaluation
from tether.evaluation.verdict import Verdict
from tether.evaluation.withholding import WITHHELD
from tether.policy.gains import Gains
from tether.policy.policy import Policy
from tether.storage import checkpoint, folder, metrics_log, policy_file, text_arguments, traces_file, verdict_file
from tether.storage.evidence import Evidence
from tether.storage.files import InUse, remove, write_json
from tether.storage.ledger import Ledger
from tether.storage.plant_record import PlantRecord
from tether.training.setup import Setup
from tether.training.state import State, input_range_of


class RunWriter:
    """Writes the files of one run into the folder `out`. If `out` is None, it only keeps the metrics in memory.

    In a run of several processes, each process saves its own checkpoints, and the first one writes all other files.
    The attribute `folder` is None in the other processes.

    `resumed_at` is the update of the checkpoint from which the run continues, or -1 for a fresh start.
    """

    def __init__(self, out: Path | None, setup: Setup, ledger: Ledger, resumed_at: int) -> None:
        rank = setup.placement.rank
        self.folder = out if rank == 0 else None
        self._out = out
        self._setup = setup
        self._ledger = ledger
        self._resumed_at = resumed_at
        self._saved_update = resumed_at
        self._evidence = Evidence.of(setup.plan, setup.environment)
        self._secrets = _secrets_of(setup.environment)
        self._save_lock = threading.RLock()
        self._lines_in_memory: list[dict[str, Any]] = []
        self._log: metrics_log.MetricsLog | None = None

        if self.folder:
            self._log = metrics_log.MetricsLog(self.folder, last_kept_update=resumed_at)
            ledger.write(self.folder)
            folder.write_config(self.folder, setup.plan)
            if resumed_at < 0:
                remove(self.folder / folder.SUMMARY)
        if out:
            checkpoint.prune(out, rank, current_update=max(resumed_at, 0))

    def add(self, line: dict[str, Any]) -> None:
        # The first new update makes the summary of a resumed run out of date.
        if self.folder and line["update"] == self._resumed_at + 1:
            remove(self.folder / folder.SUMMARY)
        if self._log:
            self._log.add(line)
        else:
            self._lines_in_memory.append(line)

    def lines(self) -> list[dict[str, Any]]:
        return metrics_log.read(self.folder) if self.folder else self._lines_in_memory

    def save(self, state: State) -> None:
        """Save a checkpoint, and the policy that would be chosen without an evaluation. Any thread may call this."""
        with self._save_lock:
            if not self._out or self._saved_update == state.progress.updates:
                return
            if self._log:
                self._log.sync()
            try:
                self.save_policy(state, without_evaluation(self._setup, state))
            except InUse as error:
                warnings.warn(f"{error} The run goes on, and tries again at its next checkpoint.", stacklevel=1)

            placement = self._setup.placement
            checkpoint.save(state, placement, self._out)
            self._saved_update = state.progress.updates
            # Gathering a dummy value waits until every process has saved. Only then are older checkpoints removed.
            placement.gather([0])
            checkpoint.prune(self._out, placement.rank, current_update=self._saved_update)

    def save_test(self, result: FinalResult, plant: PlantRecord | None) -> None:
        """Save the episodes of the result's test of the limits, and record the test and its `plant` in the ledger."""
        if not self.folder or not result.test:
            return
        if result.is_new_test:
            self._ledger.num_tests += 1
        self._ledger.plant = plant
        self._ledger.write(self.folder)
        verdict_file.save(result.test, self._evidence.claims, self.folder)

    def save_policy(self, state: State, result: FinalResult, **ending: Any) -> Policy:
        """Save the result's policy with its evidence, and return it.

        `ending` has the summary's entries on how the run ended, such as `stopped` and `error`. Without any, no summary
        is written. A resumed run that has neither learned nor evaluated anything new keeps its evaluated policy.
        """
        plan = self._setup.plan
        evaluation = _redact_evaluation(result.evaluation, self._secrets) if result.evaluation else None
        policy = Policy(
            result.choice.controller,
            self._setup.environment.spaces,
            plan.network,
            samples=result.choice.sample,
            evidence=self._evidence.with_evaluation(evaluation),
            path=self.folder,
            input_range=result.input_range or input_range_of(self._setup, state),
            fallback=self._setup.environment.new_fallback(),
        )
        if not self.folder:
            return policy

        nothing_is_new = not evaluation and state.progress.updates == self._resumed_at
        if nothing_is_new and _was_evaluated(self.folder):
            return policy_file.with_fallback(policy_file.read(self.folder, plan.network.encoder), policy.fallback)
        policy_file.save(policy, self.folder / policy_file.NAME)
        if ending:
            traces_file.write(self.folder, result.traces)
            write_json(self.folder / folder.SUMMARY, self._summarise(state, result, evaluation, ending))
        return policy

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _summarise(
        self, state: State, result: FinalResult, evaluation: Evaluation | None, ending: dict[str, Any]
    ) -> dict[str, Any]:
        """`evaluation` is the result's, with secrets removed."""
        plan = self._setup.plan
        progress = state.progress
        summary: dict[str, Any] = {"version": folder.SUMMARY_VERSION}
        if evaluation and evaluation.against:
            summary["comparison"] = evaluation.against.message
        summary |= ending
        if summary.get("error"):
            summary["error"] = text_arguments.redacted(summary["error"], self._secrets)

        imitation = state.start.imitation if state.start else None
        overspent = progress.overspent(plan.limits)
        law = result.choice.controller.law
        gains = Gains.of(law, self._setup.environment.spaces.actions) if law else None
        return summary | {
            "env": self._setup.environment.name,
            "algo": plan.algorithm.name,
            "steps": progress.steps,
            "updates": progress.updates,
            "seconds": round(progress.seconds, 2),
            "phase_seconds": phases.seconds_so_far(),
            "policy_steps": result.choice.steps,
            "selection_steps": result.selection_steps,
            "evaluation_steps": result.steps,
            "device": str(self._setup.placement),
            "versions": {"tether": tether.__version__, "jax": jax.__version__},
            "imitation": dataclasses.asdict(imitation) if imitation else None,
            "gains": str(gains).splitlines() if gains else None,
            "overspent": {name: dataclasses.asdict(record) for name, record in overspent.items()},
            "evaluation": evaluation.as_json() if evaluation else None,
        }


def _was_evaluated(run: Path) -> bool:
    summary = folder.read_summary(run)
    return bool(summary and summary.get("evaluation"))


def without_secrets(evaluation: Evaluation, environment: Environment) -> Evaluation:
    """The evaluation as a file may hold it."""
    return _redact_evaluation(evaluation, _secrets_of(environment))


def _secrets_of(environment: Environment) -> set[str]:
    return text_arguments.texts_in(text_arguments.arguments_of(environment))


def _redact_evaluation(evaluation: Evaluation, secrets: set[str]) -> Evaluation:
    """Remove secrets from the reason why a verdict or a comparison was withheld. It may quote the simulator's error."""
    against = evaluation.against
    if against:
        message = against.message
        # A comparison that was withheld has an unbounded interval.
        if against.returns.upper == math.inf:
            message = _redact_reason(message, secrets)
        against = dataclasses.replace(against, message=message, verdicts=_redact_verdicts(against.verdicts, secrets))
    search = evaluation.search
    if search:
        search = dataclasses.replace(search, failure=text_arguments.redacted(search.failure, secrets))
    verdicts = _redact_verdicts(evaluation.verdicts, secrets)
    return dataclasses.replace(evaluation, verdicts=verdicts, against=against, search=search)


def _redact_verdicts(verdicts: dict[str, Verdict], secrets: set[str]) -> dict[str, Verdict]:
    redacted = dict(verdicts)
    for name, verdict in verdicts.items():
        if verdict.message.startswith(WITHHELD):
            redacted[name] = dataclasses.replace(verdict, message=_redact_reason(verdict.message, secrets))
    return redacted


def _redact_reason(message: str, secrets: set[str]) -> str:
    """The reason is the part of the message after its first colon."""
    opening, colon, reason = message.partition(": ")
    return opening + colon + text_arguments.redacted(reason, secrets)
