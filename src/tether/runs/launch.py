"""Runs a task (a run's settings and folder) in this process, or in child processes that it supervises.

A rank is a process's number among those that train together. A `Membership` holds it, with the address of rank 0.
"""

import contextlib
import dataclasses
import math
import os
import pickle
import signal
import tempfile
import time
from multiprocessing import connection
from typing import Any

from tether.envs.workers import child_process
from tether.errors import RunFailed, TetherError
from tether.runs.observer import Observer, Run
from tether.runs.rank_process import Assignment
from tether.runs.session import Task, execute
from tether.runs.stop_request import StopRequest
from tether.training import slurm
from tether.training.cluster import Membership, local_memberships, require_free_port, slurm_membership

# Once one process has failed, the others have this long to save their policy and exit.
_GRACE_SECONDS = 8


def run_with_absolute_folder(task: Task, observer: Observer, membership: Membership) -> Run:
    """Run the task with an absolute path to its folder, because the simulator may change the working folder.

    The result holds the path as the user wrote it.
    """
    absolute_out = task.out.absolute() if task.out else None
    result = run(task._replace(out=absolute_out), observer, membership)
    return dataclasses.replace(result, folder=task.out if result.folder else None)


def run(task: Task, observer: Observer, membership: Membership) -> Run:
    """Run the task on as many processes as its plan, or Slurm, asks for."""
    task = task._replace(plan=dataclasses.replace(task.plan, stored=task.resuming))
    slurm_tasks = membership.slurm_tasks
    if slurm_tasks:
        task = _with_process_per_slurm_task(task, slurm_tasks)
        membership = slurm_membership(membership)
    processes = task.plan.options.processes
    if membership.own_rank >= processes:
        raise TetherError(f"rank is {membership.rank}, but processes is {processes}. Ranks count from 0.")
    if processes == 1:
        return execute(task, observer)
    return _run_in_children(task, observer, membership, under_slurm=bool(slurm_tasks))


def _with_process_per_slurm_task(task: Task, slurm_tasks: int) -> Task:
    processes = task.plan.options.processes
    left_at_default = processes == 1 and not task.resuming
    if processes != slurm_tasks and not left_at_default:
        raise TetherError(f"processes is {processes}, but srun started {slurm_tasks} tasks. Make them agree.")
    options = dataclasses.replace(task.plan.options, processes=slurm_tasks)
    return task._replace(plan=dataclasses.replace(task.plan, options=options))


def _run_in_children(task: Task, observer: Observer, membership: Membership, under_slurm: bool) -> Run:
    """Start every rank if the run is on this machine alone, and otherwise only this command's own rank."""
    if os.name != "posix":
        raise TetherError("several processes need Linux or macOS.")
    require_free_port(membership)
    options = task.plan.options
    one_machine = not under_slurm and membership.rank is None
    memberships = local_memberships(options.processes, membership) if one_machine else [membership]
    # Processes on one machine take a GPU each if the device is "gpu". Otherwise they share the machine's cores.
    on_gpu = options.device == "gpu"
    environment_variables = {**os.environ, "JAX_PLATFORMS": "cpu"} if one_machine and not on_gpu else None

    def device_of(child: _Child) -> int | None:
        if under_slurm:
            return slurm.device()
        return child.membership.rank if one_machine and on_gpu else None

    with StopRequest() as stop, contextlib.ExitStack() as stack:
        children = []
        for child_membership in memberships:
            child = _Child(child_membership, environment_variables)
            stack.callback(child.close)
            children.append(child)
        for child in children:
            reports = child is children[0]
            child.assign(Assignment(task=task, membership=child.membership, reports=reports, device=device_of(child)))
        _supervise(children, observer, stop, membership.join_seconds)
        if children[0].outcome != "done":
            raise _root_cause(children, options.processes, membership.join_seconds)
        return children[0].result


