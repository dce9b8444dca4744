"""Keeps standard output for a result that a program will read."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO

# Whether the process ends with the command, or goes on, as under a test.
whole_process = False


@contextlib.contextmanager
def reserved_output() -> Iterator[TextIO]:
    """Gives the only way to standard output. What Python, C or a child process prints goes to standard error.

    Where this process is the command, that lasts until it ends, since a simulator may have its last word at exit.
    """
    ours = sys.stdout
    ours.flush()
    with open(os.dup(1), "w", encoding="utf-8") as kept, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield kept if whole_process or ours is sys.__stdout__ else ours
        finally:
            if not whole_process:
                _flush_buffers()
                os.dup2(kept.fileno(), 1)


def _flush_buffers() -> None:
    if sys.__stdout__:
        sys.__stdout__.flush()
    ctypes.CDLL(None if os.name == "posix" else "ucrtbase").fflush(None)
