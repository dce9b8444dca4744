"""A run folder: claiming and locking one, and its settings and summary."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tether.errors import TetherError
from tether.storage import config, metrics_log
from tether.storage.files import parsed, replacing, trusting
from tether.training.plan import Plan

SUMMARY, LOCK = "summary.json", ".lock"
SUMMARY_VERSION = 1


def require_free(path: Path) -> None:
    """Refuses a place that holds something already, or where no folder could be made."""
    try:
        parent = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        taken = parent == path and path.is_dir() and any(entry.name != LOCK for entry in path.iterdir())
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


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed run leaves none behind."""
    lock = filelock.FileLock(path / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise TetherError(f"another process is writing {path}. Wait for it to end, or stop it.") from None
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def claimed(path: Path, plan: Plan) -> Iterator[None]:
    """Makes and locks a new run folder. If the run fails before it has anything to keep, the folder goes again."""
    made = [folder for folder in (path, *path.absolute().parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TetherError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error
    with locked(path):
        require_free(path)
        try:
            write_config(path, plan)
            yield
        finally:
            if not (path / metrics_log.NAME).exists():
                (path / config.NAME).unlink(missing_ok=True)
                if made:
                    shutil.rmtree(path)
                with contextlib.suppress(OSError):
                    for folder in made[1:]:
                        folder.rmdir()


def write_config(path: Path, plan: Plan) -> None:
    with replacing(path / config.NAME) as scratch:
        scratch.write_text(config.to_text(plan), encoding="utf-8")


def read_summary(run: Path) -> dict[str, Any] | None:
    """None while the run has not ended."""
    path = run / SUMMARY
    if not path.exists():
        return None
    with trusting(f"{path} is damaged ({{why}}). `tether resume {run}` writes it again."):
        return parsed(path.read_bytes(), SUMMARY_VERSION, path)
