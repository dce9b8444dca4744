"""Writing a file whole or not at all, and the version that every stored format carries."""

import contextlib
import json
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from tether.errors import RunFailed, TetherError

_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)
# What code raises when data is not as it takes it to be.
_SURPRISES = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, MemoryError)


class InUse(RunFailed):
    """A file that could be neither replaced nor removed."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        why = getattr(error, "strerror", None) or error
        raise RunFailed(f"cannot write {path}: {why}. What was saved before is intact.") from error


def _patiently(change: Callable[[], object], path: Path) -> None:
    """Windows neither replaces nor removes a file that is open, as it briefly is for a reader or a virus scanner."""
    for pause in (*_PAUSES, 0):
        try:
            change()
            return
        except PermissionError:
            time.sleep(pause)
    raise InUse(f"cannot change {path}: another program has it open, or it is protected. Close that, or allow it.")


def remove(path: Path) -> None:
    with writing(path):
        _patiently(lambda: path.unlink(missing_ok=True), path)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a scratch path to write. Only once that is on the disk does it take the place of `path`."""
    scratch = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            scratch.unlink(missing_ok=True)
            scratch.touch()
            usual = stat.S_IMODE(scratch.stat().st_mode)
            yield scratch
            # safetensors puts a file there that only its owner may read. Some file systems have no modes.
            with contextlib.suppress(OSError):
                scratch.chmod(usual)
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            _patiently(lambda: scratch.replace(path), path)
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()


def require_writable(path: Path) -> None:
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)):
        raise TetherError(f"cannot write {path}. Name a file in a folder that exists and may be written.")


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def require_version(found: Any, newest: int, path: Path) -> None:
    if type(found) is not int or found < 1:
        raise TetherError(f"{path} has the format version {found!r:.40}, which is not one. It should be {newest}.")
    if found > newest:
        raise TetherError(f"{path} is in format version {found}, and this Tether reads up to {newest}. Upgrade Tether.")


@contextlib.contextmanager
def reporting_damage(complaint: str, error_type: type[TetherError] = TetherError) -> Iterator[None]:
    """Around the reading of stored data, which may be anything. The `complaint` has a {why}."""
    try:
        yield
    except (SafetensorError, OSError, *_SURPRISES) as error:
        why = str(error) if type(error) is ValueError else repr(error)
        raise error_type(complaint.replace("{why}", f"{why:.300}")) from error


def parsed(text: bytes | str, newest: int, path: Path) -> dict[str, Any]:
    content = json.loads(text)
    require_version(content["version"], newest, path)
    return content


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def is_text(value: Any) -> bool:
    """Half of a surrogate pair is none: it cannot be encoded."""
    return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))


def require_entries(content: Mapping[str, Any], **tests: Callable[[Any], bool]) -> None:
    """Raises ValueError unless each entry passes its test. A missing one is None."""
    for name, passes in tests.items():
        if not passes(content.get(name)):
            raise ValueError(f"its {name} is {content[name]!r:.40}" if name in content else f"it has no {name}")


def checksum(arrays: Mapping[str, np.ndarray], record: str, with_forms: bool = True) -> str:
    """A CRC-32 of a record and of arrays, `with_forms` also of their names, types and shapes."""
    total = zlib.crc32(record.encode())
    for name, array in sorted(arrays.items()):
        form = f"{name} {array.dtype.name} {list(array.shape)}" * with_forms
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(form.encode(), total))
    return str(total)


def read_arrays(path: Path, newest: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The arrays of a safetensors file, our description of them, and all its metadata."""
    with safe_open(path, "numpy") as opened:
        description = parsed((opened.metadata() or {})["tether"], newest, path)
        return opened.get_tensors(), description, opened.metadata()
