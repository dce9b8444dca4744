"""Writing a file whole or not at all, and the version that every stored format carries."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tether.errors import RunFailed, TetherError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        why = getattr(error, "strerror", None) or error
        raise RunFailed(f"cannot write {path}: {why}. What was saved before is intact.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path to write. Only once that is on the disk does it take the place of `path`."""
    scratch = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)):
        raise TetherError(f"cannot write {path}. Name a file in a folder that exists and may be written.")


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def require_version(found: Any, newest: int, path: Path) -> None:
    if type(found) is not int or found < 1:
        raise TetherError(f"{path} has the format version {found!r:.40}, which is not one. It should be {newest}.")
    if found > newest:
        raise TetherError(f"{path} is in format version {found}, and this Tether reads up to {newest}. Upgrade Tether.")


@contextlib.contextmanager
def trusting(complaint: str, error_type: type[TetherError] = TetherError) -> Iterator[None]:
    """Around the reading of stored data, which may be anything. The `complaint` has a {why}."""
    try:
        yield
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        raise error_type(
            complaint.replace("{why}", str(error) if type(error) is ValueError else repr(error))
        ) from error


def parsed(text: bytes | str, newest: int, path: Path) -> dict[str, Any]:
    content = json.loads(text)
    require_version(content["version"], newest, path)
    return content


def read_arrays(path: Path, newest: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The arrays of a safetensors file, our description of them, and all its metadata."""
    with safe_open(path, "numpy") as opened:
        description = parsed((opened.metadata() or {})["tether"], newest, path)
        return opened.get_tensors(), description, opened.metadata()
