"""Shares the copies between this process and workers, which step at the same time on one board."""

import contextlib
import functools
import itertools
import mmap
import os
import pickle
import signal
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from tether.envs.adapters.serial import CURE, SerialSimulator
from tether.envs.batch import Batch
from tether.envs.costs import CostReader
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.envs.workers import child_process
from tether.envs.workers.worker import FAILED, PLAY, PLAYED, RESET, RETURNED, STEP, Connection, Job, Segment, Share
from tether.errors import RunFailed, TetherError

_LOOK_SECONDS = 0.05


def pack(job: Job) -> bytes:
    if os.name != "posix":
        raise TetherError("workers need Linux or macOS. Use workers=0.")
    try:
        return child_process.packed(job)
    except Exception as error:
        raise TetherError(f"the environment or a cost cannot be sent to a worker ({error}). Use workers=0.") from error


class _Died(RunFailed):
    """A worker has gone without a word."""


class _Worker:
    def __init__(self, memory: int, rows: range) -> None:
        self.process, ours = child_process.start("tether.envs.workers.worker", memory, rows.start, rows.stop)
        self.rows, self.line = rows, Connection(ours)

    def brief(self, job: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(job)

    def send(self, command: bytes, content: Any = None) -> None:
        # If it has died, `wait` says why.
        with contextlib.suppress(OSError):
            self.line.send(command, content)

    def heard(self) -> bool:
        """Waits a little for it to answer or to die."""
        return self.line.ready(_LOOK_SECONDS) or self.process.poll() is not None

    def wait(self) -> Any:
        while not self.heard():
            pass
        with contextlib.suppress(ConnectionError):
            reply = self.line.socket.recv(1) if self.line.ready(0) else b""
            if reply == FAILED:
                raise RunFailed(self.line.content())
            if reply:
                return self.line.content() if reply == PLAYED else None
        self.stop()
        raise _Died(
            f"the worker with copies {self.rows.start} to {self.rows.stop - 1} died "
            f"({child_process.death(self.process.returncode)}). "
            f"It may have run out of memory, or the simulator may have crashed; workers=0 uses no workers.{CURE}"
        )

    def stop(self) -> None:
        self.line.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.process.wait(2) == 0:
                return
        # The processes that its simulator started go with it.
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class WorkerPool:
    """`first` is copy 0, which is someone else's to close."""

    replayable = seeds_every_episode = True
    resets_on_next_step = False

    def __init__(self, job: Job, workers: int, first: Any) -> None:
        self._job, self._packed = job, pack(job)
        # A worker that died in a stretch would take all its steps with it.
        self.plays_apart = not job.replace_failed
        # This process also runs the policy, so it takes the smallest share.
        edges = [job.num_envs * share // (workers + 1) for share in range(workers + 2)]
        self.costs, self._workers, self._own = CostReader(job.costs), [], None
        self._awaited: _Worker | None = None
        self._file = tempfile.TemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)  # noqa: SIM115

        def shared(size: int) -> mmap.mmap:
            self._file.truncate(size)
            return mmap.mmap(self._file.fileno(), size)

        try:
            self.step_buffer = StepBuffer(job.spaces, job.num_envs, 1 + len(job.costs), shared)
            for start, stop in itertools.pairwise(edges[1:]):
                self._workers.append(_Worker(self._file.fileno(), range(start, stop)))
            for worker in self._workers:
                worker.brief(self._packed)
            self._own = SerialSimulator(
                [first, *(job.make() for _ in range(1, edges[1]))], self.step_buffer, self.costs, job.cap
            )
            for worker in self._workers:
                worker.wait()
        except BaseException:
            self.close()
            raise

    @property
    def busy(self) -> str | int:
        assert self._own
        rows = self._awaited and self._awaited.rows
        return f"the worker with copies {rows.start} to {rows.stop - 1}" if rows else self._own.busy

    def returned(self, copy: int, with_info: bool) -> RawOutput:
        assert self._own
        for worker in self._workers:
            if copy in worker.rows:
                worker.send(RETURNED, (copy, with_info))
                worker.line.spin()
                return pickle.loads(worker.wait())
        return self._own.returned(copy, with_info)

    def reset(self) -> None:
        self._everywhere(RESET)

    def step(self) -> None:
        self._everywhere(STEP)

    def play(self, stretch: Segment, batch: Batch, stop: Callable[[], bool]) -> list[Any]:
        """Each share of `batch` plays its part, and none waits for another until the end."""
        assert self._own
        due = 0.0

        def over() -> bool:
            nonlocal due
            stopped, died = stop(), False
            if (now := time.monotonic()) > due:
                # One that only failed has said how far the rest may go, and ends with 0.
                due, died = now + _LOOK_SECONDS, any(worker.process.poll() for worker in self._workers)
            if stopped or died:
                self.step_buffer.last_step[0] = 0
            return stopped

        self.step_buffer.last_step[0] = batch.steps + stretch.length
        for worker in self._workers:
            worker.send(PLAY, Share(stretch.share(worker.rows), batch.first_env_index, batch.steps))
        own = Share(stretch.share(range(self._workers[0].rows.start)), batch.first_env_index, batch.steps)
        played = [own.play(self._own, batch.watchdog, over)]
        for worker in self._workers:
            self._awaited = worker
            while not batch.watchdog.run(functools.partial(self._watch, worker, over), batch.whereabouts):
                pass
            played.append(worker.wait())
        self._awaited, batch.steps = None, batch.steps + stretch.length
        return played

    def _watch(self, worker: _Worker, meanwhile: Callable[[], object]) -> bool:
        """True once it has ended its stretch, and False once it has made a step. So only a step can seem stuck."""

        def pulse() -> bytes:
            return (
                self.step_buffer.episode_step[worker.rows].tobytes() + self.step_buffer.episode[worker.rows].tobytes()
            )

        before = pulse()
        while not worker.heard():
            meanwhile()
            if pulse() != before:
                return False
        return True

    def _everywhere(self, command: bytes) -> None:
        assert self._own
        for worker in self._workers:
            worker.send(command)
        (self._own.step if command == STEP else self._own.reset)()
        for place in range(len(self._workers)):
            self._await(place)
        self._awaited = None

    def _await(self, place: int) -> None:
        worker = self._awaited = self._workers[place]
        try:
            worker.line.spin()
            return worker.wait()
        except _Died as death:
            if not self._job.replace_failed:
                raise
            warnings.warn(f"{str(death).partition('. ')[0]}, and is replaced", stacklevel=1)
        for copy in worker.rows:
            if self.step_buffer.active[copy]:
                self.step_buffer.lose(copy)
        worker = self._workers[place] = _Worker(self._file.fileno(), worker.rows)
        worker.brief(self._packed)
        worker.wait()
        worker.send(RESET)
        self._await(place)

    def close(self) -> None:
        for worker in self._workers:
            worker.line.socket.close()
        for worker in self._workers:
            worker.stop()
        self._file.close()
        if self._own:
            self._own.close()
