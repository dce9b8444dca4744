"""Interrupts a call that takes too long, such as a constructor that waits for a licence."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class DeadlineExceeded(BaseException):
    """The deadline has passed. This is not an `Exception`, so that a constructor's own retries do not swallow it."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `DeadlineExceeded` in the block after that long, even if it is waiting on a lock, a file or a socket.

    This needs a signal, so it works only in the main thread on POSIX. Elsewhere the block has no deadline.
    """
    if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise DeadlineExceeded

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM))
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGALRM, previous_handler or signal.SIG_DFL)
