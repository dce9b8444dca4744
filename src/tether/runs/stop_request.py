"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import contextlib
import os
import signal
import socket
import threading
import time
from types import FrameType
from typing import Any, Self

# A simulator has this long to finish its step after a signal. Once it is interrupted, a SIGTERM has this long more.
_GRACE_SECONDS, _LAST_SECONDS = 2.0, 5.0

_ENTERED: list["StopRequest"] = []


class StopRequest:
    """While entered, the first signal only sets `signal`, and a second Ctrl-C interrupts at once.

    On leaving, the caller's handlers return, and a SIGTERM is passed on to them.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._before: dict[int, Any] = {}
        self._since, self._forced = 0.0, False
        self._last_resort = threading.Timer(_LAST_SECONDS, os._exit, [128 + signal.SIGTERM])
        self._ear, self._mouth = socket.socketpair()

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        for end in (self._ear, self._mouth):
            end.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            _ENTERED.append(self)
            # A handler runs only once compiled code returns, but this is written to at once.
            self._wakeup = signal.set_wakeup_fd(self._mouth.fileno(), warn_on_full_buffer=False)
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:
                    self._before[number] = signal.signal(number, self._receive)
        return self

    def overdue(self) -> bool:
        """For another thread: whether a signal has waited too long for the main one."""
        with contextlib.suppress(OSError):
            for number in self._before.keys() & set(self._ear.recv(64)):
                self._heard, self._since = number, self._since or time.monotonic()
        return bool(self._since) and time.monotonic() - self._since > _GRACE_SECONDS and not self._forced

    def force(self) -> None:
        """Interrupts the main thread. After a SIGTERM, the process then ends even if that does not yield."""
        self._forced = True
        if self._heard == signal.SIGTERM:
            self._last_resort.start()
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, self._heard)
        else:
            signal.raise_signal(self._heard)

    def __exit__(self, *exception: Any) -> None:
        self._last_resort.cancel()
        self.restore()
        self._ear.close()
        self._mouth.close()
        if self.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    def restore(self) -> None:
        if self in _ENTERED:
            _ENTERED.remove(self)
            signal.set_wakeup_fd(self._wakeup)
            for number, handler in self._before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        again, self.signal = self.signal == number == signal.SIGINT, number
        if again or self._forced:
            raise KeyboardInterrupt


def _after_fork() -> None:
    """A signal to a process that the simulator forked is none of the run's."""
    while _ENTERED:
        _ENTERED[-1].restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
