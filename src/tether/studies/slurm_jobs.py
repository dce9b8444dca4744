"""Runs a study's jobs on Slurm through submitit, which this module needs."""

import contextlib
import math
import os
import re
import signal
import time
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

from tether.errors import TetherError
from tether.studies.child import Child, InChild
from tether.studies.cores import claimed_cores

# Slurm's manual asks that sacct not be called in a tight loop, since each call is a request to its database.
_SACCT_SECONDS = 30
# Looking for a job's result touches the shared file system.
_RESULT_SECONDS = 1
# submitit has Slurm warn a job 90 seconds before its time is up.
_SAVING_SECONDS = 60
# After SIGTERM, Slurm requeues or kills a job within about this long.
_PREEMPTION_SECONDS = 300
# From any other state, such as SUSPENDED or REQUEUE_HOLD, a job may still go on.
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "REVOKED",
    "TIMEOUT",
)


def minutes(text: str) -> int:
    """Reads a time limit in any of sbatch's forms. Like sbatch, it rounds up."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not found:
        raise TetherError(f"Slurm's time must be minutes, or as in 01:30:00 or 2-12:00:00, not {text!r:.60}.")
    days = found[1]
    parts = [int(part) for part in found[2].split(":")]
    starts_with_hours = days is not None or len(parts) == 3
    seconds_in_part = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(part * size for part, size in zip(parts, seconds_in_part, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


class SlurmExecutor:
    """One of submitit's executors, whose jobs are requeued when their time is up and are watched sparingly."""

    def __init__(self, executor: submitit.Executor) -> None:
        self._executor = executor
        self._watcher = _Watcher()
        # submitit computes with the time limit when a job is signalled, and so needs a number.
        if isinstance(executor.parameters.get("time"), str):
            executor.parameters["time"] = minutes(executor.parameters["time"])

    def submit(self, work: InChild, job: bytes) -> "_Job":
        submitted = self._executor.submit(_Requeueable(work), job)
        if isinstance(submitted, submitit.SlurmJob):
            submitted.watcher = self._watcher
            self._watcher.register_job(submitted.job_id)
        return _Job(submitted)


class _Requeueable:
    """submitit requeues a job only if its function has a method `checkpoint`."""

    def __init__(self, work: InChild) -> None:
        self._work = work

    def __call__(self, job: bytes) -> Any:
        count = int(os.environ.get("SLURM_CPUS_PER_TASK", self._work.cores))
        with claimed_cores(count) as cores, contextlib.closing(Child(cores)) as self._child:
            result = self._child.do(job, self._work.home)
        if self._child.exit_status == -signal.SIGTERM:
            # The job is being preempted. A result would tell the study that it will not come back.
            time.sleep(_PREEMPTION_SECONDS)
        return result

    def checkpoint(self, job: bytes) -> submitit.helpers.DelayedSubmission:
        """The same job again carries its run on from the checkpoint that is saved here."""
        self._child.interrupt(_SAVING_SECONDS)
        return submitit.helpers.DelayedSubmission(_Requeueable(self._work), job)


class _Watcher(SlurmInfoWatcher):
    """submitit's own calls sacct after every submission, and takes a suspended job for one that has ended."""

    def __init__(self) -> None:
        super().__init__()
        self._next_call = 0.0

    def update_if_long_enough(self, mode: str) -> None:
        if mode != "cache" and time.monotonic() >= self._next_call:
            self._next_call = time.monotonic() + _SACCT_SECONDS
            self.update()

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        # sacct may add to a state, as in "CANCELLED by 1000".
        return self.get_state(job_id, mode).startswith(_ENDED)


class _Job:
    """What a study asks of a future."""

    def __init__(self, job: submitit.Job) -> None:
        self._job = job
        self._done = False
        self._next_look = 0.0

    def done(self) -> bool:
        if not self._done and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _RESULT_SECONDS
            self._done = self._job.done()
            if self._done:
                self._remove_pickle()
        return self._done

    def result(self) -> Any:
        return self._job.result()

    def cancel(self) -> None:
        self._job.cancel()
        self._remove_pickle()

    def _remove_pickle(self) -> None:
        """It holds the environment's arguments, which may be passwords."""
        self._job.paths.submitted_pickle.unlink(missing_ok=True)
