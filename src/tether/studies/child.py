"""The child process that does a study's jobs.

A crash in a child loses one run, and not the study. A child can do several jobs in turn, and then starts up only once.
The parent sends it pickled jobs on its standard input, and reads pickled results from its standard output.
"""

import contextlib
import io
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from tether.envs import working_folder
from tether.envs.workers import child_process
from tether.errors import RunFailed, TetherError, user_code_error
from tether.studies.cores import claimed_cores

# By default, a process's first array on a GPU takes three quarters of its memory, which leaves none for the other runs.
SHARED_GPU_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# Each thread of the local executor keeps its child here.
_this_thread = threading.local()


class Child:
    """The parent's handle on a child: a fresh Python interpreter, which starts with the first job.

    If `cores` are given, the child runs only on those. It ends when its parent does.
    """

    def __init__(self, cores: Sequence[int] = ()) -> None:
        self._cores = list(cores)
        self._process: Any = None
        self.exit_status: int | None = None  # set if the process died during a job

    def _start_process(self) -> Any:
        code = "from tether.studies.child import main; main()"
        if self._cores:
            code = f"import os; os.sched_setaffinity(0, {self._cores}); {code}"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # In a session of its own, the child does not receive the terminal's Ctrl-C.
            start_new_session=True,
            env=SHARED_GPU_VARIABLES | dict(os.environ),
        )

    def run(self, job: bytes, start_folder: str) -> Any:
        """Run a pickled job with `start_folder` as its working folder. Return its result, or return its error."""
        if self._process is None:
            self._process = self._start_process()
        # Another thread may close this child meanwhile.
        process = self._process
        try:
            pickle.dump((job, start_folder), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError):
            self.close()
            self.exit_status = process.returncode
            return RunFailed(f"its process died ({child_process.describe_exit(process.returncode)}).")

    def interrupt(self, seconds: float) -> None:
        """Stop the current job as Ctrl-C would, and wait up to this many seconds for its run to save."""
        process = self._process
        if process is not None:
            process.send_signal(signal.SIGINT)
            select.select([process.stdout], [], [], seconds)

    def close(self) -> None:
        process = self._process
        if process is not None:
            self._process = None
            process.kill()
            process.communicate()


def assign_child_to_thread(unassigned: "queue.Queue[Child]") -> None:
    """Take a child from the queue, to run all the jobs of the calling thread."""
    _this_thread.child = unassigned.get()


@dataclass(frozen=True)
class RunInChild:
    """The function that an executor calls with each pickled job.

    It uses the thread's own child if there is one. Otherwise it starts a child on `core_count` cores for this one job.
    """

    start_folder: str
    core_count: int

    def __call__(self, job: bytes) -> Any:
        if hasattr(_this_thread, "child"):
            return _this_thread.child.run(job, self.start_folder)
        with claimed_cores(self.core_count) as cores, contextlib.closing(Child(cores)) as child:
            return child.run(job, self.start_folder)


def main() -> None:
    # The pipes are moved off standard input and output, so that a simulator that reads or prints cannot disturb them.
    from_parent = os.fdopen(os.dup(0), "rb")
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if "SUBMITIT_EXECUTOR" in os.environ:
        # Slurm sends this signal when a job's time is nearly up. The parent handles it, and it must not kill the run.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    jobs = queue.Queue[tuple[bytes, str]]()
    threading.Thread(target=_receive_jobs, args=(from_parent, jobs), daemon=True).start()
    while True:
        job, start_folder = jobs.get()
        working_folder.go_to(start_folder)
        to_parent.write(pickle.dumps(_result_or_error(job)))
        to_parent.flush()
        _release_compiled_code()


def _release_compiled_code() -> None:
    """JAX keeps each run's compiled code in hundreds of memory mappings, and Linux aborts a process at 65,530."""
    # JAX is slow to import, so this process starts without it.
    import jax

    jax.clear_caches()


def _receive_jobs(from_parent: BinaryIO, jobs: "queue.Queue[tuple[bytes, str]]") -> None:
    """Queue each job that arrives. When the parent's pipe closes, end this process, even in the middle of a job."""
    try:
        while True:
            jobs.put(pickle.load(from_parent))
    finally:
        os._exit(0)


def _result_or_error(pickled_job: bytes) -> Any:
    try:
        # Unpickling may import the simulator, and an import may change the working folder.
        with working_folder.restoring():
            job = child_process.unpack_job(io.BytesIO(pickled_job))
        with working_folder.restoring():
            return job()
    except TetherError as error:
        return error
    except (Exception, SystemExit) as error:
        return user_code_error("it failed", error)
