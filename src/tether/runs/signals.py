"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopRequest:
    """While entered, the first signal only sets `signal`, and a second Ctrl-C interrupts at once.

    On leaving, the caller's handlers return, and a SIGTERM is passed on to them.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._before: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:
                    self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        again, self.signal = self.signal == number == signal.SIGINT, number
        if again:
            raise KeyboardInterrupt
