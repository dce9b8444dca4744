"""Keeps a simulator's `os.chdir` apart from the program's working folder.

A simulator runs in the folder that it moved to. When Tether returns, the program is back in its own folder.
A simulator may move only once, as when it is imported, so the next call that makes one goes to its folder again.
"""

import contextlib
import os
from collections.abc import Iterator

# For each working folder of the program, the folder that simulators moved to from there.
_MOVED_TO: dict[str, str] = {}


def current() -> str | None:
    """The working folder, or None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def go_to(folder: str | None) -> None:
    """Does nothing if the folder is gone, as a simulator's temporary one may be."""
    if folder and os.path.isdir(folder):
        os.chdir(folder)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Returns to the present folder afterwards, and remembers where the code within has moved to."""
    start = current()
    try:
        yield
    finally:
        end = current()
        if start and end != start:
            go_to(start)
            if end:
                _MOVED_TO[start] = end


def go_to_simulators_folder() -> None:
    """Undoes the last return of `kept` to the present folder."""
    go_to(_MOVED_TO.pop(current() or "", None))


@contextlib.contextmanager
def visiting(folder: str | None) -> Iterator[None]:
    """Goes to a folder for a while. If the code within moves on from there, it stays where it has moved to."""
    start = current()
    if start == folder:
        yield
        return
    go_to(folder)
    try:
        yield
    finally:
        if current() == folder:
            go_to(start)
