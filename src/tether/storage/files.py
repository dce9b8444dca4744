"""Safe access to files: a write is whole or does not happen, and a failure becomes an error that names the file."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tether.errors import RunFailed, TetherError

# The seconds to wait before each new attempt to change a file that is in use.
_RETRY_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)
# What Python code raises when its data has an unexpected type, structure or size.
_BAD_DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, MemoryError)


class InUse(RunFailed):
    """A file could not be replaced or removed, because it is open in another program or is protected."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into a `RunFailed` that names the file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RunFailed(f"cannot write {path}: {reason}. What was saved before is intact.") from error


@contextlib.contextmanager
def reporting_damage(message: str, error_type: type[TetherError] = TetherError) -> Iterator[None]:
    """Turn any failure to read stored data into an `error_type`. A stored file may have been changed in any way.

    The text `{why}` in the `message` is replaced by the cause.
    """
    try:
        yield
    except (SafetensorError, OSError, *_BAD_DATA_ERRORS) as error:
        # Tether's own checks raise a plain ValueError, whose text is written for the user.
        cause = str(error) if type(error) is ValueError else repr(error)
        raise error_type(message.replace("{why}", f"{cause:.300}")) from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write. The scratch file replaces `path` only when all of it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            scratch.unlink(missing_ok=True)
            scratch.touch()
            default_mode = stat.S_IMODE(scratch.stat().st_mode)
            yield scratch
            # safetensors creates a file that only its owner may read. Some file systems have no modes to restore.
            with contextlib.suppress(OSError):
                scratch.chmod(default_mode)
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            _retry_while_in_use(lambda: scratch.replace(path), path)
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def remove(path: Path) -> None:
    with writing(path):
        _retry_while_in_use(lambda: path.unlink(missing_ok=True), path)


def require_writable(path: Path) -> None:
    folder_is_writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)
    if os.path.isdir(path) or not folder_is_writable:
        raise TetherError(f"cannot write {path}. Name a file in a folder that exists and may be written.")


def _retry_while_in_use(change: Callable[[], object], path: Path) -> None:
    """Windows cannot replace or remove an open file, and a reader or a virus scanner may have it open for a moment."""
    for pause in (*_RETRY_PAUSES, 0):
        try:
            change()
            return
        except PermissionError:
            time.sleep(pause)
    raise InUse(f"cannot change {path}: another program has it open, or it is protected. Close that, or allow it.")
