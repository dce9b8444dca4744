"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import contextlib
import os
import signal
import socket
import threading
import time
from types import FrameType
from typing import Any, Self

# After a signal, the simulator has this long to finish its step before it is interrupted.
_GRACE_SECONDS = 2.0
# After that interruption, a process that received SIGTERM has this long to exit before it is ended by force.
_FORCED_EXIT_SECONDS = 5.0

# The requests whose signal handlers are installed, outermost first.
_INSTALLED: list["StopRequest"] = []


class StopRequest:
    """A context manager that records SIGINT and SIGTERM. Calling it returns whether either has arrived.

    The first signal only sets the attribute `signal`. A second Ctrl-C raises `KeyboardInterrupt` at once. On exit the
    previous handlers are restored, and a SIGTERM is passed on to them.

    Python runs a signal handler only after compiled code returns, so a simulator that hangs would block the request.
    Another thread can detect that with `overdue`, and interrupt the simulator with `force`.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._previous_wakeup_descriptor = -1
        # The number of each signal is written to this pair of sockets at once, even while compiled code runs.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._pending_signal = 0
        self._pending_since: float | None = None
        self._forced = False
        self._forced_exit = threading.Timer(_FORCED_EXIT_SECONDS, os._exit, [128 + signal.SIGTERM])

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        # Only the main thread may install signal handlers.
        if threading.current_thread() is threading.main_thread():
            _INSTALLED.append(self)
            descriptor = self._wakeup_writer.fileno()
            self._previous_wakeup_descriptor = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that was not installed from Python, and so could not be restored.
                if signal.getsignal(number) is not None:
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._forced_exit.cancel()
        self.restore_handlers()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
        if self.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    def overdue(self) -> bool:
        """Return whether a signal has waited too long for the main thread to stop. Call this from another thread."""
        with contextlib.suppress(OSError):
            received = set(self._wakeup_reader.recv(64))
            for number in self._previous_handlers.keys() & received:
                self._pending_signal = number
                if self._pending_since is None:
                    self._pending_since = time.monotonic()
        if self._pending_since is None or self._forced:
            return False
        return time.monotonic() - self._pending_since > _GRACE_SECONDS

    def force(self) -> None:
        """Interrupt the main thread. After a SIGTERM, the process soon exits even if that thread does not respond."""
        self._forced = True
        if self._pending_signal == signal.SIGTERM:
            self._forced_exit.start()
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, self._pending_signal)
        else:
            signal.raise_signal(self._pending_signal)

    def restore_handlers(self) -> None:
        if self in _INSTALLED:
            _INSTALLED.remove(self)
            signal.set_wakeup_fd(self._previous_wakeup_descriptor)
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.signal == signal.SIGINT
        self.signal = number
        if is_second_ctrl_c or self._forced:
            raise KeyboardInterrupt


def _restore_handlers_after_fork() -> None:
    """If the simulator forks a process, a signal to that process must not stop the run."""
    while _INSTALLED:
        _INSTALLED[-1].restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handlers_after_fork)
