"""Starts a child process, and briefs it. It gets the project's import path, and the ids that a script registered."""

import contextlib
import dataclasses
import pickle
import site
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import IO, Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator


def start(module: str, shared: int, *numbers: int, env: Any = None) -> tuple[subprocess.Popen, socket.socket]:
    """Calls a module's `main` with a socket's descriptor, the `shared` descriptor and the numbers.

    It is a fresh interpreter: forking after JAX has run is unsafe, and multiprocessing would rerun the user's script.
    Its own session keeps Ctrl-C from it.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        kept = theirs.fileno(), shared
        command = [sys.executable, "-P", "-c", f"from {module} import main; main{(*kept, *numbers)}"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=kept, start_new_session=True, env=env), ours


def death(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"


def packed(job: Any) -> bytes:
    return pickle.dumps((*_project_path(), _registry())) + cloudpickle.dumps(job)


def _project_path() -> tuple[list[str], list[str]]:
    """The entries of the import path that come before Python's own libraries, and those that come after the first.

    The libraries are left out. A child on another machine has its own, which may be built for another Python.
    """
    before: list[str] = []
    after: list[str] = []
    side = before
    for entry in sys.path:
        if _holds_libraries(entry):
            side = after
        else:
            side.append(entry)
    return before, after


def _holds_libraries(entry: str) -> bool:
    standard = Path(sysconfig.get_path("stdlib"))
    archive = standard.with_name(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return Path(entry) in (standard, archive, standard / "lib-dynload", *map(Path, installed))


def _registry() -> list[bytes]:
    """An entry that cannot be sent is left out. If it is needed, the error on making it says so."""
    entries = []
    for spec in gym.registry.values():
        entry = spec.entry_point
        # A user may give a library's class an id of their own, or other arguments.
        if not str(entry).startswith(("envpool.", "tether.")):
            with contextlib.suppress(Exception):
                own: Any = load_env_creator(str(entry)) if str(entry).startswith("__main__:") else entry
                entries.append(cloudpickle.dumps(dataclasses.replace(spec, entry_point=own)))
    return entries


def unpacked(stream: IO[bytes]) -> Any:
    """From the process that started this one. The path comes first, so that the job's classes import."""
    before, after, entries = pickle.load(stream)
    sys.path[:] = dict.fromkeys([*before, *sys.path, *after])
    for entry in entries:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gym.registry[spec.id] = spec
    return pickle.load(stream)
