"""Keeps a run's record of its plant, and refuses to resume a run that has verdicts if the plant has changed."""

from pathlib import Path
from typing import NamedTuple

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import INSIDE
from tether.runs.observer import Observer
from tether.storage import plant_record, policy_file, verdict_file
from tether.storage.files import remove
from tether.storage.ledger import Ledger
from tether.storage.plant_record import PlantRecord


class PlantWatch(NamedTuple):
    """A run's plant (its environment), with a record of the plant's source code from when the run began.

    The record is taken at the start because that is the code that runs, even if the user edits the files meanwhile.
    """

    environment: Environment
    run: Path
    start_time: float
    record_at_start: PlantRecord

    @staticmethod
    def of(environment: Environment, run: Path, start_time: float) -> "PlantWatch":
        record = PlantRecord.of(environment, run)
        return PlantWatch(environment=environment, run=run, start_time=start_time, record_at_start=record)

    def check_on_resume(self, ledger: Ledger, observer: Observer) -> bool:
        """Return whether the plant differs from its record in `ledger` (the run's ledger.json), and update that record.

        Raises:
            TetherError: If the plant has changed and the policy has verdicts, which would be lost or become false.
        """
        changes = ledger.plant.changes(self.run, self.environment) if ledger.plant else []
        if ledger.plant and not changes:
            return False
        evidence = policy_file.evidence_in(self.run)
        if evidence and evidence.verdicts:
            if changes:
                raise TetherError(
                    f"{plant_record.changed_message(changes)} "
                    "The run's verdicts are about the plant as it was, so the run "
                    f"is left as it is. {plant_record.changed_advice(self.run)}"
                )
            # The run is from a release that kept no record of the plant. It gets a record with its next verdict.
            return False
        if changes:
            observer.notice(f"{plant_record.changed_message(changes)} The run continues with the plant as it is now.")
            remove(self.run / verdict_file.NAME)
        ledger.plant = self.record_at_start
        return bool(changes)

    def record_after(self, evaluation: Evaluation) -> PlantRecord:
        """Return the completed record of the plant, to be stored with the evaluation's verdicts."""
        # The record includes a seeded replay of the plant only if some limit is `met` or `likely`. Otherwise instances
        # of the environment may have been found to differ, and a later replay would then differ too.
        is_repeatable = any(verdict.status in INSIDE for verdict in evaluation.verdicts.values())
        return self.record_at_start.completed(self.environment, self.run, self.start_time, replay=is_repeatable)
