"""A run folder: claiming and locking one, and its settings and summary."""

import contextlib
import os
import shutil
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tether.errors import TetherError
from tether.evaluation.verdict import Status
from tether.storage import config, locks, metrics_log
from tether.storage.evidence import migrated_verdict
from tether.storage.files import (
    atomic_write,
    is_count,
    is_number,
    is_text,
    parsed,
    remove,
    reporting_damage,
    require_entries,
)
from tether.training.plan import Plan

SUMMARY, LOCK = "summary.json", ".lock"
SUMMARY_VERSION = 2


def require_free(path: Path) -> None:
    """Refuses a place that holds something already, or where no folder could be made."""
    try:
        parent = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        taken = parent == path and path.is_dir() and any(entry.stem != LOCK for entry in path.iterdir())
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise TetherError(f"cannot write to {path}: {parent} is not a folder that may be written. Choose another.")
    if taken:
        way = f", or carry on with: tether resume {path}" if (path / config.NAME).exists() else "."
        raise TetherError(f"{path} already exists and is not empty, and is never overwritten. Choose another{way}")


def require_run(given: str | os.PathLike) -> Path:
    path = Path(given).expanduser()
    if not (path / config.NAME).is_file():
        raise TetherError(f"{path} is not a run folder: it has no {config.NAME}.")
    return path


def locked(path: Path) -> contextlib.AbstractContextManager[None]:
    return locks.held(path / LOCK, path)


@contextlib.contextmanager
def claimed(path: Path, plan: Plan) -> Iterator[None]:
    """Makes and locks a new run folder. If the run fails before it has anything to keep, the folder goes again."""
    made = [folder for folder in (path, *path.absolute().parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error
    unused = False
    try:
        with locked(path):
            require_free(path)
            try:
                write_config(path, plan)
                yield
            finally:
                if unused := not (path / metrics_log.NAME).exists():
                    remove(path / config.NAME)
    finally:
        # Windows removes the lock's file only once it is closed.
        if unused and made:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                for folder in made[1:]:
                    folder.rmdir()


def write_config(path: Path, plan: Plan) -> None:
    text = config.to_text(plan, path)
    with atomic_write(path / config.NAME) as scratch:
        scratch.write_bytes(text.encode())


def read_summary(run: Path, scores_only: bool = False) -> dict[str, Any] | None:
    """None while the run has not ended. With `scores_only`, no more is checked than a comparison reads."""
    path = run / SUMMARY
    if not path.exists():
        return None
    with reporting_damage(f"{path} is damaged ({{why}}). Remove it, and `tether resume {run}` writes it again."):
        summary = parsed(path.read_bytes(), SUMMARY_VERSION, path)
        _require_scores(summary)
        if not scores_only:
            _require_details(summary)
        if evaluation := summary.get("evaluation"):
            evaluation["verdicts"] = {name: migrated_verdict(x) for name, x in evaluation["verdicts"].items()}
        return summary


def _maybe(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_text, value))


def _require_scores(summary: dict[str, Any]) -> None:
    require_entries(summary, stopped=is_text, env=_maybe(_is_string), evaluation=_maybe(_is_table))
    if (evaluation := summary.get("evaluation")) is not None:
        require_entries(evaluation, mean_return=is_number, verdicts=_is_table)
        for verdict in evaluation["verdicts"].values():
            require_entries(verdict, status=typing.get_args(Status).__contains__)


def _require_details(summary: dict[str, Any]) -> None:
    count = _maybe(is_count)
    require_entries(summary, error=_maybe(_is_string), versions=_maybe(_is_table))
    require_entries(summary, steps=is_count, updates=count, policy_steps=count)
    require_entries(summary, imitation=_maybe(_is_table), overspent=_maybe(_is_table))
    if summary.get("imitation"):
        require_entries(summary["imitation"], message=_is_string)
    for spent in (summary.get("overspent") or {}).values():
        require_entries(spent, episodes=is_count, broken=is_count, excess=is_number)
    if evaluation := summary.get("evaluation"):
        require_entries(evaluation, against=_maybe(_is_table))
        if against := evaluation.get("against"):
            for finding in (against, against["returns"], *against["costs"].values()):
                require_entries(finding, status=("better", "worse", "undecided").__contains__, message=_is_string)
        require_entries(evaluation, std_return=is_number, cut=count, episodes=lambda x: is_count(x) and x > 0)
        for verdict in evaluation["verdicts"].values():
            require_entries(verdict, message=is_text, episodes=is_count, more_episodes=count)
            require_entries({"mean": verdict["mean"]}, mean=_maybe(is_number))
