"""A run's folder: creating and locking it, writing its settings, and reading the summary of how it ended."""

import contextlib
import os
import shutil
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tether.errors import TetherError
from tether.evaluation.verdict import Status
from tether.storage import config, locks, metrics_log
from tether.storage.evidence import migrated_verdict
from tether.storage.files import atomic_write, remove, reporting_damage
from tether.storage.validation import (
    is_count,
    is_number,
    is_positive_count,
    is_string,
    is_text,
    optional,
    parse_versioned_json,
    require_entries,
)
from tether.training.plan import Plan

SUMMARY = "summary.json"
SUMMARY_VERSION = 2
LOCK = ".lock"


def require_free(path: Path) -> None:
    """Refuse a path for a new folder if something is there already, or if no folder could be made there."""
    try:
        nearest_existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        # Lock files do not count as content. They are named ".lock" or ".lock.held".
        has_content = path.is_dir() and any(entry.stem != LOCK for entry in path.iterdir())
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK | os.X_OK):
        raise TetherError(
            f"cannot write to {path}: {nearest_existing} is not a folder that may be written. Choose another."
        )
    if has_content:
        problem = f"{path} already exists and is not empty, and is never overwritten."
        if (path / config.NAME).exists():
            raise TetherError(f"{problem} Choose another, or carry on with: tether resume {path}")
        raise TetherError(f"{problem} Choose another.")


def require_run(given: str | os.PathLike) -> Path:
    path = Path(given).expanduser()
    if not (path / config.NAME).is_file():
        raise TetherError(f"{path} is not a run folder: it has no {config.NAME}.")
    return path


def locked(path: Path) -> contextlib.AbstractContextManager[None]:
    return locks.held(path / LOCK, path)


@contextlib.contextmanager
def claimed(path: Path, plan: Plan) -> Iterator[None]:
    """Create and lock the folder of a new run, and write its settings.

    If the run fails before it has opened its log of metrics, it has nothing to keep, and what was created is removed.
    """
    # The run's own folder comes first, and then its parents.
    new_folders = [folder for folder in (path, *path.absolute().parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error

    never_started = False
    try:
        with locked(path):
            require_free(path)
            try:
                write_config(path, plan)
                yield
            finally:
                never_started = not (path / metrics_log.NAME).exists()
                if never_started:
                    remove(path / config.NAME)
    finally:
        # This waits until the lock is released, because Windows cannot remove the lock's file while it is open.
        if never_started and new_folders:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                for parent in new_folders[1:]:
                    parent.rmdir()


def write_config(path: Path, plan: Plan) -> None:
    text = config.to_text(plan, path)
    with atomic_write(path / config.NAME) as scratch:
        scratch.write_bytes(text.encode())


def read_summary(run: Path, scores_only: bool = False) -> dict[str, Any] | None:
    """Read and check a run's summary. Return None if the run has not ended.

    With `scores_only`, only the entries that a comparison of runs needs are checked.
    """
    path = run / SUMMARY
    if not path.exists():
        return None
    with reporting_damage(f"{path} is damaged ({{why}}). Remove it, and `tether resume {run}` writes it again."):
        summary = parse_versioned_json(path.read_bytes(), SUMMARY_VERSION, path)
        _require_scores(summary)
        if not scores_only:
            _require_details(summary)
        evaluation = summary.get("evaluation")
        if evaluation:
            verdicts = evaluation["verdicts"]
            evaluation["verdicts"] = {name: migrated_verdict(verdict) for name, verdict in verdicts.items()}
        return summary


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_text, value))


def _require_scores(summary: dict[str, Any]) -> None:
    require_entries(summary, stopped=is_text, env=optional(is_string), evaluation=optional(_is_table))
    evaluation = summary.get("evaluation")
    if evaluation is None:
        return
    require_entries(evaluation, mean_return=is_number, verdicts=_is_table)
    for verdict in evaluation["verdicts"].values():
        require_entries(verdict, status=lambda status: status in typing.get_args(Status))


def _require_details(summary: dict[str, Any]) -> None:
    require_entries(
        summary,
        error=optional(is_string),
        versions=optional(_is_table),
        steps=is_count,
        updates=optional(is_count),
        policy_steps=optional(is_count),
        phase_seconds=optional(lambda table: _is_table(table) and all(map(is_number, table.values()))),
        imitation=optional(_is_table),
        overspent=optional(_is_table),
    )
    if summary.get("imitation"):
        require_entries(summary["imitation"], message=is_string)
    # "overspent" counts, for each limit, the training episodes that went beyond its bound.
    for training_violations in (summary.get("overspent") or {}).values():
        require_entries(training_violations, episodes=is_count, broken=is_count, excess=is_number)
    if summary.get("evaluation"):
        _require_evaluation_details(summary["evaluation"])


def _require_evaluation_details(evaluation: dict[str, Any]) -> None:
    # "against" is the comparison with the controller that the run started from.
    require_entries(evaluation, against=optional(_is_table))
    comparison = evaluation.get("against")
    if comparison:
        for finding in (comparison, comparison["returns"], *comparison["costs"].values()):
            require_entries(
                finding, status=lambda status: status in ("better", "worse", "undecided"), message=is_string
            )
    require_entries(evaluation, std_return=is_number, cut=optional(is_count), episodes=is_positive_count)
    for verdict in evaluation["verdicts"].values():
        require_entries(verdict, message=is_text, episodes=is_count, more_episodes=optional(is_count))
        # The mean may be null, but its entry must be there.
        require_entries({"mean": verdict["mean"]}, mean=optional(is_number))
