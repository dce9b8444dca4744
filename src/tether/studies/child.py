"""A process that does a study's jobs one after another, so that a crash costs one run and start-up is paid once."""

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
from typing import Any

from tether.envs import working_folder
from tether.envs.workers import child_process
from tether.errors import RunFailed, TetherError, user_code_error
from tether.studies.cores import claimed_cores

# By default a process's first array on a GPU takes three quarters of the card, which leaves none for the other runs.
SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

_own = threading.local()


class Child:
    """It is a fresh interpreter, held to some `cores` where the system allows. It ends when its parent does."""

    def __init__(self, cores: Sequence[int] = ()) -> None:
        self._cores = list(cores)
        self._process: Any = None
        self.exit_status: int | None = None  # of its process, if that died at work

    def _started(self) -> Any:
        pin = f"import os; os.sched_setaffinity(0, {self._cores}); " if self._cores else ""
        command = [sys.executable, "-P", "-c", f"{pin}from tether.studies.child import main; main()"]
        variables = SHARED_GPU | dict(os.environ)
        # Its own session keeps Ctrl-C from it.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, env=variables
        )

    def do(self, job: bytes, home: str) -> Any:
        """Gives the job's result, or its error. The job starts in the working folder `home`."""
        process = self._process = self._process or self._started()
        try:
            pickle.dump((job, home), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError):
            self.close()
            self.exit_status = process.returncode
            return RunFailed(f"its process died ({child_process.death(process.returncode)}).")

    def interrupt(self, seconds: float) -> None:
        """As Ctrl-C does, and then waits for the run to save."""
        if process := self._process:
            process.send_signal(signal.SIGINT)
            select.select([process.stdout], [], [], seconds)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


def adopt(spare: "queue.Queue[Child]") -> None:
    """Gives this thread a child to keep."""
    _own.child = spare.get()


@dataclass(frozen=True)
class InChild:
    """What an executor calls with each job. A job starts in the folder `home`, and gets so many `cores`."""

    home: str
    cores: int

    def __call__(self, job: bytes) -> Any:
        if hasattr(_own, "child"):
            return _own.child.do(job, self.home)
        with claimed_cores(self.cores) as cores, contextlib.closing(Child(cores)) as child:
            return child.do(job, self.home)


def _listen(jobs: "queue.Queue[tuple[bytes, str]]", source: Any) -> None:
    try:
        while True:
            jobs.put(pickle.load(source))
    finally:
        os._exit(0)


def _result_of(job: bytes) -> Any:
    try:
        # Unpacking may import the simulator.
        with working_folder.kept():
            work = child_process.unpacked(io.BytesIO(job))
        with working_folder.kept():
            return work()
    except TetherError as error:
        return error
    except (Exception, SystemExit) as error:
        return user_code_error("it failed", error)


def main() -> None:
    # What the environment reads or prints must not meet the jobs.
    source = os.fdopen(os.dup(0), "rb")
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if "SUBMITIT_EXECUTOR" in os.environ:
        # Slurm warns of a job's end with this signal. The parent acts on it, and it must not kill the run.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    jobs = queue.Queue[tuple[bytes, str]]()
    threading.Thread(target=_listen, args=(jobs, source), daemon=True).start()
    while True:
        job, home = jobs.get()
        working_folder.go_to(home)
        results.write(pickle.dumps(_result_of(job)))
        results.flush()
