"""A child process that is one member of a run. It tells the process that started it all that happens."""

import io
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from tether.envs.workers.child_process import unpacked
from tether.errors import TetherError, user_code_error
from tether.runs.observer import Observer
from tether.runs.session import execute
from tether.training.cluster import Cluster

# How the runtime's errors name themselves when a peer has gone.
_PEER_WORDS = ("gloo", "nccl", "coordination", "barrier")


class _Relay(Observer):
    """Only one member speaks for the run."""

    def __init__(self, line: Connection, speaks: bool) -> None:
        self._line, self._speaks = line, speaks

    def send(self, kind: str, *content: Any) -> None:
        if self._speaks or kind not in vars(Observer):
            self._line.send_bytes(cloudpickle.dumps((kind, content)))

    def started(self, *content: Any) -> None:  # type: ignore[override]
        self.send("started", *content)

    def reported(self, line: dict[str, Any]) -> bool:
        self.send("reported", line)
        return self._speaks and self._line.recv()

    def evaluating(self, progress: str) -> None:
        self.send("evaluating", progress)

    def notice(self, message: str) -> None:
        self.send("notice", message)


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main(descriptor: int, log: int) -> None:
    # Python's own output still reaches the user. The runtime's, pages of it on any fault, goes to a log.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(log, 2)
    os.set_inheritable(descriptor, False)
    # A SIGTERM is handled by the run, which stops all members together.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    line = Connection(descriptor)
    relay = _Relay(line, speaks=False)
    try:
        task, membership, speaks, device = unpacked(io.BytesIO(line.recv_bytes()))
        relay = _Relay(line, speaks)
        cluster = Cluster(membership, task.plan.options.processes, device)
        relay.send("joined")
        relay.send("done", execute(task, relay, cluster))
    except TetherError as error:
        relay.send("failed", error)
    except Exception as error:
        lost = any(word in str(error).lower() for word in _PEER_WORDS)
        relay.send("lost") if lost else relay.send("failed", user_code_error("a process of the run failed", error))
    finally:
        # Leaving in the usual way would wait for peers that may be dead.
        sys.stdout.flush()
        os._exit(0)
