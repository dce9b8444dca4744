"""Stops a simulator's `os.chdir` from changing the working folder of the user's program.

A simulator runs in the folder that it moved to. When Tether returns, the program is back in its own folder.
A simulator may move only once, such as on import. So Tether remembers that folder, and goes there again the next time
that it makes an environment.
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
    """Change the working folder, unless the folder no longer exists, as can happen to a simulator's temporary one."""
    if folder and os.path.isdir(folder):
        os.chdir(folder)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Restore the working folder after the `with` block, and remember the folder that the block moved to."""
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
    """Go back to the folder that a simulator was in when `restoring` last restored the current one."""
    go_to(_MOVED_TO.pop(current() or "", None))


@contextlib.contextmanager
def visiting(folder: str | None) -> Iterator[None]:
    """Run the `with` block in a folder, and then return. If the block moves to yet another folder, stay there."""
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
