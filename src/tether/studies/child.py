"""A process that does a study's jobs one after another, so that a crash costs one run and start-up is paid once."""

import io
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tether.envs import children
from tether.errors import RunFailed, TetherError, users_fault

_own = threading.local()


class Child:
    """It is a fresh interpreter, held to some `cores` where the system allows. It ends when its parent does."""

    def __init__(self, cores: Sequence[int] = ()) -> None:
        self._cores = list(cores)
        self._process: Any = None

    def _started(self) -> Any:
        pin = f"import os; os.sched_setaffinity(0, {self._cores}); " if self._cores else ""
        command = [sys.executable, "-P", "-c", f"{pin}from tether.studies.child import main; main()"]
        # Its own session keeps Ctrl-C from it.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def do(self, job: bytes) -> Any:
        process = self._process = self._process or self._started()
        try:
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError):
            self.close()
            return RunFailed(f"its process died ({children.death(process.returncode)}).")

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


def adopt(spare: "queue.Queue[Child]") -> None:
    """Gives this thread a child to keep."""
    _own.child = spare.get()


def carry_out(job: bytes) -> Any:
    """What an executor runs. It gives the job's result, or its error."""
    if hasattr(_own, "child"):
        return _own.child.do(job)
    child = Child()
    try:
        return child.do(job)
    finally:
        child.close()


def _listen(jobs: "queue.Queue[bytes]", source: Any) -> None:
    try:
        while True:
            jobs.put(pickle.load(source))
    finally:
        os._exit(0)


def main() -> None:
    # What the environment reads or prints must not meet the jobs.
    source, results, jobs = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), queue.Queue[bytes]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_listen, args=(jobs, source), daemon=True).start()
    while True:
        try:
            result = children.unpacked(io.BytesIO(jobs.get()))()
        except TetherError as error:
            result = error
        except (Exception, SystemExit) as error:
            result = users_fault("it failed", error)
        results.write(pickle.dumps(result))
        results.flush()
