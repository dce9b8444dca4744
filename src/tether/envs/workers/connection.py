"""The messages that the main process (the pool) and a worker process exchange over a socket.

A message is one byte, which some kinds follow with a pickled object. Actions and observations are not sent, because
they are in shared memory.
"""

import os
import pickle
import select
import socket
import time
from typing import Any

# Commands, from the pool to a worker.
STEP = b"s"  # step each of the worker's environments once
RESET = b"r"  # start a new episode in each of them
PLAY = b"p"  # take many steps, with the worker choosing the actions; followed by a `SegmentShare`
GET_RAW_OUTPUT = b"i"  # send an environment's unconverted observation and info; followed by `(env_index, with_info)`
# Replies, from a worker to the pool.
DONE = b"."  # the worker has started up, or has finished a STEP or a RESET; this is not the end of an episode
RESULT = b"="  # the answer to PLAY or GET_RAW_OUTPUT; followed by the result
FAILED = b"!"  # followed by the error's message

_LENGTH_BYTES = 8
_MAX_SPIN_SECONDS = 0.001
# If yielding the core takes longer than this, another process has used it.
_PREEMPTION_SECONDS = 100e-6
# Spinning is then paused for this many times as long as the core was lost, up to a maximum.
_PAUSE_MULTIPLE = 20
_MAX_PAUSE_SECONDS = 1


class Connection:
    """One end of the socket between the pool and a worker."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self._spinning_resumes_at = 0.0

    def spin(self) -> None:
        """Poll briefly for a message without sleeping, because waking a core takes as long as an environment's step.

        Spinning only wastes time when another process wants the core, so it is paused whenever that happens.
        """
        now = time.perf_counter()
        deadline = now + _MAX_SPIN_SECONDS
        while self._spinning_resumes_at <= now < deadline and not self._poll.poll(0):
            before_yield = now
            os.sched_yield()
            now = time.perf_counter()
            lost_seconds = now - before_yield
            if lost_seconds > _PREEMPTION_SECONDS:
                self._spinning_resumes_at = now + min(_PAUSE_MULTIPLE * lost_seconds, _MAX_PAUSE_SECONDS)

    def is_readable(self, timeout_seconds: float) -> bool:
        """Whether a message arrives, or the other end closes, within the timeout."""
        return bool(self._poll.poll(timeout_seconds * 1000))

    def send(self, kind: bytes, content: Any = None) -> None:
        if content is None:
            self.socket.sendall(kind)
            return
        body = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(kind + len(body).to_bytes(_LENGTH_BYTES) + body)

    def receive_kind(self) -> bytes:
        """Wait for the first byte of a message. The result is empty if the other end has closed."""
        return self.socket.recv(1)

    def receive_content(self) -> Any:
        length = int.from_bytes(self._receive_exactly(_LENGTH_BYTES))
        return pickle.loads(self._receive_exactly(length))

    def _receive_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        received = 0
        while received < size:
            count = self.socket.recv_into(memoryview(data)[received:])
            if count == 0:
                raise ConnectionError
            received += count
        return data
