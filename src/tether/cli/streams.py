"""Reserves standard output for a result that a program will read, such as JSON."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO

# True if this process exits when the command ends. It is False if a program, such as a test, calls `main` itself.
process_is_command = False

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


@contextlib.contextmanager
def reserved_output() -> Iterator[TextIO]:
    """Yield a stream to standard output, and send whatever Python, C or a child process prints to standard error.

    If this process is the command, the redirection is never undone, because a simulator may still print at exit.
    """
    python_stdout = sys.stdout
    python_stdout.flush()
    with (
        open(os.dup(_STDOUT_DESCRIPTOR), "w", encoding="utf-8") as real_stdout,
        contextlib.redirect_stdout(sys.stderr),
    ):
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        # A calling program that has replaced `sys.stdout` expects the result on its own stream.
        caller_captures_output = not process_is_command and python_stdout is not sys.__stdout__
        try:
            yield python_stdout if caller_captures_output else real_stdout
        finally:
            if not process_is_command:
                _flush_python_and_c_buffers()
                os.dup2(real_stdout.fileno(), _STDOUT_DESCRIPTOR)


def _flush_python_and_c_buffers() -> None:
    if sys.__stdout__:
        sys.__stdout__.flush()
    c_library = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
    c_library.fflush(None)
