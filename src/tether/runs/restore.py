"""Restores the training state from the newest checkpoint that every process of a run can read."""

from pathlib import Path

from tether.errors import TetherError
from tether.runs import controllers
from tether.runs.observer import Observer
from tether.storage import checkpoint, folder, metrics_log
from tether.training.setup import Setup
from tether.training.state import State, first_state, with_budget


def restore_state(setup: Setup, run: Path, observer: Observer) -> State | None:
    """Return the restored state, or None if the run stopped before it saved its first checkpoint.

    Raises:
        TetherError: If the run has had checkpoints, and all of them are damaged or gone.
    """
    gather = setup.placement.gather
    rank = setup.placement.rank
    template = first_state(setup)
    controllers.require_raw_observations(run, setup.environment)

    damage_reports: list[str] = []
    saved_updates = checkpoint.saved_updates(run, rank)  # newest first
    while True:
        # `gather` gives every process's value. Each has checkpoints of its own, and all must load the same update.
        own_newest = saved_updates[0] if saved_updates else -1
        update = int(gather([own_newest]).min())
        if update < 0:
            break
        state = None
        try:
            state = checkpoint.load(checkpoint.path_of(run, update, rank), template)
        except checkpoint.Damaged as error:
            damage_reports.append(str(error))
        all_loaded = gather([state is not None]).all()
        if all_loaded and state:
            if damage_reports:
                damage = "; ".join(damage_reports)
                observer.notice(f"{damage}. The run continues from an earlier checkpoint, at update {update}.")
            if rank == 0:
                _report_missing_metrics(run, update, observer)
            return with_budget(state, setup.plan.options.steps)
        saved_updates = [older for older in saved_updates if older < update]

    summary = folder.read_summary(run)
    ended_normally = summary and summary["stopped"] not in ("failed", "interrupted")
    if gather([len(damage_reports)]).any() or ended_normally:
        problem = "; ".join(damage_reports) or f"{run} has lost its checkpoints"
        raise TetherError(
            f"{problem}, and there is none to fall back on. A new run can start from its policy: --start-from {run}"
        )
    return None


def _report_missing_metrics(run: Path, update: int, observer: Observer) -> None:
    gaps = metrics_log.describe_gaps(metrics_log.read(run), update)
    if gaps:
        observer.notice(
            f"{run / metrics_log.NAME} is cut short or lacks lines: the metrics of {gaps} are missing. "
            "The checkpoint is intact, so the run continues, with that gap in its metrics and its report."
        )
