"""Decides whether a file that the user named may be written, so that nothing of theirs is ever replaced."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tether.errors import TetherError
from tether.storage.files import writing

# A file is recognised by this many bytes at each of its ends.
_INSPECTED_BYTES = 1 << 20


class FileKind(NamedTuple):
    """A kind of file that Tether writes, and how to recognise one."""

    name: str  # for messages, with its article
    start: bytes = b""  # a regular expression that the file's first bytes match
    end: bytes = b""  # the file's exact last bytes
    was_edited: Callable[[bytes], bool] | None = None  # tells from the content whether the user has changed the file


def destination(path: Path, kind: FileKind) -> Path:
    """Return the absolute path to write. A symbolic link is followed, so that writing does not replace the link.

    Raises:
        TetherError: If something is there, other than an empty file or an unedited file of this kind from Tether.
    """
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not _is_replaceable(target, kind):
        raise TetherError(
            f"{path} exists, and is not {kind.name} that Tether wrote, so it would be lost. "
            "Choose another name, or remove it."
        )
    if kind.was_edited and os.path.exists(target) and kind.was_edited(target.read_bytes()):
        raise TetherError(
            f"{path} was edited after Tether wrote it, and the edits would be lost. Choose another name, or remove it."
        )
    return target


def _is_replaceable(path: Path, kind: FileKind) -> bool:
    if not os.path.isfile(path):
        return False
    with writing(path), path.open("rb") as file:
        start = file.read(_INSPECTED_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _INSPECTED_BYTES))
        end = file.read()
    if size == 0:
        return True
    return re.match(kind.start, start, re.DOTALL) is not None and end.endswith(kind.end)
