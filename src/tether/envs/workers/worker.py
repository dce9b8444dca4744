"""A process that steps its share of the copies, or plays a whole stretch on them. It never imports JAX."""

import atexit
import contextlib
import ctypes
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import Recovering
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch
from tether.envs.costs import Cost, CostReader
from tether.envs.source import Source
from tether.envs.step_buffer import RawOutput, StepBuffer, whereabouts
from tether.envs.watchdog import Watchdog
from tether.envs.workers.child_process import unpacked
from tether.errors import RunFailed, user_code_error
from tether.spaces import Spaces

STEP, RESET, PLAY, DONE, PLAYED, FAILED = b"s", b"r", b"p", b".", b"=", b"!"
RETURNED = b"i"
_SPIN_SECONDS, _LOST_SECONDS, _REST_MULTIPLE = 0.001, 100e-6, 20
_SET_PARENT_DEATH_SIGNAL = 1


class Job(NamedTuple):
    source: Source
    spaces: Spaces
    costs: tuple[Cost, ...]
    cap: int | None
    num_envs: int
    replace_failed: bool

    def make(self, render_mode: str | None = None) -> Instance:
        return self.guarded(self.source.make(render_mode), render_mode)

    def guarded(self, env: Any, render_mode: str | None = None) -> Instance:
        if not self.replace_failed:
            return Instance(env)
        keys = [key for cost in self.costs for key in cost.keys]
        return Recovering(env, self.source, self.spaces, keys, render_mode)


class Segment(Protocol):
    """Steps that a process can play by itself on some `rows` of a batch, because the controller comes with them."""

    @property
    def rows(self) -> range: ...

    @property
    def length(self) -> int: ...

    def share(self, rows: range) -> "Segment":
        """The part for some of its rows."""

    def play(self, batch: Batch, stop: Callable[[], Any]) -> Any:
        """The result's `steps` is None if `stop` ended the play early."""


class Share(NamedTuple):
    """One process's part of a stretch, with what the whole batch's messages count from."""

    stretch: Segment
    first_env_index: int
    steps: int

    def play(self, num_envs: SerialSimulator, watchdog: Watchdog, stop: Callable[[], bool]) -> Any:
        """If it fails or is stopped, the other shares go no further than it has."""
        batch, last = (
            Batch(num_envs, watchdog, self.first_env_index, rows=self.stretch.rows),
            num_envs.step_buffer.last_step.data,
        )
        batch.steps, played = self.steps, None
        try:
            return (played := self.stretch.play(batch, lambda: batch.steps >= last[0] or stop()))
        finally:
            if not (played and played.steps):
                last[0] = 0 if stop() else min(last[0], batch.steps)


class Connection:
    """One end of the socket between the caller and a worker."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._poll, self._rested_by = end, select.poll(), 0.0
        self._poll.register(end, select.POLLIN)

    def spin(self) -> None:
        """Waits a moment for a byte without sleeping, since waking a core costs as much as a step.

        Where another process wants the core, spinning only loses it. So after each such loss it rests.
        """
        now = start = time.perf_counter()
        while self._rested_by <= now < start + _SPIN_SECONDS and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _LOST_SECONDS:
                self._rested_by = now + min(_REST_MULTIPLE * (now - before), 1)

    def ready(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1000))

    def send(self, kind: bytes, content: Any = None) -> None:
        """A letter, and for some letters one object."""
        body = b"" if content is None else pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(kind + len(body).to_bytes(8) + body if body else kind)

    def content(self) -> Any:
        return pickle.loads(self._exactly(int.from_bytes(self._exactly(8))))

    def _exactly(self, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            if not (more := self.socket.recv_into(memoryview(data)[done:])):
                raise ConnectionError
            done += more
        return data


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


def _pickled(returned: RawOutput) -> bytes:
    try:
        return cloudpickle.dumps(returned)
    except Exception as error:
        raise RunFailed(f"the controller's info cannot be sent from a worker ({error}). Use workers=0.") from error


def serve(line: Connection, memory: int, start: int, stop: int) -> None:
    watchdog = _ending_with_parent()
    job: Job = unpacked(sys.stdin.buffer)
    step_buffer = StepBuffer(job.spaces, job.num_envs, 1 + len(job.costs), lambda size: mmap.mmap(memory, size))
    envs = [watchdog.run(job.make, lambda: "making a copy in a worker") for _ in range(start, stop)]
    with contextlib.closing(
        SerialSimulator(envs, step_buffer, CostReader(job.costs), job.cap, start, borrowed=0)
    ) as num_envs:
        line.send(DONE)
        while command := line.socket.recv(1):
            if command == PLAY:
                # Nothing is sent during a stretch, so anything to be read is the caller's leaving.
                line.send(PLAYED, line.content().play(num_envs, watchdog, lambda: line.ready(0)))
                continue
            if command == RETURNED:
                line.send(PLAYED, _pickled(num_envs.returned(*line.content())))
                continue
            watchdog.run(num_envs.step if command == STEP else num_envs.reset, lambda: whereabouts(num_envs))
            line.send(DONE)
            line.spin()


def main(descriptor: int, *rest: int) -> None:
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    # A simulator's fork must not keep the line open after this process has died.
    os.register_at_fork(after_in_child=end.close)
    try:
        serve(Connection(end), *rest)
    except Exception as error:
        with contextlib.suppress(OSError):
            Connection(end).send(
                FAILED, str(error if type(error) is RunFailed else user_code_error("in a worker", error))
            )
