"""Warns when a call to a simulator does not return, and shows where the call is stuck."""

import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from tether.errors import is_tether_code

# A call counts as stuck only once it has taken this long.
STUCK_SECONDS = 20.0
# The call must also have taken this many times as long as the slowest call before it.
_STUCK_MULTIPLE = 10
_POLL_SECONDS = 0.5


class Watchdog:
    """A thread that watches the calls made through `run`.

    Attributes:
        waiting: Called from the watchdog's thread at intervals during a long call, with whether the call is stuck.
            `run` cannot return meanwhile, so `waiting` may safely use any data that the call itself does not change.
        longest: The duration of the slowest call so far, in seconds.
    """

    def __init__(self, waiting: Callable[[bool], None] = lambda is_stuck: None) -> None:
        self.waiting = waiting
        self.longest = 0.0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # The call in progress: its start time, its description and its thread.
        # It is a plain tuple, because one is built at every step.
        self._call: tuple[float, Callable[[], str], int] | None = None
        threading.Thread(target=self._watch, name="tether watchdog", daemon=True).start()

    def run(self, call: Callable[[], Any], describe: Callable[[], str]) -> Any:
        """Return `call()`. If it gets stuck, `describe()` gives the subject of the warning."""
        start = time.monotonic()
        self._call = (start, describe, threading.get_ident())
        try:
            return call()
        finally:
            with self._lock:
                self._call = None
                self.longest = max(self.longest, time.monotonic() - start)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        reported_call = None
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                call = self._call
                if call is None:
                    continue
                start, describe, thread_id = call
                seconds = time.monotonic() - start
                if seconds <= _POLL_SECONDS:
                    continue
                is_stuck = seconds > max(STUCK_SECONDS, _STUCK_MULTIPLE * self.longest)
                if is_stuck and call is not reported_call:
                    reported_call = call
                    _warn_of_stuck_call(describe(), seconds, thread_id)
                self.waiting(is_stuck)


def _warn_of_stuck_call(subject: str, seconds: float, thread_id: int) -> None:
    message = f"{subject} has not returned for {seconds:.0f} s, and may be stuck."
    stack = traceback.extract_stack(sys._current_frames()[thread_id])
    last_tether_frame = max(index for index, frame in enumerate(stack) if is_tether_code(frame))
    user_frames = "".join(traceback.format_list(stack[last_tether_frame + 1 :])).rstrip()
    if user_frames:
        message += f" It is at:\n{user_frames}"
    # `showwarning` bypasses the warning filters, which could hide the message, or raise it and end this thread.
    warnings.showwarning(message, RuntimeWarning, "tether", 0)
