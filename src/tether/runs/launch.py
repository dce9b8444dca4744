"""Runs a task here, or starts this machine's members of it and watches over them."""

import contextlib
import dataclasses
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
from tether.runs.session import Task, execute
from tether.runs.stop_request import StopRequest
from tether.training import slurm
from tether.training.cluster import Membership, local_memberships, require_free_port, slurm_membership

# Once one member has failed, the rest have this long to save their policy and end.
_GRACE_SECONDS = 8
_ALL_RANKS = "Start one command for each rank, with the same --coordinator and --processes."
_ALL_TASKS = "Every task of the srun must run this command. To train in this one alone, pass --coordinator off."


def run(task: Task, observer: Observer, membership: Membership) -> Run:
    task = task._replace(plan=dataclasses.replace(task.plan, stored=task.resuming))
    options, tasks = task.plan.options, membership.slurm_tasks
    if tasks:
        if options.processes not in (1, tasks) or (task.resuming and options.processes != tasks):
            raise TetherError(f"processes is {options.processes}, but srun started {tasks} tasks. Make them agree.")
        options = dataclasses.replace(options, processes=tasks)
        task = task._replace(plan=dataclasses.replace(task.plan, options=options))
        membership = slurm_membership(membership)
    if membership.own_rank >= options.processes:
        raise TetherError(f"rank is {membership.rank}, but processes is {options.processes}. Ranks count from 0.")
    if options.processes == 1:
        return execute(task, observer)
    if os.name != "posix":
        raise TetherError("several processes need Linux or macOS.")
    require_free_port(membership)
    local = not tasks and membership.rank is None
    memberships = local_memberships(options.processes, membership) if local else [membership]
    # Processes on one machine use a GPU each if told to, and else share its cores.
    on_gpu = options.device == "gpu"
    env = {**os.environ, "JAX_PLATFORMS": "cpu"} if local and not on_gpu else None
    with StopRequest() as stop, contextlib.ExitStack() as stack:
        members = [stack.enter_context(contextlib.closing(_Member(task, each, env))) for each in memberships]
        for member in members:
            device = slurm.device() if tasks else member.membership.rank if local and on_gpu else None
            member.brief(task, device, speaks=member is members[0])
        return _watch(members, observer, stop, membership.join_seconds)


class _Member:
    def __init__(self, task: Task, membership: Membership, env: dict[str, str] | None) -> None:
        self.membership, self.joined, self.ending = membership, False, ""
        self.content: Any = ()
        self.processes = task.plan.options.processes
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process, ours = child_process.start("tether.runs.member", self._log.fileno(), env=env)
        self.line = connection.Connection(ours.detach())

    def brief(self, task: Task, device: int | None, speaks: bool) -> None:
        try:
            packed = child_process.packed((task, self.membership, speaks, device))
        except Exception as error:
            raise TetherError(f"the environment or a cost cannot be sent to another process ({error}).") from error
        with contextlib.suppress(OSError):
            self.line.send_bytes(packed)

    def listen(self, observer: Observer) -> None:
        try:
            kind, content = pickle.loads(self.line.recv_bytes())
        except (EOFError, OSError):
            self._log.seek(0)
            aborted = self.process.wait() in (-signal.SIGABRT, 1) and b"distributed service" in self._log.read()
            kind, content = "lost" if aborted else "died", ()
        if kind in ("done", "failed", "lost", "died"):
            self.ending, self.content = kind, content
        elif kind == "joined":
            self.joined = True
        elif kind == "reported":
            answer = observer.reported(*content)
            with contextlib.suppress(OSError):
                self.line.send(answer)
        else:
            getattr(observer, kind)(*content)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.line.close()
        self._log.close()


def _watch(members: list[_Member], observer: Observer, stop: StopRequest, join_seconds: float) -> Run:
    join_by, give_up, told = time.monotonic() + join_seconds, float("inf"), False
    while (waiting := {m.line: m for m in members if not m.ending}) and time.monotonic() < give_up:
        for line in connection.wait(list(waiting), timeout=0.1):
            waiting[line].listen(observer)  # type: ignore[index]
        if not all(member.joined or member.ending for member in members):
            if stop():
                raise KeyboardInterrupt
            give_up = min(give_up, join_by) if time.monotonic() > join_by else give_up
        elif stop() and not told:
            told = True
            for member in members:
                member.process.send_signal(signal.SIGTERM)
        if any(member.ending not in ("", "done") for member in members):
            give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)
    if members[0].ending == "done":
        return members[0].content[0]
    raise _cause(members, join_seconds)


def _cause(members: list[_Member], join_seconds: float) -> Exception:
    """The first fault, rather than its echoes in the other members."""
    kept = "The last checkpoint is whole: carry on with `tether resume`."
    for member in members:
        if member.ending == "failed":
            return member.content[0]
    for member in members:
        if member.ending == "died":
            rank, how = member.membership.own_rank, child_process.death(member.process.returncode)
            return RunFailed(f"the process of rank {rank} died ({how}), so the run stopped. {kept}")
    if not members[0].joined:
        place, cure = (
            members[0].membership.coordinator or "the coordinator",
            _ALL_TASKS if slurm.tasks() else _ALL_RANKS,
        )
        return RunFailed(f"not all {members[0].processes} processes arrived at {place} within {join_seconds} s. {cure}")
    return RunFailed(f"another process of the run died or failed, so this one stopped; its output says why. {kept}")
