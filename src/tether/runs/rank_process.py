"""One of the several processes that train a run together. Its rank is its number among them. `launch.py` starts it.

The child receives an `Assignment`, and then sends its parent messages of the form `(kind, arguments)`:

- "joined", once every rank has connected;
- the name of an `Observer` method, which the parent calls with the arguments;
- last of all, "done" with the `Run`, "failed" with an error, or "lost" if another rank has disappeared.
"""

import io
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from tether.envs.workers.child_process import unpack_job
from tether.errors import TetherError, user_code_error
from tether.limits.limit import Limit
from tether.runs.observer import Observer
from tether.runs.session import Task, execute
from tether.training.cluster import Cluster, Membership

# When another rank has disappeared, the error from JAX's distributed runtime contains one of these words.
_LOST_PEER_KEYWORDS = ("gloo", "nccl", "coordination", "barrier")


class Assignment(NamedTuple):
    task: Task
    membership: Membership
    reports: bool  # only one child of each parent reports progress, so that the user sees it once
    device: int | None  # the index of the GPU to use


def _send(parent: Connection, kind: str, *arguments: Any) -> None:
    parent.send_bytes(cloudpickle.dumps((kind, arguments)))


class _ForwardingObserver(Observer):
    """An observer that forwards each event to the parent process, or drops it if this child does not report."""

    def __init__(self, parent: Connection, reports: bool) -> None:
        self._parent = parent
        self._reports = reports

    def _forward(self, method: str, *arguments: Any) -> None:
        if self._reports:
            _send(self._parent, method, *arguments)

    def started(self, total_steps: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        self._forward("started", total_steps, limits, lines)

    def reported(self, metrics: dict[str, Any]) -> bool:
        self._forward("reported", metrics)
        return self._parent.recv() if self._reports else False

    def evaluating(self, progress: str) -> None:
        self._forward("evaluating", progress)

    def detail(self, message: str) -> None:
        self._forward("detail", message)

    def notice(self, message: str) -> None:
        self._forward("notice", message)


def _exit_when_parent_does() -> None:
    """Standard input is a pipe from the parent, so it reaches its end when the parent has gone."""
    while os.read(0, 1):
        pass
    os._exit(1)


def main(socket_descriptor: int, log_descriptor: int) -> None:
    # Python's error output still reaches the user. JAX's runtime writes pages on any fault, so that goes to the log.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(log_descriptor, 2)
    os.set_inheritable(socket_descriptor, False)
    # SIGTERM must not end this process. The run handles it, by stopping all ranks together.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_when_parent_does, daemon=True).start()
    parent = Connection(socket_descriptor)
    try:
        assignment: Assignment = unpack_job(io.BytesIO(parent.recv_bytes()))
        cluster = Cluster(assignment.membership, assignment.task.plan.options.processes, assignment.device)
        _send(parent, "joined")
        run = execute(assignment.task, _ForwardingObserver(parent, assignment.reports), cluster)
        _send(parent, "done", run)
    except TetherError as error:
        _send(parent, "failed", error)
    except Exception as error:
        if any(keyword in str(error).lower() for keyword in _LOST_PEER_KEYWORDS):
            _send(parent, "lost")
        else:
            _send(parent, "failed", user_code_error("a process of the run failed", error))
    finally:
        # An ordinary exit would wait for the other ranks, which may be dead.
        sys.stdout.flush()
        os._exit(0)
