"""The main loop of a worker: a process that steps some of a batch's environments. It must never import JAX."""

import atexit
import contextlib
import ctypes
import functools
import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import RecoveringInstance
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch
from tether.envs.costs import Cost, CostReader
from tether.envs.guarding import GuardRule
from tether.envs.source import Source
from tether.envs.step_buffer import RawOutput, StepBuffer, describe_current_call
from tether.envs.watchdog import Watchdog
from tether.envs.workers.child_process import unpack_job
from tether.envs.workers.connection import DONE, FAILED, GET_RAW_OUTPUT, PLAY, RESULT, STEP, Connection
from tether.errors import RunFailed, user_code_error
from tether.spaces import Spaces

# The option of Linux's `prctl` that asks for a signal when the parent process dies.
_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    """Everything that a process needs to make and step its environments."""

    source: Source
    spaces: Spaces
    costs: tuple[Cost, ...]
    step_limit: int | None  # the number of steps after which an episode is truncated
    num_envs: int  # in the whole batch
    replace_failed: bool
    guard: GuardRule | None = None
    cases: tuple[int, ...] = ()  # see `StepBuffer`

    def make(self, render_mode: str | None = None) -> Instance:
        return self.guarded(self.source.make(render_mode), render_mode)

    def guarded(self, env: Any, render_mode: str | None = None) -> Instance:
        """Wrap the user's environment in an `Instance`. With `replace_failed`, that also recovers from failures."""
        keys = [key for cost in self.costs for key in cost.keys]
        instance = (
            RecoveringInstance(env, self.source, self.spaces, keys, render_mode)
            if self.replace_failed
            else Instance(env)
        )
        if self.guard:
            instance.needs_guard = functools.partial(self.guard.acts_at_once, self.spaces)
        return instance


class Segment(Protocol):
    """A number of rollout steps to take, with the controller, so that a process can choose the actions itself."""

    @property
    def rows(self) -> range:
        """The environments of the batch that the segment is for."""

    @property
    def length(self) -> int:
        """The number of steps."""

    def share(self, rows: range) -> "Segment":
        """The part of the segment that is for some of its rows."""

    def play(self, batch: Batch, stop: Callable[[], Any]) -> Any:
        """Play the steps. The result's `steps` is None if `stop` ended the segment early."""


class SegmentShare(NamedTuple):
    """One process's part of a segment. The two counts let errors number environments and steps as the batch does."""

    segment: Segment
    first_env_index: int
    steps_so_far: int

    def play(self, simulator: SerialSimulator, watchdog: Watchdog, stop: Callable[[], bool]) -> Any:
        """Play this part. After a failure, the other processes stop at the same step. After `stop`, they stop now."""
        batch = Batch(simulator, watchdog, self.first_env_index, rows=self.segment.rows)
        batch.steps = self.steps_so_far
        # All processes share this one number, the step at which to stop. A memoryview is quicker to index.
        last_step = simulator.step_buffer.last_step.data
        result = None
        try:
            result = self.segment.play(batch, lambda: batch.steps >= last_step[0] or stop())
            return result
        finally:
            if result is None or result.steps is None:
                last_step[0] = 0 if stop() else min(last_step[0], batch.steps)


def main(socket_descriptor: int, memory_descriptor: int, start: int, stop: int) -> None:
    """Serve the environments from `start` up to `stop`, and report any error to the pool."""
    end = socket.socket(fileno=socket_descriptor)
    # The pool notices a worker's death when the socket closes, so no process that a simulator starts may keep it open.
    end.set_inheritable(False)
    os.register_at_fork(after_in_child=end.close)
    connection = Connection(end)
    try:
        _serve(connection, memory_descriptor, range(start, stop))
    except Exception as error:
        reported = error if type(error) is RunFailed else user_code_error("in a worker", error)
        with contextlib.suppress(OSError):
            connection.send(FAILED, str(reported))


def _serve(connection: Connection, memory_descriptor: int, rows: range) -> None:
    watchdog = _arrange_to_end_with_parent()
    job: Job = unpack_job(sys.stdin.buffer)
    step_buffer = StepBuffer(
        job.spaces,
        job.num_envs,
        num_returns=1 + len(job.costs),
        allocate=lambda size: mmap.mmap(memory_descriptor, size),
        training_cases=job.cases,
    )
    envs = [watchdog.run(job.make, lambda: "making an environment in a worker") for _ in rows]
    simulator = SerialSimulator(envs, step_buffer, CostReader(job.costs), job.step_limit, rows.start, borrowed=0)
    with contextlib.closing(simulator):
        connection.send(DONE)
        _obey_commands(connection, simulator, watchdog)


def _obey_commands(connection: Connection, simulator: SerialSimulator, watchdog: Watchdog) -> None:
    """Answer each of the pool's commands, until the pool closes the socket."""
    describe = functools.partial(describe_current_call, simulator)
    for command in iter(connection.receive_kind, b""):
        if command == PLAY:
            share: SegmentShare = connection.receive_content()
            # The pool sends nothing during a segment, so a readable socket means that the pool has closed it.
            result = share.play(simulator, watchdog, stop=lambda: connection.is_readable(0))
            connection.send(RESULT, result)
        elif command == GET_RAW_OUTPUT:
            env_index, with_info = connection.receive_content()
            connection.send(RESULT, _pickle_raw_output(simulator.returned(env_index, with_info)))
        else:
            watchdog.run(simulator.step if command == STEP else simulator.reset, describe)
            connection.send(DONE)
            connection.spin()


def _pickle_raw_output(output: RawOutput) -> bytes:
    try:
        return cloudpickle.dumps(output)
    except Exception as error:
        raise RunFailed(f"the controller's info cannot be sent from a worker ({error}). Use workers=0.") from error


def _arrange_to_end_with_parent() -> Watchdog:
    """Make sure that this process, and any that it starts, end when the parent does.

    An idle worker ends by itself when its socket closes. A busy worker is killed by the watchdog that is returned.
    """
    parent_pid = os.getppid()
    atexit.register(_terminate_children)
    if sys.platform == "linux":
        # Code that holds the GIL blocks the watchdog too. So Linux is asked to send SIGQUIT when the parent dies.
        # The handler is C's `alarm`. Its argument is the signal's number, 3, so the process ends 3 seconds later.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGQUIT)

    def kill_if_orphaned(is_stuck: bool) -> None:
        if os.getppid() != parent_pid:
            os.killpg(0, signal.SIGKILL)

    return Watchdog(kill_if_orphaned)


def _terminate_children() -> None:
    # The signal goes to the whole process group, which includes this process.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
