"""Keeps a run in its folder as it goes."""

import dataclasses
import math
import threading
import warnings
from pathlib import Path
from typing import Any

import jax

import tether
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.final_evaluation import FinalResult, without_evaluation
from tether.evaluation.verdict import Verdict
from tether.evaluation.withholding import WITHHELD
from tether.policy.policy import Policy
from tether.storage import checkpoint, folder, metrics_log, policy_file, text_arguments, verdict_file
from tether.storage.evidence import Evidence
from tether.storage.files import InUse, remove, write_json
from tether.storage.ledger import Ledger
from tether.storage.plant_record import PlantRecord
from tether.training.setup import Setup
from tether.training.state import State


class RunWriter:
    """With no folder it keeps only the metrics. Each process saves its own checkpoints, and the first all else.

    `resumed_at` is the update of the checkpoint that the run goes on from, or -1.
    """

    def __init__(self, out: Path | None, setup: Setup, ledger: Ledger, resumed_at: int) -> None:
        self._out, self._setup, self._ledger, placement = out, setup, ledger, setup.placement
        self.folder = out if placement.rank == 0 else None
        self._saved_update = self._resumed_at = resumed_at
        self._evidence = Evidence.of(setup.plan, setup.environment)
        self._secrets = text_arguments.texts_in(text_arguments.arguments_of(setup.environment))
        self._saving = threading.RLock()
        self._lines: list[dict[str, Any]] = []
        self._log = metrics_log.MetricsLog(self.folder, resumed_at) if self.folder else None
        if self.folder:
            ledger.write(self.folder)
            folder.write_config(self.folder, setup.plan)
            if resumed_at < 0:
                remove(self.folder / folder.SUMMARY)
        if out:
            checkpoint.prune(out, placement.rank, max(resumed_at, 0))

    def add(self, line: dict[str, Any]) -> None:
        if self.folder and line["update"] == self._resumed_at + 1:
            remove(self.folder / folder.SUMMARY)
        (self._log.add if self._log else self._lines.append)(line)

    def lines(self) -> list[dict[str, Any]]:
        return metrics_log.read(self.folder) if self.folder else self._lines

    def save(self, state: State) -> None:
        """A checkpoint, and the policy that would be shipped unchecked. Any thread may ask for it."""
        with self._saving:
            self._save(state)

    def _save(self, state: State) -> None:
        if not self._out or self._saved_update == state.progress.updates:
            return
        if self._log:
            self._log.sync()
        try:
            self.ship(state, without_evaluation(self._setup, state))
        except InUse as error:
            warnings.warn(f"{error} The run goes on, and tries again at its next checkpoint.", stacklevel=1)
        checkpoint.save(state, self._setup.placement, self._out)
        self._saved_update = state.progress.updates
        # Older checkpoints go only when every process has this one.
        self._setup.placement.gather([0])
        checkpoint.prune(self._out, self._setup.placement.rank, self._saved_update)

    def keep_test(self, shipped: FinalResult, plant: PlantRecord | None) -> None:
        """With the record of the `plant` that it was played on."""
        if not self.folder or not shipped.test:
            return
        if shipped.is_new_test:
            self._ledger.looks += 1
        self._ledger.plant = plant
        self._ledger.write(self.folder)
        verdict_file.save(shipped.test, self._evidence.claims, self.folder)

    def ship(self, state: State, shipped: FinalResult, **ending: Any) -> Policy:
        """Saves the policy, and given how the run ended, its summary.

        A resumed run that has learned nothing new keeps its evaluated policy, unless it has evaluated another.
        """
        (plan, environment, *_, placement), choice, evaluation = self._setup, shipped.choice, shipped.evaluation
        evaluation = evaluation and _redacted(evaluation, self._secrets)
        if ending.get("error"):
            ending["error"] = text_arguments.redacted(ending["error"], self._secrets)
        evidence = self._evidence.judged(evaluation)
        policy = Policy(choice.controller, environment.spaces, plan.network, choice.sample, evidence, self.folder)
        unchanged = not evaluation and state.progress.updates == self._resumed_at
        if not self.folder:
            return policy
        if unchanged and (folder.read_summary(self.folder) or {}).get("evaluation"):
            return policy_file.load(self.folder, encoder=plan.network.encoder)
        policy_file.save(policy, self.folder / policy_file.NAME)
        summary = {
            "version": folder.SUMMARY_VERSION,
            **({"comparison": evaluation.against.message} if evaluation and evaluation.against else {}),
            **ending,
            "env": environment.name,
            "algo": plan.algorithm.name,
            "steps": state.progress.steps,
            "updates": state.progress.updates,
            "seconds": round(state.progress.seconds, 2),
            "policy_steps": choice.steps,
            "selection_steps": shipped.selection_steps,
            "evaluation_steps": shipped.steps,
            "device": str(placement),
            "versions": {"tether": tether.__version__, "jax": jax.__version__},
            "imitation": dataclasses.asdict(state.start.imitation) if state.start and state.start.imitation else None,
            "overspent": {name: dataclasses.asdict(x) for name, x in state.progress.overspent(plan.limits).items()},
            "evaluation": evaluation and evaluation.as_json(),
        }
        if ending:
            write_json(self.folder / folder.SUMMARY, summary)
        return policy

    def close(self) -> None:
        if self._log:
            self._log.close()


def _redacted(evaluation: Evaluation, secrets: set[str]) -> Evaluation:
    """The reason why a verdict or a comparison was withheld may quote an error of the simulator."""

    def reason_redacted(message: str) -> str:
        opening, colon, reason = message.partition(": ")
        return opening + colon + text_arguments.redacted(reason, secrets)

    def verdicts_redacted(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
        withheld = {name: verdict for name, verdict in verdicts.items() if verdict.message.startswith(WITHHELD)}
        return verdicts | {k: dataclasses.replace(x, message=reason_redacted(x.message)) for k, x in withheld.items()}

    against = evaluation.against
    if against:
        message = reason_redacted(against.message) if against.returns.upper == math.inf else against.message
        against = dataclasses.replace(against, message=message, verdicts=verdicts_redacted(against.verdicts))
    return dataclasses.replace(evaluation, verdicts=verdicts_redacted(evaluation.verdicts), against=against)
