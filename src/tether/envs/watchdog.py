"""Notices a call to a simulator that does not return, and says where it is."""

import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from tether.errors import is_tether_code

# A call is stuck once it has taken this long, and this many times as long as any before it.
STUCK_SECONDS, _STUCK_MULTIPLE = 20.0, 10
_LOOK_SECONDS = 0.5


class Watchdog:
    """While a call lasts, `waiting` is called now and then from another thread, and told whether it is stuck.

    The call cannot end meanwhile, so `waiting` may use whatever the caller has left alone.
    """

    def __init__(self, waiting: Callable[[bool], None] = lambda stuck: None) -> None:
        self.waiting, self._gate, self._closed = waiting, threading.Lock(), threading.Event()
        self._call: tuple[float, Callable[[], str], int] | None = None
        self.longest = 0.0
        threading.Thread(target=self._watch, name="tether watchdog", daemon=True).start()

    def run(self, call: Callable[[], Any], where: Callable[[], str]) -> Any:
        self._call = (start := time.monotonic()), where, threading.get_ident()
        try:
            return call()
        finally:
            with self._gate:
                self._call, self.longest = None, max(self.longest, time.monotonic() - start)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        told = None
        while not self._closed.wait(_LOOK_SECONDS):
            with self._gate:
                if (call := self._call) and (waited := time.monotonic() - call[0]) > _LOOK_SECONDS:
                    stuck = waited > max(STUCK_SECONDS, _STUCK_MULTIPLE * self.longest)
                    if stuck and call is not told:
                        told = call
                        _say(f"{call[1]()} has not returned for {waited:.0f} s, and may be stuck.{_frames(call[2])}")
                    self.waiting(stuck)


def _frames(thread: int) -> str:
    stack = traceback.extract_stack(sys._current_frames()[thread])
    last = max(place for place, frame in enumerate(stack) if is_tether_code(frame))
    theirs = "".join(traceback.format_list(stack[last + 1 :])).rstrip()
    return f" It is at:\n{theirs}" if theirs else ""


def _say(message: str) -> None:
    """Past any filter, which could hide it or end this thread."""
    warnings.showwarning(message, RuntimeWarning, "tether", 0)
