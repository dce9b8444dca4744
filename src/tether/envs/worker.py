"""A process that steps its share of the copies on command. It never imports JAX."""

import atexit
import contextlib
import ctypes
import mmap
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NamedTuple

from tether.envs.board import Board, whereabouts
from tether.envs.children import unpacked
from tether.envs.copies import Copies
from tether.envs.costs import Cost, CostReader
from tether.envs.recovery import Recovering
from tether.envs.source import Source
from tether.envs.watchdog import Watchdog
from tether.errors import users_fault
from tether.spaces import Spaces

STEP, RESET, DONE, FAILED = b"s", b"r", b".", b"!"
_SPIN_SECONDS = 0.001
_SET_PARENT_DEATH_SIGNAL = 1


class Job(NamedTuple):
    source: Source
    spaces: Spaces
    costs: tuple[Cost, ...]
    cap: int | None
    copies: int
    replace_failed: bool

    def make(self, render_mode: str | None = None) -> Any:
        return self.guarded(self.source.make(render_mode), render_mode)

    def guarded(self, env: Any, render_mode: str | None = None) -> Any:
        keys = [key for cost in self.costs for key in cost.keys]
        return Recovering(env, self.source, self.spaces, keys, render_mode) if self.replace_failed else env


class Line:
    """One end of the socket between the caller and a worker."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._poll = end, select.poll()
        self._poll.register(end, select.POLLIN)

    def ready(self, seconds: float) -> bool:
        """Waits for a byte. Waking a sleeping core costs as much as a step, so it first spins, yielding to others."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while time.perf_counter() < deadline:
            if self._poll.poll(0):
                return True
            os.sched_yield()
        return bool(self._poll.poll(seconds * 1000))


def _end_children() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)


def _ending_with_parent() -> Watchdog:
    """An idle worker ends when its socket closes. A busy one must be ended. Processes that it started go too."""
    parent = os.getppid()
    atexit.register(_end_children)
    if sys.platform == "linux":
        # Code that holds the GIL stops the watchdog too. So the parent's death also sends signal 3, whose handler is
        # C's alarm, which ends this process 3 seconds later.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGQUIT)
    return Watchdog(lambda stuck: None if os.getppid() == parent else os.killpg(0, signal.SIGKILL))


def serve(line: Line, memory: int, start: int, stop: int) -> None:
    watchdog = _ending_with_parent()
    job: Job = unpacked(sys.stdin.buffer)
    board = Board(job.spaces, job.copies, 1 + len(job.costs), lambda size: mmap.mmap(memory, size))
    envs = [watchdog.run(job.make, lambda: "making a copy in a worker") for _ in range(start, stop)]
    with contextlib.closing(Copies(envs, board, CostReader(job.costs), job.cap, start, borrowed=0)) as copies:
        while True:
            line.socket.sendall(DONE)
            line.ready(0)
            command = line.socket.recv(1)
            if not command:
                return
            watchdog.run(copies.step if command == STEP else copies.reset, lambda: whereabouts(copies))


def main(descriptor: int, *rest: int) -> None:
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    try:
        serve(Line(end), *rest)
    except Exception as error:
        with contextlib.suppress(OSError):
            end.sendall(FAILED + str(users_fault("in a worker", error)).encode(errors="replace"))
            end.shutdown(socket.SHUT_WR)