class _Child:
    """The parent's handle on one child process. `rank_process.py` is the other end, and lists the messages.

    `outcome` is None while the child runs. Then it is "done", "failed", "lost" (another rank disappeared) or "died"
    (the child exited without a message). `result` is the `Run` after "done", and the error after "failed".
    """

    def __init__(self, membership: Membership, environment_variables: dict[str, str] | None) -> None:
        self.membership = membership
        self.joined = False
        self.outcome: str | None = None
        self.result: Any = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process, parent_socket = child_process.start(
            "tether.runs.rank_process", self._log.fileno(), env=environment_variables
        )
        self.connection = connection.Connection(parent_socket.detach())

    def assign(self, assignment: Assignment) -> None:
        try:
            packed = child_process.pack_job(assignment)
        except Exception as error:
            raise TetherError(f"the environment or a cost cannot be sent to another process ({error}).") from error
        # If the child has already died, `receive` finds that out.
        with contextlib.suppress(OSError):
            self.connection.send_bytes(packed)

    def receive(self, observer: Observer) -> None:
        """Read one message from the child, and record it or pass it to the observer."""
        try:
            kind, arguments = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self.outcome = "lost" if self._was_aborted_by_runtime() else "died"
            return
        if kind in ("done", "failed", "lost"):
            self.outcome = kind
            self.result = arguments[0] if arguments else None
        elif kind == "joined":
            self.joined = True
        elif kind == "reported":
            should_stop = observer.reported(*arguments)
            with contextlib.suppress(OSError):
                self.connection.send(should_stop)
        else:
            getattr(observer, kind)(*arguments)

    def _was_aborted_by_runtime(self) -> bool:
        """JAX's distributed runtime aborts a process that loses contact with the others, and says so in the log."""
        self._log.seek(0)
        return self.process.wait() in (-signal.SIGABRT, 1) and b"distributed service" in self._log.read()

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.connection.close()
        self._log.close()


def _supervise(children: list[_Child], observer: Observer, stop: StopRequest, join_seconds: float) -> None:
    """Handle the children's messages until all have ended, or until it is no use waiting for the rest."""
    join_deadline = time.monotonic() + join_seconds
    deadline = math.inf
    stop_forwarded = False
    while time.monotonic() < deadline:
        running = {child.connection: child for child in children if not child.outcome}
        if not running:
            return
        for ready in connection.wait(list(running), timeout=0.1):
            running[ready].receive(observer)  # type: ignore[index]

        still_joining = any(not child.joined and not child.outcome for child in children)
        if still_joining:
            if stop():
                raise KeyboardInterrupt
            if time.monotonic() > join_deadline:
                return
        elif stop() and not stop_forwarded:
            stop_forwarded = True
            for child in children:
                child.process.send_signal(signal.SIGTERM)
        if any(child.outcome not in (None, "done") for child in children):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _root_cause(children: list[_Child], processes: int, join_seconds: float) -> Exception:
    """Return the error that stopped the run, rather than the errors that it caused in the other processes."""
    how_to_continue = "The last checkpoint is intact: continue with `tether resume`."
    for child in children:
        if child.outcome == "failed":
            return child.result
    for child in children:
        if child.outcome == "died":
            rank = child.membership.own_rank
            cause = child_process.describe_exit(child.process.returncode)
            return RunFailed(f"the process of rank {rank} died ({cause}), so the run stopped. {how_to_continue}")
    if not children[0].joined:
        address = children[0].membership.coordinator or "the coordinator"
        if slurm.tasks():
            advice = "Every task of the srun must run this command. To train in this one alone, pass --coordinator off."
        else:
            advice = "Start one command for each rank, with the same --coordinator and --processes."
        return RunFailed(f"not all {processes} processes arrived at {address} within {join_seconds} s. {advice}")
    return RunFailed(
        f"another process of the run died or failed, so this one stopped; its output says why. {how_to_continue}"
    )
