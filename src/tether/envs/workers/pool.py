"""Divides a batch's environments between this process and workers, which step at once and share their arrays."""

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

from tether.envs.adapters.serial import REPLACE_FAILED_ADVICE, SerialSimulator
from tether.envs.batch import Batch
from tether.envs.costs import CostReader
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.envs.workers import child_process
from tether.envs.workers.connection import FAILED, GET_RAW_OUTPUT, PLAY, RESET, RESULT, STEP, Connection
from tether.envs.workers.worker import Job, Segment, SegmentShare
from tether.errors import RunFailed, TetherError

# The pool checks this often whether a worker that has not replied is still alive.
_POLL_SECONDS = 0.05
# A worker has this long to exit by itself before it is killed.
_EXIT_SECONDS = 2


def pack(job: Job) -> bytes:
    """Pickle what a worker needs to make its environments. Raises `TetherError` if workers cannot be used."""
    if os.name != "posix":
        raise TetherError("workers need Linux or macOS. Use workers=0.")
    try:
        return child_process.pack_job(job)
    except Exception as error:
        raise TetherError(f"the environment or a cost cannot be sent to a worker ({error}). Use workers=0.") from error


class _WorkerDied(RunFailed):
    """A worker ended without reporting an error."""


class _Worker:
    """The pool's handle on one worker process, which steps the environments whose indices are `rows`."""

    def __init__(self, memory_descriptor: int, rows: range) -> None:
        self.rows = rows
        self.name = f"the worker with environments {rows.start} to {rows.stop - 1}"
        self.process, end = child_process.start("tether.envs.workers.worker", memory_descriptor, rows.start, rows.stop)
        self.connection = Connection(end)

    def send_job(self, packed_job: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(packed_job)

    def send(self, command: bytes, content: Any = None) -> None:
        # If the worker has died, `receive_reply` reports it.
        with contextlib.suppress(OSError):
            self.connection.send(command, content)

    def has_replied_or_died(self) -> bool:
        return self.connection.is_readable(_POLL_SECONDS) or self.process.poll() is not None

    def receive_reply(self) -> Any:
        """Wait for the reply, and return its content if it has any. Raises `RunFailed` if the worker failed or died."""
        while not self.has_replied_or_died():
            pass
        with contextlib.suppress(ConnectionError):
            reply = self.connection.receive_kind() if self.connection.is_readable(0) else b""
            if reply == FAILED:
                raise RunFailed(self.connection.receive_content())
            if reply:
                return self.connection.receive_content() if reply == RESULT else None
        self.stop()
        raise _WorkerDied(
            f"{self.describe_death()}. "
            f"It may have run out of memory, or the simulator may have crashed; workers=0 uses no workers."
            f"{REPLACE_FAILED_ADVICE}"
        )

    def describe_death(self) -> str:
        return f"{self.name} died ({child_process.describe_exit(self.process.returncode)})"

    def stop(self) -> None:
        self.connection.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.process.wait(_EXIT_SECONDS) == 0:
                return
        # Killing the whole group also ends any processes that the worker's simulator started.
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class WorkerPool:
    """A simulator that steps the first environments (rows of the step buffer) here, and the others in workers.

    Attributes:
        can_play_segments: Whether `play` may be used, so that each process collects a rollout segment by itself.
    """

    replayable = True
    seeds_every_episode = True
    resets_on_next_step = False

    def __init__(self, job: Job, workers: int, first_env: Any) -> None:
        """`first_env` becomes environment 0. The pool does not close it."""
        self._job = job
        self._packed_job = pack(job)
        # A worker that died during a segment would lose all its steps, so replacing workers needs single steps.
        self.can_play_segments = not job.replace_failed
        self.costs = CostReader(job.costs)
        self._workers: list[_Worker] = []
        self._awaited_worker: _Worker | None = None

        # Rounding down gives the smallest share to this process, which also runs the policy.
        processes = workers + 1
        boundaries = [job.num_envs * index // processes for index in range(processes + 1)]
        self._local_rows, *worker_rows = (range(start, stop) for start, stop in itertools.pairwise(boundaries))

        memory_folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
        self._memory_file = tempfile.TemporaryFile(dir=memory_folder)  # noqa: SIM115
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._stop_workers)
            self.step_buffer = StepBuffer(
                job.spaces,
                job.num_envs,
                num_returns=1 + len(job.costs),
                allocate=self._allocate_shared_memory,
                training_cases=job.cases,
            )
            # Every worker is started before any is waited for, so that they all make their environments at once.
            for rows in worker_rows:
                self._workers.append(_Worker(self._memory_file.fileno(), rows))
            for worker in self._workers:
                worker.send_job(self._packed_job)
            local_envs = [first_env, *(job.make() for _ in self._local_rows[1:])]
            self._local = SerialSimulator(local_envs, self.step_buffer, self.costs, job.step_limit)
            on_failure.callback(self._local.close)
            for worker in self._workers:
                worker.receive_reply()
            on_failure.pop_all()

    def _allocate_shared_memory(self, size: int) -> mmap.mmap:
        self._memory_file.truncate(size)
        return mmap.mmap(self._memory_file.fileno(), size)

    @property
    def busy(self) -> str | int:
        return self._awaited_worker.name if self._awaited_worker else self._local.busy

    def returned(self, env_index: int, with_info: bool) -> RawOutput:
        for worker in self._workers:
            if env_index in worker.rows:
                worker.send(GET_RAW_OUTPUT, (env_index, with_info))
                worker.connection.spin()
                return pickle.loads(worker.receive_reply())
        return self._local.returned(env_index, with_info)

    def reset(self) -> None:
        self._run_in_every_process(RESET, self._local.reset)

    def step(self) -> None:
        self._run_in_every_process(STEP, self._local.step)

    def _run_in_every_process(self, command: bytes, run_locally: Callable[[], None]) -> None:
        for worker in self._workers:
            worker.send(command)
        run_locally()
        for index in range(len(self._workers)):
            self._wait_for_worker(index)
        self._awaited_worker = None

    def _wait_for_worker(self, index: int) -> None:
        worker = self._workers[index]
        self._awaited_worker = worker
        try:
            worker.connection.spin()
            worker.receive_reply()
            return
        except _WorkerDied:
            if not self._job.replace_failed:
                raise
        self._replace_worker(index)

    def _replace_worker(self, index: int) -> None:
        """Start a worker in place of one that died. The episodes of its environments are lost, and new ones start."""
        dead_worker = self._workers[index]
        warnings.warn(f"{dead_worker.describe_death()}, and is replaced", stacklevel=1)
        for env_index in dead_worker.rows:
            if self.step_buffer.active[env_index]:
                self.step_buffer.lose(env_index)
        worker = _Worker(self._memory_file.fileno(), dead_worker.rows)
        self._workers[index] = worker
        worker.send_job(self._packed_job)
        worker.receive_reply()
        worker.send(RESET)
        self._wait_for_worker(index)

    def play(self, segment: Segment, batch: Batch, stop: Callable[[], bool]) -> list[Any]:
        """Have each process choose actions and step its own environments for a whole segment, without waiting.

        Returns:
            The result of each process, in the order of their rows.
        """
        next_check_time = 0.0

        def poll_for_stop() -> bool:
            """Return `stop()`. If that is true or a worker has died, also tell every process to stop."""
            nonlocal next_check_time
            is_stopped = stop()
            has_dead_worker = False
            now = time.monotonic()
            if now > next_check_time:
                next_check_time = now + _POLL_SECONDS
                # A worker whose environment raised an error exits with status 0, and has set `last_step` itself.
                has_dead_worker = any(worker.process.poll() for worker in self._workers)
            if is_stopped or has_dead_worker:
                self.step_buffer.last_step[0] = 0  # each process stops once its count of steps reaches this
            return is_stopped

        def share_for(rows: range) -> SegmentShare:
            return SegmentShare(segment.share(rows), first_env_index=batch.first_env_index, steps_so_far=batch.steps)

        self.step_buffer.last_step[0] = batch.steps + segment.length
        for worker in self._workers:
            worker.send(PLAY, share_for(worker.rows))
        results = [share_for(self._local_rows).play(self._local, batch.watchdog, poll_for_stop)]
        for worker in self._workers:
            self._awaited_worker = worker
            # The watchdog times each of the worker's steps separately, so that a long segment does not look stuck.
            wait_for_progress = functools.partial(self._wait_for_progress, worker, poll_for_stop)
            has_finished = False
            while not has_finished:
                has_finished = batch.watchdog.run(wait_for_progress, batch.describe_current_call)
            results.append(worker.receive_reply())
        self._awaited_worker = None
        batch.steps += segment.length
        return results

    def _wait_for_progress(self, worker: _Worker, while_waiting: Callable[[], object]) -> bool:
        """Wait until a worker makes a step or ends its segment, and return whether it has ended the segment."""

        def counters() -> tuple[list[int], list[int]]:
            return self.step_buffer.episode[worker.rows].tolist(), self.step_buffer.episode_step[worker.rows].tolist()

        counters_before = counters()
        while not worker.has_replied_or_died():
            while_waiting()
            if counters() != counters_before:
                return False
        return True

    def close(self) -> None:
        self._stop_workers()
        self._local.close()

    def _stop_workers(self) -> None:
        # Closing every socket first lets the workers exit at the same time.
        for worker in self._workers:
            worker.connection.socket.close()
        for worker in self._workers:
            worker.stop()
        self._memory_file.close()
