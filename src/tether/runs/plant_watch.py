"""Keeps a run's record of its plant, and refuses to resume a judged run on a plant that has changed."""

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
    """`at_start` is the plant's source as it was at the time `started`, which is the code that runs."""

    environment: Environment
    run: Path
    started: float
    at_start: PlantRecord

    @staticmethod
    def of(environment: Environment, run: Path, started: float) -> "PlantWatch":
        return PlantWatch(environment, run, started, PlantRecord.of(environment, run))

    def resume(self, ledger: Ledger, observer: Observer) -> bool:
        """Brings the ledger up to date, and says whether the plant has changed.

        Raises:
            TetherError: If it has changed, and the run's policy has verdicts, which would be lost or made false.
        """
        changes = ledger.plant.changes(self.run, self.environment) if ledger.plant else []
        if ledger.plant and not changes:
            return False
        evidence = policy_file.evidence_in(self.run)
        if evidence and evidence.verdicts:
            if changes:
                raise TetherError(
                    f"{plant_record.has_changed(changes)} The run's verdicts are about the plant as it was, so the run "
                    f"is left as it is. {plant_record.way_forward(self.run)}"
                )
            # A run of an earlier release gets its record with its next verdict.
            return False
        if changes:
            observer.notice(f"{plant_record.has_changed(changes)} The run goes on with the plant as it is now.")
            remove(self.run / verdict_file.NAME)
        ledger.plant = self.at_start
        return bool(changes)

    def judged(self, evaluation: Evaluation) -> PlantRecord:
        """A verdict that was withheld may mean that instances differ, and then a replay would too."""
        repeats = any(verdict.status in INSIDE for verdict in evaluation.verdicts.values())
        return self.at_start.completed(self.environment, self.run, self.started, replay=repeats)
