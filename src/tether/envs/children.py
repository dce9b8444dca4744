"""Starts a child process, and briefs it. It gets our import path, and the ids that a user's script registered."""

import contextlib
import dataclasses
import pickle
import socket
import subprocess
import sys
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
    return pickle.dumps((sys.path, _registry())) + cloudpickle.dumps(job)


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
    sys.path[:], entries = pickle.load(stream)
    for entry in entries:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gym.registry[spec.id] = spec
    return pickle.load(stream)
