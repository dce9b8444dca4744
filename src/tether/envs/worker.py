"""A process that steps its share of the copies on command. It never imports JAX."""

import contextlib
import mmap
import os
import select
import socket
import sys
import time
from typing import NamedTuple

from tether.envs.board import Board
from tether.envs.children import unpacked
from tether.envs.copies import Copies
from tether.envs.costs import Cost, CostReader
from tether.envs.source import Source
from tether.errors import users_fault
from tether.spaces import Spaces

STEP, RESET, DONE, FAILED = b"s", b"r", b".", b"!"
_SPIN_SECONDS = 0.001


class Job(NamedTuple):
    source: Source
    spaces: Spaces
    costs: tuple[Cost, ...]
    cap: int | None
    copies: int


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


def serve(line: Line, memory: int, start: int, stop: int) -> None:
    job: Job = unpacked(sys.stdin.buffer)
    board = Board(job.spaces, job.copies, 1 + len(job.costs), lambda size: mmap.mmap(memory, size))
    envs = [job.source.make() for _ in range(start, stop)]
    with contextlib.closing(Copies(envs, board, CostReader(job.costs), job.cap, start)) as copies:
        while True:
            line.socket.sendall(DONE)
            line.ready(0)
            command = line.socket.recv(1)
            if not command:
                return
            (copies.step if command == STEP else copies.reset)()


def main(descriptor: int, *rest: int) -> None:
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    try:
        serve(Line(end), *rest)
    except Exception as error:
        with contextlib.suppress(OSError):
            end.sendall(FAILED + str(users_fault("in a worker", error)).encode(errors="replace"))
            end.shutdown(socket.SHUT_WR)
