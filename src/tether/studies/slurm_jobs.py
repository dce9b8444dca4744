"""Runs a study's jobs on Slurm. This module needs the optional package submitit."""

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
from tether.studies.child import Child, RunInChild
from tether.studies.cores import claimed_cores

# Slurm's manual asks that sacct not be called in a tight loop, since each call is a request to its database.
_SACCT_SECONDS = 30
# Looking for a job's result touches the shared file system, so it is done at most this often.
_RESULT_SECONDS = 1
# submitit has Slurm warn a job 90 seconds before its time is up. The run may use this much of that to save.
_SAVING_SECONDS = 60
# After SIGTERM, Slurm requeues or kills a job within about this long.
_PREEMPTION_SECONDS = 300
# From any other state, such as SUSPENDED or REQUEUE_HOLD, a job may still go on.
_FINAL_STATES = (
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


def parse_minutes(text: str) -> int:
    """Read a time limit in any of sbatch's forms. Like sbatch, this rounds up to whole minutes."""
    match = re.fullmatch(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})", text.strip())
    if not match:
        raise TetherError(f"Slurm's time must be minutes, or as in 01:30:00 or 2-12:00:00, not {text!r:.60}.")
    days = match["days"]
    parts = [int(part) for part in match["clock"].split(":")]
    starts_with_hours = days is not None or len(parts) == 3
    seconds_in_part = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(part * size for part, size in zip(parts, seconds_in_part, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


class SlurmExecutor:
    """Wraps one of submitit's executors, so that a job is requeued when its time is up, and Slurm is seldom polled."""

    def __init__(self, executor: submitit.Executor) -> None:
        self._executor = executor
        self._watcher = _Watcher()
        # submitit does arithmetic with the time limit when a job is signalled, so the limit must be a number.
        if isinstance(executor.parameters.get("time"), str):
            executor.parameters["time"] = parse_minutes(executor.parameters["time"])

    def submit(self, run_in_child: RunInChild, job: bytes) -> "_Future":
        submitted = self._executor.submit(_Requeueable(run_in_child), job)
        if isinstance(submitted, submitit.SlurmJob):
            submitted.watcher = self._watcher
            self._watcher.register_job(submitted.job_id)
        return _Future(submitted)


class _Requeueable:
    """The function that runs on the cluster. submitit requeues a job only if its function has a `checkpoint` method."""

    def __init__(self, run_in_child: RunInChild) -> None:
        self._run_in_child = run_in_child

    def __call__(self, job: bytes) -> Any:
        core_count = int(os.environ.get("SLURM_CPUS_PER_TASK", self._run_in_child.core_count))
        with claimed_cores(core_count) as cores, contextlib.closing(Child(cores)) as self._child:
            result = self._child.run(job, self._run_in_child.start_folder)
        if self._child.exit_status == -signal.SIGTERM:
            # The job is being preempted. Returning a result now would tell the study that the job will not come back.
            time.sleep(_PREEMPTION_SECONDS)
        return result

    def checkpoint(self, job: bytes) -> submitit.helpers.DelayedSubmission:
        """Make the run save a checkpoint, and submit the same job again, which will continue from there."""
        self._child.interrupt(_SAVING_SECONDS)
        return submitit.helpers.DelayedSubmission(_Requeueable(self._run_in_child), job)


class _Watcher(SlurmInfoWatcher):
    """Reads the states of jobs from sacct.

    submitit's own watcher calls sacct after every submission, and takes a suspended job for one that has ended.
    """

    def __init__(self) -> None:
        super().__init__()
        self._next_call = 0.0

    def update_if_long_enough(self, mode: str) -> None:
        if mode != "cache" and time.monotonic() >= self._next_call:
            self._next_call = time.monotonic() + _SACCT_SECONDS
            self.update()

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        # sacct may add to a state, as in "CANCELLED by 1000".
        return self.get_state(job_id, mode).startswith(_FINAL_STATES)


class _Future:
    """Gives a submitit job the three methods of a future that the scheduler uses."""

    def __init__(self, job: submitit.Job) -> None:
        self._job = job
        self._done = False
        self._next_check = 0.0

    def done(self) -> bool:
        if not self._done and time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _RESULT_SECONDS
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
        """The pickled job holds the environment's arguments, which may be passwords."""
        self._job.paths.submitted_pickle.unlink(missing_ok=True)
